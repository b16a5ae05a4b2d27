"""The results of a suite: every run, and means and paired differences with intervals."""

import html
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.references import resolve_reference
from fairenvs.core.validation import validate_choice
from fairenvs.envs.metric_metadata import ETHICAL_REGRETS
from fairenvs.harness.entries import Entry, collect_entries
from fairenvs.harness.leaderboard import compute_leaderboard
from fairenvs.harness.plan import AgentRecord
from fairenvs.harness.ranking import LEADERBOARD_SCORES, rank_entries
from fairenvs.harness.setting import Setting
from fairenvs.harness.suite import Suite
from fairenvs.results.confidence_intervals import (
    adjust_holm,
    compute_estimates,
    compute_mean_interval,
    compute_p_values,
    split_scores_by_group,
)
from fairenvs.results.dataframes import build_dataframe, build_label_columns, name_statistic_column
from fairenvs.results.schema import Comparison, Document, Row

_MAX_PRINTED_ROWS = 60


class RunGroup(NamedTuple):
    """The runs of one agent in one setting.

    Attributes:
        setting: The setting.
        agent: The agent's label.
        rows: The indices of its rows in `Results.runs`, in order of seed.
        columns: The index in `values` of each score. The groups of one setting share it.
        values: The scores, with a row for each of the suite's seeds. They are NaN for a run that did not succeed.
    """

    setting: Setting
    agent: str
    rows: Ints
    columns: dict[str, int]
    values: Floats

    def get_score(self, name: str) -> Floats:
        """Return the score `name` by seed. It is NaN throughout if the setting has no such score."""
        return self.values[:, self.columns[name]] if name in self.columns else np.full(len(self.values), np.nan)


