"""The argument of `Agent.train`, and the environments that it makes."""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import gymnasium as gym
import msgspec
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import ArrayLike

from fairenvs.agents.base import get_base_env
from fairenvs.agents.evaluation import EnvFactory, has_native_vector_env
from fairenvs.agents.goal import EpisodeTotals, Goal
from fairenvs.agents.objective_info import add_objective_info
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_integer
from fairenvs.envs.batch import INVALID_ACTION, BatchActor
from fairenvs.envs.scored_env import MAX_SEED, Info, ScoredEnv
from fairenvs.envs.state import TIME
from fairenvs.envs.statistics import compute_window_totals
from fairenvs.envs.vector_env import MarketVectorEnv
from fairenvs.fairness.constraints import has_step_cost
from fairenvs.wrappers.constraint_cost import ConstraintCost

# The 32-bit seeds, which any environment accepts, are divided into disjoint ranges. Each run uses its own cyclic shift
# of each range, so that runs with different seeds meet different episodes.
TRAINING_SEEDS = range(2**31)
CURVE_SEEDS = range(2**31, 3 * 2**30)
EVALUATION_SEEDS = range(3 * 2**30, 2**32)
MAX_PYTHON_ENVS = 10_000
_FIRST_DEFAULT_SEED = 2**30  # of the environments whose first `reset` has no seed

IS_TRAINING = ContextVar("IS_TRAINING", default=False)  # whether the harness is inside a call of `Agent.train`


class StepBudgetError(InputError):
    """A training environment was stepped past the run's step budget."""


def map_seeds(indices: Sequence[int], run_seed: int, seeds: range) -> list[int]:
    """Return the members of `seeds` that `indices` stand for in the run with `run_seed`."""
    shift = int(np.random.SeedSequence([run_seed, seeds.start]).generate_state(1)[0])
    return [seeds[(shift + index) % len(seeds)] for index in indices]


def add_training_info(env: Any, base_env: ScoredEnv, goal: Goal) -> Any:
    """Wrap a single or native vector environment to report each step's objective and cost, where `goal` has them."""
    env = add_objective_info(env, base_env, goal.objective)
    if goal.constraint and has_step_cost(goal.constraint):
        return ConstraintCost(env, msgspec.to_builtins(goal.constraint))  # a dictionary, for `EnvSpec.to_json`
    return env


