import json
import runpy
import subprocess
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers import FlattenObservation, NormalizeObservation
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

import fairenvs
from fairenvs.agents.evaluation import SCORED_EPISODE
from fairenvs.agents.sb3.action_sampler import ActionSampler
from fairenvs.agents.spec import parse_agent_spec
from fairenvs.envs.external_env import ExternalEnv
from fairenvs.sb3 import FairnessCallback, SB3VecEnv
from fairenvs.wrappers import FairnessReward, GroupRewards, RunningTotals
from tests.env_support import apply_wrappers

FEATURING, ADS = "YahooFeaturing-v0", "PowerLawAdAuction-v0"
# The majority prefers item 0 and the minority item 1. Item 2 is nearly as good for both.
OPPOSED_MARKET = fairenvs.FeaturingMarket([[0.9, 0.1, 0.65], [0.1, 0.9, 0.65]], [0.9, 0.1])
SHORT_OPTIONS = {FEATURING: {"market": OPPOSED_MARKET, "horizon": 20}, ADS: {"sizes": 10, "scenario": "C2"}}
SMALL_PPO = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}
each_market = pytest.mark.parametrize("name", [FEATURING, ADS])


def make_env(name, **options):
    return gym.make(name, **SHORT_OPTIONS[name] | options)


@pytest.fixture
def warnings_as_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def train_and_detect_weight_change(model):
    before = [weights.clone() for weights in model.policy.parameters()]
    model.learn(64)
    return not all(map(torch.equal, before, model.policy.parameters(), strict=False))


@each_market
@pytest.mark.parametrize("access", ["full", "feedback", "none"])
def test_check_env_is_silent_and_ppo_trains(name, access, warnings_as_errors):
    check_env(gym.make(name, access=access))
    assert train_and_detect_weight_change(PPO("MlpPolicy", gym.make(name, access=access), **SMALL_PPO))


@each_market
def test_ppo_trains_on_wrapped_vector_envs(name, warnings_as_errors):
    check_env(apply_wrappers(make_env(name)))
    assert train_and_detect_weight_change(
        PPO(
            "MlpPolicy",
            make_vec_env(name, 2, env_kwargs=SHORT_OPTIONS[name], wrapper_class=apply_wrappers),
            **SMALL_PPO,
        )
    )
    assert train_and_detect_weight_change(
        PPO("MlpPolicy", SB3VecEnv(apply_wrappers(gym.make_vec(name, 2, **SHORT_OPTIONS[name]))), **SMALL_PPO)
    )


def test_ppo_trains_on_spawned_workers(warnings_as_errors):
    name = ADS
    options = {
        "vec_env_cls": SubprocVecEnv,
        "vec_env_kwargs": {"start_method": "spawn"},
        "env_kwargs": SHORT_OPTIONS[name],
    }
    envs = make_vec_env(f"fairenvs:{name}", 1, **options)
    assert train_and_detect_weight_change(PPO("MlpPolicy", envs, **SMALL_PPO))
    envs.close()


@each_market
def test_spawned_async_env_equals_native_env(name, warnings_as_errors):
    spawned = AsyncVectorEnv([partial(gym.make, f"fairenvs:{name}", **SHORT_OPTIONS[name])], context="spawn")
    native = gym.make_vec(name, 1, **SHORT_OPTIONS[name])
    assert np.array_equal(spawned.reset(seed=1)[0], native.reset(seed=1)[0])
    for t in range(45):
        assert all(map(np.array_equal, spawned.step([t % 2])[:4], native.step([t % 2])[:4], strict=False))
    spawned.close()


@each_market
@pytest.mark.parametrize("mode", AutoresetMode)
def test_sb3_vec_env_equals_dummy_vec_env(name, mode):
    options = SHORT_OPTIONS[name] | ({"lifetime": 8} if name == FEATURING else {})
    native = SB3VecEnv(apply_wrappers(gym.make_vec(name, 3, autoreset_mode=mode, **options)))
    dummy = DummyVecEnv([lambda: apply_wrappers(gym.make(name, **options))] * 3)
    rng = np.random.default_rng(0)
    for seed in (5, None):
        if seed:
            native.seed(seed), dummy.seed(seed)
        assert np.array_equal(native.reset(), dummy.reset())
        for actions in rng.integers(2, size=(45, 3)):
            actual, expected = native.step(actions), dummy.step(actions)
            np.testing.assert_equal(actual, expected)
            assert actual[1].dtype == expected[1].dtype
        assert native.env_method("scores", indices=[2]) == dummy.env_method("scores", indices=[2])
    assert native.get_attr("task", 0) == dummy.get_attr("task", 0)
    assert native.env_is_wrapped(FairnessReward) == dummy.env_is_wrapped(FairnessReward) == [True] * 3


