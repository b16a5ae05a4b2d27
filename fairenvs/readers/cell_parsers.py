"""Cell types. Each `parse_*` function returns a `Field`: SQL that converts a cell, and SQL that validates it."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

import pyarrow as pa

from fairenvs.readers.categorical import SPREADSHEET_ERRORS, normalize_name
from fairenvs.readers.sql import run_query, trim_cell

MAX_COUNT = 1e15  # sums of integers stay exact in double precision

_UNKNOWN_MARK = "unknown"
AMBIGUOUS_NUMBER = r"-?[1-9]\d{0,2}[.,]\d{3}"
_AMBIGUITY_HINT = (
    rf"\D*{AMBIGUOUS_NUMBER}\D*",
    "It can be read two ways. Name the decimal mark with `decimal='.'` or `decimal=','`.",
)
_MARK_PATTERNS = {
    ".": re.compile(r"\d*\.\d+|[1-9]\d{0,2}(,\d{3})+(\.\d+|,\d{3})"),
    ",": re.compile(r"\d*,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+|\.\d{3})"),
}
_CURRENCY_SYMBOLS = r"^[\p{Sc}\s\pZ]+|[\p{Sc}\s\pZ]+$"  # with the spaces around a number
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
    is_categorical: bool = False  # has few distinct cells, so rows are aggregated by it and each is parsed once
    normalize: Callable[[str | None], str] = normalize_name  # for labels: from a cell's text to its name
    remedy: str = "Correct the cell."
    hints: tuple[tuple[str, str], ...] = ()  # patterns of invalid cells, each with a better remedy for them
    limit_remedy: str = "Check that it is the right column."
    is_integer: bool = False
    # Total rows are found by their sums of "count" fields over "key" fields. An "amount" is not additive.
    role: Literal["key", "count", "amount"] = "key"
    is_empty: str = ""  # SQL that is true where an empty cell is read as 0
    is_sorted: bool = True  # for labels: natural order, or else order of first appearance


def parse_label(column: Column, noun: str, limit: int) -> Field:
    """Return a field of up to `limit` distinct names. `noun` completes "the name of", as in "a group"."""
    check = f"{{0}} not in {('', *SPREADSHEET_ERRORS)}"
    remedy = f"Correct the cell, or list the values to read, as in `where={f'{column.name}=VALUE'!r}`."
    hints = (("", f"Fill in the cell, or skip such rows with `where={f'{column.name}!='!r}`."),)
    value = trim_cell(column.cell)
    return Field(column, value, f"the name of {noun}", check, limit, is_categorical=True, remedy=remedy, hints=hints)


def parse_flag(column: Column, *hints: tuple[str, str]) -> Field:
    """Return a field of 0 or 1."""
    word = f"lower({trim_cell(column.cell)})"
    value = f"""coalesce(
        case try_cast({column.cell} as double) when 0 then 0 when 1 then 1 end,
        case when {word} in ('true', 'yes', 't', 'y', '1', '1.0', '1,0') then 1
             when {word} in ('false', 'no', 'f', 'n', '0', '0.0', '0,0') then 0 end)"""
    # Comparing a text cell with "0" and "1" before parsing it saves a quarter of the time to read a CSV file.
    cases = (f"when typeof({column.cell}) = 'VARCHAR' and {column.cell}::varchar = '{bit}' then {bit}" for bit in "01")
    value = f"case {' '.join(cases)} else {value} end"
    return Field(column, value, "0 or 1, true or false, or yes or no", is_categorical=True, hints=hints)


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
    return Field(column, _convert_number(column), "a number", "isfinite({0})", hints=(_AMBIGUITY_HINT,))


def parse_weight(column: Column) -> Field:
    """Return a field of non-negative numbers of people, which may be fractional. An empty cell is 0."""
    return _create_count_field(column, _convert_number(column))


def parse_count(column: Column, at_most: str | None = None) -> Field:
    """Return a field of non-negative integers, up to the field named `at_most`. An empty cell is 0."""
    expected = f"an integer from 0 {f'to the {at_most} of its row' if at_most else 'up'}"
    check = f"{{0}} between 0 and {at_most or MAX_COUNT} and {{0}} = floor({{0}})"
    return _create_count_field(column, _convert_number(column), expected, check)._replace(is_integer=True)


def parse_money(column: Column) -> Field:
    """Return a field of non-negative amounts, with or without a currency symbol. An empty cell is 0."""
    return _create_count_field(column, _convert_number(column, _CURRENCY_SYMBOLS))._replace(role="amount")


def parse_reward(column: Column, limit: float) -> Field:
    """Return a field of numbers up to `limit` in absolute value, with or without a currency symbol."""
    value, check = _convert_number(column, _CURRENCY_SYMBOLS), f"abs({{0}}) <= {limit}"
    return Field(column, value, "a number", check, hints=(_AMBIGUITY_HINT,), role="amount")


def allow_percentages(field: Field) -> Field:
    """Return the numeric `field`, with a cell such as 25% read as 0.25."""
    percentage = (
        f"case when contains({field.column.cell}::varchar, '%') then {parse_probability(field.column).value} end"
    )
    return field._replace(value=f"coalesce({field.value}, {percentage})")


def detect_decimal_mark(cells: pa.Table, field: Field, default_mark: str | None) -> str | None:
    """Return the decimal mark of a column from its own cells, or None if they have neither point nor comma.

    `default_mark` is the one that the delimiter implies. The result is "unknown" if 1.500 could be read two ways.
    """
    text = f"{field.column.cell}::varchar"
    if not len(run_query(cells, f"select 1 from cells where contains({text}, '.') or contains({text}, ',') limit 1")):
        return None
    # A number's shape has 1 for each digit but 0, so that a column has few distinct shapes.
    number = rf"regexp_replace({text}, '^[^\d.,]+|[^\d.,]+$|[''\x{{2019}}\pZ]', '', 'g')"
    shape = rf"regexp_replace(translate({number}, '23456789', '11111111'), '\d{{5,}}', '11111', 'g')"
    query = f"select distinct {shape} from cells where {text} is not null"
    shapes = run_query(cells, query)[0].to_pylist()
    ambiguous = [shape for shape in shapes if re.fullmatch(AMBIGUOUS_NUMBER, shape)]
    clear = set(shapes).difference(ambiguous)
    marks = {mark for mark, pattern in _MARK_PATTERNS.items() if any(map(pattern.fullmatch, clear))}
    if marks:
        return marks.pop() if len(marks) == 1 else _UNKNOWN_MARK
    separators = {shape[-4] for shape in ambiguous}
    if len(separators) != 1:
        return _UNKNOWN_MARK if separators else None
    separator = separators.pop()
    if field.is_integer and not all(shape.endswith("000") for shape in ambiguous):
        return "," if separator == "." else "."
    if separator == "," and default_mark == ".":
        return "."
    # Beside 340, 12.345 may well be thousands. Beside 4, so may 12.500, because decimals would be written as 12.5.
    integers = [shape for shape in shapes if shape.isdecimal()]
    has_final_zero = any(shape.endswith("0") for shape in ambiguous)
    may_be_thousands = field.is_integer or any(has_final_zero or len(shape) == 3 for shape in integers)
    return separator if separator == default_mark and not may_be_thousands else _UNKNOWN_MARK


def _create_count_field(
    column: Column, value: str, expected: str = "a number from 0 up", check: str = f"{{0}} between 0 and {MAX_COUNT}"
) -> Field:
    is_blank = f"coalesce({trim_cell(column.cell)}, '') in {_EMPTY_COUNTS}"
    is_empty = f"case when ascii({column.cell}::varchar) between 48 and 57 then false else {is_blank} end"
    value = f"coalesce({value}, case when {is_blank} then 0 end)"
    return Field(column, value, expected, check, role="count", is_empty=is_empty, hints=(_AMBIGUITY_HINT,))


def _cast_to_double(cell: str) -> str:
    """Cast a DECIMAL through its text, because DuckDB's direct cast of a long one can miss the nearest float."""
    return f"""case when starts_with(typeof({cell}), 'DECIMAL') then try_cast({cell}::varchar as double)
        else try_cast({cell} as double) end"""


