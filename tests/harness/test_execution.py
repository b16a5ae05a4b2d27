import functools
import json

import gymnasium as gym
import numpy as np
import pytest

import fairenvs
from fairenvs.core.validation import validate_bool
from fairenvs.harness.execution.runs import run_batch
from fairenvs.harness.plan import make_plan
from fairenvs.harness.suite import load_suite


class ConstantEnv(gym.Env):
    groups = ("a", "b")
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return 0, {}

    def step(self, action):
        return 0, float(self.seed), True, False, {"group": 0, "utility": 0.5}


class FirstAction(fairenvs.Agent):
    def act(self, observation, info):
        return 0


def run_in_process(agent, **market):
    return fairenvs.run({"seeds": 1, "markets": [market or {"env": ConstantEnv}]}, agent, debug=True)


def test_run_whose_env_fails_to_close_has_no_scores():
    class UnclosableEnv(ConstantEnv):
        seed = None

        def close(self):
            if self.seed == 1:
                raise OSError("disconnected")

    plan = make_plan(load_suite({"seeds": 3, "markets": [{"env": UnclosableEnv, "horizon": 1}]}), FirstAction)
    (result,) = run_batch(plan.jobs)
    assert result.statuses == ["ok", "failed", "ok"]
    assert result.scores[:, result.score_names.index("reward")].tolist() == [0, 2]


@pytest.mark.parametrize("method", ["start", "play"])
def test_input_error_of_fairenvs_has_a_traceback_once_the_episode_has_started(method):
    raise_input_error = functools.partial(validate_bool, name="task") if method == "play" else validate_bool
    agent_class = type("Invalid", (FirstAction,), {method: staticmethod(raise_input_error)})
    (result,) = run_batch(make_plan(load_suite({"seeds": 1, "markets": [{"env": ConstantEnv}]}), agent_class).jobs)
    assert result.problems[0]["message"].startswith("InputError")
    assert ("validation.py" in result.problems[0]["traceback"]) == (method == "play")


def test_declaration_can_be_a_property():
    class Configurable(FirstAction):
        @property
        def access(self):
            return "none"

    assert run_in_process(Configurable).agents["Configurable"].declaration.access == "none"


def test_diagnostics_can_hold_numpy_values():
    class Diagnosing(FirstAction):
        def diagnose(self, market):
            return {"weights": np.array([0.25, 0.75]), "converged": np.True_}

    diagnostics = run_in_process(Diagnosing).runs["diagnostics"][0]
    assert diagnostics == json.dumps({"weights": [0.25, 0.75], "converged": True})


def test_episode_that_a_wrapper_ends_is_scored():
    class StopEarly(gym.Wrapper):
        def step(self, action):
            observation, reward, terminated, _, info = self.env.step(action)
            return observation, reward, terminated, self.unwrapped.time == 20, info

    runs = run_in_process(FirstAction, market="yahoo", horizon=100, wrappers=[StopEarly]).runs
    assert runs.filter(like="visits.").sum(axis=1).tolist() == [20]
