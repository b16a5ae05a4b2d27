"""Choose where jobs run: in this process, in local workers, or on a Dask cluster."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from fairenvs.agents.spec import AgentSpec, is_trusted_agent
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_bool, validate_float, validate_integer
from fairenvs.harness.execution.isolation import (
    inspect_agent_in_isolation,
    inspect_settings_in_isolation,
    serialize_job,
)
from fairenvs.harness.execution.job_result import JobResults
from fairenvs.harness.execution.local_backend import run_in_this_process, run_in_workers
from fairenvs.harness.inspection import AgentInspection, inspect_agent, inspect_settings
from fairenvs.harness.plan import Job
from fairenvs.harness.processes.pool import WorkerPool
from fairenvs.harness.processes.system import (
    count_available_cores,
    count_threads,
    reserve_descriptors,
)
from fairenvs.harness.processes.transport import UnpicklableError
from fairenvs.harness.setting import Setting
lazy from fairenvs.harness.execution.dask_backend import connect_to_cluster, run_on_cluster

MAX_JOBS = 1024
MAX_TIMEOUT_SECONDS = 10**8
MIN_STEPS_FOR_WORKERS = 2_000_000  # fewer compiled steps take less time than starting a worker


class Executor:
    """A context manager that inspects user code and runs jobs. It validates its arguments before anything is written.

    Args:
        jobs: See `fairenvs.run`, as for `cluster`, `timeout` and `debug`.
        fork_safe_thread_count: This process is forked, to start workers for trusted jobs, only while it has at most
            this many threads. The command line passes the count that includes BLAS's pool, which survives a fork.
    """

    def __init__(
        self,
        jobs: int | None = None,
        cluster: Any = None,
        timeout: float | None = None,
        debug: bool = False,
        fork_safe_thread_count: int = 0,
    ) -> None:
        self._requested_worker_count = None if jobs is None else validate_integer(jobs, "jobs", 1, MAX_JOBS)
        self._timeout = (
            None if timeout is None else validate_float(timeout, "timeout", 0, MAX_TIMEOUT_SECONDS, above=True)
        )
        self._debug = validate_bool(debug, "debug")
        if cluster is not None and jobs is not None:
            raise InputError("Pass jobs or a cluster, not both: a cluster's workers are configured where they start.")
        if debug and (cluster is not None or timeout is not None or jobs not in (None, 1)):
            raise InputError("debug runs in this process, so it cannot be combined with jobs, cluster or timeout.")
        self._fork_safe_thread_count = fork_safe_thread_count
        self._resources, self.pool, self._client = ExitStack(), WorkerPool(), cluster
        self._resources.callback(self.pool.close)
        if cluster is not None and not hasattr(cluster, "submit"):
            self._client = connect_to_cluster(cluster)
            self._resources.callback(self._client.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._resources.close()

    def inspect_agent(self, spec: AgentSpec) -> AgentInspection:
        """Load and validate an agent. User code is loaded in a worker, where it cannot change or crash this process."""
        return self._run_inspection(spec, inspect_agent, None if is_trusted_agent(spec) else inspect_agent_in_isolation)

    def inspect_settings(self, settings: list[Setting]) -> list[dict[str, Any]]:
        """Create the environments of `settings`: in a worker, if one has user code."""
        has_user_code = any(setting.has_user_code for setting in settings)
        return self._run_inspection(
            settings, inspect_settings, inspect_settings_in_isolation if has_user_code else None
        )

    def _run_inspection[R](
        self, value: Any, inspect: Callable[[Any], R], inspect_isolated: Callable[..., R] | None
    ) -> R:
        if inspect_isolated and not self._debug:
            try:
                return inspect_isolated(self.pool, value, self._timeout)
            except UnpicklableError:
                if not self._may_run_in_process:
                    raise
        return inspect(value)

    @property
    def worker_count(self) -> int:
        """The maximum number of local runs at a time."""
        return reserve_descriptors(self._requested_worker_count or count_available_cores())

    @property
    def _may_run_in_process(self) -> bool:
        return self._requested_worker_count == 1 and self._timeout is None

    def run_jobs(self, jobs: list[Job], on_compile: Callable[[str], None]) -> JobResults:
        """Yield the results of `jobs` as they finish. `on_compile` gets the name of each kernel that is compiled."""
        if self._client is not None:
            yield from run_on_cluster(jobs, self._client, self._timeout, self.pool.allow_fork)
            return
        local_jobs, worker_jobs = self._partition_jobs(jobs)
        yield from run_in_this_process(local_jobs, on_compile, raise_errors=self._debug)
        self.pool.on_compile = on_compile
        may_fork = self.pool.use_fork and count_threads() <= self._fork_safe_thread_count
        yield from run_in_workers(worker_jobs, self.pool, self.worker_count, self._timeout, may_fork)

    def _partition_jobs(self, jobs: list[Job]) -> tuple[list[Job], list[Job]]:
        """Return the jobs that run in this process, and those that run in workers."""
        step_count = sum(job.step_count for job in jobs if job.is_trusted)
        is_short = self._requested_worker_count is None and self._timeout is None and step_count < MIN_STEPS_FOR_WORKERS
        is_local = {}
        for key, job in {(job.setting_index, job.spec.label): job for job in jobs}.items():
            if self._debug or job.is_trusted:
                is_local[key] = self._debug or is_short or self._may_run_in_process
            else:
                is_local[key] = self._may_run_in_process and not _is_serializable(job)
        local_jobs = [job for job in jobs if is_local[job.setting_index, job.spec.label]]
        return local_jobs, [job for job in jobs if not is_local[job.setting_index, job.spec.label]]


def _is_serializable(job: Job) -> bool:
    try:
        serialize_job(job)
    except UnpicklableError as error:
        message = f"{job.spec.label} runs in this process, without isolation: {error.__context__}."
        warnings.warn(message, stacklevel=1)
        return False
    return True
