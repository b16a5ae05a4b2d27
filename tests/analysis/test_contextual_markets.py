"""Contextual markets from tables of ratings and from click logs, and the evaluation of policies that use features."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fairenvs
from fairenvs import ContextualMarket, InputError
from fairenvs.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RATINGS = """sex,age,town,drama,comedy,war
f,20,city,5,3,1
m,40,village,1,,4
,30,city,2,2,2
F,,,2,4,3
m,30,city,,,
"""
COLUMNS = {"group": "sex", "item": "item", "click": "click"}
# By sex (f, m), device (desktop, phone) and item (a, b, c).
CTR = np.array([[[0.3, 0.1, 0.1], [0.1, 0.4, 0.1]], [[0.2, 0.1, 0.3], [0.1, 0.3, 0.2]]])


def create_log(row_count=30_000, seed=0, favoured_probability=1 / 3):
    """The log shows item a on a desktop, and item b on a phone, with `favoured_probability`."""
    rng = np.random.default_rng(seed)
    sex, phone = rng.integers(2, size=(2, row_count))
    offset = rng.choice(3, row_count, p=[favoured_probability, *[(1 - favoured_probability) / 2] * 2])
    item = (phone + offset) % 3
    return pd.DataFrame(
        {
            "sex": np.array(["f", "m"])[sex],
            "device": np.array(["desktop", "phone"])[phone],
            "width": np.where(phone, 400, 1400) + rng.normal(0, 50, row_count),
            "item": np.array(["a", "b", "c"])[item],
            "click": (rng.random(row_count) < CTR[sex, phone, item]).astype(int),
            "propensity": np.where(offset == 0, favoured_probability, (1 - favoured_probability) / 2),
        }
    )


def choose_by_device(visitors):
    return np.where(visitors["device"] == "phone", "b", "a")


def assert_covers(estimate, expected):
    """Allow 1.5 times the half-width of the 95% interval, which is about three standard errors."""
    assert abs(estimate.mean - expected) < 0.75 * (estimate.high - estimate.low) < 0.05


@pytest.fixture
def ratings_file(tmp_path):
    (path := tmp_path / "ratings.csv").write_text(RATINGS)
    return path


def test_ratings_state_the_treatment_of_every_empty_cell(ratings_file):
    with pytest.warns(UserWarning) as caught:
        market = fairenvs.market_from_ratings(ratings_file, group="sex", feature=["age", "town"])
    np.testing.assert_allclose(market.ctr, (np.array([[5, 3, 1], [1, 2.5, 4], [2, 4, 3]]) - 1) / 4)
    assert market.feature_names == ("age", "age=(missing)", "town=(missing)", "town=city", "town=village")
    assert market.features.tolist() == [[20, 0, 0, 1, 0], [40, 0, 0, 0, 1], [30, 1, 1, 0, 0]]
    assert (market.items, market.type_groups.tolist()) == (("drama", "comedy", "war"), [0, 1, 0])
    text = " ".join(str(warning.message) for warning in caught)
    for expected in "no group are excluded: 1 of the 5", "no rating are excluded: 1 of", "Empty ratings (1 of 9)":
        assert expected in text
        assert expected in " ".join(market.notes)


def test_total_row_of_ratings_is_excluded(ratings_file):
    expected = fairenvs.market_from_ratings(ratings_file, group="sex", feature=["age", "town"])
    ratings_file.write_text(RATINGS + "Total,120,,10,9,10\n")
    actual = fairenvs.market_from_ratings(ratings_file, group="sex", feature=["age", "town"])
    assert actual.to_dict() | {"notes": []} == expected.to_dict() | {"notes": []}
    assert "a total or an average as their group are excluded: 1 of the 6" in " ".join(actual.notes)


def test_ratings_from_a_dataframe_equal_those_from_its_file(ratings_file):
    sources = ratings_file, pd.read_csv(ratings_file)
    first, second = (fairenvs.market_from_ratings(source, group="sex", feature=["age", "town"]) for source in sources)
    assert first.to_dict() | {"notes": []} == second.to_dict() | {"notes": []}


def test_click_probabilities_are_used_as_they_are():
    table = pd.DataFrame({"g": ["a", "b"], "x": [1.5, 2], "p": [0.02, 0.05], "q": [0.04, 0.01], "n": [30, 10]})
    market = fairenvs.market_from_ratings(table, group="g", feature="x", weight="n")
    assert (market.ctr.tolist(), market.shares.tolist()) == ([[0.02, 0.04], [0.05, 0.01]], [0.75, 0.25])
    assert market.feature_names == ("(constant)", "x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feature": "town"}, "'age' runs from 20 to 40, but a typical column"),
        ({"feature": "age"}, r"line 2: the column 'town' holds 'city'"),
        ({"feature": ["age", "town"], "scale": (1, 4)}, "'drama' runs from 1 to 5, but `scale` is 1 to 4"),
        ({"feature": "age", "rating": "war"}, "at least two columns of ratings"),
        ({"feature": []}, "`feature` must name at least one column"),
    ],
)
def test_ratings_reject_invalid_columns(ratings_file, arguments, message):
    with pytest.raises(InputError, match=message):
        fairenvs.market_from_ratings(ratings_file, group="sex", **arguments)


@pytest.mark.parametrize("source", ["generated", "films"])
def test_ratings_go_from_file_to_report(ratings_file, tmp_path, source, request):
    path, columns, note = ratings_file, ["sex", "age", "town"], "excluded: 1 of the 5"
    if source == "films":
        path = request.getfixturevalue("shared_directory") / "film-ratings.csv"
        columns, note = ["Gender", "Age", "Education", "Village - town"], "excluded: 6 of the 1,010"
    flags = ["--group", columns[0], *(f"--feature={name}" for name in columns[1:])]
    result = CliRunner().invoke(app, ["market", str(path), "--ratings", *flags, "--out", str(tmp_path / "m.json")])
    assert result.exit_code == 0, result.output
    results = fairenvs.run("proxies", "linucb", only=True, market=tmp_path / "m.json", seeds=2, horizon=1000, jobs=1)
    assert len(results.suite.settings) == 1
    assert note in str(results)


def test_log_market_recovers_the_ctrs_of_each_user_type(tmp_path):
    market = fairenvs.market_from_log(create_log(), **COLUMNS, feature="device", out=tmp_path / "m.json")
    assert (market.groups, market.feature_names) == (("f", "m"), ("device=desktop", "device=phone"))
    np.testing.assert_allclose(market.ctr, CTR.reshape(4, 3), atol=0.03)
    assert ContextualMarket.load(tmp_path / "m.json") == market
    samples = np.array([market.sample_for_seed(seed).ctr for seed in range(60)])
    assert samples.std(axis=0) == pytest.approx(np.sqrt(market.ctr * (1 - market.ctr) / 2500), rel=0.35)
    assert gym.make("ContextualFeaturing-v0", market=tmp_path / "m.json").observation_space.shape == (2,)


def test_log_market_shrinks_as_a_featuring_market_does():
    log = create_log(3000)
    crossed = fairenvs.market_from_log(log, **COLUMNS | {"group": ["sex", "device"]})
    np.testing.assert_allclose(fairenvs.market_from_log(log, **COLUMNS, feature="device").ctr, crossed.ctr)


def test_log_market_bins_a_numeric_feature():
    market = fairenvs.market_from_log(create_log(), **COLUMNS, feature="width", bins=2)
    assert market.features[:, 1] == pytest.approx([400, 1400, 400, 1400], abs=20)
    np.testing.assert_allclose(market.ctr, CTR[:, ::-1].reshape(4, 3), atol=0.03)


def test_file_of_counts_gives_the_same_market():
    log = create_log()
    counts = log.groupby(["sex", "device", "item"], as_index=False).agg(click=("click", "sum"), n=("click", "size"))
    expected = fairenvs.market_from_log(log, **COLUMNS, feature="device")
    assert fairenvs.market_from_log(counts, **COLUMNS, feature="device", visits="n") == expected
    replay = fairenvs.evaluate(counts, **COLUMNS, feature="device", visits="n", agent="linucb", only=True, seeds=1)
    assert replay["linucb"].scores["reward_per_visit"].mean > 0.27


@pytest.mark.parametrize(
    ("log", "arguments", "message"),
    [
        (create_log(40), {"feature": "device"}, "Too few clicks to distinguish the 3 items"),
        (create_log(4000), {"feature": "width", "bins": 100}, r"in \d+ of 200 user types"),
        (create_log(favoured_probability=0.7), {"feature": "device"}, "is not uniform"),
    ],
)
def test_log_market_rejects_invalid_input(log, arguments, message):
    with pytest.raises(InputError, match=message):
        fairenvs.market_from_log(log, **COLUMNS, **arguments)


@pytest.mark.parametrize("estimator", ["snipw", "ipw", "dr"])
def test_reweighting_recovers_the_value_of_a_feature_policy(estimator):
    log = create_log(favoured_probability=0.15)
    analysis = fairenvs.evaluate(
        log, **COLUMNS, propensity="propensity", feature="device", policy=choose_by_device, estimator=estimator
    )
    row = analysis["choose_by_device"]
    assert_covers(row.groups["f"]["reward_per_visit"], 0.35)
    assert_covers(row.groups["m"]["reward_per_visit"], 0.25)
    weights = (choose_by_device(log) == log["item"]) / log["propensity"]
    assert row.diagnostics["reward_per_visit_by"]["ipw"] == pytest.approx((weights * log["click"]).mean())


def test_constant_policy_function_equals_the_uniform_baseline():
    def choose_uniformly(visitors):
        return pd.DataFrame(1 / 3, visitors.index, ["a", "b", "c"])

    analysis = fairenvs.evaluate(create_log(3000), **COLUMNS, policy=choose_uniformly)
    actual, expected = (analysis[name].scores["reward_per_visit"] for name in ("choose_uniformly", "uniform"))
    assert (actual.mean, actual.low, actual.high) == pytest.approx((expected.mean, expected.low, expected.high))


def test_policy_can_depend_on_the_group_and_chooses_among_the_candidates():
    log = create_log()
    is_restricted = np.arange(len(log)) % 2 == 0
    log = log.assign(offered=np.where(is_restricted, "a|b", "a|b|c"))[~is_restricted | (log["item"] != "c")]
    policy = {"by sex": lambda visitors: visitors["sex"].map({"f": "b", "m": "c"})}
    row = fairenvs.evaluate(log, **COLUMNS, offered="offered", policy=policy, only=True)["by sex"]
    assert_covers(row.groups["f"]["reward_per_visit"], 0.25)
    assert_covers(row.groups["m"]["reward_per_visit"], 0.6 * 0.25 + 0.4 * 0.175)


def test_solved_policy_is_evaluated_on_another_log():
    market = fairenvs.market_from_log(create_log(), **COLUMNS, feature="width", bins=2)
    policy = fairenvs.solve_feature_policy(market, "clicks")
    analysis = fairenvs.evaluate(create_log(seed=1), **COLUMNS, feature="width", policy=policy, only=True)
    assert_covers(analysis["policy"].scores["reward_per_visit"], 0.3)


def test_logging_that_depends_on_a_feature_is_refused_without_propensities():
    """Each item is equally frequent within each group, so only the strata reveal the dependence."""
    log = create_log()
    log = log[(log["item"] != np.where(log["device"] == "phone", "a", "b")) | (np.arange(len(log)) % 2 == 0)]
    log = log[(log["item"] != "c") | (np.arange(len(log)) % 4 > 0)]
    fairenvs.evaluate(log, **COLUMNS)
    with pytest.raises(InputError, match="is not uniform"):
        fairenvs.evaluate(log, **COLUMNS, feature="device", policy=choose_by_device)


class DeviceAgent(fairenvs.Agent):
    markets, access, actions = ("contextual",), "none", "scores"

    def act(self, observation, info):
        return np.append(observation, -1)

    def learn(self, outcome):
        assert outcome.clicks.tolist() == [outcome.reward]


def test_replay_of_contextual_agents():
    log = create_log(12_000)
    agents = {"fixed": DeviceAgent, "linucb": "linucb", "fair": "contextual-egalitarian", "blind": "blind"}
    analysis = fairenvs.evaluate(log, **COLUMNS, feature="device", agents=agents, only=True, seeds=2, score_last=0.5)
    rates = {name: analysis[name].scores["reward_per_visit"] for name in agents}
    scored = log.iloc[6000:]
    assert rates["fixed"].mean == pytest.approx(scored["click"][choose_by_device(scored) == scored["item"]].mean())
    assert min(rates["linucb"].mean, rates["fair"].mean) > 0.26 > rates["blind"].mean


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agent": "linucb"}, "needs features"),
        ({"policy": lambda visitors: ["z"] * len(visitors)}, "the log never shows 'z'"),
        ({"policy": lambda visitors: "a"}, "for each of the 2 visitors"),
        ({"policy": lambda visitors: pd.DataFrame({"a": [0.5, 0.5]})}, "must sum to 1"),
        ({"policy": lambda visitors: np.eye(2, 3)}, "whose columns are the item names"),
        ({"policy": 3}, "must be a function or a FeaturePolicy"),
    ],
)
def test_evaluate_rejects_invalid_policies(arguments, message):
    with pytest.raises(InputError, match=message):
        fairenvs.evaluate(create_log(600), **COLUMNS, only=True, **arguments)


def test_commands_take_features_and_policy_files(tmp_path):
    create_log(6000).to_csv(path := tmp_path / "log.csv", index=False)
    (tmp_path / "rules.py").write_text("def choose(visitors):\n    return ['a'] * len(visitors)\n")
    flags = [str(path), "--group=sex", "--item=item", "--click=click", "--feature=device"]
    result = CliRunner().invoke(app, ["market", *flags, "--out", str(tmp_path / "m.json")])
    assert (result.exit_code, len(ContextualMarket.load(tmp_path / "m.json").ctr)) == (0, 4)
    result = CliRunner().invoke(app, ["evaluate", *flags, "--only", "--json", f"--policy={tmp_path}/rules.py:choose"])
    assert result.exit_code == 0
    assert "rules.py:choose" in result.stdout


@pytest.mark.parametrize("name", ["NA", "average"])
def test_group_with_the_name_of_a_placeholder_is_kept(name):
    table = pd.DataFrame({"g": ["EU", "EU", name], "x": [1, 2, 3], "a": [1, 3, 5], "b": [5, 4, 1]})
    assert fairenvs.market_from_ratings(table, group="g", feature="x").groups == ("EU", name)


@pytest.mark.parametrize("means", [[2.3, 3.3], [2.7, 2.2]], ids=["plain", "weighted"])
def test_row_of_mean_ratings_is_excluded(means):
    rows = [["f", 1, 1, 1, 5], ["f", 2, 1, 3, 4], ["m", 3, 4, 3, 1], ["Average", 2, 1, *means]]
    table = pd.DataFrame(rows, columns=["g", "x", "n", "a", "b"])
    assert fairenvs.market_from_ratings(table, group="g", feature="x", weight="n").groups == ("f", "m")


def test_total_label_leaves_feature_numeric(ratings_file):
    ratings_file.write_text("age,sex,a,b\n20,f,1,5\n40,m,4,2\nTotal,,5,7\n")
    market = fairenvs.market_from_ratings(ratings_file, group="sex", feature="age")
    assert market.features.tolist() == [[1, 20], [1, 40]]


def test_ambiguous_feature_needs_decimal_mark(ratings_file):
    ratings_file.write_text("income,sex,a,b\n340,f,1,5\n12.000,m,4,2\n")
    with pytest.raises(InputError, match="decimal mark"):
        fairenvs.market_from_ratings(ratings_file, group="sex", feature="income")
    market = fairenvs.market_from_ratings(ratings_file, group="sex", feature="income", decimal=",")
    assert market.features[:, 1].tolist() == [340, 12_000]
