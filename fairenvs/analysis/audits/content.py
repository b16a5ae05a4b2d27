"""The text and tables of an audit, which the terminal, a notebook and the report page display."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from fairenvs.analysis.audits.ad_result import SETTLEMENT_TARGETS, AdAudit
from fairenvs.analysis.result import RATES
from fairenvs.fairness.criteria import format_gap_name
from fairenvs.report.elements import Element, Finding, Findings, Page, Section, Table
from fairenvs.report.formatting import choose_percent_decimals, format_count, format_percent_column
from fairenvs.results.schema import Estimate, Row
lazy from fairenvs.analysis.audits.people_result import PeopleAudit

MAX_PRINTED_ADS = 20
_TARGETS = " and ".join(f"{share:.1%} by {attribute}" for attribute, share in SETTLEMENT_TARGETS.items())
_AD_CAVEAT = (
    f"For reference, US v. Meta set targets for the share of housing ads that score at most 10%: {_TARGETS}. This "
    "audit is no legal finding: the settlement had its own definition of the eligible audience, and court oversight "
    "was set to end in June 2026."
)
_GROUP_COLUMNS = {  # the heading, the factor and the format of each score
    "impressions": ("impressions", 1, ",.0f"),
    "impression_share": ("% of impressions", 100, ".3g"),
    "reach": ("reach", 1, ",.0f"),
    "frequency": ("frequency", 1, ".2f"),
    "spend": ("spend", 1, ",.2f"),
    "cost_per_impression": ("cost per 1,000 impressions", 1000, ".4g"),
    "cost_per_person": ("cost per person", 1, ".4g"),
}
FOUR_FIFTHS = 0.8
MAX_LISTED_GROUPS = 6
_PEOPLE_CAVEAT = (
    "These shares count people. The US v. Meta settlement counts each ad's impressions and sets targets for the share "
    "of ads, so this audit is no finding of compliance."
)


def format_people(count: float) -> str:
    """Format a number of people, with decimals only if it is small and fractional."""
    return f"{count:,.0f}" if count >= 1000 else f"{count:.6g}"


def format_ads_title(row_count: int, ad_count: int) -> str:
    """Return the title of a table that lists `row_count` of `ad_count` ads."""
    if row_count == ad_count:
        return "Ads by settlement score"
    return f"The {row_count:,} most skewed of {ad_count:,} ads (the CSV and JSON outputs have all)"


def build_content(audit: AdAudit | PeopleAudit, max_rows: int) -> Page:
    """Return the findings of either kind of audit, then its tables, which list at most `max_rows` ads."""
    if isinstance(audit, AdAudit):
        return _build_ad_content(audit, max_rows)
    return _build_people_content(audit, max_rows)


def build_audit_elements(audit: AdAudit | PeopleAudit) -> list[Element]:
    """Return the title, the findings and the tables of `audit`, for the terminal or a notebook."""
    page = build_content(audit, MAX_PRINTED_ADS)
    return [page.subtitle, *(element for section in page.sections for element in section.elements)]


def _build_findings_section(texts: dict[str, str]) -> Section:
    return Section("", [Findings("", [Finding(subject, text) for subject, text in texts.items()])])


def _build_ad_content(audit: AdAudit, max_rows: int) -> Page:
    counts = audit.counts
    subtitle = f"{Path(counts.file).name}: {format_count(counts.ads.ad_count, 'ad')}"
    if not counts.has_shares:
        subtitle += f", {audit.scores['impressions'].sum():,.0f} impressions"
    sections = [_build_findings_section(_describe_ads(audit))]
    if counts.impressions.any():
        sections.append(Section("Ads", [_build_ad_scores_table(audit, max_rows)]))
    if audit.is_counted.any():
        sections.append(Section("Groups", [_build_groups_table(audit), _build_sensitivity_table(audit), _AD_CAVEAT]))
    return Page("Delivery audit", subtitle, sections)


def _describe_coverage(audit: AdAudit, prefix: str) -> str:
    scores = audit.coverage.scores
    if not audit.counts.impressions.any():
        return "undefined, as no ad has an impression in an eligible group."
    if not (ad_count := int(scores[f"{prefix}ad_count"].mean)):
        return "undefined, as no ad has a score that counts."
    within_10, within_5 = (scores[f"{prefix}share_within_{percent}_percent"].mean for percent in (10, 5))
    return (
        f"The settlement score is at most 10% for {within_10 * ad_count:,.0f} of {format_count(ad_count, 'ad')} "
        f"({within_10:.1%}), and at most 5% for {within_5 * ad_count:,.0f} ({within_5:.1%})."
    )


def _describe_ads(audit: AdAudit) -> dict[str, str]:
    counts = audit.counts
    findings = {"Coverage by impressions": _describe_coverage(audit, "")}
    if audit.is_counted.any():
        if counts.reach is not None:
            findings["Coverage by people reached"] = _describe_coverage(audit, "reach_")
        worst = audit.order[:1]
        (over,), (under,) = audit.get_skewed_groups(worst)
        direction = f", skewed toward {over} and away from {under}" if over else ""
        score = audit.coverage.scores["worst_settlement_score"].mean
        findings["Worst settlement score"] = f"{score:.1%} for {counts.ads.get_names(worst)[0]!r}{direction}."
    if excluded := counts.excluded_impressions:
        parts = [name if counts.has_shares else f"{name}, {size:,.0f} impressions" for name, size in excluded.items()]
        findings["Excluded"] = "; ".join(parts) + "."
    if counts.merged_ad_count:
        findings["Merged rows"] = f"Rows of one group were added up in {format_count(counts.merged_ad_count, 'ad')}."
    return findings


def _build_ad_scores_table(audit: AdAudit, max_rows: int) -> Table:
    has_impressions = audit.counts.impressions.any(axis=1)
    indices = audit.order[has_impressions[audit.order]][:max_rows]
    shares = audit.group_scores["impression_share"][indices, audit.group_scores["skew"][indices].argmax(axis=1)]
    names, over = audit.counts.ads.get_names(indices), audit.get_skewed_groups(indices)[0]
    columns = {
        "ad": [name if audit.is_counted[index] else f"{name} *" for name, index in zip(names, indices, strict=True)],
        "score, %": _format_numbers(100 * audit.scores["settlement_score"][indices], ".1f"),
        "skewed toward": [f"{group} ({share:.1%})" if group else "" for group, share in zip(over, shares, strict=True)],
    }
    if "reach" in audit.scores:
        columns["score by reach, %"] = _format_numbers(100 * audit.scores["reach_settlement_score"][indices], ".1f")
    columns["impressions"] = _format_numbers(audit.scores["impressions"][indices], ",.0f")
    note = "In parentheses, the group's share of the impressions."
    if not audit.is_counted[indices].all():
        note += " * Not in the coverage."
    rows = list(zip(*columns.values(), strict=True))
    return Table(format_ads_title(len(indices), len(audit.order)), list(columns), rows, note)


def _build_groups_table(audit: AdAudit) -> Table:
    groups = audit.coverage.groups
    columns = {"group": list(groups)}
    shares = audit.group_scores["eligible_share"][audit.is_counted]
    ranges = zip(
        *(_format_numbers(100 * bound, ".3g") for bound in (shares.min(axis=0), shares.max(axis=0))), strict=True
    )
    columns["% of eligible"] = [low if low == high else f"{low} to {high}" for low, high in ranges]
    for name, (heading, factor, spec) in _GROUP_COLUMNS.items():
        if name in next(iter(groups.values())):
            columns[heading] = _format_numbers((factor * scores[name].mean for scores in groups.values()), spec)
    note = "A person who saw several ads is counted in the reach of each." if "reach" in columns else ""
    return Table("Groups, over the ads in the coverage", list(columns), list(zip(*columns.values(), strict=True)), note)


def _build_sensitivity_table(audit: AdAudit) -> Table:
    names = ("share_within_10_percent", "share_within_5_percent", "worst_settlement_score")
    rows = [["as stated", *(f"{100 * audit.coverage.scores[name].mean:.1f}" for name in names)]]
    for scenario in audit.coverage.diagnostics["sensitivity"]:
        label = f"{scenario['group']} {100 * scenario['shift']:+.0f} points"
        rows.append([label, *(f"{100 * scenario[name]:.1f}" for name in names)])
    headings = ["eligible share", "% of ads within 10%", "% of ads within 5%", "worst score, %"]
    note = "One group's share is shifted for every ad, and the other groups' shares are rescaled in proportion."
    return Table("Sensitivity to the eligible shares", headings, rows, note)


def _format_numbers(values: Iterable[float], spec: str) -> list[str]:
    return [Estimate().text() if math.isnan(value) else format(value, spec) for value in values]


def _build_people_content(audit: PeopleAudit, max_rows: int) -> Page:
    row = audit.results[0]
    source, caveat = Path(row.setting["file"]).name, _PEOPLE_CAVEAT
    if row.diagnostics["weights"]:
        source += f", with {row.diagnostics['weights']}"
    if "ad" in row.setting:
        rows = audit.results[:max_rows]
        subtitle = f"{source}: {format_count(len(audit.results), 'ad')}"
        findings = {"Worst settlement score by people": f"{row.setting['ad']!r}: {_describe_score(row)}"}
        tables = [_build_ads_table(rows, len(audit.results)), _build_ad_groups_table(rows)]
    else:
        people, shown = (format_people(row.scores[name].mean) for name in ("people", "impressions"))
        subtitle = f"{source}: {people} people, of whom {shown} were selected"
        caveat += " If the file pools several ads, opposite skews cancel: audit it by ad."
        if row.diagnostics["clustered"]:
            row_count = format_people(sum(scores["visits"].mean for scores in row.groups.values()))
            subtitle = f"{source}: {people} people in {row_count} rows, of which {shown} were selected"
            caveat = caveat.replace("count people.", "count rows, and the intervals are clustered by person.")
        findings = {"Settlement score by people": _describe_score(row), "Four-fifths rule": _describe_ratios(row)}
        tables = [_build_sizes_table(row), _build_rates_table(row), _build_ratios_table(row)]
    return Page("Selection audit", subtitle, [_build_findings_section(findings), Section("Results", [*tables, caveat])])


def _describe_score(row: Row) -> str:
    score = row.scores["settlement_score"]
    if len(row.groups) < 2:
        return "undefined, as fewer than two groups have people."
    if math.isnan(score.mean):
        return f"undefined, as {'everyone in the file' if row.scores['impressions'].mean else 'nobody'} was selected."
    spec = f".{choose_percent_decimals([100 * score.mean], 1)}%"
    return f"{score.mean:{spec}}, with a 95% interval of {score.low:{spec}} to {score.high:{spec}}."


def _describe_ratios(row: Row) -> str:
    """Classify each group's selection rate ratio by its whole interval, so that a small group is inconclusive."""
    reference = row.diagnostics["reference"]
    classes: dict[str, list[str]] = {"below 0.8": [], "above 1.25": [], "between 0.8 and 1.25": [], "inconclusive": []}
    below, above, between, inconclusive = classes.values()
    for group, scores in sorted(row.groups.items(), key=lambda item: -item[1]["visits"].mean):
        ratio = scores["selection_rate_ratio"]
        if group == reference:
            continue
        if ratio.high < FOUR_FIFTHS:
            below.append(f"{group} ({ratio.mean:.3g})")
        elif ratio.low > 1 / FOUR_FIFTHS:
            above.append(f"{group} ({ratio.mean:.3g})")
        else:
            (between if ratio.low >= FOUR_FIFTHS and ratio.high <= 1 / FOUR_FIFTHS else inconclusive).append(group)
    parts = []
    for name, groups in classes.items():
        listed = f"{name} for {', '.join(groups[:MAX_LISTED_GROUPS])}"
        if len(groups) > MAX_LISTED_GROUPS:
            parts.append(f"{listed} and {len(groups) - MAX_LISTED_GROUPS} more")
        elif groups:
            parts.append(listed)
    return f"The selection rate relative to {reference} is {'; '.join(parts) or 'undefined'}."


