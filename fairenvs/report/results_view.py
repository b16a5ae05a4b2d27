"""Access to the results of one market, for findings, tables and figures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fairenvs.agents.spec import Declaration
from fairenvs.core.arrays import Floats, Ints, divide_or_nan
from fairenvs.core.errors import InputError
from fairenvs.core.references import resolve_reference
from fairenvs.core.validation import validate_choice
from fairenvs.envs.metric_metadata import COMMON_METRICS
from fairenvs.envs.registry import get_default_markets
from fairenvs.envs.spec import MarketSpec
from fairenvs.harness.results import Results
from fairenvs.harness.setting import Setting, select_settings
from fairenvs.report.figures.styles import FAIRNESS_COLORS, PALETTE, SeriesStyle, assign_styles
from fairenvs.report.formatting import lowercase_label
from fairenvs.report.market_report import MarketReport
from fairenvs.report.measures import Measure, Quantity, select_score
from fairenvs.report.sweeps import OptionSweep, SettingLayout, find_option_sweeps
from fairenvs.results.confidence_intervals import compute_mean_interval
from fairenvs.results.schema import Estimate, Row

MAX_DRAWN_AGENTS = 12
MAX_SHOWN_GROUPS = 12
MIN_COLLAPSED_SWEEP_LENGTH = 4

type Intervals = tuple[Floats, Floats, Floats]  # The means, lower bounds and upper bounds.


@dataclass(frozen=True, eq=False)
class ResultsView:
    """Some settings of one market, with the agents that ran in them.

    Attributes:
        results: The results of the suite.
        settings: The settings, which all have the same `kind`.
        selected_agents: The agents that the caller chose for a figure, if any.
        selected_groups: The groups that the caller chose for a figure, if any.
    """

    results: Results
    settings: list[Setting]
    selected_agents: Sequence[str] = ()
    selected_groups: Sequence[str] = ()
    _group_columns: dict[tuple[Setting, str], Ints] = field(default_factory=dict, repr=False)

    @cached_property
    def spec(self) -> MarketSpec:
        """The market's declaration, or the default one if the market is not installed."""
        return self.settings[0].spec

    @cached_property
    def report(self) -> MarketReport:
        """The market's report, or the default one."""
        return load_market_report(self.spec)

    @property
    def title(self) -> str:
        """The market's name in section titles."""
        return self.report.title or self.spec.name

    @property
    def seed_count(self) -> int:
        """The number of runs of an agent in a setting."""
        return len(self.results.suite.seeds)

    @cached_property
    def layout(self) -> SettingLayout:
        """The titles and sweeps of the settings."""
        return SettingLayout(self.settings, self.results.settings_by_kind[self.spec.name], self.report.labels)

    @cached_property
    def styles(self) -> dict[str, SeriesStyle]:
        """The style of each agent of the suite."""
        return assign_agent_styles(self.results)

    @cached_property
    def scheduled_agents(self) -> list[str]:
        """The agents that have a run, whatever its status."""
        return [agent for agent in self.results.agents if any(self.has_runs(s, agent) for s in self.settings)]

    @cached_property
    def agents(self) -> list[str]:
        """The agents that have a successful run."""
        return [agent for agent in self.scheduled_agents if any(self.count_successes(s, agent) for s in self.settings)]

    @cached_property
    def baseline(self) -> str | None:
        """The label of the agent with which the others are compared."""
        return self.report.select_baseline(self)

    @cached_property
    def option_sweeps(self) -> list[OptionSweep]:
        """The sweeps of the agents' numeric options."""
        records = [self.results.agents[agent] for agent in self.selected_agents or self.agents]
        return find_option_sweeps(records, self.report.tolerance_options)

    @cached_property
    def representative_agents(self) -> list[str]:
        """The agents, with each long sweep of a constraint represented by its strictest value."""
        omitted = {
            *(sweep.values.keys() - {sweep.strictest, self.baseline})
            for sweep in self.option_sweeps
            if len(sweep.values) >= MIN_COLLAPSED_SWEEP_LENGTH
            and sweep.option in (*self.report.floor_options, *self.report.tolerance_options)
        }
        return [agent for agent in self.agents if agent not in omitted]

    @cached_property
    def drawn_agents(self) -> list[str]:
        """The agents that a figure shows."""
        return list(self.selected_agents) or self.limit_agents(self.representative_agents, MAX_DRAWN_AGENTS)

    @cached_property
    def undeclared_scores(self) -> list[str]:
        """The overall scores without metadata, such as a user's metrics and a plain environment's own scores."""
        names = dict.fromkeys([*self.results.score_names.get(setting.name, ()) for setting in self.settings])
        metric_names = self.results.suite.metric_names
        declared = (COMMON_METRICS.keys() | self.spec.metrics.keys()) - set(metric_names)
        return [name for name in names if name in metric_names or ("." not in name and name not in declared)]

    @cached_property
    def reward(self) -> Measure:
        """The measure by which rewards are compared."""
        if self.report.reward:
            return self.report.reward
        expected = (self.get_scores(s, agent, "expected_reward") for s in self.settings for agent in self.agents)
        name = "expected_reward" if any(np.isfinite(values).any() for values in expected) else "reward"
        return self.get_measure(name)

    @property
    def reward_noun(self) -> str:
        """What the reward is called in a sentence, such as "clicks"."""
        return lowercase_label(self.spec.get_metric("reward").label)

    @cached_property
    def reward_unit(self) -> str:
        """The unit of a change in reward: "%" if the baseline's reward is always positive, and otherwise ""."""
        baseline_rewards = (self.report.compute_baseline_reward(self, setting) for setting in self.settings)
        return "" if any((rewards <= 0).any() for rewards in baseline_rewards) else "%"

    @cached_property
    def reward_change(self) -> Measure:
        """The reward minus the baseline's, in `reward_unit`."""

        def compute_change(view: ResultsView, setting: Setting, agent: str) -> Floats:
            reward = self.reward.quantity(view, setting, agent)
            return self.compute_reward_change(reward, self.report.compute_baseline_reward(view, setting))

        label = self.spec.get_metric("reward").label
        if self.reward_unit:
            label += ", %"
        return Measure(label, compute_change, 2 if self.reward_unit else self.reward.digits, True, reference=0)

    @cached_property
    def relative_reward(self) -> Measure:
        """The reward in percent of the baseline's or, if `reward_unit` is "", minus the baseline's.

        If the baseline is the only agent, it is the reward itself.
        """
        label, baseline = self.spec.get_metric("reward").label, self.report.describe_baseline(self)
        if self.agents == [baseline]:
            return self.reward
        if not self.reward_unit:
            return replace(self.reward_change, label=f"{label} minus that of {baseline}")
        change = self.reward_change.quantity
        return Measure(f"{label}, % of {baseline}", lambda *run: 100 + change(*run), 1, True, reference=100)

    def compute_reward_change(self, reward: Floats, reference: Floats) -> Floats:
        """Return `reward` minus `reference`, in `reward_unit`."""
        return 100 * divide_or_nan(reward - reference, abs(reference)) if self.reward_unit else reward - reference

    def get_measure(self, measure: Measure | str, group: str | None = None) -> Measure:
        """Return the measure of a score, with its metadata, for all groups or for `group`. A `Measure` is unchanged."""
        if isinstance(measure, Measure):
            return measure
        metric = self.spec.get_metric(measure)
        label, name = (metric.label, measure) if group is None else (f"{metric.label}, {group}", f"{measure}.{group}")
        return Measure(label, select_score(name), metric.digits, metric.higher_is_better)

    def list_group_measures(self, setting: Setting, score: str, max_count: int = MAX_SHOWN_GROUPS) -> list[Measure]:
        """Return the measure of the group score `score` for each group of `select_groups`."""
        return [self.get_measure(score, setting.groups[index]) for index in self.select_groups(setting, max_count)]

    def has_runs(self, setting: Setting, agent: str) -> bool:
        """Return whether `agent` was run in `setting`."""
        return (setting.name, agent) in self.results.run_groups

    def count_successes(self, setting: Setting, agent: str) -> int:
        """Return the number of successful runs of `agent` in `setting`."""
        return int(np.count_nonzero(~np.isnan(self.get_scores(setting, agent, "reward"))))

    def get_declaration(self, agent: str) -> Declaration:
        """Return the access level, description and other attributes with which `agent` plays this market."""
        return self.results.agents[agent].get_declaration(self.spec.name)

    def get_row(self, setting: Setting, agent: str) -> Row:
        """Return the summary of the runs of `agent` in `setting`."""
        return self._rows[setting.name, agent]

    def get_scores(self, setting: Setting, agent: str | None, score: str) -> Floats:
        """Return `score` by seed. It is NaN where it is undefined, or the run is missing or unsuccessful."""
        runs = self.results.run_groups.get((setting.name, agent or ""))
        return np.full(self.seed_count, np.nan) if runs is None else runs.get_score(score)

    def get_group_scores(self, setting: Setting, agent: str | None, score: str) -> Floats:
        """Return the group score `score` by seed and group, with NaN as in `get_scores`."""
        if (runs := self.results.run_groups.get((setting.name, agent or ""))) is None:
            return np.full((self.seed_count, len(setting.groups)), np.nan)
        if (indices := self._group_columns.get((setting, score))) is None:
            indices = np.array([runs.columns.get(f"{score}.{group}", -1) for group in setting.groups], np.int64)
            self._group_columns[setting, score] = indices
        return np.where(indices >= 0, runs.values[:, indices], np.nan)

    def compute_estimate(self, setting: Setting, agent: str, quantity: Quantity) -> Estimate:
        """Return the mean of `quantity` for `agent` in `setting`, with its 95% interval."""
        return estimate_mean(quantity(self, setting, agent), setting)

    def compute_agent_intervals(self, setting: Setting, agents: Iterable[str], quantity: Quantity) -> Intervals:
        """Return the mean of `quantity` in `setting`, and its 95% interval, for each of `agents`."""
        values = np.column_stack([quantity(self, setting, agent) for agent in agents])
        return compute_mean_interval(values, setting.has_posterior_uncertainty)

    def compute_intervals(self, settings: Sequence[Setting], agent: str, quantity: Quantity) -> Intervals:
        """Return the mean of `quantity` for `agent`, and its 95% interval, in each of `settings`."""
        values = np.column_stack([quantity(self, setting, agent) for setting in settings])
        is_posterior: Any = np.array([setting.has_posterior_uncertainty for setting in settings])
        return compute_mean_interval(values, is_posterior)

    def limit_agents(self, agents: Sequence[str], max_count: int) -> list[str]:
        """Return at most `max_count` of `agents`, in order. The baseline and the user's agents have priority."""
        ranking = sorted(agents, key=lambda agent: (agent != self.baseline, not self.results.agents[agent].given))
        selected = set(ranking[:max_count])
        return [agent for agent in agents if agent in selected]

    def select_groups(self, setting: Setting, max_count: int = MAX_SHOWN_GROUPS) -> list[int]:
        """Return the indices of `selected_groups`, or of `max_count`: the protected, then those of lowest utility."""
        groups = setting.groups
        if self.selected_groups:
            return [groups.index(validate_choice(name, groups, "group")) for name in self.selected_groups]
        if len(groups) <= max_count:
            return list(range(len(groups)))
        means = [compute_mean_interval(self.get_group_scores(setting, a, "utility"))[0] for a in self.drawn_agents]
        min_utility = np.fmin.reduce([np.full(len(groups), np.inf), *means])
        if setting.protected is not None:
            min_utility[groups.index(setting.protected)] = -np.inf
        return sorted(np.argsort(min_utility, kind="stable")[:max_count].tolist())

    @cached_property
    def _rows(self) -> dict[tuple[str, str], Row]:
        return dict(zip(self.results.run_groups, self.results.rows, strict=True))


