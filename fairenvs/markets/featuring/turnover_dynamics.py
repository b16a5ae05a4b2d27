"""The dynamics of the featuring market with item turnover. A market without it need not compile them."""

from typing import Any, NamedTuple

import numpy as np

from fairenvs.compiled import (
    CHECKPOINT_COUNT,
    KEY,
    VISITS,
    EpisodeConfig,
    EpisodeState,
    define_dynamics,
    jit_inline,
    sample_uniform,
)
from fairenvs.core.arrays import Floats, Ints, divide_or_nan
from fairenvs.markets.featuring.dynamics import FeaturingDynamics, Visitor
from fairenvs.markets.items.dynamics import ItemInput
from fairenvs.markets.items.providers import ProviderCells, ProviderTable, allocate_provider_cells

EXPIRY_STREAM, SHUFFLE_STREAM = 6, 7
TURNOVERS_PER_LIFETIME = 4


class ItemSlots(NamedTuple):
    """The market's state under item turnover. An action selects a slot."""

    articles: Ints  # for each slot, its article's column in the CTR table
    replacement_times: Ints  # for each slot, when its article was last replaced
    expired_slots: Ints  # scratch space


@define_dynamics
class TurnoverDynamics(NamedTuple):
    """Maps each action to the current article of its slot, and leaves the rest to `featuring`.

    A provider owns slots, so its merit changes with their articles. Its merit share is the mean over the scored steps.
    """

    config: EpisodeConfig
    featuring: FeaturingDynamics
    lifetime: int  # the mean, in visitors
    article_merit_shares: Floats
    merit_sum_cells: ProviderCells  # each provider's merit share, summed over the steps up to the next event
    current_merit_cells: ProviderCells

    def reset_market(self, state: EpisodeState) -> None:
        for slot in self.featuring.items:
            state.market.articles[slot], state.market.replacement_times[slot] = slot, 0

    def process_market_event(self, state: EpisodeState, t: int) -> int:
        period = max(self.lifetime // TURNOVERS_PER_LIFETIME, 1)
        if t > 0 and t % period == 0:
            _replace_articles(state.market, state.counters[KEY], t, t // period, period / self.lifetime)
        next_turnover = (t // period + 1) * period
        next_checkpoint = self.config.checkpoints[state.counters[CHECKPOINT_COUNT]]
        self.record_merit(state, min(next_turnover, next_checkpoint) - t)
        return next_turnover

    def record_merit(self, state: EpisodeState, step_count: int) -> None:
        """Store each provider's current merit share, and add it to its sum for the next `step_count` steps."""
        sums, current = self.merit_sum_cells, self.current_merit_cells
        state.totals[:, current.first_column : current.end_column] = 0
        for slot in self.featuring.items:
            share = self.article_merit_shares[state.market.articles[slot]]
            state.totals[current.rows[slot], current.columns[slot]] += share
            state.totals[sums.rows[slot], sums.columns[slot]] += share * step_count

    def compute_merit_shares(self, totals: Floats) -> Floats:
        """Return each provider's mean merit share over the steps of `totals`. Only Python calls it."""
        sums, step_count = self.merit_sum_cells.read_sums(totals), totals[..., VISITS].sum(-1, keepdims=True)
        # The shares of a step sum to 1. Between events, the sums include steps that have not been played yet.
        future_step_count = np.rint(sums.sum(-1, keepdims=True)) - step_count
        return divide_or_nan(sums - future_step_count * self.current_merit_cells.read_sums(totals), step_count)

    def sample_visitor(self, state: EpisodeState, key: int, t: int, visitors: Floats, index: int) -> None:
        self.featuring.sample_visitor(state, key, t, visitors, index)

    def load_visitor(self, visitors: Floats, index: int) -> Visitor:
        return self.featuring.load_visitor(visitors, index)

    def write_observation(self, state: EpisodeState, t: int, visitor: Visitor, observation: Any) -> None:
        self.featuring.write_observation(state, t, visitor, observation)

    def is_valid_action(self, action: Any) -> bool:
        return self.featuring.is_valid_action(action)

    def transition(self, state: EpisodeState, t: int, visitor: Visitor, action: Any) -> float:
        # `featuring` credits the article's column, and is not split for this: a Python call adds a tenth to its step.
        cells, article = self.featuring.exposure_cells, state.market.articles[action]
        state.totals[cells.rows[article]][cells.columns[article]] -= 1.0
        state.totals[cells.rows[action]][cells.columns[action]] += 1.0
        return self.featuring.transition(state, t, visitor, article)

    def get_policy_input(self, state: EpisodeState, t: int, visitor: Visitor) -> ItemInput:
        return self.featuring.get_policy_input(state, t, visitor)

    def update_policy(self, policy: Any, state: EpisodeState, t: int, visitor: Visitor, feedback: Any) -> None:
        if state.market.replacement_times[feedback.action] <= t:
            policy.observe_feedback(feedback)

    def notify_policy(self, policy: Any, state: EpisodeState, t: int) -> None:
        for slot in self.featuring.items:
            if state.market.replacement_times[slot] == t:
                policy.reset_item(slot)


def create_turnover_dynamics(featuring: FeaturingDynamics, table: ProviderTable, lifetime: int) -> TurnoverDynamics:
    """Add item turnover to `featuring`."""
    group_count = len(featuring.ctr)
    sums = allocate_provider_cells(table, group_count, featuring.exposure_cells.end_column)
    current = allocate_provider_cells(table, group_count, sums.end_column)
    featuring = featuring._replace(counts_items=True)  # counts are by article, and exposure is by slot
    return TurnoverDynamics(featuring.config, featuring, lifetime, table.item_merit_shares.copy(), sums, current)


@jit_inline
def _replace_articles(slots: ItemSlots, key: int, t: int, turnover: int, probability: float) -> None:
    """Expire each article with `probability`, and shuffle the expired articles' CTRs among their replacements.

    The set of CTRs stays the same, so utilities and the attainable welfare keep their meaning throughout an episode.
    """
    articles, expired_count = slots.articles, 0
    for slot in range(len(articles)):
        counter = turnover * len(articles) + slot
        if sample_uniform(key, EXPIRY_STREAM, counter) < probability:
            slots.replacement_times[slot] = t
            slots.expired_slots[expired_count] = slot
            expired_count += 1
            other = slots.expired_slots[int(sample_uniform(key, SHUFFLE_STREAM, counter) * expired_count)]
            articles[slot], articles[other] = articles[other], articles[slot]
