"""A Bayesian logistic model of each group's CTRs, given the features.

The logit of item a for group k is offset[k] + b[k, a] + θ[a] · x, so all groups share the evidence on the effect of the
features x. The posterior is Gaussian, by an extended Kalman filter.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fairenvs.compiled import jit_inline, jit_methods
from fairenvs.core.arrays import Floats, Ints
from fairenvs.markets.items.agents.linear_models import LinearModels, create_linear_models
from fairenvs.markets.items.agents.slate_agent import Ranker
from fairenvs.markets.items.slates import Positions, select_slate
from fairenvs.markets.items.task import ContextualTask
from fairenvs.numerics.normal_sampler import NormalSampler, create_normal_sampler, reserve_normals
from fairenvs.numerics.simd import (
    LANES,
    allocate_aligned,
    convert_to_float64,
    load,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    store,
)

GROUP_PRIOR_DEVIATION = 0.5  # of b[k, a]
FEATURE_PRIOR_DEVIATION = 0.35  # of θ[a] · x
OFFSET_CLICKS = 30  # a group's offset follows its overall CTR until it has this many clicks, and is then fixed
MAX_LOGIT = 16.0
MIN_RELATIVE_SPAN = 1e-9


@jit_methods
class ClickModel(NamedTuple):
    """The posterior, and draws of all groups' CTRs for the current visitor's features."""

    models: LinearModels  # its regressors are the standardized features, then the one-hot group
    normals: NormalSampler
    offsets: Floats
    offset_counts: Floats  # (group_count, 2): the clicks and the misses behind `offsets`
    exploring_ctr: Floats  # (group_count, item_count): a draw with a scaled deviation, for ranking
    posterior_ctr: Floats  # an independent draw, for estimating utilities
    slate_ranges: Floats  # (group_count, 2): the worst slate's clicks, and the span to the best, in `posterior_ctr`
    item_optimism: Floats  # by item, in standard deviations; 0 unless the agent sets it
    item_count: int

    def sample_ctr(self, features: Any, exploration: float, optimism: float) -> None:
        """Draw `posterior_ctr`, and `exploring_ctr` with `exploration` times the posterior's standard deviation.

        The mean of the latter's logit is raised by `optimism + item_optimism[item]` standard deviations.
        """
        models, feature_count, samples = self.models, len(features), self.normals.samples
        models.set_features(features)
        for start in range(0, self.item_count, LANES):
            shared_mean, shared_variance = models.predict_items(start, feature_count)
            bonus = load(self.item_optimism, start) + optimism
            for group in range(len(self.offsets)):
                row = feature_count + group
                mean = shared_mean + load(models.means, (row, start)) + self.offsets[group]
                variance = multiply_add(
                    models.compute_row_product(start, row, feature_count, 0.5), 2.0, shared_variance
                )
                deviation, first = sqrt(maximum(variance, 0.0)), reserve_normals(self.normals, 2 * LANES)
                noise = convert_to_float64(load(samples, first)) * deviation
                logit = multiply_add(noise, exploration, multiply_add(deviation, bonus, mean))
                store(self.exploring_ctr, (group, start), _approximate_sigmoid(logit))
                noise = convert_to_float64(load(samples, first + LANES)) * deviation
                store(self.posterior_ctr, (group, start), _approximate_sigmoid(noise + mean))

    def compute_best_clicks(self, group: int, sign: float, ranker: Ranker) -> float:
        """Return the expected clicks of the best slate for `sign * posterior_ctr[group]`. It overwrites `ranker`."""
        for start in range(0, self.item_count, LANES):
            store(ranker.scores, start, load(self.posterior_ctr, (group, start)) * sign)
        return select_slate(ranker.scores, self.item_count, ranker.positions, ranker.slate)

    def compute_span(self, group: int, ranker: Ranker) -> float:
        """Set the row of `slate_ranges` for `group`, and return its span. It overwrites `ranker`."""
        best, worst = self.compute_best_clicks(group, 1.0, ranker), -self.compute_best_clicks(group, -1.0, ranker)
        span = max(best - worst, MIN_RELATIVE_SPAN * best)
        self.slate_ranges[group, 0], self.slate_ranges[group, 1] = best - span, span
        return span

    def estimate_utility(self, group: int, slate: Ints, positions: Positions) -> float:
        """Return the utility of `slate` in `posterior_ctr`, after `compute_span`."""
        clicks = 0.0
        for position in range(len(slate)):
            clicks += positions.weights[position] * self.posterior_ctr[group, slate[position]]
        return (clicks - self.slate_ranges[group, 0]) / self.slate_ranges[group, 1]

    def record_clicks(self, group: int, slate: Ints, clicks: Floats, positions: Positions) -> None:
        """Update the posterior with the outcome of the visitor of the last `sample_ctr`."""
        models, counts = self.models, self.offset_counts[group]
        group_regressors = models.regressors[len(models.feature_offsets) :]
        for other in range(len(group_regressors)):
            group_regressors[other] = other == group
        for position in range(len(slate)):
            item, click, weight = slate[position], clicks[position], positions.weights[position]
            if counts[0] < OFFSET_CLICKS:
                counts[0], counts[1] = counts[0] + click, max(counts[1] + weight - click, 1.0)
                self.offsets[group] = math.log(counts[0] / counts[1])
            logit = min(max(self.offsets[group] + models.predict_item(item), -MAX_LOGIT), MAX_LOGIT)
            ctr = 1 / (1 + math.exp(-logit))
            ratio = (1 - ctr) / (1 - weight * ctr)
            models.update_item(item, (click - weight * ctr) * ratio, weight * ctr * (1 - ctr) * ratio)


def create_click_model(task: ContextualTask, rng: np.random.Generator) -> ClickModel:
    """Allocate the model for the groups, items and features of `task`."""
    group_count, item_count = len(task.groups), len(task.items)
    feature_variance = FEATURE_PRIOR_DEVIATION**2 / max(int(np.count_nonzero(task.feature_deviations)), 1)
    variances = np.repeat([feature_variance, GROUP_PRIOR_DEVIATION**2], [len(task.feature_names), group_count])
    return ClickModel(
        create_linear_models(task, variances, standardize=True),
        create_normal_sampler(rng),
        np.zeros(group_count),
        np.ones((group_count, 2)),
        allocate_aligned(group_count, item_count),
        allocate_aligned(group_count, item_count),
        np.ones((group_count, 2)),
        allocate_aligned(item_count),
        item_count,
    )


@jit_inline
def _approximate_sigmoid(logits: Any) -> Any:
    """Use exp(x) ≈ ((64 + x) / (64 - x))³², as libm has no SIMD form. The logit's error is x³ / 12,288."""
    clipped = minimum(maximum(logits, -MAX_LOGIT), MAX_LOGIT)
    numerator, denominator = 64.0 + clipped, 64.0 - clipped
    for _ in range(5):
        numerator, denominator = numerator * numerator, denominator * denominator
    return numerator / (numerator + denominator)


