"""The numbers that the terminal prints, against pandas, SciPy and closed forms."""

import re
import subprocess
import sys

import pytest
from scipy import stats

import fairenvs
from fairenvs.report.elements import Findings, Table
from fairenvs.report.findings.summary import build_agent_findings
from fairenvs.report.suite_tables import build_sweep_table
from fairenvs.report.terminal import table as terminal
from fairenvs.report.terminal.catalog import print_catalog
from fairenvs.report.terminal.suite_results import build_digest, print_results
from tests.report.support import FixedItem, Threshold, get_cells, get_view, parse_decimals, run_suite


def list_tables(results):
    return [element for element in build_digest(get_view(results)) if isinstance(element, Table)]


def compute_mean_and_half_width(values):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return [values.mean(), (high - low) / 2]


def test_main_table_has_four_scores_and_scored_window(three_items):
    table = list_tables(three_items)[0]
    cells, runs = get_cells(table)["second"], three_items.runs.query("agent == 'second'")
    assert table.title.endswith("1,000 visitors, all scored")
    assert cells["Clicks"] == "{:.0f} ±{:.0f}".format(*compute_mean_and_half_width(runs["reward"]))
    assert cells["Welfare"] == "1.500 ±0.000"
    assert cells["Ethical regret (egalitarian)"] == "0.500 ±0.000"
    mean_utility = (0.5 * runs["visits.large"] + runs["visits.small"]) / 1000
    expected = compute_mean_and_half_width((1 - mean_utility) / mean_utility)
    assert parse_decimals(cells["Discrimination ratio"]) == pytest.approx(expected, abs=5e-4)
    assert (cells["Utility, large"], cells["Utility, small"]) == ("0.50 ±0.00", "1.00 ±0.00")


def test_changes_are_paired_with_baseline(three_items):
    cells = get_cells(list_tables(three_items)[1])
    assert list(cells) == ["second", "third", "same"]
    assert cells["third"]["Clicks, %"] == "-50.00 ±0.00"
    assert cells["third"]["Welfare"] == "-1.500 ±0.000"
    assert (cells["second"]["Utility, large"], cells["second"]["Utility, small"]) == ("-0.500 ±0.000", "0.500 ±0.000")


def test_user_agent_is_compared_with_each_suite_agent():
    market = {"market": fairenvs.FeaturingMarket([[0.4, 0.3, 0.2]] * 2, [0.5, 0.5]), "horizon": 1000}
    suite_agents = [{"name": FixedItem, "item": [0, 2], "label": ["best", "worst"]}]
    main, comparison = list_tables(run_suite([market], {"mine": FixedItem(1)}, suite_agents=suite_agents))
    assert main.title.endswith("the last 10% scored")
    assert comparison.title.startswith("mine minus each baseline")
    welfare = {baseline: cells["Welfare"] for baseline, cells in get_cells(comparison).items()}
    assert welfare == {"best": "-1.000 ±0.000", "worst": "1.000 ±0.000"}


@pytest.mark.parametrize("width", [80, None])
def test_four_scores_share_a_line_at_80_columns_and_when_piped(width, monkeypatch, capsys):
    names = ["oracle", "utilitarian", "egalitarian", "proportional", "blind"]

    class Feedback(FixedItem):
        access = "feedback"

    results = run_suite([{"market": "yahoo", "horizon": 2000}], dict.fromkeys(names, Feedback), seeds=2)
    results.runs["reward"] += 2500  # As wide as the clicks of the full horizon.
    if width:
        monkeypatch.setattr(terminal, "PIPED_WIDTH", width)
    monkeypatch.setenv("COLUMNS", "80")
    print_results(results)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= (width or terminal.PIPED_WIDTH)
    first_row = next(line for line in lines if line.startswith("proportional"))
    assert first_row.count("±") == (4 if width else 7)
    assert not any("…" in line for line in lines)


def test_ad_table_shows_gain_beside_revenue_percent():
    table = list_tables(run_suite([{"scenario": "B", "point": 9, "sizes": 300}], {"never": Threshold(1)}))[0]
    cells = get_cells(table)["never"]
    assert table.headings.index("Gain, %") == table.headings.index("Revenue, %") + 1
    assert parse_decimals(cells["Revenue, %"])[0] > 99
    assert cells["Gain, %"] == "0.0 ±0.0"
    assert {"Revenue", "Welfare", "Discrimination ratio", "Ethical regret (egalitarian)"} <= cells.keys()


