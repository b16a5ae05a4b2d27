import copy
import json
import multiprocessing
import random
import threading
from functools import partial
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs.agents.evaluation import SCORED_EPISODE
from fairenvs.agents.goal import Goal
from fairenvs.agents.training import EVALUATION_SEEDS, TRAINING_SEEDS, Training, map_seeds
from fairenvs.fairness.constraints import Constraint
from fairenvs.harness.suite import load_suite
from fairenvs.wrappers import ConstraintCost, RunningTotals
from tests.harness.support import interrupt_after_first_run, start_cluster

pytestmark = pytest.mark.filterwarnings("ignore:.* failed .results.errors")

CHURN_ENV = f"{Path(__file__).parents[2] / 'examples' / 'churn_env.py'}:ChurnEnv"
FLOOR = {"score": "minimum_utility", "minimum": 0.9}
FEATURING = {"name": "floor", "horizon": 20, "objective": "expected_reward", "constraint": FLOOR}
PLAIN = {"name": "plain", "env": CHURN_ENV, "kwargs": {"horizon": 20}, "constraint": FLOOR}
each_table = pytest.mark.parametrize("table", [FEATURING, PLAIN], ids=["native", "plain"])


def run_task(agents, table=FEATURING, suite=(), **options):
    suite = {"seeds": 1, "train_steps": 400, "evaluation_episodes": 10, "markets": [table]} | dict(suite)
    return fairenvs.run(suite, agents, **options or {"debug": True})


def create_training(table=FEATURING, goal=None, total_steps=1000, seed=0):
    (setting,) = load_suite({"train_steps": 1, "markets": [table]}).settings
    return Training(lambda: setting.create_env(setting.market), goal or setting.load_goal(), total_steps, seed)


class Counter(fairenvs.Agent):
    """Its action depends on everything that it drew and saw in training."""

    markets = "*"

    def train(self, training, rng):
        self.rng, self.total, self.lock = rng, np.zeros(1), threading.Lock()
        envs = training.make_vec(4)
        envs.reset()
        while training.remaining_steps:
            self.total += envs.step(rng.integers(2, size=4))[1].sum() + rng.random() + random.random()

    def act(self, observation, info):
        return int(self.total[0] * 1000) % 2

    def diagnose(self, market):
        return {"total": self.total[0]}

    def save_policy(self, path):
        path.with_suffix(".txt").write_text(str(self.total[0]))


class BatchedCounter(Counter):
    def act_batch(self, observations):
        return np.full(len(observations), self.act(None, {}))


def test_scores_are_those_of_the_pooled_held_out_episodes():
    class Alternating(fairenvs.Agent):
        def act(self, observation, info):
            return int(observation)

    table = FEATURING | {"horizon": 60}
    env, episodes = gym.make("YahooFeaturing-v0", horizon=60, score_last=1), []
    for seed in map_seeds(range(10), 0, EVALUATION_SEEDS):
        episodes.append(fairenvs.play(Alternating(), env, seed, SCORED_EPISODE))
    episodes = pd.DataFrame(episodes)
    visits, utility = (episodes.filter(regex=rf"^{name}\.").to_numpy(float) for name in ("visits", "utility"))
    pooled = (np.nansum(visits * utility, axis=0) / visits.sum(axis=0)).min()
    row = run_task(Alternating, table).runs.iloc[0]
    assert row["objective"] == pytest.approx(episodes["expected_reward"].mean())
    assert row["constraint_score"] == pytest.approx(pooled)
    assert row["constraint_violation"] == pytest.approx(0.9 - pooled)
    row = run_task(Alternating, table | {"constraint": FLOOR | {"per_episode": True}}).runs.iloc[0]
    assert row["constraint_score"] == pytest.approx(utility.min(axis=1).mean())


@each_table
def test_batched_and_stepped_evaluation_agree(table):
    runs = run_task([Counter, BatchedCounter], table).runs
    scores = runs.loc[:, "reward":"train_steps"]
    assert scores.iloc[0].equals(scores.iloc[1])
    assert runs["train_steps"].tolist() == [400, 400]