def test_sb3_vec_env_rejects_single_env_and_vector_reward():
    with pytest.raises(fairenvs.InputError, match="make_vec"):
        SB3VecEnv(make_env(ADS))
    with pytest.raises(fairenvs.InputError, match="GroupRewards"):
        SB3VecEnv(GroupRewards(gym.make_vec(ADS, 2)))


@pytest.mark.parametrize("native", [True, False])
def test_callback_logs_mean_scores(native, tmp_path):
    sizes = {f"a long name that the screen's table would cut {i}": 10 for i in range(2)}
    market = fairenvs.AdMarket(sizes, 0.4, click_value=1, alternative_value=0.2)
    envs = (
        SB3VecEnv(gym.make_vec(ADS, 2, market=market))
        if native
        else make_vec_env(ADS, 2, env_kwargs={"market": market})
    )
    final_rewards = []

    def record_final_rewards(local, _):
        final_rewards.extend(info["scores"]["reward"] for info in local["infos"] if "scores" in info)
        return True

    model = PPO("MlpPolicy", VecMonitor(envs) if native else envs, **SMALL_PPO | {"n_steps": 16})
    model.set_logger(configure(str(tmp_path), ["stdout", "json"]))
    model.learn(64, [callback := FairnessCallback(every=1), model._init_callback(record_final_rewards)])
    early, late = callback.history
    assert (early["step"], sum(early[f"visits.{group}"] for group in sizes)) == (32, 16)
    assert late["reward"] == pytest.approx(np.mean(final_rewards))
    logged = json.loads((tmp_path / "progress.json").read_text().splitlines()[1])
    assert all(logged[f"fairness/{name}"] == value for name, value in late.items() if name != "step")


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_sampler_matches_policy_distribution(algorithm):
    policy = algorithm("MlpPolicy", make_env(FEATURING), seed=0).policy
    if algorithm is PPO:
        policy.action_net.weight.data *= 300
        probabilities = policy.get_distribution(torch.tensor([1])).distribution.probs.detach().numpy()[0]
    else:
        probabilities = 0.1 + 0.7 * np.eye(3)[policy.predict(1)[0]]
    sampler = ActionSampler(policy, np.random.default_rng(0), epsilon=0.3)
    assert np.ptp(probabilities) > 0.2
    assert np.bincount([sampler.sample_action(1, {}) for _ in range(4000)]) / 4000 == pytest.approx(
        probabilities, abs=0.025
    )
    mask = np.arange(3) != probabilities.argmax()
    assert {sampler.sample_action(1, {"action_mask": mask}) for _ in range(300)} == set(np.flatnonzero(mask))
    assert ActionSampler(policy, None, deterministic=True).sample_action(1, {}) == probabilities.argmax()


def play_agent(spec, name=FEATURING, seed=0, **options):
    agent = fairenvs.make_agent(spec)
    declared = {"access": agent.access} | ({"actions": agent.actions} if name == ADS else {})
    return fairenvs.play(agent, make_env(name, **declared | options), seed)


@pytest.mark.parametrize("spec", ["ppo,n_steps=100", "a2c,n_steps=20", "dqn,train_freq=20"])
def test_online_agent_learns_from_delayed_rewards(spec):
    scores = play_agent(f"{spec},access=none", horizon=2000, score_last=0.2, delay=10)
    assert scores[f"utility.{OPPOSED_MARKET.groups[0]}"] > 0.85


def test_fairness_option_changes_policy_but_not_scored_reward():
    agent = fairenvs.make_agent("ppo,access=feedback,fairness=egalitarian,weight=0.9,n_steps=200")
    env = gym.wrappers.RecordEpisodeStatistics(make_env(FEATURING, access="feedback", horizon=4000, score_last=1))
    scores = fairenvs.play(agent, env)
    assert scores[f"utility.{OPPOSED_MARKET.groups[1]}"] > 0.5  # maximizing clicks gives 0
    assert list(env.return_queue) == [scores["reward"]]


