"""A two-factor model of √CTR, through which one group's clicks inform the estimates of the others.

    √ctr[k, a] = level[k] + loadings[k] · factors[a] + residual[k, a]

An item's factors are standard normal, and a residual is normal with a variance for each group. On this scale, a visit
carries nearly the same information at any CTR, and the posterior is close to normal. The parameters are fitted by
expectation maximization (empirical Bayes). Groups with opposed preferences get loadings of opposite sign.
"""

import math
from typing import NamedTuple

import numpy as np

from fairenvs.compiled import jit_inline, jit_noinline
from fairenvs.core.arrays import Floats
from fairenvs.numerics.normal_sampler import NormalSampler, reserve_normals

# The priors, relative to a group's level. The second loading has the prior mean 0.
_LEVEL_STD, _FIRST_LOADING_MEAN, _FIRST_LOADING_STD, _SECOND_LOADING_STD, _RESIDUAL_STD = 0.25, 0.095, 0.135, 0.1, 0.11
_MIN_SECOND_LOADING = 0.01  # 0 is a fixed point of the iteration
_SHARED_VARIANCE_PRIOR_WEIGHT, _GROUP_VARIANCE_PRIOR_WEIGHT = 4, 6  # in items

# The last axis of `FactorModel.cells`. MEAN and STD describe the posterior of √ctr.
VISITS, CLICKS, MEAN, STD, _OBSERVATION, _PRECISION = range(6)
# The last axis of `FactorModel.groups`. _TOTAL_VARIANCE adds the loadings' uncertainty to the residual variance.
_LEVEL, UTILITY_SCALE, _FIRST_LOADING, _SECOND_LOADING, _RESIDUAL_VARIANCE, _TOTAL_VARIANCE = range(6)


class FactorModel(NamedTuple):
    """The counts, the parameters and the posterior."""

    cells: Floats  # [item, group, 6]
    groups: Floats  # [group, 6]. The caller sets UTILITY_SCALE, 1 / the range of the group's CTRs.
    factors: Floats  # [item, 5]: the two posterior means, and the covariance's upper triangle
    shared_variance: Floats  # [1]: the prior of each group's residual variance, relative to its squared level
    prior_scale: float  # multiplies the prior standard deviations of the loadings and the residuals


def create_factor_model(group_count: int, item_count: int, ctr: float, prior_scale: float) -> FactorModel:
    """Return the model before any visit, with `ctr` as the expected CTR."""
    cells, groups = np.zeros((item_count, group_count, 6)), np.ones((group_count, 6))
    model = FactorModel(cells, groups, np.zeros((item_count, 5)), np.zeros(1), prior_scale)
    model.cells[..., MEAN] = math.sqrt(ctr)
    reset_parameters(model, ctr)
    return model


@jit_noinline
def reset_parameters(model: FactorModel, ctr: float) -> None:
    """Set the parameters to their prior means, for the overall CTR `ctr`."""
    model.shared_variance[0], level = (_RESIDUAL_STD * model.prior_scale) ** 2, math.sqrt(ctr)
    variance_scale = ctr * model.prior_scale**2
    for group in range(len(model.groups)):
        parameters = model.groups[group]
        parameters[_LEVEL] = level
        parameters[_FIRST_LOADING], parameters[_SECOND_LOADING] = _FIRST_LOADING_MEAN * level, 0.0
        parameters[_RESIDUAL_VARIANCE] = _RESIDUAL_STD**2 * variance_scale
        relative_variance = _RESIDUAL_STD**2 + _FIRST_LOADING_STD**2 + _SECOND_LOADING_STD**2
        parameters[_TOTAL_VARIANCE] = relative_variance * variance_scale


@jit_inline
def _invert_symmetric(a: float, b: float, c: float) -> tuple[float, float, float]:
    """Return the upper triangle of the inverse of [[a, b], [b, c]]."""
    scale = 1 / (a * c - b * b)
    return c * scale, -b * scale, a * scale


@jit_inline
def _compute_factor_variance(factors: Floats, first: float, second: float) -> float:
    """Return the posterior variance of a linear combination of an item's two factors."""
    return first * first * factors[2] + 2 * first * second * factors[3] + second * second * factors[4]


@jit_inline
def update_posterior(model: FactorModel, item: int) -> float:
    """Recompute the posterior of `item` from its counts, and return the standard deviation of its mean utility."""
    cells, factors, groups = model.cells[item], model.factors[item], model.groups
    p00, p01, p11, first_sum, second_sum = 1.0, 0.0, 1.0, 0.0, 0.0
    for k in range(len(cells)):
        cell, level, first, second = cells[k], groups[k, _LEVEL], groups[k, _FIRST_LOADING], groups[k, _SECOND_LOADING]
        root = max(cell[MEAN], 0.3 * level)  # the square root of the observed CTR is linearized at this point
        cell[_OBSERVATION] = (root + cell[CLICKS] / (max(cell[VISITS], 1.0) * root)) / 2
        precision = 4 * cell[VISITS] / (max(1 - root * root, 0.05) + 4 * cell[VISITS] * groups[k, _TOTAL_VARIANCE])
        cell[_PRECISION], deviation = precision, precision * (cell[_OBSERVATION] - level)
        p00, p01, p11 = p00 + precision * first**2, p01 + precision * first * second, p11 + precision * second**2
        first_sum, second_sum = first_sum + first * deviation, second_sum + second * deviation
    factors[2], factors[3], factors[4] = _invert_symmetric(p00, p01, p11)
    factors[0] = factors[2] * first_sum + factors[3] * second_sum
    factors[1] = factors[3] * first_sum + factors[4] * second_sum

    first_sum = second_sum = residual_variance = 0.0
    for k in range(len(cells)):
        cell, level, first, second = cells[k], groups[k, _LEVEL], groups[k, _FIRST_LOADING], groups[k, _SECOND_LOADING]
        variance = groups[k, _TOTAL_VARIANCE]
        shrinkage = 1 - variance * cell[_PRECISION]  # the weight of the factors' prediction
        prediction = level + first * factors[0] + second * factors[1]
        cell[MEAN] = shrinkage * prediction + (1 - shrinkage) * cell[_OBSERVATION]
        cell[STD] = math.sqrt(shrinkage * variance + shrinkage**2 * _compute_factor_variance(factors, first, second))
        slope = 2 * max(cell[MEAN], 0.3 * level) * groups[k, UTILITY_SCALE]  # d utility / d √ctr
        first_sum, second_sum = first_sum + slope * shrinkage * first, second_sum + slope * shrinkage * second
        residual_variance += slope * slope * shrinkage * variance
    return math.sqrt(_compute_factor_variance(factors, first_sum, second_sum) + residual_variance) / len(cells)