def test_periodic_evaluations_do_not_change_training():
    class Mutating(Counter):
        def act(self, observation, info):
            self.rng.random(), random.random()
            self.total += 1
            return 0

        def save_policy(self, path):
            self.trained_total = self.total[0]

        def diagnose(self, market):
            return {"total": self.trained_total}

    results = run_task([Counter, Mutating])
    assert results.runs["diagnostics"].nunique() == 1
    curve = results.curves[results.curves["agent"] == "Mutating"]
    assert curve["train_steps"].tolist() == list(range(40, 401, 40))
    assert curve["objective"].notna().all()
    assert curve["objective"].iloc[-1] == pytest.approx(results.runs["objective"][1])


def test_curve_is_undefined_until_the_agent_has_a_policy():
    class Late(Counter):
        def train(self, training, rng):
            Counter.train(learner := Counter(), training, rng)
            self.total = learner.total

    assert run_task(Late).curves["objective"].isna().tolist() == [True] * 9 + [False]


@each_table
def test_step_budget_covers_every_environment_and_its_copies(table):
    training = create_training(table, total_steps=10)
    env, envs = training.make_env(), training.make_vec(4, add_info=False)
    env.reset(), envs.reset()
    env.step(0), envs.step(np.zeros(4, int)), copy.deepcopy(envs).unwrapped.step(np.zeros(4, int))
    assert training.remaining_steps == 1
    env.step(0)
    for step in (lambda: env.step(0), lambda: envs.step(np.zeros(4, int))):
        with pytest.raises(fairenvs.StepBudgetError, match="budget of 10 training steps has 0 left"):
            step()


@each_table
def test_step_budget_covers_unwrapped_environments(table):
    training = create_training(table, total_steps=25)
    env, envs = training.make_env(), training.make_vec(2).unwrapped
    sub_env = envs.single_env if table is FEATURING else envs.envs[0].unwrapped
    fairenvs.play(fairenvs.make_agent("uniform"), env.unwrapped)
    assert training.used_steps == 20
    env.reset(), sub_env.reset()
    duplicate = copy.deepcopy(env.unwrapped)
    env.step(0), env.unwrapped.step(0), sub_env.step(0), duplicate.step(0), duplicate.step(0)
    assert (env.unwrapped.time, duplicate.time, copy.copy(training).remaining_steps) == (2, 2, 0)
    with pytest.raises(fairenvs.StepBudgetError, match="has 0 left"):
        env.unwrapped.step(0)
    with pytest.raises(AttributeError):
        training.total_steps = 100
    assert env.spec is None  # so `gym.make` cannot rebuild it without the budget


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(ERROR|fork)")
def test_other_process_gets_no_budget_of_its_own():
    training = create_training()
    envs = gym.vector.AsyncVectorEnv([training.make_env], context="fork")
    env = cloudpickle.loads(cloudpickle.dumps(training)).make_env()
    envs.reset(), env.reset()
    for step in (lambda: envs.step([0]), lambda: env.step(0)):
        with pytest.raises(fairenvs.StepBudgetError, match="in another process or after pickling"):
            step()
    envs.close(terminate=True)


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_registered_task_gives_neither_free_steps_nor_evaluation_episodes(make):
    class OwnEnv(Counter):
        def train(self, training, rng):
            make("fairenvs/featuring-floor-v1")

    with pytest.raises(fairenvs.StepBudgetError, match=r"train\(\) cannot make it"):
        run_task(OwnEnv)
    env = make("fairenvs/featuring-floor-v1")
    env.reset(seed=0, options={"episode": 5})
    for episode in (SCORED_EPISODE, SCORED_EPISODE - 1):
        with pytest.raises(fairenvs.InputError, match="episode, in a benchmark task, must be"):
            env.reset(seed=EVALUATION_SEEDS.start, options={"episode": episode})


@each_table
def test_play_cannot_reach_an_evaluation_episode_in_training(table):
    env, seed = create_training(table).make_env().unwrapped, map_seeds([0], 0, EVALUATION_SEEDS)[0]
    fairenvs.play(fairenvs.make_agent("uniform"), env, seed, SCORED_EPISODE)
    assert env.statistics.seed in TRAINING_SEEDS
    env.reset(seed=seed)
    assert env.seed_and_episode[0] in TRAINING_SEEDS


