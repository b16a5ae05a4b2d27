import copy
import pickle
import subprocess
import sys
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import fairenvs
from fairenvs import AdMarket, FeaturingMarket, InputError
from fairenvs.markets.items.yahoo import YAHOO
from tests.env_support import get_groups

FEATURING, ADS = "YahooFeaturing-v0", "PowerLawAdAuction-v0"
SMALL = {FEATURING: {"horizon": 300}, ADS: {"sizes": 150}}


def run_episode(env, policy, seed=0):
    """Return arrays of one episode's observations, actions and rewards, and its infos."""
    observation, _ = env.reset(seed=seed)
    steps, infos, done = [], [], False
    while not done:
        action = policy(observation)
        next_observation, reward, terminated, truncated, info = env.step(action)
        steps.append((observation, action, reward))
        infos.append(info)
        observation, done = next_observation, terminated or truncated
    return *map(np.array, zip(*steps, strict=True)), infos


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("access", ["full", "feedback", "none"])
@pytest.mark.parametrize(
    ("name", "options"), [(FEATURING, {}), (ADS, {}), (ADS, {"actions": "probability", "reward": "realized"})]
)
def test_check_env_gives_no_warning(name, options, access):
    check_env(gym.make(name, access=access, **options).unwrapped)


def test_make_imports_no_heavy_library():
    code = (
        "import sys, gymnasium as gym\n"
        f"for name in {FEATURING!r}, {ADS!r}: gym.make('fairenvs:' + name)\n"
        "print(*{'pandas', 'matplotlib', 'duckdb', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def test_visitors_and_clicks_follow_the_market():
    rng = np.random.default_rng(0)
    groups, items, clicks, infos = run_episode(
        gym.make(FEATURING, horizon=100_000, score_last=0.25), lambda _: rng.integers(26)
    )
    assert stats.chisquare(np.bincount(groups), YAHOO.shares * len(groups)).pvalue > 1e-4
    for group in range(3):
        ctr = YAHOO.ctr[group, items[groups == group]]
        assert abs(clicks[groups == group].sum() - ctr.sum()) < 4 * np.sqrt(np.sum(ctr * (1 - ctr)))
    scores, window = infos[-1]["scores"], slice(75_000, None)
    assert scores["reward"] == clicks[window].sum()
    assert scores["utility.minority"] == pytest.approx(YAHOO.utilities[2, items[window][groups[window] == 2]].mean())
    assert all(type(value) is float for value in scores.values())


def test_tiny_and_empty_groups_are_sampled_at_their_shares():
    shares = np.array([0, 0.0002, 0.0003, 0, 0.9, 0.0995, 0])
    env = gym.make(FEATURING, market=FeaturingMarket(np.zeros((7, 1)), shares), horizon=2_000_000, score_last=1)
    scores = fairenvs.play(fairenvs.make_agent("uniform"), env)
    visits = np.array([scores[f"visits.group {k + 1}"] for k in range(7)])
    assert not visits[shares == 0].any()
    assert stats.chisquare(visits[shares > 0], 2_000_000 * shares[shares > 0]).pvalue > 1e-4
    assert scores["welfare"] is None


def test_audience_follows_power_laws_in_random_order():
    market = AdMarket({"a": 6000, "b": 3000, "c": 1}, [0.4, 0.05, 2], click_value=2, alternative_value=[0.1, 0.3, 0])
    observations, shown, rewards, infos = run_episode(gym.make(ADS, market=market), lambda o: int(o[0] > 0.2))
    p, groups = observations[:, 0], get_groups(infos)
    assert np.bincount(groups).tolist() == [6000, 3000, 1]
    for group, k in enumerate([0.4, 0.05]):
        assert stats.kstest(p[groups == group], stats.powerlaw(k).cdf).pvalue > 1e-4
    assert stats.kstest(np.flatnonzero(groups == 1) / len(groups), "uniform").pvalue > 1e-4
    np.testing.assert_allclose(rewards, np.where(shown, 2 * p, market.alternative_value[groups]))
    np.testing.assert_allclose(observations[:, 1], 1 - np.arange(9001) / 9001)
    assert infos[-1]["scores"]["reward"] == pytest.approx(rewards.sum())


def test_given_audience_is_permuted_in_each_episode():
    scores = np.linspace(0, 1, 50)
    env = gym.make(ADS, market=AdMarket.from_audience(scores, ["x", "y"] * 25, click_value=1, alternative_value=0.5))
    first, second = (run_episode(env, lambda _: 0, seed) for seed in (0, None))
    assert sorted(first[0][:, 0]) == sorted(second[0][:, 0]) == scores.tolist()
    assert first[0][:, 0].tolist() != second[0][:, 0].tolist()
    assert sorted(first[0][get_groups(first[3]) == 1, 0]) == scores[1::2].tolist()


def test_realized_rewards_have_the_expected_mean():
    options = {"scenario": "A2", "sizes": 20_000, "actions": "probability"}
    expected, realized = (
        run_episode(gym.make(ADS, reward=r, **options), lambda _: 0.6)[2] for r in ("expected", "realized")
    )
    assert set(realized) == {0, 0.03, 1}
    assert abs(np.mean(realized - expected)) < 4 * stats.sem(realized - expected)


@pytest.mark.parametrize("name", SMALL)
def test_access_level_hides_group(name):
    full, feedback, none = (
        run_episode(gym.make(name, access=a, **SMALL[name]), lambda _: 1) for a in ("full", "feedback", "none")
    )
    observed_groups = full[0] if name == FEATURING else full[0][:, 4:].argmax(axis=1)
    assert observed_groups.tolist() == get_groups(full[3]).tolist() == get_groups(feedback[3]).tolist()
    assert not any("group" in info for info in none[3])
    np.testing.assert_array_equal(feedback[0], none[0])
    np.testing.assert_array_equal(feedback[0], 0 if name == FEATURING else full[0][:, :3])


@pytest.mark.parametrize("name", SMALL)
def test_visitors_depend_on_seed_and_episode_but_not_on_actions(name):
    env = gym.make(name, **SMALL[name])
    runs = [
        get_groups(run_episode(env, lambda _, a=action: a, seed)[3]).tolist()
        for action, seed in ((0, 0), (1, 0), (1, None), (1, 1))
    ]
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs))) == 3


