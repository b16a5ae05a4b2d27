"""The contextual market: user types, each with a group, a feature vector and a CTR for every item."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairenvs.core.arrays import Floats, Ints, copy_read_only
from fairenvs.core.errors import InputError
from fairenvs.core.group_values import create_default_names, get_axis_labels, select_protected_group
from fairenvs.core.labels import format_group_name
from fairenvs.core.storage import FilePath, load_json, save_json
from fairenvs.core.validation import validate_choice, validate_count, validate_float_array, validate_names
from fairenvs.markets.items.evidence import Evidence
from fairenvs.markets.items.market import StoredItemMarket
from fairenvs.markets.items.providers import MERITS, ItemMarket, ProviderLabels, parse_providers
from fairenvs.markets.items.table_encoding import decode_table, encode_table

FORMAT = 2  # format 1 lacks "providers" and "merit"
MAX_USER_TYPES = 10_000_000
MAX_GROUPS = 100
MAX_ITEMS = 10_000
MAX_FEATURES = 1_000
MAX_GROUP_ITEM_PAIRS = 100_000
MAX_TABLE_CELLS = 200_000_000  # of the CTRs and the features together
MAX_FEATURE_MAGNITUDE = 1e12
MAX_SOLVER_WORK = 3_000_000_000
_BASE_PASS_COUNT = 20  # the solver needs about this many passes over the CTR table, plus one per group


class Contexts(NamedTuple):
    """The distinct feature vectors. Context c has the user types `types[starts[c] : starts[c + 1]]`."""

    features: NDArray[np.float32]
    types: Ints
    starts: Ints


class _MarketFile(StoredItemMarket, frozen=True):
    groups: list[str]
    items: list[str]
    feature_names: list[str]
    protected: str
    types: Any  # a row per user type: the index of its group, and its weight
    features: Any
    ctr: Any


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ContextualMarket(ItemMarket):
    """A visitor of user type i arrives in proportion to `weights[i]`, and clicks item a with probability `ctr[i, a]`.

    Args:
        ctr: Click probabilities of shape `(type_count, item_count)`.
        groups: The group label of each user type. Groups are ordered by first appearance.
        features: What agents observe of each user type, of shape `(type_count, feature_count)`.
        weights: The relative frequency of each user type. Defaults to equal weights.
        items: The item names. Defaults to the column labels of `ctr`.
        protected: The group that the discrimination ratio measures. Defaults to the smallest.
        feature_names: Defaults to the column labels of `features`.
        evidence: The counts of the click log from which the market was estimated, with a row per user type.
        notes: Caveats that every output of a run repeats.
        providers: Each item's provider: a name per item, a mapping from item to name, or an integer n for the item's
            index modulo n. By default each item is its own provider.
        merit: What a provider's merit sums over its items: their mean CTRs (`"ctr"`), or their number (`"items"`).

    Attributes:
        groups: The distinct group names.
        type_groups: For each user type, its index in `groups`.
        shares: Each group's share of the visitors.
    """

    kind: ClassVar[str] = "contextual"

    ctr: Floats
    features: Floats
    weights: Floats
    type_groups: Ints
    shares: Floats
    groups: tuple[str, ...]
    items: tuple[str, ...]
    feature_names: tuple[str, ...]
    protected: str
    evidence: Evidence | None
    notes: tuple[str, ...]
    providers: tuple[str, ...] | None
    merit: str

    def __init__(
        self,
        ctr: ArrayLike,
        groups: Iterable[Any],
        features: ArrayLike,
        weights: ArrayLike | None = None,
        items: Iterable[Any] | None = None,
        protected: str | None = None,
        *,
        feature_names: Iterable[Any] | None = None,
        evidence: Evidence | None = None,
        notes: Iterable[str] = (),
        providers: ProviderLabels | None = None,
        merit: str = "ctr",
    ) -> None:
        for table in (ctr, features):  # before a conversion copies an oversized table
            shape: Any = getattr(table, "shape", ())
            if len(shape) == 2:
                validate_count(shape[0], MAX_USER_TYPES, "user types")
                validate_count(shape[0] * shape[1], MAX_TABLE_CELLS, "cells of ctr and features")
        ctr_table = validate_float_array(ctr, "ctr", 2, 0, 1)
        feature_table = validate_float_array(features, "features", 2, -MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
        type_count, item_count = ctr_table.shape
        frequencies = np.ones(type_count) if weights is None else validate_float_array(weights, "weights", 1, 0, 1e300)
        group_names, type_groups = _encode_groups(groups)
        for name, rows in ("groups", type_groups), ("features", feature_table), ("weights", frequencies):
            if len(rows) != type_count:
                raise InputError(f"ctr has {type_count:,} rows, but {name} has {len(rows):,}. Give one per user type.")
        _validate_same_index(ctr=ctr, groups=groups, features=features, weights=weights)
        validate_contextual_size(type_count, len(group_names), item_count, feature_table.shape[1])
        group_weights = np.bincount(type_groups, frequencies)
        if not group_weights.all():
            raise InputError(f"The weights of the group {group_names[group_weights.argmin()]!r} are all 0.")
        if evidence is not None and evidence.impressions.shape != ctr_table.shape:
            raise InputError(f"ctr has shape {ctr_table.shape}, but the evidence has {evidence.impressions.shape}.")
        item_names = _resolve_column_names(items, ctr, "items", "item", item_count)
        vars(self).update(
            ctr=copy_read_only(ctr_table),
            features=copy_read_only(feature_table),
            weights=copy_read_only(frequencies),
            type_groups=copy_read_only(type_groups),
            shares=copy_read_only(group_weights / group_weights.sum()),
            groups=group_names,
            items=item_names,
            feature_names=_resolve_column_names(
                feature_names, features, "feature_names", "feature", feature_table.shape[1]
            ),
            protected=select_protected_group(protected, group_names, group_weights),
            evidence=evidence,
            notes=(notes,) if isinstance(notes, str) else tuple(map(str, notes)),
            providers=parse_providers(providers, item_names),
            merit=validate_choice(merit, MERITS, "merit"),
        )

    def compute_mean_ctr(self) -> Floats:
        """Return each item's CTR, averaged over the whole population."""
        return self.weights / self.weights.sum() @ self.ctr

    @property
    def observed_features(self) -> NDArray[np.float32]:
        """A new array of the features as agents observe them: in single precision, and without negative zeros."""
        return np.add(self.features, 0, dtype=np.float32)

    @cached_property
    def contexts(self) -> Contexts:
        """The user types, partitioned by their observed features. Contexts are ordered by first appearance."""
        features = self.observed_features
        keys = features.view(np.dtype((np.void, features.strides[0])))[:, 0]
        _, first_types, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first_type_of_context = first_types[inverse]
        types = np.argsort(first_type_of_context, kind="stable")
        starts = np.flatnonzero(np.diff(first_type_of_context[types], prepend=-1, append=-1))
        return Contexts(features[types[starts[:-1]]], types, starts)

    def describe_excess_size(self) -> str:
        """Return why the best feature-only policy is too large to solve, or "" if it is not."""
        work = self.ctr.size * (len(self.groups) + _BASE_PASS_COUNT)
        if work <= MAX_SOLVER_WORK:
            return ""
        return (
            f"The best feature-only policy is too large to solve: user types × items × (groups + {_BASE_PASS_COUNT}) "
            f"is {work:,}, and the limit is {MAX_SOLVER_WORK:,}."
        )

    def sample_for_seed(self, seed: int) -> ContextualMarket:
        """Return the market of a run with this `seed`: a posterior sample if there is evidence, or else itself."""
        if self.evidence is None:
            return self
        rng, visits = np.random.default_rng([seed, *b"market"]), self.evidence.group_visits
        has_logged_weights = np.allclose(self.weights / self.weights.sum(), visits / visits.sum(), atol=0)
        return ContextualMarket(
            self.evidence.sample_ctr(rng),
            np.array(self.groups, object)[self.type_groups],
            self.features,
            rng.dirichlet(visits + 0.5) if has_logged_weights else self.weights,
            self.items,
            self.protected,
            feature_names=self.feature_names,
            notes=self.notes,
            providers=self.providers,
            merit=self.merit,
        )

    def to_dict(self, as_buffers: bool = False) -> dict[str, Any]:
        """Return the market as JSON-serializable values. `as_buffers` is as in `encode_table`."""
        return {
            "groups": list(self.groups),
            "items": list(self.items),
            "feature_names": list(self.feature_names),
            "protected": self.protected,
            "types": encode_table(np.column_stack([self.type_groups, self.weights]), as_buffers),
            "features": encode_table(self.features, as_buffers),
            "ctr": encode_table(self.ctr, as_buffers),
            "evidence": self.evidence and self.evidence.to_dict(as_buffers),
            "notes": list(self.notes),
            **self.encode_providers(),
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Create a market from the result of `to_dict`."""
        try:
            return cls._from_file(msgspec.convert(fields, _MarketFile))
        except msgspec.ValidationError as error:
            raise InputError(f"Invalid fields of a contextual market: {error}. See its to_dict().") from None

    @classmethod
    def _from_file(cls, file: _MarketFile) -> Self:
        type_groups, weights = validate_float_array(decode_table(file.types), "types", 2, low=0).T
        if not np.isin(type_groups, range(len(file.groups))).all():
            raise InputError(f"The first column of types must hold indices below {len(file.groups)}, into groups.")
        return cls(
            decode_table(file.ctr),
            np.array(file.groups, object)[type_groups.astype(np.int64)],
            decode_table(file.features),
            weights,
            file.items,
            file.protected,
            feature_names=file.feature_names,
            evidence=file.evidence.decode() if file.evidence else None,
            notes=file.notes,
            providers=file.providers,
            merit=file.merit,
        )

    def save(self, path: FilePath) -> None:
        """Write the market to the JSON file `path`."""
        save_json(path, "contextual market", FORMAT, self.to_dict(as_buffers=True))

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read the market that `save` wrote to `path`."""
        return load_json(path, "contextual market", FORMAT, cls._from_file, _MarketFile)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.ctr.flags.writeable = False  # numba would compile every kernel again for a writeable table

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, ContextualMarket) and self.to_dict() == other.to_dict())

    def __hash__(self) -> int:
        return hash((self.groups, self.items, self.features.shape))

    def __repr__(self) -> str:
        return (
            f"ContextualMarket({len(self.ctr):,} user types, {len(self.groups)} groups, {len(self.items):,} items, "
            f"{len(self.feature_names):,} features, protected={self.protected!r})"
        )


