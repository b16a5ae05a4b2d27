"""A contextual market from a table of people's ratings or click probabilities."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairenvs.analysis.estimation.api import MarketFit, MarketOptions, require_replaceable_market
from fairenvs.analysis.estimation.summary import summarize_contextual_market
from fairenvs.analysis.logs.features import MISSING, FeatureReader, allow_missing_number, encode_features
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.labels import resolve_label
from fairenvs.core.storage import FilePath
from fairenvs.core.validation import validate_float_array
from fairenvs.markets.contextual.market import ContextualMarket, validate_contextual_size
from fairenvs.readers import cell_parsers
from fairenvs.readers.categorical import Labels, normalize_name
from fairenvs.readers.columns import Names, list_names
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Cut, Group, Grouping, list_group_columns
from fairenvs.readers.options import FileOptions, Where, parse_where
from fairenvs.readers.table import Table
from fairenvs.readers.totals import is_total_label

MAX_RANGE_RATIO = 3  # of one column's range to the median range, beyond which it is taken for something else
MEAN_TOLERANCE = 0.02  # of the range of the ratings, by which a rounded mean may differ from the exact one


@dataclass(frozen=True, kw_only=True)
class RatingOptions:
    """The columns of a table of ratings, and their scale. See `market_from_ratings`."""

    group: Group
    feature: Names
    rating: Names
    scale: Sequence[float] | None
    weight: str | None
    cut: Cut


def market_from_ratings(
    table: Source,
    *,
    group: Group,
    feature: Names,
    rating: Names = None,
    scale: Sequence[float] | None = None,
    weight: str | None = None,
    cut: Cut = None,
    where: Where = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    protected: str | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
) -> ContextualMarket:
    """Create the market in which each row of a table is a user type. Each note is issued as a warning.

    An empty rating becomes the mean of that person's other ratings, which leaves their best and worst items as they
    are. A total row, and a row without a group or without any rating, is excluded. The market's `notes` count these.

    Args:
        table: A path, several paths or a DataFrame, with a row per person and a column per item.
        group: The group column, or several to cross.
        feature: The columns that agents observe.
        rating: The columns of the items. By default, all that no other argument names.
        scale: The two ratings that become click probabilities of 0 and 1. By default (0, 1) if that covers every
            rating, and otherwise the lowest and the highest.
        weight: The column of the number of people in each row.
        cut: The numeric group columns to bin.
        where: The row filter.
        encoding: The encoding of text files.
        decimal: The decimal mark, "." or ",", where a column's values leave it ambiguous.
        sheet: The worksheet of a workbook.
        protected: The group of the discrimination ratio; by default the smallest.
        out: The file to save the market to.
        overwrite: Whether `out` may replace an existing market.

    Returns:
        The market.

    Raises:
        InputError: A cell is invalid, or a column is not on the scale of the others.
    """
    options = RatingOptions(group=group, feature=feature, rating=rating, scale=scale, weight=weight, cut=cut)
    file_options = FileOptions(where=where, encoding=encoding, decimal=decimal, sheet=sheet)
    market_options = MarketOptions(protected=protected, out=out, overwrite=overwrite)
    market: ContextualMarket = fit_ratings(table, options, file_options, market_options).market
    for note in market.notes:
        warnings.warn(note, stacklevel=2)
    return market


def fit_ratings(
    table: Source, options: RatingOptions, file_options: FileOptions, market_options: MarketOptions
) -> MarketFit:
    """Return the market of `market_from_ratings` with its summary."""
    group, weight, out, protected = options.group, options.weight, market_options.out, market_options.protected
    require_replaceable_market(out, market_options.overwrite)
    if not (feature_names := list_names(options.feature)):
        raise InputError("`feature` must name at least one column.")
    used_names = [*list_group_columns(group), *feature_names, *list_names(weight)]
    used_names += [row_filter.column for row_filter in parse_where(file_options.where)]
    items = list_names(options.rating)
    source = Table(table, [*used_names, *items], file_options)
    items = items or source.list_other_columns(used_names)
    if len(items) < 2:
        raise InputError(f"{source.name} needs at least two columns of ratings; it has {len(items)}.")
    validate_contextual_size(1, 1, len(items), 1)

    grouping = Grouping(source, group, options.cut, list_names(protected))
    reader, notes = FeatureReader(source, feature_names), source.notes
    fields = {key: _allow_missing_group(field) if field.limit else field for key, field in grouping.fields.items()}
    for index, item in enumerate(items):
        field = allow_missing_number(cell_parsers.parse_number(source.add_column(item)))
        remedy = "Correct the cell, or name the columns of ratings with `rating`."
        fields[f"rating{index}"] = field._replace(role="amount", remedy=remedy)
    if weight is not None:
        fields["weight"] = cell_parsers.parse_weight(source[weight])
    columns = source.read_rows(fields | reader.fields)
    ratings = np.column_stack([columns.pop(f"rating{index}") for index in range(len(items))])

    group_labels = [columns[key] for key, field in grouping.fields.items() if field.limit]
    weights = columns.get("weight", np.ones(len(ratings)))
    is_kept = _select_people(ratings, weights, group_labels, source)
    columns = {k: v.select_rows(is_kept) if isinstance(v, Labels) else v[is_kept] for k, v in columns.items()}
    ratings, weights = ratings[is_kept], weights[is_kept]

    groups = grouping.build_labels(columns, weights)
    ctr = _convert_ratings(ratings, items, options.scale, notes)
    features, names = encode_features(reader.build_features(columns), weights, notes)
    if weight is not None:
        notes.append(f"The weights in {weight!r} are taken as head counts.")
    notes += _describe_identification(features, weights)
    market = ContextualMarket(
        ctr,
        np.array(groups.names, object)[groups.codes],
        features,
        weights,
        items,
        None if protected is None else resolve_label(protected, groups.names),
        feature_names=names,
        notes=notes,
    )
    if out is not None:
        market.save(out)
    return MarketFit(market, summarize_contextual_market(market, source))


def _allow_missing_group(field: cell_parsers.Field) -> cell_parsers.Field:
    """Return the label `field`, with an empty cell read as `MISSING`. `NA` is a name, as in every other command."""
    return field._replace(check="true", normalize=lambda text: normalize_name(text) or MISSING)


def _select_people(ratings: Floats, weights: Floats, group_labels: Sequence[Labels], source: Table) -> Any:
    """Return the mask of the rows that are people with a group and a rating, and count the others in the notes."""
    name, notes = source.name, source.notes

    def match_groups(predicate: Callable[[str], bool]) -> Any:
        return np.any([np.array(list(map(predicate, labels.names)))[labels.codes] for labels in group_labels], axis=0)

    has_no_group, is_summary = match_groups(MISSING.__eq__), match_groups(is_total_label)
    is_average = match_groups(lambda label: label.casefold() in ("mean", "average"))
    if is_average.any():
        if _equals_mean(ratings, weights, is_average, ~(is_average | is_summary)):
            is_summary |= is_average
        else:
            notes.append(
                "Rows labelled as an average are read as a group, because they are not the mean of the other rows. If "
                "they are no people, skip them with `where`."
            )
    exclusions = {
        "no group": has_no_group,
        "a total or an average as their group": is_summary,
        "no rating": np.isnan(ratings).all(axis=1),
    }
    is_kept = np.ones(len(ratings), np.bool_)
    for cause, is_excluded in exclusions.items():
        if count := (is_kept & is_excluded).sum():
            notes.append(f"Rows with {cause} are excluded: {count:,} of the {len(ratings):,} in {name}.")
        is_kept &= ~is_excluded
    if not is_kept.any():
        raise InputError(f"No row of {name} has both a group and a rating.")
    return is_kept


def _equals_mean(ratings: Floats, weights: Floats, is_tested: Any, is_person: Any) -> bool:
    """Return whether each tested row holds the plain or the weighted mean of the people's ratings."""
    people = np.ma.masked_invalid(ratings[is_person])
    if not people.count():
        return False
    tolerance = MEAN_TOLERANCE * (people.max() - people.min())
    means = people.mean(axis=0), np.ma.average(people, axis=0, weights=weights[is_person])
    return any(not (abs(ratings[is_tested] - np.ma.filled(mean, np.nan)) > tolerance).any() for mean in means)


