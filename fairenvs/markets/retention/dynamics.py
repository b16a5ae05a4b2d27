"""The dynamics of the retention market.

The members of a group are interchangeable, so the state is each group's number of active members, and the members with
the lowest indices are the active ones. Time per tick and memory do not depend on the population.
"""

import math
from typing import Any, Final, NamedTuple

import numpy as np

from fairenvs.compiled import (
    GROUP,
    KEY,
    NEXT_EVENT,
    REWARD,
    TIME,
    UTILITY,
    VISITS,
    EpisodeConfig,
    EpisodeState,
    define_dynamics,
    jit_inline,
    sample_uniform,
    to_index,
)
from fairenvs.core.arrays import Floats, Ints
from fairenvs.markets.items.dynamics import CLICK_STREAM, GROUP_STREAM, ItemInput
from fairenvs.markets.items.metrics import CTR
from fairenvs.markets.retention.metrics import ACTIVE_SUM, DEPARTURES, EARLIER_DEPARTURES, TICKS, WINDOW_START
from fairenvs.markets.retention.model import RetentionModel
from fairenvs.numerics.categorical import GuideTable, create_guide_table, sample_category
from fairenvs.numerics.counter_rng import STREAM_COUNT, generate_bits

SWITCH_STREAM = 3
BLOCK_SIZE = 120  # ticks sampled at a time within a step
COUNT_BITS = 20
MAX_TICKS_PER_CALL = 2**COUNT_BITS - 1  # also the mask of one count
DRAW_RANGE, _UNUSED_BITS = 2.0**53, np.uint64(11)  # `sample_uniform` uses the high 53 of 64 bits
# Columns of `bounds`. Whether the person is active selects one of the first two.
RETURN_BOUND, CHURN_BOUND, CLICK_BOUND, ACTIVE_BOUND = range(4)
LEFT, VISITED = range(2)  # indices into `EpisodeState.step_info`
ITEM, STEP_END = range(2)  # indices into `RetentionState.step`

# The group, twice; the person's index within it; and the uniform numbers that decide a click and a change of state.
Visitor = tuple[int, int, float, float, float]
MEMBER: Final = 2
CLICK_DRAW: Final = 3
SWITCH_DRAW: Final = 4


class RetentionState(NamedTuple):
    """The market's state. The active counts follow from the column `DEPARTURES` of the totals."""

    step: Ints  # the item of the current step, and the tick at which the step ends


class RetentionFeedback(NamedTuple):
    """`Feedback`, and whether the visitor became inactive."""

    group: int
    action: Any
    reward: float
    left: bool


