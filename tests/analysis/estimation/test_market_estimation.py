import json

import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs import FeaturingMarket, InputError
from fairenvs.harness.suite import load_suite
from fairenvs.markets.featuring.cost_report import build_cost_tables, describe_costs
from fairenvs.markets.featuring.principle_costs import estimate_costs
from fairenvs.markets.items.yahoo import YAHOO
from fairenvs.report.elements import Page, Section
from fairenvs.report.html.document import write_page
from fairenvs.report.terminal.suite_results import print_results

COLUMNS = {"group": "group", "item": "item", "click": "click"}


def test_five_million_rows_recover_yahoo_market(sample_log):
    market = fairenvs.market_from_log(sample_log(YAHOO, 5_000_000), **COLUMNS)
    order = [market.groups.index(group) for group in YAHOO.groups]
    assert market.items == YAHOO.items
    assert abs(market.shares[order] - YAHOO.shares).max() < 4 * np.sqrt(0.25 / 5e6)
    errors = (market.ctr[order] - YAHOO.ctr) / np.sqrt(YAHOO.ctr * (1 - YAHOO.ctr) / (5e6 * YAHOO.shares[:, None] / 26))
    assert abs(errors).max() < 4
    assert errors.std() == pytest.approx(1, abs=0.25)


def test_propensities_correct_time_dependent_logging():
    # By day, CTRs are higher by 0.2 and item b has a propensity of 0.9. By night, item a has.
    rows = [("a", 1000, 300, 0.1), ("b", 9000, 2250, 0.9), ("a", 9000, 900, 0.9), ("b", 1000, 50, 0.1)]
    log = pd.DataFrame(rows, columns=["item", "visits", "click", "p"]).assign(group="all")
    corrected = fairenvs.market_from_log(log, **COLUMNS, visits="visits", propensity="p", shrink=False)
    assert corrected.ctr[0] == pytest.approx([0.2, 0.15])
    assert corrected.evidence.effective_impressions[0] == pytest.approx([3600, 3600])


def test_shrinkage_is_noted_and_optional():
    log = pd.DataFrame({"group": "g", "item": list("abc"), "n": [3, 5000, 5000], "click": [1, 400, 100]})
    for shrink, ctr in ((True, 0.055), (False, 1 / 3)):
        with pytest.warns(UserWarning) as notes:
            market = fairenvs.market_from_log(log, **COLUMNS, visits="n", shrink=shrink, assume_unconfounded=True)
        assert market.ctr[0] == pytest.approx([ctr, 0.08, 0.02], rel=0.1)
        assert any("shrunk toward the pooled rate" in str(note.message) for note in notes)


def test_seed_markets_have_binomial_spread(sample_log, small_market, tmp_path):
    market = fairenvs.market_from_log(sample_log(small_market, 30_000), **COLUMNS, out=tmp_path / "market.json")
    assert FeaturingMarket.load(tmp_path / "market.json") == market
    draws = np.array([market.sample_for_seed(seed).ctr for seed in range(400)])
    assert draws.std(axis=0) == pytest.approx(
        np.sqrt(small_market.ctr * (1 - small_market.ctr) / market.evidence.impressions), rel=0.2
    )


def test_group_with_too_few_clicks_is_rejected(sample_log, small_market):
    log = pd.concat(
        [sample_log(small_market, 5000), pd.DataFrame({"group": "few", "item": list("abc") * 4, "click": 0})]
    )
    with pytest.raises(InputError, match=r"1 of 3 groups(.|\n)*'few' has 12 visits and no click; it needs roughly \d"):
        fairenvs.market_from_log(log, **COLUMNS)


def test_open_bandit_sample_has_too_few_clicks(shared_directory):
    with pytest.raises(InputError, match=r"46 clicks(.|\n)*33 visits and no click"):
        log = shared_directory / "open-bandit/random-men.csv.gz"
        fairenvs.market_from_log(log, group="user_feature_0", item="item_id", click="click")


def test_existing_file_requires_overwrite(sample_log, small_market, tmp_path):
    sample_log(small_market, 5000).to_csv(log := tmp_path / "log.csv")
    small_market.save(out := tmp_path / "market.json")
    for options in ({"out": out}, {"out": log, "overwrite": True}):
        with pytest.raises(InputError, match="new name"):
            fairenvs.market_from_log(log, **COLUMNS, **options)
    assert FeaturingMarket.load(out) == small_market
    assert fairenvs.market_from_log(log, **COLUMNS, out=out, overwrite=True) == FeaturingMarket.load(out)


def test_run_reports_costs_and_saves_mixtures(sample_log, small_market, tmp_path, capsys):

    log = sample_log(small_market, 600_000)
    market = fairenvs.market_from_log(log, **COLUMNS)
    options = {"only": True, "seeds": 2, "horizon": 100, "jobs": 1}
    results = fairenvs.run("ethical-bandits", "uniform", market=market, out=tmp_path, **options)
    comparisons = {
        (row["agent"], row["baseline"]): row for row in json.loads(results.document.to_json())["comparisons"]
    }
    # Item a earns the most, 0.225 a visit. Item b, at 0.215, has the highest sum of utilities. The log earned 0.198.
    blind, logged = comparisons["utilitarian-mix", "best-blind-item"], comparisons["utilitarian-mix", "logged"]
    assert blind["scores"]["clicks_lost_percent"]["mean"] == pytest.approx(100 * 0.01 / 0.225, abs=1.5)
    assert blind["groups"]["women"]["clicks_gained_percent"]["mean"] == pytest.approx(400, abs=30)
    assert logged["scores"]["clicks_lost_percent"]["mean"] == pytest.approx(100 * (1 - 0.215 / 0.19833), abs=1)
    scored = fairenvs.evaluate(log, **COLUMNS, agent=tmp_path / "utilitarian-mix.json", only=True).results[1]
    assert scored.diagnostics["mix"] == {"b": 1} and scored.diagnostics["cross_fitted"]
    print_results(results)
    page = write_page(Page("", "", [Section("", build_cost_tables(results.costs[0]))]), tmp_path).read_text()
    for text in (capsys.readouterr().out, page):
        assert "best blind item" in text and "egalitarian-mix.json" in text


def test_overridden_shares_keep_ctr_uncertainty(sample_log, small_market):

    market = fairenvs.market_from_log(sample_log(small_market, 5000), **COLUMNS)
    (setting,) = load_suite({"markets": [{"market": market, "shares": "equal"}]}).settings
    assert setting.sample_market(0).shares.tolist() == [0.5, 0.5]
    assert (setting.sample_market(0).ctr != setting.sample_market(1).ctr).all()


def test_finding_states_cost_of_saved_mixture(sample_log, small_market, tmp_path):

    market = fairenvs.market_from_log(sample_log(small_market, 3000), **COLUMNS)
    costs, rng = estimate_costs(market, {}, draw_count=200), np.random.default_rng(0)
    mix = np.array([costs.mixes["egalitarian-mix"].get(item, 0) for item in market.items])
    earned = np.array(
        [
            shares @ ctr
            for ctr, shares in ((market.evidence.sample_ctr(rng), market.sample_shares(rng)) for _ in range(200))
        ]
    )
    lost = np.mean(100 * (1 - earned @ mix / earned.max(axis=1)))
    assert f"{lost:.1f}" != f"{costs.against('best-blind-item')['egalitarian'].scores['clicks_lost_percent'].mean:.1f}"
    assert any(f"egalitarian mixture loses {lost:.1f}% of clicks" in sentence for sentence in describe_costs(costs))
