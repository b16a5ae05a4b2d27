"""The policy of `egalitarian,learner=pooled`: it maximizes the posterior expectation of the run's lowest utility.

With V the utilities and x the run's projected mixture, the regret is R = max_ψ min_k (Vψ)_k - min_k (Vx)_k. Each update
draws one V from the posterior, and adds it to two moving averages:

- The gradient of E[min_k (Vx)_k] by x: the row of the sample's worst-off group. Following it is the stochastic
  Frank-Wolfe method. Since x includes the past visits, the policy compensates for earlier errors.
- The derivative of E[R] by each posterior standard deviation, which is E[∂R/∂√ctr × deviation / STD]. It gives the
  value of a visit's information, both about better items and about the extreme CTRs that normalize V.

The policy features the item with the highest sum of the gradient, that value, and the estimator's exploration bonus.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fairenvs.compiled import jit_inline, jit_methods, jit_noinline
from fairenvs.core.arrays import Floats, Ints
from fairenvs.fairness.mixture.solve import LinearSolver, create_linear_solver
from fairenvs.markets.items.agents.ctr_estimators import Prior
from fairenvs.markets.items.agents.factor_model import MEAN, STD, VISITS, sample_deviations
from fairenvs.markets.items.agents.pooled_estimator import (
    PooledEstimator,
    create_pooled_estimator,
    estimate_remaining_steps,
)
from fairenvs.markets.items.dynamics import ItemInput
from fairenvs.numerics.reductions import compute_dot_product
from fairenvs.numerics.simd import allocate_aligned

# The steps between updates are 1 + √step / 20, plus one for every 256 cells up to 7, which bounds the time per step.
_UPDATE_INTERVAL_GROWTH, _CELLS_PER_EXTRA_STEP, _MAX_EXTRA_STEPS = 1 / 20, 256, 7
_GRADIENT_WINDOW, _SENSITIVITY_WINDOW, _MIXTURE_WINDOW = 55, 220, 300  # of the moving averages, in updates
_INFORMATION_WEIGHT, _BONUS_WEIGHT = 0.55, 1.4
_PRIOR_SCALE, _DEVIATION_SCALE = 1.28, 1.12  # widen the prior and the samples, which increases exploration
_PRIOR_VISITS = 100  # added to an item's counts, in the fraction of its visits whose outcome has arrived
# The past's weight in x is 2.5 × (step / horizon)^1.2 times the current mixture's. The exact factor, step / remaining
# steps, is unbounded, and would leave the whole correction to the last visitors.
_COMPENSATION, _COMPENSATION_EXPONENT = 2.5, 1.2

_STEPS, _UPDATES, _NEXT_UPDATE = range(3)


class PosteriorSample(NamedTuple):
    """One sample of the utilities, and the solution of its linear program."""

    deviations: Floats  # [item, group]: of √ctr from its posterior mean
    utilities: Floats  # [group, item]
    scales: Floats  # [group]: 1 / the range of the CTRs, or 0 for an indifferent group
    extreme_items: Ints  # [group, 2]: the items with the lowest and the highest CTR
    optimal_mixture: Floats  # [item]
    prices: Floats  # [group]: the dual solution, which sums to 1
    solver: LinearSolver
    losses: Floats  # [support, group]: 1 - utility, the table of the dual program
    dual_solver: LinearSolver


@jit_methods
class MaximinPolicy(NamedTuple):
    """Features the available item with the highest index. The group enters only through `observe_feedback`."""

    learner: PooledEstimator
    sample: PosteriorSample
    visits: Floats  # [item], starting at 1: includes the visits whose outcome is delayed
    recent_visits: Floats  # [item]: decaying counts, which estimate the current mixture
    projected_mixture: Floats  # [item]: x
    group_visits: Floats  # [group]
    group_clicks: Floats  # [group]
    gradient: Floats  # [item]
    sensitivities: Floats  # [item, group]: the derivative of the expected regret by the posterior's STD
    indices: Floats  # [item]
    counters: Ints

    def select_action(self, policy_input: ItemInput) -> int:
        self.learner.update_model()
        if self.counters[_STEPS] >= self.counters[_NEXT_UPDATE]:
            _update_policy(self)
        self.learner.count_step()
        self.counters[_STEPS] += 1
        best_item, max_index = policy_input.available_items[0], -math.inf
        for item in policy_input.available_items:
            if self.indices[item] > max_index:
                best_item, max_index = item, self.indices[item]
        self.visits[best_item] += 1
        self.recent_visits[best_item] += 1
        return best_item

    def observe_feedback(self, feedback: Any) -> None:
        self.learner.record_outcome(feedback.group, feedback.action, feedback.reward)
        self.group_visits[feedback.group] += 1
        self.group_clicks[feedback.group] += feedback.reward > 0

    def reset_item(self, item: int) -> None:
        self.learner.reset_item(item)
        self.visits[item] = self.recent_visits[item] = 1


def create_maximin_policy(
    group_count: int, item_count: int, horizon: int, prior: Prior, rng: np.random.Generator
) -> MaximinPolicy:
    """Return the policy before any visit. `prior` is that of the overall CTR."""
    max_support_size = min(group_count, item_count)
    sample = PosteriorSample(
        deviations=np.zeros((item_count, group_count)),
        utilities=allocate_aligned(group_count, item_count),
        scales=np.zeros(group_count),
        extreme_items=np.zeros((group_count, 2), np.int64),
        optimal_mixture=np.zeros(item_count),
        prices=np.zeros(group_count),
        solver=create_linear_solver(group_count, item_count, 1.0),
        losses=allocate_aligned(max_support_size, group_count),
        dual_solver=create_linear_solver(max_support_size, group_count, 1.0),
    )
    return MaximinPolicy(
        learner=create_pooled_estimator(group_count, item_count, horizon, prior, rng, prior_scale=_PRIOR_SCALE),
        sample=sample,
        visits=np.ones(item_count),
        recent_visits=np.ones(item_count),
        projected_mixture=allocate_aligned(item_count),
        group_visits=np.zeros(group_count),
        group_clicks=np.zeros(group_count),
        gradient=np.zeros(item_count),
        sensitivities=np.zeros((item_count, group_count)),
        indices=np.zeros(item_count),
        counters=np.zeros(3, np.int64),
    )


@jit_noinline
def _update_policy(policy: MaximinPolicy) -> None:
    """Draw one posterior sample, add it to the moving averages, and recompute `indices`."""
    counters, utilities, item_count = policy.counters, policy.sample.utilities, len(policy.indices)
    step = counters[_STEPS]
    extra_steps = min(policy.sensitivities.size // _CELLS_PER_EXTRA_STEP, _MAX_EXTRA_STEPS)
    counters[_NEXT_UPDATE] = step + 1 + extra_steps + int(_UPDATE_INTERVAL_GROWTH * math.sqrt(step))
    counters[_UPDATES] += 1
    _project_mixture(policy, min(step / policy.learner.horizon, 1.0))
    _sample_utilities(policy)
    optimal_welfare = _solve_sample(policy.sample, item_count)

    worst_group, welfare = 0, math.inf
    for group in range(len(utilities)):
        utility = compute_dot_product(policy.projected_mixture, utilities[group], item_count)
        if utility < welfare:
            worst_group, welfare = group, utility
    rate = 1 / min(counters[_UPDATES], _GRADIENT_WINDOW)
    for item in range(item_count):
        policy.gradient[item] += rate * (utilities[worst_group, item] - policy.gradient[item])
    _update_sensitivities(policy, optimal_welfare, worst_group, welfare)
    _update_indices(policy)


@jit_inline
def _project_mixture(policy: MaximinPolicy, progress: float) -> None:
    """Decay `recent_visits`, and average the past and the current mixture. `progress` is step / horizon."""
    visits, recent_visits = policy.visits, policy.recent_visits
    visit_sum = recent_visit_sum = 0.0
    for item in range(len(visits)):
        recent_visits[item] *= 1 - 1 / _MIXTURE_WINDOW
        visit_sum, recent_visit_sum = visit_sum + visits[item], recent_visit_sum + recent_visits[item]
    factor = _COMPENSATION * progress**_COMPENSATION_EXPONENT
    past_weight, recent_weight = factor / (1 + factor) / visit_sum, 1 / (1 + factor) / recent_visit_sum
    for item in range(len(visits)):
        policy.projected_mixture[item] = past_weight * visits[item] + recent_weight * recent_visits[item]


@jit_inline
def _sample_utilities(policy: MaximinPolicy) -> None:
    """Sample every CTR from the posterior, and min-max normalize each group's."""
    model, sample, item_count = policy.learner.model, policy.sample, len(policy.indices)
    for item in range(item_count):
        sample_deviations(model, item, policy.learner.normals, sample.deviations[item])
        for group in range(len(sample.scales)):
            sample.deviations[item, group] *= _DEVIATION_SCALE
            root = max(model.cells[item, group, MEAN] + sample.deviations[item, group], 0.0)
            sample.utilities[group, item] = root * root
    for group in range(len(sample.scales)):
        row, min_ctr, max_ctr = sample.utilities[group], math.inf, -math.inf
        for item in range(item_count):
            if row[item] < min_ctr:
                sample.extreme_items[group, 0], min_ctr = item, row[item]
            if row[item] > max_ctr:
                sample.extreme_items[group, 1], max_ctr = item, row[item]
        scale = 0.0 if min_ctr == max_ctr or _appears_indifferent(policy, group) else 1 / (max_ctr - min_ctr)
        sample.scales[group] = scale
        for item in range(item_count):
            row[item] = 1 - (max_ctr - row[item]) * scale


