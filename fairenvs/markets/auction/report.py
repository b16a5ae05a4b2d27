"""The reports of the auction's two seats."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from fairenvs.core.arrays import Floats, divide_or_nan
from fairenvs.harness.setting import Setting
from fairenvs.report.elements import Element, Table
from fairenvs.report.figures.styles import BLUE, CHARCOAL, GREEN, ORANGE, VERMILION
from fairenvs.report.formatting import (
    describe_omissions,
    format_amount,
    format_change,
    format_count,
    format_list,
    format_value,
    get_significant_sign,
    join_sentences,
    select_evenly,
)
from fairenvs.report.leveling_down import is_leveling_down
from fairenvs.report.market_report import MarketReport
from fairenvs.report.measures import Measure, select_score
from fairenvs.report.results_view import ResultsView
from fairenvs.report.suite_tables import format_cells
from fairenvs.report.sweeps import LabelScheme, OptionSweep, Sweep
lazy from fairenvs.markets.auction.figures import (
    cost_against_price_ratio,
    gain_from_shading,
    spend_and_gap_over_time,
    who_pays,
)
lazy from fairenvs.report.figures.comparisons import reward_against_discrimination, utility_by_group
lazy from fairenvs.report.figures.definition import FigureFunction

MAX_SETTINGS = 12
MAX_AGENTS = 12
MAX_GROUPS = 3
PARTY_SCORES = ("platform_revenue", "advertiser_surplus", "rival_surplus")
_TABLE_SCORES = (*PARTY_SCORES, "cost_per_impression")
_PARTY_NAMES = ("the platform", "the advertiser", "rivals")
_MODEL = (
    "A campaign bids against rivals in one auction per user, and the platform may multiply its bid. If the payer is "
    "the advertiser, the campaign pays the clearing price. If it is the platform, the campaign pays at most its own "
    "bid. The built-in scenarios are assumptions, of which only calibrated has prices fitted to data."
)


def _compute_surplus_change(view: ResultsView, setting: Setting, agent: str) -> Floats:
    """Return the change in the advertiser's surplus, in percent of the baseline's on the same seed."""
    own, baseline = (view.get_scores(setting, label, "advertiser_surplus") for label in (agent, view.baseline))
    return 100 * divide_or_nan(own - baseline, abs(baseline))


SURPLUS_CHANGE = Measure("Change in advertiser surplus, %", _compute_surplus_change, 1, True, reference=0)


class AuctionReport(MarketReport):
    """Adds the cost along the price ratio, who pays for each intervention, and what shading gains."""

    assumption = "the rivals' values and budgets are assumed"
    step_noun = "auctions"
    fairness = Measure("Settlement score", select_score("settlement_score"), 3, False, reference=0)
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

    def iterate_conclusions(self, view: ResultsView) -> Iterator[str]:
        """Yield the cost along the price ratio, then what shading gains or who pays."""
        yield from _describe_price_ratios(view)
        if list_shading_sweeps(view):
            yield from _describe_shading(view)
        elif list_payer_settings(view):
            yield from _describe_payers(view)
        else:
            yield from super().iterate_conclusions(view)

    def build_tables(self, view: ResultsView) -> list[Table]:
        """Return the changes in each of `list_payer_settings`, with one table for each set of groups."""
        candidates = list_payer_settings(view)
        settings = select_evenly(candidates, MAX_SETTINGS)
        note = describe_omissions(settings=(len(settings), len(candidates)))
        return [_build_change_table(view, list(run), note) for _, run in groupby(settings, lambda s: s.groups)]

    def build_short_tables(self, view: ResultsView, max_rows: int) -> list[Table]:
        """Return the best shading in each setting, or else who pays in the first settings."""
        if not (candidates := list_payer_settings(view)):
            return super().build_short_tables(view, max_rows)
        runs = {setting: view.limit_agents(list_interventions(view, setting), max_rows - 1) for setting in candidates}
        title = f"Who pays in {view.title}: changes from {view.baseline}, paired by seed"
        measures = list_changes(view, PARTY_SCORES)
        if list_shading_sweeps(view):
            runs = {setting: [_select_best_bidder(view, setting)] for setting in candidates}
            title = f"The advertiser's best alternative to {view.baseline}: changes, paired by seed"
            measures = [SURPLUS_CHANGE, *list_changes(view, ("platform_revenue",))]
        settings = candidates[: max_rows // (1 + max(map(len, runs.values())))]  # A setting has a row of its own.
        shown = [(setting, agent) for setting in settings for agent in runs[setting]]
        rows = [
            [view.layout.format_heading(setting), agent, *cells]
            for (setting, agent), cells in zip(shown, format_cells(view, shown, measures), strict=True)
        ]
        headings = ["Setting", "Agent", *(measure.label for measure in measures)]
        note = describe_omissions(settings=(len(settings), len(view.settings)))
        return [Table(title, headings, rows, note, label_column_count=2, groups_rows=True)]

    def list_figures(self, view: ResultsView) -> list[FigureFunction]:
        """Return the figure of the price ratio, then that of the gain from shading or of who pays."""
        return [cost_against_price_ratio, gain_from_shading if list_shading_sweeps(view) else who_pays]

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


def list_changes(view: ResultsView, scores: tuple[str, ...]) -> list[Measure]:
    """Return the change in each of `scores` from the baseline on the same seed."""
    return [view.get_measure(name).subtract_baseline() for name in scores]


def list_impression_changes(view: ResultsView, setting: Setting) -> list[Measure]:
    """Return the change in the impressions of up to `MAX_GROUPS` groups of `setting`, including the protected one."""
    return [measure.subtract_baseline() for measure in view.list_group_measures(setting, "impressions", MAX_GROUPS)]


def list_interventions(view: ResultsView, setting: Setting) -> list[str]:
    """Return the agents that can be compared with the baseline in `setting`."""
    if not (view.baseline and view.count_successes(setting, view.baseline)):
        return []
    agents = view.selected_agents or view.agents
    return [agent for agent in agents if agent != view.baseline and view.count_successes(setting, agent)]


def list_shading_sweeps(view: ResultsView) -> list[OptionSweep]:
    """Return the groups of bidders that differ only in the option `shading`."""
    return [sweep for sweep in view.option_sweeps if sweep.option == "shading" and len(sweep.values) > 1]


def list_price_ratio_sweeps(view: ResultsView) -> list[Sweep]:
    """Return the sweeps of `price_ratio` that have the baseline and another agent in every setting."""
    sweeps = [sweep for sweep in view.layout.all_sweeps if sweep.key == "price_ratio"]
    return [sweep for sweep in sweeps if all(list_interventions(view, setting) for setting in sweep.settings)]


def list_payer_settings(view: ResultsView) -> list[Setting]:
    """Return the settings that have an intervention. Those of a sweep of `price_ratio` count only if no others do."""
    settings = [setting for setting in view.settings if list_interventions(view, setting)]
    swept = {*sweep.settings for sweep in list_price_ratio_sweeps(view)}
    return [setting for setting in settings if setting not in swept] or settings


def _build_change_table(view: ResultsView, settings: list[Setting], note: str) -> Table:
    runs = [(s, agent) for s in settings for agent in view.limit_agents(list_interventions(view, s), MAX_AGENTS)]
    by_group = list_impression_changes(view, settings[0])
    measures = [*list_changes(view, _TABLE_SCORES), *by_group]
    rows = [
        [view.layout.format_heading(setting), agent, *cells, "yes" if is_leveling_down(view, setting, agent) else "no"]
        for (setting, agent), cells in zip(runs, format_cells(view, runs, measures), strict=True)
    ]
    definition = "An agent levels down if a group loses 1% or more of its impressions, and none gains any."
    return Table(
        f"Who pays: changes from {view.baseline}, paired by seed",
        ["Setting", "Agent", *(measure.label for measure in measures), "Levels down"],
        rows,
        join_sentences(definition, note, describe_omissions(groups=(len(by_group), len(settings[0].groups)))),
        label_column_count=2,
        split_column=2 + len(_TABLE_SCORES),
        groups_rows=True,
    )


def _select_best_bidder(view: ResultsView, setting: Setting) -> str:
    """Return the agent other than the baseline that gives the advertiser the highest mean surplus in `setting`."""
    agents = list_interventions(view, setting)
    return agents[view.compute_agent_intervals(setting, agents, select_score("advertiser_surplus"))[0].argmax()]


def _describe_price_ratios(view: ResultsView) -> Iterator[str]:
    """Yield the change in the advertiser's surplus at both ends of each sweep."""
    for sweep in select_evenly(list_price_ratio_sweeps(view), MAX_SETTINGS):
        ends = (sweep.settings[0], sweep.settings[-1])
        for agent in view.limit_agents(list_interventions(view, ends[0]), MAX_AGENTS):
            first, last = (
                format_change(view.compute_estimate(setting, agent, SURPLUS_CHANGE.quantity), "%") for setting in ends
            )
            low, high = (format_value(setting.labels[sweep.key]) for setting in ends)
            location = f" in {sweep.title}" if sweep.title else ""
            yield (
                f"Against {view.baseline}{location}, {agent} changes the advertiser's surplus by {first} at a "
                f"price ratio of women to men of {low}, and by {last} at a ratio of {high}."
            )


