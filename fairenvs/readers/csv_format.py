"""Delimited text files."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice, zip_longest
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from fairenvs.readers import sql
from fairenvs.readers.encoding import TextFormat
from fairenvs.readers.layout import NOT_COMMA_MARK, UNKNOWN_MARK, detect_decimal_marks, score_header

DELIMITERS = ",;\t|"
MAX_LOCATED_ROW = 1_000_000  # to find a row's line number, Python parses the file up to that row
_STREAM_BATCH_ROWS = 1 << 14
_OVERSIZED_MARK = "\x01oversized"  # in the last padded cell of a row that the csv module rejects


@dataclass(frozen=True)
class Delimited:
    """The `Layout` of a CSV or TSV file."""

    text_format: TextFormat
    columns: tuple[str, ...]
    decimal_marks: tuple[str, ...]
    delimiter: str
    header_line: int  # counted from 1
    has_mixed_line_endings: bool

    def build_scan(
        self, paths: Sequence[Path], indices: Sequence[int], lenient: bool, connection: duckdb.DuckDBPyConnection
    ) -> str:
        """See `Layout`. The strict scan is parallel and parses only the columns in use; the lenient one is neither."""
        cells = [f"f{index}" for index in range(len(self.columns))]
        padded_cells = [*cells, "surplus0", "surplus1"]
        lenient |= self.has_mixed_line_endings
        if self.text_format.duckdb_encoding is None or (lenient and self._may_have_stray_quotes(paths, connection)):
            relation = f"stream_{abs(hash(tuple(paths)))}"
            connection.register(relation, _CsvStream(self, paths, padded_cells))
        elif lenient:
            options = "strict_mode = false, null_padding = true, parallel = false"
            relation = f"read_csv({self._format_arguments(paths, padded_cells)}, {options})"
        else:
            return f"from read_csv({self._format_arguments(paths, cells)}) select *, null as row_error"
        delimiter = re.escape(self.delimiter)
        embedded_row = sql.quote_text(rf"[\r\n]([^{delimiter}]*{delimiter}){{{min(len(cells) - 1, 100)}}}")
        has_open_quote = " or ".join(
            f"contains({cell}, chr(10)) and regexp_matches({cell}, {embedded_row})" for cell in cells
        )
        return f"""
            from {relation}
            select *, case
                when surplus1 = '{_OVERSIZED_MARK}'
                    then 'A cell exceeds the limit of {csv.field_size_limit():,} characters. '
                    || 'If a quote opens there, close it.'
                when regexp_matches(concat(surplus0, surplus1), '\\S')
                    then 'It has more cells than the header has names. '
                    || 'Name the extra column, or put quotes around a cell that holds the delimiter.'
                when {has_open_quote} then 'A quote opens there and includes the rows below. Close the quote.'
                end as row_error
            where ascii(f0) between 33 and 126 or {sql.trim_cell(f"concat({', '.join(padded_cells)})")} <> ''
        """

    def locate_row(self, path: Path, row_number: int) -> str:
        """See `Layout`."""
        if row_number > MAX_LOCATED_ROW:
            return f"row {row_number:,}"
        reader = self.open_reader(path)
        try:
            cells = next(islice((cells for cells in reader if "".join(cells).strip()), row_number - 1, None))
        except csv.Error, StopIteration:
            return f"row {row_number}"
        return f"row {row_number} (line {self.header_line + reader.line_num - ''.join(cells).rstrip().count('\n')})"

    def open_reader(self, path: Path) -> Any:
        """Return a `csv.reader` of the rows below the header."""
        lines = islice(self.text_format.read_lines(path), self.header_line, None)
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)

    def _may_have_stray_quotes(self, paths: Sequence[Path], connection: duckdb.DuckDBPyConnection) -> bool:
        """Look for text after a closing quote, as in `"Dune" review`: DuckDB's lenient scan drops a character of it."""
        separator = re.escape(self.delimiter)
        # The second alternative is the last line of a cell that has line breaks.
        pattern = rf'((^|{separator}) *"([^"]|"")*|^[^"]*[^" {separator}] *)" *[^" {separator}]'
        query = f"""
            from {self.text_format.build_line_scan(paths, ignore_errors=True)}
            where contains(line, '"') and regexp_matches(line, {sql.quote_text(pattern)}) limit 1
        """
        return bool(connection.sql(query).fetchall())

    def _format_arguments(self, paths: Sequence[Path], cells: Sequence[str]) -> str:
        column_types = ", ".join(f"{cell}: 'varchar'" for cell in cells)
        dialect = f"""delim = '{self.delimiter}', quote = '"', escape = '"', skip = {self.header_line}"""
        return f"{self.text_format.format_arguments(paths)}, {dialect}, columns = {{{column_types}}}"


@dataclass(frozen=True)
class _CsvStream:
    """An Arrow stream of files that DuckDB cannot read, parsed by Python. Each scan reopens the files."""

    layout: Delimited
    paths: Sequence[Path]
    cells: Sequence[str]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        schema = pa.schema(dict.fromkeys(self.cells, pa.string()))
        return pa.RecordBatchReader.from_batches(schema, self._read_batches(schema)).__arrow_c_stream__()

    def _read_rows(self, path: Path) -> Iterator[list[str]]:
        try:
            yield from self.layout.open_reader(path)
        except csv.Error:
            yield [""] * (len(self.cells) - 1) + [_OVERSIZED_MARK]

    def _read_batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for path in self.paths:
            for rows in batched(self._read_rows(path), _STREAM_BATCH_ROWS, strict=False):
                columns = zip_longest([None] * len(schema), *rows)  # the added empty row pads to the full width
                yield pa.record_batch(list(islice(columns, len(schema))), schema)


def detect_delimited_layout(
    text_format: TextFormat, lines: Sequence[str], required_columns: Sequence[str]
) -> Delimited:
    """Return the layout of a file that starts with `lines`. Its header is the first line that ranks highest."""
    best_score = (-1, 0)
    for line_number, line in enumerate(lines, 1):
        for candidate in DELIMITERS:
            cells = _split_line(line, candidate)
            if (score := score_header(cells, required_columns)) > best_score:
                best_score, columns, delimiter, header_line = score, tuple(cells), candidate, line_number
        if best_score[0] == len(required_columns):
            break
    rows = [_split_line(line, delimiter) for line in lines[header_line:]]
    marks = detect_decimal_marks(rows, len(columns), NOT_COMMA_MARK if delimiter == "," else UNKNOWN_MARK)
    line_endings = {line[len(line.rstrip("\r\n")) :] for line in lines} - {""}
    return Delimited(text_format, columns, marks, delimiter, header_line, len(line_endings) > 1)


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # a cell exceeds the csv module's size limit, which no header does
        return []
