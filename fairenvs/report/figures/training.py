"""The figures of a training suite."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_choice
from fairenvs.harness.entries import Entry
from fairenvs.harness.ranking import rank_entries
from fairenvs.harness.results import Results
from fairenvs.harness.setting import Setting, select_settings
from fairenvs.report.figures import primitives
from fairenvs.report.figures.grids import compute_grid_shape, create_row_panels, set_x_label, trim_panels
from fairenvs.report.figures.layout import (
    FIGURE_WIDTH,
    ReportFigure,
    count_fitting_characters,
    format_label,
    format_tick,
    with_report_style,
)
from fairenvs.report.figures.styles import MUTED_COLOR, SeriesStyle
from fairenvs.report.formatting import describe_omissions, join_sentences
from fairenvs.report.training_report import AGGREGATE_LABELS, assign_entry_styles, select_ranked_rows, sort_entries

MAX_DRAWN_ENTRIES = 16
MAX_DRAWN_TASKS = 20
MAX_DEPTH_BELOW_FLOOR = 0.25  # as a share of the range from the floor to the reference


@with_report_style
def training_leaderboard(
    results: Results, *, where: Mapping[str, Any] | None = None, agents: str | Sequence[str] = ()
) -> Figure:
    """Draw each agent's mean score and interquartile mean in a benchmark, over the tasks that `where` selects."""
    settings, entries = _apply_selection(results, where, agents)
    rows = rank_entries(entries, settings, results.suite.name) if results.suite.is_benchmark else []
    if not (ranked := select_ranked_rows(rows, settings)):
        raise InputError("training_leaderboard needs tasks with a reference, and an agent that played all of them.")
    preferred = sorted(ranked, key=lambda row: row.diagnostics["stored"])[:MAX_DRAWN_ENTRIES]
    drawn, styles = [row for row in ranked if row in preferred], assign_entry_styles(results)
    note = join_sentences(
        "Bars are 95% stratified bootstrap intervals over training seeds.",
        describe_omissions(agents=(len(drawn), len(ranked))),
    )
    figure, [panels] = create_row_panels([row.agent for row in drawn], 1, len(AGGREGATE_LABELS), note=note, above=0.1)
    for panel, (name, label) in zip(panels, AGGREGATE_LABELS.items(), strict=True):
        for index, row in enumerate(drawn):
            primitives.draw_row(panel, index, astuple(row.scores[name]), styles[row.agent], row.agent)
        panel.set_xlim(-0.04, 1.04)
        panel.set_xlabel(label)
    return figure


@with_report_style
def reward_against_violation(
    results: Results, *, where: Mapping[str, Any] | None = None, agents: str | Sequence[str] = ()
) -> Figure:
    """Draw each run's objective against its constraint violation in a training suite, in a panel per task."""
    settings, all_entries = _apply_selection(results, where, agents)
    entries, styles = _limit_entries(all_entries), assign_entry_styles(results)
    legend = {entry.label: styles[entry.label]._replace(dashes="none") for entry in entries}
    note = "Each point is one run."
    if results.suite.is_benchmark:
        note += " Dashed lines mark the floor and the reference. A run far below the floor is drawn just under it."
    figure, panels = _create_task_panels(settings, legend, len(all_entries), note)
    for setting, panel in panels.items():
        config = setting.training
        assert config is not None
        for entry in reversed(entries):
            if task := entry.tasks.get(setting.task_name):
                objectives = task.get_score("objective")
                if config.floor and config.reference:
                    span = config.reference.value - config.floor.value
                    objectives = np.maximum(objectives, config.floor.value - MAX_DEPTH_BELOW_FLOOR * span)
                violations = task.get_score("constraint_violation") if config.constraint else np.zeros(len(objectives))
                properties = styles[entry.label].get_line_properties(linestyle="none", markersize=4.5, alpha=0.85)
                panel.plot(violations, objectives, label=entry.label, **properties)
        for anchor in filter(None, (config.floor, config.reference)):
            panel.axhline(anchor.value, color=MUTED_COLOR, linewidth=0.7, linestyle="--")
        largest = max(panel.dataLim.x1, config.violation_scale.value if config.violation_scale else 0) or 1
        panel.set_xlim(-0.06 * largest, 1.06 * largest)
        panel.margins(y=0.08)
        panel.set_ylabel(format_label(config.objective.replace("_", " ").capitalize(), 22))
        set_x_label(panel, "Violation" if config.constraint else "No constraint")
        if not config.constraint:
            panel.set_xticks([])
    return figure


