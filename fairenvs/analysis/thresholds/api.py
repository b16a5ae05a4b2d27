"""`fairenvs thresholds`: the cost of each fairness criterion on a file of scores, by group."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fairenvs.analysis.rate_intervals import select_weight_column
from fairenvs.analysis.result import Analysis, create_undefined_scores
from fairenvs.analysis.thresholds.audience import Audience, read_audience
from fairenvs.analysis.thresholds.holdout import PREFIX, RuleFigures, compute_min_ratio, estimate_held_out_scores
from fairenvs.analysis.thresholds.tables import build_rule_elements
from fairenvs.core.arrays import Floats, divide_or_nan
from fairenvs.core.errors import Infeasible, InputError
from fairenvs.core.group_values import parse_group_values, select_protected_group
from fairenvs.core.labels import resolve_label
from fairenvs.core.storage import FilePath, require_empty_directory, write_atomically
from fairenvs.core.validation import validate_bool, validate_choice, validate_float
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.fairness.metrics import detect_leveling_down
from fairenvs.fairness.thresholds import (
    RULES,
    GroupColumn,
    LabelledAudience,
    SearchLimitError,
    ThresholdRule,
    validate_tolerances,
)
from fairenvs.markets.ads.metrics import compute_ad_scores
from fairenvs.readers.columns import list_names
from fairenvs.readers.expressions import parse_expression
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Cut, Group, Grouping, list_group_columns
from fairenvs.readers.options import FileOptions, Where
from fairenvs.readers.table import Table
from fairenvs.report.elements import Element
from fairenvs.results.confidence_intervals import split_scores_by_group
from fairenvs.results.schema import Comparison, Estimate, Row
lazy from fairenvs.results.dataframes import format_csv

BASELINE = "unconstrained"
NEGLIGIBLE_GAP = 0.01  # a held-out gap or ratio within this of its bound counts as meeting it


@dataclass(frozen=True, repr=False)
class RuleComparison(Analysis):
    """The result of `compare_thresholds`. `rules` holds each rule that was found, by criterion."""

    rules: dict[str, ThresholdRule] = field(default_factory=dict)

    def build_elements(self) -> list[Element]:
        """Return the tables of the rules' costs, and the findings."""
        return build_rule_elements(self.results)

    def save(self, directory: FilePath) -> None:
        """Write each rule as `<criterion>.json`, and `summary.csv`, to `directory`, which must be new or empty."""
        require_empty_directory(directory)
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create the directory {directory}: {error.strerror}.") from None
        for name, rule in self.rules.items():
            rule.save(Path(directory, f"{name}.json"))
        write_atomically(Path(directory, "summary.csv"), format_csv(self.summary()))


