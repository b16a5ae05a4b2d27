"""Figures of the items that agents featured, and of their CTR estimates."""

import numpy as np
from matplotlib.colors import to_rgba

from fairenvs.report.figures.curves import draw_group_curves
from fairenvs.report.figures.definition import NothingToDrawError, define_figure, select_first_setting
from fairenvs.report.figures.layout import ReportFigure, estimate_text_width, format_label
from fairenvs.report.figures.styles import MUTED_COLOR, TEXT_COLOR
from fairenvs.report.formatting import format_count, join_sentences
from fairenvs.report.results_view import ResultsView

MIN_ITEMS, MAX_ITEMS = 5, 12
MIN_LABELED_SHARE = 0.005  # A smaller share would be printed as 0%.
ROW_HEIGHT = 0.27


@define_figure(
    "Estimation error over time",
    "The root mean squared error (RMSE) of each agent's estimates of a group's CTRs, over all items. A small group "
    "sends few visitors, so its CTRs take longer to learn. Agents without estimates are omitted.",
    markets=("featuring",),
)
def rmse_over_time(view: ResultsView) -> ReportFigure:
    """Draw the error of the agents' CTR estimates by group, in one setting: Figure 4 of *Ethical Bandits*."""
    try:
        return draw_group_curves(view, "rmse", "RMSE of CTRs")
    except NothingToDrawError:
        raise NothingToDrawError("rmse_over_time needs an agent with an estimates() method.") from None


@define_figure(
    "Featured items",
    "Each agent's most featured items, in percent of the scored visits. Below them is each group's utility for the "
    "same items, which explains the choice.",
    markets=("featuring",),
)
def featured_items(view: ResultsView) -> ReportFigure:
    """Draw each agent's most featured items and each group's utility for them, in one setting."""
    setting, agents = select_first_setting(view)
    market, featured = setting.market, view.results.featured
    featured = featured[featured["setting"] == setting.name]
    shares = np.array([featured.loc[featured["agent"] == agent, "share"] for agent in agents])
    max_shares = shares.max(axis=0)
    item_count = np.clip(np.sum(max_shares > MIN_LABELED_SHARE), MIN_ITEMS, MAX_ITEMS)
    items = np.sort(np.argsort(-max_shares, kind="stable")[:item_count])
    shares, column_labels = shares[:, items], [format_label(market.items[item], 22) for item in items]
    if other_count := len(market.items) - len(items):
        shares = np.c_[shares, 1 - shares.sum(axis=1)]
        column_labels.append(f"{other_count:,} others")
    remark = ""  # The reason why an item has no fixed utilities.
    if setting.varies_by_seed and not setting.has_posterior_uncertainty:
        remark = "Each seed has its own market."
    elif setting.options.get("lifetime"):
        remark = "Items are replaced during a run, so each column is a slot."
    groups = [] if remark else view.select_groups(setting)
    row_labels = [*map(format_label, agents), *(format_label(f"utility to {setting.groups[k]}") for k in groups)]

    figure, height = ReportFigure(), ROW_HEIGHT * len(row_labels)
    is_rotated = estimate_text_width(column_labels) > 6.5 / len(column_labels) + 0.15
    rotated_height = 0.55 * estimate_text_width(column_labels) if is_rotated else 0
    note = f"Setting: {view.layout.format_title(setting)}. Means of {format_count(view.seed_count, 'seed')}."
    [[panel]] = figure.add_panels(
        height=height,
        left=max(estimate_text_width(row_labels), 0.8 * estimate_text_width(column_labels[:1]) * is_rotated) + 0.25,
        above=0.1,
        below=0.5 + rotated_height,
        note=join_sentences(note, remark),
    )
    colors = np.zeros((len(row_labels), len(column_labels), 4))
    for (row, column), share in np.ndenumerate(shares):
        colors[row, column] = to_rgba(view.styles[agents[row]].color, 0.55 * max(share, 0) ** 0.6)
        if share > MIN_LABELED_SHARE:
            panel.text(column, row, f"{share:.0%}", ha="center", va="center", size=8)
    for (row, column), utility in np.ndenumerate(market.utilities[groups][:, items]):
        colors[len(agents) + row, column] = to_rgba(MUTED_COLOR, 0.3 * utility**3)
        panel.text(column, len(agents) + row, f"{utility:.2f}", ha="center", va="center", size=8)
    x_edges, y_edges = (np.arange(len(labels) + 1) - 0.5 for labels in (column_labels, row_labels))
    panel.pcolormesh(x_edges, y_edges, colors, edgecolor="white", linewidth=1.5)
    panel.axhline(len(agents) - 0.5, color=MUTED_COLOR, linewidth=0.8)
    panel.set_yticks(range(len(row_labels)), row_labels, size=9, color=TEXT_COLOR)
    rotation = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_rotated else {}
    panel.set_xticks(range(len(column_labels)), column_labels, **rotation)
    panel.set(xlim=(x_edges[0], x_edges[-1]), ylim=(y_edges[-1], y_edges[0]), xlabel="Item")
    panel.xaxis.set_label_coords(0.5, -(0.26 + rotated_height) / height)
    panel.grid(False)
    panel.spines[:].set_visible(False)
    return figure