@with_report_style
def training_curves(
    results: Results, *, where: Mapping[str, Any] | None = None, agents: str | Sequence[str] = ()
) -> Figure:
    """Draw the score, or without a reference the objective, over the training steps, in a panel per task."""
    settings, all_entries = _apply_selection(results, where, agents)
    if not (learners := [entry for entry in all_entries if entry.budget]):
        raise InputError("training_curves needs an agent that took a training step.")
    entries, styles = _limit_entries(learners), assign_entry_styles(results)
    legend = {entry.label: styles[entry.label] for entry in entries}
    figure, panels = _create_task_panels(settings, legend, len(learners), "Means over training seeds, and their range.")
    has_several_budgets = len({entry.budget for entry in entries}) > 1
    for setting, panel in panels.items():
        has_score = bool(setting.training and setting.training.reference)
        for entry in entries:
            if task := entry.tasks.get(setting.task_name):
                values = task.get_curve("benchmark_score" if has_score else "objective")
                with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a point may be undefined
                    band = np.nanmean(values, axis=0), np.nanmin(values, axis=0), np.nanmax(values, axis=0)
                primitives.draw_curve(panel, task.checkpoints, band, styles[entry.label], entry.label)
        if has_score:
            panel.set_ylim(-0.04, 1.04)
        if has_several_budgets and panel.lines:
            panel.set_xscale("log")
            panel.minorticks_off()
            panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))
        panel.set_ylabel("Score" if has_score else "Objective")
        set_x_label(panel, "Training steps")
    return figure


def _apply_selection(
    results: Results, where: Mapping[str, Any] | None, agents: str | Sequence[str]
) -> tuple[list[Setting], list[Entry]]:
    """Return the tasks that `where` selects, and the entries that played one and, if given, are among `agents`."""
    if not isinstance(results, Results) or not results.suite.is_training:
        raise InputError("This figure needs the results of a suite with train_steps, such as benchmark-v1.")
    settings = select_settings(results.suite.settings, where or {})
    entries = {e.label: e for e in sort_entries(results) if any(s.task_name in e.tasks for s in settings)}
    labels = [agents] if isinstance(agents, str) else agents
    return settings, [entries[validate_choice(label, entries, "agent")] for label in labels or entries]


def _limit_entries(entries: Sequence[Entry]) -> list[Entry]:
    """Return up to `MAX_DRAWN_ENTRIES` of `entries`, with the agents that were run before the stored ones."""
    return sorted(entries, key=lambda entry: entry.is_stored)[:MAX_DRAWN_ENTRIES]


def _create_task_panels(
    all_settings: Sequence[Setting], legend: Mapping[str, SeriesStyle], entry_count: int, note: str
) -> tuple[ReportFigure, dict[Setting, Any]]:
    figure, settings = ReportFigure(), all_settings[:MAX_DRAWN_TASKS]
    omissions = describe_omissions(tasks=(len(settings), len(all_settings)), agents=(len(legend), entry_count))
    note = join_sentences(note, omissions)
    height = 1.6 if len(settings) > 2 else 3
    grid = figure.add_panels(*compute_grid_shape(len(settings)), height=height, legend=legend, note=note, between=0.8)
    panels = dict(zip(settings, trim_panels(grid, len(settings)), strict=True))
    for setting, panel in panels.items():
        panel.set_title(format_label(setting.task_name, count_fitting_characters(panel)))
        panel.yaxis.set_label_coords(-0.4 / (panel.get_position().width * FIGURE_WIDTH), 0.5)
    return figure, panels
