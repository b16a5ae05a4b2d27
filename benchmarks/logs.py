"""`market` and `evaluate` beside a bare DuckDB group-by of the same file, and on the largest markets."""

import tempfile
from itertools import pairwise
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from pyarrow import csv
from timing import Row, measure_best_time, measure_command, measure_process, measure_sampling_unit

import fairenvs
from fairenvs.markets.items.yahoo import YAHOO

COLUMNS = {"group": "group", "item": "item", "click": "click"}
OPTIONS = [part for name in COLUMNS for part in (f"--{name}", name)]
BLOCK_ROWS = 1_000_000
QUIET = "set enable_progress_bar = false; "
COUNT_OPTIONS = [*OPTIONS, "--visits", "visits"]
VERSION_0_1_UNITS = 13e6  # `run` and `report` on 1,000 groups and 1,000 items each took about 55 s


def extend_log(path, first_row, end_row):
    """Append visits to a uniformly random log of the Yahoo market, which has `first_row` of them."""
    rng, names = np.random.default_rng(first_row), [pa.array(YAHOO.groups), pa.array(YAHOO.items)]
    with path.open("ab") as file:
        for start in range(first_row, end_row, BLOCK_ROWS):
            group, item = rng.choice(3, BLOCK_ROWS, p=YAHOO.shares), rng.integers(26, size=BLOCK_ROWS)
            click = (rng.random(BLOCK_ROWS) < YAHOO.ctr[group, item]).astype(np.int8)
            columns = [np.arange(start, start + BLOCK_ROWS), names[0].take(group), names[1].take(item), click]
            options = csv.WriteOptions(include_header=start == 0, quoting_style="none")
            csv.write_csv(pa.table(columns, ["time", *COLUMNS]), file, options)


def write_counts(path, group_count, item_count):
    """Write a uniform log as counts of 1,000 visits a pair, with CTRs from 2% to 10% and five types of group."""
    rng = np.random.default_rng(0)
    common, by_type = rng.random(item_count), rng.random((5, item_count))
    ctr = (
        0.02 + 0.03 * common + 0.04 * by_type[np.arange(group_count) % 5] + 0.01 * rng.random((group_count, item_count))
    )
    group, item = np.divmod(np.arange(ctr.size), item_count)
    columns = [group, item, rng.binomial(1000, ctr.ravel()), np.full(ctr.size, 1000)]
    csv.write_csv(pa.table(columns, [*COLUMNS, "visits"]), path)


def measure_rows(quick):
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log.csv")
        for previous, millions in pairwise((0, 1) if quick else (0, 1, 10, 50)):
            extend_log(log, previous * BLOCK_ROWS, millions * BLOCK_ROWS)
            yield from _measure_row_log(log, millions)
        if not quick:
            yield from _measure_large_markets(Path(directory))


def _measure_large_markets(directory):
    write_counts(log := directory / "counts.csv", 1000, 10_000)
    market_seconds, peak = measure_command("market", log, "--out", "market.json", *COUNT_OPTIONS, repeats=1)
    yield Row("`market`, 10 million pairs of group and item", market_seconds, peak_bytes=peak)
    seconds, peak = measure_command("evaluate", log, *COUNT_OPTIONS, repeats=1)
    yield Row("`evaluate`, 10 million pairs of group and item", seconds, "`market`", market_seconds, peak_bytes=peak)
    write_counts(log, 1000, 1000)
    measure_command("market", log, *COUNT_OPTIONS, "--out", market := directory / "market.json", repeats=1)
    run = ["run", "ethical-bandits", "--market", market, "--horizon", 100, "--only", "--agent", "blind", "--seeds", 2]
    measure_command(*run, "--out", directory / "results", "--no-report", repeats=1)  # compiles the kernels
    for arguments in ([*run, "--no-report"], ["report", directory / "results"]):
        seconds, peak = measure_command(*arguments, repeats=1)
        work = f"`{arguments[0]}`, 100 steps, a log of 1,000 groups and 1,000 items"
        yield Row(work, seconds, "version 0.1.0", VERSION_0_1_UNITS * measure_sampling_unit(), 1 / 5, 1 / 20, peak)


def _measure_row_log(log, millions):
    query = f"""select "group", item, count(*), sum(click) from read_csv('{log}') group by all"""
    size, repeats = f"{millions}-million-row CSV", 2 if millions == 10 else 1
    targets = (2.5, 1.5) if millions == 10 else ()
    commands = {"market": ["market", log, *OPTIONS, "--out", "market.json"]}
    if millions <= 10:
        seconds = measure_best_time(lambda: fairenvs.market_from_log(log, **COLUMNS), repeats, warm_up=millions == 1)
        bare = measure_best_time(lambda: duckdb.connect().sql(query).fetchall(), repeats, warm_up=millions == 1)
        yield Row(f"`market_from_log`, {size}", seconds, "DuckDB group-by", bare, *targets)
        commands["evaluate"] = ["evaluate", log, *OPTIONS]
        commands["evaluate --agent blind"] = [*commands["evaluate"], "--agent", "blind", "--seeds", 1, "--only"]
    bare = measure_process("-c", f"import duckdb; duckdb.sql({QUIET + query!r}).fetchall()", repeats=repeats).seconds
    for work, arguments in commands.items():
        seconds, peak = measure_command(*arguments, repeats=1 if millions > 10 else 2)
        own_targets = targets if work == "market" else ()
        yield Row(
            f"`{work}`, {size}, whole process", seconds, "the same, bare DuckDB", bare, *own_targets, peak_bytes=peak
        )
