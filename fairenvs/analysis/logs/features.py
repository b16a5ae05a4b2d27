"""Feature columns: reading them, binning them into strata, and encoding them as numbers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fairenvs.analysis.logs.click_log import ClickLog, LogRows
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.validation import MAX_GROUPS, validate_market_size
from fairenvs.markets.contextual.market import MAX_FEATURE_MAGNITUDE, MAX_FEATURES, validate_contextual_size
from fairenvs.readers import cell_parsers, sql
from fairenvs.readers.categorical import Labels, find_distinct_rows, merge_spelling_variants, normalize_name
from fairenvs.readers.cell_parsers import Column, Field
from fairenvs.readers.columns import Columns
from fairenvs.readers.table import Table
from fairenvs.readers.totals import TOTAL_LABEL

MISSING = "(missing)"
_MISSING_CELLS = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")


def allow_missing_number(field: Field) -> Field:
    """Return the numeric `field`, with NaN for an empty cell and for the label of a total row."""
    text = f"coalesce({sql.trim_cell(field.column.cell)}, '')"
    is_missing = f"lower({text}) in {_MISSING_CELLS} or regexp_full_match({text}, '{TOTAL_LABEL}')"
    value = f"coalesce({field.value}, case when {is_missing} then 'nan'::double end)"
    return field._replace(value=value, check=f"(isnan({{0}}) or {field.check})")


def _create_category_field(column: Column) -> Field:
    """Return a field of labels, with an empty cell read as `MISSING`."""

    def normalize_category(text: str | None) -> str:
        name = normalize_name(text)
        return MISSING if name.lower() in _MISSING_CELLS else name

    label = cell_parsers.parse_label(column, "a feature", MAX_FEATURES)
    return label._replace(check="true", normalize=normalize_category)


def _create_text_test(number: Field) -> Field:
    """Return a field that is 1 where a cell is no number. An ambiguous one such as 1.500 is a number."""
    is_ambiguous = f"regexp_full_match({sql.trim_cell(number.column.cell)}, '{cell_parsers.AMBIGUOUS_NUMBER}')"
    return number._replace(value=f"({number.value}) is null and not {is_ambiguous}", check="true")


class Feature(NamedTuple):
    """A feature column: categories, or numbers with NaN for an empty cell."""

    name: str
    values: Any  # `Labels` or an array

    def select_rows(self, rows: Any) -> Feature:
        """Return the feature for the given row indices or mask."""
        return Feature(self.name, self.values.select_rows(rows) if self.is_categorical else self.values[rows])

    @property
    def is_categorical(self) -> bool:
        """Whether `values` is a `Labels`."""
        return isinstance(self.values, Labels)

    def compute_codes(self) -> Ints:
        """Return an integer per row that is equal where the values are."""
        return self.values.codes if self.is_categorical else np.unique(self.values, return_inverse=True)[1]


class FeatureReader:
    """The fields of some feature columns. A column is numeric if every cell is a number or empty."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self._notes = table.notes
        numbers = {
            f"feature{index}": allow_missing_number(cell_parsers.parse_number(table.add_column(name)))
            for index, name in enumerate(names)
        }
        probes = {key: _create_text_test(field) for key, field in numbers.items()}
        sums = {f"{key}_texts": f"sum({key})" for key in numbers}
        text_counts = table.aggregate_rows(probes, sums) if names else {}
        self.fields = {
            key: _create_category_field(field.column) if text_counts[f"{key}_texts"].sum() else field
            for key, field in numbers.items()
        }

    def build_features(self, columns: Columns) -> list[Feature]:
        """Return the features from the columns that were read with `fields`."""
        features = []
        for key, field in self.fields.items():
            values = merge_spelling_variants(columns[key], None, self._notes, "value") if field.limit else columns[key]
            if not field.limit and (abs(columns[key]) > MAX_FEATURE_MAGNITUDE).any():
                raise InputError(
                    f"The feature {field.column.name!r} exceeds the limit of {MAX_FEATURE_MAGNITUDE:g}. Rescale it."
                )
            features.append(Feature(field.column.name, values))
        return features


def read_feature_log(log: ClickLog) -> tuple[LogRows, list[Feature]]:
    """Read the rows of `log`, and the columns in `log.feature_columns`."""
    reader = FeatureReader(log.table, log.feature_columns)
    log.fields |= reader.fields
    columns = log.read_columns()
    return log.build_rows(columns), reader.build_features(columns)


