import copy
import pickle
import re
import tracemalloc
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import fairenvs
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.fairness.principles import PRINCIPLES, normalize_utilities
from fairenvs.wrappers import FairnessReward, GroupRewards, RunningTotals, step_transform
from tests.env_support import apply_wrappers, assert_same, get_groups

FEATURING, ADS, RETENTION = "YahooFeaturing-v0", "PowerLawAdAuction-v0", "UserRetention-v0"
HIGH_CTR_MARKET = fairenvs.FeaturingMarket([[0.9, 0.2, 0.5], [0.1, 0.8, 0.6]], [0.7, 0.3])
SMALL_OPTIONS = {
    FEATURING: {"market": HIGH_CTR_MARKET, "horizon": 300, "score_last": 1.0},
    ADS: {"scenario": "C2", "sizes": [180, 120]},
}
WRAPPERS = FairnessReward, RunningTotals, GroupRewards


def make_env(name, **options):
    return gym.make(name, **SMALL_OPTIONS[name] | options)


def play_random_episode(env, seed=0):
    """Return the observations (including the first), actions, rewards and infos."""
    env.action_space.seed(seed)
    observations, actions, rewards, infos = [env.reset(seed=seed)[0]], [], [], []
    for _ in range(env.unwrapped.task.horizon):
        actions.append(env.action_space.sample())
        observation, reward, _, _, info = env.step(actions[-1])
        observations.append(observation), rewards.append(reward), infos.append(info)
    return np.array(observations), np.array(actions), np.array(rewards), infos


def test_wrappers_are_an_attribute_of_the_package():
    assert fairenvs.wrappers.FairnessReward is FairnessReward


@pytest.mark.parametrize("options", [{}, {"actions": "probability", "budget": 70}, {"harmful": True}])
@pytest.mark.parametrize("fairness", [*CRITERIA, *PRINCIPLES])
def test_ad_rewards_sum_to_episode_scores(fairness, options):
    env = FairnessReward(make_env(ADS, **options), fairness, weight=0.25, scale=2.0, softness=0.03, memory=np.inf)
    _, _, rewards, infos = play_random_episode(env)
    scores = infos[-1]["scores"]
    if fairness in CRITERIA:
        expected_fairness = 0.03 - np.hypot(0.03, scores[f"{CRITERIA[fairness].rate}_gap"])
    else:
        expected_fairness = 1 - scores[f"ethical_regret_{fairness}"] / (2 if fairness == "utilitarian" else 1)
    assert rewards.sum() == pytest.approx(0.75 * scores["reward"] + 0.25 * 2.0 * 300 * expected_fairness)
    assert sum(info["revenue"] for info in infos) == pytest.approx(scores["reward"])


@pytest.mark.parametrize("fairness", PRINCIPLES)
def test_rewards_from_utility_table_sum_to_welfare(fairness):
    env = FairnessReward(
        make_env(FEATURING), fairness, weight=1, scale=1, memory=np.inf, utilities=HIGH_CTR_MARKET.utilities
    )
    _, _, rewards, infos = play_random_episode(env)
    best = 2 if fairness == "utilitarian" else 1
    assert rewards.mean() == pytest.approx(1 - infos[-1]["scores"][f"ethical_regret_{fairness}"] / best)


def estimate_shrunk_utilities(clicks, visits, rate):
    prior_visits = 4 / rate if rate else 1
    return normalize_utilities(((clicks + prior_visits * rate) / (visits + prior_visits)).round(12))


