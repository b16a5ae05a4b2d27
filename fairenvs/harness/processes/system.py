"""What the system offers to this process: cores, file descriptors, and a safe `fork`."""

import os
import sys
from contextlib import suppress
from pathlib import Path
lazy import resource

# Windows has no `fork`. On macOS, system libraries start threads that break a forked child and cannot be counted.
HAS_SAFE_FORK = sys.platform == "linux" and Path("/proc/self/task").is_dir()

_RESERVED_DESCRIPTORS = 128  # for the rest of the program
_DESCRIPTORS_PER_WORKER = 6  # it keeps two, and needs four more while it starts


def count_available_cores() -> int:
    """Return the number of cores that this process may use, given its affinity and a container's CPU quota."""
    core_count = os.process_cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except OSError, ValueError:
        return core_count
    return min(core_count, -(-quota // period))


def reserve_descriptors(worker_count: int) -> int:
    """Raise the limit on open files for the pipes of `worker_count` workers. Return how many workers it allows."""
    if sys.platform == "win32":
        return worker_count
    required = _RESERVED_DESCRIPTORS + _DESCRIPTORS_PER_WORKER * worker_count
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit, hard_limit = (required if limit == resource.RLIM_INFINITY else min(limit, required) for limit in limits)
    if soft_limit < hard_limit:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, limits[1]))
            soft_limit = hard_limit
    return max((soft_limit - _RESERVED_DESCRIPTORS) // _DESCRIPTORS_PER_WORKER, 1)


def count_threads() -> int:
    """Return the number of threads in this process, including native ones. It requires `HAS_SAFE_FORK`."""
    return len(list(Path("/proc/self/task").iterdir()))
