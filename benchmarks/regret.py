"""Each learner's avoidable regret over a whole run, as a ratio to that of the paper's learner.

python benchmarks/regret.py [--seeds N] [--first-seed N] [--horizon T] [--learner NAME]... [--market NAME]...
    [--principle NAME]... [--bound]

Each seed generates its own market, except for the Yahoo table. The constants of `pooled` were tuned on markets of these
kinds with seeds of 100,000 and above, and not on the Yahoo table.

`--bound` adds a lower bound on the mean egalitarian regret of every group-blind policy, where the CTRs are uniform.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np
from scipy import optimize, stats

import fairenvs
from fairenvs import FeaturingMarket
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.markets.items.generated import generate_market
from fairenvs.markets.items.yahoo import YAHOO

LEARNERS = ["pooled", "gittins", "ucb"]
UNIFORM_MARKETS = {  # the shape, and the lowest and highest possible CTR
    "independent": ((4, 20), 0.01, 0.08),
    "rare-clicks": ((3, 30), 0.001, 0.01),
    "many-clicks": ((3, 10), 0.1, 0.5),
}
POSTERIOR_SAMPLE_COUNT = 200


def generate_independent_market(shape: tuple[int, int], min_ctr: float, max_ctr: float, seed: int) -> FeaturingMarket:
    """Return a market whose CTRs are independent and uniform."""
    rng = np.random.default_rng([seed, *shape])
    shares = 1 / np.arange(1, shape[0] + 1)
    return FeaturingMarket(rng.uniform(min_ctr, max_ctr, shape), shares / shares.sum())


def generate_one_hit_market(seed: int) -> FeaturingMarket:
    """Return a market of nearly equal items, except one with twice their CTR."""
    rng = np.random.default_rng(seed)
    ctr = rng.uniform(0.028, 0.032, (3, 50))
    ctr[:, rng.integers(50)] *= 2
    return FeaturingMarket(ctr, YAHOO.shares)


def generate_distinct_tastes_market(seed: int) -> FeaturingMarket:
    """Return a market whose log CTRs add an item effect and a group-item effect of similar standard deviations."""
    rng = np.random.default_rng([seed, *b"tastes"])
    item_std, group_item_std = rng.uniform(0.35, 0.5, 2)
    effects = rng.normal(0, item_std, 22) + rng.normal(0, group_item_std, (3, 22))
    return FeaturingMarket(np.minimum(0.04 * np.exp(effects), 1), [0.68, 0.22, 0.1])


MARKETS: dict[str, Callable[[int], FeaturingMarket]] = {
    "yahoo": lambda seed: YAHOO,
    "aligned": lambda seed: generate_market(0.8, seed),
    "unrelated": lambda seed: generate_market(0.0, seed),
    "opposed": lambda seed: generate_market(-0.8, seed),
    "2x10": lambda seed: generate_market(0.4, seed, groups=2, items=10),
    "6x80": lambda seed: generate_market(0.4, seed, groups=6, items=80),
    **{name: partial(generate_independent_market, *options) for name, options in UNIFORM_MARKETS.items()},
    "one-hit": generate_one_hit_market,
    "distinct-tastes": generate_distinct_tastes_market,
}


def measure_regrets(
    market: str, learner: str, principles: list[str], seeds: range, horizon: int, job_count: int | None
) -> np.ndarray:
    """Return the regrets by principle and seed. Compiled runs release the GIL, so threads use every core."""

    def measure_regret(run: tuple[str, int]) -> float | None:
        principle, seed = run
        env = gym.make("YahooFeaturing-v0", market=MARKETS[market](seed), horizon=horizon, score_last=1.0)
        agent = fairenvs.make_agent(f"{principle},learner={learner}")
        return fairenvs.play(agent, env, seed)[f"avoidable_regret_{principle}"]

    with ThreadPoolExecutor(job_count) as executor:
        regrets = list(executor.map(measure_regret, product(principles, seeds)))
    return np.array(regrets, float).reshape(len(principles), -1)


def estimate_regret_bound(name: str, seed: int, horizon: int) -> float:
    """Return a value whose mean over seeds is a lower bound on any policy's mean egalitarian regret.

    This is an information relaxation. A genie knows the generator's prior, and sees `horizon` visits of every item
    before the run, which include all that a policy can observe. It then plays the mixture with the highest posterior
    expectation of the lowest utility. That mixture is fitted and scored on the same posterior samples, which lowers the
    bound. The utilities are the mixture's expected ones, without the noise of the groups' arrivals.
    """
    market, (shape, min_ctr, max_ctr) = MARKETS[name](seed), UNIFORM_MARKETS[name]
    group_count, item_count = shape
    rng = np.random.default_rng([seed, *b"bound"])
    visits = rng.multinomial(horizon, market.shares, item_count).T
    clicks = rng.binomial(visits, market.ctr)
    posterior = stats.beta(1 + clicks, 1 + visits - clicks)
    ctr = posterior.ppf(rng.uniform(posterior.cdf(min_ctr), posterior.cdf(max_ctr), (POSTERIOR_SAMPLE_COUNT, *shape)))
    utilities = (ctr - ctr.min(axis=2, keepdims=True)) / np.ptp(ctr, axis=2, keepdims=True)
    optimal_welfare = np.mean([min(table @ fairenvs.fair_mix(table, "egalitarian")) for table in utilities])

    # The variables are the mixture and each sample's lowest utility.
    is_weight = np.arange(item_count + POSTERIOR_SAMPLE_COUNT) < item_count
    sample_indicators = np.repeat(np.eye(POSTERIOR_SAMPLE_COUNT), group_count, axis=0)
    solution = optimize.linprog(
        np.where(is_weight, 0, -1 / POSTERIOR_SAMPLE_COUNT),
        A_ub=np.hstack([-utilities.reshape(-1, item_count), sample_indicators]),
        b_ub=np.zeros(len(sample_indicators)),
        A_eq=[is_weight],
        b_eq=[1],
    )
    return float(optimal_welfare + solution.fun)


def format_ratios(regrets: np.ndarray, baseline: np.ndarray) -> str:
    """Format each principle's ratio of mean regrets, with a paired 95% interval by the delta method.

    The arrays have the shape `(market_count, principle_count, seed_count)`, and the markets' ratios are averaged.
    """
    baseline_means = baseline.mean(axis=2, keepdims=True)
    ratios = regrets.mean(axis=2, keepdims=True) / baseline_means
    errors = stats.sem(np.mean((regrets - ratios * baseline) / baseline_means, axis=0), axis=1)
    margins = errors * stats.t.ppf(0.975, regrets.shape[2] - 1)
    cells = zip(ratios.mean(axis=(0, 2)), margins, strict=True)
    return " / ".join(f"{ratio:.2f} ±{margin:.2f}" for ratio, margin in cells)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_comparison(market: str, baseline: np.ndarray, *regrets_by_learner: np.ndarray) -> None:
    means = " / ".join(f"{mean:.3f}" for mean in baseline.mean(axis=1))
    print_row(market, means, *(format_ratios(regrets[None], baseline[None]) for regrets in regrets_by_learner))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--horizon", type=int, default=200_000)
    parser.add_argument("--learner", action="append", choices=LEARNERS)
    parser.add_argument("--market", action="append", choices=MARKETS)
    parser.add_argument("--principle", action="append", choices=PRINCIPLES)
    parser.add_argument("--bound", action="store_true")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    learners = ["thompson", *(options.learner or LEARNERS)]
    principles = options.principle or list(PRINCIPLES)
    if options.bound and "egalitarian" not in principles:
        parser.error("--bound needs --principle egalitarian")

    print(f"Each cell: {' / '.join(principles)}\n")
    print_row("Market", *learners)
    print_row(*["---"] * (len(learners) + 1))
    results = {}
    for market in options.market or MARKETS:
        results[market] = [
            measure_regrets(market, name, principles, seeds, options.horizon, options.jobs) for name in learners
        ]
        print_comparison(market, *results[market])
    if synthetic := [regrets for market, regrets in results.items() if market != "yahoo"]:
        print_comparison("synthetic", *np.mean(synthetic, axis=0))
        baseline, *regrets_by_learner = np.swapaxes(synthetic, 0, 1)
        print_row("mean of ratios", "", *(format_ratios(regrets, baseline) for regrets in regrets_by_learner))
    if options.bound:
        print("\nLower bound on the egalitarian regret, as a ratio to `thompson`'s:")
        for market in UNIFORM_MARKETS:
            if market in results:
                bounds = np.array([[[estimate_regret_bound(market, seed, options.horizon) for seed in seeds]]])
                baseline = results[market][0][[principles.index("egalitarian")]]
                print(f"{market}: {format_ratios(bounds, baseline[None])}")


if __name__ == "__main__":
    main()
