"""Start worker processes, and call functions in them.

Workers are started by `subprocess`, which is safe with threads, works in a daemon process and does not run the user's
script again. No user code changes a worker's state, so idle workers are kept for the next pool.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from fairenvs.harness.processes.protocol import (
    ACKNOWLEDGEMENT,
    IDLE_TIMEOUT_SECONDS,
    Compiling,
    ProcessContext,
    ProcessExitError,
    Reply,
    Request,
    RequestWriter,
    read_message,
)
from fairenvs.harness.processes.system import HAS_SAFE_FORK, count_available_cores, terminate_process_group

MAX_EARLY_WORKERS = 8  # bounds the memory that is wasted if the suite turns out to be small

# A worker uses one core, and stays single-threaded so that it can fork.
_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"),
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[1:]
import gc, os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
gc.set_threshold(100_000)
descriptors = os.dup(0), os.dup(1)
os.dup2(2, 1)
from fairenvs.harness.processes.worker import serve_requests
serve_requests(*descriptors)
"""


class WorkerPool:
    """Calls functions in worker processes: one worker for each thread that is inside `call_function`.

    Args:
        allow_fork: Isolate calls by forking a worker, where that is safe. Otherwise each starts a new interpreter. By
            default it is allowed, unless the program has set `multiprocessing`'s start method to `spawn`.
    """

    def __init__(self, allow_fork: bool | None = None) -> None:
        is_spawn_selected = multiprocessing.get_start_method(allow_none=True) == "spawn"
        self.allow_fork = not is_spawn_selected if allow_fork is None else allow_fork
        self.use_fork = self.allow_fork and HAS_SAFE_FORK
        self.on_compile: Callable[[str], None] = lambda kernel_name: None
        self._busy: set[_WorkerHandle] = set()
        self._is_closed = False
        self._lock = threading.Lock()

    def call_function(
        self, function: Callable[[], Any], *, isolate: bool, libraries: tuple[str, ...] = (), wait: bool = True
    ) -> Reply:
        """Call `function` in a worker.

        Args:
            function: A picklable callable of fairenvs. User code must be serialized inside it.
            isolate: Discard the process afterwards.
            libraries: Modules that an isolated call is known to import.
            wait: If False, raise `KernelLockedError` while another process compiles a kernel that the call needs.

        Returns:
            The reply, with the return value as `value`.

        Raises:
            ProcessExitError: The process crashed or timed out.
        """
        context = _get_process_context()
        request = Request(function, context, isolate, self.use_fork, wait, libraries, frozenset(_threaded_packages))
        with self._lock:
            if self._is_closed:
                raise CancelledError
            worker = _acquire_worker()
            self._busy.add(worker)
        reply = Reply(is_last=True)
        try:
            reply = worker.send_request(request, self.on_compile)
        finally:
            with self._lock:
                self._busy.discard(worker)
                is_reusable = not (reply.is_last or self._is_closed)
                if is_reusable:
                    _idle_workers.append(worker)
            if not is_reusable:
                worker.close()
                terminate_process_group(worker.process.pid)
        _threaded_packages.update(reply.threaded_packages)
        if reply.error:
            raise reply.error
        return reply

    def close(self) -> None:
        """End the calls in progress, and refuse new ones."""
        with self._lock:
            self._is_closed = True
            busy = list(self._busy)
        for worker in busy:
            worker.stop_process()


class _WorkerHandle:
    """A worker process. It leads a process group, which holds the subprocesses of a call that it makes itself."""

    def __init__(self) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *_get_import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_get_worker_environment(),
            process_group=None if sys.platform == "win32" else 0,
        )
        self.start_conditions, self.last_use_time = _get_start_conditions(), time.monotonic()
        self._writer = RequestWriter(cast(IO[bytes], self.process.stdin))
        _handles.add(self)

    def send_request(self, request: Request, on_compile: Callable[[str], None]) -> Reply:
        with suppress(OSError, ValueError):  # a worker that has exited is detected by the read
            self._writer.write_request(request)
        try:
            while isinstance(message := read_message(self.process.stdout), Compiling):
                on_compile(message.kernel_name)
        except EOFError as end:
            raise ProcessExitError(self.process.wait(), str(end)) from None
        with suppress(OSError, ValueError):
            self.process.stdin.write(ACKNOWLEDGEMENT)
            self.process.stdin.flush()
        self.last_use_time = time.monotonic()
        return message

    def is_reusable(self) -> bool:
        is_recent = time.monotonic() - self.last_use_time < IDLE_TIMEOUT_SECONDS / 2
        return is_recent and self.process.poll() is None and self.start_conditions == _get_start_conditions()

    def stop_process(self) -> None:
        """Close the request pipe, on which the worker ends its child and exits."""
        with suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def close(self) -> None:
        self.stop_process()
        self.process.stdout.close()


_idle_workers: list[_WorkerHandle] = []
_handles: weakref.WeakSet[_WorkerHandle] = weakref.WeakSet()
_threaded_packages: set[str] = set()


def start_early_workers(max_count: int | None = None) -> None:
    """Start a worker on each other core, so that it imports fairenvs while this process prepares its jobs."""
    count = min(count_available_cores() - 1, MAX_EARLY_WORKERS, max_count or MAX_EARLY_WORKERS)
    for _ in range(count - len(_idle_workers)):
        _idle_workers.append(_WorkerHandle())


def _acquire_worker() -> _WorkerHandle:
    with suppress(IndexError):
        while not (worker := _idle_workers.pop()).is_reusable():
            worker.close()
        return worker
    return _WorkerHandle()


def _get_import_path() -> list[str]:
    """Return `sys.path` with the standard library first, so that a user's `signal.py` cannot shadow it in a worker."""
    library = Path(sysconfig.get_path("stdlib"))
    directories = library, library / "lib-dynload", Path(sys.base_exec_prefix, "DLLs")
    return sorted(map(str, sys.path), key=lambda entry: Path(entry) not in directories)


def _get_process_context() -> ProcessContext:
    blocked = [name for name, module in sys.modules.copy().items() if module is None]
    return ProcessContext(str(Path.cwd()), _get_import_path(), _get_worker_environment(), sys.argv, blocked)


def _get_worker_environment() -> dict[str, str]:
    """A fixed hash seed gives sets of strings the same order in every worker."""
    return {"PYTHONHASHSEED": "0"} | dict(os.environ) | _WORKER_ENVIRONMENT


def _get_start_conditions() -> tuple[Any, ...]:
    """Return what a worker inherits or reads at its start only: standard error, and some environment variables."""
    variables = {name: os.environ[name] for name in list(os.environ) if name.startswith(("NUMBA", "PYTHON", "CUDA"))}
    with suppress(OSError):
        return os.fstat(2)[1:3], variables
    return (variables,)


@atexit.register
def close_idle_workers() -> None:
    """End the workers that are kept for later calls."""
    while _idle_workers:
        worker = _idle_workers.pop()
        worker.process.kill()  # one that is still importing would not read the end of its input yet
        worker.close()


def _disown_workers() -> None:
    """In a forked child, release the parent's pipes: a worker must see the end of its input when the parent exits."""
    null = os.open(os.devnull, os.O_RDWR)
    for worker in _handles:
        for stream in (worker.process.stdin, worker.process.stdout):
            if not stream.closed:
                os.dup2(null, stream.fileno())
        worker.process.returncode = 0
    os.close(null)
    _idle_workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_workers)
