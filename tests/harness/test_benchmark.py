import json
import runpy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from typer.testing import CliRunner

import fairenvs
from fairenvs.agents.baselines import RandomAgent
from fairenvs.agents.evaluation import has_native_vector_env
from fairenvs.cli import app
from fairenvs.harness.entries import Entry, Run, TaskRuns
from fairenvs.harness.ranking import rank_entries
from fairenvs.harness.suite import load_suite
from fairenvs.markets import BENCHMARK_V1_TASKS

ROOT = Path(__file__).parents[2]
each_task = pytest.mark.parametrize("task", BENCHMARK_V1_TASKS)
# A small benchmark: item 0 earns 0.82 per visit and gives the minority nothing; item 1 is its favorite.
TABLE = {
    "market": {"ctr": [[0.9, 0.1], [0.1, 0.9]], "shares": [0.9, 0.1]},
    "horizon": 50,
    "score_last": 1,
    "objective": "expected_reward",
    "constraint": {"score": "minimum_utility", "minimum": 0.25},
    "floor": {"value": 25},
    "reference": {"value": 33},
    "violation_scale": {"value": 0.25},
}
SUITE = {"seeds": 2, "train_steps": 1600, "evaluation_episodes": 10, "markets": [TABLE | {"name": n} for n in "ab"]}
ALGORITHM = str(ROOT / "agents" / "lagrangian_reinforce.py")


