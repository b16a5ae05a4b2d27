"""Reading of an ad platform's export: impressions, reach and spend by ad and group."""

from dataclasses import dataclass

import numpy as np

from fairenvs.analysis.audits.eligible_shares import (
    Eligible,
    compute_eligible_shares,
    create_eligible_field,
    match_eligible_shares,
    parse_eligible_shares,
)
from fairenvs.analysis.audits.keys import Ads, KeyOptions, build_ads, create_ad_fields, exclude_groups
from fairenvs.analysis.rate_intervals import has_fractions
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.readers import cell_parsers
from fairenvs.readers.columns import Columns
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Grouping, list_group_columns
from fairenvs.readers.options import FileOptions
from fairenvs.readers.table import Fields, Table
from fairenvs.report.formatting import format_count

MAX_ADS = 2_000_000
MAX_AD_GROUP_PAIRS = 5_000_000
SHARE_SUM_TOLERANCE = 0.03  # accepts a dozen shares of an ad that are rounded to whole percents


@dataclass(frozen=True, kw_only=True)
class CountOptions:
    """The options of `audit` that apply only with `impressions`."""

    eligible: Eligible | None
    eligible_column: str | None
    reach: str | None
    spend: str | None
    min_impressions: int | None


@dataclass(frozen=True)
class AdCounts:
    """Counts by ad and group. The float arrays have shape (ad_count, group_count), and NaN is unknown."""

    file: str
    ads: Ads
    groups: tuple[str, ...]
    impressions: Floats
    has_shares: bool  # `impressions` holds each ad's shares, so its counts are unknown
    eligible_shares: Floats
    reach: Floats | None
    spend: Floats | None
    excluded_impressions: dict[str, float]  # by excluded group
    merged_ad_count: int  # ads that have several rows for one group
    filtered_row_count: int  # rows that `where` left out
    notes: list[str]


def read_ad_counts(
    file: Source, impressions: str, options: CountOptions, keys: KeyOptions, file_options: FileOptions
) -> AdCounts:
    """Read and validate the counts by ad and group. `impressions` names their column."""
    eligible, eligible_column, reach, spend = options.eligible, options.eligible_column, options.reach, options.spend
    if keys.group is None:
        raise InputError("An audit with `impressions` needs `group`, the column that holds the group.")
    if (eligible is None) == (eligible_column is None):
        raise InputError(
            "The eligible audience is never assumed. Give either `eligible`, with GROUP=SHARE for each group, or "
            "`eligible_column`."
        )
    ad_columns, excluded_names = keys.ad, keys.exclude_group
    stated_shares = [] if eligible is None else parse_eligible_shares(eligible)
    names = [*ad_columns, *list_group_columns(keys.group), impressions, reach, spend, eligible_column]
    table = Table(file, names, file_options)
    grouping = Grouping(table, keys.group, keys.cut, [*excluded_names, *(name for name, _ in stated_shares)])
    fields = {key: f._replace(is_sorted=False) for key, f in create_ad_fields(table, ad_columns, MAX_ADS).items()}
    fields |= grouping.fields | {"impressions": _create_impressions_field(table[impressions])}
    if reach is not None:  # not additive, as one person can be in several rows; an estimate can exceed the impressions
        fields["reach"] = cell_parsers.parse_count(table[reach])._replace(role="amount")
    if spend is not None:
        fields["spend"] = cell_parsers.parse_money(table[spend])
    if eligible_column is not None:
        fields["eligible"] = create_eligible_field(table[eligible_column])
    columns = table.read_rows(fields)
    row_impressions = columns["impressions"]
    all_groups = grouping.build_labels(columns, row_impressions)
    ads = build_ads(columns, ad_columns, len(row_impressions), MAX_ADS, table.notes, all_groups)
    if has_shares := has_fractions(row_impressions):
        _validate_impression_shares(impressions, row_impressions, ads, table.filtered_row_count > 0, table.notes)
        if options.min_impressions is not None:
            raise InputError(f"`min_impressions` needs counts, but the column {impressions!r} holds shares.")
    unit = None if has_shares else "impressions"
    groups, excluded_sizes = exclude_groups(all_groups, excluded_names, row_impressions, unit, table.notes)

    shares = {} if eligible is None else match_eligible_shares(stated_shares, groups.names, excluded_names)
    group_names = tuple(shares) or groups.names
    if len(group_names) < 2 or not groups.names:
        raise InputError(f"An audit compares two or more groups; {table.name} has {list(groups.names)}.")
    table.notes += [
        f"The eligible group {name!r} has no row, so it has no impressions."
        for name in group_names[len(groups.names) :]
    ]
    shape = ads.ad_count, len(group_names) + 1  # the last column collects the excluded groups
    if shape[0] * len(group_names) > MAX_AD_GROUP_PAIRS:
        raise InputError(
            f"{shape[0]:,} ads by {len(group_names):,} groups exceed the limit of {MAX_AD_GROUP_PAIRS:,} pairs."
        )
    cells = ads.codes * shape[1] + groups.codes.astype(np.int64) % shape[1]

    def sum_by_cell(values: Floats | None) -> Floats:
        # Column-major order makes the sums over groups several times faster.
        return np.asfortranarray(np.bincount(cells, values, shape[0] * shape[1]).reshape(shape), np.float64)

    impression_table = sum_by_cell(row_impressions)
    if eligible is None:
        eligible_shares = compute_eligible_shares(
            columns["eligible"], cells, impression_table, group_names, lambda ad: ads.get_names(np.array([ad]))[0]
        )
    else:
        eligible_shares = np.broadcast_to(list(shares.values()), (shape[0], len(shares)))
    if reach is not None:  # impressions reach at least one person, so a reach of 0 is a missing value
        columns["reach"][(columns["reach"] == 0) & (row_impressions > 0)] = np.nan
    row_counts = sum_by_cell(None)[:, :-1]
    if merged_ad_count := int((row_counts > 1).any(axis=1).sum()):
        example_row = int((cells == np.ravel_multi_index(np.argwhere(row_counts > 1)[0], shape)).argmax())
        table.notes.append(_describe_merged_rows(table, fields, columns, example_row, merged_ad_count))
    return AdCounts(
        file=table.name,
        ads=ads,
        groups=group_names,
        impressions=impression_table[:, :-1],
        has_shares=has_shares,
        eligible_shares=eligible_shares,
        reach=None if reach is None else sum_by_cell(columns["reach"])[:, :-1],
        spend=None if spend is None else sum_by_cell(columns["spend"])[:, :-1],
        excluded_impressions=dict.fromkeys(excluded_sizes, np.nan) if has_shares else excluded_sizes,
        merged_ad_count=merged_ad_count,
        filtered_row_count=table.filtered_row_count,
        notes=table.notes,
    )


