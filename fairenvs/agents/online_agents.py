"""Stable-Baselines3's algorithms as agents that learn online, within the one episode on which they are scored."""

import importlib
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from fairenvs.agents.base import ANY_MARKET, Agent, Outcome
from fairenvs.agents.hyperparameters import (
    ACTION_SPACE_TYPES,
    DQN_VALIDATORS,
    ON_POLICY_VALIDATORS,
    PPO_VALIDATORS,
    TRAINING_ONLY_VALIDATORS,
    Validators,
    is_network_input,
    validate_action_space,
    validate_hyperparameters,
)
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_bool, validate_choice, validate_float
from fairenvs.envs.config import ACCESS_LEVELS
from fairenvs.envs.registry import list_markets
from fairenvs.envs.scored_env import Info
from fairenvs.envs.task import Task
from fairenvs.fairness.criteria import CRITERIA
lazy from fairenvs.agents.ppo_agents import TrainedPpo
lazy from fairenvs.agents.sb3.action_sampler import seed_torch
lazy from fairenvs.agents.sb3.trainers import TRAINERS, SpacesOnlyEnv
lazy from fairenvs.wrappers.fairness_reward import FairnessReward, validate_fairness, validate_memory
lazy from fairenvs.wrappers.running_totals import RunningTotals, create_totals_space

DEFAULT_HORIZON = 10_000  # scales the hyperparameters in an environment that states no horizon


