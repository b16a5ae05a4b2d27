"""Fixed policies that depend on a visitor's features or group, and their off-policy moments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy.spatial import KDTree

from fairenvs.analysis.evaluation.cross_fitting import FOLDS, list_training_folds
from fairenvs.analysis.evaluation.estimators import VARIABLE_COUNT, Moments
from fairenvs.analysis.logs.click_log import CHUNK_ROWS, LogRows
from fairenvs.analysis.logs.visit_counts import count_visits
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.labels import format_group_name
from fairenvs.core.references import load_reference, parse_reference
from fairenvs.core.validation import validate_choice, validate_float_array
from fairenvs.markets.contextual.optimum import FeaturePolicy

_MAX_BLOCK_CELLS = 1 << 21
_SUM_TOLERANCE = 1e-3

# From row indices into the log to the policy's probability of each item.
type RowPolicy = Callable[[Any], Floats]


def parse_fixed_policies(policies: Any) -> dict[str, Any]:
    """Return by label the functions and `FeaturePolicy` objects in `policies`: one, a list or a mapping."""
    if not isinstance(policies, Mapping):
        entries = policies if isinstance(policies, list | tuple) else [policies]
        policies = {p if isinstance(p, str) else getattr(p, "__name__", "policy"): p for p in entries}
        if len(policies) < len(entries):
            raise InputError("Two entries of `policy` have the same label. Pass a mapping from labels to policies.")
    loaded = {
        str(label): load_reference(parse_reference(policy, description="policy"), f"the policy {label!r}")
        for label, policy in policies.items()
    }
    for label, policy in loaded.items():
        if not (callable(policy) or isinstance(policy, FeaturePolicy)):
            raise InputError(f"The policy {label!r} must be a function or a FeaturePolicy; got {policy!r:.60}.")
    return loaded


def convert_choices(choices: Any, visitor_count: int, items: Sequence[str]) -> Floats:
    """Convert what a policy function returned to a row of probabilities over `items` for each visitor."""
    indices = {item: index for index, item in enumerate(items)}

    def find_item(name: Any) -> int:
        return indices[validate_choice(format_group_name(name), indices, "item from the policy: the log never shows")]

    if np.ndim(choices) not in (1, 2) or len(choices) != visitor_count:
        raise InputError(
            f"A policy must return an item or a row of probabilities for each of the {visitor_count:,} visitors that "
            f"it is given; got shape {np.shape(choices)}."
        )
    probabilities = np.zeros((visitor_count, len(items)))
    if np.ndim(choices) == 1:
        codes, names = pd.factorize(pd.Series(choices), use_na_sentinel=False)
        probabilities[np.arange(visitor_count), np.array([find_item(name) for name in names])[codes]] = 1
        return probabilities
    if not isinstance(choices, pd.DataFrame):  # the function does not know the order of the log's items
        raise InputError("A policy must return probabilities as a DataFrame whose columns are the item names.")
    table = validate_float_array(choices, "The policy's probabilities", 2, 0, 1)
    for name, column in zip(choices.columns, table.T, strict=True):
        if column.any():
            probabilities[:, find_item(name)] += column
    sums = probabilities.sum(axis=1, keepdims=True)
    if (errors := abs(sums - 1)).max() > _SUM_TOLERANCE:
        raise InputError(
            f"A policy's probabilities must sum to 1 for each visitor; got {sums.flat[errors.argmax()]:g}."
        )
    return probabilities / sums


def create_nearest_context_lookup(
    policy: FeaturePolicy, feature_names: Sequence[str], items: Sequence[str]
) -> Callable[[Any], Floats]:
    """Return a function from encoded features to the probabilities of the nearest feature vector of `policy`."""
    if len(policy.position_weights) > 1:
        raise InputError(
            f"A log shows one item per visit, but the policy has {len(policy.position_weights)} positions."
        )
    known_names, contexts = policy.market.feature_names, policy.features.astype(np.float64)
    log_columns = {name.partition("=")[0] for name in feature_names} | {"(constant)"}
    if absent := [name for name in known_names if name.partition("=")[0] not in log_columns]:
        raise InputError(f"The policy uses the feature {absent[0]!r}. Pass its column as `feature`.")
    selection = np.array([[own == known for known in known_names] for own in feature_names], np.float64)
    scale = 1 / np.where((ranges := np.ptp(contexts, axis=0)) > 0, ranges, np.inf)
    tree = KDTree(contexts * scale)
    table = convert_choices(pd.DataFrame(policy.probabilities[:, 0], columns=policy.market.items), len(contexts), items)
    return lambda features: table[tree.query(features @ selection * scale)[1]]


class RowMoments(NamedTuple):
    """A log, prepared for the moments of policies whose probabilities differ by row.

    The CTR model of the doubly robust estimator is by group and item, and is cross-fitted as in `CrossFitting`.
    """

    rows: LogRows
    propensities: Floats | None
    folds: Any  # of each row
    models: Floats  # (FOLDS, group_count, item_count)
    is_unseen: Any  # (group_count, item_count)

    @classmethod
    def from_rows(cls, rows: LogRows, propensities: Floats | None) -> RowMoments:
        """Assign the rows to folds, and fit the CTR model of each fold."""
        folds, models = np.random.default_rng(0).integers(FOLDS, size=len(rows), dtype=np.int8), []
        is_unseen = np.ones(rows.shape, np.bool_)
        for fold in range(FOLDS):
            is_training = np.isin(folds, list_training_folds(fold))
            visits = np.where(is_training, rows.get_visits(slice(None)), 0.0)
            training_rows = replace(rows, visits=visits, clicks=rows.clicks * is_training)
            evidence = count_visits(training_rows, propensities).build_evidence()
            models.append(evidence.estimate_ctr())
            is_unseen &= evidence.impressions == 0
        return cls(rows, propensities, folds, np.array(models), is_unseen)

    def compute_moments(self, policy: RowPolicy) -> Moments:
        """Return the moments of `policy`, renormalized over each visit's candidates, or uniform if it has none."""
        rows, (group_count, item_count) = self.rows, self.rows.shape
        grams, unseen_visits = np.zeros((group_count, 2, VARIABLE_COUNT, VARIABLE_COUNT)), np.zeros(group_count)
        block_size = min(max(_MAX_BLOCK_CELLS // item_count, 1), CHUNK_ROWS)
        for block in (slice(start, start + block_size) for start in range(0, len(rows), block_size)):
            groups, items = rows.groups.codes[block], rows.items.codes[block]
            probabilities = self._restrict_to_candidates(policy(block), block)
            model, row_indices = self.models[self.folds[block], groups], np.arange(len(groups))
            weights = probabilities[row_indices, items]
            if self.propensities is None:
                weights *= rows.candidate_sets.sizes[rows.set_codes[block]]
            else:
                weights /= self.propensities[block]
            visits, clicks = rows.get_visits(block), rows.clicks[block]
            unseen_visits += np.bincount(groups, visits * np.vecdot(probabilities, self.is_unseen[groups]), group_count)
            without_click = np.vecdot(probabilities, model) - weights * model[row_indices, items]
            for click, counts in enumerate((visits - clicks, clicks)):
                variables = 1.0, weights, without_click + click * weights
                for i, j in zip(*np.triu_indices(VARIABLE_COUNT), strict=True):
                    grams[:, click, i, j] += np.bincount(groups, counts * variables[i] * variables[j], group_count)
        grams += np.triu(grams, 1).mT
        return Moments.from_groups(grams, grams[..., 1, 1].sum(axis=1), unseen_visits, self.propensities is not None)

    def _restrict_to_candidates(self, probabilities: Floats, block: slice) -> Floats:
        sets = self.rows.candidate_sets
        if sets.is_constant:
            return probabilities
        set_indices, codes = np.unique(self.rows.set_codes[block], return_inverse=True)
        members = np.zeros((len(set_indices), probabilities.shape[1]))
        for row, index in zip(members, set_indices.tolist(), strict=True):
            row[sets.items[sets.starts[index] : sets.starts[index + 1]]] = 1
        restricted = probabilities * members[codes]
        restricted = np.where(restricted.any(axis=1, keepdims=True), restricted, members[codes])
        return restricted / restricted.sum(axis=1, keepdims=True)
