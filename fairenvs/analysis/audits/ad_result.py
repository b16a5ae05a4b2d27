"""The scores of each ad, and the share of ads whose settlement score is within 5% and 10%."""

import json
import math
import re
import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
lazy import msgspec
lazy import pandas as pd

from fairenvs.analysis.audits.ad_counts import AdCounts
from fairenvs.analysis.result import build_group_scores, render_notebook_cell
from fairenvs.core.arrays import Floats, Ints, divide_or_nan
from fairenvs.core.validation import validate_choice, validate_integer
from fairenvs.fairness.metrics import compute_settlement_score
from fairenvs.report.elements import Element
from fairenvs.report.formatting import format_count
from fairenvs.results.schema import Document, Estimate, Row
lazy from fairenvs.analysis.audits.content import build_audit_elements

THRESHOLD_PERCENTS = (5, 10)
# US v. Meta: the share of housing ads whose score had to be at most 10%, from 31 December 2023.
SETTLEMENT_TARGETS: dict[str, float] = {"sex": 0.917, "estimated race or ethnicity": 0.81}
SENSITIVITY_SHIFTS = (-0.05, -0.02, 0.02, 0.05)
MAX_SENSITIVITY_GROUPS = 6
NOISY_IMPRESSIONS = 300  # below this, sampling noise puts over 7% of fair two-group deliveries above 5%
BLOCK_PAIRS = 50_000  # of ad and group, in one block of output
_ROUNDING_ERROR = 1e-12  # 60% against 50% is within 10%, whichever way the subtraction rounds


