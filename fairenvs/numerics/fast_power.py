"""A power function that LLVM can vectorize, unlike the `pow` of libm.

The logarithm and the exponential each use the exponent bits of a float64, and a series for the mantissa.
"""

import math

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.numerics.jit import jit_inline

_FRACTION_BITS, _BIAS = 52, 1023
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ROUNDING_CONSTANT = 1.5 * 2.0**_FRACTION_BITS  # added to a float64, it leaves the nearest integer in the low bits
_EXPONENT_OFFSET = 100  # removed in the last multiplication, so that tiny results underflow gradually
_INVERSE_OFFSET_SCALE = 2.0**-_EXPONENT_OFFSET


@jit_inline
def raise_to_powers(values: Floats, exponents: Floats) -> None:
    """Compute `values **= exponents`, for `values` in (0, 1) and positive `exponents`. Call it from compiled code.

    The relative error is below 1e-15 (1 - log2(result)), until the result underflows.
    """
    # Two loops are faster than one, because the CPU overlaps more of their iterations.
    for index in range(len(values)):
        values[index] = max(_compute_log2(values[index]) * exponents[index], 1.0 - _BIAS - _EXPONENT_OFFSET)
    for index in range(len(values)):
        values[index] = compute_exp2(values[index])


@jit_inline
def _compute_log2(value: float) -> float:
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _FRACTION_BITS
    mantissa = np.int64(bits - (exponent << _FRACTION_BITS)).view(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    x = s * s
    y = x * x  # the series of atanh(s) / s, as two independent dependency chains
    even = 1 + y * (1 / 5 + y * (1 / 9 + y * (1 / 13 + y * (1 / 17))))
    odd = 1 / 3 + y * (1 / 7 + y * (1 / 11 + y * (1 / 15 + y * (1 / 19))))
    return float(np.int32(exponent) + (even + x * odd) * (s * (2 / math.log(2))))


@jit_inline
def compute_exp2(value: float) -> float:
    """Return `2 ** value`, for `value` in [-1122, 923]. Call it from compiled code."""
    rounded = np.float64(value + _ROUNDING_CONSTANT)
    scale = np.int64((rounded.view(np.int64) + _BIAS + _EXPONENT_OFFSET) << _FRACTION_BITS).view(np.float64)
    x = (value - (rounded - _ROUNDING_CONSTANT)) * math.log(2)
    y = x * x
    cosh = 1 + y * (1 / 2 + y * (1 / 24 + y * (1 / 720 + y * (1 / 40320 + y * (1 / 3628800 + y * (1 / 479001600))))))
    sinh = x * (1 + y * (1 / 6 + y * (1 / 120 + y * (1 / 5040 + y * (1 / 362880 + y * (1 / 39916800))))))
    return float((cosh + sinh) * scale * _INVERSE_OFFSET_SCALE)
