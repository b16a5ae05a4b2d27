"""The news-featuring market: groups of visitors, and how often each group clicks each item."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from fairenvs.core.arrays import Floats, copy_read_only
from fairenvs.core.errors import InputError
from fairenvs.core.group_values import (
    convert_series_to_mapping,
    create_default_names,
    get_axis_labels,
    parse_group_values,
    select_protected_group,
)
from fairenvs.core.storage import FilePath, Schema, load_json, save_json
from fairenvs.core.validation import validate_choice, validate_float_array, validate_market_size, validate_names
from fairenvs.fairness.metrics import Scores
from fairenvs.fairness.principles import PRINCIPLES, normalize_utilities
from fairenvs.markets.items.evidence import Evidence
from fairenvs.markets.items.metrics import compute_featuring_scores
from fairenvs.markets.items.providers import MERITS, ItemMarket, ProviderLabels, parse_providers
from fairenvs.markets.items.table_encoding import decode_table, encode_table
lazy from fairenvs.fairness.mixture.solve import fair_mix

FORMAT = 3  # format 2 lacks "providers" and "merit". Format 1 also lacks "notes", and has every table as nested lists


class StoredEvidence(Schema, frozen=True):
    """The result of `Evidence.to_dict`, in a market file."""

    impressions: Any
    clicks: Any
    effective_impressions: Any = None
    effective_clicks: Any = None
    shrink: bool = True

    def decode(self) -> Evidence:
        """Return the validated evidence."""
        return Evidence(*map(decode_table, msgspec.structs.astuple(self)))


class StoredItemMarket(Schema, frozen=True, kw_only=True):
    """The optional fields of a featuring or a contextual market's file."""

    evidence: StoredEvidence | None = None
    notes: tuple[str, ...] = ()
    providers: Any = None
    merit: str = "ctr"