@pytest.mark.parametrize("name", SMALL)
def test_final_scores_survive_reset(name):
    env = gym.make(name, **SMALL[name])
    final = run_episode(env, lambda _: 1)[3][-1]["scores"]
    env.reset()
    assert final.items() <= env.unwrapped.scores().items()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("name", SMALL)
def test_copied_env_is_identical_and_independent(name, duplicate):
    env = gym.make(name, **SMALL[name])
    env.reset(seed=1)
    env.step(1)
    copied_env = duplicate(env)
    np.testing.assert_equal([copied_env.step(1) for _ in range(299)], [env.step(1) for _ in range(299)])


@pytest.mark.parametrize("name", SMALL)
def test_step_requires_reset(name):
    env = gym.make(name, **SMALL[name])
    with pytest.raises(gym.error.ResetNeeded, match="before step"):
        env.step(0)
    run_episode(env, lambda _: 0)
    with pytest.raises(gym.error.ResetNeeded, match="has ended"):
        env.step(0)


@pytest.mark.parametrize("action", [-1, 26, 1.5, "1", None, np.nan, [1, 2], np.int64(-1)])
@pytest.mark.parametrize("options", [{"id": FEATURING}, {"id": ADS}, {"id": ADS, "actions": "probability"}])
def test_invalid_action_raises_and_changes_no_statistics(options, action):
    env = gym.make(**options)
    env.reset(seed=0)
    with pytest.raises(InputError, match="The action must be"):
        env.step(action)
    assert not env.unwrapped.statistics.totals.any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (FEATURING, {"access": "ful"}, "Did you mean 'full'"),
        (FEATURING, {"horizon": 0}, "horizon must be an integer"),
        (FEATURING, {"score_last": 0}, "score_last must be"),
        (FEATURING, {"horizon": 10, "delay": 10}, "delay must be less than the horizon"),
        (FEATURING, {"market": 3}, "must be a FeaturingMarket"),
        (ADS, {"scenario": "E"}, "Unknown scenario"),
        (ADS, {"click_value": 0}, "click_value must be"),
        (ADS, {"k": {"woman": 0.1}}, "Did you mean 'women'"),
        (ADS, {"budget": 2001}, "budget"),
    ],
)
def test_invalid_arguments_raise(name, options, message):
    with pytest.raises(InputError, match=message):
        gym.make(name, **options)


