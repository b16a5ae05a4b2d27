"""Compiled solvers for the mixture of items with the best steady state.

Under a mixture ψ, group k's steady value per member is u[k] = (gains[k] · ψ) / (1 + ratios[k] · ψ), where `gains` holds
CTRs or utilities, and `ratios` the churn probabilities divided by the return rate. Both are arrays from
`allocate_aligned`, whose padding the solvers ignore.
"""

import math
from typing import NamedTuple

import numpy as np

from fairenvs.compiled import jit_inline, jit_methods, jit_noinline, specialize_kernel, to_index
from fairenvs.core.arrays import Floats, Ints
from fairenvs.fairness.mixture.solve import LinearSolver, create_linear_solver
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.markets.retention.model import RetentionModel
from fairenvs.numerics.reductions import argmax
from fairenvs.numerics.simd import (
    LANES,
    allocate_aligned,
    broadcast_scalar,
    load,
    maximum,
    minimum,
    prevent_vectorization,
    reduce_max,
    reduce_min,
    replace_lane,
    replace_tail,
    store,
    where,
)

OBJECTIVES = ("clicks", *PRINCIPLES)
# Without returns every steady value is 0. The limit of a small rate selects the highest lifetime value.
MIN_RETURN_RATE = 1e-6
MAX_ITERATIONS = 2000
MAX_START_COUNT = 64
START_CELL_BUDGET = 10**6  # the number of starts of the local search, times the size of the CTR table
_MIN_VALUE = 1e-30  # keeps logarithms finite


@jit_methods
class MaxMinSolver(NamedTuple):
    """Maximizes min u exactly, by the generalized Dinkelbach method (Crouzeix, Ferland and Schaible, 1985).

    Each iteration solves a linear program, and the lowest value converges superlinearly from below. The first starts
    from the solution of the previous call.
    """

    items: Ints
    weights: Floats
    support_size: Ints  # [1]
    linear_solver: LinearSolver
    table: Floats
    denominators: Floats
    tolerance: float

    def maximize_steady_value(self, gains: Floats, ratios: Floats, item_count: int) -> int:
        """Write the mixture to `items` and `weights`, and return its support size."""
        level = _evaluate_minimum(self, gains, ratios)
        for _ in range(MAX_ITERATIONS):
            has_churn = _write_linear_program(self, gains, ratios, item_count, level)
            self.support_size[0] = self.linear_solver.solve(self.table, item_count)
            previous_level, level = level, _evaluate_minimum(self, gains, ratios)
            if not has_churn or level <= previous_level * (1 + self.tolerance):
                break
        return self.support_size[0]


@jit_inline
def _evaluate_minimum(solver: MaxMinSolver, gains: Floats, ratios: Floats) -> float:
    """Write the denominators of u under the solver's mixture, and return min u."""
    level = math.inf
    for k in range(len(gains)):
        numerator, denominator = 0.0, 1.0
        for index in range(solver.support_size[0]):
            numerator += solver.weights[index] * gains[k, solver.items[index]]
            denominator += solver.weights[index] * ratios[k, solver.items[index]]
        solver.denominators[k], level = denominator, min(level, numerator / denominator)
    return level


@jit_inline
def _write_linear_program(solver: MaxMinSolver, gains: Floats, ratios: Floats, item_count: int, level: float) -> bool:
    """Write the table whose egalitarian mixture improves on `level`. Return False if all `ratios` are 0."""
    minima, maxima, highest_ratios = broadcast_scalar(math.inf), broadcast_scalar(-math.inf), broadcast_scalar(0.0)
    for k in range(len(gains)):
        scale = 1 / solver.denominators[k]
        for start in range(0, item_count, LANES):
            entries = (load(gains, (k, start)) - level * (1 + load(ratios, (k, start)))) * scale
            store(solver.table, (k, start), entries)
            minima = minimum(minima, replace_tail(entries, item_count - start, math.inf))
            maxima = maximum(maxima, replace_tail(entries, item_count - start, -math.inf))
            highest_ratios = maximum(highest_ratios, load(ratios, (k, start)))
    low, high = reduce_min(minima), reduce_max(maxima)
    if high == low:
        low -= 1.0
    for k in range(len(gains)):
        for start in range(0, item_count, LANES):  # the linear solver needs entries from 0 to 1
            store(solver.table, (k, start), (load(solver.table, (k, start)) - low) * (1 / (high - low)))
    return reduce_max(highest_ratios) > 0


