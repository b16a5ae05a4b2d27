"""Training with Stable-Baselines3: the environment's share of PPO's time, and the wrappers' and the VecEnv's steps."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from environments import NUM_ENVS, measure_cartpole_step, measure_env_step, measure_vector_step
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from timing import Row, measure_best_time

import fairenvs
from fairenvs.sb3 import SB3VecEnv
from fairenvs.wrappers import ConstraintCost, FairnessReward, GroupRewards, RunningTotals

IDS = {"featuring": "YahooFeaturing-v0", "ads": "PowerLawAdAuction-v0"}
WRAPPERS = FairnessReward, RunningTotals, GroupRewards
MAX_ENV_SHARE = 0.05
CONSTRAINTS = {
    "YahooFeaturing-v0": {"score": "minimum_utility", "minimum": 0.75},
    "PowerLawAdAuction-v0": {"score": "selection_rate_gap", "maximum": 0.02},
    "AuctionBidding-v0": {"score": "settlement_score", "maximum": 0.02},
}


def measure_rows(quick: bool) -> Iterator[Row]:
    torch.set_num_threads(1)
    steps = 4096  # two rollouts of PPO's default size
    for market, name in IDS.items():
        yield measure_env_share(f"{market}, single environment", gym.make(name), steps // 2)
        yield measure_env_share(
            f"{market}, single environment, FairnessReward", FairnessReward(gym.make(name)), steps // 2
        )
        yield measure_env_share(f"{market}, SB3VecEnv of 8", gym.make_vec(name, 8), steps)
        yield measure_env_share(
            f"{market}, SB3VecEnv of 8, FairnessReward", FairnessReward(gym.make_vec(name, 8)), steps
        )
    for num_envs in (8, NUM_ENVS):
        reference = measure_vec_env_step(DummyVecEnv([partial(gym.make, "CartPole-v1")] * num_envs))
        for market, name in IDS.items():
            seconds = measure_vec_env_step(SB3VecEnv(gym.make_vec(name, num_envs)))
            label = f"SB3VecEnv step, {num_envs:,} sub-environments, {market}"
            yield Row(label, seconds, "CartPole-v1's DummyVecEnv", reference)
    vector_reference = measure_vector_step(gym.make_vec("CartPole-v1", NUM_ENVS))
    for (market, name), wrapper in product(IDS.items(), WRAPPERS):
        label = f"{wrapper.__name__} step, {market}"
        yield Row(label, measure_env_step(wrapper(gym.make(name))), "CartPole-v1", measure_cartpole_step())
        seconds = measure_vector_step(wrapper(gym.make_vec(name, NUM_ENVS)))
        yield Row(f"{label}, {NUM_ENVS:,} sub-environments", seconds, "CartPole-v1's own", vector_reference)
    for market, options in (("featuring", {"horizon": steps // 2}), ("ads", {"sizes": steps // 4})):
        yield measure_online_agent(market, gym.make(IDS[market], **options))
    yield from measure_constraint_cost()


def measure_constraint_cost() -> Iterator[Row]:
    """Compare a vector step under `ConstraintCost` with the bare one."""
    for name, constraint in CONSTRAINTS.items():
        bare_seconds = measure_vector_step(gym.make_vec(name, NUM_ENVS))
        seconds = measure_vector_step(ConstraintCost(gym.make_vec(name, NUM_ENVS), constraint))
        yield Row(f"ConstraintCost, {NUM_ENVS:,} sub-environments, {name}", seconds, "Bare", bare_seconds, 2, 1.3)


def measure_env_share(label: str, env: Any, steps: int) -> Row:
    """Compare the time in the environment's `step` with PPO's total, under its default hyperparameters."""
    timed_env = SB3VecEnv(env) if isinstance(env, gym.vector.VectorEnv) else env
    model = PPO("MlpPolicy", timed_env, n_steps=2048 // getattr(env, "num_envs", 1), seed=0, device="cpu")
    model.env.reset()
    for _ in range(2001):  # past an ad episode's end, so that every kernel is compiled
        model.env.step(np.zeros(model.n_envs, np.int64))
    step, env_seconds = timed_env.step, [0.0]

    def step_with_timer(action: Any) -> Any:
        start = time.thread_time()
        result = step(action)
        env_seconds[0] += time.thread_time() - start
        return result

    timed_env.step = step_with_timer
    start = time.thread_time()
    model.learn(steps)
    total_seconds = time.thread_time() - start
    return Row(
        f"The environment in a step of PPO: {label}",
        env_seconds[0] / steps,
        "All of PPO",
        total_seconds / steps,
        MAX_ENV_SHARE,
    )


def measure_online_agent(market: str, env: Any) -> Row:
    """Compare the agent `ppo` with Stable-Baselines3's own loop, with the same rollouts and updates."""
    agent, steps = fairenvs.make_agent("ppo"), env.unwrapped.task.horizon
    seconds = measure_best_time(lambda: fairenvs.play(agent, env), repeats=1, per=steps)
    model = PPO("MlpPolicy", env, gamma=0, seed=0, device="cpu", **agent.get_default_hyperparameters(steps))
    sb3_seconds = measure_best_time(lambda: model.learn(steps), repeats=1, per=steps)
    return Row(f"A step of the agent ppo, {market}", seconds, "PPO.learn", sb3_seconds)


def measure_vec_env_step(env: VecEnv) -> float:
    """Return the time per step of Stable-Baselines3's vector API, whose `reset` takes no seed."""
    actions = np.random.default_rng(0).integers(2, size=(16_384 // env.num_envs, env.num_envs))
    env.seed(0)
    env.reset()
    return measure_best_time(lambda: [env.step(batch) and None for batch in actions], per=len(actions))
