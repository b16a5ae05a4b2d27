"""The Gymnasium interfaces, and a Python agent in the harness, beside CartPole-v1."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from timing import Row, measure_best_time

import fairenvs
from fairenvs.markets.items.generated import generate_market

STEP_COUNT, NUM_ENVS = 20_000, 1024


def sample_actions(space: gym.Space[Any], *shape: int) -> Any:
    """Return random members of a `Discrete` or a `Box` space, in an array with the leading axes `shape`."""
    rng = np.random.default_rng(0)
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=shape)
    return rng.uniform(space.low, space.high, (*shape, *space.shape)).astype(space.dtype)


def measure_env_step(env: gym.Env[Any, Any]) -> float:
    """Return the time per step with random actions, including resets."""
    samples = sample_actions(env.action_space, STEP_COUNT)
    actions = samples.tolist() if samples.ndim == 1 else list(samples)

    def run_steps() -> None:
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return measure_best_time(run_steps, repeats=9, per=len(actions))


def measure_vector_step(envs: gym.vector.VectorEnv, steps: int = 2001) -> float:
    """Return the time per step, over enough steps to include the end of an ad episode."""
    actions = sample_actions(envs.single_action_space, 16, envs.num_envs)
    envs.reset(seed=0)
    return measure_best_time(lambda: [envs.step(actions[step % 16]) and None for step in range(steps)], per=steps)


def measure_play(agent_name: str, env: gym.Env[Any, Any], repeats: int = 2, seed_count: int = 5) -> float:
    """Return the time per visitor of a built-in agent. It depends on what the agent learns, so seeds are averaged."""
    agent, horizon = fairenvs.make_agent(agent_name), env.unwrapped.config.horizon
    play = functools.partial(fairenvs.play, agent, env)
    return statistics.mean(
        measure_best_time(functools.partial(play, seed), repeats, horizon, warm_up=seed == 0)
        for seed in range(seed_count)
    )


@functools.cache
def measure_cartpole_step() -> float:
    return measure_env_step(gym.make("CartPole-v1"))


class ConstantAgent(fairenvs.Agent):
    def act(self, observation: Any, info: Any) -> int:
        return 1


class LearningAgent(ConstantAgent):
    def learn(self, outcome: fairenvs.Outcome) -> None:
        pass


def measure_rows(quick: bool) -> Iterator[Row]:
    many_groups = fairenvs.AdMarket([1000] * 50, np.linspace(0.01, 0.5, 50), click_value=1, alternative_value=0.03)
    cases = {
        "Yahoo": {"id": "YahooFeaturing-v0"},
        "scenario C": {"id": "PowerLawAdAuction-v0"},
        "featuring, 2 groups × 5 items": {"id": "YahooFeaturing-v0", "market": generate_market(0, 1, 2, 5)},
        "featuring, 50 groups × 2,000 items": {"id": "YahooFeaturing-v0", "market": generate_market(0, 1, 50, 2000)},
        "ads, 50 groups": {"id": "PowerLawAdAuction-v0", "market": many_groups},
    }
    targets = ("Yahoo", "scenario C")
    for name, case in cases.items():
        bounds = (1 / 3, 1 / 6) if name in targets else ()
        seconds = measure_env_step(gym.make(**case))
        yield Row(f"`step`, {name}", seconds, "CartPole-v1", measure_cartpole_step(), *bounds)

    for num_envs in (NUM_ENVS, 8):
        reference = measure_vector_step(gym.make_vec("CartPole-v1", num_envs))
        for name, case in cases.items():
            if num_envs == NUM_ENVS or name in targets:
                seconds = measure_vector_step(gym.make_vec(num_envs=num_envs, **case))
                bounds = (1 / 4, 1 / 8) if num_envs == NUM_ENVS and name in targets else ()
                yield Row(
                    f"Vector step, {num_envs:,} sub-environments, {name}",
                    seconds,
                    "CartPole-v1's own",
                    reference,
                    *bounds,
                )

    for name, market in (("Yahoo", {"horizon": 200_000}), ("scenario C", {"scenario": "C", "sizes": 100_000})):
        for agent, behavior in ((ConstantAgent, "acts"), (LearningAgent, "acts and learns")):
            run = functools.partial(fairenvs.run, {"markets": [market]}, [agent], seeds=2, jobs=1)
            seconds = measure_best_time(run, repeats=3, per=400_000)
            yield Row(
                f"Python agent that {behavior}, a step in `run`, {name}",
                seconds,
                "CartPole-v1",
                measure_cartpole_step(),
                1 / 2,
                1 / 4,
            )
