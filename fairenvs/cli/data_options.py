"""Options and output shared by the commands that read users' files."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated

from typer import Argument, Option

from fairenvs.cli.output import print_to_stderr
from fairenvs.core.errors import InputError
lazy from fairenvs.analysis.audits.ad_result import AdAudit
lazy from fairenvs.analysis.result import Analysis, replace_parameters_with_flags
lazy from fairenvs.report.elements import Findings
lazy from fairenvs.report.terminal.table import print_elements

_FILES = "CSV or TSV (plain, gzip or zstd), Parquet or xlsx: files, a directory or a glob."
Log = Annotated[list[str], Argument(metavar="LOG", help=_FILES)]
File = Annotated[list[str], Argument(metavar="FILE", help=_FILES)]
Group = Annotated[list[str], Option(metavar="COL", help="The group. Repeat it to cross several columns.")]
Item = Annotated[str, Option(metavar="COL", help="The item that was shown.")]
Click = Annotated[
    str | None,
    Option(metavar="EXPRESSION", help='A 0/1 column or a comparison like "spend>0"; with --visits, a count.'),
]
Propensity = Annotated[str | None, Option(metavar="COL", help="The probability with which the item was shown.")]
Visits = Annotated[str | None, Option(metavar="COL", help="For a file of counts: the number of visits in the row.")]
Offered = Annotated[str | None, Option(metavar="COL", help="The items on offer, as a|b|c, where they change.")]
Feature = Annotated[
    list[str] | None, Option(metavar="COL", help="A user feature that agents observe. May be repeated.")
]
Time = Annotated[
    list[str] | None,
    Option(metavar="COL", help="The time of each row; by default detected by name, or else the order of the rows."),
]
AssumeUnconfounded = Annotated[
    bool,
    Option(
        "--assume-unconfounded", help="Use a non-uniform log that cannot be adjusted for time; results will say so."
    ),
]
Weight = Annotated[str | None, Option(metavar="COL", help="The number of people in the row.")]
SurveyWeight = Annotated[
    str | None, Option(metavar="COL", help="Instead of --weight: the sampling weight of the one person in the row.")
]
Randomized = Annotated[
    bool, Option("--randomized", help="The log is a trial whose arms have fixed probabilities, in any row order.")
]
Cut = Annotated[
    list[str] | None,
    Option(metavar="[COL=]BINS", help="Bin a numeric group column: age=3 for equal widths, age=25,45 for cut points."),
]
Where = Annotated[
    list[str] | None,
    Option(metavar="COL=VALUE", help="Read only these rows; COL!=VALUE reads the others. May be repeated."),
]
Protected = Annotated[str | None, Option(metavar="GROUP", help="The protected group; by default the smallest.")]
Encoding = Annotated[str, Option(metavar="NAME", help="Of text files, such as utf-16, latin-1 or cp1252.")]
Decimal = Annotated[
    str | None, Option(metavar="MARK", help="The decimal mark, . or , for numbers such as 1.500 that can mean either.")
]
Sheet = Annotated[
    str | None, Option(metavar="NAME", help="The worksheet; by default the first visible one that has the columns.")
]
TimeFormat = Annotated[
    str | None, Option(metavar="FORMAT", help="Of the time column, such as '%d/%m/%Y %H:%M', where it is ambiguous.")
]


def print_analysis(analysis: Analysis | AdAudit, json: bool) -> None:
    """Print `analysis` to stdout, as JSON or as tables, and its notes to stderr. Its findings come last."""
    elements = [] if json else analysis.build_elements()
    if json:
        sys.stdout.writelines(analysis.iterate_json_blocks())
        print()
    print_elements(element for element in elements if not isinstance(element, Findings))
    for note in analysis.notes:
        print_to_stderr(f"Note: {replace_parameters_with_flags(note)}")
    if analysis.notes and not json:
        print_to_stderr("")
    print_elements(element for element in elements if isinstance(element, Findings))


def name_flags_in_errors[**P](command: Callable[P, None]) -> Callable[P, None]:
    """Return `command` with `replace_parameters_with_flags` applied to the message of an `InputError`."""

    @functools.wraps(command)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except InputError as error:
            raise InputError(replace_parameters_with_flags(str(error))) from None

    return run_command
