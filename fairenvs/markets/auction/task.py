"""What an agent in either seat is told before an episode."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.validation import validate_choice
from fairenvs.envs.task import Task
from fairenvs.envs.totals_spec import DeliveryColumns, TotalsSpec
from fairenvs.fairness.metrics import SCORE, SHOWN, SHOWN_SCORE
from fairenvs.markets.auction.market import AuctionMarket
from fairenvs.markets.auction.rival import MAX_AMOUNT

BIDDING, DELIVERY = "bidding", "delivery"  # the seats, which are the values of `Task.market`
RAW_ACTIONS = frozendict({BIDDING: "bid", DELIVERY: "multiplier"})
NORMALIZED_ACTIONS = "normalized"
MAX_MULTIPLIER = 100.0  # of the action space and the built-in platforms
PAYERS = ("advertiser", "platform")
VALUE, BUDGET_LEFT, AUDIENCE_LEFT, LAST_PRICE, ONE_HOT = range(5)  # indices into the observation
TOTALS_SPEC = TotalsSpec(
    reveals_utility=True,
    delivery_columns=DeliveryColumns(SCORE, SHOWN, SHOWN_SCORE),
    default_fairness="statistical-parity",
)


@dataclass(frozen=True, kw_only=True)
class AuctionTask(Task):
    """The `Task` of both auction environments. Its `budget` is the campaign's, in money.

    Attributes:
        sizes: The number of users in each group.
        protected: The index of the protected group.
        mechanism: `second-price` or `first-price`.
        reserve_price: A bid must exceed it to win.
        payer: Who pays for a multiplier above 1: `advertiser` or `platform`.
        actions: The kind of action space: `normalized`, `bid` or `multiplier`.
    """

    horizon: int
    click_value: float = 1.0
    sizes: tuple[int, ...]
    protected: int
    mechanism: str
    reserve_price: float
    payer: str
    actions: str


class AuctionAudience(NamedTuple):
    """An episode's auctions in order: `task.audience` for an agent with foresight."""

    scores: Floats  # the click probabilities
    prices: Floats  # what the campaign must outbid: the highest rival bid or the reserve price
    groups: Ints


def create_auction_task(market: AuctionMarket, seat: str, payer: str, access: str, actions: str) -> AuctionTask:
    """Validate the arguments of one seat, and return its task."""
    validate_choice(actions, (NORMALIZED_ACTIONS, RAW_ACTIONS[seat]), "actions")
    # Twice the highest value or bid, so that the space has a bid that wins any auction.
    bid_bounds = [rival.compute_bid_bound() for rival in market.rivals]
    price_bound = min(2 * max(market.click_value, market.reserve_price, *bid_bounds), MAX_AMOUNT)
    high = np.ones(ONE_HOT + len(market.groups) * (access == "full"))
    high[VALUE], high[LAST_PRICE] = market.click_value, price_bound
    action_space: gym.spaces.Box[Any] = gym.spaces.Box(-1.0, 1.0, (1,))
    if actions != NORMALIZED_ACTIONS:
        action_space = gym.spaces.Box(0.0, price_bound if seat == BIDDING else MAX_MULTIPLIER, (1,), np.float64)
    return AuctionTask(
        market=seat,
        observation_space=gym.spaces.Box(np.zeros(len(high)), high, dtype=np.float64),
        action_space=action_space,
        groups=market.groups,
        horizon=market.user_count,
        access=access,
        click_value=market.click_value,
        budget=market.budget,
        discount=1.0,
        totals_spec=TOTALS_SPEC,
        sizes=tuple(market.sizes.tolist()),
        protected=market.groups.index(market.protected),
        mechanism=market.mechanism,
        reserve_price=market.reserve_price,
        payer=validate_choice(payer, PAYERS, "payer"),
        actions=actions,
    )


def describe_model(observation_space: Any, action_space: Any) -> dict[str, str] | None:
    """Return the `actions` of a model that was trained in either seat. See `MarketSpec.describe_model`."""
    seat = getattr(action_space, "fairenvs_origin", {}).get("market")
    if seat not in RAW_ACTIONS:
        return None
    return {"actions": NORMALIZED_ACTIONS if action_space.low[0] < 0 else RAW_ACTIONS[seat]}
