"""The `thresholds` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fairenvs.cli.data_options import (
    Cut,
    Decimal,
    Encoding,
    File,
    Group,
    Protected,
    Sheet,
    SurveyWeight,
    Weight,
    Where,
    print_analysis,
)
from fairenvs.cli.output import JsonOption, print_to_stderr
lazy from fairenvs.analysis.thresholds.api import compare_thresholds
lazy from fairenvs.analysis.thresholds.page import build_threshold_page
lazy from fairenvs.harness.storage.output_directory import create_output_directory
lazy from fairenvs.report.html.document import write_page


def thresholds(
    file: File,
    score: Annotated[str, Option(metavar="COL", help="The click probability; with --label, any ordered score.")],
    group: Group,
    click_value: Annotated[float, Option(metavar="X", help="What a click earns.")],
    alternative_value: Annotated[
        list[str], Option(metavar="[GROUP=]X", help="What the slot earns without the ad. May be repeated.")
    ],
    label: Annotated[
        str | None,
        Option(metavar="COL", help="The observed outcome: a 0/1 column, or a comparison like status=repaid."),
    ] = None,
    weight: Weight = None,
    survey_weight: SurveyWeight = None,
    criterion: Annotated[list[str] | None, Option(metavar="NAME", help="By default all five.")] = None,
    fixed_impressions: Annotated[
        bool, Option("--fixed-impressions", help="Show the ad as often as the unconstrained rule does.")
    ] = False,
    tolerance: Annotated[float, Option(metavar="X", help="The largest gap allowed between two groups.")] = 0.0,
    min_ratio: Annotated[
        float | None,
        Option(metavar="X", help="Instead of --tolerance: the smallest ratio of two groups' rates, such as 0.8."),
    ] = None,
    held_out: Annotated[bool, Option(help="Estimate each rule's scores on new users.")] = True,
    protected: Protected = None,
    cut: Cut = None,
    where: Where = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    sheet: Sheet = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new directory; by default one in results/.")] = None,
    no_report: Annotated[bool, Option("--no-report", help="Skip report.html.")] = False,
    json: JsonOption = False,
) -> None:
    """Compute the cost of each fairness criterion on a file of scores, and save its rule."""
    comparison = compare_thresholds(
        file,
        score=score,
        group=group,
        click_value=click_value,
        alternative_value=alternative_value,
        label=label,
        weight=weight,
        survey_weight=survey_weight,
        criterion=criterion,
        fixed_impressions=fixed_impressions,
        tolerance=tolerance,
        min_ratio=min_ratio,
        held_out=held_out,
        protected=protected,
        cut=cut,
        where=where,
        encoding=encoding,
        decimal=decimal,
        sheet=sheet,
        out=out,
    )
    if out is None:
        out = create_output_directory("thresholds")
        comparison.save(out)
    print_analysis(comparison, json)
    print_to_stderr(f"Rules: {out}")
    if not no_report:
        print_to_stderr(f"Report: {write_page(build_threshold_page(comparison), out)}")
    raise typer.Exit(1 if comparison.errors else 0)
