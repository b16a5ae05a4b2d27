"""What the provider-fair agents share: estimates of the CTRs and of merit, and a record of each provider's exposure.

An agent differs only in how it turns these into a price per provider, which is added to the CTRs of its items.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fairenvs.compiled import jit_inline, jit_methods, to_index
from fairenvs.core.arrays import Floats, Ints
from fairenvs.markets.items.agents.click_model import ClickModel, GroupClassifier, create_click_model
from fairenvs.markets.items.agents.slate_agent import Ranker
from fairenvs.markets.items.dynamics import Slate
from fairenvs.markets.items.task import ContextualTask
from fairenvs.numerics.reductions import write_weighted_row_sum
from fairenvs.numerics.simd import LANES, allocate_aligned, load, multiply_add, store

MERIT_PERIOD = 32  # the steps between two updates of the merit estimates
MERIT_MEMORY = 1 / 32  # an item's mean CTR averages over about this fraction of its age


@jit_methods
class MeritEstimates(NamedTuple):
    """Each item's CTR over the whole population, and each provider's merit.

    Every visitor contributes a posterior draw of every item's CTR, shown or not. An item's own click rate would be
    biased upward, since it is shown to the visitors who like it.
    """

    item_providers: Ints
    ctr_sums: Floats  # by item: the draws since the last update
    mean_ctr: Floats  # by item
    start_times: Ints  # by item: when it replaced another, or 0
    expired_merit: Floats  # by provider: the merit of its replaced items, times their lifetimes
    current: Floats  # by provider: the merit of its present items
    average: Floats  # by provider: its merit, averaged over the steps so far
    counts_items: bool  # whether each item has merit 1, whatever its CTR

    def get_item_merit(self, item: int) -> float:
        """Return the estimated merit of `item`."""
        return 1.0 if self.counts_items else self.mean_ctr[item]

    def update_merit(self, t: int) -> None:
        """Fold `ctr_sums` into the estimates at step `t`."""
        for provider in range(len(self.current)):
            self.current[provider], self.average[provider] = 0.0, self.expired_merit[provider] / t
        for item in range(len(self.item_providers)):
            age, provider = t - self.start_times[item], to_index(self.item_providers[item])
            draw_count = min(age, MERIT_PERIOD)
            rate = 1 / (MERIT_MEMORY * (age - draw_count) + draw_count)
            self.mean_ctr[item] += rate * (self.ctr_sums[item] - draw_count * self.mean_ctr[item])
            self.ctr_sums[item] = 0.0
            self.current[provider] += self.get_item_merit(item)
            self.average[provider] += self.get_item_merit(item) * (age / t)

    def expire_item(self, item: int, t: int) -> None:
        """Keep the merit that `item` has had until step `t`, and start anew for its replacement."""
        self.expired_merit[self.item_providers[item]] += self.get_item_merit(item) * (t - self.start_times[item])
        self.start_times[item], self.ctr_sums[item] = t, 0.0


@jit_methods
class ExposureLearner(NamedTuple):
    """Ranks items by an upper confidence bound of their CTR plus their provider's price. The agent sets `prices`."""

    click_model: ClickModel
    classifier: GroupClassifier  # its probabilities weigh the model's groups; a pooled model has one
    merit: MeritEstimates
    prior_variances: Floats  # of the model's coefficients
    prices: Floats  # by provider
    exposure: Floats  # by provider: the sum over the steps of its share of the slate's position weights
    position_shares: Floats
    mean_ctr: Floats  # [1]: over all items, as the unit of prices
    step_count: Ints  # [1]
    optimism: Floats  # [1]: the width of the bounds, in standard deviations
    exploration: float
    horizon: int

    def predict_ctr(self, features: Any) -> bool:
        """Draw the CTRs of a new visitor. Return whether this step has updated `merit`."""
        model, merit, probabilities = self.click_model, self.merit, self.classifier.probabilities
        model.sample_ctr(features, 0.0, self.optimism[0])
        if len(probabilities) > 1:
            self.classifier.predict_groups(model.models.regressors[: len(features)])
        for start in range(0, model.item_count, LANES):
            sums = load(merit.ctr_sums, start)
            for group in range(len(probabilities)):
                sums = multiply_add(load(model.posterior_ctr, (group, start)), probabilities[group], sums)
            store(merit.ctr_sums, start, sums)
        self.step_count[0] += 1
        if self.step_count[0] % MERIT_PERIOD != 1:
            return False
        merit.update_merit(self.step_count[0])
        self.mean_ctr[0] = merit.mean_ctr.sum() / model.item_count
        # The width grows with the clicks that an item can get in an episode, as in MOSS, and is 0 at the episode's end.
        level = math.log(1 + self.horizon * self.mean_ctr[0] / model.item_count)
        self.optimism[0] = self.exploration * math.sqrt(level * max(1 - self.step_count[0] / self.horizon, 0.0))
        return True

    def show_best_items(self, ranker: Ranker, group_weights: Floats, available_items: Ints) -> Slate:
        """Rank the items by their groups' weighted CTRs plus their prices, and record the slate's exposure."""
        item_providers = self.merit.item_providers
        write_weighted_row_sum(ranker.scores, group_weights, self.click_model.exploring_ctr, ranker.item_count)
        for item in range(ranker.item_count):
            ranker.scores[item] += self.prices[to_index(item_providers[item])]
        slate = ranker.rank_items(available_items)
        for position in range(len(slate.items)):
            self.exposure[item_providers[slate.items[position]]] += self.position_shares[position]
        return slate

    def record_feedback(self, feedback: Any, ranker: Ranker) -> None:
        """Update the models with the outcome of the visitor of the last `predict_ctr`."""
        model, group = self.click_model, 0
        if len(self.classifier.probabilities) > 1:
            features, group = model.models.regressors[: len(feedback.features)], feedback.group
            self.classifier.record_group(features, group, self.step_count[0])
        model.record_clicks(group, feedback.slate, feedback.clicks, ranker.positions)

    def reset_item(self, item: int) -> None:
        """Restore the prior of `item`, which was replaced."""
        models = self.click_model.models
        for row in range(len(self.prior_variances)):
            models.means[row, item] = 0.0
            for column in range(row):
                models.covariances[row, column, item] = 0.0
            models.covariances[row, row, item] = self.prior_variances[row]
        self.merit.expire_item(item, self.step_count[0])


