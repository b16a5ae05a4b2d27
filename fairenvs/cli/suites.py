"""The commands that list, run and report on suites."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any
lazy import subprocess

import typer
from typer import Argument, Option

from fairenvs.cli.output import (
    AgentOption,
    FirstSeedOption,
    JsonOption,
    MarketOption,
    OnlyOption,
    ProgressDisplay,
    SuiteArgument,
    print_to_stderr,
    redirect_stdout_to_stderr,
)
from fairenvs.cli.publishing import WhereOption, parse_conditions
from fairenvs.core.errors import InputError
lazy from fairenvs.harness.execution.executor import Executor
lazy from fairenvs.harness.plan import make_plan
lazy from fairenvs.harness.processes.pool import start_early_workers
lazy from fairenvs.harness.results import Results
lazy from fairenvs.harness.runner import run_plan
lazy from fairenvs.harness.storage.output_directory import create_output_directory, load_results
lazy from fairenvs.harness.suite import load_suite
lazy from fairenvs.report.html.suite_report import write_report
lazy from fairenvs.report.terminal.catalog import print_catalog
lazy from fairenvs.report.terminal.suite_results import format_failures, print_results

FullOption = Annotated[bool, Option("--full", help="Print all tables and findings, not only about two screens.")]


def list_built_ins() -> None:
    """Show the built-in suites, agents and environments."""
    print_catalog()


def run(
    suite: SuiteArgument,
    agent: AgentOption = None,
    only: OnlyOption = False,
    seeds: Annotated[int | None, Option(metavar="N", help="Runs for each setting and agent.")] = None,
    first_seed: FirstSeedOption = None,
    horizon: Annotated[int | None, Option(metavar="T", help="Steps in a run.")] = None,
    score_last: Annotated[
        float | None, Option(metavar="FRACTION", help="The final fraction of a run that is scored.")
    ] = None,
    train_steps: Annotated[int | None, Option(metavar="N", help="The step budget of each training.")] = None,
    where: WhereOption = None,
    market: MarketOption = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The results directory; by default a new one in results/.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Complete the results in --out, and repeat failed runs.")] = False,
    jobs: Annotated[int | None, Option(metavar="N", help="Runs at a time; by default one per core.")] = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Fail a run that takes longer; by default no limit.")
    ] = None,
    debug: Annotated[
        bool, Option("--debug", help="Run in this process, so that breakpoints work, and stop at the first exception.")
    ] = False,
    no_report: Annotated[bool, Option("--no-report", help="Skip the figures and report.html.")] = False,
    full: FullOption = False,
    json: JsonOption = False,
) -> None:
    """Run a suite, print its scores, and save a results directory with a report."""
    if resume and out is None:
        raise InputError("--resume requires --out, the directory of the results to complete.")
    if not debug:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for SciPy's copy of it
    if not (debug or cluster or horizon or seeds or jobs == 1):  # a shortened suite may need no worker
        start_early_workers(jobs)
    overrides: dict[str, Any] = {"seeds": seeds, "first_seed": first_seed, "horizon": horizon, "score_last": score_last}
    overrides |= {"train_steps": train_steps, "where": parse_conditions(where)}
    directory = out
    try:
        with redirect_stdout_to_stderr(), Executor(jobs, cluster, timeout, debug) as executor:
            loaded = load_suite(suite, inspect=executor.inspect_settings, market=market, **overrides)
            plan = make_plan(loaded, agent, only, executor.inspect_agent)
            directory = out or create_output_directory(loaded.name)
            with ProgressDisplay(loaded.name) as display:
                results = run_plan(plan, executor, directory, resume, display.show_runs, display.show_compilation)
    except KeyboardInterrupt:
        added = [*([] if out else ["--out", str(directory)]), *([] if resume else ["--resume"])]
        command = _format_command(*sys.argv[1:], *added)
        print_to_stderr(f"Stopped. Finished runs are saved. To resume:\n  {command}" if directory else "Stopped.")
        raise typer.Exit(130) from None

    if json:
        print(results.document.to_json())
    else:
        print_results(results, full=full)
    sys.stdout.flush()
    print_to_stderr(f"Results: {directory}")
    has_report_error = not no_report and not _try_write_report(results)
    if results.errors:
        print_to_stderr(format_failures(results.errors))
    if results.errors or has_report_error:
        raise typer.Exit(1)


def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A results directory.")],
    pdf: Annotated[bool, Option("--pdf", help="Write each figure as PDF too, with selectable text.")] = False,
    full: FullOption = False,
) -> None:
    """Print the scores of a results directory, and write its figures and report.html again."""
    results = load_results(directory)
    print_results(results, full=full)
    sys.stdout.flush()
    print_to_stderr(f"Report: {write_report(results, pdf=pdf)}")


def _format_command(*arguments: str) -> str:
    """Return a command line with the quoting of this platform's shell."""
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(["fairenvs", *arguments])


def _try_write_report(results: Results) -> bool:
    """Return whether the report was written. If not, tell the user that the results are saved."""
    hint = f"The results are saved. To write the report:\n  {_format_command('report', str(results.directory))}"
    try:
        print_to_stderr(f"Report: {write_report(results)}")
    except KeyboardInterrupt:
        print_to_stderr(f"Stopped. {hint}")
        raise typer.Exit(130) from None
    except Exception as error:
        print_to_stderr(f"No report: {type(error).__name__}: {error}\n{hint}")
        return False
    return True