class AdAudit:
    """An audit of ads from aggregate counts.

    Attributes:
        counts: The counts by ad and group.
        min_impressions: An ad with fewer impressions is left out of the coverage.
        scores: Each score as an array over the ads.
        group_scores: Each group score as an array of shape (ad_count, group_count).
        is_counted: Whether each ad is included in the coverage.
        order: The indices of the ads: the counted ones by descending settlement score, then the others.
        coverage: The result row for all ads together, which is also `audit["coverage"]`.
        notes: The caveats about the data.
    """

    def __init__(self, counts: AdCounts, min_impressions: int) -> None:
        self.counts, self.notes = counts, counts.notes
        self.min_impressions = validate_integer(min_impressions, "`min_impressions`", 0, 10**15)
        self.scores, self.group_scores = _compute_scores(counts)
        score, impressions = self.scores["settlement_score"], self.scores["impressions"]
        self.is_counted = ~np.isnan(score) & ~(impressions < self.min_impressions)  # an unknown count is NaN
        self.order = np.argsort(np.where(self.is_counted, -score, 2 - score), kind="stable")
        self._add_notes()
        self.coverage = self._build_coverage_row()

    @cached_property
    def results(self) -> list[Row]:
        """The coverage row, then one row for each ad in `order`."""
        columns = {key: _to_list(values) for key, values in self._get_columns(self.order).items()}
        records = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        return [self.coverage, *map(self._build_ad_row, records)]

    def summary(self) -> pd.DataFrame:
        """Return one row for each ad in `order`. A group's scores are named like `impression_share.women`."""
        return self._build_summary(self.order)

    def iterate_summary_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield `summary` in blocks of rows, so that writing it takes bounded memory."""
        return map(self._build_summary, self._split_order())

    def to_json(self) -> str:
        """Return the document that `--json` prints."""
        return "".join(self.iterate_json_blocks())

    def iterate_json_blocks(self) -> Iterator[str]:
        """Yield `to_json` in blocks, so that printing it takes bounded memory.

        The ads fill in a template of one serialized row, which is many times faster than serializing `results`.
        """
        token = secrets.token_hex()
        placeholders = {key: f"{token}:{index}" for index, key in enumerate(self._get_columns(self.order[:0]))}
        document = json.loads(Document([self.coverage, self._build_ad_row(placeholders)]).to_json())
        pieces = re.split(rf'"{token}:(\d+)"', json.dumps(document["results"][1]).replace("%", "%%"))
        document["results"][1], template = token, ", " + "%s".join(pieces[::2])
        head, tail = json.dumps(document).split(f', "{token}"')
        yield head
        for indices in self._split_order():
            texts = list(map(_serialize_column, self._get_columns(indices).values()))
            yield "".join(map(template.__mod__, zip(*(texts[int(index)] for index in pieces[1::2]), strict=True)))
        yield tail

    def build_elements(self) -> list[Element]:
        """Return the findings and the tables."""
        return build_audit_elements(self)

    def __getitem__(self, agent: str) -> Row:
        validate_choice(agent, ["coverage"], "result")
        return self.coverage

    def __repr__(self) -> str:
        scores = ", ".join(f"{name} {estimate.mean:.6g}" for name, estimate in self.coverage.scores.items())
        return "\n".join([f"coverage: {scores}", *self.notes])

    def _repr_html_(self) -> str:
        return render_notebook_cell(self.build_elements(), self.notes)

    def get_skewed_groups(self, indices: Ints) -> tuple[list[str | None], list[str | None]]:
        """Return the most over-represented and the most under-represented group of the ads at `indices`."""
        skews, names = self.group_scores["skew"][indices], np.array([*self.counts.groups, None], object)
        is_skewed = self.scores["settlement_score"][indices] > _ROUNDING_ERROR
        over, under = (names[np.where(is_skewed, (sign * skews).argmax(axis=1), -1)].tolist() for sign in (1, -1))
        return over, under

    def _split_order(self) -> list[Ints]:
        return np.array_split(self.order, math.ceil(self.counts.impressions.size / BLOCK_PAIRS))

    def _build_summary(self, order: Ints) -> pd.DataFrame:
        return pd.DataFrame({".".join(key[1:]): values for key, values in self._get_columns(order).items()})

    def _get_columns(self, order: Ints) -> dict[tuple[str, ...], Any]:
        """Return the values of the ads at `order`, keyed by the field of `Row`, the name and, if any, the group."""
        keys = self.counts.ads.keys
        columns: dict[tuple[str, ...], Any] = {("setting", "ad"): self.counts.ads.get_names(order)}
        if len(keys) > 1:
            columns |= {("setting", f"ad.{name}"): key for name, key in self.counts.ads.get_keys(order).items()}
        columns |= {("scores", name): values[order] for name, values in self.scores.items()}
        columns["diagnostics", "over_represented"], columns["diagnostics", "under_represented"] = (
            self.get_skewed_groups(order)
        )
        columns["diagnostics", "in_coverage"] = self.is_counted[order]
        for index, group in enumerate(self.counts.groups):
            columns |= {("groups", name, group): values[order, index] for name, values in self.group_scores.items()}
        return columns

    def _build_ad_row(self, record: Mapping[tuple[str, ...], Any]) -> Row:
        fields: dict[str, Any] = {"setting": {"file": self.counts.file}, "scores": {}, "diagnostics": {}, "groups": {}}
        for (field, name, *group), value in record.items():
            target = fields[field].setdefault(group[0], {}) if group else fields[field]
            target[name] = Estimate(value) if field in ("scores", "groups") else value
        return Row(agent="logged", **fields)

    def _add_notes(self) -> None:
        impressions, is_undefined = self.scores["impressions"], np.isnan(self.scores["settlement_score"])
        has_impressions = self.counts.impressions.any(axis=1)
        is_too_small, is_noisy = ~is_undefined & ~self.is_counted, self.is_counted & (impressions < NOISY_IMPRESSIONS)
        lacks_audience = is_undefined & has_impressions
        masks = {
            "The score is undefined for {} without impressions.": ~has_impressions,
            "The score is undefined for {} without the eligible audience of some group.": lacks_audience,
            "The coverage leaves out {} below `min_impressions`.": is_too_small,
            f"The coverage includes {{}} with under {NOISY_IMPRESSIONS} impressions, where sampling noise alone can "
            "exceed 5%. See `min_impressions`.": is_noisy,
        }
        self.notes += [text.format(format_count(int(mask.sum()), "ad")) for text, mask in masks.items() if mask.any()]

    def _build_coverage_row(self) -> Row:
        counts, is_counted = self.counts, self.is_counted
        scores = _compute_coverage(self.scores["settlement_score"][is_counted])
        if counts.reach is not None:
            by_reach = _compute_coverage(self.scores["reach_settlement_score"][is_counted])
            scores |= {f"reach_{name}": value for name, value in by_reach.items()}
        impressions, reach, spend = (
            None if table is None else table.sum(axis=0, where=is_counted[:, None])
            for table in (counts.impressions, counts.reach, counts.spend)
        )
        assert impressions is not None
        unknown = np.full(len(counts.groups), np.nan)
        group_scores = _compute_delivery_scores(unknown if counts.has_shares else impressions, reach, spend)
        if counts.has_shares and is_counted.sum() > 1:  # pooling the ads would need their sizes
            group_scores["impression_share"] = unknown
        else:
            group_scores["impression_share"] = divide_or_nan(impressions, impressions.sum())
        return Row(
            setting={"file": counts.file},
            agent="coverage",
            diagnostics={
                "notes": self.notes,
                "min_impressions": self.min_impressions,
                "excluded_impressions": counts.excluded_impressions,
                "filtered_row_count": counts.filtered_row_count,
                "merged_ad_count": counts.merged_ad_count,
                "settlement_targets": SETTLEMENT_TARGETS,
                "sensitivity": self._compute_sensitivity(impressions),
            },
            scores={name: Estimate(value) for name, value in scores.items()},
            groups=build_group_scores(counts.groups, group_scores),
        )

    def _compute_sensitivity(self, group_impressions: Floats) -> list[dict[str, Any]]:
        """Return the coverage when one group's eligible share is shifted and the others are rescaled in proportion."""
        shares, impression_shares = (
            np.asfortranarray(self.group_scores[name][self.is_counted])
            for name in ("eligible_share", "impression_share")
        )
        group_count = len(self.counts.groups)
        # With two groups, the shifts of the second mirror those of the first.
        indices = [0] if group_count == 2 else sorted(np.argsort(-group_impressions)[:MAX_SENSITIVITY_GROUPS])
        scenarios = []
        for index in indices:
            others = np.asfortranarray(divide_or_nan(shares, 1 - shares[:, [index]]))
            others[np.isnan(others)] = 1 / (group_count - 1)
            for shift in SENSITIVITY_SHIFTS:
                share = np.clip(shares[:, index] + shift, 0, 1)
                shifted = others * (1 - share[:, None])
                shifted[:, index] = share
                coverage = _compute_coverage(compute_settlement_score(shifted, impression_shares))
                scenarios.append({"group": self.counts.groups[index], "shift": shift, **coverage})
        return scenarios


