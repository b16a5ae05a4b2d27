"""Scoring a trained model: a step of the harness's batch of 20 seeds, against a loop over `model.predict`."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from environments import measure_env_step
from stable_baselines3 import PPO
from timing import Row

import fairenvs

SEED_COUNT = 20
TARGETS = 45 / 10, 45 / 30  # in environment steps: 10 and 30 times as fast as version 0.2.0, which took 45
MARKETS = {
    "ads": ("PowerLawAdAuction-v0", {"scenario": "C", "sizes": 5000}),
    "bidding": ("AuctionBidding-v0", {"scenario": "both", "sizes": 5000}),
}


def measure_cpu_time(work: Any) -> float:
    work()
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def step_with_predict(model: PPO, env: Any, step_count: int) -> None:
    observation, _ = env.reset(seed=0)
    for _ in range(step_count):
        observation, *_ = env.step(model.predict(observation)[0])


def measure_rows(quick: bool) -> Iterator[Row]:
    torch.set_num_threads(1)
    for kind, (env_id, options) in MARKETS.items():
        env = gym.make(env_id, **options)
        model = PPO("MlpPolicy", env, seed=0, device="cpu")
        suite = {"seeds": SEED_COUNT, "markets": [{"kind": kind} | options]}
        seconds = measure_cpu_time(partial(fairenvs.run, suite, model, debug=True))
        reference = measure_cpu_time(partial(step_with_predict, model, env, 1000)) / 1000
        work = f"A step of scoring a 64 × 64 PPO model on {SEED_COUNT} seeds, {kind}"
        step_seconds = seconds / (SEED_COUNT * env.unwrapped.task.horizon)
        yield Row(work, step_seconds, "`model.predict`", reference)
        yield Row(work, step_seconds, "the environment's `step`", measure_env_step(gym.make(env_id)), *TARGETS)
