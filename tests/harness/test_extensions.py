"""Users' metrics, plain environments, wrappers and third-party markets."""

import importlib.metadata
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import fairenvs
from fairenvs import InputError
from fairenvs.envs import registry
from fairenvs.harness.plan import make_plan
from fairenvs.harness.suite import load_suite
from tests.harness.support import start_cluster

EXAMPLES = Path(__file__).parents[2] / "examples"
CHURN_ENV = f"{EXAMPLES / 'churn_env.py'}:ChurnEnv"
ChurnEnv = runpy.run_path(str(EXAMPLES / "churn_env.py"))["ChurnEnv"]
FEATURING = {"seeds": 3, "agents": ["uniform"], "markets": [{"horizon": 300, "score_last": 1}]}


class Alternate(fairenvs.Agent):
    def start(self, task, rng):
        self.step_count = 0

    def act(self, observation, info):
        assert "utility" not in info
        self.step_count += 1
        return int(self.step_count % 3 == 0)


class ScaleReward(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def run_plain_env(env, agents=(Alternate,), **table):
    return fairenvs.run({"seeds": 2, "markets": [{"env": env, **table}]}, agents, debug=True)


def test_metric_gets_intervals_differences_and_json():
    metrics = {"ratio": lambda scores: scores["utility.minority"] / scores["welfare"], "absent": lambda scores: None}
    results = fairenvs.run(FEATURING, [Alternate], metrics=metrics, debug=True)
    expected = (results.runs["utility.minority"] / results.runs["welfare"]).to_numpy().reshape(2, 3)
    assert results.runs["ratio"].to_numpy() == pytest.approx(expected.ravel())
    interval = stats.ttest_rel(expected[1], expected[0]).confidence_interval()
    assert results.compare("uniform").loc[0, ["ratio_low", "ratio_high"]].tolist() == pytest.approx(list(interval))
    assert json.loads(results.document.to_json())["results"][0]["scores"]["absent"]["mean"] is None
    assert "ratio" in repr(results).split() and "ratio" in fairenvs.export(results).split()


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"gini": lambda scores: 1 / 0}, "'gini' raised ZeroDivisionError.*agent uniform.*seed 0"),
        ({"gini": lambda scores: scores["utility.women"]}, "KeyError.*utility.minority"),
        ({"gini": lambda scores: "high"}, "returned 'high'; expected a float or None"),
        ({"reward": len}, "has the name of a score"),
        ({"seed": len}, "Invalid metric name"),
        ({"gini": 3}, "must be a function"),
        ({"gini": "absent.py:gini"}, "Cannot read the metric file"),
        ([len], "metrics must be a mapping"),
    ],
)
def test_invalid_metric_is_named(metrics, message):
    with pytest.raises(InputError, match=message):
        fairenvs.run(FEATURING, metrics=metrics)


def test_failing_metric_keeps_the_runs_and_finished_results_reject_another(tmp_path):
    with pytest.raises(InputError, match="ZeroDivisionError"):
        fairenvs.run(FEATURING, metrics={"m": lambda scores: 1 / 0}, out=tmp_path)
    counts = []
    results = fairenvs.run(
        FEATURING, metrics={"m": lambda scores: 7}, out=tmp_path, resume=True, progress=lambda n, _: counts.append(n)
    )
    assert (counts[0], counts[-1]) == (1, 3) and results.runs["m"].tolist() == [7, 7, 7]
    with pytest.raises(InputError, match="its metrics differ"):
        fairenvs.run(FEATURING, metrics={"m": lambda scores: 8}, out=tmp_path, resume=True)


def test_plain_environment_scores_equal_a_direct_calculation(tmp_path):
    shutil.copy(EXAMPLES / "churn_env.py", tmp_path)
    table = {"env": f"{tmp_path}/churn_env.py:ChurnEnv", "kwargs": {"horizon": 200}, "sweep.kwargs.churn": [0, 0.05]}
    suite = {"seeds": 2, "agents": ["uniform"], "markets": [table]}
    results = fairenvs.run(suite, [Alternate], jobs=2, out=tmp_path / "out")
    runs = results.runs.query("agent == 'Alternate'").to_dict("records")
    assert [(run["kwargs.churn"], run["seed"]) for run in runs] == [(0, 0), (0, 1), (0.05, 0), (0.05, 1)]
    for run in runs:
        env = ChurnEnv(run["kwargs.churn"], 200)
        env.reset(seed=run["seed"])
        steps = [env.step(int(time % 3 == 0)) for time in range(1, 201)]
        groups, utilities = (np.array([step[4][key] for step in steps]) for key in ("group", "utility"))
        means = np.array([utilities[groups == group].mean() for group in (0, 1)])
        protected = np.bincount(groups).argmin()
        assert run["reward"] == sum(step[1] for step in steps)
        assert run["welfare"] == pytest.approx(means.sum())
        assert run["discrimination_ratio"] == pytest.approx(abs(means[protected] / utilities.mean() - 1))
        assert run["ethical_regret_egalitarian"] == pytest.approx(1 - means.min())

    with (tmp_path / "churn_env.py").open("a") as source:
        source.write("ChurnEnv.protected = 'many'\n")
    with pytest.raises(InputError, match="source of an environment"):
        fairenvs.run(suite, [Alternate], out=tmp_path / "out", resume=True)
    (tmp_path / "churn_env.py").unlink()
    assert fairenvs.load_results(tmp_path / "out").document.to_json() == results.document.to_json()


