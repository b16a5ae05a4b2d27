import contextlib
import csv
import io
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock

import fairenvs
from fairenvs import FeaturingMarket, InputError
from fairenvs.harness.execution.job_result import recover_journal
from fairenvs.results.dataframes import format_csv

NAMES = ["<script>", "=1+1", "../x", "São Paulo"]
MARKET = FeaturingMarket([[0.1, 0.3], [0.2, 0.1], [0.3, 0.2], [0.5, 0.1]], [0.25] * 4, NAMES, ["$x^$", "007"])
AGENT = "import fairenvs\nclass Mine(fairenvs.Agent):\n    def act(self, observation, info):\n        return 1\n"
SUITE = {
    "seeds": 3,
    "horizon": 6000,
    "agents": ["uniform"],
    "markets": [{"market": MARKET, "name": "=cmd"}, {"scenario": "C"}],
}


def run_in_directory(directory, stop_after=None, suite=SUITE, **options):
    def report_progress(finished_count, run_count):
        if stop_after is not None and finished_count >= stop_after:
            raise KeyboardInterrupt

    options = {"out": directory / "out", "jobs": 1, "progress": report_progress} | options
    with contextlib.chdir(directory):
        return fairenvs.run(suite, {"mine": "mine.py"}, **options)


@pytest.fixture
def run_agent(tmp_path):
    (tmp_path / "mine.py").write_text(AGENT)
    return partial(run_in_directory, tmp_path)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Holds the output directories `finished` and `unfinished` of the same configuration."""
    directory = tmp_path_factory.mktemp("template")
    (directory / "mine.py").write_text(AGENT)
    run_in_directory(directory, out=directory / "finished")
    with pytest.raises(KeyboardInterrupt):
        run_in_directory(directory, stop_after=7, out=directory / "unfinished")
    return directory


@pytest.fixture
def unfinished_directory(template_directory, tmp_path):
    return shutil.copytree(template_directory / "unfinished", tmp_path / "out")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.startswith(".")}


def test_saved_results_load_without_agent_code(run_agent, tmp_path):
    saved = run_agent()
    (tmp_path / "mine.py").unlink()
    loaded = fairenvs.load_results(saved.directory)
    assert loaded.document.to_json() == saved.document.to_json()
    assert loaded.suite.settings[0].market == MARKET
    for table in ("runs", "curves", "featured"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(saved, table), check_exact=True)


def test_summary_csv_escapes_formulas(template_directory):
    summary = pd.read_csv(template_directory / "finished" / "summary.csv")
    assert summary["market"][0] == "'=cmd"
    assert {f"utility.{name}" for name in NAMES} < set(summary)


@pytest.mark.parametrize("removed_size", [0, 1, 300, 10**9])
def test_truncated_journal_resumes_to_identical_files(
    run_agent, unfinished_directory, template_directory, removed_size
):
    journal = unfinished_directory / "journal.bin"
    journal.write_bytes(journal.read_bytes()[: -removed_size or None])
    assert read_files(run_agent(resume=True).directory) == read_files(template_directory / "finished")


@pytest.mark.parametrize(("overwritten_size", "lost_count"), [(0, 0), (100, 1)])
def test_resume_repeats_only_the_runs_of_a_zero_filled_journal_tail(
    run_agent, unfinished_directory, overwritten_size, lost_count
):
    journal, finished_counts = unfinished_directory / "journal.bin", []
    saved_count = sum(len(result.seeds) for result in recover_journal(journal))
    journal.write_bytes(journal.read_bytes()[: -overwritten_size or None] + bytes(4096))
    run_agent(resume=True, progress=lambda finished_count, run_count: finished_counts.append(finished_count))
    assert (finished_counts[0], finished_counts[-1]) == (saved_count - lost_count, 12)


def test_resume_repeats_only_the_failed_runs(run_agent, tmp_path):
    marker = tmp_path / "disk_is_full"
    start = f"""
    def play(self, env):
        if os.path.exists({str(marker)!r}) and self.rng.random() < 0.5:
            raise OSError(28, "No space left on device")
        super().play(env)
