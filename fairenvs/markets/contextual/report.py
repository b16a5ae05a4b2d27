"""The report of the contextual market."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fairenvs.core.arrays import divide_or_nan
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.harness.setting import Setting
from fairenvs.markets.contextual.measures import compare_optima, compute_best_clicks, list_measures
from fairenvs.markets.items.report import (
    EXPECTED_CLICKS,
    ItemsReport,
    describe_exposure,
    describe_tradeoff,
    is_about_providers,
    list_exposure_figures,
)
from fairenvs.report.elements import Table
from fairenvs.report.findings.conclusions import format_location
from fairenvs.report.formatting import describe_omissions, join_sentences, select_evenly
from fairenvs.report.results_view import ResultsView
from fairenvs.report.suite_tables import build_table, describe_window
lazy from fairenvs.markets.contextual.figures import proxy_effects
lazy from fairenvs.report.figures.definition import FigureFunction

MAX_TABULATED_SETTINGS = 5
_OPTIMUM_NOTE = "The exact optimum is the best egalitarian policy that sees only the features."


class ContextualReport(ItemsReport):
    """Shows each agent beside the best egalitarian policy that sees only the features."""

    title = "contextual featuring"
    introduction = (
        "A recommender sees each visitor's features, and shows one item or a slate. The features are proxies for the "
        "visitor's group, so an agent that never sees the group can still treat groups differently. Group leakage "
        "measures that difference. It is not a harm in itself: groups with different preferences gain from it.",
    )
    glossary = frozendict(
        {
            "Proxy strength": "How much the features reveal of the group, from 0 (nothing) to 1. For a one-hot proxy, "
            "it is the probability that the feature is the true group rather than a random one.",
            "Group leakage": "The largest total variation distance between two groups' distributions of shown items: 0 "
            "if all see the same mix, and 1 if two have no item in common. Sampling noise keeps a run's above 0.",
            "Avoidable regret (egalitarian)": "How much higher the worst-off group's utility would be under the best "
            "policy that sees only the features. An agent that observes the group can go below zero.",
        }
    )

    def iterate_conclusions(self, view: ResultsView) -> Iterator[str]:
        """Yield the price of exposure where the suite is about it, and otherwise the exact optima and the agents."""
        if sentences := describe_exposure(view):
            yield from sentences
            return
        ends = select_evenly(view.settings, 2)
        yield from _describe_optima(view, ends)
        yield from super().iterate_conclusions(view)
        others = [setting for setting in select_evenly(view.settings, MAX_TABULATED_SETTINGS) if setting not in ends]
        yield from _describe_optima(view, others)

    def build_agent_details(self, view: ResultsView, agent: str, settings: Sequence[Setting]) -> dict[str, str]:
        """Compare `agent` with the exact optimum of clicks, since the baseline is also still learning."""
        settings = select_evenly(settings, MAX_TABULATED_SETTINGS)
        best_clicks = np.array([compute_best_clicks(view, setting, "clicks") for setting in settings])
        losses = 1 - divide_or_nan(view.compute_intervals(settings, agent, EXPECTED_CLICKS.quantity)[0], best_clicks)
        if np.isnan(losses).all():
            return {}
        index = int(np.nanargmax(losses))
        location = f"at worst, in {view.layout.format_title(settings[index])}, " if len(settings) > 1 else ""
        details = {
            "Against optimum": f"{location}{abs(losses[index]):.1%} {'fewer' if losses[index] >= 0 else 'more'} clicks "
            f"than the best policy of the features, with {describe_window(view, settings[index])}"
        }
        name = view.results.agents[agent].name
        if name.startswith("contextual-") and (principle := name.removeprefix("contextual-")) in PRINCIPLES:
            price = 1 - compute_best_clicks(view, settings[index], principle) / best_clicks[index]
            details["Exact price"] = f"with known CTRs, the {principle} optimum has {price:z.1%} fewer clicks there"
        return details

    def build_tables(self, view: ResultsView) -> list[Table]:
        """Return each group's utility, the clicks and the group leakage, beside the exact optimum."""
        if is_about_providers(view):  # the egalitarian optimum ignores exposure
            return super().build_tables(view)
        if view.results.suite.rank:
            return []
        settings = select_evenly(view.settings, MAX_TABULATED_SETTINGS)
        note = join_sentences(_OPTIMUM_NOTE, describe_omissions(settings=(len(settings), len(view.settings))))
        return [
            build_table(
                view,
                setting,
                f"Beside the exact optimum: {view.layout.format_title(setting)}",
                list_measures(view, setting),
                note=note if setting is settings[-1] else "",
            )
            for setting in settings
        ]

    def list_figures(self, view: ResultsView) -> list[FigureFunction]:
        """Return the comparison with the exact optimum."""
        return list_exposure_figures(view) or [proxy_effects]


def _describe_optima(view: ResultsView, settings: Sequence[Setting]) -> Iterator[str]:
    """Yield what the best policies for clicks and for the worst-off group give that group."""
    for setting in settings:
        utility, max_utility, cost = compare_optima(view, setting)
        if not math.isnan(max_utility):
            location = format_location(view, setting)
            yield describe_tradeoff("policy of the features", utility, max_utility, cost, location)
