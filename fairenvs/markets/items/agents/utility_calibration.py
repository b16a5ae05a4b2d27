"""Estimates each group's lowest and highest CTR, and decides when to feature an item only to measure them.

Utility is normalized by those two CTRs. A policy that equalizes utilities, or holds them at a floor, inherits their
errors. Optimizing welfare never features the worst item enough to learn its CTR.
"""

import math
from typing import NamedTuple

import numpy as np

from fairenvs.compiled import jit_inline, jit_noinline, sample_uniform
from fairenvs.core.arrays import Floats
from fairenvs.markets.items.agents.factor_model import MEAN, STD, UTILITY_SCALE, FactorModel

LOWEST, HIGHEST = 0, 1

_EXPECTED_EXCEEDANCES = 0.3  # an extreme is the value that this many items are expected to exceed
_LOGISTIC_SCALE = 1.7  # the logistic function of 1.7 z approximates the normal distribution function
_BINDING_SCALE = 0.07  # a group's weight falls by the factor e for each such distance of its utility from the minimum
_FLOOR_SCALE = 0.2  # the same for all groups together, by the distance of the minimum above the floor
_MIN_GROUP_WEIGHT, _MIN_COST, _MAX_MIXTURE_WEIGHT = 0.05, 0.1, 0.2
_PRIOR_UTILITY = 0.7  # counts as one recent visit
_VISIT_DECAY = 0.98  # for each call of `select_calibration_item`


class CalibrationGoal(NamedTuple):
    """How much a mixture policy depends on accurate utilities."""

    weight: float = 0.0  # the welfare lost in each step, per unit of standard error in a binding group's utility
    floor: float = 1.0  # no group binds when every utility is far above this value


NO_CALIBRATION = CalibrationGoal()


class UtilityCalibration(NamedTuple):
    """The posterior of each group's extreme CTRs."""

    goal: CalibrationGoal
    extremes: Floats  # [2, group]: the LOWEST and HIGHEST CTR
    extreme_variances: Floats  # [2, group]
    sensitivities: Floats  # [2, item, group]: the derivative of an extreme by the item's CTR; sums to 1 over the items
    group_visits: Floats  # [group], starting at 1
    recent_visits: Floats  # [item]: decaying counts that exclude calibration, which estimate the current mixture
    group_utilities: Floats  # [group]: work array
    group_weights: Floats  # [group]: work array


def create_utility_calibration(group_count: int, item_count: int, goal: CalibrationGoal) -> UtilityCalibration:
    """Allocate the arrays. `estimate_extremes` must run before they are read."""
    return UtilityCalibration(
        goal,
        extremes=np.zeros((2, group_count)),
        extreme_variances=np.zeros((2, group_count)),
        sensitivities=np.zeros((2, item_count, group_count)),
        group_visits=np.ones(group_count),
        recent_visits=np.zeros(item_count),
        group_utilities=np.zeros(group_count),
        group_weights=np.zeros(group_count),
    )


@jit_noinline
def estimate_extremes(calibration: UtilityCalibration, model: FactorModel) -> None:
    """Solve for each extreme by Newton's method, and set the model's utility scales."""
    for group in range(len(model.groups)):
        cells = model.cells[:, group]
        for side in range(2):
            sign, sensitivities = 2.0 * side - 1, calibration.sensitivities[side, :, group]
            threshold, total = -math.inf, 0.0
            for item in range(len(cells)):
                threshold = max(threshold, sign * cells[item, MEAN])
            for _ in range(20):
                exceedances = total = 0.0
                for item in range(len(cells)):
                    slope = _LOGISTIC_SCALE / cells[item, STD]
                    probability = 1 / (1 + math.exp(slope * (threshold - sign * cells[item, MEAN])))
                    sensitivities[item] = slope * probability * (1 - probability)
                    exceedances, total = exceedances + probability, total + sensitivities[item]
                log_error = math.log(exceedances / _EXPECTED_EXCEEDANCES)  # nearly linear in the threshold
                threshold += log_error * exceedances / total
                if abs(log_error) < 0.1:
                    break
            variance, root = 0.0, max(sign * threshold, 0.0)
            for item in range(len(cells)):
                sensitivities[item] /= total
                variance += sensitivities[item] * cells[item, STD] ** 2
            calibration.extremes[side, group] = root * root
            calibration.extreme_variances[side, group] = 4 * root * root * variance
        span = calibration.extremes[HIGHEST, group] - calibration.extremes[LOWEST, group]
        model.groups[group, UTILITY_SCALE] = 1 / max(span, 1e-12)


@jit_inline
def _estimate_utility(calibration: UtilityCalibration, model: FactorModel, item: int, group: int) -> float:
    """Return the utility of the posterior mean CTR."""
    ctr = max(model.cells[item, group, MEAN], 0.0) ** 2 + model.cells[item, group, STD] ** 2
    return (ctr - calibration.extremes[LOWEST, group]) * model.groups[group, UTILITY_SCALE]


