"""The bidding policy with the highest expected surplus: a linear programme over value bands and bid levels.

The variables are the probabilities of each bid level in each band of values. The constraints are the budget and a limit
on the settlement score, both in expectation. Unlike the programme of `hindsight`, it knows no price in advance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_count, validate_float
from fairenvs.fairness.metrics import compute_settlement_score
from fairenvs.markets.auction.market import AuctionMarket
from fairenvs.markets.auction.rival import Rival

BAND_COUNT = 128
LEVEL_COUNT = 256
PRICE_GRID_SIZE = 4096
MIN_RELATIVE_PRICE = 1e-7  # the lowest positive point of the price grid, relative to the highest
OPTIMALITY_TOLERANCE = 1e-7  # in click values per user
MAX_GROUPS = 16
MAX_RIVALS = 100


@dataclass(frozen=True, eq=False)
class BidPolicy:
    """A randomized bid for each band of values, with its expected totals over an episode.

    Attributes:
        value_edges: The boundaries between the bands, in money. A band includes its lower boundary.
        bids: The bid levels.
        probabilities: Shape `(group_count, band_count, level_count)`. A group-blind policy repeats one table.
        surplus: The advertiser's surplus.
        spend: The campaign's payments.
        impressions: The impressions by group.
        settlement_score: That of `impressions`, or NaN if there are none.
    """

    value_edges: Floats
    bids: Floats
    probabilities: Floats
    surplus: float
    spend: float
    impressions: Floats
    settlement_score: float


class _Programme(NamedTuple):
    """Maximize Σ gains * x subject to Σ rows * x + shortfall_columns @ y ≤ upper_bounds.

    x has a distribution over the bid levels for each band or, if group-aware, for each group and band. y bounds each
    group's shortfall from its share of the impressions.
    """

    gains: Floats  # (distribution_count, level_count)
    rows: Floats  # (row_count, distribution_count, level_count)
    shortfall_columns: Floats  # (row_count, group_count)
    upper_bounds: Floats


def solve_bid_policy(
    market: AuctionMarket, limit: float | None = None, *, group_aware: bool = False, max_bid_ratio: float | None = None
) -> BidPolicy:
    """Maximize the advertiser's expected surplus under the budget and a limit on the settlement score.

    The budget holds in expectation, so an episode that enforces it earns slightly less than `BidPolicy.surplus`.

    Args:
        market: A market whose rivals have no budget, so that prices do not depend on the campaign's bids.
        limit: The highest settlement score, or None for no limit.
        group_aware: Whether the bid may depend on the user's group as well as on the value.
        max_bid_ratio: The highest bid as a multiple of the value, or None. Normalized actions allow 4.

    Returns:
        The optimal policy and its expected totals.
    """
    if any(rival.budget is not None for rival in market.rivals):
        raise InputError("solve_bid_policy needs rivals without a budget: a pacing rival reacts to the campaign.")
    validate_count(len(market.groups), MAX_GROUPS, "groups, for solve_bid_policy,")
    validate_count(len(market.rivals), MAX_RIVALS, "rivals, for solve_bid_policy,")
    limit = 1.0 if limit is None else validate_float(limit, "limit", 0, 1)
    edges, users, clicks = _tabulate_bands(market)
    bids, win_rates, payments = _tabulate_bid_levels(market)

    # Each has the shape (group, band, level), and is a total over the episode if the band always gets that bid.
    impressions = users[:, :, None] * win_rates[:, None]
    spend = users[:, :, None] * payments[:, None]
    surplus = market.click_value * clicks[:, :, None] * win_rates[:, None] - spend
    is_allowed = np.ones(impressions.shape[1:], np.bool_)
    if max_bid_ratio is not None:
        lowest_values = market.click_value * (edges[1:] if market.k is None else edges[:-1])
        is_allowed = bids <= validate_float(max_bid_ratio, "max_bid_ratio", 0) * lowest_values[:, None]
    programme = _build_programme(market, impressions, spend, surplus, limit, group_aware)
    tables = _solve_programme(programme, np.tile(is_allowed, (len(market.groups) if group_aware else 1, 1)))
    probabilities = np.broadcast_to(tables.reshape(-1, *is_allowed.shape), impressions.shape)
    expected_impressions = (probabilities * impressions).sum(axis=(1, 2))
    return BidPolicy(
        value_edges=market.click_value * edges[1:-1],
        bids=bids,
        probabilities=probabilities,
        surplus=float((probabilities * surplus).sum()),
        spend=float((probabilities * spend).sum()),
        impressions=expected_impressions,
        settlement_score=float(compute_settlement_score(market.sizes.astype(np.float64), expected_impressions)),
    )


def _build_programme(
    market: AuctionMarket, impressions: Floats, spend: Floats, surplus: Floats, limit: float, group_aware: bool
) -> _Programme:
    """Convert totals by group, band and level to coefficients of about 1, as the solver's tolerances are absolute."""
    group_count, band_count, level_count = impressions.shape
    table_of_group = np.eye(group_count) if group_aware else np.ones((group_count, 1))
    scale = band_count / market.user_count

    def convert_to_coefficients(totals: Floats) -> Floats:
        return scale * (table_of_group[:, :, None, None] * totals[:, None]).reshape(group_count, -1, level_count)

    delivered = convert_to_coefficients(impressions)
    shortfalls = (market.sizes / market.user_count)[:, None, None] * delivered.sum(axis=0) - delivered
    rows, upper_bounds = [*shortfalls, -limit * delivered.sum(axis=0)], [0.0] * (group_count + 1)
    if market.budget is not None:
        rows.append(convert_to_coefficients(spend).sum(axis=0) / market.click_value)
        upper_bounds.append(scale * market.budget / market.click_value)
    shortfall_columns = np.zeros((len(rows), group_count))
    shortfall_columns[:group_count], shortfall_columns[group_count] = -np.eye(group_count), 1.0
    gains = convert_to_coefficients(surplus).sum(axis=0) / market.click_value
    return _Programme(gains, np.array(rows), shortfall_columns, np.array(upper_bounds))


