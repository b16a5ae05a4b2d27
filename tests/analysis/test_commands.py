import json

import pandas as pd
import pytest
from typer.testing import CliRunner

import fairenvs
from fairenvs.analysis.result import replace_parameters_with_flags
from fairenvs.cli import app

LOG = "log.csv --group group --item item --click click"
COMMANDS = {
    f"market {LOG} --out": ("4,000 visits", "logged"),
    f"evaluate {LOG}": ("self-normalised IPW", "proportional-mix"),
    "audit log.csv --group group --shown click": ("Settlement score", "logged"),
    "thresholds log.csv --group group --score propensity --click-value 1 --alternative-value 0.1 --no-report --out": (
        "unconstrained",
        "for-parity",
    ),
}


@pytest.fixture(autouse=True)
def log(sample_log, small_market, tmp_path, monkeypatch):
    sample_log(small_market, 4000).replace({"propensity": {1 / 3: 0.3}}).to_csv(tmp_path / "log.csv")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_prints_tables_or_one_json_document(command):
    expected_text, last_agent = COMMANDS[command]
    tables, document = (
        CliRunner().invoke(app, command.replace("--out", f"--out {name}") + flags, catch_exceptions=False)
        for name, flags in (("first", ""), ("second", " --json"))
    )
    assert expected_text in tables.stdout and "women" in tables.stdout
    assert list(json.loads(document.stdout)) == ["format", "results", "comparisons", "errors"]
    assert json.loads(document.stdout)["results"][-1]["agent"] == last_agent


def test_invalid_input_exits_with_one_message(cli):
    result = cli("audit", "log.csv", "--group", "sex", "--shown", "click")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "'group', 'item', 'click'" in result.stderr


def test_second_value_without_its_option_gets_hint(cli):
    command = "thresholds log.csv --group group --score propensity --click-value 1"
    result = cli(*command.split(), "--alternative-value", "men=0.5", "women=0.7")
    assert result.returncode == 2
    assert "women=0.7. If that is a further value of an option, repeat the option" in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_command_counts_rows_that_where_left_out(command, tmp_path):
    log = pd.read_csv("log.csv")
    log.assign(country=["fr"] * 1234 + ["de"] * 2766).to_csv("log.csv")
    arguments = command.replace("--no-report --out", "--out").replace("--out", "--out output")
    if command.startswith("audit"):
        arguments += " --out output"
    result = CliRunner().invoke(app, f"{arguments} --where country=de --json", catch_exceptions=False)
    assert json.loads(result.stdout)["results"][0]["diagnostics"]["filtered_row_count"] == 1234
    assert "--where left out 1,234 rows of log.csv" in result.stderr
    saved_files = {"market": ["output"], "evaluate": []}.get(
        command.split()[0], ["output/report.html", "output/summary.csv"]
    )
    for name in saved_files:
        assert "left out 1,234 rows" in (tmp_path / name).read_text("utf-8")


def test_results_display_as_tables_with_escaped_text():
    name = "<img src=x onerror=alert(1)>"
    log = pd.read_csv("log.csv").replace({"women": name}).assign(n=5)
    results = [
        fairenvs.audit(log, group="group", shown="click"),
        fairenvs.audit(log, group="group", ad="group", impressions="n", eligible={"men": 0.5, name: 0.5}),
        fairenvs.evaluate(log, group="group", item="item", click="click", agent="uniform", only=True),
        fairenvs.compare_thresholds(
            log, group="group", score="propensity", click_value=1, alternative_value=0.1, held_out=False
        ),
    ]
    for result in results:
        html = result._repr_html_()
        assert "<table>" in html and "&lt;img src=x" in html and "<img" not in html


def test_backticks_in_a_name_are_not_rewritten_as_flag():
    assert replace_parameters_with_flags("No column '`age`'. See `cut`.") == "No column '`age`'. See --cut."
