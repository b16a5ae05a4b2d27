"""`fairenvs.run`: run a suite, and save its results."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairenvs.core.errors import InputError
from fairenvs.core.storage import FilePath
from fairenvs.harness.execution.executor import Executor
from fairenvs.harness.execution.job_result import JobResult
from fairenvs.harness.plan import Job, Plan, make_plan
from fairenvs.harness.storage.output_directory import load_results, lock_output_directory
from fairenvs.harness.suite import load_suite
from fairenvs.harness.suite_schema import Table
from fairenvs.harness.user_metrics import UserMetrics
lazy from fairenvs.harness.result_tables import build_tables
lazy from fairenvs.harness.results import Results

type Progress = Callable[[int, int], None]


def run(
    suite: str | Path | Table,
    agents: Any = (),
    *,
    only: bool = False,
    seeds: int | None = None,
    first_seed: int | None = None,
    horizon: int | None = None,
    score_last: float | None = None,
    train_steps: int | None = None,
    where: Mapping[str, Any] | None = None,
    market: Any = None,
    metrics: Mapping[str, Any] | None = None,
    out: FilePath | None = None,
    resume: bool = False,
    jobs: int | None = None,
    cluster: Any = None,
    timeout: float | None = None,
    debug: bool = False,
    progress: Progress | None = None,
) -> Results:
    """Run a suite. Each run of user code gets a process of its own, which starts from the same state.

    Args:
        suite: A built-in name, the path of a TOML file, or such a file's content as a dictionary.
        agents: Agents that join the suite's: specs, classes, functions that return an agent, agents,
            Stable-Baselines3 models, or a mapping from labels to any of those.
        only: Omit the suite's own agents.
        seeds: The number of runs for each setting and agent.
        first_seed: The first of the consecutive seeds.
        horizon: The number of steps in a run.
        score_last: The final fraction of a run that is scored.
        train_steps: The step budget of `Agent.train`. With it, any suite trains and then evaluates its agents.
        where: Keeps the settings whose labels have these values, as in `{"task": "ads-parity"}`. A list allows several.
        market: A market, its built-in name or the path of its file, that replaces the suite's.
        metrics: Further scores by name: functions from one run's scores to a float or None, or references to them.
        out: The results directory. Runs are saved there as they finish. By default nothing is written.
        resume: Complete the results in `out`, and repeat the runs that failed.
        jobs: The number of runs at a time. By default, one for each core.
        cluster: A `distributed.Client`, or the address of a Dask scheduler.
        timeout: Fail a run after this many seconds. By default there is no limit.
        debug: Run in this process, without isolation, and propagate the first exception.
        progress: Called with the number of finished runs and the total.

    Returns:
        The results. A failed run has an entry in `errors`, and its agent causes a warning.
    """
    overrides: Table = {"seeds": seeds, "first_seed": first_seed, "horizon": horizon, "score_last": score_last}
    overrides |= {"train_steps": train_steps, "where": where}
    with Executor(jobs, cluster, timeout, debug) as executor:
        loaded = load_suite(suite, inspect=executor.inspect_settings, market=market, metrics=metrics, **overrides)
        plan = make_plan(loaded, agents, only, executor.inspect_agent)
        results = run_plan(plan, executor, None if out is None else Path(out), resume, progress)
    for agent, error in {error["agent"]: error for error in reversed(results.errors)}.items():
        warnings.warn(f"{agent} failed (results.errors has the traceback): {error['message']}", stacklevel=2)
    return results


def run_plan(
    plan: Plan,
    executor: Executor,
    out: Path | None,
    resume: bool = False,
    progress: Progress | None = None,
    on_compile: Callable[[str], None] = lambda kernel_name: None,
) -> Results:
    """Run the jobs of `plan` that have no saved result. For the arguments, see `run` and `Executor.run_jobs`."""
    if resume and out is None:
        raise InputError("resume requires out, the directory of the results to complete.")
    report_progress = progress or (lambda finished_count, run_count: None)
    metrics = UserMetrics(plan.suite)
    with ExitStack() as stack:
        directory = None if out is None else stack.enter_context(lock_output_directory(out, plan, resume))
        if directory and directory.is_final:
            return load_results(directory.path)
        job_results = [*map(metrics.append_scores, directory.recover_results() if directory else [])]
        finished_count = sum(len(result.seeds) for result in job_results)
        run_count = sum(len(job.seeds) for job in plan.jobs)
        report_progress(finished_count, run_count)
        remaining = _remove_finished_runs(plan.jobs, job_results)
        for result in stack.enter_context(closing(executor.run_jobs(remaining, on_compile))):
            if directory:
                directory.save_result(result)
            result.policies.clear()
            job_results.append(metrics.append_scores(result))
            finished_count += len(result.seeds)
            report_progress(finished_count, run_count)

        tables = build_tables(plan.suite, plan.agents, job_results)
        job_results.clear()
        results = Results(plan.suite, plan.agents, *tables, directory=out)
        if directory:
            directory.write_tables(results)
        return results


def _remove_finished_runs(jobs: list[Job], results: list[JobResult]) -> list[Job]:
    """Return `jobs` without the runs in `results`. A job that is partly finished is split into single seeds."""
    finished = {(result.setting, result.agent, seed) for result in results for seed in result.seeds}
    if not finished:
        return jobs
    remaining = []
    for job in jobs:
        seeds = [seed for seed in job.seeds if (job.setting_index, job.spec.label, seed) not in finished]
        is_unstarted = len(seeds) == len(job.seeds)
        remaining += [job] if is_unstarted else [replace(job, seeds=range(seed, seed + 1)) for seed in seeds]
    return remaining
