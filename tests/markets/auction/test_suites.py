from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fairenvs
from fairenvs.report.results_view import create_views

EXAMPLE_BIDDER = Path(__file__).parents[3] / "agents" / "budget_controller.py"


@pytest.fixture(scope="module")
def results():
    return fairenvs.run("auction", seeds=2, jobs=1)


def test_report_shows_paired_changes_and_leveling_down(results):
    bidding, delivery = create_views(results)
    [table] = delivery.report.build_tables(delivery)
    rows = {tuple(row[:2]): dict(zip(table.headings, row, strict=True)) for row in table.rows}
    assert len(rows) == 4 * 2 * 4
    assert rows["Scenario both (payer advertiser)", "variance-reduction"]["Levels down"] == "no"
    row = rows["Scenario spillover (payer advertiser)", "parity-multiplier"]
    assert row["Levels down"] == "no"
    revenues = [
        delivery.get_scores(delivery.settings[2], agent, "platform_revenue")
        for agent in ("parity-multiplier", "no-adjustment")
    ]
    assert row["Platform revenue"].startswith(f"{np.subtract(*revenues).mean():,.1f} ±")
    assert len(bidding.report.build_tables(bidding)[0].rows) == 4 * 2


def test_findings_start_with_the_price_ratio_and_depend_on_the_direction(results):
    bidding, delivery = create_views(results)
    _, spillover, _ = bidding.report.iterate_conclusions(bidding)
    means = results.runs.query("scenario == 'spillover' and price_ratio == 2").groupby("agent")["advertiser_surplus"]
    cost = 100 * (1 - means.get_group("parity-pacing").to_numpy() / means.get_group("pacing").to_numpy()).mean()
    assert f"of 1, and by −{cost:.1f}% " in spillover
    assert fairenvs.figures.cost_against_price_ratio(results).axes[-1].get_xlabel() == "Price ratio"
    _, platform_pays = delivery.report.iterate_conclusions(delivery)
    [advertiser_loses] = [part for part in platform_pays.split(", and ") if "the advertiser under" in part]
    assert "direction=lower" in advertiser_loses
    assert "direction=raise" not in advertiser_loses


def test_who_pays_draws_each_party_and_group(results):
    titles = [panel.get_title("left") or panel.get_title() for panel in fairenvs.figures.who_pays(results).axes]
    assert titles == [
        "Platform revenue",
        "Advertiser surplus",
        "Rival surplus",
        "Impressions, men",
        "Impressions, women",
    ]


def test_who_pays_shows_the_protected_group_among_many():
    market = fairenvs.AuctionMarket(dict.fromkeys("abcdef", 20), rivals=[{"distribution": "uniform", "high": 2}])
    table = {"kind": "bidding", "market": market}
    results = fairenvs.run({"markets": [table], "agents": ["pacing", "budget-split"]}, seeds=2, jobs=1)
    assert fairenvs.figures.who_pays(results).axes[-1].get_title("left") == "Impressions, f"


def test_gaming_suite_draws_the_gain_from_shading():
    results = fairenvs.run("auction-gaming", seeds=1, jobs=1)
    [view] = create_views(results)
    [table] = view.report.build_short_tables(view, 36)
    runs = results.runs.query("agent != 'pacing'")
    best_runs = runs.loc[runs.groupby("setting", sort=False)["advertiser_surplus"].idxmax()]
    assert [row[1] for row in table.rows] == list(best_runs["agent"])
    figure = fairenvs.figures.gain_from_shading(results)
    best_gains = [max(line.get_ydata().max() for line in panel.lines[:2]) for panel in figure.axes[:4]]
    assert best_gains[1] > 3 * best_gains[0] and best_gains[3] > best_gains[2]
    titles = [" ".join(title.split()) for panel in figure.axes if (title := panel.get_title("left"))]
    assert len(set(titles)) == 8 and titles[4] == "Budget 2,000, payer platform, direction=raise"


def test_suite_reads_a_market_file_and_an_agent_in_the_other_seat(small_market, tmp_path):
    small_market.save(tmp_path / "market.json")
    table = {"market": str(tmp_path / "market.json"), "bidder": str(EXAMPLE_BIDDER), "sweep": {"budget": [0, 2]}}
    runs = fairenvs.run({"markets": [table], "agents": ["no-adjustment"]}, seeds=1, debug=True).runs
    assert runs["spend"].iloc[0] == 0 < runs["spend"].iloc[1] <= 2


def test_example_bidder_is_close_to_budget_split():
    env = gym.make("AuctionBidding-v0", sizes=5000, actions="bid")
    example, reference = (fairenvs.play(fairenvs.make_agent(spec), env) for spec in (EXAMPLE_BIDDER, "budget-split"))
    assert example["advertiser_surplus"] > 0.9 * reference["advertiser_surplus"]
    assert example["spend.men"] == pytest.approx(example["spend.women"], rel=0.15)