@define_dynamics
class PerVisitDynamics(NamedTuple):
    """Each tick selects one person. An active one visits and may leave, and an inactive one may return.

    The agent acts at each visit, with the observation of the featuring market.
    """

    config: EpisodeConfig
    group_table: GuideTable
    sizes: Floats
    first_members: Floats  # the index in the population of each group's first member
    population: float
    ctr: Floats
    utilities: Floats
    churn: Floats
    return_rate: float
    items: Ints
    # Only `PerStepDynamics` uses the remaining fields.
    ticks_per_step: int
    observes_groups: bool  # whether the observation has each group's active share, or only the total
    # Scratch space of `_apply_ticks`.
    block: Ints  # [field, BLOCK_SIZE]: visitors, whose draws are multiplied by `DRAW_RANGE`
    bounds: Ints  # [group, 4]: what those fields are compared with
    packed_counts: Ints  # [group]: ticks, visits and clicks, in `COUNT_BITS` bits each

    def process_market_event(self, state: EpisodeState, t: int) -> int:
        window_start = self.config.window_start
        for group in range(len(self.sizes)):
            state.totals[group, WINDOW_START] = -window_start if t < window_start else 0
            if t == window_start:
                state.totals[group, EARLIER_DEPARTURES] = state.totals[group, DEPARTURES]
        return self.config.horizon

    def sample_visitor(self, state: EpisodeState, key: int, t: int, visitors: Floats, index: int) -> None:
        visitors[MEMBER, index] = sample_uniform(key, GROUP_STREAM, t)
        visitors[CLICK_DRAW, index] = sample_uniform(key, CLICK_STREAM, t)
        visitors[SWITCH_DRAW, index] = sample_uniform(key, SWITCH_STREAM, t)

    def complete_visitors(self, visitors: Floats, start: int, stop: int) -> None:
        groups, members = visitors[GROUP, start:stop], visitors[MEMBER, start:stop]
        for index in range(len(members)):
            groups[index] = group = sample_category(self.group_table, members[index])
            member = members[index] * self.population - self.first_members[group]
            members[index] = min(max(member, 0.0), self.sizes[group] - 1)  # rounding must not leave the group

    def load_visitor(self, visitors: Floats, index: int) -> Visitor:
        group = to_index(visitors[GROUP, index])
        return group, group, visitors[MEMBER, index], visitors[CLICK_DRAW, index], visitors[SWITCH_DRAW, index]

    def write_observation(self, state: EpisodeState, t: int, visitor: Visitor, observation: Any) -> None:
        observation[0] = visitor[GROUP] if self.config.group_in_observation else 0

    def is_valid_action(self, action: Any) -> bool:
        return (action >= 0) & (action < len(self.items))

    def requires_action(self, state: EpisodeState, t: int, visitor: Visitor) -> bool:
        return self.is_active(state, visitor)

    def transition(self, state: EpisodeState, t: int, visitor: Visitor, action: Any) -> float:
        click, left = self.apply_tick(state, visitor, to_index(action), 1.0)
        state.step_info[LEFT], state.step_info[VISITED] = left, 1.0
        return click

    def transition_without_action(self, state: EpisodeState, t: int, visitor: Visitor) -> float:
        totals = state.totals[visitor[GROUP]]
        totals[TICKS] += 1.0
        totals[ACTIVE_SUM] += self.count_active(state, visitor[GROUP])
        if visitor[SWITCH_DRAW] < self.return_rate:
            totals[DEPARTURES] -= 1.0
        return 0.0

    def get_policy_input(self, state: EpisodeState, t: int, visitor: Visitor) -> ItemInput:
        return ItemInput(int(visitor[GROUP]) * self.config.group_in_observation, self.items)

    def update_policy(self, policy: Any, state: EpisodeState, t: int, visitor: Visitor, feedback: Any) -> None:
        left = state.step_info[LEFT] > 0
        policy.observe_feedback(RetentionFeedback(feedback.group, feedback.action, feedback.reward, left))

    def count_active(self, state: EpisodeState, group: int) -> float:
        """Return the number of active members of `group`."""
        return self.sizes[group] - state.totals[group, DEPARTURES]

    def is_active(self, state: EpisodeState, visitor: Visitor) -> bool:
        """Return whether the selected person is active."""
        return visitor[MEMBER] < self.count_active(state, visitor[GROUP])

    def apply_tick(self, state: EpisodeState, visitor: Visitor, item: int, visited: float) -> tuple[float, float]:
        """Return whether the person clicked and left. These and `visited` are 0 or 1, which avoids random branches."""
        group, _, _, click_draw, switch_draw = visitor
        totals, ctr = state.totals[group], self.ctr[group, item]
        click = visited * _compare_below(click_draw, ctr)
        totals[VISITS] += visited
        totals[REWARD] += click
        totals[UTILITY] += visited * self.utilities[group, item]
        totals[CTR] += visited * ctr
        totals[TICKS] += 1.0
        totals[ACTIVE_SUM] += self.count_active(state, group)
        state.item_counts[item] += visited
        # A change of state is rare, and a branch lets the next tick start before this one is complete.
        if switch_draw < visited * self.churn[group, item] + (1.0 - visited) * self.return_rate:
            totals[DEPARTURES] += 2.0 * visited - 1.0
            return click, visited
        return click, 0.0


@define_dynamics
class PerStepDynamics(PerVisitDynamics):
    """The same ticks, with one action for `ticks_per_step` of them. The observation has the active shares."""

    def reset_market(self, state: EpisodeState) -> None:
        state.market.step[STEP_END] = 0

    def write_observation(self, state: EpisodeState, t: int, visitor: Visitor, observation: Any) -> None:
        share_count, active_total = len(self.sizes) if self.observes_groups else 1, 0.0
        for group in range(len(self.sizes)):
            active_total += self.count_active(state, group)
            if self.observes_groups:
                observation[group] = self.count_active(state, group) / self.sizes[group]
        if not self.observes_groups:
            observation[0] = active_total / self.population
        observation[share_count] = 1 - t / self.config.horizon
        if self.config.group_in_observation and self.is_active(state, visitor):
            observation[share_count + 1 + visitor[GROUP]] = 1

    def requires_action(self, state: EpisodeState, t: int, visitor: Visitor) -> bool:
        return t >= state.market.step[STEP_END]

    def transition(self, state: EpisodeState, t: int, visitor: Visitor, action: Any) -> float:
        state.market.step[ITEM], state.market.step[STEP_END] = action, t + self.ticks_per_step
        visited = 1.0 * self.is_active(state, visitor)
        click, left = self.apply_tick(state, visitor, to_index(action), visited)
        if len(state.step_info):
            state.step_info[LEFT], state.step_info[VISITED] = left, visited
        return click

    def transition_without_action(self, state: EpisodeState, t: int, visitor: Visitor) -> float:
        count = min(state.market.step[STEP_END] - t, state.counters[NEXT_EVENT] - t, MAX_TICKS_PER_CALL)
        state.counters[TIME] = t + count - 1
        return _apply_ticks(self, state, to_index(state.market.step[ITEM]), t, count)


