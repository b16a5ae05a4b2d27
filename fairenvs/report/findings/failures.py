"""Findings about failed and infeasible runs, which the means omit, and about runs that miss the agent's limit."""

import numpy as np

from fairenvs.harness.results import Results
from fairenvs.report.elements import CodeBlock, Collapsible, Finding, Findings
from fairenvs.report.formatting import ROUNDING_TOLERANCE, format_count, format_list
from fairenvs.report.results_view import ResultsView

MAX_FINDINGS = 24
MAX_MESSAGE_LENGTH = 400
MAX_TRACEBACK_LENGTH = 6000
# A notice names an agent with a larger `constraint_violation` in any run, and a finding highlights a larger mean.
MAX_MINOR_VIOLATION = 0.005
PREDICATES = {"failed": "failed", "infeasible": "had no rule that meets the constraints"}


def build_failure_findings(view: ResultsView) -> Findings:
    """Return a finding for each agent and status other than "ok". Its description is the status."""
    settings = {setting.name: setting for setting in view.settings}
    runs = view.results.runs[["setting", "agent", "status", "message"]]
    runs = runs[runs["setting"].isin(list(settings))]
    run_counts, findings = runs["agent"].value_counts(), []
    for (status, agent), matches in runs[runs["status"] != "ok"].groupby(["status", "agent"]):
        text = f"{len(matches):,} of {format_count(run_counts[agent], 'run')} {PREDICATES[status]}"
        if len(settings) > 1:
            text += f", in {view.layout.format_settings({settings[name] for name in matches['setting']})}"
        details = {"The first": matches["message"].iloc[0][:MAX_MESSAGE_LENGTH]}
        findings.append(Finding(agent, f"{text}.", status, is_warning=True, details=details))
    note = "Means cover only the successful runs, so they may favor an agent that has unsuccessful ones."
    if len(findings) > MAX_FINDINGS:
        note += f" The results directory has {len(findings) - MAX_FINDINGS:,} more."
    return Findings("Unsuccessful runs", findings[:MAX_FINDINGS], note)


def build_limit_findings(view: ResultsView) -> Findings:
    """Return a finding for each agent that has a run with a positive `constraint_violation`, the largest first."""
    findings = []
    for agent in view.agents:
        violations = np.array([view.get_scores(setting, agent, "constraint_violation") for setting in view.settings])
        if not (miss_count := np.count_nonzero(violations > ROUNDING_TOLERANCE)):
            continue
        run_counts = np.isfinite(violations).sum(axis=1)
        means = np.nansum(violations, axis=1) / np.maximum(run_counts, 1)
        runs = f"{miss_count:,} of {format_count(int(run_counts.sum()), 'run')}"
        text = f"It misses its own limit in {runs}, by up to {_format_violation(np.nanmax(violations))}."
        if is_warning := bool(means.max() > MAX_MINOR_VIOLATION):
            title = view.layout.format_title(view.settings[means.argmax()])
            text += f" In {title}, the mean violation is {_format_violation(means.max())}."
        findings.append((means.max(), Finding(agent, text, is_warning=is_warning)))
    findings.sort(key=lambda entry: -entry[0])
    omitted_count = len(findings) - MAX_FINDINGS
    note = f"The score constraint_violation shows {omitted_count:,} more agents." if omitted_count > 0 else ""
    return Findings("Missed limits", [finding for _, finding in findings[:MAX_FINDINGS]], note)


def list_notices(results: Results) -> list[str]:
    """Return a sentence each on the agents that failed, were infeasible, and missed their limit, if any did."""
    runs = results.runs
    run_counts = runs["agent"].value_counts()
    notices = []
    for status in PREDICATES:
        counts = runs.loc[runs["status"] == status, "agent"].value_counts()
        if entries := [f"{agent} ({n:,} of {run_counts[agent]:,})" for agent, n in counts[counts > 0].items()]:
            treatment = "score 0" if results.suite.is_benchmark else "the means omit"
            notices.append(f"{status.capitalize()} runs, which {treatment}: {format_list(entries, MAX_FINDINGS)}.")
    if "constraint_violation" in runs and (notice := _describe_missed_limits(results)):
        notices.append(notice)
    return notices


def _describe_missed_limits(results: Results) -> str:
    """Name the agents that miss their limit, or return "" if none does.

    Agents within `MAX_MINOR_VIOLATION` are only counted, because rounding to whole impressions already misses an exact
    parity constraint. A training task's constraint has units of its own, so there every agent is named.
    """
    runs, is_training = results.runs, results.suite.is_training
    if is_training:
        constrained = [s.name for s in results.suite.settings if s.training and s.training.constraint]
        runs = runs[runs["setting"].isin(constrained)]
    run_counts = runs["agent"].value_counts()
    misses = runs[runs["constraint_violation"] > ROUNDING_TOLERANCE]
    violations = misses.groupby("agent", observed=True)["constraint_violation"].agg(["count", "max"])
    is_named = violations["max"] > (0 if is_training else MAX_MINOR_VIOLATION)
    entries = [
        f"{agent} ({count:,} of {run_counts[agent]:,}, by up to {_format_violation(largest)})"
        for agent, count, largest in violations[is_named].sort_values("max", ascending=False).itertuples()
    ]
    sentences = []
    if entries:
        limit = "the task's constraint" if is_training else "the agent's own limit"
        sentences.append(f"Runs that miss {limit}: {format_list(entries, MAX_FINDINGS)}.")
    if len(minor := violations.loc[~is_named, "max"]):
        agents = format_count(len(minor), "other agent" if entries else "agent")
        predicate = "misses its own limit" if len(minor) == 1 else "miss their own limits"
        sentences.append(f"{agents} {predicate} by at most {_format_violation(minor.max())}.")
    return " ".join(sentences)


def _format_violation(violation: float) -> str:
    return np.format_float_positional(violation, precision=2, fractional=False, trim="-")


def build_tracebacks(results: Results) -> list[Collapsible]:
    """Return the traceback of each agent's first failed run."""
    columns = ["agent", "seed", "setting", "traceback", "message"]
    failures = results.runs.loc[results.runs["status"] == "failed", columns].drop_duplicates("agent")[:MAX_FINDINGS]
    return [
        Collapsible(f"{agent}: seed {seed} of {setting}", [CodeBlock((traceback or message)[-MAX_TRACEBACK_LENGTH:])])
        for agent, seed, setting, traceback, message in failures.fillna("").to_numpy()
    ]
