"""An audience with click probabilities, sorted once for any number of threshold fits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import Infeasible, InputError
from fairenvs.core.validation import validate_choice, validate_float
from fairenvs.fairness.criteria import CRITERIA, Criterion
from fairenvs.fairness.thresholds.branch_and_bound import INFEASIBLE, LIMIT_REACHED, SOLVED
from fairenvs.fairness.thresholds.inputs import MAX_VALUE, encode_groups, parse_alternative_values, validate_column
from fairenvs.fairness.thresholds.rule import ThresholdRule
from fairenvs.fairness.thresholds.rule_path import build_paths, partition_by_group
from fairenvs.fairness.thresholds.single_threshold import solve_single_threshold
from fairenvs.fairness.thresholds.solve import ABOVE, BOUNDARY, RELATIVE_EPSILON, SHOWN, THRESHOLD, solve_thresholds

RULES = ("unconstrained", *CRITERIA, "single-threshold")
SMALLEST_MIN_RATIO = 0.001  # the rounding error of a rate is divided by the ratio


class SearchLimitError(InputError):
    """Branch and bound reached its node limit before it proved a rule optimal."""


class Request(NamedTuple):
    """The validated keywords of `fit_thresholds`."""

    alpha: float
    beta: Floats
    tolerance: float
    min_ratio: float  # 1 if the constraint is on the gap
    impressions: float = math.nan  # NaN if unconstrained
    is_budget: bool = False  # whether `impressions` is a maximum


def validate_tolerances(tolerance: float, min_ratio: float | None) -> tuple[float, float]:
    """Return the maximum gap and the minimum ratio of two groups' rates. Without `min_ratio`, the ratio is 1."""
    tolerance = validate_float(tolerance, "tolerance", 0.0)
    if min_ratio is None:
        return tolerance, 1.0
    if tolerance:
        raise InputError("Pass `tolerance` (a maximum gap) or `min_ratio` (a minimum ratio), not both.")
    return tolerance, validate_float(min_ratio, "`min_ratio`", SMALLEST_MIN_RATIO, 1.0)


