import copy
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fairenvs
from fairenvs.compiled import MarketVectorEnv, define_dynamics, register_environment
from tests.env_support import assert_equals_sync_vector_env
from tests.envs.stock_market import OfferAgent, StockDynamics, StockEnv


def test_step_spans_ticks_without_action_and_episode_ends_early():
    env = StockEnv(score_last=1)
    env.reset(seed=0)
    steps = [env.step([1, 1]) for _ in range(4)]
    assert [step[0].item() for step in steps] == [0.75, 0.5, 0.25, 0]
    assert [step[1] for step in steps] == [1, 1.5, 1, 1]
    assert [step[2:4] for step in steps] == [(False, False)] * 3 + [(True, False)]
    assert (steps[-1][4]["scores"]["reward"], steps[-1][4]["amount"], env.time) == (4.5, 1, 5)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_vector_env_equals_sync_vector_env(mode):
    assert_equals_sync_vector_env(
        MarketVectorEnv(StockEnv(), 5, mode), SyncVectorEnv([StockEnv] * 5, autoreset_mode=mode)
    )


def test_compiled_and_stepped_runs_agree_with_early_termination():
    compiled, stepped = StockEnv(2000), gym.Wrapper(StockEnv(2000))
    for env in (compiled, stepped):
        fairenvs.play(OfferAgent(), env, seed=1)
    assert compiled.statistics == stepped.unwrapped.statistics
    assert compiled.time < 2000
    np.testing.assert_array_equal(compiled.statistics.history[-1], compiled.statistics.totals)


@pytest.mark.parametrize("action", [[0.5, 2], [np.nan, 0], [0.5], "ab", [[1], 1]])
def test_invalid_vector_action_raises(action):
    env = StockEnv()
    env.reset(seed=0)
    with pytest.raises(fairenvs.InputError, match="The action must be in Box"):
        env.step(action)


def test_copied_env_is_identical_and_independent():
    env = StockEnv()
    env.reset(seed=0)
    env.step([0.1, 0.2])
    copied_env = copy.deepcopy(env)
    np.testing.assert_equal([copied_env.step([0.1, 0.2]) for _ in range(7)], [env.step([0.1, 0.2]) for _ in range(7)])


def test_vector_env_rejects_transposed_actions():
    env = MarketVectorEnv(StockEnv(), 3)
    env.reset(seed=0)
    with pytest.raises(fairenvs.InputError, match=r"shape \(2, 3\)"):
        env.step(np.zeros((2, 3)))


def test_subclass_keeps_inherited_optional_methods():
    @define_dynamics
    class ExtendedDynamics(StockDynamics):
        def is_valid_action(self, action):
            return True

    for name in ("reset_market", "requires_action", "transition_without_action", "get_policy_input"):
        assert getattr(ExtendedDynamics, name) is vars(StockDynamics)[name]


def test_missing_required_members_are_named():
    with pytest.raises(fairenvs.InputError, match="Empty lacks config, sample_visitor, load_visitor"):
        define_dynamics(NamedTuple("Empty", []))


def test_registered_class_gets_a_native_vector_env(monkeypatch):
    monkeypatch.setattr(gym.envs.registration, "registry", {})
    monkeypatch.setattr("fairenvs.envs.registry._environment_descriptions", {})
    register_environment("Stock-v0", StockEnv)
    assert isinstance(gym.make_vec("Stock-v0", 2, horizon=20), MarketVectorEnv)


@pytest.mark.filterwarnings("error")
def test_registering_a_class_again_does_not_warn(monkeypatch):
    monkeypatch.setitem(gym.registry, "Stock-v0", gym.envs.registration.EnvSpec("Stock-v0", StockEnv))
    monkeypatch.setattr("fairenvs.envs.registry._environment_descriptions", {})
    redefined = type("StockEnv", (StockEnv,), {})
    register_environment("Stock-v0", redefined)
    assert gym.spec("Stock-v0").entry_point is redefined
