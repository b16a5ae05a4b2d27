from decimal import Decimal

import pytest

from fairenvs import InputError
from fairenvs.core.labels import format_group_name
from fairenvs.core.validation import validate_float


def test_integer_beyond_the_range_of_floats_is_an_input_error():
    with pytest.raises(InputError, match="timeout must be a finite number"):
        validate_float(10**400, "timeout")


@pytest.mark.parametrize("digits", ["12345678901234567891", "1" * 38])
def test_decimal_label_keeps_every_digit(digits):
    assert format_group_name(Decimal(f"{digits}.0")) == digits
