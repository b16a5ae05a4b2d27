"""A buffered stream of float32 standard normal samples, generated with the Box-Muller transform in SIMD.

Each lane has a xoshiro128+ generator (Blackman and Vigna, 2021), which needs no multiplication. Calls to libm are
scalar, so the logarithm, sine and cosine are polynomials, accurate to 1 or 2 ulp.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Ints
from fairenvs.numerics.jit import jit_inline, jit_noinline
from fairenvs.numerics.simd import (
    LANES,
    Float32s,
    allocate_aligned,
    convert_int32_to_float32,
    load,
    multiply_add,
    reinterpret_bits,
    sqrt,
    store,
)

_BUFFER_SIZE = 1024  # amortizes the refill, and fits the L1 cache
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_ATANH_COEFFICIENTS = tuple(-4 / n for n in (7, 5, 3, 1))
_SINE_COEFFICIENTS = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(11, 0, -2))
_COSINE_COEFFICIENTS = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(12, -1, -2))


class NormalSampler(NamedTuple):
    """A buffer of normal samples. Read `samples` at the index that `reserve_normals` returns."""

    samples: Float32s  # the second half is scratch space
    rng_state: NDArray[np.uint32]  # [word, lane]
    cursor: Ints  # [1]: the index of the first unused sample


def create_normal_sampler(rng: np.random.Generator) -> NormalSampler:
    """Return a sampler that is seeded from `rng`."""
    rng_state = allocate_aligned(4, LANES, dtype=np.uint32)
    rng_state[:] = rng.integers(1, 2**32, rng_state.shape)
    return NormalSampler(allocate_aligned(2 * _BUFFER_SIZE, dtype=np.float32), rng_state, np.array([_BUFFER_SIZE]))


@jit_inline
def reserve_normals(sampler: NormalSampler, count: int) -> int:
    """Consume `count` consecutive samples, at most 1,024, and return the index of the first in `sampler.samples`."""
    start = sampler.cursor[0]
    if start + count > _BUFFER_SIZE:
        _refill_buffer(sampler.samples, sampler.rng_state)
        start = 0
    sampler.cursor[0] = start + count
    return start


@jit_noinline
def _refill_buffer(samples: Float32s, state: NDArray[np.uint32]) -> None:
    """Four short loops are faster than one fused loop, because the CPU overlaps more of their iterations."""
    scratch = samples[_BUFFER_SIZE:]
    a, b, c, d = load(state, (0, 0)), load(state, (1, 0)), load(state, (2, 0)), load(state, (3, 0))
    for start in range(0, _BUFFER_SIZE, LANES):
        store(samples, start, reinterpret_bits(a + d))
        c, d = c ^ a, d ^ b
        a, b, c, d = a ^ d, b ^ c, c ^ (b << 9), (d << 11) ^ (d >> 21)
    for word, vector in enumerate((a, b, c, d)):
        store(state, (word, 0), vector)

    # A uniform sample is 2^exponent × m, with m in [√½, √2), and log m = 2 atanh((m - 1) / (m + 1)).
    for start in range(0, _BUFFER_SIZE, 2 * LANES):
        bits = reinterpret_bits(load(samples, start)) >> 1
        uniform_bits = reinterpret_bits(multiply_add(convert_int32_to_float32(bits), 2.0**-31, 2.0**-32))
        m_bits = ((uniform_bits - _SQRT_HALF_BITS) & 0x7FFFFF) + _SQRT_HALF_BITS
        store(scratch, start, (reinterpret_bits(m_bits) - 1) / (reinterpret_bits(m_bits) + 1))
        exponent_term = convert_int32_to_float32(uniform_bits - m_bits) * (-2 * math.log(2) * 2.0**-23)
        store(scratch, start + LANES, exponent_term)
    for start in range(0, _BUFFER_SIZE, 2 * LANES):
        z, exponent_term = load(scratch, start), load(scratch, start + LANES)
        store(scratch, start, multiply_add(_evaluate_polynomial(_ATANH_COEFFICIENTS, z * z), z, exponent_term))

    # The angle covers [-π/2, π/2), and the random sign of the radius selects the half-plane.
    for start in range(0, _BUFFER_SIZE, 2 * LANES):
        sign_bit = reinterpret_bits(load(samples, start)) << 31
        radius = reinterpret_bits(reinterpret_bits(sqrt(load(scratch, start))) ^ sign_bit)
        angle = convert_int32_to_float32(reinterpret_bits(load(samples, start + LANES))) * (math.pi * 2.0**-32)
        store(samples, start, radius * angle * _evaluate_polynomial(_SINE_COEFFICIENTS, angle * angle))
        store(samples, start + LANES, radius * _evaluate_polynomial(_COSINE_COEFFICIENTS, angle * angle))


@jit_inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    result = multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = multiply_add(result, x, coefficient)
    return result
