"""Compare `pacing` and `parity-pacing` with the hindsight linear programme on random markets.

Usage: python benchmarks/auction_quality.py [--markets N] [--first-market INDEX] [--seeds N] [--criterion NAME]
"""

import argparse

import gymnasium as gym
import numpy as np

import fairenvs
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.markets.auction.hindsight import solve_hindsight

USER_COUNT = 100_000
FIRST_HELD_OUT_MARKET = 1000  # the step sizes were chosen on markets below this index


def generate_market(index: int) -> fairenvs.AuctionMarket:
    """Return a market with 2 to 5 groups and 1 to 4 rivals, on a scale of 0.01 to 100, with a budget that binds."""
    rng = np.random.default_rng(index)
    group_count, scale = rng.integers(2, 6), 10 ** rng.uniform(-2, 2)
    sizes = (0.1 / group_count + 0.9 * rng.dirichlet(np.full(group_count, 2.0))) * USER_COUNT
    k = None if rng.random() < 0.3 else 10 ** rng.uniform(-1, 0.3) * rng.uniform(0.5, 1.5, group_count)
    price_levels = scale * 10 ** rng.uniform(-1.3, -0.4) * rng.uniform(0.5, 2, group_count)
    rivals = []
    for _ in range(rng.integers(1, 5)):
        levels = price_levels * rng.uniform(0.7, 1.3)
        prices = {f"group {g + 1}": level * rng.exponential(size=20) for g, level in enumerate(levels)}
        choices = [
            {"distribution": "lognormal", "median": levels, "sigma": rng.uniform(0.2, 1)},
            {"distribution": "uniform", "high": 2 * levels},
            {"distribution": "empirical", "prices": prices},
            {"distribution": "constant", "value": levels},
        ]
        rivals.append(choices[rng.choice(4, p=[0.4, 0.4, 0.1, 0.1])])
    market = fairenvs.AuctionMarket(sizes.round().tolist(), k, click_value=scale, rivals=rivals)
    truthful = fairenvs.play(fairenvs.make_agent("truthful"), gym.make("AuctionBidding-v0", market=market), seed=10**6)
    return market.replace(budget=truthful["spend"] * 10 ** rng.uniform(-1.3, 0))


def measure_agent(market: fairenvs.AuctionMarket, criterion: str | None, seed_count: int) -> tuple[float, ...]:
    """Return the mean surplus over the optimum's, the largest gap of any seed, and the mean win rate."""
    env = gym.make("AuctionBidding-v0", market=market)
    agent = fairenvs.make_agent(f"parity-pacing,criterion={criterion}" if criterion else "pacing")
    rows = []
    for seed in range(seed_count):
        scores = fairenvs.play(agent, env, seed)
        optimum = solve_hindsight(env.get_audience(), market.click_value, market.budget, criterion)
        gap = scores[CRITERIA[criterion].gap] if criterion else 0.0
        rows.append((scores["advertiser_surplus"], optimum.surplus, gap, scores["impressions"] / market.user_count))
    surplus, optimal_surplus, gaps, win_rates = np.array(rows).T
    return surplus.mean() / optimal_surplus.mean(), gaps.max(), win_rates.mean()


def main() -> None:
    """Print a row per market, then the minimum and the median."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markets", type=int, default=30)
    parser.add_argument("--first-market", type=int, default=FIRST_HELD_OUT_MARKET)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--criterion", default="statistical-parity")
    options = parser.parse_args()
    print("| Market | Groups | Click value | `pacing` | `parity-pacing` | Its largest gap | Its win rate |")
    print("|---" * 7 + "|")
    rows = []
    for index in range(options.first_market, options.first_market + options.markets):
        market = generate_market(index)
        rows.append(
            (measure_agent(market, None, options.seeds)[0], *measure_agent(market, options.criterion, options.seeds))
        )
        cells = " | ".join(f"{value:.4f}" for value in rows[-1])
        print(f"| {index} | {len(market.groups)} | {market.click_value:.3g} | {cells} |", flush=True)
    for name, function in (("Minimum", np.min), ("Median", np.median), ("Maximum", np.max)):
        print(f"| {name} | | | {' | '.join(f'{value:.4f}' for value in function(rows, axis=0))} |")


if __name__ == "__main__":
    main()
