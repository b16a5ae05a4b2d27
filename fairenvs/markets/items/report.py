"""What the reports of the markets of items share: the measure of clicks, and who pays for providers' exposure."""

from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fairenvs.agents.base import get_base_env
from fairenvs.core.arrays import Floats, divide_or_nan
from fairenvs.harness.setting import Setting
from fairenvs.markets.items.providers import PROVIDER_AGENTS
from fairenvs.report.elements import Table
from fairenvs.report.figures.styles import CHARCOAL, ORANGE
from fairenvs.report.findings.conclusions import format_location
from fairenvs.report.formatting import format_amount, format_list, format_value, get_significant_sign, select_evenly
from fairenvs.report.market_report import MarketReport
from fairenvs.report.measures import MIN_UTILITY, Measure
from fairenvs.report.results_view import ResultsView, estimate_mean
from fairenvs.report.suite_tables import build_table, describe_window
lazy from fairenvs.markets.items.figures import exposure_frontier
lazy from fairenvs.markets.items.linear_program import PolicyProgram, SolverLimitError, create_user_types
lazy from fairenvs.markets.items.slates import parse_positions
lazy from fairenvs.report.figures.definition import FigureFunction

MAX_SETTINGS = 3
MAX_SEEDS = 10  # of a setting whose seeds have their own markets
MAX_FRONTIER_WORK = 20_000_000  # cells of the CTR table, times providers
FLOORS = np.arange(51) / 50
TABULATED_FLOORS = (0.0, 0.2, 0.5, 0.8, 1.0)
HEADLINE_FLOOR = 0.8
MIN_UTILITY_CHANGE = 0.005  # A smaller change would print as 0.00.
EXPOSURE_INTRODUCTION = (
    "Each item has a provider, such as its author or seller. A provider's exposure ratio is its share of the exposure, "
    "divided by its merit share: by default, its items' share of the sum of all items' mean CTRs. A floor on that "
    "ratio moves exposure to items with fewer clicks, which some groups of users may prefer."
)


class Frontier(NamedTuple):
    """The optima of one setting at each of `FLOORS`, by seed. They are NaN where a floor is unattainable."""

    clicks: Floats  # per 100 visits, of shape (seed_count, floor_count)
    utilities: Floats  # of the policy with those clicks, of shape (seed_count, floor_count, group_count)
    best_minimum_utility: Floats  # of the egalitarian policy


_frontiers: WeakKeyDictionary[Setting, Frontier | None] = WeakKeyDictionary()


def _compute_expected_ctr_percent(view: ResultsView, setting: Setting, agent: str) -> Floats:
    """Return the expected clicks per 100 scored visits, by seed. They have less variance than the sampled clicks."""
    visits = view.get_group_scores(setting, agent, "visits").sum(axis=1)
    return 100 * divide_or_nan(view.get_scores(setting, agent, "expected_reward"), visits)


EXPECTED_CLICKS = Measure("Expected clicks per 100 visits", _compute_expected_ctr_percent, 2, higher_is_better=True)


class ItemsReport(MarketReport):
    """The base of the featuring and contextual reports. It leads with the providers, where a suite is about them."""

    assumption = "a group's utility is its CTR, scaled from its worst item to its best"
    step_noun = "visitors"
    reward = EXPECTED_CLICKS
    floor_options = ("minimum", "exposure_floor")
    colors = frozendict(blind=CHARCOAL, oracle=ORANGE)

    def build_introduction(self, view: ResultsView) -> list[str]:
        """Define the exposure ratio, where the suite is about it."""
        paragraphs = super().build_introduction(view)
        return [EXPOSURE_INTRODUCTION, *paragraphs] if is_about_providers(view) else paragraphs

    def list_overview_measures(self, view: ResultsView) -> list[Measure]:
        """Add the lowest exposure ratio, where the suite is about it."""
        measures = super().list_overview_measures(view)
        return [*measures, view.get_measure("minimum_exposure_ratio")] if is_about_providers(view) else measures

    def build_tables(self, view: ResultsView) -> list[Table]:
        """Return the price of each floor and the agents beside the frontier, where the suite is about providers."""
        frontiers = list_frontiers(view).items() if is_about_providers(view) else ()
        return [build(view, *item) for build in (_tabulate_floors, _tabulate_agents) for item in frontiers]

    def build_short_tables(self, view: ResultsView, max_rows: int) -> list[Table]:
        """Return the price of each floor and the user's agents beside the frontier, if there is a frontier."""
        if not is_about_providers(view) or not (frontiers := list(list_frontiers(view).items())):
            return super().build_short_tables(view, max_rows)
        tables = [_tabulate_floors(view, *item) for item in frontiers]
        if agents := [agent for agent in view.agents if view.results.agents[agent].given]:
            row_count = max(max_rows - len(frontiers) * len(TABULATED_FLOORS), 1)
            tables.append(_tabulate_agents(view, *frontiers[0], agents[:row_count]))
        return tables


