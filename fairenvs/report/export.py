"""`fairenvs.export`: the results of a suite as a table to publish."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from fairenvs.core.errors import InputError
from fairenvs.core.labels import escape_control_characters
from fairenvs.core.storage import FilePath, write_atomically
from fairenvs.core.validation import validate_choice, validate_integer
from fairenvs.harness.ranking import rank_entries
from fairenvs.harness.results import Results
from fairenvs.harness.setting import Setting, select_settings
from fairenvs.harness.storage.output_directory import load_results
from fairenvs.report.elements import Table
from fairenvs.report.formatting import choose_column_decimals, format_value
from fairenvs.report.suite_tables import describe_scored_fraction
from fairenvs.report.table_formats import SIGNIFICANCE_MARK, format_compact_latex, format_latex, format_markdown
from fairenvs.report.training_report import build_ranking_tables
from fairenvs.results.dataframes import build_dataframe, format_csv, name_statistic_column
from fairenvs.results.schema import Estimate

FORMATS = ("latex", "markdown", "csv")
SIGNIFICANCE_LEVEL = 0.05
MAX_DIGITS = 15


def export(
    results: Results | FilePath,
    format: str = "markdown",
    *,
    score: str | Iterable[str] | None = None,
    baseline: str | None = None,
    adjust: str | None = None,
    where: Mapping[str, Any] | None = None,
    digits: int | None = None,
    out: FilePath | None = None,
) -> str:
    """Format results as a table with a row for each setting and agent, and a column for each agent option.

    Args:
        results: The results, or their directory.
        format: `latex` (for booktabs), `markdown` or `csv`. The first two have a table for each kind of market.
        score: The scores to show, such as `reward` or `utility.minority`. By default, the market's headline scores
            and the user's metrics or, for a benchmark, its leaderboard.
        baseline: An agent's label. The table then holds the paired differences from it.
        adjust: With `holm`, differences are marked by their adjusted p-values. See `Results.compare`.
        where: Keeps the settings whose labels, or whose `kind`, have these values. A list allows several.
        digits: The number of decimal places. By default each score has its own.
        out: A file to write the table to.

    Returns:
        The table.
    """
    validate_choice(format, FORMATS, "format")
    digits = None if digits is None else validate_integer(digits, "digits", 0, MAX_DIGITS)
    if adjust is not None and baseline is None:
        raise InputError("`adjust` applies to paired differences, so it requires `baseline`.")
    results = results if isinstance(results, Results) else load_results(results)
    settings = select_settings(results.suite.settings, where or {})
    names = [score] if isinstance(score, str) else list(score or ())
    if results.suite.is_benchmark and not names and baseline is None:
        content = _export_ranking(results, settings, format, digits)
    else:
        content = _export_scores(results, settings, format, names, baseline, adjust, digits)
    if out is not None:
        write_atomically(out, content)
    return content.decode("utf-8-sig").replace("\r\n", "\n")


def _export_scores(
    results: Results,
    settings: list[Setting],
    format: str,
    names: list[str],
    baseline: str | None,
    adjust: str | None,
    digits: int | None,
) -> bytes:
    table = results.summary() if baseline is None else results.compare(baseline, adjust)
    if table.empty or (table := table[table["setting"].isin([setting.name for setting in settings])]).empty:
        raise InputError("The table would be empty: no selected setting has an agent to show.")
    played = set(table["setting"])
    settings_by_kind: dict[str, list[Setting]] = {}
    for setting in settings:
        if setting.name in played:
            settings_by_kind.setdefault(setting.kind, []).append(setting)
    scores = _select_scores(results, settings_by_kind, names)
    if format == "csv":
        distinct_scores = list(dict.fromkeys(name for own in scores.values() for name in own))
        return format_csv(_select_csv_columns(table, results, distinct_scores))
    tables = [
        _build_table(results, table, settings_by_kind[kind], own, digits, baseline) for kind, own in scores.items()
    ]
    return "\n".join(map(format_latex if format == "latex" else format_markdown, tables)).encode()


def _export_ranking(results: Results, settings: list[Setting], format: str, digits: int | None) -> bytes:
    """Format a benchmark's leaderboard over `settings`, and a second table of each task's score."""
    rows = rank_entries(results.entries, settings, results.suite.name)
    if format == "csv":
        return format_csv(build_dataframe(rows))
    if not (tables := build_ranking_tables(rows, settings, digits)):
        raise InputError("The table would be empty: no selected setting has an agent to show.")
    scope = f"{results.suite.name}, {len(settings)} of {len(results.suite.table['markets'])} tasks."
    tables[0] = replace(tables[0], note=f"{scope} {tables[0].note}")
    return "\n".join(map(format_compact_latex if format == "latex" else format_markdown, tables)).encode()


def _select_scores(results: Results, settings: dict[str, list[Setting]], requested: list[str]) -> dict[str, list[str]]:
    """Return the scores to show for each kind of market that has any."""
    available = {
        kind: dict.fromkeys(name for setting in own for name in results.list_score_names(setting))
        for kind, own in settings.items()
    }
    for name in requested:
        validate_choice(name, {**names for names in available.values()}, "score")
    selected = {}
    for kind, names in available.items():
        candidates = requested or [*settings[kind][0].headline_scores, *results.suite.metric_names]
        if own := [name for name in dict.fromkeys(candidates) if name in names]:
            selected[kind] = own
    return selected


def _select_csv_columns(table: pd.DataFrame, results: Results, scores: list[str]) -> pd.DataFrame:
    statistics = ("", "low", "high", "p", "p_holm")
    all_scores = {name for setting in results.suite.settings for name in results.list_score_names(setting)}
    score_columns = {name_statistic_column(name, statistic) for name in all_scores for statistic in statistics}
    keys = table[[column for column in table if column not in score_columns]].dropna(axis=1, how="all")
    selected = [name_statistic_column(name, statistic) for name in scores for statistic in statistics]
    return pd.concat([keys, table[[column for column in selected if column in table]]], axis=1)


def _build_table(
    results: Results,
    table: pd.DataFrame,
    settings: list[Setting],
    scores: list[str],
    digits: int | None,
    baseline: str | None,
) -> Table:
    by_name, spec = {setting.name: setting for setting in settings}, settings[0].spec
    records = table[table["setting"].isin(by_name)].to_dict("records")
    agents = [results.agents[record["agent"]] for record in records]
    label_keys = list(dict.fromkeys(key for setting in settings for key in setting.labels))
    varying_keys = [key for key in label_keys if len({str(setting.labels.get(key)) for setting in settings}) > 1]
    option_keys = list(dict.fromkeys(key for agent in agents for key in agent.options))
    columns = []
    for name in scores:
        base_name, _, group = name.partition(".")
        metric = spec.get_metric(base_name)
        means = [record[name] for record in records]
        own_digits = choose_column_decimals(means, metric.digits) if digits is None else digits
        columns.append((name, f"{metric.label}, {group}" if group else metric.label, own_digits))

    rows: list[list[str]] = []
    for record, agent in zip(records, agents, strict=True):
        has_default_label = agent.options and agent.label.startswith(f"{agent.name},")
        rows.append(
            [
                *(format_value(by_name[record["setting"]].labels.get(key, ""), exact=True) for key in varying_keys),
                agent.name if has_default_label else agent.label,
                *(format_value(agent.options.get(key, ""), exact=True) for key in option_keys),
                *(_format_cell(record, name, own_digits) for name, _, own_digits in columns),
            ]
        )
    headings = [*varying_keys, "Agent", *option_keys, *(heading for _, heading, _ in columns)]
    is_adjusted = name_statistic_column(scores[0], "p_holm") in table
    notes = _list_notes(results, settings, records, baseline, is_adjusted)
    note = "\n".join(map(escape_control_characters, notes))
    return Table("", headings, rows, note, label_column_count=len(headings) - len(columns))


def _format_cell(record: dict[str, Any], name: str, digits: int) -> str:
    estimate = Estimate(*(record[name_statistic_column(name, statistic)] for statistic in ("", "low", "high")))
    p_value = record.get(name_statistic_column(name, "p_holm"), math.nan)
    return estimate.text(digits) + (SIGNIFICANCE_MARK if p_value < SIGNIFICANCE_LEVEL else "")


def _list_notes(
    results: Results, settings: list[Setting], records: list[dict[str, Any]], baseline: str | None, is_adjusted: bool
) -> list[str]:
    seed_count = len(results.suite.seeds)
    subject = "Means" if baseline is None else f"Paired differences from {baseline}: means"
    caption = (
        f"{subject} over {seed_count:,} seeds, with 95% intervals." if seed_count > 1 else f"{subject} of one seed."
    )
    if len(settings) == 1:
        caption = f"{settings[0].name}. {caption}"
    if any(setting.score_last < 1 for setting in settings):
        caption += f" Scores cover {describe_scored_fraction(*settings)} of each run."
    if is_adjusted:
        caption += f" An asterisk marks p < {SIGNIFICANCE_LEVEL} after Holm's adjustment within each score."
    counts = [r["pairs"] if baseline else r["runs"] - r["infeasible"] - r["failed"] for r in records]
    if incomplete := [record["agent"] for record, count in zip(records, counts, strict=True) if count < seed_count]:
        caption += f" Failed and infeasible runs are omitted, for: {'; '.join(dict.fromkeys(incomplete))}."
    return [caption, *dict.fromkeys(note for setting in settings for note in setting.notes)]