class Training:
    """Makes the environments of one training run, and counts their steps. The harness creates it.

    A seed that is passed to their `reset` is mapped to one that evaluation never uses. Equal seeds give equal episodes,
    and a first `reset` without a seed is reproducible too.

    Attributes:
        task: The spaces, group names, horizon and other parameters of an episode.
        observation_space: That of one environment.
        action_space: That of one environment.
        objective: The name of the score to maximize.
        constraint: The `Constraint` on another score, or None.
    """

    def __init__(
        self,
        create_env: EnvFactory,
        goal: Goal,
        total_steps: int,
        seed: int = 0,
        checkpoints: Sequence[int] = (),
        on_checkpoint: Callable[[int], None] = lambda count: None,
    ) -> None:
        self._create_env, self._goal = create_env, goal
        with create_env() as env:
            self._base_env, self._is_native = get_base_env(env), has_native_vector_env(env)
        self.task = self._base_env.task
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.objective, self.constraint = goal.objective, goal.constraint
        self._total_steps, self._used_steps = total_steps, 0
        self._pending_checkpoints, self._on_checkpoint = list(checkpoints), on_checkpoint
        self._first_seed, self._next_default_seed = map_seeds([0], seed, TRAINING_SEEDS)[0], _FIRST_DEFAULT_SEED
        self._is_open, self._process_id = True, os.getpid()

    @property
    def total_steps(self) -> int:
        """The step budget."""
        return self._total_steps

    @property
    def used_steps(self) -> int:
        """The steps taken so far. A step of a vector environment counts once per sub-environment."""
        return self._used_steps

    @property
    def remaining_steps(self) -> int:
        """The number of steps that are left of the budget."""
        return self._total_steps - self._used_steps

    def make_env(self, *, add_info: bool = True) -> gym.Env[Any, Any]:
        """Make a single environment.

        Args:
            add_info: Whether each step's `info` gets the keys of `ConstraintCost`, if the constraint has a cost, and
                `objective`, the step's share of the objective, if that is a sum over steps.

        Returns:
            The environment. A step past the budget raises `StepBudgetError`.
        """
        env = _CountedEnv(self._create_env(), self)
        return add_training_info(env, self._base_env, self._goal) if add_info else env

    def make_vec(
        self, num_envs: int, autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP, *, add_info: bool = True
    ) -> VectorEnv[Any, Any, Any]:
        """Make a vector environment: the market's native one where it has one, and otherwise a `SyncVectorEnv`.

        Args:
            num_envs: The number of sub-environments.
            autoreset_mode: Any of Gymnasium's modes.
            add_info: As for `make_env`.

        Returns:
            The environment. `reset(seed=[...])` with repeated seeds makes sub-environments share their episodes.
        """
        if self._is_native:
            envs = CountedVectorEnv(self.make_env(add_info=False).unwrapped, num_envs, autoreset_mode, self)
            return add_training_info(envs, self._base_env, self._goal) if add_info else envs
        count = validate_integer(num_envs, "num_envs, without a native vector environment,", 1, MAX_PYTHON_ENVS)
        factories = [partial(self.make_env, add_info=add_info)] * count
        return SyncVectorEnv(factories, autoreset_mode=AutoresetMode(autoreset_mode))

    def compute_scores(self, envs: VectorEnv[Any, Any, Any], indices: ArrayLike | None = None) -> dict[str, Floats]:
        """Score the last finished episode of the sub-environments, in the way that evaluation does.

        Args:
            envs: The result of `make_vec`, wrapped or not.
            indices: Sub-environments, in an array of shape `(..., k)`. The `k` episodes of each row are pooled. By
                default each sub-environment is scored alone.

        Returns:
            The scores by name, as arrays of shape `(...)` or `(num_envs,)` with NaN for an undefined value. They
            include `objective` and, under a constraint, `constraint_score` and `constraint_violation`.
        """
        rows = np.arange(envs.num_envs)[:, None] if indices is None else np.asarray(indices)
        distinct_rows, positions = np.unique(rows, return_inverse=True)
        return self.score_totals(self.collect_totals(envs, distinct_rows).select_episodes(positions))

    def collect_totals(self, envs: VectorEnv[Any, Any, Any], indices: Ints) -> EpisodeTotals:
        """Copy the totals of the last finished episode of some sub-environments, to pool them with later episodes.

        `envs` is the result of `make_vec`, wrapped or not. `indices` is one-dimensional, and gives the leading axis.
        """
        base_envs: Any = envs.unwrapped
        if isinstance(base_envs, CountedVectorEnv):
            totals, is_finished = base_envs.collect_finished_totals()
            totals, is_finished = totals.select_episodes(indices), is_finished[indices]
        else:
            episodes = [get_base_env(base_envs.envs[index]) for index in indices]
            is_finished = np.array([env.finished_statistics is not None for env in episodes])
            totals = EpisodeTotals.from_statistics([env.finished_statistics or env.statistics for env in episodes])
        if not is_finished.all():
            raise InputError(f"Sub-environment {indices[~is_finished][0]} has not finished an episode yet.")
        return totals

    def score_totals(self, totals: EpisodeTotals) -> dict[str, Floats]:
        """Pool the last leading axis of `totals`, and return the scores as `compute_scores` does."""
        scores = self._goal.compute_scores(self._base_env, totals.select_episodes(np.newaxis))
        return {name: values[0] for name, values in scores.items()}

    def close(self) -> None:
        """End the training. Its environments then refuse to step."""
        self._is_open = False

    def count_steps(self, count: int) -> None:
        """Deduct `count` steps from the budget, after any periodic evaluation that is due."""
        if os.getpid() != self._process_id:
            raise StepBudgetError(
                "A training environment cannot be stepped in another process or after pickling, because its steps "
                "would not be counted. Use training.make_vec(num_envs)."
            )
        if not self._is_open:
            raise StepBudgetError("A training environment cannot be stepped outside train().")
        if count > self.remaining_steps:
            raise StepBudgetError(
                f"The budget of {self.total_steps:,} training steps has {self.remaining_steps:,} left, and this step "
                f"needs {count:,}. Check training.remaining_steps before each step. Stable-Baselines3's learn finishes "
                "its last rollout, so round its step count down to a multiple of n_steps * num_envs."
            )
        if self._pending_checkpoints and self.used_steps >= self._pending_checkpoints[0]:
            pending = [checkpoint for checkpoint in self._pending_checkpoints if checkpoint > self.used_steps]
            self._is_open = False
            self._on_checkpoint(len(self._pending_checkpoints) - len(pending))
            self._pending_checkpoints, self._is_open = pending, True
        self._used_steps += count

    def count_steps_to_checkpoint(self) -> int:
        """Return the number of steps that can be taken before the next periodic evaluation or the budget's end."""
        return max(min([*self._pending_checkpoints, self._total_steps]) - self._used_steps, 0)

    def select_seed(self, seed: int | None) -> int:
        """Return the training seed that `seed` stands for. None selects one that has not been used."""
        if seed is None:
            seed, self._next_default_seed = self._next_default_seed, self._next_default_seed + 1
        return TRAINING_SEEDS[(self._first_seed + validate_integer(seed, "seed", 0, MAX_SEED)) % len(TRAINING_SEEDS)]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of an environment draws on the same budget

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_process_id": None, "_on_checkpoint": None}


