"""Run jobs on this machine, and yield their results as they finish."""

import importlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from fairenvs.harness.execution.isolation import run_in_isolation, serialize_job
from fairenvs.harness.execution.job_result import JobResult, JobResults
from fairenvs.harness.execution.runs import run_batch
from fairenvs.harness.plan import Job, group_jobs
from fairenvs.harness.processes.pool import WorkerPool
from fairenvs.harness.processes.protocol import ProcessExitError
from fairenvs.numerics.kernel_cache import LOCK_TIMEOUT_SECONDS, KernelLockedError, observe_compilation

RETRY_INTERVAL_SECONDS = 0.25  # while every pending batch needs a kernel that another process is compiling


def run_in_this_process(jobs: list[Job], on_compile: Callable[[str], None], raise_errors: bool = False) -> JobResults:
    """Run `jobs` one after another, without isolation. For `raise_errors`, see `run_batch`."""

    @contextmanager
    def report_compilation(kernel_name: str) -> Iterator[None]:
        on_compile(kernel_name)
        yield

    for batch in group_jobs(jobs):
        with observe_compilation(report_compilation):
            results = run_batch(batch, raise_errors)
        yield from results


def run_in_workers(
    jobs: list[Job], pool: WorkerPool, worker_count: int, timeout: float | None, may_fork: bool = False
) -> JobResults:
    """Run `jobs` in worker processes. One thread of this process serves each worker.

    Args:
        jobs: The jobs. Those that are not trusted are isolated, and all are if there is a timeout.
        pool: The pool, which is closed when the generator is.
        worker_count: The maximum number of runs at a time.
        timeout: The time limit of each run in seconds, or None.
        may_fork: Whether it is safe to fork this process.
    """
    scheduler = _Scheduler(group_jobs(jobs), pool, timeout)
    threads = [threading.Thread(target=scheduler.run_batches) for _ in range(min(worker_count, len(scheduler.pending)))]
    try:
        if may_fork and timeout is None and all(job.is_trusted for job in jobs):
            pool.fork_workers(len(threads))
        for thread in threads:
            thread.start()
        importlib.import_module("fairenvs.harness.results")  # imports pandas while the workers are busy
        for _ in threads:
            while (outcome := scheduler.outcomes.get()) is not None:
                if isinstance(outcome, BaseException):
                    raise outcome
                yield outcome
    finally:
        pool.close()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


class _Scheduler:
    def __init__(self, batches: list[list[Job]], pool: WorkerPool, timeout: float | None) -> None:
        self.pending, self.pool, self.timeout = deque(batches), pool, timeout
        self.outcomes: queue.SimpleQueue[JobResult | BaseException | None] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def run_batches(self) -> None:
        """Run batches until none is pending, then put None in `outcomes`."""
        blocked: set[str] = set()  # agents whose kernel another worker is compiling
        progress_time = time.monotonic()
        try:
            while batch := self._take_batch(blocked):
                # Waiting for the lock would make this worker follow the other through all of the same kernels.
                if batch[0].spec.label in blocked:
                    time.sleep(RETRY_INTERVAL_SECONDS)
                    blocked.clear()
                try:
                    for result in self._run_batch(batch, wait=time.monotonic() > progress_time + LOCK_TIMEOUT_SECONDS):
                        self.outcomes.put(result)
                    blocked.clear()
                    progress_time = time.monotonic()
                except KernelLockedError:
                    blocked.add(batch[0].spec.label)
                    with self._lock:
                        self.pending.append(batch)
        except BaseException as error:
            self.outcomes.put(error)
        self.outcomes.put(None)

    def _take_batch(self, blocked: set[str]) -> list[Job]:
        """Remove and return the first batch that is not blocked, or else the first one."""
        with self._lock:
            if not self.pending:
                return []
            index = next((i for i, batch in enumerate(self.pending) if batch[0].spec.label not in blocked), 0)
            batch = self.pending[index]
            del self.pending[index]
            return batch

    def _run_batch(self, batch: list[Job], wait: bool) -> Iterator[JobResult]:
        if batch[0].is_trusted and self.timeout is None:
            try:
                yield from self.pool.call_function(partial(run_batch, batch), isolate=False, wait=wait).value
            except ProcessExitError:
                pass  # isolate the runs, to find the one that crashes
            else:
                return
        for job in batch:
            yield from run_in_isolation(self.pool, serialize_job(job), self.timeout)
