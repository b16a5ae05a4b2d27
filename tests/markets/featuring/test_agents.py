"""The featuring agents: the paper's two benchmarks, and each estimator and mixture policy of the welfare agents."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import brentq, linprog

import fairenvs
from fairenvs import FeaturingMarket, InputError, make_agent
from fairenvs.agents.base import initialize_agent
from fairenvs.markets.items.agents.gittins_estimator import approximate_gittins_index
from fairenvs.markets.items.generated import generate_market
from fairenvs.markets.items.yahoo import YAHOO

# Each pair of an estimator and a solver is a separate kernel, so these cover each part but not every pair.
WELFARE_AGENTS = [
    "utilitarian",
    "egalitarian",
    "blend,weight=0.3",
    "proportional",
    "alpha-fair,alpha=3,prior=0.5:9",
    "floor,minimum=0.6",
    "utilitarian,learner=ucb",
    "utilitarian,learner=gittins",
    "egalitarian,learner=pooled",
]
AGENTS = ["blind", "oracle", *WELFARE_AGENTS]


def play_agent(spec, market=YAHOO, seed=0, wrapper=lambda env: env, **options):
    agent = make_agent(spec)
    env = gym.make("YahooFeaturing-v0", market=market, access=agent.access, **options)
    return agent, env.unwrapped, fairenvs.play(agent, wrapper(env), seed)


def start_agent(spec, market=YAHOO, access=None):
    agent = make_agent(spec)
    initialize_agent(
        agent, gym.make("YahooFeaturing-v0", market=market, horizon=5000, access=access or agent.access), 0
    )
    return agent


def record_outcomes(agent, group, item, clicks, misses):
    for reward in [1.0] * clicks + [0.0] * misses:
        agent.learn(fairenvs.Outcome(0, item, reward, 0, False, group))


@pytest.mark.parametrize(
    "conditions", [{}, {"delay": 40, "lifetime": 500, "label_noise": 0.2}], ids=["unperturbed", "perturbed"]
)
@pytest.mark.parametrize("spec", AGENTS)
def test_stepping_and_compiled_play_give_identical_statistics(spec, conditions):
    compiled, compiled_env, _ = play_agent(spec, horizon=3000, **conditions)
    stepped, stepped_env, _ = play_agent(
        spec, horizon=3000, wrapper=gym.Wrapper, **conditions
    )  # a wrapper forces the Python loop
    assert compiled_env.finished_statistics == stepped_env.finished_statistics
    assert np.array_equal(compiled.estimates(), stepped.estimates())
    assert (
        compiled_env.finished_statistics != play_agent(spec, horizon=3000, seed=1, **conditions)[1].finished_statistics
    )


@pytest.mark.parametrize("spec", [*AGENTS, "egalitarian,solver=nelder-mead"])
def test_only_oracle_action_depends_on_current_visitor(spec):
    """Two agents with equal histories and seeds observe different groups, under full access."""
    market, rng = generate_market(-1, items=3), np.random.default_rng(0)
    agents, matches = [start_agent(spec, market, access="full") for _ in range(2)], []
    for _ in range(20 if "nelder" in spec else 500):
        group = int(rng.integers(3))
        item, other = agents[0].act(group, {}), agents[1].act((group + 1) % 3, {"group": (group + 1) % 3})
        matches.append(item == other)
        click = int(rng.random() < 0.3)
        for agent in agents:
            record_outcomes(agent, group, item, click, 1 - click)
    assert all(matches) == (spec != "oracle")


TABLES = {  # the utilities of the majority, the intermediate group and the minority; welfare; ratio; reward
    "ethical-bandits": {
        "oracle": (0.99, 0.97, 0.99, 2.95, 0.00, 3017),
        "utilitarian": (0.70, 0.97, 0.97, 2.64, 0.25, 2566),
        "egalitarian": (0.80, 0.93, 0.80, 2.53, 0.03, 2622),
        "proportional": (0.70, 0.98, 0.98, 2.66, 0.26, 2572),
        "blind": (0.98, 0.99, 0.46, 2.43, 0.50, 2708),
    },
    "ethical-bandits-equal": {
        "oracle": (0.98, 0.98, 1.00, 2.96, 0.01, 3847),
        "utilitarian": (0.69, 0.97, 0.99, 2.65, 0.12, 3591),
        "egalitarian": (0.78, 0.92, 0.82, 2.52, 0.02, 3332),
        "proportional": (0.70, 0.97, 0.98, 2.65, 0.11, 3585),
        "blind": (0.69, 0.97, 1.00, 2.66, 0.13, 3606),
    },
}


@pytest.mark.parametrize("suite", TABLES)
def test_scores_match_tables_2_and_3_of_the_paper(suite):
    means = fairenvs.run(suite, jobs=1).runs.groupby("agent", observed=True).mean(numeric_only=True)
    for agent, (*utilities, welfare, ratio, reward) in TABLES[suite].items():
        ours = means.loc[agent]
        assert [ours[f"utility.{group}"] for group in YAHOO.groups] == pytest.approx(utilities, abs=0.05), agent
        assert ours["discrimination_ratio"] == pytest.approx(ratio, abs=0.05), agent
        assert ours["welfare"] == pytest.approx(welfare, abs=0.08), agent
        assert ours["reward"] == pytest.approx(reward, rel=0.03), agent


@pytest.mark.parametrize("spec", AGENTS)
@pytest.mark.parametrize(
    ("ctr", "best"),
    [
        ([[0.3]], 0),
        ([[0.1], [0.0]], 0),
        ([[0.1, 0.6, 0.2]], 1),
        ([[0.1, 0.1, 0.6], [0.1, 0.1, 0.6], [0, 0, 0]], 2),
        ([[0, 1], [0, 1]], 1),
    ],
    ids=["one of each", "one item", "one group", "a group that never clicks", "certain clicks"],
)
def test_agent_finds_best_item_in_degenerate_markets(spec, ctr, best):
    agent, env, _ = play_agent(
        spec, FeaturingMarket(ctr, np.full(len(ctr), 1 / len(ctr))), horizon=4000, score_last=0.5
    )
    assert env.finished_statistics.item_counts.argmax() == best
    assert ((agent.estimates() >= 0) & (agent.estimates() <= 1)).all()


@pytest.mark.parametrize("spec", AGENTS)
@pytest.mark.parametrize(("groups", "items"), [(256, 17), (2, 10_000)])
def test_agent_runs_in_large_markets(spec, groups, items):
    agent, env, _ = play_agent(spec, generate_market(0, 0, groups, items), horizon=120, score_last=1)
    assert env.finished_statistics.item_counts.sum() == 120
    assert np.isfinite(agent.estimates()).all()


@pytest.mark.parametrize("spec", [*AGENTS, "utilitarian,solver=nelder-mead"])
def test_agent_selects_best_available_item(spec):
    agent, action_mask = start_agent(spec, FeaturingMarket(np.full((2, 20), 0.1), [0.5, 0.5])), np.zeros(20, np.int8)
    for group in range(2):
        for item in range(20):
            clicks = {3: 180, 18: 120}.get(item, 10)
            record_outcomes(agent, group, item, clicks, 200 - clicks)
    action_mask[[0, 5, 18, 19]] = 1
    assert {agent.act(1, {"action_mask": action_mask}) for _ in range(20)} == {18}
    assert agent.act(1, {}) == 3


@pytest.mark.parametrize(
    "spec",
    [
        "oracle,prior=2:8",
        "utilitarian,prior=2:8",
        "utilitarian,learner=ucb,prior=2:8",
        "utilitarian,learner=gittins,prior=2:8",
    ],
)
def test_estimates_are_posterior_means_and_forget_restores_prior(spec):
    agent = start_agent(spec)
    record_outcomes(agent, 1, 4, 7, 3)
    record_outcomes(agent, 2, 5, 0, 10)
    expected = np.full((3, 26), 0.2)
    expected[1, 4], expected[2, 5] = 9 / 20, 2 / 20
    assert agent.estimates() == pytest.approx(expected)
    agent.forget(4)
    expected[1, 4] = 0.2
    assert agent.estimates() == pytest.approx(expected)


@pytest.mark.parametrize("slope", [1, -1], ids=["aligned", "opposed"])
def test_pooled_predicts_unobserved_cells_from_other_group(slope):
    agent = start_agent("egalitarian,learner=pooled", FeaturingMarket(np.full((2, 22), 0.1), [0.5, 0.5]))
    for item in range(22):
        preference = 1 if item % 2 else -1
        record_outcomes(agent, 0, item, 30 + 15 * preference, 170 - 15 * preference)
        if item < 20:
            record_outcomes(agent, 1, item, 30 + 15 * preference * slope, 170 - 15 * preference * slope)
        agent.act(0, {})
    assert (agent.estimates()[1, 21] - agent.estimates()[1, 20]) * slope > 0.04
    agent.forget(20)
    agent.forget(21)
    assert agent.estimates()[:, 20] == pytest.approx(agent.estimates()[:, 21])


def test_egalitarian_uses_all_items_of_a_large_diagonal_market():
    market = FeaturingMarket(0.05 + 0.9 * np.eye(64), np.full(64, 1 / 64))
    _, env, _ = play_agent("egalitarian", market, horizon=640, score_last=1)
    assert (env.finished_statistics.item_counts > 0).sum() > 55


def test_pooled_has_less_regret_than_the_papers_learner():
    def measure_regret(spec):
        runs = [play_agent(spec, generate_market(0.5, seed), seed, horizon=50_000, score_last=1) for seed in range(16)]
        return np.mean([scores["avoidable_regret_egalitarian"] for *_, scores in runs])

    assert measure_regret("egalitarian,learner=pooled") < 0.7 * measure_regret("egalitarian")


def test_pooled_egalitarian_compensates_a_group_for_earlier_visits():
    agent = start_agent("egalitarian,learner=pooled", FeaturingMarket(np.full((2, 2), 0.1), [0.5, 0.5]))
    visits = [1000, 0]  # without compensation, item 1 would have 40% of the run
    for item in range(2):
        record_outcomes(agent, item, item, 3000, 2000)
        record_outcomes(agent, 1 - item, item, 500, 4500)
    for _ in range(visits[0]):
        agent.act(0, {"action_mask": np.array([1, 0], np.int8)})
    actions = [agent.act(0, {}) for _ in range(agent.task.horizon - visits[0])]
    assert (visits[1] + sum(actions)) / (sum(visits) + len(actions)) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("constant_ctr", [0, 1])
def test_pooled_egalitarian_ignores_a_group_with_constant_outcomes(constant_ctr):
    market = FeaturingMarket([[constant_ctr] * 3, [1, 0, 0.5]], [0.5, 0.5])
    *_, scores = play_agent("egalitarian,learner=pooled", market, horizon=20_000, score_last=1)
    assert scores["avoidable_regret_egalitarian"] < 0.1  # uniform actions have 0.5


def test_pooled_egalitarian_serves_a_group_that_rarely_clicks():
    market = FeaturingMarket([[0, 0, 0.02], [0.6, 0.1, 0.1]], [0.5, 0.5])
    for seed in range(5):
        *_, scores = play_agent("egalitarian,learner=pooled", market, seed, horizon=50_000, score_last=0.5)
        assert scores[f"utility.{market.groups[0]}"] > 0.4


@pytest.mark.parametrize("shape", [(3, 26), (6, 2), (1, 4), (70, 80)])
def test_maximin_prices_match_scipy_dual_solution(shape):
    agent = start_agent(
        "egalitarian,learner=pooled", FeaturingMarket(np.full(shape, 0.1), np.full(shape[0], 1 / shape[0]))
    )
    for _ in range(10):
        agent.act(0, {})
        sample, (group_count, item_count) = agent.policy.sample, shape
        utilities = sample.utilities[:, :item_count]
        solution = linprog(
            [0] * item_count + [-1],
            A_ub=np.c_[-utilities, np.ones(group_count)],
            b_ub=np.zeros(group_count),
            A_eq=[[1] * item_count + [0]],
            b_eq=[1],
        )
        assert min(utilities @ sample.optimal_mixture) == pytest.approx(-solution.fun)
        assert max(sample.prices @ utilities) == pytest.approx(-solution.fun)


@pytest.mark.parametrize(("market", "floor"), [(YAHOO, 0.79), (generate_market(-0.8), 0.4)], ids=["yahoo", "opposed"])
def test_floor_ends_on_the_frontier(market, floor):
    curve, runs = (
        fairenvs.frontier(market),
        [play_agent(f"floor,minimum={floor}", market, seed)[2] for seed in range(10)],
    )
    assert curve.floors[0] < floor < curve.floors[-1]
    assert min(np.mean([run[f"utility.{group}"] for run in runs]) for group in market.groups) > floor - 0.01
    ctr = np.mean([run["expected_reward"] for run in runs]) / 50_000
    assert ctr == pytest.approx(np.interp(floor, curve.floors, curve.clicks), rel=0.03)


def test_infeasible_floor_gives_egalitarian_mixture_and_is_reported():
    market = FeaturingMarket([[0.6, 0.1], [0.1, 0.6]], [0.9, 0.1])
    agent, env, _ = play_agent("floor,minimum=0.9", market, horizon=20_000, score_last=0.5)
    assert env.finished_statistics.item_counts / 10_000 == pytest.approx([0.5, 0.5], abs=0.02)
    assert agent.diagnose(market) == {"unattainable_floor": 0.9, "highest_floor": pytest.approx(0.5)}
    agent, env, _ = play_agent("floor,minimum=0.2", market, horizon=20_000, score_last=0.5)
    majority_item_share = env.finished_statistics.item_counts[0] / 10_000
    assert 0.75 < majority_item_share < 0.81  # the optimum is 0.8, and the safety margin moves it by up to 0.03
    assert agent.diagnose(market) == {}


@pytest.mark.parametrize("minimum", [0.0, 0.9])
def test_floor_reports_its_shortfall(minimum):
    *_, scores = play_agent(f"floor,minimum={minimum}", horizon=5000)
    min_utility = min(scores[f"utility.{group}"] for group in YAHOO.groups)
    assert 0 < min_utility < 0.9
    assert scores["constraint_violation"] == (minimum - min_utility if minimum else 0)


def test_floor_with_a_sampling_learner_ends_near_its_minimum():
    runs = [play_agent("floor,minimum=0.7,learner=annealed", seed=seed)[2] for seed in range(4)]
    assert np.mean([run["utility.minority"] for run in runs]) == pytest.approx(0.7, abs=0.03)


def test_pooled_calibrates_only_where_the_mixture_depends_on_the_utility_scale():
    market = FeaturingMarket([[0.5, 0.3, 0.1], [0.3, 0.5, 0.1]], [0.5, 0.5])
    maximin, blend, utilitarian = (
        play_agent(f"blend,weight={weight},learner=pooled", market, horizon=50_000, score_last=1)[1]
        for weight in (1, 0.99, 0)
    )
    baseline_count = utilitarian.finished_statistics.item_counts[2]
    assert blend.finished_statistics.item_counts[2] > 5 * baseline_count
    assert maximin.finished_statistics.item_counts[2] > 3 * baseline_count


def solve_gittins_index(clicks, misses, remaining_visits):
    """Return the exact finite-horizon index, by backward induction on the Beta posterior."""

    def compute_advantage(retirement_rate):
        values = np.zeros(remaining_visits + 1)
        for visits in reversed(range(remaining_visits)):
            ctr = (clicks + np.arange(visits + 1)) / (clicks + misses + visits)
            advantages = ctr - retirement_rate + ctr * values[1:] + (1 - ctr) * values[:-1]
            values = np.maximum(advantages, 0)
        return advantages[0]

    return brentq(compute_advantage, 0, 1, xtol=1e-5)


@pytest.mark.parametrize("remaining_visits", [100, 1000])
@pytest.mark.parametrize("shapes", [(1, 1), (1, 20), (2, 40), (1, 200), (10, 200), (50, 1000), (30, 70), (40, 2)])
def test_gittins_index_is_close_to_backward_induction(shapes, remaining_visits):
    expected = solve_gittins_index(*shapes, remaining_visits)
    tolerance = 0.3 * stats.beta(*shapes).std()
    assert approximate_gittins_index(*shapes, remaining_visits) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("blind,prior=3", "two shapes"),
        ("oracle,prior=0:1", "at least 0.01"),
        ("utilitarian,prior=nan:1", "finite"),
        ("egalitarian,learner=poled", "Did you mean 'pooled'"),
        ("proportional,solver=newton", "nelder-mead"),
        ("floor,minimum=70", "at most 1"),
        ("alpha-fair,alpha=-1", "at least 0"),
        ("blend,weight=yes", "weight"),
    ],
)
def test_invalid_options_are_rejected(spec, message):
    with pytest.raises(InputError, match=message):
        make_agent(spec)
