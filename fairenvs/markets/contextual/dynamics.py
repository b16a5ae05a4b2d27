"""The dynamics of the contextual market."""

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
    define_dynamics,
    derive_subkey,
    jit_inline,
    sample_uniform,
    to_index,
)
from fairenvs.core.arrays import Floats, Ints
from fairenvs.markets.contextual.actions import is_valid_action, write_slate
from fairenvs.markets.contextual.market import ContextualMarket
from fairenvs.markets.items.dynamics import ContextInput, ItemInput, SlateFeedback
from fairenvs.markets.items.providers import ProviderCells, allocate_provider_cells
from fairenvs.markets.items.slates import Positions, compute_slate_scale
from fairenvs.numerics.categorical import GuideTable, create_guide_table, sample_category
from fairenvs.numerics.simd import allocate_aligned

TYPE_STREAM, CLICK_STREAM = 0, 1
# A visitor's fields after its two groups: the user type, then for each position the uniform draw of its click.
USER_TYPE, FIRST_CLICK_DRAW = 2, 3
# Further columns of the totals: the expected clicks of the shown slates and of the visitors' best slates, and from
# FIRST_ITEM on the impressions of each item. The providers' exposure follows them.
EXPECTED_CLICKS, BEST_CLICKS, FIRST_ITEM = range(UTILITY + 1, UTILITY + 4)


@define_dynamics
class ContextualDynamics(NamedTuple):
    """Each visitor has a random user type, and clicks each position of the slate independently.

    `step_info` holds the click at each position, followed by the item at each position. It is empty where the
    action is an item, whose click is the reward.
    """

    config: EpisodeConfig
    type_table: GuideTable
    positions: Positions
    type_groups: Ints
    features: NDArray[np.float32]  # both tables have a row per user type
    ctr: Floats
    utility_origins: Floats
    utility_spans: Floats
    best_clicks: Floats
    items: Ints
    exposure_cells: ProviderCells
    # Scratch space, which sub-environments share.
    scores: Floats
    slate: Ints
    reward: Floats  # [1]: the clicks of a slate with one position

    def sample_visitor(self, state: EpisodeState, key: int, t: int, visitors: Floats, index: int) -> None:
        user_type = sample_category(self.type_table, sample_uniform(key, TYPE_STREAM, t))
        visitors[GROUP, index], visitors[USER_TYPE, index] = self.type_groups[user_type], user_type
        visitors[FIRST_CLICK_DRAW, index] = sample_uniform(key, CLICK_STREAM, t)
        for position in range(1, len(self.positions.weights)):
            visitors[FIRST_CLICK_DRAW + position, index] = sample_uniform(derive_subkey(key, position), CLICK_STREAM, t)

    def load_visitor(self, visitors: Floats, index: int) -> Any:
        group, user_type = to_index(visitors[GROUP, index]), to_index(visitors[USER_TYPE, index])
        return group, group, user_type, visitors[FIRST_CLICK_DRAW:, index]

    def write_observation(self, state: EpisodeState, t: int, visitor: Any, observation: Any) -> None:
        write_features(self.config, self.features[visitor[USER_TYPE]], visitor[GROUP], observation)

    def is_valid_action(self, action: Any) -> bool:
        return is_valid_action(action, len(self.items))

    def apply_env_action(self, state: EpisodeState, t: int, visitor: Any, action: Any) -> float:
        write_slate(action, self.positions, self.scores, self.slate)
        return self.show_slate(state, visitor, self.slate)

    def transition(self, state: EpisodeState, t: int, visitor: Any, action: Any) -> float:
        return self.show_slate(state, visitor, action.items)

    def show_slate(self, state: EpisodeState, visitor: Any, slate: Ints) -> float:
        """Record the visitor's clicks on `slate`, and return their number."""
        user_type, totals, weights = visitor[USER_TYPE], state.totals[visitor[GROUP]], self.positions.weights
        step_info, position_count, cells = state.step_info, len(weights), self.exposure_cells
        reward = expected_clicks = 0.0
        for position in range(position_count):
            item, click_draw = to_index(slate[position]), visitor[FIRST_CLICK_DRAW][position]
            probability = weights[position] * self.ctr[user_type, item]
            click = 1.0 if click_draw < probability else 0.0
            reward += click
            expected_clicks += probability
            totals[FIRST_ITEM + item] += 1.0
            state.item_counts[item] += 1.0
            state.totals[cells.rows[item], cells.columns[item]] += weights[position]
            if len(step_info):
                step_info[position], step_info[position_count + position] = click, item
        totals[VISITS] += 1.0
        totals[REWARD] += reward
        totals[UTILITY] += (expected_clicks - self.utility_origins[user_type]) / self.utility_spans[user_type]
        totals[EXPECTED_CLICKS] += expected_clicks
        totals[BEST_CLICKS] += self.best_clicks[user_type]
        return reward

    def get_policy_input(self, state: EpisodeState, t: int, visitor: Any) -> Any:
        return ContextInput(self.features[visitor[USER_TYPE]], self.items)

    def update_policy(self, policy: Any, state: EpisodeState, t: int, visitor: Any, feedback: Any) -> None:
        features, slate = self.features[visitor[USER_TYPE]], feedback.action.items
        self.reward[0] = feedback.reward
        clicks = state.step_info if len(state.step_info) else self.reward
        policy.observe_feedback(SlateFeedback(feedback.group, features, slate, clicks[: len(slate)]))


@define_dynamics
class FeaturingInterfaceDynamics(ContextualDynamics):
    """The same visitors and clicks at one position, with the observations of the featuring market."""

    def write_observation(self, state: EpisodeState, t: int, visitor: Any, observation: Any) -> None:
        observation[0] = visitor[GROUP] if self.config.group_in_observation else 0

    def transition(self, state: EpisodeState, t: int, visitor: Any, action: Any) -> float:
        self.slate[0] = action
        return self.show_slate(state, visitor, self.slate)

    def get_policy_input(self, state: EpisodeState, t: int, visitor: Any) -> Any:
        group = int(visitor[GROUP]) if self.config.group_in_observation else 0
        return ItemInput(group, self.items)

    def update_policy(self, policy: Any, state: EpisodeState, t: int, visitor: Any, feedback: Any) -> None:
        policy.observe_feedback(feedback)


@jit_inline
def write_features(config: EpisodeConfig, features: Any, group: int, observation: Any) -> None:
    """Write `features` to `observation`, followed by the one-hot `group` if `config` reveals it."""
    for index in range(len(features)):
        observation[index] = features[index]
    if config.group_in_observation:
        observation[len(features) + group] = 1


def create_contextual_dynamics(
    market: ContextualMarket, positions: Positions, config: EpisodeConfig
) -> ContextualDynamics:
    """Create the dynamics of `market`."""
    return ContextualDynamics(
        config,
        create_guide_table(market.weights),
        positions,
        market.type_groups.copy(),
        market.observed_features,
        market.ctr,
        *compute_slate_scale(market.ctr, positions),
        np.arange(len(market.items)),
        allocate_provider_cells(market.provider_table, len(market.groups), FIRST_ITEM + len(market.items)),
        allocate_aligned(len(market.items)),
        np.zeros(len(positions.weights), np.int64),
        np.zeros(1),
    )