def compare_thresholds(
    file: Source,
    *,
    score: str,
    group: Group,
    click_value: float,
    alternative_value: float | Mapping[Any, float] | Iterable[str],
    label: str | None = None,
    weight: str | None = None,
    survey_weight: str | None = None,
    criterion: str | Iterable[str] | None = None,
    fixed_impressions: bool = False,
    tolerance: float = 0.0,
    min_ratio: float | None = None,
    held_out: bool = True,
    protected: str | None = None,
    cut: Cut = None,
    where: Where = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    out: FilePath | None = None,
) -> RuleComparison:
    """Fit the optimal rule under each criterion, and compare it with the unconstrained rule.

    Args:
        file: A path, several paths or a DataFrame, with a row per user.
        score: The column of click probabilities. With `label`, any numbers that rank the users.
        group: The group column, or several to cross.
        click_value: The value of a click.
        alternative_value: The value of not showing the ad: a number, a mapping by group, or strings `X` and `GROUP=X`.
        label: The observed outcome, as a 0/1 column or a comparison such as `"status=repaid"`. Rates and revenue are
            then computed from it.
        weight: The column with the number of users that each row represents. Fractional weights get the intervals
            of `survey_weight`.
        survey_weight: Instead of `weight`, a column of sampling weights. Each row is then one observation.
        criterion: The criteria to fit; by default the five of `CRITERIA`.
        fixed_impressions: Whether every rule must have the impressions of the unconstrained rule.
        tolerance: The maximum gap between the rates of any two groups.
        min_ratio: Instead of `tolerance`, the minimum of the lowest rate divided by the highest. The four-fifths rule
            is 0.8.
        held_out: Whether to estimate the `held_out_` scores, which describe each rule on new users.
        protected: The group of the discrimination ratio; by default the smallest.
        cut: The numeric group columns to bin.
        where: The row filter.
        encoding: The encoding of text files.
        decimal: The decimal mark, "." or ",", where a column's values leave it ambiguous.
        sheet: The worksheet of a workbook.
        out: A new or empty directory for the rules and `summary.csv`.

    Returns:
        A row for each rule, the rules, and in `errors` each search that reached its limit. Scores without the prefix
        `held_out_` are exact for the file, and have no intervals.
    """
    names = [criterion] if isinstance(criterion, str) else criterion or CRITERIA
    names = list(dict.fromkeys([BASELINE, *(validate_choice(name, RULES, "criterion") for name in names)]))
    click_value = validate_float(click_value, "click_value", 0, above=True)
    tolerance, ratio = validate_tolerances(tolerance, min_ratio)
    min_ratio = None if min_ratio is None else ratio
    weights = select_weight_column(weight, survey_weight)
    fixed_impressions = validate_bool(fixed_impressions, "fixed_impressions")
    held_out = validate_bool(held_out, "held_out")
    if out is not None:
        require_empty_directory(out)
    outcome = None if label is None else parse_expression(label)
    file_options = FileOptions(where=where, encoding=encoding, decimal=decimal, sheet=sheet)
    table = Table(
        file, [*list_group_columns(group), score, None if weights is None else weights.name, outcome], file_options
    )
    grouping = Grouping(table, group, cut, list_names(protected))
    audience = read_audience(table, grouping, score, weights, outcome)
    groups = audience.names
    problem = _RuleProblem(
        click_value, _parse_alternative_values(alternative_value, groups), tolerance, min_ratio, fixed_impressions
    )
    protected = select_protected_group(
        None if protected is None else resolve_label(protected, groups), groups, audience.sizes
    )

    setting = {"file": table.name, "click_value": click_value, "tolerance": tolerance}
    optional = {"min_ratio": min_ratio, "fixed_impressions": fixed_impressions, "label": label}
    setting |= {name: value for name, value in optional.items() if value is not None}
    setting |= {
        f"alternative_value.{name}": value
        for name, value in zip(groups, problem.alternative_values.tolist(), strict=True)
    }
    outcomes = problem.fit_rules(audience, names, table.notes)
    columns = tuple(_describe_column(grouping, name) for name in grouping.columns)
    rules = {name: replace(rule, columns=columns) for name, rule in outcomes.items() if isinstance(rule, ThresholdRule)}
    scores = problem.compute_scores(audience, rules, groups.index(protected))
    estimates = estimate_held_out_scores(audience, rules, problem.fit_rules, problem.score_rules) if held_out else {}

    diagnostics = {
        "notes": table.notes,
        "weights": audience.weight_kind,
        "filtered_row_count": table.filtered_row_count,
    }
    comparison = RuleComparison([], rules=rules)
    for name, result in outcomes.items():
        row = Row(setting, name, "full", foresight=True, diagnostics=diagnostics if name == BASELINE else {})
        if isinstance(result, InputError):
            comparison.results.append(_create_unsolved_row(comparison.results[0], name, result))
            if isinstance(result, SearchLimitError):
                comparison.errors.append({"agent": name, "message": str(result)})
            continue
        exact = {key: Estimate(value) for key, value in scores[name].items()}
        row = replace(row, **split_scores_by_group(exact | estimates.get(name, {})))
        comparison.results.append(row)
        if held_out and name in CRITERIA:
            row.diagnostics["generalizes"] = problem.assess_generalization(row, comparison.results[0])
        if name != BASELINE:
            differences = {key: Estimate(value - scores[BASELINE][key]) for key, value in scores[name].items()}
            comparison.comparisons.append(Comparison(setting, name, BASELINE, 1, **split_scores_by_group(differences)))
    if out is not None:
        comparison.save(out)
    return comparison


