import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
from scipy import optimize, stats

import fairenvs
from fairenvs.compiled import specialize_kernel
from fairenvs.markets.items.generated import generate_market
from fairenvs.markets.retention.departure_estimator import create_departure_estimator
from fairenvs.numerics.simd import allocate_aligned

ID = "UserRetention-v0"


def make_generated_env(seed, group_count=3, item_count=8, **options):
    rng = np.random.default_rng(seed)
    market = generate_market(rng.uniform(-0.8, 0.8), seed, group_count, item_count)
    parameters = {"churn_threshold": rng.uniform(0.2, 0.8), "return_rate": rng.uniform(0.005, 0.1)}
    return gym.make(ID, market=market, **parameters | options)


def compute_steady_values(model, gains, weights):
    return model.return_rate * (gains @ weights) / (model.return_rate + model.churn @ weights)


def test_reference_values_of_the_built_in_markets():
    mixture = fairenvs.solve_steady_mixture(gym.make(ID))
    assert mixture.weights.argmax() == 2
    assert mixture.active_shares == pytest.approx([0.969, 0.969], abs=0.02)
    model = gym.make(ID, market="yahoo").model
    clicks = [model.market.shares @ compute_steady_values(model, model.market.ctr, np.eye(26)[a]) for a in (17, 3)]
    assert clicks == pytest.approx([0.04955, 0.05081], abs=1e-5)
    assert fairenvs.solve_steady_mixture(gym.make(ID, market="yahoo")).clicks_per_tick >= 0.0508


@pytest.mark.parametrize("seed", range(4))
def test_egalitarian_mixture_matches_bisection_with_scipy(seed):
    env = make_generated_env(seed, 2 + seed, 12)
    model, low, high = env.model, 0, 1
    for _ in range(26):
        level = (low + high) / 2
        deficits = level * (1 + model.churn / model.return_rate) - model.market.utilities
        solution = optimize.linprog(np.zeros(12), deficits, np.zeros(len(deficits)), np.ones((1, 12)), [1])
        low, high = (level, high) if solution.success else (low, level)
    assert fairenvs.solve_steady_mixture(env, "egalitarian").utilities.min() == pytest.approx(low, abs=1e-6)


@pytest.mark.parametrize("objective", ["clicks", "utilitarian", "proportional"])
@pytest.mark.parametrize("seed", range(4))
def test_no_scipy_search_beats_the_steady_mixture(seed, objective):
    env = make_generated_env(seed)
    model = env.model

    def compute_value(weights):
        if objective == "clicks":
            return 20 * model.sizes / 1000 @ compute_steady_values(model, model.market.ctr, weights)
        utilities = compute_steady_values(model, model.market.utilities, weights)
        return utilities.sum() if objective == "utilitarian" else utilities.prod()

    options = {"bounds": [(0, 1)] * 8, "constraints": {"type": "eq", "fun": lambda weights: weights.sum() - 1}}
    starts = np.random.default_rng(seed).dirichlet(np.full(8, 0.3), 12)
    solutions = [optimize.minimize(lambda w: -compute_value(w), start, **options).x for start in starts]
    best = max(compute_value(weights / weights.sum()) for weights in solutions)
    assert compute_value(fairenvs.solve_steady_mixture(env, objective).weights) >= best - 1e-8


def test_backward_induction_matches_search_over_individuals():
    parameters = {"max_churn": 0.9, "return_rate": 0.1}
    env = gym.make(ID, population=3, horizon=25, ticks_per_step=1, **parameters)
    model, groups = env.model, (0, 0, 1)

    @functools.cache
    def compute_value(t, active, item=None):
        if t == 25:
            return 0
        if item is None:
            return max(compute_value(t, active, item) for item in range(4))
        total = 0
        for person, group in enumerate(groups):
            switched = (*active[:person], not active[person], *active[person + 1 :])
            probability = model.churn[group, item] if active[person] else 0.1
            total += active[person] * model.market.ctr[group, item]
            total += probability * compute_value(t + 1, switched) + (1 - probability) * compute_value(t + 1, active)
        return total / 3

    policy = fairenvs.solve_retention_policy(env)
    assert policy.expected_clicks == pytest.approx(compute_value(0, (True,) * 3), abs=1e-12)
    assert len(np.unique(policy.items[:, 2, 1])) > 1
    for t, active in itertools.product(range(25), itertools.product([False, True], repeat=3)):
        item = int(policy.items[t, sum(active[:2]), int(active[2])])
        assert compute_value(t, active, item) == pytest.approx(compute_value(t, active), abs=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "states × horizon"),
        ({"market": fairenvs.FeaturingMarket([[0.1]] * 23, [1 / 23] * 23), "population": 23, "horizon": 1}, "groups"),
        ({"market": generate_market(0, 0, 2, 10_000), "population": 15, "horizon": 10**6}, r"items\) × horizon"),
    ],
)
def test_backward_induction_rejects_oversized_problem(options, message):
    with pytest.raises(fairenvs.InputError, match=message):
        fairenvs.solve_retention_policy(gym.make(ID, **options))


def test_retention_aware_approaches_the_best_steady_mixture():
    shares = []
    for seed in range(4):
        env = make_generated_env(seed, item_count=26, horizon=1_000_000, score_last=0.1)
        scores = fairenvs.play(fairenvs.make_agent("retention-aware"), env, seed)
        shares.append(scores["expected_reward"] / (100_000 * fairenvs.solve_steady_mixture(env).clicks_per_tick))
    assert np.mean(shares) >= 0.95


def test_retention_aware_maximizes_the_lowest_utility_on_request():
    env = gym.make(ID, market="yahoo", horizon=1_000_000, score_last=0.1)
    scores = fairenvs.play(fairenvs.make_agent("retention-aware,objective=egalitarian"), env)
    assert scores["avoidable_regret_egalitarian"] < 0.1


def test_retention_aware_without_its_churn_model_plays_the_myopic_item():
    for spec, expected_item in (("retention-aware", 2), ("retention-aware,models_churn=false", 0)):
        env = gym.make(ID, horizon=400_000, score_last=0.25)
        fairenvs.play(fairenvs.make_agent(spec), env)
        assert env.statistics.item_counts.argmax() == expected_item


def test_churn_samples_follow_the_beta_posterior():
    # The last cell's mean, below which samples are clipped, is negligible.
    departures, stays = np.array([[0, 0, 0, 1, 3, 0], [0, 1, 40, 0, 40, 10**9]])
    estimator, samples = create_departure_estimator(6, np.random.default_rng(0)), allocate_aligned(4000, 1, 6)
    estimator.counts[:], estimator.is_stale[1:6] = np.transpose([stays, departures]), 1
    sample_churn = specialize_kernel(call_sample_churn, estimator)
    for sample in samples:
        sample_churn(estimator, sample)
    for cell in range(5):
        quantiles = stats.beta(0.1 + departures[cell], 1 + stays[cell]).ppf([0.3, 0.5, 0.7, 0.95])
        assert (samples[:, :, cell] <= quantiles).mean(axis=0) == pytest.approx([0.3, 0.5, 0.7, 0.95], abs=0.025)


def call_sample_churn(estimator, churn):
    estimator.sample_churn(churn, 6, 1.0)