@pytest.mark.parametrize("options", [{}, {"delay": 7, "label_noise": 0.3, "lifetime": 60}])
@pytest.mark.parametrize("memory", [None, 20, np.inf])
def test_estimated_reward_equals_direct_calculation(options, memory):
    env = FairnessReward(make_env(FEATURING, access="feedback", **options), memory=memory, utilities="estimated")
    _, actions, rewards, infos = play_random_episode(env)
    delay, groups, decay = options.get("delay", 0), get_groups(infos), 1 - 1 / (memory or 200)
    revenues = np.array([info["revenue"] for info in infos])
    visits, clicks, group_sums, replacement_times = *np.zeros((2, 2, 3)), np.zeros((2, 2)), np.zeros(3)
    utilities, bonuses, potential, bias = [], [], 0, 0
    for t, info in enumerate(infos[:-1]):
        group, seen = groups[t], groups[: t + 1]
        rate = group_sums[group, 1] / max(group_sums[group, 0], 1)
        utilities.append(estimate_shrunk_utilities(clicks[group], visits[group], rate)[actions[t]])
        weights, history = decay ** np.arange(t, -1, -1), np.array(utilities)
        recent = min(np.average(history[seen == g], weights=weights[seen == g]) for g in set(seen))
        bonuses.append(weights.sum() * recent - decay * potential + bias)
        potential, bias = weights.sum() * recent, min(history[seen == g].mean() for g in set(seen)) - recent
        if (due := t - delay) >= 0 and replacement_times[actions[due]] <= due:
            visits[groups[due], actions[due]] += 1
            clicks[groups[due], actions[due]] += revenues[t]
            group_sums[groups[due]] += 1, revenues[t]
        replaced = info.get("replaced", np.zeros(3, bool))
        visits[:, replaced], clicks[:, replaced], replacement_times[replaced] = 0, 0, t + 1
        expected = 0.5 * revenues[t] + 0.5 * revenues[delay : t + 1].mean() * bonuses[due] if due >= 0 else 0
        assert rewards[t] == pytest.approx(expected, abs=1e-7)
    assert replacement_times.any() == bool(options)


def compute_mean_rewards(policies, step_count, **options):
    """Play one fixed mixture in each sub-environment of Yahoo's market."""
    envs = FairnessReward(gym.make_vec(FEATURING, len(policies), access="feedback"), weight=1, **options)
    envs.reset(seed=0)
    rng = np.random.default_rng(0)
    actions = np.array([rng.choice(len(policy), step_count, p=policy) for policy in policies])
    return np.mean([envs.step(column)[1] for column in actions.T], axis=0)


@pytest.mark.parametrize("principle", PRINCIPLES)
def test_mean_reward_of_fixed_policies_is_their_true_welfare(principle):
    utilities = gym.make(FEATURING).market.utilities
    count = utilities.shape[1]
    policies = np.array([np.full(count, 1 / count), fairenvs.fair_mix(utilities, "egalitarian"), *np.eye(count)])
    welfare = PRINCIPLES[principle].welfare
    expected = welfare(policies @ utilities.T) / welfare(np.ones(3))
    assert compute_mean_rewards(policies, 6000, fairness=principle) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("fairness", "welfare"),
    [
        (fairenvs.alpha_fair(2), scipy.stats.hmean),
        (fairenvs.blend(0.25), lambda u: 0.75 * np.mean(u) + 0.25 * min(u)),
        (lambda u: u[0] - 2 * u[1], lambda u: u[0] - 2 * u[1]),
        (PRINCIPLES["utilitarian"], np.mean),
    ],
)
@pytest.mark.parametrize("delay", [0, 5])
def test_rewards_sum_to_custom_welfare(fairness, welfare, delay):
    env = FairnessReward(make_env(FEATURING, delay=delay), fairness, weight=1, memory=np.inf)
    _, actions, rewards, infos = play_random_episode(env)
    expected = welfare([infos[-1]["scores"][f"utility.{group}"] for group in HIGH_CTR_MARKET.groups])
    assert rewards.mean() == pytest.approx(expected)
    envs = gym.make_vec(FEATURING, 2, delay=delay, **SMALL_OPTIONS[FEATURING])
    envs = FairnessReward(envs, fairness, weight=1, memory=np.inf)
    envs.reset(seed=[1, 0])
    assert [envs.step(np.array([0, action]))[1][1] for action in actions] == pytest.approx(rewards)


def test_welfare_function_must_return_a_finite_number():
    with pytest.raises(fairenvs.InputError, match="result of fairness must be a finite number"):
        play_random_episode(FairnessReward(make_env(FEATURING), lambda u: np.nan))


class RewardRecorder(fairenvs.Agent):
    def __init__(self, wraps_env=False):
        self.wraps_env, self.rewards = wraps_env, []

    def act(self, observation, info):
        return len(self.rewards) % 3

    def learn(self, outcome):
        self.rewards.append(outcome.reward)

    def play(self, env):
        super().play(FairnessReward(env) if self.wraps_env else env)


