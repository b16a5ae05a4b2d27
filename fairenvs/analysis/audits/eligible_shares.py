"""Each group's share of an ad's eligible audience, as stated by the user or read from a column."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fairenvs.core.arrays import Floats, Ints, divide_or_nan
from fairenvs.core.errors import InputError
from fairenvs.core.labels import format_group_name, resolve_label
from fairenvs.core.validation import validate_float
from fairenvs.readers import cell_parsers
from fairenvs.readers.columns import list_names

type Eligible = Mapping[Any, float] | Iterable[str]

SUM_TOLERANCE = 0.002  # accepts shares that are rounded to three decimals
_MISSING = -1


def parse_eligible_shares(eligible: Eligible) -> list[tuple[str, float]]:
    """Return each name and share of a mapping, or of texts such as "women=0.5", "women=50%" or "women=1/2"."""
    pairs = eligible.items() if hasattr(eligible, "items") else map(_parse_share, list_names(eligible))
    return [
        (format_group_name(name) or str(name), validate_float(share, f"The eligible share of {name!r}", 0, 1))
        for name, share in pairs
    ]


def match_eligible_shares(
    pairs: Sequence[tuple[str, float]], groups: Sequence[str], excluded: Sequence[str]
) -> dict[str, float]:
    """Return the stated shares of the file's `groups`, then those of groups that have no row. They sum to 1."""
    shares = {resolve_label(name, [*groups, *excluded]): share for name, share in pairs}
    if len(shares) < len(pairs):
        raise InputError("`eligible` has two shares for one group.")
    if conflicts := [name for name in shares if name in excluded]:
        raise InputError(f"The group {conflicts[0]!r} is in both `eligible` and `exclude_group`.")
    if abs((total := sum(shares.values())) - 1) > SUM_TOLERANCE:
        raise InputError(f"The shares in `eligible` must sum to 1; they sum to {total:.6g}.")
    if missing := [name for name in groups if name not in shares]:
        raise create_missing_share_error(missing[0], f"`eligible` has {', '.join(map(repr, shares)):.200}")
    return {name: shares[name] / total for name in [*groups, *shares]}


def create_missing_share_error(group: str, detail: str) -> InputError:
    """Return the error for a `group` that has impressions but no eligible share."""
    return InputError(
        f"The group {group!r} has no eligible share: {detail}. "
        f"Give it one, or leave the group out with `exclude_group={group!r}`."
    )


def create_eligible_field(column: cell_parsers.Column) -> cell_parsers.Field:
    """Return a field of audience sizes or shares, in which an empty cell is negative."""
    size = cell_parsers.allow_percentages(cell_parsers.parse_weight(column))
    value = f"case when {size.is_empty} then {_MISSING} when {size.value} >= 0 then {size.value} end"
    return size._replace(value=value, check=f"{{0}} <= {cell_parsers.MAX_COUNT}", role="amount", is_empty="")


def compute_eligible_shares(
    values: Floats, cells: Ints, impressions: Floats, groups: Sequence[str], get_ad_name: Callable[[int], str]
) -> Floats:
    """Convert a column of audience sizes, or of shares if no value exceeds 1, into each ad's shares.

    `impressions` has the shape (ad_count, group_count + 1), with the excluded groups in its last column, and `cells`
    has each row's flat index into it. The result has the shape (ad_count, group_count). An ad's shares are NaN if the
    audience of one of its groups is unknown.
    """
    is_given = values != _MISSING
    values, cells = values[is_given], cells[is_given]
    row_counts, sums = (
        np.bincount(cells, weights, impressions.size).reshape(impressions.shape) for weights in (None, values)
    )
    means = np.nan_to_num(divide_or_nan(sums, row_counts))
    if (lacks_audience := (impressions[:, :-1] > 0) & (sums[:, :-1] == 0)).any():
        ad, group = np.argwhere(lacks_audience)[0]
        raise create_missing_share_error(groups[group], f"`eligible_column` is empty or 0 for {get_ad_name(ad)!r}")
    # With as many rows for each group, their sum and their mean give the same shares. Otherwise they must be equal.
    kept_counts = row_counts[:, :-1]
    is_balanced = ((kept_counts == 0) | (kept_counts == kept_counts.max(axis=1, keepdims=True))).all(axis=1)
    row_ads = cells // impressions.shape[1]
    if (is_ambiguous := ~np.isclose(values, means.flat[cells]) & ~is_balanced[row_ads]).any():
        raise InputError(
            f"The ad {get_ad_name(row_ads[is_ambiguous][0])!r} has different values of `eligible_column` for one "
            "group, and it is unclear whether to add them. Add the column that separates those rows to `ad` or `group`."
        )
    is_known = (kept_counts > 0).all(axis=1)
    if values.max(initial=0) <= 1:
        totals = np.array([table[:, :stop].sum(axis=1) for table in (means, sums) for stop in (-1, None)])
        is_known = (abs(totals - 1) <= SUM_TOLERANCE).any(axis=0)
        if (is_invalid := ~is_known & impressions[:, :-1].any(axis=1)).any():
            ad = int(is_invalid.argmax())
            raise InputError(
                f"The shares in `eligible_column` must sum to 1 for each ad; for {get_ad_name(ad)!r} they sum to "
                f"{totals[1, ad]:.6g}."
            )
    return divide_or_nan(means[:, :-1], (means[:, :-1].sum(axis=1) * is_known)[:, None])


def _parse_share(text: str) -> tuple[str, float]:
    name, _, share = (part.strip() for part in text.rpartition("="))
    try:
        value = float(Fraction(share.removesuffix("%")) / (100 if share.endswith("%") else 1))
    except ValueError, ArithmeticError:
        name = ""
    if not name:
        raise InputError(f"`eligible` takes GROUP=SHARE, such as women=0.5; got {text!r}.")
    return name, value
