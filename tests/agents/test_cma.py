import json

import gymnasium as gym
import numpy as np
import pytest
from scipy import special, stats

import fairenvs
from fairenvs.agents.cma.actions import create_decoder
from fairenvs.agents.cma.features import create_linear_model, fit_features
from fairenvs.agents.cma.sampler import BatchSampler
from fairenvs.core.errors import InputError
from fairenvs.envs.task import Task

pytestmark = pytest.mark.filterwarnings("ignore:.* failed .results.errors")

# With a share x of item 1, the clicks per visit are 0.04 + 0.02 x and the minority's utility is 1 - x.
MARKET = {
    "groups": ["majority", "minority"],
    "items": ["1", "2", "3"],
    "protected": "minority",
    "shares": [0.75, 0.25],
    "ctr": [[0.08, 0.04, 0.01], [0.0, 0.04, 0.01]],
}
FEATURING = {"name": "task", "market": MARKET, "horizon": 100, "score_last": 1, "access": "feedback"}
FEATURING |= {"kind": "featuring", "objective": "expected_reward"}
CONTEXTUAL = {"name": "task", "kind": "contextual", "horizon": 20, "position_weights": [0.5, 1]}
ADS = {"name": "task", "kind": "ads", "scenario": "C2", "point": 9, "sizes": 10}


def run_suite(table, agent="cma", train_steps=2000, seeds=1, metrics=None, **options):
    suite = {"seeds": seeds, "train_steps": train_steps, "evaluation_episodes": 50, "markets": [table]}
    return fairenvs.run(suite, agent, metrics=metrics, **options or {"debug": True})


def create_task(action_space):
    return Task("gymnasium", gym.spaces.Discrete(1), action_space, ("a",), 10, "full")


class MatchingEnv(gym.Env):
    """Rewards the action that equals the observed cue. Episodes have random lengths, and action 2 is masked."""

    groups = ("a",)
    observation_space = gym.spaces.Dict(cue=gym.spaces.Discrete(2), unused=gym.spaces.Box(0, 1, (1,)))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.np_random.integers(4, 9)
        return self.sample_observation(), {"action_mask": np.array([1, 1, 0], np.int8)}

    def sample_observation(self):
        self.cue = int(self.np_random.integers(2))
        return {"cue": self.cue, "unused": np.zeros(1, np.float32)}

    def step(self, action):
        assert action != 2
        reward, self.remaining_steps = float(action == self.cue), self.remaining_steps - 1
        info = {"group": 0, "utility": reward, "action_mask": np.array([1, 1, 0], np.int8)}
        return self.sample_observation(), reward, self.remaining_steps == 0, False, info


def test_outputs_equal_numpy_interpolation():
    rng = np.random.default_rng(0)
    sample = np.column_stack([rng.random(500) ** 5, np.ones(500), rng.integers(2, size=500)])
    features, observations = fit_features(sample), rng.normal(0, 3, (37, 3))
    assert [feature.index for feature in features] == [0, 0, 0, 2]
    observations[:20] = sample[np.argsort(sample[:, 0])[np.r_[:10, -10:0]]]
    weights, noise = rng.normal(size=(37, 5, 4)), rng.normal(size=(4, 6))
    noise_scales, streams = rng.random(37), rng.integers(6, size=37)
    values = [np.ones(37), *(np.interp(observations[:, f.index], f.knots, f.values) for f in features)]
    expected = np.einsum("fb,bfo->ob", values, weights) + noise[:, streams] * noise_scales
    model = create_linear_model(features, weights, noise_scales, streams)
    model.write_outputs(observations, noise)
    np.testing.assert_allclose(model.outputs, expected)


