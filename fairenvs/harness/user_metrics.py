"""Apply the user's metrics to the scores of finished runs."""

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fairenvs.core.errors import InputError
from fairenvs.core.references import load_reference
from fairenvs.harness.execution.job_result import JobResult
from fairenvs.harness.suite import Suite

# The columns of the result tables that are not scores.
RESERVED_COLUMNS = (
    *("setting", "agent", "agent_name", "seed", "status", "step", "message", "traceback", "diagnostics"),
    *("access", "interface", "foresight", "pretrained", "runs", "infeasible", "failed", "baseline", "pairs", "notes"),
)


class UserMetrics:
    """A suite's metrics. They run in the main process, so the runs stay compiled and are saved if a metric fails."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._functions: dict[str, Callable[..., Any]] = {}
        for name, reference in suite.metrics.items():
            if not isinstance(name, str) or not name.strip() or "." in name or name in RESERVED_COLUMNS:
                raise InputError(f"Invalid metric name {name!r}: it is blank, has a dot, or names a key column.")
            self._functions[name] = load_reference(reference, f"the metric {name!r}")
            if not callable(self._functions[name]):
                raise InputError(f"The metric {name!r} must be a function of one run's scores.")

    def append_scores(self, result: JobResult) -> JobResult:
        """Return `result` with a further score for each metric."""
        if not (self._functions and result.score_names):
            return result
        if duplicates := [name for name in self._functions if name in result.score_names]:
            raise InputError(f"The metric {duplicates[0]!r} has the name of a score. Choose another name.")
        values = []
        for seed, row in zip(np.compress(result.is_ok, result.seeds), result.scores.tolist(), strict=True):
            scores = frozendict(zip(result.score_names, row, strict=True))
            values.append([self._evaluate_metric(name, scores, result, seed) for name in self._functions])
        names = [*result.score_names, *self._functions]
        return replace(result, score_names=names, scores=np.hstack([result.scores, values]))

    def _evaluate_metric(self, name: str, scores: Any, result: JobResult, seed: int) -> float:
        # A training run has evaluated these two, under `per_episode` on each episode rather than on the mean scores.
        training = self._suite.settings[result.setting].training
        if training and name in training.score_names:
            return scores["objective" if name == training.objective else "constraint_score"]
        try:
            value = self._functions[name](scores)
        except (Exception, SystemExit) as error:
            hint = f" The scores are: {', '.join(list(scores)[:60])}." if isinstance(error, KeyError) else ""
            cause = f"raised {type(error).__name__}: {error}"
            raise InputError(f"The metric {name!r} {cause} ({self._describe_run(result, seed)}).{hint}") from error
        if value is None:
            return math.nan
        if not isinstance(value, numbers.Real | np.bool_):
            run = self._describe_run(result, seed)
            raise InputError(f"The metric {name!r} returned {value!r}; expected a float or None ({run}).")
        return float(value) if math.isfinite(value) else math.nan

    def _describe_run(self, result: JobResult, seed: int) -> str:
        return f"agent {result.agent}, {self._suite.settings[result.setting].name}, seed {seed}"
