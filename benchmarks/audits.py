"""`audit` of 100,000 and of a million ads, beside a bare DuckDB group-by of the same file."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from timing import Row, measure_command, measure_process

GROUPS = ("female", "male", "unknown")
OPTIONS = ["--ad", "ad", "--group", "gender", "--impressions", "impressions", "--exclude-group", "unknown"]
OPTIONS += ["--eligible", "female=0.5", "--eligible", "male=0.5"]
VARIANTS = [], ["--reach", "reach", "--spend", "spend"], ["--json"], ["--out", "report"]


def write_export(path, ad_count):
    """Write impressions, reach and spend for each ad and gender, in random row order."""
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(8, 1, ad_count).astype(np.int64)
    impressions = rng.multinomial(sizes, rng.dirichlet([12, 12, 0.2], ad_count)).ravel()
    columns = {
        "ad": np.repeat([f"Job ad {index}" for index in range(ad_count)], len(GROUPS)),
        "gender": np.tile(GROUPS, ad_count),
        "impressions": impressions,
        "reach": np.ceil(impressions * rng.uniform(0.7, 1, impressions.size)).astype(np.int64),
        "spend": (impressions * rng.uniform(0.002, 0.004, impressions.size)).round(2),
    }
    csv.write_csv(pa.table(columns).take(rng.permutation(impressions.size)), path)


def measure_rows(quick):
    for ad_count in (100_000,) if quick else (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory:
            write_export(path := Path(directory, "export.csv"), ad_count)
            query = f"select ad, gender, sum(impressions) from read_csv('{path}') group by all"
            script = f"import duckdb; duckdb.sql({'set enable_progress_bar = false; ' + query!r}).fetchall()"
            repeats = 3 if ad_count == 100_000 else 1
            baseline = measure_process("-c", script, repeats=repeats).seconds
            for options in VARIANTS if ad_count == 100_000 else VARIANTS[:2]:
                seconds, peak_bytes = measure_command(
                    "audit", path, *OPTIONS, *options, repeats=1 if options else repeats
                )
                targets = () if options else (2, 1.2)
                work = f"`{' '.join(['audit', *options])}`, {ad_count:,} ads, whole process"
                yield Row(work, seconds, "a bare DuckDB group-by", baseline, *targets, peak_bytes=peak_bytes)
