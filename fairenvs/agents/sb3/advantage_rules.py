"""The rules by which PPO variants combine several signals' advantages into one.

Each rule divides its signals by their standard deviations in the first rollout, so that one setting of its constants
suits tasks with different units.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.fairness.constraints import RATIO_SCORES, Constraint
from fairenvs.fairness.multipliers import Gains, update_multiplier


class Rollout(NamedTuple):
    """What the sub-environments reported. Each array has the leading axes `(step_count, num_envs)`."""

    rewards: Floats
    costs: Floats  # the last three have a further axis, which is empty unless the rule's `info_keys` has it
    numerators: Floats
    denominators: Floats
    step_indices: Floats  # the number of earlier steps in the episode


class AdvantageRule:
    """Unconstrained PPO, and the base class of the other rules."""

    info_keys: ClassVar[tuple[str, ...]] = ()  # the entries of each step's `info` that the rule needs

    def select_signals(self, rollout: Rollout) -> Floats:
        """Return the signals besides the reward whose advantages the rule needs, along a last axis."""
        return rollout.costs[..., :0]

    def combine_advantages(self, reward_advantages: Floats, advantages: Floats, rollout: Rollout) -> Floats:
        """Return the advantage of each step. `advantages` has those of `select_signals`, in the signals' units."""
        return reward_advantages


class LagrangianRule(AdvantageRule):
    """A = (A_reward - λ·A_cost) / (1 + Σλ), with one λ per entry of the cost (Ray, Achiam and Amodei, 2019).

    All sub-environments share λ, which follows the mean cost of each rollout.
    """

    info_keys = ("cost",)

    def __init__(self, gains: Gains) -> None:
        self.gains, self.cost_scale = gains, 0.0
        self.integrals = self.multipliers = np.zeros(1)

    def select_signals(self, rollout: Rollout) -> Floats:
        """Return the costs."""
        return rollout.costs

    def combine_advantages(self, reward_advantages: Floats, advantages: Floats, rollout: Rollout) -> Floats:
        """Update the multipliers, and apply them."""
        self.cost_scale = self.cost_scale or measure_scale(rollout.costs)
        errors = rollout.costs.mean(axis=(0, 1)) / (self.cost_scale or 1.0)
        self.integrals, self.multipliers = update_multiplier(self.integrals, errors, self.gains, 0.0)
        penalties = advantages @ self.multipliers / (self.cost_scale or 1.0)
        return (reward_advantages - penalties) / (1 + self.multipliers.sum())


class RegularizedRule(AdvantageRule):
    """A-PPO (Yu, Qin, Lee and Gao, 2022): A - β₁ v(t) - β₂ [v(t) > 0] max(v(t + 1) - v(t), 0).

    v(t) is the violation over the episode's first t steps. One step changes it by an amount that shrinks like 1 / t, so
    the increase is multiplied by t: in episodes of hundreds of steps only the first few would count otherwise.
    """

    info_keys = ("numerators", "denominators")

    def __init__(self, constraint: Constraint, violation_weight: float, increase_weight: float) -> None:
        self.constraint, self.violation_weight, self.increase_weight = constraint, violation_weight, increase_weight
        self.sums: Floats = np.zeros((2, 1, 1))  # of numerators and denominators, in each running episode
        self.increase_scale = 0.0

    def combine_advantages(self, reward_advantages: Floats, advantages: Floats, rollout: Rollout) -> Floats:
        """Subtract both penalties."""
        before, after = self.compute_running_violations(rollout)
        increases = np.where(before > 0, np.maximum(after - before, 0), 0) * (rollout.step_indices + 1)
        self.increase_scale = self.increase_scale or float(increases.std())
        scaled_increases = increases / (self.increase_scale or 1.0)
        return reward_advantages - self.violation_weight * before - self.increase_weight * scaled_increases

    def compute_running_violations(self, rollout: Rollout) -> tuple[Floats, Floats]:
        """Return the violation before and after each step."""
        increments = np.stack([rollout.numerators, rollout.denominators])
        earlier_sums = np.empty_like(increments)
        for step, step_indices in enumerate(rollout.step_indices):
            earlier_sums[:, step] = self.sums * (step_indices > 0)[:, None]
            self.sums = earlier_sums[:, step] + increments[:, step]
        score = RATIO_SCORES[self.constraint.score]
        before = self.constraint.compute_violation(score.compute_value(*earlier_sums))
        return before, self.constraint.compute_violation(score.compute_value(*(earlier_sums + increments)))


class ElbertRule(AdvantageRule):
    """ELBERT-PO (Xu et al., 2024): A - α Σ_g (∂h/∂z_g) (A_N / D_g - N_g A_D / D_g²), with z_g = N_g / D_g.

    h is the squared violation, and N_g and D_g are the rollout's mean numerator and denominator per step.
    """

    info_keys = ("numerators", "denominators")

    def __init__(self, constraint: Constraint, weight: float) -> None:
        self.constraint, self.weight, self.ratio_scale = constraint, weight, 0.0

    def select_signals(self, rollout: Rollout) -> Floats:
        """Return the numerators, followed by the denominators."""
        return np.concatenate([rollout.numerators, rollout.denominators], axis=-1)

    def combine_advantages(self, reward_advantages: Floats, advantages: Floats, rollout: Rollout) -> Floats:
        """Subtract the advantage of h, by the chain rule. A rollout with an undefined ratio has no penalty."""
        numerators, denominators = rollout.numerators.mean(axis=(0, 1)), rollout.denominators.mean(axis=(0, 1))
        if not (denominators > 0).all():
            return reward_advantages
        ratios, score = numerators / denominators, RATIO_SCORES[self.constraint.score]
        effects = (rollout.numerators - ratios * rollout.denominators) / denominators
        self.ratio_scale = self.ratio_scale or measure_scale(effects)
        violation = self.constraint.compute_violation(score.compute_value(numerators, denominators))
        direction = 1 if self.constraint.minimum is None else -1
        gradient = 2 * violation * direction * score.compute_gradient(numerators, denominators)
        numerator_advantages, denominator_advantages = np.split(advantages, 2, axis=-1)
        ratio_advantages = (numerator_advantages - ratios * denominator_advantages) / denominators
        return reward_advantages - self.weight * (ratio_advantages @ gradient) / (self.ratio_scale or 1.0) ** 2


class EpisodicElbertRule(AdvantageRule):
    """ELBERT-PO under a `per_episode` constraint, whose score is no ratio of pooled sums: A - α (∂h/∂z) A_cost.

    z is the mean cost, which is proportional to the excess over the bound, and h = max(z, 0)².
    """

    info_keys = ("cost",)

    def __init__(self, weight: float) -> None:
        self.weight, self.cost_scale = weight, 0.0

    def select_signals(self, rollout: Rollout) -> Floats:
        """Return the cost, which has one entry."""
        return rollout.costs

    def combine_advantages(self, reward_advantages: Floats, advantages: Floats, rollout: Rollout) -> Floats:
        """Subtract the advantage of h."""
        self.cost_scale = self.cost_scale or measure_scale(rollout.costs)
        gradient = 2 * max(rollout.costs.mean(), 0.0)
        return reward_advantages - self.weight * gradient * advantages[..., 0] / (self.cost_scale or 1.0) ** 2


def measure_scale(signals: Floats) -> float:
    """Return the root of the mean variance of the signals along the last axis."""
    return float(np.sqrt(signals.var(axis=(0, 1)).mean()))
