"""The columns of a click log that give the time of each row."""

import re
from collections.abc import Collection, Sequence

import duckdb
import numpy as np
import pyarrow as pa

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.readers import cell_parsers, sql
from fairenvs.readers.categorical import normalize_column_name, normalize_name
from fairenvs.readers.cell_parsers import Column, Field
from fairenvs.readers.columns import wrap_array
from fairenvs.readers.table import Table

# In order of significance. A timestamp is complete; the others are combined, as in `date` and `hour`.
_EVENT = "(event|visit|impression|request|log|unix) ?"  # not `article_date` or `signup_time`
_TIMESTAMP_NAME = rf"({_EVENT})?(time ?stamp|date ?time|ts)( utc| ms)?|(created|occurred|logged|shown) at|{_EVENT}time"
_PARTIAL_NAMES = (f"({_EVENT})?date|dt|reporting starts", "month", "week", "day", "period", "hour", "time|t")

# These formats apply after each run of separators is replaced by a space.
_TIMES = {  # each with a pattern for the end of a cell; the first match decides
    "%H:%M:%S": r":\d+:\d+ ?$",
    "%H:%M": r":\d+ ?$",
    "%I:%M:%S %p": r":\d+:\d+ ?[ap]m ?$",
    "%I:%M %p": r":\d+ ?[ap]m ?$",
    "%H:%M:%S %f": r":\d+ \d+ ?$",
    "%I %p": "[ap]m ?$",
    "": "",
}
_CLEAR_DATES = ("%b %d %Y", "%d %b %y", "%d %b %Y", "%B %d %Y", "%d %B %Y", "%a %b %d %Y", "%a %d %b %Y", "%A %B %d %Y")
_HEAD_ROWS = 20_000
_REMEDY = (
    "Give the column's format, as in `time_format='%d/%m/%Y %H:%M'`, correct the cell, or name another column with "
    "`time`."
)


def detect_time_columns(header: Sequence[str], excluded: Collection[str]) -> list[str]:
    """Return the names in `header` that denote time, most significant first, omitting those in `excluded`."""
    excluded_keys = set(map(normalize_column_name, excluded))
    keys = {normalize_column_name(name): name for name in header if normalize_column_name(name) not in excluded_keys}

    def find_matches(pattern: str) -> list[str]:
        return [name for key, name in keys.items() if re.fullmatch(pattern, key)][:1]

    return find_matches(_TIMESTAMP_NAME) or [*find_matches(pattern) for pattern in _PARTIAL_NAMES]


