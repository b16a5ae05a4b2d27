"""The `market` command."""

from pathlib import Path
from typing import Annotated
lazy import shlex

from typer import Option

from fairenvs.cli.data_options import (
    AssumeUnconfounded,
    Click,
    Cut,
    Decimal,
    Encoding,
    Feature,
    Group,
    Log,
    Offered,
    Propensity,
    Protected,
    Randomized,
    Sheet,
    Time,
    TimeFormat,
    Visits,
    Weight,
    Where,
    print_analysis,
)
from fairenvs.cli.output import JsonOption, print_to_stderr
from fairenvs.core.errors import InputError
lazy from fairenvs.analysis.estimation.api import MarketOptions, fit_market
lazy from fairenvs.analysis.estimation.ratings import RatingOptions, fit_ratings
lazy from fairenvs.analysis.logs.click_log import ClickLog, LogOptions
lazy from fairenvs.readers.options import FileOptions, reject_options


def market(
    log: Log,
    group: Group,
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the market, as JSON.")],
    item: Annotated[str | None, Option(metavar="COL", help="Of a log: the item that was shown.")] = None,
    click: Click = None,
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
    provider: Annotated[str | None, Option(metavar="COL", help="Of a log: the item's provider.")] = None,
    time: Time = None,
    randomized: Randomized = False,
    assume_unconfounded: AssumeUnconfounded = False,
    cut: Cut = None,
    where: Where = None,
    protected: Protected = None,
    shrink: Annotated[bool, Option(help="Shrink sparse cells toward the pooled rate.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the market that is in --out.")] = False,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    sheet: Sheet = None,
    time_format: TimeFormat = None,
    json: JsonOption = False,
) -> None:
    """Estimate a market from a click log or a table of ratings, for `run --market`."""
    file_options = FileOptions(where=where, encoding=encoding, decimal=decimal, sheet=sheet, time_format=time_format)
    market_options = MarketOptions(bins=bins, protected=protected, shrink=shrink, out=out, overwrite=overwrite)
    if ratings or rating:
        log_options = {
            "item": item,
            "click": click,
            "propensity": propensity,
            "visits": visits,
            "offered": offered,
            "provider": provider,
            "time": time,
            "time_format": time_format,
            "randomized": randomized,
            "assume_unconfounded": assume_unconfounded,
            "no_shrink": not shrink,
        }
        reject_options(log_options, "a click log")
        rating_options = RatingOptions(group=group, feature=feature, rating=rating, scale=scale, weight=weight, cut=cut)
        fit = fit_ratings(log, rating_options, file_options, market_options)
    elif item is None or click is None:
        raise InputError("A click log needs `item` and `click`. For a table of ratings, pass `ratings`.")
    else:
        reject_options({"scale": scale, "weight": weight}, "a table of ratings")
        options = LogOptions(
            group=group,
            item=item,
            click=click,
            propensity=propensity,
            visits=visits,
            offered=offered,
            provider=provider,
            time=time,
            feature=feature,
            cut=cut,
            randomized=randomized,
            assume_unconfounded=assume_unconfounded,
        )
        fit = fit_market(ClickLog(log, options, file_options, protected), market_options)
    print_analysis(fit.summary, json)
    suite = "proxies" if feature else "ethical-bandits"
    if provider:
        suite = "providers"
    print_to_stderr(f"Saved {out}. Next: fairenvs run {suite} --market {shlex.quote(str(out))}")
