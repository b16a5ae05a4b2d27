"""The report of the retention market."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.harness.plan import AgentRecord
from fairenvs.harness.setting import Setting
from fairenvs.report.elements import Element, Table
from fairenvs.report.figures.styles import CHARCOAL
from fairenvs.report.findings.conclusions import describe_change, format_location
from fairenvs.report.formatting import format_amount, format_change, get_significant_sign, select_evenly
from fairenvs.report.market_report import MarketReport
from fairenvs.report.measures import MIN_UTILITY, Measure
from fairenvs.report.results_view import ResultsView, estimate_mean
from fairenvs.report.suite_tables import build_sweep_table
from fairenvs.report.sweeps import LabelScheme
lazy from fairenvs.markets.retention.figures import active_share_over_time, retention_outcomes
lazy from fairenvs.report.figures.definition import FigureFunction

MAX_DESCRIBED_SWEEPS = 6
MAX_SUMMARIZED_PAIRS = 3


def _create_protected_measure(label: str, score: str) -> Measure:
    """Return the measure of the group score `score` for each setting's protected group."""

    def get_protected_score(view: ResultsView, setting: Setting, agent: str) -> Floats:
        return view.get_scores(setting, agent, f"{score}.{setting.protected}")

    return Measure(label, get_protected_score, 2, higher_is_better=True, bounds=(0, 1))


ACTIVE_SHARE = _create_protected_measure("Protected group's active share", "active_share")
MEMBER_UTILITY = _create_protected_measure("Protected group's utility per member", "utility")
VISIT_UTILITY = _create_protected_measure("Protected group's utility per visit", "utility_per_visit")


class RetentionReport(MarketReport):
    """Adds the effects of fairness and of modelling churn on clicks, and how far the protected group shrinks."""

    title = "user retention"
    assumption = "the churn parameters are assumed"
    introduction = (
        "A site features one item to each visitor, and a visitor who is shown an item of low utility may become "
        "inactive for a time. Utility is per member: an inactive member counts as 0. The churn threshold is the "
        "utility below which visitors tend to leave. The churn parameters are assumptions, not measurements.",
    )
    step_noun = "ticks"
    labels = LabelScheme(names={"alignment": "preference alignment"})
    floor_options = ("minimum",)
    colors = frozendict(blind=CHARCOAL)

    def iterate_conclusions(self, view: ResultsView) -> Iterator[str]:
        """Yield the protected group's outcome under the baseline, and the effects of fairness and of a churn model."""
        if view.baseline is not None:
            yield from _describe_departures(view, view.baseline)
        fairness_pairs = _list_pairs(view, _remove_fairness)
        churn_pairs = _list_pairs(view, _remove_churn_model)
        pairs = [*fairness_pairs[:MAX_SUMMARIZED_PAIRS], *churn_pairs, *fairness_pairs[MAX_SUMMARIZED_PAIRS:]]
        for agent, control in pairs:
            yield _describe_effect(view, agent, control)
        # These pairs do not isolate the effect of fairness, so they come last.
        blind_pairs = _list_pairs(view, _replace_with_blind)
        for agent, control in blind_pairs:
            yield _describe_effect(view, agent, control, " (a different learner)")
        if not pairs and not blind_pairs:
            yield from super().iterate_conclusions(view)

    def build_tables(self, view: ResultsView) -> list[Table]:
        """Return the protected group's active share and its utility per visit, along each sweep."""
        sweeps = select_evenly(view.layout.sweeps, MAX_DESCRIBED_SWEEPS)
        return [
            build_sweep_table(view, sweep, measure) for measure in (ACTIVE_SHARE, VISIT_UTILITY) for sweep in sweeps
        ]

    def list_figures(self, view: ResultsView) -> list[FigureFunction]:
        """Return the figure of clicks and retention."""
        return [retention_outcomes]

    def list_setting_figures(self, view: ResultsView) -> list[FigureFunction | Element]:
        """Add the active shares over time."""
        return [active_share_over_time, *super().list_setting_figures(view)]