@jit_inline
def _appears_indifferent(policy: MaximinPolicy, group: int) -> bool:
    """Return whether all outcomes of `group` are equal, and every item has had more than the root of their number.

    Such a group's sampled utilities are noise that no number of visits reduces. The required number of visits keeps
    growing, so a group with a low positive CTR is not excluded permanently.
    """
    cells, visit_count = policy.learner.model.cells, policy.group_visits[group]
    if 0 < policy.group_clicks[group] < visit_count:
        return False
    min_visits = math.inf
    for item in range(len(cells)):
        min_visits = min(min_visits, cells[item, group, VISITS])
    return min_visits**2 > visit_count


@jit_inline
def _solve_sample(sample: PosteriorSample, item_count: int) -> float:
    """Set `optimal_mixture` and `prices`, and return the highest attainable minimum utility."""
    solver, dual_solver, group_count = sample.solver, sample.dual_solver, len(sample.prices)
    support_size = solver.solve(sample.utilities, item_count)
    sample.optimal_mixture.fill(0.0)
    for index in range(support_size):
        sample.optimal_mixture[solver.items[index]] = solver.weights[index]

    # The prices solve the transposed game on the support. Its last item fills the remaining rows.
    for row in range(len(sample.losses)):
        item = solver.items[min(row, support_size - 1)]
        for group in range(group_count):
            sample.losses[row, group] = 1 - sample.utilities[group, item]
    sample.prices.fill(0.0)
    welfare = 0.0
    for index in range(dual_solver.solve(sample.losses, group_count)):
        group, price = dual_solver.items[index], dual_solver.weights[index]
        sample.prices[group] = price
        welfare += price * sample.utilities[group, solver.items[0]]
    return welfare


