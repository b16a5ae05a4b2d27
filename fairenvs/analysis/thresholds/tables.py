"""The tables and sentences of `thresholds`, which the terminal, a notebook and the report display."""

import math
from pathlib import Path

from fairenvs.analysis.result import RATES
from fairenvs.analysis.thresholds.holdout import PREFIX
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.report.elements import Element, Finding, Findings, Table
from fairenvs.report.formatting import MIN_RELATIVE_LOSS, format_list, format_percent
from fairenvs.results.schema import Estimate, Row

_MIN_REPORTED_CHANGE = 1e-4  # of a selection rate


def build_rule_elements(results: list[Row]) -> list[Element]:
    """Return the cost of each rule, its selection rates, its scores on new users, and the findings."""
    rows, setting = select_solved_rows(results), results[0].setting
    elements: list[Element] = [f"{Path(setting['file']).name}: {describe_people(rows[0])}"]
    elements += [build_cost_table(rows), build_selection_table(rows)]
    if "min_ratio" in setting:
        elements.append(build_ratio_table(rows))
    if "label" in setting:
        for row in rows:
            if row.agent in CRITERIA and row.agent != "statistical-parity":
                elements.append(build_rate_table([rows[0], row], row.agent))
    if has_held_out_scores(rows[0]):
        elements.append(build_held_out_table(rows))
    return [*elements, *list_warnings(results), build_findings(results)]


def list_warnings(results: list[Row]) -> list[str]:
    """Return a sentence on each rule that was not found, or that may not meet its criterion on new users."""
    warnings = []
    for row in results:
        if row.infeasible:
            warnings.append(f"{row.agent} is infeasible. {row.diagnostics['infeasible']}")
        elif row.failed:
            warnings.append(f"{row.agent} was not solved. {row.diagnostics['failed']}")
        elif not row.diagnostics.get("generalizes", True):
            warnings.append(f"{row.agent} {_describe_generalization(row, results[0])}")
    return warnings


def build_findings(results: list[Row]) -> Findings:
    """Return the summary: what the rules cost, which group loses most, and which rules level down."""
    baseline, *rows = select_solved_rows(results)
    findings = []
    if costs := sorted((100 - row.scores["utility_percent"].mean, row.agent) for row in rows):
        findings.append(Finding("Cost", _describe_costs(costs, baseline)))
        findings.append(Finding("Who pays", _describe_largest_loss(rows, baseline)))
    if names := [row.agent for row in rows if _is_leveling_down(row, baseline)]:
        text = f"Under {format_list(names, len(names))}, a group loses impressions and none gains any."
        findings.append(Finding("Leveling down", text, is_warning=True))
    if names := [row.agent for row in rows if not row.diagnostics.get("generalizes", True)]:
        text = f"The file has too few users to show that the rule holds for {format_list(names, len(names))}."
        findings.append(Finding("On new users", text, is_warning=True))
    if names := [row.agent for row in results if row.infeasible or row.failed]:
        findings.append(Finding("No rule", f"None was found for {format_list(names, len(names))}.", is_warning=True))
    return Findings("", findings)


def _describe_costs(costs: list[tuple[float, str]], baseline: Row) -> str:
    """Describe the ascending `costs`, each in percent of revenue and with the name of its rule."""
    (low, cheapest), (high, costliest) = costs[0], costs[-1]
    if math.isnan(low):
        return "undefined, as the unconstrained rule has no revenue."
    text = f"{cheapest} costs {low:z.2f}% of the revenue"
    if len(costs) > 1:
        text = f"fairness costs from {low:z.2f}% of the revenue ({cheapest}) to {high:z.2f}% ({costliest})"
    if "label" in baseline.setting:
        return f"By the observed outcomes in this file, {text}."
    return f"If the scores are true click probabilities, {text}."


def _describe_largest_loss(rows: list[Row], baseline: Row) -> str:
    changes = [
        (scores["selection_rate"].mean - baseline.groups[group]["selection_rate"].mean, group, row.agent)
        for row in rows
        for group, scores in row.groups.items()
    ]
    change, group, name = min(changes)
    if change > -_MIN_REPORTED_CHANGE:
        return f"No rule lowers a group's selection rate by {100 * _MIN_REPORTED_CHANGE:g} percentage points or more."
    before = baseline.groups[group]["selection_rate"].mean
    return f"The selection rate falls most for {group} under {name}, from {before:.2%} to {before + change:z.2%}."


def _is_leveling_down(row: Row, baseline: Row) -> bool:
    """Return whether no group gains impressions, and one loses at least `MIN_RELATIVE_LOSS` of its own."""
    return bool(row.scores["levels_down"].mean) and any(
        -scores["impressions_change"].mean >= MIN_RELATIVE_LOSS * baseline.groups[group]["impressions"].mean > 0
        for group, scores in row.groups.items()
    )


def describe_people(baseline: Row) -> str:
    """Return the number of people in the file, and the kind of their weights."""
    people = sum(scores["visits"].mean for scores in baseline.groups.values())
    weight_kind = baseline.diagnostics["weights"]
    return f"{people:,.0f} people, by {weight_kind}" if weight_kind else f"{people:,.0f} people"


