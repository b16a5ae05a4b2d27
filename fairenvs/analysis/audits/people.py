"""Reading of a file with one row per person, or per set of identical people."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fairenvs.analysis.audits.keys import Ads, KeyOptions, build_ads, create_ad_fields, exclude_groups
from fairenvs.analysis.rate_intervals import INTEGER_TOLERANCE, WeightKind, has_fractions, select_weight_column
from fairenvs.core.arrays import Floats, divide_or_nan
from fairenvs.core.errors import InputError
from fairenvs.readers import cell_parsers, sql
from fairenvs.readers.categorical import Labels
from fairenvs.readers.columns import Columns, list_names
from fairenvs.readers.expressions import parse_decision, parse_expression
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Grouping, list_group_columns
from fairenvs.readers.options import FileOptions
from fairenvs.readers.table import Fields, Table

MAX_ADS = 10_000
MAX_INFERRED_GROUPS = 50
MAX_PROBABILITY_ERROR = 0.03


@dataclass(frozen=True, kw_only=True)
class PeopleOptions:
    """The options of `audit` that apply only with `shown`."""

    score: str | None
    click: str | None
    clicks_for_all: bool
    weight: str | None
    survey_weight: str | None
    group_probability: Iterable[str] | None
    id: str | None
    reference: str | None


class Rows(NamedTuple):
    """Columns of equal length. Those that the file lacks are None."""

    membership: Any  # group codes, or probabilities of shape (row_count, group_count)
    weights: Floats
    variance_weights: Floats  # the factor of a row's squared terms: a head count, or a squared survey weight
    shown: Floats
    clicks: Floats | None
    scores: Floats | None
    ids: Any

    def select_rows(self, indices: Any) -> Rows:
        """Return the rows at `indices`."""
        return Rows(*(None if column is None else column[indices] for column in self))  # type: ignore[arg-type]


@dataclass(frozen=True)
class People:
    """A validated file of people."""

    file: str
    groups: tuple[str, ...]
    rows: Rows
    ads: Ads
    has_outcomes: bool  # `rows.clicks` is known for those who were not selected too
    weight_kind: WeightKind | None
    filtered_row_count: int  # rows that `where` left out
    notes: list[str]


def read_people(
    file: Source, shown: str, options: PeopleOptions, keys: KeyOptions, file_options: FileOptions
) -> People:
    """Read and validate the people. `shown` is the column or the comparison that holds the decision."""
    group, score, clicks_for_all, id = keys.group, options.score, options.clicks_for_all, options.id
    click = None if options.click is None else parse_expression(options.click)
    weight = select_weight_column(options.weight, options.survey_weight)
    ad_columns, probability_columns = keys.ad, list_names(options.group_probability)
    if (group is None) == (not probability_columns):
        raise InputError("Give either `group`, or `group_probability` with one column for each group.")
    if group is None and (keys.cut or keys.exclude_group):
        raise InputError("`cut` and `exclude_group` apply to `group`, not to `group_probability`.")
    if clicks_for_all and click is None:
        raise InputError("`clicks_for_all` needs `click`, the column that holds every person's outcome.")
    decision = parse_expression(shown)
    group_columns = probability_columns if group is None else list_group_columns(group)
    weight_name = None if weight is None else weight.name
    table = Table(file, [*ad_columns, *group_columns, decision, score, click, weight_name, id], file_options)
    grouping = None
    if group is not None:
        grouping = Grouping(table, group, keys.cut, [*keys.exclude_group, *list_names(options.reference)])
    fields = create_ad_fields(table, ad_columns, MAX_ADS)
    fields |= grouping.fields if grouping else _create_probability_fields(table, probability_columns)
    fields["shown"] = parse_decision(table, decision)
    if weight is not None:
        fields["weight"] = cell_parsers.parse_weight(table[weight.name])
    if click is not None:
        clicked = parse_decision(table, click)
        fields["click"] = clicked if clicks_for_all else _require_impression(clicked, fields["shown"])
    if score is not None and clicks_for_all:
        table.notes.append("The rates are computed from the observed outcomes in `click`, so `score` is not used.")
    elif score is not None:
        fields["score"] = cell_parsers.parse_probability(table[score])
    elif click is not None and not clicks_for_all:
        table.notes.append("`click` is known only for those selected, so the other three rates need `score`.")
    if id is not None:
        fields["person"] = _create_id_field(table[id])

    is_survey = weight is not None and weight.is_survey
    if grouping and id is None:
        columns, is_fractional = _aggregate_rows(table, fields, grouping, is_survey)
    else:
        columns = table.read_rows(fields, {"person": "ubigint"})
        is_fractional = weight is not None and has_fractions(columns["weight"])
        if is_survey or is_fractional:
            columns["variance_weight"] = columns["weight"] ** 2
    weights: Floats = columns.get("weight", np.ones(len(columns["shown"])))
    variance_weights: Floats = columns.get("variance_weight", weights)
    ads = build_ads(columns, ad_columns, len(weights), MAX_ADS, table.notes)
    is_included = (weights > 0) | (variance_weights > 0)
    if grouping:
        all_groups, unit = grouping.build_labels(columns, weights), "people" if id is None else "rows"
        (membership, names), _ = exclude_groups(all_groups, keys.exclude_group, weights, unit, table.notes)
        is_included &= membership >= 0
    else:
        probabilities = np.column_stack([columns.pop(f"probability{i}") for i in range(len(probability_columns))])
        membership, names = probabilities / probabilities.sum(axis=1, keepdims=True), tuple(probability_columns)
    if len(names) < 2:
        raise InputError(f"An audit compares two or more groups; {table.name} has {list(names)}.")
    if not is_included.any():
        raise InputError(f"{table.name} has no people: every weight is 0.")
    rows = Rows(
        membership,
        weights,
        variance_weights,
        columns["shown"],
        columns.get("click"),
        columns.get("score"),
        columns.get("person"),
    )
    if not is_included.all():
        rows, ads = rows.select_rows(is_included), ads._replace(codes=ads.codes[is_included])
    if rows.shown.all():
        table.notes.append("Everyone here was selected, so no gap can appear. Add those who could have been.")
    elif not rows.shown.any():
        table.notes.append(f"Nobody here was selected, so no gap can appear. Check `shown={shown!r}`.")
    weight_kind = None if weight is None else weight.resolve_kind(is_fractional, table.notes)
    return People(table.name, names, rows, ads, clicks_for_all, weight_kind, table.filtered_row_count, table.notes)


def _aggregate_rows(table: Table, fields: Fields, grouping: Grouping, is_survey: bool) -> tuple[Columns, bool]:
    """Return a few weighted rows with the rates and variances of the file, and whether any weight is fractional."""
    factors, sums = {"weight": "1"}, {}
    if "weight" in fields:
        factors = {"weight": "weight", "variance_weight": "weight * weight"}
        sums["fraction_count"] = f"count_if(abs(weight - round(weight)) > {INTEGER_TOLERANCE} * weight)"
    for name, factor in factors.items():
        sums[f"{name}_sum"] = f"sum({factor})"
        if "score" in fields:
            sums[f"{name}_score_sum"] = f"sum({factor} * score)"
            sums[f"{name}_square_sum"] = f"sum({factor} * score * score)"
    flags = [name for name in ("shown", "click") if name in fields and not fields[name].is_categorical]
    columns = table.aggregate_rows(fields, sums, grouping.keys | {name: name for name in flags})
    totals = {name: columns.pop(name) for name in sums}
    is_fractional = "weight" in fields and bool(totals["fraction_count"].any())
    weight_names = ["weight", "variance_weight"] if is_survey or is_fractional else ["weight"]
    if "score" not in fields:
        return columns | {name: totals[f"{name}_sum"] for name in weight_names}, is_fractional

    # Rates and their variances depend on only two moments of the scores, which two rows at mean ± deviation reproduce.
    # Each kind of weight has its own moments, so it gets its own pair of rows, in which the other kind is 0.
    scores, weights = [], np.zeros((len(weight_names), 2 * len(weight_names), len(columns["shown"])))
    for index, name in enumerate(weight_names):
        sizes = totals[f"{name}_sum"]
        mean = np.nan_to_num(divide_or_nan(totals[f"{name}_score_sum"], sizes))
        mean_square = np.nan_to_num(divide_or_nan(totals[f"{name}_square_sum"], sizes))
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
        scores += [mean - deviation, mean + deviation]
        weights[index, 2 * index : 2 * index + 2] = sizes / 2
    indices = np.tile(np.arange(len(columns["shown"])), len(scores))
    repeated: Columns = {
        name: values.select_rows(indices) if isinstance(values, Labels) else values[indices]
        for name, values in columns.items()
    }
    repeated |= {name: values.ravel() for name, values in zip(weight_names, weights, strict=True)}
    return repeated | {"score": np.concatenate(scores)}, is_fractional


def _create_probability_fields(table: Table, names: list[str]) -> dict[str, cell_parsers.Field]:
    if not 2 <= len(names) <= MAX_INFERRED_GROUPS:
        raise InputError(
            f"`group_probability` takes one column for each of 2 to {MAX_INFERRED_GROUPS} groups; got {names}."
        )
    fields = {
        f"probability{index}": cell_parsers.parse_probability(table[name])._replace(role="amount")
        for index, name in enumerate(names)
    }
    tolerance = min(0.005 * len(names), MAX_PROBABILITY_ERROR)  # each probability may be rounded to two decimals
    last_key, last = list(fields.items())[-1]
    fields[last_key] = last._replace(
        check=f"{last.check} and abs({' + '.join(fields)} - 1) <= {tolerance + 1e-9}",
        expected=f"{last.expected} with which the row's group probabilities sum to 1",
        remedy="Check that `group_probability` lists the column of every group.",
    )
    return fields


def _create_id_field(column: cell_parsers.Column) -> cell_parsers.Field:
    """Return a 64-bit hash of the id, so that its text need not be held in memory."""
    label = cell_parsers.parse_label(column, "a person", 0)
    value = f"case when {label.check.format(label.value)} then hash({label.value}) end"
    return cell_parsers.Field(column, value, "the id of a person")


def _require_impression(click: cell_parsers.Field, shown: cell_parsers.Field) -> cell_parsers.Field:
    """Return `click`, restricted to 0 or an empty cell for a person who was not selected."""
    is_empty = sql.build_blank_test(click.column.cell)
    remedy = "If the column is every person's outcome, selected or not, add `clicks_for_all=True`."
    return click._replace(
        is_categorical=shown.is_categorical,  # its SQL needs the cell of `shown`
        value=f"coalesce({click.value}, case when {shown.value} = 0 and {is_empty} then 0 end)",
        check="{0} <= shown",
        expected=f"{click.expected}, and no positive outcome where the person was not selected",
        remedy=f"{click.remedy} {remedy}",
        hints=(("", click.remedy), (r"(?i)1|1[.,]0|true|yes|t|y", remedy), *click.hints),
    )
