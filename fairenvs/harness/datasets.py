"""`fairenvs.write_dataset`: an agent's episodes as Minari datasets, and as click logs."""

import importlib.util
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
lazy import minari
lazy import pyarrow as pa
lazy import pyarrow.parquet as parquet
lazy from minari.data_collector import EpisodeBuffer
lazy from minari.dataset.minari_storage import MinariStorage

from fairenvs.core.errors import InputError
from fairenvs.core.storage import FilePath
from fairenvs.core.validation import validate_integer
from fairenvs.envs.scored_env import Info
from fairenvs.fairness.metrics import REWARD
from fairenvs.harness.execution.executor import Executor
from fairenvs.harness.execution.isolation import JobSerializer, SerializedJob
from fairenvs.harness.plan import Job, make_plan
from fairenvs.harness.processes.pool import WorkerPool
from fairenvs.harness.processes.protocol import ProcessExitError
from fairenvs.harness.recording import MAX_EPISODE_STEPS, RecordedEpisode, record_episode
from fairenvs.harness.setting import Setting
from fairenvs.harness.suite import Suite, load_suite
from fairenvs.harness.suite_schema import Table
from fairenvs.harness.user_code import describe_value

LOG_NAME = "log.parquet"


def write_dataset(
    suite: str | Path | Table,
    agent: Any,
    out: FilePath,
    *,
    seeds: int | None = None,
    first_seed: int | None = None,
    horizon: int | None = None,
    where: Mapping[str, Any] | None = None,
    market: Any = None,
    jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Path]:
    """Write a Minari dataset for each setting that an agent plays, with an episode for each seed.

    An episode's `infos` has entry 0 for the reset, and entry t + 1 for action t. Its metadata has `seed` and `scores`.

    - `group`: the visitor's true group, as an index into the metadata's `groups`, or -1 for the reset.
    - `utility`: the visitor's utility.
    - `statistics`: what the step adds to that group's visits, undelayed reward, and the market's own columns.
    - `propensity`: the action's probability, if the agent states it.

    Where a step is not exactly one visit, there is no `group`, and `utility` and `statistics` have an axis over the
    groups. Steps are recorded in Python, and an episode is held in memory: up to 5,000,000 steps, at up to 1.2 KB each
    in the ad market. `recover_environment` is unavailable if the suite holds Python objects other than a market.

    Args:
        suite: A suite, as for `fairenvs.run`.
        agent: One agent, in any form that `fairenvs.run` takes. The suite's own agents are not run.
        out: The directory to hold the datasets, which Minari can use as `MINARI_DATASETS_PATH`.
        seeds: The number of episodes in each dataset.
        first_seed: The seed of the first episode.
        horizon: Overrides the suite's episode length.
        where: Keeps the settings whose labels have these values.
        market: Replaces the suite's market.
        jobs: The number of processes. By default, one per core.
        progress: Called with the number of finished episodes and their total.

    Returns:
        The directory of each dataset, whose name is its id. In a bandit market it also holds `log.parquet`.
    """
    if importlib.util.find_spec("minari") is None:
        raise InputError('Datasets require Minari. Install the extra from the checkout: pip install ".[minari]"')
    overrides: Table = {"seeds": seeds, "first_seed": first_seed, "horizon": horizon, "market": market}
    with ExitStack() as stack:
        executor = stack.enter_context(Executor(jobs))
        threads = ThreadPoolExecutor(executor.worker_count)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        loaded = load_suite(suite, inspect=executor.inspect_settings, where=where, **overrides)
        plan = make_plan(loaded, agent, True, executor.inspect_agent)
        if len(plan.agents) != 1:
            raise InputError(f"agent must be one agent; got {len(plan.agents)}.")
        by_setting = {job.setting_index: job for job in plan.jobs}
        paths = {index: Path(out) / _build_dataset_id(loaded, job) for index, job in sorted(by_setting.items())}
        for index, path in paths.items():
            validate_integer(by_setting[index].setting.horizon or 1, "For a dataset, horizon", 1, MAX_EPISODE_STEPS)
            if path.exists():
                raise InputError(f"{path} exists already. Delete it, or choose another directory.")
        episode_numbers = itertools.count(1)
        serializer = JobSerializer(executor.serializer, plan.jobs)

        def iterate_episodes(job: Job) -> Iterator[RecordedEpisode]:
            record = partial(_record_in_worker, executor.pool, serializer.serialize_job(job))
            for episode in threads.map(record, loaded.seeds, buffersize=executor.worker_count):
                yield episode
                if progress:
                    progress(next(episode_numbers), len(paths) * len(loaded.seeds))

        for index, path in paths.items():
            _write_directory(path, loaded, by_setting[index], iterate_episodes(by_setting[index]))
    return list(paths.values())


def _build_dataset_id(suite: Suite, job: Job) -> str:
    """Names are truncated, to leave most of Windows's 260 characters of path to the output directory."""
    parts = [suite.name[:30], re.split(r"[/\\]", job.spec.label)[-1][:70]]
    if "task" in job.setting.labels:
        parts.append(job.setting.task_name[:30])
    if len(suite.settings) > 1 and list(job.setting.labels) != ["task"]:
        parts.append(str(job.setting_index))
    return "-".join(re.sub(r"[^A-Za-z0-9]+", "_", part) for part in parts) + "-v0"