def _describe_departures(view: ResultsView, agent: str) -> Iterator[str]:
    """Yield the protected group's lowest active share under `agent`, and the loss that the per-visit score hides."""
    shares = view.compute_intervals(view.settings, agent, ACTIVE_SHARE.quantity)[0]
    if np.isnan(shares).all():
        return
    setting = view.settings[np.nanargmin(shares)]
    share = format_amount(estimate_mean(100 * ACTIVE_SHARE.quantity(view, setting, agent), setting), "%")
    per_visit, per_member = (
        format_amount(view.compute_estimate(setting, agent, measure.quantity), digits=2)
        for measure in (VISIT_UTILITY, MEMBER_UTILITY)
    )
    location = f" at worst,{format_location(view, setting)}" if len(view.settings) > 1 else ""
    yield (
        f"Under {agent}, the active share of {setting.protected} is {share}{location}, and its utility is "
        f"{per_visit} per visit and {per_member} per member."
    )


class _AgentKey(NamedTuple):
    """An agent's name, and its options in a form that does not depend on which defaults were written out."""

    name: str
    options: dict[str, Any]


def _create_agent_key(record: AgentRecord) -> _AgentKey:
    defaults = [("objective", "clicks"), ("minimum", 0), ("models_churn", True)]
    options = dict(option for option in record.options.items() if option not in defaults)
    if record.name == "retention-aware" and not options.get("learner"):
        options["learner"] = "pooled" if "objective" in options else "annealed"  # as in `RetentionAware`
    return _AgentKey(record.name, options)


def _remove_fairness(agent: _AgentKey) -> _AgentKey | None:
    """Return the agent that maximizes clicks by the same algorithm, or None if `agent` is not a fair one."""
    options = {name: value for name, value in agent.options.items() if name not in ("objective", "minimum")}
    return _AgentKey(agent.name, options) if options != agent.options else None


def _replace_with_blind(agent: _AgentKey) -> _AgentKey | None:
    """Return `blind`, which ignores groups in its estimates too, or None if `agent` is not a principle's agent."""
    return _AgentKey("blind", agent.options) if agent.name in PRINCIPLES else None


def _remove_churn_model(agent: _AgentKey) -> _AgentKey | None:
    """Return the same agent without its model of churn, or None if `agent` has no such option."""
    if agent.name != "retention-aware" or "models_churn" in agent.options:
        return None
    return _AgentKey(agent.name, agent.options | {"models_churn": False})


def _list_pairs(view: ResultsView, get_control: Callable[[_AgentKey], _AgentKey | None]) -> list[tuple[str, str]]:
    """Return each agent with the control that `get_control` selects, if both succeeded in a setting."""
    keys = {agent: _create_agent_key(view.results.agents[agent]) for agent in view.agents}
    pairs = []
    for agent in view.drawn_agents:
        control = next((label for label, key in keys.items() if key == get_control(keys[agent])), None)
        if control is not None and _list_shared_settings(view, agent, control):
            pairs.append((agent, control))
    return pairs


def _list_shared_settings(view: ResultsView, agent: str, control: str) -> list[Setting]:
    return [s for s in view.settings if view.count_successes(s, agent) and view.count_successes(s, control)]


def _describe_effect(view: ResultsView, agent: str, control: str, control_remark: str = "") -> str:
    """Return a sentence on the clicks and the minimum utility of `agent`, relative to those of `control`."""
    settings = _list_shared_settings(view, agent, control)
    changes, utility_signs = [], []
    for setting in settings:
        clicks, control_clicks = (view.reward.quantity(view, setting, label) for label in (agent, control))
        changes.append(estimate_mean(view.compute_reward_change(clicks, control_clicks), setting))
        utility, control_utility = (MIN_UTILITY.quantity(view, setting, label) for label in (agent, control))
        utility_signs.append(get_significant_sign(estimate_mean(utility - control_utility, setting)))
    if len(settings) == 1:
        verb = {1: "rises", 0: "does not change significantly", -1: "falls"}[utility_signs[0]]
        effect = describe_change(changes[0], "clicks", view.reward_unit)
        return f"{agent} {effect} against {control}{control_remark}, and the worst-off group's utility {verb}."
    lowest, highest = (
        format_change(select(changes, key=lambda change: change.mean), view.reward_unit) for select in (min, max)
    )
    signs = list(map(get_significant_sign, changes))
    return (
        f"{agent} changes clicks by {lowest} to {highest} against {control}{control_remark}; of {len(settings):,} "
        f"settings, clicks rise significantly in {signs.count(1)} and fall in {signs.count(-1)}, and the worst-off "
        f"group's utility rises in {utility_signs.count(1)} and falls in {utility_signs.count(-1)}."
    )