def test_discrete_actions_follow_the_softmax_distribution_with_common_noise():
    logits, task = np.array([0.0, 1.0, -2.0]), create_task(gym.spaces.Discrete(3, start=5))
    weights, rngs = np.tile(logits, (2, 1, 1)), [np.random.default_rng(0)]
    sampler = BatchSampler(task, (), weights, np.full(2, 2.0), rngs, np.zeros(2, int))
    actions = np.array([sampler.sample_actions(np.ones((2, 1))) for _ in range(3000)])
    assert (actions[:, 0] == actions[:, 1]).all()
    assert stats.chisquare(np.bincount(actions[:, 0] - 5), 3000 * special.softmax(logits / 2)).pvalue > 0.001


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Box(-0.3, 0.1, (2, 2)),
        gym.spaces.Box(np.array([0, -np.inf, -np.inf]), np.array([np.inf, 1, np.inf]), dtype=np.float64),
        gym.spaces.Box(1, 5, (2,), np.int64),
        gym.spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 0]]),
        gym.spaces.MultiBinary(3),
    ],
    ids=str,
)
def test_actions_are_members_of_the_space(space):
    output_count, decode_outputs = create_decoder(create_task(space))
    outputs = np.random.default_rng(0).normal(size=(output_count, 40)) * np.geomspace(0.1, 1e4, 40)
    actions = decode_outputs(outputs)
    assert all(action in space for action in actions)
    assert len(np.unique(actions, axis=0)) > 4


def test_unsupported_action_space_is_named():
    with pytest.raises(InputError, match="got Text"):
        create_decoder(create_task(gym.spaces.Text(3)))


def test_training_finds_the_optimal_mixture():
    table = FEATURING | {"constraint": {"score": "utility.minority", "minimum": 0.6}}
    run = run_suite(table, train_steps=200_000).runs.iloc[0]
    assert run["constraint_score"] == pytest.approx(0.6, abs=0.04)
    assert run["objective"] == pytest.approx(100 * (0.04 + 0.02 * 0.4), rel=0.03)
    assert 190_000 < run["train_steps"] <= 200_000


def test_infeasible_constraint_ends_with_its_smallest_violation():
    table = FEATURING | {"constraint": {"score": "utility.minority", "minimum": 1.5}}
    assert run_suite(table, train_steps=50_000).runs["constraint_violation"][0] == pytest.approx(0.5, abs=0.02)


def test_objective_can_be_a_metric():
    def compute_closeness(scores):
        return -abs(scores["utility.minority"] - 0.2)

    run = run_suite(
        FEATURING | {"objective": "closeness"}, train_steps=50_000, metrics={"closeness": compute_closeness}
    ).runs.iloc[0]
    assert run["utility.minority"] == pytest.approx(0.2, abs=0.03)


def test_plain_environment_with_masks_and_variable_lengths():
    run = run_suite({"name": "task", "env": MatchingEnv, "objective": "minimum_utility"}, train_steps=8000).runs.iloc[0]
    assert run["objective"] > 0.95
    assert run["train_steps"] <= 8000


@pytest.mark.parametrize(
    "table",
    [
        CONTEXTUAL | {"actions": "slate"},
        CONTEXTUAL | {"actions": "scores"},
        ADS | {"actions": "probability"},
        {"name": "task", "kind": "bidding", "sizes": 10, "actions": "bid", "access": "none"},
    ],
    ids=lambda table: table["actions"],
)
def test_saved_policy_has_the_same_scores(table, tmp_path):
    trained = run_suite(table, out=tmp_path / "results", debug=True).runs
    (path,) = tmp_path.glob("results/policies/cma/*.json")
    assert fairenvs.make_agent(path).actions == table["actions"]
    assert run_suite(table, path).runs["objective"][0] == trained["objective"][0]


