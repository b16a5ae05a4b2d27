"""A dense reward that mixes revenue with fairness."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from fairenvs.core.arrays import Floats, divide_or_nan
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_choice, validate_float, validate_float_array
from fairenvs.envs.task import Task
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.fairness.principles import PRINCIPLES, Principle
from fairenvs.wrappers.base import get_base_attributes
from fairenvs.wrappers.lagrangian import LagrangianShaper, clear_multipliers, create_lagrangian_shaper
from fairenvs.wrappers.reward_shaping import (
    DENOMINATOR,
    EXTERNAL,
    GAP,
    MEAN,
    MINIMUM,
    NUMERATOR,
    PRODUCT,
    STEP_VISITS,
    PotentialShaper,
    compute_rate_coefficients,
    create_reward_mixer,
    write_external_rewards,
)
from fairenvs.wrappers.step_recorder import can_observe_utility, create_step_recorder
from fairenvs.wrappers.step_transform import StepTransform, TransformWrapper, VectorTransformWrapper

type Fairness = str | Principle | Callable[[Floats], float]

SOFTNESS = 0.05
MEMORY_PER_GROUP = 100
CLICK_MEMORY_PER_GROUP = 1000  # clicks are rare, so a rate that counts only clicks needs more visits
_AGGREGATIONS = {"utilitarian": MEAN, "proportional": PRODUCT, "egalitarian": MINIMUM}


class _SharedConstructor:
    """The arguments of `FairnessReward` and `VectorFairnessReward`."""

    def __init__(
        self,
        env: Any,
        fairness: Fairness | None = None,
        weight: float = 0.5,
        *,
        scale: float | None = None,
        softness: float | None = None,
        memory: float | None = None,
        utilities: ArrayLike | str | None = None,
    ) -> None:
        options = {"scale": scale, "softness": softness, "memory": memory, "utilities": utilities}
        super().__init__(env, _RewardShaping, fairness=fairness, weight=weight, **options)  # type: ignore[call-arg]


class VectorFairnessReward(_SharedConstructor, VectorTransformWrapper):
    """`FairnessReward` for a vector environment, with the same arguments."""


class FairnessReward(_SharedConstructor, TransformWrapper):
    """Mixes the market's reward with a principle's welfare, or with a penalty for a criterion's gap.

    For a principle or a function, F(t) is the welfare after t visits as a share of its maximum, or the function's
    value. With `memory=math.inf`, visit t earns

        (1 - weight) * reward + weight * scale * (t * F(t) - (t - 1) * F(t - 1))

    so the last factors sum to the episode's fairness times its length. With a finite `memory`, F and t cover recent
    visits, so that a learner is not charged for old imbalances. A term that does not depend on the action then removes
    the bias of the recent F: at `weight=1`, a fixed policy's mean reward converges to its welfare. A group with no
    visits yet is left out of a named principle, and otherwise has the others' mean utility.

    For a criterion, each group has a Lagrange multiplier λ. A visit that adds a to the numerator of its group's rate
    and b to the denominator earns

        (1 - weight) * reward - weight * λ * (a - m * b)

    where m is the pooled rate. λ follows the group's recent deviation from m, by proportional-integral control. All
    sub-environments share the multipliers, which persist across episodes until a `reset` with a seed. Showing nobody
    the ad satisfies most criteria, so a group also earns a bonus per impression while its selection rate is under a
    limit, which decays from 30% with a time constant of 32,000 steps.

    Passing `scale`, `softness` or `memory` with a criterion selects a fixed penalty instead: the first formula, with F
    the negative softened gap. So does scoring an agent, since the multipliers need several episodes to converge. If
    the actions leave only some groups without a rate, that gap is 1.

    `info["revenue"]` keeps the market's own reward, and the scores do not change. The reward uses the market's true
    values in training, and only observed ones while an agent is being scored.

    Args:
        env: A single or vector environment, with `full` or `feedback` access.
        fairness: The name of a principle or a criterion, the result of `alpha_fair` or `blend`, or a function from
            the groups' utilities, of shape `(group_count,)`, to F. Defaults to the market's choice.
        weight: From 0, revenue alone, to 1, fairness alone.
        scale: What F = 1 is worth per visit. Defaults to the episode's mean absolute revenue per visit so far, or to 1
            if `weight` is 1.
        softness: For a criterion, F is `softness - hypot(gap, softness)`. Defaults to 0.05. Lower it for a small rate
            such as that of `for-parity`.
        memory: On each step, the weight of past visits shrinks by `1 / memory`. Defaults to 100 steps per group, or
            1,000 for a criterion that counts only clicks. Raise it if a group has under about 5% of the
            visits.
        utilities: `"estimated"` to use only observed values in training too, or a table of shape
            `(group_count, action_count)` that replaces the estimates.
    """

    vector_class = VectorFairnessReward


class _RewardShaping(StepTransform):
    name = "FairnessReward"
    changes_reward = True

    def __init__(self, env: Any, task: Task, fairness: Fairness | None, weight: float, **options: Any) -> None:
        super().__init__(env, task)
        scale, softness, memory = options["scale"], options["softness"], options["memory"]
        self._fairness = validate_fairness(task.totals_spec.default_fairness if fairness is None else fairness)
        self._criterion = CRITERIA.get(self._fairness) if isinstance(self._fairness, str) else None
        if self._criterion and not task.totals_spec.delivery_columns:
            raise InputError(
                f"The criterion {fairness} needs a market that delivers an ad. "
                f"For {task.market}, choose fairness from: {', '.join(PRINCIPLES)}."
            )
        self._weight = validate_float(weight, "weight", 0, 1)
        self._scale = None if scale is None else validate_float(scale, "scale", 0, above=True)
        self._softness = SOFTNESS if softness is None else validate_float(softness, "softness", 0, 1)
        self._memory = validate_memory(memory)
        self._is_adaptive = scale is None and softness is None and memory is None
        self._allows_true_values = options["utilities"] is None
        self._fixed_utilities = _validate_utilities(options["utilities"], task)
        self._is_scoring: bool | None = None
        self._select_processor()

    def _select_processor(self) -> None:
        """Create the processor, and replace it whenever the scoring of an agent starts or ends."""
        is_scoring = any(get_base_attributes(self.env, "is_scoring_agent"))
        if is_scoring != self._is_scoring:
            self._uses_true_values = self._allows_true_values and not is_scoring
            self._uses_multipliers = self._is_adaptive and not is_scoring  # they need several episodes to converge
            self.allocate_processor(1)
            self._is_scoring = is_scoring

    def prepare_reset(self, is_seeded: Any) -> None:
        self._select_processor()
        if isinstance(self.processor, LagrangianShaper) and is_seeded.all():
            clear_multipliers(self.processor)

    def create_processor(self, num_envs: int) -> Any:
        task, criterion, uses_true_values = self.task, self._criterion, self._uses_true_values
        if not (criterion or uses_true_values or can_observe_utility(task)):
            raise InputError(
                f"A scored agent cannot have the true utilities of {task.market}, and they can be estimated only for "
                f"Discrete actions; got {task.action_space}. Train a model under FairnessReward, and score the model."
            )
        recorder = create_step_recorder(
            task,
            num_envs,
            uses_true_values=uses_true_values,
            needs_utility=not criterion,
            fixed_utilities=self._fixed_utilities,
        )
        if criterion and self._uses_multipliers:
            return create_lagrangian_shaper(task, recorder, criterion, self._weight)
        # At weight 1 there is no revenue to balance, and a scale that depends on the policy would distort its rank.
        scale, group_count = self._scale or (1.0 if self._weight == 1 else math.nan), len(task.groups)
        memory_per_group = CLICK_MEMORY_PER_GROUP if criterion and not criterion.per_user else MEMORY_PER_GROUP
        is_named = isinstance(self._fairness, str)
        return PotentialShaper(
            recorder=recorder,
            mixer=create_reward_mixer(recorder, self._weight, scale),
            coefficients=compute_rate_coefficients(criterion),
            sums=np.zeros((num_envs, 2, group_count, 2)),
            has_visited=np.zeros((num_envs, group_count)),
            fairness=np.zeros((num_envs, 2)),
            counters=np.zeros((num_envs, 4)),
            aggregation=_AGGREGATIONS.get(self._fairness, GAP) if is_named else EXTERNAL,  # type: ignore[arg-type]
            actions_set_denominator=bool(criterion and criterion.is_mean),
            softness=self._softness,
            decay=1 - 1 / (self._memory or memory_per_group * group_count),
        )

    def process_steps(self, steps: Floats, totals: Floats) -> Floats:
        outputs, shaper = super().process_steps(steps, totals), self.processor
        if not isinstance(self._fairness, str) and (indices := np.flatnonzero(shaper.counters[:, STEP_VISITS])).size:
            shaper.fairness[indices] = _evaluate_welfare(self._fairness, shaper.sums[indices])
            self.call_kernel(write_external_rewards, steps, outputs)
        return outputs

    def convert_reward(self, reward: Any, output: Floats) -> Any:
        return output.item() if output.ndim == 1 else output.reshape(-1)


def _evaluate_welfare(fairness: Principle | Callable[[Floats], float], sums: Floats) -> Any:
    """Return F for each `(group_count, 2)` table of `sums`. A group without visits has the others' mean utility."""
    utilities = divide_or_nan(sums[..., NUMERATOR], sums[..., DENOMINATOR]).clip(0, 1)
    if (is_missing := np.isnan(utilities)).any():
        utilities = np.where(is_missing, np.nanmean(utilities, axis=-1, keepdims=True), utilities)
    if isinstance(fairness, Principle):
        return fairness.welfare(utilities)
    return [[_call_welfare_function(fairness, row) for row in rows] for rows in utilities]


