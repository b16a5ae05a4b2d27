"""A counter-based random number generator: each number is a pure function of (seed, episode, stream, step).

There is no generator state, so all agents meet the same visitors, and numbers can be drawn singly, in blocks or across
sub-environments with the same result. The hash is SplitMix64 (Steele, Lea and Flood, 2014). These functions rely on
64-bit overflow: call them from compiled code only.
"""

import numpy as np

from fairenvs.numerics.jit import jit_inline

STREAM_COUNT = 8
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio, which separates consecutive counters


@jit_inline
def generate_bits(key: int | np.uint64, counter: int | np.uint64) -> np.uint64:
    """Return element `counter` of the sequence of 64-bit numbers that `key` selects."""
    bits = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jit_inline
def derive_episode_key(seed: int, episode: int) -> np.int64:
    """Return the key of an episode, for `sample_uniform`."""
    return np.int64(generate_bits(generate_bits(seed, 0), episode))


@jit_inline
def derive_subkey(key: int, index: int) -> int:
    """Return key number `index` derived from `key`. Each has `STREAM_COUNT` further independent streams."""
    return np.int64(generate_bits(key, np.int64(-2 - index)))  # type: ignore[return-value, arg-type]


@jit_inline
def sample_uniform(key: int, stream: int, t: int) -> float:
    """Return the uniform number in [0, 1) of step `t` in `stream`, which must be below `STREAM_COUNT`."""
    return convert_to_uniform(generate_bits(key, t * STREAM_COUNT + stream))


@jit_inline
def convert_to_uniform(bits: np.uint64) -> float:
    """Return the uniform number in [0, 1) that the high 53 of `bits` encode."""
    return np.int64(bits >> np.uint64(11)) * 2.0**-53