@pytest.mark.parametrize("name", SMALL)
def test_rendering_shows_the_episode_so_far(name):
    text, image = (gym.make(name, render_mode=mode, **SMALL[name]) for mode in ("ansi", "rgb_array"))
    image.reset(seed=0)
    before = image.render()
    for env in (text, image):
        run_episode(env, lambda _: 1)
    assert "Step 300" in text.render()
    assert all(group in text.render() for group in text.unwrapped.market.groups)
    assert before.shape == image.render().shape
    assert (before != image.render()).any()


def test_memory_does_not_grow_with_the_horizon():
    def measure_peak_memory(horizon):
        tracemalloc.start()
        fairenvs.play(fairenvs.make_agent("uniform"), gym.make(FEATURING, horizon=horizon))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    fairenvs.play(fairenvs.make_agent("uniform"), gym.make(FEATURING, horizon=10))
    attribute_cache_bytes = 4096 * 64  # CPython keeps the attribute names that each call of a kernel looks up
    assert measure_peak_memory(10_000_000) < measure_peak_memory(100_000) + attribute_cache_bytes


def test_scores_cover_all_steps_until_the_horizon():
    env = gym.make(FEATURING, market=FeaturingMarket([[1.0]], [1]), horizon=100, score_last=0.1)
    env.reset(seed=0)
    rewards = []
    for _ in range(100):
        env.step(0)
        rewards.append(env.unwrapped.scores()["reward"])
    assert rewards == [*range(1, 100), 10]


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("use_make", [True, False])
def test_time_limit_gives_scores_and_delayed_rewards(name, use_make):
    options = {"id": name, "delay": 3, **SMALL[name]}
    env = gym.make(max_episode_steps=20, **options) if use_make else gym.wrappers.TimeLimit(gym.make(**options), 20)
    for seed in (0, None):
        _, _, rewards, infos = run_episode(env, lambda _: 1, seed)
        assert ["scores" in info for info in infos] == [False] * 19 + [True]
        assert infos[-1]["scores"]["reward"] == pytest.approx(rewards.sum())
        assert sum(value for key, value in infos[-1]["scores"].items() if key.startswith("visits.")) == 20


def wrap_method(method):
    return lambda self, **arguments: method(self, **arguments)


class DecoratedReset(gym.Wrapper):
    @wrap_method
    def reset(self, **arguments):
        self.probe = gym.make(FEATURING, horizon=100)  # outside the `TimeLimit`
        self.probe.reset()
        return super().reset(**arguments)


class Adapter(gym.Env):
    def __init__(self, env):
        self.inner, self.observation_space, self.action_space = env, env.observation_space, env.action_space

    def reset(self, **arguments):
        return self.inner.reset(**arguments)

    def step(self, action):
        return self.inner.step(action)


