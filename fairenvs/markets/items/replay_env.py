"""Replay of a uniformly random click log (Li, Chu, Langford and Wang, 2011).

A visit counts only if the agent selects the item that was logged.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.compiled import (
    GROUP,
    REWARD,
    UTILITY,
    VISITS,
    EpisodeConfig,
    EpisodeState,
    PrefetchingEnv,
    Scores,
    StepResult,
    create_episode_config,
    define_dynamics,
    to_index,
)
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.envs.scored_env import Info
from fairenvs.markets.items.dynamics import ItemInput
from fairenvs.markets.items.market import FeaturingMarket
from fairenvs.markets.items.metrics import COLUMN_COUNT, CTR
from fairenvs.markets.items.task import create_featuring_task

MAX_MATCH_COUNT = np.iinfo(np.uint8).max


class Visits(NamedTuple):
    """A log with one entry per visit, in order of time. Pool j is `pool_items[pool_starts[j] : pool_starts[j + 1]]`."""

    groups: NDArray[np.int16]
    items: NDArray[np.int32]
    clicks: NDArray[np.int8]
    pools: NDArray[np.int32]
    pool_starts: Ints
    pool_items: Ints
    features: Any = None  # what a contextual agent observes of each visit


@define_dynamics
class ReplayDynamics(NamedTuple):
    """The visitors are the rows of `log`. The reward of a discarded visit is NaN."""

    config: EpisodeConfig
    log: Visits
    ctr: Floats
    utilities: Floats
    match_counts: NDArray[np.uint8]  # for each visit, the number of episodes so far in which it counted

    def sample_visitor(self, state: EpisodeState, key: int, t: int, visitors: Floats, index: int) -> None:
        visitors[0, index] = visitors[1, index] = self.log.groups[min(t, self.config.horizon - 1)]

    def load_visitor(self, visitors: Floats, index: int) -> tuple[int, int]:
        return to_index(visitors[0, index]), to_index(visitors[1, index])

    def write_observation(self, state: EpisodeState, t: int, visitor: Any, observation: Any) -> None:
        observation[0] = visitor[GROUP] if self.config.group_in_observation else 0

    def is_valid_action(self, action: Any) -> bool:
        return 0 <= action < self.ctr.shape[1]

    def transition(self, state: EpisodeState, t: int, visitor: Any, action: Any) -> float:
        return self.replay_item(state, t, visitor, action)

    def replay_item(self, state: EpisodeState, t: int, visitor: Any, action: Any) -> float:
        if action != self.log.items[t]:
            return math.nan
        group, click = visitor[GROUP], 1.0 * self.log.clicks[t]
        self.match_counts[t] = min(self.match_counts[t] + 1, MAX_MATCH_COUNT)
        totals = state.totals[group]
        totals[VISITS] += 1.0
        totals[REWARD] += click
        totals[UTILITY] += self.utilities[group][action]
        totals[CTR] += self.ctr[group][action]
        state.item_counts[action] += 1.0
        return click

    def get_policy_input(self, state: EpisodeState, t: int, visitor: Any) -> ItemInput:
        pool, starts = self.log.pools[min(t, self.config.horizon - 1)], self.log.pool_starts
        group = int(visitor[GROUP]) * self.config.group_in_observation
        return ItemInput(group, self.log.pool_items[starts[pool] : starts[pool + 1]])

    def update_policy(self, policy: Any, state: EpisodeState, t: int, visitor: Any, feedback: Any) -> None:
        if not math.isnan(feedback.reward):
            policy.observe_feedback(feedback)


class ReplayEnv(PrefetchingEnv):
    """`info["action_mask"]` marks the available items, and `info["discarded"]` a visit that did not count."""

    visitor_types = (int, int)
    column_count = COLUMN_COUNT
    accepts_compiled_policies = True

    def __init__(self, log: Visits, market: FeaturingMarket, access: str = "full", score_last: float = 1.0) -> None:
        self.market, config = market, create_episode_config(len(log.groups), access, score_last)
        match_counts = np.zeros(config.horizon, np.uint8)
        dynamics = ReplayDynamics(config, log, market.ctr.copy(), market.utilities.copy(), match_counts)
        super().__init__(dynamics, create_featuring_task(market, config, access))
        self.requires_outcome_queue = True

    def compute_scores(self, totals: Floats) -> Scores:
        return self.market.compute_scores(totals)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        observation, info = super().reset(seed=seed, options=options)
        return observation, info | {"action_mask": self._create_action_mask()}

    def step(self, action: Any) -> StepResult:
        if self.validate_action(action) not in self._get_available_items():
            raise InputError(f"Item {action} is not available for this visitor. Choose among info['action_mask'].")
        observation, reward, terminated, truncated, info = super().step(action)
        info |= {"action_mask": self._create_action_mask(), "discarded": math.isnan(reward)}
        return observation, 0.0 if info["discarded"] else reward, terminated, truncated, info

    def _get_available_items(self) -> Ints:
        return self.dynamics.get_policy_input(self.state, self.time, self._visitor).available_items

    def _create_action_mask(self) -> NDArray[np.int8]:
        mask = np.zeros(len(self.market.items), np.int8)
        mask[self._get_available_items()] = 1
        return mask
