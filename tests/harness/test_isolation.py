"""Each run of user code starts from the same process state, and a crash or a timeout fails that run only."""

import contextlib
import ctypes
import dataclasses
import importlib
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fairenvs
from fairenvs.agents.spec import is_trusted_agent, parse_agent_spec
from fairenvs.envs import registry
from fairenvs.harness.execution.local_backend import _BatchQueue
from fairenvs.harness.plan import make_plan
from fairenvs.harness.suite import load_suite
from tests.harness.support import interrupt_after_first_run, start_cluster, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.* failed .results.errors")

SUITE = {"seeds": 3, "horizon": 100, "markets": [{"market": "yahoo"}]}
COUNTING_AGENT = """
import fairenvs
import {name}_state as state

class Counting(fairenvs.Agent):
    def act(self, observation, info):
        state.steps.append(0)
        return 0

    def diagnose(self, market):
        return {{"step_count": len(state.steps), "hash": hash("text")}}
"""


def get_diagnostics(results):
    assert not results.errors
    return [json.loads(text) for text in results.runs["diagnostics"]]


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    name = f"agent_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(COUNTING_AGENT.format(name=name))
    (tmp_path / f"{name}_state.py").write_text("steps = []")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return name


@pytest.mark.parametrize(("spec", "jobs"), [("{}.py", 1), ("{}:Counting", 2)])
def test_module_state_does_not_leak_between_runs(module_name, spec, jobs):
    diagnostics = get_diagnostics(fairenvs.run(SUITE, [spec.format(module_name)], jobs=jobs))
    assert diagnostics == [{"step_count": 100, "hash": diagnostics[0]["hash"]}] * 3
    assert f"{module_name}_state" not in sys.modules


def test_class_runs_with_the_current_globals_of_its_modules(module_name):
    module = importlib.import_module(module_name)
    module.state.steps.extend([0] * 5)
    diagnostics = get_diagnostics(fairenvs.run(SUITE, [module.Counting], jobs=1))
    assert [values["step_count"] for values in diagnostics] == [105] * 3
    assert len(module.state.steps) == 5


def test_runs_are_isolated_without_fork(module_name, monkeypatch):
    class Sleeping(fairenvs.Agent):
        def act(self, observation, info):
            time.sleep(100)

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    results = fairenvs.run(SUITE, [f"{module_name}.py", Sleeping], seeds=2, jobs=2, timeout=2)
    assert [json.loads(text)["step_count"] for text in results.runs["diagnostics"][:2]] == [100, 100]
    assert [error["message"] for error in results.errors] == ["The run exceeded the timeout of 2 seconds."] * 2


def test_global_generators_are_seeded_with_the_runs_seed():
    torch = pytest.importorskip("torch")

    class Sampling(fairenvs.Agent):
        def act(self, observation, info):
            return 0

        def diagnose(self, market):
            import torch  # in the first run it is imported after the others were seeded

            return {"draws": [torch.rand(1).item(), np.random.random(), random.random()]}  # noqa: NPY002

    for seed, diagnostics in enumerate(get_diagnostics(fairenvs.run(SUITE, [Sampling], jobs=1))):
        torch_draw = torch.rand(1, generator=torch.Generator().manual_seed(seed)).item()
        assert diagnostics["draws"] == [torch_draw, np.random.RandomState(seed).random(), random.Random(seed).random()]


def measure_timeout():
    """Return a timeout in seconds that a healthy run of `SUITE` stays far below, under the machine's current load."""
    for _ in range(2):  # in the first call, the worker starts and loads the kernels
        start_time = time.monotonic()
        fairenvs.run(SUITE, ["uniform"], jobs=1, timeout=120)
    return math.ceil(5 * (time.monotonic() - start_time))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: ctypes.string_at(0), "killed by SIGSEGV"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: sum(range(10**15)), "exceeded the timeout of {timeout} seconds"),  # holds the GIL
    ],
)
def test_crash_or_timeout_fails_only_that_run(fault, message):
    class Faulty(fairenvs.Agent):
        def start(self, task, rng):
            if random.random() == random.Random(1).random():
                fault()

        def act(self, observation, info):
            return 0

    timeout = measure_timeout() if "timeout" in message else 120
    results = fairenvs.run(SUITE, [Faulty], jobs=1, timeout=timeout)
    assert results.runs["status"].tolist() == ["ok", "failed", "ok"]
    (error,) = results.errors
    assert error["seed"] == 1
    assert message.format(timeout=timeout) in error["message"]
    assert ("in start" in error["traceback"]) == ("status" not in message)
    assert "worker.py" not in error["traceback"]


