import numba
import numpy as np
import pytest
from scipy import stats

from fairenvs.numerics.counter_rng import STREAM_COUNT, derive_episode_key, sample_uniform
from fairenvs.numerics.fast_power import raise_to_powers


@numba.njit
def sample_stream(seed, episode, stream, count):
    key, values = derive_episode_key(seed, episode), np.empty(count)
    for t in range(count):
        values[t] = sample_uniform(key, stream, t)
    return values


@numba.njit
def compute_powers(bases, exponents):
    powers = bases.copy()
    raise_to_powers(powers, exponents)
    return powers


@pytest.mark.parametrize("seed", [0, 1, -(2**63)])
def test_draws_are_uniform(seed):
    assert stats.kstest(sample_stream(seed, 0, 0, 100_000), "uniform").pvalue > 1e-4


def test_seeds_episodes_streams_and_times_are_uncorrelated():
    count = 100_000
    series = [
        sample_stream(seed, episode, stream, count)
        for seed in (0, 1)
        for episode in (0, 1)
        for stream in range(STREAM_COUNT)
    ]
    correlations = np.corrcoef([*series, np.roll(series[0], 1)]) - np.eye(len(series) + 1)
    assert abs(correlations).max() < 5 / np.sqrt(count)


def test_power_agrees_with_numpy_down_to_underflow():
    rng = np.random.default_rng(0)
    bases = np.concatenate([rng.random(100_000), 1 - 2.0 ** -np.arange(1, 54), 2.0 ** -np.arange(1, 54)])
    exponents = 10 ** rng.uniform(-3, 4, len(bases))
    actual, exact = compute_powers(bases, exponents), bases**exponents
    normal = exact > 1e-300
    assert np.all(abs(actual[normal] / exact[normal] - 1) < 1e-15 * (1 - np.log2(exact[normal])))
    np.testing.assert_allclose(actual[~normal], exact[~normal], rtol=1e-12, atol=1e-323)
    assert actual.max() <= 1
    assert compute_powers(np.array([0.999, 0.5]), np.array([1e300, np.inf])).tolist() == [0, 0]
