"""A float64 standard normal sample from 64 counter-based random bits, by the ziggurat method (Marsaglia and Tsang).

The density is covered by layers of equal area. About 99% of the samples need one multiplication and one comparison.
"""

import math

import numpy as np

from fairenvs.numerics.counter_rng import convert_to_uniform, generate_bits
from fairenvs.numerics.jit import jit_inline, jit_noinline, to_index

_LAYER_COUNT = 256
_TAIL_START = 3.6541528853610088  # the value for which the top layer ends at the mode


def _compute_layer_widths() -> np.ndarray:
    """Return each layer's width, from the base layer, which includes the tail, to a final 0."""
    density = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * density + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    widths = [area / density, _TAIL_START]
    while len(widths) < _LAYER_COUNT:
        density += area / widths[-1]
        widths.append(math.sqrt(-2 * math.log(density)))
    return np.array([*widths, 0.0])


_WIDTHS = _compute_layer_widths()
_DENSITIES = np.exp(-(_WIDTHS**2) / 2)


@jit_inline
def convert_to_normal(bits: np.uint64) -> float:
    """Return the standard normal sample that `bits` determines. Call it from compiled code."""
    layer, sample = _sample_layer(bits)
    return sample if abs(sample) < _WIDTHS[layer + 1] else _sample_with_rejection(bits)


@jit_inline
def _sample_layer(bits: np.uint64) -> tuple[int, float]:
    layer = to_index(bits & np.uint64(_LAYER_COUNT - 1))
    return layer, (np.int64(bits) >> 11) * 2.0**-52 * _WIDTHS[layer]


@jit_noinline
def _sample_with_rejection(bits: np.uint64) -> float:
    while True:
        layer, sample = _sample_layer(bits)
        if abs(sample) < _WIDTHS[layer + 1]:
            return sample
        if layer == 0:
            return math.copysign(_sample_tail(bits), sample)
        low, high = _DENSITIES[layer], _DENSITIES[layer + 1]
        if low + convert_to_uniform(generate_bits(bits, 0)) * (high - low) < math.exp(-sample * sample / 2):
            return sample
        bits = generate_bits(bits, 1)


@jit_inline
def _sample_tail(bits: np.uint64) -> float:
    counter = 0
    while True:
        excess = -math.log(1 - convert_to_uniform(generate_bits(bits, counter))) / _TAIL_START
        if excess * excess < -2 * math.log(1 - convert_to_uniform(generate_bits(bits, counter + 1))):
            return _TAIL_START + excess
        counter += 2
