"""The auction's rules, against closed forms and a plain Python implementation."""

import math

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from fairenvs import AdMarket, AuctionMarket, make_agent, play
from fairenvs.markets.auction.dynamics import CLICK_PROBABILITY, RIVAL_VALUES
from fairenvs.markets.auction.metrics import SPEND

USER_COUNT = 200_000


def play_bidder(market, spec, seed=0, **arguments):
    return play(make_agent(spec), gym.make("AuctionBidding-v0", market=market, **arguments), seed)


def sample_audience(market):
    env = gym.make("AuctionBidding-v0", market=market)
    env.reset(seed=0)
    return env.get_audience()


def test_constant_rival_gives_the_unconstrained_rule():
    k, beta, sizes = np.array([0.05, 0.4]), np.array([0.03, 0.1]), np.array([60_000, 40_000])
    market = AuctionMarket(sizes, k, click_value=0.5, rivals=[{"distribution": "constant", "value": beta}])
    ad_market = AdMarket(sizes, k, click_value=0.5, alternative_value=beta)
    expected = play(
        make_agent("unconstrained"), gym.make("PowerLawAdAuction-v0", market=ad_market, actions="probability")
    )
    scores = play_bidder(market, "truthful")
    impressions = [scores[f"impressions.{group}"] for group in market.groups]
    assert impressions == [expected[f"impressions.{group}"] for group in market.groups]
    assert impressions / sizes == pytest.approx(1 - (beta / 0.5) ** k, abs=0.01)


@pytest.mark.parametrize(
    ("bidder_count", "mechanism", "reserve_price", "expected"),
    [
        *((n, mechanism, 0, (n - 1) / (n + 1)) for n in (2, 3, 7) for mechanism in ("second-price", "first-price")),
        (2, "second-price", 0.5, 5 / 12),
        (2, "second-price", 0.2, 1 / 3 + 0.2**2 - 4 / 3 * 0.2**3),
    ],
)
def test_revenue_matches_closed_form(bidder_count, mechanism, reserve_price, expected):
    shading = (bidder_count - 1) / bidder_count if mechanism == "first-price" else 1
    rivals = [{"distribution": "uniform", "high": 1, "shading": shading}] * (bidder_count - 1)
    market = AuctionMarket([USER_COUNT], 1, rivals=rivals, mechanism=mechanism, reserve_price=reserve_price)
    revenue = play_bidder(market, f"truthful,shading={shading}")["platform_revenue"]
    assert revenue / USER_COUNT == pytest.approx(expected, abs=4 * 0.3 / math.sqrt(USER_COUNT))


def test_lognormal_values_match_scipy_including_tails():
    audience = sample_audience(
        AuctionMarket([10**6] * 2, rivals=[{"distribution": "lognormal", "median": [0.2, 30], "sigma": [0.5, 2]}])
    )
    normal = np.log(audience.prices / np.array([0.2, 30])[audience.groups]) / np.array([0.5, 2])[audience.groups]
    edges = np.r_[-np.inf, np.linspace(-4, 4, 81), np.inf]
    assert stats.chisquare(np.histogram(normal, edges)[0], len(normal) * np.diff(stats.norm.cdf(edges))).pvalue > 1e-3


def test_empirical_values_follow_their_weights():
    weights = np.array([0, 1, 4, 0, 2, 3, 0])
    audience = sample_audience(
        AuctionMarket([50_000], rivals=[{"distribution": "empirical", "prices": range(7), "weights": weights}])
    )
    counts = np.bincount(audience.prices.astype(int), minlength=7)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], 5000 * weights[weights > 0]).pvalue > 1e-3


def test_pacing_rival_spends_its_budget_evenly_and_reacts():
    rivals = [{"distribution": "uniform", "high": 1, "budget": 2000}]
    env = gym.make("AuctionBidding-v0", market=AuctionMarket([50_000], 1, rivals=rivals))
    surpluses = []
    for shading in (1, 0.5):
        scores = play(make_agent("truthful", shading=shading), env)
        curves = env.compute_scores(env.statistics.history).overall
        rival_spend = curves["platform_revenue"] - curves["spend"]
        assert rival_spend == pytest.approx(2000 * env.statistics.checkpoints / 50_000, abs=25)
        surpluses.append(scores["rival_surplus"])
    assert surpluses[1] > 1.3 * surpluses[0]


