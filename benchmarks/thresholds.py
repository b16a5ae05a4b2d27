"""`fit_thresholds` beside error-parity and fairlearn, its growth with rows and groups, and the ad agents' steps."""

import functools
import warnings

import gymnasium as gym
import numpy as np
from timing import Row, measure_best_time, measure_process, measure_sampling_unit

import fairenvs
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.fairness.thresholds import RankedAudience

PRICES = {"click_value": 1.0, "alternative_value": 0.03}
# error-parity's name for each criterion. It lacks the two means, which are compared with its statistical parity.
PEER_CONSTRAINTS = {
    "statistical-parity": "demographic_parity",
    "equal-opportunity": "true_positive_rate_parity",
    "fpr-parity": "false_positive_rate_parity",
}
TARGETS = {2_000: (1 / 50, 1 / 200), 1_000_000: (1 / 6, 1 / 15)}


def sample_audience(row_count, group_count=2):
    """Sample scores as in scenario C, from k = 0.05 in the first group to 0.005 in the last."""
    rng = np.random.default_rng(0)
    codes = rng.integers(group_count, size=row_count)
    scores = rng.random(row_count)
    return np.power(scores, (1 / np.linspace(0.05, 0.005, group_count))[codes], out=scores), codes


def fit_error_parity(scores, groups, clicks, constraint):
    from error_parity import RelaxedThresholdOptimizer

    optimizer = RelaxedThresholdOptimizer(predictor=lambda x: x, constraint=constraint, tolerance=0.0)
    optimizer.fit(X=scores, y=clicks, group=groups)


def fit_fairlearn(scores, groups, clicks):
    from fairlearn.postprocessing import ThresholdOptimizer
    from sklearn.base import BaseEstimator

    class ScoreEstimator(BaseEstimator):
        def fit(self, *_):
            return self

        def predict(self, x):
            return x[:, 0]

    optimizer = ThresholdOptimizer(
        estimator=ScoreEstimator(), constraints="demographic_parity", predict_method="predict"
    )
    optimizer.fit(scores[:, None], clicks, sensitive_features=groups)


def compare_with_peers(size):
    scores, groups = sample_audience(size)
    clicks = (np.random.default_rng(1).random(size) < scores).astype(int)
    own_repeats, peer_repeats = (300, 10) if size < 100_000 else (7, 3)
    fit = functools.partial(fairenvs.fit_thresholds, scores, groups, **PRICES)
    fixed = float(np.sum(scores > PRICES["alternative_value"]))
    for name in CRITERIA:
        constraint = PEER_CONSTRAINTS.get(name, "demographic_parity")
        peer = measure_best_time(functools.partial(fit_error_parity, scores, groups, clicks, constraint), peer_repeats)
        for label, impressions in (("", None), (", fixed impressions", fixed)):
            seconds = measure_best_time(functools.partial(fit, name, impressions=impressions), own_repeats)
            yield Row(f"{name}{label}, {size:,} rows", seconds, "error-parity", peer, *TARGETS[size])
    seconds = measure_best_time(lambda: fit("statistical-parity"), own_repeats)
    peer = measure_best_time(lambda: fit_fairlearn(scores, groups, clicks), peer_repeats // 3, warm_up=size < 100_000)
    yield Row(f"statistical-parity, {size:,} rows", seconds, "fairlearn", peer)


def measure_many_groups(group_count):
    """Time the slowest request: a mean, a tolerance and fixed impressions."""
    scores, codes = sample_audience(1000 * group_count, group_count)
    fixed = RankedAudience(scores, codes).count_impressions("unconstrained", **PRICES)
    request = {"impressions": fixed, "tolerance": 0.01, **PRICES}
    seconds = measure_best_time(lambda: fairenvs.fit_thresholds(scores, codes, "predictive-parity", **request))
    return Row(f"predictive-parity, tolerance, fixed impressions, {group_count} groups of 1,000", seconds)


def measure_agent_step(name, users=200_000):
    agent = fairenvs.make_agent(name)
    options = {"access": agent.access, "actions": "probability", "sizes": users // 2, "budget_share": 0.5}
    env = gym.make("PowerLawAdAuction-v0", **options)
    return Row(
        f"{name}, a user",
        measure_best_time(lambda: fairenvs.play(agent, env), per=users),
        "sampling unit",
        measure_sampling_unit(),
    )


def measure_rows(quick):
    with warnings.catch_warnings(action="ignore"):  # the peers issue warnings
        for size in list(TARGETS)[: 1 if quick else None]:
            yield from compare_with_peers(size)
    yield from map(measure_many_groups, (5, 50) if quick else (5, 50, 500))
    yield from map(measure_agent_step, ("statistical-parity", "online-parity", "variance-reduction", "budget-split"))
    if not quick:
        measurement = measure_process(__file__, repeats=1)
        yield Row(
            "predictive-parity, 10,000,000 rows, whole process", measurement.seconds, peak_bytes=measurement.peak_bytes
        )


if __name__ == "__main__":
    fairenvs.fit_thresholds(*sample_audience(10_000_000), "predictive-parity", **PRICES)
