"""The reports of the auction's two seats."""

from collections.abc import Iterator
from itertools import groupby

from fairenvs.harness.setting import Setting
from fairenvs.markets.auction.measures import (
    PARTY_SCORES,
    list_changes,
    list_impression_changes,
    list_interventions,
    list_shading_sweeps,
)
from fairenvs.report.elements import Element, Finding, Findings, Table
from fairenvs.report.figures.styles import BLUE, CHARCOAL, GREEN, ORANGE, VERMILION
from fairenvs.report.formatting import (
    describe_omissions,
    format_amount,
    format_list,
    format_value,
    get_significant_sign,
    join_sentences,
    select_evenly,
)
from fairenvs.report.leveling_down import is_leveling_down
from fairenvs.report.market_report import MarketReport
from fairenvs.report.measures import SELECTION_RATE_GAP
from fairenvs.report.results_view import ResultsView
from fairenvs.report.setting_sweeps import LabelScheme
from fairenvs.report.suite_tables import format_cells
lazy from fairenvs.markets.auction.figures import gain_from_shading, spend_and_gap_over_time, who_pays
lazy from fairenvs.report.figures.comparisons import reward_against_discrimination, utility_by_group
lazy from fairenvs.report.figures.definition import FigureFunction

MAX_SETTINGS = 12
MAX_AGENTS = 12
_TABLE_SCORES = (*PARTY_SCORES, "cost_per_impression")
_PARTY_NAMES = ("the platform", "the advertiser", "rivals")
_MODEL = (
    "A campaign bids against rivals in one auction per user, and the platform may multiply its bid. If the payer is "
    "the advertiser, the campaign pays the clearing price. If it is the platform, the campaign pays at most its own "
    "bid. The parameters of the built-in scenarios are assumptions, not measurements."
)


class AuctionReport(MarketReport):
    """Adds who pays for each intervention, and what shading gains."""

    step_noun = "auctions"
    fairness = SELECTION_RATE_GAP
    gain_score = "impressions"
    labels = LabelScheme(identifying=("scenario",), redundant=("kind",))
    colors = frozendict(
        {
            "pacing": CHARCOAL,
            "no-adjustment": CHARCOAL,
            "parity-pacing": BLUE,
            "parity-multiplier": GREEN,
            "targeted-shading": VERMILION,
            "budget-split": ORANGE,
        }
    )

    def build_findings(self, view: ResultsView) -> list[Findings]:
        """Return what shading gains if the bidders differ in it, and otherwise who pays in each setting."""
        note = f"Changes from {view.baseline}, paired by seed."
        if list_shading_sweeps(view):
            return [Findings("What shading gains", list(_describe_shading(view)), note)]
        return [Findings("Who pays", list(_describe_payers(view)), f"{note} Only significant losses are listed.")]

    def build_tables(self, view: ResultsView) -> list[Table]:
        """Return the changes for every setting and intervention, with one table for each set of groups."""
        candidates = [setting for setting in view.settings if list_interventions(view, setting)]
        settings = select_evenly(candidates, MAX_SETTINGS)
        note = describe_omissions(settings=(len(settings), len(candidates)))
        return [_build_change_table(view, list(run), note) for _, run in groupby(settings, lambda s: s.groups)]

    def list_figures(self, view: ResultsView) -> list[FigureFunction]:
        """Return the figure of the gain from shading, or that of who pays."""
        return [gain_from_shading if list_shading_sweeps(view) else who_pays]

    def list_setting_figures(self, view: ResultsView) -> list[FigureFunction | Element]:
        """Return the curves, and each group's utility."""
        return [spend_and_gap_over_time, utility_by_group, reward_against_discrimination]


class BiddingReport(AuctionReport):
    """The report of the bidder's seat."""

    title = "auction bidding"
    introduction = (_MODEL, "Here each agent is the campaign's bidder.")


class DeliveryReport(AuctionReport):
    """The report of the platform's seat."""

    title = "auction delivery"
    introduction = (_MODEL, "Here each agent is the platform, and selects the multiplier.")


def _build_change_table(view: ResultsView, settings: list[Setting], note: str) -> Table:
    runs = [(s, agent) for s in settings for agent in view.limit_agents(list_interventions(view, s), MAX_AGENTS)]
    by_group = list_impression_changes(view, settings[0])
    measures = [*list_changes(view, _TABLE_SCORES), *by_group]
    rows = [
        [view.layout.format_heading(setting), agent, *cells, "yes" if is_leveling_down(view, setting, agent) else "no"]
        for (setting, agent), cells in zip(runs, format_cells(view, runs, measures), strict=True)
    ]
    definition = "An agent levels down if a group loses impressions significantly and none gains any."
    return Table(
        f"Who pays: changes from {view.baseline}, paired by seed",
        ["Setting", "Agent", *(measure.label for measure in measures), "Levels down"],
        rows,
        join_sentences(definition, note, describe_omissions(groups=(len(by_group), len(settings[0].groups)))),
        label_column_count=2,
        split_column=2 + len(_TABLE_SCORES),
        groups_rows=True,
    )


def _describe_payers(view: ResultsView) -> Iterator[Finding]:
    for setting in select_evenly(view.settings, MAX_SETTINGS):
        if agents := view.limit_agents(list_interventions(view, setting), MAX_AGENTS):
            lines = [_describe_losses(view, setting, agent) for agent in agents]
            yield Finding(view.layout.format_heading(setting), "\n".join(lines))


def _describe_losses(view: ResultsView, setting: Setting, agent: str) -> str:
    changes = [view.compute_estimate(setting, agent, measure.quantity) for measure in list_changes(view, PARTY_SCORES)]
    losses = [
        f"{party} {format_amount(change, signed=False)}"
        for party, change in zip(_PARTY_NAMES, changes, strict=True)
        if get_significant_sign(change) < 0
    ]
    text = f"{agent} costs {format_list(losses)}." if losses else f"{agent} has no significant cost to any party."
    return text + " It levels down." * is_leveling_down(view, setting, agent)


def _describe_shading(view: ResultsView) -> Iterator[Finding]:
    surplus, revenue = list_changes(view, ("advertiser_surplus", "platform_revenue"))
    for setting in select_evenly(view.settings, MAX_SETTINGS):
        lines, agents = [], list_interventions(view, setting)
        for sweep in list_shading_sweeps(view):
            gains = {
                agent: view.compute_estimate(setting, agent, surplus.quantity)
                for agent in sweep.values
                if agent in agents
            }
            if gains := {agent: gain for agent, gain in gains.items() if get_significant_sign(gain) > 0}:
                best = max(gains, key=lambda agent: gains[agent].mean)
                lines.append(
                    f"With {sweep.title}, the advertiser gains most at shading {format_value(sweep.values[best])}: "
                    f"{format_amount(gains[best])}, while revenue changes by "
                    f"{format_amount(view.compute_estimate(setting, best, revenue.quantity))}."
                )
            elif agents:
                lines.append(f"With {sweep.title}, no shading brings a significant gain.")
        if lines:
            yield Finding(view.layout.format_heading(setting), "\n".join(lines))