def test_single_sweep_has_a_column_per_setting(scenario_b):
    revenue = list_tables(scenario_b)[0]
    expected = scenario_b.summary().query("agent == 'lenient'")["utility_percent"]
    means = [parse_decimals(cell)[0] for cell in get_cells(revenue)["lenient"].values()]
    assert means == pytest.approx(list(expected), abs=0.05)
    assert revenue.title.endswith(", by rival bid for women: scenario B")
    assert revenue.headings[-1] == "1"


def test_sweep_table_marks_the_unperturbed_setting():
    markets = [{"horizon": 10}, {"horizon": 10, "sweep": {"lifetime": [5, 2000]}}]
    view = get_view(run_suite(markets, FixedItem, seeds=1))
    assert build_sweep_table(view, view.layout.sweeps[0], "reward").headings == ["Agent", "off", "2,000", "5"]


@pytest.mark.parametrize(
    ("width", "split_column", "expected_headings"),
    [
        (80, 0, ["abcdef"]),
        (60, 0, ["abc", "def"]),
        (60, 5, ["abcd", "ef"]),
        (60, 6, ["abcde", "f"]),
        (50, 6, ["abc", "def"]),
    ],
)
def test_wide_table_is_divided_into_the_fewest_grids(width, split_column, expected_headings, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "PIPED_WIDTH", width)
    monkeypatch.setenv("COLUMNS", "10")
    terminal.print_table(Table("", ["#", *"abcdef"], [["row", *["123456789"] * 6]], split_column=split_column))
    lines = capsys.readouterr().out.splitlines()
    assert ["".join(line.split()[1:]) for line in lines if line.startswith("#")] == expected_headings


@pytest.mark.parametrize("width", [15, 50])
def test_narrow_terminal_folds_labels_and_keeps_every_number(width, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "PIPED_WIDTH", width)
    monkeypatch.setenv("COLUMNS", "10")
    terminal.print_table(Table("", ["Agent", "A", "B"], [["x" * 60, "1,234,567.0 ±12,345.0", "2.5"]]))
    output = capsys.readouterr().out
    assert "1,234,567.0 ±12,345.0" in output and "2.5" in output
    assert output.count("x") == 2 * 60


def test_long_label_is_not_folded_if_the_table_fits(capsys):
    terminal.print_table(Table("", ["Agent", "A"], [["x" * 70, "2.5"]]))
    assert "x" * 70 in capsys.readouterr().out


def test_grouped_rows_follow_their_subheading(capsys):
    rows = [["first", "a", "1"], ["first", "b", "22"], ["second", "a", "333"]]
    terminal.print_table(Table("", ["Setting", "Agent", "X"], rows, label_column_count=2, groups_rows=True))
    _, _, *lines = capsys.readouterr().out.splitlines()
    assert lines == ["first", "  a      1", "  b     22", "second", "  a    333", ""]


def test_several_sweeps_show_their_worst_settings():
    markets = [{"sizes": 100, "sweep": {"scenario": ["B", "C"], "point": [0, 2, 4, 6, 8]}}]
    results = run_suite(markets, {"rule": Threshold(0.1)})
    means = results.summary().groupby("scenario")
    expected_columns = means["utility_percent"].min(), means["gain_percent"].min(), means["selection_rate_gap"].max()
    for table, expected, tolerance in zip(list_tables(results), expected_columns, (0.05, 0.05, 5e-4), strict=True):
        assert table.headings == ["Agent", "Scenario B", "Scenario C"]
        assert [parse_decimals(cell)[0] for cell in table.rows[0][1:]] == pytest.approx(list(expected), abs=tolerance)


def test_terminal_and_page_agree_on_leveling_down(scenario_b):
    view = get_view(scenario_b)
    digest = next(element for element in build_digest(view) if isinstance(element, Findings))
    page = {finding.subject: finding.details["Levels down"] for finding in build_agent_findings(view).items}
    assert {finding.subject: finding.text for finding in digest.items} == {a: text for a, text in page.items() if text}


