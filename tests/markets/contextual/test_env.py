import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import fairenvs
from fairenvs import ContextualMarket, InputError
from fairenvs.markets.items.metrics import compute_group_leakage
from fairenvs.markets.items.yahoo import YAHOO
from tests.env_support import assert_equals_sync_vector_env, assert_same

ENV_ID = "ContextualFeaturing-v0"
SLATE = (1, 0.5, 0.25)
TWO_TYPES = ContextualMarket([[0.8, 0.4, 0.2, 0.1], [0.1, 0.6, 0.2, 0.9]], ["a", "b"], [[5, 0], [5, -2]], [3, 1])


@pytest.mark.parametrize(
    "arguments", [{}, {"position_weights": SLATE}, {"market": "generated", "access": "full"}, {"market": TWO_TYPES}]
)
def test_env_checkers_are_silent(arguments):
    sb3_checker = pytest.importorskip("stable_baselines3.common.env_checker")
    with warnings.catch_warnings(action="error"):
        check_env(gym.make(ENV_ID, horizon=50, **arguments))
        sb3_checker.check_env(gym.make(ENV_ID, horizon=50, **arguments))


@pytest.mark.parametrize("position_weights", [(1,), SLATE])
@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_vector_env_equals_sync_vector_env(position_weights, mode):
    arguments = {"position_weights": position_weights, "horizon": 17, "access": "full", "score_last": 0.8}
    native = gym.make_vec(ENV_ID, 3, autoreset_mode=mode, **arguments)
    sync = gym.make_vec(ENV_ID, 3, "sync", {"autoreset_mode": mode}, **arguments)
    assert_equals_sync_vector_env(native, sync)


def test_slate_scores_match_closed_form():
    env = gym.make(ENV_ID, market=TWO_TYPES, position_weights=(0.5, 1), actions="slate", horizon=20_000, score_last=1)
    env.reset(seed=0)
    infos = [env.step([1, 0])[4] for _ in range(20_000)]
    clicks = np.array([info["clicks"] for info in infos if info["group"] == 0])
    assert len(clicks) == pytest.approx(15_000, abs=250)
    assert clicks.mean(axis=0) == pytest.approx([0.2, 0.8], abs=0.015)
    assert abs(np.corrcoef(clicks.T)[0, 1]) < 0.035
    scores = infos[-1]["scores"]
    assert [scores["utility.a"], scores["utility.b"]] == pytest.approx([1, (0.4 - 0.2) / (1.2 - 0.2)])
    assert (scores["group_leakage"], scores["reward.a"]) == (0, clicks.sum())
    assert scores["avoidable_regret_egalitarian"] == pytest.approx(0.8)
    assert scores["regret"] == pytest.approx(0.8 * scores["visits.b"])


def test_highest_score_gets_the_position_with_the_highest_weight():
    env = gym.make(ENV_ID, market=TWO_TYPES, position_weights=(0.5, 1, 0.25))
    env.reset(seed=0)
    assert env.step([0.1, -1, 7, 0.3])[4]["slate"].tolist() == [3, 2, 0]
    assert env.step(np.zeros(4, np.float32))[4]["slate"].tolist() == [1, 0, 2]
    assert env.step(env.task.encode_slate([2, 1, 3]))[4]["slate"].tolist() == [2, 1, 3]


def test_group_leakage_is_the_largest_total_variation_distance():
    impressions = np.array([[[6, 2, 0], [1, 1, 0], [0, 3, 1]], [[1, 0, 0], [0, 0, 0], [0, 1, 0]]], float)
    np.testing.assert_array_equal(compute_group_leakage(impressions), [0.75, np.nan])


