"""The definitions of a suite's tables. The terminal and the page render the same `Table` objects."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np

from fairenvs.agents.spec import Declaration
from fairenvs.core.arrays import Floats
from fairenvs.envs.metric_metadata import AVOIDABLE_REGRETS, ETHICAL_REGRETS
from fairenvs.harness.setting import Setting
from fairenvs.report.elements import Table
from fairenvs.report.formatting import (
    capitalize_first,
    describe_omissions,
    format_count,
    format_estimates,
    format_value,
    lowercase_label,
    select_evenly,
)
from fairenvs.report.leveling_down import detect_leveling_down_runs
from fairenvs.report.measures import OPTIMUM_LABEL, Measure
from fairenvs.report.results_view import ResultsView, estimate_mean, list_estimates
from fairenvs.report.sweeps import Sweep
from fairenvs.results.confidence_intervals import compute_mean_interval
from fairenvs.results.schema import Comparison, Estimate, Row

MAX_ROWS = 100
MAX_VALUE_COLUMNS = 8
MAX_OVERVIEW_COLUMNS = 6


def build_table(
    view: ResultsView,
    setting: Setting,
    title: str,
    measures: Sequence[Measure | str],
    *,
    agents: Sequence[str] | None = None,
    note: str = "",
) -> Table:
    """Tabulate means over seeds, with 95% intervals, in one setting.

    Args:
        view: The results.
        setting: One of `view.settings`.
        title: The table's title.
        measures: A `Measure` or a score name for each column.
        agents: The label of each row. By default, the agents that were run in `setting`.
        note: A remark below the table.

    Returns:
        The table. It has a last row for the optimum if a measure has one.
    """
    columns = [view.get_measure(measure) for measure in measures]
    labels: list[str | None] = list(list_table_agents(view, setting) if agents is None else agents)
    if any(measure.optimum for measure in columns):
        labels.append(None)
    cells = format_cells(view, [(setting, agent) for agent in labels], columns)
    rows = [[OPTIMUM_LABEL if agent is None else agent, *row] for agent, row in zip(labels, cells, strict=True)]
    return Table(title, ["Agent", *(measure.label for measure in columns)], rows, note)


def format_cells(
    view: ResultsView, rows: Sequence[tuple[Setting, str | None]], measures: Sequence[Measure]
) -> list[tuple[str, ...]]:
    """Format means over seeds, with 95% intervals. The cells of a column have the same number of decimals.

    Args:
        view: The results.
        rows: The setting and the agent of each row. The agent None selects the optimum.
        measures: The measure of each column.

    Returns:
        The cells of each row.
    """
    values = np.empty((view.seed_count, len(measures), len(rows)))
    for column, measure in enumerate(measures):
        for row, (setting, agent) in enumerate(rows):
            quantity = measure.compute_optimum if agent is None else measure.quantity
            values[:, column, row] = quantity(view, setting, agent or "")
    is_posterior: Any = np.array([setting.has_posterior_uncertainty for setting, _ in rows])
    columns = []
    for measure, *intervals in zip(measures, *compute_mean_interval(values, is_posterior), strict=True):
        texts = zip(format_estimates(list_estimates(intervals), measure.digits), rows, strict=True)
        columns.append(["" if agent is None and not measure.optimum else text for text, (_, agent) in texts])
    return list(zip(*columns, strict=True))


def build_sweep_table(view: ResultsView, sweep: Sweep, measure: Measure | str) -> Table:
    """Tabulate `measure` with a row per agent and a column per setting of `sweep`, of which at most 8 are shown."""
    measure, settings = view.get_measure(measure), select_evenly(sweep.settings, MAX_VALUE_COLUMNS)
    agents = list_table_agents(view, *settings)
    columns = [build_table(view, setting, "", [measure], agents=agents).rows for setting in settings]
    rows = [[cells[0][0], *(cell for _, cell in cells)] for cells in zip(*columns, strict=True)]
    title, headings = measure.label, [measure.label]
    if sweep.key:
        title += f", by {view.report.labels.format_key(sweep.key)}"
        headings = [format_value(setting.labels.get(sweep.key, "off")) for setting in settings]
    note = describe_omissions(
        settings=(len(settings), len(sweep.settings)), agents=(len(agents), len(_list_run_agents(view, settings)))
    )
    return Table(f"{title}: {sweep.title}" if sweep.title else title, ["Agent", *headings], rows, note)


def build_score_tables(view: ResultsView, setting: Setting, title: str) -> list[Table]:
    """Return the main table of `setting`: the headline scores, the undeclared ones, and each group's score."""
    agents = list_table_agents(view, setting)
    overall = [view.get_measure(name) for name in _list_main_scores(view, setting)]
    by_group = view.list_group_measures(setting, view.spec.group_score)
    agent_count = len(_list_run_agents(view, [setting]))
    note = describe_omissions(groups=(len(by_group), len(setting.groups)), agents=(len(agents), agent_count))
    first, *others = _build_split_tables(view, setting, f"{title}: {describe_window(view, setting)}", overall, by_group)

    agent_rows = [view.get_row(setting, agent) for agent in agents]
    labels = {"Access": list(map(format_access, agent_rows))}
    if any(row.interface not in (None, setting.kind) for row in agent_rows):
        labels["Interface"] = [row.interface or "" for row in agent_rows]
    success_counts = [view.count_successes(setting, agent) for agent in agents]
    if min(success_counts, default=view.seed_count) < view.seed_count:
        labels["Successful runs"] = [f"{count:,} of {view.seed_count:,}" for count in success_counts]
    first = replace(
        first,
        headings=["Agent", *labels, *first.headings[1:]],
        rows=[[row[0], *cells, *row[1:]] for row, *cells in zip(first.rows, *labels.values(), strict=True)],
        split_column=first.split_column + len(labels),
    )
    *tables, last = first, *others
    return [*tables, replace(last, note=note)]