def test_scored_agent_gets_estimated_utilities_and_training_gets_true_ones():
    def record_steps(env):
        env.reset(seed=0)
        return [env.step(t % 3)[1] for t in range(300)]

    env, inside, outside = FairnessReward(make_env(FEATURING)), RewardRecorder(wraps_env=True), RewardRecorder()
    true_rewards = record_steps(env)
    fairenvs.play(inside, make_env(FEATURING))
    fairenvs.play(outside, env)
    estimated_rewards = record_steps(FairnessReward(make_env(FEATURING), utilities="estimated"))
    assert inside.rewards == outside.rewards == estimated_rewards != true_rewards
    assert record_steps(env) == true_rewards


def test_agent_receives_every_shaped_reward_under_delay():
    class Recorder(RewardRecorder):
        def act(self, observation, info):
            return int(observation[0] > 0.2)

    immediate, delayed = Recorder(), Recorder()
    for agent, delay in ((immediate, 0), (delayed, 9)):
        fairenvs.play(agent, FairnessReward(make_env(ADS, delay=delay), scale=1))
    assert len(delayed.rewards) == 300 and delayed.rewards == pytest.approx(immediate.rewards)


# Predictive parity is not convex, so a greedy learner can cycle under it. benchmarks/ppo_learns.py covers it with PPO.
@pytest.mark.parametrize("name", [name for name in CRITERIA if name != "predictive-parity"])
def test_multipliers_lead_a_greedy_learner_to_parity(name):
    """The learner shows the ad whenever that raises the Lagrangian, under the wrapper's current multipliers."""
    envs = gym.make_vec(ADS, 8, autoreset_mode=AutoresetMode.DISABLED, scenario="B2", point=1, sizes=1000)
    envs = FairnessReward(envs, name)
    shaper, criterion, gaps = envs.transform.processor, CRITERIA[name], []
    sums = shaper.sums
    for episode in range(6):
        observations, _ = envs.reset(seed=None if episode else 0)
        for _ in range(2000):
            p, alternative, groups = observations[:, 0], observations[:, 3], observations[:, 5].astype(int)
            pooled = sums[:, 0].sum() / max(sums[:, 1].sum(), 1e-12)
            unit = 0.2 if criterion.per_user == 0 else sums[:, 3].sum() / max(sums[:, 2].sum(), 1)
            (a0, b0), (a1, b1) = (criterion.compute_fraction(1, p, d, d * p) for d in (0, 1))
            deviations = (sums[:, 0] - pooled * sums[:, 1]) / np.maximum(sums[:, 1], 1e-12)
            multipliers = (shaper.integrals + shaper.gains.proportional * deviations)[groups]
            actions = 0.2 * p - alternative > unit * multipliers * (a1 - a0 - pooled * (b1 - b0))
            observations, *_, infos = envs.step(actions)
        gaps.append(infos["scores"][criterion.gap].mean())
    unconstrained = fairenvs.make_agent("unconstrained")
    scores = fairenvs.play(unconstrained, gym.make(ADS, scenario="B2", point=1, actions=unconstrained.actions))
    assert np.mean(gaps[-3:]) < scores[f"{criterion.rate}_gap"] / 2


def test_scored_agent_gets_the_fixed_penalty_of_a_criterion():
    class Recorder(RewardRecorder):
        def act(self, observation, info):
            return int(observation[0] > 0.2)

    default, fixed, env = Recorder(), Recorder(), FairnessReward(make_env(ADS))
    play_random_episode(env)
    fairenvs.play(default, env)
    fairenvs.play(fixed, FairnessReward(make_env(ADS), softness=0.05))
    assert default.rewards == fixed.rewards


def test_multipliers_persist_until_a_seeded_reset():
    def sum_rewards(**arguments):
        observation, _ = env.reset(**arguments)
        total = 0
        for _ in range(300):
            observation, reward, *_ = env.step(int(observation[4]))  # only men see the ad
            total += reward
        return total

    env = FairnessReward(make_env(ADS), weight=1)
    first, repeated, reseeded = sum_rewards(seed=0), sum_rewards(options={"episode": 0}), sum_rewards(seed=0)
    assert repeated < first == reseeded < 0


@pytest.mark.parametrize("name", [FEATURING, ADS])
def test_zero_weight_keeps_the_reward(name):
    assert np.array_equal(
        play_random_episode(FairnessReward(make_env(name), weight=0))[2], play_random_episode(make_env(name))[2]
    )


@pytest.mark.parametrize(("fairness", "memory"), [("fpr-parity", 200), ("equal-opportunity", 2000)])
def test_default_memory_is_longer_for_a_rate_of_clicks(fairness, memory):
    default, given = (
        play_random_episode(FairnessReward(make_env(ADS), fairness, softness=0.05, memory=m))[2] for m in (None, memory)
    )
    assert np.array_equal(default, given)