@pytest.mark.parametrize(("access", "is_identical"), [("feedback", True), ("none", True), ("full", False)])
def test_observation_depends_on_group_only_through_features(access, is_identical):
    """Reassigning the groups and the CTRs of the user types must leave every observation unchanged."""
    rng = np.random.default_rng(0)
    features, episodes = rng.normal(size=(6, 2)), []
    for groups in "aaabbb", "ababab":
        env = gym.make(ENV_ID, market=ContextualMarket(rng.random((6, 3)), list(groups), features), access=access)
        episodes.append([env.reset(seed=1)[0], *(env.step(step % 3)[0] for step in range(200))])
        assert ("group" in env.step(0)[4]) == (access != "none")
    assert np.array_equal(*episodes) == is_identical
    assert np.isin(np.array(episodes)[..., :2], features.astype(np.float32)).all()


def test_copied_env_continues_identically():
    env = gym.make(ENV_ID, position_weights=SLATE)
    env.reset(seed=3)
    env.step(action := env.action_space.sample())
    duplicate = copy.deepcopy(env)
    assert_same([duplicate.step(action) for _ in range(30)], [env.step(action) for _ in range(30)])


@pytest.mark.parametrize("market", [YAHOO, TWO_TYPES])
def test_env_loads_either_kind_of_market_file(tmp_path, market):
    market.save(path := tmp_path / "market.json")
    assert gym.make(ENV_ID, market=path).market == gym.make(ENV_ID, market=market).market


@pytest.mark.parametrize(
    ("actions", "action", "message"),
    [
        ("slate", [3, 3, 5], "no item repeated"),
        ("slate", [3, 26, 5], "integers from 0 to 25"),
        ("slate", [3, 4], "a slate of 3"),
        ("scores", [3, 3, 5], "actions='slate' takes distinct item indices"),
        ("scores", [np.nan] * 26, "26 finite scores"),
    ],
)
def test_step_rejects_invalid_action(actions, action, message):
    env = gym.make(ENV_ID, position_weights=SLATE, actions=actions)
    env.reset(seed=0)
    with pytest.raises(InputError, match=message):
        env.step(action)
    assert env.time == 0


def test_vector_step_rejects_repeated_item():
    env = gym.make_vec(ENV_ID, 2, position_weights=SLATE, actions="slate")
    env.reset(seed=0)
    with pytest.raises(InputError, match=r"no item repeated; sub-environment 1"):
        env.step([[0, 1, 2], [4, 1, 4]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"market": TWO_TYPES, "position_weights": [1] * 5}, "5 positions, but the market has only 4 items"),
        ({"position_weights": (1, 0)}, r"position_weights\[1\] must be a finite number, above 0"),
        ({"position_weights": SLATE, "actions": "item"}, "needs one position"),
        ({"proxy_strength": 1.5}, "proxy_strength must be"),
        ({"market": TWO_TYPES, "proxy_strength": 0.3}, "has its own features"),
        ({"market": 3}, "market must be a ContextualMarket"),
    ],
)
def test_env_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        gym.make(ENV_ID, **arguments)


def test_featuring_agent_plays_one_position_only():
    env = gym.make(ENV_ID, proxy_strength=0, access="full", horizon=100_000)
    assert fairenvs.play(fairenvs.make_agent("oracle"), env)["utility.minority"] > 0.8
    with pytest.raises(InputError, match="A featuring agent selects one item"):
        fairenvs.play(fairenvs.make_agent("blind"), gym.make(ENV_ID, position_weights=SLATE))


@pytest.mark.parametrize("position_weights", [(1,), SLATE])
def test_ppo_learns_to_use_the_features(position_weights):
    ppo = pytest.importorskip("stable_baselines3").PPO
    market = ContextualMarket([[0.9, 0.1, 0.1, 0.1], [0.1, 0.1, 0.1, 0.9]], ["a", "b"], [[1], [-1]])
    env = gym.make(ENV_ID, market=market, position_weights=position_weights)
    model = ppo("MlpPolicy", env, 3e-3, n_steps=256, batch_size=256, gamma=0, seed=0, device="cpu").learn(1536)
    actions = model.predict(np.array([[1], [-1]], np.float32), deterministic=True)[0]
    assert (actions if actions.ndim == 1 else actions.argmax(axis=1)).tolist() == [0, 3]