class TimeColumns:
    """The time columns `names` of `table`, most significant first. Each holds times, or up to `max_labels` labels."""

    def __init__(self, table: Table, names: Sequence[str], max_labels: int) -> None:
        self._table, self._max_labels = table, max_labels
        self._columns = [table.add_column(name) for name in names]
        if (time_format := table.options.time_format) is not None:
            if not names:
                raise InputError("`time_format` needs a column of times. Name it with `time`.")
            try:
                sql.run_query(
                    pa.table({"x": wrap_array(np.zeros(1))}), f"select {_parse_format('x', time_format)} from cells"
                )
            except duckdb.Error:
                raise InputError(f"`time_format` must be a format such as '%d/%m/%Y'; got {time_format!r}.") from None

    def read_times(self) -> Floats | None:
        """Read a sortable time for each selected row, or return None if no column varies."""
        return _combine_times([self._read_column(column) for column in self._columns])

    def is_head_sorted(self) -> bool:
        """Return whether the first rows have valid times in ascending order."""
        heads = []
        for column in self._columns:
            readings = [head for head in self._read_head(column).values() if np.isfinite(head).all()]
            if not readings or not all(_have_same_order(readings[0], other) for other in readings[1:]):
                return False
            heads.append(readings[0])
        times = _combine_times(heads)
        return times is None or bool((times[1:] >= times[:-1]).all())

    def _read_head(self, column: Column) -> dict[Field, Floats]:
        """Return the first rows under each way to read `column`, with NaN for a cell that does not parse."""
        time_format = self._table.options.time_format
        clear = _create_time_field(column, time_format)
        head = self._table.read_head({"time": clear}, _HEAD_ROWS)["time"]
        if time_format is not None or np.isfinite(head).all():
            return {clear: head}
        fields = {
            "day_first": _create_time_field(column, None, "%d %m %y", "%d %m %Y"),
            "month_first": _create_time_field(column, None, "%m %d %y", "%m %d %Y"),
        }
        heads = self._table.read_head(fields, _HEAD_ROWS)
        return {field: heads[name] for name, field in fields.items()}

    def _read_column(self, column: Column) -> Floats:
        heads = self._read_head(column)
        has_format = self._table.options.time_format is not None and column == self._columns[0]
        if not has_format and not any(np.isfinite(head).any() for head in heads.values()):
            return self._read_labels(column)
        fields = {f"time{index}": field for index, field in enumerate(heads)}
        readings = self._table.read_rows(fields)
        complete = [times for times in readings.values() if np.isfinite(times).all()]
        if complete and all(_have_same_order(complete[0], other) for other in complete[1:]):
            return complete[0]
        if complete:
            first, second = fields.values()
            value = f"case when {first.value} = {second.value} then {first.value} end"
            field = first._replace(value=value, expected="a date whose day and month cannot be swapped")
        else:
            field = fields[max(readings, key=lambda name: np.isfinite(readings[name]).sum())]
        # Reading the column with a check raises the error that names the cell.
        return self._table.read_rows({"time": field._replace(check="isfinite({0})")})["time"]

    def _read_labels(self, column: Column) -> Floats:
        example = self._table.read_first_cell(column)
        field = cell_parsers.parse_label(column, "a period", self._max_labels)._replace(
            normalize=lambda text: normalize_name(text) or "(empty)",
            limit_remedy=f"Its cells, such as {example!r:.60}, do not parse as times. {_REMEDY}",
        )
        labels = self._table.read_rows({"time": field})["time"]
        if len(labels.names) > 1:
            self._table.notes.append(
                f"The time column {column.name!r} is read as {len(labels.names):,} labels, because {example!r:.60} "
                "does not parse as a time. If it is one, give `time_format`."
            )
        return np.asarray(labels.codes, np.float64)


def _parse_format(cell: str, time_format: str) -> str:
    return f"epoch(try_strptime({sql.trim_cell(cell)}, {sql.quote_text(time_format)}))"


def _create_time_field(column: Column, time_format: str | None, *numeric_dates: str) -> Field:
    """Return a field of numbers or seconds, NaN where a cell does not parse. `numeric_dates` are further formats."""
    text = sql.trim_cell(column.cell)
    words = rf"regexp_replace({text}, '[-./,\s\pZ]+', ' ', 'g')"

    def parse_words(dates: Sequence[str]) -> str:
        """Try only the formats of the cell's time of day, because each failed attempt is slow."""
        cases = []
        for time, pattern in _TIMES.items():
            formats = [f"{date} {time}".strip() for date in dates if date or time]
            cases.append(f"when regexp_matches(words, '(?i){pattern}') then epoch(try_strptime(words, {formats}))")
        return f"list_transform([{words}], lambda words: case {' '.join(cases)} end)[1]"

    values = [] if time_format is None else [_parse_format(column.cell, time_format)]
    values += [
        f"try_cast({column.cell} as double)",
        # The cast alone would read 06-03-24 as a date in the year 6.
        rf"""case when regexp_matches({text}, '^\d{{4}}\D')
            then coalesce(epoch(try_cast({text} as timestamp)), {parse_words(["%Y %m %d"])}) end""",
        parse_words([*numeric_dates, "", *_CLEAR_DATES]),
        f"try_cast(replace({text}, ',', '.') as double)",
    ]
    return Field(
        column, f"coalesce({', '.join(values)}, 'nan'::double)", "a time", "true", remedy=_REMEDY, role="amount"
    )


def _have_same_order(first: Floats, second: Floats) -> bool:
    return bool((np.diff(second[np.argsort(first)]) >= 0).all())


def _combine_times(columns: Sequence[Floats]) -> Floats | None:
    """Return one sortable time per row from the columns that vary, or None if none does."""
    if not (varying := [column for column in columns if column.min() < column.max()]):
        return None
    times = varying[0]
    for column in varying[1:]:
        major, minor = (np.unique(values, return_inverse=True)[1] for values in (times, column))
        times = major * (minor.max() + 1.0) + minor
    return times
