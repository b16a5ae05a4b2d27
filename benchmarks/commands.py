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
from fairenvs.harness.suite import describe_built_in_suites

TARGETS = {"ethical-bandits": (4e6, 1.5e6), "ad-delivery": (3e6, 1e6)}
FIRST_STEP = "import gymnasium as gym; e = gym.make('fairenvs:YahooFeaturing-v0'); e.reset(seed=0); e.step(0)"
MANY_RUNS = 'seeds = 100_000\nagents = ["blind"]\n[[markets]]\nhorizon = 5000'


def measure_saving_and_total(suite: str) -> tuple[float, float]:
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
    with tempfile.TemporaryDirectory() as out, patch.multiple(OutputDirectory, **methods):
        start = time.perf_counter()
        fairenvs.run(suite, out=out)
        return sum(durations), time.perf_counter() - start


class ConstantAgent(fairenvs.Agent):
    def act(self, observation: Any, info: Any) -> int:
        return 0


def run_constant_agent(seed_count: int) -> None:
    fairenvs.run("ethical-bandits", [ConstantAgent], only=True, horizon=100, seeds=seed_count, jobs=1)


def measure_rows(quick: bool) -> Iterator[Row]:
    short_run = ("run", "ethical-bandits", "--horizon", 100, "--seeds", 1, "--no-report")
    with tempfile.TemporaryDirectory() as cache:
        main_job = ("run", "ethical-bandits", "--no-report")
        cold = measure_command(*main_job, repeats=1, environment={"NUMBA_CACHE_DIR": cache})
        warm = measure_command(*main_job, repeats=2, environment={"NUMBA_CACHE_DIR": cache})
    extra_seconds = cold.seconds - warm.seconds
    yield Row(
        "First `run ethical-bandits`, cold minus warm",
        extra_seconds,
        "sampling unit",
        measure_sampling_unit(),
        2.2e6,
        1e6,
    )
    one, many = (measure_best_time(partial(run_constant_agent, seed_count), repeats=3) for seed_count in (1, 51))
    yield Row(
        "An isolated run of 100 steps of a Python agent", (many - one) / 50, "sampling unit", measure_sampling_unit()
    )
    for work, measurement in (
        ("Start-up: `fairenvs list`", measure_command("list", repeats=5)),
        ("Start-up: Python, `gym.make` and a first step", measure_process("-c", FIRST_STEP, repeats=5)),
        ("Start-up: a `run` of 500 steps, saved", measure_command(*short_run, repeats=5)),
    ):
        yield Row(work, measurement.seconds, "1 s", 1, 1.5, 0.7, measurement.peak_bytes)

    for suite in TARGETS if quick else describe_built_in_suites():
        measurement = measure_command("run", suite, "--no-report", repeats=3 if suite in TARGETS else 2)
        row = Row(
            f"`run {suite} --no-report`",
            measurement.seconds,
            "sampling unit",
            measure_sampling_unit(),
            *TARGETS.get(suite, ()),
        )
        yield row._replace(peak_bytes=measurement.peak_bytes)

    for suite in TARGETS:
        saving, total = min(measure_saving_and_total(suite) for _ in range(3))
        yield Row(f"Saving the results of {suite}", saving, "its `fairenvs.run`", total, 1 / 10)

    with tempfile.TemporaryDirectory() as directory:
        for suite in TARGETS:
            out = Path(directory, suite)
            measure_command("run", suite, "--no-report", "--out", out, repeats=1)
            measurement = measure_command("report", out, repeats=2)
            yield Row(f"`report` of {suite}", measurement.seconds, "1 s", 1, 10, peak_bytes=measurement.peak_bytes)
        if not quick:
            measurement = measure_command(*main_job, "--horizon", 5_000_000, repeats=1)
            yield Row(
                "The main job at ten times the horizon",
                measurement.seconds,
                "the main job",
                warm.seconds,
                peak_bytes=measurement.peak_bytes,
            )
            suite_file, out = Path(directory, "many.toml"), Path(directory, "many")
            suite_file.write_text(MANY_RUNS)
            measurement = measure_command("run", suite_file, "--no-report", "--out", out, repeats=1)
            yield Row("100,000 runs of 5,000 steps, saved", measurement.seconds, peak_bytes=measurement.peak_bytes)
            measurement = measure_process(
                "-c", f"import fairenvs; fairenvs.load_results({str(out)!r}).summary()", repeats=2
            )
            yield Row("The same, loaded and summarized", measurement.seconds, peak_bytes=measurement.peak_bytes)