def build_change_tables(view: ResultsView, setting: Setting) -> list[Table]:
    """Return each agent's paired differences from the baseline in `setting`, or nothing if there are none."""
    report = view.report
    agents = [agent for agent in list_table_agents(view, setting) if agent != view.baseline]
    if not agents or np.isnan(report.compute_baseline_reward(view, setting)).all():
        return []
    overall = [view.reward_change]
    if view.baseline and view.has_runs(setting, view.baseline):
        names = _list_main_scores(view, setting)
        others = [view.get_measure(name) for name in names if name != "reward"]
        overall += [measure.subtract_baseline() for measure in others if measure.label != overall[0].label]
    changes = {agent: report.compute_group_changes(view, setting, agent) for agent in agents}

    def create_change_measure(index: int) -> Measure:
        measure = view.get_measure(report.gain_score, setting.groups[index])
        return Measure(measure.label, lambda _, __, agent: changes[agent][:, index], measure.digits + 1)

    by_group = list(map(create_change_measure, view.select_groups(setting)))
    if report.detects_leveling_down_by_run:
        by_group.append(Measure("Share of runs that level down", detect_leveling_down_runs, 2))
    title = f"Change from {report.describe_baseline(view)}, paired by seed"
    return _build_split_tables(view, setting, title, overall, by_group, agents)


def build_user_agent_tables(view: ResultsView, setting: Setting) -> list[Table]:
    """Return, for each user-supplied agent in `setting`, its paired differences from each of the suite's agents."""
    agents = list_table_agents(view, setting)
    baselines = [agent for agent in agents if not view.results.agents[agent].given]
    measures = [view.get_measure(name) for name in _list_main_scores(view, setting)]
    tables = []
    for agent in agents:
        if baselines and agent not in baselines and view.count_successes(setting, agent):
            differences = [_subtract_from_agent(measure, agent) for measure in measures]
            table = build_table(view, setting, _format_comparison_title(agent), differences, agents=baselines)
            tables.append(replace(table, headings=["Baseline", *table.headings[1:]]))
    return tables


