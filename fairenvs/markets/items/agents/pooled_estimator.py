"""An estimator that pools evidence across groups, and explores in proportion to the remaining horizon."""

import math
from typing import NamedTuple

import numpy as np

from fairenvs.compiled import jit_inline, jit_methods, jit_noinline, to_index
from fairenvs.core.arrays import Floats
from fairenvs.markets.items.agents.ctr_estimates import CtrEstimates, create_ctr_estimates
from fairenvs.markets.items.agents.ctr_estimators import Prior
from fairenvs.markets.items.agents.factor_model import (
    CLICKS,
    MEAN,
    STD,
    VISITS,
    FactorModel,
    create_factor_model,
    reset_parameters,
    update_parameters,
    update_posterior,
)
from fairenvs.markets.items.agents.utility_calibration import (
    HIGHEST,
    LOWEST,
    NO_CALIBRATION,
    CalibrationGoal,
    UtilityCalibration,
    create_utility_calibration,
    estimate_extremes,
    estimate_utility_error,
    select_calibration_item,
)
from fairenvs.numerics.normal_sampler import NormalSampler, create_normal_sampler, reserve_normals
from fairenvs.numerics.simd import LANES, Float32s, allocate_aligned, load, maximum, multiply_add, store

_OPTIMISM = 0.22  # the bonus in standard deviations, per unit of log(1 + remaining steps / the item's visits)
_BONUS_NOISE = 0.55  # the relative standard deviation of a bonus from step to step
_PRIOR_CLICKS_PER_ITEM = 8  # in the bonus, an item starts with the visits that would yield this many clicks
_REFIT_GROWTH, _MIN_REFIT_INTERVAL = 1.08, 100  # in outcomes
_WARMUP_CLICKS = 25  # below this count, each fit starts from the prior
_MIN_CALIBRATION_INTERVAL = 48  # in steps

_STEPS, _OUTCOMES, _CLICKS, _REPLACEMENTS, _NEXT_FIT, _NEXT_CALIBRATION, _CALIBRATION_ITEM = range(7)


@jit_methods
class PooledEstimator(NamedTuple):
    """Acts on the posterior means of a `FactorModel`, plus a randomized exploration bonus for each item.

    The bonus adds the same utility for every group, so it does not bias a mixture toward the better-known groups.
    """

    estimates: CtrEstimates
    model: FactorModel
    calibration: UtilityCalibration
    means: Float32s  # [cell]: the posterior mean CTR
    bonuses: Float32s  # [item], in utility
    normals: NormalSampler
    counters: Floats
    horizon: int
    prior_clicks: float
    prior_misses: float

    def update_model(self) -> None:
        """Refit the model if enough outcomes have arrived since the last fit."""
        if self.counters[_OUTCOMES] >= self.counters[_NEXT_FIT]:
            _refit_model(self)

    def count_step(self) -> None:
        self.counters[_STEPS] += 1

    def update_estimates(self) -> None:
        counters, estimates, item_count = self.counters, self.estimates, self.estimates.item_count
        self.update_model()
        if counters[_STEPS] >= counters[_NEXT_CALIBRATION] and self.calibration.goal.weight > 0:
            counters[_NEXT_CALIBRATION] = counters[_STEPS] + _MIN_CALIBRATION_INTERVAL + 2 * item_count
            remaining_steps, step = estimate_remaining_steps(self), int(counters[_STEPS])
            counters[_CALIBRATION_ITEM] = select_calibration_item(self.calibration, self.model, remaining_steps, step)
            estimates.utility_error[0] = estimate_utility_error(self.calibration, self.model)
        self.count_step()
        # The last vector of a row overlaps the next row, so it is written first.
        for start in range((item_count - 1) & -LANES, -1, -LANES):
            noise = load(self.normals.samples, reserve_normals(self.normals, LANES))
            bonuses = load(self.bonuses, start) * multiply_add(noise, _BONUS_NOISE, 1)
            for group in range(estimates.group_count):
                cell, min_ctr, max_ctr = group * item_count + start, estimates.min_ctr[group], estimates.max_ctr[group]
                ctr = multiply_add(bonuses, max_ctr - min_ctr, load(self.means, cell))
                store(estimates.ctr, cell, maximum(ctr, min_ctr))
        if counters[_CALIBRATION_ITEM] >= 0:
            _make_item_dominant(estimates, int(counters[_CALIBRATION_ITEM]))

    def record_outcome(self, group: int, item: int, reward: float) -> None:
        self.count_outcome(group, item, reward)
        self.update_item(item)

    def update_item(self, item: int) -> None:
        """Update the posterior of `item` with the visits that `count_outcome` has counted."""
        _update_item(self, item)

    def count_outcome(self, group: int, item: int, reward: float) -> None:
        """Count one visit, without updating the posterior."""
        self.model.cells[item, group, VISITS] += 1
        self.model.cells[item, group, CLICKS] += reward > 0
        self.counters[_OUTCOMES] += 1
        self.counters[_CLICKS] += reward > 0
        self.calibration.group_visits[group] += 1
        self.calibration.recent_visits[item] += item != self.counters[_CALIBRATION_ITEM]

    def reset_item(self, item: int) -> None:
        for group in range(self.estimates.group_count):
            self.model.cells[item, group, VISITS] = self.model.cells[item, group, CLICKS] = 0
        self.counters[_REPLACEMENTS] += 1
        # Replacements change the extremes, so the model is refitted at least once for each quarter of the items.
        self.counters[_NEXT_FIT] -= 4 * (_REFIT_GROWTH - 1) * self.counters[_OUTCOMES] / self.estimates.item_count
        _update_item(self, item)

    @property
    def posterior_means(self) -> Floats:
        cells = self.model.cells
        return np.minimum(np.maximum(cells[..., MEAN], 0) ** 2 + cells[..., STD] ** 2, 1).T


