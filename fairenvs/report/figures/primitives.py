"""Functions that draw estimates with their confidence intervals on one panel. A NaN leaves a gap."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.path import Path
from numpy.typing import ArrayLike

from fairenvs.report.figures.styles import MUTED_COLOR, TEXT_COLOR, SeriesStyle

type Interval = Any  # (means, lower bounds, upper bounds): three scalars, or three arrays of one shape.

BAND_OPACITY = 0.16
MAX_UNFADED_BANDS = 4  # More bands are fainter, so that their overlap does not hide the curves.
_BANDS_LABEL = "_bands"  # The underscore excludes it from legends.
MARKERS_PER_LINE = 10
MIN_AXIS_SPAN = 1e-8  # A smaller span is floating-point error.
ROW_SPREAD = 0.84  # The share of a row's height over which several series are offset.
STRIPE_COLOR = "#f5f6f8"
ANNOTATION_STYLE: dict[str, Any] = {"ha": "center", "va": "center", "color": MUTED_COLOR, "style": "italic", "size": 8}


def draw_curve(axes: Axes, x: ArrayLike, interval: Interval, style: SeriesStyle, name: str = "") -> None:
    """Draw the means of `interval` over `x` as a line labeled `name`, and its bounds as a band."""
    x, (mean, low, high) = np.asarray(x, float), interval
    segments = np.flatnonzero(np.diff(np.isfinite(low), prepend=False, append=False)).reshape(-1, 2)
    lower, upper = np.column_stack([x, low]), np.column_stack([x, high])
    bands = [np.concatenate([lower[start:end], upper[start:end][::-1]]) for start, end in segments]
    _add_bands(axes, bands, style.color)
    axes.update_datalim(np.concatenate([np.empty((0, 2)), *bands]))
    # A point between two NaNs has no line segment, so a curve with gaps gets a marker on every point.
    stride = 1 if np.isnan(mean).any() else max(len(x) // MARKERS_PER_LINE, 1)
    properties = style.get_line_properties(markevery=slice(None, None, -stride), markersize=3.6, label=name)
    _add_line(axes, Line2D(x, mean, **properties))


def draw_points(
    axes: Axes, positions: ArrayLike, interval: Interval, style: SeriesStyle, name: str = "", horizontal: bool = False
) -> None:
    """Draw points with error bars at `positions` on the x axis or, if `horizontal`, on the y axis."""
    positions, (mean, low, high) = np.atleast_1d(positions), map(np.atleast_1d, interval)
    order = slice(None, None, -1 if horizontal else 1)
    error_bars = (np.repeat(positions, 3), np.column_stack([low, high, np.full(len(low), np.nan)]).ravel())
    _add_line(axes, Line2D(*error_bars[order], color=style.color, linewidth=1.1))
    properties = style.get_line_properties(linestyle="none", markersize=6, label=name, zorder=3)
    _add_line(axes, Line2D(*(positions, mean)[order], **properties))


def draw_row(axes: Axes, row: int, interval: Interval, style: SeriesStyle, name: str = "") -> None:
    """Draw one estimate in row `row` of a panel set up by `label_rows`, or the word "undefined" if it is NaN."""
    draw_points(axes, row, interval, style, name, horizontal=True)
    if np.isnan(interval[0]).all():
        background = {"color": "white" if row % 2 else STRIPE_COLOR, "pad": 1}
        axes.text(0.5, row, "undefined", transform=axes.get_yaxis_transform(), bbox=background, **ANNOTATION_STYLE)


def draw_row_series(axes: Axes, intervals: Mapping[str, Interval], styles: Mapping[str, SeriesStyle]) -> None:
    """Draw several series, by name, in a panel set up by `label_rows`. Each has one estimate per row."""
    for index, (name, interval) in enumerate(intervals.items()):
        offset = ROW_SPREAD * ((index + 0.5) / len(intervals) - 0.5)
        draw_points(axes, np.arange(len(interval[0])) + offset, interval, styles[name], name, horizontal=True)


def draw_cross(axes: Axes, x: Interval, y: Interval, style: SeriesStyle, name: str = "") -> None:
    """Draw one point with a horizontal and a vertical error bar."""
    error_bars = ([x[1], x[2], np.nan, x[0], x[0]], [y[0], y[0], np.nan, y[1], y[2]])
    _add_line(axes, Line2D(*error_bars, color=style.color, linewidth=1.1, alpha=0.6))
    properties = style.get_line_properties(linestyle="none", markersize=7, label=name, zorder=3)
    _add_line(axes, Line2D([x[0]], [y[0]], **properties))


def _draw_reference_line(axes: Axes, value: float, horizontal: bool = False) -> None:
    """Mark `value` on the value axis, which is the x axis if `horizontal`. The limits do not change."""
    x, y = ([value] * 2, [0, 1]) if horizontal else ([0, 1], [value] * 2)
    transform = axes.get_xaxis_transform() if horizontal else axes.get_yaxis_transform()
    axes.add_artist(Line2D(x, y, transform=transform, color=MUTED_COLOR, linewidth=0.8, zorder=1))


def label_rows(axes: Axes, labels: Sequence[str], show_labels: bool = True) -> None:
    """Make the y axis a striped list of rows, the first at the top. `labels` are outputs of `format_label`."""
    axes.set_yticks(range(len(labels)) if show_labels else [], labels if show_labels else [], size=9, color=TEXT_COLOR)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.grid(True, axis="x")
    axes.spines["left"].set_visible(False)
    stripes = [[(0, y - 0.5), (1, y - 0.5), (1, y + 0.5), (0, y + 0.5)] for y in range(0, len(labels), 2)]
    axes.add_collection(
        PolyCollection(stripes, transform=axes.get_yaxis_transform(), color=STRIPE_COLOR, linewidth=0, zorder=0),
        autolim=False,
    )


def share_scale(
    *panels: Axes,
    reference: float | None = None,
    horizontal: bool = False,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> None:
    """Give the value axes of `panels` the same limits, and mark the panels without data as undefined.

    Args:
        *panels: Panels whose data has been drawn.
        reference: A value to include in the limits and to mark with a line.
        horizontal: Whether the value axis is the x axis.
        bounds: The range of possible values. Data outside it does not widen the limits.
    """
    spans = [panel.dataLim.intervalx if horizontal else panel.dataLim.intervaly for panel in panels]
    extremes = [*np.clip(span, *bounds) for span in spans if np.isfinite(span).all()]
    if reference is not None:
        extremes.append(reference)
    low, high = min(extremes, default=0), max(extremes, default=1)
    if high - low <= MIN_AXIS_SPAN and np.isfinite(bounds).all():
        low, high = bounds
    margin = 0.07 * (high - low) if high - low > MIN_AXIS_SPAN else 0.01 * max(abs(high), 1)
    for panel, span in zip(panels, spans, strict=True):
        if reference is not None:
            _draw_reference_line(panel, reference, horizontal)
        if not horizontal and not np.isfinite(span).all():
            panel.text(0.5, 0.5, "undefined", transform=panel.transAxes, **ANNOTATION_STYLE)
        (panel.set_xlim if horizontal else panel.set_ylim)(low - margin, high + margin)


def _add_bands(axes: Axes, bands: Sequence[Any], color: str) -> None:
    """Append polygons to the one collection of bands on `axes`, because each collection is slow to create and draw."""
    collection: Any = next((other for other in axes.collections if other.get_label() == _BANDS_LABEL), None)
    if collection is None:
        collection = axes.add_collection(PolyCollection([], linewidth=0.3, label=_BANDS_LABEL), autolim=False)
    previous_colors = collection.get_facecolor()[: len(collection.get_paths())]
    collection.get_paths().extend(Path(np.r_[band, band[:1]], closed=True) for band in bands)
    colors = np.r_[previous_colors, np.tile(to_rgba(color), (len(bands), 1))]
    colors[:, 3] = BAND_OPACITY * min(1, MAX_UNFADED_BANDS / max(len(colors), 1))
    collection.set_color(colors)


def _add_line(axes: Axes, line: Line2D) -> None:
    """Add `line` without the argument parsing of `Axes.plot`, which is slow for the hundreds of lines in a report."""
    axes.add_line(line)
    axes.autoscale(None)  # type: ignore[arg-type]  # None keeps limits that were set explicitly.
