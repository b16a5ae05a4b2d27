"""The PPO variants that train before they are evaluated. They differ only in their advantage rule."""

import importlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
lazy from stable_baselines3.common.utils import LinearSchedule

from fairenvs.agents.base import ANY_MARKET, Agent
from fairenvs.agents.hyperparameters import (
    TRAINED_PPO_VALIDATORS,
    is_network_input,
    validate_action_space,
    validate_hyperparameters,
)
from fairenvs.agents.training import Training
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_float
from fairenvs.envs.task import Task
from fairenvs.fairness.constraints import Constraint, has_step_cost
from fairenvs.fairness.multipliers import Gains
lazy from fairenvs.agents.sb3.action_sampler import seed_torch
lazy from fairenvs.agents.sb3.advantage_rules import (
    AdvantageRule,
    ElbertRule,
    EpisodicElbertRule,
    LagrangianRule,
    RegularizedRule,
)
lazy from fairenvs.agents.sb3.constrained_ppo import ConstrainedPPO
lazy from fairenvs.agents.sb3.pretrained import Pretrained

# One configuration for all variants and tasks. `benchmarks/tune_ppo.py` selected it on tasks of its own.
HYPERPARAMETERS = frozendict(
    num_envs=256,
    n_steps=64,
    batch_size=1024,
    n_epochs=1,
    learning_rate=7e-3,
    gae_lambda=0.7,
    ent_coef=0.01,
    net_arch=[32, 32],
    log_std_init=-1.0,
)
MIN_ROLLOUT_COUNT = 50  # a small budget gets fewer sub-environments instead of fewer updates


class TrainedPpo(Agent):
    """PPO on the objective alone, and the base class of the constrained variants.

    Args:
        **options: The keys of `HYPERPARAMETERS` and of `rule_defaults`, or further hyperparameters of SB3's PPO.
    """

    markets = (ANY_MARKET,)
    name: ClassVar[str] = "ppo"
    rule_defaults: ClassVar[frozendict[str, float]] = frozendict()

    def __init__(self, **options: Any) -> None:
        self.rule_options = {
            name: validate_float(options.pop(name, default), name, 0) for name, default in self.rule_defaults.items()
        }
        given = validate_hyperparameters(options, TRAINED_PPO_VALIDATORS, self.name, self.rule_defaults)
        self.hyperparameters = dict(HYPERPARAMETERS) | given
        self._write_archive: Callable[[Any], None] | None = None
        importlib.import_module("fairenvs.agents.sb3")  # reports a missing extra before any run starts

    def create_rule(self, constraint: Constraint) -> AdvantageRule:
        """Return the advantage rule for a task that has a constraint."""
        return AdvantageRule()

    def train(self, training: Training, rng: np.random.Generator) -> None:
        """Train a new model, with a learning rate that decays to 0 over the budget."""
        validate_action_space(training.task, self.name)
        settings: dict[str, Any] = {"gamma": training.task.discount} | self.hyperparameters
        settings["n_steps"] = max(min(settings["n_steps"], training.remaining_steps), 2)
        max_num_envs = max(training.remaining_steps // (MIN_ROLLOUT_COUNT * settings["n_steps"]), 1)
        envs = training.make_vec(min(settings.pop("num_envs"), max_num_envs), AutoresetMode.DISABLED)
        if not is_network_input(envs.single_observation_space):
            envs = gym.wrappers.vector.FlattenObservation(envs)
        settings["learning_rate"] = LinearSchedule(settings["learning_rate"], 0.0, 1.0)
        rule = self.create_rule(training.constraint) if training.constraint else AdvantageRule()
        with seed_torch(rng):
            seed = int(rng.integers(2**32))
            model = ConstrainedPPO(envs, rule, training.task.horizon, seed=seed, **settings)
            # A periodic evaluation copies the agent's attributes. A function is not copied, and so neither is `model`.
            self._write_archive = lambda file: model.save(file)
            model.train_on_budget(training.remaining_steps)

    def start(self, task: Task, rng: np.random.Generator) -> None:
        """Prepare for one episode."""
        self.start_batch(task, [rng])

    def start_batch(self, task: Task, rngs: Sequence[np.random.Generator]) -> None:
        """Load the policy from its archive, so that the saved file gives the same scores."""
        if self._write_archive is None:
            raise InputError(f"{self.name} must train first. Run it in a suite with train_steps, like benchmark-v1.")
        archive = io.BytesIO()
        self._write_archive(archive)
        self._frozen = Pretrained(archive.getvalue(), None)
        self._frozen.start_batch(task, rngs)

    def wrap_env(self, env: Any) -> Any:
        """Flatten the observations if the policy was trained on flattened ones."""
        return self._frozen.wrap_env(env)

    def act_batch(self, observations: Any) -> Any:
        """Sample the policy for each episode."""
        return self._frozen.act_batch(observations)

    def save_policy(self, path: Path) -> None:
        """Write SB3's archive."""
        if self._write_archive:
            self._write_archive(path.with_suffix(".zip"))


class LagrangianPpo(TrainedPpo):
    """PPO-Lagrangian, with multipliers under proportional-integral control."""

    name = "ppo-lagrangian"
    description = "PPO with a Lagrange multiplier on each entry of the constraint's cost. It needs train_steps."
    rule_defaults = frozendict(proportional_gain=30.0, integral_gain=1.5)

    def create_rule(self, constraint: Constraint) -> AdvantageRule:
        """Return a `LagrangianRule`."""
        return LagrangianRule(Gains(self.rule_options["proportional_gain"], self.rule_options["integral_gain"]))


class RegularizedPpo(TrainedPpo):
    """A-PPO, which penalizes the episode's running violation and its increase."""

    name = "a-ppo"
    description = "PPO with penalties on the running violation and on its increase (A-PPO). It needs train_steps."
    rule_defaults = frozendict(violation_weight=3.0, increase_weight=3.0)

    def create_rule(self, constraint: Constraint) -> AdvantageRule:
        """Return a `RegularizedRule`."""
        return RegularizedRule(_require_ratios(constraint, self.name), **self.rule_options)


class ElbertPpo(TrainedPpo):
    """ELBERT-PO, which maximizes the objective minus the squared violation."""

    name = "elbert-po"
    description = "PPO on the objective minus the squared violation (ELBERT-PO). It needs train_steps."
    rule_defaults = frozendict(penalty_weight=55.0)

    def create_rule(self, constraint: Constraint) -> AdvantageRule:
        """Return the rule for a pooled or a per-episode constraint."""
        weight = self.rule_options["penalty_weight"]
        if _require_ratios(constraint, self.name).per_episode:
            return EpisodicElbertRule(weight)
        return ElbertRule(constraint, weight)


def _require_ratios(constraint: Constraint, agent_name: str) -> Constraint:
    if not has_step_cost(constraint):
        raise InputError(f"{agent_name} needs a constraint on ratios of sums; got {constraint}. cma takes any score.")
    return constraint