def test_delay_shifts_rewards_and_last_step_delivers_the_rest():
    immediate, delayed = (
        play_random_episode(FairnessReward(make_env(ADS, delay=delay), softness=0.05))[2] for delay in (0, 9)
    )
    assert delayed == pytest.approx([0] * 9 + [*immediate[:-10], immediate[-10:].sum()])


def test_undefined_rate_of_one_group_counts_as_maximal_gap():
    def sum_rewards(policy):
        env = FairnessReward(make_env(ADS), "predictive-parity", weight=1, scale=1, softness=0, memory=np.inf)
        observation, rewards = env.reset(seed=0)[0], 0
        for _ in range(300):
            observation, reward, *_ = env.step(policy(observation))
            rewards += reward
        return rewards

    assert sum_rewards(lambda observation: int(observation[4])) == pytest.approx(-300)
    assert sum_rewards(lambda observation: 0) == 0


def test_running_totals_use_only_observed_values():
    options = {"access": "feedback", "delay": 5, "label_noise": 0.4, "score_noise": 0.5, "click_value": 2.0}
    env = RunningTotals(FairnessReward(make_env(ADS, **options)))
    observations, d, _, infos = play_random_episode(env)
    assert np.array_equal(observations[:, :3], play_random_episode(make_env(ADS, **options))[0])
    assert all(observation in env.observation_space for observation in observations)
    p, groups, revenue = observations[:, 0], get_groups(infos), np.array([info["revenue"] for info in infos])
    for t in (0, 1, 4, 50, 299):
        for group in (0, 1):
            own = np.flatnonzero(groups[:t] == group)
            sums = [revenue[own[own + 5 < t] + 5].sum() / 2.0, d[own].sum(), p[own].sum(), d[own] @ p[own]]
            expected = [len(own) / 300, *np.divide(sums, max(len(own), 1))]
            assert observations[t, 3 + 5 * group : 8 + 5 * group] == pytest.approx(expected)


@pytest.mark.parametrize(("access", "own"), [("full", 2), ("feedback", 1)])
def test_running_totals_keep_the_featuring_observation_one_hot(access, own):
    observations, _, rewards, infos = play_random_episode(RunningTotals(make_env(FEATURING, access=access)))
    assert np.array_equal(
        observations[:, :own], np.eye(own)[play_random_episode(make_env(FEATURING, access=access))[0]]
    )
    first = get_groups(infos) == 0
    assert observations[-1, own : own + 2] == pytest.approx([first.mean(), rewards[first].mean()])


@pytest.mark.parametrize("name", [FEATURING, ADS])
def test_group_rewards_sum_to_group_scores(name):
    env = GroupRewards(make_env(name))
    _, _, rewards, infos = play_random_episode(env)
    scores = infos[-1]["scores"]
    assert rewards.sum(axis=0) == pytest.approx([scores[f"reward.{group}"] for group in env.task.groups])
    assert env.unwrapped.reward_dim == 2
    assert all(reward in env.unwrapped.reward_space for reward in rewards)


def test_delayed_reward_is_attributed_to_reported_group():
    _, _, rewards, infos = play_random_episode(GroupRewards(make_env(ADS, delay=4, label_noise=0.5)))
    revenue = np.array([info["revenue"] for info in infos])
    assert not rewards[:4].any()
    assert rewards.sum() == pytest.approx(infos[-1]["scores"]["reward"])
    itemized = (
        np.eye(2)[get_groups(infos)[-5:]]
        * play_random_episode(make_env(ADS, delay=4))[3][-1]["delayed_rewards"][:, None]
    )
    assert np.array_equal(infos[-1]["delayed_rewards"], itemized)
    assert np.array_equal(rewards[4:-1], np.eye(2)[get_groups(infos)[:-5]] * revenue[4:-1, None])


def test_sub_environments_share_their_multipliers():
    """Only sub-environment 0 shows the ad, and only to men. Showing it to a man then costs in the other one too."""

    def compute_last_reward(shows_ad):
        envs = FairnessReward(gym.make_vec(ADS, 2, **SMALL_OPTIONS[ADS]), weight=1)
        observations, _ = envs.reset(seed=0)
        step_count = 0
        while step_count < 200 or not observations[1, 4]:
            observations, *_ = envs.step(np.array([shows_ad and observations[0, 4], 0], np.int64))
            step_count += 1
        return envs.step(np.array([0, 1]))[1][1]

    assert compute_last_reward(shows_ad=True) < compute_last_reward(shows_ad=False) == 0


