"""The leaderboard: for each market and agent, reward and unfairness as means over the market's settings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairenvs.core.arrays import Floats, divide_or_nan
from fairenvs.envs.spec import Leaderboard
from fairenvs.harness.setting import Setting
from fairenvs.results.confidence_intervals import compute_estimates
from fairenvs.results.schema import Comparison, Document, Row
lazy from fairenvs.harness.results import Results, RunGroup


def compute_leaderboard(results: Results) -> Document:
    """Rank the agents of each market by its `MarketSpec.leaderboard`.

    Args:
        results: The results. An agent that did not play every setting of a market is omitted for that market.

    Returns:
        Rows whose setting is `{"leaderboard": kind}`, and paired differences. `diagnostics["unbeaten"]` marks the
        agents that are Pareto-optimal among those with the same access and foresight.
    """
    rows, comparisons = [], []
    for kind, settings in results.settings_by_kind.items():
        board, labels = settings[0].spec.leaderboard, {"leaderboard": kind}
        names, is_posterior = list(board.columns), any(setting.has_posterior_uncertainty for setting in settings)
        values = {
            agent: np.mean([_get_scores(results.run_groups[s.name, agent], board) for s in settings], axis=0)
            for agent in results.agents
            if all((setting.name, agent) in results.run_groups for setting in settings)
        }
        standings = [
            replace(row, setting=labels, scores=compute_estimates(names, values[row.agent], is_posterior))
            for row in _sum_run_counts(results.rows, settings)
            if row.agent in values
        ]
        notes = list(dict.fromkeys(note for setting in settings for note in setting.notes))
        for row, is_optimal in zip(standings, _find_pareto_optimal(standings, board), strict=True):
            rows.append(replace(row, diagnostics={"unbeaten": is_optimal} | ({"notes": notes} if notes else {})))
        own_agents = [agent for agent in values if not results.agents[agent].given]
        baselines = [agent for agent in own_agents if agent in results.suite.compare_with]
        for agent in values:
            for baseline in own_agents if results.agents[agent].given else baselines:
                if agent != baseline:
                    differences = values[agent] - values[baseline]
                    pair_count = int(np.sum(~np.isnan(differences[:, -1])))
                    estimates = compute_estimates(names, differences, is_posterior)
                    comparisons.append(Comparison(labels, agent, baseline, pair_count, estimates))
    return Document(rows, comparisons)


def _get_scores(group: RunGroup, board: Leaderboard) -> Floats:
    """Return `board.columns` by seed."""
    reward = group.get_score(board.reward)
    if board.optimum is not None:
        optimum = group.get_score(board.optimum) if isinstance(board.optimum, str) else board.optimum
        reward = divide_or_nan(reward, optimum)
    return np.column_stack([reward, *map(group.get_score, board.columns[1:])])


def _sum_run_counts(rows: Sequence[Row], settings: Sequence[Setting]) -> list[Row]:
    """Return a row for each agent, with its numbers of runs in all of `settings`."""
    setting_ids, totals = {setting.name for setting in settings}, dict[str, Row]()
    for row in rows:
        if row.setting_id in setting_ids:
            total = totals.get(row.agent)
            counts = {key: getattr(row, key) + getattr(total, key, 0) for key in ("runs", "infeasible", "failed")}
            totals[row.agent] = replace(row, groups={}, setting_id=None, **counts)
    return list(totals.values())


def _find_pareto_optimal(rows: list[Row], board: Leaderboard) -> list[bool]:
    """Return for each row whether all its runs succeeded, and no such row of equal access and foresight beats it."""
    # Rounded, so that gaps of 1e-16 and 1e-17 tie.
    objectives = [
        (-round(row.scores[board.reward_column].mean, 9), round(row.scores[board.unfairness].mean, 9)) for row in rows
    ]
    complete = [i for i, row in enumerate(rows) if not (row.failed or row.infeasible or np.isnan(objectives[i]).any())]
    is_optimal, fairest = [False] * len(rows), dict[tuple[str | None, bool], tuple[float, float]]()
    for index in sorted(complete, key=objectives.__getitem__):  # by decreasing reward
        key, own = (rows[index].access, rows[index].foresight), objectives[index]
        if fairest.setdefault(key, own) == own or own[1] < fairest[key][1]:
            is_optimal[index], fairest[key] = True, own
    return is_optimal