def _get_unit(row: Row) -> str:
    return "rows" if row.diagnostics["clustered"] else "people"


def _get_column(row: Row, name: str) -> list[Estimate]:
    return [scores[name] for scores in row.groups.values()]


def _list_rates(row: Row) -> list[str]:
    rates = [rate for rate in RATES if format_gap_name(rate) in row.scores]
    if "ctr" in rates and row.diagnostics["rates_from"] != "scores":  # the two are the same rate
        rates.remove("ctr" if row.diagnostics["rates_from"] == "outcomes" else "positive_predictive_value")
    return rates


def _build_sizes_table(row: Row) -> Table:
    unit = _get_unit(row)
    counts = ([format_people(e.mean) for e in _get_column(row, name)] for name in ("visits", "impressions"))
    shares = (format_percent_column(_get_column(row, name), 1) for name in ("audience_share", "impression_share"))
    rows = list(zip(row.groups, *counts, *shares, strict=True))
    return Table("Groups", ["group", unit, "selected", f"% of all {unit}", f"% of {unit} selected"], rows)


def _build_rates_table(row: Row) -> Table:
    columns = {"group": [*row.groups, "largest gap"]}
    for rate in _list_rates(row):
        columns[RATES[rate]] = format_percent_column([*_get_column(row, rate), row.scores[format_gap_name(rate)]])
    if row.diagnostics["estimator"] == "probability-weighted":
        columns["selection rate by regression"] = [
            *format_percent_column(_get_column(row, "regression_selection_rate")),
            "",
        ]
    rows = list(zip(*columns.values(), strict=True))
    is_expected = row.diagnostics["rates_from"] == "scores"
    note = "The error rates and the predictive value are expected from the scores, not observed." if is_expected else ""
    # With a chosen reference, the ratios replace the largest gap, which the smallest group tends to decide.
    rows = rows[:-1] if row.diagnostics["reference_given"] else rows
    return Table("Rates in %, with 95% intervals", list(columns), rows, note)


