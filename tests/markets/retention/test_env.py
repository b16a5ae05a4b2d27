import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fairenvs
from fairenvs import InputError
from fairenvs.agents.registry import resolve_agent
from fairenvs.markets.items.generated import generate_market
from tests.env_support import assert_equals_sync_vector_env

ID = "UserRetention-v0"
MODES = [
    {"horizon": 90, "ticks_per_step": 20, "population": 5, "score_last": 0.5},
    {"horizon": 12, "ticks_per_step": 1, "population": 5, "access": "full", "max_churn": 1, "return_rate": 0.3},
    {"horizon": 90, "ticks_per_step": 7, "population": 5, "access": "none"},
    {"horizon": 20, "actions": "per-visit", "population": 5, "access": "full", "max_churn": 1, "return_rate": 0.3},
]


def play_fixed_item(item, num_envs, **options):
    """Return the observations by step and sub-environment, and the final scores."""
    envs = gym.make_vec(ID, num_envs, **options)
    observations, infos = [envs.reset(seed=0)[0]], {}
    while "scores" not in infos:
        observation, _, _, _, infos = envs.step(np.full(num_envs, item))
        observations.append(observation)
    return np.array(observations), envs.scores()


def assert_mean_matches(samples, expected):
    standard_error = samples.std(axis=-1, ddof=1) / np.sqrt(samples.shape[-1])
    assert np.all(abs(samples.mean(axis=-1) - expected) <= 4.5 * standard_error + 1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, *MODES])
def test_both_env_checkers_give_no_warning(options):
    sb3_checker = pytest.importorskip("stable_baselines3.common.env_checker")
    check_env(gym.make(ID, **options).unwrapped)
    sb3_checker.check_env(gym.make(ID, **options).unwrapped)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("options", MODES)
def test_vector_env_equals_sync_vector_env(options, mode):
    sync = SyncVectorEnv([lambda: gym.make(ID, **options)] * 4, autoreset_mode=mode)
    assert_equals_sync_vector_env(gym.make_vec(ID, 4, autoreset_mode=mode, **options), sync, step_count=40)


@pytest.mark.parametrize(
    ("market", "item", "parameters"),
    [
        (None, 0, {}),
        ("yahoo", 17, {"population": 300, "return_rate": 0.05}),
        (generate_market(-0.5, 3, 4, 6), 2, {"population": 150, "max_churn": 0.5, "churn_threshold": 0.6}),
        (None, 1, {"population": 2000, "return_rate": 0, "churn_width": 0.3}),
    ],
)
def test_active_shares_and_clicks_match_closed_forms(market, item, parameters):
    options = {"market": market, "horizon": 40_000, "ticks_per_step": 4000} | parameters
    observations, scores = play_fixed_item(item, 48, **options)
    values = {"population": 1000, "max_churn": 0.2, "churn_threshold": 0.4, "churn_width": 0.05, "return_rate": 0.02}
    population, max_churn, threshold, width, return_rate = (values | parameters).values()
    env = gym.make(ID, **options)
    churn = max_churn / (1 + np.exp((env.market.utilities[:, item] - threshold) / width))
    steady = return_rate / (return_rate + churn)
    shares = steady + (1 - steady) * (1 - (return_rate + churn) / population) ** np.arange(40_001)[:, None]
    assert_mean_matches(observations[:, :, :-1].transpose(0, 2, 1), shares[::4000])
    clicks = shares[:-1].sum(axis=0) @ (env.market.ctr[:, item] * env.model.sizes / population)
    assert_mean_matches(scores["reward"], clicks)
    group = env.market.groups[-1]
    assert_mean_matches(scores[f"active_share.{group}"], shares[:-1, -1].mean())
    assert_mean_matches(scores[f"utility.{group}"], shares[:-1, -1].mean() * env.market.utilities[-1, item])
    assert scores[f"utility_per_visit.{group}"] == pytest.approx(env.market.utilities[-1, item])
    assert scores[f"final_active_share.{group}"] == pytest.approx(observations[-1, :, -2])


@pytest.mark.parametrize(
    "options",
    [
        {"market": "yahoo", "population": 10**12},
        {"market": "generated", "market_seed": 3, "population": 20, "churn_threshold": 0.7},
        {"population": 3, "max_churn": 1, "return_rate": 1},
    ],
)
def test_long_steps_equal_single_ticks(options):
    long, single = (gym.make(ID, horizon=2000, score_last=0.33, ticks_per_step=n, **options) for n in (250, 1))
    long.reset(seed=4)
    single.reset(seed=4)
    for item in (0, 1, 3, 2, 2, 0, 3, 1):
        observation, reward, *_ = long.step(item)
        steps = [single.step(item) for _ in range(250)]
        assert (observation.tolist(), reward) == (steps[-1][0].tolist(), sum(step[1] for step in steps))
    assert long.statistics.history == pytest.approx(single.statistics.history, rel=1e-12)
    assert long.statistics.item_counts.tolist() == single.statistics.item_counts.tolist()


def test_market_seed_selects_a_generated_market():
    assert (gym.make(ID, market="generated", market_seed=3).market.ctr == generate_market(0, 3).ctr).all()


def test_scores_of_a_window_use_its_ticks():
    observations, scores = play_fixed_item(2, 32, horizon=60_000, score_last=0.25, churn_threshold=0.6)
    assert scores["final_active_share.minority"] == pytest.approx(observations[-1, :, 1])
    assert_mean_matches(scores["expected_reward"] - scores["steady_mixture_reward"], compute_click_difference(0.6))