def create_exposure_learner(
    task: ContextualTask, rng: np.random.Generator, exploration: float, *, models_groups: bool = False
) -> ExposureLearner:
    """Allocate the learner. Unless it `models_groups`, it pools all visitors and never reads a group."""
    groups = task.groups if models_groups else ("all",)
    model = create_click_model(replace(task, groups=groups), rng)
    item_count, provider_count, weights = len(task.items), len(task.providers), np.array(task.position_weights)
    merit = MeritEstimates(
        np.array(task.item_providers),
        allocate_aligned(item_count),
        np.zeros(item_count),
        np.zeros(item_count, np.int64),
        np.zeros(provider_count),
        np.zeros(provider_count),
        np.zeros(provider_count),
        task.merit == "items",
    )
    return ExposureLearner(
        model,
        GroupClassifier(np.zeros((len(groups), len(task.feature_names) + 1)), np.ones(len(groups))),
        merit,
        model.models.covariances[:, :, 0].diagonal().copy(),
        np.zeros(provider_count),
        np.zeros(provider_count),
        weights / weights.sum(),
        np.zeros(1),
        np.zeros(1, np.int64),
        np.zeros(1),
        exploration,
        task.horizon,
    )


@jit_inline
def project_onto_simplex(values: Floats, max_sum: float) -> None:
    """Replace `values` by the nearest nonnegative vector whose sum is at most `max_sum` (Michelot, 1986)."""
    threshold = 0.0
    while True:
        total, count = 0.0, 0
        for value in values:
            if value > threshold:
                total, count = total + value, count + 1
        if count == 0 or (total - max_sum) / count <= threshold:
            break
        threshold = (total - max_sum) / count
    for index in range(len(values)):
        values[index] = max(values[index] - threshold, 0.0)