def generate_market(rng):
    def sample_budget():
        return rng.choice([None, 0.0, rng.uniform(0, 3), rng.uniform(0, 20)])

    group_count = rng.integers(1, 4)
    distributions = [
        {"distribution": "constant", "value": rng.choice([0, 0.5, 1], group_count)},
        {"distribution": "uniform", "high": rng.uniform(0, 2, group_count)},
        {"distribution": "lognormal", "median": 0.3, "sigma": 1},
        {"distribution": "empirical", "prices": [0, 0.5, 1]},
    ]
    return AuctionMarket(
        rng.integers(1, 40, group_count),
        rng.choice([None, 0.5]),
        budget=sample_budget(),
        rivals=[
            rng.choice(distributions) | {"budget": sample_budget(), "shading": rng.choice([0.5, 1, 1.5])}
            for _ in range(rng.integers(0, 5))
        ],
        mechanism=rng.choice(["second-price", "first-price"]),
        reserve_price=rng.choice([0, 0.5]),
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_episode_follows_the_rules_and_keeps_every_budget(seed):
    rng = np.random.default_rng(seed)
    market, payer = generate_market(rng), rng.choice(["advertiser", "platform"])
    env = gym.make("AuctionDelivery-v0", market=market, bidder="truthful", payer=payer, actions="multiplier")
    env.reset(seed=seed)
    budgets = [market.budget, *(rival.budget for rival in market.rivals)]
    balances = np.array([math.inf if budget is None else budget for budget in budgets])
    total_value = revenue = 0.0
    for _ in range(market.user_count):
        visitor, multiplier = env._batch.visitors[:, 0].copy(), rng.choice([0, 0.5, 1, 1, 3])
        values = np.r_[visitor[CLICK_PROBABILITY], visitor[RIVAL_VALUES:-1]]
        factors = np.minimum(env.state.market.accounts[:-1, 1] * (1 + market.user_count**-0.5), 1.5)
        factors = np.minimum(factors, [rival.shading for rival in market.rivals])
        bids = np.minimum(np.r_[multiplier, factors] * values, balances)
        _, reward, _, _, info = env.step(multiplier)

        winner = max([*range(1, len(bids)), 0], key=bids.__getitem__)
        payment = price = 0.0
        if bids[winner] > market.reserve_price:
            second_price = max([market.reserve_price, *np.delete(bids, winner)])
            payment = price = bids[winner] if market.mechanism == "first-price" else second_price
            payment = min(price, values[0]) if winner == 0 and payer == "platform" else price
            total_value += values[winner]
        balances[winner] -= payment
        revenue += reward
        assert info["won"] == (winner == 0 and bids[0] > market.reserve_price)
        assert (reward, info["price"], info["payment"]) == pytest.approx((payment, price, payment * info["won"]))
        assert (env.state.market.accounts[:, 0] >= 0).all()
    assert np.roll(env.state.market.accounts[:, 0], 1) == pytest.approx(balances)
    assert env.statistics.totals[:, SPEND].sum() <= (math.inf if market.budget is None else market.budget + 1e-12)
    scores = env.scores()
    assert scores["platform_revenue"] == pytest.approx(revenue)
    assert scores["advertiser_surplus"] + scores["rival_surplus"] + revenue == pytest.approx(total_value)


@pytest.mark.parametrize("spec", ["truthful", "pacing", "parity-pacing", "budget-split", "hindsight"])
def test_degenerate_markets_give_undefined_scores(spec):
    no_rivals = play_bidder(AuctionMarket([30, 20], budget=1), spec)
    assert (no_rivals["impressions"], no_rivals["spend"], no_rivals["rival_surplus"]) == (50, 0, 0)
    rivals = [{"distribution": "uniform", "high": 1}]
    no_budget = play_bidder(AuctionMarket([30, 20], budget=0, rivals=rivals), spec)
    assert no_budget["impressions"] == 0
    assert (
        no_budget["cost_per_impression"] is no_budget["settlement_score"] is no_budget["discrimination_ratio"] is None
    )
    one_group = play_bidder(AuctionMarket([50], budget=5, rivals=rivals), spec)
    assert one_group["impressions"] > 0 == one_group["selection_rate_gap"]
