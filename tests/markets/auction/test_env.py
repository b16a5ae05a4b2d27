import copy
import math
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from fairenvs import Agent, InputError, make_agent, play
from fairenvs.markets.auction.agents.bidders import ParityPacing
from fairenvs.wrappers import FairnessReward, GroupRewards, RunningTotals
from tests.env_support import assert_equals_sync_vector_env, assert_same

BIDDING, DELIVERY = IDS = "AuctionBidding-v0", "AuctionDelivery-v0"
SHARED_SCORES = ("advertiser_surplus", "platform_revenue", "rival_surplus", "impressions.a", "subsidy")


class SteppedParityPacing(ParityPacing):
    def act(self, observation, info):
        return super().act(observation, info)


class DoublingPlatform(Agent):
    markets, actions, access = ("delivery",), "multiplier", "none"

    def act(self, observation, info):
        assert len(observation) == 4
        return 2.0

    def learn(self, outcome):
        assert outcome.group is None
        assert outcome.reward >= outcome.payment


@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.parametrize("access", ["full", "feedback", "none"])
def test_both_checkers_are_silent(env_id, access):
    sb3_checker = pytest.importorskip("stable_baselines3.common.env_checker")
    env = gym.make(env_id, sizes=20, access=access)
    with warnings.catch_warnings(action="error"):
        check_env(env)
        sb3_checker.check_env(env)


@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_equals_sync_vector_env(small_market, env_id, mode):
    native = gym.make_vec(env_id, 9, market=small_market, autoreset_mode=mode)
    sync = gym.make_vec(env_id, 9, "sync", {"autoreset_mode": mode}, market=small_market)
    assert_equals_sync_vector_env(native, sync, step_count=80)


@pytest.mark.parametrize(
    ("env_id", "spec"),
    [
        *((BIDDING, spec) for spec in ("pacing", "budget-split", "parity-pacing,criterion=equal-opportunity")),
        *((DELIVERY, spec) for spec in ("parity-multiplier", "variance-reduction,batch_size=20,noise=1")),
    ],
)
def test_compiled_and_stepped_runs_agree(env_id, spec):
    env = gym.make(env_id, scenario="both", sizes=400, actions="bid" if env_id == BIDDING else "multiplier")
    assert play(make_agent(spec), env, 3) == play(make_agent(spec), gym.Wrapper(env), 3)


def test_stepped_bidder_converts_to_normalized_actions_or_refuses():
    env = gym.make(BIDDING, scenario="both", sizes=400)
    assert play(make_agent("pacing"), gym.Wrapper(env)) == pytest.approx(play(make_agent("pacing"), env))
    with pytest.raises(InputError, match='actions="bid"'):
        play(make_agent("truthful,shading=5"), gym.Wrapper(env))


def test_either_seat_and_either_path_play_the_same_game(small_market):
    options = {"market": small_market.replace(sizes=100, budget=20), "payer": "platform"}
    runs = [
        play(make_agent("parity-pacing"), gym.make(BIDDING, platform="parity-multiplier", **options)),
        play(make_agent("parity-multiplier"), gym.make(DELIVERY, bidder="parity-pacing", **options)),
        play(
            make_agent("parity-multiplier"),
            gym.make(DELIVERY, bidder=SteppedParityPacing, actions="multiplier", **options),
        ),
    ]
    assert len({tuple(scores[name] for name in SHARED_SCORES) for scores in runs}) == 1


def test_user_agent_takes_the_other_seat_with_its_own_access(small_market):
    scores = play(make_agent("truthful"), gym.make(BIDDING, market=small_market, platform=DoublingPlatform))
    expected = play(make_agent("truthful,shading=2"), gym.make(BIDDING, market=small_market))
    assert scores == expected
    envs = gym.make_vec(BIDDING, 2, market=small_market, platform=DoublingPlatform)
    envs.reset(seed=0)
    assert envs.step(np.zeros((2, 1), np.float32))[0] in envs.observation_space


def test_model_takes_either_seat_with_its_wrapper(small_market):
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.PPO("MlpPolicy", RunningTotals(gym.make(BIDDING, market=small_market)), seed=0)
    bidder = make_agent(model, deterministic=True)
    own_seat = play(bidder, gym.make(BIDDING, market=small_market))
    other_seat = play(make_agent("no-adjustment"), gym.make(DELIVERY, market=small_market, bidder=bidder))
    assert [other_seat[name] for name in SHARED_SCORES] == [own_seat[name] for name in SHARED_SCORES]
    assert own_seat["impressions"] > 0


