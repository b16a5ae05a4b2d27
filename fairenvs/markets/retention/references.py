"""Policies that know the model: the best steady mixture, and the optimal policy for a small population."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_choice
from fairenvs.markets.retention.model import RetentionModel
from fairenvs.markets.retention.steady_solvers import MIN_RETURN_RATE, OBJECTIVES, SteadySolver, create_steady_solver
from fairenvs.numerics.jit import specialize_kernel

MAX_START_COUNT = 64
START_CELL_BUDGET = 10**6  # the number of starts of the local search, times the size of the CTR table
MAX_POLICY_SIZE = 10**8  # states × horizon
MAX_TABLE_CELLS = 10**7  # states × (groups + items)
MAX_INDUCTION_WORK = 10**9  # that, times the horizon
MAX_INDUCTION_HORIZON = 10**6


class SteadyMixture(NamedTuple):
    """A fixed mixture of items and its steady state.

    Attributes:
        weights: The probability of each item.
        active_shares: Each group's share of active members.
        utilities: Each group's utility per member.
        clicks_per_tick: The expected clicks per tick.
    """

    weights: Floats
    active_shares: Floats
    utilities: Floats
    clicks_per_tick: float


class OptimalPolicy(NamedTuple):
    """The click-maximizing policy that observes the active counts, but not the group of the person selected.

    Attributes:
        items: The item to show, indexed by the tick and then by each group's number of active members.
        expected_clicks: Its expected clicks in an episode.
    """

    items: NDArray[np.unsignedinteger[Any]]
    expected_clicks: float


def solve_steady_mixture(env: Any, objective: str = "clicks") -> SteadyMixture:
    """Find the group-blind mixture of items with the best steady state.

    Args:
        env: A `UserRetention-v0` environment.
        objective: `clicks`, or the name of a principle, which applies to the utilities per member. The egalitarian
            optimum is exact. The others are the best of local searches from up to `MAX_START_COUNT` items.

    Returns:
        The mixture and its steady state.
    """
    model = _get_model(env)
    weights = compute_steady_weights(model, validate_choice(objective, OBJECTIVES, "objective"))
    mean_churn, market = model.churn @ weights, model.market
    active_shares = 1 - mean_churn / np.maximum(model.return_rate + mean_churn, np.finfo(float).tiny)
    clicks = (active_shares * (market.ctr @ weights)) @ model.sizes / model.population
    return SteadyMixture(weights, active_shares, active_shares * (market.utilities @ weights), float(clicks))


def compute_steady_weights(model: RetentionModel, objective: str) -> Floats:
    """Return the probability of each item in the best steady mixture for `objective`."""
    gains = (model.market.ctr if objective == "clicks" else model.market.utilities).copy()
    start_count = min(max(START_CELL_BUDGET // gains.size, 1), MAX_START_COUNT)
    solver = create_steady_solver(objective, model.sizes / model.population, gains.shape[1], start_count, 1e-9)
    ratios = model.churn / max(model.return_rate, MIN_RETURN_RATE)
    support_size = specialize_kernel(_run_solver, solver)(solver, gains, ratios)
    weights = np.bincount(solver.items[:support_size], solver.weights[:support_size], gains.shape[1])
    return weights / weights.sum()


def _run_solver(solver: SteadySolver, gains: Floats, ratios: Floats) -> int:
    return solver.maximize_steady_value(gains, ratios)


def solve_retention_policy(env: Any) -> OptimalPolicy:
    """Find the click-maximizing policy by backward induction over the active counts, with one decision per tick.

    Args:
        env: A `UserRetention-v0` environment with a small population and horizon.

    Returns:
        The policy and its expected clicks.

    Raises:
        InputError: The number of states, items or ticks is past a limit.
    """
    model, horizon = _get_model(env), env.unwrapped.config.horizon
    shape, item_count = tuple((model.sizes + 1).tolist()), model.churn.shape[1]
    state_count = math.prod(shape)
    cell_count = state_count * (len(shape) + item_count)
    for name, size, limit in (
        ("states × horizon", state_count * horizon, MAX_POLICY_SIZE),
        ("states × (groups + items)", cell_count, MAX_TABLE_CELLS),
        ("states × (groups + items) × horizon", cell_count * horizon, MAX_INDUCTION_WORK),
        ("horizon", horizon, MAX_INDUCTION_HORIZON),
    ):
        if size > limit:
            raise InputError(
                f"Backward induction needs {name} of at most {limit:,}, where states is the product of each group's "
                "size plus 1. Lower population or horizon, or use solve_steady_mixture."
            )
    counts = np.indices(shape).reshape(len(shape), -1).T
    states, strides = np.arange(state_count)[:, None], np.cumprod([1, *shape[:0:-1]])[::-1]
    after_departure, after_return = states - strides * (counts > 0), states + strides * (counts < model.sizes)
    visit_probability = counts / model.population
    return_probability = (model.sizes - counts) / model.population * model.return_rate
    expected_clicks = visit_probability @ model.market.ctr

    items = np.empty((horizon, state_count), np.min_scalar_type(item_count))
    values = np.zeros(state_count)
    for t in reversed(range(horizon)):
        departure_loss = values[:, None] - values[after_departure]
        action_values = expected_clicks - (visit_probability * departure_loss) @ model.churn
        items[t] = action_values.argmax(axis=1)
        return_gain = (return_probability * (values[after_return] - values[:, None])).sum(axis=1)
        values = values + action_values.max(axis=1) + return_gain
    return OptimalPolicy(items.reshape(horizon, *shape), float(values[-1]))


def _get_model(env: Any) -> RetentionModel:
    model = getattr(getattr(env, "unwrapped", None), "model", None)
    if not isinstance(model, RetentionModel):
        raise InputError(f'env must be an environment from gym.make("UserRetention-v0"); got {env!r}.')
    return model