def _create_impressions_field(column: cell_parsers.Column) -> cell_parsers.Field:
    """Return a field of counts or shares. A cell that reads as a count, such as 1,500, is one."""
    count = cell_parsers.allow_percentages(cell_parsers.parse_count(column))
    return count._replace(
        check=f"{{0}} between 0 and {cell_parsers.MAX_COUNT}", expected=f"a share, or {count.expected}"
    )


def _validate_impression_shares(name: str, values: Floats, ads: Ads, is_filtered: bool, notes: list[str]) -> None:
    """Check that the fractional `values` of the column `name` sum to 1 or 100 for each ad, and note that they do.

    An ad's shares may sum to less if they are fractions of 1, which cannot be counts, or if rows were filtered out.
    """
    whole = 1 if values.max() <= 1 else 100
    totals = np.bincount(ads.codes, values, ads.ad_count)
    is_incomplete = (totals > 0) & (totals < whole * (1 - SHARE_SUM_TOLERANCE)) & (not is_filtered)
    is_invalid = totals > whole * (1 + SHARE_SUM_TOLERANCE)
    if whole == 100:
        is_invalid |= is_incomplete
    if is_invalid.any():
        ad = np.flatnonzero(is_invalid)[:1]
        raise InputError(
            f"The column {name!r} holds {values[values % 1 > 0][0]:g}, so it is not a count. Shares must sum to 1 or "
            f"100 for each ad; for {ads.get_names(ad)[0]!r} they sum to {totals[ad[0]]:.6g}. If these rows are "
            "several ads, add the column that separates them to `ad`."
        )
    notes.append(f"The column {name!r} holds each ad's shares, so counts of impressions are undefined.")
    if is_incomplete.any():
        notes.append(
            f"The shares of {format_count(int(is_incomplete.sum()), 'ad')} sum to less than 1, and are rescaled."
        )


def _describe_merged_rows(table: Table, fields: Fields, columns: Columns, row: int, merged_ad_count: int) -> str:
    """Return a note that names the columns in which `row` differs from the rows that it is added to."""
    values = {name: columns[name].names[columns[name].codes[row]] for name, field in fields.items() if field.limit}
    varying_columns = table.find_varying_columns({fields[key].column.name: name for key, name in values.items()})[:3]
    note = f"Several rows of one group were merged in {format_count(merged_ad_count, 'ad')}."
    if varying_columns:
        note += f" The rows of {'/'.join(values.values())!r} differ in {', '.join(map(repr, varying_columns))}."
    note += " If they are different ads, add the column that separates them to `ad`."
    if "reach" in fields:
        note += " A person who is in several rows is counted in the reach of each."
    return note