def stratify_rows(rows: LogRows, columns: Sequence[Labels]) -> tuple[LogRows, Ints] | None:
    """Cross the groups with `columns`.

    Returns:
        `rows` with the strata as its groups, and a row of each stratum. None if there are over `MAX_GROUPS` strata.
    """
    labels = [rows.groups, *columns]
    has_visits = slice(None) if rows.visits is None else np.flatnonzero(rows.visits)
    code_columns = [column.codes[has_visits] for column in labels]
    visited_codes, representatives = find_distinct_rows(code_columns, len(code_columns[0]))
    if len(representatives) > MAX_GROUPS:
        return None
    validate_market_size(len(representatives), rows.shape[1])
    codes = np.zeros(len(rows), np.int16)  # a row without visits counts for nothing in the first stratum
    codes[has_visits] = visited_codes
    representatives = representatives if isinstance(has_visits, slice) else has_visits[representatives]
    names = tuple(", ".join(column.names[column.codes[row]] for column in labels) for row in representatives)
    return replace(rows, groups=Labels(codes, names)), representatives


def bin_feature(feature: Feature, bin_count: int, visits: Floats | None) -> tuple[Labels, Feature]:
    """Cut a numeric feature with more than `bin_count` values into bins with about equal numbers of visits.

    Returns:
        Each row's bin or value, as `name=value`, and the feature with each number replaced by the mean of its bin.
    """
    if feature.is_categorical:
        return Labels(feature.values.codes, tuple(f"{feature.name}={n}" for n in feature.values.names)), feature
    distinct, inverse = np.unique(feature.values, return_inverse=True)
    is_known, masses = ~np.isnan(distinct), np.bincount(inverse, visits).astype(np.float64)
    bins = np.arange(len(distinct))
    if is_known.sum() > bin_count:
        known_masses = masses * is_known
        midpoints = (known_masses.cumsum() - known_masses / 2) / max(known_masses.sum(), 1)
        bins = np.where(is_known, np.minimum(midpoints * bin_count, bin_count - 1).astype(np.int64), bin_count)
    _, first_indices, bins = np.unique(bins, return_index=True, return_inverse=True)
    lows, highs = distinct[first_indices], distinct[np.append(first_indices[1:], len(distinct)) - 1]
    masses += np.finfo(float).eps  # a file of counts can have values without visits
    means = np.where(lows == highs, lows, np.bincount(bins, masses * distinct) / np.bincount(bins, masses))
    names = (f"{feature.name}={_format_bin(low, high)}" for low, high in zip(lows, highs, strict=True))
    codes = bins.astype(np.int16)[inverse]
    return Labels(codes, tuple(names)), Feature(feature.name, means[codes])


def _format_bin(low: float, high: float) -> str:
    if np.isnan(low):
        return MISSING
    return f"{low:.10g} to {high:.10g}" if low < high else f"{low:.10g}"


def encode_features(features: Sequence[Feature], weights: Floats, notes: list[str]) -> tuple[Floats, list[str]]:
    """Encode features as a matrix, and append the treatment of each to `notes`.

    A categorical column is one-hot encoded, with a category for its empty cells. An empty cell of a numeric column
    becomes the column's mean, and sets an indicator. A constant is added unless a one-hot column already spans it.
    `weights` has the people or visits of each row. Returns the matrix, and the names of its columns.
    """
    width = sum(len(feature.values.names) if feature.is_categorical else 1 for feature in features)
    validate_contextual_size(len(weights), 1, 1, width)
    columns: dict[str, Any] = {} if any(f.is_categorical for f in features) else {"(constant)": np.ones(len(weights))}
    treatments = []
    for name, values in features:
        if isinstance(values, Labels):
            encoded = {f"{name}={category}": values.codes == code for code, category in enumerate(values.names)}
            treatment, remedy = f"{len(values.names):,} categories", "form their own category"
        else:
            is_missing = np.isnan(values)
            mean = np.average(values[~is_missing], weights=weights[~is_missing]) if weights[~is_missing].any() else 0
            encoded = {name: np.where(is_missing, mean, values)}
            encoded |= {f"{name}={MISSING}": is_missing} if is_missing.any() else {}
            treatment, remedy = "a number", f"are set to the mean, {mean:.4g}, and marked by an indicator feature"
        if (is_missing := encoded.get(f"{name}={MISSING}")) is not None:
            treatment += f"; its empty cells ({weights[is_missing].sum():,.10g}) {remedy}"
        columns |= encoded
        treatments.append(f"{name!r} ({treatment})")
    notes.append(f"The features are {', '.join(treatments)}.")
    return np.column_stack(list(columns.values())).astype(np.float64), list(columns)
