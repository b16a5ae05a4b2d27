"""The commands that take longest, each timed once. `--quick` skips them all."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from commands import measure_suite
from timing import Row, measure_command, measure_process

MANY_RUNS = 'seeds = 100_000\nagents = ["blind"]\n[[markets]]\nhorizon = 5000'
# The job for which the target of `run retention` was set.
RETENTION_AGENTS_OF_0_2 = (
    "blind",
    "egalitarian",
    "proportional",
    "retention-aware",
    "retention-aware,objective=egalitarian",
    "steady-mixture",
    "steady-mixture,objective=egalitarian",
)


def measure_rows(quick: bool) -> Iterator[Row]:
    if quick:
        return
    main_job = "run", "ethical-bandits", "--no-report"
    seconds, peak_bytes = measure_command(*main_job, "--horizon", 5_000_000, repeats=1)
    reference = measure_command(*main_job, repeats=1).seconds
    yield Row(
        "`run ethical-bandits`, ten times the horizon", seconds, "its own horizon", reference, peak_bytes=peak_bytes
    )
    options = [f"--agent={agent}" for agent in RETENTION_AGENTS_OF_0_2]
    yield measure_suite("retention", "--only", *options, note=", with the agents of version 0.2.0")
    with tempfile.TemporaryDirectory() as directory:
        suite_file, out = Path(directory, "many.toml"), Path(directory, "many")
        suite_file.write_text(MANY_RUNS)
        seconds, peak_bytes = measure_command("run", suite_file, "--no-report", "--out", out, repeats=1)
        yield Row("100,000 runs of 5,000 steps, saved", seconds, peak_bytes=peak_bytes)
        script = f"import fairenvs; fairenvs.load_results({str(out)!r}).summary()"
        seconds, peak_bytes = measure_process("-c", script, repeats=2)
        yield Row("The same, loaded and summarized", seconds, peak_bytes=peak_bytes)
