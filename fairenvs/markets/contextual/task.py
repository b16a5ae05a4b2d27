"""What an agent is told of a contextual market, and the three forms of an action."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats, split_rows
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_choice
from fairenvs.envs.config import EpisodeConfig
from fairenvs.envs.totals_spec import TotalsSpec
from fairenvs.markets.contextual.dynamics import FIRST_ITEM
from fairenvs.markets.contextual.market import ContextualMarket
from fairenvs.markets.items.slates import Positions
from fairenvs.markets.items.task import ContextualTask, get_provider_fields

ACTION_FORMS = ("item", "slate", "scores")


class Population(NamedTuple):
    """The attributes of a `ContextualMarket` that determine its task, for a log whose CTRs are unknown."""

    groups: tuple[str, ...]
    items: tuple[str, ...]
    feature_names: tuple[str, ...]
    observed_features: NDArray[np.float32]
    weights: Floats


def create_contextual_task(
    market: ContextualMarket | Population,
    positions: Positions,
    config: EpisodeConfig,
    access: str,
    actions: str | None = None,
) -> ContextualTask:
    """Create the task of any environment that has the contextual market's observations and actions."""
    item_count, position_count = len(market.items), len(positions.weights)
    if actions is None:
        actions = "item" if position_count == 1 else "scores"
    action_space: gym.Space[Any]
    match validate_choice(actions, ACTION_FORMS, "actions"):
        case "item" if position_count > 1:
            raise InputError(f"actions='item' needs one position; position_weights has {position_count}.")
        case "item":
            action_space = gym.spaces.Discrete(item_count)
        case "slate":
            action_space = gym.spaces.MultiDiscrete([item_count] * position_count)
        case _:
            action_space = gym.spaces.Box(-1, 1, (item_count,), np.float32)
    features = market.observed_features
    minima, maxima = features.min(axis=0), features.max(axis=0)
    # Gymnasium warns of equal bounds, so they always include [0, 1]. The one-hot group has the same bounds.
    group_bounds = np.zeros(len(market.groups) if config.group_in_observation else 0, np.float32)
    low, high = np.append(np.minimum(minima, 0), group_bounds), np.append(np.maximum(maxima, 1), group_bounds + 1)

    def compute_mean(transform: Callable[[Any], Any]) -> Floats:
        sums = ((transform(features[rows]) * market.weights[rows, None]).sum(axis=0) for rows in split_rows(features))
        return np.sum(list(sums), axis=0) / market.weights.sum()

    means = np.where(minima == maxima, minima, compute_mean(lambda block: block))
    deviations = np.sqrt(compute_mean(lambda block: np.square(block - means)))
    if isinstance(market, Population):
        provider_fields: dict[str, Any] = {"providers": market.items, "item_providers": tuple(range(item_count))}
    else:
        provider_fields = get_provider_fields(market)
    return ContextualTask(
        market=ContextualMarket.kind,
        observation_space=gym.spaces.Box(low, high, dtype=np.float32),
        action_space=action_space,
        groups=market.groups,
        horizon=config.horizon,
        access=access,
        items=market.items,
        **provider_fields,
        discount=0.0,
        totals_spec=TotalsSpec(reward_bounds=(0.0, float(position_count)), group_column_count=FIRST_ITEM + item_count),
        feature_names=market.feature_names,
        feature_means=tuple(means.tolist()),
        feature_deviations=tuple(deviations.tolist()),
        position_weights=tuple(positions.weights.tolist()),
        actions=actions,
    )