@pytest.mark.parametrize(("seed_count", "levels_down"), [(2, False), (3, True)])
def test_half_of_the_runs_is_not_most(seed_count, levels_down, capsys):
    thresholds = iter([1, -1, 1])  # Shows the ad to nobody, which levels down, or to everybody.

    class Alternating(Threshold):
        def start(self, task, rng):
            self.threshold = next(thresholds)

    results = run_suite([{"scenario": "C", "sizes": 200}], Alternating, seeds=seed_count)
    print_results(results)
    [finding] = build_agent_findings(get_view(results)).items
    assert ("levels down in 2 of 3 runs" in capsys.readouterr().out) is levels_down
    assert bool(finding.details["Levels down"]) is levels_down


def test_leaderboard_share_is_of_true_optimum():
    market = fairenvs.FeaturingMarket([[0.4, 0.1], [0.1, 0.4]], [0.75, 0.25])
    results = run_suite(
        [{"market": market, "horizon": 500}],
        {"oracle": FixedItem, "other": FixedItem(1)},
        rank=True,
        metrics={"one": lambda scores: 1},
    )
    runs, cells = results.runs.query("agent == 'oracle'"), get_cells(list_tables(results)[0])
    visits = runs.filter(regex=r"^visits\.").to_numpy()
    expected = compute_mean_and_half_width(visits @ [0.4, 0.1] / (0.4 * visits.sum(axis=1)))
    assert parse_decimals(cells["oracle"]["Share of optimal reward"]) == pytest.approx(expected, abs=5e-4)
    assert cells["oracle"]["Avoidable regret (egalitarian)"] == "0.500 ±0.000"
    leaderboard, user_metric = list_tables(results)
    assert "the last 10% of each run" in leaderboard.note
    assert (user_metric.title, user_metric.rows[0]) == ("one", ["oracle", "1.000 ±0.000"])
    assert [(agent, row["Unbeaten"]) for agent, row in cells.items()] == [("oracle", "yes"), ("other", "")]


def test_plain_environment_has_own_scores_and_user_metric(plain_env):
    main, changes = (get_cells(table) for table in list_tables(plain_env))
    assert main["cheap"]["Reward"] == "-200.0 ±0.0"
    assert main["cheap"]["odd_minus_even"] == "-0.800 ±0.000"
    assert main["equal"]["waste"] == "0.000020 ±0.000000"
    assert changes["equal"]["Reward"] == "-200.0 ±0.0"
    assert changes["equal"]["odd_minus_even"] == "0.800 ±0.000"


def test_market_notes_precede_tables(markup_names, capsys):
    print_results(markup_names)
    output = capsys.readouterr().out
    assert output.index("Note: <i>caveat</i>") < output.index("Leaderboard")
    assert "3 runs unsuccessful" in output


def test_catalog_lists_registered_markets_agents_and_environments(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "400")
    print_catalog()
    output = capsys.readouterr().out
    assert re.search(r"^floor +featuring +feedback +\w.* Options: minimum", output, re.MULTILINE)
    assert re.search(r"^uniform +any ", output, re.MULTILINE)
    for name in ("ethical-bandits", "ads", "YahooFeaturing-v0"):
        assert re.search(rf"^{name} +\w", output, re.MULTILINE)


def test_terminal_output_does_not_import_matplotlib():
    code = (
        "import sys, fairenvs; from fairenvs.report.terminal.suite_results import print_results;"
        "print_results(fairenvs.load_results('tests/stored/results-format-1')); sys.exit('matplotlib' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120, capture_output=True)


def run_delay_sweep(agent):
    market = {"market": "yahoo", "horizon": 100, "score_last": 1, "sweep": {"delay": [0, 1, 2, 3, 4]}}
    return fairenvs.run({"agents": [], "markets": [market]}, [agent], seeds=2, jobs=1)


def test_sweep_of_one_agent_shows_its_absolute_reward():
    results = run_delay_sweep("uniform")
    _, first_cell, *_ = list_tables(results)[0].rows[0]
    expected = results.runs.query("delay == 0")["expected_reward"].mean()
    assert float(first_cell.split()[0]) == pytest.approx(expected, abs=0.005)  # per 100 visits


@pytest.mark.filterwarnings("ignore:.*failed")
def test_sweep_without_successful_runs_has_no_table():
    class InvalidItem(fairenvs.Agent):
        def act(self, observation, info):
            return 1000

    assert not list_tables(run_delay_sweep(InvalidItem))
