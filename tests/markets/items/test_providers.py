import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs import ContextualMarket, FeaturingMarket, InputError, make_agent, play
from fairenvs.markets.contextual.proxy_markets import generate_contextual_market
from fairenvs.markets.items.generated import generate_market
from fairenvs.markets.items.yahoo import YAHOO

FEATURING, CONTEXTUAL = "YahooFeaturing-v0", "ContextualFeaturing-v0"
CTR = [[0.4, 0.2, 0.1, 0.0], [0.0, 0.2, 0.5, 0.0]]
MARKET = FeaturingMarket(CTR, [0.75, 0.25], items=list("abcd"))  # the mean CTRs are 0.3, 0.2, 0.2 and 0


def compute_reference_scores(exposure, merit):
    has_merit = merit > 0
    merit_shares = merit[has_merit] / merit.sum()
    ratios = exposure[has_merit] / exposure.sum() / merit_shares
    gini = merit_shares @ abs(ratios[:, None] - ratios) @ merit_shares / 2
    return pytest.approx([ratios.min(), gini], abs=1e-12)


def get_exposure_scores(scores):
    return [scores["minimum_exposure_ratio"], scores["exposure_gini"]]


@pytest.mark.parametrize("merit", ["ctr", "items"])
@pytest.mark.parametrize("providers", [None, 1, 5])
@pytest.mark.parametrize("weights", [None, (1,), (0.5, 1, 0.25)])
def test_scores_equal_their_definitions(weights, providers, merit):
    arguments = {"providers": providers, "merit": merit, "horizon": 400, "score_last": 0.5}
    if weights:
        env = gym.make(CONTEXTUAL, position_weights=weights, actions="slate", **arguments)
    else:
        env = gym.make(FEATURING, **arguments)
    env.reset(seed=0)
    slates = np.random.default_rng(0).random((400, 26)).argsort()[:, : len(weights or (1,))]
    for slate in slates:
        info = env.step(slate if weights else int(slate[0]))[4]
    indices = np.arange(26) % (providers or 26)
    exposure = np.bincount(indices[slates[200:]].ravel(), np.tile(weights or 1, 200), indices.max() + 1)
    merits = np.bincount(indices, YAHOO.shares @ YAHOO.ctr if merit == "ctr" else None)
    assert get_exposure_scores(info["scores"]) == compute_reference_scores(exposure, merits)
    assert env.task.item_providers == tuple(indices)
    assert info["scores"].get("exposure_share.provider 1") == (
        providers and pytest.approx(exposure[0] / exposure.sum())
    )


@pytest.mark.parametrize(
    ("env_id", "arguments"),
    [(FEATURING, {}), (FEATURING, {"lifetime": 40}), (CONTEXTUAL, {"position_weights": (1, 0.5)})],
)
def test_vector_env_has_the_scores_of_single_envs(env_id, arguments):
    all_scores = []
    for mode in ("vector_entry_point", "sync"):
        envs = gym.make_vec(env_id, 3, mode, providers=4, horizon=200, score_last=0.5, **arguments)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(200):
            infos = envs.step(envs.action_space.sample())[4]
        all_scores.append(get_exposure_scores(infos["scores"]))
    np.testing.assert_allclose(*all_scores, atol=1e-12)


@pytest.mark.parametrize("providers", [None, 5])
@pytest.mark.parametrize(("step_count", "first_counted_step"), [(150, 0), (200, 200), (300, 200), (400, 200)])
def test_item_counts_cover_the_scored_window(providers, step_count, first_counted_step):
    arguments = {"providers": providers, "horizon": 400, "score_last": 0.5}
    env, envs = gym.make(FEATURING, **arguments), gym.make_vec(FEATURING, 1, **arguments)
    env.reset(seed=0)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(26, size=(step_count, 1))
    for action in actions:
        env.step(action[0])
        envs.step(action)
    expected = np.bincount(actions[first_counted_step:, 0], minlength=26).tolist()
    assert env.statistics.item_counts.tolist() == envs.get_statistics(0).item_counts.tolist() == expected


def test_vector_env_keeps_no_history_of_many_providers():
    market = generate_market(0, items=2000)
    envs, env = gym.make_vec(FEATURING, 2, market=market), gym.make(FEATURING, market=market)
    assert (envs.config.checkpoints.tolist(), len(env.checkpoints)) == ([450_000, 500_000], 50)


