"""The hindsight linear programme: the most surplus under the budget and a linear criterion, with all prices known.

It maximizes Σ x (value - price) over x in [0, 1], subject to Σ x price ≤ budget and to equal rates in all groups.
"""

from typing import NamedTuple

import numpy as np

from fairenvs.core.arrays import Floats, Ints
from fairenvs.fairness.criteria import get_linear_criterion
from fairenvs.markets.auction.task import AuctionAudience

RELATIVE_TOLERANCE = 1e-12
MAX_ITERATIONS = 200
RATE_BISECTION_STEPS = 60


class Allocation(NamedTuple):
    """A solution: each auction's probability of being won, and the expected surplus and spend."""

    probabilities: Floats
    surplus: float
    spend: float


def solve_hindsight(
    audience: AuctionAudience, click_value: float, budget: float | None = None, criterion: str | None = None
) -> Allocation:
    """Solve the linear programme, by cutting planes on the budget's dual variable.

    Args:
        audience: The auctions, from `get_audience` of either environment.
        click_value: The value of an impression is `click_value` times its score.
        budget: The maximum spend, or None.
        criterion: The name of a linear criterion, or None for no parity constraint.

    Returns:
        The optimal allocation.
    """
    prices, gains = audience.prices, click_value * audience.scores - audience.prices
    weights, members = np.zeros(len(prices)), []
    if criterion is not None:
        rate = get_linear_criterion(criterion)
        weights = rate.per_user + rate.per_click * audience.scores
        weighted = np.flatnonzero(weights > 0)
        weighted = weighted[np.argsort(audience.groups[weighted], kind="stable")]
        members = np.split(weighted, np.flatnonzero(np.diff(audience.groups[weighted])) + 1) if len(weighted) else []

    def create_allocation(probabilities: Floats) -> Allocation:
        return Allocation(probabilities, float((probabilities * gains).sum()), float((probabilities * prices).sum()))

    upper = create_allocation(_maximize_gain(gains, weights, members))
    if budget is None or upper.spend <= budget:
        return upper
    # The dual function is the maximum of one line per allocation. Evaluate it where the two bracketing lines cross.
    lower = create_allocation(np.zeros(len(prices)))
    for _ in range(MAX_ITERATIONS):
        dual = (upper.surplus - lower.surplus) / (upper.spend - lower.spend)
        best = create_allocation(_maximize_gain(gains - dual * prices, weights, members))
        if best.surplus - lower.surplus - dual * (best.spend - lower.spend) <= RELATIVE_TOLERANCE * upper.surplus:
            break
        upper, lower = (best, lower) if best.spend > budget else (upper, best)
    share = (budget - lower.spend) / (upper.spend - lower.spend)
    return create_allocation(lower.probabilities + share * (upper.probabilities - lower.probabilities))


def _maximize_gain(gains: Floats, weights: Floats, members: list[Ints]) -> Floats:
    """Return the probabilities with the highest total gain that give each group of `members` one weighted rate."""
    probabilities, rankings = (gains > 0).astype(np.float64), []
    with np.errstate(over="ignore"):  # a weight can be subnormal
        for indices in members:
            slopes = gains[indices] / weights[indices]
            order = np.argsort(-slopes)
            rankings.append((indices[order], slopes[order], np.cumsum(weights[indices[order]])))
        # The total gain is concave in the common rate, so bisect on its slope.
        low, high = 0.0, 1.0
        for _ in range(RATE_BISECTION_STEPS if members else 0):
            rate = (low + high) / 2
            slope = sum(sums[-1] * slopes[np.searchsorted(sums, rate * sums[-1])] for _, slopes, sums in rankings)
            low, high = (rate, high) if slope > 0 else (low, rate)
        for indices, _, sums in rankings:
            preceding = np.concatenate([[0.0], sums[:-1]])
            probabilities[indices] = np.clip((low * sums[-1] - preceding) / weights[indices], 0, 1)
    return probabilities
