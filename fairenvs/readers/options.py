"""The options that say how to read a file."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fairenvs.core.errors import InputError
from fairenvs.readers.categorical import normalize_text

Where = Mapping[str, Any] | Iterable[str] | None


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How to read a file. Every command that reads one takes these.

    Attributes:
        where: The rows to read.
        encoding: The encoding of text files.
        decimal: The decimal mark, "." or ",". By default, it follows from the delimiter and each column's values.
        sheet: The name of a workbook's worksheet. By default, the first visible one that has the columns.
        time_format: The `strptime` format of a click log's time column, such as "%d/%m/%Y %H:%M".
    """

    where: Where = None
    encoding: str = "utf-8"
    decimal: str | None = None
    sheet: str | None = None
    time_format: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"`decimal` must be '.' or ','; got {self.decimal!r}.")
        try:
            "".encode(self.encoding)
        except LookupError, TypeError, ValueError:
            raise InputError(f"Unknown encoding {self.encoding!r}. Give one such as utf-8, utf-16 or cp1252.") from None


def reject_options(options: Mapping[str, Any], applies_to: str) -> None:
    """Raise `InputError` if any of `options` is set. `applies_to` names the kind of input that takes them."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise InputError(f"`{name}` applies only to {applies_to}.")


class RowFilter(NamedTuple):
    """Selects the rows whose `column` holds one of `values` or, if `is_negated`, none of them."""

    column: str
    is_negated: bool
    values: list[str]


def parse_where(where: Where) -> list[RowFilter]:
    """Parse texts of the form `COLUMN=VALUE` or `COLUMN!=VALUE`, or a mapping from columns to accepted values."""
    values_by_key: dict[tuple[str, bool], list[str]] = {}
    if isinstance(where, Mapping):
        for column, accepted in where.items():
            values = accepted if isinstance(accepted, Iterable) and not isinstance(accepted, str) else [accepted]
            values_by_key[str(column), False] = [normalize_text(str(value)) for value in values]
    else:
        for text in [where] if isinstance(where, str) else where or []:
            if not (match := re.fullmatch(r"\s*([^=\s][^=]*?)\s*(!?)=(.*)", str(text), re.DOTALL)):
                raise InputError(f"`where` takes COLUMN=VALUE or COLUMN!=VALUE, such as position=1; got {text!r}.")
            values_by_key.setdefault((match[1], bool(match[2])), []).append(normalize_text(match[3]))
    return [RowFilter(*key, values) for key, values in values_by_key.items()]