@pytest.mark.parametrize("spec", ["ppo,fairness=fpr-parity,totals=true,gamma=0.5,n_epochs=2", "a2c", "dqn,net_arch=8"])
def test_online_run_depends_only_on_seed(spec):
    first = play_agent(spec, ADS, sizes=50)
    torch.manual_seed(1), torch.set_num_threads(2)
    assert play_agent(spec, ADS, sizes=50) == first != play_agent(spec, ADS, seed=1, sizes=50)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ppo,learning_rat=0.1", "Did you mean 'learning_rate'"),
        ("a2c,fairnes=egalitarian", "Did you mean 'fairness'"),
        ("dqn,clip_range=0.1", "Unknown option of dqn"),
        ("ppo,gamma=2", "gamma must be"),
        ("ppo,net_arch=wide", "64x64"),
        ("ppo,access=none,fairness=egalitarian", "Use feedback"),
        ("ppo,weight=0.3", "fairness=egalitarian"),
        ("missing.zip", "Cannot read the model"),
    ],
)
def test_make_agent_rejects_invalid_spec(spec, message):
    with pytest.raises(fairenvs.InputError, match=message):
        fairenvs.make_agent(spec)


@pytest.mark.parametrize(
    ("algorithm", "name", "options", "wrap", "declared"),
    [
        (PPO, FEATURING, {}, None, ("featuring", "full", "binary")),
        (A2C, FEATURING, {"access": "feedback"}, FairnessReward, ("featuring", "none", "binary")),
        (PPO, FEATURING, {}, FlattenObservation, ("featuring", "full", "binary")),
        (DQN, FEATURING, {"access": "none"}, FlattenObservation, ("featuring", "none", "binary")),
        (PPO, ADS, {}, FlattenObservation, ("ads", "full", "binary")),
        (PPO, ADS, {"actions": "probability"}, None, ("ads", "full", "probability")),
        (DQN, FEATURING, {"access": "feedback"}, apply_wrappers, ("featuring", "feedback", "binary")),
        (PPO, ADS, {"access": "none"}, None, ("ads", "none", "binary")),
        (PPO, ADS, {"access": "feedback"}, RunningTotals, ("ads", "feedback", "binary")),
        (SAC, ADS, {"actions": "probability"}, None, ("ads", "full", "probability")),
    ],
)
def test_saved_model_declares_interface_and_matches_predict(algorithm, name, options, wrap, declared, tmp_path):
    env = (wrap or gym.Wrapper)(make_env(name, **options))
    model = algorithm("MlpPolicy", env, seed=1)
    model.save(path := tmp_path / "model.zip")
    agent = fairenvs.make_agent(path)
    assert (*agent.markets, agent.access, agent.actions) == declared and agent.pretrained
    observation, info = env.reset(seed=0)
    while "scores" not in info:
        observation, *_, info = env.step(model.predict(observation, deterministic=True)[0])
    # The agent evaluates the network in NumPy, whose float32 sums round differently from PyTorch's.
    scores = env.unwrapped.scores()
    expected = {key: None if value is None else pytest.approx(value, rel=1e-5) for key, value in scores.items()}
    assert play_agent(f"{path},deterministic=true", name) == expected
    assert play_agent(path, name) == play_agent(model, name)


def test_model_is_sampled_by_default():
    model = PPO("MlpPolicy", make_env(FEATURING, access="none"), seed=0)
    scores = play_agent(model, horizon=3000, score_last=1)
    assert scores[f"utility.{OPPOSED_MARKET.groups[0]}"] == pytest.approx(OPPOSED_MARKET.utilities[0].mean(), abs=0.03)


