"""`fairenvs evaluate`: off-policy evaluation of each group's CTR, from a click log alone."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fairenvs.analysis.evaluation.cross_fitting import FOLDS, CrossFitting
from fairenvs.analysis.evaluation.estimators import ESTIMATORS, Moments
from fairenvs.analysis.evaluation.policies import (
    FITTED_MIXTURES,
    ITEM_PREFIX,
    FixedPolicy,
    parse_policies,
    parse_visitor_policies,
)
from fairenvs.analysis.evaluation.result import LOGGED, Evaluation, EvaluationTable, Failure
from fairenvs.analysis.evaluation.row_moments import RowMoments
from fairenvs.analysis.logs.click_log import ClickLog, LogOptions, LogRows
from fairenvs.analysis.logs.logging_policy import LoggingPolicy, infer_logging_policy
from fairenvs.analysis.logs.statistical_tests import require_distinct_items, require_two_items
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.labels import resolve_label
from fairenvs.core.validation import validate_bool, validate_choice, validate_float, validate_integer
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.markets.items.mixture_file import LogDigest, compute_log_digest, label_weights, load_mixture
from fairenvs.readers.file_formats import Source
from fairenvs.readers.grouping import Cut, Group
from fairenvs.readers.options import FileOptions, Where
lazy from fairenvs.analysis.evaluation.contextual_log import ContextualLog
lazy from fairenvs.analysis.evaluation.replay import Replay, ReplayedAgent

MAX_SEEDS = 255  # a replay counts each visit's matches in one byte
MAX_LISTED_ARMS = 10  # up to this many items, each is a baseline of a trial or of a log with rewards


def evaluate(
    log: Source,
    *,
    group: Group,
    item: str,
    click: str | None = None,
    reward: str | None = None,
    propensity: str | None = None,
    agent: Any = (),
    agents: Any = (),
    policy: Any = None,
    feature: str | Iterable[str] | None = None,
    only: bool = False,
    estimator: str = "snipw",
    seeds: int = 5,
    score_last: float = 1.0,
    visits: str | None = None,
    offered: str | None = None,
    time: str | Iterable[str] | None = None,
    randomized: bool = False,
    assume_unconfounded: bool = False,
    cut: Cut = None,
    where: Where = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    time_format: str | None = None,
) -> Evaluation:
    """Estimate each policy's clicks or reward per visit, overall and by group, and its gain over the logged policy.

    Args:
        log: A path, several paths or a DataFrame, with a row per visit.
        group: The group column, or several to cross.
        item: The column of the item shown.
        click: The 0/1 column of clicks, or a comparison such as "spend>0"; with `visits`, their count.
        reward: A numeric column, such as revenue, to estimate in place of the click.
        propensity: The column of the probability with which the item was shown.
        agent: The policies to add to the baselines. `uniform`, `item=NAME`, `<principle>-mix` and a mixture's JSON
            file are estimated by reweighting. Any other agent is replayed.
        agents: The same, as in `run`.
        policy: Fixed policies that depend on the visitor, to estimate by reweighting: one, a list or a mapping by
            label. Each is a `FeaturePolicy`, or a function or its `"file.py:name"`. The function takes a DataFrame of
            visitors with the group and `feature` columns. It returns an item name per row, or a DataFrame of
            probabilities with a column per item.
        feature: The columns that contextual agents and `policy` observe.
        only: Whether to omit the baselines other than `logged`.
        estimator: `snipw`, `ipw` or `dr`.
        seeds: The number of replays of each agent.
        score_last: The final fraction of the log that a replay is scored on.
        visits: For a file of counts, the column of visits.
        offered: The column of each visit's candidates, as `a|b|c`.
        time: The time column, as in `market_from_log`.
        randomized: Whether the log is a trial whose arms have fixed, possibly unequal probabilities. Its rows may be in
            any order.
        assume_unconfounded: Whether to accept a non-uniform log that cannot be adjusted for time, with a note.
        cut: The numeric group columns to bin.
        where: The row filter.
        encoding: The encoding of text files.
        decimal: The decimal mark, "." or ",", where a column's values leave it ambiguous.
        sheet: The worksheet of a workbook.
        time_format: The `strptime` format of the time column, such as "%d/%m/%Y %H:%M".

    Returns:
        A row for each policy, starting with `logged`, and in `errors` each agent that raised an exception.
    """
    estimator = validate_choice(str(estimator).lower(), ESTIMATORS, "estimator")
    seeds = validate_integer(seeds, "seeds", 1, MAX_SEEDS)
    score_last = validate_float(score_last, "score_last", 0, 1, above=True)
    policies = parse_policies(agent, estimator) | parse_policies(agents, estimator)
    visitor_policies = {} if policy is None else parse_visitor_policies(policy)
    if validate_bool(only, "only") and not (policies or visitor_policies):
        raise InputError("`only` requires at least one `agent` or `policy`.")
    if duplicates := visitor_policies.keys() & {*policies, LOGGED, "uniform", *FITTED_MIXTURES}:
        raise InputError(f"The label {min(duplicates)!r} is taken. Pass `policy` as a mapping from labels to policies.")
    options = LogOptions(
        group=group,
        item=item,
        click=click,
        reward=reward,
        propensity=propensity,
        visits=visits,
        offered=offered,
        time=time,
        feature=feature,
        cut=cut,
        randomized=randomized,
        assume_unconfounded=assume_unconfounded,
    )
    file_options = FileOptions(where=where, encoding=encoding, decimal=decimal, sheet=sheet, time_format=time_format)
    click_log = ClickLog(log, options, file_options)
    contextual = None
    if click_log.feature_columns or visitor_policies:
        contextual = ContextualLog(click_log)
        rows, logging_policy = contextual.rows, contextual.logging_policy
    else:
        rows = click_log.build_rows(click_log.read_columns())
        logging_policy = infer_logging_policy(click_log, rows, split_by_weight=True)
    needs_replay = not all(isinstance(entry, FixedPolicy) for entry in policies.values())
    needs_rows = needs_replay or reward is not None or contextual is not None
    evaluator = _Evaluator(click_log, logging_policy, rows if needs_rows else None, contextual)
    del rows, logging_policy
    baselines = [LOGGED] if only else evaluator.list_baselines()
    for label, entry in (parse_policies(baselines, estimator) | policies).items():
        if isinstance(entry, FixedPolicy):
            evaluator.estimate_policy(label, entry)
        else:
            evaluator.replay_agent(entry, seeds, score_last)
    for label, entry in visitor_policies.items():
        evaluator.estimate_visitor_policy(label, entry, estimator)
    return evaluator.table.build_analysis()


class _Evaluator:
    """Evaluates policies on one log. `rows` is None unless a replay, rewards or a visitor's policy need them."""

    def __init__(
        self, log: ClickLog, logging_policy: LoggingPolicy, rows: LogRows | None, contextual: ContextualLog | None
    ) -> None:
        self._log, self._rows, self._contextual = log, rows, contextual
        self._visits, self._nonuniformity = logging_policy.visits, logging_policy.nonuniformity
        log.notes += logging_policy.caveats
        if not self._visits.candidate_sets.is_constant:
            log.notes.append(
                "The items offered change within this log. Each policy chooses among those offered, and a mixture "
                "that has none of them chooses uniformly."
            )
        self._propensities = None if rows is None else logging_policy.propensities
        self._has_rewards = log.options.reward is not None
        self._cross_fitting = self._row_moments if self._has_rewards else CrossFitting(self._visits)
        self.table = EvaluationTable(log, self._visits.groups.names, self._uniform_moments)

    def list_baselines(self) -> list[str]:
        baselines, items = [LOGGED, "uniform"], self._visits.items.names
        if (self._has_rewards or self._log.options.randomized) and len(items) <= MAX_LISTED_ARMS:
            baselines += [ITEM_PREFIX + item for item in items]
        if self._fitting_error:
            self._log.notes.append(f"No principle's mixture was fitted. {self._fitting_error}")
            return baselines
        return [*baselines, *FITTED_MIXTURES]

    def estimate_policy(self, label: str, policy: FixedPolicy) -> None:
        items = self._visits.items.names
        if policy.name == "uniform":
            self.table.add_estimates(label, self._uniform_moments, policy.estimator, {})
        elif policy.name.startswith(ITEM_PREFIX):
            item = validate_choice(resolve_label(policy.name.removeprefix(ITEM_PREFIX), items), items, "item")
            self._estimate_mixtures(label, np.eye(1, len(items), items.index(item)), policy.estimator)
        elif policy.name in FITTED_MIXTURES:
            if self._fitting_error:
                raise InputError(self._fitting_error)
            self._log.notes.append(
                "Each <principle>-mix is cross-fitted: every fold of the log is scored with a mixture fitted on other "
                "folds. To score the mixture that a run saves, pass its file as `agent`, with a log of new visits."
            )
            mixtures = self._cross_fitting.fit_mixtures(FITTED_MIXTURES[policy.name])
            self._estimate_mixtures(label, mixtures, policy.estimator)
        elif policy.name != LOGGED:
            self._estimate_saved_mixture(label, policy)

    def estimate_visitor_policy(self, label: str, policy: Any, estimator: str) -> None:
        assert self._contextual is not None
        access = "full" if callable(policy) else "none"
        try:
            moments = self._row_moments.compute_policy_moments(self._contextual.create_row_policy(policy))
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            self.table.add_failure(label, Failure.from_error(error), failed=1, access=access)
        else:
            self.table.add_estimates(label, moments, estimator, {}, access)

    def replay_agent(self, agent: ReplayedAgent, seeds: int, score_last: float) -> None:
        if self._has_rewards:
            raise InputError(f"{agent.label} learns from clicks, so it cannot be replayed with `reward`.")
        if self._nonuniformity:
            raise InputError(
                f"{agent.label} cannot be replayed, because {self._log.name} is not uniform: {self._nonuniformity}. "
                f"Fixed policies can be estimated on it: uniform, {', '.join(FITTED_MIXTURES)} or a saved mixture."
            )
        declaration = agent.declaration
        uses_features = "featuring" not in declaration.markets or bool(
            "contextual" in declaration.markets and self._log.feature_columns
        )
        replay = self._contextual_replay if uses_features else self._replay
        fields: dict[str, Any] = {"access": declaration.access, "pretrained": declaration.pretrained, "runs": seeds}
        if isinstance(result := agent.play_episodes(replay, seeds, score_last), Failure):
            self.table.add_failure(agent.label, result, failed=seeds, **fields)
        else:
            self.table.add_value(agent.label, replay.estimate_value(result), {"estimator": "replay"}, **fields)

    @cached_property
    def _row_moments(self) -> RowMoments:
        assert self._rows is not None
        return RowMoments(self._rows, self._propensities)

    @cached_property
    def _digest(self) -> LogDigest:
        return compute_log_digest(self._visits.build_evidence(), self._visits.items.names)

    @cached_property
    def _replay(self) -> Replay:
        assert self._rows is not None
        return Replay(self._log, self._visits, self._rows)

    @cached_property
    def _contextual_replay(self) -> Replay:
        if self._contextual is None:
            raise InputError("A contextual agent needs features. Name their columns with `feature`.")
        return self._contextual.create_replay()

    @cached_property
    def _uniform_moments(self) -> Moments:
        item_count = self._visits.shape[1]
        return self._cross_fitting.compute_moments(np.full((FOLDS, item_count), 1 / item_count))

    @cached_property
    def _fitting_error(self) -> str | None:
        """Why the log is too small to fit a mixture to, or None."""
        try:
            require_two_items(self._visits.shape[1])
            if not self._has_rewards:
                self._log.notes += require_distinct_items(self._visits.build_evidence(), self._visits.groups.names)
        except InputError as error:
            return str(error)
        return None

    def _estimate_mixtures(self, label: str, mixtures: Floats, estimator: str) -> None:
        """Add the row of one mixture, of shape (1, item_count), or of a cross-fitted one for each fold."""
        items = self._visits.items.names
        diagnostics = {"mix": label_weights(mixtures.mean(axis=0), items), "cross_fitted": len(mixtures) > 1}
        moments = self._cross_fitting.compute_moments(np.broadcast_to(mixtures, (FOLDS, len(items))))
        self.table.add_estimates(label, moments, estimator, diagnostics)

    def _estimate_saved_mixture(self, label: str, policy: FixedPolicy) -> None:
        """Add the row of a mixture's file. On the log that it was fitted on, the fit is repeated for each fold."""
        saved, notes = load_mixture(policy.name, self._visits.items.names), self._log.notes
        notes += [f"The market behind {policy.name}: {note}" for note in saved.notes]
        if saved.log_digest is None or saved.principle not in PRINCIPLES:
            if saved.principle in PRINCIPLES:
                notes.append(
                    f"{policy.name} does not show which log its weights were fitted on. If it is this one, the "
                    f"estimate is optimistic: use {saved.principle}-mix, which is cross-fitted."
                )
            self._estimate_mixtures(label, saved.weights[None], policy.estimator)
        elif saved.log_digest.item_counts != self._digest.item_counts:
            self._estimate_mixtures(label, saved.weights[None], policy.estimator)
        elif saved.log_digest.group_counts != self._digest.group_counts:
            self.table.add_undefined(
                label,
                f"{policy.name} was fitted on this log with other groups, so it can be neither scored as it is nor "
                "cross-fitted. Pass the `group` and `cut` of its market, or a log of new visits.",
            )
        else:
            notes.append(
                f"{policy.name} was fitted on this log, where its own weights would score too high. Its estimate is "
                f"cross-fitted: every fold is scored with the {saved.principle} mixture of other folds."
            )
            click_fitting = self._cross_fitting
            if self._rows is not None and self._has_rewards:  # the saved mixture was fitted to the clicks
                click_fitting = RowMoments(replace(self._rows, rewards=None), self._propensities)
            self._estimate_mixtures(label, click_fitting.fit_mixtures(saved.principle), policy.estimator)
