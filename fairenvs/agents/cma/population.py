"""Policies as parameter vectors, and the episodes in which a batch of them plays."""

from typing import Any

import gymnasium as gym
import numpy as np

from fairenvs.agents.base import Agent
from fairenvs.agents.cma.actions import create_decoder
from fairenvs.agents.cma.features import Feature
from fairenvs.agents.cma.policy import Policy
from fairenvs.agents.cma.sampler import BatchSampler, Steps, has_compiled_actor
from fairenvs.agents.goal import EpisodeTotals
from fairenvs.agents.training import CountedVectorEnv, Training
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.references import resolve_reference
from fairenvs.envs.registry import find_market
from fairenvs.envs.task import Task

NOISE_RATE = 0.5  # the change in the logarithm of the noise scale per unit of its parameter
MAX_LOG_NOISE_SCALE = 50.0
MAX_PARAMETER_COUNT = 20_000


class SearchSpace:
    """The policies of a task as vectors: the rows of `Policy.weights`, and then a parameter for the noise scale."""

    def __init__(self, task: Task, features: tuple[Feature, ...] = ()) -> None:
        self.task, self.features = task, features
        self.output_count = create_decoder(task).output_count
        self.size = (len(features) + 1) * self.output_count + 1
        if self.size > MAX_PARAMETER_COUNT:
            raise InputError(f"cma searches at most {MAX_PARAMETER_COUNT:,} parameters; this task needs {self.size:,}.")

    def create_constant_vector(self, bias: float) -> Floats:
        """Return the policy that ignores the observation, and has `bias` in each output."""
        return np.where(np.arange(self.size) < self.output_count, bias, 0.0)

    def split_parameters(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return the weights and the noise scale of each row of `parameters`."""
        log_scales = np.clip(NOISE_RATE * parameters[:, -1], -MAX_LOG_NOISE_SCALE, MAX_LOG_NOISE_SCALE)
        return parameters[:, :-1].reshape(len(parameters), -1, self.output_count), np.exp(log_scales)

    def create_policy(self, vector: Floats) -> Policy:
        """Return the policy that `vector` stands for."""
        weights, noise_scales = self.split_parameters(vector[None])
        return Policy(
            market=self.task.market,
            access=self.task.access,
            actions=_get_action_kind(self.task),
            observation_size=gym.spaces.flatdim(self.task.observation_space),
            action_space=type(self.task.action_space).__name__,
            features=self.features,
            weights=weights[0].tolist(),
            noise_scale=float(noise_scales[0]),
        )


def _get_action_kind(task: Task) -> str:
    """Return the value of `Agent.actions` that selects the action space of `task`."""
    description = None
    if (market := find_market(task.market)) and market.describe_model:
        description = resolve_reference(market.describe_model)(task.observation_space, task.action_space)
    return getattr(task, "actions", None) or (description or {}).get("actions", Agent.actions)


class PopulationPlayer:
    """Plays one policy in each sub-environment of a training environment. It is a context manager that closes it.

    `streams` has a number from 0 for each sub-environment. Equal numbers share the episode and the action noise.
    """

    def __init__(self, training: Training, streams: Ints, rng: np.random.Generator) -> None:
        self._training, self._streams, self._rng = training, streams, rng
        self._envs: Any = training.make_vec(len(streams), add_info=False)
        self._is_compiled = isinstance(self._envs, CountedVectorEnv) and has_compiled_actor(training.task)

    def __enter__(self) -> PopulationPlayer:
        return self

    def __exit__(self, *exception: object) -> None:
        self._envs.close()

    def play_episodes(
        self, space: SearchSpace, parameters: Floats, record: list[Floats] | None = None, record_interval: int = 1
    ) -> EpisodeTotals | None:
        """Return the totals of a new episode for each row of `parameters`, or None if the budget ends first.

        The flattened observations of every `record_interval`-th step are appended to `record`.
        """
        envs, streams = self._envs, self._streams
        episode_seeds, noise_seeds = self._rng.integers(2**31, size=(2, streams.max() + 1))
        rngs = [np.random.default_rng(seed) for seed in noise_seeds]
        sampler = BatchSampler(space.task, space.features, *space.split_parameters(parameters), rngs, streams)
        observations, infos = envs.reset(seed=episode_seeds[streams].tolist())
        is_running, step = np.ones(len(streams), np.bool_), 0
        parts: list[EpisodeTotals] = []
        finishing_order: list[int] = []
        while is_running.any():
            if not (max_steps := self._training.remaining_steps // len(streams)):
                return None
            if self._is_compiled:
                steps = sampler.run_compiled_steps(envs, observations, max_steps, is_recorded=record is not None)
            else:
                flattened = sampler.flatten_observations(observations)
                actions = sampler.sample_actions(flattened, infos.get("action_mask"))
                observations, _, terminated, truncated, infos = envs.step(actions)
                steps = Steps(1, flattened[None], observations, terminated | truncated)
            if record is not None:
                record += map(np.copy, steps.history[-step % record_interval :: record_interval])
            observations, step = steps.observations, step + steps.step_count
            # A short episode is followed by another, which is not scored.
            if len(indices := np.flatnonzero(is_running & steps.has_ended)):
                parts.append(self._training.collect_totals(envs, indices))
                finishing_order += indices.tolist()
                is_running[indices] = False
        return EpisodeTotals.concatenate(parts).select_episodes(np.argsort(finishing_order))