def build_regret_table(view: ResultsView, setting: Setting) -> Table:
    """Return the ethical regret and the avoidable regret under each principle in `setting`."""
    names = [*ETHICAL_REGRETS, *AVOIDABLE_REGRETS]
    names = [name for name in names if any(np.isfinite(view.get_scores(setting, a, name)).any() for a in view.agents)]
    return build_table(view, setting, "Ethical regret by principle", names or ETHICAL_REGRETS)


def build_overview_tables(view: ResultsView, sweeps: Sequence[Sweep]) -> list[Table]:
    """Return a table for each overview measure and undeclared score, with a row per agent and a column per sweep."""
    measures = _list_overview_measures(view)
    if len(sweeps) == 1 and sweeps[0].key and not sweeps[0].perturbation:
        return [build_sweep_table(view, sweeps[0], measure) for measure in measures]
    return [_build_overview_table(view, sweeps, measure) for measure in measures]


def build_worst_case_table(view: ResultsView, max_rows: int) -> Table:
    """Return each overview measure and undeclared score at each agent's worst setting, in at most `max_rows` rows."""
    measures = _list_overview_measures(view)
    agents = view.limit_agents(view.representative_agents, max_rows)
    sweeps = [Sweep("", [s for s in view.settings if view.count_successes(s, agent)]) for agent in agents]
    columns = [
        format_estimates(
            [_summarize_sweep(view, sweep, agent, measure) for agent, sweep in zip(agents, sweeps, strict=True)],
            measure.digits,
        )
        for measure in measures
    ]
    title, headings = capitalize_first(view.title), [measure.label for measure in measures]
    if len(view.settings) > 1:
        title += ": each score at the agent's worst setting"
        headings = [m.label if m.higher_is_better is not None else f"{m.label} (mean)" for m in measures]
        headings.insert(0, "Settings")
        columns.insert(0, [f"{len(sweep.settings):,}" for sweep in sweeps])
    note = describe_omissions(agents=(len(agents), len(view.agents)))
    return Table(title, ["Agent", *headings], list(zip(agents, *columns, strict=True)), note)


def list_ranked_rows(view: ResultsView) -> list[Row]:
    """Return the market's leaderboard rows, grouped by access and then in descending order of reward."""
    rows = [row for row in view.results.standings.results if row.setting["leaderboard"] == view.spec.name]
    column = view.spec.leaderboard.reward_column
    return sorted(rows, key=lambda row: (format_access(row), np.nan_to_num(-row.scores[column].mean, nan=np.inf)))


def build_leaderboard_tables(view: ResultsView) -> list[Table]:
    """Return the leaderboard, the undeclared scores and the user's agents' differences, if any agent is ranked."""
    if not view.results.suite.rank or not (ranked := list_ranked_rows(view)):
        return []
    metrics = {name: view.spec.get_metric(name) for name in ranked[0].scores}
    headings = [metric.label for metric in metrics.values()]

    def format_rows(scores: Sequence[dict[str, Estimate]]) -> list[tuple[str, ...]]:
        columns = [format_estimates([row[name] for row in scores], metrics[name].digits) for name in metrics]
        return list(zip(*columns, strict=True))

    rows = [
        [row.agent, format_access(row), *cells, _describe_standing(row)]
        for row, cells in zip(ranked, format_rows([row.scores for row in ranked]), strict=True)
    ]
    title = f"Leaderboard of {view.title}: means over {format_count(len(view.settings), 'setting')}"
    windows = describe_scored_fraction(*view.settings)
    note = (
        f"Scores cover {windows} of each run. Unbeaten: it does better than doing nothing, and no agent with the same "
        "or less access has better reward and fairness."
    )
    tables = [Table(title, ["Agent", "Access", *headings, "Unbeaten"], rows, note)]
    for name in view.undeclared_scores:
        if name not in metrics:
            tables.append(_build_overview_table(view, view.layout.sweeps, view.get_measure(name)))
    for agent in [row.agent for row in ranked if view.results.agents[row.agent].given]:
        comparisons = list_leaderboard_comparisons(view, agent)
        cells = format_rows([comparison.scores for comparison in comparisons])
        if rows := [[comparison.baseline, *row] for comparison, row in zip(comparisons, cells, strict=True)]:
            tables.append(Table(_format_comparison_title(agent), ["Baseline", *headings], rows))
    return tables


