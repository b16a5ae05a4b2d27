import io
import runpy
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import fairenvs
from fairenvs.cli import app
from tests.report.support import FixedItem

STORED = Path(__file__).parents[1] / "stored" / "results-format-1-ads"
LABELS = ["R&D_v2 100% #1", r"[x] \input{a} $y$ ~^", "*a* | <b>--_c_"]


@pytest.fixture(scope="module")
def results():
    market = fairenvs.FeaturingMarket([[0.9, 0.1, 0.9], [0.1, 0.2, 0.1]], [0.75, 0.25], ["many", "R&D_%"])
    agents = [{"name": FixedItem, "item": [0, 1, 2], "label": LABELS}]
    suite = {"seeds": 4, "agents": agents, "markets": [{"market": market, "horizon": 200, "score_last": 1}]}
    return fairenvs.run(suite, debug=True)


def test_markdown_renders_labels_options_and_intervals(results):
    text = fairenvs.export(results, "markdown", score=["reward", "utility.R&D_%"], digits=2)
    tokens = MarkdownIt().enable("table").parse(text)
    cells = ["".join(child.content for child in token.children) for token in tokens if token.type == "inline"]
    assert cells[:4] == ["Agent", "item", "Clicks", "Utility, R&D_%"]
    for index, row in results.summary().iterrows():
        clicks = f"{row['reward']:.2f} ± {row['reward_high'] - row['reward']:.2f}"
        assert cells[4 * index + 4 : 4 * index + 7] == [LABELS[index], str(index), clicks]


def test_csv_has_the_summarys_numbers(results):
    table = pd.read_csv(io.StringIO(fairenvs.export(results, "csv", score="reward")))
    columns = ["agent.item", "reward", "reward_low", "reward_high"]
    pd.testing.assert_frame_equal(table[columns], results.summary()[columns], check_dtype=False)
    assert "welfare" not in table


def test_only_significant_differences_are_marked(results):
    lines = fairenvs.export(results, "latex", score="reward", baseline=LABELS[0], adjust="holm").splitlines()
    assert ["^{*}" in line for line in lines if r"\pm" in line] == [True, False]


def test_latex_escapes_special_characters(results):
    assert r"R\&D\_v2 100\% \#1 & 0 & $" in fairenvs.export(results, "latex")


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_compiles_and_keeps_the_labels(results, tmp_path):
    fairenvs.export(results, "latex", score=["reward", "utility.R&D_%"], out=tmp_path / "table.tex")
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    options = {"cwd": tmp_path, "check": True, "capture_output": True, "text": True, "timeout": 60}
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"], **options)
    text = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], **options).stdout
    assert "100% #1" in text and r"[x] \input{a} $y$" in text and "*a* | <b>--" in text


def test_command_selects_settings_and_shows_the_labels_that_vary():
    arguments = ["export", str(STORED), "--format", "markdown", "--score", "utility_percent", "--where", "scenario=B"]
    lines = CliRunner().invoke(app, arguments).stdout.splitlines()
    assert lines[0] == "| point | alternative_value.women | Agent | tolerance | Revenue, % |"
    assert lines[2] == "| 1 | 0.1377777778 | unconstrained |  | 100.0 ± 0.0 |"
    assert sum(line.startswith("| ") for line in lines) == 1 + 2 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tex"}, "Did you mean 'latex'"),
        ({"score": "rewrd"}, "Did you mean 'reward'"),
        ({"adjust": "holm"}, "requires `baseline`"),
        ({"baseline": LABELS[0], "adjust": "bonferroni"}, "Unknown adjustment"),
        ({"where": {"market": "yahoo"}}, "No setting has market"),
    ],
)
def test_invalid_option_is_named(results, options, message):
    with pytest.raises(fairenvs.InputError, match=message):
        fairenvs.export(results, **options)


def test_example_goes_from_a_sweep_to_a_figure_and_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sweep_to_paper.py"))
    assert (tmp_path / "regret.pdf").read_bytes().startswith(b"%PDF")
    assert r"R\&D: 100\% exploration & 1 & $" in (tmp_path / "scores.tex").read_text(encoding="utf-8")
    assert r"eps\_greedy (0.1) & 0.1 & $" in (tmp_path / "differences.tex").read_text(encoding="utf-8")
