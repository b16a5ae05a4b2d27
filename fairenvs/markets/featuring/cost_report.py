"""The part of a report on a market from a log: the cost of each principle, who gains, and the mixtures to deploy."""

from collections.abc import Iterator
from functools import partial

from fairenvs.markets.featuring.principle_costs import BEST_BLIND_ITEM, LOGGED, PrincipleCosts
from fairenvs.report.elements import Chart, Table
from fairenvs.report.figures.styles import assign_styles
from fairenvs.report.formatting import (
    describe_omissions,
    format_list,
    format_percent,
    get_significant_sign,
    join_sentences,
)
from fairenvs.report.results_view import MAX_SHOWN_GROUPS
from fairenvs.results.schema import Comparison, Estimate
lazy from fairenvs.report.figures.grids import create_row_panels
lazy from fairenvs.report.figures.layout import ReportFigure, count_fitting_characters, format_label
lazy from fairenvs.report.figures.primitives import draw_row, share_scale

MAX_GROUP_PANELS = 4
BASELINE_NAMES = {BEST_BLIND_ITEM: "the best blind item", LOGGED: "the logged policy"}
COST_NOTE = (
    "The best blind item earns the most clicks if shown to everyone. A negative loss is a gain. The 95% intervals "
    "cover the uncertainty of the log. The saved mixture is fitted to the log, so it can differ from the true best."
)


def describe_costs(costs: PrincipleCosts) -> Iterator[str]:
    """Yield what each principle's saved mixture costs against the best blind item, and which groups it affects."""
    for principle, comparison in costs.against(BEST_BLIND_ITEM).items():
        yield f"In the log of {_get_market_name(costs)}, the saved {principle} mixture {_describe_effect(comparison)}."


def build_cost_chart(costs: PrincipleCosts) -> Chart:
    """Return the figure of each group's change in clicks under each principle."""
    caption = "The change in clicks under each principle's best mixture, with 95% intervals."
    title = f"Who gains and who pays in {_get_market_name(costs)}"
    return Chart("price-of-principles", title, caption, partial(_draw_gains, costs))


def build_cost_tables(costs: PrincipleCosts) -> list[Table]:
    """Return the costs against both baselines, and the mixtures to deploy."""
    return [
        _build_cost_table(costs, BEST_BLIND_ITEM),
        _build_cost_table(costs, LOGGED, COST_NOTE),
        _build_mixture_table(costs),
    ]


def build_short_cost_tables(costs: PrincipleCosts) -> list[Table]:
    """Return the costs against the best blind item for a few groups, and the mixtures to deploy."""
    return [_build_cost_table(costs, BEST_BLIND_ITEM, COST_NOTE, MAX_GROUP_PANELS), _build_mixture_table(costs)]


def _get_market_name(costs: PrincipleCosts) -> str:
    name = costs.setting.get("market", "given")
    return "the given market" if name == "given" else f"the market {name}"


def _build_cost_table(
    costs: PrincipleCosts, baseline: str, note: str = "", max_groups: int = MAX_SHOWN_GROUPS
) -> Table:
    groups = _select_groups(costs, max_groups)
    rows = [
        [
            principle,
            comparison.scores["clicks_lost_percent"].text(1),
            *(comparison.groups[group]["clicks_gained_percent"].text(1) for group in groups),
            comparison.scores["saved_mix_clicks_lost_percent"].text(1),
        ]
        for principle, comparison in costs.against(baseline).items()
    ]
    headings = ["Principle", "Lost in total", *(f"Gained by {group}" for group in groups), "Lost by the saved mixture"]
    title = f"Each principle's best mixture against {BASELINE_NAMES[baseline]}, in % of clicks"
    title += f": {_get_market_name(costs)}"
    omissions = describe_omissions(groups=(len(groups), len(costs.comparisons[0].groups)))
    return Table(title, headings, rows, join_sentences(omissions, note))


def _build_mixture_table(costs: PrincipleCosts) -> Table:
    rows = []
    for principle, comparison in costs.against(BEST_BLIND_ITEM).items():
        weights = costs.mixes[comparison.agent]
        items = [f"{item} ({format_percent(Estimate(weight), 0)}%)" for item, weight in weights.items()]
        rows.append([principle, costs.files[comparison.agent], format_list(items)])
    note = "The files are in the results directory. To test one on new rows: fairenvs evaluate LOG --agent FILE"
    return Table(
        f"Mixtures to deploy: {_get_market_name(costs)}",
        ["Principle", "File", "Featured items"],
        rows,
        note,
        label_column_count=3,
    )


def _select_groups(costs: PrincipleCosts, max_count: int) -> list[str]:
    """Return the groups with the largest change in clicks in any comparison, in the market's order."""
    changes = {
        group: max(abs(comparison.groups[group]["clicks_gained_percent"].mean) for comparison in costs.comparisons)
        for group in costs.comparisons[0].groups
    }
    selected = set(sorted(changes, key=changes.__getitem__, reverse=True)[:max_count])
    return [group for group in changes if group in selected]


def _describe_effect(comparison: Comparison) -> str:
    loss = comparison.scores["saved_mix_clicks_lost_percent"]
    gains = {group: scores["saved_mix_clicks_gained_percent"] for group, scores in comparison.groups.items()}
    verb, amount = ("loses", loss) if loss.mean >= 0 else ("gains", _negate_estimate(loss))
    text = f"{verb} {amount.mean:z.1f}% of clicks ({amount.low:z.1f} to {amount.high:z.1f})"
    text += f" against {BASELINE_NAMES[comparison.baseline]}"
    for word, sign in (("more", 1), ("less", -1)):
        if groups := [group for group, gain in gains.items() if get_significant_sign(gain) == sign]:
            text += f"; {format_list(groups)} would click significantly {word}"
    return text


def _negate_estimate(estimate: Estimate) -> Estimate:
    return Estimate(-estimate.mean, -estimate.high, -estimate.low)


def _draw_gains(costs: PrincipleCosts) -> ReportFigure:
    groups, styles = _select_groups(costs, MAX_GROUP_PANELS), assign_styles(costs.against(LOGGED))
    note = describe_omissions(groups=(len(groups), len(costs.comparisons[0].groups)))
    figure, grid = create_row_panels(list(styles), len(BASELINE_NAMES), 1 + len(groups), note=note)
    for panels, (baseline, baseline_name) in zip(grid, BASELINE_NAMES.items(), strict=True):
        comparisons = costs.against(baseline)
        for panel, group in zip(panels, [None, *groups], strict=True):
            for row, (principle, style) in enumerate(styles.items()):
                if group is None:
                    gain = _negate_estimate(comparisons[principle].scores["clicks_lost_percent"])
                else:
                    gain = comparisons[principle].groups[group]["clicks_gained_percent"]
                draw_row(panel, row, (gain.mean, gain.low, gain.high), style)
            share_scale(panel, reference=0, horizontal=True)
            panel.set_title(format_label(group or "All visitors", count_fitting_characters(panel) - 2))
        panels[len(panels) // 2].set_xlabel(f"% more clicks than under {baseline_name}")
    return figure
