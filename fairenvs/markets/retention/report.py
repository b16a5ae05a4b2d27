"""The report of the retention market."""

from collections.abc import Iterator

import numpy as np

from fairenvs.core.arrays import divide_or_nan
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.harness.setting import Setting
from fairenvs.markets.retention.measures import ACTIVE_SHARE, MEMBER_UTILITY, VISIT_UTILITY
from fairenvs.report.elements import Element, Finding, Findings, Table
from fairenvs.report.figures.styles import CHARCOAL
from fairenvs.report.formatting import format_amount, format_count, get_significant_sign, select_evenly
from fairenvs.report.market_report import MarketReport
from fairenvs.report.results_view import ResultsView, estimate_mean
from fairenvs.report.setting_sweeps import LabelScheme
from fairenvs.report.suite_tables import build_sweep_table
lazy from fairenvs.markets.retention.figures import active_share_over_time, retention_outcomes
lazy from fairenvs.report.figures.definition import FigureFunction

MAX_DESCRIBED_SWEEPS = 6
_VERDICTS = {1: "More clicks", -1: "Fewer clicks", 0: "Not significant"}


class RetentionReport(MarketReport):
    """Adds how far the protected group shrinks, what a per-visit score hides, and where fairness pays."""

    title = "user retention"
    introduction = (
        "A site features one item to each visitor, and a visitor who is shown an item of low utility may become "
        "inactive for a time. Utility is per member: an inactive member counts as 0. The churn threshold is the "
        "utility below which visitors tend to leave. The churn parameters are assumptions, not measurements.",
    )
    step_noun = "ticks"
    labels = LabelScheme(names={"alignment": "preference alignment"})
    floor_options = ("minimum",)
    colors = frozendict(blind=CHARCOAL)

    def build_findings(self, view: ResultsView) -> list[Findings]:
        """Return the protected group's outcome under the baseline, and the fair agents' effect on clicks."""
        if view.baseline is None:
            return []
        return [
            Findings(f"Who leaves under {view.baseline}", list(_describe_departures(view, view.baseline))),
            Findings(
                "Where fairness pays for itself",
                list(_describe_returns_on_fairness(view)),
                f"Each fair agent's expected clicks against those of {view.baseline}, paired by seed.",
            ),
        ]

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


def _describe_departures(view: ResultsView, agent: str) -> Iterator[Finding]:
    for sweep in select_evenly(view.layout.sweeps, MAX_DESCRIBED_SWEEPS):
        shares = {
            setting: estimate_mean(100 * ACTIVE_SHARE.quantity(view, setting, agent), setting)
            for setting in sweep.settings
            if view.count_successes(setting, agent)
        }
        if not shares:
            continue
        worst, best = (select(shares, key=lambda setting: shares[setting].mean) for select in (min, max))
        text = f"The active share of {worst.protected} is {format_amount(shares[worst], '%')}"
        if best is not worst:
            text += (
                f" at worst, in {view.layout.format_title(worst)}, and {format_amount(shares[best], '%')} at "
                f"best, in {view.layout.format_title(best)}"
            )
        yield Finding(
            sweep.title or sweep.axis_label,
            f"{text}.",
            details={"Per visit": _describe_hidden_loss(view, worst, agent)},
        )


def _describe_hidden_loss(view: ResultsView, setting: Setting, agent: str) -> str:
    per_visit, per_member = (measure.quantity(view, setting, agent) for measure in (VISIT_UTILITY, MEMBER_UTILITY))
    visit_text, member_text = (format_amount(estimate_mean(u, setting), digits=2) for u in (per_visit, per_member))
    text = f"Where the fewest are active, their utility is {visit_text} per visit and {member_text} per member."
    hidden_percent = 100 * divide_or_nan(np.nansum(per_visit - per_member), np.nansum(1 - per_member))
    if np.isfinite(hidden_percent) and hidden_percent >= 0.5:
        text += f" The per-visit score hides {hidden_percent:.0f}% of the shortfall from a utility of 1."
    return text


def _describe_returns_on_fairness(view: ResultsView) -> Iterator[Finding]:
    for agent in view.drawn_agents:
        record = view.results.agents[agent]
        if agent == view.baseline or not PRINCIPLES.keys() & {record.name, str(record.options.get("objective"))}:
            continue
        changes = {
            setting: view.compute_estimate(setting, agent, view.reward_change.quantity)
            for setting in view.settings
            if view.count_successes(setting, agent)
        }
        by_sign = {sign: [s for s in changes if get_significant_sign(changes[s]) == sign] for sign in _VERDICTS}
        details = {}
        for sign, settings in by_sign.items():
            if settings:
                largest = changes[max(settings, key=lambda setting: abs(changes[setting].mean))]
                amount = f": by up to {format_amount(largest, view.reward_unit, signed=False)}" if sign else ""
                details[_VERDICTS[sign]] = f"In {view.layout.format_settings(set(settings))}{amount}."
        total = format_count(len(changes), "setting")
        text = f"Of {total}, it pays for itself in {len(by_sign[1])}, and costs clicks in {len(by_sign[-1])}."
        yield Finding(agent, text, details=details)
