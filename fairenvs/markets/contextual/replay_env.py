"""Replay of a uniformly random click log with features, at one position."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.compiled import GROUP, EpisodeState, PrefetchingEnv, StepResult, create_episode_config, define_dynamics
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.markets.contextual.actions import get_first_item
from fairenvs.markets.contextual.dynamics import write_features
from fairenvs.markets.contextual.task import ACTION_FORMS, Population, create_contextual_task
from fairenvs.markets.items.dynamics import ContextInput, SlateFeedback
from fairenvs.markets.items.market import FeaturingMarket
from fairenvs.markets.items.replay_env import ReplayDynamics, ReplayEnv, Visits
from fairenvs.markets.items.slates import parse_positions
from fairenvs.markets.items.task import ContextualTask


class VisitFeatures(NamedTuple):
    """The `features` of `Visits`."""

    profiles: Ints  # each visit's row in `table`
    table: NDArray[np.float32]  # flat, with `feature_count` entries per row
    feature_count: int
    clicks: Floats  # [1]: scratch space


@define_dynamics
class ContextualReplayDynamics(ReplayDynamics):
    """A replay whose `log` has `VisitFeatures`."""

    def write_observation(self, state: EpisodeState, t: int, visitor: Any, observation: Any) -> None:
        write_features(self.config, self.get_policy_input(state, t, visitor).features, visitor[GROUP], observation)

    def transition(self, state: EpisodeState, t: int, visitor: Any, action: Any) -> float:
        return self.replay_item(state, t, visitor, get_first_item(action))

    def get_policy_input(self, state: EpisodeState, t: int, visitor: Any) -> Any:
        log, features, visit = self.log, self.log.features, min(t, self.config.horizon - 1)
        pool, start = log.pools[visit], features.profiles[visit] * features.feature_count
        items = log.pool_items[log.pool_starts[pool] : log.pool_starts[pool + 1]]
        return ContextInput(features.table[start : start + features.feature_count], items)

    def update_policy(self, policy: Any, state: EpisodeState, t: int, visitor: Any, feedback: Any) -> None:
        if not math.isnan(feedback.reward):
            features, clicks = self.get_policy_input(state, t, visitor).features, self.log.features.clicks
            clicks[0] = feedback.reward
            policy.observe_feedback(SlateFeedback(feedback.group, features, feedback.action.items, clicks))


class ContextualReplayEnv(ReplayEnv):
    """A `ReplayEnv` with the observations and actions of the contextual market.

    `profiles` has each visit's row in `population`, the distinct visitors. The scores use the CTRs by group of
    `market`. Under `actions="scores"`, the best available item is shown.
    """

    accepts_compiled_policies = True
    task: ContextualTask

    def __init__(
        self,
        log: Visits,
        profiles: Ints,
        population: Population,
        market: FeaturingMarket,
        access: str,
        actions: str,
        score_last: float,
    ) -> None:
        self.market, config = market, create_episode_config(len(log.groups), access, score_last)
        features = population.observed_features
        visits = log._replace(features=VisitFeatures(profiles, features.ravel(), features.shape[1], np.zeros(1)))
        match_counts = np.zeros(config.horizon, np.uint8)
        dynamics = ContextualReplayDynamics(config, visits, market.ctr.copy(), market.utilities.copy(), match_counts)
        positions, form = parse_positions([1], len(market.items)), actions if actions in ACTION_FORMS else None
        task = create_contextual_task(population, positions, config, access, form)
        PrefetchingEnv.__init__(self, dynamics, task)
        self.requires_outcome_queue, self.max_steps_per_call = True, task.max_steps_per_call
        self.outcome_fields = () if task.actions == "item" else ("clicks", "slate")

    def validate_action(self, action: Any) -> Any:
        """Return the item that `action` shows."""
        if self.task.actions == "item" or not self._can_step:
            return super().validate_action(action)
        values, items = self._convert_action(action), self._get_available_items()
        if not np.isfinite(values).all():
            raise InputError(f"The scores must be finite; got {action!r}.")
        return int(values[0] if self.task.actions == "slate" else items[values[items].argmax()])

    def step(self, action: Any) -> StepResult:
        """Replay one visit."""
        item = self.validate_action(action)
        observation, reward, terminated, truncated, info = super().step(action)
        if self.outcome_fields:
            info |= {"clicks": np.array([reward]), "slate": np.array([item])}
        return observation, reward, terminated, truncated, info
