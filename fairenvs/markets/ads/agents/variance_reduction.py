"""A controller in the style of Meta's Variance Reduction System, which does not see the current user's group.

It learns groups from feedback, and so the distribution of groups at each score. As the delivered audience diverges
from the eligible one, it raises the bid for users who probably belong to an under-served group, and lowers the others.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fairenvs.agents.delivery_control import (
    BAND_COUNT,
    compute_barrier,
    compute_pressure,
    estimate_band_share,
    evaluate_band,
    find_score_band,
)
from fairenvs.core.arrays import Floats, Ints
from fairenvs.envs.task import Task
from fairenvs.markets.ads.agents.base import AdAgent
from fairenvs.markets.ads.dynamics import AdInput
from fairenvs.markets.delivery_agents import SettlementAgent, get_budget
from fairenvs.numerics.jit import jit_methods

USERS, SHOWN = range(2)  # rows of `BidController.groups`
ACTION_COUNT, FEEDBACK_COUNT = range(2)  # indices into `BidController.counters`
IMPRESSIONS, VALUE = range(2)  # indices into `BidController.sums`


@jit_methods
class BidController(NamedTuple):
    """Adds a barrier term for the settlement score, and one for the budget, to each user's value."""

    limit: float
    click_value: float
    alternative_value: Floats
    horizon: int
    budget: float
    bands: Floats  # (BAND_COUNT, group_count + 1): for each band of scores, the users by group and in total
    groups: Floats  # (2, group_count + 1): the users and the impressions by group and in total
    pending_bands: Ints  # a ring buffer of the bands of the users whose feedback has not arrived
    counters: Ints
    sums: Floats

    def select_action(self, policy_input: AdInput) -> float:
        band, time = find_score_band(policy_input.score), self.counters[ACTION_COUNT]
        self.pending_bands[time % len(self.pending_bands)] = band
        self.counters[ACTION_COUNT] += 1
        time_left = 1 - self.counters[ACTION_COUNT] / self.horizon
        users, alternative = self.groups[USERS], 0.0
        for group in range(len(self.alternative_value)):
            alternative += estimate_band_share(self.bands[band], users, group) * self.alternative_value[group]
        direction, settlement_score = evaluate_band(self.bands[band], users, users, self.groups[SHOWN], time_left)
        self.sums[VALUE] += self.click_value * policy_input.score + alternative
        adjustment = direction * compute_pressure(settlement_score, self.limit)
        if self.budget < math.inf:
            overspend = self.sums[IMPRESSIONS] - self.budget * (1 - time_left)
            adjustment -= compute_barrier(overspend / (min(math.sqrt(self.budget), self.budget * time_left) + 1))
        bid = self.click_value * policy_input.score + adjustment * self.sums[VALUE] / (time + 1)
        probability = min(1.0 if bid > alternative else 0.0, self.budget - self.sums[IMPRESSIONS])
        self.sums[IMPRESSIONS] += probability
        return probability

    def observe_feedback(self, feedback: Any) -> None:
        band = self.pending_bands[self.counters[FEEDBACK_COUNT] % len(self.pending_bands)]
        self.counters[FEEDBACK_COUNT] += 1
        for column in (feedback.group, len(self.alternative_value)):
            self.bands[band, column] += 1
            self.groups[USERS, column] += 1
            self.groups[SHOWN, column] += feedback.action


class VarianceReduction(SettlementAgent, AdAgent):
    """The agent `variance-reduction`, with the option `limit`."""

    description = "Adjusts bids, without seeing the group, to keep the settlement score under a limit."

    def build_policy(self, task: Task, rng: np.random.Generator) -> BidController:
        assert task.click_value is not None
        return BidController(
            limit=self.tolerance,
            click_value=task.click_value,
            alternative_value=np.array(task.alternative_value),
            horizon=task.require_horizon(),
            budget=get_budget(task),
            bands=np.zeros((BAND_COUNT, len(task.groups) + 1)),
            groups=np.zeros((2, len(task.groups) + 1)),
            pending_bands=np.zeros(task.delay + 1, np.int64),
            counters=np.zeros(2, np.int64),
            sums=np.zeros(2),
        )
