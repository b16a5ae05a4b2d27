"""Assertions and helpers that the tests of all environments share."""

import numpy as np
from gymnasium.vector import AutoresetMode

from fairenvs.wrappers import FairnessReward, RunningTotals


def get_groups(infos):
    return np.array([info["group"] for info in infos])


def apply_wrappers(env):
    return RunningTotals(FairnessReward(env, softness=0.05))  # a fixed penalty, since multipliers would be shared


def assert_same(actual, expected):
    """Compare nested step results, including their dtypes and shapes."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, tuple | list) or getattr(expected, "dtype", None) == np.dtype(object):
        for actual_member, expected_member in zip(actual, expected, strict=True):
            assert_same(actual_member, expected_member)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_equals_sync_vector_env(native, sync, step_count=60):
    """Compare the two vector environments under random actions and partial resets."""
    mode, num_envs = sync.metadata["autoreset_mode"], sync.num_envs
    assert native.metadata["autoreset_mode"] is mode
    assert (native.observation_space, native.action_space) == (sync.observation_space, sync.action_space)
    assert_same(native.reset(seed=5), sync.reset(seed=5))
    native.action_space.seed(0)
    rng = np.random.default_rng(0)
    for step in range(step_count):
        actions = native.action_space.sample()
        expected = sync.step(actions)
        assert_same(native.step(actions), expected)
        mask = (rng.random(num_envs) < 0.03) | ((expected[2] | expected[3]) & (mode is AutoresetMode.DISABLED))
        if mask.any():
            seed = [None, 100, [None, *range(num_envs - 1)]][step % 3]
            assert_same(*(env.reset(seed=seed, options={"reset_mask": mask.copy()}) for env in (native, sync)))
    assert [native.get_statistics(i) for i in range(num_envs)] == [env.unwrapped.statistics for env in sync.envs]
