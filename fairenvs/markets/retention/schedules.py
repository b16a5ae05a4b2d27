"""Schedules, which change the mixture of items over time: their expected values, and the best one for an objective."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import linalg, special

from fairenvs.compiled import specialize_kernel
from fairenvs.core.arrays import Floats, Ints, copy_read_only
from fairenvs.markets.retention.model import RetentionModel
from fairenvs.markets.retention.schedule_search import (
    LOG_SUM,
    MINIMUM,
    SUM,
    BlockTables,
    SearchGoal,
    SearchState,
    search_schedules,
)
from fairenvs.markets.retention.steady_solvers import OBJECTIVES, compute_steady_weights

BLOCK_COUNTS = (40, 160, 640)  # in the scored window, at each resolution of the search
RESTART_COUNT = 100  # at the first resolution
MAX_CANDIDATE_ITEMS = 32
MAX_COMPARED_ITEMS = 256  # in the pairwise test of dominance
MAX_TABLE_CELLS = 10**5  # blocks × candidates × groups, at any resolution but the first
FULL_RESTART_CELLS = 5000  # a larger table gets proportionally fewer restarts
MAX_CACHED_CELLS = 10**4  # groups × items of a cached search, and groups × intervals of its cached means
MAX_MULTIPLIER_COUNT = 12  # searches for one floor
GOALS = frozendict(
    clicks=SearchGoal(1.0, 0.0, SUM),
    utilitarian=SearchGoal(0.0, 1.0, SUM),
    egalitarian=SearchGoal(0.0, 1.0, MINIMUM),
    proportional=SearchGoal(0.0, 1.0, LOG_SUM),
)


class Timing(NamedTuple):
    """The ticks of an episode."""

    horizon: int
    window_start: int  # the first scored tick
    ticks_per_step: int  # 1 if the item can change at each visit


@dataclass(frozen=True, eq=False)
class Schedule:
    """A group-blind policy that depends only on the time: a mixture of items for each segment of ticks.

    Attributes:
        model: The market and its churn.
        timing: The horizon and the scored window.
        starts: The first tick of each segment, ascending from 0.
        weights: The probability of each item, of shape `(segment_count, item_count)`.
    """

    model: RetentionModel
    timing: Timing
    starts: Ints
    weights: Floats

    @property
    def expected_clicks(self) -> float:
        """The expected clicks in the scored window."""
        clicks = self.compute_means(self.model.market.ctr, self.timing.window_start, self.timing.horizon)
        return float(clicks @ self.model.shares) * (self.timing.horizon - self.timing.window_start)

    @property
    def utilities(self) -> Floats:
        """Each group's expected utility per member in the scored window."""
        return self.compute_means(self.model.market.utilities, self.timing.window_start, self.timing.horizon)

    @cached_property
    def minimum_utility(self) -> float:
        """The mean over episodes of the lowest group's utility, if those utilities are independent and normal."""
        means, deviations = self.utilities, self.utility_deviations
        low, high = ((means + sign * 6 * deviations).min() for sign in (-1, 1))
        levels = np.linspace(low, high, 201)
        return float(low + np.trapezoid(special.ndtr((means - levels[:, None]) / deviations).prod(axis=1), levels))

    @cached_property
    def utility_deviations(self) -> Floats:
        """The standard deviation over episodes of each group's utility.

        If a Poisson process selects each person, people are independent. The first two moments of one person's sum of
        (utility - its mean) then follow linear differential equations, with a pair of entries (active, inactive) each.
        """
        model, (horizon, window_start, _) = self.model, self.timing
        items = np.flatnonzero(self.weights.any(axis=0))
        churn, means = model.churn.T[items], self.utilities
        transitions = np.empty((*churn.shape, 2, 2))
        transitions[..., 0, :] = np.stack([1 - churn, churn], axis=-1)
        transitions[..., 1, :] = model.return_rate, 1 - model.return_rate
        rewards = (model.market.utilities.T[items, :, None] * [1, 0] - means[:, None])[..., None]
        rates, first, zero = transitions - np.eye(2), rewards * transitions, np.zeros_like(transitions)
        scored = np.block([[rates, first, rewards * first], [zero, rates, 2 * first], [zero, zero, rates]])
        unscored = np.block([[rates, zero, zero], [zero, rates, zero], [zero, zero, rates]])

        moments = np.tile(np.eye(1, 6), (len(means), 1, 1))
        starts = np.union1d(self.starts, window_start)
        for start, length in zip(starts, np.diff(starts, append=horizon), strict=True):
            weights = self.weights[self.find_segment(start), items]
            generator = np.tensordot(weights, scored if start >= window_start else unscored, 1)
            moments = moments @ linalg.expm(generator * (length / model.population))
        selections_per_person = (horizon - window_start) / model.population
        return np.sqrt(np.maximum(moments[:, 0, 4:].sum(axis=1) / model.sizes / selections_per_person**2, 1e-18))

    def find_segment(self, tick: Any) -> Any:
        """Return the index of the segment that contains `tick`."""
        return np.searchsorted(self.starts, tick, side="right") - 1

    def compute_means(self, gains: Floats, start: Any, stop: Any) -> Floats:
        """Compute each group's expected gain per member, as a mean over the ticks from `start` until `stop`.

        `gains[group, item]` is the gain of a visit. The result has the shape of `start` and a last axis of groups.
        """
        mean_gains, (mean_churn, initial_shares) = self.weights @ gains.T, self._segment_states

        def sum_segment(segment: Ints, tick_count: Ints) -> Floats:
            steady, _, transient = self.model.compute_relaxation(mean_churn[segment], tick_count[..., None])
            active_sum = steady * tick_count[..., None] + (initial_shares[segment] - steady) * transient
            return mean_gains[segment] * active_sum

        earlier_sums = np.zeros_like(mean_gains)
        earlier_sums[1:] = sum_segment(np.arange(len(self.starts) - 1), np.diff(self.starts)).cumsum(axis=0)
        ticks = np.stack([start, stop])
        segments = self.find_segment(ticks)
        sums = earlier_sums[segments] + sum_segment(segments, ticks - self.starts[segments])
        return (sums[1] - sums[0]) / (ticks[1] - ticks[0])[..., None]

    @cached_property
    def _segment_states(self) -> tuple[Floats, Floats]:
        """Each group's churn probability in each segment, and its expected active share at the segment's start."""
        mean_churn = self.weights @ self.model.churn.T
        steady, decay, _ = self.model.compute_relaxation(mean_churn[:-1], np.diff(self.starts)[:, None])
        shares = np.ones_like(mean_churn)
        for index in range(len(steady)):
            shares[index + 1] = steady[index] + (shares[index] - steady[index]) * decay[index]
        return mean_churn, shares