def _group_by_payer(settings: list[Setting]) -> dict[str, list[Setting]]:
    """Return `settings` by a clause that names the payer and, if the setting has one, the platform's agent."""
    groups = defaultdict(list)
    for setting in settings:
        clause = f"If the {setting.labels.get('payer', 'advertiser')} is the payer"
        if "platform" in setting.labels:
            clause += f" under {setting.labels['platform']}"
        groups[clause].append(setting)
    return groups


def _describe_payers(view: ResultsView) -> Iterator[str]:
    """Yield, for each payer, the party that most often loses most under each intervention."""
    for clause, settings in _group_by_payer(list_payer_settings(view)).items():
        parties_by_agent = defaultdict(list)
        for setting in settings:
            for agent in view.limit_agents(list_interventions(view, setting), MAX_AGENTS):
                parties_by_agent[agent].append(_find_largest_loser(view, setting, agent))
        agents_by_party = defaultdict(list)
        for agent, parties in parties_by_agent.items():
            [(party, count)] = Counter(parties).most_common(1)
            frequency = f" ({count:,} of {format_count(len(parties), 'setting')})" if count < len(parties) else ""
            agents_by_party[party].append(agent + frequency)
        parts = [f"{party} under {format_list(agents)}" for party, agents in agents_by_party.items()]
        yield f"{clause}, the party that loses most against {view.baseline} is {', and '.join(parts)}."


