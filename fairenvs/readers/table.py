"""A user's files as one table, read as aggregates or row by row. An invalid row is reported, never skipped."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from fairenvs.core.arrays import Ints
from fairenvs.core.errors import InputError
from fairenvs.readers import sql
from fairenvs.readers.categorical import LabelEncoder, Labels, get_natural_sort_key
from fairenvs.readers.cell_parsers import Column, Field
from fairenvs.readers.columns import Columns, map_in_threads, match_columns, require_column, wrap_array
from fairenvs.readers.expressions import Expression
from fairenvs.readers.file_formats import Source, convert_read_errors, open_source
from fairenvs.readers.options import FileOptions, parse_where
from fairenvs.readers.scan import MarkedBatch, Scan, read_cells
from fairenvs.readers.totals import MAX_MARKERS, build_marker, describe_totals, find_total_rows
from fairenvs.report.formatting import format_count

Fields = Mapping[str, Field]
type Encoders = Mapping[str, LabelEncoder]

_MAX_OTHER_COLUMNS = 100  # the columns that are not in use, but are searched for totals
_MAX_COMPARED_ROWS = 1_000
_MAX_LISTED_VALUES = 12


class Table:
    """The rows of one or more files, with columns matched by name. Each read is one pass over the files.

    Reading a count or a weight also leaves out total rows, and reads empty counts as 0. Both add a note.

    Attributes:
        name: The source's name, for messages.
        header: The column names that every file has.
        notes: Notes for the user on how the data was read.
        filtered_row_count: The number of rows that `where` leaves out, which the first read counts.
    """

    def __init__(self, source: Source, columns: Sequence[str | Expression | None], options: FileOptions) -> None:
        self.options, self.filtered_row_count = options, 0
        self.notes: list[str] = []
        self._unselected_row_count = 0  # in the current read
        self._filters = parse_where(options.where)
        self._column_names: list[str] = []
        self._data_names: dict[str, list[str]] = {}  # by column, the names that are never totals
        self._missing_values: dict[str, list[str]] = {}  # by column, the required values that no row has had so far
        self._total_rows: Ints = np.empty(0, np.int64)  # indices into the rows of all files
        requested = [*(column for column in columns if column is not None), *(f.column for f in self._filters)]
        candidates = {*((c.text, c.column) if isinstance(c, Expression) else (str(c),)) for c in requested}
        self._files = open_source(source, list(candidates), options, self.notes)
        self.name = self._files[0].name
        if len(self._files) > 1:
            self.name += f" (and {len(self._files) - 1} more)"
        self.header = tuple(name for name in self._files[0].columns if name and self.has_column(name))
        for column in requested:
            if isinstance(column, Expression):
                column = column.text if self.has_column(column.text) else column.column
            self.add_column(str(column))
        self._requested_names = tuple(self._column_names)
        for row_filter in self._filters:
            if not row_filter.is_negated:
                self.require_values(row_filter.column, row_filter.values)

    def __getitem__(self, name: str) -> Column:
        return Column(str(name), f"c{self._column_names.index(str(name))}")

    @property
    def filter_notes(self) -> list[str]:
        """The note on `filtered_row_count`, unless that is 0."""
        if not self.filtered_row_count:
            return []
        return [f"The filter `where` left out {format_count(self.filtered_row_count, 'row')} of {self.name}."]

    def has_column(self, name: str) -> bool:
        """Return whether every file has a column `name`."""
        return all(name in file.columns or match_columns(name, file.columns) for file in self._files)

    def add_column(self, name: str) -> Column:
        """Add the column `name` to those that can be read, and return it."""
        if name not in self._column_names:
            for file in self._files:
                require_column(name, file)
            self._column_names.append(name)
        return self[name]

    def declare_data(self, name: str, values: Iterable[str]) -> None:
        """Never take `values` of the column `name` for totals."""
        self._data_names.setdefault(name, []).extend(values)

    def require_values(self, name: str, values: Sequence[str]) -> None:
        """Make the next read raise an `InputError` unless each of `values` occurs in the column `name`."""
        self.declare_data(name, values)
        self._missing_values.setdefault(name, []).extend(values)

    def read_rows(self, fields: Fields, types: Mapping[str, str] | None = None) -> Columns:
        """Return an array or `Labels` for each field, in file order. `types` has the SQL types other than double."""
        encoders = _create_encoders(fields)
        columns = _concatenate_columns(self._read_chunks(fields, types or {}, encoders))
        pa.default_memory_pool().release_unused()
        return columns | _build_labels(columns, fields, encoders)

    def aggregate_rows(self, fields: Fields, sums: Mapping[str, str], keys: Mapping[str, str] | None = None) -> Columns:
        """Return the SQL aggregates `sums` by the categorical fields and the SQL `keys`, all by name.

        Each batch is aggregated separately, so one combination of keys can have several rows.
        """
        encoders = _create_encoders(fields)
        groups = {name: name for name, field in fields.items() if field.is_categorical} | dict(keys or {})
        outputs = [f"{value} as {name}" for name, value in groups.items()]
        outputs += [f"({value})::double as {name}" for name, value in sums.items()]

        def aggregate_chunk(chunk: Columns) -> Columns:
            cells = pa.table({name: wrap_array(values) for name, values in chunk.items()})
            result = sql.run_query(cells, f"select {', '.join(outputs)} from cells group by all")
            return {name: sql.convert_to_numpy(result[name]) for name in result.column_names}

        columns = _concatenate_columns(map(aggregate_chunk, self._read_chunks(fields, {}, encoders)))
        return columns | _build_labels(columns, fields, encoders)

    def read_head(self, fields: Fields, row_count: int) -> Columns:
        """Return the numeric `fields` of up to `row_count` leading selected rows, with 0 for an invalid cell."""
        for batch, marks in self._read_batches(fields):
            if selection := self._build_selection():
                batch = batch.select_rows(sql.find_rows(batch.cells, selection))
            if len(batch.cells):
                head = batch.select_rows(np.arange(min(row_count, len(batch.cells))))
                numbers = Scan(fields).parse_batch((head, marks)).numbers
                return {name: numbers[name] for name in fields}
        raise InputError(f"{self.name} has no rows.")

    def read_first_cell(self, column: Column) -> str:
        """Return the text of `column` in the first row, for a message."""
        cells = next(batch.cells for batch, _ in self._read_batches({}, [column]) if len(batch.cells))
        return str(cells[column.cell][0].as_py() or "")

    def compute_range(self, field: Field) -> tuple[float, float]:
        """Return the minimum and maximum of `field` over all rows, selected or not. Invalid cells are ignored."""
        scan, extremes = Scan({"number": field}), []
        for parsed in map_in_threads(scan.parse_batch, self._read_batches(scan.fields)):
            if len(values := parsed.numbers["number"][parsed.numbers["invalid_field"] > 0]):
                extremes += [float(values.min()), float(values.max())]
        return min(extremes, default=0.0), max(extremes, default=0.0)

    def find_varying_columns(self, values: Mapping[str, str]) -> list[str]:
        """Return the unused text columns that differ among the selected rows that have `values`, by column."""
        if not (others := self._add_other_columns(self._requested_names)):
            return []
        conditions = [sql.build_match_condition(self[name].cell, [value]) for name, value in values.items()]
        conditions.append(self._build_selection() or "true")
        outputs = ", ".join(f"coalesce({column.cell}::varchar, '')" for column in others)
        query = f"select {outputs} from cells where {' and '.join(conditions)} limit {_MAX_COMPARED_ROWS}"
        texts: dict[str, set[str]] = {column.name: set() for column in others}
        for batch, _ in self._read_batches({}, [*map(self.add_column, values), *others]):
            for name, column in zip(texts, sql.run_query(batch.cells, query).columns, strict=True):
                texts[name].update(column.to_pylist())
        word = re.compile(r"[^\W\d]{2}|[^\W\x00-\x7f]")
        return [name for name, cells in texts.items() if len(cells) > 1 and any(map(word.search, cells))]

    def list_other_columns(self, used_names: Iterable[str]) -> list[str]:
        """Return the distinct names in `header` that none of `used_names` matches."""
        used = {self.header[index] for name in used_names for index in match_columns(name, self.header)}
        return [name for name in dict.fromkeys(self.header) if name not in used]

    def _add_other_columns(self, used_names: Iterable[str]) -> list[Column]:
        return [self.add_column(name) for name in self.list_other_columns(used_names)[:_MAX_OTHER_COLUMNS]]

    def _build_selection(self) -> str | None:
        conditions = []
        for row_filter in self._filters:
            match = sql.build_match_condition(self[row_filter.column].cell, row_filter.values)
            conditions.append(f"not {match}" if row_filter.is_negated else match)
        return " and ".join(conditions) or None

    def _read_batches(self, fields: Fields, others: Sequence[Column] = ()) -> Iterator[MarkedBatch]:
        """Yield the cells of `fields`, `where` and `others` without the known total rows, and their decimal marks."""
        columns = [field.column for field in fields.values()] + [self[f.column] for f in self._filters]
        row_count = 0
        for file in self._files:
            for batch, marks in read_cells(file, fields, columns, others, self.options.decimal):
                start, row_count = row_count, row_count + len(batch.cells)
                if len(self._total_rows):
                    batch = batch.select_rows(np.flatnonzero(~np.isin(np.arange(start, row_count), self._total_rows)))
                yield batch, marks

    def _check_required_values(self, batches: Iterable[MarkedBatch]) -> Iterator[MarkedBatch]:
        """Pass `batches` through, and raise an `InputError` at their end if a required value was in none."""
        examples: dict[str, set[str]] = {}  # of the columns that this read includes
        for batch, marks in batches:
            for name, values in self._missing_values.items():
                if values and (cell := self[name].cell) in batch.cells.column_names:
                    cells = sql.run_query(batch.cells, f"select distinct {sql.trim_cell(cell)} as text from cells")
                    values[:] = [
                        v for v in values if not len(sql.find_rows(cells, sql.build_match_condition("text", [v])))
                    ]
                    examples.setdefault(name, set()).update(filter(None, cells[0][:_MAX_LISTED_VALUES].to_pylist()))
            yield batch, marks
        for name, values in self._missing_values.items():
            if values and name in examples:
                listing = ", ".join(map(repr, sorted(examples[name])[:_MAX_LISTED_VALUES])) or "''"
                raise InputError(
                    f"No row of {self.name} has {name}={values[0]}. {name!r} holds values such as {listing}."
                )

    def _read_chunks(self, fields: Fields, types: Mapping[str, str], encoders: Encoders) -> Iterator[Columns]:
        """Yield the selected rows, validated, with a code for each label."""
        has_counts = any(field.role == "count" for field in fields.values())
        read_chunks = self._read_count_table if has_counts else self._stream_rows
        empty_counts = {name: 0 for name, field in fields.items() if field.is_empty}
        self._unselected_row_count = row_count = 0
        with convert_read_errors(self.name):
            for chunk in read_chunks(fields, types, encoders):
                for name in empty_counts:
                    empty_counts[name] += int(chunk.pop(f"empty_{name}").sum())
                if chunk_length := len(next(iter(chunk.values()))):
                    row_count += chunk_length
                    yield chunk
        if self._unselected_row_count and not self.filtered_row_count:
            self.filtered_row_count = self._unselected_row_count
            self.notes += self.filter_notes
        if not row_count:
            raise InputError(
                f"No row of {self.name} passes `where`." if self.filtered_row_count else f"{self.name} has no rows."
            )
        for name, count in empty_counts.items():
            if count:
                column = fields[name].column.name
                self.notes.append(f"The column {column!r} is read as 0 where it is empty ({count:,} in all).")

    def _stream_rows(self, fields: Fields, types: Mapping[str, str], encoders: Encoders) -> Iterator[Columns]:
        scan = Scan(fields, types, self._build_selection())
        for parsed in map_in_threads(scan.parse_batch, self._check_required_values(self._read_batches(fields))):
            columns, invalid_rows = scan.encode_labels(parsed, encoders)
            if len(invalid_rows):
                raise InputError(scan.describe_invalid_row(parsed, invalid_rows[0]))
            _validate_label_counts(fields, encoders)
            self._unselected_row_count += parsed.filtered_row_count
            yield columns

    def _read_count_table(self, fields: Fields, types: Mapping[str, str], encoders: Encoders) -> Iterator[Columns]:
        """Read all rows, because a total also covers those that `where` rejects, and yield the data among them."""
        self._total_rows = np.empty(0, np.int64)
        keys = [field.column for field in fields.values() if field.role == "key"]
        keys += [self[row_filter.column] for row_filter in self._filters]
        labels = {field.column: name for name, field in fields.items() if field.limit}
        hashes = {f"key_{c.cell}": f"hash(lower({sql.trim_cell(c.cell)}))" for c in keys if c not in labels}
        others = self._add_other_columns([column.name for column in [*keys, *(f.column for f in fields.values())]])
        data_tests = {
            self[name].cell: sql.build_match_condition(self[name].cell, v) for name, v in self._data_names.items()
        }
        extra_numbers = hashes | {"is_selected": f"({self._build_selection() or 'true'})::tinyint"}
        scan = Scan(fields, types, None, extra_numbers, {"marker": build_marker(fields, keys + others, data_tests)})
        marker_encoder = LabelEncoder(str)
        chunks, starts, locators = [], [0], []
        errors: dict[str, tuple[int, str]] = {}  # the first invalid row with each marker: valid only as a total
        batches = self._check_required_values(self._read_batches(fields, others))
        for parsed in map_in_threads(scan.parse_batch, batches):
            chunk, invalid_rows = scan.encode_labels(parsed, {**encoders, "marker": marker_encoder})
            chunk["is_selected"][list(parsed.batch.errors)] = 1
            invalid_rows = invalid_rows[chunk["is_selected"][invalid_rows] > 0]
            for row in np.sort(invalid_rows[np.unique(chunk["marker"][invalid_rows], return_index=True)[1]]):
                message = scan.describe_invalid_row(parsed, row)
                if not (marker := parsed.texts["marker"][row].as_py()) or len(errors) > MAX_MARKERS:
                    raise InputError(message)
                errors.setdefault(marker, (starts[-1] + row, message))
            if not self._filters:
                _validate_label_counts(fields, encoders)
            chunks.append(chunk)
            starts.append(starts[-1] + len(parsed.batch.cells))
            locators.append(parsed.batch.locate_row)
        if not starts[-1]:
            return

        def locate_row(row: int) -> str:
            index = bisect_right(starts, row) - 1
            return locators[index](row - starts[index])

        columns = _concatenate_columns(chunks)
        markers = Labels(columns.pop("marker"), tuple(marker_encoder.codes))
        is_selected, is_total = columns.pop("is_selected") > 0, np.zeros(starts[-1], np.bool_)
        key_columns = [columns[name] for name in labels.values()] + [columns.pop(name) for name in hashes]
        if any(markers.names):
            counts = np.column_stack([columns[name] for name, field in fields.items() if field.role == "count"])
            is_total = find_total_rows(markers, key_columns, counts)
            self.notes += describe_totals(markers, is_total, is_selected, locate_row)
            self._total_rows = np.flatnonzero(is_total)
        for row, message in errors.values():
            if not is_total[row]:
                raise InputError(message)
        self._unselected_row_count = int(np.count_nonzero(~is_selected))
        is_kept = is_selected & ~is_total
        yield columns if is_kept.all() else {name: values[is_kept] for name, values in columns.items()}


def _create_encoders(fields: Fields) -> Encoders:
    return {name: LabelEncoder(field.normalize) for name, field in fields.items() if field.limit}


def _concatenate_columns(chunks: Iterable[Columns]) -> Columns:
    """Concatenate `chunks`, releasing the parts of each column as it is done."""
    remaining = list(chunks)
    return {name: np.concatenate([chunk.pop(name) for chunk in remaining]) for name in list(remaining[0])}


def _validate_label_counts(fields: Fields, encoders: Encoders) -> None:
    """Reject a column early if its names exceed the limit by more than total rows can explain."""
    for name, encoder in encoders.items():
        _validate_label_count(len(encoder.codes) - MAX_MARKERS, fields[name])


def _validate_label_count(count: int, field: Field) -> None:
    if count > field.limit:
        raise InputError(
            f"The column {field.column.name!r} has more than {field.limit:,} different values, which is the limit. "
            f"{field.limit_remedy}"
        )


def _build_labels(columns: Columns, fields: Fields, encoders: Encoders) -> Columns:
    """Return the `Labels` of each label field, with only the names that occur in `columns`."""
    result = {}
    for name, encoder in encoders.items():
        labels = Labels(columns[name], tuple(encoder.codes))
        if not (occurs := labels.sum_by_name() > 0).all():
            labels = labels.select_names(occurs)
        _validate_label_count(len(labels.names), fields[name])
        result[name] = labels.replace_names(labels.names, get_natural_sort_key) if fields[name].is_sorted else labels
    return result