def _record_in_worker(pool: WorkerPool, job: SerializedJob, seed: int) -> RecordedEpisode:
    try:
        return pool.call_function(
            partial(record_episode, job.payload, seed), isolate=True, libraries=job.libraries
        ).value
    except (ProcessExitError, RuntimeError) as error:
        details = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        raise InputError(f"The agent {job.label!r} failed with seed {seed}: {error}{details}") from None


def _write_directory(path: Path, suite: Suite, job: Job, episodes: Iterable[RecordedEpisode]) -> None:
    """Write to a temporary directory, so that `path` never holds an incomplete dataset."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=path.parent.absolute(), ignore_cleanup_errors=True) as parent:
            temporary = Path(parent, path.name)
            temporary.mkdir()
            with ExitStack() as open_files:
                _write_episodes(temporary, suite, job, episodes, open_files)
            temporary.rename(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def _write_episodes(
    path: Path, suite: Suite, job: Job, episodes: Iterable[RecordedEpisode], open_files: ExitStack
) -> None:
    setting, storage, log_writer = job.setting, None, None
    for index, (seed, episode) in enumerate(zip(suite.seeds, episodes, strict=True)):
        if storage is None:
            storage = _create_storage(path, suite, job, episode)
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        # Minari aligns infos with observations, so entry 0 belongs to the reset.
        infos = {name: np.concatenate([np.zeros_like(values[:1]), values]) for name, values in episode.infos.items()}
        if "group" in infos:
            infos["group"][0] = -1
        buffer = EpisodeBuffer(
            seed=seed,
            observations=episode.observations,
            actions=episode.actions,
            rewards=episode.rewards,
            terminations=is_last & episode.terminated,
            truncations=is_last & (not episode.terminated),
            infos={name: pa.array(values) if values.ndim == 1 else values for name, values in infos.items()},
        )
        storage.update_episodes([buffer])
        storage.update_episode_metadata([{"scores": episode.scores}], [index])
        if setting.items and "group" in infos and episode.action_space == gym.spaces.Discrete(len(setting.items)):
            log = _build_log(setting, seed, episode)
            log_writer = log_writer or open_files.enter_context(parquet.ParquetWriter(path / LOG_NAME, log.schema))
            log_writer.write_table(log)


def _create_storage(path: Path, suite: Suite, job: Job, episode: RecordedEpisode) -> Any:
    setting = job.setting
    storage = MinariStorage.new(
        path / "data",
        episode.observation_space,
        episode.action_space,
        _build_env_spec(suite, job),
        data_format="arrow",
        jpeg_encoding=False,
    )
    storage.update_metadata(
        {
            "dataset_id": path.name,
            "minari_version": minari.__version__,
            "algorithm_name": job.spec.label,
            "description": " ".join([f"{job.spec.label} on {setting.name}.", *setting.notes]),
            "setting": setting.labels,
            "groups": list(setting.groups),
            "protected": setting.protected,
            "items": list(setting.items),
        }
    )
    if (config := setting.training) and config.floor and config.reference:  # for `minari.get_normalized_score`
        storage.update_metadata({"ref_min_score": config.floor.value, "ref_max_score": config.reference.value})
    return storage


def _build_log(setting: Setting, seed: int, episode: RecordedEpisode) -> Any:
    infos, step_count = episode.infos, len(episode.rewards)
    columns = {
        "seed": np.full(step_count, seed),
        "step": np.arange(step_count),
        "group": pa.array(setting.groups).take(infos["group"]),
        "item": pa.array(setting.items).take(episode.actions),
        "click": infos["statistics"][:, REWARD].round().astype(np.int8),  # that of this step, even under a delay
    }
    if "propensity" in infos:
        columns["propensity"] = infos["propensity"]
    return pa.table(columns)


def _build_env_spec(suite: Suite, job: Job) -> EnvSpec | None:
    """Return the spec for `recover_environment`, or None if the setting holds Python objects."""
    table = suite.build_env_table(job.setting)
    if describe_value(table) != table:
        return None
    directory = str(suite.directory.absolute()) if job.setting.has_user_code else "."
    arguments = [job.declaration.access, job.declaration.actions, job.interface]
    kwargs = {"table": table, "directory": directory, "arguments": arguments}
    entry_point = f"{__name__}:{SettingEnv.__name__}"
    return EnvSpec("FairenvsSetting-v0", entry_point, kwargs=kwargs, order_enforce=False, disable_env_checker=True)


class SettingEnv(gym.Env[Any, Any]):
    """The environment of a dataset. Where each seed has its own market, `reset(seed=...)` selects it.

    `table` is a `[[markets]]` table with no sweep, whose files are relative to `directory`. `arguments` are the
    `access`, `actions` and `interface` of `Setting.create_env`.
    """

    def __init__(self, table: Table, directory: str, arguments: list[str]) -> None:
        (self._setting,) = load_suite({"markets": [table]}, directory=Path(directory)).settings
        self._arguments = arguments
        self.env = self._setting.create_env(self._setting.market, *arguments)
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the environment of `seed`."""
        if seed is not None and self._setting.varies_by_seed:
            self.env = self._setting.create_env(self._setting.sample_market(seed), *self._arguments)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        """Step the environment."""
        return self.env.step(action)
