"""The figure of the exact trade-off between clicks and the worst-off provider's exposure."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from fairenvs.harness.setting import Setting
from fairenvs.markets.items.report import FLOORS, Frontier, list_frontiers
from fairenvs.report.figures.comparisons import draw_agent_point
from fairenvs.report.figures.definition import NothingToDrawError, define_figure, format_footnote
from fairenvs.report.figures.layout import ReportFigure, count_fitting_characters, format_label
from fairenvs.report.figures.styles import (
    BLUE,
    CHARCOAL,
    DASH_PATTERNS,
    GREEN,
    ORANGE,
    PINK,
    TEXT_COLOR,
    VERMILION,
    SeriesStyle,
    assign_styles,
)
from fairenvs.report.results_view import ResultsView
from fairenvs.report.suite_tables import describe_window

FRONTIER_LABEL = "exact frontier"
GROUP_COLORS = (BLUE, GREEN, VERMILION, ORANGE, PINK, CHARCOAL)


@define_figure(
    "The price of a floor on exposure",
    "Above, the line is the most clicks that a policy can earn without seeing the group, while every provider has at "
    "least this exposure ratio. Each point is one setting of an agent, which falls below the line by what learning "
    "costs it. Below is each group's utility along the line.",
    markets=("featuring", "contextual"),
)
def exposure_frontier(view: ResultsView) -> ReportFigure:
    """Draw the most clicks under each floor on exposure, with the agents as points, and each group's utility."""
    if not (frontiers := list_frontiers(view)):
        raise NothingToDrawError("exposure_frontier needs a market without a lifetime that is small enough to solve.")
    names = {agent: view.results.agents[agent].name for agent in view.selected_agents or view.agents}
    styles, frontier_style = assign_styles(dict.fromkeys(names.values())), SeriesStyle(TEXT_COLOR, "")
    legend = {FRONTIER_LABEL: frontier_style} | {name: style._replace(dashes="none") for name, style in styles.items()}
    windows = " or ".join(dict.fromkeys(describe_window(view, setting) for setting in frontiers))
    note = format_footnote(view, f"Each run has {windows}.", settings=(len(frontiers), len(view.settings)))
    figure = ReportFigure()
    panels = figure.add_panels(2, len(frontiers), height=2.5, legend=legend, note=note, above=(0.45, 0.1), below=0.52)
    for (setting, frontier), (click_panel, utility_panel) in zip(frontiers.items(), panels.T, strict=True):
        click_panel.plot(
            FLOORS, frontier.clicks.mean(axis=0), **frontier_style.get_line_properties(label=FRONTIER_LABEL)
        )
        ratio = view.get_measure("minimum_exposure_ratio")
        points = [draw_agent_point(click_panel, view, setting, a, ratio, styles[name]) for a, name in names.items()]
        clicks = np.append(frontier.clicks.mean(axis=0), [y for _, y in points])
        # Wide intervals must not set the scale.
        click_panel.set_ylim(0.97 * np.nanmin(clicks), 1.03 * np.nanmax(clicks))
        click_panel.set_title(format_label(view.layout.format_title(setting), count_fitting_characters(click_panel), 2))
        _draw_utilities(utility_panel, view, setting, frontier)
        for panel in (click_panel, utility_panel):
            panel.set_xlim(-0.03, 1.03)
            panel.grid(True, axis="x")
            panel.set_xlabel(ratio.label)
    panels[0, 0].set_ylabel(view.reward.label)
    panels[1, 0].set_ylabel("Utility on the frontier")
    return figure


def _draw_utilities(panel: Axes, view: ResultsView, setting: Setting, frontier: Frontier) -> None:
    utilities, groups = frontier.utilities.mean(axis=0), view.select_groups(setting, len(GROUP_COLORS))
    lines = [
        panel.plot(FLOORS, utilities[:, group], color=color, linestyle=dashes)[0]
        for group, color, dashes in zip(groups, GROUP_COLORS, cycle(DASH_PATTERNS))
    ]
    labels = [format_label(setting.groups[group], 16) for group in groups]
    panel.legend(lines, labels, fontsize=8, frameon=True, edgecolor="none")
