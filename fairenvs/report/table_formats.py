"""Format a `Table` of labels and estimates as LaTeX or Markdown."""

import re
from collections.abc import Callable, Iterator

from fairenvs.core.labels import escape_control_characters
from fairenvs.report.elements import Table
from fairenvs.results.schema import Estimate

SIGNIFICANCE_MARK = "*"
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


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` as it is."""
    return re.sub(r"-(?=-)", "-{}", escape_control_characters(text).translate(_LATEX_ESCAPES))


def escape_markdown(text: str) -> str:
    """Return Markdown that renders as `text`, inside a table cell too."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_control_characters(text))


def format_latex(table: Table) -> str:
    """Return a `tabular` for the package booktabs, followed by a paragraph for each line of the note."""
    headings, *rows = (" & ".join(cells) + r" \\" for cells in _format_rows(table, escape_latex, _format_latex_value))
    alignment = "l" * table.label_column_count + "r" * (len(table.headings) - table.label_column_count)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", headings, r"\midrule"]
    lines += [*rows, r"\bottomrule", r"\end{tabular}"]
    lines += [rf"\par\smallskip{{\footnotesize {escape_latex(note)}\par}}" for note in table.note.splitlines()]
    return "\n".join(lines) + "\n"


def format_markdown(table: Table) -> str:
    """Return a GitHub-flavoured table, followed by a paragraph for each line of the note."""
    headings, *rows = (
        f"| {' | '.join(cells)} |" for cells in _format_rows(table, escape_markdown, _format_markdown_value)
    )
    alignment = "|" + ":---|" * table.label_column_count + "---:|" * (len(table.headings) - table.label_column_count)
    notes = "".join(f"\n{escape_markdown(note)}\n" for note in table.note.splitlines())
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
