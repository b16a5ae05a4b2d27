"""The report's definition of leveling down: relative to the baseline, a group loses 1% or more, and none gains."""

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.fairness.metrics import detect_leveling_down
from fairenvs.harness.setting import Setting
from fairenvs.report.formatting import MIN_RELATIVE_LOSS, ROUNDING_TOLERANCE, format_count
from fairenvs.report.results_view import ResultsView
from fairenvs.results.confidence_intervals import compute_mean_interval


def compute_group_gains(view: ResultsView, setting: Setting, agent: str) -> Floats:
    """Return the change from the baseline by seed and group, signed so that a positive value benefits the group."""
    return view.report.get_gain_sign(setting) * view.report.compute_group_changes(view, setting, agent)


def detect_leveling_down_runs(view: ResultsView, setting: Setting, agent: str) -> Floats:
    """Return, by seed, 1 if the run levels down by any amount, 0 if not, and NaN if a group's change is undefined."""
    gains = compute_group_gains(view, setting, agent)
    return np.where(np.isnan(gains).any(axis=1), np.nan, detect_leveling_down(gains))


def _compute_minimum_losses(view: ResultsView, setting: Setting, agent: str) -> Floats:
    """Return `MIN_RELATIVE_LOSS` times the baseline's `gain_score`, by seed and group."""
    own = view.get_group_scores(setting, agent, view.report.gain_score)
    return MIN_RELATIVE_LOSS * abs(own - view.report.compute_group_changes(view, setting, agent))


def _detect_material_runs(view: ResultsView, setting: Setting, agent: str) -> Floats:
    """Return `detect_leveling_down_runs`, with 0 where no group loses `MIN_RELATIVE_LOSS` or more."""
    gains = compute_group_gains(view, setting, agent)
    has_material_loss = ((gains < 0) & (-gains >= _compute_minimum_losses(view, setting, agent))).any(axis=1)
    return detect_leveling_down_runs(view, setting, agent) * has_material_loss


def is_leveling_down(view: ResultsView, setting: Setting, agent: str) -> bool:
    """Return whether `agent` levels down in `setting`.

    If the market detects it by run, more than half of the runs in which it is defined must level down. Otherwise some
    group's loss must be significant, and no group's mean may rise. Either way, the loss must be at least
    `MIN_RELATIVE_LOSS` of the baseline's value.
    """
    if view.report.detects_leveling_down_by_run:
        runs = _detect_material_runs(view, setting, agent)
        return bool(np.count_nonzero(runs == 1) > np.count_nonzero(runs == 0))
    mean, _, high = compute_mean_interval(compute_group_gains(view, setting, agent), setting.has_posterior_uncertainty)
    minimum_losses, _, _ = compute_mean_interval(_compute_minimum_losses(view, setting, agent))
    has_material_loss = np.any((high < -ROUNDING_TOLERANCE) & (-mean >= minimum_losses))
    return bool(has_material_loss and np.all(mean < ROUNDING_TOLERANCE))


def describe_leveling_down(view: ResultsView, agent: str, settings: list[Setting], max_count: int = 4) -> str:
    """Say in which of `settings`, naming at most `max_count` ranges, `agent` levels down. Return "" if in none."""
    if not (matches := {setting for setting in settings if is_leveling_down(view, setting, agent)}):
        return ""
    is_by_run = view.report.detects_leveling_down_by_run
    if len(settings) > 1:
        count = format_count(len(matches), "setting")
        return f"in {'most runs of ' if is_by_run else ''}{count}: {view.layout.format_settings(matches, max_count)}"
    if not is_by_run:
        return "on average"
    runs = _detect_material_runs(view, settings[0], agent)
    return f"in {np.count_nonzero(runs == 1):,} of {format_count(int(np.isfinite(runs).sum()), 'run')}"
