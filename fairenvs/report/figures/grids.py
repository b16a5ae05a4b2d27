"""Figures with empty, labeled panels. They take plain text, and do not depend on a suite's results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fairenvs.report.figures.layout import (
    LINE_HEIGHT,
    ReportFigure,
    count_fitting_characters,
    estimate_text_width,
    format_label,
    format_tick,
)
from fairenvs.report.figures.primitives import label_rows
from fairenvs.report.formatting import select_evenly

MAX_COLUMNS = 4
MAX_CATEGORICAL_VALUES = 12
ROW_PADDING, SERIES_HEIGHT = 0.12, 0.09  # In inches.


def compute_grid_shape(panel_count: int, max_columns: int = MAX_COLUMNS) -> tuple[int, int]:
    """Return the row and column counts that hold `panel_count` panels with the fewest empty cells."""
    row_count = math.ceil(panel_count / max_columns)
    return row_count, math.ceil(panel_count / row_count)


def trim_panels(panels: Any, panel_count: int) -> Any:
    """Return the first `panel_count` elements of the array `panels`, and remove the others from their figure."""
    for unused in panels.ravel()[panel_count:]:
        unused.remove()
    return panels.ravel()[:panel_count]


def create_row_panels(
    labels: Sequence[str], row_count: int, column_count: int, *, series_count: int = 1, **layout: Any
) -> tuple[ReportFigure, Any]:
    """Create a figure whose panels each have one horizontal row per label.

    Args:
        labels: The plain text of each row's label. Only the first column shows them.
        row_count: The number of rows of panels.
        column_count: The number of columns of panels.
        series_count: The number of points in each labeled row, as `draw_row_series` draws them.
        **layout: Further arguments of `ReportFigure.add_panels`.

    Returns:
        The figure, and its panels as an array of shape `(row_count, column_count)`.
    """
    figure, labels = ReportFigure(), [format_label(label, 50) for label in labels]
    height = max((ROW_PADDING + SERIES_HEIGHT * series_count) * len(labels) + 0.1, 0.9)
    left = estimate_text_width(labels) + 0.25
    panels = figure.add_panels(row_count, column_count, height=height, left=left, between=0.3, **layout)
    for (_, column), panel in np.ndenumerate(panels):
        label_rows(panel, labels, show_labels=column == 0)
    return figure, panels


def create_stacked_panels(
    titles: Sequence[str], x_labels: Sequence[str], y_labels: Sequence[str], **layout: Any
) -> tuple[ReportFigure, Any]:
    """Create a figure with a stack of panels per title. The panels of a single stack are arranged in a grid instead.

    Args:
        titles: The plain text above each stack.
        x_labels: The label of each stack's x axis.
        y_labels: The label of each panel in a stack. Panels with the same label need `share_scale`, because only the
            first column has tick labels.
        **layout: Further arguments of `ReportFigure.add_panels`.

    Returns:
        The figure, and its panels as an array of shape `(len(titles), len(y_labels))`.
    """
    figure, is_single = ReportFigure(), len(titles) == 1
    block_count, column_count = compute_grid_shape(len(y_labels), 3) if is_single else compute_grid_shape(len(titles))
    stack_size = 1 if is_single else len(y_labels)
    title_line_count = min(math.ceil(max(map(len, titles)) * column_count / 80) or 1, 3)
    grid = figure.add_panels(
        block_count * stack_size,
        column_count,
        height=1.35 if stack_size > 3 else 1.7 if stack_size * block_count > 1 else 2.4,
        above=[0.16 + LINE_HEIGHT * title_line_count, *[0.1] * (stack_size - 1)] * block_count,
        below=[*[0.1] * (stack_size - 1), 0.55] * block_count,
        left=0.95,
        between=0.95 if is_single else 0.22,
        **layout,
    )
    stacks = grid.reshape(block_count, stack_size, column_count).transpose(0, 2, 1)
    panels = trim_panels(stacks, len(titles) * len(y_labels)).reshape(len(titles), -1)
    for (index, row), panel in np.ndenumerate(panels):
        if row == 0:
            panel.set_title(format_label(titles[index], int(0.92 * count_fitting_characters(panel)), title_line_count))
        if index % column_count == 0:
            panel.set_ylabel(format_label(y_labels[row], 20 if stack_size > 3 else 24, max_lines=2))
        else:
            panel.tick_params(labelleft=False)
        if is_single or row == stack_size - 1:
            set_x_label(panel, x_labels[index], max_lines=1)
        else:
            panel.tick_params(bottom=False, labelbottom=False)
    return figure, panels


def set_x_label(panel: Axes, text: str, max_lines: int = 3) -> None:
    """Label the x axis of `panel` with the plain `text`, wrapped to its width."""
    panel.set_xlabel(format_label(text, count_fitting_characters(panel) + 3, max_lines))


def set_x_positions(panel: Axes, values: Sequence[float | None], is_categorical: bool = False) -> Any:
    """Return each value's x coordinate. If `is_categorical`, or a few values span 100:1, they are evenly spaced."""
    magnitudes = [abs(value) for value in values if value]
    if not is_categorical and (len(values) > MAX_CATEGORICAL_VALUES or max(magnitudes) < 100 * min(magnitudes)):
        return np.array(values)
    ticks = select_evenly(range(len(values)), max(count_fitting_characters(panel) // 6, 3))
    panel.set_xticks(ticks, ["off" if (value := values[index]) is None else format_tick(value) for index in ticks])
    return np.arange(len(values))