def _call_welfare_function(function: Callable[[Floats], float], utilities: Floats) -> float:
    value = function(utilities)
    try:
        return validate_float(value, "The result of fairness")
    except InputError as error:
        raise InputError(f"{error} The utilities were {utilities.tolist()}; any of them can be 0.") from None


def validate_fairness(fairness: Any) -> Fairness:
    """Return `fairness` if `FairnessReward` accepts it. A member of `PRINCIPLES` becomes its name."""
    if isinstance(fairness, Principle):
        return next((name for name, principle in PRINCIPLES.items() if principle is fairness), fairness)
    return fairness if callable(fairness) else validate_choice(fairness, [*PRINCIPLES, *CRITERIA], "fairness")


def validate_memory(memory: Any) -> float | None:
    """Return `memory` if it is None, infinite or at least 2."""
    return memory if memory is None or memory == math.inf else validate_float(memory, "memory", 2)


def _validate_utilities(utilities: ArrayLike | str | None, task: Task) -> Floats | None:
    """Return the table in `utilities`, or None if it has none."""
    if utilities is None:
        return None
    if isinstance(utilities, str):
        validate_choice(utilities, ["estimated"], "utilities")
        return None
    if task.totals_spec.reveals_utility or not isinstance(task.action_space, gym.spaces.Discrete):
        raise InputError(f"utilities must be None for {task.market}, whose utilities are not a table by action.")
    table, shape = validate_float_array(utilities, "utilities", 2, 0, 1), (len(task.groups), int(task.action_space.n))
    if table.shape != shape:
        raise InputError(f"utilities must be {shape[0]} groups by {shape[1]} items; got shape {table.shape}.")
    return table