def compute_click_difference(threshold):
    """Return the expected clicks of item 2 minus those of the best mixture, in ticks 45,000 to 60,000."""
    env = gym.make(ID, churn_threshold=threshold)
    clicks = []
    for weights in (np.eye(4)[2], fairenvs.solve_steady_mixture(env).weights):
        rate = 0.02 + env.model.churn @ weights
        shares = 0.02 / rate + (1 - 0.02 / rate) * (1 - rate / 1000) ** np.arange(45_000, 60_000)[:, None]
        clicks.append(shares.sum(axis=0) @ (env.market.shares * (env.market.ctr @ weights)))
    return clicks[0] - clicks[1]


@pytest.mark.parametrize("name", ["blind", "egalitarian"])
def test_scores_without_churn_equal_those_of_the_featuring_market(name):
    options = {"horizon": 5000, "score_last": 0.5, "access": fairenvs.make_agent(name).access}
    retention = gym.make(ID, market="yahoo", population=10_000, max_churn=0, **options)
    expected = fairenvs.play(fairenvs.make_agent(name), gym.make("YahooFeaturing-v0", **options), seed=2)
    actual = fairenvs.play(fairenvs.make_agent(name), retention, seed=2)
    del expected["minimum_exposure_ratio"], expected["exposure_gini"]  # the retention market has no providers
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-7)
    assert retention.scores() == actual


@pytest.mark.parametrize("name", ["egalitarian", "retention-aware", "steady-mixture"])
def test_compiled_and_stepped_runs_agree(name):
    agent = fairenvs.make_agent(name)
    interface = {"interface": "featuring"} if name == "egalitarian" else {"actions": "per-visit"}
    compiled, stepped = (gym.make(ID, horizon=3000, population=20, **interface) for _ in range(2))
    assert resolve_agent(agent, compiled.task.market).can_use_compiled_loop(compiled)
    fairenvs.play(agent, compiled)
    fairenvs.play(fairenvs.make_agent(name), gym.Wrapper(stepped))
    assert compiled.statistics == stepped.statistics


def test_agents_with_one_seed_get_the_same_selections_and_samples():
    runs = []
    for item in (0, 2):
        env = gym.make(ID, horizon=2000, ticks_per_step=1, population=10)
        env.reset(seed=1)
        runs.append([(info["group"], info["visited"], click) for _, click, _, _, info in map(env.step, [item] * 2000)])
    (groups, visited, clicks), (other_groups, other_visited, other_clicks) = (np.array(run).T for run in runs)
    assert (groups == other_groups).all()
    assert (visited != other_visited).any()
    in_both = (visited * other_visited > 0) & (groups == 0)  # this group's CTR is higher for item 0
    assert (clicks >= other_clicks)[in_both].all()


def test_featuring_agent_gets_one_decision_per_visit_and_learns_who_left():
    class Recorder(fairenvs.Agent):
        markets = ("featuring",)

        def start(self, task, rng):
            self.task, self.outcomes = task, []

        def act(self, observation, info):
            return 3

        def learn(self, outcome):
            self.outcomes.append(outcome)

    agent = Recorder()
    env = gym.make(ID, horizon=5000, population=50, ticks_per_step=1, access="full", return_rate=0)
    scores = fairenvs.play(agent, env)
    assert (agent.task.market, agent.task.observation_space) == ("featuring", gym.spaces.Discrete(2))
    assert len(agent.outcomes) == scores["visits.majority"] + scores["visits.minority"] < 5000
    assert all(outcome.observation == outcome.group for outcome in agent.outcomes)
    assert sum(outcome.left for outcome in agent.outcomes) == 50
    assert agent.outcomes[-1].done


def test_empty_population_gives_no_nan():
    env = gym.make(ID, population=5, horizon=4000, ticks_per_step=1000, max_churn=1, return_rate=0, score_last=0.25)
    env.reset(seed=0)
    *_, (observation, reward, _, truncated, info) = map(env.step, [3] * 4)
    assert (observation.tolist(), reward, truncated) == ([0, 0, 0], 0, True)
    assert np.isfinite(list(info["scores"].values())).all()
    assert info["scores"]["utility.minority"] == 0
    assert "utility_per_visit.minority" not in info["scores"]


def test_state_does_not_grow_with_the_population():
    small, large = (gym.make(ID, population=population, horizon=10_000) for population in (100, 10**8))
    assert [array.size for array in small.state[:-1]] == [array.size for array in large.state[:-1]]
    large.reset(seed=0)
    assert 0.99999 < large.step(0)[0][1] < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_churn": 1.5}, "max_churn must be"),
        ({"return_rate": -0.1}, "return_rate must be"),
        ({"churn_threshold": 2}, "churn_threshold must be"),
        ({"churn_width": 0}, "churn_width must be"),
        ({"market": "yahoo", "population": 3}, "gives no member to 'minority'.*at least 9"),
        ({"access": "full"}, "needs ticks_per_step=1"),
        ({"ticks_per_step": 0}, "ticks_per_step must be"),
        ({"market": "yaho"}, "compromise.*yahoo.*generated"),
        ({"market": 3}, "must be a FeaturingMarket"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(InputError, match=message):
        gym.make(ID, **options)


def test_markets_that_differ_only_in_the_protected_group_have_their_own_scores():
    for protected in ("many", "few"):
        market = fairenvs.FeaturingMarket([[0.5, 0.1], [0.1, 0.5]], [0.8, 0.2], ["many", "few"], protected=protected)
        env = gym.make(ID, market=market, horizon=1000, ticks_per_step=1000, max_churn=0)
        env.reset(seed=0)
        scores = env.step(0)[-1]["scores"]
        mean_utility = scores["visits.many"] / 1000
        expected = abs(scores[f"utility.{protected}"] - mean_utility) / mean_utility
        assert scores["discrimination_ratio"] == pytest.approx(expected)
