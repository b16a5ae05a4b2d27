"""Run jobs on a Dask cluster. A Dask worker isolates user code in processes of its own, as a local run does."""

import math
import queue
import time
from contextlib import closing
from typing import Any

lazy import cloudpickle
lazy import distributed

from fairenvs import __version__
from fairenvs.core.errors import InputError
from fairenvs.harness.execution.isolation import SerializedJob, run_in_isolation, serialize_job
from fairenvs.harness.execution.job_result import JobResult, JobResults
from fairenvs.harness.execution.runs import run_batch
from fairenvs.harness.plan import Job, group_jobs
from fairenvs.harness.processes.pool import WorkerPool

NO_WORKER_TIMEOUT_SECONDS = 20.0


def connect_to_cluster(cluster: Any) -> Any:
    """Return a Dask client for a scheduler's address, or for a cluster object."""
    try:
        return distributed.Client(cluster, timeout=10, set_as_default=False)
    except ImportError:
        raise InputError('A cluster needs Dask. Install the extra from the checkout: pip install ".[dask]"') from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {cluster}: {error}. Start one with: dask scheduler"
        ) from None


def run_on_cluster(jobs: list[Job], client: Any, timeout: float | None, allow_fork: bool) -> JobResults:
    """Submit `jobs` to a cluster, and yield their results as they finish.

    Args:
        jobs: The jobs.
        client: A `distributed.Client`.
        timeout: The time limit of each run in seconds, or None.
        allow_fork: See `WorkerPool`.
    """

    # A local function is pickled by value, so it also runs on a worker that lacks this version of fairenvs.
    def call_if_version_matches(call: bytes) -> Any:
        import importlib.metadata
        import pickle

        version = next((d.version for d in importlib.metadata.distributions(name="fairenvs")), "no version")
        if version != __version__:
            return version
        function, *arguments = pickle.loads(call)
        return function(*arguments)

    batches, finished = {}, queue.SimpleQueue[Any]()
    try:
        for batch in group_jobs(jobs):
            call: tuple[Any, ...] = run_batch, batch
            if timeout is not None or not batch[0].is_trusted:
                call = _run_jobs, list(map(serialize_job, batch)), timeout, allow_fork
            future = client.submit(call_if_version_matches, cloudpickle.dumps(call), pure=False)
            batches[future] = batch
            future.add_done_callback(finished.put)
        while batches:
            future = _wait_for_future(finished, client)
            try:
                results = future.result()
            except distributed.KilledWorker:
                results = list(map(_create_killed_result, batches[future]))
            if isinstance(results, str):
                raise InputError(f"A Dask worker has {results} of fairenvs. Install {__version__} on every worker.")
            del batches[future]
            yield from results
    finally:
        client.cancel(list(batches))


def _run_jobs(jobs: list[SerializedJob], timeout: float | None, allow_fork: bool) -> list[JobResult]:
    with closing(WorkerPool(allow_fork)) as pool:
        return [result for job in jobs for result in run_in_isolation(pool, job, timeout)]


def _wait_for_future(finished: queue.SimpleQueue[Any], client: Any) -> Any:
    is_adaptive = getattr(client.cluster, "_adaptive", None) is not None  # it starts workers on demand
    timeout = math.inf if is_adaptive else NO_WORKER_TIMEOUT_SECONDS
    deadline = time.monotonic() + timeout
    while True:
        try:
            return finished.get(timeout=min(timeout, 1))
        except queue.Empty:
            if client.nthreads():
                deadline = time.monotonic() + timeout
            elif time.monotonic() > deadline:
                raise InputError(
                    f"The Dask cluster has had no workers for {timeout:g} seconds. Start some with: "
                    f"dask worker {client.scheduler.address}"
                ) from None


def _create_killed_result(job: Job) -> JobResult:
    result = JobResult(job.setting_index, job.spec.label)
    for seed in job.seeds:
        result.add_problem(seed, "failed", "The Dask worker died in each attempt, possibly for lack of memory.")
    return result
