"""Numbers and lists, formatted and shortened for display."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from fairenvs.results.schema import Estimate

ROUNDING_TOLERANCE = 1e-9  # A smaller difference is floating-point error.
MIN_RELATIVE_LOSS = 0.01  # a group that loses less of its baseline value does not make an agent level down
_MIN_PRINTED_SHARE = 1e-8  # A smaller share is a solver's residual, and prints as 0.


def _choose_decimals(magnitude: float, minimum: int, significant_digits: int = 2) -> int:
    """Return the decimals that show `significant_digits` of `magnitude`, or `minimum` if that is more."""
    if not ROUNDING_TOLERANCE < magnitude < math.inf:
        return minimum
    return max(minimum, significant_digits - 1 - math.floor(math.log10(magnitude)))


def choose_column_decimals(values: Iterable[float], minimum: int) -> int:
    """Return `_choose_decimals` for the largest finite magnitude among `values`."""
    return _choose_decimals(max((abs(value) for value in values if math.isfinite(value)), default=0), minimum)


def choose_percent_decimals(percentages: Iterable[float], minimum: int = 2) -> int:
    """Return `_choose_decimals` for the smallest distance from 0 or 100, so that no value rounds to either."""
    distances = (min(abs(value), abs(100 - value)) for value in percentages)
    return _choose_decimals(min((d for d in distances if d > ROUNDING_TOLERANCE), default=0), minimum)


def format_estimates(estimates: Sequence[Estimate], min_digits: int) -> list[str]:
    """Format a column with at least `min_digits` decimals, and two significant digits in its largest mean."""
    digits = choose_column_decimals((estimate.mean for estimate in estimates), min_digits)
    return [estimate.text(digits) for estimate in estimates]


def format_percent(share: Estimate, digits: int = 2) -> str:
    """Format a share and its interval in percent, without the sign %. One that would round to 0 gets more `digits`."""
    if _MIN_PRINTED_SHARE <= abs(share.mean) < 0.005 * 10**-digits:
        digits = choose_percent_decimals([100 * share.mean], digits)
    return _convert_to_percent(share).text(digits)


def format_percent_column(shares: Sequence[Estimate], min_digits: int = 2) -> list[str]:
    """Format shares like `format_percent`, with equally many digits, and enough that none rounds to 0 or 100."""
    digits = choose_percent_decimals((100 * share.mean for share in shares), min_digits)
    return [_convert_to_percent(share).text(digits) for share in shares]


def _convert_to_percent(share: Estimate) -> Estimate:
    return Estimate(100 * share.mean, 100 * share.low, 100 * share.high)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "1,000 seeds"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], max_count: int = 4) -> str:
    """Return "a, b and c", or "a, b, c and 9 more" beyond `max_count` names. Names with commas get semicolons."""
    parts = list(names)
    if len(names) > max_count:
        parts[max_count - 1 :] = [f"{len(names) - max_count + 1:,} more"]
    separator = "; " if any(re.search(r",\D", name) for name in names) else ", "
    return f"{separator.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def get_significant_sign(difference: Estimate) -> int:
    """Return 1 or -1 if the interval of `difference` lies above or below zero, and 0 if it does not or is undefined."""
    return int(difference.low > ROUNDING_TOLERANCE) - int(difference.high < -ROUNDING_TOLERANCE)


def format_amount(estimate: Estimate, unit: str = "", digits: int = 1, signed: bool = True) -> str:
    """Format a mean and the half-width of its interval, such as "3.2% (±0.4)".

    Args:
        estimate: The mean and its interval.
        unit: A suffix for the mean.
        digits: The minimum number of decimals. A small mean gets more, so that it does not round to zero.
        signed: Whether a negative mean keeps its sign.

    Returns:
        The text, or "undefined" if the mean is NaN.
    """
    if math.isnan(estimate.mean):
        return "undefined"
    magnitude, half_width = abs(estimate.mean), estimate.high - estimate.mean
    if magnitude > ROUNDING_TOLERANCE:
        digits = _choose_decimals(magnitude, digits, significant_digits=1)
        if round(magnitude, digits) == round(half_width, digits):
            digits += 1  # "0.05 (±0.05)" would not show whether the interval contains zero.
    mean = f"{estimate.mean if signed else magnitude:z,.{digits}f}{unit}".replace("-", "−")
    return mean if math.isnan(estimate.low) else f"{mean} (±{half_width:,.{digits}f})"


def format_change(change: Estimate, unit: str = "", digits: int = 1) -> str:
    """Format a difference like `format_amount`, with a plus sign if it is positive."""
    sign = "+" if change.mean > ROUNDING_TOLERANCE else ""
    return sign + format_amount(change, unit, digits)


def format_value(value: object, *, exact: bool = False) -> str:
    """Format the value of a label or an option. Unless `exact`, a number below 100 gets three significant digits."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float):
        return str(value)
    if exact:
        return f"{value:.10g}" if isinstance(value, float) else str(value)
    return (f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}").replace("-", "−")


def describe_omissions(**counts: tuple[int, int]) -> str:
    """Return "Shows 12 of 30 agents." for `agents=(12, 30)`, or "" if nothing is omitted."""
    parts = [f"{shown:,} of {total:,} {noun}" for noun, (shown, total) in counts.items() if shown < total]
    return f"Shows {', '.join(parts)}." if parts else ""


def join_sentences(*sentences: str) -> str:
    """Join those of `sentences` that are not empty."""
    return " ".join(filter(None, sentences))


def capitalize_first(text: str) -> str:
    """Return `text` with its first character in upper case, and the rest unchanged."""
    return text[:1].upper() + text[1:]


def lowercase_label(label: str) -> str:
    """Return the column heading `label` for use inside a sentence. An acronym keeps its case."""
    return label if label[:2].isupper() else label[:1].lower() + label[1:]


def select_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of `items`, evenly spaced from the first to the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)]
