"""The `audit` function, which validates its options and selects the kind of audit."""

from collections.abc import Iterable

from fairenvs.analysis.audits.ad_counts import CountOptions, read_ad_counts
from fairenvs.analysis.audits.eligible_shares import Eligible
from fairenvs.analysis.audits.keys import KeyOptions
from fairenvs.analysis.audits.people import PeopleOptions, read_people
from fairenvs.core.errors import InputError
from fairenvs.core.storage import FilePath, require_empty_directory
from fairenvs.core.validation import validate_bool
from fairenvs.readers.columns import list_names
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Cut, Group
from fairenvs.readers.options import FileOptions, Where, reject_options
lazy from fairenvs.analysis.audits.ad_result import AdAudit
lazy from fairenvs.analysis.audits.page import save_audit
lazy from fairenvs.analysis.audits.people_result import PeopleAudit, audit_people


def audit(
    file: Source,
    *,
    group: Group | None = None,
    ad: str | Iterable[str] | None = None,
    shown: str | None = None,
    score: str | None = None,
    click: str | None = None,
    clicks_for_all: bool = False,
    weight: str | None = None,
    survey_weight: str | None = None,
    group_probability: Iterable[str] | None = None,
    id: str | None = None,
    reference: str | None = None,
    impressions: str | None = None,
    eligible: Eligible | None = None,
    eligible_column: str | None = None,
    reach: str | None = None,
    spend: str | None = None,
    min_impressions: int | None = None,
    exclude_group: str | Iterable[str] | None = None,
    cut: Cut = None,
    where: Where = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    out: FilePath | None = None,
) -> PeopleAudit | AdAudit:
    """Measure how evenly ads or decisions were distributed, from people (`shown`) or from counts (`impressions`).

    Args:
        file: Paths or a DataFrame.
        group: The group column. Several are crossed.
        ad: The columns that together identify an ad. Each ad is audited separately.
        shown: Who was selected: a 0/1 column, or a comparison such as "decile_score>=5" or "risk=High".
        score: A column of predicted click probabilities, which gives expected error rates.
        click: A 0/1 column or a comparison such as "credit=1": the outcome of a person who was selected.
        clicks_for_all: `click` is the outcome of every person, selected or not. It takes precedence over `score`.
        weight: A column with the number of people in each row. Fractional ones get the intervals of `survey_weight`.
        survey_weight: Instead of `weight`, a column of sampling weights. Each row is then one observation.
        group_probability: Instead of `group`, one column of membership probabilities for each group.
        id: A column that identifies a person. The intervals are then clustered by person.
        reference: The group in the denominator of rate ratios. By default, the largest.
        impressions: A column of impression counts, or of each row's share of its ad's impressions.
        eligible: Each group's share of the eligible audience, as a mapping or as texts `GROUP=SHARE`.
        eligible_column: Instead of `eligible`, a column with the size or share of each row's eligible audience.
        reach: A column with the number of people reached.
        spend: A column with the amount spent.
        min_impressions: An ad with fewer impressions is left out of the coverage. By default, 1.
        exclude_group: Groups to leave out, such as "unknown".
        cut: For a numeric group column, a number of equal-width bins or a list of cut points.
        where: The rows to read.
        encoding: The encoding of text files.
        decimal: The decimal mark, "." or ",", where a column's values leave it ambiguous.
        sheet: The worksheet of a workbook.
        out: A new or empty directory for `report.html` and `summary.csv`.

    Returns:
        The audit, with `results`, `notes`, `summary()` and `to_json()`.
    """
    file_options = FileOptions(where=where, encoding=encoding, decimal=decimal, sheet=sheet)
    keys = KeyOptions(ad=list_names(ad), group=group, exclude_group=list_names(exclude_group), cut=cut)
    people_options = PeopleOptions(
        score=score,
        click=click,
        clicks_for_all=validate_bool(clicks_for_all, "`clicks_for_all`"),
        weight=weight,
        survey_weight=survey_weight,
        group_probability=group_probability,
        id=id,
        reference=reference,
    )
    count_options = CountOptions(
        eligible=eligible, eligible_column=eligible_column, reach=reach, spend=spend, min_impressions=min_impressions
    )
    if out is not None:
        require_empty_directory(out)
    result: PeopleAudit | AdAudit
    if impressions is not None and shown is None:
        reject_options(vars(people_options), "an audit with `shown`")
        counts = read_ad_counts(file, impressions, count_options, keys, file_options)
        result = AdAudit(counts, 1 if min_impressions is None else min_impressions)
    elif shown is not None and impressions is None:
        reject_options(vars(count_options), "an audit with `impressions`")
        result = audit_people(read_people(file, shown, people_options, keys, file_options), reference)
    else:
        raise InputError("Give either `shown`, for a file of people, or `impressions`, for counts by ad and group.")
    if out is not None:
        save_audit(result, out)
    return result
