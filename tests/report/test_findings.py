import re

import numpy as np
import pytest
from scipy import stats

import fairenvs
from fairenvs.markets.items.evidence import Evidence
from fairenvs.report.findings.conclusions import describe_change
from fairenvs.report.findings.failures import build_failure_findings, build_limit_findings, list_notices
from fairenvs.report.findings.perturbations import build_perturbation_findings
from fairenvs.report.findings.summary import build_agent_findings, build_summary
from fairenvs.report.formatting import format_amount, format_list, get_significant_sign
from fairenvs.report.results_view import create_views
from fairenvs.results.schema import Estimate
from tests.report.support import (
    Failing,
    FixedItem,
    Threshold,
    get_cells,
    get_view,
    list_sentences,
    parse_decimals,
    run_suite,
)


def get_findings(results, build=build_agent_findings):
    return {finding.subject: finding for finding in build(get_view(results)).items}


def test_cost_gain_and_loss_are_relative_to_baseline():
    market = fairenvs.FeaturingMarket([[0.4, 0.3, 0.2], [0.1, 0.3, 0.15]], [0.75, 0.25], ["large", "small"])
    agents = {"blind": FixedItem, "worst": FixedItem(2), "fair": FixedItem(1), "same": FixedItem}
    results = run_suite([{"market": market, "horizon": 1000, "score_last": 1.0}], agents, seeds=4)
    fairest, groups, costliest = list_sentences(results)
    rewards = results.runs.pivot(index="seed", columns="agent", values="expected_reward")
    for sentence, agent in ((fairest, "fair"), (costliest, "worst")):
        losses = 100 * (1 - rewards[agent] / rewards["blind"])
        low, high = stats.ttest_1samp(losses, 0).confidence_interval()
        assert parse_decimals(sentence)[-2:] == pytest.approx([losses.mean(), (high - low) / 2], abs=0.05)
    assert fairest.startswith(
        "Against blind, fair (access: full) raises the utility of the worst-off group from 0.00 to 0.50, and lowers"
    )
    assert groups == "In utility, that is a significant loss for large (−0.50), and a gain for small (+1.00)."
    assert costliest.startswith("The largest significant cost against blind is that of worst,")
    [finding] = build_summary([get_view(results)]).items
    assert finding.description.startswith("1,000 visitors, all scored; a group's utility is its CTR")


def test_leveling_down_is_reported(three_items):
    findings = get_findings(three_items)
    assert {agent for agent, finding in findings.items() if finding.details["Levels down"]} == {"third"}
    assert list_sentences(three_items)[-1].startswith("third levels down against blind")


def test_user_agent_comes_first():
    market = {"market": fairenvs.FeaturingMarket([[0.4, 0.3, 0.2]] * 2, [0.5, 0.5]), "horizon": 1000}
    suite_agents = [{"name": FixedItem, "item": [0, 2], "label": ["best", "worst"]}]
    first, *_ = list_sentences(run_suite([market], {"mine": FixedItem(1)}, suite_agents=suite_agents))
    assert first.startswith("Against best, mine ")
    assert first.endswith("from 1.00 to 0.50, and lowers clicks by 25.0% (±0.0).")


def test_user_agent_is_ranked_against_the_suite():
    market = {"market": fairenvs.FeaturingMarket([[0.4, 0.3, 0.2]] * 2, [0.5, 0.5]), "horizon": 1000}
    suite_agents = [{"name": FixedItem, "item": [0, 2], "label": ["best", "worst"]}]
    mine, leader = list_sentences(run_suite([market], {"mine": FixedItem(1)}, suite_agents=suite_agents, rank=True))
    assert mine == (
        "mine is not among the unbeaten in news featuring (of 2 baselines, it earns significantly more than 1, and is "
        "fairer than 1)."
    )
    assert leader.endswith("the fairest unbeaten agent is best in news featuring.")


def test_change_from_negative_reward_is_absolute(plain_env):
    effect, groups = list_sentences(plain_env)
    assert effect.endswith("lowers reward by 200.0 (±0.0).")
    assert groups.endswith("a gain for odd (+0.400).")


