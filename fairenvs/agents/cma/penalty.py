"""The augmented Lagrangian by which `cma` ranks a generation under a constraint."""

from collections import deque

import numpy as np

from fairenvs.agents.goal import EpisodeTotals
from fairenvs.agents.training import Training
from fairenvs.core.arrays import Floats
from fairenvs.fairness.constraints import Constraint

# These constants were selected on benchmarks/tuning-tasks.toml. Scores are in standard deviations of the population.
INITIAL_MULTIPLIER, MAX_MULTIPLIER = 0.5, 20.0
MULTIPLIER_RATE = 0.07
CURVATURE_FACTOR = 0.1  # on the variance of the excess over that of its noise
CURVATURE_RANGE = (0.15, 0.7)
MARGIN = 0.1  # the distance inside the bound at which the multiplier is stationary
WINDOW = 4  # the number of generations whose probes are pooled
MEMBER_WEIGHT = 0.3  # of a member's own totals, where they are pooled with the probes


class AugmentedLagrangian:
    """Ranks by objective - max(multiplier + curvature * excess, 0) ** 2 / (2 * curvature), and adapts the multiplier.

    Both scores are divided by their standard deviations in the population, so their units do not matter. The
    multiplier follows the probes: episodes that the mean of the search distribution plays.
    """

    def __init__(self, training: Training, constraint: Constraint) -> None:
        self._training, self._constraint = training, constraint
        self._probes = deque[EpisodeTotals](maxlen=WINDOW)
        self.multiplier = INITIAL_MULTIPLIER

    def compute_fitness(self, objectives: Floats, members: EpisodeTotals, probes: EpisodeTotals) -> Floats:
        """Update the multiplier, and return each member's penalized objective, which is NaN if a score is undefined.

        The leading axes of `members` are the members and their episodes, and that of `probes` is the episodes.
        """
        self._probes.append(probes)
        recent_probes = EpisodeTotals.concatenate(self._probes)
        mean_excess = self._compute_excess(recent_probes)
        if self._constraint.per_episode or np.isnan(mean_excess):
            excess = self._compute_excess(members)
        else:
            # The gap or the minimum of one short episode is biased, and its noise decides which group it favors. So
            # the score is differentiated near the probes' pooled totals, in the direction of each member's.
            difference = self._compute_excess(_interpolate_totals(members, recent_probes)) - mean_excess
            excess = mean_excess + difference / MEMBER_WEIGHT
        objective_unit, excess_unit = compute_deviation(objectives) or 1.0, compute_deviation(excess) or 1.0
        error = np.clip(np.nan_to_num(mean_excess / excess_unit + MARGIN, nan=1.0), -1, 1)
        step = MULTIPLIER_RATE * error * max(self.multiplier, 1.0)
        self.multiplier = float(np.clip(self.multiplier + step, 0, MAX_MULTIPLIER))
        # The quadratic term damps the multiplier's oscillation, but it also penalizes a policy for its sampling noise.
        noise = compute_deviation(self._compute_excess(probes.select_episodes(np.s_[:, None])))
        signal_to_noise = members.windows.shape[1] * (excess_unit / noise) ** 2 if noise else np.inf
        curvature = np.clip(CURVATURE_FACTOR * signal_to_noise, *CURVATURE_RANGE) * max(self.multiplier, 1.0)
        slopes = np.maximum(self.multiplier + curvature * excess / excess_unit, 0)
        return objectives / objective_unit - slopes**2 / (2 * curvature)

    def _compute_excess(self, totals: EpisodeTotals) -> Floats:
        return self._constraint.compute_excess(self._training.score_totals(totals)["constraint_score"])


def _interpolate_totals(members: EpisodeTotals, probes: EpisodeTotals) -> EpisodeTotals:
    """Return the weighted mean of each episode in `members` and the mean of `probes`."""

    def interpolate_values(own: Floats, pooled: Floats) -> Floats:
        return MEMBER_WEIGHT * own + (1 - MEMBER_WEIGHT) * pooled.mean(axis=0)

    extra_scores = {
        name: interpolate_values(values, probes.extra_scores[name]) for name, values in members.extra_scores.items()
    }
    return EpisodeTotals(interpolate_values(members.windows, probes.windows), extra_scores)


def compute_deviation(values: Floats) -> float:
    """Return the standard deviation of the finite `values`, or 0 if they are all equal."""
    defined = values[np.isfinite(values)]
    return float(defined.std(ddof=1)) if len(np.unique(defined)) > 1 else 0.0
