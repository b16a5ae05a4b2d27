"""The summary of an estimated market, in the form of Table 1 of *Ethical Bandits*."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fairenvs.analysis.result import Analysis, build_group_scores
from fairenvs.core.arrays import Floats
from fairenvs.markets.items.market import FeaturingMarket
from fairenvs.readers.table import Table as SourceTable
from fairenvs.report.elements import Element, Table
from fairenvs.report.formatting import choose_percent_decimals, format_count, format_percent
from fairenvs.results.schema import Estimate, Row
lazy from fairenvs.markets.contextual.market import ContextualMarket

_HEADINGS = {
    "user_types": "user types",
    "visits": "visits",
    "share": "% of visits",
    "clicks": "clicks",
    "ctr": "mean CTR of the items",
    "ctr_sd": "s.d. of their CTRs",
}


@dataclass(frozen=True, repr=False)
class MarketSummary(Analysis):
    """One row that describes a market's groups."""

    def build_elements(self) -> list[Element]:
        """Return the table of the groups."""
        return [_build_table(self.results[0])]


def summarize_featuring_market(market: FeaturingMarket, source: SourceTable) -> MarketSummary:
    """Return each group's visits, clicks, CTRs and best item. `market` must have `evidence`."""
    assert market.evidence is not None
    visits, clicks = market.evidence.group_visits, market.evidence.clicks.sum(axis=1)
    columns = {"visits": visits, "share": market.shares, "clicks": clicks}
    columns |= {"ctr": market.ctr.mean(axis=1), "ctr_sd": market.ctr.std(axis=1, ddof=1)}
    diagnostics = _describe_market(market, market.ctr, source) | {"sparse_cells": int(market.evidence.is_sparse.sum())}
    totals = {"reward": clicks.sum(), "reward_per_visit": clicks.sum() / visits.sum()}
    scores = {name: Estimate(float(value)) for name, value in totals.items()}
    groups = build_group_scores(market.groups, columns)
    return MarketSummary([Row({"log": source.name}, "logged", diagnostics=diagnostics, scores=scores, groups=groups)])


def summarize_contextual_market(market: ContextualMarket, source: SourceTable) -> MarketSummary:
    """Return each group's user types, visitors, mean CTR and best item."""
    visitors = np.bincount(market.type_groups, market.weights)
    ctr = np.zeros((len(visitors), len(market.items)))
    for group in range(len(visitors)):
        mask = market.type_groups == group
        ctr[group] = market.weights[mask] @ market.ctr[mask] / visitors[group]
    columns = {"user_types": np.bincount(market.type_groups), "visits": visitors, "share": market.shares}
    groups = build_group_scores(market.groups, columns | {"ctr": ctr.mean(axis=1)})
    diagnostics = _describe_market(market, ctr, source) | {"features": list(market.feature_names)}
    return MarketSummary([Row({"log": source.name}, "logged", diagnostics=diagnostics, groups=groups)])


def _describe_market(
    market: FeaturingMarket | ContextualMarket, group_ctr: Floats, source: SourceTable
) -> dict[str, Any]:
    best_items = {group: market.items[row.argmax()] for group, row in zip(market.groups, group_ctr, strict=True)}
    return {
        "items": len(market.items),
        "providers": len(set(market.providers)) if market.providers else None,
        "best_items": best_items,
        "protected": market.protected,
        "notes": source.notes,
        "filtered_row_count": source.filtered_row_count,
    }


def _build_table(row: Row) -> Table:
    digits = choose_percent_decimals((scores["ctr"].mean for scores in row.groups.values()), 4)

    def format_cell(name: str, estimate: Estimate) -> str:
        return format_percent(estimate) if name == "share" else estimate.text(digits if name.startswith("ctr") else 0)

    facts = f"{row.diagnostics['items']:,} items"
    if provider_count := row.diagnostics["providers"]:
        facts += f" from {format_count(provider_count, 'provider')}"
    if "features" in row.diagnostics:
        facts += f", {len(row.diagnostics['features']):,} features"
    else:
        visit_count = sum(scores["visits"].mean for scores in row.groups.values())
        facts = f"{visit_count:,.0f} visits, {row.scores['reward'].text(0)} clicks, {facts}"
    headings = ["group", *(_HEADINGS[name] for name in next(iter(row.groups.values()))), "best item"]
    cells = [
        [group, *(format_cell(*score) for score in scores.items()), row.diagnostics["best_items"][group]]
        for group, scores in row.groups.items()
    ]
    return Table(f"{row.setting['log']}: {facts}", headings, cells)
