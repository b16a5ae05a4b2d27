"""Conclusions that apply to any market. Each is one sentence that names what it compares."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fairenvs.harness.setting import Setting
from fairenvs.report.formatting import (
    ROUNDING_TOLERANCE,
    choose_column_decimals,
    format_amount,
    format_change,
    format_count,
    format_list,
    format_value,
    get_significant_sign,
    lowercase_label,
)
from fairenvs.report.leveling_down import compute_group_gains, is_leveling_down
from fairenvs.report.results_view import ResultsView, estimate_mean, list_estimates
from fairenvs.report.suite_tables import format_access
from fairenvs.results.confidence_intervals import compute_mean_interval
from fairenvs.results.schema import Estimate

ACCESS_LEVELS = ("none", "feedback", "full")
MAX_DESCRIBED_AGENTS = 2

type Run = tuple[Setting, str]


def describe_user_agents(view: ResultsView) -> Iterator[str]:
    """Yield the comparison with the baseline for each of `_list_described_user_agents`."""
    for agent in _list_described_user_agents(view):
        yield _describe_agent(view, _select_least_fair_setting(view, agent), agent)


def _list_described_user_agents(view: ResultsView) -> list[str]:
    """Return the first agents that the user added to the suite's own."""
    given = [agent for agent in view.agents if view.results.agents[agent].given]
    if len(given) == len(view.agents):
        return []
    return [agent for agent in given if agent != view.baseline][:MAX_DESCRIBED_AGENTS]


def describe_tradeoffs(view: ResultsView) -> Iterator[str]:
    """Yield what the fairest agents cost and which groups pay, then the largest cost, and who levels down."""
    described = [view.baseline, *_list_described_user_agents(view)]
    agents = [agent for agent in view.agents if agent not in described]
    if view.agents == [view.baseline]:
        yield _describe_baseline(view, view.agents[0])
    if not agents:
        return
    setting = _select_least_fair_setting(view, view.baseline or agents[0])
    fairest = _select_fairest_agents(view, setting, [a for a in agents if view.count_successes(setting, a)])
    for index, agent in enumerate(fairest):
        yield _describe_agent(view, setting, agent, names_setting=index == 0)
        if index == 0:
            yield from _describe_group_changes(view, setting, agent)
    yield from _describe_largest_cost(view, agents, [(setting, agent) for agent in fairest])
    yield from _describe_leveling_down(view)


def describe_change(change: Estimate, noun: str, unit: str = "%") -> str:
    """Return a predicate such as "lowers revenue by 2.0% (±1.0)" for the paired difference `change` in `noun`."""
    if math.isnan(change.mean):
        return f"has an undefined change in {noun}"
    if sign := get_significant_sign(change):
        return f"{'raises' if sign > 0 else 'lowers'} {noun} by {format_amount(change, unit, signed=False)}"
    if abs(change.mean) < ROUNDING_TOLERANCE:
        return f"does not change {noun}"
    if math.isnan(change.low):
        return f"changes {noun} by {format_change(change, unit)} in a single run"
    return f"shows no significant change in {noun}: {format_change(change, unit)}"


def format_location(view: ResultsView, setting: Setting) -> str:
    """Return " in " followed by the title of `setting`, or "" if it is the only one."""
    return f" in {view.layout.format_title(setting)}" if len(view.settings) > 1 else ""


def _compute_unfairness(view: ResultsView, settings: Sequence[Setting], agent: str) -> list[float]:
    """Return the mean of the market's fairness measure in each of `settings`, signed so that lower is fairer."""
    fairness = view.report.fairness
    means = view.compute_intervals(settings, agent, fairness.quantity)[0]
    return list(-means if fairness.higher_is_better else means)


def _select_least_fair_setting(view: ResultsView, agent: str) -> Setting:
    """Return the setting of `agent` in which the baseline is least fair or, if that was not run, `agent` itself."""
    settings = [setting for setting in view.settings if view.count_successes(setting, agent)]
    unfairness = _compute_unfairness(view, settings, view.baseline or agent)
    return settings[np.nan_to_num(unfairness, nan=-np.inf).argmax()]


def _select_fairest_agents(view: ResultsView, setting: Setting, agents: list[str]) -> list[str]:
    """Return the fairest of `agents` among those that know least and most, or all if they are few."""
    if len(agents) <= MAX_DESCRIBED_AGENTS:
        return agents

    def rank_agent(agent: str) -> tuple[float, ...]:
        [unfairness] = _compute_unfairness(view, [setting], agent)
        reward = view.compute_estimate(setting, agent, view.reward.quantity).mean
        return tuple(np.nan_to_num([np.round(unfairness, view.report.fairness.digits), -reward], nan=np.inf))

    agents_by_access = defaultdict(list)
    for agent in agents:
        declaration = view.get_declaration(agent)
        agents_by_access[declaration.foresight, ACCESS_LEVELS.index(declaration.access)].append(agent)
    levels = dict.fromkeys([min(agents_by_access), max(agents_by_access)])
    return [min(agents_by_access[level], key=rank_agent) for level in levels]


def _describe_baseline(view: ResultsView, agent: str) -> str:
    setting, fairness = _select_least_fair_setting(view, agent), view.report.fairness
    reward, value = (
        format_amount(view.compute_estimate(setting, agent, measure.quantity), digits=measure.digits)
        for measure in (view.get_measure("reward"), fairness)
    )
    return (
        f"Under {agent}{format_location(view, setting)}, the {lowercase_label(fairness.label)} is {value}, "
        f"and the total of {view.reward_noun} is {reward}."
    )


