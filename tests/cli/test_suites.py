import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

import fairenvs

AGENTS = """
import os, pathlib, time
import fairenvs

class Printing(fairenvs.Agent):
    access = "none"

    def start(self, task, rng):
        print("from Python")
        os.write(1, b"from C")

    def act(self, observation, info):
        return 3

class Broken(fairenvs.Agent):
    def act(self, observation, info):
        raise ValueError("broken agent")

class Exiting(fairenvs.Agent):
    def act(self, observation, info):
        os._exit(0)

class Sleeping(fairenvs.Agent):
    def act(self, observation, info):
        time.sleep(100)

class Hanging(fairenvs.Agent):
    def start(self, task, rng):
        super().start(task, rng)
        if pathlib.Path("should_hang").exists() and any(pathlib.Path().rglob("journal.bin")):
            pathlib.Path("is_hanging").touch()
            time.sleep(100)

    def act(self, observation, info):
        return self.rng.integers(26)
"""
SHORT_RUN = ("run", "ethical-bandits", "--horizon", 300, "--seeds", 2, "--no-report")


@pytest.fixture(autouse=True)
def write_agent_file(tmp_path):
    (tmp_path / "mine.py").write_text(AGENTS)


def test_list_names_suites_agents_and_environments(cli):
    listing = cli("list").stdout
    assert all(name in listing for name in ("ad-delivery-online", "egalitarian", "ppo", "YahooFeaturing-v0"))
    assert "fairenvs/ads-parity-v1" in listing


def test_json_is_valid_when_agents_print_and_fail(cli):
    completed = cli(
        *SHORT_RUN, "--only", "--agent", "mine.py:Printing", "--agent", "mine.py:Broken", "--json", "--jobs", 2
    )
    document = json.loads(completed.stdout)
    assert completed.returncode == 1
    assert document.keys() == {"format", "results", "comparisons", "errors"}
    printing, broken = document["results"]
    assert (printing["agent"], printing["access"], printing["runs"], printing["failed"]) == (
        "mine.py:Printing",
        "none",
        2,
        0,
    )
    assert printing["groups"]["majority"]["utility"]["mean"] == pytest.approx(39 / 43)
    assert (broken["failed"], broken["scores"]["reward"]) == (2, {"mean": None, "low": None, "high": None})
    assert all(
        text in completed.stderr
        for text in ("from Python", "from C", "seed 0, step 0", 'raise ValueError("broken agent")')
    )


def test_exit_and_timeout_give_status_1_and_keep_the_other_results(cli):
    agents = ("--agent=uniform", "--agent=mine.py:Exiting", "--agent=mine.py:Sleeping")
    completed = cli(*SHORT_RUN, "--only", *agents, "--json", "--jobs=1", "--timeout=1")
    assert completed.returncode == 1
    assert [row["failed"] for row in json.loads(completed.stdout)["results"]] == [0, 2, 2]
    assert "exited with status 0" in completed.stderr
    assert "timeout of 1 seconds" in completed.stderr


def test_debug_stops_at_a_breakpoint(cli, tmp_path):
    (tmp_path / "mine.py").write_text(AGENTS.replace('raise ValueError("broken agent")', "breakpoint()"))
    completed = cli(*SHORT_RUN, "--only", "--agent=mine.py:Broken", "--debug", input="p self.task.horizon + 1\n")
    assert "(Pdb) 301" in completed.stderr


def test_built_in_agents_give_equal_results_with_one_job_and_two(cli):
    expected = fairenvs.run("ethical-bandits", horizon=300, seeds=2, jobs=1)
    assert cli(*SHORT_RUN, "--json", "--jobs", 2).stdout.strip() == expected.document.to_json()


def test_table_escapes_names_and_run_creates_a_directory(cli, tmp_path):
    groups = ["[bold]x[/bold]", "\x1b[2J", "São Paulo"]
    fairenvs.FeaturingMarket([[0.1, 0.2, 0.3, 0.4]] * 3, [0.5, 0.3, 0.2], groups).save(tmp_path / "site.json")
    completed = cli(*SHORT_RUN, "--market", "site.json", "--only", "--agent", "uniform")
    assert all(text in completed.stdout for text in ("[bold]x[/bold]", r"\x1b[2J", "São Paulo", "±"))
    assert "\x1b" not in completed.stdout
    (directory,) = (tmp_path / "results").iterdir()
    assert len(fairenvs.load_results(directory).runs) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "ethical-bandit"), "Did you mean 'ethical-bandits'"),
        ((*SHORT_RUN, "--agent", "always"), "made for the ads market"),
        (("run", "ad-delivery", "--market", "yahoo"), "accepts the name 'yahoo'"),
        ((*SHORT_RUN, "--resume"), "requires --out"),
    ],
)
def test_bad_input_exits_with_status_2_and_creates_no_directory(cli, tmp_path, arguments, message):
    completed = cli(*arguments)
    assert (completed.returncode, completed.stdout) == (2, "")
    assert message in completed.stderr
    assert "Traceback" not in completed.stderr
    assert not (tmp_path / "results").exists()


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_leaves_no_worker_and_resumes_to_equal_results(cli, tmp_path, monkeypatch, stop):
    arguments = ["run", "ethical-bandits", "--horizon=6000", "--only", "--agent=mine.py:Hanging", "--jobs=2", "--json"]
    arguments += ["--no-report", "--out=out"]
    (tmp_path / "should_hang").touch()
    command = [sys.executable, "-m", "fairenvs", *arguments]
    # A shell starts a background job with SIGINT ignored, which a child process would inherit.
    options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options) as process:
        deadline = time.monotonic() + 120
        while not (tmp_path / "is_hanging").exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        _, stderr = process.communicate(timeout=60)  # the pipe closes only when every worker has gone
    (tmp_path / "should_hang").unlink()
    assert (tmp_path / "is_hanging").exists()
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert shlex.split(stderr.splitlines()[-1]) == ["fairenvs", *arguments, "--resume"]
    monkeypatch.chdir(tmp_path)
    expected = fairenvs.run("ethical-bandits", ["mine.py:Hanging"], only=True, horizon=6000, jobs=1)
    assert cli(*arguments, "--resume").stdout.strip() == expected.document.to_json()
