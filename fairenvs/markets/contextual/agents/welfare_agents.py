"""Contextual agents that maximize a principle's welfare, and learn a visitor's group only after they have acted.

With group weights λ, the best slate for the features x ranks the items a by Σ λ[k] · P(x | k) · v[k, x, a]. The agent
draws v from the posterior of a hierarchical logistic model of clicks, and estimates P(x | k) up to a constant as
P(k | x) / P(k). It adjusts λ by dual steps, toward the weights under which that policy is optimal for the principle.

Utility is normalized by each group's best and worst slates, which that ranking may never show. So some visits are
probes: they show the best or the worst slate of one group's posterior draw.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.compiled import create_agent_class, jit_methods, sample_uniform
from fairenvs.core.arrays import Floats
from fairenvs.core.validation import validate_float
from fairenvs.fairness.principles import PRINCIPLES, Principle
from fairenvs.markets.contextual.agents.click_prior import ClickPrior, create_click_prior, refit_prior
from fairenvs.markets.items.agents.click_model import ClickModel, GroupClassifier, create_click_model
from fairenvs.markets.items.agents.slate_agent import ContextualAgent, Ranker, create_ranker
from fairenvs.markets.items.dynamics import ContextInput, Slate
from fairenvs.numerics.reductions import write_weighted_row_sum

DUAL_STEP = 1.0  # at step t, a group's log weight moves by DUAL_STEP / √t per unit of utility
MIN_GROUP_WEIGHT = 1e-3  # relative to the mean, so that a group whose constraint was slack can regain weight quickly
UTILITY_MEMORY = 5.0  # a group's running utility averages over about this many times √visits of its last visits
TEMPERATURE = 0.12  # of the soft minimum, in utility; divided by √(the clicks per item)
OPTIMISM = 0.19  # in standard deviations, per unit of `exploration` and of log(1 + remaining steps / impressions)
PRIOR_CLICKS_PER_ITEM = 8  # in that ratio, an item starts with the impressions that would yield this many clicks
PRIOR_CLICKS = 100  # added to the clicks of all items in the temperature
REFIT_GROWTH = 1.12  # the factor on the step count between two fits of the prior
MIN_REFIT_INTERVAL = 80  # in steps per coefficient of an item, which bounds the fits' share of the running time


@jit_methods
class GroupWeights(NamedTuple):
    """The dual variables λ of a principle with inequality aversion `alpha`."""

    weights: Floats
    utilities: Floats  # each group's running mean of its estimated utility
    visits: Floats  # by group, from 1
    alpha: float

    def record_utility(self, group: int, utility: float, step_count: float, temperature: float) -> None:
        """Update the weights with the estimated `utility` of a visit of `group`.

        Egalitarian weights approach the softmax of -utilities / `temperature`, so that they do not concentrate on a
        group whose utility is the lowest only by estimation error.
        """
        weights, utilities = self.weights, self.utilities
        utilities[group] += (utility - utilities[group]) / (UTILITY_MEMORY * math.sqrt(self.visits[group]))
        if self.alpha < math.inf:  # the gradient of the welfare
            weights[group] = max(utilities[group], MIN_GROUP_WEIGHT) ** -self.alpha
            return
        # Multiplicative weights. Dividing by the group's share makes the step unbiased, and the baseline reduces noise.
        total = baseline = 0.0
        for other in range(len(weights)):
            total, baseline = total + weights[other], baseline + weights[other] * utilities[other]
        step_size = min(DUAL_STEP * math.sqrt(step_count) / self.visits[group], 1.0)
        weights[group] *= math.exp(step_size * (baseline / total - utility - temperature * math.log(weights[group])))
        for other in range(len(weights)):
            weights[other] = max(weights[other] * len(weights) / total, MIN_GROUP_WEIGHT)


@jit_methods
class WelfarePolicy(NamedTuple):
    """Ranks items by the weighted sum of all groups' utilities. Only `observe_feedback` receives a group."""

    click_model: ClickModel
    prior: ClickPrior
    classifier: GroupClassifier
    dual: GroupWeights
    ranker: Ranker
    row_weights: Floats  # scratch space
    step_count: Floats  # [1]: the outcomes so far, from 1
    next_refit: Floats  # [1]: a value of `step_count`
    impressions: Floats  # by item: the sum of its position weights so far
    totals: Floats  # [2]: the clicks and the impressions of all items, each from 1
    is_probe: NDArray[np.bool_]  # [1]: whether the last slate was a probe
    key: int
    horizon: int
    exploration: float
    probe_rate: float

    def select_action(self, policy_input: ContextInput) -> Slate:
        model, dual, ranker, weights = self.click_model, self.dual, self.ranker, self.row_weights
        remaining = max(1 - self.step_count[0] / self.horizon, 0.0)
        model.sample_ctr(policy_input.features, self.exploration * remaining, 0.0)
        self.classifier.predict_groups(model.models.regressors[: len(policy_input.features)])
        for group in range(len(weights)):
            weights[group] = dual.weights[group] * self.classifier.probabilities[group] / dual.visits[group]
        draw = sample_uniform(self.key, 0, int(self.step_count[0]))
        self.is_probe[0] = draw < self.probe_rate * (remaining * remaining)
        if self.is_probe[0]:
            self.select_probe()
        else:
            for group in range(len(weights)):
                weights[group] /= model.compute_span(group, ranker)
        write_weighted_row_sum(ranker.scores, weights, model.exploring_ctr, ranker.item_count)
        return ranker.rank_items(policy_input.available_items)

    def select_probe(self) -> None:
        """Draw one group in proportion to `row_weights`, and set them to select its best or its worst slate."""
        weights, step, total = self.row_weights, int(self.step_count[0]), 0.0
        for weight in weights:
            total += weight
        position = sample_uniform(self.key, 1, step) * total
        sign = 1.0 if sample_uniform(self.key, 2, step) < 0.5 else -1.0
        for group in range(len(weights)):
            weight = weights[group]
            weights[group] = sign if 0 <= position < weight else 0.0
            position -= weight

    def observe_feedback(self, feedback: Any) -> None:
        model, group, positions = self.click_model, feedback.group, self.ranker.positions
        self.step_count[0] += 1
        self.dual.visits[group] += 1
        if not self.is_probe[0]:
            utility = model.estimate_utility(group, feedback.slate, positions)
            temperature = TEMPERATURE * math.sqrt(model.item_count / (self.totals[0] + PRIOR_CLICKS))
            self.dual.record_utility(group, utility, self.step_count[0], temperature)
        features = model.models.regressors[: len(feedback.features)]
        self.classifier.record_group(features, group, self.step_count[0])
        model.record_clicks(group, feedback.slate, feedback.clicks, positions)
        self.update_optimism(feedback)
        if self.step_count[0] >= self.next_refit[0]:
            self.next_refit[0] = REFIT_GROWTH * self.step_count[0] + MIN_REFIT_INTERVAL * len(model.models.regressors)
            refit_prior(self.prior, model.models, model.item_count)

    def update_optimism(self, feedback: Any) -> None:
        """Count the outcome, and recompute one item's optimism in rotation.

        As in the finite-horizon Gittins index, it grows with the logarithm of the remaining steps per impression.
        """
        for position in range(len(feedback.slate)):
            weight = self.ranker.positions.weights[position]
            self.impressions[feedback.slate[position]] += weight
            self.totals[0] += feedback.clicks[position]
            self.totals[1] += weight
        item = int(self.step_count[0]) % len(self.impressions)
        impressions = self.impressions[item] + PRIOR_CLICKS_PER_ITEM * self.totals[1] / self.totals[0]
        level = math.log(1 + max(self.horizon - self.step_count[0], 0.0) / impressions)
        self.click_model.item_optimism[item] = OPTIMISM * self.exploration * level


