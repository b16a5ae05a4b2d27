import gymnasium as gym
import numpy as np
import pytest

from fairenvs import AuctionMarket, InputError
from fairenvs.markets.auction.optimal_bidding import solve_bid_policy


def sample_bids(policy, values, groups, rng):
    bands = np.searchsorted(policy.value_edges, values, side="right")
    cumulative = policy.probabilities[groups, bands].cumsum(axis=-1)
    thresholds = rng.random(len(values))[:, None] * cumulative[:, -1:]
    return policy.bids[(cumulative <= thresholds).sum(axis=-1)]


def test_optimum_matches_closed_form():
    """Against prices uniform up to h, a bid b wins with probability b / h and pays b² / 2h in expectation."""
    market = AuctionMarket([500, 500], budget=50, rivals=[{"distribution": "uniform", "high": [1, 2]}])
    one_bid, common_rate = np.sqrt(0.1 / 0.75), np.sqrt(0.1 / 1.5)
    unconstrained = solve_bid_policy(market)
    assert unconstrained.impressions == pytest.approx([500 * one_bid, 250 * one_bid], rel=1e-3)
    assert unconstrained.settlement_score == pytest.approx(1 / 6, rel=1e-3)
    assert solve_bid_policy(market, 0, group_aware=True).surplus == pytest.approx(1000 * common_rate - 50, rel=1e-3)


@pytest.mark.parametrize(
    ("mechanism", "group_aware"), [("second-price", False), ("second-price", True), ("first-price", False)]
)
def test_expected_totals_match_sampled_auctions(small_market, mechanism, group_aware):
    rivals = [rival | {"budget": None} for rival in small_market.to_dict()["rivals"]]
    market = small_market.replace(sizes=[20_000, 12_000, 8000], budget=5000, rivals=rivals, mechanism=mechanism)
    policy = solve_bid_policy(market, 0.05, group_aware=group_aware)
    env = gym.make("AuctionBidding-v0", market=market)
    env.reset(seed=0)
    scores, prices, groups = env.unwrapped.get_audience()
    values = market.click_value * scores
    bids = sample_bids(policy, values, groups if group_aware else 0, np.random.default_rng(0))
    wins, payments = bids > prices, bids if mechanism == "first-price" else prices
    assert (policy.settlement_score, policy.spend) == pytest.approx((0.05, 5000), rel=1e-6)
    assert np.bincount(groups, wins) == pytest.approx(policy.impressions, rel=0.06)
    assert payments[wins].sum() == pytest.approx(policy.spend, rel=0.03)
    assert (values - payments)[wins].sum() == pytest.approx(policy.surplus, rel=0.03)


def test_pacing_rivals_are_rejected(small_market):
    with pytest.raises(InputError, match="rivals without a budget"):
        solve_bid_policy(small_market)


def test_bids_stay_within_max_bid_ratio():
    market = AuctionMarket([500, 500], [0.4, 0.2], budget=20, rivals=[{"distribution": "uniform", "high": [0.3, 0.6]}])
    free, capped = (solve_bid_policy(market, 0.05, max_bid_ratio=ratio) for ratio in (None, 4))
    rng = np.random.default_rng(0)
    values = rng.random(2000) ** 5
    assert (sample_bids(free, values, 0, rng) > 4 * values).any()
    assert (sample_bids(capped, values, 0, rng) <= 4 * values).all()
    assert 0 < capped.surplus < free.surplus
