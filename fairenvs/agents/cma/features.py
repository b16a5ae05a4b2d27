"""The features of a `cma` policy, each a piecewise linear function of one entry of the flattened observation."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import NormalDist
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.storage import Schema
from fairenvs.numerics.jit import jit_methods, to_index

# The scale of a feature sets how far the first generation varies its weight, relative to the bias.
LINEAR_SCALE = 0.3  # per standard deviation
TAIL_SCALE = 1.0  # per unit of the normal score
TAIL_NORMAL_SCORES = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
MAX_DEVIATIONS = 10.0  # a linear feature is constant beyond this distance from the mean
_MIN_KNOT_DISTANCE = 1e-300  # its reciprocal is finite


class Feature(Schema):
    """The function `np.interp(observation[index], knots, values)`."""

    index: int
    knots: tuple[float, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        is_increasing = all(high - low >= _MIN_KNOT_DISTANCE for low, high in pairwise(self.knots))
        if self.index < 0 or len(self.knots) < 2 or len(self.knots) != len(self.values) or not is_increasing:
            raise InputError("a feature needs an index of at least 0, two or more increasing knots, and as many values")


def fit_features(observations: Floats) -> tuple[Feature, ...]:
    """Return a standardized feature for each column that varies, and one for each tail of its distribution.

    A tail feature grows with the normal score of the entry's quantile, whatever the entry's unit and skew. With both,
    a policy need not be monotone in the entry.
    """
    features = []
    for index, column in enumerate(observations.T):
        column = column[np.isfinite(column)]
        if not len(column) or column.min() == column.max():
            continue
        deviations = np.array([-MAX_DEVIATIONS, MAX_DEVIATIONS])
        features += _create_feature(index, column.mean() + column.std() * deviations, LINEAR_SCALE * deviations)
        if len(np.unique(column)) > len(TAIL_NORMAL_SCORES):
            levels = np.array([NormalDist().cdf(score) for score in TAIL_NORMAL_SCORES])
            values = TAIL_SCALE * (np.array(TAIL_NORMAL_SCORES) - TAIL_NORMAL_SCORES[0])
            features += _create_feature(index, np.quantile(column, 1 - levels), values)
            features += _create_feature(index, np.quantile(column, levels), values)
    return tuple(features)


def _create_feature(index: int, knots: Floats, values: Floats) -> list[Feature]:
    """Return the feature through the first of each run of equal `knots`, or no feature if all are equal."""
    is_distinct = np.append(True, abs(np.diff(knots)) >= _MIN_KNOT_DISTANCE)
    points = sorted(zip(knots[is_distinct].tolist(), values[is_distinct].tolist(), strict=True))
    return [Feature(index, *zip(*points, strict=True))] if len(points) > 1 else []


def create_flattener(space: gym.Space[Any], count: int) -> Callable[[Any], Floats]:
    """Return a function that applies `gym.spaces.flatten` to each of a batch of `count` observations."""
    if isinstance(space, gym.spaces.Box):
        return lambda observations: np.ascontiguousarray(observations, np.float64).reshape(count, -1)
    if isinstance(space, gym.spaces.Discrete):
        members = space.start + np.arange(space.n)
        return lambda observations: np.equal.outer(observations, members).astype(np.float64)
    if not space.is_np_flattenable:
        raise InputError(f"cma needs observations of a fixed size; got the space {space}.")
    batched = batch_space(space, count)
    return lambda batch: np.array([gym.spaces.flatten(space, row) for row in iterate(batched, batch)], np.float64)


@jit_methods
class LinearModel(NamedTuple):
    """A batch of policies that share their features. The batch is the last axis of each array that has one."""

    indices: Ints  # for each feature, the entry of the observation and the number of segments
    segments: Floats  # for each segment, its first knot, the reciprocal of its width, its first value and its height
    weights: Floats  # (1 + feature_count, output_count, batch_size). The first row is the bias
    noise_scales: Floats
    streams: Ints  # each policy's column in the noise
    buffer: Floats  # (2, batch_size)
    outputs: Floats  # (output_count, batch_size)

    def write_outputs(self, observations: Floats, noise: Floats) -> None:
        """Set `outputs` to the weighted features plus the scaled `noise`, of shape `(output_count, stream_count)`.

        Each inner loop runs over the batch, so it is vectorized, and no result depends on the batch size.
        """
        indices, segments, weights, noise_scales, streams, buffer, outputs = self
        output_count, batch_size = outputs.shape
        entries, values = buffer[0], buffer[1]
        for output in range(output_count):
            for row in range(batch_size):
                scaled_noise = noise_scales[row] * noise[output, to_index(streams[row])]
                outputs[output, row] = weights[0, output, row] + scaled_noise
        first_segment = 0
        for feature in range(len(indices)):
            index, segment_count = to_index(indices[feature, 0]), indices[feature, 1]
            for row in range(batch_size):
                entries[row], values[row] = observations[row, index], segments[first_segment, 2]
            for segment in range(first_segment, first_segment + segment_count):
                knot, inverse_width, height = segments[segment, 0], segments[segment, 1], segments[segment, 3]
                for row in range(batch_size):
                    fraction = (entries[row] - knot) * inverse_width
                    fraction = fraction if fraction > 0.0 else 0.0  # also for NaN
                    values[row] += height * (fraction if fraction < 1.0 else 1.0)
            first_segment += segment_count
            for output in range(output_count):
                for row in range(batch_size):
                    outputs[output, row] += weights[feature + 1, output, row] * values[row]


def create_linear_model(
    features: Sequence[Feature], weights: Floats, noise_scales: Floats, streams: Ints
) -> LinearModel:
    """Create the model for `weights` of shape `(batch_size, 1 + feature_count, output_count)`."""
    indices = [(feature.index, len(feature.knots) - 1) for feature in features]
    segments = [
        (low, 1 / (high - low), start, end - start)
        for feature in features
        for (low, start), (high, end) in pairwise(zip(feature.knots, feature.values, strict=True))
    ]
    batch_size, _, output_count = weights.shape
    return LinearModel(
        np.array(indices, np.int64).reshape(-1, 2),
        np.array(segments, np.float64).reshape(-1, 4),
        np.ascontiguousarray(weights.transpose(1, 2, 0)),
        np.ascontiguousarray(noise_scales),
        streams,
        np.empty((2, batch_size)),
        np.empty((output_count, batch_size)),
    )
