"""The retention market: a tick through each interface, at several populations."""

from collections.abc import Iterator
from functools import partial

import gymnasium as gym
from environments import measure_play
from timing import Row, measure_best_time, measure_sampling_unit

ID, HORIZON = "UserRetention-v0", 1_000_000


def step_fixed_item(env: gym.Env) -> None:
    """Play one episode through `step`, with the myopic item, under which activity is hardest to predict."""
    env.reset(seed=0)
    while not env.step(0)[3]:
        pass


def measure_rows(quick: bool) -> Iterator[Row]:
    """Yield the timings."""
    unit = ("sampling unit", measure_sampling_unit())
    for population in (1000, 10**8):
        seconds = measure_best_time(
            partial(step_fixed_item, gym.make(ID, horizon=HORIZON, population=population)), per=HORIZON
        )
        yield Row(f"A tick in `step`, fixed item, {population:,} people", seconds, *unit, 1 / 200, 1 / 500)
    env = gym.make(ID, horizon=HORIZON, actions="per-visit")
    seconds = measure_play("steady-mixture", env)
    yield Row("A compiled tick, `steady-mixture`", seconds, *unit, 1 / 200, 1 / 500)
    for name, options in (("blind", {"interface": "featuring"}), ("retention-aware", {"actions": "per-visit"})):
        env = gym.make(ID, market="yahoo", horizon=HORIZON, **options)
        yield Row(f"A compiled tick, `{name}`, Yahoo", measure_play(name, env), *unit)
