"""The columns of a click log that give the time of each row."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.readers.categorical import normalize_column_name
from fairenvs.readers.cell_parsers import Column, Field

# In order of significance. A timestamp is complete; the others are combined, as in `date` and `hour`.
_EVENT = "(event|visit|impression|request|log|unix) ?"  # not `article_date` or `signup_time`
_TIMESTAMP_NAME = rf"({_EVENT})?(time ?stamp|date ?time|ts)( utc| ms)?|(created|occurred|logged|shown) at|{_EVENT}time"
_PARTIAL_NAMES = (f"({_EVENT})?date|dt|reporting starts", "month", "week", "day", "period", "hour", "time|t")
_DATE_FORMATS = [f"{date} %H:%M{seconds}" for date in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y") for seconds in (":%S", "")]
_HASH_OFFSET = -(2.0**52)  # text that is neither a number nor a time maps to an integer below this


def detect_time_columns(header: Sequence[str], excluded: Collection[str]) -> list[str]:
    """Return the names in `header` that denote time, most significant first, omitting those in `excluded`."""
    excluded_keys = set(map(normalize_column_name, excluded))
    keys = {normalize_column_name(name): name for name in header if normalize_column_name(name) not in excluded_keys}

    def find_matches(pattern: str) -> list[str]:
        return [name for key, name in keys.items() if re.fullmatch(pattern, key)][:1]

    return find_matches(_TIMESTAMP_NAME) or [*find_matches(pattern) for pattern in _PARTIAL_NAMES]


def parse_time(column: Column) -> Field:
    """Return a field that reads a number, a timestamp or a time of day. Any other text is a category."""
    text = f"{column.cell}::varchar"
    value = f"""coalesce(
        try_cast({column.cell} as double), epoch(try_cast({text} as timestamp)), epoch(try_cast({text} as time)),
        epoch(try_strptime({text}, {_DATE_FORMATS})), {_HASH_OFFSET!r}::double - 1 - hash({text}) % 1000000007)"""
    return Field(column, value, "a time", "true", role="amount")


def combine_times(columns: Sequence[Floats], max_categories: int) -> Floats | None:
    """Return one sortable time per row, from the columns that are usable, or None if none varies.

    A column is unusable if it has more than `max_categories` distinct values that are not times.
    """
    usable = [
        column
        for column in columns
        if (low := column.min()) < column.max()
        and (low >= _HASH_OFFSET or len(np.unique(column[column < _HASH_OFFSET])) <= max_categories)
    ]
    if not usable:
        return None
    times = usable[0]
    for column in usable[1:]:
        major, minor = (np.unique(values, return_inverse=True)[1] for values in (times, column))
        times = major * (minor.max() + 1.0) + minor
    return times