class RankedAudience:
    """An audience sorted by score within each group.

    Args:
        scores: Each user's click probability, in [0, 1].
        groups: Each user's group label, or its index into `names`.
        weights: The number of users that each row represents.
        names: The group names, if `groups` holds indices.
    """

    def __init__(
        self, scores: ArrayLike, groups: Any, weights: ArrayLike | None = None, names: Sequence[str] = ()
    ) -> None:
        scores = validate_column(scores, "scores", 0.0, 1.0)
        row_count = len(scores)
        self.groups, codes = encode_groups(groups, row_count)
        if names:
            self.groups = tuple([names[int(index)] for index in self.groups])
        group_count = len(self.groups)
        self._scores, sorted_weights, ends = np.empty(row_count), np.empty(0), np.zeros(group_count, np.int64)
        partition_by_group(scores, codes, -1.0, ends, self._scores)
        if weights is not None:
            weights = validate_column(weights, "weights", 0.0, MAX_VALUE, row_count)
            sorted_weights = np.empty(row_count)
            partition_by_group(weights, codes, 1.0, np.zeros_like(ends), sorted_weights)
        del codes
        start = 0
        for end in ends.tolist():
            if weights is not None:
                sorted_weights[start:end] = sorted_weights[start:end][self._scores[start:end].argsort()]
            self._scores[start:end].sort()
            start = end
        self._knot_sums = np.empty(2 * (2 * row_count + group_count))
        self._spans = np.empty((group_count, 2), np.int64)
        build_paths(self._scores, sorted_weights, ends, self._knot_sums, self._spans)

        middle_knots = [2 * (2 * start + group + count) for group, (start, count) in enumerate(self._spans.tolist())]
        self._totals = [(self._knot_sums.item(index), self._knot_sums.item(index + 1)) for index in middle_knots]
        self._user_count = 0.0
        for name, (users, _) in zip(self.groups, self._totals, strict=True):
            if users == 0:
                raise InputError(f"The group {name!r} is empty: all its weights are 0. Drop its rows.")
            self._user_count += users
        self._weights_are_shares = (
            weights is not None and row_count > 2 * group_count and max(self._totals)[0] < 1 + 1e-6
        )

    def fit(self, criterion: str, **request: Any) -> ThresholdRule:
        """Find the optimal rule.

        Args:
            criterion: One of `RULES`.
            **request: The keywords of `fit_thresholds` other than `weights` and `labels`.

        Returns:
            The optimal rule.
        """
        result = self.solve_request(criterion, self.parse_request(**request))
        return ThresholdRule.from_solution(self.groups, result[THRESHOLD], result[ABOVE], result[BOUNDARY])

    def count_impressions(self, criterion: str, **request: Any) -> float:
        """Return the expected number of impressions of the rule that `fit` finds for the same arguments."""
        return sum(self.solve_request(criterion, self.parse_request(**request))[SHOWN].tolist())

    def parse_request(
        self,
        *,
        click_value: float,
        alternative_value: Any,
        impressions: float | None = None,
        tolerance: float = 0.0,
        min_ratio: float | None = None,
        budget: float | None = None,
    ) -> Request:
        """Validate the keywords of `fit` against this audience."""
        alpha = validate_float(click_value, "click_value", 0.0, MAX_VALUE, above=True)
        beta = parse_alternative_values(alternative_value, self.groups)
        tolerance, min_ratio = validate_tolerances(tolerance, min_ratio)
        target = math.nan if impressions is None else validate_float(impressions, "impressions", 0.0)
        if budget is not None:
            if impressions is not None:
                raise InputError("Pass impressions (an exact number) or budget (a maximum), not both.")
            target = min(validate_float(budget, "budget", 0.0), self._user_count)
        if target > self._user_count * (1 + RELATIVE_EPSILON):
            raise Infeasible(f"impressions={target:,.10g} is more than the {self._user_count:,.10g} users.")
        return Request(alpha, beta, tolerance, min_ratio, target, budget is not None)

    def solve_request(self, criterion: str, request: Request) -> Floats:
        """Return the optimal rule as the rows THRESHOLD, ABOVE, BOUNDARY and SHOWN, with a column for each group."""
        alpha, beta, tolerance, min_ratio, impressions, is_budget = request
        if validate_choice(criterion, RULES, "criterion") == "single-threshold":
            return solve_single_threshold(
                self._scores, self._knot_sums, self._spans, alpha, beta, impressions, is_budget
            )
        if criterion == "unconstrained":
            criterion, request = "statistical-parity", request._replace(tolerance=math.inf, min_ratio=1.0)
        self._validate_rate_is_defined(criterion)
        status, result = self._search_rule(CRITERIA[criterion], request)
        if status == INFEASIBLE:
            bound, remedy = f"a tolerance of {tolerance:g}", "raise the tolerance"
            if min_ratio < 1:
                bound, remedy = f"a ratio of {min_ratio:g}", "lower the ratio"
            raise Infeasible(
                f"No rule meets {criterion} within {bound} with "
                f"{'at most' if is_budget else 'exactly'} {impressions:,.10g} impressions. "
                f"{self._describe_feasible_impressions(CRITERIA[criterion], request)} "
                f"Change or remove the constraint on impressions, or {remedy}."
            )
        if status == LIMIT_REACHED:
            raise SearchLimitError(
                f"The search for {criterion} among {len(beta):,} groups reached its limit before it proved a rule "
                "optimal. Merge groups, remove the constraint on impressions, or use a tolerance of 0."
            )
        return result

    def _validate_rate_is_defined(self, name: str) -> None:
        criterion = CRITERIA[name]
        if criterion.is_mean:
            if self._weights_are_shares:
                raise InputError(
                    f"{name} needs at least one user in each group, but no group's weights sum to more than 1. Pass "
                    "weights as numbers of users, not as shares."
                )
            return
        # Below this denominator, rounding error dominates the rate: 1 - p cancels, and subnormals have few digits.
        min_mean = 1e-6 if criterion.per_user else 1e-300
        for group, (users, clicks) in zip(self.groups, self._totals, strict=True):
            if criterion.per_user * users + criterion.per_click * clicks <= users * min_mean:
                value, kind = (1, "false") if criterion.per_user else (0, "true")
                raise Infeasible(
                    f"{name} is undefined: the group {group!r} has a click rate of {value} up to rounding, so it has "
                    f"no {kind} positive rate. Merge or drop that group, or use statistical-parity."
                )

    def _search_rule(self, criterion: Criterion, request: Request) -> tuple[int, Floats]:
        group_count = len(self.groups)
        max_depth, result = 1200 + 16 * group_count, np.empty((4, group_count))
        status = solve_thresholds(
            self._scores,
            self._knot_sums,
            self._spans,
            (criterion.per_user, criterion.per_click, criterion.is_mean, criterion.picks_shown),
            request.alpha,
            request.beta.copy(),
            request.impressions,
            request.is_budget,
            request.tolerance,
            request.min_ratio,
            edges=np.empty((group_count, 2, 2, 4)),
            inner_knots=np.empty((group_count, 2), np.int64),
            candidates=np.empty((4, group_count, 3)),
            nodes=np.empty((max_depth, 5)),
            knots=np.empty((max_depth, group_count, 2), np.int64),
            best=np.empty((group_count, 2)),
            result=result,
        )
        return status, result

    def _describe_feasible_impressions(self, criterion: Criterion, request: Request) -> str:
        """Return a sentence on the feasible impressions. They form one interval, because every path is continuous."""
        trivial_rule = "Showing nobody" if criterion.picks_shown else "Showing everyone"
        extremes = [
            self._search_rule(
                criterion, Request(0.0, np.full(len(self.groups), cost), request.tolerance, request.min_ratio)
            )
            for cost in (1.0, -1.0)
        ]
        if any(status != SOLVED for status, _ in extremes):
            return f"{trivial_rule} is the only rule that does: the groups' scores do not overlap."
        low, high = (result[SHOWN].sum() for _, result in extremes)
        return f"From {low:,.10g} to {high:,.10g} impressions are feasible, and so is {trivial_rule.lower()}."
