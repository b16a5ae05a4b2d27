"""An agent's runs in a training suite, as the ranking reads them, and the file in which a suite ships such runs."""

import dataclasses
from collections.abc import Iterable

import msgspec
import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.storage import FilePath, Schema, load_json, save_json
from fairenvs.harness.suite_schema import Table
from fairenvs.harness.training_config import TrainingConfig
from fairenvs.harness.user_code import describe_value
lazy from fairenvs.harness.results import Results
lazy from fairenvs.harness.suite import Suite

FORMAT = 1
SCORE_NAMES = (
    "objective",
    "constraint_score",
    "constraint_violation",
    "normalized_reward",
    "benchmark_score",
    "train_steps",
    "train_seconds",
)
CURVE_NAMES = ("objective", "constraint_violation", "benchmark_score")

_KIND = "fairenvs stored results"
_STORED_DIGITS = 6


class Run(Schema):
    """One run. A run that failed has neither scores nor curves, and an undefined value is None."""

    seed: int
    scores: dict[str, float | None]
    curves: dict[str, list[float | None]]  # with a value for each of `TaskRuns.checkpoints`


class TaskRuns(Schema):
    """An agent's runs of one task."""

    access: str | None
    checkpoints: list[int]
    runs: list[Run]

    def get_score(self, name: str) -> Floats:
        """Return the score `name` of each run, with NaN where it is undefined."""
        return np.array([run.scores.get(name) for run in self.runs], np.float64)

    def get_curve(self, name: str) -> Floats:
        """Return the curve `name`, with a row for each run and a column for each checkpoint."""
        return np.array([run.curves.get(name, [None] * len(self.checkpoints)) for run in self.runs], np.float64)


class Entry(Schema):
    """An agent's runs under one step budget.

    Attributes:
        agent: The agent's label.
        budget: The step budget, or 0 if the agent took no training step.
        tasks: Its runs, by `Setting.task_name`.
        pretrained: Whether it was trained outside the harness, for an unknown number of steps.
        is_stored: Whether the runs come from the suite's file of stored results.
    """

    agent: str
    budget: int
    tasks: dict[str, TaskRuns]
    pretrained: bool = False
    is_stored: bool = False

    @property
    def label(self) -> str:
        """The agent's label, which for stored runs also states that they are, and their budget."""
        if not self.is_stored:
            return self.agent
        if not self.budget:
            return f"{self.agent} (stored)"
        budget = f"{self.budget // 10**6}M" if self.budget % 10**6 == 0 else f"{self.budget:,}"
        return f"{self.agent} (stored, {budget} steps)"


class StoredResults(Schema):
    """The content of a file of stored results.

    Attributes:
        tasks: The training keys with which each task was run, by `Setting.task_name`.
        entries: The runs.
        environments: The keys that define each task's environment, where they were recorded.
    """

    tasks: dict[str, TrainingConfig]
    entries: list[Entry]
    environments: dict[str, Table] = {}  # noqa: RUF012 (msgspec copies an empty default)

    @classmethod
    def from_suite(cls, suite: Suite) -> StoredResults:
        """Return the tasks of a training suite, with its stored entries."""
        tasks = {setting.task_name: setting.training for setting in suite.settings if setting.training}
        environments = {setting.task_name: describe_value(suite.build_env_table(setting)) for setting in suite.settings}
        return cls(tasks, list(suite.stored_entries), environments)

    def has_same_task(self, other: StoredResults, name: str) -> bool:
        """Return whether the task `name` of `other` is defined in the same way here, apart from its step budget."""
        config, environment = other.tasks[name], other.environments[name]
        if name not in self.tasks or self.environments.get(name, environment) != environment:
            return False
        return msgspec.structs.replace(self.tasks[name], train_steps=config.train_steps) == config


