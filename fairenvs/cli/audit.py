"""The `audit` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fairenvs.cli.data_options import Cut, Decimal, Encoding, File, Sheet, SurveyWeight, Weight, Where, print_analysis
from fairenvs.cli.output import JsonOption, print_to_stderr
lazy import fairenvs.analysis.audits.api as audit_api


def audit(
    file: File,
    group: Annotated[
        list[str] | None, Option(metavar="COL", help="The group. Repeat it to cross several columns.")
    ] = None,
    ad: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Audit each ad separately. Repeat it for a key of several columns."),
    ] = None,
    impressions: Annotated[
        str | None,
        Option(metavar="COL", help="For counts by ad and group: the impressions, or their share of the ad's."),
    ] = None,
    eligible: Annotated[
        list[str] | None,
        Option(metavar="GROUP=SHARE", help="A group's share of the eligible audience. Repeat it for each group."),
    ] = None,
    eligible_column: Annotated[
        str | None,
        Option(metavar="COL", help="Instead of --eligible: the size or share of the row's eligible audience."),
    ] = None,
    reach: Annotated[str | None, Option(metavar="COL", help="The number of people reached.")] = None,
    spend: Annotated[str | None, Option(metavar="COL", help="The amount spent.")] = None,
    min_impressions: Annotated[
        int | None, Option(metavar="N", help="Leave ads with fewer impressions out of the coverage.")
    ] = None,
    shown: Annotated[
        str | None, Option(metavar="EXPRESSION", help='For a file of people: a 0/1 column, "decile>=5" or "risk=High".')
    ] = None,
    score: Annotated[str | None, Option(metavar="COL", help="The predicted click probability.")] = None,
    click: Annotated[
        str | None, Option(metavar="EXPRESSION", help='The outcome: a 0/1 column, "credit=1" or "spend>0".')
    ] = None,
    clicks_for_all: Annotated[
        bool, Option("--clicks-for-all", help="--click is the observed outcome of everyone, selected or not.")
    ] = False,
    weight: Weight = None,
    survey_weight: SurveyWeight = None,
    group_probability: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Instead of --group: a group's probability. Repeat it for each group."),
    ] = None,
    id: Annotated[str | None, Option(metavar="COL", help="The person, where one has several rows.")] = None,
    reference: Annotated[
        str | None, Option(metavar="GROUP", help="The denominator of rate ratios; by default the largest group.")
    ] = None,
    exclude_group: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out a group, such as unknown. May be repeated.")
    ] = None,
    cut: Cut = None,
    where: Where = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    sheet: Sheet = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new directory for report.html and summary.csv.")] = None,
    json: JsonOption = False,
) -> None:
    """Measure how evenly ads or decisions were distributed, from impression counts or a file of people."""
    result = audit_api.audit(
        file,
        group=group,
        ad=ad,
        impressions=impressions,
        eligible=eligible,
        eligible_column=eligible_column,
        reach=reach,
        spend=spend,
        min_impressions=min_impressions,
        shown=shown,
        score=score,
        click=click,
        clicks_for_all=clicks_for_all,
        weight=weight,
        survey_weight=survey_weight,
        group_probability=group_probability,
        id=id,
        reference=reference,
        exclude_group=exclude_group,
        cut=cut,
        where=where,
        encoding=encoding,
        decimal=decimal,
        sheet=sheet,
        out=out,
    )
    print_analysis(result, json)
    if out is not None:
        print_to_stderr(f"Report: {out / 'report.html'}\nTable: {out / 'summary.csv'}")
