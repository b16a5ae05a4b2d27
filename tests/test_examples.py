"""The drop-in agents and the examples. The one that trains PPO runs in agents/test_sb3.py."""

import ast
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fairenvs
from examples import compiled_market
from fairenvs.markets.items.replay_env import ReplayEnv, Visits

ROOT = Path(__file__).parents[1]
AGENTS = ROOT / "agents"
# The groups prefer different items, so the egalitarian mixture gives each a utility of 0.5.
SPLIT = fairenvs.FeaturingMarket([[0.5, 0.1, 0.15], [0.1, 0.5, 0.15]], [0.8, 0.2], ["many", "few"])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("gymnasium_loop", "of women see them"),
        ("custom_agent", "UpperBound"),
        ("contextual_agent", "EpsilonGreedy"),
        ("own_suite", "refitted_thresholds"),
        ("compiled_market", "report.html"),
    ],
)
def test_example_runs(script, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert expected in output and "NaN" not in output


@pytest.mark.parametrize("path", sorted(AGENTS.glob("*.py")), ids=lambda path: path.name)
def test_drop_in_agent_uses_only_public_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "fairenvs"}
    assert "Agent" in used and used <= set(fairenvs.__all__)
    assert "import fairenvs." not in path.read_text() and "from fairenvs" not in path.read_text()


def test_ppo_variant_trains_within_a_budget_that_is_no_multiple_of_its_rollout():
    pytest.importorskip("stable_baselines3")
    agent, where = str(ROOT / "examples" / "penalty_ppo.py"), {"task": "featuring-floor"}
    results = fairenvs.run("benchmark-v1", agent, only=True, where=where, seeds=1, train_steps=3000, debug=True)
    assert results.runs["train_steps"].tolist() == [2048]


def play_featuring(spec, **options):
    agent = fairenvs.make_agent(AGENTS / spec)
    env = gym.make("YahooFeaturing-v0", market=SPLIT, horizon=10_000, score_last=0.5, access=agent.access, **options)
    return fairenvs.play(agent, env)


def test_template_learns_the_item_with_the_most_clicks():
    assert play_featuring("template.py,epsilon=0.05")["utility.many"] > 0.9


@pytest.mark.parametrize("options", [{}, {"delay": 300}])
def test_explore_then_mix_finds_the_egalitarian_mix(options):
    scores = play_featuring("explore_then_mix.py,draws=20", **options)
    assert [scores["utility.many"], scores["utility.few"]] == pytest.approx([0.5, 0.5], abs=0.07)


@pytest.mark.parametrize("spec", ["template.py", "explore_then_mix.py,draws=5"])
def test_featuring_agent_selects_only_available_items(spec):
    rng, count = np.random.default_rng(0), 600
    groups, items, clicks = (rng.integers(2, size=count).astype(dtype) for dtype in (np.int16, np.int32, np.int8))
    log = Visits(groups, items + 1, clicks, np.zeros(count, np.int32), np.array([0, 2]), np.array([1, 2]))
    agent = fairenvs.make_agent(AGENTS / spec)
    scores = fairenvs.play(agent, ReplayEnv(log, SPLIT, agent.access))
    assert scores["visits.many"] + scores["visits.few"] == pytest.approx(count / 2, rel=0.2)


@pytest.mark.parametrize(
    ("criterion", "gap"), [("statistical-parity", "selection_rate_gap"), ("fpr-parity", "false_positive_rate_gap")]
)
def test_refitted_thresholds_approach_the_rule_with_foresight(criterion, gap):
    env = gym.make("PowerLawAdAuction-v0", actions="probability", sizes=2000)
    online, exact, unconstrained = (
        fairenvs.play(fairenvs.make_agent(spec), env)
        for spec in (AGENTS / f"refitted_thresholds.py,criterion={criterion}", criterion, "unconstrained")
    )
    assert online[gap] < unconstrained[gap] / 4
    assert online["utility_percent"] == pytest.approx(exact["utility_percent"], abs=1.5)


@pytest.mark.parametrize(
    "spec", ["template.py,epsilon=2", "explore_then_mix.py,principle=fair", "refitted_thresholds.py,criterion=parity"]
)
def test_invalid_option_raises_before_any_run(spec):
    with pytest.raises(fairenvs.InputError):
        fairenvs.make_agent(AGENTS / spec)


def test_compiled_example_is_short_and_agrees_with_its_python_loop():
    path = ROOT / "examples" / "compiled_market.py"
    assert len(path.read_text().splitlines()) < 100 and "from fairenvs." not in path.read_text()
    envs = [compiled_market.LoanEnv(), gym.Wrapper(compiled_market.LoanEnv())]
    compiled_scores, stepped_scores = (fairenvs.play(compiled_market.Lender(0.01), env) for env in envs)
    assert compiled_scores == stepped_scores
    assert [compiled_scores["utility.majority"], compiled_scores["utility.minority"]] == pytest.approx(
        [0.55] * 2, abs=0.01
    )