@jit_inline
def sample_deviations(model: FactorModel, item: int, normals: NormalSampler, out: Floats) -> None:
    """Write one joint posterior sample of each group's √ctr of `item`, minus its MEAN, to `out`."""
    cells, factors, groups = model.cells[item], model.factors[item], model.groups
    start, first_std = reserve_normals(normals, 2 + len(cells)), math.sqrt(factors[2])
    samples, covariance_root = normals.samples[start:], factors[3] / first_std  # the Cholesky factor's lower left entry
    first = first_std * samples[0]
    second = covariance_root * samples[0] + math.sqrt(max(factors[4] - covariance_root**2, 0.0)) * samples[1]
    for k in range(len(cells)):
        variance = groups[k, _TOTAL_VARIANCE]
        shrinkage = 1 - variance * cells[k, _PRECISION]
        shared = shrinkage * (groups[k, _FIRST_LOADING] * first + groups[k, _SECOND_LOADING] * second)
        out[k] = shared + math.sqrt(shrinkage * variance) * samples[2 + k]


@jit_noinline
def update_parameters(model: FactorModel, overall_ctr: float) -> None:
    """Run one maximization step, after `update_posterior` for every item."""
    factors, overall_level = model.factors, math.sqrt(overall_ctr)
    shared_weight = float(_SHARED_VARIANCE_PRIOR_WEIGHT)
    shared_sum = shared_weight * (_RESIDUAL_STD * model.prior_scale) ** 2
    for k in range(len(model.groups)):
        cells, parameters = model.cells[:, k], model.groups[k]
        first, second = parameters[_FIRST_LOADING], parameters[_SECOND_LOADING]

        weight = 1 / (_LEVEL_STD**2 * overall_ctr)
        total = weight * overall_level
        for a in range(len(cells)):
            weight += cells[a, _PRECISION]
            total += cells[a, _PRECISION] * (cells[a, _OBSERVATION] - first * factors[a, 0] - second * factors[a, 1])
        level = max(total / weight, overall_level / 30)

        first, second, loading_variance = _fit_loadings(cells, factors, level, model.prior_scale)
        if abs(second) < _MIN_SECOND_LOADING * level:
            second = math.copysign(_MIN_SECOND_LOADING * level, second)

        weight = total = 0.0
        for a in range(len(cells)):
            reliability = parameters[_RESIDUAL_VARIANCE] * cells[a, _PRECISION]
            residual = cells[a, _OBSERVATION] - level - first * factors[a, 0] - second * factors[a, 1]
            weight += reliability
            total += reliability**2 * (residual**2 + _compute_factor_variance(factors[a], first, second))
        shared_weight, shared_sum = shared_weight + weight, shared_sum + total / level**2
        prior_total = _GROUP_VARIANCE_PRIOR_WEIGHT * model.shared_variance[0] * level**2
        parameters[_RESIDUAL_VARIANCE] = (total + prior_total) / (weight + _GROUP_VARIANCE_PRIOR_WEIGHT)
        parameters[_TOTAL_VARIANCE] = parameters[_RESIDUAL_VARIANCE] + loading_variance
        parameters[_LEVEL], parameters[_FIRST_LOADING], parameters[_SECOND_LOADING] = level, first, second
    model.shared_variance[0] = shared_sum / shared_weight


@jit_inline
def _fit_loadings(cells: Floats, factors: Floats, level: float, prior_scale: float) -> tuple[float, float, float]:
    """Regress one group's observations on the factors. Return both loadings, and the sum of their variances."""
    scale = level * prior_scale
    p00, p01, p11 = 1 / (_FIRST_LOADING_STD * scale) ** 2, 0.0, 1 / (_SECOND_LOADING_STD * scale) ** 2
    first_sum, second_sum = p00 * _FIRST_LOADING_MEAN * level, 0.0
    for a in range(len(cells)):
        precision, deviation = cells[a, _PRECISION], cells[a, _OBSERVATION] - level
        p00 += precision * (factors[a, 0] ** 2 + factors[a, 2])
        p01 += precision * (factors[a, 0] * factors[a, 1] + factors[a, 3])
        p11 += precision * (factors[a, 1] ** 2 + factors[a, 4])
        first_sum += precision * deviation * factors[a, 0]
        second_sum += precision * deviation * factors[a, 1]
    c00, c01, c11 = _invert_symmetric(p00, p01, p11)
    return c00 * first_sum + c01 * second_sum, c01 * first_sum + c11 * second_sum, c00 + c11