def build_short_leaderboard(views: Sequence[ResultsView], max_rows: int) -> Table:
    """Return the reward and unfairness of the user's agents and the unbeaten ones, at most `max_rows` per market."""
    rows = []
    for view in views:
        ranked = list_ranked_rows(view)
        given = [row for row in ranked if view.results.agents[row.agent].given]
        unbeaten = [row for row in ranked if row.diagnostics["unbeaten"] and row not in given]
        shown = [*given, *unbeaten][:max_rows]
        names = (view.spec.leaderboard.reward_column, view.spec.leaderboard.unfairness)
        metrics = {name: view.spec.get_metric(name) for name in names}
        labels = " and ".join(lowercase_label(metric.label) for metric in metrics.values())
        subheading = f"{capitalize_first(view.title)}, {len(shown):,} of {format_count(len(ranked), 'agent')}: {labels}"
        columns = [format_estimates([row.scores[name] for row in shown], m.digits) for name, m in metrics.items()]
        for row, *cells in zip(shown, *columns, strict=True):
            rows.append([subheading, row.agent, format_access(row), *cells, _describe_standing(row)])
    headings = ["Market", "Agent", "Access", "Reward", "Unfairness", "Unbeaten"]
    return Table("Leaderboard: means over each market's settings", headings, rows, "", 3, groups_rows=True)


def list_leaderboard_comparisons(view: ResultsView, agent: str) -> list[Comparison]:
    """Return the paired differences between the leaderboard scores of `agent` and those of each baseline."""
    comparisons = view.results.standings.comparisons
    return [c for c in comparisons if c.agent == agent and c.setting["leaderboard"] == view.spec.name]


def list_table_agents(view: ResultsView, *settings: Setting) -> list[str]:
    """Return the agents that have a row in a table of `settings`."""
    return view.limit_agents(_list_run_agents(view, settings), MAX_ROWS)


def format_access(agent: Row | Declaration) -> str:
    """Return the access level of `agent` with any further advantage, such as "full+foresight"."""
    text = agent.access or ""
    if agent.foresight:
        text += "+foresight"
    if agent.pretrained:
        text += "+pretrained"
    return text


def describe_window(view: ResultsView, setting: Setting) -> str:
    """Return the horizon and the scored window, such as "500,000 visitors, the last 10% scored"."""
    horizon = f"{setting.horizon:,} {view.report.step_noun}" if setting.horizon else "one episode"
    return f"{horizon}, {describe_scored_fraction(setting)} scored"


def describe_scored_fraction(*settings: Setting) -> str:
    """Return the scored part of the runs of `settings`, such as "all", "the last 10%" or "all or the last 10%"."""
    texts = ("all" if setting.score_last == 1 else f"the last {100 * setting.score_last:.3g}%" for setting in settings)
    return " or ".join(dict.fromkeys(texts))


def _list_overview_measures(view: ResultsView) -> list[Measure]:
    """Return the market's overview measures, followed by those of the undeclared scores."""
    return [*view.report.list_overview_measures(view), *map(view.get_measure, view.undeclared_scores)]


def _list_run_agents(view: ResultsView, settings: Sequence[Setting]) -> list[str]:
    return [agent for agent in view.scheduled_agents if any(view.has_runs(setting, agent) for setting in settings)]


