"""Saved mixtures on their own log, numeric rewards, comparisons as clicks, and trials with fixed arms."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fairenvs
from fairenvs import InputError
from fairenvs.cli import app
from fairenvs.markets.featuring.principle_costs import estimate_costs

COLUMNS = {"group": "group", "item": "item"}
ARMS = ["control", "short, plain", "long"]


class FirstItem(fairenvs.Agent):
    def act(self, observation, info):
        return 0


def sample_trial(row_count=9000, shares=(1 / 3,) * 3):
    rng = np.random.default_rng(0)
    arm = rng.choice(3, row_count, p=shares)
    spend = (rng.random(row_count) < np.array([0.1, 0.2, 0.3])[arm]) * rng.lognormal(3, 0.5, row_count).round(2)
    return pd.DataFrame({"group": rng.choice(["x", "y"], row_count), "item": np.array(ARMS)[arm], "spend": spend})


def get_rate(analysis, agent):
    return analysis[agent].scores["reward_per_visit"]


def save_utilitarian_mixture(log, directory, **options):
    market = fairenvs.market_from_log(log, **COLUMNS, **options)
    estimate_costs(market, {}, draw_count=2).save(directory)
    return directory / "utilitarian-mix.json"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_saved_mixture_is_cross_fitted_on_its_own_log_only(tmp_path):
    # No item earns more than 0.3. In sample, the best of 200 such items appears to earn over 0.4.
    rng, options = np.random.default_rng(0), {"click": "click", "visits": "n"}
    log = pd.DataFrame({"group": "g", "item": range(400), "n": 60, "click": rng.binomial(60, [0.3, 0.1] * 200)})
    path = save_utilitarian_mixture(log, tmp_path, **options)
    agents = {"saved": path, "refitted": "utilitarian-mix"}
    own = fairenvs.evaluate(log[::-1], **COLUMNS, **options, agents=agents, only=True)
    assert own["saved"].diagnostics["cross_fitted"] and own["saved"].scores == own["refitted"].scores
    assert get_rate(own, "saved").low < 0.3 < get_rate(own, "saved").high
    assert log["click"].max() / 60 > 0.4 > get_rate(own, "saved").mean

    new_log = log.assign(click=rng.binomial(60, [0.3, 0.1] * 200))
    new = fairenvs.evaluate(new_log, **COLUMNS, **options, agents=agents, only=True)
    assert not new["saved"].diagnostics["cross_fitted"]
    weights = json.loads(path.read_text())["weights"]
    expected = sum(weight * new_log["click"][int(item)] / 60 for item, weight in weights.items())
    assert get_rate(new, "saved").mean == pytest.approx(expected)

    half = log.assign(n=30, click=log["click"] // 2)
    regrouped = pd.concat([half, half.assign(group="h", click=log["click"] - half["click"])])
    analysis = fairenvs.evaluate(regrouped, **COLUMNS, **options, agents={"saved": path}, only=True)
    assert np.isnan(get_rate(analysis, "saved").mean) and "with other groups" in analysis._repr_html_()


def test_saved_mixture_is_recognized_when_a_reward_is_estimated(tmp_path):
    log = sample_trial()
    path = save_utilitarian_mixture(log, tmp_path, click="spend>0")
    analysis = fairenvs.evaluate(log, **COLUMNS, click="spend>0", reward="spend", agents={"saved": path})
    assert analysis["saved"].diagnostics["cross_fitted"]
    assert get_rate(analysis, "saved").mean == pytest.approx(log["spend"][log["item"] == "long"].mean())


@pytest.mark.parametrize("shift", [0, -10])
def test_reward_gives_each_arms_mean_and_interval(shift):
    log = sample_trial()
    log["spend"] += shift
    analysis = fairenvs.evaluate(log.sort_values("spend"), **COLUMNS, reward="spend")
    assert get_rate(analysis, "logged").mean == pytest.approx(log["spend"].mean())
    for arm, spend in log.groupby("item")["spend"]:
        rate = get_rate(analysis, f"item={arm}")
        assert rate.mean == pytest.approx(spend.mean())
        assert rate.high - rate.low == pytest.approx(2 * 1.96 * spend.sem(), rel=0.05)
        by_estimator = analysis[f"item={arm}"].diagnostics["reward_per_visit_by"]
        assert by_estimator["ipw"] == pytest.approx(3 * spend.sum() / len(log))
        assert by_estimator["dr"] == pytest.approx(spend.mean(), abs=spend.sem())
    assert analysis["utilitarian-mix"].diagnostics["mix"] == {"long": 1}
    differences = analysis.compare().set_index("agent")["reward_per_visit"]
    assert differences["item=long"] == pytest.approx(get_rate(analysis, "item=long").mean - log["spend"].mean())


def test_binary_reward_equals_click():
    log = sample_trial().eval("click = 1 * (spend > 0)").assign(offered="control|short, plain|long")
    log.loc[(log.index % 2 == 0) & (log["item"] != "long"), "offered"] = "control|short, plain"
    log["p"] = np.where(log["item"] == "long", 1 / 2, np.where(log.index % 2, 1 / 4, 1 / 2))
    for options in ({}, {"offered": "offered", "propensity": "p"}):
        summaries = [
            fairenvs.evaluate(log, **COLUMNS, **outcome, **options, agent="item=long", only=True).summary()
            for outcome in ({"click": "click"}, {"reward": "click"}, {"click": "spend>0"})
        ]
        for summary in summaries[1:]:
            pd.testing.assert_frame_equal(
                summary.filter(like="reward_"), summaries[0].filter(like="reward_"), rtol=0.01
            )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_comparison_gives_the_market_of_a_click_column():
    log = sample_trial().eval("click = spend > 0")
    expected = fairenvs.market_from_log(log, **COLUMNS, click="click")
    assert fairenvs.market_from_log(log, **COLUMNS, click="spend>0") == expected
    counts = log.assign(status=log["click"].map({True: "bought", False: "left"}))
    counts = counts.value_counts(["group", "item", "status"]).reset_index()
    assert fairenvs.market_from_log(counts, **COLUMNS, click="status=bought", visits="count") == expected


@pytest.mark.parametrize("sort_column", [None, "item", "spend"])
def test_randomized_trial_takes_unequal_arms_in_any_order(sort_column):
    log = sample_trial(shares=(0.1, 0.3, 0.6))
    log = log.sort_values(sort_column) if sort_column else log
    with pytest.raises(InputError, match="pass `randomized`"):
        fairenvs.evaluate(log, **COLUMNS, reward="spend")
    analysis, means = (
        fairenvs.evaluate(log, **COLUMNS, reward="spend", randomized=True),
        log.groupby("item")["spend"].mean(),
    )
    assert [get_rate(analysis, f"item={arm}").mean for arm in means.index] == pytest.approx(means.tolist())
    assert get_rate(analysis, "uniform").mean == pytest.approx(means.mean())
    with pytest.warns(UserWarning, match="randomized trial"):
        market = fairenvs.market_from_log(log, **COLUMNS, click="spend>0", randomized=True, shrink=False)
    expected = (log["spend"] > 0).groupby([log["group"], log["item"]]).mean().unstack()
    assert market.ctr == pytest.approx(expected.loc[list(market.groups), list(market.items)].to_numpy())


def test_randomized_trial_may_allocate_groups_differently():
    # Both items have the same CTRs, but the group that clicks more mostly got b.
    log = pd.DataFrame(
        {"group": list("xxyy"), "item": list("abab"), "n": [900, 100, 100, 900], "click": [90, 10, 50, 450]}
    )
    analysis = fairenvs.evaluate(log, **COLUMNS, click="click", visits="n", randomized=True)
    assert [get_rate(analysis, agent).mean for agent in ("item=a", "item=b")] == pytest.approx([0.3, 0.3])


def test_randomized_trial_sorted_by_arm_can_be_replayed():
    log = sample_trial(1500).sort_values("item")
    analysis = fairenvs.evaluate(log, **COLUMNS, click="spend>0", randomized=True, agent=FirstItem, seeds=1, only=True)
    assert get_rate(analysis, "FirstItem").mean == pytest.approx((log["spend"][log["item"] == "control"] > 0).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs an outcome"),
        ({"reward": "spend", "visits": "day"}, "a row per visit"),
        ({"reward": "spend", "agent": "blind"}, "learns from clicks"),
        ({"reward": "spend", "agent": "item=lung"}, "Did you mean 'long'"),
        ({"reward": "group"}, "should hold a number"),
        ({"click": "spend"}, "'spend>0'"),
        ({"reward": "spend", "randomized": True, "propensity": "spend"}, "not both"),
        ({"reward": "spend", "randomized": True, "time": "phase"}, "declares fixed arms, but by the column 'phase'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    log = sample_trial(900)
    with pytest.raises(InputError, match=message):
        fairenvs.evaluate(log.assign(phase=1 * (log["item"] == "long")), **COLUMNS, **options)


def test_command_prints_mean_spend_of_email_trial(shared_directory):
    arguments = ["evaluate", str(shared_directory / "email-trial.csv.gz"), "--group", "zip_code", "--item", "segment"]
    output = CliRunner().invoke(app, [*arguments, "--reward", "spend", "--randomized"], catch_exceptions=False).stdout
    assert "spend per visit" in output
    for arm, mean in (("Mens E-Mail", "1.423"), ("Womens E-Mail", "1.077"), ("No E-Mail", "0.653")):
        assert mean in next(line for line in output.splitlines() if f"item={arm}" in line)