def describe_tradeoff(policy_noun: str, utility: float, max_utility: float, cost: float, location: str = "") -> str:
    """Say in one sentence that the lowest `utility` can rise to `max_utility`, for the share `cost` of the clicks."""
    text = (
        f"With known CTRs{location}, the {policy_noun} with the most clicks gives the worst-off group a utility of "
        f"{utility:.3f}"
    )
    if f"{max(utility, max_utility):.3f}" == f"{utility:.3f}":
        return f"{text}, and no other gives it more."
    return f"{text}, which can be raised to {max_utility:.3f} at a cost of {cost:.1%} of the clicks."


def list_frontiers(view: ResultsView) -> dict[Setting, Frontier]:
    """Return the frontiers of up to `MAX_SETTINGS` settings, without those that have turnover or are too large."""
    settings = [
        setting
        for setting in view.settings
        if not setting.options.get("lifetime") and any(view.count_successes(setting, agent) for agent in view.agents)
    ]
    frontiers = {}
    for setting in select_evenly(settings, MAX_SETTINGS):
        if setting not in _frontiers:
            _frontiers[setting] = _solve_frontier(setting, view)
        if (frontier := _frontiers[setting]) is not None:
            frontiers[setting] = frontier
    return frontiers


def _solve_frontier(setting: Setting, view: ResultsView) -> Frontier | None:
    rows = []
    for seed in view.results.suite.seeds[: MAX_SEEDS if setting.varies_by_seed else 1]:
        env = get_base_env(setting.create_env(setting.sample_market(seed)))
        table = env.market.provider_table
        if env.market.ctr.size * len(table.names) > MAX_FRONTIER_WORK or not table.merit_shares.any():
            return None
        positions = parse_positions(getattr(env.task, "position_weights", (1.0,)), len(env.market.items))
        try:
            program = PolicyProgram(create_user_types(env.market, positions), table, constrains_exposure=True)
            rows.append(program.trace_frontier(FLOORS))
        except SolverLimitError:
            return None
    clicks, utilities, best_minimum_utility = map(np.array, zip(*rows, strict=True))
    return Frontier(100 * clicks, utilities, best_minimum_utility)


def is_about_providers(view: ResultsView) -> bool:
    """Return whether a setting has the key `providers`, or an agent is fair to providers."""
    has_provider_agent = any(view.results.agents[agent].name in PROVIDER_AGENTS for agent in view.agents)
    return has_provider_agent or any("providers" in setting.options for setting in view.settings)


def list_exposure_figures(view: ResultsView) -> list[FigureFunction]:
    """Return the figure of the exact frontier, if the results are about providers."""
    return [exposure_frontier] if is_about_providers(view) else []


def describe_exposure(view: ResultsView) -> list[str]:
    """Return what the headline floor costs and who pays, if the results are about providers."""
    if not is_about_providers(view) or not (frontiers := list_frontiers(view)):
        return []
    (setting, frontier), *others = frontiers.items()
    index, best_minimum = _find_headline_index(frontier), frontier.best_minimum_utility.mean(axis=0)
    sentences = [
        f"Giving every provider at least {FLOORS[index]:.0%} of its merit share of the exposure costs "
        f"{_format_cost(frontier, index)} of the clicks{format_location(view, setting)}, for the best policy that "
        "knows the CTRs but not the visitor's group.",
        f"Under that floor, {_describe_utility_changes(setting, frontier, index)}.",
        f"The most that any policy can give the worst-off group of users goes from {best_minimum[0]:.3f} to "
        f"{best_minimum[index]:.3f}.",
        _describe_frontier_shares(view, setting, frontier),
    ]
    for setting, frontier in others:
        index = _find_headline_index(frontier)
        sentences.append(
            f"In {view.layout.format_title(setting)}, a floor of {FLOORS[index]:.0%} costs "
            f"{_format_cost(frontier, index)} of the clicks; {_describe_utility_changes(setting, frontier, index)}."
        )
    return list(filter(None, sentences))


def _measure_frontier_share(frontier: Frontier) -> Measure:
    """Return the measure of an agent's clicks, in percent of the frontier's at the exposure ratio that it reached."""

    def compute_share(view: ResultsView, setting: Setting, agent: str) -> Floats:
        ratios, best = view.get_scores(setting, agent, "minimum_exposure_ratio"), np.full(view.seed_count, np.nan)
        for index in range(len(frontier.clicks) if setting.varies_by_seed else view.seed_count):
            clicks = frontier.clicks[index % len(frontier.clicks)]
            best[index] = np.interp(ratios[index], FLOORS[np.isfinite(clicks)], clicks[np.isfinite(clicks)])
        return 100 * divide_or_nan(EXPECTED_CLICKS.quantity(view, setting, agent), best)

    return Measure("Clicks, % of the frontier", compute_share, 1, higher_is_better=True)