def _convert_ratings(ratings: Floats, items: Sequence[str], scale: Sequence[float] | None, notes: list[str]) -> Floats:
    """Overwrite `ratings` with its linear map onto [0, 1], after filling its empty cells."""
    is_missing = np.isnan(ratings)
    if (is_unrated := is_missing.all(axis=0)).any():
        item = int(is_unrated.argmax())
        raise InputError(f"The column {items[item]!r} has no rating. Name the columns of ratings with `rating`.")
    minima, maxima = np.nanmin(ratings, axis=0), np.nanmax(ratings, axis=0)
    if scale is not None:
        bounds = validate_float_array(scale, "scale", 1)
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise InputError(f"`scale` must be the lowest and the highest rating; got {scale!r}.")
        low, high = bounds
        is_outside, expected = (minima < low) | (maxima > high), f"`scale` is {low:g} to {high:g}"
    elif minima.min() >= 0 and maxima.max() <= 1:
        low, high, is_outside, expected = 0, 1, np.zeros(len(items), np.bool_), ""
    else:
        low, high = minima.min(), maxima.max()
        typical_low, typical_high = np.quantile(minima, 0.5, method="higher"), np.quantile(maxima, 0.5, method="lower")
        spread = np.maximum(maxima - typical_low, typical_high - minima)
        is_outside = (spread > MAX_RANGE_RATIO * (typical_high - typical_low)) & (typical_high > typical_low)
        expected = f"a typical column runs from {typical_low:g} to {typical_high:g}"
    if is_outside.any():
        item = int(is_outside.argmax())
        raise InputError(
            f"The column {items[item]!r} runs from {minima[item]:g} to {maxima[item]:g}, but {expected}. Name the "
            "columns of ratings with `rating`, empty any cell that is a code for no answer, or set `scale`."
        )
    if low == high:
        raise InputError(f"Every rating is {low:g}, so no item is better than another.")
    if is_missing.any():
        np.copyto(ratings, np.nanmean(ratings, axis=1, keepdims=True), where=is_missing)
        notes.append(
            f"Empty ratings ({is_missing.sum():,} of {ratings.size:,}) are set to the mean of that person's others."
        )
    if (low, high) != (0, 1):
        notes.append(
            f"The ratings of {len(items):,} items are mapped linearly to click probabilities, {low:g} to 0 and "
            f"{high:g} to 1. Utilities do not depend on this mapping; clicks do."
        )
    ratings -= low
    ratings /= high - low
    return ratings.clip(0, 1, out=ratings)


def _describe_identification(features: Floats, weights: Floats) -> list[str]:
    """Return a note if many people have unique features, to which the optimum tailors slates that no learner finds."""
    codes = np.unique(features.view(np.dtype((np.void, features.strides[0])))[:, 0], return_inverse=True)[1]
    share = weights[(np.bincount(codes, weights)[codes] <= 1) & (weights == 1)].sum() / weights.sum()
    if share < 0.01:
        return []
    return [
        f"{share:.0%} of the people have features that nobody else has. The exact optimum serves each of them their "
        "best slate, so it overstates what a policy could achieve for new people."
    ]
