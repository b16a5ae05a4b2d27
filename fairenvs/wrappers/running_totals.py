"""Each group's totals so far, appended to the observation: the state on which a fairness reward depends."""

import math
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import iterate

from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_integer
from fairenvs.envs.task import Task
from fairenvs.fairness.metrics import REWARD, UTILITY, VISITS
from fairenvs.numerics.jit import jit_methods
from fairenvs.wrappers.base import get_single_observation_space
from fairenvs.wrappers.step_recorder import (
    SCORE,
    SHOWN_SCORE,
    UTILITY_COUNT,
    StepRecorder,
    can_observe_utility,
    create_step_recorder,
)
from fairenvs.wrappers.step_transform import StepTransform, TransformWrapper, VectorTransformWrapper

# The format of the observation, which is saved with a model. Format 1 estimated utilities from a uniform prior.
FORMAT = 2


class VectorRunningTotals(VectorTransformWrapper):
    """`RunningTotals` for a vector environment, with the same arguments."""

    def __init__(self, env: Any, *, version: int = FORMAT) -> None:
        super().__init__(env, _TotalsObservation, version=version)


class RunningTotals(TransformWrapper):
    """Appends each group's observed totals to the observation, which becomes one flat `Box`.

    The market's own observation comes first, flattened. These entries follow for each group in turn. They cover the
    visitors already served, lie between 0 and 1 (revenue can be negative), and are 0 before the group's first visit.

    1. Visits, over the horizon. With no horizon, or many visitors per step, over all visits so far.
    2. Revenue per visit, over the largest possible. With no stated bound, over the largest of any group.
    3. The mean observed utility, if it is revealed or can be estimated.
    4. In a market that delivers an ad, the mean predicted click probability p.
    5. In such a market, the mean of p where the ad was shown, and 0 where not.

    Args:
        env: A single or vector environment, with `full` or `feedback` access.
        version: The format of the observation. Only a model that was trained on an earlier one needs it.
    """

    vector_class = VectorRunningTotals

    def __init__(self, env: Any, *, version: int = FORMAT) -> None:
        super().__init__(env, _TotalsObservation, version=version)


class _TotalsObservation(StepTransform):
    name = "RunningTotals"

    def __init__(self, env: Any, task: Task, version: int) -> None:
        super().__init__(env, task)
        version = validate_integer(version, "version", 1, FORMAT)
        space = get_single_observation_space(env)
        if hasattr(space, "running_totals"):
            raise InputError("The observation already has running totals. Apply RunningTotals once.")
        if space != task.observation_space:
            raise InputError(f"RunningTotals reads the market's own observations. Put it inside {env}'s wrappers.")
        self._offset, self._version = gym.spaces.flatdim(space), version
        self._is_flat = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
        self._is_discrete = isinstance(space, gym.spaces.Discrete) and not space.start
        self.allocate_processor(self._offset + len(task.groups) * len(_list_columns(task)))
        self.observation_space = create_totals_space(task, version)

    def create_processor(self, num_envs: int) -> TotalsWriter:
        task, spec = self.task, self.task.totals_spec
        recorder = create_step_recorder(
            task, num_envs, needs_utility=can_observe_utility(task), has_uniform_prior=self._version == 1
        )
        return TotalsWriter(
            recorder=recorder,
            totals=np.zeros_like(recorder.previous_totals),
            columns=np.array(_list_columns(task)),
            offset=self._offset,
            horizon=float(0 if spec.aggregates_visitors else task.horizon or 0),
            max_reward=float(max(map(abs, spec.reward_bounds))),
        )

    def convert_observation(self, observation: Any, output: Floats) -> Floats:
        """Write `observation` to the start of `output`, which is zero there unless it already holds `observation`."""
        space: Any = self.task.observation_space
        if self._is_flat:
            output[..., : self._offset] = observation
        elif self._is_discrete:
            output[observation if output.ndim == 1 else (np.arange(len(output)), observation)] = 1.0
        elif output.ndim == 1:
            output[: self._offset] = np.asarray(gym.spaces.flatten(space, observation))
        else:
            rows = iterate(self.env.observation_space, observation)
            output[:, : self._offset] = np.array([gym.spaces.flatten(space, row) for row in rows])
        return output


def _list_columns(task: Task) -> list[int]:
    utility = [UTILITY] if can_observe_utility(task) else []
    return [VISITS, REWARD, *utility, *([SCORE, SHOWN_SCORE] if task.totals_spec.delivery_columns else [])]


def create_totals_space(task: Task, version: int = FORMAT) -> gym.spaces.Box:
    """Create the observation space of `RunningTotals`, with the attribute by which a trained model is recognized."""
    own: Any = gym.spaces.flatten_space(task.observation_space)
    can_be_negative = task.totals_spec.reward_bounds[0] < 0
    low = [-1.0 if column == REWARD and can_be_negative else 0.0 for column in _list_columns(task)] * len(task.groups)
    space = gym.spaces.Box(np.append(own.low, low), np.append(own.high, np.ones(len(low))), dtype=np.float64)
    space.running_totals = {"format": version, "market": task.market, "access": task.access}  # type: ignore[attr-defined]
    return space


@jit_methods
class TotalsWriter(NamedTuple):
    """The `StepProcessor` of `RunningTotals`."""

    recorder: StepRecorder
    totals: Floats  # (num_envs, group_count, COLUMN_COUNT)
    columns: Ints  # those that the observation has
    offset: int  # the index at which they start
    horizon: float  # if it is 0, visits are divided by all visits so far
    max_reward: float  # if it is infinite, the largest absolute revenue per visit of any group replaces it

    def process_step(self, index: int, reward_group: int, reward: float, output: Floats) -> None:
        """Add the step to the totals, and write them to `output[offset:]`."""
        totals, visit_count, max_mean = self.totals[index], 0.0, 0.0
        for group in range(len(totals)):
            for column in range(totals.shape[1]):
                totals[group, column] += self.recorder.increments[group, column]
            visit_count += totals[group, VISITS]
            max_mean = max(max_mean, abs(totals[group, REWARD]) / max(totals[group, VISITS], 1.0))
        reward_unit = self.max_reward if self.max_reward < math.inf else max_mean
        for group in range(len(totals)):
            for entry in range(len(self.columns)):
                column = self.columns[entry]
                divisor = totals[group, UTILITY_COUNT if column == UTILITY else VISITS]
                if column == VISITS:
                    divisor = max(self.horizon, visit_count)
                elif column == REWARD:
                    divisor *= reward_unit
                if divisor > 0:
                    value = min(max(totals[group, column] / divisor, -1.0 if column == REWARD else 0.0), 1.0)
                    output[self.offset + group * len(self.columns) + entry] = value

    def clear_episode(self, indices: Any) -> None:
        """Set the totals to 0."""
        self.totals[indices] = 0