def collect_entries(results: Results) -> list[Entry]:
    """Return an entry for each agent that `results` ran."""
    tasks: dict[str, dict[str, TaskRuns]] = {label: {} for label in results.agents}
    budgets = dict.fromkeys(results.agents, 0)
    for row, group in zip(results.rows, results.run_groups.values(), strict=True):
        config, is_ok = group.setting.training, results.runs["status"].to_numpy()[group.rows] == "ok"
        assert config is not None
        scores = {name: _list_values(group.get_score(name)) for name in SCORE_NAMES if name in group.columns}
        curves = {name: results.get_curve(group.setting, group.agent, name)[1] for name in CURVE_NAMES}
        runs = [Run(seed, {}, {}) for seed in results.suite.seeds]
        for curve_row, index in enumerate(np.flatnonzero(is_ok).tolist()):
            runs[index].scores.update({name: values[index] for name, values in scores.items()})
            runs[index].curves.update(
                {name: _list_values(v[curve_row]) for name, v in curves.items() if name in scores}
            )
        tasks[group.agent][group.setting.task_name] = TaskRuns(row.access, config.checkpoints, runs)
        if (group.get_score("train_steps") > 0).any():
            budgets[group.agent] = max(budgets[group.agent], config.train_steps)
    return [
        Entry(label, budgets[label], tasks[label], record.declaration.pretrained)
        for label, record in results.agents.items()
    ]


def _list_values(values: Floats) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]


def merge_results(all_results: Iterable[Results]) -> StoredResults:
    """Combine the runs of several results of one suite. An agent gets one entry for each step budget."""
    stored = StoredResults({}, [])
    entries: dict[tuple[str, int], Entry] = {}
    for results in all_results:
        if not results.suite.is_training:
            raise InputError(f"The suite of {results.directory} has no train_steps, so its results cannot be stored.")
        if results.errors:
            raise InputError(f"{results.directory} has {len(results.errors):,} failed runs. Resume it first.")
        current = StoredResults.from_suite(results.suite)
        for name, config in current.tasks.items():
            stored.tasks.setdefault(name, config)
            stored.environments.setdefault(name, current.environments[name])
            if not stored.has_same_task(current, name):
                raise InputError(f"The task {name} of {results.directory} differs from that of an earlier directory.")
        for entry in collect_entries(results):
            merged = entries.setdefault((entry.agent, entry.budget), msgspec.structs.replace(entry, tasks={}))
            for name, task in entry.tasks.items():
                runs = merged.tasks.setdefault(name, msgspec.structs.replace(task, runs=[])).runs
                if {run.seed for run in runs} & {run.seed for run in task.runs}:
                    raise InputError(f"{results.directory} repeats a seed of {entry.agent} on {name}. Pass it once.")
                runs.extend(map(_round_run, task.runs))
    return msgspec.structs.replace(stored, entries=list(entries.values()))


def _round_run(run: Run) -> Run:
    def round_value(value: float | None) -> float | None:
        return None if value is None else float(f"{value:.{_STORED_DIGITS}g}")

    scores = {name: value if name == "train_steps" else round_value(value) for name, value in run.scores.items()}
    return Run(run.seed, scores, {name: list(map(round_value, values)) for name, values in run.curves.items()})


def write_stored_results(path: FilePath, stored: StoredResults) -> None:
    """Write `stored` as a versioned JSON file."""
    save_json(path, _KIND, FORMAT, stored)


def add_stored_entries(suite: Suite, path: FilePath) -> Suite:
    """Return `suite` with the stored results at `path`, omitting each task that it lacks or defines differently."""
    stored = load_json(path, _KIND, FORMAT, lambda content: content, StoredResults)
    current = StoredResults.from_suite(suite)
    names = [name for name in current.tasks if stored.has_same_task(current, name)]
    entries = []
    for entry in stored.entries:
        if tasks := {name: entry.tasks[name] for name in names if name in entry.tasks}:
            entries.append(msgspec.structs.replace(entry, tasks=tasks, is_stored=True))
    return dataclasses.replace(suite, stored_entries=tuple(entries))