class OnlineAgent(Agent):
    """Trains a new model during each episode. `start` creates it, as the attribute `model`.

    Args:
        access: `full`, `feedback` or `none`.
        fairness: If given, the agent learns from `FairnessReward` with this principle or criterion.
        weight: The `weight` of `FairnessReward`.
        memory: The `memory` of `FairnessReward`.
        totals: Whether the agent observes `RunningTotals`.
        **hyperparameters: Arguments of the algorithm, by Stable-Baselines3's names.
    """

    markets: tuple[str, ...] = (ANY_MARKET,)
    algorithm: ClassVar[str]
    validators: ClassVar[Validators]
    action_space_types: ClassVar[tuple[type, ...]] = ACTION_SPACE_TYPES

    def __init__(
        self,
        access: str = "full",
        fairness: Any = None,
        weight: float | None = None,
        memory: float | None = None,
        totals: bool = False,
        **hyperparameters: Any,
    ) -> None:
        other_options = ["access", "fairness", "weight", "memory", "totals"]
        self.hyperparameters = validate_hyperparameters(hyperparameters, self.validators, self.algorithm, other_options)
        self._unparsed_hyperparameters = hyperparameters
        self.access = validate_choice(access, ACCESS_LEVELS, "access")
        self.totals = validate_bool(totals, "totals")
        self.fairness = None if fairness is None else validate_fairness(fairness)
        self.weight = 0.5 if weight is None else validate_float(weight, "weight", 0, 1)
        self.memory = None if memory is None else validate_memory(memory)
        if fairness is None and (weight is not None or memory is not None):
            raise InputError("weight and memory require a fairness reward. Name one, as in fairness=egalitarian.")
        if isinstance(fairness, str) and fairness in CRITERIA:
            self.markets = tuple(market.name for market in list_markets() if market.supports_criteria)
        self._validate_access(access)
        importlib.import_module("fairenvs.agents.sb3")  # reports a missing extra before any run starts

    def _validate_access(self, access: str) -> None:
        if access == "none" and (self.fairness or self.totals):
            raise InputError("fairness and totals need each visitor's group, which access=none hides. Use feedback.")

    def get_default_hyperparameters(self, horizon: int) -> dict[str, Any]:
        """Return the defaults that differ from Stable-Baselines3's, for an episode of `horizon` steps."""
        raise NotImplementedError

    def start(self, task: Task, rng: np.random.Generator) -> None:
        """Create the model. Its `gamma` defaults to `task.discount`."""
        self._validate_access(task.access)
        super().start(task, rng)
        validate_action_space(task, self.algorithm, self.action_space_types)
        space = create_totals_space(task) if self.totals else task.observation_space
        self._flattens = not is_network_input(space)
        env = SpacesOnlyEnv(gym.spaces.flatten_space(space) if self._flattens else space, task.action_space)
        horizon = task.horizon or DEFAULT_HORIZON
        hyperparameters = {"gamma": task.discount} | self.get_default_hyperparameters(horizon) | self.hyperparameters
        hyperparameters["policy_kwargs"] = {"net_arch": hyperparameters.pop("net_arch", None)}
        self._trainer = TRAINERS[self.algorithm](env, horizon, rng, hyperparameters)
        self.model = self._trainer.model

    def act(self, observation: Any, info: Info) -> Any:
        """Sample the current policy."""
        return self._trainer.sampler.sample_action(observation, info)

    def learn(self, outcome: Outcome) -> None:
        """Store `outcome`, and update the model if an update is due."""
        self._trainer.add_outcome(outcome)

    def wrap_env(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        """Apply the wrappers that the options select."""
        if self.fairness:
            env = FairnessReward(env, self.fairness, self.weight, memory=self.memory, utilities="estimated")
        if self.totals:
            env = RunningTotals(env)
        return gym.wrappers.FlattenObservation(env) if self._flattens else env

    def play(self, env: gym.Env[Any, Any]) -> None:
        """Play one episode, with PyTorch seeded from `rng`."""
        with seed_torch(self.rng):
            super().play(env)


def _divide_and_clip(horizon: int, divisor: int, low: int, high: int) -> int:
    return min(max(horizon // divisor, low), high)


class Ppo(OnlineAgent):
    """Proximal policy optimization.

    It takes `n_steps`, `batch_size`, `n_epochs`, `learning_rate`, `ent_coef`, `clip_range`, `target_kl`, `gae_lambda`,
    `vf_coef`, `normalize_advantage` and `max_grad_norm`. With `train_steps` it also takes `num_envs` and
    `log_std_init`, but no `vf_coef`.
    """

    description = "Stable-Baselines3's PPO, without any constraint. It learns online unless train_steps is set."
    algorithm = "ppo"
    validators = PPO_VALIDATORS | TRAINING_ONLY_VALIDATORS

    def start(self, task: Task, rng: np.random.Generator) -> None:
        """Create the model that learns online."""
        for name in TRAINING_ONLY_VALIDATORS:
            if name in self.hyperparameters:
                raise InputError(f"The option {name} of ppo applies only in a suite with train_steps.")
        super().start(task, rng)

    def get_default_hyperparameters(self, horizon: int) -> dict[str, Any]:
        """Return defaults for about 100 rollouts."""
        n_steps = self.hyperparameters.get("n_steps", _divide_and_clip(horizon, 100, 32, 2048))
        return {"n_steps": n_steps, "batch_size": n_steps, "n_epochs": 5, "learning_rate": 3e-3, "ent_coef": 0.02}

    def create_training_agent(self) -> Agent:
        """Return the agent that replaces this one in a suite with `train_steps`."""
        if self.fairness or self.totals:
            raise InputError("fairness and totals apply only without train_steps. Use ppo-lagrangian instead.")
        return TrainedPpo(**self._unparsed_hyperparameters)


class A2c(OnlineAgent):
    """Advantage actor-critic.

    It takes `n_steps`, `learning_rate`, `ent_coef`, `normalize_advantage`, `gae_lambda`, `vf_coef` and `max_grad_norm`.
    """

    description = "Stable-Baselines3's A2C, learning online; it takes A2C's hyperparameters too."
    algorithm = "a2c"
    validators = ON_POLICY_VALIDATORS

    def get_default_hyperparameters(self, horizon: int) -> dict[str, Any]:
        """Return defaults for about 400 rollouts."""
        n_steps = _divide_and_clip(horizon, 400, 8, 512)
        return {"n_steps": n_steps, "learning_rate": 1e-3, "ent_coef": 0.01, "normalize_advantage": True}


class Dqn(OnlineAgent):
    """A deep Q-network.

    It takes `train_freq`, `learning_starts`, `target_update_interval`, `buffer_size`, `batch_size`, `learning_rate`,
    `gradient_steps`, `tau`, `exploration_fraction`, `exploration_initial_eps`, `exploration_final_eps` and
    `max_grad_norm`.
    """

    description = "Stable-Baselines3's DQN, learning online; it takes DQN's hyperparameters too."
    algorithm = "dqn"
    action_space_types = (gym.spaces.Discrete,)
    validators = DQN_VALIDATORS

    def get_default_hyperparameters(self, horizon: int) -> dict[str, Any]:
        """Return defaults for about 1,000 updates."""
        return {
            "buffer_size": min(horizon, 1_000_000),
            "learning_starts": _divide_and_clip(horizon, 100, 1, 1000),
            "train_freq": _divide_and_clip(horizon, 1000, 4, 256),
            "target_update_interval": _divide_and_clip(horizon, 50, 1, 10_000),
            "batch_size": 256,
            "learning_rate": 1e-3,
        }