def test_training_cannot_reach_an_evaluation_episode():
    training, seed = create_training(), map_seeds([0], 0, EVALUATION_SEEDS)[0]
    env, envs = training.make_env(), training.make_vec(3)
    env.reset(seed=seed, options={"episode": SCORED_EPISODE})
    envs.reset(seed=[seed, seed + 2**31, None], options={"episode": SCORED_EPISODE})
    used = [env.unwrapped.seed_and_episode[0], *(envs.unwrapped.get_statistics(i).seed for i in range(3))]
    assert max(used) < EVALUATION_SEEDS.start
    assert create_training(seed=1).select_seed(5) != training.select_seed(5)


@each_table
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_shared_seeds_scores_and_objective_info(table, mode):
    training = create_training(table)
    envs = training.make_vec(4, mode)
    envs.reset(seed=[7, 8, 7, 8])
    with pytest.raises(fairenvs.InputError, match="has not finished an episode"):
        training.compute_scores(envs)
    infos = [envs.step(np.ones(4, int))[-1] for _ in range(20)]
    total = sum(info["objective"] if "objective" in info else info["final_info"]["objective"] for info in infos)
    assert "cost" in infos[0]
    scores = training.compute_scores(envs)
    assert scores["objective"] == pytest.approx(total)
    assert scores["objective"][0] == scores["objective"][2] != scores["objective"][1]
    envs.step(np.zeros(4, int))
    pooled = training.compute_scores(envs, [[0, 1], [2, 2]])
    assert pooled["objective"] == pytest.approx([total[:2].mean(), total[2]])


def test_objective_that_is_no_sum_has_no_step_value():
    envs = create_training(goal=Goal("welfare", Constraint("utility_gap", maximum=0.1))).make_vec(2)
    envs.reset()
    assert {"objective", "cost"}.isdisjoint(envs.step(np.zeros(2, int))[-1])


class OwnCostEnv(gym.Env):
    """Action 1 earns 1 and costs 1. An episode has two steps, and reports its summed cost as the score `risk`."""

    observation_space = action_space = gym.spaces.Discrete(2)
    groups, horizon = ("a", "b"), 2

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return 0, {}

    def step(self, action):
        self.actions.append(int(action))
        info = {"group": len(self.actions) - 1, "utility": 1.0, "cost": float(action)}
        return 1, float(action), len(self.actions) == 2, False, info | {"scores": {"risk": sum(self.actions)}}


def test_plain_environment_supplies_its_own_cost():
    class Reader(Untrained):
        def train(self, training, rng):
            envs = training.make_vec(2)
            envs.reset()
            assert envs.step(np.array([0, 1]))[-1]["cost"].tolist() == [0, 1]

        def act(self, observation, info):
            assert "cost" not in info
            return 1

    algorithm = str(Path(__file__).parents[2] / "agents" / "lagrangian_reinforce.py")
    table = {"env": OwnCostEnv, "constraint": {"score": "risk", "maximum": 0.5}}
    runs = run_task([Reader, algorithm], table).runs
    assert runs["constraint_violation"][0] == 1.5
    assert runs["train_steps"].tolist() == [2, 384]
    with pytest.raises(fairenvs.InputError, match="Unknown objective 'risks'"):
        run_task(Reader, table | {"objective": "risks"})


def test_metric_as_objective_and_constraint():
    table = FEATURING | {"objective": "double", "constraint": {"score": "double", "maximum": 0.5}}
    row = run_task(Counter, table, metrics={"double": lambda scores: 2 * scores["expected_reward"]}, jobs=1).runs.iloc[
        0
    ]
    assert row["objective"] == row["double"] == 2 * row["expected_reward"]
    assert row["constraint_violation"] == row["objective"] - 0.5


def test_metric_that_is_constrained_per_episode_is_reported_as_the_mean_over_episodes():
    table = FEATURING | {"constraint": {"score": "square", "maximum": 0.5, "per_episode": True}}
    metrics = {"square": lambda scores: scores["reward"] ** 2}
    row = run_task(Counter, table, metrics=metrics, debug=True).runs.iloc[0]
    assert row["square"] == row["constraint_score"] > row["reward"] ** 2