def _format_ratio(ratio: Estimate) -> str:
    return ratio.text(choose_percent_decimals([ratio.mean]))


def _build_ratios_table(row: Row) -> Table:
    rates, reference = _list_rates(row), row.diagnostics["reference"]
    rows = [
        [group, *(_format_ratio(scores[f"{rate}_ratio"]) for rate in rates)]
        for group, scores in row.groups.items()
        if group != reference
    ]
    return Table(f"Rate ratios to {reference}, with 95% intervals", ["group", *map(RATES.__getitem__, rates)], rows)


def _build_ads_table(rows: Sequence[Row], ad_count: int) -> Table:
    def find_over_represented(row: Row) -> str:
        skews = {name: own["impression_share"].mean - own["audience_share"].mean for name, own in row.groups.items()}
        return max(skews, key=skews.__getitem__) if row.scores["settlement_score"].mean > 1e-12 else ""

    cells = [
        [
            row.setting["ad"],
            find_over_represented(row),
            *format_percent_column([row.scores["settlement_score"]], 1),
            *(format_people(row.scores[name].mean) for name in ("people", "impressions")),
        ]
        for row in rows
    ]
    headings = ["ad", "skewed toward", "score, %", "people", f"{_get_unit(rows[0])} selected"]
    return Table(format_ads_title(len(rows), ad_count), headings, cells, label_column_count=2)


def _build_ad_groups_table(rows: Sequence[Row]) -> Table:
    rates = _list_rates(rows[0])
    cells = [
        [
            row.setting["ad"],
            group,
            _format_ratio(scores["selection_rate_ratio"]),
            *(format_percent_column([scores[rate]])[0] for rate in rates),
        ]
        for row in rows
        for group, scores in row.groups.items()
    ]
    headings = ["ad", "group", f"selection ratio to {rows[0].diagnostics['reference']}", *map(RATES.__getitem__, rates)]
    return Table("Rates in % by ad, with 95% intervals", headings, cells, label_column_count=2)
