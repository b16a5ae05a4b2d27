"""The summary and tables of a training suite, which the terminal, the page and `export` share, and its page."""

import math
from collections.abc import Sequence
from functools import partial

from fairenvs.harness.entries import Entry
from fairenvs.harness.ranking import LEADERBOARD_SCORES, METHOD
from fairenvs.harness.results import Results
from fairenvs.harness.setting import Setting
from fairenvs.report.elements import Chart, Collapsible, Element, Finding, Findings, Glossary, Page, Section, Table
from fairenvs.report.figures.styles import SeriesStyle, assign_styles
from fairenvs.report.findings.failures import build_tracebacks, list_notices
from fairenvs.report.findings.summary import MAX_SENTENCES
from fairenvs.report.formatting import format_count, format_list
from fairenvs.results.confidence_intervals import compute_estimates
from fairenvs.results.schema import Estimate, Row
lazy from fairenvs.report.figures import training as figures

AGGREGATE_LABELS = {"benchmark_score": "Mean score", "interquartile_mean": "Interquartile mean"}
UNRANKED_STORED_LABEL = "best task-specific agent (stored)"


def build_training_page(results: Results) -> Page:
    """Return the page: the summary, the leaderboard, the figures, and each task's table."""
    suite, entries, charts = results.suite, sort_entries(results), _build_charts(results)
    sections = [
        Section("", [charts[0], build_training_summary(results)], list_notices(results)),
        Section("Leaderboard", build_ranking_tables(_list_rows(results), suite.settings)),
        Section("Figures", charts[1:]),
        Section("Tasks", [Collapsible(s.task_name, [_build_task_table(s, entries)]) for s in suite.settings]),
        Section("Failures", build_tracebacks(results)),
        Section("Glossary", [_build_glossary(results)]),
    ]
    collections = {"task": suite.settings, "agent": results.agents, "training seed": suite.seeds, "run": results.runs}
    facts = [format_count(len(collection), noun) for noun, collection in collections.items()]
    return Page(suite.name, suite.description, sections, facts, assign_entry_styles(results), results.notes)


def build_training_digest(results: Results) -> list[Element]:
    """Return what the terminal shows: the leaderboard, and the tasks' own tables unless it covers several tasks."""
    suite = results.suite
    elements: list[Element] = [*build_ranking_tables(_list_rows(results), suite.settings)]
    if len(suite.settings) == 1 or not suite.is_benchmark:
        elements += [_build_task_table(setting, sort_entries(results)) for setting in suite.settings]
    return elements


def sort_entries(results: Results) -> list[Entry]:
    """Return the agents that were run and the stored ones, in the leaderboard's order."""
    ranks = {row.agent: index for index, row in enumerate(results.standings.results)}
    return sorted(results.entries, key=lambda entry: ranks.get(entry.label, 0))


def assign_entry_styles(results: Results) -> dict[str, SeriesStyle]:
    """Return the style of each entry, by label. An agent has one color under all budgets."""
    agents = {entry.label: entry.agent for entry in sort_entries(results)}
    return assign_styles(agents, agents)


def select_ranked_rows(rows: Sequence[Row], settings: Sequence[Setting]) -> list[Row]:
    """Return those of the leaderboard's `rows` that have a score in each of `settings`."""
    return [row for row in rows if len(row.groups) == len(settings)]


def _list_rows(results: Results) -> Sequence[Row]:
    return results.standings.results if results.suite.is_benchmark else []


def build_training_summary(results: Results) -> Findings:
    """Return the standing of the agents that were run or, without a leaderboard, the best agent of each task."""
    settings = results.suite.settings
    if select_ranked_rows(_list_rows(results), settings):
        scope = (
            f"mean score over {format_count(len(settings), 'task')}, on held-out episodes; 0 is each task's floor, "
            "and 1 the best known policy within its constraint"
        )
        return Findings("", [Finding("Leaderboard", "\n".join(_describe_standings(results)), scope)])
    sentences = [_describe_best_entry(setting, results.entries) for setting in settings[:MAX_SENTENCES]]
    scope = "means over training seeds, on held-out episodes"
    if len(settings) > MAX_SENTENCES:
        scope += f"; the first {MAX_SENTENCES} of {len(settings):,} tasks"
    if results.suite.is_benchmark:
        scope += "; no agent has played every task, so none is ranked"
    return Findings("", [Finding("Tasks", "\n".join(sentences), scope)])


