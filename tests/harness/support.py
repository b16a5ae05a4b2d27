"""Helpers for the tests that start, observe and interrupt processes."""

import time

lazy import distributed


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def interrupt_after_first_run(finished_count, run_count):
    """A `progress` callback that simulates Ctrl-C."""
    if finished_count:
        raise KeyboardInterrupt


def start_cluster():
    """Return the client of a Dask cluster in this process, with two threads. Closing the client ends the cluster."""
    return distributed.Client(
        n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    )
