"""Posterior samples of the churn probabilities, for `retention-aware`.

The prior is Beta(0.1, 1), most of whose mass is near 0. A churn probability matters at the scale of the return rate,
and a uniform prior would rule out an item that has had a hundred visits and no departure.

`BetaSampler` is many times slower for a shape below 1, which each cell has until its first departure. Such a cell uses
an exact identity instead: Beta(0.1, 1 + n) is Beta(1.1, n) × U¹⁰, for a uniform U and with Beta(1.1, 0) = 1.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.compiled import jit_inline, jit_methods, to_index
from fairenvs.core.arrays import Floats, Ints
from fairenvs.markets.items.agents.ctr_estimates import find_row_minimum
from fairenvs.numerics.beta_sampler import BetaSampler, create_beta_sampler, sample_betas, set_shape
from fairenvs.numerics.counter_rng import generate_bits
from fairenvs.numerics.simd import (
    LANES,
    Float32s,
    allocate_aligned,
    convert_int32_to_float32,
    convert_to_float64,
    count_trailing_zeros,
    load,
    maximum,
    pack_mask,
    store,
    where,
)

PRIOR_DEPARTURES = 0.1  # the reciprocal of the power of U
_UNVISITED_SHAPES = 1e12, 1e3  # their samples are 1 in float32
_MIN_UNIFORM = 2.0**-8  # a smaller U gives a sample far below any mean, and a slow subnormal power


@jit_methods
class DepartureEstimator(NamedTuple):
    """A Beta posterior for each cell, where cell = group × item_count + item."""

    counts: Floats  # [cell, 2]: the visits after which the person stayed, and left
    is_stale: Float32s  # [cell]: 1 if the next three fields lack some of those visits
    has_departure: Float32s  # [cell]: 0 or 1
    factors: BetaSampler  # the posterior or, before the first departure, its factor Beta(1.1, n)
    means: Float32s  # [cell]
    samples: Float32s  # [cell]
    random_words: NDArray[np.uint32]  # [cell]
    key: int
    draw_count: Ints  # [1]

    def record_visit(self, cell: int, left: bool) -> None:
        """Count one visit."""
        self.counts[to_index(cell), to_index(left)] += 1
        self.is_stale[to_index(cell)] = 1

    def sample_churn(self, out: Floats, item_count: int, scale: float) -> None:
        """Write `scale` times a sample of each posterior, at least the group's lowest mean, to the aligned `out`."""
        cell_count = len(self.counts)
        _update_stale_cells(self)
        for cell in range(0, cell_count, 2):
            bits = generate_bits(self.key, self.draw_count[0] + cell)
            self.random_words[to_index(cell)], self.random_words[to_index(cell + 1)] = bits, bits >> np.uint64(32)
        self.draw_count[0] += cell_count
        sample_betas(self.factors, 0, cell_count, self.samples)
        for group in range(len(out)):
            lowest_mean = find_row_minimum(self.means, group * item_count, item_count)
            for start in range(0, item_count, LANES):
                cell = group * item_count + start
                u = maximum(convert_int32_to_float32(load(self.random_words, cell) >> 1) * 2.0**-31, _MIN_UNIFORM)
                fifth_power, samples = (u * u) * (u * u) * u, load(self.samples, cell)
                samples = where(load(self.has_departure, cell) > 0, samples, samples * (fifth_power * fifth_power))
                store(out, (group, start), convert_to_float64(maximum(samples, lowest_mean)) * scale)


@jit_inline
def _update_stale_cells(estimator: DepartureEstimator) -> None:
    for start in range(0, len(estimator.counts), LANES):
        stale_lanes = pack_mask(load(estimator.is_stale, start) > 0)
        while stale_lanes:
            cell = start + count_trailing_zeros(stale_lanes)
            stale_lanes &= stale_lanes - 1
            stay_count, departure_count = estimator.counts[cell, 0], estimator.counts[cell, 1]
            has_departure, shape = departure_count > 0, PRIOR_DEPARTURES + departure_count
            estimator.is_stale[cell], estimator.has_departure[cell] = 0, has_departure
            estimator.means[cell] = shape / (shape + 1 + stay_count)
            set_shape(estimator.factors, cell, 0, shape if has_departure else shape + 1)
            set_shape(estimator.factors, cell, 1, stay_count + 1 if has_departure else stay_count)


def create_departure_estimator(cell_count: int, rng: np.random.Generator) -> DepartureEstimator:
    """Return an estimator that has seen no visit."""
    first, second = (np.full(cell_count, shape) for shape in _UNVISITED_SHAPES)
    is_stale, has_departure, means, samples = allocate_aligned(4, cell_count + LANES, dtype=np.float32)
    means[:] = PRIOR_DEPARTURES / (PRIOR_DEPARTURES + 1)
    return DepartureEstimator(
        counts=np.zeros((cell_count, 2)),
        is_stale=is_stale,
        has_departure=has_departure,
        factors=create_beta_sampler(first, second, rng),
        means=means,
        samples=samples,
        random_words=allocate_aligned(cell_count + LANES, dtype=np.uint32),
        key=int(rng.integers(2**63)),
        draw_count=np.zeros(1, np.int64),
    )