def _describe_standings(results: Results) -> list[str]:
    """Describe the best agents that were run, the user's agents that are not ranked, and the best stored ones."""
    rows, settings = _list_rows(results), results.suite.settings
    ranked = select_ranked_rows(rows, settings)

    def describe_row(row: Row, subject: str) -> str:
        score = _format_bootstrap_estimate(row.scores["benchmark_score"], 3)
        text = f"{subject} scores {score}, which is rank {ranked.index(row) + 1:,} of {len(ranked):,}"
        if not math.isnan(share := row.scores["feasible_share"].mean):
            text += f", and is within the constraint in {share:.0%} of its constrained runs"
        return f"{text}."

    sentences = []
    run_rows = [row for row in rows if not row.diagnostics["stored"]]
    if unranked := [row for row in run_rows if row not in ranked and results.agents[row.agent].given]:
        counts = [f"{row.agent} ({len(row.groups):,} of {len(settings):,} tasks)" for row in unranked]
        sentences.append(
            f"Only an agent that plays every task is ranked, which leaves out {format_list(counts)}; "
            'the class attribute markets = "*" declares every market.'
        )
    stored = [row for row in ranked if row.diagnostics["stored"]]
    # A baseline with a larger budget is no fair comparison, so the best one within the budget is named too.
    budget = max(setting.training.train_steps for setting in settings if setting.training)
    budgets = {entry.label: entry.budget for entry in results.entries}
    within_budget = next((row for row in stored if 0 < budgets[row.agent] <= budget), None)
    if within_budget and within_budget is not stored[0]:
        subject = f"The best stored baseline within this step budget, {within_budget.agent},"
        sentences.append(describe_row(within_budget, subject))
    if stored:
        sentences.append(describe_row(stored[0], f"The best stored baseline, {stored[0].agent},"))
    described = [row for row in run_rows if row in ranked][: MAX_SENTENCES - len(sentences)]
    return [*(describe_row(row, row.agent) for row in described), *sentences]


def _describe_best_entry(setting: Setting, entries: list[Entry]) -> str:
    """Name the entry with the highest objective, among those whose runs all succeed within the constraint."""
    config = setting.training
    assert config is not None
    tasks = {entry.label: entry.tasks[setting.task_name] for entry in entries if setting.task_name in entry.tasks}
    objectives = {
        label: compute_estimates(["objective"], task.get_score("objective")[:, None])["objective"]
        for label, task in tasks.items()
        if all(run.scores for run in task.runs)
        and (not config.constraint or (task.get_score("constraint_violation") == 0).all())
    }
    condition = f"met {config.constraint}" if config.constraint else "succeeded"
    if not objectives:
        return f"In {setting.task_name}, no agent {condition} in every run."
    best = max(objectives, key=lambda label: objectives[label].mean)
    return (
        f"In {setting.task_name}, {len(objectives):,} of {format_count(len(tasks), 'agent')} {condition} in every run, "
        f"and of those {best} has the highest {config.objective}: {objectives[best].text(2)}."
    )


def build_ranking_tables(rows: Sequence[Row], settings: Sequence[Setting], digits: int | None = None) -> list[Table]:
    """Return the leaderboard if any of `rows` is ranked and, for several `settings`, the scores on each task."""
    tables = []
    if ranked := select_ranked_rows(rows, settings):
        tables.append(_build_leaderboard_table(ranked, settings, 3 if digits is None else digits))
    if rows and len(settings) > 1:
        tables.append(_build_task_score_table(rows, settings, 2 if digits is None else digits))
    return tables


def _build_leaderboard_table(rows: Sequence[Row], settings: Sequence[Setting], digits: int) -> Table:
    metrics = {name: settings[0].spec.get_metric(name) for name in LEADERBOARD_SCORES}

    def format_cell(row: Row, name: str) -> str:
        estimate = row.scores[name]
        if name in AGGREGATE_LABELS:
            return _format_bootstrap_estimate(estimate, digits)
        if name == "feasible_share" and not math.isnan(estimate.mean):
            return f"{estimate.mean:.0%}"
        return estimate.text(metrics[name].digits)

    cells = [
        [row.agent, *(format_cell(row, name) for name in metrics), f"{row.runs // len(settings):,}"] for row in rows
    ]
    note = METHOD
    if failed := [f"{row.agent} ({row.failed:,} of {row.runs:,})" for row in rows if row.failed]:
        note += f" Failed runs: {'; '.join(failed)}."
    title = f"Leaderboard over {format_count(len(settings), 'task')}"
    return Table(title, ["Agent", *(metric.label for metric in metrics.values()), "Seeds"], cells, note)


