"""The CTRs of a click log, adjusted for its logging policy and its candidate sets.

The model for candidate sets is Poisson regression with two-way fixed effects: a CTR is the product of a factor for the
group and item, and a factor for the candidate set. Items that appear in several sets identify the sets' factors.
"""

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from fairenvs.analysis.logs.click_log import ClickLog, LogRows
from fairenvs.analysis.logs.logging_policy import accept_confounding, describe_missing_support, infer_logging_policy
from fairenvs.analysis.logs.statistical_tests import compute_pearson_z
from fairenvs.analysis.logs.visit_counts import VisitCounts
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.markets.items.evidence import SPARSE_CLICKS, Evidence

ADJUSTMENT_Z = 3.0
MAX_ITERATIONS, TOLERANCE = 2000, 1e-6
MAX_COVARIANCE_ITEMS = 2000  # above this, the uncertainty of the sets' factors is ignored


def estimate_evidence(
    log: ClickLog, rows: LogRows | None, shrink: bool
) -> tuple[Evidence, list[str], tuple[str, ...], tuple[str, ...]]:
    """Return the counts adjusted for the logging policy, the caveats of that, the group names and the item names.

    The caveats are also appended to `log.notes`. If `rows` is None, they are read from `log`, and released early.
    """
    policy = infer_logging_policy(log, log.build_rows(log.read_columns()) if rows is None else rows)
    visits, caveats = policy.visits, list(policy.caveats)
    if "propensity" in log.fields and (reason := describe_missing_support(visits)):
        caveats.append(accept_confounding(log, f"{log.name} lacks overlap: {reason}"))
    del policy
    evidence = visits.build_evidence(shrink=shrink)
    if not visits.candidate_sets.is_constant:
        evidence, caveat = _standardize_candidate_sets(log, visits, evidence)
        caveats.append(caveat)
    log.notes += caveats
    return evidence, caveats, visits.groups.names, visits.items.names


def estimate_ctr(evidence: Evidence, groups: tuple[str, ...], items: tuple[str, ...], notes: list[str]) -> Floats:
    """Return the estimated CTRs by group and item, and append to `notes` what was shrunk."""
    ctr = evidence.estimate_ctr()
    if np.isnan(ctr).any():
        group, item = np.argwhere(np.isnan(ctr))[0]
        raise InputError(
            f"The group {groups[group]!r} never saw the item {items[item]!r}; its CTR needs `shrink=True`."
        )
    if (is_sparse := evidence.is_sparse).any():
        cell = np.unravel_index(np.where(is_sparse, evidence.sample[0], np.inf).argmin(), ctr.shape)
        notes.append(
            f"{is_sparse.sum():,} of {ctr.size:,} pairs of group and item are sparse, with under {SPARSE_CLICKS} "
            f"clicks. They are {'' if evidence.shrink else 'not '}shrunk toward the pooled rate. The sparsest is "
            f"{items[cell[1]]!r} in the group {groups[cell[0]]!r}: {evidence.clicks[cell]:,.0f} of "
            f"{evidence.impressions[cell]:,.0f} clicked, and its CTR is estimated as {ctr[cell]:.3g}."
        )
    return ctr


def _standardize_candidate_sets(log: ClickLog, visits: VisitCounts, evidence: Evidence) -> tuple[Evidence, str]:
    if reason := describe_disjoint_items(visits):
        return evidence, accept_confounding(log, f"{log.name} lacks overlap: {reason}")
    caveat = f"The items offered change within {log.name}, but the market offers them all at once. "
    if adjusted := adjust_for_candidate_sets(visits, evidence):
        return adjusted, f"{caveat}The CTRs are adjusted for the overall click rate under each set of candidates."
    return evidence, f"{caveat}The CTRs do not differ significantly between the sets of candidates."


