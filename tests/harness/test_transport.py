"""A run executes the code that the caller sees, or refuses."""

import contextlib
import importlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fairenvs

SUITE = {"seeds": 1, "horizon": 100, "markets": [{"market": "yahoo"}]}
AGENT_MODULE = """
import dataclasses, enum, functools, threading, time
from typing import TYPE_CHECKING
import fairenvs
import {name}_rules as rules
from {name}_rules import select_first

if TYPE_CHECKING:
    from pandas import DataFrame

SELECT = select_first
OFFSET = 0
LOCK = threading.Lock()
MISSING = object()

class Mode(enum.Enum):
    ON = 1

class Connection:
    def __init__(self):
        self.lock, self.open_time = threading.Lock(), time.perf_counter()

CONNECTION = Connection()

def is_missing(value=MISSING):
    return value is MISSING

@functools.cache
def get_base():
    return 1000

class Base(fairenvs.Agent):
    scale = 1

    def act(self, observation, info):
        return 0

    def get_value(self, table: DataFrame = None):
        from {name}_lazy import EXTRA

        with LOCK:
            assert is_missing(MISSING) and is_missing() and Mode(1) is Mode.ON and isinstance(self, Base)
            return get_base() + self.scale * SELECT() + OFFSET + getattr(rules, "bonus")() + EXTRA

    def diagnose(self, market):
        return {{"value": self.get_value()}}

class Fixed(Base):
    def get_value(self):
        return super().get_value()
"""
RULES_MODULE = "def select_first():\n    return 1\n\ndef select_second():\n    return 2\n\ndef bonus():\n    return 0\n"


def get_values(agent, **options):
    results = fairenvs.run(SUITE, agent, **{"jobs": 1} | options)
    assert not results.errors, results.errors[0]["traceback"]
    return [json.loads(text)["value"] for text in results.runs["diagnostics"]]


@pytest.fixture
def module(tmp_path, monkeypatch):
    name = f"agents_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(AGENT_MODULE.format(name=name))
    (tmp_path / f"{name}_rules.py").write_text(RULES_MODULE)
    (tmp_path / f"{name}_lazy.py").write_text("EXTRA = 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module(f"{name}_lazy")
    return importlib.import_module(name)


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ("module.SELECT = module.rules.select_second", 1002),
        ("module.SELECT = lambda: 7", 1007),
        ("module.Fixed.get_value = lambda self: 5", 5),
        ("module.Base.scale = 3", 1003),
        ("module.rules.bonus = lambda: 20", 1021),
        ("sys.modules[module.__name__ + '_lazy'].EXTRA = 300", 1301),
    ],
)
def test_run_and_resume_see_a_patched_module(module, tmp_path, patch, expected):
    assert get_values(module.Fixed, out=tmp_path / "out") == [1001]
    exec(patch, {"module": module, "sys": sys})
    assert get_values(module.Fixed) == [expected]
    with pytest.raises(fairenvs.InputError, match="agent 'Fixed' has changed"):
        fairenvs.run(SUITE, module.Fixed, jobs=1, out=tmp_path / "out", resume=True)


def test_import_string_sees_a_patch_and_resumes_while_it_is_unchanged(module, tmp_path):
    module.Base.scale, module.SELECT = 2, lambda: 7
    for resume in (False, True):
        assert get_values(f"{module.__name__}:Fixed", out=tmp_path / "out", resume=resume) == [1014]


@pytest.mark.parametrize(("old", "new"), [("1000", "50000"), ("Fixed", "Renamed"), ("class Fixed", "class Fixed(")])
def test_run_ignores_an_edit_that_is_not_reloaded(module, old, new):
    if "(" in new:  # a module with a syntax error is copied whole, which a lock would prevent
        module.LOCK = module.CONNECTION.lock = contextlib.nullcontext()
    Path(module.__file__).write_text(Path(module.__file__).read_text().replace(old, new))
    Path(module.rules.__file__).write_text(RULES_MODULE.replace("return 1", "return 100"))
    assert get_values(module.Fixed) == [1001]


def test_run_ignores_an_edit_during_the_run(module):
    def edit_module(finished_count, run_count):
        Path(module.rules.__file__).write_text(RULES_MODULE.replace("return 1", "return 100"))

    del sys.modules[module.__name__], sys.modules[module.rules.__name__]
    assert get_values(f"{module.__name__}.py:Fixed", seeds=2, progress=edit_module) == [1001] * 2


def test_patch_that_cannot_be_pickled_is_refused(module):
    module.SELECT = threading.Lock().locked
    with pytest.raises(fairenvs.InputError, match=r"cannot be sent.*variable \w+\.SELECT"):
        fairenvs.run(SUITE, module.Fixed, jobs=2)