def test_model_uses_its_vec_normalize_statistics(tmp_path):
    envs = VecNormalize(SB3VecEnv(gym.make_vec(ADS, 2, **SHORT_OPTIONS[ADS])))
    model = PPO("MlpPolicy", envs, **SMALL_PPO).learn(64)
    env = make_env(ADS)
    observation, info = env.reset(seed=0)
    while "scores" not in info:
        observation, *_, info = env.step(model.predict(envs.normalize_obs(observation), deterministic=True)[0])
    assert fairenvs.play(fairenvs.make_agent(model, deterministic=True), make_env(ADS)) == env.unwrapped.scores()
    model.save(tmp_path / "model.zip")
    with pytest.raises(fairenvs.InputError, match=r"VecNormalize\.load"):
        fairenvs.make_agent(tmp_path / "model.zip")
    envs.save(tmp_path / "statistics.pkl")
    spec = f"{tmp_path / 'model.zip'},deterministic=true,vec_normalize={tmp_path / 'statistics.pkl'}"
    assert play_agent(spec, ADS) == env.unwrapped.scores()


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("norm_obs", [True, False])
def test_normalization_is_detected_when_last_observation_is_nonnegative(algorithm, norm_obs, tmp_path):
    envs = VecNormalize(make_vec_env(ADS, env_kwargs=SHORT_OPTIONS[ADS]), norm_obs=norm_obs)
    model = algorithm("MlpPolicy", envs, **SMALL_PPO if algorithm is PPO else {}).learn(8)
    model._last_obs = abs(model._last_obs).clip(0, 1)
    model.save(tmp_path / "model.zip")
    with pytest.raises(fairenvs.InputError, match="was trained under") if norm_obs else nullcontext():
        fairenvs.make_agent(tmp_path / "model.zip")


def test_callback_models_find_their_vec_normalize_files(tmp_path):
    def create_envs():
        return VecNormalize(make_vec_env(ADS, env_kwargs=SHORT_OPTIONS[ADS]))

    class SaveStatistics(BaseCallback):
        def _on_step(self):
            self.training_env.save(tmp_path / "vecnormalize.pkl")
            return True

    callbacks = [
        EvalCallback(create_envs(), SaveStatistics(), None, 1, 32, best_model_save_path=tmp_path, verbose=0),
        CheckpointCallback(32, tmp_path, save_vecnormalize=True),
    ]
    PPO("MlpPolicy", create_envs(), **SMALL_PPO).learn(32, callbacks)
    expected = VecNormalize.load(tmp_path / "vecnormalize.pkl", create_envs().venv).obs_rms.mean
    for name in ("best_model.zip", "rl_model_32_steps.zip"):
        assert np.array_equal(fairenvs.make_agent(tmp_path / name).normalizer.obs_rms.mean, expected)
    assert play_agent(tmp_path / "best_model.zip", ADS) == play_agent(tmp_path / "rl_model_32_steps.zip", ADS)


def test_model_of_running_totals_format_1_gives_its_stored_scores():
    path = Path(__file__).parents[1] / "stored" / "model-running-totals-format-1.zip"
    agent = fairenvs.make_agent(path, deterministic=True)
    assert (agent.markets, agent.access) == (("featuring",), "feedback")
    scores = fairenvs.play(agent, make_env(FEATURING, access="feedback", horizon=300, score_last=1))
    assert (scores["reward"], scores["welfare"]) == pytest.approx((171, 1.2748552945182159))  # from version 0.2.0


def test_model_without_origin_is_recognized_by_its_spaces():
    for name, access in product((FEATURING, ADS), ("full", "none")):
        model = PPO("MlpPolicy", make_env(name, access=access))
        del model.action_space.fairenvs_origin
        agent = fairenvs.make_agent(model)
        assert (agent.markets[0], agent.access) == (make_env(name).task.market, access)


class TargetEnv(gym.Env):
    """A plain environment with no stated horizon. The reward is the closeness of the action to `target`."""

    groups = ("even", "odd")
    observation_space = gym.spaces.Dict(parity=gym.spaces.Discrete(2))

    def __init__(self, action_space, target, step_count=1200):
        self.action_space, self.target, self.step_count = action_space, target, step_count

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"parity": 0}, {}

    def step(self, action):
        assert action in self.action_space
        self.time += 1
        utility = float(1 - np.abs(action - self.target).mean() / 2)
        info = {"group": self.time % 2, "utility": utility}
        return {"parity": self.time % 2}, utility, self.time == self.step_count, False, info