@pytest.mark.parametrize(("step_count", "first_scored_step"), [(333, 0), (1000, 700)])
def test_merit_under_turnover_is_the_mean_over_the_scored_steps(step_count, first_scored_step):
    env = gym.make(FEATURING, providers=5, lifetime=120, horizon=1000, score_last=0.3)
    env.reset(seed=1)
    indices, actions, merits = np.arange(26) % 5, np.random.default_rng(0).integers(26, size=step_count), []
    for action in actions:
        merits.append(np.bincount(indices, (YAHOO.shares @ YAHOO.ctr)[env.state.market.articles]))
        env.step(action)
    exposure = np.bincount(indices[actions[first_scored_step:]])
    assert get_exposure_scores(env.scores()) == compute_reference_scores(
        exposure, np.sum(merits[first_scored_step:], 0)
    )


def test_provider_without_merit_has_a_share_but_no_ratio():
    env = gym.make(FEATURING, market=MARKET, providers=["x", "y", "y", "z"], horizon=4, score_last=1)
    env.reset(seed=0)
    for item in range(4):
        env.step(item)
    scores = env.scores()
    assert (scores["exposure_share.z"], scores["exposure_ratio.z"]) == (0.25, None)
    assert scores["minimum_exposure_ratio"] == pytest.approx(0.25 / (3 / 7))


def test_scores_are_undefined_without_merit():
    env = gym.make(FEATURING, market=FeaturingMarket([[0, 0]], [1]), horizon=10)
    assert get_exposure_scores(play(make_agent("uniform"), env)) == [None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"providers": ["x", "y"]}, "providers has 2 names, but the market has 4 items"),
        ({"providers": 0}, "from 1 to 4"),
        ({"providers": True}, "from 1 to 4"),
        ({"providers": "xyzw"}, "a list with the provider of each item"),
        ({"providers": ["x", None, "y", "y"]}, "no valid name for the item 'b'"),
        ({"providers": {"a": "x", "e": "y"}}, "Unknown item in providers: 'e'"),
        ({"merit": "clicks"}, "Choose from: ctr, items"),
    ],
)
@pytest.mark.parametrize("env_id", [FEATURING, CONTEXTUAL])
def test_invalid_providers_are_rejected(env_id, arguments, message):
    with pytest.raises(InputError, match=message):
        gym.make(env_id, market=MARKET, **arguments)


def test_labelled_providers_are_read_by_item_name():
    market = MARKET.with_providers(pd.Series([7, 7, 8, 9], list("dcba")))
    assert market.providers == ("9", "8", "7", "7")
    assert MARKET.providers is None


@pytest.mark.parametrize("market", [MARKET, ContextualMarket(CTR, ["a", "b"], [[0], [1]])])
def test_market_file_keeps_providers_and_merit(market, tmp_path):
    market = market.with_providers(["x", "y", "x", "z"], "items")
    market.save(path := tmp_path / "market.json")
    assert json.loads(path.read_text())["format"] == {"featuring": 3, "contextual": 2}[market.kind]
    assert type(market).load(path) == market != market.with_providers(2)
    assert gym.make(CONTEXTUAL, market=path).market.provider_table.merit_shares.tolist() == [0.5, 0.25, 0.25]


@pytest.mark.parametrize("kind", ["featuring", "contextual"])
def test_results_have_exposure_by_seed_and_curves(kind, tmp_path):
    suite = {"markets": [{"kind": kind, "providers": 2, "horizon": 1000, "score_last": 1}]}
    fairenvs.run(suite, "uniform", seeds=2, jobs=1, out=tmp_path)
    results = fairenvs.load_results(tmp_path)
    shares = results.runs[["exposure_share.provider 1", "exposure_share.provider 2"]]
    assert shares.sum(axis=1).tolist() == pytest.approx([1, 1])
    assert shares.iloc[0, 0] != shares.iloc[1, 0]
    final = results.curves[results.curves["visitors"] == 1000]
    for name in ("minimum_exposure_ratio", "exposure_gini"):
        assert final[name].tolist() == pytest.approx(results.runs[name].tolist())


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        (FEATURING, generate_market(0, 7)),
        ("UserRetention-v0", generate_market(0, 7)),
        (CONTEXTUAL, generate_contextual_market(seed=7)),
    ],
)
def test_market_seed_selects_a_generated_market(env_id, expected):
    assert gym.make(env_id, market="generated", market_seed=7).market == expected
    assert gym.make_vec(env_id, 2, market="generated", market_seed=7).market == expected
    with pytest.raises(InputError, match='market_seed needs market="generated"'):
        gym.make(env_id, market_seed=7)
    with pytest.raises(InputError, match=r"Did you mean 'yahoo'\? Choose from: .*generated"):
        gym.make(env_id, market="yaho")
