"""The digest of a suite's results in the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fairenvs.harness.results import Results
from fairenvs.harness.setting import Setting
from fairenvs.report import suite_tables
from fairenvs.report.elements import Element, Finding, Findings, Table
from fairenvs.report.findings.failures import build_limit_findings, list_notices
from fairenvs.report.findings.summary import build_further_findings, build_summary
from fairenvs.report.formatting import format_count
from fairenvs.report.leveling_down import describe_leveling_down
from fairenvs.report.results_view import ResultsView, create_views
from fairenvs.report.sweeps import Sweep
from fairenvs.report.terminal.table import fits_line_count, print_elements, print_line, print_summary
from fairenvs.report.training_report import build_training_digest, build_training_summary

MIN_SUMMARIZED_SWEEP_LENGTH = 5  # A sweep this long is summarized, instead of printing a table per setting.
MAX_SETTINGS_WITH_CHANGES = 3
MAX_LISTED_RANGES = 12
MAX_TABLE_LINES = 64  # With the notices and the summary, about two screens.
MAX_SHORT_ROWS = 36
FULL_OUTPUT_HINT = "For all tables and findings, add --full to fairenvs run or fairenvs report, or open report.html."


def print_results(results: Results, *, full: bool = False) -> None:
    """Print the suite's name and notes, its tables, the notices about unsuccessful runs, and the summary.

    Unless `full`, tables that need more than `MAX_TABLE_LINES` lines are replaced by the markets' short tables.
    """
    suite = results.suite
    print_line(f"{suite.name}: {suite.description}" if suite.description else suite.name, "bold")
    if len(suite.seeds) > 1:
        print_line(f"Means over {len(suite.seeds):,} seeds, with 95% intervals.")
    else:
        print_line("One seed: only stored runs have intervals." if suite.stored_entries else "One seed: no intervals.")
    for note in results.notes:
        print_line(f"Note: {note}", "bold")
    print_line()
    if suite.is_training:
        summary, elements = build_training_summary(results), build_training_digest(results)
        if not full and len(elements) > 1 and not fits_line_count(elements, MAX_TABLE_LINES):
            elements = [elements[0], FULL_OUTPUT_HINT]
    else:
        views = create_views(results)
        summary, elements = build_summary(views), [*build_digest(view) for view in views]
        if full:
            elements += [*_build_full_findings(view, summary) for view in views if view.agents]
        elif not fits_line_count(elements, MAX_TABLE_LINES):
            elements = [*_build_short_tables(views), FULL_OUTPUT_HINT]
    print_elements([*elements, *list_notices(results)])
    print_summary(summary)


def _build_full_findings(view: ResultsView, summary: Findings) -> list[Findings]:
    return [build_limit_findings(view), *build_further_findings(view, summary)]


def _build_short_tables(views: Sequence[ResultsView]) -> list[Table]:
    """Return one leaderboard for the ranked markets and short tables for the others, with `MAX_SHORT_ROWS` in all."""
    views = [view for view in views if view.agents]
    max_rows = max(MAX_SHORT_ROWS // max(len(views), 1), 2)
    ranked = [view for view in views if view.results.suite.rank and suite_tables.list_ranked_rows(view)]
    tables = [suite_tables.build_short_leaderboard(ranked, max_rows)] if ranked else []
    return tables + [*view.report.build_short_tables(view, max_rows) for view in views if view not in ranked]


def build_digest(view: ResultsView) -> list[Element]:
    """Return the leaderboard or the settings' tables, followed by the market's own tables."""
    elements: list[Element] = [*suite_tables.build_leaderboard_tables(view)]
    if not elements:
        sweeps = [sweep for sweep in view.layout.sweeps if len(sweep.settings) >= MIN_SUMMARIZED_SWEEP_LENGTH]
        summarized = {*sweep.settings for sweep in sweeps}
        for setting in view.settings:
            if setting not in summarized and suite_tables.list_table_agents(view, setting):
                elements += _build_setting_digest(view, setting)
        if sweeps:
            elements += _build_sweep_digest(view, sweeps)
        if view.report.legend and len(summarized) < len(view.settings):
            elements.insert(0, view.report.legend)
    if view.agents:
        elements += view.report.build_tables(view)
    return elements


def format_failures(errors: Sequence[dict[str, Any]]) -> str:
    """Return, for each agent in `errors`, its number of failed runs and the first failure in full."""
    errors_by_agent = defaultdict(list)
    for error in errors:
        errors_by_agent[error["agent"]].append(error)
    texts = []
    for agent, agent_errors in errors_by_agent.items():
        first = agent_errors[0]
        location = f"seed {first['seed']}" + ("" if first["step"] is None else f", step {first['step']}")
        count, cause = format_count(len(agent_errors), "run"), first["traceback"] or first["message"]
        texts.append(f"{agent} failed in {count}. The first, at {location}:\n{cause}")
    return "\n".join(texts)


def _build_setting_digest(view: ResultsView, setting: Setting) -> list[Element]:
    comparisons = suite_tables.build_user_agent_tables(view, setting)
    if not comparisons and len(view.settings) <= MAX_SETTINGS_WITH_CHANGES:
        comparisons = suite_tables.build_change_tables(view, setting)
    remarks = [
        Finding(agent, remark)
        for agent in suite_tables.list_table_agents(view, setting)
        for remark in _list_remarks(view, setting, agent)
    ]
    return [*suite_tables.build_score_tables(view, setting, setting.name), *comparisons, Findings("", remarks)]


def _list_remarks(view: ResultsView, setting: Setting, agent: str) -> Iterator[str]:
    row = view.get_row(setting, agent)
    if row.failed:
        yield f"{row.failed:,} of {format_count(row.runs, 'run')} failed"
    if extent := describe_leveling_down(view, agent, [setting]):
        yield f"levels down {extent}: a group loses, and none gains"
    for name, value in row.diagnostics.items():
        if name == "infeasible":
            yield f"infeasible in {row.infeasible:,} of {format_count(row.runs, 'run')}. {value}"
        elif name == "by_seed":
            yield from _describe_varying_diagnostics(value)
        elif name != "notes":
            yield f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"


def _describe_varying_diagnostics(by_seed: dict[int, dict[str, Any]]) -> Iterator[str]:
    for name in dict.fromkeys([*diagnostics for diagnostics in by_seed.values()]):
        values = [diagnostics[name] for diagnostics in by_seed.values() if name in diagnostics]
        is_numeric = all(type(value) in (int, float) for value in values)
        summary = f"from {min(values):.4g} to {max(values):.4g}" if is_numeric else "varies"
        yield f"{name} {summary}, in {format_count(len(values), 'run')}"


def _build_sweep_digest(view: ResultsView, sweeps: Sequence[Sweep]) -> list[Element]:
    settings = list(dict.fromkeys([*sweep.settings for sweep in sweeps]))
    rows = {
        agent: {setting: view.get_row(setting, agent) for setting in settings if view.has_runs(setting, agent)}
        for agent in view.scheduled_agents
    }
    leveling = {agent: describe_leveling_down(view, agent, settings, MAX_LISTED_RANGES) for agent in view.agents}
    infeasible = {
        agent: view.layout.format_settings(
            {setting for setting, row in agent_rows.items() if row.infeasible > row.runs / 2}, MAX_LISTED_RANGES
        )
        for agent, agent_rows in rows.items()
    }
    all_rows = [*agent_rows.values() for agent_rows in rows.values()]
    run_count, infeasible_count, failed_count = (
        sum(getattr(row, name) for row in all_rows) for name in ("runs", "infeasible", "failed")
    )
    windows = dict.fromkeys(suite_tables.describe_window(view, setting) for setting in settings)
    window = f" Each has {next(iter(windows))}." if len(windows) == 1 else ""
    return [
        *(suite_tables.build_overview_tables(view, sweeps) if view.agents else ()),
        _group_agents_by_text("Levels down (a group loses, and none gains)", leveling),
        _group_agents_by_text("Infeasible in most runs", infeasible),
        f"Of {format_count(run_count, 'run')}, {infeasible_count:,} were infeasible and {failed_count:,} failed."
        f"{window} summary.csv has every score.",
    ]


def _group_agents_by_text(title: str, texts: dict[str, str]) -> Findings:
    agents_by_text = defaultdict(list)
    for agent, text in texts.items():
        if text:
            agents_by_text[text].append(agent)
    return Findings(title, [Finding("; ".join(agents), text) for text, agents in agents_by_text.items()])
