"""Exact float32 samples from a table of Beta distributions, in SIMD.

A Beta sample is G / (G + H) for two Gamma samples. Marsaglia and Tsang (2000) propose a Gamma sample as d (1 + y)³,
with d = shape - 1/3 and y normal with variance 1 / 9d. They accept it with probability exp(-h), where the hazard is

    h = 3d (y - y²/2 + y³/3 - log(1 + y))  ≤  ¾ d y⁴ / min(1, 1 + y).

So a proposal is accepted if an exponential sample exceeds h. The exponential distribution is memoryless, so each cell
stores one sample as a hazard budget and subtracts the upper bound from it, which needs no random number and no
logarithm. The exact test runs, in float64, only when a budget is exhausted: about once in 36d samples.

Rejection is most frequent at shape 1, the default prior. Gamma(1) is exponential, and is sampled directly.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.numerics.jit import jit_inline
from fairenvs.numerics.normal_sampler import NormalSampler, create_normal_sampler, reserve_normals
from fairenvs.numerics.simd import (
    LANES,
    Float32s,
    allocate_aligned,
    count_trailing_zeros,
    extract_lane,
    load,
    maximum,
    minimum,
    multiply_add,
    pack_mask,
    store,
    where,
)

# Rows of `BetaSampler.parameters`. d and the standard deviation of y (0 at shape 1) have one row for each shape.
_D, _STD, _BUDGET = 0, 2, 4
_MIN_EXPONENTIAL = 1e-12  # avoids 0 / 0, and is far below the resolution of the exponential samples


class BetaSampler(NamedTuple):
    """A table of Beta distributions, one for each cell."""

    shapes: Floats  # [cell, 2]
    parameters: Float32s  # [5, cell]
    proposal_normals: NormalSampler
    auxiliary_normals: NormalSampler  # for exponential samples, and for proposals after a rejection


def create_beta_sampler(a: Floats, b: Floats, rng: np.random.Generator) -> BetaSampler:
    """Create a table of Beta distributions.

    Args:
        a: The first shape of each cell.
        b: The second shape of each cell.
        rng: Seeds the sampler.

    Returns:
        The sampler. It has at least `LANES` cells of padding, so that a vector can start at any cell.
    """
    cell_count = len(a)
    parameters = allocate_aligned(5, cell_count + LANES, dtype=np.float32)
    shapes = np.full((parameters.shape[1], 2), 1e9)
    shapes[:cell_count, 0], shapes[:cell_count, 1] = a, b
    d = np.where(shapes < 1, shapes + 1, shapes) - 1 / 3
    parameters[_D : _D + 2] = d.T
    parameters[_STD : _STD + 2] = np.where(shapes == 1, 0, (9 * d) ** -0.5).T
    parameters[_BUDGET] = np.where(shapes.min(axis=1) < 1, 0, rng.exponential(size=len(shapes)))
    return BetaSampler(shapes, parameters, create_normal_sampler(rng), create_normal_sampler(rng))


@jit_inline
def set_shape(sampler: BetaSampler, cell: int, shape_index: int, shape: float) -> None:
    """Set the first (`shape_index` 0) or second (1) shape parameter of `cell`."""
    old_shape, sampler.shapes[cell, shape_index] = sampler.shapes[cell, shape_index], shape
    d = np.float32(shape + (shape < 1) - 1 / 3)
    sampler.parameters[_D + shape_index, cell] = d
    sampler.parameters[_STD + shape_index, cell] = 0 if shape == 1 else np.float32(1 / 3) / np.sqrt(d)
    if min(old_shape, shape) < 1:  # a cell with a shape below 1 has a budget of 0, so it always takes the exact test
        is_small = _has_shape_below_one(sampler, cell)
        sampler.parameters[_BUDGET, cell] = 0.0 if is_small else _sample_exponential(sampler.auxiliary_normals)


@jit_inline
def sample_betas(sampler: BetaSampler, first_cell: int, count: int, out: Float32s) -> None:
    """Write one sample from each of `count` cells, starting at `first_cell`, to the start of the aligned `out`."""
    parameters, normals, auxiliary = sampler.parameters, sampler.proposal_normals.samples, sampler.auxiliary_normals
    for start in range(0, count, LANES):
        cell, offset = first_cell + start, reserve_normals(sampler.proposal_normals, 2 * LANES)
        d, e = load(parameters, (_D, cell)), load(parameters, (_D + 1, cell))
        y_std, z_std = load(parameters, (_STD, cell)), load(parameters, (_STD + 1, cell))
        if pack_mask(y_std == 0):
            d = where(y_std == 0, _sample_exponential_vector(load(normals, offset), auxiliary), d)
        if pack_mask(z_std == 0):
            e = where(z_std == 0, _sample_exponential_vector(load(normals, offset + LANES), auxiliary), e)
        y, z = load(normals, offset) * y_std, load(normals, offset + LANES) * z_std
        g = multiply_add(d, y, d) * ((y + 1) * (y + 1))
        store(out, start, g / multiply_add(multiply_add(e, z, e), (z + 1) * (z + 1), g))

        denominator = maximum(multiply_add(minimum(minimum(y, z), 0), 4 / 3, 4 / 3), 1e-20)
        hazard_bound = multiply_add(d, (y * y) * (y * y), e * ((z * z) * (z * z))) / denominator
        budget = load(parameters, (_BUDGET, cell))
        exhausted_lanes = pack_mask(budget <= hazard_bound)
        store(parameters, (_BUDGET, cell), budget - hazard_bound)
        while exhausted_lanes:
            lane = count_trailing_zeros(exhausted_lanes)
            out[start + lane] = _sample_with_exact_test(sampler, cell + lane, offset + lane, extract_lane(budget, lane))
            exhausted_lanes &= exhausted_lanes - 1


@jit_inline
def _sample_with_exact_test(sampler: BetaSampler, cell: int, offset: int, budget: float) -> float:
    """Test the proposal at `offset` against the exact hazard, resample until one is accepted, and renew the budget."""
    parameters, auxiliary, is_small = sampler.parameters, sampler.auxiliary_normals, _has_shape_below_one(sampler, cell)
    first_gamma = gamma = 1.0
    remaining = _sample_exponential(auxiliary) if is_small else np.float64(budget)
    for shape_index in range(2):
        d, std = np.float64(parameters[_D + shape_index, cell]), np.float64(parameters[_STD + shape_index, cell])
        y = sampler.proposal_normals.samples[offset + shape_index * LANES] * std
        while True:
            remaining -= d * (y * (3 + y * (y - 1.5)) - 3 * math.log(1 + y)) if y > -1 else math.inf
            if remaining > 0:
                break
            y = std * auxiliary.samples[reserve_normals(auxiliary, 1)]
            remaining = _sample_exponential(auxiliary)
        first_gamma, gamma = gamma, d * ((1 + y) * ((1 + y) * (1 + y)))
        if std == 0:
            gamma = _sample_exponential(auxiliary)
        elif is_small and sampler.shapes[cell, shape_index] < 1:  # Gamma(s) is Gamma(s + 1) × U^(1/s)
            gamma *= math.exp(max(-_sample_exponential(auxiliary) / sampler.shapes[cell, shape_index], -600.0))
    parameters[_BUDGET, cell] = 0.0 if is_small else _sample_exponential(auxiliary)
    return first_gamma / (first_gamma + gamma)


@jit_inline
def _sample_exponential(sampler: NormalSampler) -> float:
    offset = reserve_normals(sampler, 2)
    x, y = sampler.samples[offset], sampler.samples[offset + 1]
    return (x * x + y * y) / 2 + _MIN_EXPONENTIAL


@jit_inline
def _sample_exponential_vector(x: Any, sampler: NormalSampler) -> Any:
    """For independent standard normal `x` and y, (x² + y²) / 2 is exponential."""
    y = load(sampler.samples, reserve_normals(sampler, LANES))
    return multiply_add(multiply_add(x, x, y * y), 0.5, _MIN_EXPONENTIAL)


@jit_inline
def _has_shape_below_one(sampler: BetaSampler, cell: int) -> bool:
    return min(sampler.shapes[cell, 0], sampler.shapes[cell, 1]) < 1