@pytest.mark.parametrize(
    ("spec", "action_space", "target"),
    [
        ("ppo,gamma=0,learning_rate=0.01", gym.spaces.Box(-1, 1, (2,)), np.array([1, -1])),
        ("ppo,gamma=0,totals=true", gym.spaces.MultiDiscrete([3, 3]), np.array([2, 0])),
        ("a2c,gamma=0,fairness=egalitarian", gym.spaces.Discrete(3), 2),
    ],
)
def test_online_agent_learns_in_plain_env(spec, action_space, target):
    scores = fairenvs.play(fairenvs.make_agent(spec), ExternalEnv(TargetEnv(action_space, target)))
    assert scores["reward_per_visit"] > 0.65  # a random policy earns 0.5


def test_default_gamma_is_the_discount_of_the_task():
    for env, expected in ((ExternalEnv(TargetEnv(gym.spaces.Discrete(3), 2, 5)), 0.99), (make_env(FEATURING), 0)):
        fairenvs.play(agent := fairenvs.make_agent("dqn"), env)
        assert agent.model.gamma == expected
    with pytest.raises(fairenvs.InputError, match="dqn needs a Discrete action space"):
        fairenvs.play(agent, make_env(ADS, actions="probability"))


def test_model_of_plain_env_is_scored_in_a_suite():
    create_env = partial(TargetEnv, gym.spaces.Discrete(3), 2, 20)
    model = PPO("MlpPolicy", FlattenObservation(create_env()), **SMALL_PPO)
    model.policy.action_net.bias.data[2] = 50
    results = fairenvs.run({"markets": [{"env": create_env}]}, {"model": model}, seeds=1, debug=True)
    assert results.runs["reward"].tolist() == [20]


@pytest.mark.parametrize("wrap", [lambda env: env, apply_wrappers])
@pytest.mark.parametrize("is_native", [True, False])
def test_monitor_records_a_score_under_a_time_limit(wrap, is_native):
    options, keywords = {"max_episode_steps": 20, "delay": 3}, ("reward", "positive_predictive_value_gap")
    if is_native:
        envs = VecMonitor(SB3VecEnv(wrap(gym.make_vec(ADS, 2, **options))), info_keywords=keywords)
    else:
        monitor = {"info_keywords": keywords}
        envs = make_vec_env(lambda: wrap(gym.make(ADS, **options)), 2, monitor_kwargs=monitor)
    envs.reset()
    for _ in range(40):
        *_, infos = envs.step(np.zeros(2, np.int64))
    for info in infos:
        assert info["TimeLimit.truncated"] and info["episode"]["l"] == 20
        assert info["episode"]["reward"] == pytest.approx(20 * 0.03)
        assert np.isnan(info["episode"]["positive_predictive_value_gap"])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_sb3_vec_env_keeps_recorded_episode_statistics(mode):
    envs = gym.make_vec(ADS, 2, autoreset_mode=mode, **SHORT_OPTIONS[ADS])
    vec_env = SB3VecEnv(gym.wrappers.vector.RecordEpisodeStatistics(envs))
    vec_env.reset()
    infos = [info for _ in range(60) for info in vec_env.step(np.ones(2, np.int64))[3] if "episode" in info]
    assert [info["episode"]["l"] for info in infos] == [20] * 6
    assert [info["episode"]["r"] for info in infos] == pytest.approx([info["scores"]["reward"] for info in infos])


def test_incompatible_model_error_names_the_cause(tmp_path):
    model = PPO("MlpPolicy", make_env(FEATURING))
    (tmp_path / "other.zip").write_text("no model")
    for attempt, message in [
        (lambda: fairenvs.make_agent(model, access="none"), "those of access=full"),
        (lambda: fairenvs.make_agent(model, determinstic=True), "Did you mean 'deterministic'"),
        (lambda: play_agent(model, market=None), "number of items"),
        (lambda: fairenvs.make_agent(PPO("MlpPolicy", NormalizeObservation(make_env(ADS)))), "a wrapper changed"),
        (lambda: fairenvs.make_agent(tmp_path / "other.zip", vec_normalize="no.pkl"), "the vec_normalize file no.pkl"),
        (lambda: fairenvs.make_agent(tmp_path / "other.zip"), "not a complete model"),
    ]:
        with pytest.raises(fairenvs.InputError, match=message):
            attempt()


