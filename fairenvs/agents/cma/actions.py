"""The conversion of a `cma` policy's outputs to the members of an action space."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.envs.task import Task
from fairenvs.numerics.jit import compile_kernel, jit

LOGISTIC_SLOPE = 0.5  # a continuous action needs smaller steps than the logits of a discrete one


class ActionDecoder(NamedTuple):
    """The number of a policy's outputs, and the function from an array `(output_count, batch_size)` to actions."""

    output_count: int
    decode_outputs: Callable[[Floats], Any]


def create_decoder(task: Task) -> ActionDecoder:
    """Return the decoder for the action space of `task`, or raise `InputError` if there is none."""
    space = task.action_space
    if isinstance(space, gym.spaces.Discrete):
        start = space.start
        return ActionDecoder(int(space.n), lambda outputs: outputs.argmax(axis=0) + start)
    if isinstance(space, gym.spaces.Box):
        return ActionDecoder(space.low.size, partial(_decode_box, space, get_bounds(space)))
    if isinstance(space, gym.spaces.MultiBinary):
        space = gym.spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if not isinstance(space, gym.spaces.MultiDiscrete):
        raise InputError(f"cma needs a Discrete, Box, MultiDiscrete or MultiBinary action space; got {space}.")
    if position_weights := getattr(task, "position_weights", None):
        ranks = np.argsort(np.argsort(np.negative(position_weights), kind="stable"))
        return ActionDecoder(len(task.items), partial(_decode_slate, ranks))
    return ActionDecoder(int(space.nvec.sum()), partial(_decode_components, space))


def get_bounds(space: gym.spaces.Box) -> Floats:
    """Return the flattened lower and upper bounds of `space` as two rows."""
    return np.array([space.low.ravel(), space.high.ravel()], np.float64)


def _decode_slate(ranks: Ints, outputs: Floats) -> Ints:
    """Assign the items with the highest outputs to the positions with the highest weights."""
    return np.argsort(-outputs.T, axis=1)[:, ranks]


def _decode_components(space: gym.spaces.MultiDiscrete, outputs: Floats) -> Any:
    choices = [block.argmax(axis=0) for block in np.split(outputs, space.nvec.cumsum()[:-1])]
    return (np.stack(choices, axis=1).reshape(-1, *space.shape) + space.start).astype(space.dtype)


def _decode_box(space: gym.spaces.Box, bounds: Floats, outputs: Floats) -> Any:
    actions = np.empty((outputs.shape[1], len(outputs)))
    _bounded_actions_kernel(outputs, bounds, actions)
    if space.dtype.kind != "f":
        actions = actions.round()
    return actions.astype(space.dtype, copy=False).reshape(-1, *space.shape)


@jit
def write_bounded_actions(outputs: Floats, bounds: Floats, actions: Floats) -> None:
    """Apply the logistic function between finite bounds, and otherwise clip.

    Near a bound the logistic function is exponential, so the search finds the scale of a useful range that is far
    narrower than the space.
    """
    for output in range(len(outputs)):
        low, high = bounds[0, output], bounds[1, output]
        is_bounded = high - low < math.inf
        for row in range(len(actions)):
            value = outputs[output, row]
            if is_bounded:
                value = low + (high - low) / (1.0 + math.exp(-LOGISTIC_SLOPE * value))
            actions[row, output] = min(max(value, low), high)


_bounded_actions_kernel = compile_kernel(write_bounded_actions)
