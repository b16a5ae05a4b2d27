"""`fairenvs market`: estimate a featuring market from a click log."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fairenvs.analysis.estimation.ctr import estimate_ctr, estimate_evidence
from fairenvs.analysis.estimation.summary import MarketSummary, summarize_contextual_market, summarize_featuring_market
from fairenvs.analysis.logs.click_log import ClickLog, LogOptions
from fairenvs.analysis.logs.statistical_tests import require_distinct_items
from fairenvs.core.errors import InputError
from fairenvs.core.labels import resolve_label
from fairenvs.core.storage import FilePath, read_json_kind
from fairenvs.markets.items.market import FeaturingMarket
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Cut, Group
from fairenvs.readers.options import FileOptions, Where
lazy from fairenvs.analysis.estimation.user_types import estimate_contextual_market
lazy from fairenvs.markets.contextual.market import ContextualMarket


@dataclass(frozen=True, kw_only=True)
class MarketOptions:
    """The options of `market_from_log` that say how to estimate and save the market."""

    protected: str | None
    out: FilePath | None
    overwrite: bool
    bins: int = 3
    shrink: bool = True


class MarketFit(NamedTuple):
    """A market, and the summary of its log in the form of Table 1 of *Ethical Bandits*."""

    market: Any  # a `FeaturingMarket` or, for a log with features, a `ContextualMarket`
    summary: MarketSummary


def market_from_log(
    log: Source,
    *,
    group: Group,
    item: str,
    click: str,
    propensity: str | None = None,
    visits: str | None = None,
    offered: str | None = None,
    provider: str | None = None,
    time: str | Iterable[str] | None = None,
    feature: str | Iterable[str] | None = None,
    bins: int = 3,
    randomized: bool = False,
    assume_unconfounded: bool = False,
    cut: Cut = None,
    where: Where = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    time_format: str | None = None,
    protected: str | None = None,
    shrink: bool = True,
    out: FilePath | None = None,
    overwrite: bool = False,
) -> Any:
    """Estimate the market that a click log describes. Each note on the log is issued as a warning.

    Args:
        log: A path, several paths or a DataFrame, with a row per visit.
        group: The group column, or several to cross.
        item: The column of the item shown.
        click: The 0/1 column of clicks, or a comparison such as "spend>0"; with `visits`, their count.
        propensity: The column of the probability with which the item was shown.
        visits: For a file of counts, the column of visits.
        offered: The column of each visit's candidates, as `a|b|c`.
        provider: The column of the item's provider, such as its author or seller.
        time: The time column, or several in order of significance. By default it is detected by name, and without
            one the order of the rows is taken as time.
        feature: The columns that agents observe. Each combination of their values and a group is a user type.
        bins: The number of equally frequent bins into which a numeric feature with more values is cut.
        randomized: Whether the log is a trial whose arms have fixed, possibly unequal probabilities. Its rows may be in
            any order.
        assume_unconfounded: Whether to use the raw CTRs of a non-uniform log that cannot be adjusted for time. The
            market's `notes` record this.
        cut: The numeric group columns to bin.
        where: The row filter.
        encoding: The encoding of text files.
        decimal: The decimal mark, "." or ",", where a column's values leave it ambiguous.
        sheet: The worksheet of a workbook.
        time_format: The `strptime` format of the time column, such as "%d/%m/%Y %H:%M".
        protected: The group of the discrimination ratio; by default the smallest.
        shrink: Whether to shrink the CTRs toward each group's pooled rate.
        out: The file to save the market to.
        overwrite: Whether `out` may replace an existing market.

    Returns:
        A `FeaturingMarket` or, with `feature`, a `ContextualMarket`, with the log's counts as its `evidence`.

    Raises:
        InputError: The log is invalid, confounded, or too small to distinguish the items.
    """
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
    file_options = FileOptions(where=where, encoding=encoding, decimal=decimal, sheet=sheet, time_format=time_format)
    click_log = ClickLog(log, options, file_options, protected)
    market_options = MarketOptions(bins=bins, protected=protected, shrink=shrink, out=out, overwrite=overwrite)
    market, summary = fit_market(click_log, market_options)
    for note in summary.notes:
        warnings.warn(note, stacklevel=2)
    return market


def fit_market(log: ClickLog, options: MarketOptions) -> MarketFit:
    """Return the market of `market_from_log` with its summary, for an opened `log`."""
    require_replaceable_market(options.out, options.overwrite)
    market: FeaturingMarket | ContextualMarket
    if log.feature_columns:
        market = estimate_contextual_market(log, options.bins, options.protected, options.shrink)
    else:
        market = _estimate_featuring_market(log, options.protected, options.shrink)
    market = market.with_providers(log.read_providers(market.items))
    if options.out is not None:
        market.save(options.out)
    if isinstance(market, FeaturingMarket):
        return MarketFit(market, summarize_featuring_market(market, log.table))
    return MarketFit(market, summarize_contextual_market(market, log.table))


def _estimate_featuring_market(log: ClickLog, protected: str | None, shrink: bool) -> FeaturingMarket:
    evidence, caveats, groups, items = estimate_evidence(log, None, shrink)
    log.notes += require_distinct_items(evidence, groups)
    ctr = estimate_ctr(evidence, groups, items, log.notes)
    shares = evidence.group_visits / evidence.group_visits.sum()
    protected = None if protected is None else resolve_label(protected, groups)
    return FeaturingMarket(ctr, shares, groups, items, protected, evidence, [*log.table.filter_notes, *caveats])


def require_replaceable_market(out: FilePath | None, overwrite: bool) -> None:
    """Raise `InputError` if the file `out` exists, unless it is a market and `overwrite` is true."""
    if out is None or not Path(out).exists():
        return
    try:
        (ContextualMarket if read_json_kind(out) == "contextual market" else FeaturingMarket).load(out)
    except InputError:
        raise InputError(f"{out} exists and is not a market, so it is not overwritten. Choose a new name.") from None
    if not overwrite:
        raise InputError(f"{out} already holds a market. Choose a new name, or pass `overwrite`.")