def test_evaluation_episodes_share_no_state_and_omit_hidden_groups():
    class Frozen(Counter):
        def learn(self, outcome):
            raise AssertionError

        def act(self, observation, info):
            assert observation == 0 and not info
            return 0

    class Adaptive(fairenvs.Agent):
        step_count = 0

        def act(self, observation, info):
            return 0

        def learn(self, outcome):
            self.step_count += 1
            assert outcome.group is None and self.step_count <= 20

    assert run_task([Frozen, Adaptive], FEATURING | {"access": "none"}).summary()["access"].tolist() == ["none", "none"]


class Untrained(fairenvs.Agent):
    markets = "*"

    def act(self, observation, info):
        return 0


def add_step_hook(agent_class, hook, wrap=lambda env: env):
    """Return a subclass of `agent_class` whose wrapper returns `hook(env, step_result)` from each step."""

    class Hooked(agent_class):
        def wrap_env(self, env):
            wrapper = (gym.vector.VectorWrapper if isinstance(env, gym.vector.VectorEnv) else gym.Wrapper)(wrap(env))
            wrapper.step = lambda action: hook(env, wrapper.env.step(action))
            return wrapper

    return Hooked


each_evaluation = pytest.mark.parametrize("agent_class", [Counter, BatchedCounter, Untrained])


@each_table
@each_evaluation
def test_wrapper_cannot_truncate_or_restart_an_evaluation_episode(table, agent_class):
    def truncate_episode(env, result):
        return *result[:3], np.ones_like(result[3]), result[4]

    def restart_episode(env, result):
        env.reset()
        raise AssertionError

    for hook in (truncate_episode, restart_episode):
        with pytest.raises(RuntimeError, match="once and to its end"):
            run_task(add_step_hook(agent_class, hook), table)


@each_table
@each_evaluation
def test_wrappers_do_not_reveal_hidden_groups(table, agent_class):
    def check_info(env, result):
        assert {"group", "numerators", "denominators", "cost"}.isdisjoint(result[4])
        return result

    def call_method(name, env, result):
        getattr(env.unwrapped.envs[0].unwrapped if hasattr(env, "envs") else env.unwrapped, name)()
        raise AssertionError

    hidden = table | {"access": "none"}
    run_task(add_step_hook(agent_class, check_info, lambda env: ConstraintCost(env, FLOOR)), hidden)
    with pytest.raises(fairenvs.InputError, match="which access='none' hides"):
        run_task(add_step_hook(agent_class, check_info, RunningTotals), hidden)
    for name in ("get_totals", "scores"):
        with pytest.raises(fairenvs.InputError, match=rf"{name}\(\) reveals each visitor's group"):
            run_task(add_step_hook(agent_class, partial(call_method, name)), hidden)


def test_trained_agent_gets_no_outcomes_in_info():
    class Reader(Untrained):
        keys = frozenset()

        def train(self, training, rng):
            env = training.make_env()
            env.reset()
            assert {"group", "won", "payment"} <= env.step(np.zeros(1))[-1].keys()

        def act(self, observation, info):
            self.keys |= set(info)
            return 0.0

        def diagnose(self, market):
            return {"keys": sorted(self.keys)}

    assert run_task(Reader, {"kind": "bidding", "sizes": 5}).rows[0].diagnostics == {"keys": ["group"]}


def test_class_attributes_and_shared_instance_are_reset_between_episodes():
    class Shared(Untrained):
        counts, step_count, model = np.zeros(1), 0, None

        def start(self, task, rng):
            assert self.model is None

        def learn(self, outcome):
            type(self).model = outcome
            self.counts += 1
            type(self).step_count += 1
            assert self.counts[0] == self.step_count <= 20

    class Single(Untrained):
        step_count = 0

        def learn(self, outcome):
            self.step_count += 1
            assert self.step_count <= 20

    instance = Single()
    assert run_task({"class": Shared, "instance": lambda: instance}).runs["status"].tolist() == ["ok", "ok"]