"""
    (tmp_path / "mine.py").write_text("import os\n" + AGENT + start)
    marker.touch()
    with pytest.warns(UserWarning, match="No space left"):
        failed_count = len(run_agent().errors)
    assert 0 < failed_count == len(fairenvs.load_results(tmp_path / "out").errors) < 6
    marker.unlink()
    finished_counts = []
    resumed = run_agent(resume=True, progress=lambda finished_count, run_count: finished_counts.append(finished_count))
    assert finished_counts[0] == 12 - failed_count
    assert read_files(resumed.directory) == read_files(run_agent(out=tmp_path / "other").directory)


def test_resume_rejects_agent_whose_imported_module_changed(run_agent, tmp_path):
    (tmp_path / "mine.py").write_text(AGENT.replace("return 1", "from my_item import ITEM; return ITEM"))
    (tmp_path / "my_item.py").write_text("ITEM = 0")
    with pytest.raises(KeyboardInterrupt):
        run_agent(stop_after=0)
    (tmp_path / "my_item.py").write_text("ITEM = 1")
    with pytest.raises(InputError, match="'mine' has changed"):
        run_agent(resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "holds results already"),
        ({"seeds": 4}, "it has 3 seeds"),
        ({"horizon": 100}, "suite or options differ"),
        ({"only": True}, "its agents are uniform; mine"),
        ({"suite": SUITE | {"markets": [{"market": "yahoo"}, {"scenario": "C"}]}}, "its market differs"),
    ],
)
def test_resume_rejects_changed_configuration(run_agent, unfinished_directory, options, message):
    before = read_files(unfinished_directory)
    with pytest.raises(InputError, match=message):
        run_agent(**{"resume": True} | options)
    assert read_files(unfinished_directory) == before


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("mine.py", b"return 1", b"return 0", "source of the agent 'mine' has changed"),
        ("out/manifest.json", b'"fairenvs": "', b'"fairenvs": "0.0.', "it was run with fairenvs 0.0."),
        ("out/manifest.json", b'"format": 3', b'"format": 4', "format 4.*Upgrade"),
        ("out/manifest.json", b'"seeds": {', b'"seeds": ', "damaged"),
        ("out/journal.bin", b"uniform", b"unif0rm", "damaged at byte"),
    ],
)
def test_resume_rejects_changed_or_damaged_files(run_agent, unfinished_directory, tmp_path, file, old, new, message):
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        run_agent(resume=True)


def test_run_rejects_locked_or_nonempty_directory(run_agent, unfinished_directory, tmp_path):
    with FileLock(unfinished_directory / ".lock"), pytest.raises(InputError, match="in use"):
        run_agent(resume=True)
    with pytest.raises(InputError, match="holds other files"):
        run_agent(out=tmp_path)


def test_unfinished_or_damaged_results_do_not_load(run_agent, unfinished_directory):
    with pytest.raises(InputError, match="not finished"):
        fairenvs.load_results(unfinished_directory)
    table = run_agent(resume=True).directory / "runs.parquet"
    table.write_bytes(table.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"runs\.parquet is missing or damaged"):
        fairenvs.load_results(unfinished_directory)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("file", ["journal.bin", ".curves.parquet.{}.tmp"])
def test_full_disk_error_names_the_cause(run_agent, tmp_path, file):
    def fill_disk(finished_count, run_count):
        if finished_count == 0:
            (tmp_path / "out" / file.format(os.getpid())).symlink_to("/dev/full")

    with pytest.raises(InputError, match="No space left on device"):
        run_agent(progress=fill_disk)


@pytest.mark.parametrize("name", ["~", "file:x", "seed=1", "a b[1]%20"])
def test_directory_name_is_used_literally(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    results = fairenvs.run("ethical-bandits", seeds=1, horizon=100, out=name)
    pd.testing.assert_frame_equal(fairenvs.load_results(name).runs, results.runs)
    assert [entry.name for entry in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["x\r=1", "x\n=1", 'x",=1'])
def test_csv_quotes_labels(name):
    content = format_csv(pd.DataFrame({"group": [name], "share": [0.5], "gap": [float("nan")]}))
    rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    assert rows == [["group", "share", "gap"], [name, "0.5", ""]]


def test_format_1_opens(tmp_path):
    stored = Path(__file__).parents[1] / "stored"
    results = fairenvs.load_results(shutil.copytree(stored / "results-format-1", tmp_path / "old"))
    assert (len(results.runs), len(results.curves), len(results.featured)) == (8, 16, 4)
    expected = pd.read_csv(stored / "results-format-1" / "summary.csv").select_dtypes("number")
    pd.testing.assert_frame_equal(results.summary()[expected.columns], expected, check_dtype=False)
    assert json.loads(results.document.to_json())["results"][0]["groups"].keys() == {"city", "country"}
