"""The report of `fairenvs thresholds`: the cost of each criterion on one audience, by group, and the rules."""

from pathlib import Path

import numpy as np

from fairenvs.analysis.result import replace_parameters_with_flags
from fairenvs.analysis.thresholds import tables
from fairenvs.analysis.thresholds.api import RuleComparison
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.fairness.thresholds import ThresholdRule
from fairenvs.report.elements import Chart, Collapsible, Element, Glossary, Page, Section, Table
from fairenvs.report.figures import primitives
from fairenvs.report.figures.grids import create_row_panels
from fairenvs.report.figures.layout import (
    ReportFigure,
    count_fitting_characters,
    format_label,
    with_report_style,
)
from fairenvs.report.figures.styles import SeriesStyle, assign_styles
from fairenvs.report.formatting import format_count
from fairenvs.results.schema import Row

MAX_GROUP_PANELS = 4
_DESCRIPTIONS = {
    "unconstrained": "Shows the ad wherever it earns more than the alternative.",
    **{name: criterion.meaning for name, criterion in CRITERIA.items()},
    "single-threshold": "One threshold for all groups.",
}
_GLOSSARY = {
    "Revenue": "Showing the ad earns the click value times the click probability, or times the observed outcome if the "
    "file has labels. Not showing it earns the alternative value.",
    "Gap in % shown": "The largest selection rate of a group minus the smallest. Only statistical parity aims to close "
    "it; each other criterion equalizes another rate.",
    "Settlement score": "The share of the people shown the ad who would have to be in another group for them to mirror "
    "the file. It has the formula of the US v. Meta settlement, which counts impressions, so it shows no compliance.",
    "Levels down": "Some group loses at least 1% of its impressions, and none gains any.",
    "Infeasible": "No threshold rule satisfies the constraints on this audience.",
    "On new users": "Each rule is refitted on random halves of the file and scored on the other halves. The "
    "differences, scaled to the whole file, estimate how the saved rule does on new users from the same population.",
}


def build_threshold_page(comparison: RuleComparison) -> Page:
    """Return the report of `comparison`."""
    rows, setting = tables.select_solved_rows(comparison.results), comparison.results[0].setting
    series = assign_styles(row.agent for row in comparison.results)
    facts = [
        tables.describe_people(rows[0]),
        format_count(len(rows[0].groups), "group"),
        f"click value {setting['click_value']:g}",
    ]
    if "min_ratio" in setting:
        facts.append(f"minimum ratio {setting['min_ratio']:g}")
    else:
        facts.append(f"tolerance {setting['tolerance']:g}")
    if setting["fixed_impressions"]:
        facts.append("fixed impressions")
    caption = "Left, the revenue lost. Right, the change in each group's selection rate."
    chart = Chart("who-pays", "What each rule costs, and who pays", caption, _draw_costs(rows, series))
    notes = map(replace_parameters_with_flags, comparison.notes)
    descriptions = {row.agent: _DESCRIPTIONS[row.agent] for row in comparison.results}
    sections = [
        Section("", [chart, tables.build_findings(comparison.results)]),
        Section("Notes", [*tables.list_warnings(comparison.results), *notes]),
        Section("Tables", _build_tables(rows)),
        Section("Rules", [_build_rule_table(comparison.rules, setting)]),
        Section("Terms", [Glossary("Rules", descriptions), Glossary("Scores", _GLOSSARY)]),
    ]
    return Page("The price of fair ad delivery", Path(setting["file"]).name, sections, facts, series)


def _build_tables(rows: list[Row]) -> list[Element]:
    rates = [tables.build_rate_table(rows, name) for name in CRITERIA]
    held_out = [tables.build_held_out_table(rows)] if tables.has_held_out_scores(rows[0]) else []
    ratios = [tables.build_ratio_table(rows)] if "min_ratio" in rows[0].setting else []
    return [
        tables.build_cost_table(rows),
        tables.build_selection_table(rows),
        *ratios,
        *held_out,
        Collapsible("All five rates", rates),
    ]


def _build_rule_table(rules: dict[str, ThresholdRule], setting: dict[str, float]) -> Table:
    rows = [
        [name, group, rule.describe_group(index), f"{setting[f'alternative_value.{group}']:g}"]
        for name, rule in rules.items()
        for index, group in enumerate(rule.groups)
    ]
    note = "Each rule is saved beside this page as <rule>.json, which fairenvs.ThresholdRule.load reads."
    return Table(
        "The decision of each rule",
        ["rule", "group", "decision by score", "alternative value"],
        rows,
        note,
        label_column_count=3,
    )


@with_report_style
def _draw_costs(rows: list[Row], series: dict[str, SeriesStyle]) -> ReportFigure:
    baseline = rows[0]
    shifts = {
        group: np.array(
            [100 * (row.groups[group]["selection_rate"].mean - scores["selection_rate"].mean) for row in rows]
        )
        for group, scores in baseline.groups.items()
    }
    groups = sorted(shifts, key=lambda group: -abs(shifts[group]).max())[:MAX_GROUP_PANELS]
    panels = [("Revenue lost", "%", np.array([100 - row.scores["utility_percent"].mean for row in rows]))]
    panels += [(group, "Percentage points", shifts[group]) for group in shifts if group in groups]
    note = ""
    if len(groups) < len(shifts):
        note = f"Shows the {len(groups)} of {len(shifts):,} groups with the largest changes."
    names = [row.agent for row in rows]
    figure, (axes,) = create_row_panels(names, 1, len(panels), note=note)
    for panel, (title, unit, values) in zip(axes, panels, strict=True):
        panel.barh(range(len(rows)), values, 0.6, color=[series[name].color for name in names])
        primitives.share_scale(panel, reference=0, horizontal=True)
        panel.set_title(format_label(title, count_fitting_characters(panel) - 2))
        panel.set_xlabel(unit)
    # A common scale makes the groups comparable.
    limits = [panel.get_xlim() for panel in axes[1:]]
    for panel in axes[1:]:
        panel.set_xlim(np.min(limits), np.max(limits))
    return figure
