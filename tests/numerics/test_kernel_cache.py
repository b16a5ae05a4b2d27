"""Each test runs a small third-party package in new processes, with a cache directory of its own."""

import os
import subprocess
import sys

import pytest

from fairenvs.numerics.kernel_cache import MAX_VERSIONS_PER_KERNEL

SOURCES = {
    "market/__init__.py": "",
    "market/kernels.py": """
from fairenvs.numerics.jit import compile_kernel
from .callee import add_offset
from pricing.rules import (  # a comment (with parentheses)
    scale,
)

@compile_kernel
def compute_price_with_a_name_that_is_much_too_long_for_a_file(x):
    return scale(add_offset(x))
""",
    "market/callee.py": """
from fairenvs.numerics.jit import jit
from market.constants import OFFSET

@jit
def add_offset(x):
    return x + OFFSET
""",
    "market/constants.py": "OFFSET = 1\n",
    "site-packages/pricing/__init__.py": "",
    "site-packages/pricing/rules.py": "from fairenvs.numerics.jit import jit\n@jit\ndef scale(x):\n    return 2 * x\n",
}
SCRIPT = """
from market.kernels import compute_price_with_a_name_that_is_much_too_long_for_a_file as kernel
{}
print(kernel(10), len(kernel.stats.cache_misses))
"""


@pytest.fixture
def start_kernel(tmp_path):
    for name, source in SOURCES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": str(tmp_path / "site-packages"),
    }

    def start_process(statement=""):
        command = [sys.executable, "-c", SCRIPT.format(statement)]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)

    return start_process


def read_value_and_miss_count(process):
    return tuple(map(int, process.communicate(timeout=120)[0].split()))


def test_editing_a_callee_invalidates_the_cache_and_stale_files_are_deleted(start_kernel, tmp_path):
    assert read_value_and_miss_count(start_kernel()) == (22, 1)
    for name, old, new, expected in [
        ("market/callee.py", "x + OFFSET", "x - OFFSET + 0", 18),
        ("market/constants.py", "1", "3 + 0", 14),
        ("site-packages/pricing/rules.py", "2 * x", "10 * x", 70),
    ]:
        (tmp_path / name).write_text(SOURCES[name].replace(old, new))
        assert read_value_and_miss_count(start_kernel()) == (expected, 1)
    file_names = [path.name for path in (tmp_path / "cache").glob("*/*")]
    assert len(file_names) == MAX_VERSIONS_PER_KERNEL
    assert max(map(len, file_names)) <= 53


def test_one_of_two_processes_recompiles_a_truncated_file(start_kernel, tmp_path):
    assert read_value_and_miss_count(start_kernel()) == (22, 1)
    (path,) = (tmp_path / "cache").glob("*/*")
    path.write_bytes(path.read_bytes()[:500])
    processes = [start_kernel(), start_kernel()]
    assert sorted(map(read_value_and_miss_count, processes)) == [(22, 0), (22, 1)]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
def test_kernel_runs_when_the_cache_cannot_be_written(start_kernel, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert read_value_and_miss_count(start_kernel(limit)) == (22, 1)
    assert not list((tmp_path / "cache").glob("*/*"))


THREADED_CALLS = """
from concurrent.futures import ThreadPoolExecutor
from fairenvs.numerics.jit import specialize_kernel
with ThreadPoolExecutor(8) as executor:
    assert set(executor.map(lambda _: specialize_kernel(kernel.py_func)(10), range(8))) == {22}
"""


def test_threads_can_compile_the_same_kernel_concurrently(start_kernel):
    statement = f"import sys; sys.setswitchinterval(1e-6){THREADED_CALLS}"
    assert read_value_and_miss_count(start_kernel(statement))[0] == 22


def test_cache_key_covers_a_constant_that_the_source_does_not_hold(start_kernel, tmp_path):
    (tmp_path / "market/constants.py").write_text("import pathlib\nOFFSET = int(pathlib.Path('offset').read_text())")
    for offset, expected in [(1, (22, 1)), (5, (30, 1)), (1, (22, 0))]:
        (tmp_path / "offset").write_text(str(offset))
        assert read_value_and_miss_count(start_kernel()) == expected


OVERLOADED_CALLEE = """
from numba.extending import overload

def add_offset(x):
    raise NotImplementedError

@overload(add_offset)
def compile_add_offset(x):
    return lambda x: x + {}
"""


def test_editing_a_numba_overload_invalidates_the_cache(start_kernel, tmp_path):
    for offset, expected in [(1, 22), (50, 120)]:
        (tmp_path / "market/callee.py").write_text(OVERLOADED_CALLEE.format(offset))
        assert read_value_and_miss_count(start_kernel()) == (expected, 1)