@jit_methods
class GroupClassifier(NamedTuple):
    """A multinomial logistic regression of the group on the features, fitted by stochastic gradient descent."""

    coefficients: Floats  # (group_count, feature_count + 1), with the intercept last
    probabilities: Floats  # P(group | features) for the current visitor

    def predict_groups(self, features: Floats) -> None:
        """Set `probabilities` for the standardized `features`."""
        probabilities, max_logit, total = self.probabilities, -math.inf, 0.0
        for group in range(len(probabilities)):
            logit = self.coefficients[group, len(features)]
            for index in range(len(features)):
                logit += self.coefficients[group, index] * features[index]
            probabilities[group], max_logit = logit, max(max_logit, logit)
        for group in range(len(probabilities)):
            probabilities[group] = math.exp(probabilities[group] - max_logit)
            total += probabilities[group]
        for group in range(len(probabilities)):
            probabilities[group] /= total

    def record_group(self, features: Floats, true_group: int, step_count: float) -> None:
        """Take a gradient step for the visitor of the last `predict_groups`. Its size falls with `step_count`."""
        step_size = 1 / math.sqrt(step_count * (len(features) + 1))
        for group in range(len(self.probabilities)):
            step = step_size * ((group == true_group) - self.probabilities[group])
            self.coefficients[group, len(features)] += step
            for index in range(len(features)):
                self.coefficients[group, index] += step * features[index]