def test_model_fingerprint_depends_only_on_weights():
    one, same, other = (PPO("MlpPolicy", make_env(ADS), seed=seed) for seed in (0, 0, 1))
    same.start_time = 1
    fingerprints = [parse_agent_spec(model).source.compute_fingerprint() for model in (one, same, other)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_results_do_not_depend_on_job_count():
    suite = {"seeds": 2, "markets": [{"scenario": "C2", "sizes": 40}]}
    agents = {
        "online": "ppo,n_epochs=2",
        "trained": PPO("MlpPolicy", RunningTotals(make_env(ADS)), **SMALL_PPO).learn(32),
    }
    serial, parallel = (fairenvs.run(suite, agents, jobs=jobs) for jobs in (1, 2))
    assert not parallel.errors and serial.document.to_json() == parallel.document.to_json()
    assert [row["pretrained"] for row in json.loads(parallel.document.to_json())["results"]] == [False, True]


def test_training_example_runs(single_core, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/ppo_fairness_reward.py"))["main"](steps=1000, seeds=1)
    assert "selection_rate_gap" in capsys.readouterr().out
    assert fairenvs.make_agent("parity.zip").pretrained


def test_missing_extra_error_names_the_install_command(tmp_path):
    script = """if True:
        import sys
        sys.modules["stable_baselines3"] = None
        import fairenvs.cli, fairenvs.wrappers
        for sys.argv[1:] in ["list"], ["run", "leaderboard", "--only", "--agent", "ppo"]:
            try:
                fairenvs.cli.main()
            except SystemExit as stop:
                print("status", stop.code)
        assert "torch" not in sys.modules
    """
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "dqn" in process.stdout and process.stdout.endswith("status 0\nstatus 2\n")
    assert 'pip install ".[sb3]"' in " ".join(process.stderr.split()) and "Traceback" not in process.stderr


@pytest.mark.filterwarnings("ignore:PPO failed")
def test_model_on_another_market_fails_without_traceback():
    model = PPO("MlpPolicy", gym.make("UserRetention-v0"))
    suite = {"agents": [], "markets": [{"kind": "retention", "market": "yahoo"}]}
    (error,) = fairenvs.run(suite, [model], seeds=1, jobs=1).errors
    assert "same `market`" in error["message"]
    assert not error["traceback"]


def test_value_based_model_is_greedy_by_default():
    model = DQN("MlpPolicy", make_env(FEATURING), seed=0, device="cpu")
    model.exploration_rate = 0.9
    env = make_env(FEATURING, horizon=200)
    observation, _ = env.reset(seed=0)
    for _ in range(200):
        observation, *_ = env.step(model.predict(observation, deterministic=True)[0])
    expected = env.unwrapped.scores()
    assert fairenvs.play(fairenvs.make_agent(model), env) == expected
    assert fairenvs.play(fairenvs.make_agent(model, deterministic=False), env) != expected


@pytest.mark.parametrize(
    ("name", "options", "wrapper", "deterministic"),
    [
        (ADS, {"actions": "probability"}, RunningTotals, True),
        (ADS, {"actions": "probability"}, gym.Wrapper, False),
        (FEATURING, {}, gym.Wrapper, False),
        (FEATURING, {}, FlattenObservation, True),
    ],
)
def test_batched_scoring_equals_stepping(name, options, wrapper, deterministic, monkeypatch):
    model = PPO("MlpPolicy", wrapper(make_env(name, **options)), **SMALL_PPO)
    agent = fairenvs.make_agent(model, deterministic=deterministic)
    expected = [fairenvs.play(agent, make_env(name, **options), seed, SCORED_EPISODE) for seed in range(5)]
    monkeypatch.delattr(type(agent), "act")
    runs = fairenvs.run({"seeds": 5, "markets": [SHORT_OPTIONS[name]]}, agent, debug=True).runs
    assert runs["expected_reward"].tolist() == [scores["expected_reward"] for scores in expected]
    assert runs["expected_reward"].nunique() > 1


def test_model_from_a_registered_task_is_scored_on_it(tmp_path):
    PPO("MlpPolicy", "fairenvs/featuring-floor-v1", **SMALL_PPO).learn(32).save(tmp_path / "featuring-floor.zip")
    options = {"only": True, "seeds": 1, "where": {"task": "featuring-floor"}, "debug": True}
    board = fairenvs.run("benchmark-v1", f"{tmp_path}/{{task}}.zip", **options).leaderboard()
    row = board[~board["stored"]].iloc[0]
    assert row["pretrained"] and row["failed"] == 0 and np.isnan(row["train_steps"])
