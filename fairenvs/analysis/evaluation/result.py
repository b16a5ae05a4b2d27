"""The result of an evaluation: its rows, and the tables that display them."""

import math
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fairenvs.analysis.evaluation.estimators import ESTIMATORS, Moments, PolicyValue
from fairenvs.analysis.logs.click_log import ClickLog
from fairenvs.analysis.rate_intervals import build_estimates, compute_difference
from fairenvs.analysis.result import Analysis, create_undefined_scores
from fairenvs.report.elements import Element, Finding, Findings, Table
from fairenvs.report.formatting import choose_percent_decimals, format_list, format_percent, get_significant_sign
from fairenvs.results.schema import Comparison, Estimate, Row

LOGGED = "logged"
MIN_EFFECTIVE_CLICKS = 10
MAX_GROUPS = 30
_METHODS = {"snipw": "self-normalised IPW", "ipw": "IPW", "dr": "doubly robust", "replay": "replay", None: ""}


class Failure(NamedTuple):
    """An exception or a crash in user code. The other policies keep their results."""

    message: str
    traceback: str

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        """Format `error`."""
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


@dataclass(frozen=True, repr=False)
class Evaluation(Analysis):
    """The result of `evaluate`: a row for each policy, starting with `logged`."""

    def build_elements(self) -> list[Element]:
        """Return a table for all visitors and for each of the `MAX_GROUPS` largest groups, and the findings."""
        logged = self.results[0]
        sizes = logged.diagnostics["effective_sample_sizes"]
        largest = set(sorted(sizes, key=sizes.__getitem__, reverse=True)[:MAX_GROUPS])
        unit = f"{logged.setting['reward']} per visit" if "reward" in logged.setting else "clicks per 100 visits"
        elements: list[Element] = [f"{logged.setting['log']}: {unit}, with 95% intervals"]
        elements += [_build_table(self, group) for group in [None, *(group for group in sizes if group in largest)]]
        if len(sizes) > MAX_GROUPS:
            elements.append(f"These are the {MAX_GROUPS} largest of {len(sizes):,} groups. The JSON output has all.")
        return [*elements, _build_findings(self, unit)]


class EvaluationTable:
    """Collects the result of an evaluation, a policy at a time. The first row is the logged policy.

    The caveats of each estimate go to the `notes` of `log`. The `moments` of any policy give the logged reward.
    """

    def __init__(self, log: ClickLog, groups: tuple[str, ...], moments: Moments) -> None:
        self._log, self._groups, self._scale = log, groups, moments.scale
        self._logged = logged = moments.estimate_logged_value()
        self._setting = {"log": log.name}
        if log.options.reward is not None:
            self._setting["reward"] = log.options.reward
        self._analysis = Evaluation([])
        self.add_value(LOGGED, logged, {"notes": log.notes, "filtered_row_count": log.table.filtered_row_count})

    def add_estimates(
        self, label: str, moments: Moments, estimator: str, diagnostics: dict[str, Any], access: str = "none"
    ) -> None:
        """Add the row of a fixed policy, scored by `estimator`, with the other estimators in its diagnostics."""
        values = {name: moments.estimate_value(name) for name in ESTIMATORS}
        (mean_weight, *_), (error, *_) = moments.estimate_mean_weight()
        if moments.is_weighted and abs(mean_weight - 1) > max(0.1, 4 * error):
            self._log.notes.append(
                f"The weights of {label} average {mean_weight:.2f}, not 1. Either the propensities are wrong, or the "
                "log could not show some of its items to some visitors."
            )
        low, span = self._scale
        summary = {
            "estimator": estimator,
            "reward_per_visit_by": {name: low + span * float(value.rates.mean[0]) for name, value in values.items()},
            "mean_weight": float(mean_weight),
        }
        self.add_value(label, values[estimator], summary | diagnostics, access=access)

    def add_value(self, label: str, value: PolicyValue, diagnostics: dict[str, Any], **fields: Any) -> None:
        """Add the row of a policy, with further `fields` of `Row`, and its comparison with the logged policy."""
        setting, (size, *group_sizes) = self._setting, value.effective_sample_size.tolist()
        diagnostics["effective_sample_size"] = size
        diagnostics["effective_sample_sizes"] = dict(zip(self._groups, group_sizes, strict=True))
        is_undefined = np.isnan(value.rates.mean)
        if is_undefined.any():
            self._log.notes.append(f"{label} is undefined where the log has too few impressions of its items.")
        outcomes = "large rewards" if "reward" in setting else "clicks"
        if not is_undefined[0] and size * self._logged.rates.mean[0] < MIN_EFFECTIVE_CLICKS:
            self._log.notes.append(
                f"The estimate of {label} is worth only {size:,.0f} visits, so it rests on very few {outcomes}."
            )
        scores = self._build_scores(value.rates.build_estimates(), self._scale.low)
        self._analysis.results.append(Row(setting, label, diagnostics=diagnostics, **scores, **fields))
        if value is not self._logged:
            differences = build_estimates(*compute_difference(value.rates, self._logged.rates, value.covariance))
            pair_count = int(self._logged.effective_sample_size[0])
            self._analysis.comparisons.append(
                Comparison(setting, label, LOGGED, pair_count, **self._build_scores(differences, 0.0))
            )

    def add_undefined(self, label: str, reason: str) -> None:
        """Add the row of a policy that this log cannot score, and note the `reason`."""
        self._log.notes.append(reason)
        self._analysis.results.append(
            Row(self._setting, label, "none", **create_undefined_scores(self._analysis.results[0]))
        )

    def add_failure(self, label: str, failure: Failure, **fields: Any) -> None:
        """Add the row of a policy that failed, with undefined scores."""
        self._analysis.errors.append({"agent": label, **failure._asdict()})
        logged = self._analysis.results[0]
        self._analysis.results.append(Row(logged.setting, label, **fields, **create_undefined_scores(logged)))

    def build_analysis(self) -> Evaluation:
        """Return the result, without repeated notes."""
        self._log.notes[:] = dict.fromkeys(self._log.notes)
        return self._analysis

    def _build_scores(self, rates: list[Estimate], offset: float) -> dict[str, Any]:
        """Return the `scores` and `groups` of a row, with `rates` mapped back from [0, 1] to rewards from `offset`."""
        rates = [Estimate(*(offset + self._scale.span * x for x in (rate.mean, rate.low, rate.high))) for rate in rates]
        overall, *groups = (
            {"reward_per_visit": rate, "reward": Estimate(rate.mean * size, rate.low * size, rate.high * size)}
            for rate, size in zip(rates, self._logged.effective_sample_size.tolist(), strict=True)
        )
        return {"scores": overall, "groups": dict(zip(self._groups, groups, strict=True))}


