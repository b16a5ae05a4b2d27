"""The report of the featuring market."""

from collections import defaultdict
from collections.abc import Iterator

from fairenvs.harness.setting import Setting
from fairenvs.markets.featuring.cost_report import (
    build_cost_chart,
    build_cost_tables,
    build_short_cost_tables,
    describe_costs,
)
from fairenvs.markets.featuring.principle_costs import PrincipleCosts
from fairenvs.markets.items.report import (
    ItemsReport,
    describe_exposure,
    describe_tradeoff,
    list_exposure_figures,
)
from fairenvs.report.elements import Element, Finding, Findings, Table
from fairenvs.report.findings.conclusions import format_location
from fairenvs.report.formatting import format_value
from fairenvs.report.results_view import ResultsView
from fairenvs.report.sweeps import LabelScheme, OptionSweep, Perturbation
lazy from fairenvs.fairness.mixture.frontier import frontier as compute_frontier
lazy from fairenvs.markets.featuring.figures.frontier import frontier
lazy from fairenvs.markets.featuring.figures.items import featured_items, rmse_over_time
lazy from fairenvs.report.figures.definition import FigureFunction

# The vertex count, the pivots per vertex and the rows per pivot all grow with the number of groups.
MAX_FRONTIER_COST = 300_000_000
MAX_FRONTIERS = 10


class FeaturingReport(ItemsReport):
    """Adds the exact frontier, the featured items, the estimation error, and the costs of a market from a log."""

    title = "news featuring"
    introduction = (
        "A site features one item to each visitor, and groups of visitors prefer different items. Each agent is a "
        "policy for choosing the item. A group's utility runs from 0, if it always sees its least preferred item, to "
        "1, if it always sees its most preferred. An agent levels down if a group loses significantly, and no group's "
        "mean rises.",
    )
    glossary = frozendict(
        {
            "Utility": "A group's click-through rate (CTR) for the items that it was shown, min-max normalized so that "
            "its worst item is 0 and its best is 1. The normalization can magnify a small difference in CTR.",
            "Clicks": "The platform's reward in the scored window. Changes in % use the expected clicks of the items "
            "shown, which have the same mean and less variance.",
            "Discrimination ratio": "The distance between the protected group's utility and the mean visitor's, as a "
            "share of that mean. A random policy scores well, so read it beside the clicks.",
            "Avoidable regret (egalitarian)": "How much higher the worst-off group's utility would be under the best "
            "mixture of items that ignores the visitor's group. An agent that observes the group can go below zero.",
        }
    )
    legend = (
        "A group's utility runs from 0 (its worst item) to 1 (its best), and welfare is their sum. The discrimination "
        "ratio is the relative distance of the protected group's utility from the mean visitor's. The egalitarian "
        "ethical regret is 1 minus the lowest utility."
    )
    source = "The featuring market and its Yahoo CTRs are from Rombach, Liberali and Li, Ethical Bandits (2025)."
    labels = LabelScheme(
        names={"alignment": "preference alignment"},
        perturbations={"lifetime": Perturbation("item turnover", "Mean item lifetime, in visits", lambda t: 1 / t)},
    )

    def iterate_conclusions(self, view: ResultsView) -> Iterator[str]:
        """Start with the price of exposure, the principles' costs in a log, and the frontier, where they apply."""
        yield from describe_exposure(view)
        for costs in _list_costs(view):
            yield from describe_costs(costs)
        yield from _describe_frontier(view)
        yield from super().iterate_conclusions(view)

    def build_findings(self, view: ResultsView) -> list[Findings]:
        """Return the floors that no mixture meets."""
        return [Findings("Unattainable floors", list(_describe_unattainable_floors(view)))]

    def build_tables(self, view: ResultsView) -> list[Table]:
        """Return the price of exposure, and the cost of each principle in each market that is from a log."""
        return [*super().build_tables(view), *(table for c in _list_costs(view) for table in build_cost_tables(c))]

    def build_short_tables(self, view: ResultsView, max_rows: int) -> list[Table]:
        """Add the cost of each principle in the first market that is from a log."""
        tables = super().build_short_tables(view, max_rows)
        if all_costs := _list_costs(view):
            tables += build_short_cost_tables(all_costs[0])
        return tables

    def list_figures(self, view: ResultsView) -> list[FigureFunction | Element]:
        """Start with the frontier of exposure, and the gains under each principle, where they apply."""
        return [*list_exposure_figures(view), *map(build_cost_chart, _list_costs(view)), *super().list_figures(view)]

    def list_setting_figures(self, view: ResultsView) -> list[FigureFunction | Element]:
        """Add the frontier if agents trace it, the estimation error, and the featured items."""
        figures = [*super().list_setting_figures(view), rmse_over_time, featured_items]
        if not _has_frontier(view):
            return figures
        if _is_frontier_fast(view.settings[0]):
            return [frontier, *figures]
        return [
            "This market's exact frontier is slow to compute. fairenvs.figures.frontier(results) draws it.",
            *figures,
        ]


def list_frontier_sweeps(view: ResultsView) -> list[OptionSweep]:
    """Return the option sweeps that `frontier` draws as series: floors, and any option with several values."""
    return [sweep for sweep in view.option_sweeps if len(sweep.values) > 1 or sweep.option == "minimum"]


def count_frontier_markets(setting: Setting) -> int:
    """Return the maximum number of frontiers that the figure `frontier` computes for `setting`."""
    return MAX_FRONTIERS if setting.varies_by_seed else 1


def _has_frontier(view: ResultsView) -> bool:
    return any(sweep.option == "minimum" or len(sweep.values) > 2 for sweep in list_frontier_sweeps(view))


def _is_frontier_fast(setting: Setting) -> bool:
    cost = len(setting.groups) ** 3 * len(setting.market.items)
    return count_frontier_markets(setting) * cost <= MAX_FRONTIER_COST


def _list_costs(view: ResultsView) -> list[PrincipleCosts]:
    return view.results.extra_results.get(view.spec.name, [])


def _describe_frontier(view: ResultsView) -> list[str]:
    setting = view.settings[0]
    if not _has_frontier(view) or not _is_frontier_fast(setting):
        return []
    if setting.varies_by_seed or setting.options.get("lifetime"):
        return []
    floors, clicks, _ = compute_frontier(setting.market)
    cost = 1 - clicks[-1] / (clicks[0] or 1)
    return [describe_tradeoff("mixture of items", floors[0], floors[-1], cost, format_location(view, setting))]


def _describe_unattainable_floors(view: ResultsView) -> Iterator[Finding]:
    for agent in view.agents:
        highest_floors = defaultdict(list)
        for setting in view.settings:
            if "minimum" in view.results.agents[agent].options and view.has_runs(setting, agent):
                shared = view.get_row(setting, agent).diagnostics
                for diagnostics in (shared, *shared.get("by_seed", {}).values()):
                    if "highest_floor" in diagnostics:
                        highest_floors[setting].append(diagnostics["highest_floor"])
        if highest_floors:
            location = f", in {view.layout.format_settings(set(highest_floors))}" if len(view.settings) > 1 else ""
            highest = format_value(min(map(min, highest_floors.values())))
            text = f"No mixture of items meets this floor{location}. The highest attainable floor is {highest}."
            yield Finding(agent, text, "unattainable", is_warning=True)
