"""The auction: a step through each interface, and its growth with the rivals and the audience."""

from collections.abc import Iterator

import gymnasium as gym
from environments import NUM_ENVS, measure_cartpole_step, measure_env_step, measure_play, measure_vector_step
from timing import Row, measure_process, measure_sampling_unit

BIDDING_ID, DELIVERY_ID = "AuctionBidding-v0", "AuctionDelivery-v0"
PLAY_SCRIPT = (
    "import fairenvs, gymnasium; "
    "fairenvs.play(fairenvs.make_agent('parity-pacing'), gymnasium.make('AuctionBidding-v0', sizes={}))"
)


def measure_rows(quick: bool) -> Iterator[Row]:
    """Yield the timings. The default scenario has 5 pacing rivals with lognormal values."""
    single = "CartPole-v1", measure_cartpole_step(), 1 / 1.5, 1 / 3
    vector = "CartPole-v1's own", measure_vector_step(gym.make_vec("CartPole-v1", NUM_ENVS)), 2, 1 / 2
    for env_id in (BIDDING_ID, DELIVERY_ID):
        yield Row(f"`step`, {env_id}", measure_env_step(gym.make(env_id)), *single)
        seconds = measure_vector_step(gym.make_vec(env_id, NUM_ENVS))
        yield Row(f"Vector step of {NUM_ENVS:,}, {env_id}", seconds, *vector)
    unit = "sampling unit", measure_sampling_unit()
    seconds = measure_play("parity-pacing", gym.make(BIDDING_ID))
    yield Row("Compiled step, `parity-pacing`", seconds, *unit, 1 / 20, 1 / 50)
    for name in ("parity-multiplier", "variance-reduction"):
        yield Row(f"Compiled step, `{name}`", measure_play(name, gym.make(DELIVERY_ID)), *unit)
    for count in (10, 100, 1000):
        rivals = [{"distribution": "lognormal", "median": 0.1, "sigma": 0.5, "budget": 1000 / count}] * count
        seconds = measure_play("parity-pacing", gym.make(BIDDING_ID, sizes=10_000, rivals=rivals), 3)
        yield Row(f"Compiled step, per rival, {count:,} pacing rivals", seconds / count, *unit)
    for user_count in (10**5, 10**7) if quick else (10**5, 10**8):
        seconds, peak_bytes = measure_process("-c", PLAY_SCRIPT.format(user_count // 2), repeats=1)
        yield Row(f"`play`, whole process, {user_count:,} users", seconds, peak_bytes=peak_bytes)