def describe_disjoint_items(visits: VisitCounts) -> str | None:
    """Return a phrase that names two items that no chain of candidate sets connects, or None."""
    item_count, sets = visits.shape[1], visits.candidate_sets
    first_items = np.repeat(sets.items[sets.starts[:-1]], sets.sizes)
    graph = sparse.coo_array((np.ones(len(sets.items)), (first_items, sets.items)), (item_count, item_count))
    components = connected_components(graph, directed=False)[1]
    if (is_disjoint := components != components[0]).any():
        names, item = visits.items.names, is_disjoint.argmax()
        return f"the items {names[0]!r} and {names[item]!r} were offered in separate visits, with no item in common"
    return None


def adjust_for_candidate_sets(visits: VisitCounts, evidence: Evidence) -> Evidence | None:
    """Return `evidence` standardized to the average candidate set, or None if the sets' CTRs do not differ."""
    cells = visits.groups.codes.astype(np.int64) * visits.shape[1] + visits.items.codes
    weighted = visits.counts if visits.weights is None else visits.counts * visits.weights
    set_count, impressions = len(visits.candidate_sets.sizes), visits.counts.sum(axis=1, dtype=np.float64)
    set_clicks = np.bincount(visits.set_codes, visits.counts[:, 1], set_count)
    exposure = sparse.csr_array((impressions, (cells, visits.set_codes)), (evidence.clicks.size, set_count))

    def fit_cell_rates(set_factors: Floats) -> Floats:
        return _divide_or_default(evidence.clicks.ravel(), exposure @ set_factors, 0.0)

    factors = np.ones(set_count)
    expected = fit_cell_rates(factors) @ exposure
    tested = expected > 0
    statistic = ((set_clicks - expected)[tested] ** 2 / expected[tested]).sum()
    if tested.sum() < 2 or compute_pearson_z(statistic, tested.sum() - 1, expected[tested]) < ADJUSTMENT_Z:
        return None
    for _ in range(MAX_ITERATIONS):  # iterative proportional fitting
        previous, factors = factors, _divide_or_default(set_clicks, fit_cell_rates(factors) @ exposure, 1.0)
        factors /= np.average(factors[visits.set_codes], weights=impressions)
        if abs(factors - previous).max() < TOLERANCE:
            break
    scale = _divide_or_default(
        visits.sum_by_cell(weighted, factors[visits.set_codes, None]), visits.sum_by_cell(weighted), 1.0
    )
    fitted_clicks = impressions * fit_cell_rates(factors)[cells] * factors[visits.set_codes]
    shown, clicked = evidence.sample
    precision = 1 / (1 + clicked * _compute_extra_variance(visits, fitted_clicks))
    effective = np.maximum(shown * scale, clicked) * precision, clicked * precision
    return Evidence(evidence.impressions, evidence.clicks, *effective, evidence.shrink)


def _compute_extra_variance(visits: VisitCounts, fitted_clicks: Floats) -> Floats:
    """Return the variance that the estimated set factors add to the logarithm of each item's CTR."""
    shape = visits.shape[1], len(visits.candidate_sets.sizes)
    if shape[0] > MAX_COVARIANCE_ITEMS:
        return np.zeros(shape[0])
    clicks = sparse.csr_array((fitted_clicks, (visits.items.codes, visits.set_codes)), shape)
    item_clicks, set_scale = clicks.sum(axis=1), _divide_or_default(np.ones(shape[1]), clicks.sum(axis=0), 0.0)
    information = np.diag(item_clicks) - ((clicks * set_scale) @ clicks.T).toarray()
    # The covariance of each item's factor relative to the click-weighted mean of all.
    centering = np.eye(shape[0]) - item_clicks / item_clicks.sum()
    variance = np.diag(centering @ np.linalg.pinv(information, 1e-12, hermitian=True) @ centering.T)
    return np.maximum(variance - _divide_or_default(np.ones(shape[0]), item_clicks, np.inf) + 1 / item_clicks.sum(), 0)


def _divide_or_default(numerator: Floats, denominator: Floats, default: float) -> Floats:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, default), where=denominator > 0)
