"""The summary, tables and figures of a training suite, beside stored results."""

import numpy as np
import pytest

import fairenvs
from fairenvs import figures
from fairenvs.harness.entries import merge_results, write_stored_results
from fairenvs.report.elements import Table
from fairenvs.report.findings.failures import list_notices
from fairenvs.report.table_formats import format_compact_latex
from fairenvs.report.training_report import build_ranking_tables, build_training_summary

ANCHORS = {"floor": {"value": 25}, "reference": {"value": 33}, "violation_scale": {"value": 0.25}}
FEATURING = {"market": {"ctr": [[0.9, 0.1], [0.1, 0.9]], "shares": [0.9, 0.1]}, "horizon": 50, "score_last": 1}
FEATURING |= {"objective": "expected_reward"}
CONSTRAINT = {"constraint": {"score": "minimum_utility", "minimum": 0.25}}
TASKS = [
    FEATURING | ANCHORS | CONSTRAINT | {"name": "floor"},
    FEATURING | {"name": "free", "floor": {"value": 25}, "reference": {"value": 41}},
    {"name": "ads", "scenario": "C", "sizes": 20, "floor": {"value": 0}, "reference": {"value": 2}},
]
SUITE = {"seeds": 2, "train_steps": 10, "evaluation_episodes": 4, "markets": TASKS}


class Constant(fairenvs.Agent):
    markets = "*"

    def __init__(self, action=0):
        self.action = action

    def train(self, training, rng):
        env = training.make_env()
        env.reset()
        while training.remaining_steps:
            env.step(self.action)

    def act(self, observation, info):
        return self.action


class FeaturingOnly(Constant):
    markets = ("featuring",)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    stored_path = tmp_path_factory.mktemp("stored") / "stored.json"
    short = {"short": Constant(1), "first": FeaturingOnly(0), "second": FeaturingOnly(1)}
    stored = [
        fairenvs.run(SUITE, short, debug=True),
        fairenvs.run(SUITE, {"long": Constant}, train_steps=20, debug=True),
    ]
    write_stored_results(stored_path, merge_results(stored))
    agents = {"mine": Constant, "partial": FeaturingOnly}
    return fairenvs.run(SUITE | {"stored_results": str(stored_path)}, agents, seeds=3, debug=True)


def test_summary_names_unranked_agents_and_the_best_baseline_within_the_budget(results):
    own, unranked, within_budget, best = build_training_summary(results).items[0].text.split("\n")
    assert own.startswith("mine scores")
    assert "partial (2 of 3 tasks)" in unranked
    assert "within this step budget, short (stored, 10 steps)" in within_budget
    assert best.startswith("The best stored baseline, long (stored, 20 steps)")


def test_notice_counts_only_constrained_runs(results):
    assert "mine (3 of 3, by up to 0.25)" in list_notices(results)[0]


def test_tables_state_seed_counts_and_merge_task_specific_baselines(results):
    leaderboard, by_task = build_ranking_tables(results.standings.results, results.suite.settings)
    seed_counts = {row[0]: row[-1] for row in leaderboard.rows}
    assert seed_counts == {"mine": "3", "long (stored, 20 steps)": "2", "short (stored, 10 steps)": "2"}
    first = next(entry for entry in results.entries if entry.agent == "first")
    expected = first.tasks["free"].get_score("benchmark_score").mean()
    assert by_task.rows[-1] == ["best task-specific agent (stored)", "0.00", f"{expected:.2f}", ""]
    assert by_task.rows[-2][0] == "partial"


def test_latex_keeps_percent_signs_and_the_spaces_of_an_interval(results):
    score = next(row for row in results.standings.results if row.agent == "mine").scores["benchmark_score"]
    line = next(line for line in fairenvs.export(results, "latex").splitlines() if line.startswith("mine"))
    assert rf"${score.mean:.3f}\;[{score.low:.3f}, {score.high:.3f}]$" in line
    assert r"$0\%$" in line


def test_compact_latex_divides_the_columns_and_stacks_the_headings():
    names = [f"task-{index}" for index in range(10)]
    text = format_compact_latex(Table("", ["Agent", *names], [["mine", *map(str, range(10))]]))
    assert text.count(r"\begin{tabular}{lrrrrr}") == 2
    assert r"Agent & \shortstack[r]{task-\\\strut 5} &" in text and r"mine & $5$ & $6$ & $7$ & $8$ & $9$ \\" in text


def test_figures_draw_the_selected_tasks_and_agents(results):
    [panel] = figures.reward_against_violation(results, where={"task": "floor"}, agents="mine").axes
    [points] = [line for line in panel.lines if not line.get_label().startswith("_")]
    runs = results.runs[(results.runs["agent"] == "mine")][:3]
    assert points.get_xydata() == pytest.approx(runs[["constraint_violation", "objective"]].to_numpy(np.float64))
    assert [panel.get_title("left") for panel in figures.training_curves(results).axes] == ["floor", "free", "ads"]
    labels = figures.training_leaderboard(results, where={"task": "free"}).axes[0].get_yticklabels()
    assert "partial" in [label.get_text() for label in labels]


def test_figures_name_the_kind_of_suite_that_they_need(results):
    with pytest.raises(fairenvs.InputError, match="training_leaderboard"):
        figures.leaderboard(results)
    online = fairenvs.run({"agents": ["uniform"], "markets": [{"horizon": 10}]}, seeds=1, debug=True)
    with pytest.raises(fairenvs.InputError, match="train_steps"):
        figures.training_curves(online)
