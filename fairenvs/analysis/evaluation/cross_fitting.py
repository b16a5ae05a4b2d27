"""Cross-fitted off-policy moments of a mixture, from an aggregated log.

The visits are split at random into `FOLDS` folds, and a policy is one mixture for each fold. The mixture and the CTR
model of a fold are fitted on the next two folds. No two folds are fitted on each other, so their errors are
uncorrelated: every visit is scored, and the usual variance holds.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairenvs.analysis.evaluation.estimators import VARIABLE_COUNT, Moments, RewardScale, expand_click_grams
from fairenvs.analysis.logs.visit_counts import VisitCounts
from fairenvs.core.arrays import Floats, Ints
from fairenvs.fairness.principles import PRINCIPLES, normalize_utilities
from fairenvs.readers.columns import map_in_threads
lazy from fairenvs.fairness.mixture.solve import create_solver, solve_mixture
lazy from fairenvs.numerics.simd import allocate_aligned

FOLDS = 5
SHARD_CELLS = 1 << 18  # pairs of group and item
MAX_THREADS = 8
_BLOCK_ENTRIES = 1 << 13


def list_training_folds(fold: int) -> list[int]:
    """Return the folds on which the mixture and the CTR model of `fold` are fitted."""
    return [(fold + 1) % FOLDS, (fold + 2) % FOLDS]


def solve_fold_mixtures(principle: str, models: Sequence[NDArray[np.floating]]) -> Floats:
    """Return each fold's best mixture. `models` has blocks of groups, each of shape (FOLDS, groups, item_count)."""
    group_count, item_count = sum(block.shape[1] for block in models), models[0].shape[2]
    table, mixtures = allocate_aligned(group_count, item_count), np.empty((FOLDS, item_count))
    utilities = table[:, :item_count]
    for fold in range(FOLDS):  # `fair_mix` would copy the table, which can take 80 MB, three times
        np.concatenate([block[fold] for block in models], out=utilities)
        for row in utilities:
            row[:] = normalize_utilities(row)
        solver = create_solver(PRINCIPLES[principle], group_count, item_count)
        mixtures[fold] = solve_mixture(solver, table, item_count)
    return mixtures