def _convert_number(column: Column, ignored_characters: str = "") -> str:
    """Return SQL for a number that may have thousands separators and either decimal mark. NULL if it is ambiguous."""
    cell, mark = column.cell, f"{column.cell}_mark"
    text = (
        f"regexp_replace({cell}::varchar, '{ignored_characters}', '', 'g')" if ignored_characters else trim_cell(cell)
    )

    def convert_grouped(separator: str, decimal_mark: str) -> str:
        separators = rf"[{separator}''\x{{2019}}\pZ]"
        digits = f"replace(regexp_replace(text, '{separators}', '', 'g'), ',', '.')"
        pattern = rf"-?[1-9]\d{{0,2}}({separators}\d{{3}})+([{decimal_mark}]\d+)?"
        return f"case when regexp_full_match(text, '{pattern}') then {digits}::double end"

    ungrouped = "try_cast(replace(text, ',', '.') as double)"
    localized = rf"""case
        when {mark} = '.' then coalesce({convert_grouped(",", ".")}, {ungrouped})
        when {mark} = ',' then coalesce({convert_grouped(".", ",")}, {ungrouped})
        when regexp_full_match(text, '{AMBIGUOUS_NUMBER}') then null
        else coalesce({ungrouped}, {convert_grouped(",", ".")}, {convert_grouped(".", ",")}) end"""
    plain = f"case when {mark} = '.' or not contains({cell}::varchar, '.') then {_cast_to_double(cell)} end"
    return f"coalesce({plain}, list_transform([{text}], lambda text: {localized})[1])"