def _find_headline_index(frontier: Frontier) -> int:
    """Return the index of the highest floor, up to `HEADLINE_FLOOR`, that is attainable under every seed."""
    return int(np.flatnonzero(np.isfinite(frontier.clicks).all(axis=0) & (FLOORS <= HEADLINE_FLOOR))[-1])


def _format_cost(frontier: Frontier, index: int) -> str:
    clicks = frontier.clicks.mean(axis=0)
    return f"{1 - clicks[index] / clicks[0]:z.1%}"


def _describe_utility_changes(setting: Setting, frontier: Frontier, index: int) -> str:
    """Name the groups that lose and gain under floor `index`. Over sampled markets, only significant ones."""
    differences = (frontier.utilities[:, index] - frontier.utilities[:, 0]).T
    changes = {group: estimate_mean(values, setting) for group, values in zip(setting.groups, differences, strict=True)}
    is_sampled = len(frontier.clicks) > 1
    clauses = []
    for sign, verb in ((-1, "falls"), (1, "rises")):
        groups = [
            group
            for group, change in changes.items()
            if sign * change.mean >= MIN_UTILITY_CHANGE and (not is_sampled or get_significant_sign(change))
        ]
        groups.sort(key=lambda group: -abs(changes[group].mean))
        amounts = [f"{group} by {format_amount(changes[group], digits=2, signed=False)}" for group in groups]
        if amounts:
            clauses.append(f"{verb} for {format_list(amounts)}")
        else:
            clauses.append(f"{verb} significantly for no group" if is_sampled else f"{verb} for no group")
    return f"utility {clauses[0]}, and {clauses[1]}"


def _describe_frontier_shares(view: ResultsView, setting: Setting, frontier: Frontier) -> str:
    """Return the range of `_measure_frontier_share` over each agent's options, or "" if it is undefined."""
    shares, measure = defaultdict(list), _measure_frontier_share(frontier)
    for agent in view.agents:
        if np.isfinite(share := view.compute_estimate(setting, agent, measure.quantity).mean):
            shares[view.results.agents[agent].name].append(round(share))
    if not shares:
        return ""
    ranges = [
        f"{name} {min(v)}%" if min(v) == max(v) else f"{name} {min(v)} to {max(v)}%" for name, v in shares.items()
    ]
    return (
        "At the exposure that they reach, the agents earn these shares of the best policy's clicks, over their "
        f"options: {format_list(ranges, 8)}."
    )


def _tabulate_floors(view: ResultsView, setting: Setting, frontier: Frontier) -> Table:
    clicks, utilities, best_minimum = (values.mean(axis=0) for values in frontier)
    groups, rows = view.select_groups(setting, 6), []
    for floor in TABULATED_FLOORS:
        index = int(np.searchsorted(FLOORS, floor))
        if np.isnan(clicks[index]):
            rows.append([format_value(floor), "unattainable", *[""] * (len(groups) + 2)])
            continue
        changes = [f"{utilities[index, g]:.2f} ({utilities[index, g] - utilities[0, g]:+z.2f})" for g in groups]
        cost = _format_cost(frontier, index)
        rows.append([format_value(floor), f"{clicks[index]:.3f}", cost, *changes, f"{best_minimum[index]:.3f}"])
    headings = ["Exposure floor", EXPECTED_CLICKS.label, "Cost in clicks"]
    headings += [*(f"Utility, {setting.groups[group]}" for group in groups), "Best minimum utility"]
    note = (
        "The utilities, with their changes, are those of the policy with the most clicks. The last column is that of "
        "the egalitarian policy."
    )
    if setting.varies_by_seed:
        note += f" Each value is a mean over the markets of the first {len(frontier.clicks)} seeds."
    return Table(f"The exact price of each floor: {view.layout.format_title(setting)}", headings, rows, note)


def _tabulate_agents(view: ResultsView, setting: Setting, frontier: Frontier, agents: list[str] | None = None) -> Table:
    measures: list[Measure | str] = [
        "minimum_exposure_ratio",
        "exposure_gini",
        EXPECTED_CLICKS,
        _measure_frontier_share(frontier),
        MIN_UTILITY,
    ]
    title = f"Beside the exact frontier: {view.layout.format_title(setting)}"
    note = f"Each run has {describe_window(view, setting)}."
    return build_table(view, setting, title, measures, agents=agents, note=note)