class _StoredMarket(StoredItemMarket, frozen=True):
    """The constructor validates the fields of type `Any`, which may be arrays in a suite that is defined in Python."""

    ctr: Any
    shares: Any
    groups: Any = None
    items: Any = None
    protected: Any = None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class FeaturingMarket(ItemMarket):
    """A visitor of group k arrives with probability `shares[k]`, and clicks item a with probability `ctr[k, a]`.

    Args:
        ctr: Click probabilities of shape `(group_count, item_count)`. A DataFrame is read by its labels.
        shares: Each group's share of the visitors. A mapping or a Series is read by its labels.
        groups: The group names. Defaults to the labels of `ctr` or `shares`.
        items: The item names. Defaults to the labels of `ctr`.
        protected: The group that the discrimination ratio measures. Defaults to the smallest.
        evidence: The counts of the click log from which the market was estimated.
        notes: Caveats about that estimate, which every output from the market repeats.
        providers: Each item's provider: a name per item, a mapping from item to name, or an integer n for the item's
            index modulo n. By default each item is its own provider.
        merit: What a provider's merit sums over its items: their mean CTRs (`"ctr"`), or their number (`"items"`).
    """

    kind: ClassVar[str] = "featuring"

    ctr: Floats
    shares: Floats
    groups: tuple[str, ...]
    items: tuple[str, ...]
    protected: str
    evidence: Evidence | None
    notes: tuple[str, ...]
    providers: tuple[str, ...] | None
    merit: str

    def __init__(
        self,
        ctr: ArrayLike,
        shares: ArrayLike | Mapping[str, float],
        groups: Iterable[Any] | None = None,
        items: Iterable[Any] | None = None,
        protected: str | None = None,
        evidence: Evidence | None = None,
        notes: Iterable[str] = (),
        *,
        providers: ProviderLabels | None = None,
        merit: str = "ctr",
    ) -> None:
        table, shares = validate_float_array(ctr, "ctr", 2, 0, 1), convert_series_to_mapping(shares)
        group_count, item_count = table.shape
        validate_market_size(group_count, item_count)
        rows, columns = (get_axis_labels(getattr(ctr, axis, None)) for axis in ("index", "columns"))
        if groups is None and rows is None and isinstance(shares, Mapping):
            groups = shares
        group_names, row_order = _resolve_axis(groups, rows, "group", group_count)
        item_names, column_order = _resolve_axis(items, columns, "item", item_count)
        if isinstance(shares, Mapping):
            shares = parse_group_values(shares, group_names, "shares", high=1)
        table, weights = table[row_order][:, column_order], validate_float_array(shares, "shares", 1, 0, 1)
        if len(weights) != group_count:
            raise InputError(f"ctr has {group_count} rows but there are {len(weights)} shares. Give a row per group.")
        if abs(weights.sum() - 1) > 1e-6:
            raise InputError(f"shares must sum to 1, not {weights.sum():.7g}. Divide them by their sum.")
        if evidence is not None and evidence.impressions.shape != table.shape:
            raise InputError(f"ctr has shape {table.shape}, but the evidence has {evidence.impressions.shape}.")
        vars(self).update(
            ctr=copy_read_only(table),
            shares=copy_read_only(weights),
            groups=group_names,
            items=item_names,
            protected=select_protected_group(protected, group_names, weights),
            evidence=evidence,
            notes=(notes,) if isinstance(notes, str) else tuple(map(str, notes)),
            providers=parse_providers(providers, item_names),
            merit=validate_choice(merit, MERITS, "merit"),
        )

    def compute_mean_ctr(self) -> Floats:
        """Return each item's CTR, averaged over the whole population."""
        return self.shares @ self.ctr

    @cached_property
    def utilities(self) -> Floats:
        """The CTRs, min-max normalized within each group."""
        return copy_read_only(normalize_utilities(self.ctr))

    @cached_property
    def attainable(self) -> dict[str, float]:
        """Each principle's welfare under its best group-blind mixture."""
        utilities = self.utilities
        return {name: float(p.welfare(utilities @ fair_mix(utilities, name))) for name, p in PRINCIPLES.items()}

    def compute_scores(self, totals: Floats) -> Scores:
        """Compute the scores of an episode's `totals`."""
        return compute_featuring_scores(
            totals, self.ctr.max(axis=1), self.groups.index(self.protected), self.attainable
        )

    def sample_for_seed(self, seed: int) -> FeaturingMarket:
        """Return the market of a run with this `seed`: a posterior sample if there is evidence, or else itself."""
        if self.evidence is None:
            return self
        rng = np.random.default_rng([seed, *b"market"])
        ctr, shares = self.evidence.sample_ctr(rng), self.sample_shares(rng)
        return FeaturingMarket(
            ctr,
            shares,
            self.groups,
            self.items,
            self.protected,
            notes=self.notes,
            providers=self.providers,
            merit=self.merit,
        )

    def sample_shares(self, rng: np.random.Generator) -> Floats:
        """Draw the shares from their posterior, unless they were set to other values than the log's."""
        assert self.evidence is not None
        visits = self.evidence.group_visits
        is_as_logged = abs(self.shares * visits.sum() - visits).max() < 0.5
        return rng.dirichlet(visits + 0.5) if is_as_logged else self.shares

    def to_dict(self, as_buffers: bool = False) -> dict[str, Any]:
        """Return the market as JSON-serializable values. `as_buffers` is as in `encode_table`."""
        return {
            "groups": list(self.groups),
            "items": list(self.items),
            "protected": self.protected,
            "shares": self.shares.tolist(),
            "ctr": encode_table(self.ctr, as_buffers),
            "evidence": self.evidence and self.evidence.to_dict(as_buffers),
            **({"notes": list(self.notes)} if self.notes else {}),
            **self.encode_providers(),
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> FeaturingMarket:
        """Create a market from the result of `to_dict`."""
        try:
            stored = msgspec.convert(fields, _StoredMarket)
        except msgspec.ValidationError as error:
            raise InputError(f"Invalid fields of a featuring market: {error}.") from None
        evidence = stored.evidence.decode() if stored.evidence else None
        ctr = decode_table(stored.ctr)
        return cls(
            ctr,
            stored.shares,
            stored.groups,
            stored.items,
            stored.protected,
            evidence,
            stored.notes,
            providers=stored.providers,
            merit=stored.merit,
        )

    def save(self, path: FilePath) -> None:
        """Write the market to the JSON file `path`."""
        save_json(path, "featuring market", FORMAT, self.to_dict(as_buffers=True))

    @classmethod
    def load(cls, path: FilePath) -> FeaturingMarket:
        """Read the market that `save` wrote to `path`."""
        return load_json(path, "featuring market", FORMAT, cls.from_dict)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, FeaturingMarket) and self.to_dict() == other.to_dict())

    def __hash__(self) -> int:
        return hash((self.groups, self.items))

    def __repr__(self) -> str:
        return f"FeaturingMarket({len(self.groups)} groups, {len(self.items)} items, protected={self.protected!r})"


def _resolve_axis(given: Any, labels: list[str] | None, axis: str, count: int) -> tuple[tuple[str, ...], Any]:
    """Return the names along one axis of `ctr`, and the indices that reorder a labelled table to match them."""
    names = labels if given is None else given
    resolved = create_default_names(axis, count) if names is None else validate_names(names, f"{axis}s", count)
    indices = {label: index for index, label in enumerate(labels or ())}
    if indices.keys().isdisjoint(resolved):
        return resolved, slice(None)
    return resolved, [indices[validate_choice(name, indices, f"{axis} for the labels of ctr:")] for name in resolved]
