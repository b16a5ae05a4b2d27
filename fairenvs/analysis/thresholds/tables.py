"""The tables and sentences of `thresholds`, which the terminal, a notebook and the report display."""

from fairenvs.analysis.result import RATES
from fairenvs.analysis.thresholds.holdout import PREFIX
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.report.elements import Element, Table
from fairenvs.report.formatting import format_percent
from fairenvs.results.schema import Estimate, Row


def build_rule_elements(results: list[Row]) -> list[Element]:
    """Return the cost of each rule, its selection rates, its scores on new users, and any warning about it."""
    rows, setting = select_solved_rows(results), results[0].setting
    elements: list[Element] = [f"{setting['file']}: {describe_people(rows[0])}"]
    elements += [build_cost_table(rows), build_selection_table(rows)]
    if "min_ratio" in setting:
        elements.append(build_ratio_table(rows))
    if "label" in setting:
        for row in rows:
            if row.agent in CRITERIA and row.agent != "statistical-parity":
                elements.append(build_rate_table([rows[0], row], row.agent))
    if has_held_out_scores(rows[0]):
        elements.append(build_held_out_table(rows))
    for row in results:
        if row.infeasible or row.failed:
            elements.append(f"{row.agent} {describe_unsolved_rule(row)}")
            continue
        if row.scores["levels_down"].mean:
            elements.append(f"{row.agent} levels down: a group loses impressions, and none gains any.")
        if warning := describe_generalization(row, rows[0]):
            elements.append(f"{row.agent} {warning}")
    return elements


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
            "yes" if row.scores["levels_down"].mean else "no",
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


def describe_unsolved_rule(row: Row) -> str:
    """Return why `row` has no rule."""
    return (
        f"is infeasible. {row.diagnostics['infeasible']}"
        if row.infeasible
        else f"was not solved. {row.diagnostics['failed']}"
    )


def describe_generalization(row: Row, baseline: Row) -> str | None:
    """Return a warning that completes a sentence about the rule of `row`, or None if it generalizes."""
    if row.diagnostics.get("generalizes", True):
        return None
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
