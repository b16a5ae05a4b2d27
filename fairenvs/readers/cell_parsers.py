"""Cell types. Each `parse_*` function returns a `Field`: SQL that converts a cell, and SQL that validates it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from fairenvs.readers.categorical import SPREADSHEET_ERRORS, normalize_name
from fairenvs.readers.layout import NOT_COMMA_MARK
from fairenvs.readers.sql import trim_cell

MAX_COUNT = 1e15  # sums of integers stay exact in double precision

_AMBIGUITY_HINT = " (where 1,500 or 1.500 could be read two ways, leave out thousands separators or add a decimal)"
_EMPTY_COUNTS = ("", "-", "--", "–", "—")


class Column(NamedTuple):
    """A column of a `Table`."""

    name: str  # as the user gave it
    cell: str  # its SQL identifier; `{cell}_mark` is its decimal mark


class Field(NamedTuple):
    """A column with a type."""

    column: Column
    value: str  # SQL for the value, which is NULL if the cell cannot be parsed
    expected: str  # the valid values, for error messages
    check: str = "{0} is not null"  # SQL on the value. DuckDB sorts NaN above all numbers, so a maximum rejects it
    limit: int = 0  # for labels: the maximum number of distinct names
    is_categorical: bool = False  # so few distinct cells that it is faster to group by the text, then parse it
    normalize: Callable[[str | None], str] = normalize_name  # for labels: from a cell's text to its name
    remedy: str = "Correct the cell."
    # Total rows are found by their sums of "count" fields over "key" fields. An "amount" is not additive.
    role: Literal["key", "count", "amount"] = "key"
    is_empty: str = ""  # SQL that is true where an empty cell is read as 0
    is_sorted: bool = True  # for labels: natural order, or else order of first appearance


def parse_label(column: Column, what: str, limit: int) -> Field:
    """Return a field of up to `limit` distinct names. `what` completes "the name of", as in "a group"."""
    check = f"{{0}} not in {('', *SPREADSHEET_ERRORS)}"
    remedy = f"Correct the cell, or list the values to read, as in `where={f'{column.name}=VALUE'!r}`."
    value = trim_cell(column.cell)
    return Field(column, value, f"the name of {what}", check, limit, is_categorical=True, remedy=remedy)


def parse_flag(column: Column, hint: str = "") -> Field:
    """Return a field of 0 or 1. `hint` is appended to the description of valid values."""
    word = f"lower({trim_cell(column.cell)})"
    value = f"""coalesce(
        case try_cast({column.cell} as double) when 0 then 0 when 1 then 1 end,
        case when {word} in ('true', 'yes', 't', 'y', '1,0') then 1
             when {word} in ('false', 'no', 'f', 'n', '0,0') then 0 end)"""
    # Comparing a text cell with "0" and "1" before parsing it saves a quarter of the time to read a CSV file.
    cases = (f"when typeof({column.cell}) = 'VARCHAR' and {column.cell}::varchar = '{bit}' then {bit}" for bit in "01")
    value = f"case {' '.join(cases)} else {value} end"
    return Field(column, value, f"0 or 1, true or false, or yes or no{hint}", is_categorical=True)


def parse_probability(column: Column, above_zero: bool = False) -> Field:
    """Return a field from 0 to 1, written as a decimal or a percentage. With `above_zero`, 0 is invalid."""
    text = f"replace({trim_cell(column.cell)}, ',', '.')"
    # A percentage's exponent is shifted in the text, because 6.31 / 100 is not the float nearest to 0.0631.
    percentage = r"'(?i)^([-+.\d]+)(?:e([-+]?\d{1,4}))?[\s\pZ]*%$'"
    digits, exponent = (f"regexp_extract({text}, {percentage}, {group})" for group in (1, 2))
    value = f"""coalesce({_cast_to_double(column.cell)}, try_cast({text} as double),
        try_cast({digits} || 'e' || (coalesce(try_cast({exponent} as int), 0) - 2) as double))"""
    expected = "a probability above 0 and at most 1" if above_zero else "a probability from 0 to 1"
    return Field(column, value, expected, f"{{0}} between {1e-100 if above_zero else 0} and 1")


def parse_number(column: Column) -> Field:
    """Return a field of finite numbers."""
    return Field(column, _convert_number(column), f"a number{_AMBIGUITY_HINT}", "isfinite({0})")


def parse_weight(column: Column) -> Field:
    """Return a field of non-negative numbers of people, which may be fractional. An empty cell is 0."""
    expected = f"a number from 0 up{_AMBIGUITY_HINT}"
    return _create_count_field(column, _convert_number(column), expected, f"{{0}} between 0 and {MAX_COUNT}")


def parse_count(column: Column, at_most: str | None = None) -> Field:
    """Return a field of non-negative integers, up to the field named `at_most`. An empty cell is 0."""
    expected = f"an integer from 0 {f'to the {at_most} of its row' if at_most else 'up'}{_AMBIGUITY_HINT}"
    check = f"{{0}} between 0 and {at_most or MAX_COUNT} and {{0}} = floor({{0}})"
    return _create_count_field(column, _convert_number(column, is_integer=True), expected, check)


def parse_money(column: Column) -> Field:
    """Return a field of non-negative amounts, with or without a currency symbol. An empty cell is 0."""
    value = _convert_number(column, ignored_characters=r"^[\p{Sc}\s\pZ]+|[\p{Sc}\s\pZ]+$")
    return _create_count_field(column, value, *parse_weight(column)[2:4])._replace(role="amount")


def _create_count_field(column: Column, value: str, expected: str, check: str) -> Field:
    is_blank = f"coalesce({trim_cell(column.cell)}, '') in {_EMPTY_COUNTS}"
    is_empty = f"case when ascii({column.cell}::varchar) between 48 and 57 then false else {is_blank} end"
    value = f"coalesce({value}, case when {is_blank} then 0 end)"
    return Field(column, value, expected, check, role="count", is_empty=is_empty)


def _cast_to_double(cell: str) -> str:
    """Cast a DECIMAL through its text, because DuckDB's direct cast of a long one can miss the nearest float."""
    return f"""case when starts_with(typeof({cell}), 'DECIMAL') then try_cast({cell}::varchar as double)
        else try_cast({cell} as double) end"""