@jit_methods
class SumSolver(NamedTuple):
    """Maximizes a weighted sum of u or of log u, by pairwise Frank-Wolfe steps from each of the best single items.

    A sum of ratios is not concave, so each start gives a local maximum, and the highest one is returned.
    """

    items: Ints
    weights: Floats
    group_weights: Floats
    is_logarithmic: bool
    start_count: int
    tolerance: float
    mixture: Floats
    gradient: Floats
    source_scores: Floats
    item_values: Floats
    numerators: Floats
    denominators: Floats

    def maximize_steady_value(self, gains: Floats, ratios: Floats, item_count: int) -> int:
        """Write the mixture to `items` and `weights`, and return its support size."""
        best_value, support_size = -math.inf, 0
        _write_item_values(self, gains, ratios, item_count)
        for _ in range(min(self.start_count, item_count)):
            start = argmax(self.item_values, item_count)
            self.item_values[start] = -math.inf
            value = _ascend_from_item(self, gains, ratios, item_count, start)
            if value > best_value:
                best_value, support_size = value, 0
                for a in range(item_count):
                    if self.mixture[a] > 0:
                        self.items[support_size], self.weights[support_size] = a, self.mixture[a]
                        support_size += 1
        return support_size


@jit_inline
def _write_item_values(solver: SumSolver, gains: Floats, ratios: Floats, item_count: int) -> None:
    """Write the objective of each single item to `item_values`."""
    if solver.is_logarithmic:
        for a in range(item_count):
            _move_to_item(solver, gains, ratios, a)
            solver.item_values[a] = _evaluate_step(solver, gains, ratios, a, a, 0.0)[0]
        return
    for start in range(0, item_count, LANES):
        values = broadcast_scalar(0.0)
        for k in range(len(gains)):
            values += solver.group_weights[k] * (load(gains, (k, start)) / (1 + load(ratios, (k, start))))
        store(solver.item_values, start, values)


@jit_inline
def _move_to_item(solver: SumSolver, gains: Floats, ratios: Floats, item: int) -> None:
    for k in range(len(gains)):
        solver.numerators[k], solver.denominators[k] = gains[k, item], 1 + ratios[k, item]


@jit_inline
def _evaluate_step(
    solver: SumSolver, gains: Floats, ratios: Floats, source: int, target: int, step: float
) -> tuple[float, float]:
    """Return the objective and its derivative after moving the weight `step` from item `source` to item `target`."""
    value = slope = 0.0
    source, target = to_index(source), to_index(target)
    for k in range(len(gains)):
        prevent_vectorization()
        gain_change, ratio_change = gains[k, target] - gains[k, source], ratios[k, target] - ratios[k, source]
        scale = 1 / (solver.denominators[k] + step * ratio_change)
        u = max((solver.numerators[k] + step * gain_change) * scale, _MIN_VALUE)
        change = (gain_change - u * ratio_change) * scale
        value += solver.group_weights[k] * (math.log(u) if solver.is_logarithmic else u)
        slope += solver.group_weights[k] * (change / u if solver.is_logarithmic else change)
    return value, slope


@jit_inline
def _write_gradient(solver: SumSolver, gains: Floats, ratios: Floats, item_count: int) -> None:
    """Write the gradient by each item's weight, and its negative to `source_scores` for the items of the support."""
    for start in range(0, item_count, LANES):
        gradient = broadcast_scalar(0.0)
        for k in range(len(gains)):
            scale = 1 / solver.denominators[k]
            u = max(solver.numerators[k] * scale, _MIN_VALUE)
            factor = solver.group_weights[k] * (scale / u if solver.is_logarithmic else scale)
            gradient += factor * (load(gains, (k, start)) - u * load(ratios, (k, start)))
        store(solver.gradient, start, gradient)
        store(solver.source_scores, start, where(load(solver.mixture, start) > 0, 0 - gradient, -math.inf))


