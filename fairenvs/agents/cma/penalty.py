"""How `cma` meets a constraint: an augmented Lagrangian ranks each generation, and a last step corrects the result."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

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
CALIBRATION_SHARE, CALIBRATION_ROUND_COUNT = 0.08, 4  # the share is of the budget
CALIBRATION_MARGIN = 0.7  # the distance inside the bound at which calibration aims, in standard errors
MIN_TRADE_OFF = 0.1  # the correlation of objective and excess above which calibration may also raise the excess


class _ExcessGradient(NamedTuple):
    """How the excess varied over a generation."""

    direction: Floats  # the covariance of the parameters with the standardized excess
    slope: float  # the change in excess along `direction`, if the excess is linear in the parameters
    trade_off: float  # the correlation of the excess with the objective


class AugmentedLagrangian:
    """Ranks by objective - max(multiplier + curvature * excess, 0) ** 2 / (2 * curvature), and adapts the multiplier.

    Both scores are divided by their standard deviations in the population, so their units do not matter. The
    multiplier follows the probes: episodes that the mean of the search distribution plays.
    """

    def __init__(self, training: Training, constraint: Constraint) -> None:
        self._training, self._constraint = training, constraint
        self._probes = deque[EpisodeTotals](maxlen=WINDOW)
        self._gradients: list[_ExcessGradient] = []
        self.multiplier = INITIAL_MULTIPLIER

    def compute_fitness(
        self, parameters: Floats, objectives: Floats, members: EpisodeTotals, probes: EpisodeTotals
    ) -> Floats:
        """Update the multiplier, and return each member's penalized objective, which is NaN if a score is undefined.

        The leading axes of `members` are the members and their episodes, and that of `probes` is the episodes.
        """
        self._probes.append(probes)
        excess, mean_excess, noise = self._estimate_excess(members, probes)
        objective_unit, excess_unit = compute_deviation(objectives) or 1.0, compute_deviation(excess) or 1.0
        excess_scores, objective_scores = (
            _subtract_mean(excess) / excess_unit,
            _subtract_mean(objectives) / objective_unit,
        )
        direction = excess_scores @ (parameters - parameters.mean(axis=0)) / len(excess)
        self._gradients.append(_ExcessGradient(direction, excess_unit, np.mean(excess_scores * objective_scores)))
        error = np.clip(np.nan_to_num(mean_excess / excess_unit + MARGIN, nan=1.0), -1, 1)
        step = MULTIPLIER_RATE * error * max(self.multiplier, 1.0)
        self.multiplier = float(np.clip(self.multiplier + step, 0, MAX_MULTIPLIER))
        # The quadratic term damps the multiplier's oscillation, but it also penalizes a policy for its sampling noise.
        signal_to_noise = members.windows.shape[1] * (excess_unit / noise) ** 2 if noise else np.inf
        curvature = np.clip(CURVATURE_FACTOR * signal_to_noise, *CURVATURE_RANGE) * max(self.multiplier, 1.0)
        slopes = np.maximum(self.multiplier + curvature * excess / excess_unit, 0)
        return objectives / objective_unit - slopes**2 / (2 * curvature)

    def calibrate_parameters(
        self, parameters: Floats, generation_count: int, play_episodes: Callable[[Floats], EpisodeTotals | None]
    ) -> Floats:
        """Move `parameters` to the bound by Robbins-Monro steps, along the last generations' gradient of the excess.

        An average of oscillating means misses the bound, since the score is not linear in the parameters.
        `play_episodes` plays one parameter vector on new episodes, and returns None if the budget ends first.
        """
        recent_gradients = zip(*self._gradients[-generation_count:], strict=True)
        direction, slope, trade_off = (np.mean(values, axis=0) for values in recent_gradients)
        distance, measurements = 0.0, []
        for round_number in range(1, CALIBRATION_ROUND_COUNT + 1):
            if (totals := play_episodes(parameters + distance * direction)) is None:
                break
            standard_error = self._compute_noise(totals) / math.sqrt(len(totals.windows) * CALIBRATION_ROUND_COUNT)
            excess = float(self._compute_excess(totals))
            if math.isnan(excess):
                return parameters
            measurements.append((excess, distance))
            distance -= np.clip((excess + CALIBRATION_MARGIN * standard_error) / (slope * round_number), -1, 1)
            if trade_off < MIN_TRADE_OFF:
                distance = min(distance, 0.0)
        if measurements and min(measurements)[0] > 0:  # no round met the bound, so the direction may be wrong
            distance = min(measurements)[1]
        return parameters + distance * direction

    def _estimate_excess(self, members: EpisodeTotals, probes: EpisodeTotals) -> tuple[Floats, Floats, float]:
        """Return each member's excess, that of the recent probes, and the standard deviation of one probe's."""
        recent_probes = EpisodeTotals.concatenate(self._probes)
        if self._constraint.per_episode:
            return self._compute_excess(members), self._compute_excess(recent_probes), self._compute_noise(probes)
        # The gap or the minimum of one short episode is biased, and its noise decides which group it favors. So the
        # score is differentiated near the probes' pooled totals, in the direction of each member's.
        interpolated = _interpolate_totals(members, recent_probes).compute_mean()
        pooled = recent_probes.select_episodes(np.newaxis).compute_mean()
        rows = EpisodeTotals.concatenate([pooled, interpolated, probes])  # a call's time hardly depends on its rows
        values = self._compute_excess(rows.select_episodes(np.s_[:, None]))
        (mean_excess,), interpolated_excess, probe_excess = np.split(values, [1, 1 + len(members.windows)])
        if np.isnan(mean_excess):
            excess = self._compute_excess(members)
        else:
            excess = mean_excess + (interpolated_excess - mean_excess) / MEMBER_WEIGHT
        return excess, mean_excess, compute_deviation(probe_excess)

    def _compute_noise(self, episodes: EpisodeTotals) -> float:
        """Return the standard deviation of one episode's excess."""
        return compute_deviation(self._compute_excess(episodes.select_episodes(np.s_[:, None])))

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


def _subtract_mean(values: Floats) -> Floats:
    """Subtract the mean of the finite `values`, and replace the others by 0."""
    is_finite = np.isfinite(values)
    return np.where(is_finite, values - values[is_finite].sum() / max(is_finite.sum(), 1), 0.0)


def compute_deviation(values: Floats) -> float:
    """Return the standard deviation of the finite `values`, or 0 if they are all equal."""
    defined = values[np.isfinite(values)]
    return float(defined.std(ddof=1)) if len(defined) and defined.min() < defined.max() else 0.0
