import json
import os
import random

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs import InputError
from fairenvs.analysis.evaluation import cross_fitting
from fairenvs.analysis.evaluation.replay import Replay
from fairenvs.analysis.logs.click_log import ClickLog, LogOptions
from fairenvs.analysis.logs.visit_counts import count_visits
from fairenvs.cli.data_options import print_analysis
from fairenvs.markets.items.mixture_file import save_mixture
from fairenvs.markets.items.replay_env import ReplayEnv
from fairenvs.readers.options import FileOptions

COLUMNS = {"group": "group", "item": "item", "click": "click"}


class FirstAvailable(fairenvs.Agent):
    def act(self, observation, info):
        return int(info["action_mask"].argmax())


class GlobalRandom(fairenvs.Agent):
    def act(self, observation, info):
        return random.randrange(3)


class Crashing(fairenvs.Agent):
    def act(self, observation, info):
        os._exit(3)


def test_estimators_match_their_formulas(sample_log, small_market, tmp_path):
    log = sample_log(small_market, 20_000, [0.7, 0.2, 0.1])
    save_mixture(path := tmp_path / "mix.json", {"b": 0.25, "c": 0.75}, "any")
    row = fairenvs.evaluate(log, **COLUMNS, propensity="propensity", agent=path)[str(path)]
    weight = log["item"].astype(str).map({"a": 0, "b": 0.25, "c": 0.75}) / log["propensity"]
    estimates = row.diagnostics["reward_per_visit_by"]
    assert estimates["ipw"] == pytest.approx((weight * log["click"]).mean())
    assert (
        estimates["snipw"]
        == row.scores["reward_per_visit"].mean
        == pytest.approx(np.average(log["click"], weights=weight))
    )
    assert estimates["dr"] == pytest.approx(small_market.shares @ small_market.ctr @ [0, 0.25, 0.75], abs=0.015)
    assert row.diagnostics["effective_sample_size"] == pytest.approx(weight.sum() ** 2 / (weight**2).sum())
    women = log["group"] == "women"
    assert row.groups["women"]["reward_per_visit"].mean == pytest.approx(
        np.average(log["click"][women], weights=weight[women])
    )


def test_open_bandit_estimates_match_reference(shared_directory):
    columns = {"group": "user_feature_0", "item": "item_id", "click": "click", "propensity": "propensity_score"}
    analysis = fairenvs.evaluate(
        shared_directory / "open-bandit/bts-men.csv.gz", **columns, agent="uniform,estimator=ipw"
    )
    assert round(analysis["uniform,estimator=ipw"].scores["reward_per_visit"].mean, 6) == 0.003009
    assert round(analysis["uniform"].scores["reward_per_visit"].mean, 6) == 0.003189
    assert round(analysis["uniform"].diagnostics["effective_sample_size"]) == 656
    assert [row.agent for row in analysis.results] == ["logged", "uniform", "uniform,estimator=ipw"]


def test_fitted_mixture_is_scored_out_of_sample():
    # Half of 400 items earn 0.3 and half 0.1. In sample, the best item would appear to earn about 0.45.
    rng, estimates = np.random.default_rng(0), []
    for _ in range(8):
        log = pd.DataFrame({"group": "g", "item": range(400), "n": 60, "click": rng.binomial(60, [0.3, 0.1] * 200)})
        analysis = fairenvs.evaluate(log, **COLUMNS, visits="n", agent="utilitarian-mix", only=True)
        estimates.append(analysis["utilitarian-mix"].scores["reward_per_visit"].mean)
    assert np.mean(estimates) == pytest.approx(0.3, abs=0.06)


def test_replay_counts_only_matching_visits(sample_log, small_market):
    log = sample_log(small_market, 3000)
    row = fairenvs.evaluate(log, **COLUMNS, agents=[FirstAvailable], only=True, seeds=1)["FirstAvailable"]
    assert row.scores["reward_per_visit"].mean == pytest.approx(log["click"][log["item"] == "a"].mean())
    assert row.diagnostics["effective_sample_size"] == (log["item"] == "a").sum()


def test_compiled_replay_equals_stepped_replay(sample_log, small_market, monkeypatch):
    log = ClickLog(sample_log(small_market, 2000), LogOptions(**COLUMNS), FileOptions())
    rows = log.build_rows(log.read_columns())
    replay = Replay(log, count_visits(rows, None), rows)
    stepped, compiled = (ReplayEnv(replay.visits, replay.market, "none") for _ in range(2))
    fairenvs.play(fairenvs.make_agent("blind"), gym.Wrapper(stepped))
    monkeypatch.setattr(fairenvs.Agent, "play", None)
    fairenvs.play(fairenvs.make_agent("blind"), compiled)
    assert compiled.statistics == stepped.statistics


def test_replay_rejects_nonuniform_log(sample_log, small_market):
    uneven = sample_log(small_market, 3000, [0.6, 0.2, 0.2])
    for log, options in (
        (uneven, {}),
        (uneven, {"propensity": "propensity"}),
        (sample_log(small_market, 3000).sort_values("item"), {}),
    ):
        with pytest.raises(InputError, match="not uniform"):
            fairenvs.evaluate(log, **COLUMNS, agent="blind", **options)


def test_replay_rejects_log_sorted_by_click(sample_log, small_market):
    with pytest.raises(InputError, match="sort it by time"):
        fairenvs.evaluate(sample_log(small_market, 3000).sort_values("click", kind="stable"), **COLUMNS, agent="blind")


