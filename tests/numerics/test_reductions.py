import numpy as np
import pytest

from fairenvs.numerics.jit import compile_kernel
from fairenvs.numerics.reductions import argmax, find_near_maximum
from fairenvs.numerics.simd import allocate_aligned


@compile_kernel
def find_maxima(values, count):
    return argmax(values, count), find_near_maximum(values, count)


def pad_with_larger_values(values):
    padded = allocate_aligned(len(values)) + 1e9
    padded[: len(values)] = values
    return padded


@pytest.mark.parametrize("count", [1, 15, 16, 17, 256, 257, 100_000])
def test_maxima_match_numpy_and_ignore_padding(count):
    rng = np.random.default_rng(count)
    for values in rng.normal(size=count), -1 - rng.random(count), rng.integers(3, size=count), np.arange(count):
        assert find_maxima(pad_with_larger_values(values), count) == (values.argmax(), values.argmax())


def test_argmax_distinguishes_adjacent_floats():
    assert find_maxima(pad_with_larger_values([1.0, np.nextafter(1.0, 2.0)]), 2)[0] == 1
