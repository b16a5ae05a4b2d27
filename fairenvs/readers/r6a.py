"""The Yahoo! R6A log as a table, prepared as in sections 4.1 and 4.8 of *Ethical Bandits*.

A line is `timestamp article click |user 2:x ... 1:1.0 |article 2:x ... |article ...`. Only the ids of the articles
are read, so a line with malformed article features is kept.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import duckdb

from fairenvs.readers.encoding import TextFormat

BATCH_SIZE = 500_000
HOMOGENEITY_THRESHOLD = 0.7  # a batch's lowest CTR divided by its highest

LINE_PATTERN = re.compile(r"\s*\d+\s+\S+\s+\S+\s*\|user\s")

_TOKEN = r"regexp_extract(line, '^\s*(\S*)\s*([^\s|]*)\s*([^\s|]*)', {})"
_FEATURE = r"regexp_extract(split_part(line, '|', 2), '\s{}:(\S+)', 1)"
_CELLS = {
    "timestamp": _TOKEN.format(1),
    "article": _TOKEN.format(2),
    "click": _TOKEN.format(3),
    **{f"user_{feature}": _FEATURE.format(feature) for feature in range(2, 7)},
    "offered": r"array_to_string(list_sort(regexp_extract_all(line, '\|\s*([^\s|]+)', 1)[2:]), '|')",
    "day": f"make_timestamp(try_cast({_TOKEN.format(1)} as bigint) * 1000000)::date",
}


@dataclass(frozen=True)
class R6A:
    """The `Layout` of an R6A file."""

    text_format: TextFormat
    needs_batch: bool  # numbering the lines makes the scan single-threaded
    needs_homogeneity: bool  # the homogeneity test takes an additional scan

    columns: ClassVar[tuple[str, ...]] = (*_CELLS, "batch", "homogeneous")
    decimal_marks: ClassVar[tuple[str, ...]] = (".",) * len(columns)

    def build_scan(
        self, paths: Sequence[Path], indices: Sequence[int], lenient: bool, connection: duckdb.DuckDBPyConnection
    ) -> str:
        """See `Layout`."""
        batch = (
            f"(row_number() over () - 1) // {BATCH_SIZE} + 1" if self.needs_batch or self.needs_homogeneity else "null"
        )
        visits = f"""
            from {self.text_format.build_line_scan(paths)}
            select {", ".join(f"{cell} as {name}" for name, cell in _CELLS.items())}, {batch} as batch
            where trim(line) <> ''
        """
        homogeneous = f"""list_contains((
            select coalesce(list(batch), []) from (
                select batch from (select batch, avg((click = '1')::int) as ctr from ({visits}) group by batch, article)
                group by batch having min(ctr) < {HOMOGENEITY_THRESHOLD} * max(ctr)
            )), batch)"""
        cells = [*_CELLS, "batch", homogeneous if self.needs_homogeneity else "null"]
        aliases = ", ".join(f"{cell} as f{index}" for index, cell in enumerate(cells))
        return f"select {aliases}, null as row_error from ({visits})"

    def locate_row(self, path: Path, row_number: int) -> str:
        """See `Layout`."""
        return f"row {row_number}"