def _describe_agent(view: ResultsView, setting: Setting, agent: str, names_setting: bool = True) -> str:
    baseline, access = view.report.describe_baseline(view), format_access(view.get_declaration(agent))
    comparison = f"Against {baseline}"
    if len(view.settings) > 1 and not names_setting:
        comparison += " in the same setting"
    elif len(view.settings) > 1:
        comparison += f"{format_location(view, setting)}, where {view.baseline or 'the agent'} is least fair"
    change = view.compute_estimate(setting, agent, view.reward_change.quantity)
    return (
        f"{comparison}, {agent} (access: {access}) {_describe_fairness_change(view, setting, agent)}, and "
        f"{describe_change(change, view.reward_noun, view.reward_unit)}."
    )


def _describe_fairness_change(view: ResultsView, setting: Setting, agent: str) -> str:
    fairness = view.report.fairness
    noun = f"the {lowercase_label(fairness.label)}"
    values = [fairness.quantity(view, setting, label) for label in (view.baseline or "", agent)]
    change = estimate_mean(values[1] - values[0], setting)
    if math.isnan(change.mean):
        return f"leaves {noun} at {format_amount(estimate_mean(values[1], setting), digits=fairness.digits)}"
    is_paired = np.isfinite(values[1] - values[0])
    means = [float(own[is_paired].mean()) for own in values]
    before, after = (f"{mean:z.{choose_column_decimals(means, fairness.digits)}f}" for mean in means)
    if sign := get_significant_sign(change):
        return f"{'raises' if sign > 0 else 'lowers'} {noun} from {before} to {after}"
    if before == after:
        return f"leaves {noun} at {after}"
    if math.isnan(change.low):
        return f"changes {noun} from {before} to {after}"
    return f"does not significantly change {noun} ({before} to {after})"


def _describe_group_changes(view: ResultsView, setting: Setting, agent: str) -> Iterator[str]:
    """Yield the groups whose `gain_score` changes significantly, if any does."""
    intervals = compute_mean_interval(compute_group_gains(view, setting, agent), setting.has_posterior_uncertainty)
    gains = dict(zip(setting.groups, list_estimates(intervals), strict=True))
    metric, gain_sign = view.spec.get_metric(view.report.gain_score), view.report.get_gain_sign(setting)

    def list_groups(sign: int) -> list[str]:
        groups = [group for group, gain in gains.items() if get_significant_sign(gain) == sign]
        prefix = "+" if sign * gain_sign > 0 else "−"
        return [
            f"{group} ({prefix}{format_amount(Estimate(gains[group].mean), digits=metric.digits, signed=False)})"
            for group in sorted(groups, key=lambda group: -abs(gains[group].mean))
        ]

    losers, gainers = list_groups(-1), list_groups(1)
    if losers or gainers:
        yield (
            f"In {lowercase_label(metric.label)}, that is a significant loss for {format_list(losers) or 'no group'}, "
            f"and a gain for {format_list(gainers) or 'no group'}."
        )


def _describe_largest_cost(view: ResultsView, agents: list[str], described: list[Run]) -> Iterator[str]:
    """Yield the largest significant loss of reward among `agents`, unless it is that of a run in `described`."""
    losses: dict[Run, Estimate] = {}
    for agent in agents:
        changes = list_estimates(view.compute_intervals(view.settings, agent, view.reward_change.quantity))
        for setting, change in zip(view.settings, changes, strict=True):
            if get_significant_sign(change) < 0:
                losses[setting, agent] = change
    if not losses or (run := min(losses, key=lambda run: losses[run].mean)) in described:
        return
    setting, agent = run
    yield (
        f"The largest significant cost against {view.report.describe_baseline(view)} is that of {agent}"
        f"{format_location(view, setting)}, which {describe_change(losses[run], view.reward_noun, view.reward_unit)}."
    )


def _describe_leveling_down(view: ResultsView) -> Iterator[str]:
    counts = {
        agent: sum(is_leveling_down(view, setting, agent) for setting in view.settings if view.has_runs(setting, agent))
        for agent in view.representative_agents
    }
    if not (agents := sorted(filter(counts.get, counts), key=lambda agent: -counts[agent])):
        return
    text = (
        f"{format_list(agents)} {'levels' if len(agents) == 1 else 'level'} down against "
        f"{view.report.describe_baseline(view)} (a group loses, and none gains)"
    )
    if len(view.settings) > 1:
        bound = "up to " if counts[agents[0]] > counts[agents[-1]] else ""
        text += f" in {bound}{counts[agents[0]]:,} of {format_count(len(view.settings), 'setting')}"
    yield f"{text}."


def describe_option_sweeps(view: ResultsView) -> Iterator[str]:
    """Yield the change in reward at both ends of the costliest sweep of an agent's option, if it has three values."""
    compute_change = view.reward_change.quantity
    candidates = [
        (mean, setting, sweep)
        for sweep in view.option_sweeps
        if len(sweep.values) > 2
        for setting, mean in zip(
            view.settings, view.compute_intervals(view.settings, sweep.strictest, compute_change)[0], strict=True
        )
        if np.isfinite(mean)
    ]
    if not candidates:
        return
    _, setting, sweep = min(candidates, key=lambda candidate: candidate[0])
    first, last = (
        f"{format_change(view.compute_estimate(setting, agent, compute_change), view.reward_unit)} at "
        f"{sweep.option}={format_value(sweep.values[agent])}"
        for agent in (next(iter(sweep.values)), sweep.strictest)
    )
    yield (
        f"Against {view.report.describe_baseline(view)}{format_location(view, setting)}, {sweep.title} changes "
        f"{view.reward_noun} by {first}, and by {last}."
    )