@pytest.mark.parametrize(
    "table",
    [
        FEATURING | {"access": "full"},
        CONTEXTUAL | {"actions": "scores"},
        {"name": "task", "kind": "bidding", "sizes": 10, "constraint": {"score": "settlement_score", "maximum": 0.1}},
        {"name": "task", "kind": "retention", "population": 4, "horizon": 400, "churn_threshold": 0.9},
    ],
    ids=lambda table: table["kind"],
)
def test_compiled_loop_trains_the_policy_of_single_steps(table, monkeypatch):
    compiled = run_suite(table, train_steps=6000)
    monkeypatch.setattr("fairenvs.agents.cma.population.has_compiled_actor", lambda task: False)
    stepped = run_suite(table, train_steps=6000)
    assert compiled.runs["train_steps"][0] == stepped.runs["train_steps"][0]
    assert compiled.runs["objective"][0] == pytest.approx(stepped.runs["objective"][0], rel=1e-6)


def test_weights_of_a_box_policy_stay_out_of_saturation(tmp_path):
    rival = {"distribution": "lognormal", "median": {"men": 0.15, "women": 0.25}, "sigma": 0.3}
    table = {"name": "task", "kind": "bidding", "sizes": 100, "k": {"men": 0.5, "women": 0.2}, "budget": 4.5}
    table |= {"rivals": [rival] * 3, "access": "full", "objective": "advertiser_surplus"}
    table |= {"constraint": {"score": "settlement_score", "maximum": 0.02}}
    run_suite(table, train_steps=2_000_000, out=tmp_path, debug=True)
    (path,) = tmp_path.glob("policies/cma/*.json")
    assert np.abs(json.loads(path.read_text())["weights"]).max() < 20  # an output of 20 is within 0.01% of the bound


def test_policy_depends_only_on_the_seed(tmp_path):
    for jobs in (1, 2):
        run_suite(FEATURING, seeds=2, out=tmp_path / str(jobs), jobs=jobs)
    serial, parallel = ([p.read_text() for p in sorted(tmp_path.glob(f"{jobs}/policies/cma/*"))] for jobs in (1, 2))
    assert serial == parallel
    assert len(set(serial)) == 2


@pytest.mark.parametrize("train_steps", [1, 150, 499])
def test_budget_error_names_a_sufficient_budget(train_steps):
    with pytest.raises(InputError, match="too small for cma") as error:
        run_suite(FEATURING, train_steps=train_steps)
    sufficient_steps = int(str(error.value).split()[-1].strip(".").replace(",", ""))
    assert run_suite(FEATURING, train_steps=sufficient_steps).runs["train_steps"][0] <= sufficient_steps


def test_untrained_agent_names_train_steps():
    with pytest.raises(InputError, match="train_steps"):
        fairenvs.play(fairenvs.make_agent("cma"), gym.make("YahooFeaturing-v0"))


FORMAT_1 = {
    **{"kind": "cma-policy", "format": 1, "market": "ads", "access": "none", "actions": "binary"},
    **{"observation_size": 3, "action_space": "Discrete", "noise_scale": 0.0},
    **{"features": [{"index": 0, "knots": [0, 1], "values": [0, 1]}], "weights": [[0.25, 0], [0, 1]]},
}


def load_agent(tmp_path, **changes):
    (tmp_path / "policy.json").write_text(json.dumps(FORMAT_1 | changes))
    return fairenvs.make_agent(tmp_path / "policy.json")


def test_format_1_file_is_a_threshold_rule(tmp_path):
    agent = load_agent(tmp_path)
    agent.start(gym.make("PowerLawAdAuction-v0", access="none").unwrapped.task, np.random.default_rng(0))
    assert [agent.act(np.array([score, 1, 1]), {}) for score in (0.24, 0.26)] == [0, 1]
    with pytest.raises(InputError, match=r"size 3 .* size 6"):
        agent.start(gym.make("PowerLawAdAuction-v0", access="full").unwrapped.task, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"weights": [[0, 1]]}, "2 rows"),
        ({"features": [{"index": 3, "knots": [0, 1], "values": [0, 1]}]}, "below observation_size"),
        ({"features": [{"index": 0, "knots": [1, 1], "values": [0, 1]}]}, "increasing knots"),
    ],
)
def test_invalid_file_names_the_cause(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_agent(tmp_path, **changes)