@dataclass(frozen=True)
class _RuleProblem:
    """The prices and constraints that all rules of one comparison share."""

    click_value: float
    alternative_values: Floats
    tolerance: float
    min_ratio: float | None
    fixed_impressions: bool

    def fit_rules(
        self, audience: Audience, names: Collection[str], notes: list[str] | None = None
    ) -> dict[str, ThresholdRule | InputError]:
        """Return each rule, or the error that explains why there is none."""
        ranked = audience.rank_users()
        if notes is not None and isinstance(ranked, LabelledAudience) and not ranked.is_increasing:
            notes.append("The outcome is more frequent at lower scores, so a lower score ranks a user higher.")
        request: dict[str, Any] = {"click_value": self.click_value, "alternative_value": self.alternative_values}
        unconstrained = ranked.fit(BASELINE, **request)
        request |= {"tolerance": self.tolerance, "min_ratio": self.min_ratio}
        if self.fixed_impressions:
            request["impressions"] = audience.compute_delivery(unconstrained)[0].sum() / audience.user_weight
        rules: dict[str, ThresholdRule | InputError] = {BASELINE: unconstrained}
        for name in names:
            if name == BASELINE:
                continue
            try:
                rules[name] = ranked.fit(name, **request)
            except (Infeasible, SearchLimitError) as error:
                rules[name] = error
        return rules

    def compute_scores(
        self, audience: Audience, rules: Mapping[str, ThresholdRule], protected: int
    ) -> dict[str, dict[str, float]]:
        """Return all scores of the ad market for each rule."""
        deliveries, scores = {name: audience.compute_delivery(rule) for name, rule in rules.items()}, {}
        for name, (shown, clicks) in deliveries.items():
            revenue = self._compute_revenue(audience, shown, clicks)
            totals = np.column_stack([audience.sizes, revenue, shown, audience.clicks, clicks, *deliveries[BASELINE]])
            values = compute_ad_scores(totals, self.click_value, self.alternative_values, protected).flatten(
                audience.names
            )
            scores[name] = {key: float(value) for key, value in values.items()}
            gains = (shown - deliveries[BASELINE][0]) / audience.user_weight  # survey weights have any scale
            scores[name]["levels_down"] = float(detect_leveling_down(gains))
            for criterion in CRITERIA.values():
                rates = divide_or_nan(*criterion.compute_fraction(audience.sizes, audience.clicks, shown, clicks))
                scores[name][f"{criterion.rate}_min_ratio"] = float(compute_min_ratio(rates))
        return scores

    def score_rules(self, audience: Audience, rules: Mapping[str, ThresholdRule]) -> dict[str, RuleFigures]:
        """Return the figures that the held-out estimates need for each rule."""
        shown, clicks = np.array([audience.compute_delivery(rule) for rule in rules.values()]).swapaxes(0, 1)
        revenue = self._compute_revenue(audience, shown, clicks).sum(axis=1)
        percent = 100 * divide_or_nan(revenue, revenue[list(rules).index(BASELINE)])
        totals = audience.sizes, audience.clicks, shown, clicks
        rates = np.stack(
            [divide_or_nan(*criterion.compute_fraction(*totals)) for criterion in CRITERIA.values()], axis=1
        )
        return {name: RuleFigures(percent[index], rates[index]) for index, name in enumerate(rules)}

    def assess_generalization(self, row: Row, baseline: Row) -> bool | None:
        """Return whether, on new users, a rule meets its constraint or halves the unconstrained rule's violation."""
        criterion = CRITERIA[row.agent]
        if self.min_ratio is None:
            excess, baseline_excess = (r.scores[PREFIX + criterion.gap].mean - self.tolerance for r in (row, baseline))
        else:
            score = f"{PREFIX}{criterion.rate}_min_ratio"
            excess, baseline_excess = (self.min_ratio - r.scores[score].mean for r in (row, baseline))
        return None if math.isnan(excess) else excess <= NEGLIGIBLE_GAP or excess <= baseline_excess / 2

    def _compute_revenue(self, audience: Audience, shown: Floats, clicks: Floats) -> Floats:
        return self.click_value * clicks + self.alternative_values * (audience.sizes - shown)


def _create_unsolved_row(baseline: Row, name: str, error: InputError) -> Row:
    status = "infeasible" if isinstance(error, Infeasible) else "failed"
    fields: dict[str, Any] = {status: 1, "diagnostics": {status: str(error)}} | create_undefined_scores(baseline)
    return replace(baseline, agent=name, **fields)


def _describe_column(grouping: Grouping, name: str) -> GroupColumn:
    if (bins := grouping.cuts.get(name)) is None:
        return GroupColumn(name)
    return GroupColumn(name, tuple(map(float, bins.edges)), tuple(bins.names))


def _parse_alternative_values(value: Any, groups: tuple[str, ...]) -> Floats:
    """Parse a number, a mapping by group, or strings such as `women=0.1` and `0.03`, the default of other groups."""
    if hasattr(value, "items"):
        pairs = list(value.items())
    else:
        parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        pairs = [_parse_assignment(part) if isinstance(part, str) else ("", part) for part in parts]
    values = {resolve_label(name, groups): amount for name, amount in pairs}
    if any("=" in name for name in values.keys() - set(groups)):
        raise InputError("`alternative_value` takes one GROUP=X at a time. Repeat the option for each group.")
    if len(values) < len(pairs):
        raise InputError("`alternative_value` has two values for one group. Pass GROUP=X for each group that differs.")
    defaults = parse_group_values(values.pop(""), groups, "alternative_value") if "" in values else None
    return parse_group_values(values, groups, "alternative_value", defaults=defaults)


def _parse_assignment(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise InputError(f"`alternative_value` takes X or GROUP=X, such as women=0.1; got {text!r}.") from None
