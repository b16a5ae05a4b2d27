"""A contextual market from a click log. Each combination of a group and binned features is a user type."""

from collections.abc import Sequence

import numpy as np

from fairenvs.analysis.estimation.ctr import estimate_ctr, estimate_evidence
from fairenvs.analysis.logs.click_log import ClickLog
from fairenvs.analysis.logs.features import bin_feature, encode_features, read_feature_log, stratify_rows
from fairenvs.analysis.logs.statistical_tests import require_distinct_items, require_two_items
from fairenvs.core.arrays import Ints
from fairenvs.core.errors import InputError
from fairenvs.core.labels import resolve_label
from fairenvs.core.validation import MAX_GROUPS, validate_integer
from fairenvs.markets.contextual.market import ContextualMarket, validate_contextual_size
from fairenvs.markets.items.evidence import COUNT_FIELDS, Evidence

MAX_BINS = 100
MAX_UNDERPOWERED_SHARE = 0.2  # of a group's visits, in user types whose clicks do not distinguish the items


def estimate_contextual_market(log: ClickLog, bins: int, protected: str | None, shrink: bool) -> ContextualMarket:
    """Estimate the market of a log with `feature_columns`. The arguments are those of `market_from_log`."""
    bins = validate_integer(bins, "bins", 2, MAX_BINS)
    rows, features = read_feature_log(log)
    bin_labels, binned = zip(*(bin_feature(feature, bins, rows.visits) for feature in features), strict=True)
    if not (strata := stratify_rows(rows, bin_labels)):
        raise InputError(
            f"The groups and features of {log.name} form more than {MAX_GROUPS:,} user types, the limit for a market "
            "from a log. Use fewer `feature` columns or fewer `bins`."
        )
    type_rows, representatives = strata
    groups, items, type_names = rows.groups.names, rows.items.names, type_rows.groups.names
    type_groups = rows.groups.codes[representatives].astype(np.int64)
    validate_contextual_size(len(type_names), len(groups), len(items), len(features))
    require_two_items(len(items))
    evidence, caveats, *_ = estimate_evidence(log, type_rows, shrink)
    power_notes = _check_underpowered_types(evidence, type_names, type_groups, groups)
    log.notes += power_notes
    ctr = estimate_ctr(evidence, type_names, items, log.notes)
    visits = evidence.group_visits
    matrix, names = encode_features([feature.select_rows(representatives) for feature in binned], visits, log.notes)
    for feature, labels in zip(features, bin_labels, strict=True):
        if not feature.is_categorical and any(" to " in name.removeprefix(feature.name) for name in labels.names):
            log.notes.append(f"{feature.name!r} is replaced by its mean in each of the bins {', '.join(labels.names)}.")
    return ContextualMarket(
        ctr,
        np.array(groups, object)[type_groups],
        matrix,
        visits,
        items,
        None if protected is None else resolve_label(protected, groups),
        feature_names=names,
        evidence=evidence,
        notes=[*log.table.filter_notes, *caveats, *power_notes],
    )


def _select_type(evidence: Evidence, index: int) -> Evidence:
    tables = (getattr(evidence, name) for name in COUNT_FIELDS)
    return Evidence.from_arrays(*(table[index, None] for table in tables if table is not None), shrink=evidence.shrink)


def _check_underpowered_types(
    evidence: Evidence, names: Sequence[str], type_groups: Ints, groups: Sequence[str]
) -> list[str]:
    """Apply the groups' test of distinct items to each user type, and refuse if it fails for too many visits."""
    is_underpowered = np.zeros(len(names), np.bool_)
    for index, name in enumerate(names):
        try:
            require_distinct_items(_select_type(evidence, index), [name])
        except InputError:
            is_underpowered[index] = True
    if not is_underpowered.any():
        return []
    visits = evidence.group_visits
    underpowered_visits = np.where(is_underpowered, visits, 0)
    shares = np.bincount(type_groups, underpowered_visits) / np.bincount(type_groups, visits)
    problem = (
        f"Too few clicks to distinguish the {evidence.clicks.shape[1]:,} items in {is_underpowered.sum():,} of "
        f"{len(names):,} user types, such as {names[int(underpowered_visits.argmax())]!r}. They hold "
        f"{shares.max():.1%} of the visits of the group {groups[int(shares.argmax())]!r}"
    )
    if shares.max() > MAX_UNDERPOWERED_SHARE:
        raise InputError(
            f"{problem}, and the limit is {MAX_UNDERPOWERED_SHARE:.0%}. "
            "Add rows, or use fewer `feature` columns or `bins`."
        )
    return [f"{problem}, and their utilities are mostly noise."]