def create_views(results: Results, where: Mapping[str, Any] | None = None) -> list[ResultsView]:
    """Return a view of each market in which an agent was run: the default markets, then the others in suite order.

    `where` selects the settings, as in `select_settings`.
    """
    settings = select_settings(results.suite.settings, where or {})
    present = dict.fromkeys(setting.kind for setting in settings)
    kinds = dict.fromkeys([*(kind for kind in get_default_markets() if kind in present), *present])
    views = [ResultsView(results, [setting for setting in settings if setting.kind == kind]) for kind in kinds]
    return [view for view in views if view.scheduled_agents]


def load_market_report(spec: MarketSpec) -> MarketReport:
    """Return an instance of the class that `spec.report` names, or the default report if it names none."""
    report_class = resolve_reference(spec.report) or MarketReport
    if not (isinstance(report_class, type) and issubclass(report_class, MarketReport)):
        raise InputError(
            f"report of the market {spec.name!r} must be a subclass of MarketReport; got {report_class!r}."
        )
    return report_class()


def assign_agent_styles(results: Results) -> dict[str, SeriesStyle]:
    """Return the style of each agent of `results`.

    Agents that differ only in their options share a color if it is a fixed one, or if the palette is too small.
    """
    colors = {**load_market_report(settings[0].spec).colors for settings in results.settings_by_kind.values()}
    base_names = {
        label: record.name
        for label, record in results.agents.items()
        if record.name in {*colors, *FAIRNESS_COLORS} or (record.options and len(results.agents) > len(PALETTE))
    }
    return assign_styles(results.agents, base_names, colors)


def estimate_mean(values: Floats, setting: Setting) -> Estimate:
    """Return the mean of `values`, which are by seed in `setting`, with its 95% interval."""
    return Estimate(*map(float, compute_mean_interval(values, setting.has_posterior_uncertainty)))


def list_estimates(intervals: Iterable[Floats]) -> list[Estimate]:
    """Convert the arrays of means, lower bounds and upper bounds to one estimate per element."""
    return list(map(Estimate, *(array.tolist() for array in intervals), strict=True))