@pytest.mark.parametrize("platform", ["no-adjustment", DoublingPlatform])
def test_copied_env_is_identical_and_independent(small_market, platform):
    env = gym.make(BIDDING, market=small_market, platform=platform)
    env.reset(seed=1)
    env.step(0.0)
    duplicates = copy.deepcopy(env), pickle.loads(pickle.dumps(env))
    expected = [env.step(-0.2) for _ in range(10)]
    for duplicate in duplicates:
        assert_same([duplicate.step(-0.2) for _ in range(10)], expected)


@pytest.mark.parametrize("max_episode_steps", [None, 6])
def test_vector_env_with_a_python_opponent_can_be_pickled(small_market, max_episode_steps):
    options = {"market": small_market, "platform": DoublingPlatform, "max_episode_steps": max_episode_steps}
    envs, actions = gym.make_vec(BIDDING, 2, **options), np.full((2, 1), -0.2, np.float32)
    envs.reset(seed=1)
    envs.step(actions)
    duplicate = pickle.loads(pickle.dumps(envs))
    assert_same([duplicate.step(actions) for _ in range(40)], [envs.step(actions) for _ in range(40)])


def test_only_the_platform_learns_the_bids(small_market):
    env = gym.make(DELIVERY, market=small_market.replace(budget=100), bidder="truthful")
    observation, _ = env.reset(seed=0)
    for _ in range(20):
        value, (observation, *_, info) = observation[0], env.step(0.0)
        assert (info["bid"], info["won"]) == (value, value > info["rival_bid"])
    env = gym.make(BIDDING, market=small_market)
    env.reset(seed=0)
    assert env.step(0.0)[4].keys() == {"group", "won", "payment", "price"}


def test_observation_reports_budget_audience_and_price(small_market):
    env = gym.make(BIDDING, market=small_market, actions="bid")
    observation, _ = env.reset(seed=0)
    spend = 0.0
    for time in range(1, 31):
        previous, (observation, reward, terminated, _, info) = observation, env.step(1.0)
        spend += info["payment"]
        assert observation in env.observation_space
        assert observation[1:4] == pytest.approx([1 - spend / 4, 1 - time / 30, info["price"]])
        assert reward == pytest.approx(info["won"] * previous[0] - info["payment"])
        assert (previous[4:].argmax(), terminated) == (info["group"], time == 30)


@pytest.mark.parametrize("platform", ["no-adjustment", DoublingPlatform])
@pytest.mark.parametrize(
    ("actions", "action"), [("bid", -0.1), ("bid", math.nan), ("bid", math.inf), ("normalized", 2)]
)
def test_invalid_bid_is_rejected_and_changes_nothing(small_market, platform, actions, action):
    env = gym.make(BIDDING, market=small_market, actions=actions, platform=platform)
    env.reset(seed=0)
    with pytest.raises(InputError, match=rf"The action must be one .*bid.*; got {action}"):
        env.step(action)
    assert env.time == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"platform": "pacing"}, "must have 'delivery' in its markets"),
        ({"price_ratio": 2, "rivals": []}, "cannot be given with market or rivals"),
        ({"price_ratio": 0}, "price_ratio"),
        ({"payer": "user"}, "Unknown payer"),
        ({"actions": "multiplier"}, "Unknown actions"),
        ({"budgt": 3}, "Did you mean 'budget'"),
        ({"market": "market.json"}, "AuctionMarket.load"),
    ],
)
def test_make_rejects_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        gym.make(BIDDING, **arguments)


@pytest.mark.parametrize("env_id", IDS)
def test_wrappers_read_the_auctions_totals(small_market, env_id):
    env = GroupRewards(gym.make(env_id, market=small_market))
    env.reset(seed=0)
    rewards = np.sum([env.step(0.0)[1] for _ in range(30)], axis=0)
    assert rewards == pytest.approx([env.unwrapped.scores()[f"reward.{group}"] for group in small_market.groups])
    env = RunningTotals(FairnessReward(gym.make(env_id, market=small_market)))
    env.reset(seed=0)
    steps = [env.step(0.0) for _ in range(30)]
    assert all(step[0] in env.observation_space for step in steps)
    assert sum(step[1] for step in steps) < rewards.sum()
