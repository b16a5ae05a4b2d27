from typing import NamedTuple

import numpy as np

from fairenvs.numerics.jit import compile_for_arguments, compile_kernel
from fairenvs.numerics.numba_internals import CachedArgument


class Accumulator(NamedTuple):
    is_enabled: bool
    factor: float
    totals: np.ndarray


def add_scaled(argument, index):
    accumulator, values = argument.value
    accumulator.totals[1, index] += accumulator.is_enabled * accumulator.factor * values[index]


def test_kernel_reads_and_writes_the_arrays_of_each_argument():
    values = np.arange(6.0)[::2]
    accumulators = [Accumulator(True, factor, np.zeros((2, 3))) for factor in (2.0, 3.0)]
    arguments = [CachedArgument((accumulator, values)) for accumulator in accumulators]
    kernel = compile_for_arguments(compile_kernel(add_scaled), arguments[0], 0)
    for index in (1, 2, 2):
        values[index] += 1
        for argument in arguments:
            kernel(argument, index)
    assert [accumulator.totals[1].tolist() for accumulator in accumulators] == [[0, 6, 22], [0, 9, 33]]


def sum_rows(table):
    total = 0.0
    for row in range(len(table)):
        total += table[row, 0]
    return total


def test_entry_point_follows_the_dtype_and_layout_of_each_argument():
    kernel, table = compile_kernel(sum_rows), np.arange(12.0).reshape(3, 4)
    for argument in (table, table.T, table[:, 1:], table.astype(np.float32), table + 1):
        assert compile_for_arguments(kernel, argument)(argument) == argument[:, 0].sum()