class CrossFitting:
    """A log split into folds. Its groups are processed in parallel shards, whose size is independent of the machine."""

    def __init__(self, visits: VisitCounts) -> None:
        self._is_weighted = visits.weights is not None
        group_count, item_count = visits.shape
        step = max(SHARD_CELLS // item_count, 1)

        def create_shard(first_group: int) -> _Shard:
            return _Shard(visits.select_groups(first_group, first_group + step), seed=first_group)

        self._shards = list(map_in_threads(create_shard, range(0, group_count, step), MAX_THREADS))

    def fit_mixtures(self, principle: str) -> Floats:
        """Return the best mixture under `principle` for each fold's CTR model."""
        return solve_fold_mixtures(principle, [shard.models for shard in self._shards])

    def compute_moments(self, mixtures: Floats) -> Moments:
        """Return the moments of the policy `mixtures`, of shape `(FOLDS, item_count)`.

        A mixture is renormalized over each visit's candidates, and is uniform over them if it has none of them.
        """
        shards = map_in_threads(lambda shard: shard.sum_by_group(mixtures), self._shards, MAX_THREADS)
        grams, squared_weights, unseen_visits = map(np.concatenate, zip(*shards, strict=True))
        return Moments.from_groups(
            expand_click_grams(grams), squared_weights, unseen_visits, self._is_weighted, RewardScale()
        )


class _Shard:
    """The visits of some groups by fold, and each fold's CTR model."""

    def __init__(self, visits: VisitCounts, seed: int) -> None:
        self._visits, rng = visits, np.random.default_rng(seed)
        counts = np.empty((2, FOLDS, len(visits.counts)), visits.counts.dtype)  # by click, fold and entry
        for start in range(0, len(visits.counts), _BLOCK_ENTRIES):
            block = slice(start, start + _BLOCK_ENTRIES)
            draws = rng.multinomial(visits.counts[block].astype(np.int64), [1 / FOLDS] * FOLDS)
            counts[..., block] = np.moveaxis(draws, 0, -1)
        self._fold_counts = [part.astype(np.min_scalar_type(part.max())) for part in counts]  # clicks need fewer bits
        self.models = np.empty((FOLDS, *visits.shape), np.float32)  # the largest array of `evaluate`
        for fold in range(FOLDS):
            training = counts[:, list_training_folds(fold)].sum(axis=1, dtype=counts.dtype)
            self.models[fold] = visits.build_evidence(training.T).estimate_ctr()

    def sum_by_group(self, mixtures: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each group's grams by click, and its sums of squared weights and of choices of unseen items."""
        visits, sets, (group_count, item_count) = self._visits, self._visits.candidate_sets, self._visits.shape
        masses, set_sizes = sets.sum_by_set(mixtures), sets.sizes

        def average_over_policy(values: Floats) -> Floats:
            uniform = np.broadcast_to(0 if masses.all() else sets.sum_by_set(values) / set_sizes, masses.shape)
            return np.divide(sets.sum_by_set(mixtures * values), masses, out=uniform.astype(float), where=masses > 0)

        grams = np.zeros((group_count, 2, VARIABLE_COUNT, VARIABLE_COUNT))
        squared_weights, unseen_visits = np.zeros((2, group_count))
        is_chosen = mixtures.any(axis=0) | (not sets.is_constant)
        edges = np.searchsorted(visits.groups.codes, np.arange(group_count, dtype=visits.groups.codes.dtype), "right")
        for group, (start, end) in enumerate(pairwise([0, *edges])):
            model, is_unseen = self.models[:, group].astype(np.float64), np.ones(item_count)
            is_unseen[visits.items.codes[start:end]] = 0
            modelled = average_over_policy(model)
            unseen = average_over_policy(is_unseen) if is_unseen.any() else np.zeros_like(masses)
            for entries, counts in self._iterate_blocks(start, end, is_chosen):
                items, codes = visits.items.codes[entries].astype(np.intp), visits.set_codes[entries].astype(np.intp)
                by_set = slice(None) if sets.is_constant else codes
                sizes, mass = set_sizes[by_set], masses[:, by_set]
                probabilities = mixtures.take(items, axis=1) / np.where(mass > 0, mass, 1) + (mass == 0) / sizes
                variables = np.ones((VARIABLE_COUNT, FOLDS, len(items)))
                for click in (0, 1):
                    weights = sizes if visits.weights is None else visits.weights[entries, click]
                    variables[1] = probabilities * weights
                    variables[2] = modelled[:, by_set] + variables[1] * (click - model.take(items, axis=1))
                    flat = variables.reshape(VARIABLE_COUNT, -1)
                    grams[group, click] += np.einsum("in,jn->ij", flat * counts[click].ravel(), flat)
                    if visits.squared_weights is not None:
                        squares = (counts[click] * probabilities**2).sum(axis=0)
                        squared_weights[group] += np.sum(squares * visits.squared_weights[entries, click])
                unseen_visits[group] += np.sum(counts * unseen[:, by_set]) if unseen.any() else 0
        return grams, grams[..., 1, 1].sum(axis=1) if visits.weights is None else squared_weights, unseen_visits

    def _iterate_blocks(self, start: int, end: int, is_chosen: Any) -> Iterable[tuple[Ints, Floats]]:
        """Yield the indices and the fold counts of the entries from `start` to `end`.

        The entries of items that the policy never chooses have equal variables, so one of them represents all. A fitted
        mixture has few items, which makes its moments many times faster.
        """
        is_used = is_chosen[self._visits.items.codes[start:end]]
        used, unused = start + np.flatnonzero(is_used), start + np.flatnonzero(~is_used)
        for entries in np.split(used, range(_BLOCK_ENTRIES, len(used), _BLOCK_ENTRIES)):
            yield entries, np.array([part.take(entries, axis=1) for part in self._fold_counts], np.float64)
        if len(unused):
            yield (
                unused[:1],
                np.array([part.take(unused, axis=1).sum(axis=1) for part in self._fold_counts], float)[..., None],
            )
