"""Timing functions. Each part of `speed.py` is a module whose `measure_rows(quick)` yields `Row`s.

Machines are noisy, so each figure is a ratio of two times from one run, each the best of several.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np


class Row(NamedTuple):
    work: str
    seconds: float
    against: str = ""  # the peer or the unit
    reference_seconds: float = math.nan
    must: float = math.nan  # the largest ratio of our time to theirs that meets the target
    aim: float = math.nan
    peak_bytes: float = math.nan


class Process(NamedTuple):
    seconds: float
    peak_bytes: int  # of the largest process


def measure_best_time(work: Callable[[], Any], repeats: int = 5, per: int = 1, warm_up: bool = True) -> float:
    """Return the shortest time of `work()`, divided by `per`. With `warm_up`, an untimed call loads and compiles."""
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times) / per


def measure_sampling_unit() -> float:
    """Return NumPy's time, in bulk, for 78 draws of Beta(50, 1000): the sampling alone of one welfare agent's step."""
    rng = np.random.default_rng(0)
    return measure_best_time(lambda: rng.beta(50, 1000, 78 * 2000), repeats=15, per=2000)


# A child's peak memory starts at its parent's, so a small intermediate process starts it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def measure_process(*arguments: Any, repeats: int = 3, environment: dict[str, str] | None = None) -> Process:
    """Time `python ARGUMENTS` from start to exit, in an empty directory. Return the fastest run."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:
            result = subprocess.run(command, cwd=directory, env=os.environ | (environment or {}), capture_output=True)
        if result.returncode:
            raise RuntimeError(f"{arguments} failed:\n{result.stderr.decode()}")
        seconds, peak = result.stdout.split()
        runs.append(Process(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)))
    return min(runs)


def measure_command(*arguments: Any, **options: Any) -> Process:
    """Time `fairenvs ARGUMENTS` with `measure_process`."""
    return measure_process("-m", "fairenvs", *arguments, **options)


def print_rows(rows: Iterable[Row]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| Work | Time | Against | Its time | Ratio | Must reach | Aim | Peak memory |\n" + "|---" * 8 + "|")
    for row in rows:
        ratio = row.seconds / row.reference_seconds
        targets = [
            "" if math.isnan(t) else f"{_format_ratio(t)} {'met' if ratio <= t else 'MISSED'}"
            for t in (row.must, row.aim)
        ]
        memory = "" if math.isnan(row.peak_bytes) else f"{row.peak_bytes / 1e6:,.0f} MB"
        cells = [
            row.work,
            _format_time(row.seconds),
            row.against,
            _format_time(row.reference_seconds),
            _format_ratio(ratio),
            *targets,
            memory,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _format_time(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    unit, scale = next(
        (u, s) for u, s in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)) if seconds >= s or u == "ns"
    )
    return f"{seconds / scale:.3g} {unit}"


def _format_ratio(ratio: float) -> str:
    if math.isnan(ratio):
        return ""
    if ratio >= 1e5:
        return f"{ratio / 1e6:.2g} million"
    return f"{ratio:.3g}" if ratio > 0.5 else f"1/{1 / ratio:,.{1 if ratio > 0.05 else 0}f}"
