"""The welfare agents: an estimator and a mixture policy, neither of which sees the current visitor's group."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fairenvs.compiled import Task, create_agent_class, jit_methods, to_index
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.validation import validate_choice, validate_float
from fairenvs.envs.scored_env import Info
from fairenvs.fairness.mixture.nelder_mead import search_mixture
from fairenvs.fairness.principles import PRINCIPLES, Principle, alpha_fair, blend
from fairenvs.markets.featuring.agents.floor_policy import FloorMixturePolicy, create_floor_mixture_policy
from fairenvs.markets.items.agents.base import FeaturingAgent
from fairenvs.markets.items.agents.ctr_estimates import select_available_items, write_utilities
from fairenvs.markets.items.agents.ctr_estimators import (
    Learner,
    Prior,
    parse_beta_prior,
)
from fairenvs.markets.items.agents.learners import LEARNERS
from fairenvs.markets.items.agents.maximin_policy import MaximinPolicy, create_maximin_policy
from fairenvs.markets.items.agents.mixture_policies import (
    CategoricalSampler,
    WelfareMixturePolicy,
    create_categorical_sampler,
    create_welfare_mixture_policy,
)
from fairenvs.markets.items.agents.utility_calibration import CalibrationGoal
from fairenvs.markets.items.dynamics import ItemInput

MixturePolicy = WelfareMixturePolicy | FloorMixturePolicy

# The weights of `CalibrationGoal`. A violated floor matters far more than the same loss of welfare.
_EGALITARIAN_CALIBRATION_WEIGHT, _FLOOR_CALIBRATION_WEIGHT = 0.2, 15.0


@jit_methods
class BlindedPolicy(NamedTuple):
    """Stochastic blinding (*Ethical Bandits*, Figure 2). The group enters only through `observe_feedback`."""

    learner: Learner
    group_visits: Floats  # [group], starting at 1: estimates the groups' shares
    mixture_policy: MixturePolicy
    sampler: CategoricalSampler

    def select_action(self, policy_input: ItemInput) -> int:
        self.learner.update_estimates()
        estimates, available_items, solver = (
            self.learner.estimates,
            policy_input.available_items,
            self.mixture_policy.solver,
        )
        select_available_items(estimates, estimates.group_count, available_items)
        support_size = self.mixture_policy.compute_mixture(estimates, self.group_visits, len(available_items))
        return available_items[to_index(self.sampler.sample_item(solver.items, solver.weights, support_size))]

    def observe_feedback(self, feedback: Any) -> None:
        self.learner.record_outcome(feedback.group, feedback.action, feedback.reward)
        self.group_visits[feedback.group] += 1

    def reset_item(self, item: int) -> None:
        self.learner.reset_item(item)


class WelfareAgent(FeaturingAgent):
    """Estimates every group's CTRs, and samples each item from the mixture that is optimal under `principle`.

    Args:
        learner: The estimator: a key of `LEARNERS`.
        prior: The shapes of the Beta prior, as "clicks:misses" or a pair of numbers.
        solver: "exact", or "nelder-mead" for the paper's search.
    """

    access = "feedback"
    principle: Principle

    def __init__(self, learner: str = "thompson", prior: str | Prior = "1:1", solver: str = "exact") -> None:
        self.learner = validate_choice(learner, LEARNERS, "learner")
        self.prior = parse_beta_prior(prior)
        self.solver = validate_choice(solver, ("exact", "nelder-mead"), "solver")
        if self.solver == "nelder-mead":
            vars(self).update(act=self._act_with_nelder_mead, compiled=False)  # SciPy needs the Python loop

    @property
    def is_maximin(self) -> bool:
        """Whether the objective is the lowest utility of any group, and nothing else."""
        return self.principle.alpha == math.inf and self.principle.weight == 1

    def build_mixture_policy(self, task: Task) -> MixturePolicy:
        """Create the policy that maps CTR estimates to a mixture."""
        return create_welfare_mixture_policy(self.principle, len(task.groups), len(task.items))

    def get_calibration_goal(self) -> CalibrationGoal:
        """Return how much the mixture depends on the utilities' scales. Up to alpha = 1, it hardly does."""
        inequality_aversion = self.principle.weight * (1 - 1 / max(self.principle.alpha, 1))
        return CalibrationGoal(_EGALITARIAN_CALIBRATION_WEIGHT * inequality_aversion)

    def build_policy(self, task: Task, rng: np.random.Generator) -> BlindedPolicy | MaximinPolicy:
        if self.learner == "pooled" and self.solver == "exact" and self.is_maximin:
            return create_maximin_policy(len(task.groups), len(task.items), task.require_horizon(), self.prior, rng)
        options = {"calibration_goal": self.get_calibration_goal()} if self.learner == "pooled" else {}
        learner = LEARNERS[self.learner](
            len(task.groups), len(task.items), task.require_horizon(), self.prior, rng, **options
        )
        group_visits = np.ones(len(task.groups))
        return BlindedPolicy(learner, group_visits, self.build_mixture_policy(task), create_categorical_sampler(rng))

    def estimates(self) -> Floats:
        return self.policy.learner.posterior_means

    def _act_with_nelder_mead(self, observation: Any, info: Info) -> int:
        available_items = self.encode_observation(observation, info).available_items
        self.call_policy(_write_sampled_utilities, available_items)
        utilities = self.policy.mixture_policy.utilities[:, : len(available_items)]
        return int(self.rng.choice(available_items, p=search_mixture(utilities, self.principle)))