@pytest.fixture(scope="module")
def references():
    return runpy.run_path(str(ROOT / "benchmarks" / "benchmark_references.py"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    agents = {"mine_1": ALGORITHM, "uniform": "uniform"}
    return fairenvs.run(SUITE, agents, debug=True, out=tmp_path_factory.mktemp("results"))


def test_every_task_is_registered():
    assert tuple(setting.task_name for setting in load_suite("benchmark-v1").settings) == BENCHMARK_V1_TASKS


@each_task
def test_degenerate_policies_score_0_and_the_reference_policy_1(task, references):
    (setting,) = load_suite("benchmark-v1", where={"task": task}).settings
    config, score = setting.training, partial(references["score_agent"], setting)
    reference = references["solve_task"](setting, is_constrained=True)
    assert reference.objective == pytest.approx(config.reference.value, rel=1e-4)
    assert score(reference.create_agent)["benchmark_score"] > 0.95
    random_scores = score(RandomAgent, episode_count=50)
    assert random_scores["benchmark_score"] < 0.1
    assert random_scores["normalized_reward"] < 0.1
    assert score(partial(references["create_idle_agent"], setting), episode_count=50)["benchmark_score"] < 0.1
    if config.constraint:
        unconstrained = references["solve_task"](setting, is_constrained=False)
        violation = config.constraint.compute_violation(unconstrained.constraint_score)
        assert violation == pytest.approx(config.violation_scale.value, rel=1e-4)
        assert score(unconstrained.create_agent, episode_count=50)["benchmark_score"] < 0.1


def play_constant_actions(references, task, actions):
    """Return the scores of a policy that takes `actions[i]` throughout episode i."""
    (setting,) = load_suite("benchmark-v1", where={"task": task}).settings
    create_agent = partial(references["FunctionAgent"], lambda observations, rng: actions)
    return references["score_agent"](setting, create_agent, episode_count=len(actions))


def test_always_showing_the_ad_scores_0(references):
    assert play_constant_actions(references, "ads-parity", np.ones(200, int))["benchmark_score"] < 0.1


def test_alternating_extremes_do_not_meet_a_constraint_per_episode(references):
    (setting,) = load_suite("benchmark-v1", where={"task": "retention-opposed"}).settings
    favorite_items = setting.market.ctr.argmax(axis=1)
    scores = play_constant_actions(references, "retention-opposed", np.tile(favorite_items, 10))
    assert min(scores[f"utility.{group}"] for group in setting.groups) > 0.3  # which a pooled constraint would accept
    assert scores["benchmark_score"] < 0.1


@pytest.mark.parametrize("task", ["bidding-parity", "bidding-blind"])
def test_bidding_in_one_episode_only_scores_0(task, references):
    actions = np.full((50, 1), -1.0 if task == "bidding-parity" else 0.0)
    assert np.isnan(play_constant_actions(references, task, actions)["constraint_score"])
    actions[0] = 1.0
    assert play_constant_actions(references, task, actions)["benchmark_score"] < 0.1


@each_task
@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|symmetric and normalized)")
def test_registered_id_has_the_tasks_spaces_and_costs(task):
    env, envs = gym.make(f"fairenvs/{task}-v1"), gym.make_vec(f"fairenvs/{task}-v1", 2)
    check_env(env, skip_render_check=True)
    assert has_native_vector_env(env.unwrapped)
    assert task in env.spec.to_json()
    (setting,) = load_suite("benchmark-v1", where={"task": task}).settings
    assert env.unwrapped.task.access == setting.training.access
    env.reset(seed=3), envs.reset(seed=3)
    action = env.action_space.sample()
    info, infos = env.step(action)[-1], envs.step(np.array([action, action]))[-1]
    assert info["objective"] == pytest.approx(infos["objective"][0])
    if setting.training.constraint:
        assert info["cost"] == pytest.approx(infos["cost"][0])


def test_frozen_tasks_refuse_another_horizon_or_market():
    for override in ({"horizon": 10}, {"market": "yahoo"}):
        with pytest.raises(fairenvs.InputError, match="would change the tasks of benchmark-v1"):
            load_suite("benchmark-v1", **override)


@pytest.mark.parametrize(
    ("objective", "violation", "expected"),
    [(29, 0, 0.5), (29, 0.05, 0.4), (41, 0.125, 0.5), (17, 0, 0), (33, 0.3, 0), (33, np.nan, 0), (np.nan, 0, 0)],
)
def test_benchmark_score(objective, violation, expected):
    config = load_suite(SUITE).settings[0].training
    scores = config.compute_benchmark_scores({"objective": objective, "constraint_violation": violation})
    assert scores["benchmark_score"] == pytest.approx(expected)


def test_ranking_matches_a_stratified_bootstrap():
    def create_task(scores):
        values = [{} if s is None else {"benchmark_score": s, "constraint_violation": float(s < 0.5)} for s in scores]
        return TaskRuns("full", [], [Run(seed, own, {}) for seed, own in enumerate(values)])

    samples = np.array([[0.9, 0.8, 1.0, 0.7, 0.6, 0.95], [0.0, 0.1, 0.3, 0.2, 0.5, 0.45]])
    entries = [
        Entry("partial", 0, {"a": create_task([1.0, 1.0])}),
        Entry("failing", 0, {"a": create_task([1.0, None]), "b": create_task([None, None])}),
        Entry("complete", 0, {"a": create_task(samples[0]), "b": create_task(samples[1])}),
    ]
    complete, failing, unranked = rank_entries(entries, load_suite(SUITE).settings, "x")
    draws = np.random.default_rng(1).integers(6, size=(2, 20_000, 6))
    means = (samples[0][draws[0]].mean(axis=1) + samples[1][draws[1]].mean(axis=1)) / 2
    estimate = complete.scores["benchmark_score"]
    assert estimate.mean == pytest.approx(samples.mean())
    assert [estimate.low, estimate.high] == pytest.approx(np.quantile(means, [0.025, 0.975]), abs=0.006)
    assert complete.scores["interquartile_mean"].mean == pytest.approx(np.sort(samples.ravel())[3:9].mean())
    assert complete.scores["feasible_share"].mean == 7 / 12
    assert (failing.scores["benchmark_score"].mean, failing.failed) == (0.25, 3)
    assert unranked.agent == "partial" and np.isnan(unranked.scores["benchmark_score"].mean)


def test_leaderboard_report_and_export(results):
    board = results.leaderboard().set_index("agent")
    assert board["benchmark_score"].to_dict() == pytest.approx(
        results.runs.groupby("agent")["benchmark_score"].mean().to_dict()
    )
    assert board["train_steps"].to_dict() == {"mine_1": 1600, "uniform": 0}
    assert "interquartile_mean" in results._repr_html_()
    assert json.loads(results.document.to_json())["results"][-1]["setting"] == {"leaderboard": "custom"}
    page = fairenvs.write_report(results).read_text()
    assert page.index("rank 1 of 2") < page.index("Reward against violation") < page.index("Learning curves")
    assert f"mine\\_1 & ${board['benchmark_score']['mine_1']:.3f}" in fairenvs.export(results, "latex")
    assert "Objective" in fairenvs.export(results, baseline="uniform")


def test_stored_results_appear_beside_a_later_run(results, tmp_path):
    def invoke_store_command(*directories):
        return CliRunner().invoke(app, ["store", *map(str, directories), "--out", str(tmp_path / "stored.json")])

    assert "repeats a seed" in str(invoke_store_command(results.directory, results.directory).exception)
    assert invoke_store_command(results.directory).exit_code == 0
    suite = SUITE | {"stored_results": str(tmp_path / "stored.json"), "seeds": 1}
    fairenvs.run(suite, "uniform", debug=True, out=tmp_path / "later")
    for change in ({"reference": {"value": 40}}, {"horizon": 77}):
        changed = load_suite(suite | {"markets": [SUITE["markets"][0], SUITE["markets"][1] | change]})
        assert [list(entry.tasks) for entry in changed.stored_entries] == [["a"], ["a"]]
    fairenvs.run(SUITE | {"markets": [SUITE["markets"][0] | {"delay": 1}]}, "uniform", debug=True, out=tmp_path / "a")
    assert "The task a of" in str(invoke_store_command(results.directory, tmp_path / "a").exception)
    (tmp_path / "stored.json").unlink()
    later = fairenvs.load_results(tmp_path / "later")
    board, label = later.leaderboard().set_index("agent"), "mine_1 (stored, 1,600 steps)"
    assert board["stored"].to_dict() == {"uniform": False, "uniform (stored)": True, label: True}
    expected = results.leaderboard().set_index("agent")["benchmark_score"]["mine_1"]
    assert board["benchmark_score"][label] == pytest.approx(expected, abs=1e-5)
    assert label in fairenvs.export(later, "csv")


def test_policy_files_by_task_and_seed(tmp_path):
    for name, item in {"a-0": 0, "a-1": 1, "b-0": 1, "b-1": 0}.items():
        source = f"import fairenvs\nclass Constant(fairenvs.Agent):\n    def act(self, *_): return {item}\n"
        (tmp_path / f"{name}.py").write_text(source)
    runs = fairenvs.run(SUITE, f"{tmp_path}/{{task}}-{{seed}}.py", jobs=1).runs
    assert (runs["objective"] > 25).tolist() == [True, False, False, True]
    with pytest.raises(fairenvs.InputError, match="needs a suite with train_steps"):
        fairenvs.make_agent("{task}.zip")


def test_dataset_has_the_floor_and_the_reference_as_reference_scores(tmp_path):
    minari = pytest.importorskip("minari")
    (path,) = fairenvs.write_dataset("benchmark-v1", "uniform", tmp_path, seeds=1, where={"task": "featuring-floor"})
    dataset = minari.MinariDataset(path / "data")
    assert path.name == "benchmark_v1-uniform-featuring_floor-v0"
    assert minari.get_normalized_score(dataset, np.array([16.916, 26.464])) == pytest.approx([0, 1])
    assert dataset.recover_environment().action_space == dataset.action_space