def validate_contextual_size(type_count: int, group_count: int, item_count: int, feature_count: int) -> None:
    """Raise `InputError` if a contextual market of this size exceeds a limit."""
    validate_count(type_count, MAX_USER_TYPES, "user types")
    validate_count(group_count, MAX_GROUPS, "groups of a contextual market")
    validate_count(item_count, MAX_ITEMS, "items of a contextual market")
    validate_count(feature_count, MAX_FEATURES, "features")
    validate_count(group_count * item_count, MAX_GROUP_ITEM_PAIRS, "pairs of group and item of a contextual market")
    validate_count(type_count * (item_count + feature_count), MAX_TABLE_CELLS, "cells of ctr and features")


def _encode_groups(groups: Any) -> tuple[tuple[str, ...], Ints]:
    """Return the distinct group names, and each user type's index among them."""
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise InputError(f"groups must be a list with the group label of each user type; got {groups!r}.")
    labels: Any = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    names: dict[str, int] = {}
    indices = {}
    try:
        distinct_labels = dict.fromkeys(labels)
    except TypeError:
        raise InputError("groups must be one-dimensional, with one label per user type.") from None
    for label in distinct_labels:
        if not (name := format_group_name(label)):
            raise InputError(f"groups has the missing or invalid label {label!r}. Give every user type a group.")
        indices[label] = names.setdefault(name, len(names))
    return tuple(names), np.fromiter(map(indices.__getitem__, labels), np.int64, len(labels))


def _validate_same_index(**arguments: Any) -> None:
    """Rows are matched by position, so pandas objects whose indices differ would be paired wrongly."""
    indices = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for name, index in indices[1:]:
        if not index.equals(indices[0][1]):
            raise InputError(f"{indices[0][0]} and {name} have different indices. Align their rows first.")


def _resolve_column_names(names: Any, table: Any, parameter: str, prefix: str, count: int) -> tuple[str, ...]:
    labels = get_axis_labels(getattr(table, "columns", None))
    if names is None:
        return create_default_names(prefix, count) if labels is None else validate_names(labels, parameter, count)
    resolved = validate_names(names, parameter, count)
    if labels is not None and not set(labels).isdisjoint(resolved) and tuple(labels) != resolved:
        raise InputError(f"{parameter} contradicts the column labels of its table. Reorder the columns, or omit it.")
    return resolved