def _format_rate(logged: Row, part: Row | Comparison, group: str | None = None) -> str:
    """Format the reward per visit of `part`, with the decimals that suit that of `logged`."""
    rate = (part.scores if group is None else part.groups[group])["reward_per_visit"]
    logged_rate = logged.scores["reward_per_visit"]
    if "reward" not in logged.setting:
        decimals = 2 if logged_rate.mean >= 0.01 else choose_percent_decimals([100 * logged_rate.mean], 3)
        return format_percent(rate, decimals)
    magnitude = max(abs(logged_rate.mean), abs(logged_rate.low)) or 1
    return rate.text(max(3 - math.floor(math.log10(magnitude)), 0))  # four significant digits


def _build_findings(analysis: Analysis, unit: str) -> Findings:
    """Compare the policy that has the highest estimate with the logged one, overall and by group."""
    comparisons = [c for c in analysis.comparisons if not math.isnan(c.scores["reward_per_visit"].mean)]
    if not comparisons:
        return Findings("", [])
    best = max(comparisons, key=lambda comparison: comparison.scores["reward_per_visit"].mean)
    sign = get_significant_sign(best.scores["reward_per_visit"])
    verdict = {1: "a significant gain", 0: "not significant", -1: "a significant loss"}[sign]
    text = f"{best.agent} minus {LOGGED} is {_format_rate(analysis.results[0], best)} {unit}, which is {verdict}."
    if len(comparisons) > 1:
        text += f" The interval does not allow for selecting the highest of {len(comparisons)} estimates."
    findings = [Finding("Highest estimate", text)]
    signs = {group: get_significant_sign(scores["reward_per_visit"]) for group, scores in best.groups.items()}
    for subject, sign in (("Groups that gain", 1), ("Groups that lose", -1)):
        groups = format_list([group for group in signs if signs[group] == sign])
        findings.append(Finding(f"{subject} significantly", f"{groups or 'none'}."))
    return Findings("", findings)


def _build_table(analysis: Analysis, group: str | None) -> Table:
    comparisons = {comparison.agent: comparison for comparison in analysis.comparisons}
    logged = analysis.results[0]
    cells = []
    for row in analysis.results:
        if "effective_sample_size" in row.diagnostics:
            size = row.diagnostics["effective_sample_sizes"].get(group, row.diagnostics["effective_sample_size"])
            difference = _format_rate(logged, comparisons[row.agent], group) if row.agent in comparisons else ""
            method = _METHODS[row.diagnostics.get("estimator")]
            if row.diagnostics.get("cross_fitted"):
                method += ", cross-fitted"
            cells.append([row.agent, method, _format_rate(logged, row, group), difference, f"{size:,.0f}"])
        elif not row.failed:
            cells.append([row.agent, "", _format_rate(logged, row, group), "", ""])
    headings = ["policy", "method", logged.setting.get("reward", "clicks"), "minus logged", "effective sample size"]
    return Table("All visitors" if group is None else f"Group {group}", headings, cells, label_column_count=2)