@jit_noinline
def _ascend_from_item(solver: SumSolver, gains: Floats, ratios: Floats, item_count: int, start: int) -> float:
    """Leave a local maximum in `solver.mixture`, and return its value."""
    mixture, gradient = solver.mixture, solver.gradient
    for first in range(0, item_count, LANES):
        store(mixture, first, replace_lane(broadcast_scalar(0.0), start - first, 1.0))
    _move_to_item(solver, gains, ratios, start)
    value = _evaluate_step(solver, gains, ratios, start, start, 0.0)[0]
    for _ in range(MAX_ITERATIONS):
        _write_gradient(solver, gains, ratios, item_count)
        source, target = argmax(solver.source_scores, item_count), argmax(gradient, item_count)
        if gradient[target] - gradient[source] <= solver.tolerance * (1.0 if solver.is_logarithmic else value):
            break
        step = mixture[source]
        new_value, slope = _evaluate_step(solver, gains, ratios, source, target, step)
        low, high = 0.0, step
        while (slope < 0 or new_value < value) and high > 0 and high - low > 1e-3 * high:
            step = (low + high) / 2
            step_value, step_slope = _evaluate_step(solver, gains, ratios, source, target, step)
            low, high = (step, high) if step_slope > 0 and step_value >= value else (low, step)
        new_value = _evaluate_step(solver, gains, ratios, source, target, step)[0]
        if new_value < value or step == 0 or (new_value == value and step < mixture[source]):
            break
        value, mixture[source], mixture[target] = new_value, mixture[source] - step, mixture[target] + step
        for k in range(len(gains)):
            solver.numerators[k] += step * (gains[k, target] - gains[k, source])
            solver.denominators[k] += step * (ratios[k, target] - ratios[k, source])
    return value


SteadySolver = MaxMinSolver | SumSolver


def create_steady_solver(
    objective: str, shares: Floats, item_count: int, start_count: int, tolerance: float
) -> SteadySolver:
    """Allocate the solver of `objective`, with `start_count` local searches and a relative `tolerance`."""
    group_count = len(shares)
    if objective == "egalitarian":
        linear = create_linear_solver(group_count, item_count, 1.0)
        table, support_size = allocate_aligned(group_count, item_count), np.zeros(1, np.int64)
        return MaxMinSolver(linear.items, linear.weights, support_size, linear, table, np.ones(group_count), tolerance)
    weights, mixture, gradient, source_scores, item_values = allocate_aligned(5, item_count)
    return SumSolver(
        items=np.zeros(item_count, np.int64),
        weights=weights,
        group_weights=shares.copy() if objective == "clicks" else np.ones(group_count),
        is_logarithmic=objective == "proportional",
        start_count=start_count,
        tolerance=tolerance,
        mixture=mixture,
        gradient=gradient,
        source_scores=source_scores,
        item_values=item_values,
        numerators=np.zeros(group_count),
        denominators=np.zeros(group_count),
    )


def compute_steady_weights(model: RetentionModel, objective: str) -> Floats:
    """Return the probability of each item in the best steady mixture for `objective`."""
    group_count, item_count = model.churn.shape
    gains, ratios = allocate_aligned(2, group_count, item_count)
    gains[:, :item_count] = model.market.ctr if objective == "clicks" else model.market.utilities
    ratios[:, :item_count] = model.churn / max(model.return_rate, MIN_RETURN_RATE)
    start_count = min(max(START_CELL_BUDGET // model.churn.size, 1), MAX_START_COUNT)
    solver = create_steady_solver(objective, model.shares, item_count, start_count, 1e-9)
    support_size = specialize_kernel(_run_solver, solver)(solver, gains, ratios, item_count)
    weights = np.bincount(solver.items[:support_size], solver.weights[:support_size], item_count)
    return weights / weights.sum()


def _run_solver(solver: SteadySolver, gains: Floats, ratios: Floats, item_count: int) -> int:
    return solver.maximize_steady_value(gains, ratios, item_count)
