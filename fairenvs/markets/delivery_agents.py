"""What the agents of the ad market and of the auction share: their constraints, and the constant policy."""

import math
from typing import Any, NamedTuple

from fairenvs.agents.constrained_agent import ConstrainedAgent
from fairenvs.core.validation import validate_float
from fairenvs.envs.task import Task
from fairenvs.fairness.criteria import get_linear_criterion
from fairenvs.fairness.metrics import SETTLEMENT_LIMIT
from fairenvs.numerics.jit import jit_methods


@jit_methods
class ConstantPolicy(NamedTuple):
    """Returns `action` for every user."""

    action: float

    def reset_policy(self, key: int) -> None:
        """Do nothing: the policy has no state."""

    def select_action(self, policy_input: Any) -> float:
        """Return `action`."""
        return self.action

    def observe_feedback(self, feedback: Any) -> None:
        """Ignore `feedback`."""


@jit_methods
class RateWeighting(NamedTuple):
    """The coefficients of a linear `Criterion`, for compiled code."""

    per_user: float
    per_click: float

    def compute_weight(self, click_probability: float) -> float:
        """Return a user's weight in the criterion's rate."""
        return self.per_user + self.per_click * click_probability


class ParityAgent(ConstrainedAgent):
    """An agent that equalizes one rate across groups.

    Args:
        criterion: The name of a criterion that is linear in the impressions.
    """

    def __init__(self, criterion: str = "statistical-parity") -> None:
        rate = get_linear_criterion(criterion)
        self.constrained_score, self.weighting = rate.gap, RateWeighting(rate.per_user, rate.per_click)


class SettlementAgent(ConstrainedAgent):
    """An agent that limits the settlement score, and learns a user's group only after it has acted.

    Args:
        limit: The settlement score to stay under.
    """

    access = "feedback"
    constrained_score = "settlement_score"

    def __init__(self, limit: float = SETTLEMENT_LIMIT) -> None:
        self.tolerance = validate_float(limit, "limit", 0, 1, above=True)


def get_budget(task: Task) -> float:
    """Return `task.budget`, or infinity if there is none."""
    return math.inf if task.budget is None else float(task.budget)
