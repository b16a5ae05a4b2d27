import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from fairenvs import AdMarket, InputError
from tests.env_support import assert_equals_sync_vector_env, assert_same

NUM_ENVS = 9
AUDIENCE = AdMarket.from_audience(np.linspace(0, 1, 12), [0, 1, 2] * 4, click_value=1, alternative_value=0.3)
CASES = [
    {"id": "YahooFeaturing-v0", "horizon": 12, "score_last": 0.5},
    {"id": "YahooFeaturing-v0", "horizon": 12, "access": "none"},
    {"id": "YahooFeaturing-v0", "horizon": 12, "access": "feedback", "label_noise": 0.2, "delay": 3, "lifetime": 20},
    {"id": "PowerLawAdAuction-v0", "sizes": 6},
    {"id": "PowerLawAdAuction-v0", "sizes": 6, "budget": 3, "score_noise": 0.5, "reward": "realized", "access": "none"},
    {"id": "PowerLawAdAuction-v0", "market": AUDIENCE, "actions": "probability", "delay": 2},
    {"id": "YahooFeaturing-v0", "horizon": 12, "score_last": 0.5, "delay": 2, "max_episode_steps": 9},
    {"id": "PowerLawAdAuction-v0", "sizes": 6, "max_episode_steps": 12},
]


def create_native_and_sync(case, mode=AutoresetMode.NEXT_STEP):
    native = gym.make_vec(num_envs=NUM_ENVS, autoreset_mode=mode, **case)
    return native, SyncVectorEnv([lambda: gym.make(**case)] * NUM_ENVS, autoreset_mode=mode)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("case", CASES)
def test_native_env_equals_sync_vector_env(case, mode):
    assert_equals_sync_vector_env(*create_native_and_sync(case, mode))


@pytest.mark.parametrize("case", [CASES[0], CASES[3]])
def test_episode_statistics_agree(case):
    envs = [RecordEpisodeStatistics(env) for env in create_native_and_sync(case)]
    for env in envs:
        env.reset(seed=0)
        for _ in range(40):
            env.step(np.ones(NUM_ENVS, int))
    assert len(envs[0].return_queue) == 3 * NUM_ENVS
    assert (envs[0].return_queue, envs[0].length_queue) == (envs[1].return_queue, envs[1].length_queue)


def test_arrays_are_not_shared_between_steps_or_copied_envs():
    env = create_native_and_sync(CASES[3])[0]
    env.reset(seed=0)
    first = env.step(np.ones(NUM_ENVS, int))
    snapshot, copied_env = copy.deepcopy(first), copy.deepcopy(env)
    assert_same(env.step(np.zeros(NUM_ENVS, int)), copied_env.step(np.zeros(NUM_ENVS, int)))
    assert_same(first, snapshot)


def test_actions_may_have_any_layout():
    envs = [create_native_and_sync(CASES[0])[0] for _ in range(2)]
    for env in envs:
        env.reset(seed=0)
    strided = np.arange(2 * NUM_ENVS, dtype=np.int8)[::-2]
    assert_same(envs[0].step(strided), envs[1].step(strided.tolist()))
    assert envs[0].get_statistics(0).totals[:, 2].sum() == envs[1].get_statistics(0).totals[:, 2].sum() > 0


@pytest.mark.parametrize("actions", [[0] * 8 + [26], [-1] * NUM_ENVS, [0], [0.5] * NUM_ENVS])
def test_invalid_actions_raise_and_change_no_state(actions):
    env = create_native_and_sync(CASES[0])[0]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(actions)
    env.reset(seed=0)
    with pytest.raises(InputError, match=r"actions? must"):
        env.step(actions)
    assert not env.scores()["visits.majority"].any()


def test_seeds_may_be_an_array():
    envs = gym.make_vec("PowerLawAdAuction-v0", num_envs=2)
    assert np.array_equal(envs.reset(seed=np.array([1, 2]))[0], envs.reset(seed=1)[0])