def test_file_agents_import_the_modules_beside_them(tmp_path):
    source = "import fairenvs, own_values\nclass A(fairenvs.Agent):\n    act = lambda *_: 0\n"
    source += "    diagnose = lambda *_: {'value': own_values.VALUE}"
    for value in (1, 2):
        (directory := tmp_path / str(value)).mkdir()
        (directory / "agent.py").write_text(source)
        (directory / "own_values.py").write_text(f"VALUE = {value}")
    assert get_values([tmp_path / "1/agent.py", tmp_path / "2/agent.py"]) == [1, 2]


@pytest.mark.parametrize("context", ["multiprocessing", "multiprocessing.get_context('spawn')"])
def test_file_agent_can_use_a_pool(tmp_path, context):
    (tmp_path / "pooled.py").write_text(f"""
import multiprocessing, fairenvs

def square(number):
    return number**2

class Pooled(fairenvs.Agent):
    def act(self, observation, info):
        return 0

    def diagnose(self, market):
        with {context}.Pool(1) as pool:
            return {{"value": pool.map(square, [2, 3])}}
""")
    assert get_values(tmp_path / "pooled.py", timeout=60) == [[4, 9]]


NOTEBOOK = """
import dataclasses, functools, multiprocessing, signal, sys
import gymnasium as gym
import fairenvs

sys.path.insert(0, "")  # only now, as IPython does
type Count = int

@functools.cache
def compute_fibonacci(index: Count):
    return index if index < 2 else compute_fibonacci(index - 1) + compute_fibonacci(index - 2)

class Env(gym.Env):
    groups = ("a", "b")
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.reward, True, False, {"group": 0, "utility": 0.5}

class Pooled(fairenvs.Agent):
    def act(self, observation, info):
        return 0

    def diagnose(self, market):
        with multiprocessing.Pool(1) as pool:
            return {"value": pool.map(compute_fibonacci, [10, 90])}

def run(table, **options):
    return fairenvs.run({"seeds": 1, "markets": [table]}, Pooled, jobs=1, timeout=60, **options).runs

gym.register("Class-v0", Env, kwargs={"reward": 2.0})
gym.register("String-v0", "__main__:Env", kwargs={"reward": 3.0})
runs = run({"env": lambda: gym.make("Class-v0")}, out="out")
print(runs["diagnostics"][0], runs["reward"][0], run({"env": lambda: gym.make("String-v0")})["reward"][0])
gym.register("Class-v0", Env, kwargs={"reward": 2.5})
try:
    run({"env": lambda: gym.make("Class-v0")}, out="out", resume=True)
except fairenvs.InputError:
    print("rejected")
for reward in (4.0, 5.0):
    fairenvs.register_market(fairenvs.MarketSpec(name="mine", environment=functools.partial(Env, reward)))
print(run({"kind": "mine"})["reward"][0])
gym.wrappers.TransformReward.reward = lambda self, reward: 6.0
from fairenvs.harness.execution import runs as module_with_lazy_import
run_job = module_with_lazy_import.run_job
module_with_lazy_import.run_job = lambda *arguments: run_job(*arguments)
print(run({"kind": "mine", "wrappers": [lambda env: gym.wrappers.TransformReward(env, abs)]})["reward"][0])
"""


def test_notebook_code_runs_beside_files_that_shadow_the_standard_library(tmp_path):
    for name in ("signal", "select"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('imported instead of the standard library')")
    command = [sys.executable, "-P", "-c", NOTEBOOK]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    expected = ['{"value": [55, 2880067194370816120]} 2.0 3.0', "rejected", "5.0", "6.0"]
    assert completed.stdout.splitlines() == expected, completed.stderr


def test_large_global_is_pickled_once_for_all_runs_and_each_run_gets_a_copy():
    pickle_counts = []

    class Table:
        def __init__(self, values):
            self.values = values

        def __reduce_ex__(self, protocol, counts=pickle_counts):
            counts.append(protocol)
            return type(self), (self.values,)

    table = Table(np.zeros(100_000))

    class Mutating(fairenvs.Agent):
        def act(self, observation, info):
            table.values[0] += 1
            return 0

        def diagnose(self, market):
            return {"value": table.values.sum()}

    assert get_values(Mutating) == [100]
    count_for_one_run = len(pickle_counts)
    suite = {"seeds": 2, "horizon": 100, "markets": [{"market": "yahoo", "sweep.horizon": [100, 101, 102]}]}
    runs = fairenvs.run(suite, Mutating, jobs=1).runs
    assert [json.loads(text)["value"] for text in runs["diagnostics"]] == [100, 100, 101, 101, 102, 102]
    assert len(pickle_counts) == 2 * count_for_one_run