def select_solved_rows(rows: list[Row]) -> list[Row]:
    """Return the rows that have a rule."""
    return [row for row in rows if not (row.infeasible or row.failed)]


def has_held_out_scores(row: Row) -> bool:
    """Return whether the scores on new users were estimated."""
    return f"{PREFIX}utility_percent" in row.scores


def build_cost_table(rows: list[Row]) -> Table:
    """Return the in-sample revenue, impressions and disparity of each rule."""
    headings = ["rule", "revenue", "% of unconstrained", "impressions", "gap in % shown", "settlement score, %"]
    cells = [
        [
            *(row.agent, row.scores["reward"].text(1), row.scores["utility_percent"].text(2)),
            row.scores["impressions"].text(0),
            *(format_percent(row.scores[name], 1) for name in ("selection_rate_gap", "settlement_score")),
            "yes" if _is_leveling_down(row, rows[0]) else "no",
        ]
        for row in rows
    ]
    return Table("The best rule under each criterion", [*headings, "levels down"], cells)


def build_selection_table(rows: list[Row]) -> Table:
    """Return each group's selection rate under each rule, with its change in impressions from the first rule."""

    def format_cell(row: Row, group: str) -> str:
        scores = row.groups[group]
        change = "" if row is rows[0] else f" ({scores['impressions_change'].mean:+z,.0f})"
        return format_percent(scores["selection_rate"], 1) + change

    groups = list(rows[0].groups)
    cells = [[row.agent, *(format_cell(row, group) for group in groups)] for row in rows]
    note = "In brackets, the change from the unconstrained rule, in people."
    return Table("People shown the ad, in % of their group", ["rule", *groups], cells, note)


def build_rate_table(rows: list[Row], criterion: str) -> Table:
    """Return each group's in-sample rate of `criterion` under each rule, and the gap."""
    rate, gap = CRITERIA[criterion].rate, CRITERIA[criterion].gap
    basis = "Observed" if "label" in rows[0].setting else "Expected"
    cells = [
        [
            row.agent,
            *map(format_percent, [*(scores[rate] for scores in row.groups.values()), row.scores[gap]]),
        ]
        for row in rows
    ]
    return Table(f"{basis} {RATES[rate]} in %, which {criterion} constrains", ["rule", *rows[0].groups, "gap"], cells)


def build_held_out_table(rows: list[Row]) -> Table:
    """Return each rule's gap in its own rate and its revenue on new users, beside the unconstrained rule's gap."""
    headings = ["rule", "rate", "gap in the file, %", "gap on new users, %", "gap of unconstrained, %"]
    cells = []
    for row in rows:
        criterion = CRITERIA.get(row.agent, CRITERIA["statistical-parity"])
        gaps = row.scores[criterion.gap], row.scores[PREFIX + criterion.gap], rows[0].scores[PREFIX + criterion.gap]
        revenue = row.scores[f"{PREFIX}utility_percent"].text(1)
        cells.append([row.agent, RATES[criterion.rate], *(format_percent(gap, 1) for gap in gaps), revenue])
    title = "On new users, estimated from held-out halves of the file, with 95% intervals"
    return Table(title, [*headings, "revenue, % of unconstrained"], cells, label_column_count=2)


def build_ratio_table(rows: list[Row]) -> Table:
    """Return each rule's ratio of the lowest to the highest group's rate, beside the unconstrained rule's."""
    cells, headings = [], ["rule", "rate", "unconstrained", "in the file"]
    if has_held_out := has_held_out_scores(rows[0]):
        headings.append("on new users, with 95% intervals")
    for row in rows[1:]:
        rate = CRITERIA.get(row.agent, CRITERIA["statistical-parity"]).rate
        ratios = [rows[0].scores[f"{rate}_min_ratio"], row.scores[f"{rate}_min_ratio"]]
        if has_held_out:
            ratios.append(row.scores[f"{PREFIX}{rate}_min_ratio"])
        cells.append([row.agent, RATES[rate], *(ratio.text(3) for ratio in ratios)])
    title = f"The lowest group's rate divided by the highest, which must be at least {rows[0].setting['min_ratio']:g}"
    return Table(title, headings, cells, label_column_count=2)


def _describe_generalization(row: Row, baseline: Row) -> str:
    """Return a warning that completes a sentence about the rule of `row`."""
    if row.diagnostics["generalizes"] is None:
        return "cannot be assessed on new users: too few users determine its rate in some group."
    rate, score = CRITERIA[row.agent].rate, PREFIX + CRITERIA[row.agent].gap
    remedy = "Fit it on more users, or merge small groups."
    if "min_ratio" in row.setting:
        ratio, baseline_ratio = (r.scores[f"{PREFIX}{rate}_min_ratio"].mean for r in (row, baseline))
        return (
            f"does not generalize: on new users its expected ratio of the {RATES[rate]} is {ratio:.2f}, and that of "
            f"the unconstrained rule is {Estimate(baseline_ratio).text(2)}. {remedy}"
        )
    gap, baseline_gap = (format_percent(Estimate(r.scores[score].mean), 1) for r in (row, baseline))
    return (
        f"does not generalize: on new users its expected gap in the {RATES[rate]} is {gap} percentage points, and that "
        f"of the unconstrained rule is {baseline_gap}. {remedy}"
    )
