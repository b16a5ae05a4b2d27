"""What each perturbation costs an agent, against the same agent and seeds in the mildest setting."""

from collections.abc import Iterator
from typing import NamedTuple

from fairenvs.report.elements import Finding, Findings
from fairenvs.report.formatting import (
    capitalize_first,
    format_change,
    format_value,
    get_significant_sign,
    lowercase_label,
    select_evenly,
)
from fairenvs.report.results_view import ResultsView, estimate_mean
from fairenvs.report.sweeps import Perturbation, Sweep

MAX_PERTURBATIONS = 8


class _Loss(NamedTuple):
    """A significant change for the worse, with its absolute size and its text."""

    size: float
    agent: str
    text: str


class _Effects(NamedTuple):
    """The losses between the mildest setting of a sweep and its most severe, which `comparison` names."""

    perturbation: Perturbation
    sweep: Sweep
    comparison: str
    reward_losses: list[_Loss]
    fairness_losses: list[_Loss]


def build_perturbation_findings(view: ResultsView) -> Findings:
    """Return a finding for each perturbation, with every agent that earns less or is less fair under it."""
    findings = []
    for effects in select_evenly(_list_effects(view), MAX_PERTURBATIONS):
        details = {
            label: "\n".join(f"{loss.agent}: {loss.text}" for loss in sorted(losses, reverse=True))
            or "no agent significantly"
            for label, losses in (("Earns less", effects.reward_losses), ("Less fair", effects.fairness_losses))
        }
        text = f"{effects.sweep.axis_label}: {effects.comparison}."
        title = capitalize_first(effects.perturbation.title)
        findings.append(Finding(title, text, effects.sweep.title, details=details))
    note = "Each agent is compared with itself in the milder setting, on the same seeds."
    return Findings("Perturbations", findings, note)


def describe_perturbations(view: ResultsView) -> Iterator[str]:
    """Yield the largest loss of reward, and that of fairness, under any perturbation."""
    all_effects = _list_effects(view)
    if not all_effects or view.seed_count == 1:
        return
    for noun, losses in (
        (view.reward_noun, [(loss, effects) for effects in all_effects for loss in effects.reward_losses]),
        ("fairness", [(loss, effects) for effects in all_effects for loss in effects.fairness_losses]),
    ):
        if not losses:
            yield f"No perturbation causes a significant loss of {noun}, against the same agent in the mildest setting."
            continue
        loss, effects = max(losses, key=lambda pair: pair[0].size)
        yield (
            f"The largest loss of {noun} is that of {loss.agent} under {effects.perturbation.title} "
            f"({effects.comparison}): {loss.text}."
        )


def _list_effects(view: ResultsView) -> list[_Effects]:
    return [_compute_effects(view, sweep, sweep.perturbation) for sweep in view.layout.all_sweeps if sweep.perturbation]


def _compute_effects(view: ResultsView, sweep: Sweep, perturbation: Perturbation) -> _Effects:
    fairness, key = view.report.fairness, sweep.key
    mild, *_, severe = sorted(sweep.settings, key=lambda s: abs(view.report.labels.compute_severity(s, key)))
    reward_losses, fairness_losses = [], []
    for agent in view.drawn_agents:
        rewards = (view.reward.quantity(view, setting, agent) for setting in (severe, mild))
        change = estimate_mean(view.compute_reward_change(*rewards), severe)
        if get_significant_sign(change) < 0:
            text = f"{format_change(change, view.reward_unit)} {view.reward_noun}"
            reward_losses.append(_Loss(abs(change.mean), agent, text))
        change = estimate_mean(fairness.quantity(view, severe, agent) - fairness.quantity(view, mild, agent), severe)
        if get_significant_sign(change) == (-1 if fairness.higher_is_better else 1):
            amount = format_change(change, digits=fairness.digits)
            fairness_losses.append(_Loss(abs(change.mean), agent, f"{amount} {lowercase_label(fairness.label)}"))
    reference = format_value(mild.labels[key]) if key in mild.labels else "the unperturbed market"
    comparison = f"{format_value(severe.labels[key])}, against {reference}"
    return _Effects(perturbation, sweep, comparison, reward_losses, fairness_losses)
