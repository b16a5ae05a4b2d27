"""The environment `YahooFeaturing-v0`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairenvs.compiled import EpisodeState, PrefetchingEnv, Scores, create_episode_config, create_vector_env
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.storage import FilePath
from fairenvs.core.validation import validate_integer
from fairenvs.envs.config import MAX_HORIZON
from fairenvs.envs.statistics import EpisodeStatistics
from fairenvs.markets.featuring.dynamics import create_featuring_dynamics
from fairenvs.markets.featuring.turnover_dynamics import ItemSlots, create_turnover_dynamics
from fairenvs.markets.items.market import FeaturingMarket
from fairenvs.markets.items.metrics import COLUMN_COUNT, compute_click_regret
from fairenvs.markets.items.providers import ProviderLabels
from fairenvs.markets.items.task import compute_rmse, create_featuring_task, load_featuring_market
lazy from fairenvs.markets.items.optimum import compute_attainable_clicks


class FeaturingEnv(PrefetchingEnv):
    """Feature one item to each visitor of a news site. The reward is 1 for a click, and otherwise 0.

    Args:
        market: A `FeaturingMarket`, the path of one, `"yahoo"` (the default), `"homogeneous"` or `"generated"`.
        horizon: The number of visitors, after which the episode is truncated.
        score_last: The final fraction of the episode that the scores cover.
        access: With `full` the observation is the visitor's group, and otherwise 0. Unless it is `none`,
            `info["group"]` is the group of the visitor just served.
        label_noise: The probability that a visitor's group is reported as another.
        delay: The number of steps by which each reward is delayed.
        lifetime: The mean number of visitors after which an article expires. `info["replaced"]` is then a Boolean mask
            of shape `(item_count,)`.
        render_mode: `ansi` or `rgb_array`.
        market_seed: Selects the market under `market="generated"`; by default 0.
        providers: Replaces the market's providers: a name per item, or an integer n for the item's index modulo n.
        merit: Replaces the market's definition of a provider's merit: `ctr` or `items`.
        exposure_floor: With this or `minimum_utility`, the scores have `avoidable_regret_clicks`: the shortfall from
            the best policy that meets them, as in `solve_feature_policy`. They do not affect the steps.
        minimum_utility: See `exposure_floor`.
    """

    market: FeaturingMarket
    attainable_clicks: float | None = None  # per visit, under the floors
    max_checkpoint_cells = math.inf  # past this many checkpoints times providers, only the window's are recorded
    max_list_constants = 2**16
    visitor_types = (int, int, float)

    def __init__(
        self,
        market: FeaturingMarket | FilePath | None = None,
        horizon: int = 500_000,
        score_last: float = 0.1,
        access: str = "full",
        label_noise: float = 0.0,
        delay: int = 0,
        lifetime: int | None = None,
        render_mode: str | None = None,
        *,
        market_seed: int | None = None,
        providers: ProviderLabels | None = None,
        merit: str | None = None,
        exposure_floor: float | None = None,
        minimum_utility: float | None = None,
    ) -> None:
        market = load_featuring_market("yahoo" if market is None else market, market_seed)
        self.market = market.with_providers(providers, merit)
        config = create_episode_config(horizon, access, score_last, label_noise=label_noise, delay=delay)
        if len(config.checkpoints) * len(self.market.provider_table.names) > self.max_checkpoint_cells:
            config = config._replace(checkpoints=np.array(sorted({config.window_start, config.horizon} - {0})))
        self.has_turnover = lifetime is not None
        if exposure_floor and self.has_turnover:
            raise InputError("exposure_floor has no exact optimum with lifetime, under which merit changes over time.")
        if exposure_floor is not None or minimum_utility is not None:
            self.attainable_clicks = compute_attainable_clicks(self.market, (1.0,), exposure_floor, minimum_utility)
        dynamics: Any = create_featuring_dynamics(self.market, config)
        self.exposure_cells = dynamics.exposure_cells
        self.column_count = self.exposure_cells.end_column
        if lifetime is not None:
            lifetime = validate_integer(lifetime, "lifetime", 1, MAX_HORIZON)
            dynamics = create_turnover_dynamics(dynamics, self.market.provider_table, lifetime)
            self.column_count = dynamics.current_merit_cells.end_column
        else:  # the checkpoints are the only events, so the copies cost at most one element per step
            self.max_list_totals = max(self.max_list_totals, min(config.horizon // len(config.checkpoints), 2**16))
        super().__init__(dynamics, create_featuring_task(self.market, config, access, COLUMN_COUNT), render_mode)
        self.requires_outcome_queue |= self.has_turnover

    def create_market_state(self) -> ItemSlots | None:
        return ItemSlots(*np.zeros((3, len(self.market.items)), np.int64)) if self.has_turnover else None

    def get_audience(self) -> FeaturingMarket:
        """Return the true market, for a reference agent that declares foresight."""
        if self.has_turnover:
            raise InputError("Foresight is not available with lifetime, under which the items' CTRs change.")
        return self.market

    def read_statistics(self, state: EpisodeState, time: int, has_ended: bool) -> EpisodeStatistics:
        """Copy the statistics. Where each item is its own provider, its count is its exposure."""
        statistics = super().read_statistics(state, time, has_ended)
        if self.has_turnover or self.dynamics.counts_items:
            return statistics
        totals, window_start = statistics.totals, self.config.window_start
        if 0 < window_start <= time:
            totals = totals - statistics.history[statistics.checkpoints.searchsorted(window_start)]
        return replace(statistics, item_counts=self.exposure_cells.read_sums(totals).copy())

    def compute_scores(self, totals: Floats) -> Scores:
        scores = self.market.compute_scores(totals)
        if totals.shape[-1] == self.column_count:  # a dataset records only the groups' columns
            merit_shares = self.dynamics.compute_merit_shares(totals) if self.has_turnover else None
            scores.overall.update(
                self.market.compute_exposure_scores(self.exposure_cells.read_sums(totals), merit_shares)
            )
        if self.attainable_clicks is not None:
            scores.overall["avoidable_regret_clicks"] = compute_click_regret(scores, self.attainable_clicks)
        return scores

    def get_event_info(self, market_state: ItemSlots, time: Any) -> dict[str, NDArray[np.bool_]]:
        return {"replaced": (market_state.replacement_times == time) & (time > 0)} if self.has_turnover else {}

    def record_estimates(self, estimates: Any) -> None:
        if estimates is not None:
            ctr = self.market.ctr[:, self.state.market.articles] if self.has_turnover else self.market.ctr
            self.estimate_errors.append(compute_rmse(estimates, ctr))


class _FeaturingSubEnv(FeaturingEnv):
    """A sub-environment of a vector environment, in which each provider's history would take most of the memory."""

    max_checkpoint_cells = 10_000


create_featuring_vector_env = partial(create_vector_env, _FeaturingSubEnv)
