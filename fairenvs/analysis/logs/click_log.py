"""Reading a click log: the group, the item, the candidates and the click of each visit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairenvs.analysis.logs.candidate_sets import CandidateSets, parse_candidate_sets
from fairenvs.analysis.logs.time_columns import TimeColumns, detect_time_columns
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.validation import MAX_ITEMS, validate_bool, validate_market_size
from fairenvs.readers import cell_parsers, r6a
from fairenvs.readers.categorical import Labels, find_spelling_variants, merge_spelling_variants, normalize_cell
from fairenvs.readers.columns import Columns, Names, list_names
from fairenvs.readers.expressions import Expression, parse_decision, parse_expression
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Cut, Group, Grouping, list_group_columns
from fairenvs.readers.options import FileOptions
from fairenvs.readers.table import Table

CHUNK_ROWS = 1 << 16
MAX_PERIODS = 2048
MAX_CANDIDATE_SETS = 2_000_000
MAX_REWARD = 1e15  # in absolute value, so that sums of squares stay finite under the largest weights


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """The columns of a click log, and what the user declares about its logging policy. See `market_from_log`."""

    group: Group
    item: str
    click: str | None = None
    reward: str | None = None
    propensity: str | None = None
    visits: str | None = None
    offered: str | None = None
    provider: str | None = None
    time: Names = None
    feature: Names = None
    cut: Cut = None
    randomized: bool = False
    assume_unconfounded: bool = False

    def __post_init__(self) -> None:
        validate_bool(self.assume_unconfounded, "assume_unconfounded")
        if validate_bool(self.randomized, "randomized") and self.propensity is not None:
            raise InputError("Pass `propensity`, or `randomized` to take the propensities from the counts; not both.")
        if self.click is None and self.reward is None:
            raise InputError("The log needs an outcome: pass `click` or, to evaluate policies, `reward`.")
        if self.reward is not None and self.visits is not None:
            raise InputError(
                "`reward` needs a row per visit, because totals do not determine its variance. Omit `visits`."
            )


@dataclass(frozen=True)
class LogRows:
    """The rows of a click log, in file order. A row is one visit, or `visits` of them in a file of counts.

    In a log that has only `rewards`, `clicks` marks the higher ones.
    """

    groups: Labels
    items: Labels
    candidate_sets: CandidateSets
    set_codes: Any  # each row's index into `candidate_sets`
    clicks: Any
    visits: Floats | None = None
    propensities: Floats | None = None
    rewards: Floats | None = None

    def __len__(self) -> int:
        return len(self.clicks)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of groups and the number of items."""
        return len(self.groups.names), len(self.items.names)

    def list_binary_outcomes(self) -> list[Any]:
        """Return the clicks and, if there are rewards, a mask of the higher ones."""
        return [self.clicks] if self.rewards is None else [self.clicks, _mark_high_rewards(self.rewards)]

    def iterate_chunks(self) -> Iterator[slice]:
        """Yield slices of the rows that are small enough for temporaries to stay in the CPU cache."""
        return (slice(start, start + CHUNK_ROWS) for start in range(0, len(self), CHUNK_ROWS))

    def compute_cells(self, chunk: slice) -> Ints:
        """Return the flat index of each row of `chunk` into a table of `shape`."""
        return self.groups.codes[chunk].astype(np.int64) * len(self.items.names) + self.items.codes[chunk]

    def get_visits(self, chunk: slice) -> Any:
        """Return the visits of each row of `chunk`, as a scalar if all are 1."""
        return 1.0 if self.visits is None else self.visits[chunk]