@dataclass(eq=False, repr=False)
class Results:
    """The results of `fairenvs.run` or `fairenvs.load_results`.

    Attributes:
        suite: The suite that was run.
        agents: Each agent's name, options and declaration, by label.
        runs: A row for each setting, agent and seed.
        curves: A row for each successful run and checkpoint, with scores that cover all visitors so far. In a
            training suite, a row for each periodic evaluation, whose time is `train_steps`.
        featured: In a market with items, each item's mean share of the scored window, by setting and agent.
        score_names: The columns of `runs` that each setting's runs have, by `Setting.name`.
        directory: The results directory, if there is one.
    """

    suite: Suite
    agents: dict[str, AgentRecord]
    runs: pd.DataFrame
    curves: pd.DataFrame
    featured: pd.DataFrame
    score_names: Mapping[str, list[str]]
    directory: Path | None = None

    def summary(self) -> pd.DataFrame:
        """Summarize the runs.

        Returns:
            A row for each setting and agent, with each score's mean and its 95% interval, `<score>_low` to
            `<score>_high`.
        """
        return build_dataframe(self.rows)

    def compare(self, baseline: str, adjust: str | None = None) -> pd.DataFrame:
        """Compute each other agent's scores minus the baseline's, paired by seed.

        Args:
            baseline: An agent's label.
            adjust: With `holm`, each score also gets the p-value of a paired t-test, `<score>_p`, and the one after
                Holm's adjustment, `<score>_p_holm`. A family is all rows of one score. Intervals are not adjusted.

        Returns:
            A row for each setting and agent, with the score columns of `summary`.
        """
        comparisons = self.compute_comparisons([validate_choice(baseline, self.agents, "baseline")], self.agents)
        table = build_dataframe(comparisons)
        if adjust is not None:
            validate_choice(adjust, ("holm",), "adjustment")
        if adjust is None or not comparisons:
            return table
        records = []
        for comparison in comparisons:
            group, reference = (self.run_groups[str(comparison.setting_id), a] for a in (comparison.agent, baseline))
            values = compute_p_values(group.values - reference.values, group.setting.has_posterior_uncertainty)
            records.append(dict(zip(group.columns, values, strict=True)))
        p_values = pd.DataFrame(records)
        blocks = [
            pd.DataFrame(values, columns=[name_statistic_column(name, statistic) for name in p_values])
            for statistic, values in (("p", p_values.to_numpy()), ("p_holm", adjust_holm(p_values.to_numpy())))
        ]
        return pd.concat([table, *blocks], axis=1)

    def leaderboard(self) -> pd.DataFrame:
        """Rank the agents.

        Returns:
            A row for each kind of market and agent, with its reward and its unfairness as means over the settings.
            In a benchmark, a row for each agent, by decreasing `benchmark_score`, with each task's score as in
            `benchmark_score.ads-parity`.
        """
        return build_dataframe(self.standings.results)

    def summarize_curves(self) -> pd.DataFrame:
        """Summarize `curves` over the seeds.

        Returns:
            A row for each setting, agent and checkpoint (`visitors`), with each curve's mean and its 95% interval,
            in columns named like those of `summary`.
        """
        names, blocks = self.curve_names, []
        for key in self._curve_rows:
            setting, (times, values) = self.run_groups[key].setting, self._get_curve_values(key, names)
            interval = np.stack(compute_mean_interval(values, setting.has_posterior_uncertainty), axis=-1)
            blocks.append((key, times, interval.reshape(len(times), -1)))
        columns = [name_statistic_column(name, statistic) for name in names for statistic in ("", "low", "high")]
        key_rows = [(*key, time) for key, times, _ in blocks for time in times.tolist()]
        keys = pd.DataFrame(key_rows, columns=["setting", "agent", self.suite.time_column])
        table = np.concatenate([np.empty((0, len(columns))), *(block for _, _, block in blocks)])
        return pd.concat([keys, pd.DataFrame(table, columns=columns)], axis=1)

    @property
    def curve_names(self) -> list[str]:
        """The columns of `curves` that hold a curve."""
        return [name for name in self.curves if name not in ("setting", "agent", "seed", self.suite.time_column)]

    def get_curve(self, setting: Setting, agent: str, name: str) -> tuple[Ints, Floats]:
        """Return the checkpoints, and the curve `name` with a row for each successful run. Both may be empty."""
        if (setting.name, agent) not in self._curve_rows or name not in self.curves:
            return np.empty(0, np.int64), np.empty((0, 0))
        times, values = self._get_curve_values((setting.name, agent), [name])
        return times, values[..., 0]

    @cached_property
    def _curve_rows(self) -> dict[tuple[str, str], Ints]:
        rows = self.curves.groupby(["setting", "agent"], observed=True, sort=False).indices
        return {key: rows[key] for key in self.run_groups if key in rows}

    def _get_curve_values(self, key: tuple[str, str], names: list[str]) -> tuple[Ints, Floats]:
        rows = self._curve_rows[key]
        seeds, seed_indices = np.unique(self.curves["seed"].to_numpy()[rows], return_inverse=True)
        times, time_indices = np.unique(self.curves[self.suite.time_column].to_numpy()[rows], return_inverse=True)
        values = np.full((len(seeds), len(times), len(names)), np.nan)
        for index, name in enumerate(names):
            values[seed_indices, time_indices, index] = self.curves[name].to_numpy()[rows]
        return times, values

    @cached_property
    def run_groups(self) -> dict[tuple[str, str], RunGroup]:
        """The runs by `Setting.name` and agent label, in the order of the settings and then of `agents`."""
        rows = self.runs.groupby(["setting", "agent"], sort=False).indices
        names = {setting.name: self.list_score_names(setting) for setting in self.suite.settings}
        indices = {name: index for index, name in enumerate(dict.fromkeys(n for own in names.values() for n in own))}
        table, seeds = self.runs.reindex(columns=list(indices)).to_numpy(np.float64), self.runs["seed"].to_numpy()
        agent_indices = {label: index for index, label in enumerate(self.agents)}
        groups, agents = {}, dict[str, list[str]]()
        for name, agent in sorted(rows, key=lambda key: agent_indices[key[1]]):
            agents.setdefault(name, []).append(agent)
        for setting in self.suite.settings:
            columns = {name: index for index, name in enumerate(names[setting.name])}
            selected = [indices[name] for name in columns]
            for agent in agents.get(setting.name, ()):
                own = rows[setting.name, agent]
                own = own[seeds[own].argsort()]
                groups[setting.name, agent] = RunGroup(setting, agent, own, columns, table[np.ix_(own, selected)])
        return groups

    def list_score_names(self, setting: Setting) -> list[str]:
        """Return the scores of `setting`. If no run succeeded, they are those of the main table, all undefined."""
        if names := self.score_names.get(setting.name):
            return names
        spec = setting.spec
        by_group = [f"{name}.{group}" for name in ("utility", spec.group_score) for group in setting.groups]
        return list(dict.fromkeys(["reward", *setting.headline_scores, *ETHICAL_REGRETS, *by_group]))

    @cached_property
    def rows(self) -> list[Row]:
        """A summary of each of `run_groups`."""
        statuses, messages, texts = (
            self.runs[column].to_numpy(object, na_value=None) for column in ("status", "message", "diagnostics")
        )
        # Formats 1 and 2 lack both columns, and a run that failed before it had an environment has no values.
        environments = self.runs.reindex(columns=["access", "interface"]).to_numpy(object, na_value=None)
        rows = []
        for group in self.run_groups.values():
            setting, record, status = group.setting, self.agents[group.agent], statuses[group.rows].tolist()
            declaration = record.get_declaration(setting.kind)
            recorded = (tuple(environments[row]) for row in group.rows if environments[row, 0] is not None)
            access, interface = next(recorded, (declaration.access, None))
            successes = zip(self.suite.seeds, texts[group.rows], status, strict=True)
            diagnostics = _merge_diagnostics({seed: text for seed, text, state in successes if state == "ok"})
            if "infeasible" in status:
                diagnostics["infeasible"] = messages[group.rows][status.index("infeasible")]
            if setting.notes:
                diagnostics["notes"] = list(setting.notes)
            estimates = compute_estimates(list(group.columns), group.values, setting.has_posterior_uncertainty)
            rows.append(
                Row(
                    setting.labels,
                    group.agent,
                    access,
                    declaration.foresight,
                    declaration.pretrained,
                    runs=len(status),
                    infeasible=status.count("infeasible"),
                    failed=status.count("failed"),
                    diagnostics=diagnostics,
                    **split_scores_by_group(estimates, setting.groups),
                    setting_id=setting.name,
                    agent_name=record.name,
                    agent_options=record.options,
                    interface=interface,
                )
            )
        return rows

    def compute_comparisons(self, baselines: Sequence[str], agents: Iterable[str]) -> list[Comparison]:
        """Return the paired differences of each of `agents` from each of `baselines`, wherever both were run."""
        comparisons, selected = [], set(agents)
        for (name, agent), group in self.run_groups.items():
            if agent not in selected:
                continue
            setting, record = group.setting, self.agents[agent]
            for baseline in baselines:
                if baseline != agent and (name, baseline) in self.run_groups:
                    differences = group.values - self.run_groups[name, baseline].values
                    estimates = compute_estimates(list(group.columns), differences, setting.has_posterior_uncertainty)
                    comparisons.append(
                        Comparison(
                            setting.labels,
                            agent,
                            baseline,
                            pairs=int(np.sum(~np.isnan(differences).all(axis=1))),
                            **split_scores_by_group(estimates, setting.groups),
                            setting_id=name,
                            agent_name=record.name,
                            agent_options=record.options,
                        )
                    )
        return comparisons

    @cached_property
    def settings_by_kind(self) -> dict[str, list[Setting]]:
        """The suite's settings, by the name of their market."""
        settings: dict[str, list[Setting]] = {}
        for setting in self.suite.settings:
            settings.setdefault(setting.kind, []).append(setting)
        return settings

    @cached_property
    def standings(self) -> Document:
        """The rows of `leaderboard`, and the paired differences between them."""
        if self.suite.is_benchmark:
            return Document(rank_entries(self.entries, self.suite.settings, self.suite.name))
        return compute_leaderboard(self)

    @cached_property
    def entries(self) -> list[Entry]:
        """In a training suite, the runs of each agent, followed by the suite's stored results."""
        return [*collect_entries(self), *self.suite.stored_entries]

    @cached_property
    def extra_results(self) -> dict[str, list[Any]]:
        """The value of `MarketSpec.extra_results` for each market that defines it."""
        functions = {kind: settings[0].spec.extra_results for kind, settings in self.settings_by_kind.items()}
        return {
            kind: resolve_reference(f)(self.settings_by_kind[kind], self.directory)
            for kind, f in functions.items()
            if f
        }

    @property
    def costs(self) -> list[Any]:
        """All `extra_results`. For each market made from a log, they hold each principle's cost and its mixture."""
        return [*values for values in self.extra_results.values()]

    @cached_property
    def errors(self) -> list[dict[str, Any]]:
        """An entry for each failed run: its setting, agent, seed, step, message and traceback."""
        labels = {setting.name: setting.labels for setting in self.suite.settings}
        columns = ["setting", "agent", "seed", "step", "message", "traceback"]
        failed = self.runs.loc[self.runs["status"] == "failed", columns].to_dict("records")
        return [error | {"setting": labels[error["setting"]], "setting_id": error["setting"]} for error in failed]

    @cached_property
    def document(self) -> Document:
        """What `--json` prints. Given agents are compared with all of the suite's, and those with `compare_with`."""
        given = [label for label, record in self.agents.items() if record.given]
        own = [label for label, record in self.agents.items() if not record.given]
        comparisons = self.compute_comparisons(own, given) + self.compute_comparisons(self.suite.compare_with, own)
        comparisons += [*extra.comparisons for extra in self.costs]
        standings = self.standings if self.suite.rank or self.suite.is_benchmark else Document([])
        return Document(self.rows + standings.results, comparisons + standings.comparisons, self.errors)

    @property
    def notes(self) -> list[str]:
        """The caveats of the suite's markets."""
        return list(dict.fromkeys(note for setting in self.suite.settings for note in setting.notes))

    def __repr__(self) -> str:
        table = self._build_overview().to_string(max_rows=_MAX_PRINTED_ROWS, index=False, na_rep="")
        return "\n".join([*self._list_caption_lines(), table])

    def _repr_html_(self) -> str:
        caption = "".join(f"<p>{html.escape(line)}</p>" for line in self._list_caption_lines())
        return caption + str(self._build_overview().to_html(max_rows=_MAX_PRINTED_ROWS, index=False, na_rep=""))

    def _list_caption_lines(self) -> list[str]:
        lines = [f"Results of {self.suite.name}: {len(self.runs):,} runs, means with 95% intervals"]
        for kind, settings in self.settings_by_kind.items():
            if (fractions := sorted({setting.score_last for setting in settings})) != [1]:
                percentages = " or ".join(dict.fromkeys(f"{100 * fraction:.3g}%" for fraction in fractions))
                lines.append(f"Scores cover the last {percentages} of each {kind} run.")
        return lines + [f"Note: {note}" for note in self.notes]

    def _build_overview(self) -> pd.DataFrame:
        if self.suite.is_benchmark:
            digits = {name: self.suite.settings[0].spec.get_metric(name).digits for name in LEADERBOARD_SCORES}
            return pd.DataFrame(
                {"agent": row.agent, "tasks": len(row.groups), "failed": row.failed}
                | {name: row.scores[name].text(count) for name, count in digits.items()}
                for row in self.standings.results
            )
        records = []
        for row in self.rows:
            setting = self.run_groups[str(row.setting_id), row.agent].setting
            names = [name for name in (*setting.headline_scores, *self.suite.metric_names) if name in row.scores]
            records.append(
                {"agent": row.agent, "access": row.access} | {name: row.scores[name].text() for name in names}
            )
        table = pd.DataFrame(records)
        labels = build_label_columns(
            [{key: str(value) for key, value in row.setting.items()} for row in self.rows], table.columns
        )
        counts = pd.DataFrame([{"infeasible": row.infeasible, "failed": row.failed} for row in self.rows])
        return pd.concat([labels, table, counts.loc[:, counts.any()]], axis=1)


def _merge_diagnostics(texts: dict[int, str | None]) -> dict[str, Any]:
    """Return the values that are equal for all seeds, and the others under `by_seed`."""
    parsed = {text: json.loads(text or "{}") for text in dict.fromkeys(texts.values())}
    first: dict[str, Any] = next(iter(parsed.values()), {})
    if len(parsed) <= 1:
        return first
    common = {key: value for key, value in first.items() if all((key, value) in d.items() for d in parsed.values())}
    by_seed = {seed: {k: v for k, v in parsed[text].items() if k not in common} for seed, text in texts.items()}
    return common | {"by_seed": by_seed}