@jit_noinline
def select_calibration_item(
    calibration: UtilityCalibration, model: FactorModel, remaining_steps: float, step: int
) -> int:
    """Return an item whose value of information over `remaining_steps` exceeds its cost in utility, or -1.

    The choice among such items is pseudorandom in `step`, so that delayed outcomes do not pile up on one item.
    """
    goal, _, _, sensitivities, group_visits, recent_visits, utilities, weights = calibration
    recent_visit_sum = _update_group_utilities(calibration, model)
    group_count, min_utility, weight_sum, visit_sum = len(utilities), math.inf, 0.0, 0.0
    for group in range(group_count):
        min_utility, visit_sum = min(min_utility, utilities[group]), visit_sum + group_visits[group]
    for group in range(group_count):
        weights[group] = math.exp((min_utility - utilities[group]) / _BINDING_SCALE)
        weight_sum += weights[group]
    scale = goal.weight * remaining_steps * math.exp(min(goal.floor - min_utility, 0.0) / _FLOOR_SCALE)

    selected_item, max_priority = -1, 0.0
    for item in range(len(model.cells)):
        cost = max_value = 0.0
        for group in range(group_count):
            utility, weight = utilities[group], weights[group] / weight_sum
            cost += weight * (utility - _estimate_utility(calibration, model, item, group))
            low, high = sensitivities[LOWEST, item, group], sensitivities[HIGHEST, item, group]
            cell, utility_scale = model.cells[item, group], model.groups[group, UTILITY_SCALE]
            # A visit of the group has the precision 4 on the scale of √ctr.
            covariance = ((1 - utility) * low + utility * high) * 2 * cell[MEAN] * utility_scale * cell[STD] ** 2
            variance_reduction = 4 * group_visits[group] / visit_sum * covariance**2 / (low + high + 1e-9)
            standard_error = math.sqrt(_compute_range_variance(calibration, group) * utility_scale**2 + 1e-6)
            max_value = max(max_value, (weight + _MIN_GROUP_WEIGHT) * variance_reduction / standard_error)
        ratio = scale * max_value / max(cost, _MIN_COST)
        # An item with much weight in the mixture is measured anyway, and more weight would unbalance the utilities.
        if ratio > 1 and recent_visits[item] < _MAX_MIXTURE_WEIGHT * recent_visit_sum:
            priority = ratio * sample_uniform(step, 0, item)
            if priority > max_priority:
                selected_item, max_priority = item, priority
    return selected_item


@jit_noinline
def estimate_utility_error(calibration: UtilityCalibration, model: FactorModel) -> float:
    """Return the largest standard error of a utility that may be the lowest. Call `select_calibration_item` first."""
    utilities, recent_visits = calibration.group_utilities, calibration.recent_visits
    min_utility, visit_sum, max_error = math.inf, 1.0, 0.0
    for group in range(len(utilities)):
        min_utility = min(min_utility, utilities[group])
    for item in range(len(recent_visits)):
        visit_sum += recent_visits[item]
    for group in range(len(utilities)):
        variance = _compute_range_variance(calibration, group)
        for item in range(len(recent_visits)):
            cell = model.cells[item, group]
            variance += (recent_visits[item] / visit_sum * 2 * cell[MEAN] * cell[STD]) ** 2
        error = math.sqrt(variance) * model.groups[group, UTILITY_SCALE]
        if utilities[group] < min_utility + 2 * error:
            max_error = max(max_error, error)
    return min(max_error, 1.0)


@jit_inline
def _compute_range_variance(calibration: UtilityCalibration, group: int) -> float:
    """Return the variance, in squared CTR, that the two extremes contribute to the group's current utility."""
    utility, variances = calibration.group_utilities[group], calibration.extreme_variances
    return (1 - utility) ** 2 * variances[LOWEST, group] + utility**2 * variances[HIGHEST, group]


@jit_inline
def _update_group_utilities(calibration: UtilityCalibration, model: FactorModel) -> float:
    """Decay `recent_visits`, set `group_utilities` from them, and return their sum plus 1."""
    recent_visits, visit_sum = calibration.recent_visits, 1.0
    for item in range(len(recent_visits)):
        recent_visits[item] *= _VISIT_DECAY
        visit_sum += recent_visits[item]
    for group in range(len(model.groups)):
        utility_sum = _PRIOR_UTILITY
        for item in range(len(recent_visits)):
            utility_sum += recent_visits[item] * _estimate_utility(calibration, model, item, group)
        calibration.group_utilities[group] = min(utility_sum / visit_sum, 1.0)
    return visit_sum
