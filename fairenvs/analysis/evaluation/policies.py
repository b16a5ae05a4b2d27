"""The policies of `evaluate`: fixed ones, which may depend on the visitor, and agents to replay."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy.spatial import KDTree

from fairenvs.analysis.evaluation.estimators import ESTIMATORS
from fairenvs.analysis.evaluation.result import LOGGED
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.labels import format_group_name
from fairenvs.core.validation import validate_choice, validate_float_array
from fairenvs.fairness.principles import PRINCIPLES
lazy from fairenvs.agents.registry import REGISTERED_AGENTS
lazy from fairenvs.agents.spec import parse_agent_spec
lazy from fairenvs.analysis.evaluation.replay import ReplayedAgent
lazy from fairenvs.core.references import load_reference, parse_reference
lazy from fairenvs.markets.items.optimum import FeaturePolicy

ITEM_PREFIX = "item="  # of the policy that always shows one item
FITTED_MIXTURES = {f"{principle}-mix": principle for principle in PRINCIPLES}
_FIXED_POLICIES = (LOGGED, "uniform", *FITTED_MIXTURES)
_SUM_TOLERANCE = 1e-3


class FixedPolicy(NamedTuple):
    """A policy that does not learn. `name` is a built-in name, `item=NAME` or the path of a saved mixture."""

    name: str
    estimator: str


def parse_policies(agents: Any, estimator: str) -> dict[str, FixedPolicy | ReplayedAgent]:
    """Return by label one agent, a list of them or a mapping. `estimator` is the default of the fixed policies."""
    if isinstance(agents, Mapping):
        return {str(label): _parse_policy(agent, estimator, str(label)) for label, agent in agents.items()}
    policies: dict[str, FixedPolicy | ReplayedAgent] = {}
    agents = () if agents is None else agents
    for agent in agents if isinstance(agents, Iterable) and not isinstance(agents, str) else [agents]:
        policy = _parse_policy(agent, estimator)
        label = str(agent) if isinstance(policy, FixedPolicy) else policy.label
        if label in policies and not isinstance(agent, str | os.PathLike):
            raise InputError(f"Two agents have the label {label!r}. Pass them as a mapping from labels to agents.")
        policies[label] = policy
    return policies


def _parse_policy(agent: Any, estimator: str, label: str | None = None) -> FixedPolicy | ReplayedAgent:
    if isinstance(agent, str | os.PathLike):
        name, *own_estimator = (part.strip() for part in re.split(r",\s*estimator=", str(agent), maxsplit=1))
        if name in _FIXED_POLICIES or name.startswith(ITEM_PREFIX) or name.lower().endswith(".json"):
            estimator = "".join(own_estimator).lower() or estimator
            return FixedPolicy(name, validate_choice(estimator, ESTIMATORS, "estimator"))
        if (target := name.partition(",")[0]) in _FIXED_POLICIES:
            raise InputError(f"The only option of {target} is estimator, as in {target},estimator=ipw.")
        if not set(target) & set(":."):
            validate_choice(target, dict.fromkeys([*_FIXED_POLICIES, *REGISTERED_AGENTS]), "agent")
    return ReplayedAgent(parse_agent_spec(agent, label))


def parse_visitor_policies(policies: Any) -> dict[str, Any]:
    """Return by label the functions and `FeaturePolicy` objects in `policies`: one, a list or a mapping."""
    if not isinstance(policies, Mapping):
        entries = policies if isinstance(policies, list | tuple) else [policies]
        policies = {p if isinstance(p, str) else getattr(p, "__name__", "policy"): p for p in entries}
        if len(policies) < len(entries):
            raise InputError("Two entries of `policy` have the same label. Pass a mapping from labels to policies.")
    loaded = {
        str(label): load_reference(parse_reference(policy, description="policy"), f"the policy {label!r}")
        for label, policy in policies.items()
    }
    for label, policy in loaded.items():
        if not (callable(policy) or isinstance(policy, FeaturePolicy)):
            raise InputError(f"The policy {label!r} must be a function or a FeaturePolicy; got {policy!r:.60}.")
    return loaded


def convert_choices(choices: Any, visitor_count: int, items: Sequence[str]) -> Floats:
    """Convert what a policy function returned to a row of probabilities over `items` for each visitor."""
    indices = {item: index for index, item in enumerate(items)}

    def find_item(name: Any) -> int:
        return indices[validate_choice(format_group_name(name), indices, "item from the policy: the log never shows")]

    if np.ndim(choices) not in (1, 2) or len(choices) != visitor_count:
        raise InputError(
            f"A policy must return an item or a row of probabilities for each of the {visitor_count:,} visitors that "
            f"it is given; got shape {np.shape(choices)}."
        )
    probabilities = np.zeros((visitor_count, len(items)))
    if np.ndim(choices) == 1:
        codes, names = pd.factorize(pd.Series(choices), use_na_sentinel=False)
        probabilities[np.arange(visitor_count), np.array([find_item(name) for name in names])[codes]] = 1
        return probabilities
    if not isinstance(choices, pd.DataFrame):  # the function does not know the order of the log's items
        raise InputError("A policy must return probabilities as a DataFrame whose columns are the item names.")
    table = validate_float_array(choices, "The policy's probabilities", 2, 0, 1)
    for name, column in zip(choices.columns, table.T, strict=True):
        if column.any():
            probabilities[:, find_item(name)] += column
    sums = probabilities.sum(axis=1, keepdims=True)
    if (errors := abs(sums - 1)).max() > _SUM_TOLERANCE:
        raise InputError(
            f"A policy's probabilities must sum to 1 for each visitor; got {sums.flat[errors.argmax()]:g}."
        )
    return probabilities / sums


def create_nearest_context_lookup(
    policy: FeaturePolicy, feature_names: Sequence[str], items: Sequence[str]
) -> Callable[[Any], Floats]:
    """Return a function from encoded features to the probabilities of the nearest feature vector of `policy`."""
    if len(policy.position_weights) > 1:
        raise InputError(
            f"A log shows one item per visit, but the policy has {len(policy.position_weights)} positions."
        )
    known_names, contexts = policy.market.feature_names, policy.features.astype(np.float64)
    log_columns = {name.partition("=")[0] for name in feature_names} | {"(constant)"}
    if absent := [name for name in known_names if name.partition("=")[0] not in log_columns]:
        raise InputError(f"The policy uses the feature {absent[0]!r}. Pass its column as `feature`.")
    selection = np.array([[own == known for known in known_names] for own in feature_names], np.float64)
    scale = 1 / np.where((ranges := np.ptp(contexts, axis=0)) > 0, ranges, np.inf)
    tree = KDTree(contexts * scale)
    table = convert_choices(pd.DataFrame(policy.probabilities[:, 0], columns=policy.market.items), len(contexts), items)
    return lambda features: table[tree.query(features @ selection * scale)[1]]