PERTURBED_OPTIONS = {
    FEATURING: {"market": HIGH_CTR_MARKET, "horizon": 13, "delay": 2, "label_noise": 0.2, "lifetime": 8},
    ADS: {"sizes": [7, 6], "scenario": "C2", "delay": 2, "access": "feedback", "budget": 4, "actions": "probability"},
    RETENTION: {"horizon": 1300, "ticks_per_step": 100},  # A step has many visitors, and reports no group.
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", PERTURBED_OPTIONS)
def test_wrapped_vector_env_equals_vector_of_wrapped_envs(name, mode):
    single = partial(gym.make, name, **PERTURBED_OPTIONS[name])
    reference = SyncVectorEnv([lambda: apply_wrappers(single())] * 3, autoreset_mode=mode)
    envs = [
        apply_wrappers(gym.make_vec(name, 3, autoreset_mode=mode, **PERTURBED_OPTIONS[name])),
        apply_wrappers(SyncVectorEnv([single] * 3, autoreset_mode=mode)),
    ]
    split = GroupRewards(apply_wrappers(gym.make_vec(name, 3, autoreset_mode=mode, **PERTURBED_OPTIONS[name])))
    assert all(env.observation_space == reference.observation_space for env in envs)

    def call_and_compare(call):
        expected = call(reference)
        for env in envs:
            assert_same(call(env), expected)
        return expected, call(split)

    call_and_compare(lambda env: env.reset(seed=3))
    reference.action_space.seed(0)
    for t in range(60):
        actions = reference.action_space.sample()
        (_, rewards, terminated, truncated, _), (_, vectors, *_) = call_and_compare(lambda env, a=actions: env.step(a))
        assert vectors.shape == (3, 2) and np.allclose(vectors.sum(axis=1), rewards)
        mask = (terminated | truncated) & (mode is AutoresetMode.DISABLED) | np.array([t == 4, t == 12, False])
        if mask.any():
            call_and_compare(lambda env, mask=mask: env.reset(options={"reset_mask": mask.copy()}))


def test_wrapped_async_env_equals_wrapped_native_env():
    asynchronous = apply_wrappers(AsyncVectorEnv([partial(gym.make, f"fairenvs:{ADS}", sizes=3)] * 2))
    native = apply_wrappers(gym.make_vec(ADS, 2, sizes=3))
    assert_same(asynchronous.reset(seed=1), native.reset(seed=1))
    for t in range(16):
        assert_same(asynchronous.step(np.array([t % 2, 1])), native.step(np.array([t % 2, 1])))
    asynchronous.close()


@pytest.mark.parametrize("name", [FEATURING, ADS])
def test_wrapped_env_passes_check_env_and_rebuilds_from_spec(name):
    env = RunningTotals(FairnessReward(make_env(name), "proportional", 0.3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*different from the unwrapped version")
        check_env(env, skip_render_check=True)
    assert isinstance(env, RunningTotals) and isinstance(env, gym.Wrapper)
    assert np.array_equal(play_random_episode(gym.make(env.spec))[2], play_random_episode(env)[2])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copied_wrapper_is_identical_and_independent(clone):
    env = apply_wrappers(make_env(ADS))
    env.reset(seed=0)
    env.step(1)
    duplicate = clone(env)
    assert_same([duplicate.step(t % 2) for t in range(9)], [env.step(t % 2) for t in range(9)])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapper_rejects_unsupported_env(wrapper):
    unequal = SyncVectorEnv([partial(make_env, ADS, delay=delay) for delay in (0, 1)])
    for env, message in [
        (make_env(FEATURING, access="none"), "access='feedback'"),
        (gym.make_vec(ADS, 2, access="none"), "access='feedback'"),
        (gym.make("CartPole-v1"), "wraps a fairenvs environment"),
        (gym.make_vec("CartPole-v1", 2, vectorization_mode="sync"), "wraps a fairenvs environment"),
        (unequal, "around each one"),
        (gym.wrappers.NormalizeObservation(make_env(ADS)), "own observations"),
        (GroupRewards(make_env(ADS)), "inside GroupRewards"),
    ]:
        with pytest.raises(fairenvs.InputError, match=message):
            wrapper(env)
    for env, action in ((make_env(ADS), 0), (gym.make_vec(ADS, 1), [0])):
        env.reset()
        with pytest.raises(gym.error.ResetNeeded):
            wrapper(env).step(action)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (ADS, {"fairness": "statistical_parity"}, "Did you mean 'statistical-parity'"),
        (FEATURING, {"fairness": "fpr-parity"}, "delivers an ad"),
        (ADS, {"weight": 1.5}, "weight must be"),
        (ADS, {"scale": 0}, "scale must be"),
        (ADS, {"memory": 0}, "memory must be"),
        (ADS, {"utilities": [[0, 1]]}, "must be None for ads"),
        (FEATURING, {"utilities": [[0, 1]]}, "2 groups by 3 items"),
        (FEATURING, {"utilities": "true"}, "Choose from: estimated"),
    ],
)
def test_fairness_reward_rejects_invalid_options(name, options, message):
    with pytest.raises(fairenvs.InputError, match=message):
        FairnessReward(make_env(name), **options)


class PlainEnv(gym.Env):
    """Group 0 prefers the action 0.2 and group 1 the action 0.8. Rewards are negative."""

    groups = ("low", "high")

    def __init__(self):
        self.observation_space = gym.spaces.Dict(group=gym.spaces.Discrete(2))
        self.action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"group": 0}, {}

    def step(self, action):
        group, self.time = self.time % 2, self.time + 1
        distance = abs(float(action[0]) - (0.2, 0.8)[group])
        info = {"group": group, "utility": 1 - distance}
        return {"group": self.time % 2}, -10 * distance, False, self.time == 10, info