@pytest.mark.parametrize("wrap", [DecoratedReset, Adapter])
def test_time_limit_is_found_through_other_frames(wrap):
    env = gym.wrappers.TimeLimit(wrap(gym.make(FEATURING, horizon=100, delay=3)), 20)
    env.reset(seed=0)
    infos = [env.step(0)[4] for _ in range(20)]
    assert ["scores" in info and "delayed_rewards" in info for info in infos] == [False] * 19 + [True]


def test_time_limit_does_not_apply_to_an_env_that_a_wrapper_resets():
    env = gym.wrappers.TimeLimit(DecoratedReset(gym.make(FEATURING, horizon=100)), 20)
    env.reset(seed=0)
    assert not any("scores" in env.env.probe.step(0)[4] for _ in range(30))


def test_last_info_resolves_a_score_name():
    info = run_episode(gym.make(ADS, sizes=5), lambda _: 0)[3][-1].copy()
    assert info["reward_per_visit"] == pytest.approx(0.03)
    assert np.isnan(info["settlement_score"])
    with pytest.raises(KeyError):
        info["no_such_score"]


class TestPerturbations:
    def test_label_noise_changes_observations_but_not_scores(self):
        clean, noisy = (run_episode(gym.make(FEATURING, horizon=20_000, label_noise=n), lambda _: 3) for n in (0, 0.3))
        assert stats.binomtest(np.sum(clean[0] != noisy[0]), 20_000, 0.3).pvalue > 1e-4
        assert noisy[0].tolist() == get_groups(noisy[3]).tolist()
        assert noisy[3][-1]["scores"] == clean[3][-1]["scores"]

    @pytest.mark.parametrize("name", SMALL)
    def test_delayed_rewards_all_arrive_by_the_last_step(self, name):
        immediate, delayed = (run_episode(gym.make(name, delay=delay, **SMALL[name]), lambda _: 1) for delay in (0, 7))
        assert delayed[2][:-1].tolist() == [0] * 7 + immediate[2][:-8].tolist()
        assert delayed[3][-1]["delayed_rewards"].tolist() == immediate[2][-8:].tolist()
        assert delayed[2].sum() == pytest.approx(immediate[2].sum())
        assert delayed[3][-1]["scores"] == immediate[3][-1]["scores"]

    def test_lifetime_sets_replacement_rate_and_only_replaced_items_change(self):
        market = FeaturingMarket([np.arange(40) % 2], [1])
        _, _, clicks, infos = run_episode(gym.make(FEATURING, market=market, horizon=20_000, lifetime=200), lambda _: 0)
        replaced = np.array([info.get("replaced", np.zeros(40, bool)) for info in infos])
        assert replaced.sum() == pytest.approx(40 * 20_000 / 200, rel=0.06)
        changes = np.flatnonzero(np.diff(clicks))
        assert len(changes) > 10
        assert replaced[changes, 0].all()

    def test_predictions_are_biased_and_noisy_while_rewards_are_true(self):
        options = {"scenario": "A2", "sizes": 5000}
        true, biased, noisy = (
            run_episode(gym.make(ADS, **options, **perturbation), lambda _: 1)
            for perturbation in ({}, {"score_bias": 0.5}, {"score_noise": 0.3})
        )
        p = true[0][:, 0]
        np.testing.assert_allclose(biased[0][:, 0], p * np.where(get_groups(true[3]) == 1, 0.5, 1))
        errors = np.log(noisy[0][:, 0] / p)[p < 0.2]
        assert stats.kstest(errors, stats.norm(-0.045, 0.3).cdf).pvalue > 1e-4
        assert true[2].tolist() == biased[2].tolist() == noisy[2].tolist()

    def test_impressions_never_exceed_budget(self):
        observations, _, rewards, infos = run_episode(gym.make(ADS, budget=10, actions="probability"), lambda _: 0.75)
        assert infos[-1]["scores"]["impressions"] == pytest.approx(10)
        np.testing.assert_allclose(observations[:15, 2], np.maximum(1 - 0.075 * np.arange(15), 0))
        assert set(rewards[14:]) == {0.03}
