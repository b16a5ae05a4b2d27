import compileall
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

lazy from fairenvs.envs import registry  # NumPy must load after OMP_NUM_THREADS is set

os.environ.setdefault("OMP_NUM_THREADS", "1")

# No deadline, as an example's time can include compilation.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure():
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the modules that it imports.
    compileall.compile_dir(Path(__file__).parents[1] / "fairenvs", quiet=2)
    gc.set_threshold(100_000)  # each full collection traverses PyTorch, pandas and all collected tests


def pytest_collection_finish(session):
    # A test module without an origin counts as a notebook: `run` sends workers only the definitions that an agent uses.
    # Otherwise it imports the module there, and pickles every test function, as pytest has rewritten their assertions.
    for item in session.items:
        item.module.__spec__.origin = None


@pytest.fixture
def cli(tmp_path):
    """Return a function that runs `fairenvs ARGUMENTS` as a process, in an empty directory."""

    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "fairenvs", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240, **options)

    return run_command


@pytest.fixture
def isolated_registry(monkeypatch):
    """Limit the market registry to the built-in markets, and discard the test's registrations afterwards."""
    built_in = {name: spec for name, spec in registry._markets.items() if registry.is_built_in_market(name)}
    monkeypatch.setattr(registry, "_markets", built_in)
    yield
    registry._load_entry_points.cache_clear()
    registry._warn_of_broken_entry_points.cache_clear()


@pytest.fixture
def single_core(monkeypatch):
    """Make `jobs` default to 1, for examples in which each further worker would spend seconds to import PyTorch."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