def test_crash_in_a_constructor_fails_only_that_agent():
    class Crashing(fairenvs.Agent):
        def __init__(self):
            os._exit(3)

    results = fairenvs.run(SUITE, [Crashing, "uniform"], seeds=1, jobs=1)
    assert results.runs["status"].tolist() == ["failed", "ok"]


@pytest.mark.parametrize("key", ["env", "wrappers"])
def test_crash_in_environment_constructor_is_an_input_error(key):
    def create_env(env=None):
        ctypes.string_at(0)

    table = {"env": create_env} if key == "env" else {"wrappers": [create_env]}
    with pytest.raises(fairenvs.InputError, match=r"(?s)Cannot create the environment.*SIGSEGV.*in create_env"):
        fairenvs.run({"markets": [table]}, "uniform", jobs=1)


def test_environment_module_is_not_imported_by_the_calling_process(module_name, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "examples" / "churn_env.py", tmp_path / f"{module_name}.py")
    results = fairenvs.run({"seeds": 1, "markets": [{"env": f"{module_name}:ChurnEnv"}]}, "uniform", jobs=1)
    assert results.runs["status"].tolist() == ["ok"]
    assert module_name not in sys.modules


def test_worker_count_fits_the_limit_on_open_files():
    pytest.importorskip("resource")
    script = """
import os, resource
from fairenvs.harness.processes.system import reserve_descriptors
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
print(len([os.pipe() for _ in range(reserve_descriptors(1024))]))
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True)
    assert 256 / 2 < int(completed.stdout) < 1000 / 2


def test_library_that_starts_a_thread_is_not_forked(tmp_path, monkeypatch):
    (library_directory := tmp_path / "site-packages").mkdir()
    source = "import threading\nthread = threading.Thread(target=threading.Event().wait, daemon=True)\nthread.start()"
    (library_directory / "threaded_library.py").write_text(source)
    monkeypatch.syspath_prepend(library_directory)

    class Threaded(fairenvs.Agent):
        def act(self, observation, info):
            return 0

        def diagnose(self, market):
            return {"is_alive": importlib.import_module("threaded_library").thread.is_alive()}

    assert get_diagnostics(fairenvs.run(SUITE, [Threaded], seeds=4, jobs=1)) == [{"is_alive": True}] * 4


def test_market_registered_at_run_time_reaches_the_workers(isolated_registry):
    class Baseline(fairenvs.Agent):
        def act(self, observation, info):
            return 0

        def diagnose(self, market):
            return {"description": registry.get_market("temporary").description}

    spec = dataclasses.replace(registry.get_market("ads"), name="temporary", description="mine", suites={})
    fairenvs.register_market(dataclasses.replace(spec, agents={"temporary-baseline": Baseline}))
    results = fairenvs.run(SUITE, ["temporary-baseline"], seeds=1, jobs=2)
    assert get_diagnostics(results) == [{"description": "mine"}]


def test_market_that_registers_on_import_is_registered_once_in_a_worker(module_name, tmp_path, isolated_registry):
    with (tmp_path / f"{module_name}.py").open("a") as source:
        source.write(f"""
import dataclasses
from fairenvs.envs.registry import get_market
agents = {{"counting": "{module_name}:Counting"}}
fairenvs.register_market(dataclasses.replace(get_market("ads"), name="temporary", agents=agents, suites={{}}))
""")
    importlib.import_module(module_name)
    assert get_diagnostics(fairenvs.run(SUITE, ["counting"], seeds=1, jobs=1))[0]["step_count"] == 100


def test_compiled_built_in_agents_share_processes():
    plan = make_plan(load_suite(SUITE), ["uniform", "blind"])
    assert [job.is_trusted for job in plan.jobs] == [True, True]


def test_user_agent_that_claims_a_built_in_module_is_not_trusted(isolated_registry):
    built_in = type(fairenvs.make_agent("blind"))
    agents = {"derived": type("Derived", (built_in,), {"__module__": built_in.__module__})}
    fairenvs.register_market(dataclasses.replace(registry.get_market("ads"), name="temporary", agents=agents))
    assert not is_trusted_agent(parse_agent_spec("derived"))


def test_debug_mode_runs_in_this_process_and_propagates_the_exception():
    class Broken(fairenvs.Agent):
        def act(self, observation, info):
            raise KeyError(os.getpid())

    with pytest.raises(KeyError, match=str(os.getpid())):
        fairenvs.run(SUITE, [Broken], debug=True)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"debug": True, "timeout": 1}, {"debug": True, "jobs": 2}])
def test_invalid_execution_options_are_rejected(options):
    with pytest.raises(fairenvs.InputError, match="timeout"):
        fairenvs.run(SUITE, ["uniform"], **options)


SCRIPT = f"""
import multiprocessing, threading
import fairenvs

