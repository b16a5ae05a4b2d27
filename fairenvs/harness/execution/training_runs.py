"""One run of a training task: train the agent, evaluate it on held-out episodes, and save its policy."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import NoneType
from typing import NamedTuple

import numpy as np

from fairenvs.agents.base import Agent, can_act_in_batches, get_base_env
from fairenvs.agents.evaluation import EnvFactory, play_adaptive_episode, play_frozen_episodes
from fairenvs.agents.goal import EpisodeTotals
from fairenvs.agents.sources import copy_class_attributes
from fairenvs.agents.spec import defines_train
from fairenvs.agents.training import CURVE_SEEDS, EVALUATION_SEEDS, IS_TRAINING, Training, map_seeds
from fairenvs.core.arrays import divide_or_nan
from fairenvs.core.errors import InputError
from fairenvs.envs.statistics import EpisodeStatistics
from fairenvs.harness.execution.job_result import SavedPolicy
from fairenvs.harness.execution.scoring import ScoredRuns
from fairenvs.harness.setting import Setting
from fairenvs.harness.user_code import seed_global_rngs
from fairenvs.numerics.kernel_cache import KernelLockedError

CURVE_EPISODE_SHARE = 0.1  # of the evaluation episodes, so that the curve takes no longer than the evaluation
CURVE_NAMES = ("objective", "constraint_violation", "normalized_reward", "benchmark_score", "train_seconds")
_CLASS_STATE_TYPES = (list, dict, set, deque, np.ndarray, int, float, NoneType)
_TRAINING_STREAM = 0x7A1  # separates the generator of `train` from others that are derived from the same seed


class FinishedRun(NamedTuple):
    """What remains of a training run."""

    scores: ScoredRuns
    agent: Agent
    policy: SavedPolicy | None


class TrainingRun:
    """The run of one agent in a setting that has a `TrainingConfig`."""

    def __init__(self, setting: Setting, seed: int, create_env: EnvFactory, create_agent: Callable[[], Agent]) -> None:
        assert setting.training is not None
        self.config, self.goal, self.seed = setting.training, setting.load_goal(), seed
        self.create_env, self.create_agent = create_env, create_agent
        self.agent, self.env = create_agent(), create_env()
        self.rng = np.random.default_rng([seed, _TRAINING_STREAM])
        self.curve_points: list[dict[str, float]] = []
        self.start_time = 0.0  # the CPU time at which training would have started without the periodic evaluations

    def run(self) -> FinishedRun:
        """Train the agent if it defines `train`, and evaluate it."""
        config, agent = self.config, self.agent
        seeds = map_seeds(range(config.evaluation_episodes), self.seed, EVALUATION_SEEDS)
        costs, policy = {"train_steps": 0.0, "train_seconds": 0.0}, None
        if defines_train(agent):
            costs, policy = self._train_agent(), _save_policy(agent)
            episodes = play_frozen_episodes(agent, self.create_env, seeds)
        elif can_act_in_batches(agent):
            episodes = play_frozen_episodes(agent, self.create_env, seeds)
        else:
            episodes = list(self._play_with_new_agents(seeds))
        scores = self._score_episodes(episodes) | costs
        self.env.close()
        # The policy has not changed since training ended, so the final scores hold at each later checkpoint.
        points = self.curve_points + [scores] * (len(config.checkpoints) - len(self.curve_points))
        counts = sum(episode.item_counts for episode in episodes)
        block = ScoredRuns(
            {name: np.array([value]) for name, value in scores.items()},
            {name: np.array([[p.get(name, math.nan) for p in points]]) for name in CURVE_NAMES if name in scores},
            config.checkpoints,
            divide_or_nan(counts, np.sum(counts))[None],
        )
        return FinishedRun(block, self.agent, policy)

    def _train_agent(self) -> dict[str, float]:
        config = self.config
        training = Training(
            self.create_env, self.goal, config.train_steps, self.seed, config.checkpoints, self._record_curve_points
        )
        self.start_time = time.process_time()
        with IS_TRAINING.set(True):
            self.agent.train(training, self.rng)
        training.close()
        return {"train_steps": training.used_steps, "train_seconds": time.process_time() - self.start_time}

    def _play_with_new_agents(self, seeds: list[int]) -> Iterator[EpisodeStatistics]:
        """Play each episode with a new agent, which may adapt within it as a pacing rule does.

        Nothing passes to the next episode through class attributes, or a factory that always returns one object.
        """
        first_agent, class_state = self.agent, copy_class_attributes(type(self.agent), _CLASS_STATE_TYPES)
        for seed in seeds:
            agent = self.create_agent()
            self.agent = _copy_agent(agent) if agent is first_agent else agent
            yield play_adaptive_episode(self.agent, self.env, seed)
            for name, value in class_state.items():
                setattr(type(first_agent), name, copy.deepcopy(value))

    def _record_curve_points(self, count: int) -> None:
        """Evaluate a copy of the agent on episodes of their own, and restore each generator that it can reach."""
        train_seconds, rng_state = time.process_time() - self.start_time, self.rng.bit_generator.state
        episode_count = math.ceil(CURVE_EPISODE_SHARE * self.config.evaluation_episodes)
        seeds, scores = map_seeds(range(episode_count), self.seed, CURVE_SEEDS), {}
        try:
            with seed_global_rngs(self.seed):
                scores = self._score_episodes(play_frozen_episodes(_copy_agent(self.agent), self.create_env, seeds))
        except KernelLockedError:
            raise
        except Exception:
            pass  # an agent may have no policy until `train` returns; any other fault recurs in the final evaluation
        self.curve_points += [scores | {"train_seconds": train_seconds}] * count
        self.rng.bit_generator.state, self.start_time = rng_state, time.process_time() - train_seconds

    def _score_episodes(self, episodes: list[EpisodeStatistics]) -> dict[str, float]:
        totals = EpisodeTotals.from_statistics(episodes).select_episodes(np.arange(len(episodes))[None])
        scores = self.goal.compute_scores(get_base_env(self.env), totals)
        scores |= self.config.compute_benchmark_scores(scores)
        # The main process appends the user's metrics to every run.
        return {name: float(values[0]) for name, values in scores.items() if name not in self.goal.metrics}


def _copy_agent(agent: Agent) -> Agent:
    """Copy each attribute deeply. One that cannot be copied, such as a PyTorch graph or an open file, is shared."""
    duplicate = copy.copy(agent)
    memo = {id(agent): duplicate}
    for name, value in vars(agent).items():
        with suppress(Exception):
            extended_memo = dict(memo)  # a failed copy leaves incomplete objects in it
            vars(duplicate)[name] = copy.deepcopy(value, extended_memo)
            memo = extended_memo
    return duplicate


def _save_policy(agent: Agent) -> SavedPolicy | None:
    """Return the file that `agent.save_policy` writes. The run may be on a machine without the results directory."""
    with TemporaryDirectory() as directory:
        agent.save_policy(Path(directory) / "policy")
        files = list(Path(directory).iterdir())
        if not files:
            return None
        if len(files) > 1 or files[0].is_dir():
            names = sorted(f"the directory {file.name}" if file.is_dir() else file.name for file in files)
            raise InputError(f"save_policy must write one file; got {', '.join(names)}.")
        return SavedPolicy("".join(files[0].suffixes), files[0].read_bytes())