@jit_inline
def _update_sensitivities(policy: MaximinPolicy, optimal_welfare: float, worst_group: int, welfare: float) -> None:
    """Add the sample's derivative of the regret by each STD to the moving average `sensitivities`."""
    sample, cells = policy.sample, policy.learner.model.cells
    rate = 1 / min(policy.counters[_UPDATES], _SENSITIVITY_WINDOW)
    for item in range(len(cells)):
        for group in range(len(sample.prices)):
            # By the envelope theorem, the prices are the derivative of the optimal welfare by the groups' utilities.
            slope = sample.prices[group] * _differentiate_utility(
                sample, group, item, sample.optimal_mixture[item], optimal_welfare
            )
            if group == worst_group:
                slope -= _differentiate_utility(sample, group, item, policy.projected_mixture[item], welfare)
            policy.sensitivities[item, group] *= 1 - rate
            if slope != 0:
                deviation = sample.deviations[item, group]
                root = max(cells[item, group, MEAN] + deviation, 0.0)
                policy.sensitivities[item, group] += rate * slope * 2 * root * deviation / cells[item, group, STD]


@jit_inline
def _differentiate_utility(sample: PosteriorSample, group: int, item: int, weight: float, utility: float) -> float:
    """Return the derivative of the group's `utility` by the CTR of `item`, which has `weight` in the mixture."""
    if item == sample.extreme_items[group, 0]:
        weight -= 1 - utility
    if item == sample.extreme_items[group, 1]:
        weight -= utility
    return weight * sample.scales[group]


@jit_inline
def _update_indices(policy: MaximinPolicy) -> None:
    """Set each item's index to its gradient plus its value for exploration."""
    cells, outcome_count = policy.learner.model.cells, 1.0
    for group in range(len(policy.group_visits)):
        outcome_count += policy.group_visits[group]
    information_scale = _INFORMATION_WEIGHT * estimate_remaining_steps(policy.learner) / outcome_count
    for item in range(len(cells)):
        regret_reduction = item_outcome_count = 0.0
        for group in range(len(policy.group_visits)):
            # A visit of the group has the precision 4 on the scale of √ctr, so it lowers STD by 2 STD³.
            std_reduction = 2 * cells[item, group, STD] ** 3 * policy.group_visits[group]
            regret_reduction += policy.sensitivities[item, group] * std_reduction
            item_outcome_count += cells[item, group, VISITS]
        exploration = information_scale * max(regret_reduction, 0.0) + _BONUS_WEIGHT * policy.learner.bonuses[item]
        # Delayed outcomes will lower the uncertainty, and without this factor all visits would go to one item.
        observed_fraction = min((item_outcome_count + _PRIOR_VISITS) / (policy.visits[item] + _PRIOR_VISITS), 1.0)
        policy.indices[item] = policy.gradient[item] + observed_fraction * exploration