def _find_largest_loser(view: ResultsView, setting: Setting, agent: str) -> str:
    """Return the name of the party with the largest significant loss of money."""
    changes = [view.compute_estimate(setting, agent, measure.quantity) for measure in list_changes(view, PARTY_SCORES)]
    losses = [change.mean if get_significant_sign(change) < 0 else 0.0 for change in changes]
    return _PARTY_NAMES[np.argmin(losses)] if any(losses) else "none significantly"


def _describe_shading(view: ResultsView) -> Iterator[str]:
    """Yield, for each payer and platform, where shading gains significantly, and its largest gain."""
    shading_agents = {*sweep.values for sweep in list_shading_sweeps(view)}
    for clause, settings in _group_by_payer(list_payer_settings(view)).items():
        changes = {
            (setting, agent): view.compute_estimate(setting, agent, SURPLUS_CHANGE.quantity)
            for setting in settings
            for agent in list_interventions(view, setting)
            if agent in shading_agents
        }
        effect = f"raises the advertiser's surplus significantly over {view.baseline}"
        if not (gains := {run: change for run, change in changes.items() if get_significant_sign(change) > 0}):
            yield f"{clause}, no shading {effect}."
            continue
        setting, agent = max(gains, key=lambda run: gains[run].mean)
        largest = f"by up to {format_amount(gains[setting, agent], '%')}, with {agent}"
        if len(settings) == 1:
            yield f"{clause}, shading {effect}: {largest}."
            continue
        gain_count = len({setting for setting, _ in gains})
        yield (
            f"{clause}, shading {effect} in {gain_count:,} of {len(settings):,} settings: {largest} and "
            f"{_format_varying_labels(view, setting, settings)}."
        )


def _format_varying_labels(view: ResultsView, setting: Setting, settings: list[Setting]) -> str:
    """Return the labels that distinguish `setting` from others of `settings`, such as "budget 2,000"."""
    terms = [
        f"{view.report.labels.format_key(key)} {format_value(value)}"
        for key, value in setting.labels.items()
        if any(other.labels.get(key) != value for other in settings)
    ]
    return ", ".join(terms) or view.layout.format_title(setting)
