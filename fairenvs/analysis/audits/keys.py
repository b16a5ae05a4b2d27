"""What identifies an ad, and which groups an audit includes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.labels import join_labels, normalize_label, split_label
from fairenvs.core.validation import validate_choice
from fairenvs.readers import cell_parsers
from fairenvs.readers.categorical import Labels, combine_codes, find_distinct_rows, merge_spelling_variants
from fairenvs.readers.columns import Columns
from fairenvs.readers.grouping import Cut, Group
from fairenvs.readers.table import Table


@dataclass(frozen=True, kw_only=True)
class KeyOptions:
    """The options of `audit` that define its ads and groups."""

    ad: list[str]
    group: Group | None
    exclude_group: list[str]
    cut: Cut


class Ads(NamedTuple):
    """The ads of a file. Without ad columns, the file is one ad."""

    codes: Ints  # the ad of each row
    ad_count: int
    keys: dict[str, Labels]  # for each ad column, the value of each ad

    def get_names(self, indices: Ints) -> list[str]:
        """Return the names of the ads at `indices`. Several columns are joined like `campaign/ad set`."""
        parts = list(self.get_keys(indices).values())
        if not parts:
            return ["all rows"] * len(indices)
        return parts[0] if len(parts) == 1 else list(map(join_labels, zip(*parts, strict=True)))

    def get_keys(self, indices: Ints) -> dict[str, list[str]]:
        """Return the values that each ad column has for the ads at `indices`."""
        return {name: [key.names[code] for code in key.codes[indices].tolist()] for name, key in self.keys.items()}


def create_ad_fields(table: Table, ad_columns: Sequence[str], limit: int) -> dict[str, cell_parsers.Field]:
    """Return the fields that `build_ads` needs."""
    return {f"ad{i}": cell_parsers.parse_label(table[name], "an ad", limit) for i, name in enumerate(ad_columns)}


def build_ads(
    columns: Columns,
    ad_columns: Sequence[str],
    row_count: int,
    limit: int,
    notes: list[str],
    groups: Labels | None = None,
) -> Ads:
    """Return one ad for each combination of values in the ad columns, which `create_ad_fields` read into `columns`.

    Spelling variants such as `Nurse` and `NURSE` are one ad, with a note. Given each row's `groups`, variants that have
    rows for the same group stay separate ads.
    """
    labels = {name: columns[f"ad{index}"] for index, name in enumerate(ad_columns)}
    variant_notes: list[str] = []
    merged = {name: merge_spelling_variants(column, None, variant_notes, "name") for name, column in labels.items()}

    def count_cells(keys: dict[str, Labels]) -> int:
        return int(combine_codes((key.codes for key in [*keys.values(), groups] if key), row_count).max())

    if variant_notes and (groups is None or count_cells(merged) == count_cells(labels)):
        labels = merged
        notes += variant_notes
    elif variant_notes:
        notes.append(
            "Some ad names differ only in case or spelling. They share a group, so they count as separate ads."
        )
    codes, rows = find_distinct_rows([column.codes for column in labels.values()], row_count)
    if (ad_count := len(rows)) > limit:
        raise InputError(f"`ad` gives {ad_count:,} ads, which exceeds the limit of {limit:,} for this kind of audit.")
    return Ads(codes, ad_count, {name: Labels(column.codes[rows], column.names) for name, column in labels.items()})


def exclude_groups(
    groups: Labels, names: Sequence[str], sizes: Floats, unit: str | None, notes: list[str]
) -> tuple[Labels, dict[str, float]]:
    """Remove the groups `names`, and state their sizes in `notes`. "unknown" also removes "unknown/young".

    `sizes` has the size of each row, in `unit`, which is None if the sizes are shares. Returns the remaining groups,
    with the code -1 for a removed row, and the size that each name removed.
    """
    group_sizes, excluded_sizes = groups.sum_by_name(sizes), {}
    is_kept = np.ones(len(groups.names), bool)
    for name in names:
        spellings = ({group, *split_label(group)} for group in groups.names)
        matches = np.array([normalize_label(name) in map(normalize_label, parts) for parts in spellings])
        if not matches.any():
            validate_choice(name, groups.names, "group in `exclude_group`:")
        excluded_sizes[name] = size = float(group_sizes[matches].sum())
        is_kept &= ~matches
        share = size / (group_sizes.sum() or 1)
        if unit is None:
            notes.append(f"The group {name!r} is excluded: {100 * share:.3g}% of an ad's impressions on average.")
        else:
            notes.append(f"The group {name!r} is excluded: {size:,.10g} {unit}, or {100 * share:.3g}% of the file's.")
    return groups.select_names(is_kept), excluded_sizes