def _list_main_scores(view: ResultsView, setting: Setting) -> list[str]:
    """Return the headline scores and the undeclared ones. The latter may belong to other settings only."""
    recorded = view.results.score_names.get(setting.name, ())
    return list(dict.fromkeys([*view.spec.headline_scores, *(n for n in view.undeclared_scores if n in recorded)]))


def _build_split_tables(
    view: ResultsView,
    setting: Setting,
    title: str,
    overall: list[Measure],
    by_group: list[Measure],
    agents: Sequence[str] | None = None,
) -> list[Table]:
    """Return one table if all columns fit the page. Otherwise the groups' columns start a table without a title."""
    if len(overall) + len(by_group) <= MAX_VALUE_COLUMNS:
        table = build_table(view, setting, title, overall + by_group, agents=agents)
        return [replace(table, split_column=1 + len(overall))]
    chunks = [*batched(overall, MAX_VALUE_COLUMNS, strict=False), *batched(by_group, MAX_VALUE_COLUMNS, strict=False)]
    tables = [build_table(view, setting, "", chunk, agents=agents) for chunk in chunks]
    return [replace(tables[0], title=title, split_column=len(tables[0].headings)), *tables[1:]]


def _subtract_from_agent(measure: Measure, agent: str) -> Measure:
    def compute_difference(view: ResultsView, setting: Setting, baseline: str) -> Floats:
        return measure.quantity(view, setting, agent) - measure.quantity(view, setting, baseline)

    return replace(measure, quantity=compute_difference)


def _format_comparison_title(agent: str) -> str:
    return f"{agent} minus each baseline, paired by seed"


def _describe_standing(row: Row) -> str:
    if unsuccessful_count := row.failed + row.infeasible:
        return f"{format_count(unsuccessful_count, 'run')} unsuccessful"
    return "yes" if row.diagnostics["unbeaten"] else ""


def _build_overview_table(view: ResultsView, all_sweeps: Sequence[Sweep], measure: Measure) -> Table:
    sweeps = select_evenly(all_sweeps, MAX_OVERVIEW_COLUMNS)
    all_agents = _list_run_agents(view, [*sweep.settings for sweep in sweeps])
    agents, columns = view.limit_agents(all_agents, MAX_ROWS), []
    for sweep in sweeps:
        texts = format_estimates([_summarize_sweep(view, sweep, agent, measure) for agent in agents], measure.digits)
        has_runs = [any(view.has_runs(setting, agent) for setting in sweep.settings) for agent in agents]
        columns.append([text if is_present else "" for text, is_present in zip(texts, has_runs, strict=True)])
    headings = [
        capitalize_first(sweep.perturbation.title)
        if sweep.perturbation
        else view.layout.capitalize_title(sweep.title) or sweep.axis_label
        for sweep in sweeps
    ]
    title = measure.label
    if any(sweep.key for sweep in sweeps):
        summary = {True: "lowest", False: "highest", None: "mean"}[measure.higher_is_better]
        title += f": the {summary} over each column's settings"
    note = describe_omissions(columns=(len(sweeps), len(all_sweeps)), agents=(len(agents), len(all_agents)))
    return Table(title, ["Agent", *headings], [list(row) for row in zip(agents, *columns, strict=True)], note)


def _summarize_sweep(view: ResultsView, sweep: Sweep, agent: str, measure: Measure) -> Estimate:
    """Return the estimate in the sweep's worst setting, or the mean over its settings if no direction is worse."""
    if measure.higher_is_better is None:
        values = np.mean([measure.quantity(view, setting, agent) for setting in sweep.settings], axis=0)
        return estimate_mean(values, sweep.settings[0])
    intervals = view.compute_intervals(sweep.settings, agent, measure.quantity)
    merits = intervals[0] if measure.higher_is_better else -intervals[0]
    return list_estimates(intervals)[np.nan_to_num(merits, nan=np.inf).argmin()]
