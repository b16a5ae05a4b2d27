import numpy as np
import pytest
from scipy import stats

from fairenvs.numerics.beta_sampler import create_beta_sampler, sample_betas, set_shape
from fairenvs.numerics.jit import compile_kernel
from fairenvs.numerics.simd import allocate_aligned

SHAPES = [
    (0.05, 3), (0.5, 0.5), (0.3, 1e6), (40, 0.9), (1, 1), (1, 2), (1.5, 1), (2, 40), (7, 3), (1, 1000), (50, 1000),
    (1, 1e9), (1e3, 1e3), (1e4, 1e6), (2e7, 4e8), (1e6, 1e9), (1e9, 1e9),
]  # fmt: skip
SAMPLE_COUNT = 400_000


@compile_kernel
def fill_samples(sampler, shapes, out):
    for cell in range(len(shapes)):
        set_shape(sampler, cell + 3, 0, shapes[cell, 0])
        set_shape(sampler, cell + 3, 1, shapes[cell, 1])
    for row in range(len(out)):
        sample_betas(sampler, 3, len(shapes), out[row])


@pytest.fixture(scope="module", params=["constructor", "set_shape"])
def samples(request):
    shapes = np.array([(1.0, 1.0)] * 3 + SHAPES)
    initial_shapes = shapes if request.param == "constructor" else shapes[::-1]
    out = allocate_aligned(SAMPLE_COUNT, len(SHAPES), dtype=np.float32)
    fill_samples(create_beta_sampler(*initial_shapes.T, np.random.default_rng(0)), shapes[3:], out)
    return out[:, : len(SHAPES)]


@pytest.mark.parametrize("cell", range(len(SHAPES)), ids=map(str, SHAPES))
def test_samples_match_scipy_beta_including_tails(samples, cell):
    tail = [1e-4, 1e-3, 0.01]
    probabilities = np.array([*tail, *np.linspace(0.05, 0.95, 19), *(1 - np.array(tail[::-1]))])
    distribution = stats.beta(*SHAPES[cell])
    # Samples are rounded to float32, so each bin edge is the midpoint of two float32 values, away from 0 and 1.
    edges = np.unique(np.clip(distribution.ppf(probabilities), 1e-30, 1 - 1e-5).astype(np.float32))
    edges = edges.astype(float) + np.spacing(edges) / 2
    counts = np.bincount(np.searchsorted(edges, samples[:, cell]), minlength=len(edges) + 1)
    expected = SAMPLE_COUNT * np.diff([0, *distribution.cdf(edges), 1])
    assert stats.chisquare(counts, expected).pvalue > 1e-4
    assert (abs(counts - expected) < 4.5 * np.sqrt(expected)).all()
    assert 0 <= samples[:, cell].min() <= samples[:, cell].max() <= 1


def test_samples_are_independent_across_cells_and_time(samples):
    pairs = np.column_stack([samples[1:], samples[:-1]]).astype(float)
    for values in pairs, abs(pairs - pairs.mean(axis=0)):
        assert abs(np.corrcoef(values.T) - np.eye(pairs.shape[1])).max() < 5 / np.sqrt(SAMPLE_COUNT)
