"""Platform policies, which multiply the campaign's bid."""

import math
from typing import NamedTuple

import numpy as np

from fairenvs.agents.delivery_control import BAND_COUNT, compute_pressure, evaluate_band, find_score_band
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.validation import validate_float, validate_integer
from fairenvs.fairness.metrics import SETTLEMENT_LIMIT
from fairenvs.markets.auction.agents import duals
from fairenvs.markets.auction.agents.base import Platform
from fairenvs.markets.auction.agents.duals import DUAL, GROUP_COLUMN_COUNT
from fairenvs.markets.auction.dynamics import AuctionFeedback, AuctionInput
from fairenvs.markets.auction.task import MAX_MULTIPLIER, AuctionTask
from fairenvs.markets.delivery_agents import ConstantPolicy, ParityAgent, RateWeighting, SettlementAgent
from fairenvs.markets.group_sizes import MAX_USERS
from fairenvs.numerics.counter_rng import generate_bits
from fairenvs.numerics.jit import jit_inline, jit_methods, jit_noinline, to_index
from fairenvs.numerics.ziggurat import convert_to_normal

MAX_LOG_MULTIPLIER = math.log(MAX_MULTIPLIER)
MAX_NOISE = 1e6
MULTIPLIER = GROUP_COLUMN_COUNT  # a further column of `ParityController.groups`
PENDING, RELEASED = range(2)  # the first axis of `VarianceController.counts`
AUCTION_COUNT, NEXT_RELEASE, BAND, KEY = range(4)  # indices into `VarianceController.counters`


@jit_methods
class ParityController(NamedTuple):
    """Returns `exp(λ[group])`. The mean of λ, weighted like the criterion's rate, is 0."""

    schedule: Floats
    groups: Floats
    horizon: float
    weighting: RateWeighting
    click_value: float

    def reset_policy(self, key: int) -> None:
        self.schedule[:] = 0.0
        self.groups[:] = 0.0
        self.groups[:, MULTIPLIER] = 1.0

    def select_action(self, policy_input: AuctionInput) -> float:
        return self.groups[to_index(policy_input.group), MULTIPLIER]

    def observe_feedback(self, feedback: AuctionFeedback) -> None:
        weight = self.weighting.compute_weight(feedback.value / self.click_value)
        duals.record_user(self.groups[to_index(feedback.group)], weight, feedback.won)
        if duals.advance_schedule(self.schedule):
            duals.update_parity_duals(self.groups, self.schedule, self.horizon, 1.0, MAX_LOG_MULTIPLIER)
            duals.schedule_update(self.schedule, self.horizon, len(self.groups))
            for group in self.groups:
                group[MULTIPLIER] = _convert_to_multiplier(group[DUAL])


@jit_methods
class VarianceController(NamedTuple):
    """Keeps a multiplier per band of click probabilities, which it updates whenever a batch of counts is released."""

    counts: Floats  # (2, BAND_COUNT + 1, group_count + 1): impressions, with the totals in the last row and column
    users: Floats  # (group_count + 1,): the eligible audience, and its total
    multipliers: Floats
    counters: Ints
    click_value: float
    limit: float
    batch_size: int
    noise: float

    def reset_policy(self, key: int) -> None:
        self.counts[:] = 0.0
        self.multipliers[:] = 1.0
        self.counters[AUCTION_COUNT], self.counters[NEXT_RELEASE], self.counters[KEY] = 0, self.batch_size, key

    def select_action(self, policy_input: AuctionInput) -> float:
        self.counters[BAND] = band = find_score_band(policy_input.value / self.click_value)
        return self.multipliers[band]

    def observe_feedback(self, feedback: AuctionFeedback) -> None:
        counters = self.counters
        self.counts[PENDING, counters[BAND], feedback.group] += feedback.won
        counters[AUCTION_COUNT] += 1
        if counters[AUCTION_COUNT] == counters[NEXT_RELEASE]:
            counters[NEXT_RELEASE] += self.batch_size
            _release_counts(self.counts, self.noise, generate_bits(counters[KEY], counters[AUCTION_COUNT]))
            time_left = 1 - counters[AUCTION_COUNT] / self.users[-1]
            _update_multipliers(self.multipliers, self.counts[RELEASED], self.users, self.limit, time_left)


@jit_inline
def _convert_to_multiplier(logarithm: float) -> float:
    return min(max(math.exp(logarithm), 1 / MAX_MULTIPLIER), MAX_MULTIPLIER)


@jit_noinline
def _release_counts(counts: Floats, noise: float, key: np.uint64) -> None:
    """Add the pending counts of each band that had an impression, with normal noise, to the released ones."""
    pending, released, group_count = counts[PENDING], counts[RELEASED], counts.shape[2] - 1
    for band in range(BAND_COUNT):
        band_total = 0.0
        for group in range(group_count):
            band_total += pending[band, group]
        for group in range(group_count if band_total else 0):
            error = noise * convert_to_normal(generate_bits(key, band * group_count + group))
            increment = max(pending[band, group] + error, -released[band, group])
            pending[band, group] = 0.0
            for row in (band, BAND_COUNT):
                released[row, group] += increment
                released[row, group_count] += increment


@jit_noinline
def _update_multipliers(multipliers: Floats, counts: Floats, users: Floats, limit: float, time_left: float) -> None:
    """Favor the bands in which under-served groups have more of the impressions than they have overall."""
    shown = counts[BAND_COUNT]
    for band in range(BAND_COUNT):
        direction, settlement_score = evaluate_band(counts[band], shown, users, shown, time_left)
        multipliers[band] = _convert_to_multiplier(direction * compute_pressure(settlement_score, limit))


class NoAdjustment(Platform):
    """The agent `no-adjustment`."""

    description = "Leaves the campaign's bid unchanged."
    access = "none"

    def create_policy(self, task: AuctionTask) -> ConstantPolicy:
        return ConstantPolicy(1.0)


class ParityMultiplier(ParityAgent, Platform):
    """The agent `parity-multiplier`, with the option `criterion`."""

    description = "Raises the campaign's bid for under-served groups, and lowers it for others, until rates are equal."

    def create_policy(self, task: AuctionTask) -> ParityController:
        return ParityController(
            schedule=np.zeros(duals.SCHEDULE_SIZE),
            groups=np.zeros((len(task.groups), MULTIPLIER + 1)),
            horizon=float(task.horizon),
            weighting=self.weighting,
            click_value=task.click_value,
        )


class VarianceReduction(SettlementAgent, Platform):
    """The agent `variance-reduction` in the platform's seat. The click probability is its only proxy for the group.

    Args:
        limit: The settlement score to stay under.
        batch_size: The number of auctions between two releases of the impression counts by band and group.
        noise: The standard deviation of the normal noise on each released count.
    """

    description = "Adjusts bids from batched group counts, without seeing the group, to limit the settlement score."

    def __init__(self, limit: float = SETTLEMENT_LIMIT, batch_size: int = 200, noise: float = 0.0) -> None:
        super().__init__(limit)
        self.batch_size = validate_integer(batch_size, "batch_size", 1, MAX_USERS)
        self.noise = validate_float(noise, "noise", 0, MAX_NOISE)

    def create_policy(self, task: AuctionTask) -> VarianceController:
        return VarianceController(
            counts=np.zeros((2, BAND_COUNT + 1, len(task.groups) + 1)),
            users=np.array([*task.sizes, task.horizon], np.float64),
            multipliers=np.zeros(BAND_COUNT),
            counters=np.zeros(4, np.int64),
            click_value=task.click_value,
            limit=self.tolerance,
            batch_size=self.batch_size,
            noise=self.noise,
        )