@jit_inline
def _apply_ticks(dynamics: PerStepDynamics, state: EpisodeState, item: int, start: int, count: int) -> float:
    """Apply `apply_tick` to `count` ticks with one item, and return their clicks.

    With the item fixed, a tick needs only integer comparisons and one addition to its group's packed counts. The
    totals follow from those counts at the end.
    """
    totals, block, counts, bounds = state.totals, dynamics.block, dynamics.packed_counts, dynamics.bounds
    for group in range(len(counts)):
        counts[group] = 0
        bounds[group, RETURN_BOUND] = math.ceil(dynamics.return_rate * DRAW_RANGE)
        bounds[group, CHURN_BOUND] = math.ceil(dynamics.churn[group, item] * DRAW_RANGE)
        bounds[group, CLICK_BOUND] = math.ceil(dynamics.ctr[group, item] * DRAW_RANGE)
        bounds[group, ACTIVE_BOUND] = _compute_active_bound(dynamics, state, group)
    for block_start in range(start, start + count, BLOCK_SIZE):
        block_size = min(BLOCK_SIZE, start + count - block_start)
        _sample_block(dynamics, state.counters[KEY], block_start, block_size)
        for index in range(block_size):
            group = to_index(block[GROUP, index])
            visited = np.int64(block[MEMBER, index] < bounds[group, ACTIVE_BOUND])
            click = visited & (block[CLICK_DRAW, index] < bounds[group, CLICK_BOUND])
            counts[group] += 1 + (visited << COUNT_BITS) + (click << 2 * COUNT_BITS)
            if block[SWITCH_DRAW, index] < bounds[group, to_index(visited)]:
                # The final active count is added for every tick below, so correct the ticks so far.
                totals[group, ACTIVE_SUM] += (2 * visited - 1) * (counts[group] & MAX_TICKS_PER_CALL)
                totals[group, DEPARTURES] += 2 * visited - 1
                bounds[group, ACTIVE_BOUND] = _compute_active_bound(dynamics, state, group)
    total_clicks = 0.0
    for group in range(len(counts)):
        ticks, visits = counts[group] & MAX_TICKS_PER_CALL, counts[group] >> COUNT_BITS & MAX_TICKS_PER_CALL
        clicks = counts[group] >> 2 * COUNT_BITS
        totals[group, VISITS] += visits
        totals[group, REWARD] += clicks
        totals[group, UTILITY] += visits * dynamics.utilities[group, item]
        totals[group, CTR] += visits * dynamics.ctr[group, item]
        totals[group, TICKS] += ticks
        totals[group, ACTIVE_SUM] += ticks * dynamics.count_active(state, group)
        state.item_counts[item] += visits
        total_clicks += clicks
    return total_clicks


@jit_inline
def _sample_block(dynamics: PerStepDynamics, key: int, start: int, count: int) -> None:
    """Write `count` visitors to `dynamics.block`, as integers, with `MEMBER` as an index in the whole population."""
    block = dynamics.block
    for index in range(count):
        counter = (start + index) * STREAM_COUNT
        block[MEMBER, index] = generate_bits(key, counter + GROUP_STREAM) >> _UNUSED_BITS
        block[CLICK_DRAW, index] = generate_bits(key, counter + CLICK_STREAM) >> _UNUSED_BITS
        block[SWITCH_DRAW, index] = generate_bits(key, counter + SWITCH_STREAM) >> _UNUSED_BITS
    for index in range(count):
        selection = block[MEMBER, index] * (1 / DRAW_RANGE)
        block[GROUP, index] = sample_category(dynamics.group_table, selection)
        block[MEMBER, index] = int(selection * dynamics.population)


@jit_inline
def _compute_active_bound(dynamics: PerStepDynamics, state: EpisodeState, group: int) -> int:
    """Return the index in the population below which a member of `group` is active, allowing for rounding."""
    active_count = dynamics.count_active(state, group)
    if active_count == dynamics.sizes[group]:
        return int(dynamics.population) + 1
    return int(dynamics.first_members[group] + active_count) if active_count > 0 else 0


@jit_inline
def _compare_below(value: float, bound: float) -> float:
    """Return 1 if `value < bound`, and otherwise 0. The sign bit is used, since a comparison compiles to a branch."""
    return 0.5 - math.copysign(0.5, value - bound)


def create_retention_dynamics(
    model: RetentionModel, config: EpisodeConfig, ticks_per_step: int | None, observes_groups: bool
) -> PerVisitDynamics:
    """Create the dynamics of `model`. `ticks_per_step` is None for one step per visit."""
    sizes = model.sizes.astype(np.float64)
    return (PerStepDynamics if ticks_per_step else PerVisitDynamics)(
        config=config,
        group_table=create_guide_table(sizes),
        sizes=sizes,
        first_members=np.cumsum(sizes) - sizes,
        population=float(model.population),
        ctr=model.market.ctr.copy(),
        utilities=model.market.utilities.copy(),
        churn=model.churn.copy(),
        return_rate=model.return_rate,
        items=np.arange(len(model.market.items)),
        ticks_per_step=ticks_per_step or 0,
        observes_groups=observes_groups,
        block=np.zeros((SWITCH_DRAW + 1, BLOCK_SIZE), np.int64),
        bounds=np.zeros((len(sizes), ACTIVE_BOUND + 1), np.int64),
        packed_counts=np.zeros(len(sizes), np.int64),
    )
