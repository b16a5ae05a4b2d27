import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fairenvs
from fairenvs.markets.retention.report import RetentionReport
from fairenvs.report.results_view import create_views
from fairenvs.wrappers import FairnessReward, GroupRewards, RunningTotals

ROOT = Path(__file__).parents[3]


def test_report_states_who_leaves_and_separates_fairness_from_the_churn_model(tmp_path):
    table = {"kind": "retention", "market": "yahoo", "sweep": {"churn_threshold": [0.4, 0.6]}}
    fair, clicks = "best-schedule,objective=egalitarian", "best-schedule,objective=clicks"
    agents = ["blind", fair, clicks, "retention-aware", "retention-aware,models_churn=false"]
    results = fairenvs.run({"agents": agents, "markets": [table], "horizon": 1_000_000, "score_last": 0.5}, seeds=4)
    page = fairenvs.write_report(results, tmp_path).read_text(encoding="utf-8")
    blind = results.runs.query("agent == 'blind' and churn_threshold == 0.6")
    assert blind["active_share.minority"].mean() == pytest.approx(0.02 / (0.02 + 0.2 / (1 + np.exp(-3.28))), abs=0.02)
    assert f"{blind['active_share.minority'].mean():.1%}" in page
    runs = results.runs.query("churn_threshold == 0.4")
    rewards = runs.pivot(index="seed", columns="agent", values="expected_reward")
    assert rewards[fair].mean() > rewards["blind"].mean()  # which is the effect of the model, and not of fairness
    [effect] = [line for line in page.split("<p>") if line.startswith(f"{fair} changes clicks")]
    assert f" against {clicks};" in effect
    assert f" to −{(1 - rewards[fair] / rewards[clicks]).mean():.1%}" in effect
    assert "of 2 settings, clicks rise significantly in 0 and fall in 2" in effect
    assert " against retention-aware,models_churn=false;" in page
    assert "1,000,000 ticks, the last 50% scored; the churn parameters are assumed" in page
    assert results.curves["final_active_share.minority"].between(0, 1).all()


def test_suite_runs_a_featuring_agent_and_a_native_agent_on_a_given_market():
    class FixedItem(fairenvs.Agent):
        markets = ("retention",)

        def act(self, observation, info):
            assert observation.shape == (3,)
            return 1

    market = fairenvs.FeaturingMarket([[0.5, 0.1], [0.1, 0.5]], [0.8, 0.2], ["many", "few"])
    agents = {"native": FixedItem, "template": ROOT / "agents" / "template.py"}
    results = fairenvs.run("retention", agents, only=True, market=market, horizon=4000, seeds=1, debug=True)
    assert (results.runs["status"] == "ok").all()
    assert (results.runs.query("agent == 'native'")["utility_per_visit.few"] == 1).all()


def test_wrappers_attribute_a_step_to_all_groups():
    env = GroupRewards(RunningTotals(gym.make("UserRetention-v0", horizon=10_000)))
    env.reset(seed=0)
    (_, first, *_), (_, second, _, _, info) = env.step(0), env.step(2)
    assert (first + second).tolist() == [info["scores"]["reward.majority"], info["scores"]["reward.minority"]]


def test_fairness_reward_ranks_items_by_utility_per_member():
    returns = []
    for item in (0, 2):
        env = FairnessReward(gym.make("UserRetention-v0"), weight=1)
        env.reset(seed=0)
        returns.append(sum(env.step(item)[1] for _ in range(40)))
    assert returns[1] > 3 * returns[0] > 0


def test_ppo_example_trains_and_scores_a_model(single_core):
    pytest.importorskip("stable_baselines3")
    example = runpy.run_path(str(ROOT / "examples" / "ppo_retention.py"))
    runs = example["main"](64).runs
    assert runs["agent"].tolist() == ["ppo", "ppo-lagrangian"] and runs["train_steps"].tolist() == [64, 64]


def test_fair_agent_is_compared_with_the_same_learner():
    agents = ["blind", "retention-aware", "retention-aware,learner=pooled", "retention-aware,objective=egalitarian"]
    results = fairenvs.run({"agents": agents, "markets": [{"kind": "retention"}], "horizon": 2000}, seeds=2, debug=True)
    _, effect = RetentionReport().iterate_conclusions(create_views(results)[0])
    assert effect.startswith(f"{agents[-1]} ") and " against retention-aware,learner=pooled, and" in effect


def test_comparison_with_a_different_learner_says_so_and_comes_last():
    agents = ["blind", "egalitarian", "best-schedule", "best-schedule,objective=egalitarian"]
    results = fairenvs.run({"agents": agents, "markets": [{"kind": "retention"}], "horizon": 2000}, seeds=2, debug=True)
    _, same, different = RetentionReport().iterate_conclusions(create_views(results)[0])
    assert same.startswith("best-schedule,objective=egalitarian ") and " against best-schedule, and" in same
    assert different.startswith("egalitarian ") and " against blind (a different learner)" in different