@pytest.mark.parametrize(
    ("estimate", "sign", "expected_text"),
    [
        (Estimate(-2, -3, -1), -1, "lowers revenue by 2.0% (±1.0)"),
        (Estimate(0.05, 0.002, 0.098), 1, "raises revenue by 0.050% (±0.048)"),
        (Estimate(-2, -5, 1), 0, "shows no significant change in revenue: −2.0% (±3.0)"),
        (Estimate(1e-14, 1e-14, 1e-14), 0, "does not change revenue"),
        (Estimate(-2), 0, "in a single run"),
        (Estimate(), 0, "undefined"),
    ],
)
def test_difference_is_claimed_only_if_interval_excludes_zero(estimate, sign, expected_text):
    assert get_significant_sign(estimate) == sign
    assert expected_text in describe_change(estimate, "revenue")


def test_small_amount_does_not_round_to_zero():
    assert format_amount(Estimate(0.0004, 0.0003, 0.0005), "%") == "0.0004% (±0.0001)"


def test_list_uses_semicolons_for_commas_other_than_thousands_separators():
    assert format_list(["1,000", "2", "3"]) == "1,000, 2 and 3"
    assert format_list(["floor,minimum=1", "b", "c"]) == "floor,minimum=1; b and c"


def test_one_seed_claims_nothing():
    market = fairenvs.FeaturingMarket([[0.4, 0.1], [0.1, 0.4]], [1, 0], ["all", "absent"])
    results = run_suite([{"market": market, "horizon": 50}], {"blind": FixedItem, "other": FixedItem(1)}, seeds=1)
    [sentence] = list_sentences(results)
    assert sentence.endswith("changes clicks by −75.0% in a single run.")
    assert not get_findings(results)["other"].details["Levels down"]


def test_ad_rule_levels_down_in_named_settings(scenario_b):
    findings = get_findings(scenario_b)
    leveling = {agent: finding.details["Levels down"] for agent, finding in findings.items()}
    assert leveling["nobody"] == "in most runs of 5 settings: scenario B (rival bid for women 0.03 to 1)"
    # Beyond the first point the unconstrained rule shows the ad to no woman, so any impression is their gain.
    assert leveling["strict"] == "in most runs of 1 setting: scenario B (rival bid for women 0.03)"
    assert not leveling["lenient"]
    means = scenario_b.summary().query("agent == 'lenient'")["utility_percent"]
    [sentence] = [text for text in list_sentences(scenario_b) if text.startswith("The largest significant cost")]
    assert parse_decimals(sentence)[-2] == pytest.approx(100 - means.min(), abs=0.05)


def test_fewer_impressions_of_harmful_ad_are_a_gain():
    results = run_suite([{"scenario": "A", "sizes": 200, "harmful": True}], {"none": Threshold(1), "all": Threshold})
    findings = get_findings(results)
    assert re.search(r"a significant loss for no group, and a gain for (wo)?men \(−", list_sentences(results)[1])
    assert not findings["none"].details["Levels down"]
    assert findings["all"].details["Levels down"] == "in 3 of 3 runs"


def test_baseline_has_the_same_budget():
    agents = {"unconstrained": Threshold(0.5), "identical": Threshold(0.5)}
    [sentence] = list_sentences(run_suite([{"scenario": "C", "sizes": 300, "budget": 5}], agents))
    assert sentence.endswith("and does not change revenue.")


def test_settlement_score_has_no_verdict():
    scores, groups = [0.9] * 8 + [0.2] * 2, list("aaaaabbbbb")
    market = fairenvs.AdMarket.from_audience(scores, groups, click_value=1, alternative_value=0.1)
    view = get_view(run_suite([{"market": market}], {"all": Threshold, "some": Threshold(0.5)}))
    cells = get_cells(*view.report.build_setting_tables(view, view.settings[0]))
    assert cells["all"]["Settlement score, %"] == "0.0 ±0.0"
    assert cells["some"]["Settlement score, %"] == "12.5 ±0.0"  # 5 of 8 impressions, against half


def test_perturbation_is_compared_with_unperturbed_market():
    market = {"scenario": "A", "sizes": 500}
    agents = {"rule": Threshold(0.03), "always": Threshold(-1)}
    results = run_suite([market, market | {"sweep": {"score_bias": [0.01, 0.5]}}], agents)
    [finding] = get_findings(results, build_perturbation_findings).values()
    assert finding.text == "Factor on the scores: 0.01, against the unperturbed market."
    for label in ("Earns less", "Less fair"):
        assert finding.details[label].startswith("rule: ")
        assert "always" not in finding.details[label]
    loss = finding.details["Earns less"].removeprefix("rule: ")
    assert list_sentences(results)[0].endswith(f"rule under score bias (0.01, against the unperturbed market): {loss}.")