class ClickLog:
    """An opened click log. The group `protected` is never taken for a total.

    Attributes:
        fields: The fields that `read_columns` reads. To read a further column, add a field on `table.add_column(name)`.
        notes: The caveats for the user, to which each step of an analysis appends.
        feature_columns: The columns of `feature`, which `features.read_feature_log` reads.
        time_columns: The columns that give the time, named by `time` or detected from the header.
    """

    def __init__(
        self, log: Source, options: LogOptions, file_options: FileOptions, protected: str | None = None
    ) -> None:
        self.options = options
        item, propensity, visits, offered = options.item, options.propensity, options.visits, options.offered
        click = None if options.click is None else parse_expression(options.click)
        time_columns, self.feature_columns = list_names(options.time), list_names(options.feature)
        columns = [*list_group_columns(options.group), item, propensity, visits, offered, options.reward]
        columns += [options.provider, *self.feature_columns]
        used_columns, self._has_explicit_time = [str(name) for name in columns if name is not None], bool(time_columns)
        if click is not None:
            used_columns.append(click.column)
        self.table = table = Table(log, [*columns, click, *time_columns], file_options)
        self.name, self.notes = table.name, table.notes
        self.grouping = Grouping(table, options.group, options.cut, list_names(protected))
        self.fields = self.grouping.fields | {"item": cell_parsers.parse_label(table[item], "an item", MAX_ITEMS)}
        if visits is not None:
            self.fields["visits"] = cell_parsers.parse_count(table[visits])
        if click is not None:
            self._add_click_field(click)
        if options.reward is not None:
            self.fields["reward"] = cell_parsers.parse_reward(table[options.reward], MAX_REWARD)
        if propensity is not None:
            self.fields["propensity"] = cell_parsers.parse_probability(table[propensity], above_zero=True)
        if offered is None and table.header == r6a.COLUMNS:
            offered = "offered"
        if offered is not None:
            field = cell_parsers.parse_label(table.add_column(offered), "the items offered", MAX_CANDIDATE_SETS)
            self.fields["offered"] = field._replace(normalize=normalize_cell)  # here "1,0" is two items
        self.time_columns = time_columns or detect_time_columns(table.header, used_columns)
        self._times = TimeColumns(table, self.time_columns, MAX_PERIODS)

    def read_columns(self) -> Columns:
        """Read `fields` for every selected row."""
        types = dict.fromkeys(self.grouping.keys, "smallint")
        if "visits" not in self.fields:
            types["click"] = "tinyint"
        return self.table.read_rows(self.fields, types)

    def build_rows(self, columns: Columns) -> LogRows:
        """Validate and encode the result of `read_columns`."""
        visits = columns.get("visits")
        groups, items = self.grouping.build_labels(columns, visits), columns["item"]
        for variants in find_spelling_variants(items.names)[:3]:
            self.notes.append(
                f"{' and '.join(map(repr, variants))} differ only in case or spelling, but count as separate items."
            )
        sets, set_codes = CandidateSets.from_item_count(len(items.names)), np.broadcast_to(np.int8(0), len(items.codes))
        if "offered" in columns:
            (items, sets), set_codes = parse_candidate_sets(items, columns["offered"]), columns["offered"].codes
        if visits is not None:
            groups = self._drop_empty_groups(groups, visits)
        validate_market_size(len(groups.names), len(items.names))
        if "click" in columns:
            clicks = columns["click"]
        elif "outcome" in columns:
            clicks = columns["outcome"] * visits
        else:
            clicks = _mark_high_rewards(columns["reward"])
        return LogRows(groups, items, sets, set_codes, clicks, visits, columns.get("propensity"), columns.get("reward"))

    def read_providers(self, items: Sequence[str]) -> list[str] | None:
        """Read the provider of each of `items` from the column `provider`, or return None if there is none."""
        if self.options.provider is None:
            return None
        field = cell_parsers.parse_label(self.table[self.options.provider], "a provider", MAX_ITEMS)
        pairs = self.table.aggregate_rows({"item": self.fields["item"], "provider": field}, {"row_count": "count(*)"})
        item_labels = pairs["item"]
        provider_labels = merge_spelling_variants(pairs["provider"], pairs["row_count"], self.notes, "provider")
        providers: dict[str, str] = {}
        for item_code, code in np.unique(np.column_stack([item_labels.codes, provider_labels.codes]), axis=0).tolist():
            item, provider = item_labels.names[item_code], provider_labels.names[code]
            if providers.setdefault(item, provider) != provider:
                raise InputError(
                    f"The item {item!r} has the providers {providers[item]!r} and {provider!r} in the column "
                    f"{self.options.provider!r}. Each item must have one provider."
                )
        for item in items:
            if item not in providers:
                raise InputError(f"The item {item!r} is offered but never shown, so no row names its provider.")
        return [providers[item] for item in items]

    def read_times(self) -> Floats | None:
        """Read a sortable time for each row of `read_columns`, or return None if no time column varies."""
        times = self._times.read_times()
        if times is None and self._has_explicit_time:
            raise InputError(f"The `time` column {self.time_columns[0]!r} has the same value in every row.")
        return times

    def is_head_in_time_order(self) -> bool:
        """Return whether the first rows are sorted by a detected time column, so that it need not be read in full."""
        return bool(self.time_columns) and not self._has_explicit_time and self._times.is_head_sorted()

    def _add_click_field(self, click: Expression) -> None:
        """Add the field "click" or, for a comparison in a file of counts, the 0/1 field "outcome"."""
        table, has_counts = self.table, "visits" in self.fields
        if click.operator and not table.has_column(click.text):
            self.fields["outcome" if has_counts else "click"] = parse_decision(table, click)
            if has_counts:
                self.notes.append(f"Every visit of a row that has {click.text} counts as a click.")
        elif has_counts:
            self.fields["click"] = cell_parsers.parse_count(table[click.text], "visits")
        else:
            field = parse_decision(table, click)
            remedy = f"Give a comparison such as '{click.text}>0'"
            hints = (r"\d+", f"{remedy} or, for a file of counts, `visits`."), (r"[-+.,\d]+", f"{remedy}.")
            self.fields["click"] = field._replace(hints=(*hints, *field.hints))

    def _drop_empty_groups(self, groups: Labels, visits: Floats) -> Labels:
        """Drop the groups without visits. Their rows are assigned to the first group, where they count for nothing."""
        has_visits = groups.sum_by_name(visits) > 0
        if not has_visits.any():
            raise InputError(f"{self.name} has no visits: every count is 0.")
        return groups.select_names(has_visits, missing_code=0)


def _mark_high_rewards(rewards: Floats) -> Any:
    """Return 1 for each reward above the median, or at it if none is above, and 0 for the others."""
    median = np.median(rewards)
    return (rewards > median if rewards.max() > median else rewards == median).astype(np.int8)