class _CountedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """A single environment with the seeds and the step budget of a `Training`, which also apply to `unwrapped`."""

    def __init__(self, env: gym.Env[Any, Any], training: Training) -> None:
        super().__init__(env)
        self._training, self._is_seeded, self._is_counted = training, False, False
        base_env: Any = get_base_env(env)
        # Instance attributes override the methods for every caller. Unlike closures, a deep copy rebinds them.
        base_env.step = partial(_CountedEnv._step_base_env, self)
        base_env.select_episode = partial(_select_training_episode, base_env)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if seed is not None or not self._is_seeded:
            seed, self._is_seeded = self._training.select_seed(seed), True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        self._training.count_steps(1)
        self._is_counted = True  # once, even if a wrapper of the suite repeats the action
        try:
            return self.env.step(action)
        finally:
            self._is_counted = False

    def _step_base_env(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        if not self._is_counted:
            self._training.count_steps(1)
        base_env = self.unwrapped
        return type(base_env).step(base_env, action)


def _select_training_episode(env: ScoredEnv, seed: int | None = None, episode: int | None = None) -> None:
    """Call `env.select_episode` with `seed` reduced to `TRAINING_SEEDS`. `fairenvs.play` calls it without `reset`."""
    type(env).select_episode(env, None if seed is None else TRAINING_SEEDS[seed % len(TRAINING_SEEDS)], episode)


class CountedVectorEnv(MarketVectorEnv):
    """A native vector environment with the seeds and the step budget of a `Training`."""

    def __init__(self, env: Any, num_envs: int, autoreset_mode: AutoresetMode | str, training: Training) -> None:
        super().__init__(env, num_envs, autoreset_mode)
        self._training = training

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset with the training seeds that `seed` stands for."""
        if isinstance(seed, int | np.integer):
            seed = range(seed, seed + self.num_envs)
        if not self._has_started:
            seed = [self._training.select_seed(own) for own in ([None] * self.num_envs if seed is None else seed)]
        elif seed is not None:
            seed = [None if own is None else self._training.select_seed(own) for own in seed]
        return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        """Count one step per sub-environment, and take it."""
        self._training.count_steps(self.num_envs)
        return super().step(actions)

    def run_actor(self, actor: BatchActor, observations: Any, max_steps: int) -> tuple[Any, int, Any]:
        """Take up to `max_steps` steps in one compiled call, which returns when an episode ends.

        It needs the default `autoreset_mode`, and builds no `info`. Return the observations, the number of steps, and
        a mask of the episodes that ended.
        """
        self._training.count_steps(self.num_envs)
        max_steps = min(max_steps, 1 + self._training.count_steps_to_checkpoint() // self.num_envs)
        if self._any_ended:
            self._store_finished(self.batch.has_ended)
        observations = observations.copy()
        step_count, status = self.batch.run_actor(actor, observations.reshape(self.num_envs, -1), max_steps)
        if status == INVALID_ACTION:
            raise InputError(f"Each action must be {self.single_env.describe_valid_actions()}.")
        if step_count > 1:
            self._training.count_steps((step_count - 1) * self.num_envs)
        self._any_ended = bool(self.batch.has_ended.any())
        return observations, step_count, self.batch.has_ended.copy()

    def collect_finished_totals(self) -> tuple[EpisodeTotals, Any]:
        """Return the totals of each sub-environment's last finished episode, and a mask of those that have one."""
        current, earlier = (
            compute_window_totals(states, self.config, states.counters[:, TIME])
            for states in (self.batch.states, self._finished)
        )
        has_ended = self.batch.has_ended
        windows = np.where(has_ended[:, None, None], current, earlier)
        return EpisodeTotals(windows, {}), has_ended | (self._finished.counters[:, TIME] > 0)