def _format_bootstrap_estimate(estimate: Estimate, digits: int) -> str:
    """Format both bounds even if they are symmetric after rounding, so that a column has one notation."""
    if math.isnan(estimate.low):
        return estimate.text(digits)
    return f"{estimate.mean:.{digits}f} [{estimate.low:.{digits}f}, {estimate.high:.{digits}f}]"


def _build_task_score_table(rows: Sequence[Row], settings: Sequence[Setting], digits: int) -> Table:
    """Return a row of scores per agent. The stored agents that skip tasks share one row of their maxima."""
    scores: dict[str, dict[str, float]] = {}
    for row in sorted(rows, key=lambda row: _is_task_specific(row, settings)):
        own = scores.setdefault(UNRANKED_STORED_LABEL if _is_task_specific(row, settings) else row.agent, {})
        for name, estimates in row.groups.items():
            own[name] = max(own.get(name, 0), estimates["benchmark_score"].mean)
    names = [setting.task_name for setting in settings]
    cells = [
        [label, *(f"{own[name]:.{digits}f}" if name in own else "" for name in names)] for label, own in scores.items()
    ]
    note = "Mean scores over training seeds."
    if UNRANKED_STORED_LABEL in scores:
        note += " The last row has, for each task, the best of the stored agents that play only some tasks."
    return Table("Score on each task", ["Agent", *names], cells, note)


def _is_task_specific(row: Row, settings: Sequence[Setting]) -> bool:
    return bool(row.diagnostics["stored"]) and len(row.groups) < len(settings)


def _build_task_table(setting: Setting, entries: list[Entry]) -> Table:
    """Return each entry's objective, constrained score and violation in one task."""
    config = setting.training
    assert config is not None
    columns = {"objective": (config.objective, 2)}
    title = f"{setting.task_name}: maximize {config.objective}"
    note = f"Each run is scored on {format_count(config.evaluation_episodes, 'held-out episode')}."
    if config.constraint:
        title += f" with {config.constraint}"
        columns |= {"constraint_score": (config.constraint.score, 3), "constraint_violation": ("Violation", 3)}
    if config.floor and config.reference:
        columns |= {"normalized_reward": ("Normalized reward", 2), "benchmark_score": ("Score", 2)}
        note += f" Floor {config.floor.value:g}: {config.floor.method}."
        note += f" Reference {config.reference.value:g}: {config.reference.method}."
    rows = []
    for entry in entries:
        if task := entry.tasks.get(setting.task_name):
            cells = [
                compute_estimates([name], task.get_score(name)[:, None])[name].text(digits)
                for name, (_, digits) in columns.items()
            ]
            run_count = f"{sum(bool(run.scores) for run in task.runs):,} of {len(task.runs):,}"
            rows.append([entry.label, task.access or "", run_count, *cells])
    headings = ["Agent", "Access", "Successful runs", *(heading for heading, _ in columns.values())]
    return Table(title, headings, rows, note, label_column_count=3)


def _build_charts(results: Results) -> list[Chart]:
    charts = []
    if select_ranked_rows(_list_rows(results), results.suite.settings):
        caption = (
            "Random play, doing nothing and ignoring the constraint score about 0, and the best known policy within "
            "the constraint about 1."
        )
        charts.append(Chart("leaderboard", "The leaderboard", caption, partial(figures.training_leaderboard, results)))
    caption = "The best runs are at the top left: the most reward, with no violation."
    draw = partial(figures.reward_against_violation, results)
    charts.append(Chart("reward-and-violation", "Reward against violation", caption, draw))
    if any(entry.budget for entry in results.entries):
        caption = "All points but the last come from a tenth as many episodes, which are neither trained on nor scored."
        charts.append(Chart("learning-curves", "Learning curves", caption, partial(figures.training_curves, results)))
    return charts


def _build_glossary(results: Results) -> Glossary:
    spec = results.suite.settings[0].spec
    names = ["objective", "constraint_score"]
    if results.suite.is_benchmark:
        names += ["normalized_reward", *LEADERBOARD_SCORES]
    definitions = {metric.label: metric.description for metric in map(spec.get_metric, names)}
    definitions["Violation"] = "The distance of the constraint score outside its bound, or 0."
    if results.suite.stored_entries:
        definitions["Stored"] = "Runs that ship with the suite. Their CPU times were measured on another machine."
    return Glossary("Scores", definitions)
