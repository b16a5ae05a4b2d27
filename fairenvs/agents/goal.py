"""The objective and the constraint of a training task, and their values over several episodes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.core.validation import validate_choice
from fairenvs.envs.scored_env import ScoredEnv
from fairenvs.envs.statistics import EpisodeStatistics
from fairenvs.fairness.constraints import Constraint


class EpisodeTotals(NamedTuple):
    """What the scores of some episodes depend on. All arrays have the same leading axes."""

    windows: Floats  # `EpisodeStatistics.window`
    extra_scores: dict[str, Floats]  # the scores that a plain Gymnasium environment reported itself

    @classmethod
    def from_statistics(cls, episodes: Sequence[EpisodeStatistics]) -> EpisodeTotals:
        """Stack `episodes` along one leading axis."""
        names = {name: None for episode in episodes for name in episode.extra_scores}
        extra_scores = {name: np.array([e.extra_scores.get(name, math.nan) for e in episodes]) for name in names}
        return cls(np.stack([episode.window for episode in episodes]), extra_scores)

    @classmethod
    def concatenate(cls, parts: Sequence[EpisodeTotals]) -> EpisodeTotals:
        """Join `parts`, each of which has one leading axis."""
        names = {name: None for part in parts for name in part.extra_scores}
        extra_scores = {
            name: np.concatenate([part.extra_scores.get(name, np.full(len(part.windows), math.nan)) for part in parts])
            for name in names
        }
        return cls(np.concatenate([part.windows for part in parts]), extra_scores)

    def compute_mean(self) -> EpisodeTotals:
        """Return the mean along the last leading axis."""
        extra_scores = {name: values.mean(axis=-1) for name, values in self.extra_scores.items()}
        return EpisodeTotals(self.windows.mean(axis=-3), extra_scores)

    def select_episodes(self, indices: Any) -> EpisodeTotals:
        """Index the first axis with the integer array `indices`."""
        return EpisodeTotals(self.windows[indices], {name: v[indices] for name, v in self.extra_scores.items()})


@dataclass(frozen=True)
class Goal:
    """A score to maximize, under an optional constraint.

    Attributes:
        objective: The name of the score.
        constraint: The bound on another score, if any.
        metrics: The user's metric functions among those two scores, by name.
    """

    objective: str
    constraint: Constraint | None = None
    metrics: Mapping[str, Callable[[Mapping[str, float]], float | None]] = field(default_factory=dict)

    def validate_names(self, score_names: Collection[str]) -> None:
        """Raise `InputError` unless the objective and the constrained score are metrics or in `score_names`."""
        names = [*score_names, *self.metrics]
        validate_choice(self.objective, names, "objective")
        if self.constraint:
            validate_choice(self.constraint.score, names, "constraint score")

    def compute_scores(self, env: ScoredEnv, episodes: EpisodeTotals) -> dict[str, Floats]:
        """Pool the last leading axis of `episodes`, and add `objective`, `constraint_score` and `constraint_violation`.

        The scores are those of the mean totals, so a sum is a mean per episode, and a ratio is a ratio of sums. Under
        a constraint with `per_episode`, they are the means of the episodes' own scores.
        """
        if self.constraint and self.constraint.per_episode:
            scores = {name: values.mean(axis=-1) for name, values in self._score_totals(env, episodes).items()}
        else:
            scores = self._score_totals(env, episodes.compute_mean())
        self.validate_names(scores)
        scores["objective"] = scores[self.objective]
        if self.constraint:
            scores["constraint_score"] = scores[self.constraint.score]
            scores["constraint_violation"] = self.constraint.compute_violation(scores["constraint_score"])
        return scores

    def _score_totals(self, env: ScoredEnv, totals: EpisodeTotals) -> dict[str, Floats]:
        shape = totals.windows.shape[:-2]
        scores = totals.extra_scores | env.compute_scores(totals.windows).flatten(env.task.groups)
        scores |= {name: np.broadcast_to(values, shape) for name, values in scores.items() if np.shape(values) != shape}
        if self.metrics:
            table = np.stack(list(scores.values()), axis=-1).reshape(-1, len(scores))
            rows = [frozendict(zip(scores, row, strict=True)) for row in table.tolist()]
            for name, function in self.metrics.items():
                values = np.array([function(row) for row in rows], np.float64).reshape(shape)  # None becomes NaN
                scores[name] = np.where(np.isfinite(values), values, np.nan)
        return scores


def list_score_names(env: ScoredEnv) -> list[str]:
    """Return the names of the scores that `env` computes from its totals."""
    return list(env.compute_scores(np.zeros((1, *env.get_totals().shape))).flatten(env.task.groups))