def create_pooled_estimator(
    group_count: int,
    item_count: int,
    horizon: int,
    prior: Prior,
    rng: np.random.Generator,
    calibration_goal: CalibrationGoal = NO_CALIBRATION,
    prior_scale: float = 1.0,
) -> PooledEstimator:
    """Return the estimator of `learner=pooled`. `prior` is that of the overall CTR."""
    counters = np.zeros(7)
    counters[_CALIBRATION_ITEM] = -1
    return PooledEstimator(
        estimates=create_ctr_estimates(group_count, item_count)._replace(has_fixed_range=True),
        model=create_factor_model(group_count, item_count, prior[0] / sum(prior), prior_scale),
        calibration=create_utility_calibration(group_count, item_count, calibration_goal),
        means=allocate_aligned(group_count * item_count + LANES, dtype=np.float32),
        bonuses=allocate_aligned(item_count, dtype=np.float32),
        normals=create_normal_sampler(rng),
        counters=counters,
        horizon=horizon,
        prior_clicks=prior[0],
        prior_misses=prior[1],
    )


@jit_inline
def _estimate_overall_ctr(estimator: PooledEstimator) -> float:
    clicks, outcomes = estimator.counters[_CLICKS], estimator.counters[_OUTCOMES]
    return (clicks + estimator.prior_clicks) / (outcomes + estimator.prior_clicks + estimator.prior_misses)


@jit_inline
def estimate_remaining_steps(estimator: PooledEstimator) -> float:
    """Return the steps to the horizon, or an item's mean lifetime so far if that is shorter."""
    step_count, replacement_count = estimator.counters[_STEPS], estimator.counters[_REPLACEMENTS]
    lifetime = step_count * estimator.estimates.item_count / replacement_count if replacement_count else math.inf
    return min(max(estimator.horizon - step_count, 0.0), lifetime)


@jit_inline
def _make_item_dominant(estimates: CtrEstimates, item: int) -> None:
    """Give `item` a CTR above all others for every group, so that any mixture policy features it."""
    ctr, item_count = estimates.ctr, estimates.item_count
    for group in range(estimates.group_count):
        max_ctr = estimates.max_ctr[group]
        for cell in range(group * item_count, (group + 1) * item_count):
            max_ctr = max(max_ctr, ctr[to_index(cell)])
        ctr[group * item_count + item] = 2 * max_ctr


@jit_inline
def _update_item(estimator: PooledEstimator, item: int) -> None:
    """Recompute the means and the bonus of `item`. The logarithm follows the finite-horizon Gittins index."""
    utility_std, cells = update_posterior(estimator.model, item), estimator.model.cells[item]
    visits = _PRIOR_CLICKS_PER_ITEM / _estimate_overall_ctr(estimator)
    for group in range(len(cells)):
        visits += cells[group, VISITS]
        mean = max(cells[group, MEAN], 0.0) ** 2 + cells[group, STD] ** 2
        estimator.means[group * estimator.estimates.item_count + item] = mean
    estimator.bonuses[item] = _OPTIMISM * math.log(1 + estimate_remaining_steps(estimator) / visits) * utility_std


@jit_noinline
def _refit_model(estimator: PooledEstimator) -> None:
    model, counters, overall_ctr = estimator.model, estimator.counters, _estimate_overall_ctr(estimator)
    counters[_NEXT_FIT] = _REFIT_GROWTH * counters[_OUTCOMES] + _MIN_REFIT_INTERVAL
    if counters[_CLICKS] < _WARMUP_CLICKS:
        reset_parameters(model, overall_ctr)
    for iteration in range(4):  # two EM iterations, then the extremes, then the bonuses that depend on them
        for item in range(len(model.cells)):
            _update_item(estimator, item)
        if iteration < 2:
            update_parameters(model, overall_ctr)
        elif iteration == 2:
            estimate_extremes(estimator.calibration, model)
    for group in range(len(model.groups)):
        estimator.estimates.min_ctr[group] = estimator.calibration.extremes[LOWEST, group]
        estimator.estimates.max_ctr[group] = estimator.calibration.extremes[HIGHEST, group]