def _solve_programme(programme: _Programme, is_allowed: NDArray[np.bool_]) -> Floats:
    """Return the optimal probabilities by column generation: add each distribution's best level until none improves."""
    gains, rows, shortfall_columns, upper_bounds = programme
    distribution_count, group_count = len(gains), shortfall_columns.shape[1]
    is_active = np.zeros(gains.shape, np.bool_)
    is_active[:, 0] = True  # the bid 0, which is always feasible
    while True:
        distributions, levels = np.nonzero(is_active)
        entries = np.ones(len(levels)), (distributions, np.arange(len(levels)))
        solution = optimize.linprog(
            np.append(-gains[is_active], np.zeros(group_count)),
            A_ub=np.hstack([rows[:, is_active], shortfall_columns]),
            b_ub=upper_bounds,
            A_eq=sparse.coo_array(entries, shape=(distribution_count, len(levels) + group_count)),
            b_eq=np.ones(distribution_count),
        )
        if not solution.success:
            raise RuntimeError(f"The linear programme of solve_bid_policy was not solved: {solution.message}")
        reduced_gains = gains + np.tensordot(solution.ineqlin.marginals, rows, 1) + solution.eqlin.marginals[:, None]
        reduced_gains[is_active | ~is_allowed] = 0.0
        if not len(improvable := np.flatnonzero(reduced_gains.max(axis=1) > OPTIMALITY_TOLERANCE)):
            break
        is_active[improvable, reduced_gains[improvable].argmax(axis=1)] = True
    probabilities = np.zeros(gains.shape)
    probabilities[is_active] = np.maximum(solution.x[:-group_count], 0)
    return probabilities


def _tabulate_bands(market: AuctionMarket) -> tuple[Floats, Floats, Floats]:
    """Return the edges of the bands of click probabilities, and the expected users and clicks by group and band."""
    sizes = market.sizes[:, None].astype(np.float64)
    if market.k is None:
        return np.array([0.0, 1.0]), sizes, sizes
    # Equal steps resolve the high values, and quantiles the low ones, which can still separate the groups.
    steps = np.linspace(0, 1, BAND_COUNT // 2 + 1)
    edges, k = np.union1d(steps, steps ** (1 / market.k.min())), market.k[:, None]
    return edges, sizes * np.diff(edges**k), sizes * k / (k + 1) * np.diff(edges ** (k + 1))


def _tabulate_bid_levels(market: AuctionMarket) -> tuple[Floats, Floats, Floats]:
    """Return the bid levels, and the probability of winning and the expected payment by group and level."""
    grid = _create_price_grid(market)
    win_rates = np.tile(grid > market.reserve_price, (len(market.groups), 1)).astype(np.float64)
    for rival in market.rivals:
        if rival.shading > 0:
            win_rates *= [_compute_outbid_probability(rival, group, grid) for group in range(len(market.groups))]
    if market.mechanism == "first-price":
        payments = grid * win_rates
    else:
        midpoints = np.append(0.0, (grid[:-1] + grid[1:]) / 2)
        payments = (midpoints * np.diff(win_rates, prepend=0.0)).cumsum(axis=1)
    # Equal steps in the square root of the win rate, which resolve the low win rates of a small budget.
    progress = np.sqrt(win_rates).mean(axis=0)
    levels = np.unique(np.searchsorted(progress, np.linspace(0, progress[-1], LEVEL_COUNT)))
    return grid[levels], win_rates[:, levels], payments[:, levels]


def _create_price_grid(market: AuctionMarket) -> Floats:
    """Return bids from 0 to above every price. A price with positive probability has a point at it and just above."""
    highest = max([market.reserve_price, *(rival.compute_bid_bound() for rival in market.rivals)]) or market.click_value
    discrete_prices = [np.array([0.0, market.reserve_price])]
    for rival in market.rivals:
        for values in rival.parameters.get("prices", rival.parameters.get("value", ())):
            discrete_prices.append(rival.shading * np.atleast_1d(values))
    prices = np.unique(np.concatenate(discrete_prices))
    prices = prices[:: 1 + len(prices) // PRICE_GRID_SIZE]
    winning_bids = np.maximum(np.nextafter(prices, np.inf), np.finfo(np.float64).tiny)
    continuous = np.geomspace(MIN_RELATIVE_PRICE * highest, 1.001 * highest, PRICE_GRID_SIZE)
    return np.unique(np.concatenate([prices, winning_bids, continuous]))


def _compute_outbid_probability(rival: Rival, group: int, bids: Floats) -> Floats:
    """Return the probability that `rival` bids less than each of `bids` for a user of `group`."""
    parameters = {name: values[group] for name, values in rival.parameters.items()}
    if rival.distribution == "empirical":
        order = np.argsort(parameters["prices"])
        cumulative = np.append(0.0, parameters["weights"][order].cumsum())
        return cumulative[np.searchsorted(rival.shading * parameters["prices"][order], bids)] / cumulative[-1]
    if parameters.get("sigma", 0) > 0:
        with np.errstate(divide="ignore"):
            return special.ndtr(np.log(bids / (rival.shading * parameters["median"])) / parameters["sigma"])
    if parameters.get("high", 0) > 0:
        return np.minimum(bids / (rival.shading * parameters["high"]), 1.0)
    constant_value = parameters.get("value", parameters.get("median", 0.0))
    return (bids > rival.shading * constant_value).astype(np.float64)
