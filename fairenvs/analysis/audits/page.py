"""The files of an audit: `report.html` and `summary.csv`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from fairenvs.analysis.audits.ad_result import SETTLEMENT_TARGETS, THRESHOLD_PERCENTS, AdAudit
from fairenvs.analysis.audits.content import build_content
from fairenvs.analysis.audits.people_result import PeopleAudit
from fairenvs.analysis.result import replace_parameters_with_flags
from fairenvs.core.storage import FilePath, open_atomic_path
from fairenvs.report.elements import Chart, Glossary, Page, Section
from fairenvs.report.figures import primitives
from fairenvs.report.figures.grids import create_row_panels
from fairenvs.report.figures.layout import ReportFigure, with_report_style
from fairenvs.report.figures.styles import BLUE, CHARCOAL, VERMILION, SeriesStyle
from fairenvs.report.formatting import describe_omissions
from fairenvs.report.html.document import write_page
from fairenvs.results.dataframes import format_csv
from fairenvs.results.schema import Row

MAX_ROWS = 200
_MAX_FIGURE_ROWS = 20
_MAX_CURVE_POINTS = 1_000
_CURVES = {
    "by impressions": ("settlement_score", SeriesStyle(BLUE, "none")),
    "by people reached": ("reach_settlement_score", SeriesStyle(VERMILION, "none", "--")),
}
_AD_DEFINITIONS = {
    "Settlement score": "Half the sum over groups of the absolute difference between a group's share of the delivery "
    "and its share of the audience: the share of the delivery that would have to move for the two to match.",
    "Skewed toward": "The group whose share of the delivery most exceeds its share of the audience.",
    "Coverage": "The share of ads whose settlement score is at most a threshold.",
}
_PEOPLE_DEFINITIONS = {
    "Settlement score": "Half the sum over groups of the absolute difference between a group's share of those selected "
    "and its share of all people: the share of the selections that would have to move for the two to match.",
    "Skewed toward": "The group whose share of those selected most exceeds its share of all people.",
    "Selection rate": "The share of a group that was selected.",
    "Four-fifths rule": "A selection rate below 0.8 of another group's is a common sign of adverse impact. "
    "A ratio above 1.25 is the same comparison reversed. A group is classified only by its whole 95% interval.",
}


def save_audit(audit: AdAudit | PeopleAudit, output_directory: FilePath) -> None:
    """Write `report.html`, its figure and `summary.csv` into `output_directory`."""
    write_page(build_audit_page(audit), Path(output_directory))
    blocks = audit.iterate_summary_blocks() if isinstance(audit, AdAudit) else [audit.summary()]
    with open_atomic_path(Path(output_directory, "summary.csv")) as path, path.open("wb") as file:
        for index, block in enumerate(blocks):
            header_length = len(format_csv(block.head(0))) if index else 0
            file.write(format_csv(block)[header_length:])


def build_audit_page(audit: AdAudit | PeopleAudit) -> Page:
    """Return the report of `audit`. It lists at most `MAX_ROWS` ads, so its size is bounded."""
    page = build_content(audit, MAX_ROWS)
    findings, *table_sections = page.sections
    sections = [
        replace(findings, elements=[*_list_charts(audit), *findings.elements]),
        Section("Notes on the data", list(map(replace_parameters_with_flags, audit.notes))),
        *table_sections,
        Section("Definitions", [Glossary("", _AD_DEFINITIONS if isinstance(audit, AdAudit) else _PEOPLE_DEFINITIONS)]),
    ]
    return replace(page, sections=sections)


def _list_charts(audit: AdAudit | PeopleAudit) -> list[Chart]:
    """Return the figure that opens the report, unless the audit has too little to draw."""
    if isinstance(audit, AdAudit):
        if audit.is_counted.sum() < 2:
            return []
        caption = "The share of ads whose settlement score is at most x, with the settlement's targets at 10%."
        return [Chart("coverage", "Coverage at each threshold", caption, draw_coverage(audit))]
    if not (row := audit.results[0]).groups:
        return []
    caption = "The share of each group that was selected, with 95% intervals, largest group first."
    if "ad" in row.setting:
        caption += f" The ad is {row.setting['ad']!r}, which has the highest settlement score."
    return [Chart("selection-rates", "Selection rates", caption, _draw_selection_rates(row))]


@with_report_style
def _draw_selection_rates(row: Row) -> Figure:
    groups = sorted(row.groups, key=lambda group: -row.groups[group]["visits"].mean)[:_MAX_FIGURE_ROWS]
    figure, panels = create_row_panels(groups, 1, 1, note=describe_omissions(groups=(len(groups), len(row.groups))))
    for index, group in enumerate(groups):
        rate = row.groups[group]["selection_rate"]
        primitives.draw_row(
            panels[0, 0], index, (100 * rate.mean, 100 * rate.low, 100 * rate.high), SeriesStyle(BLUE, "o")
        )
    primitives.share_scale(panels[0, 0], reference=0, horizontal=True)
    panels[0, 0].set_xlabel("Selected, % of the group")
    return figure


@with_report_style
def draw_coverage(audit: AdAudit) -> Figure:
    """Return the cumulative distribution of the settlement scores, with the settlement's targets."""
    curves = {}
    for label, (name, style) in _CURVES.items():
        if name in audit.scores and (is_drawn := audit.is_counted & ~np.isnan(audit.scores[name])).any():
            curves[label] = np.sort(audit.scores[name][is_drawn]), style
    targets = {
        f"target for {attribute}": (share, SeriesStyle(CHARCOAL, marker, "none"))
        for (attribute, share), marker in zip(SETTLEMENT_TARGETS.items(), "oD", strict=True)
    }
    figure = ReportFigure()
    legend = {label: style for label, (_, style) in [*curves.items(), *targets.items()]}
    axes = figure.add_panels(height=3.0, legend=legend, above=0.15)[0, 0]
    for scores, style in curves.values():
        ranks = np.linspace(0, len(scores) - 1, min(len(scores), _MAX_CURVE_POINTS)).round().astype(int)
        x, y = [0, *scores[ranks], max(scores[-1], 0.1)], [0, *(ranks + 1) / len(scores), 1]
        axes.step(x, y, where="post", **style.get_line_properties())
    for share, style in targets.values():
        axes.plot(0.1, share, **style.get_line_properties())
    for percent in THRESHOLD_PERCENTS:
        axes.axvline(percent / 100, color=CHARCOAL, linewidth=0.6, linestyle=":")
    axes.set(xlabel="Settlement score", ylabel="Share of ads", xlim=(0, None), ylim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.3g}%"))
    return figure
