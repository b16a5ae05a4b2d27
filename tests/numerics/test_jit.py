import numba
import numpy as np

from fairenvs.numerics.jit import JIT_OPTIONS, jit_inline


@jit_inline
def compute_cube(value):
    return value**3


def test_constant_power_does_not_prevent_vectorization():
    @numba.njit(**JIT_OPTIONS)
    def cube_in_place(values):
        for index in range(len(values)):
            values[index] = compute_cube(values[index])

    values = np.arange(100.0)
    cube_in_place(values)
    assert np.array_equal(values, np.arange(100) ** 3)
    assert "fmul <" in cube_in_place.inspect_llvm(cube_in_place.signatures[0])
