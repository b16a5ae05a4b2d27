"""The contextual market: its Gymnasium steps, its compiled agents beside Vowpal Wabbit, and a million user types."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
from environments import NUM_ENVS, measure_cartpole_step, measure_env_step, measure_play, measure_vector_step
from timing import Row, measure_process, measure_sampling_unit
from vowpal_wabbit import measure_vowpal_wabbit

from fairenvs.markets.contextual.proxy_markets import generate_contextual_market

ENV_ID, SLATE = "ContextualFeaturing-v0", (1, 0.5, 0.25)

MILLION_TYPES_SCRIPT = """
import gymnasium as gym, fairenvs
from fairenvs.markets.contextual.proxy_markets import generate_contextual_market
env = gym.make("ContextualFeaturing-v0", market=generate_contextual_market(groups=4, contexts=250_000))
assert fairenvs.play(fairenvs.make_agent("linucb"), env)["avoidable_regret_egalitarian"] is not None
"""


def measure_agent(name: str, horizon: int = 100_000, position_weights: Any = (1,), **sizes: int) -> float:
    """Return the seconds per step of a compiled agent on a generated market."""
    env = gym.make(
        ENV_ID, market=generate_contextual_market(**sizes), horizon=horizon, position_weights=position_weights
    )
    return measure_play(name, env)


def measure_rows(quick: bool) -> Iterator[Row]:
    """Yield the timings."""
    single = ("CartPole-v1", measure_cartpole_step(), 1 / 1.5, 1 / 3)
    vector = ("CartPole-v1", measure_vector_step(gym.make_vec("CartPole-v1", NUM_ENVS)), 2, 1 / 2)
    cases = {"Yahoo": {}, "generated": {"market": "generated"}, "3 positions": {"position_weights": SLATE}}
    for name, options in cases.items():
        yield Row(f"`step`, {name}", measure_env_step(gym.make(ENV_ID, **options)), *single)
        seconds = measure_vector_step(gym.make_vec(ENV_ID, NUM_ENVS, **options))
        yield Row(f"Vector step of {NUM_ENVS:,}, {name}", seconds, *vector)

    unit, linucb = ("sampling unit", measure_sampling_unit()), measure_agent("linucb")
    yield Row("`linucb` step, 6 features, 26 items", linucb, *unit, 1 / 5, 1 / 15)
    yield Row("`linucb` step, 6 features, 26 items", linucb, "Vowpal Wabbit", measure_vowpal_wabbit(6))
    yield Row("`linucb` step, 3 positions", measure_agent("linucb", position_weights=SLATE), *unit)
    for name in ("linear-thompson", "contextual-egalitarian"):
        yield Row(f"`{name}` step", measure_agent(name), *unit)
    measure_linucb = partial(measure_agent, "linucb", 20_000)
    yield Row("`linucb` step, 260 items", measure_linucb(items=260), "26 items", linucb)
    yield Row("`linucb` step, 60 features", measure_linucb(features=60), "6 features", linucb)
    if not quick:
        seconds, peak_bytes = measure_process("-c", MILLION_TYPES_SCRIPT, repeats=1)
        yield Row("A million user types: generate, solve three optima, play `linucb`", seconds, peak_bytes=peak_bytes)