class ScheduleMixture(NamedTuple):
    """Schedules of which one is drawn at the start of each episode.

    Attributes:
        schedules: One or two schedules.
        probabilities: The probability of each.
    """

    schedules: tuple[Schedule, ...]
    probabilities: tuple[float, ...]

    @property
    def expected_clicks(self) -> float:
        """The expected clicks in the scored window."""
        return float(np.dot(self.probabilities, [schedule.expected_clicks for schedule in self.schedules]))

    @property
    def minimum_utility(self) -> float:
        """The mean over episodes of the lowest group's utility."""
        return float(np.dot(self.probabilities, [schedule.minimum_utility for schedule in self.schedules]))


class ScheduleSearch:
    """Finds schedules for one model and timing, first with few blocks of ticks and then with more.

    The candidates of a block are the items and, if the item can change at each visit, the best steady mixtures. A
    search then starts from its objective's steady mixture, so its result is never worse than that.

    Attributes:
        steady_schedules: The schedule that always plays the best steady mixture, by objective.
    """

    def __init__(self, model: RetentionModel, timing: Timing) -> None:
        self.model, self.timing = model, timing
        mixtures = np.array([compute_steady_weights(model, objective) for objective in OBJECTIVES])
        self.steady_schedules = {
            objective: Schedule(model, timing, np.zeros(1, np.int64), weights[None])
            for objective, weights in zip(OBJECTIVES, mixtures, strict=True)
        }
        self._schedules: dict[tuple[str, SearchGoal, int], Schedule] = {}
        self._reference_means: tuple[Any, dict[str, list[Floats]]] = None, {}
        self._highest_clicks = float(model.shares @ model.market.ctr.max(axis=1)) or 1.0  # per tick
        items = np.union1d(_select_candidate_items(model), mixtures.argmax(axis=1))
        self._candidates = 1.0 * (items[:, None] == np.arange(mixtures.shape[1]))
        if timing.ticks_per_step == 1:
            self._candidates = np.vstack([self._candidates, mixtures[mixtures.max(axis=1) < 1]])
        self._resolutions: list[tuple[Ints, BlockTables]] = []
        for block_count in BLOCK_COUNTS:
            starts = _divide_ticks(timing, block_count)
            if self._resolutions:
                is_finer = len(starts) > len(self._resolutions[-1][0])
                if not is_finer or len(starts) * len(self._candidates) * len(model.sizes) > MAX_TABLE_CELLS:
                    break
            self._resolutions.append((starts, self._create_tables(starts)))

    def find_schedule(self, objective: str, restart_count: int = RESTART_COUNT) -> Schedule:
        """Return the best schedule found for `clicks`, or for a principle of the expected utilities."""
        return self._search(objective, GOALS[objective], restart_count)

    def compute_reference_means(self, start: Floats, stop: Floats) -> dict[str, list[Floats]]:
        """Return, by objective, `Schedule.compute_means` of its steady mixture and of its best schedule.

        The gains are CTRs for `clicks`, and otherwise utilities. Every agent of a suite needs the same ticks, so the
        last result is kept.
        """
        key = start.shape, start.tobytes(), stop.tobytes()
        cached_key, means = self._reference_means
        if key != cached_key:
            means = {}
            for objective in OBJECTIVES:
                gains = self.model.market.ctr if objective == "clicks" else self.model.market.utilities
                schedules = self.steady_schedules[objective], self.find_schedule(objective)
                means[objective] = [schedule.compute_means(gains, start, stop) for schedule in schedules]
            if start.size * len(self.model.sizes) <= MAX_CACHED_CELLS:
                self._reference_means = key, means
        return means

    def find_floor_mixture(self, minimum: float, restart_count: int = RESTART_COUNT) -> ScheduleMixture:
        """Return the mixture with the most clicks found whose `minimum_utility` reaches `minimum`, or comes closest.

        Both quantities are means over episodes, so the optimum mixes a schedule below the floor with one above it.
        The slope between the two is the Lagrange multiplier of the next search, whose result replaces one of them.
        """
        below, above = (self.find_schedule(objective, restart_count) for objective in ("clicks", "egalitarian"))
        if minimum == 0 or below.minimum_utility >= minimum:
            return ScheduleMixture((below,), (1.0,))
        # The compiled search has a soft minimum in place of the mean over episodes of the minimum. With this
        # temperature they agree for two normal utilities of equal mean.
        spread = np.linalg.norm(above.utility_deviations[np.argsort(above.utilities)[:2]])
        goal = GOALS["egalitarian"]._replace(temperature=float(spread / np.sqrt(2 * np.pi) / np.log(2)))
        fairest = self._search("egalitarian", goal, restart_count)
        above = max(below, above, fairest, key=lambda schedule: schedule.minimum_utility)
        if above.minimum_utility < minimum:
            return ScheduleMixture((above,), (1.0,))
        click_scale = self._highest_clicks * (self.timing.horizon - self.timing.window_start)
        for _ in range(MAX_MULTIPLIER_COUNT):
            utility_gain = above.minimum_utility - below.minimum_utility
            multiplier = (below.expected_clicks - above.expected_clicks) / utility_gain
            goal = goal._replace(click_weight=1.0, welfare_weight=multiplier / click_scale)
            schedule = self._search("egalitarian", goal, restart_count)
            clicks_on_line = above.expected_clicks + multiplier * (above.minimum_utility - schedule.minimum_utility)
            if schedule.expected_clicks <= clicks_on_line + 1e-9 * click_scale:
                break
            if schedule.minimum_utility >= minimum:
                above = schedule
            else:
                below = schedule
        probability = (above.minimum_utility - minimum) / (above.minimum_utility - below.minimum_utility)
        return ScheduleMixture((above, below), (1 - probability, probability))

    def _search(self, objective: str, goal: SearchGoal, restart_count: int) -> Schedule:
        """Maximize `goal`, starting from the steady mixture of `objective`. Each result is cached."""
        key = objective, goal, restart_count
        if key in self._schedules:
            return self._schedules[key]
        group_count = len(self.model.sizes)
        closest = abs(self._candidates - self.steady_schedules[objective].weights).sum(axis=1).argmin()
        previous_starts, choices = np.zeros(1, np.int64), np.array([closest])
        for starts, tables in self._resolutions:
            block_count = len(starts)
            choices = choices[np.searchsorted(previous_starts, starts, side="right") - 1]
            slopes, totals = np.zeros((2, block_count, group_count)), np.zeros((3, group_count))
            state = SearchState(choices, np.zeros(1), choices.copy(), *slopes, *totals)
            # A sweep smooths the minimum over about the change in utility that one block can make.
            goal = goal._replace(sweep_temperature=max(goal.temperature, 0.4 / block_count))
            count = int(restart_count * min(FULL_RESTART_CELLS / tables.decay.size, 1))
            specialize_kernel(search_schedules, tables, goal, state)(tables, goal, state, count, block_count)
            previous_starts, restart_count = starts, restart_count // 32
        is_change = np.diff(choices, prepend=-1) != 0
        starts, weights = copy_read_only(starts[is_change]), copy_read_only(self._candidates[choices[is_change]])
        return self._schedules.setdefault(key, Schedule(self.model, self.timing, starts, weights))

    def _create_tables(self, starts: Ints) -> BlockTables:
        model, (horizon, window_start, _) = self.model, self.timing
        lengths = np.diff(starts, append=horizon)
        unscored_lengths = np.clip(window_start - starts, 0, lengths)
        # Most blocks have the same lengths, so the closed form is evaluated once for each distinct value.
        distinct, indices = np.unique([lengths, unscored_lengths], return_inverse=True)
        steady, decay, sums = model.compute_relaxation(self._candidates @ model.churn.T, distinct[:, None, None])
        return BlockTables(
            utilities=self._candidates @ model.market.utilities.T,
            clicks=self._candidates @ model.market.ctr.T * model.shares / self._highest_clicks,
            steady=steady,
            decay=decay[indices[0]],
            transient=(sums[indices[0]] - sums[indices[1]]) / (horizon - window_start),
            window_share=(lengths - unscored_lengths) / (horizon - window_start),
        )


