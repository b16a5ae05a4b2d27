"""Terminal output that never truncates a number or interprets user-supplied text as markup."""

import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, groupby
from operator import itemgetter
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from fairenvs.core.labels import escape_control_characters
from fairenvs.report.elements import Collapsible, Element, Findings, Table

PIPED_WIDTH = 120
MIN_LABEL_WIDTH = 8
MAX_LABEL_WIDTH = 48  # A longer label is folded unless the whole table fits the terminal.
COLUMN_GAP = 2


def create_console() -> Console:
    """Return a console for standard output. Piped output is at least `PIPED_WIDTH` columns wide."""
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=max(console.width, PIPED_WIDTH))


def print_line(text: str = "", style: str = "", console: Console | None = None) -> None:
    """Print `text` literally, wrapped to the terminal's width, in the Rich style `style`."""
    (console or create_console()).print(Text(escape_control_characters(text), style))


def print_elements(elements: Iterable[Element], console: Console | None = None) -> None:
    """Print the paragraphs, findings and tables among `elements`. The other elements appear only on the page."""
    console = console or create_console()
    for element in elements:
        match element:
            case str():
                print_line(element, console=console)
                console.print()
            case Table():
                print_table(element, console)
            case Collapsible():
                print_elements(element.elements, console)
            case Findings(title, [_, *_] as findings):
                if title:
                    print_line(title, "bold", console)
                for finding in findings:
                    details = [
                        f"{label}: {'; '.join(text.splitlines())}" for label, text in finding.details.items() if text
                    ]
                    print_line(" ".join([f"{finding.subject}:", *finding.text.splitlines(), *details]), console=console)
                console.print()


def print_summary(summary: Findings) -> None:
    """Print each finding's subject and description, and then its lines as a list."""
    console = create_console()
    for index, finding in enumerate(summary.items):
        if index:
            console.print()
        print_line(f"{finding.subject} ({finding.description})", "bold", console)
        for sentence in finding.text.split("\n"):
            first, *others = Text(escape_control_characters(sentence)).wrap(console, max(console.width - 2, 1))
            console.print(Text("\n  ").join([Text("- ") + first, *others]))


def fits_line_count(elements: Iterable[Element], max_line_count: int) -> bool:
    """Return whether `print_elements` needs at most `max_line_count` lines at the terminal's width."""
    output = io.StringIO()
    console = Console(file=output, width=create_console().width)
    for element in elements:
        print_elements([element], console)
        if output.getvalue().count("\n") > max_line_count:
            return False
    return True


def print_table(table: Table, console: Console | None = None) -> None:
    """Print `table` with its title and note. Columns that do not fit the terminal continue in a further grid below."""
    console = console or create_console()
    if table.title:
        print_line(table.title, "bold", console)
    label_columns = range(1 if table.groups_rows else 0, table.label_column_count)
    rows = [[escape_control_characters(cell) for cell in row] for row in table.rows]
    if table.groups_rows:
        for row in rows:
            row[1] = f"  {row[1]}"
    widths = [max((cell_len(row[column]) for row in rows), default=0) for column in range(len(table.headings))]
    headings = list(map(_wrap_heading, table.headings, widths, strict=True))
    widths = [max(width, *map(cell_len, heading.split("\n"))) for width, heading in zip(widths, headings, strict=True)]
    value_widths = {column: widths[column] + COLUMN_GAP for column in range(table.label_column_count, len(widths))}
    # Labels are folded until the widest value fits beside them.
    other_width = sum(width + COLUMN_GAP for width in widths[label_columns.start + 1 :])
    widths[label_columns.start] = min(widths[label_columns.start], max(MAX_LABEL_WIDTH, console.width - other_width))
    for limit in range(max(console.width, MIN_LABEL_WIDTH), MIN_LABEL_WIDTH - 1, -1):
        for column in label_columns:
            widths[column] = min(widths[column], limit)
        available_width = console.width + COLUMN_GAP - sum(widths[column] + COLUMN_GAP for column in label_columns)
        if (excess := max(value_widths.values(), default=0) - available_width) <= 0:
            break
    terminal_width = console.width
    console.width += max(excess, 0)  # The terminal then wraps the lines, where Rich would drop columns.

    def print_grid(columns: Sequence[int], rows: Iterable[Sequence[str]], show_header: bool) -> None:
        grid = RichTable(
            box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0), show_header=show_header
        )
        for column in columns:
            justify: Any = "left" if column in label_columns else "right"
            grid.add_column(Text(headings[column]), justify=justify, overflow="fold", width=widths[column])
        for row in rows:
            grid.add_row(*(Text(row[column]) for column in columns))
        console.print(grid)

    for value_columns in _partition_columns(value_widths, available_width, table.split_column):
        columns = [*label_columns, *value_columns]
        if table.groups_rows:
            print_grid(columns, (), show_header=True)
            for subheading, group in groupby(rows, itemgetter(0)):
                console.print(Text(subheading, "bold"))
                print_grid(columns, group, show_header=False)
        else:
            print_grid(columns, rows, show_header=True)
        console.print()
    console.width = terminal_width
    if table.note:
        print_line(table.note, console=console)
        console.print()


def _partition_columns(widths: Mapping[int, int], max_width: int, split_column: int) -> list[list[int]]:
    """Divide the columns of `widths` among the fewest grids, at `split_column` if that adds none, and then evenly."""

    def pack_columns(columns: Iterable[int], limit: int) -> list[list[int]]:
        grids: list[list[int]] = [[]]
        for column in columns:
            if grids[-1] and sum(widths[other] for other in (*grids[-1], column)) > limit:
                grids.append([])
            grids[-1].append(column)
        return grids

    def balance_columns(columns: Sequence[int]) -> list[list[int]]:
        grid_count = len(pack_columns(columns, max_width))
        candidates = (pack_columns(columns, limit) for limit in count())
        return next(grids for grids in candidates if len(grids) <= grid_count)

    unsplit = balance_columns(list(widths))
    split = [*balance_columns(list(part)) for _, part in groupby(widths, lambda column: column < split_column)]
    return split if len(split) == len(unsplit) else unsplit


def _wrap_heading(heading: str, width: int, max_lines: int = 3) -> str:
    """Wrap `heading` at spaces to `width`, or to the smallest larger width that needs at most `max_lines` lines."""
    text = escape_control_characters(heading)
    width = max([width, 1, *map(len, text.split())])
    while len(lines := textwrap.wrap(text, width, break_on_hyphens=False)) > max_lines:
        width += 1
    return "\n".join(lines)
