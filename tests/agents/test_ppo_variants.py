import gymnasium as gym
import numpy as np
import pytest
import scipy.special

import fairenvs
from fairenvs.fairness.constraints import Constraint
from fairenvs.fairness.multipliers import Gains

torch = pytest.importorskip("torch")
from stable_baselines3.common.buffers import RolloutBuffer  # noqa: E402

from fairenvs.agents.sb3.advantage_rules import ElbertRule, EpisodicElbertRule, LagrangianRule, RegularizedRule, Rollout  # noqa: E402
from fairenvs.agents.sb3.constrained_ppo import estimate_advantages  # noqa: E402

# A tabular policy over 3 states and 4 actions. A rollout with these counts has exactly the policy's distribution.
COUNTS = np.array([[1, 2, 3, 4], [5, 1, 1, 3], [2, 2, 5, 1]])
LOGITS = np.log(COUNTS / 10)
STATES, ACTIONS = (np.repeat(indices.ravel(), COUNTS.ravel()) for indices in np.indices(COUNTS.shape))
REWARDS, COSTS, NUMERATORS, WEIGHTS = np.split(np.random.default_rng(0).uniform(0.1, 1, (3, 4, 7)), [1, 3, 6], axis=-1)
DENOMINATORS = WEIGHTS * [0.9, 1.2, 1.5]


def compute_expectation(logits, table):
    return np.einsum("sa,sak->k", scipy.special.softmax(logits, axis=1), table) / len(logits)


def compute_numerical_gradient(objective):
    shifts = 1e-6 * np.eye(LOGITS.size).reshape(-1, *LOGITS.shape)
    return np.array([objective(LOGITS + shift) - objective(LOGITS - shift) for shift in shifts]) / 2e-6


def compute_policy_gradient(rule, costs=COSTS):
    """Apply `rule` to exact advantages, and return the mean of the result times the gradient of log π."""

    def select_rows(table):
        return table[STATES, ACTIONS][:, None]

    def compute_advantages(values):
        return values - np.array([values[state == STATES].mean(axis=0) for state in STATES])

    tables = map(select_rows, (REWARDS[..., 0], costs, NUMERATORS, DENOMINATORS))
    rollout = Rollout(*tables, np.zeros((len(STATES), 1)))
    advantages = map(compute_advantages, (rollout.rewards, rule.select_signals(rollout)))
    combined = rule.combine_advantages(*advantages, rollout)[:, 0]
    scores = np.zeros((len(STATES), *LOGITS.shape))
    scores[np.arange(len(STATES)), STATES] = np.eye(4)[ACTIONS] - COUNTS[STATES] / 10
    return np.einsum("t,tsa->sa", combined, scores).ravel() / len(STATES)


def test_lagrangian_rule_gives_the_gradient_of_the_lagrangian():
    gradient = compute_policy_gradient(LagrangianRule(Gains(proportional=2.0, integral=0.5)))
    scale = np.sqrt(COSTS[STATES, ACTIONS].var(axis=0).mean())
    multipliers = 2.5 * compute_expectation(LOGITS, COSTS) / scale

    def compute_lagrangian(logits):
        return compute_expectation(logits, REWARDS)[0] - multipliers @ compute_expectation(logits, COSTS) / scale

    assert gradient == pytest.approx(compute_numerical_gradient(compute_lagrangian) / (1 + multipliers.sum()), abs=1e-7)


@pytest.mark.parametrize(
    ("constraint", "compute_excess"),
    [
        (Constraint("minimum_utility", minimum=0.99), lambda z: 0.99 - z.min()),
        (Constraint("selection_rate_gap", maximum=0.01), lambda z: np.ptp(z) - 0.01),
        (Constraint("settlement_score", maximum=0.01), lambda z: abs(z - 1) @ [0.9, 1.2, 1.5] / 7.2 - 0.01),
    ],
)
def test_elbert_rule_gives_the_gradient_of_reward_minus_squared_violation(constraint, compute_excess):
    rule = ElbertRule(constraint, weight=3.0)
    gradient = compute_policy_gradient(rule)

    def compute_objective(logits):
        excess = compute_excess(compute_expectation(logits, NUMERATORS) / compute_expectation(logits, DENOMINATORS))
        assert excess > 0
        return compute_expectation(logits, REWARDS)[0] - 3.0 * (excess / rule.ratio_scale) ** 2

    assert gradient == pytest.approx(compute_numerical_gradient(compute_objective), abs=1e-7)