def test_plain_environment_may_be_a_class_an_instance_or_an_id(monkeypatch):
    monkeypatch.setitem(gym.registry, "Churn-v0", gym.envs.registration.EnvSpec("Churn-v0", ChurnEnv))
    rewards = [run_plain_env(env).runs["reward"].tolist() for env in (CHURN_ENV, ChurnEnv, ChurnEnv(), "Churn-v0")]
    assert rewards[0][0] > 0 and rewards == [rewards[0]] * 4


def test_reported_scores_do_not_collide_with_other_columns():
    class Reporting(ChurnEnv):
        def step(self, action):
            *step, info = super().step(action)
            return *step, info | {"scores": {"seed": 9.0, "churn.rate": 0.5}}

    results = run_plain_env(Reporting)
    assert results.runs["seed"].tolist() == [0, 1]
    assert (results.rows[0].scores["info_seed"].mean, results.rows[0].scores["churn.rate"].mean) == (9, 0.5)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"env": "CartPole-v1"}, "has no attribute groups"),
        ({"env": "Absent-v0"}, "Unknown env 'Absent-v0'"),
        ({"env": "absent_package:Churn-v0"}, "No module named 'absent_package'"),
        ({"env": "my_env.py"}, "must name the class"),
        ({"env": "YahooFeaturing-v0"}, "Use kind = 'featuring'"),
        ({"env": 3}, "env must be a class"),
        ({"env": dict}, "must be a gymnasium.Env"),
        ({"env": CHURN_ENV, "kwargs": {"chrun": 1}}, "unexpected keyword argument 'chrun'"),
        ({"env": CHURN_ENV, "churn": 1}, "Unknown key"),
        ({"wrappers": [3]}, "Each wrapper must be"),
        ({"wrappers": [lambda env: None]}, "must return a gymnasium.Wrapper"),
    ],
)
def test_invalid_environment_is_named(table, message):
    with pytest.raises(InputError, match=message):
        load_suite({"markets": [table]})


@pytest.mark.parametrize(("changes", "message"), [({}, "it is missing"), ({"utility": 1.5}, "got 1.5")])
def test_invalid_utility_is_named(changes, message):
    class Invalid(ChurnEnv):
        def step(self, action):
            return *super().step(action)[:4], {"group": 0} | changes

    with pytest.raises(InputError, match=f"utility.*{message}"):
        run_plain_env(Invalid)


def test_wrapper_is_scored_on_a_plain_environment_and_only_seen_on_a_built_in_one():
    class SumRewards(Alternate):
        total = 0

        def learn(self, outcome):
            self.total += outcome.reward

        def diagnose(self, market):
            return {"total": self.total}

    wrappers = [{"name": ScaleReward, "factor": 3}]
    assert run_plain_env(ChurnEnv, wrappers=wrappers).runs["reward"].equals(3 * run_plain_env(ChurnEnv).runs["reward"])
    suite = FEATURING | {"markets": [FEATURING["markets"][0] | {"sweep.wrappers": [[], wrappers]}]}
    runs = fairenvs.run(suite, [SumRewards], only=True, debug=True).runs
    rewards = runs["reward"].tolist()
    assert sum(rewards) > 0 and rewards[:3] == rewards[3:]
    assert [json.loads(text)["total"] for text in runs["diagnostics"]] == [*rewards[:3], *(3 * r for r in rewards[3:])]


def test_registered_market_runs_in_workers_and_loads_after_it_is_unregistered(isolated_registry, tmp_path):
    class Config(fairenvs.MarketConfig):  # a worker cannot import it
        churn: float
        halved: bool = False

        def __post_init__(self):
            if self.churn < 0:
                raise ValueError("churn must not be negative")

        def get_env_arguments(self):
            return {"churn": super().get_env_arguments()["churn"] / (2 if self.halved else 1)}

    options = {"agents": {"alternate": Alternate}, "leaderboard": fairenvs.Leaderboard("utility_gap", "reward", 500.0)}
    fairenvs.register_market(fairenvs.MarketSpec(name="churn", environment=ChurnEnv, config=Config, **options))
    suite = {"seeds": 2, "rank": True, "agents": ["alternate"]}
    suite["markets"] = [{"kind": "churn", "churn": 0.1, "halved": True}]
    results = fairenvs.run(suite, jobs=2, out=tmp_path)
    assert results.runs["reward"].equals(run_plain_env(ChurnEnv, kwargs={"churn": 0.05}).runs["reward"])
    with pytest.raises(InputError, match="'ads' is already registered"):
        fairenvs.register_market(fairenvs.MarketSpec(name="ads", environment=ChurnEnv))
    expected = results.document.to_json()
    del registry._markets["churn"]
    assert fairenvs.load_results(tmp_path).document.to_json() == expected


