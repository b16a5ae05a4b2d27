"""The built-in learners beside Stable-Baselines3's own PPO, in CPU time: per step, and to reach a good policy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from benchmark_references import score_agent
from stable_baselines3 import PPO
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from timing import Row

import fairenvs
from fairenvs.agents.ppo_agents import HYPERPARAMETERS
from fairenvs.agents.sb3.pretrained import Pretrained, serialize_model
from fairenvs.harness.suite import load_suite
from fairenvs.sb3 import SB3VecEnv

type AgentFactory = Callable[[], fairenvs.Agent]

WIDE_BATCHES = frozendict(num_envs=1024, n_steps=32, batch_size=4096, n_epochs=2, net_arch=[64, 64], log_std_init=0.0)
# Of ten settings on another auction market, this reached the highest surplus.
TUNED = HYPERPARAMETERS | frozendict(
    num_envs=32, n_steps=256, batch_size=1024, n_epochs=5, learning_rate=3e-3, gae_lambda=0.95, ent_coef=0.0
)
PPO_VARIANTS = ("ppo-lagrangian", "a-ppo", "elbert-po")
PPO_STEPS = 2**18  # a multiple of each rollout's size, and enough for the variants to use all `num_envs`
WARM_UP_STEPS = 2**16
TARGET_SHARE = 0.95
SEED = 100


class Sb3Ppo(fairenvs.Agent):
    """SB3's unchanged PPO on the reward. With `is_tuned`, it has `VecNormalize` and a decaying learning rate."""

    markets = ("*",)

    def __init__(self, hyperparameters: Any, is_tuned: bool = False) -> None:
        self.hyperparameters, self.is_tuned = hyperparameters, is_tuned

    def train(self, training: Any, rng: Any) -> None:
        options = dict(self.hyperparameters)
        envs: Any = SB3VecEnv(training.make_vec(options.pop("num_envs"), "SameStep", add_info=False))
        if self.is_tuned:
            envs = VecNormalize(envs, gamma=training.task.discount)
            options["learning_rate"] = LinearSchedule(options["learning_rate"], 0.0, 1.0)
        policy_options = {name: options.pop(name) for name in ("net_arch", "log_std_init")}
        options |= {"gamma": training.task.discount, "policy_kwargs": policy_options, "seed": int(rng.integers(2**32))}
        self.model = PPO("MlpPolicy", envs, device="cpu", **options).learn(training.total_steps)

    def start_batch(self, task: Any, rngs: Any) -> None:
        self.frozen = Pretrained(*serialize_model(self.model))
        self.frozen.start_batch(task, rngs)

    def act_batch(self, observations: Any) -> Any:
        return self.frozen.act_batch(observations)


def run_agent(task: str, create_agent: AgentFactory, train_steps: int, seed: int = SEED) -> dict[str, float]:
    (setting,) = load_suite("benchmark-v1", where={"task": task}, train_steps=train_steps).settings
    return score_agent(setting, create_agent, seed, episode_count=200)


def measure_step_time(create_agent: AgentFactory, train_steps: int, repeats: int) -> float:
    """Return the least CPU time per training step on `bidding-parity`, after a run that loads and compiles."""
    run_agent("bidding-parity", create_agent, WARM_UP_STEPS)
    runs = [run_agent("bidding-parity", create_agent, train_steps) for _ in range(repeats)]
    return min(run["train_seconds"] / run["train_steps"] for run in runs)


def measure_time_to_target(create_agent: AgentFactory, target: float, seed: int, max_steps: int) -> tuple[float, str]:
    """Double the budget on `bidding-budget` until a run reaches `target`. Return its CPU time and a description.

    If none does, the time is that of the last run, and so a lower bound.
    """
    train_steps = WARM_UP_STEPS
    while (run := run_agent("bidding-budget", create_agent, train_steps, seed))["objective"] < target:
        if train_steps >= max_steps:
            return run["train_seconds"], f"NOT REACHED in {train_steps:,} steps, with {run['objective']:.1f}"
        train_steps *= 2
    return run["train_seconds"], f"{train_steps:,} steps"


def measure_rows(quick: bool) -> Iterator[Row]:
    torch.set_num_threads(1)
    repeats, create_cma = 1 if quick else 3, partial(fairenvs.make_agent, "cma")
    reference = measure_step_time(partial(Sb3Ppo, WIDE_BATCHES), PPO_STEPS, repeats)
    for train_steps in (10**6,) if quick else (10**6, 10**7):
        work = f"A training step of cma on bidding-parity, in a run of {train_steps:,}"
        seconds = measure_step_time(create_cma, train_steps, repeats)
        yield Row(work, seconds, "SB3's PPO, wide batches", reference, 1 / 30, 1 / 100)

    reference = measure_step_time(partial(Sb3Ppo, HYPERPARAMETERS), PPO_STEPS, repeats)
    for name in PPO_VARIANTS:
        seconds = measure_step_time(partial(fairenvs.make_agent, name), PPO_STEPS, repeats)
        yield Row(f"A training step of {name}", seconds, "SB3's PPO, same sizes", reference, 1 / 0.7, 1 / 1.5)

    target = TARGET_SHARE * run_agent("bidding-budget", partial(fairenvs.make_agent, "pacing"), 1)["objective"]
    max_steps = 2**19 if quick else 2**20
    for seed in range(SEED, SEED + repeats):
        seconds, budget = measure_time_to_target(create_cma, target, seed, max_steps)
        reference, ppo_budget = measure_time_to_target(partial(Sb3Ppo, TUNED, True), target, seed, max_steps)
        work = f"cma to {TARGET_SHARE:.0%} of pacing's surplus ({target:.1f}), seed {seed}: {budget}"
        yield Row(work, seconds, f"SB3's PPO, tuned: {ppo_budget}", reference, 1 / 10, 1 / 30)