ITEM = 17

class Fixed(fairenvs.Agent):
    def act(self, observation, info):
        return ITEM

def count_successes(agent):
    return int(fairenvs.run({SUITE}, [agent], jobs=2).runs["status"].eq("ok").sum())

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(count_successes, [Fixed]))
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(count_successes("uniform"))
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="the script forks")
def test_unguarded_script_runs_in_a_pool_and_beside_threads(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "always::DeprecationWarning", tmp_path / "script.py"]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (completed.stdout.split(), completed.stderr) == (["3", "3"], "")


def is_running(process_id):
    psutil = pytest.importorskip("psutil")
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def create_forking_agent(path):
    """Return an agent that writes its process id and that of a child that ignores SIGTERM to `path`, then hangs."""

    class Forking(fairenvs.Agent):
        def act(self, observation, info):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if child_id := os.fork():
                path.with_suffix(".tmp").write_text(f"{os.getpid()} {child_id}")
                path.with_suffix(".tmp").rename(path)
            time.sleep(100)
            os._exit(0)

    return Forking


def assert_processes_end(path):
    wait_until(lambda: not any(is_running(int(word)) for word in path.read_text().split()), timeout=20)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_timeout_ends_the_subprocesses_of_a_run(tmp_path, monkeypatch, start_method):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: start_method)
    results = fairenvs.run(SUITE, create_forking_agent(tmp_path / "ids"), seeds=1, jobs=1, timeout=2)
    assert results.errors[0]["message"] == "The run exceeded the timeout of 2 seconds."
    assert_processes_end(tmp_path / "ids")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
@pytest.mark.parametrize("use_cluster", [False, True])
def test_interrupt_ends_the_runs_and_their_subprocesses(tmp_path, use_cluster):
    class Waiting(fairenvs.Agent):
        def act(self, observation, info):
            while not (tmp_path / "ids").exists():
                time.sleep(0.02)
            return 0

    with contextlib.ExitStack() as stack:
        options = {"cluster": stack.enter_context(start_cluster())} if use_cluster else {"jobs": 2}
        with pytest.raises(KeyboardInterrupt):
            fairenvs.run(
                SUITE,
                [create_forking_agent(tmp_path / "ids"), Waiting],
                seeds=1,
                progress=interrupt_after_first_run,
                **options,
            )
        assert_processes_end(tmp_path / "ids")


def test_short_runs_of_one_agent_use_every_worker(tmp_path):
    class WaitingForPeer(fairenvs.Agent):
        def start(self, task, rng):
            (tmp_path / str(os.getpid())).touch()
            while len(list(tmp_path.iterdir())) < 2:
                time.sleep(0.02)

        def act(self, observation, info):
            return 0

    assert fairenvs.run(SUITE, WaitingForPeer, seeds=2, jobs=2, timeout=30).runs["status"].tolist() == ["ok", "ok"]


@pytest.mark.parametrize(("run_seconds", "expected"), [(60, [1] * 10), (0.3, [1, 3, 3, 3]), (0.001, [1, 9])])
def test_trusted_batches_are_divided_by_their_measured_duration(run_seconds, expected):
    batches = _BatchQueue(make_plan(load_suite(SUITE, seeds=10), "blind").jobs)
    taken = []
    while batch := batches.take_batch():
        taken.append([seed for job in batch for seed in job.seeds])
        batches.record_duration(batch, run_seconds * len(taken[-1]))
    assert [len(seeds) for seeds in taken] == expected
    assert [seed for seeds in taken for seed in seeds] == list(range(10))