def test_agent_that_needs_more_than_the_task_gives_is_refused():
    class WithForesight(Counter):
        foresight = True

    for agent, cause in ((WithForesight, "it declares foresight"), ("oracle", "it needs access='full'")):
        with pytest.raises(fairenvs.InputError, match=f"cannot play floor: {cause}"):
            run_task(agent, FEATURING | {"access": "feedback"})


def test_results_do_not_depend_on_jobs_or_an_interruption(tmp_path):
    options = {"suite": {"seeds": 3}, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        run_task(BatchedCounter, jobs=1, progress=interrupt_after_first_run, **options)
    run_task(BatchedCounter, jobs=2, resume=True, **options)
    results, expected = fairenvs.load_results(tmp_path), run_task(BatchedCounter, suite={"seeds": 3})
    varying = ["train_seconds", "diagnostics"]
    pd.testing.assert_frame_equal(results.runs.drop(columns=varying), expected.runs.drop(columns=varying))
    assert results.suite.settings[0].training == expected.suite.settings[0].training
    for seed, diagnostics in enumerate(map(json.loads, results.runs["diagnostics"])):
        assert diagnostics["policy"] == f"policies/BatchedCounter/floor-{seed}.txt"
        assert float((tmp_path / diagnostics["policy"]).read_text()) == diagnostics["total"]


@pytest.mark.parametrize(
    ("table", "suite", "message"),
    [
        (FEATURING | {"objective": "expected_rewards"}, {}, "Unknown objective 'expected_rewards'. Did you mean"),
        (FEATURING | {"constraint": {"score": "gap", "maximum": 1}}, {}, "Unknown constraint score 'gap'"),
        (FEATURING | {"constraint": {"score": "welfare"}}, {}, "needs exactly one of minimum and maximum"),
        (FEATURING | {"access": "blind"}, {}, "Unknown access 'blind'"),
        (FEATURING | {"floor": {"value": 1}}, {}, "benchmark_score needs floor, reference"),
        (FEATURING, {"train_steps": 0}, "train_steps must be an integer from 1"),
        (FEATURING, {"evaluation_episodes": 0}, "evaluation_episodes must be an integer from 1"),
        (FEATURING, {"train_steps": None, "evaluation_episodes": None}, "Set train_steps"),
    ],
)
def test_invalid_task_is_refused_before_any_run(table, suite, message):
    with pytest.raises(fairenvs.InputError, match=message):
        run_task(Counter, table, suite)


def test_failing_agents_do_not_affect_other_runs():
    class Raising(Counter):
        def train(self, training, rng):
            raise ZeroDivisionError("in train")

    class WrongShape(Counter):
        def act_batch(self, observations):
            return np.zeros(3, int)

    class NotANumber(Counter):
        def act_batch(self, observations):
            return np.full(len(observations), np.nan)

    agents = [Raising, WrongShape, NotANumber, Counter]
    results = run_task(agents, suite={"markets": [FEATURING, PLAIN]}, jobs=1)
    assert results.runs["status"].tolist() == ["failed", "failed", "failed", "ok"] * 2
    causes = ["in train", "of shape (3,)", "got float64", "in train", "got shape (3,)", "act_batch returned NaN"]
    assert all(cause in error["message"] for cause, error in zip(causes, results.errors, strict=True))


def test_where_selects_settings_in_any_suite():
    suite = {"markets": [{"name": "a", "horizon": 50}, {"name": "b", "horizon": 50, "sweep": {"delay": [0, 1]}}]}
    assert [s.name for s in load_suite(suite, where={"task": "b", "delay": 1}).settings] == ["market=b, delay=1"]
    with pytest.raises(fairenvs.InputError, match=r"No setting has task = 'c'\. Choose from: a, b"):
        load_suite(suite, where={"task": "c"})
    for value, expected in ((None, "market=a"), ("1.0", "market=b, delay=1")):
        assert [setting.name for setting in load_suite(suite, where={"delay": value}).settings] == [expected]


def test_pretrained_agent_plays_all_seeds_as_one_batch():
    class Batched(fairenvs.Agent):
        pretrained = True

        def act_batch(self, observations):
            self.batch_size = len(observations)
            return observations

        def diagnose(self, market):
            return {"batch_size": self.batch_size}

    class Stepped(Batched):
        pretrained = False

    results = fairenvs.run({"seeds": 3, "horizon": 300, "markets": [{}]}, [Batched, Stepped], jobs=2)
    assert [row.diagnostics for row in results.rows] == [{"batch_size": 3}, {"batch_size": 1}]
    for table in (results.runs.loc[:, "seed":"traceback"], results.curves.loc[:, "seed":]):
        batched, stepped = np.split(np.arange(len(table)), 2)
        pd.testing.assert_frame_equal(table.iloc[batched], table.iloc[stepped].set_axis(batched))


def test_batched_agent_with_foresight_gets_the_audience_of_each_episode():
    class Stepped(fairenvs.Agent):
        pretrained = foresight = True

        def act(self, observation, info):
            return int(1e6 * np.sum(self.task.audience.scores)) % 2

    class Batched(Stepped):
        def act_batch(self, observations):
            return np.full(len(observations), self.act(None, {}))

    runs = fairenvs.run({"seeds": 8, "markets": [{"scenario": "C", "sizes": 10}]}, [Stepped, Batched], debug=True).runs
    stepped, batched = np.split(runs["reward"].to_numpy(), 2)
    assert batched.tolist() == stepped.tolist()


def test_train_method_of_a_pytorch_module_is_not_called():
    class Module:
        def train(self, mode=True):
            raise AssertionError

    class Network(Module, Untrained):
        pretrained = True

    assert run_task(Network).runs["train_steps"].tolist() == [0]


def test_saved_policy_keeps_every_suffix_and_cannot_be_a_directory(tmp_path):
    class Archive(Counter):
        def save_policy(self, path):
            path.with_suffix(".tar.gz").touch()

    class Directory(Counter):
        def save_policy(self, path):
            path.mkdir()

    run_task(Archive, debug=True, out=tmp_path)
    assert (tmp_path / "policies" / "Archive" / "floor-0.tar.gz").exists()
    with pytest.raises(fairenvs.InputError, match="must write one file; got the directory policy"):
        run_task(Directory)


def test_agent_that_trains_plays_every_market_by_default():
    class Learner(fairenvs.Agent):
        def train(self, training, rng):
            self.action = np.zeros(training.action_space.shape, training.action_space.dtype)

        def act(self, observation, info):
            return self.action

    runs = run_task(Learner, suite={"markets": [FEATURING, {"kind": "bidding", "sizes": 5}]}).runs
    assert runs["interface"].tolist() == ["featuring", "bidding"]


def test_python_opponent_gets_no_native_vector_env():
    class Platform(fairenvs.Agent):
        markets = ("delivery",)

        def act(self, observation, info):
            return 0.0

    training = create_training({"kind": "bidding", "sizes": 5, "platform": Platform})
    assert isinstance(training.make_vec(2), gym.vector.SyncVectorEnv)


def test_agent_is_not_scored_untrained():
    with pytest.raises(fairenvs.InputError, match="defines train, and custom has no step budget"):
        fairenvs.run({"markets": [{}]}, Counter, debug=True)


def test_wrapper_cannot_select_other_evaluation_episodes():
    class Reseed(gym.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=0)

    class Reseeding(BatchedCounter):
        def wrap_env(self, env):
            return Reseed(env)

    with pytest.raises(RuntimeError, match="must pass on each reset unchanged"):
        run_task(Reseeding)


def test_timeout_covers_training_on_a_cluster(tmp_path):
    class Endless(Counter):
        def train(self, training, rng):
            threading.Event().wait()

    with start_cluster() as client:
        run_task(Counter, PLAIN, cluster=client, out=tmp_path)
        errors = run_task(Endless, PLAIN, cluster=client, timeout=0.2).errors
    assert (tmp_path / "policies" / "Counter" / "plain-0.txt").exists()
    assert "exceeded the timeout" in errors[0]["message"]


def test_report_of_tasks_without_a_reference(tmp_path):
    page = fairenvs.write_report(run_task(Counter, PLAIN), tmp_path).read_text()
    assert "plain: maximize reward with minimum_utility ≥ 0.9" in page
    assert "Learning curves" in page and "Leaderboard" not in page