def _convert_number(column: Column, is_integer: bool = False, ignored_characters: str = "") -> str:
    """Return SQL for a number that may have thousands separators and either decimal mark. NULL if it is ambiguous."""
    cell, mark = column.cell, f"{column.cell}_mark"
    text = (
        f"regexp_replace({cell}::varchar, '{ignored_characters}', '', 'g')" if ignored_characters else trim_cell(cell)
    )

    def convert_grouped(separator: str, decimal_mark: str) -> str:
        separators = f"[{separator} ''\u00a0\u202f]"
        digits = f"replace(regexp_replace(text, '{separators}', '', 'g'), ',', '.')"
        pattern = rf"-?[1-9]\d{{0,2}}({separators}\d{{3}})+([{decimal_mark}]\d+)?"
        return f"case when regexp_full_match(text, '{pattern}') then {digits}::double end"

    ungrouped = "try_cast(replace(text, ',', '.') as double)"
    # An integer has no fraction, so 1.500 can only be 1500. 1.000 stays ambiguous.
    ambiguous = "case when not ends_with(text, '000') then translate(text, '.,', '')::double end"
    localized = rf"""case
        when {mark} = '.' or {mark} = '{NOT_COMMA_MARK}' and not contains(text, '.')
            then coalesce({convert_grouped(",", ".")}, {ungrouped})
        when {mark} = ',' then coalesce({convert_grouped(".", ",")}, {ungrouped})
        when regexp_full_match(text, '-?[1-9]\d{{0,2}}[.,]\d{{3}}') then {ambiguous if is_integer else "null"}
        else coalesce({ungrouped}, {convert_grouped(",", ".")}, {convert_grouped(".", ",")}) end"""
    plain = f"case when {mark} = '.' or not contains({cell}::varchar, '.') then {_cast_to_double(cell)} end"
    return f"coalesce({plain}, list_transform([{text}], lambda text: {localized})[1])"
