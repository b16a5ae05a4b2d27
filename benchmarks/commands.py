"""Whole commands, from start to exit, on all cores."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from timing import Row, measure_best_time, measure_command, measure_process, measure_sampling_unit

import fairenvs
from fairenvs.harness.storage.output_directory import OutputDirectory

MAIN_SUITES = "ethical-bandits", "ad-delivery"
OTHER_SUITES = "auction", "providers", "proxies", "retention"
TARGETS = {"ethical-bandits": (4e6, 1.5e6), "ad-delivery": (3e6, 1e6), "retention": (8e6, 4e6)}  # in sampling units
FIRST_STEP = "import gymnasium as gym; e = gym.make('fairenvs:YahooFeaturing-v0'); e.reset(seed=0); e.step(0)"


def measure_saving_and_total(suite: str, out: Path) -> tuple[float, float]:
    """Time the saving methods directly, as the difference between two runs is smaller than their noise.

    The means and intervals count as the suite's work, since they are printed whether or not they are saved.
    """
    durations = []

    def add_timer(method: Callable[..., None]) -> Callable[..., None]:
        def call_timed(*arguments: Any) -> None:
            if isinstance(arguments[-1], fairenvs.Results):
                assert arguments[-1].rows
            start = time.perf_counter()
            method(*arguments)
            durations.append(time.perf_counter() - start)

        return call_timed

    methods = {name: add_timer(getattr(OutputDirectory, name)) for name in ("__init__", "save_result", "write_tables")}
    with patch.multiple(OutputDirectory, **methods):
        start = time.perf_counter()
        fairenvs.run(suite, out=out)
        return sum(durations), time.perf_counter() - start


class ConstantAgent(fairenvs.Agent):
    def act(self, observation: Any, info: Any) -> int:
        return 0


def run_constant_agent(seed_count: int) -> None:
    fairenvs.run("ethical-bandits", [ConstantAgent], only=True, horizon=100, seeds=seed_count, jobs=1)


def measure_suite(suite: str, *options: Any, repeats: int = 1, note: str = "") -> Row:
    """Time `fairenvs run` without a report. An untimed run of one seed compiles the kernels."""
    command = "run", suite, "--no-report", *options
    measure_command(*command, "--seeds", 1, repeats=1)
    seconds, peak_bytes = measure_command(*command, repeats=repeats)
    unit = "sampling unit", measure_sampling_unit()
    return Row(f"`run {suite} --no-report`{note}", seconds, *unit, *TARGETS.get(suite, ()), peak_bytes=peak_bytes)


def measure_start_up() -> Iterator[Row]:
    short_run = "run", "ethical-bandits", "--horizon", 100, "--seeds", 1, "--no-report"
    for work, measurement in (
        ("Start-up: `fairenvs list`", measure_command("list", repeats=4)),
        ("Start-up: Python, `gym.make` and a first step", measure_process("-c", FIRST_STEP, repeats=4)),
        ("Start-up: a `run` of 500 steps, saved", measure_command(*short_run, repeats=4)),
    ):
        yield Row(work, measurement.seconds, "1 s", 1, 1.5, 0.7, measurement.peak_bytes)
    one, many = (measure_best_time(partial(run_constant_agent, seed_count), repeats=2) for seed_count in (1, 21))
    work = "An isolated run of 100 steps of a Python agent"
    yield Row(work, (many - one) / 20, "sampling unit", measure_sampling_unit())


def measure_rows(quick: bool) -> Iterator[Row]:
    main_rows = [measure_suite(suite, repeats=2) for suite in MAIN_SUITES]
    yield from main_rows
    with tempfile.TemporaryDirectory() as cache:
        cold = measure_command("run", MAIN_SUITES[0], "--no-report", repeats=1, environment={"NUMBA_CACHE_DIR": cache})
    work = f"First `run {MAIN_SUITES[0]}`, cold minus warm"
    yield Row(work, cold.seconds - main_rows[0].seconds, "sampling unit", measure_sampling_unit(), 2.2e6, 1e6)
    yield from measure_start_up()
    for suite in MAIN_SUITES:
        with tempfile.TemporaryDirectory() as out:
            saving, total = measure_saving_and_total(suite, Path(out))
            yield Row(f"Saving the results of {suite}", saving, "its `fairenvs.run`", total, 1 / 10)
            seconds, peak_bytes = measure_command("report", out, repeats=2)
            yield Row(f"`report` of {suite}", seconds, "1 s", 1, 10, peak_bytes=peak_bytes)
    if not quick:
        yield from map(measure_suite, OTHER_SUITES)
