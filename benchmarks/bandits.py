"""The featuring agents' steps, `fair_mix` and `frontier`, against the sampling unit, SciPy and bandit libraries."""

import functools
import math
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from environments import measure_play
from mabwiser.mab import MAB, LearningPolicy
from scipy.optimize import linprog, minimize
from timing import Row, measure_best_time, measure_sampling_unit
from vowpal_wabbit import measure_vowpal_wabbit

import fairenvs
from fairenvs import FeaturingMarket
from fairenvs.fairness.mixture.nelder_mead import search_mixture
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.markets.items.generated import generate_market
from fairenvs.markets.items.yahoo import YAHOO

TARGETS = {  # in sampling units: the requirement and the aim
    "blind": (1 / 12, 1 / 30),
    "oracle": (1 / 12, 1 / 30),
    "utilitarian": (1 / 12, 1 / 20),
    "egalitarian": (1 / 8, 1 / 12),
    "proportional": (1 / 8, 1 / 15),
    "alpha-fair": (math.nan, math.nan),
    "blend": (math.nan, math.nan),
    "floor": (math.nan, math.nan),
}
LARGE_MARKETS = [
    (3, 260, 50_000),
    (30, 26, 20_000),
    (50, 2000, 300),
    (1000, 1000, 10),
]  # group count, item count, horizon


@functools.cache
def measure_step_time(spec: str, market: FeaturingMarket = YAHOO, horizon: int = 500_000) -> float:
    """Return the time per step of an episode, including the environment's transition."""
    env = gym.make("YahooFeaturing-v0", market=market, horizon=horizon)
    return measure_play(spec, env) if horizon == 500_000 else measure_play(spec, env, 1, 1)


def measure_mabwiser(market: FeaturingMarket, step_count: int = 300) -> float:
    """Return the time per step of its Thompson sampling, which is the algorithm of `blind`."""
    ctr, rng = market.shares @ market.ctr, np.random.default_rng(0)
    model = MAB(list(range(len(ctr))), LearningPolicy.ThompsonSampling())
    model.fit([0], [0])

    def run_steps() -> None:
        for click_uniform in rng.random(step_count).tolist():
            item = model.predict()
            model.partial_fit([item], [int(click_uniform < ctr[item])])

    return measure_best_time(run_steps, repeats=3, per=step_count)


def solve_with_highs(table: np.ndarray) -> None:
    group_count, item_count = table.shape
    constraints = np.column_stack([-table, np.ones(group_count)])
    linprog(
        [0] * item_count + [-1], A_ub=constraints, b_ub=np.zeros(group_count), A_eq=[[1] * item_count + [0]], b_eq=[1]
    )


def solve_with_slsqp(table: np.ndarray) -> None:
    item_count = table.shape[1]
    minimize(
        lambda mixture: (-np.log(table @ mixture + 1e-14).sum(), -(1 / (table @ mixture + 1e-14)) @ table),
        np.full(item_count, 1 / item_count),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * item_count,
        constraints={"type": "eq", "fun": lambda mixture: mixture.sum() - 1, "jac": np.ones_like},
    )


def measure_steps(quick: bool) -> Iterator[Row]:
    for spec, targets in TARGETS.items():
        yield Row(f"`{spec}` step", measure_step_time(spec), "sampling unit", measure_sampling_unit(), *targets)
    for name in PRINCIPLES:
        yield Row(
            f"`{name},learner=pooled` step",
            measure_step_time(f"{name},learner=pooled"),
            f"`{name}`",
            measure_step_time(name),
            2,
        )
    yield Row(
        "`egalitarian,learner=ucb` step",
        measure_step_time("egalitarian,learner=ucb"),
        "`egalitarian`",
        measure_step_time("egalitarian"),
    )
    with_providers = measure_step_time("blind", YAHOO.with_providers(5))
    yield Row("`blind` step, 5 providers", with_providers, "no providers", measure_step_time("blind"))
    yield Row("`blind` step", measure_step_time("blind"), "Vowpal Wabbit", measure_vowpal_wabbit(0))
    yield Row("`blind` step", measure_step_time("blind"), "MABWiser", measure_mabwiser(YAHOO))
    yield Row(
        "`egalitarian` step, 10 times the horizon",
        measure_step_time("egalitarian", YAHOO, 5_000_000),
        "sampling unit",
        measure_sampling_unit(),
    )

    for group_count, item_count, horizon in LARGE_MARKETS[: 2 if quick else None]:
        market, size = generate_market(0.0, 0, group_count, item_count), f"{group_count} groups, {item_count:,} items"
        sampling_time = measure_sampling_unit() * group_count * item_count / 78
        for name in PRINCIPLES:
            thompson_time, pooled = (
                measure_step_time(spec, market, horizon) for spec in (name, f"{name},learner=pooled")
            )
            yield Row(f"`{name}` step, {size}", thompson_time, "NumPy's sampling alone", sampling_time)
            yield Row(f"`{name},learner=pooled` step, {size}", pooled, f"`{name}`", thompson_time, 2)
        yield Row(
            f"`blind` step, {size}",
            measure_step_time("blind", market, horizon),
            "MABWiser",
            measure_mabwiser(market, 20),
        )


def measure_solvers(quick: bool) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    tables = [YAHOO.utilities, rng.random((20, 200)), rng.random((50, 2000))]
    for table in tables[:-1] if quick else tables:
        size = f"{table.shape[0]} × {table.shape[1]:,}"
        peers = [("egalitarian", "HiGHS", solve_with_highs)]
        if table.shape[1] <= 200:  # the others' time grows with the cube of the item count
            peers.append(("proportional", "SLSQP", solve_with_slsqp))
        if table is YAHOO.utilities:
            peers.append(
                ("egalitarian", "Nelder-Mead", functools.partial(search_mixture, principle=PRINCIPLES["egalitarian"]))
            )
        for name, peer, solve in peers:
            seconds = measure_best_time(functools.partial(fairenvs.fair_mix, table, name), repeats=30)
            yield Row(
                f"`fair_mix`, {name}, {size}",
                seconds,
                peer,
                measure_best_time(functools.partial(solve, table), repeats=3),
            )
    for shape in [] if quick else [(256, 1000), (1000, 1000)]:
        table, size = rng.beta(2, 50, shape), f"{shape[0]:,} × {shape[1]:,}"
        for name in "egalitarian", "proportional":
            yield Row(
                f"`fair_mix`, {name}, {size}", measure_best_time(functools.partial(fairenvs.fair_mix, table, name), 2)
            )
        shares = np.full(shape[0], 1 / shape[0])
        yield Row(f"`frontier`, {size}", measure_best_time(functools.partial(fairenvs.frontier, table, shares), 1))


def measure_rows(quick: bool) -> Iterator[Row]:
    yield from measure_steps(quick)
    yield from measure_solvers(quick)