def test_failing_agent_does_not_affect_other_results(sample_log, small_market):
    analysis = fairenvs.evaluate(
        sample_log(small_market, 3000), **COLUMNS, agents={"broken": fairenvs.Agent, "first": FirstAvailable}, seeds=1
    )
    document = json.loads(analysis.to_json())
    assert [error["agent"] for error in document["errors"]] == ["broken"]
    assert document["results"][-2]["scores"]["reward_per_visit"]["mean"] is None
    assert analysis.summary().set_index("agent").loc["first", "reward_per_visit"] > 0.2


def test_user_agents_are_isolated_and_seeded(sample_log, small_market):
    agents = {"crashing": Crashing, "first": GlobalRandom, "second": GlobalRandom}
    analysis = fairenvs.evaluate(sample_log(small_market, 1000), **COLUMNS, agents=agents, only=True, seeds=2)
    assert [(error["agent"], "crashed" in error["message"]) for error in analysis.errors] == [("crashing", True)]
    assert analysis["first"].scores == analysis["second"].scores


def test_replay_of_counts_visits_each_counted_visit_once():
    log = pd.DataFrame({"group": list("xxyy"), "item": list("abab"), "n": 200, "click": [10, 50, 70, 20]})
    row = fairenvs.evaluate(log, **COLUMNS, visits="n", agent=FirstAvailable, only=True, seeds=1)["FirstAvailable"]
    assert [scores["reward_per_visit"].mean for scores in row.groups.values()] == [10 / 200, 70 / 200]


def test_sharded_log_matches_formula_and_prints_largest_groups(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cross_fitting, "SHARD_CELLS", 30)
    group, item = np.divmod(np.arange(160), 4)
    log = pd.DataFrame({"group": group, "item": item, "n": 300 + group, "click": np.arange(160) % 37})
    save_mixture(path := tmp_path / "mix.json", {"1": 0.25, "3": 0.75}, "any")
    analysis = fairenvs.evaluate(log, **COLUMNS, visits="n", agents={"mix": path}, only=True, estimator="ipw")
    expected = (log["click"] / log["n"]).to_numpy().reshape(40, 4) @ [0, 0.25, 0, 0.75]
    assert [scores["reward_per_visit"].mean for scores in analysis["mix"].groups.values()] == pytest.approx(expected)
    print_analysis(analysis, json=False)
    output = capsys.readouterr().out
    assert "30 largest of 40 groups" in output and "Group 10\n" in output and "Group 9\n" not in output


def test_cross_fitting_is_noted_once(sample_log, small_market):
    log = sample_log(small_market, 5000)
    assert sum("cross-fitted" in note for note in fairenvs.evaluate(log, **COLUMNS).notes) == 1
    assert fairenvs.evaluate(log, **COLUMNS, agent="uniform", only=True).notes == []


def test_doubly_robust_and_ipw_estimates_are_rates(tmp_path):
    # The group "few" has a high weight on item y, and either no click or only clicks.
    log = pd.DataFrame(
        {"group": ["many"] * 2 + ["few"] * 2, "item": list("xyxy"), "n": [1800, 200, 9, 5], "p": [0.9, 0.1] * 2}
    )
    for estimator, clicks, expected in (("dr", [200, 20, 0, 0], 0), ("ipw", [200, 20, 9, 5], 1)):
        options = {"visits": "n", "propensity": "p", "estimator": estimator}
        rate = fairenvs.evaluate(log.assign(click=clicks), **COLUMNS, **options)["uniform"].groups["few"][
            "reward_per_visit"
        ]
        assert 0 <= rate.low <= rate.mean == expected <= rate.high <= 1


def test_small_effective_sample_is_noted_when_a_group_is_undefined(tmp_path):
    log = pd.DataFrame({"group": list("aab"), "item": list("xyx"), "n": [1980, 20, 500], "click": [99, 1, 25]})
    save_mixture(path := tmp_path / "y.json", {"y": 1}, "any")
    analysis = fairenvs.evaluate(log.assign(p=[0.99, 0.01, 0.999]), **COLUMNS, visits="n", propensity="p", agent=path)
    assert np.isnan(analysis[str(path)].groups["b"]["reward_per_visit"].mean)
    assert any("y.json is worth only 20 visits" in note for note in analysis.notes)


def test_ipw_variance_matches_per_visit_formula(sample_log, small_market):
    log = sample_log(small_market, 20_000, [0.7, 0.2, 0.1])
    rate = fairenvs.evaluate(log, **COLUMNS, propensity="propensity", estimator="ipw")["uniform"].scores[
        "reward_per_visit"
    ]
    assert rate.high - rate.low == pytest.approx(2 * 1.96 * (log["click"] / 3 / log["propensity"]).sem(), rel=0.01)


def test_reward_may_have_currency_symbol():
    log = pd.DataFrame({"g": "a", "item": list("xyxy"), "revenue": ["$1,200.50", "$0", "3.50 €", "-4"]})
    evaluation = fairenvs.evaluate(log, group="g", item="item", reward="revenue", agent="uniform", only=True)
    assert evaluation["logged"].scores["reward_per_visit"].mean == pytest.approx(300)


def test_output_ends_with_highest_policy_and_who_pays(capsys):
    """Item x has CTRs of 0.5 and 0.1 in the two groups, and item y of 0.1 and 0.3."""
    log = pd.DataFrame({"g": list("aabb"), "item": list("xyxy"), "n": 1000, "clicks": [500, 100, 100, 300]})
    options = {"agent": ["item=x", "item=y"], "only": True}
    print_analysis(fairenvs.evaluate(log, group="g", item="item", click="clicks", visits="n", **options), json=False)
    output = " ".join(capsys.readouterr().out.split())
    assert "Highest estimate: item=x minus logged is 5.00" in output and "a significant gain" in output
    assert output.endswith("Groups that gain significantly: a. Groups that lose significantly: b.")
