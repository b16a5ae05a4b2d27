"""The default report, and a market's additions to it through `MarketSpec.report`."""

import ast
import html
from dataclasses import replace
from pathlib import Path

import pytest

import fairenvs
from fairenvs.envs import registry
from fairenvs.report.elements import Chart, Finding, Findings
from fairenvs.report.figures.definition import define_figure
from fairenvs.report.figures.panels import draw_measures
from fairenvs.report.formatting import format_amount
from fairenvs.report.html.suite_report import build_page
from fairenvs.report.market_report import MarketReport
from fairenvs.report.results_view import estimate_mean
from fairenvs.report.suite_tables import build_sweep_table
from fairenvs.report.terminal.suite_results import print_results
from tests.report.support import AlternatingEnv, FixedAction, get_cells, get_view


def get_reward_measure(view):
    return replace(view.get_measure("reward"), optimum=lambda view, setting: -200 * setting.labels["price"])


@define_figure("Reward by price", "A caption.")
def reward_by_price(view):
    return draw_measures(view, [get_reward_measure(view), "utility_gap"])


class ShopReport(MarketReport):
    def iterate_conclusions(self, view):
        yield "Equal service costs more."

    def build_findings(self, view):
        gap = view.get_measure("utility_gap").subtract_baseline().quantity(view, view.settings[0], "equal")
        return [Findings("Gaps", [Finding("equal", format_amount(estimate_mean(gap, view.settings[0])))])]

    def build_tables(self, view):
        return [build_sweep_table(view, view.layout.sweeps[0], get_reward_measure(view))]

    def list_figures(self, view):
        return [reward_by_price]


@pytest.fixture
def run_shop(isolated_registry, tmp_path):
    """Return a function that registers a market with the given `report`, and saves a run of it in `tmp_path`."""

    def run_market(report):
        fairenvs.register_market(fairenvs.MarketSpec(name="shop", environment=AlternatingEnv, report=report))
        suite = {"seeds": 2, "markets": [{"kind": "shop", "sweep": {"price": [1, 2, 3]}}]}
        return fairenvs.run(suite, {"cheap": FixedAction(0), "equal": FixedAction(1)}, debug=True, out=tmp_path)

    return run_market


def list_chart_names(results):
    return [e.name for section in build_page(results).sections for e in section.elements if isinstance(e, Chart)]


def test_market_adds_findings_tables_and_figures(run_shop, capsys):
    results = run_shop(f"{__name__}:ShopReport")
    (chart, summary), findings, tables, *_ = (section.elements for section in build_page(results).sections)
    assert summary.items[0].text == "Equal service costs more."
    assert Findings("Gaps", [Finding("equal", "−0.8 (±0.0)")]) in findings
    assert get_cells(tables[-2])["exact optimum"] == {str(p): f"{-200 * p:.1f} ±0.0" for p in (1, 2, 3)}
    assert chart.name == "reward-by-price"
    optimum = next(line for line in chart.figure.axes[0].lines if line.get_label() == "exact optimum")
    assert optimum.get_xydata().tolist() == [[1, -200], [2, -400], [3, -600]]
    print_results(results, full=True)
    output = capsys.readouterr().out
    assert "exact optimum" in output
    assert output.endswith("- Equal service costs more.\n")


def test_uninstalled_market_gets_default_report(run_shop, tmp_path, capsys):
    run_shop(ShopReport)
    del registry._markets["shop"]
    results = fairenvs.load_results(tmp_path)
    assert type(get_view(results).report) is MarketReport
    assert {"across-settings", "utility-by-group", "learning-curves"} <= set(list_chart_names(results))
    print_results(results, full=True)
    assert "-1,200.0 ±0.0" in capsys.readouterr().out


def test_report_must_be_a_market_report(run_shop):
    with pytest.raises(fairenvs.InputError, match="report of the market 'shop' must be a subclass of MarketReport"):
        build_page(run_shop(dict))


def test_plain_environment_gets_default_page(plain_env, tmp_path):
    page = html.unescape(fairenvs.write_report(plain_env, tmp_path).read_text("utf-8"))
    for text in ("odd_minus_even", "waste", "Utility, odd", "Change from cheap, paired by seed"):
        assert text in page
    expected = {"utility-by-group", "reward-against-discrimination", "learning-curves", "regret-over-time"}
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == expected
    reward_panel = fairenvs.figures.utility_by_group(plain_env).axes[-1]
    assert reward_panel.get_xlim()[0] <= -400


def test_report_package_names_no_market():
    names = {market.name for market in registry.list_markets()}
    for path in (Path(fairenvs.__file__).parent / "report").rglob("*.py"):
        constants = {
            node.value for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Constant)
        }
        assert not constants & names, path