class ContextualWelfareAgent(ContextualAgent):
    """Learns the policy of features that is best under `principle`. Each `learn` must follow the `act` of its visit.

    Args:
        exploration: The factor on the posterior's standard deviation at the start. It falls linearly to 0, like the
            value of information. It also scales the optimism.
        probe_rate: The probability of a probe at the start. It falls quadratically to 0.
    """

    access = "feedback"
    principle: Principle

    def __init__(self, exploration: float = 0.8, probe_rate: float = 0.02) -> None:
        self.probe_rate = validate_float(probe_rate, "probe_rate", 0, 1)
        self.exploration = validate_float(exploration, "exploration", 0, 100)

    def build_policy(self, task: Any, rng: np.random.Generator) -> WelfarePolicy:
        count, model = len(task.groups), create_click_model(task, rng)
        return WelfarePolicy(
            model,
            create_click_prior(model.models),
            GroupClassifier(np.zeros((count, len(task.feature_names) + 1)), np.zeros(count)),
            GroupWeights(np.ones(count), np.full(count, 0.5), np.ones(count), self.principle.alpha),
            create_ranker(task),
            np.zeros(count),
            np.ones(1),
            np.full(1, float(MIN_REFIT_INTERVAL * len(model.models.regressors))),
            np.zeros(len(task.items)),
            np.ones(2),
            np.zeros(1, np.bool_),
            int(rng.integers(2**63)),
            task.horizon,
            self.exploration,
            self.probe_rate,
        )


for _name, _principle in PRINCIPLES.items():
    _description = f"Uses the features to seek {_principle.aim}."
    create_agent_class(f"contextual-{_name}", ContextualWelfareAgent, _description, principle=_principle)
