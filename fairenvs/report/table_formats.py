"""Format a `Table` of labels and estimates as LaTeX or Markdown."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from fairenvs.core.labels import escape_control_characters
from fairenvs.report.elements import Table
from fairenvs.results.schema import Estimate

SIGNIFICANCE_MARK = "*"
MAX_COMPACT_COLUMNS = 6
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After `\\` or a rule, LaTeX would read an unbraced [ or * as an argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is literal


def _escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` as it is."""
    return re.sub(r"-(?=-)", "-{}", escape_control_characters(text).translate(_LATEX_ESCAPES))


def _escape_markdown(text: str) -> str:
    """Return Markdown that renders as `text`, inside a table cell too."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_control_characters(text))


def format_latex(table: Table) -> str:
    """Return a `tabular` for the package booktabs, followed by a paragraph for each line of the note."""
    headings, *rows = _format_rows(table, _escape_latex, _format_latex_value)
    return _format_tabular(headings, rows, table.label_column_count) + _format_latex_note(table.note)


def format_compact_latex(table: Table) -> str:
    """Return `format_latex` in a small font, with stacked headings, as tabulars of `MAX_COMPACT_COLUMNS` values."""
    headings, *rows = _format_rows(table, _escape_latex, _format_latex_value)
    label_count, tabulars = table.label_column_count, []
    for index in range(label_count, len(headings)):
        if len(lines := re.split(r" |(?<=\w-)(?=\w)", headings[index], maxsplit=1)) > 1:
            headings[index] = rf"\shortstack[r]{{{lines[0]}\\\strut {lines[1]}}}"
    value_columns = range(label_count, len(headings))
    for chunk in np.array_split(value_columns, math.ceil(len(value_columns) / MAX_COMPACT_COLUMNS)):
        own_headings, *own_rows = ([*cells[:label_count], *(cells[i] for i in chunk)] for cells in (headings, *rows))
        tabulars.append(_format_tabular(own_headings, own_rows, label_count))
    body = "\\par\\medskip\n".join(tabulars)
    style = r"\footnotesize\setlength{\tabcolsep}{4pt}"
    return f"\\par\\medskip{{{style}%\n{body}\\par}}\n" + _format_latex_note(table.note)


def _format_tabular(headings: list[str], rows: list[list[str]], label_column_count: int) -> str:
    header, *body = (" & ".join(cells) + r" \\" for cells in (headings, *rows))
    alignment = "l" * label_column_count + "r" * (len(headings) - label_column_count)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _format_latex_note(note: str) -> str:
    return "".join(rf"\par\smallskip{{\footnotesize {_escape_latex(line)}\par}}" + "\n" for line in note.splitlines())


def format_markdown(table: Table) -> str:
    """Return a GitHub-flavoured table, followed by a paragraph for each line of the note."""
    headings, *rows = (
        f"| {' | '.join(cells)} |" for cells in _format_rows(table, _escape_markdown, _format_markdown_value)
    )
    alignment = "|" + ":---|" * table.label_column_count + "---:|" * (len(table.headings) - table.label_column_count)
    notes = "".join(f"\n{_escape_markdown(note)}\n" for note in table.note.splitlines())
    return "\n".join([headings, alignment, *rows]) + "\n" + notes


def _format_rows(
    table: Table, format_text: Callable[[str], str], format_value: Callable[[str], str]
) -> Iterator[list[str]]:
    """Yield the headings, then each row. A cell after the label columns must be empty or an `Estimate.text`."""
    yield list(map(format_text, table.headings))
    for row in table.rows:
        labels, values = row[: table.label_column_count], row[table.label_column_count :]
        yield [*map(format_text, labels), *map(format_value, values)]


def _format_latex_value(cell: str) -> str:
    if cell in ("", Estimate().text()):
        return cell
    # Math mode drops spaces, and adds one after a comma unless it is braced.
    text = re.sub(r",(?=\d)", "{,}", cell).replace(" [", r"\;[").replace("%", r"\%")
    return "$" + text.replace("±", r"\pm ").replace(SIGNIFICANCE_MARK, "^{*}") + "$"


def _format_markdown_value(cell: str) -> str:
    return cell.replace("±", "± ").replace(SIGNIFICANCE_MARK, r"\*")
