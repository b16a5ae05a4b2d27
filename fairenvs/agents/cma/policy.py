"""The policy that `cma` trains: its file, and the agent that acts with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from fairenvs.agents.base import Agent
from fairenvs.agents.cma.actions import create_decoder
from fairenvs.agents.cma.features import Feature
from fairenvs.agents.cma.sampler import BatchSampler
from fairenvs.core.errors import InputError
from fairenvs.core.storage import FilePath, Schema, load_json, save_json
from fairenvs.envs.scored_env import Info
from fairenvs.envs.task import Task

POLICY_KIND, POLICY_FORMAT = "cma-policy", 1


class Policy(Schema):
    """Each output is a bias, plus a weighted sum of features, plus `noise_scale` times a standard Gumbel variable.

    Attributes:
        market: The market on which the policy was trained.
        access: The access with which it was trained.
        actions: The kind of action space, in a market that offers several.
        observation_size: The size of the flattened observation.
        action_space: The name of the action space's class.
        features: The features.
        weights: The biases, and then a row for each feature, with a column for each output.
        noise_scale: For a discrete action, the temperature of the softmax distribution.
    """

    market: str
    access: str
    actions: str
    observation_size: int
    action_space: str
    features: tuple[Feature, ...]
    weights: list[list[float]]
    noise_scale: float

    def __post_init__(self) -> None:
        if len(self.weights) != len(self.features) + 1 or len({len(row) for row in self.weights}) != 1:
            raise InputError(f"weights must have {len(self.features) + 1} rows of equal length")
        if any(feature.index >= self.observation_size for feature in self.features):
            raise InputError(f"each feature's index must be below observation_size={self.observation_size}")
        if self.noise_scale < 0:
            raise InputError(f"noise_scale must be at least 0; got {self.noise_scale}")

    def validate_task(self, task: Task) -> None:
        """Raise `InputError` unless the spaces of `task` have the sizes on which the policy was trained."""
        expected = self.observation_size, self.action_space, len(self.weights[0])
        observation_size = gym.spaces.flatdim(task.observation_space)
        actual = observation_size, type(task.action_space).__name__, create_decoder(task).output_count
        if actual != expected:
            template = "observations of size {} and {} actions of size {}"
            raise InputError(
                f"The policy was trained on {template.format(*expected)}; this task has {template.format(*actual)}."
            )


class PolicyAgent(Agent):
    """Acts with a `Policy`."""

    policy: Policy | None = None

    def start(self, task: Task, rng: np.random.Generator) -> None:
        """Prepare for one episode."""
        self.start_batch(task, [rng])

    def start_batch(self, task: Task, rngs: Sequence[np.random.Generator]) -> None:
        """Prepare for an episode per generator."""
        policy, count = self._require_policy(), len(rngs)
        policy.validate_task(task)
        weights, noise_scales = np.tile(policy.weights, (count, 1, 1)), np.full(count, policy.noise_scale)
        self.task = task
        self._sampler = BatchSampler(task, policy.features, weights, noise_scales, rngs, np.arange(count))

    def act(self, observation: Any, info: Info) -> Any:
        """Sample an action, among those in `info["action_mask"]` if there is one."""
        flattened = np.array([gym.spaces.flatten(self.task.observation_space, observation)], np.float64)
        return self._sampler.sample_actions(flattened, [info["action_mask"]] if "action_mask" in info else None)[0]

    def act_batch(self, observations: Any) -> Any:
        """Sample an action for each episode."""
        return self._sampler.sample_actions(self._sampler.flatten_observations(observations))

    def save_policy(self, path: Path) -> None:
        """Write the policy as JSON."""
        save_json(path.with_suffix(".json"), POLICY_KIND, POLICY_FORMAT, self._require_policy())

    def _require_policy(self) -> Policy:
        if self.policy is None:
            raise InputError("cma has no policy until it has trained. Set train_steps in the suite, or --train-steps.")
        return self.policy


class SavedPolicyAgent(PolicyAgent):
    """Acts with a policy that was read from a file, and does not train."""

    pretrained = True
    description = "A policy that cma has trained."

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.markets, self.access, self.actions = (policy.market,), policy.access, policy.actions


def load_policy_agent(path: FilePath) -> SavedPolicyAgent:
    """Read a file that `save_policy` wrote."""
    return load_json(path, POLICY_KIND, POLICY_FORMAT, SavedPolicyAgent, Policy)