def _compute_scores(counts: AdCounts) -> tuple[dict[str, Floats], dict[str, Floats]]:
    impressions = np.full(counts.impressions.shape, np.nan) if counts.has_shares else counts.impressions
    tables = impressions, counts.reach, counts.spend
    totals = _compute_delivery_scores(*(None if table is None else table.sum(axis=1) for table in tables))
    impression_shares = divide_or_nan(counts.impressions, counts.impressions.sum(axis=1, keepdims=True))
    scores = {"settlement_score": compute_settlement_score(counts.eligible_shares, counts.impressions)}
    if counts.reach is not None:
        scores["reach_settlement_score"] = compute_settlement_score(counts.eligible_shares, counts.reach)
    group_scores = {
        "impression_share": impression_shares,
        "eligible_share": counts.eligible_shares,
        "skew": impression_shares - counts.eligible_shares,
    }
    return scores | totals, group_scores | _compute_delivery_scores(*tables)


def _compute_delivery_scores(
    impressions: Any, reach: Floats | None = None, spend: Floats | None = None
) -> dict[str, Floats]:
    scores = {"impressions": impressions}
    if reach is not None:
        scores |= {"reach": reach, "frequency": divide_or_nan(impressions, reach)}
    if spend is not None:
        scores |= {"spend": spend, "cost_per_impression": divide_or_nan(spend, impressions)}
    if reach is not None and spend is not None:
        scores["cost_per_person"] = divide_or_nan(spend, reach)
    return scores


def _compute_coverage(scores: Floats) -> dict[str, float]:
    scores = scores[~np.isnan(scores)]
    coverage = {"ad_count": float(len(scores))}
    for percent in THRESHOLD_PERCENTS:
        within_count = np.count_nonzero(scores <= percent / 100 + _ROUNDING_ERROR)
        coverage[f"share_within_{percent}_percent"] = float(divide_or_nan(within_count, len(scores)))
    return coverage | {"worst_settlement_score": float(scores.max()) if len(scores) else np.nan}


def _to_list(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, np.ndarray) else values


def _serialize_column(values: Any) -> list[str]:
    if isinstance(values, np.ndarray):
        return msgspec.json.encode(values.tolist()).decode()[1:-1].split(",")  # NaN becomes null
    return json.dumps(values, separators=("\n", ":"))[1:-1].split("\n")