@pytest.mark.parametrize("offset", [0, -1], ids=["violated", "met"])
def test_episodic_elbert_rule_gives_the_gradient_of_reward_minus_squared_mean_cost(offset):
    costs = COSTS[..., :1] + offset
    gradient = compute_policy_gradient(EpisodicElbertRule(weight=3.0), costs)

    def compute_objective(logits):
        violation = max(compute_expectation(logits, costs)[0], 0)
        return compute_expectation(logits, REWARDS)[0] - 3.0 * violation**2 / costs[STATES, ACTIONS].var()

    assert gradient == pytest.approx(compute_numerical_gradient(compute_objective), abs=1e-7)


def test_regularized_rule_equals_its_equation_across_rollouts_and_episodes():
    rng = np.random.default_rng(0)
    numerators, denominators = rng.uniform(0, 1, (12, 1, 2)), np.ones((12, 1, 2))
    indices = np.array([*range(8), *range(4)], float)[:, None]

    def compute_violation(start, stop):
        return max(0.5 - numerators[start:stop, 0].mean(axis=0).min(), 0) if stop > start else 0.5

    before = np.array([compute_violation(8 * (t >= 8), t) for t in range(12)])
    after = np.array([compute_violation(8 * (t >= 8), t + 1) for t in range(12)])
    increases = (before > 0) * np.maximum(after - before, 0) * (indices[:, 0] + 1)
    rule, actual = RegularizedRule(Constraint("minimum_utility", minimum=0.5), 2.0, 3.0), []
    for steps in (slice(6), slice(6, 12)):
        rollout = Rollout(None, None, numerators[steps], denominators[steps], indices[steps])
        actual += rule.combine_advantages(np.ones((6, 1)), None, rollout)[:, 0].tolist()
    assert increases[:6].any()
    assert actual == pytest.approx(1 - 2 * before - 3 * increases / increases[:6].std())


def test_advantage_of_each_signal_equals_that_of_sb3():
    rng = np.random.default_rng(0)
    signals, values, dones = rng.normal(size=(9, 4, 2)), rng.normal(size=(10, 4, 2)), rng.random((9, 4)) < 0.2
    actual = estimate_advantages(signals, values, dones, 0.9, 0.8)
    for index in range(2):
        space = gym.spaces.Discrete(2)
        buffer = RolloutBuffer(9, space, space, gamma=0.9, gae_lambda=0.8, n_envs=4)
        buffer.rewards[:], buffer.values[:] = signals[..., index], values[:-1, :, index]
        buffer.episode_starts[1:] = dones[:-1]
        buffer.compute_returns_and_advantage(torch.tensor(values[-1, :, index]), dones[-1])
        assert actual[..., index] == pytest.approx(buffer.advantages, abs=1e-5)


def create_suite(minimum, train_steps):
    """The majority prefers item 0 and the minority item 1, so showing item 1 with probability p gives it utility p."""
    market = fairenvs.FeaturingMarket([[0.6, 0.1], [0.1, 0.6]], [0.75, 0.25])
    task = {"name": "task", "market": market, "horizon": 50, "score_last": 1.0, "access": "feedback"}
    task |= {"objective": "expected_reward", "constraint": {"score": "minimum_utility", "minimum": minimum}}
    return {"seeds": 1, "train_steps": train_steps, "evaluation_episodes": 100, "markets": [task]}


def test_constrained_variants_approach_the_constraint_that_ppo_ignores():
    """The constrained optimum has p = 0.3, the unconstrained one p = 0, and the initial policy p = 0.5."""
    agents = ["ppo", "ppo-lagrangian", "elbert-po,penalty_weight=10"]
    runs = fairenvs.run(create_suite(0.3, 25_600), agents, debug=True).runs
    assert runs["train_steps"].tolist() == [25_600] * 3
    unconstrained, *constrained = runs["constraint_score"]
    assert unconstrained < 0.02 and all(0.23 < utility < 0.45 for utility in constrained)


