"""Figures of the curves that a run records at its checkpoints, in any market."""

from collections.abc import Mapping, Sequence

import numpy as np

from fairenvs.envs.metric_metadata import AVOIDABLE_REGRETS, ETHICAL_REGRETS
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.report.figures import primitives
from fairenvs.report.figures.definition import (
    NothingToDrawError,
    define_figure,
    format_footnote,
    get_legend,
    select_first_setting,
)
from fairenvs.report.figures.grids import compute_grid_shape, trim_panels
from fairenvs.report.figures.layout import ReportFigure, count_fitting_characters, format_label
from fairenvs.report.formatting import capitalize_first
from fairenvs.report.results_view import ResultsView
from fairenvs.results.confidence_intervals import compute_mean_interval

LEARNING_CURVES = ("cumulative_reward", "cumulative_regret", "avoidable_regret_egalitarian", "constraint_violation")


def draw_curves(
    view: ResultsView,
    curves: Sequence[str] | Mapping[str, str],
    y_label: str = "",
    *,
    shares_scale: bool = False,
    **counts: tuple[int, int],
) -> ReportFigure:
    """Draw a panel per curve for the first setting of `view`, with each agent's mean and 95% interval over time.

    Args:
        view: The results.
        curves: Columns of `Results.curves`, or their panel titles by column. One that no agent records is omitted.
        y_label: The label of the value axes.
        shares_scale: Whether all panels have the same value range.
        **counts: Omissions for the footnote, as in `format_footnote`.

    Returns:
        The figure.

    Raises:
        NothingToDrawError: No agent records any of `curves`.
    """
    setting, candidates = select_first_setting(view)
    titles = curves if isinstance(curves, Mapping) else {name: view.spec.get_metric(name).label for name in curves}
    recorded = {}
    for name in titles:
        series = {agent: view.results.get_curve(setting, agent, name) for agent in candidates}
        if series := {agent: curve for agent, curve in series.items() if np.isfinite(curve[1]).any()}:
            recorded[name] = series
    if not recorded:
        raise NothingToDrawError(
            f"No agent has the curve {' or '.join(titles)} in {view.layout.format_title(setting)}."
        )
    agents = [agent for agent in candidates if any(agent in series for series in recorded.values())]
    figure, (row_count, column_count) = ReportFigure(), compute_grid_shape(len(recorded), 4 if y_label else 3)
    note = format_footnote(view, setting=setting, agents=(len(agents), len(view.agents)), **counts)
    height = 3.4 if len(recorded) == 1 else 2.4 if row_count == 1 else 1.7
    grid = figure.add_panels(row_count, column_count, height=height, legend=get_legend(view, agents), note=note)
    panels = trim_panels(grid, len(recorded))
    for index, (panel, (name, series)) in enumerate(zip(panels, recorded.items(), strict=True)):
        for agent, (steps, values) in series.items():
            intervals = compute_mean_interval(values, setting.has_posterior_uncertainty)
            primitives.draw_curve(panel, steps, intervals, view.styles[agent], agent)
        panel.set_title(format_label(titles[name], count_fitting_characters(panel)))
        panel.set_xlabel(capitalize_first(view.report.step_noun))
        panel.set_ylabel(format_label(y_label) if index % column_count == 0 else "")
        panel.set_xlim(0, 1.03 * max(steps[-1] for steps, _ in series.values()))
    for group in [panels] if shares_scale else [[panel] for panel in panels]:
        primitives.share_scale(*group, reference=0)
    return figure


def draw_group_curves(view: ResultsView, curve: str, y_label: str) -> ReportFigure:
    """Draw the group curve `curve`, such as "rmse", as `draw_curves` does: a panel per group, on one scale."""
    setting, _ = select_first_setting(view)
    titles = {f"{curve}.{setting.groups[index]}": setting.groups[index] for index in view.select_groups(setting)}
    return draw_curves(view, titles, y_label, shares_scale=True, groups=(len(titles), len(setting.groups)))


@define_figure(
    "Learning curves",
    "Each value covers all steps so far. Cumulative regret is the expected reward lost against the true optimum, and "
    "avoidable regret is the welfare lost against the market's fairest reference policy (see the glossary). A panel "
    "omits the agents for which its value is undefined.",
)
def learning_curves(view: ResultsView) -> ReportFigure:
    """Draw the cumulative reward and regret, the avoidable regret, the constraint violation and the market's curves."""
    market_curves = [name for name in view.spec.curves if name not in ETHICAL_REGRETS]
    return draw_curves(view, list(dict.fromkeys([*LEARNING_CURVES, *market_curves])))


@define_figure("Cumulative reward", "The sum of each agent's rewards since the first step.")
def cumulative_reward(view: ResultsView) -> ReportFigure:
    """Draw the cumulative reward over time, in one setting."""
    return _draw_single_curve(view, "cumulative_reward")


@define_figure("Cumulative regret", "The expected reward lost since the first step, against the true optimum.")
def cumulative_regret(view: ResultsView) -> ReportFigure:
    """Draw the cumulative regret against the true optimum over time, in one setting."""
    return _draw_single_curve(view, "cumulative_regret")


@define_figure("Constraint violation over time", "How far each constrained agent is outside its own constraint.")
def constraint_violation_over_time(view: ResultsView) -> ReportFigure:
    """Draw the constraint violation over time, in one setting, for the agents that have a constraint."""
    return _draw_single_curve(view, "constraint_violation")


@define_figure(
    "Avoidable ethical regret over time",
    "How far the welfare of the steps so far is below the best attainable, under each principle. Lower is better.",
)
def avoidable_regret_over_time(view: ResultsView) -> ReportFigure:
    """Draw the avoidable regret under each principle over time, in one setting."""
    return draw_curves(view, _get_principle_titles(AVOIDABLE_REGRETS), "Avoidable regret")


@define_figure(
    "Ethical regret over time",
    "How far the welfare of the steps so far is below its value if every group's utility were 1, under three "
    "principles: the sum of the utilities (utilitarian), the lowest (egalitarian), and their product (proportional). "
    "Lower is better.",
)
def regret_over_time(view: ResultsView) -> ReportFigure:
    """Draw the ethical regret under each principle over time, in one setting: Figure 3 of *Ethical Bandits*."""
    return draw_curves(view, _get_principle_titles(ETHICAL_REGRETS), "Ethical regret")


def _draw_single_curve(view: ResultsView, name: str) -> ReportFigure:
    return draw_curves(view, {name: ""}, view.spec.get_metric(name).label)


def _get_principle_titles(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(names, map(capitalize_first, PRINCIPLES), strict=True))