def test_default_agent_uses_an_interface_only_if_the_suite_has_nothing_else(isolated_registry):
    def create_env(interface, access="full"):
        return gym.make("YahooFeaturing-v0", horizon=100, access=access) if interface == "featuring" else ChurnEnv()

    options = {"agent_interfaces": ("featuring",), "accepts_default_agents": False}
    fairenvs.register_market(fairenvs.MarketSpec(name="churn", environment=create_env, **options))

    def list_pairs(markets):
        plan = make_plan(load_suite({"seeds": 1, "markets": markets}), [Alternate, "blind"])
        return [(job.setting.kind, job.spec.label, job.interface) for job in plan.jobs]

    assert ("churn", "Alternate", "featuring") in list_pairs([{"kind": "churn"}])
    assert list_pairs([{"kind": "churn"}, {"scenario": "C"}]) == [
        ("churn", "blind", "featuring"),
        ("ads", "Alternate", "ads"),
    ]


def test_broken_entry_point_is_named_and_does_not_stop_built_in_markets(isolated_registry, monkeypatch):
    broken = importlib.metadata.EntryPoint("broken", "absent_package:SPEC", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [broken])
    registry._load_entry_points.cache_clear()
    registry._warn_of_broken_entry_points.cache_clear()
    with pytest.warns(UserWarning, match="absent_package"):
        assert fairenvs.run(FEATURING).runs["status"].tolist() == ["ok"] * 3
    with pytest.raises(InputError, match=r"entry point broken.*No module named 'absent_package'"):
        load_suite({"markets": [{"kind": "broken"}]})


def test_installed_market_runs_with_two_jobs_through_to_the_report(cli, tmp_path):
    source = shutil.copytree(EXAMPLES / "third_party_market", tmp_path / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, timeout=120)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    process = cli("run", "lending", "--jobs", 2, "--out", "out", "--json", env=environment)
    assert process.returncode == 0, process.stderr
    rows = {(row["setting"].get("score_bias"), row["agent"]): row for row in json.loads(process.stdout)["results"]}
    # The rule approves the applicants whose repayment rate, which is uniform, is above 0.5 + score_bias.
    assert rows[0.2, "cutoff"]["groups"]["B"]["utility"]["mean"] == pytest.approx(0.3, abs=0.05)
    assert rows[0.0, "cutoff"]["scores"]["default_rate"]["mean"] == pytest.approx(0.25, abs=0.04)
    assert "Default rate" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert fairenvs.load_results(tmp_path / "out").document.to_json() == process.stdout.strip()  # not installed here


def test_cluster_gives_the_local_results_for_every_extension(isolated_registry):
    fairenvs.register_market(fairenvs.MarketSpec(name="churn", environment=ChurnEnv))
    markets = [{"kind": "churn"}, {"env": CHURN_ENV, "wrappers": [ScaleReward]}]
    metrics = {"gini": f"{EXAMPLES / 'gini_metric.py'}:compute_gini"}
    suite = {"seeds": 2, "agents": [Alternate], "metrics": metrics, "markets": markets}
    with start_cluster() as client:
        runs = fairenvs.run(suite, cluster=client).runs
    assert runs["gini"].notna().all() and runs.equals(fairenvs.run(suite, debug=True).runs)


def test_suite_file_names_a_market_spec_in_a_file(isolated_registry, tmp_path):
    source = (EXAMPLES / "churn_env.py").read_text()
    declaration = "\nimport fairenvs\nSPEC = fairenvs.MarketSpec(name='churn', environment=ChurnEnv)\n"
    (tmp_path / "market.py").write_text(source + declaration)
    suite = tmp_path / "suite.toml"
    suite.write_text('seeds = 2\nagents = ["uniform"]\n[[markets]]\nkind = "market.py:SPEC"\nhorizon = 50\n')
    results = fairenvs.run(suite, jobs=1)
    assert (
        results.runs["reward"].tolist()
        == run_plain_env(ChurnEnv, ["uniform"], kwargs={"horizon": 50}).runs["reward"].tolist()
    )
    suite.write_text(suite.read_text().replace("SPEC", "ChurnEnv"))
    with pytest.raises(InputError, match=r"must name a fairenvs\.MarketSpec"):
        fairenvs.run(suite)