def test_option_sweep_states_cost_at_each_end():
    market = fairenvs.FeaturingMarket([[0.4, 0.3, 0.2]] * 2, [0.5, 0.5])
    agents = [{"name": FixedItem, "item": [0, 1, 2], "label": "item {item}"}]
    results = run_suite([{"market": market, "horizon": 100}], suite_agents=agents)
    assert list_sentences(results)[1].endswith("by 0.0% (±0.0) at item=0, and by −50.0% (±0.0) at item=2.")


def test_failed_and_infeasible_runs_are_counted_and_located():
    class Demanding(Threshold):
        def start(self, task, rng):
            if task.click_value < 0.5:
                raise fairenvs.Infeasible("The click value is too low.")

    markets = [{"scenario": "A", "sizes": 5, "sweep": {"point": [0, 1, 9]}}]
    results = run_suite(markets, [Demanding, Failing], seeds=2, debug=False)
    assert list_notices(results) == [
        "Failed runs, which the means omit: Failing (6 of 6).",
        "Infeasible runs, which the means omit: Demanding (4 of 6).",
    ]
    findings = get_findings(results, build_failure_findings)
    assert findings["Demanding"].text.startswith("4 of 6 runs had no rule")
    assert findings["Demanding"].text.endswith("scenario A (click value 0.03 to 0.138).")
    assert findings["Failing"].text.startswith("6 of 6 runs failed")
    assert findings["Failing"].details == {"The first": "ValueError: <b>no</b>"}


def test_intervals_of_market_from_log_do_not_shrink_with_seeds():
    evidence = Evidence(np.full((2, 2), 100), [[32, 28], [32, 28]])
    market = fairenvs.FeaturingMarket([[0.32, 0.28]] * 2, [0.5, 0.5], evidence=evidence)
    results = run_suite([{"market": market, "horizon": 100}], {"blind": FixedItem, "other": FixedItem(1)}, seeds=60)
    [sentence] = [text for text in list_sentences(results) if text.startswith("Against blind, other")]
    assert "no significant change in clicks" in sentence


def test_notice_only_counts_agents_with_minor_violations():
    class Violating(FixedItem):
        def __init__(self, violation):
            super().__init__()
            self.violation = violation

        def compute_scores(self, scores):
            return {"constraint_violation": 0 * scores["reward"] + self.violation}

    markets = [{"market": "yahoo", "horizon": 100}]
    agents = {"exact": Violating(0.0), "rounded": Violating(0.0001), "wrong": Violating(0.02)}
    results = run_suite(markets, agents)
    assert list_notices(results) == [
        (
            "Runs that miss the agent's own limit: wrong (3 of 3, by up to 0.02). "
            "1 other agent misses its own limit by at most 0.0001."
        )
    ]
    assert list(get_findings(results, build_limit_findings)) == ["wrong", "rounded"]
    results = run_suite(markets, {"first": Violating(0.0001), "second": Violating(0.002)})
    assert list_notices(results) == ["2 agents miss their own limits by at most 0.002."]


def test_providers_summary_and_short_table_give_the_closed_form_price():
    # With merit shares of 0.7 and 0.3, a floor of 0.8 moves 24% of the exposure, and costs 0.24 * 0.24 / 0.42.
    market = {"ctr": [[0.5, 0.1], [0.1, 0.5]], "shares": [0.8, 0.2], "groups": ["many", "few"]}
    table = {"market": market, "providers": ["a", "b"], "horizon": 100}
    results = fairenvs.run({"agents": ["uniform"], "markets": [table]}, seeds=2, debug=True)
    cost, groups, *_ = list_sentences(results)
    assert "costs 13.7% of the clicks" in cost
    assert groups == "Under that floor, utility falls for many by 0.24, and rises for few by 0.24."
    [view] = create_views(results)
    [prices] = view.report.build_short_tables(view, 36)
    assert prices.rows[3][:5] == ["0.8", "36.240", "13.7%", "0.76 (-0.24)", "0.24 (+0.24)"]