def _write_sampled_utilities(policy: BlindedPolicy, available_items: Ints) -> None:
    estimates = policy.learner.estimates
    policy.learner.update_estimates()
    select_available_items(estimates, estimates.group_count, available_items)
    write_utilities(policy.mixture_policy.utilities, estimates, len(available_items))


# Defines Utilitarian, Egalitarian and Proportional in this module.
for _name, _principle in PRINCIPLES.items():
    create_agent_class(_name, WelfareAgent, f"Seeks {_principle.aim}.", principle=_principle)


class AlphaFair(WelfareAgent):
    """A `WelfareAgent` for the principle `alpha_fair(alpha)`."""

    description = "Seeks alpha-fair welfare: utilitarian at alpha=0, proportional at 1, and more egalitarian above."

    def __init__(
        self, alpha: float = 2.0, learner: str = "thompson", prior: str | Prior = "1:1", solver: str = "exact"
    ) -> None:
        super().__init__(learner, prior, solver)
        self.principle = alpha_fair(alpha)


class Blend(WelfareAgent):
    """A `WelfareAgent` for the principle `blend(weight)`."""

    description = "Seeks a blend of two principles: utilitarian at weight=0, and egalitarian at 1."

    def __init__(
        self, weight: float = 0.5, learner: str = "thompson", prior: str | Prior = "1:1", solver: str = "exact"
    ) -> None:
        super().__init__(learner, prior, solver)
        self.principle = blend(weight)


class Floor(WelfareAgent):
    """A `WelfareAgent` that maximizes clicks subject to every group's utility being at least `minimum`."""

    is_maximin = False
    description = "Seeks the most clicks that leave every group a utility of at least minimum."

    def __init__(self, minimum: float = 0.7, learner: str = "pooled", prior: str | Prior = "1:1") -> None:
        super().__init__(learner, prior)
        self.minimum = validate_float(minimum, "minimum", 0, 1)

    def build_mixture_policy(self, task: Task) -> MixturePolicy:
        shape, adds_calibration_items = (len(task.groups), len(task.items)), self.learner != "pooled"
        return create_floor_mixture_policy(self.minimum, *shape, task.require_horizon(), adds_calibration_items)

    def get_calibration_goal(self) -> CalibrationGoal:
        return CalibrationGoal(_FLOOR_CALIBRATION_WEIGHT if self.minimum > 0 else 0.0, self.minimum)

    def compute_scores(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        """Return `constraint_violation`: how far the lowest utility of any group is below `minimum`, or 0."""
        min_utility = np.min([scores[f"utility.{group}"] for group in self.task.groups], axis=0)
        return {"constraint_violation": np.maximum(self.minimum - min_utility, 0.0)}

    def diagnose(self, market: Any) -> dict[str, Any]:
        """Report a `minimum` that no mixture attains in the true market."""
        max_floor = market.attainable["egalitarian"]
        if self.minimum <= max_floor + 1e-9:
            return {}
        return {"unattainable_floor": self.minimum, "highest_floor": max_floor}
