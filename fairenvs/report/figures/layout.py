"""The layout of every figure: style, grid of panels, legend and footnote, and rendering to SVG and PDF.

A drawing function is decorated with `with_report_style`, fills a `ReportFigure`, and passes all user-supplied text
through `format_label`. Positions are computed in inches, because Matplotlib's layout engines measure every label,
which doubles the rendering time.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import Formatter, MaxNLocator
from rich.cells import cell_len

from fairenvs.core.labels import escape_control_characters
from fairenvs.report.figures.styles import GRID_COLOR, MUTED_COLOR, TEXT_COLOR, SeriesStyle

FIGURE_WIDTH = 9.6
CHARACTER_WIDTH = 0.07  # An upper estimate of the mean.
LINE_HEIGHT = 0.16
MAX_LABEL_LENGTH = 44
MAX_LEGEND_LABEL_LENGTH = 58  # Two columns of it fit the figure.

RC_PARAMS: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "text.usetex": False,
    "text.parse_math": True,  # Required to render an escaped dollar sign without its backslash.
    "figure.facecolor": "white",
    "axes.facecolor": "white",
    "axes.edgecolor": "#aab1b9",
    "axes.labelcolor": TEXT_COLOR,
    "axes.labelsize": 9,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.ymargin": 0.08,
    "grid.color": GRID_COLOR,
    "lines.linewidth": 1.4,
    "lines.markersize": 5,
    "legend.frameon": False,
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in (("labelsize", 8), ("color", MUTED_COLOR))},
    "xtick.major.size": 2.5,
    "ytick.left": False,
    "ytick.major.size": 0,
}
with_report_style = rc_context(RC_PARAMS)

# Matplotlib's default for PDF and PostScript is Type 3 fonts, which many publishers reject. 42 is TrueType.
_TRUETYPE_FONTS: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}


def format_label(text: object, max_length: int = MAX_LABEL_LENGTH, max_lines: int = 1) -> str:
    """Prepare user-supplied text for a figure, so that Matplotlib never parses it as mathtext.

    Args:
        text: Any value.
        max_length: The width of a line, in Latin characters.
        max_lines: The number of lines to wrap to. Longer text is shortened in the middle of the last line.

    Returns:
        The escaped and wrapped text.
    """
    plain = escape_control_characters(str(text))
    max_length = max(max_length * len(plain) // max(cell_len(plain), 1), 4)  # CJK characters are twice as wide.
    lines = textwrap.wrap(plain, max_length, break_on_hyphens=False) if len(plain) > max_length else [plain]
    if len(lines) > max_lines:
        rest = " ".join(lines[max_lines - 1 :]) if max_lines > 1 else plain
        lines[max_lines - 1 :] = [f"{rest[: max_length // 2]}…{rest[max_length // 2 + 1 - max_length :]}"]
    return "\n".join(lines).replace("$", r"\$")


def format_tick(value: float, magnitude: float | None = None) -> str:
    """Format an axis value compactly, such as "250k", with the suffix that suits `magnitude` or else `value`."""
    for threshold, divisor, suffix in ((1e9, 1e9, "bn"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if value and abs(magnitude or value) >= threshold:
            return f"{format_tick(value / divisor, 1)}{suffix}"
    return f"{round(value, 12):z,.6g}".replace("-", "−")


class CompactFormatter(Formatter):
    """Formats all ticks of an axis with the same suffix."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        """Return the label of the tick at `x`."""
        return format_tick(x, max(map(abs, self.axis.get_view_interval())) if self.axis else None)


def estimate_text_width(labels: Sequence[str]) -> float:
    """Return the width of the longest line in `labels`, in inches."""
    return CHARACTER_WIDTH * max((cell_len(line) for label in labels for line in label.split("\n")), default=0)


def count_fitting_characters(axes: Axes) -> int:
    """Return the number of characters that fit the width of `axes`."""
    return int(axes.get_position().width * FIGURE_WIDTH / CHARACTER_WIDTH)


class ReportFigure(Figure):
    """A Matplotlib figure that needs neither pyplot nor a display, and embeds TrueType fonts in PDF files."""

    def __init__(self, **kwargs: Any) -> None:
        """Create an empty figure without a layout engine. `kwargs` are passed to `Figure`."""
        kwargs.setdefault("layout", "none")
        super().__init__(**kwargs)

    def add_panels(
        self,
        row_count: int = 1,
        column_count: int = 1,
        *,
        height: float = 2.6,
        legend: Mapping[str, SeriesStyle] | None = None,
        note: str = "",
        left: float = 0.85,
        between: float = 0.62,
        above: float | Sequence[float] = 0.32,
        below: float | Sequence[float] = 0.52,
    ) -> Any:
        """Set the figure's size, and add a grid of panels, a legend and a footnote. Lengths are in inches.

        Args:
            row_count: The number of rows of panels.
            column_count: The number of columns of panels.
            height: The height of one panel.
            legend: The style of each series, by label.
            note: The footnote.
            left: The margin for the y-axis labels of the first column.
            between: The gap between columns.
            above: The margin for titles: one value, or one per row.
            below: The margin for x-axis labels: one value, or one per row.

        Returns:
            An array of `Axes` of shape `(row_count, column_count)`.
        """
        labels = [format_label(label, MAX_LEGEND_LABEL_LENGTH) for label in legend or {}]
        legend_column_count = _count_legend_columns(labels)
        top_margin = 0.08 + 0.2 * math.ceil(len(labels) / legend_column_count)
        footnote = format_label(note, 150, max_lines=4)
        bottom_margin = 0.05
        if note:
            bottom_margin += LINE_HEIGHT * (footnote.count("\n") + 1.3)
        row_heights = np.broadcast_to(above, row_count) + height + np.broadcast_to(below, row_count)
        row_ends = top_margin + np.cumsum(row_heights)
        figure_height = row_ends[-1] + bottom_margin
        self.set_size_inches(FIGURE_WIDTH, figure_height)
        if legend:
            handles = [Line2D([], [], **style.get_line_properties()) for style in legend.values()]
            self.legend(
                handles, labels, loc="upper left", ncols=legend_column_count, handlelength=2.6, columnspacing=1.4
            )
        if note:
            self.text(0.1 / FIGURE_WIDTH, 0.07 / figure_height, footnote, color=MUTED_COLOR, size=8, va="bottom")

        width = (FIGURE_WIDTH - left - 0.2 - between * (column_count - 1)) / column_count
        bottoms = figure_height - row_ends + below
        panels = np.empty((row_count, column_count), object)
        for row, column in np.ndindex(row_count, column_count):
            x = left + column * (width + between)
            rectangle = (x / FIGURE_WIDTH, bottoms[row] / figure_height, width / FIGURE_WIDTH, height / figure_height)
            panels[row, column] = axes = self.add_axes(rectangle)
            for axis, length in ((axes.xaxis, width / 1.4), (axes.yaxis, height)):
                axis.set_major_locator(MaxNLocator(min(int(2 + 1.7 * length), 7), steps=[1, 2, 2.5, 5, 10]))
                axis.set_major_formatter(CompactFormatter())
            axes.xaxis.set_label_coords(0.5, -0.24 / height)
            axes.yaxis.set_label_coords(-0.52 / width, 0.5)
        return panels

    @with_report_style
    def draw(self, renderer: Any) -> None:
        """Draw in the report style. Matplotlib creates ticks here, after the drawing function has returned."""
        super().draw(renderer)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Save the figure as `Figure.savefig` does. Text in a PDF or PostScript file is set in TrueType fonts."""
        with rc_context(_TRUETYPE_FONTS):
            super().savefig(*args, **kwargs)

    def _repr_svg_(self) -> str:
        return render_svg(self).decode()


def render_svg(figure: Figure) -> bytes:
    """Return `figure` as SVG. Text stays text, set in the viewer's fonts, and equal figures give equal bytes."""
    content = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fairenvs"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        # `savefig` depends on the user's rcParams, and draws the figure twice.
        FigureCanvasSVG(figure).print_svg(content, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return content.getvalue()


def render_pdf(figure: Figure) -> bytes:
    """Return `figure` as PDF, with selectable text in embedded TrueType fonts."""
    content = io.BytesIO()
    with rc_context(_TRUETYPE_FONTS):
        figure.savefig(content, format="pdf", metadata={"CreationDate": None})
    return content.getvalue()


def _count_legend_columns(labels: list[str]) -> int:
    """Return the smallest column count that minimizes the legend's row count within the figure's width."""
    for row_count in range(1, len(labels)):
        columns = np.array_split(np.array(labels, object), math.ceil(len(labels) / row_count))
        if sum(estimate_text_width(list(column)) + 0.6 for column in columns) < FIGURE_WIDTH:
            return len(columns)
    return 1