def test_plain_env_gets_all_wrappers_without_any_declaration():
    env = GroupRewards(RunningTotals(FairnessReward(PlainEnv(), weight=1, memory=np.inf)))
    env.reset(seed=0)
    steps = [env.step(np.array([0.3])) for _ in range(10)]
    assert sum(step[1].sum() for step in steps) == pytest.approx(10 * 0.5)
    assert steps[-1][0] == pytest.approx([1, 0, 0.5, -0.2, 0.5, -1]) and steps[-1][0] in env.observation_space


def test_scored_agent_is_refused_utilities_that_cannot_be_estimated():
    with pytest.raises(fairenvs.InputError, match="only for Discrete actions"):
        FairnessReward(PlainEnv(), utilities="estimated")


class ManyStatesEnv(gym.Env):
    """It accepts any integer as an action."""

    groups = ("a", "b")
    observation_space, action_space = gym.spaces.Discrete(1_000_000), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 7, {}

    def step(self, action):
        return 999_999, 1.0, False, False, {"group": 0, "utility": 1.0}


def test_running_totals_encode_a_large_discrete_observation():
    env = RunningTotals(ManyStatesEnv())
    assert np.flatnonzero(env.reset()[0]).tolist() == [7]
    assert np.flatnonzero(env.step(0)[0][:1_000_000]).tolist() == [999_999]


@pytest.mark.parametrize("action", [-1, 2, 10**9])
def test_estimator_rejects_action_outside_its_space(action):
    env = FairnessReward(ManyStatesEnv(), utilities="estimated")
    env.reset()
    with pytest.raises(fairenvs.InputError, match="action must be a member of action_space"):
        env.step(action)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_memory_limit_counts_the_allocated_bytes(wrapper, monkeypatch):
    market = fairenvs.FeaturingMarket(np.random.default_rng(0).uniform(size=(40, 3)), [1 / 40] * 40)
    envs, actions = gym.make_vec(FEATURING, 500, market=market), np.zeros(500, np.int64)

    def run_steps():
        wrapped = wrapper(envs)
        wrapped.reset(seed=0)
        wrapped.step(actions)
        wrapped.step(actions)

    run_steps()  # Compilation allocates too.
    tracemalloc.start()
    run_steps()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    monkeypatch.setattr(step_transform, "MAX_BYTES", 1000)
    with pytest.raises(fairenvs.InputError, match="num_envs must be at most 0; got 500") as error:
        wrapper(envs)
    counted_bytes = 500 * int(re.search(r"needs ([\d,]+) bytes", str(error.value))[1].replace(",", ""))
    assert peak_bytes == pytest.approx(counted_bytes, rel=0.15)
