from types import ModuleType
from typing import NamedTuple

import numba
import numpy as np
import pytest

from fairenvs import InputError
from fairenvs.numerics.jit import JIT_OPTIONS, compile_kernel, jit_inline, jit_methods, specialize_kernel


@jit_inline
def compute_cube(value):
    return value**3


def test_constant_power_does_not_prevent_vectorization():
    @numba.njit(**JIT_OPTIONS)
    def cube_values(values):
        for index in range(len(values)):
            values[index] = compute_cube(values[index])

    values = np.arange(100.0)
    cube_values(values)
    assert np.array_equal(values, np.arange(100) ** 3)
    assert "fmul <" in cube_values.inspect_llvm(cube_values.signatures[0])


def call_method(instance):
    return instance.is_active(3)


def test_methods_with_one_name_may_have_different_parameters():
    @jit_methods
    class Lamp(NamedTuple):
        level: int

        def is_active(self, threshold, margin=1):
            return self.level > threshold + margin

    class DimLamp(Lamp):
        def is_active(self, minimum):
            return self.level >= minimum

    assert [specialize_kernel(call_method, lamp)(lamp) for lamp in (Lamp(4), DimLamp(4))] == [False, True]


def test_jit_methods_rejects_a_plain_class():
    with pytest.raises(InputError, match=r"Plain must be a typing\.NamedTuple"):
        jit_methods(type("Plain", (), {}))


def test_disabled_jit_raises_a_clear_error(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(InputError, match="NUMBA_DISABLE_JIT=1"):
        compile_kernel(call_method)


NOTEBOOK = """
import typing, numba, numpy as np
from fairenvs import compiled

ONES, TABLE = 1, np.array([10])

def create_callee(value):
    return compiled.jit_noinline(lambda: value)

get_thousands = create_callee(1000)

@numba.njit
def get_ones():
    return ONES

@compiled.jit_methods
class Price(typing.NamedTuple):
    base: int

    def compute_total(self):
        return self.base + get_ones() + TABLE[0] + settings.HUNDREDS + get_thousands()
"""


@jit_inline
def get_total(price):
    return price.compute_total()


def call_get_total(price):
    return get_total(price)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("ONES = 2", 1112),
        ("TABLE[0] = 20", 1121),
        ("settings.HUNDREDS = 200", 1211),
        ("get_thousands = create_callee(2000)", 2111),
        ("Price.compute_total = lambda self: 5", 5),
    ],
)
def test_kernel_follows_a_changed_value_in_one_process(statement, expected):
    namespace = {"__name__": "__main__", "settings": ModuleType("settings")}
    namespace["settings"].HUNDREDS = 100
    exec(NOTEBOOK, namespace)
    price = namespace["Price"](0)
    assert specialize_kernel(call_get_total, price)(price) == 1111
    exec(statement, namespace)
    assert specialize_kernel(call_get_total, price)(price) == expected


def get_undecorated_value():
    return 1


@jit_methods
class InvalidMethods(NamedTuple):
    values: np.ndarray

    def copy_slice(self):
        self.values[:] = self.values

    def allocate_array(self):
        return np.zeros(3)[0]

    def call_undecorated(self):
        return get_undecorated_value()

    def read_unknown_field(self):
        return self.weights


@pytest.mark.parametrize(
    ("kernel", "method", "cause"),
    [
        (lambda methods: methods.copy_slice(), InvalidMethods.copy_slice, "it allocates memory"),
        (lambda methods: methods.allocate_array(), InvalidMethods.allocate_array, "it allocates memory"),
        (
            lambda methods: methods.call_undecorated(),
            InvalidMethods.call_undecorated,
            ".*compiled.jit",
        ),
        (lambda methods: methods.read_unknown_field(), InvalidMethods.read_unknown_field, "Unknown attribute 'weights"),
    ],
)
def test_compilation_error_names_line_and_cause(kernel, method, cause):
    methods = InvalidMethods(np.zeros(3))
    with pytest.raises(InputError, match=rf"test_jit.py, line {method.__code__.co_firstlineno + 1}: {cause}"):
        specialize_kernel(kernel, methods)(methods)