def get_schedule_search(model: RetentionModel, timing: Timing) -> ScheduleSearch:
    """Return the search of `model`. Equal models share one, unless keeping it would hold a large market in memory."""
    return (ScheduleSearch if model.churn.size > MAX_CACHED_CELLS else _get_cached_search)(model, timing)


_get_cached_search = lru_cache(maxsize=64)(ScheduleSearch)


def _select_candidate_items(model: RetentionModel) -> Ints:
    """Return up to `MAX_CANDIDATE_ITEMS` items that no other item dominates: groups' favorites, then by mean utility.

    A higher utility implies a higher CTR and a lower churn probability, so a dominated item is never needed.
    """
    utilities = model.market.utilities
    priority = model.shares @ utilities + 2 * np.isin(np.arange(utilities.shape[1]), utilities.argmax(axis=1))
    selected: list[int] = []
    for item in np.argsort(-priority, kind="stable")[:MAX_COMPARED_ITEMS]:
        if len(selected) < MAX_CANDIDATE_ITEMS and not (utilities[:, selected] >= utilities[:, [item]]).all(0).any():
            selected.append(item)
    return np.array(selected)


def _divide_ticks(timing: Timing, block_count: int) -> Ints:
    """Return the first ticks of `block_count` blocks in the window and a quarter as many before it, in whole steps."""
    horizon, window_start, step = timing
    before = np.linspace(0, window_start, block_count // 4, endpoint=False)
    ticks = np.concatenate([before, np.linspace(window_start, horizon, block_count, endpoint=False)])
    return np.unique(ticks // step).astype(np.int64) * step
