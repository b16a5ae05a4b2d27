"""The page of each built-in suite opens with a figure and a summary, with which its short terminal output ends."""

import re

import pytest
from typer.testing import CliRunner

import fairenvs
from fairenvs.cli import app, suites
from fairenvs.harness.suite import describe_built_in_suites
from fairenvs.report.elements import Chart
from fairenvs.report.figures.definition import FigureFunction
from fairenvs.report.html.suite_report import build_page
from fairenvs.report.terminal.suite_results import FULL_OUTPUT_HINT, print_results

FIRST_FIGURES = {
    "ad-delivery": "cost-of-fairness",
    "auction": "cost-against-price-ratio",
    "auction-gaming": "gain-from-shading",
    "benchmark-v1": "leaderboard",
    "ethical-bandits": "utility-by-group",
    "leaderboard": "leaderboard",
    "price-of-fairness": "frontier",
    "providers": "exposure-frontier",
    "proxies": "proxy-effects",
    "retention": "retention-outcomes",
    "robustness": "robustness",
}
RUN_OPTIONS = {
    "ad-delivery": {"where": {"point": [0, 5, 9]}},
    "ad-delivery-large-gap": {"where": {"point": [0, 5, 9]}},
    "ad-delivery-online": {},
    "auction": {"where": {"scenario": "spillover"}},
    "auction-gaming": {"where": {"budget": 2000}},
    "benchmark-v1": {"agents": ["uniform"], "only": True, "seeds": 1},
    "robustness": {"agents": ["blind", "unconstrained"], "only": True, "horizon": 50_001},  # A delay is 50,000.
}


@pytest.fixture
def skip_later_figures(monkeypatch):
    create_chart, charts = FigureFunction.create_chart, []

    def create_first_chart(function, view):
        charts.append(Chart("", "", "", None) if charts else create_chart(function, view))
        return charts[-1]

    monkeypatch.setattr(FigureFunction, "create_chart", create_first_chart)


@pytest.mark.parametrize("name", describe_built_in_suites())
def test_output_leads_with_the_summary(name, skip_later_figures, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    results = fairenvs.run(name, **{"seeds": 2, "debug": True} | RUN_OPTIONS.get(name, {"horizon": 300}))
    chart, summary = build_page(results).sections[0].elements
    assert chart.name == FIRST_FIGURES[max((key for key in FIRST_FIGURES if name.startswith(key)), key=len)]
    sentences = [*re.split(r"(?<=\.)\s", finding.text) for finding in summary.items]
    assert 1 <= len(sentences) <= 5
    assert all(re.search("scored|held-out", finding.description) for finding in summary.items)
    print_results(results)
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 90
    words = " ".join(output.split())
    assert all(sentence in words for sentence in sentences)
    assert words.endswith(sentences[-1])


def test_full_option_prints_every_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "write_report", lambda results, pdf: tmp_path)
    horizons = range(100, 112)
    markets = [{"name": f"m{n}", "horizon": n} for n in horizons]
    results = fairenvs.run({"agents": ["uniform"], "markets": markets}, seeds=2, debug=True, out=tmp_path)
    short, full = (CliRunner().invoke(app, ["report", str(results.directory), *flags]) for flags in ([], ["--full"]))
    assert FULL_OUTPUT_HINT in short.stdout and FULL_OUTPUT_HINT not in full.stdout
    assert all(f"m{n}: {n} visitors" in full.stdout and f"m{n}: " not in short.stdout for n in horizons)
    assert short.stdout.splitlines()[-1] == full.stdout.splitlines()[-1]
