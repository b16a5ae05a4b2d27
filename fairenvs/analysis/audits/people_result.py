"""The audit of a file of people: rates, gaps, ratios and the settlement score, for each ad."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fairenvs.analysis.audits.estimators import GroupRates, Sample
from fairenvs.analysis.audits.intervals import estimate_gap, estimate_ratios, estimate_settlement_score
from fairenvs.analysis.audits.people import People, Rows
from fairenvs.analysis.result import Analysis
from fairenvs.core.arrays import Floats
from fairenvs.core.labels import resolve_label
from fairenvs.core.validation import validate_choice
from fairenvs.fairness.criteria import CRITERIA, format_gap_name
from fairenvs.report.elements import Element
from fairenvs.results.schema import Estimate, Row
lazy from fairenvs.analysis.audits.content import build_audit_elements

INFERRED_GROUPS_NOTE = (
    "Groups are inferred: each person counts toward each group in proportion to its probability. With calibrated "
    "probabilities, this estimator is unbiased if the decision does not depend on the true group among people with the "
    "same probabilities; if it does, gaps are usually understated. The regression estimate is unbiased if instead the "
    "decision does not depend on the probabilities within a true group. It is undefined for a group whose "
    "probabilities hold less information than one known member. The intervals cover sampling error only."
)


@dataclass(frozen=True, repr=False)
class PeopleAudit(Analysis):
    """One result for the file or, with `ad`, one for each ad by descending settlement score."""

    def build_elements(self) -> list[Element]:
        """Return the findings and the tables."""
        return build_audit_elements(self)

    def __repr__(self) -> str:
        lines = [
            f"{row.setting.get('ad', row.agent)}: settlement_score {row.scores['settlement_score'].text(4)}"
            for row in self.results[:20]
        ]
        if len(self.results) > len(lines):
            lines.append("...")
        return "\n".join([*lines, *self.notes])


def audit_people(people: People, reference: str | None) -> PeopleAudit:
    """Audit each ad in `people`. `reference` is the group in the denominator of ratios; by default, the largest."""
    rows, ads, is_inferred = people.rows, people.ads, people.rows.membership.ndim == 2
    is_reference_given = reference is not None
    if reference is None:
        sizes = rows.weights @ rows.membership if is_inferred else np.bincount(rows.membership, rows.weights)
        reference = people.groups[sizes.argmax()]
    reference = validate_choice(resolve_label(reference, people.groups), people.groups, "group in `reference`:")
    diagnostics = {
        "reference": reference,
        "reference_given": is_reference_given,
        "estimator": "probability-weighted" if is_inferred else "observed groups",
        "rates_from": "outcomes" if people.has_outcomes else "decisions" if rows.scores is None else "scores",
        "clustered": rows.ids is not None,
        "weights": people.weight_kind,
        "filtered_row_count": people.filtered_row_count,
    }
    if is_inferred:
        people.notes.append(INFERRED_GROUPS_NOTE)
    ad_indices = np.arange(ads.ad_count)
    names, keys = ads.get_names(ad_indices), ads.get_keys(ad_indices)
    order = np.argsort(ads.codes, kind="stable")
    results = []
    for index, row_indices in enumerate(
        np.split(order, np.cumsum(np.bincount(ads.codes, minlength=ads.ad_count))[:-1])
    ):
        setting = {"file": people.file} | ({"ad": names[index]} if keys else {})
        setting |= {f"ad.{column}": values[index] for column, values in keys.items() if len(keys) > 1}
        scores = _estimate_scores(people, rows.select_rows(row_indices) if keys else rows, reference)
        results.append(Row(setting=setting, agent="logged", diagnostics=diagnostics, **scores))
    results.sort(key=lambda row: np.nan_to_num(-row.scores["settlement_score"].mean, nan=1))
    results[0] = replace(results[0], diagnostics=diagnostics | {"notes": people.notes})
    return PeopleAudit(results)


def _estimate_scores(people: People, rows: Rows, reference: str) -> dict[str, Any]:
    """Return the `scores` and `groups` of one ad's row. A group without people is left out."""
    if not len(rows.weights):
        return {"scores": {"people": Estimate(0.0), "impressions": Estimate(0.0), "settlement_score": Estimate()}}
    if is_inferred := rows.membership.ndim == 2:
        present = np.flatnonzero(rows.membership.any(axis=0))
        membership = rows.membership[:, present]
    else:
        present, membership = np.unique(rows.membership, return_inverse=True)
    groups = [people.groups[index] for index in present]
    sample = Sample(rows._replace(membership=membership), len(groups))
    sizes, shown = sample.compute_totals(np.ones(len(rows.shown))), sample.compute_totals(rows.shown)
    has_independent_counts = not is_inferred and rows.ids is None and people.weight_kind != "survey weights"
    covariance = None if has_independent_counts else sample.compute_count_covariance()
    scores = {
        "people": Estimate(sample.unit_count),
        "impressions": Estimate(float(shown.sum())),
        "settlement_score": estimate_settlement_score(sizes, shown, covariance),
    }
    counts = {"visits": sizes, "impressions": shown, "audience_share": sizes / sizes.sum()}
    counts["impression_share"] = shown / (shown.sum() or np.nan)
    by_group = {name: [Estimate(value) for value in values.tolist()] for name, values in counts.items()}
    for name, group_rates in _estimate_rates(sample, rows, people.has_outcomes).items():
        scores[format_gap_name(name)] = estimate_gap(group_rates)
        by_group[name] = group_rates.rates.build_estimates()
        by_group[f"{name}_ratio"] = (
            estimate_ratios(group_rates, groups.index(reference)) if reference in groups else [Estimate()] * len(groups)
        )
    if is_inferred:
        by_group["regression_selection_rate"] = sample.regress_selection_rates()
    group_scores = {group: {name: values[i] for name, values in by_group.items()} for i, group in enumerate(groups)}
    return {"scores": scores, "groups": group_scores}


def _estimate_rates(sample: Sample, rows: Rows, has_outcomes: bool) -> dict[str, GroupRates]:
    criteria = {criterion.rate: criterion for criterion in CRITERIA.values()}
    ones = np.ones(len(rows.shown))

    def estimate_rate(name: str, outcomes: Floats) -> GroupRates:
        return sample.estimate_rates(
            *criteria[name].compute_fraction(ones, outcomes, rows.shown, rows.shown * outcomes)
        )

    outcomes = rows.clicks if has_outcomes else rows.scores
    if outcomes is None:
        rates = {"selection_rate": estimate_rate("selection_rate", ones)}
    else:
        rates = {name: estimate_rate(name, outcomes) for name in criteria}
    if rows.clicks is not None:
        rates["ctr"] = estimate_rate("positive_predictive_value", rows.clicks)
        rates.setdefault("positive_predictive_value", rates["ctr"])
    return rates
