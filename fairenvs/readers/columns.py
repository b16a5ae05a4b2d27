"""What every file format provides, and the lookup of columns by name."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fairenvs.core.arrays import Ints
from fairenvs.core.errors import InputError
from fairenvs.harness.processes.system import count_available_cores
from fairenvs.readers.categorical import normalize_column_name

MAX_HEADER_ROW = 200
BATCH_ROWS = 1 << 18
_MAX_THREADS = 4  # each holds a batch in memory
_MAX_LISTED_COLUMNS = 100

Names = str | Iterable[str] | None
Columns = dict[str, Any]  # each value is an array of numbers, or Labels


class Batch(NamedTuple):
    """Consecutive rows of one file."""

    cells: pa.Table
    locate_row: Callable[[int], str]  # from a row index to the file and line, for messages
    errors: Mapping[int, str]  # the malformed rows, by index

    def select_rows(self, rows: Ints) -> Batch:
        """Return the rows at the ascending indices `rows`."""
        malformed = np.flatnonzero(np.isin(rows, list(self.errors))).tolist()
        errors = {index: self.errors[rows[index]] for index in malformed}
        locate_row = self.locate_row  # a reference to `self` would keep all cells in memory
        return Batch(self.cells.take(wrap_array(rows)), lambda index: locate_row(rows[index]), errors)


@dataclass(frozen=True)
class SourceFile:
    """An opened file of any format."""

    name: str
    columns: tuple[str, ...]
    read_batches: Callable[[Sequence[int]], Iterator[Batch]]  # yields the columns at these indices, in that order
    default_mark: str | None = "."  # the decimal mark that the delimiter implies
    float_columns: Collection[int] = ()  # those that store numbers, even if they are returned as text
    cell_errors: Mapping[int, Mapping[int, str]] = field(default_factory=dict)  # by column and row, for one batch


def wrap_array(values: Any) -> pa.Array:
    """Return numeric `values` as an Arrow array. `pa.array` imports pandas, which takes a third of a second."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def map_in_threads[T, R](
    function: Callable[[T], R], inputs: Iterable[T], max_thread_count: int = _MAX_THREADS
) -> Iterator[R]:
    """Yield `function` of each input in order, computing a bounded number of results ahead."""
    thread_count = min(count_available_cores(), max_thread_count)
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, inputs, buffersize=thread_count)


def list_names(names: Names) -> list[str]:
    """Return the distinct names in an option that takes none, one or several."""
    if names is None:
        return []
    values = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return list(dict.fromkeys(map(str, values)))


def match_columns(name: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the columns named `name` or, if there is none, of those that differ in case and spacing."""
    key = normalize_column_name(name)
    exact_matches = [index for index, column in enumerate(header) if column == name]
    return exact_matches or [index for index, column in enumerate(header) if normalize_column_name(column) == key]


def require_column(name: str, file: SourceFile) -> None:
    """Raise an `InputError` that lists the columns of `file`, unless one matches `name`."""
    if match_columns(name, file.columns):
        return
    names = [column for column in file.columns if column]
    matches = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    listing = ", ".join(f"{column!r:.60}" for column in names[:_MAX_LISTED_COLUMNS])
    if len(names) > _MAX_LISTED_COLUMNS:
        listing += ", ..."
    raise InputError(f"{file.name} has no column {name!r}.{hint} Its columns are {listing}.")


def score_header(cells: Sequence[str], required_columns: Collection[str]) -> tuple[int, int]:
    """Rank a candidate header: first by the required columns that it names, then by its width."""
    required_keys = set(map(normalize_column_name, required_columns))
    return len(required_keys.intersection(map(normalize_column_name, cells))), sum(map(bool, cells))


def has_fraction(cells: Iterable[Any]) -> bool:
    """Return whether any of `cells` is stored as a number that is no integer."""
    return any(isinstance(cell, float) and cell % 1 > 0 for cell in cells)
