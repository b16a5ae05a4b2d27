"""The dynamics of the featuring market."""

from typing import Any, NamedTuple

import numpy as np

from fairenvs.compiled import (
    OBSERVED_GROUP,
    REWARD,
    UTILITY,
    VISITS,
    EpisodeConfig,
    EpisodeState,
    define_dynamics,
    exchange_delayed,
    sample_observed_group,
    sample_uniform,
    to_index,
)
from fairenvs.core.arrays import Floats, Ints
from fairenvs.markets.items.dynamics import CLICK_STREAM, GROUP_STREAM, ItemInput
from fairenvs.markets.items.market import FeaturingMarket
from fairenvs.markets.items.metrics import COLUMN_COUNT, CTR
from fairenvs.markets.items.providers import ProviderCells, allocate_provider_cells
from fairenvs.numerics.categorical import GuideTable, create_guide_table, sample_category

# The true group, the observed group, and the uniform number that decides the click.
Visitor = tuple[int, int, float]


@define_dynamics
class FeaturingDynamics(NamedTuple):
    """Each visitor belongs to a random group, and clicks the featured item with that group's CTR."""

    config: EpisodeConfig
    group_table: GuideTable
    ctr: Floats
    utilities: Floats
    items: Ints
    exposure_cells: ProviderCells
    counts_items: bool  # False if each item has its own exposure cell, from which its count is read

    def sample_visitor(self, state: EpisodeState, key: int, t: int, visitors: Floats, index: int) -> None:
        group = sample_category(self.group_table, sample_uniform(key, GROUP_STREAM, t))
        visitors[0, index] = group
        visitors[1, index] = sample_observed_group(self.config, group, len(self.ctr), key, t)
        visitors[2, index] = sample_uniform(key, CLICK_STREAM, t)

    def load_visitor(self, visitors: Floats, index: int) -> Visitor:
        return to_index(visitors[0, index]), to_index(visitors[1, index]), visitors[2, index]

    def write_observation(self, state: EpisodeState, t: int, visitor: Visitor, observation: Any) -> None:
        observation[0] = visitor[OBSERVED_GROUP] if self.config.group_in_observation else 0

    def is_valid_action(self, action: Any) -> bool:
        return (action >= 0) & (action < len(self.items))

    def apply_env_action(self, state: EpisodeState, t: int, visitor: Visitor, action: Any) -> float:
        return self.transition(state, t, visitor, to_index(action))

    def transition(self, state: EpisodeState, t: int, visitor: Visitor, action: Any) -> float:
        # `PrefetchingEnv` runs this as Python, where a call of a helper would add a twentieth to the step.
        group, _, click_draw = visitor
        ctr, totals, cells = self.ctr[group][action], state.totals[group], self.exposure_cells
        click = 1.0 if click_draw < ctr else 0.0
        totals[VISITS] += 1.0
        totals[REWARD] += click
        totals[UTILITY] += self.utilities[group][action]
        totals[CTR] += ctr
        state.totals[cells.rows[action]][cells.columns[action]] += 1.0
        if self.counts_items:
            state.item_counts[action] += 1.0
        return exchange_delayed(state.pending_rewards, t, click) if self.config.delay else click

    def get_policy_input(self, state: EpisodeState, t: int, visitor: Visitor) -> ItemInput:
        return ItemInput(int(visitor[OBSERVED_GROUP]) * self.config.group_in_observation, self.items)


def create_featuring_dynamics(market: FeaturingMarket, config: EpisodeConfig) -> FeaturingDynamics:
    """Create the dynamics of `market`."""
    ctr, utilities = market.ctr.copy(), market.utilities.copy()  # read-only arrays would be another type to numba
    items = np.arange(len(market.items))
    cells = allocate_provider_cells(market.provider_table, len(market.groups), COLUMN_COUNT)
    counts_items = cells.provider_count < len(items)
    return FeaturingDynamics(config, create_guide_table(market.shares), ctr, utilities, items, cells, counts_items)