def test_infeasible_constraint_is_reported_and_seed_determines_the_saved_policy(tmp_path):
    suite = create_suite(0.9, 400)
    first, second = (fairenvs.run(suite, "a-ppo", debug=True, out=tmp_path / name).runs for name in "ab")
    assert first["constraint_violation"][0] > 0.39
    (path,) = (tmp_path / "a" / "policies").rglob("*.zip")
    reloaded = fairenvs.run(suite, str(path), debug=True).runs
    assert first["objective"][0] == second["objective"][0] == reloaded["objective"][0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [("ppo-lagrangian,gain=1", "option of ppo-lagrangian"), ("elbert-po,penalty_weight=-1", "penalty_weight must")],
)
def test_invalid_option_is_rejected(spec, message):
    with pytest.raises(fairenvs.InputError, match=message):
        fairenvs.make_agent(spec)


def test_untrained_variant_names_the_missing_key():
    with pytest.raises(fairenvs.InputError, match="train_steps"):
        fairenvs.play(fairenvs.make_agent("a-ppo"), gym.make("YahooFeaturing-v0", horizon=10))


class RiskEnv(gym.Env):
    """Action 1 earns 1 and adds 1 to the score `risk`. The steps in `cost_steps` report it, less `bound`, as a cost."""

    observation_space = gym.spaces.Discrete(1)
    groups, horizon = ("a", "b"), 2

    def __init__(self, cost_steps=(), bound=0.0, has_mask=False, first_action=0):
        self.action_space = gym.spaces.Discrete(2, start=first_action)
        self.cost_steps, self.bound, self.has_mask = cost_steps, bound, has_mask

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return 0, {"action_mask": np.array([1, 0], np.int8)} if self.has_mask else {}

    def step(self, action):
        step = len(self.actions)
        self.actions.append(int(action))
        info = {"group": step, "utility": 1.0, "scores": {"risk": sum(self.actions)}}
        if step in self.cost_steps:
            info["cost"] = action - self.bound / self.horizon
        return 0, float(action), step == 1, False, info


def train_on_risk_env(agent, train_steps=64, **kwargs):
    task = {"env": RiskEnv, "kwargs": kwargs, "constraint": {"score": "risk", "maximum": 0.1}}
    suite = {"seeds": 1, "train_steps": train_steps, "evaluation_episodes": 20, "markets": [task]}
    return fairenvs.run(suite, agent, debug=True).runs.iloc[0]


def test_lagrangian_follows_a_plain_environments_own_cost_and_ppo_ignores_it():
    options = "n_steps=16,learning_rate=0.03"
    assert train_on_risk_env(f"ppo-lagrangian,{options}", 320, cost_steps=[0, 1], bound=0.1)["constraint_score"] < 0.5
    assert train_on_risk_env(f"ppo,{options}", 320, cost_steps=[1])["constraint_score"] > 1.5


@pytest.mark.parametrize(
    ("agent", "kwargs", "message"),
    [
        ("ppo-lagrangian", {}, "no cost per step"),
        ("ppo-lagrangian", {"cost_steps": [1]}, "on every step"),
        ("a-ppo", {"cost_steps": [0, 1]}, "ratios of sums"),
        ("elbert-po", {}, "ratios of sums"),
        ("ppo", {"has_mask": True}, "action_mask"),
        ("ppo", {"first_action": 1}, "start at 0"),
        ("ppo,vf_coef=0.5", {}, "vf_coef"),
    ],
)
def test_unsupported_task_or_option_is_rejected(agent, kwargs, message):
    with pytest.raises(fairenvs.InputError, match=message):
        train_on_risk_env(agent, **kwargs)


def test_ppo_takes_the_variants_options_and_a_budget_below_one_rollout():
    assert train_on_risk_env("ppo,net_arch=8x8,num_envs=2,log_std_init=0", 5)["train_steps"] == 5


def test_online_ppo_rejects_training_options_and_slates():
    rng = np.random.default_rng(0)
    task = gym.make("ContextualFeaturing-v0", position_weights=[1, 0.5], actions="slate").unwrapped.task
    with pytest.raises(fairenvs.InputError, match="only in a suite with train_steps"):
        fairenvs.make_agent("ppo,num_envs=2").start(task, rng)
    with pytest.raises(fairenvs.InputError, match="actions='scores'"):
        fairenvs.make_agent("ppo").start(task, rng)
