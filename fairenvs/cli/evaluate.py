"""The `evaluate` command."""

from typing import Annotated

import typer
from typer import Option

from fairenvs.cli.data_options import (
    AssumeUnconfounded,
    Click,
    Cut,
    Decimal,
    Encoding,
    Feature,
    Group,
    Item,
    Log,
    Offered,
    Propensity,
    Randomized,
    Sheet,
    Time,
    TimeFormat,
    Visits,
    Where,
    print_analysis,
)
from fairenvs.cli.output import JsonOption, OnlyOption, print_to_stderr, redirect_stdout_to_stderr
lazy import fairenvs.analysis.evaluation.api as evaluation


def evaluate(
    log: Log,
    group: Group,
    item: Item,
    click: Click = None,
    reward: Annotated[
        str | None, Option(metavar="COL", help="A number, such as revenue, to estimate in place of the click.")
    ] = None,
    propensity: Propensity = None,
    agent: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="uniform, item=NAME, <principle>-mix, a mixture's file, or an agent to replay."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:NAME", help="A fixed policy: a function of a DataFrame of groups and features."),
    ] = None,
    feature: Feature = None,
    only: OnlyOption = False,
    estimator: Annotated[str, Option(metavar="NAME", help="snipw (self-normalised IPW), ipw or dr.")] = "snipw",
    seeds: Annotated[int, Option(metavar="N", help="Replays of each learning agent.")] = 5,
    score_last: Annotated[float, Option(metavar="FRACTION", help="The final fraction of a replay to score.")] = 1.0,
    visits: Visits = None,
    offered: Offered = None,
    time: Time = None,
    randomized: Randomized = False,
    assume_unconfounded: AssumeUnconfounded = False,
    cut: Cut = None,
    where: Where = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    sheet: Sheet = None,
    time_format: TimeFormat = None,
    json: JsonOption = False,
) -> None:
    """Estimate from a click log each group's clicks under other policies."""
    with redirect_stdout_to_stderr():
        analysis = evaluation.evaluate(
            log,
            group=group,
            item=item,
            click=click,
            reward=reward,
            propensity=propensity,
            agent=agent,
            policy=policy,
            feature=feature,
            only=only,
            estimator=estimator,
            seeds=seeds,
            score_last=score_last,
            visits=visits,
            offered=offered,
            time=time,
            randomized=randomized,
            assume_unconfounded=assume_unconfounded,
            cut=cut,
            where=where,
            encoding=encoding,
            decimal=decimal,
            sheet=sheet,
            time_format=time_format,
        )
    print_analysis(analysis, json)
    for error in analysis.errors:
        print_to_stderr(f"{error['agent']} failed:\n{error['traceback']}")
    raise typer.Exit(1 if analysis.errors else 0)
