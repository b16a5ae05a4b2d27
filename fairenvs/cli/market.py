"""The `market` command."""

from pathlib import Path
from typing import Annotated, Any
lazy import shlex
lazy import warnings

from typer import Option

from fairenvs.cli.data_options import (
    AssumeUnconfounded,
    Cut,
    Encoding,
    Feature,
    Group,
    Log,
    Offered,
    Propensity,
    Protected,
    Time,
    Visits,
    Weight,
    Where,
    print_analysis,
)
from fairenvs.cli.output import JsonOption, print_to_stderr
from fairenvs.core.errors import InputError
lazy from fairenvs.analysis.estimation.api import fit_market
lazy from fairenvs.analysis.estimation.ratings import market_from_ratings
lazy from fairenvs.analysis.estimation.summary import summarize_contextual_market
lazy from fairenvs.analysis.estimation.terminal import print_market
lazy from fairenvs.analysis.logs.click_log import ClickLog


def market(
    log: Log,
    group: Group,
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the market, as JSON.")],
    item: Annotated[str | None, Option(metavar="COL", help="Of a log: the item that was shown.")] = None,
    click: Annotated[str | None, Option(metavar="COL", help="Of a log: 0/1; with --visits, a count.")] = None,
    feature: Feature = None,
    bins: Annotated[int, Option(metavar="N", help="Of a log: the bins of a numeric feature.")] = 3,
    ratings: Annotated[
        bool, Option("--ratings", help="The file has a row per person, and all other columns are ratings of items.")
    ] = False,
    rating: Annotated[list[str] | None, Option(metavar="COL", help="Like --ratings, for these columns only.")] = None,
    scale: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="The ratings that mean a CTR of 0 and of 1.")
    ] = None,
    weight: Weight = None,
    propensity: Propensity = None,
    visits: Visits = None,
    offered: Offered = None,
    time: Time = None,
    assume_unconfounded: AssumeUnconfounded = False,
    cut: Cut = None,
    where: Where = None,
    protected: Protected = None,
    shrink: Annotated[bool, Option(help="Shrink sparse cells toward the pooled rate.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the market that is in --out.")] = False,
    encoding: Encoding = "utf-8",
    json: JsonOption = False,
) -> None:
    """Estimate a market from a click log or a table of ratings, for `run --market`."""
    reading: dict[str, Any] = {"group": group, "feature": feature, "cut": cut, "where": where, "encoding": encoding}
    saving: dict[str, Any] = {"protected": protected, "out": out, "overwrite": overwrite}
    columns: dict[str, Any] = {"propensity": propensity, "visits": visits, "offered": offered, "time": time}
    if ratings or rating:
        flags = {"assume_unconfounded": assume_unconfounded or None, "no_shrink": None if shrink else True}
        _reject_options(columns | flags | {"item": item, "click": click}, "a click log")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the summary repeats them
            result = market_from_ratings(log, rating=rating, scale=scale, weight=weight, **reading, **saving)
        summary = summarize_contextual_market(result, ", ".join(log), list(result.notes))
    elif item is None or click is None:
        raise InputError("A click log needs `item` and `click`. For a table of ratings, pass `ratings`.")
    else:
        _reject_options({"scale": scale, "weight": weight}, "a table of ratings")
        click_log = ClickLog(log, item=item, click=click, **reading, **columns)
        fit = fit_market(click_log, bins=bins, assume_unconfounded=assume_unconfounded, shrink=shrink, **saving)
        summary = fit.summary
    print_analysis(summary, print_market, json)
    suite = "proxies" if feature else "ethical-bandits"
    print_to_stderr(f"Saved {out}. Next: fairenvs run {suite} --market {shlex.quote(str(out))}")


def _reject_options(options: dict[str, Any], applies_to: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"`{name}` applies only to {applies_to}.")
