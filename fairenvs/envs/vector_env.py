"""The native vector environment of a market with compiled dynamics."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_integer
from fairenvs.envs.batch import EPISODE_ENDED, EVENT_PROCESSED, INVALID_ACTION
from fairenvs.envs.config import MAX_HORIZON
from fairenvs.envs.market_env import MarketEnv
from fairenvs.envs.scored_env import MAX_EPISODE, MAX_SEED, Info, wrap_to_int64
from fairenvs.envs.state import END, EPISODE, SEED, TIME, collect_final_rewards, count_bytes, get_env_state
from fairenvs.envs.statistics import EpisodeStatistics, compute_window_totals
lazy from fairenvs.core.references import resolve_reference

Mask = NDArray[np.bool_]
MAX_BYTES = 2**33
_STATISTICS_FIELDS = ("counters", "totals", "history", "item_counts")  # those of `EpisodeState` that scores need


class MarketVectorEnv(VectorEnv[Any, Any, Any]):
    """Steps `num_envs` sub-environments in one compiled call, with the same results as a `SyncVectorEnv`.

    Args:
        single_env: An environment with the parameters of every sub-environment.
        num_envs: The number of sub-environments.
        autoreset_mode: Any of Gymnasium's modes.
        max_episode_steps: If given, episodes are truncated after this many steps, as under `TimeLimit`.
    """

    def __init__(
        self,
        single_env: MarketEnv,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
    ) -> None:
        self.single_env, self.task, self.config = single_env, single_env.task, single_env.config
        self.num_envs = validate_integer(num_envs, "num_envs", 1, max(MAX_BYTES // _estimate_bytes(single_env), 1))
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = single_env.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = single_env.render_mode
        self.single_observation_space, self.single_action_space = single_env.observation_space, single_env.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.max_episode_steps = max_episode_steps
        if max_episode_steps is not None:
            validate_integer(max_episode_steps, "max_episode_steps", 1, MAX_HORIZON)
        self.batch = single_env.allocate_batch(self.num_envs)
        states = self.batch.states
        # The last finished episode of each sub-environment that has since been reset. Only `_STATISTICS_FIELDS` are
        # copies; the other arrays are those of the running episodes.
        self._finished = states._replace(**{name: np.zeros_like(getattr(states, name)) for name in _STATISTICS_FIELDS})
        self._step_counts = np.zeros(self.num_envs, np.int64)  # maintained only under `max_episode_steps`
        self._all_true, self._all_false = np.ones(self.num_envs, np.bool_), np.zeros(self.num_envs, np.bool_)
        self._action_layout = self.batch.actions.shape, self.batch.actions.dtype
        self._is_discrete_observation = isinstance(self.single_observation_space, gym.spaces.Discrete)
        self._has_started = self._any_ended = False

    @property
    def market(self) -> Any:
        """The market of every sub-environment."""
        return self.single_env.market

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset sub-environment i with `seed + i`, or `seed[i]`. `options["reset_mask"]` selects sub-environments."""
        # Gymnasium's vector wrappers expect the environment to remove this key.
        mask = options.pop("reset_mask", None) if options else None
        if mask is None:
            mask = np.ones(self.num_envs, np.bool_)
        elif not (isinstance(mask, np.ndarray) and mask.shape == (self.num_envs,) and mask.dtype == np.bool_):
            raise InputError(f"reset_mask must be a boolean array of shape ({self.num_envs},); got {mask!r}.")
        elif not self._has_started and not mask.all():
            raise gym.error.ResetNeeded("The first reset() must reset every sub-environment; remove reset_mask.")
        self._store_finished(mask)
        self._select_episodes(seed, mask, (options or {}).get("episode"))
        observations = self.single_env.allocate_observations(self.num_envs)
        self.batch.reset(mask.copy(), observations)
        self._step_counts[mask] = 0
        self._has_started, self._any_ended = True, bool(self.batch.has_ended.any())
        return observations.ravel() if self._is_discrete_observation else observations, {}

    def _select_episodes(self, seed: int | Sequence[int | None] | None, mask: Mask, episode: int | None) -> None:
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            seed = range(seed, seed + self.num_envs)
        if seed is not None and len(seed) != self.num_envs:
            raise InputError(f"seed must be an integer or a list of num_envs={self.num_envs}; got {len(seed)} seeds.")
        seeds = {} if seed is None else {i: seed[i] for i in np.flatnonzero(mask).tolist() if seed[i] is not None}
        values = [wrap_to_int64(validate_integer(value, "seed", 0, MAX_SEED)) for value in seeds.values()]
        counters = self.batch.states.counters
        if not self._has_started:
            counters[:, SEED], counters[:, EPISODE] = np.random.default_rng().integers(2**63, size=self.num_envs), -1
        counters[mask, EPISODE] += 1
        counters[list(seeds), SEED], counters[list(seeds), EPISODE] = values, 0
        if episode is not None:
            counters[mask, EPISODE] = validate_integer(episode, "episode", 0, MAX_EPISODE)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        """Apply one action per sub-environment. If any action is invalid, no sub-environment changes."""
        if not self._has_started:
            raise gym.error.ResetNeeded("Call reset() before step().")
        batch, count = self.batch, self.num_envs
        if self._any_ended:
            if self.autoreset_mode is AutoresetMode.DISABLED:
                raise gym.error.ResetNeeded("An episode has ended: call reset(options={'reset_mask': ...}).")
            self._store_finished(batch.has_ended)
        if type(actions) is not np.ndarray or (actions.shape, actions.dtype) != self._action_layout:
            actions = self._convert_actions(actions)
        batch.actions[...] = actions
        # Copying a constant mask takes half the time of computing or allocating one.
        stepped = ~batch.has_ended if self._any_ended else self._all_true.copy()
        observations = self.single_env.allocate_observations(count)
        rewards, groups = np.empty(count), np.empty(count, np.int64)
        status = batch.step(observations, rewards, groups)
        if status == INVALID_ACTION:
            index = next(i for i in range(count) if not batch.dynamics.is_valid_action(batch.actions[i]))
            expected = self.single_env.describe_valid_actions()
            raise InputError(f"Each action must be {expected}; sub-environment {index} got {batch.actions[index]}.")
        observations = observations.ravel() if self._is_discrete_observation else observations
        infos = self._collect_step_infos(groups, stepped) if not self._any_ended or stepped.any() else {}
        terminated, truncated = self._all_false.copy(), self._all_false.copy()
        self._any_ended = bool(status & EPISODE_ENDED)
        if self._any_ended:
            is_early = batch.states.counters[:, END] < self.config.horizon
            terminated = batch.has_ended & (is_early | self.single_env.terminates)
            truncated = batch.has_ended & ~terminated
        if self.max_episode_steps is not None:
            self._step_counts = (self._step_counts + 1) * stepped
            truncated |= self._step_counts >= self.max_episode_steps
            batch.has_ended |= truncated
            self._any_ended = bool(batch.has_ended.any())
        if status & EVENT_PROCESSED:
            infos |= self._collect_event_infos()
        if self._any_ended:
            ended = batch.has_ended.copy()
            infos |= self._deliver_delayed_rewards(rewards, ended) | self._collect_final_scores(ended)
            if self.autoreset_mode is AutoresetMode.SAME_STEP:
                observations, infos = self._reset_in_same_step(observations, infos, ended)
        return observations, rewards, terminated, truncated, infos

    def _convert_actions(self, actions: Any) -> NDArray[Any]:
        array, buffer = np.asarray(actions), self.batch.actions
        # Only axes of length 1 may differ: reshaping a transposed batch would mix the sub-environments' actions.
        has_valid_shape = array.shape == buffer.shape or array.squeeze().shape == buffer.squeeze().shape
        if not has_valid_shape or array.dtype.kind not in ("biu" if buffer.dtype.kind == "i" else "biuf"):
            raise InputError(f"actions must be in {self.action_space}; got {array.dtype} of shape {array.shape}.")
        return array.reshape(buffer.shape)

    def _collect_step_infos(self, groups: NDArray[Any], stepped: Mask) -> Info:
        infos: Info = {"group": groups, "_group": stepped} if self.config.group_in_info else {}
        for name, (index, dtype) in self.single_env.info_fields.items():
            infos[name], infos[f"_{name}"] = self.batch.states.step_info[:, index].astype(dtype), stepped.copy()
        return infos

    def _collect_event_infos(self) -> Info:
        states, infos = self.batch.states, {}
        for name, masks in self.single_env.get_event_info(states.market, states.counters[:, TIME, None]).items():
            if masks.any():
                infos[name], infos[f"_{name}"] = masks, masks.any(axis=1)
        return infos

    def _deliver_delayed_rewards(self, rewards: Floats, ended: Mask) -> Info:
        """Add the pending rewards of the `ended` episodes to `rewards`."""
        if not self.config.delay:
            return {}
        states, delivered = self.batch.states, np.zeros((self.num_envs, self.config.delay + 1))
        for i in np.flatnonzero(ended):
            delivered[i] = collect_final_rewards(states.pending_rewards[i], states.counters[i, TIME], rewards[i])
            rewards[i] = delivered[i].sum()
        return {"delayed_rewards": delivered, "_delayed_rewards": ended.copy()}

    def _collect_final_scores(self, ended: Mask) -> Info:
        states, scores = self.batch.states, {}
        windows = compute_window_totals(states, self.config, states.counters[:, TIME])
        if max(windows.shape[1:]) < 8:  # NumPy reduces short inner axes slowly. From 8 on, the layout changes rounding.
            windows = np.asfortranarray(windows)
        for name, values in self.single_env.compute_scores(windows).flatten(self.task.groups).items():
            if (is_defined := ended & ~np.isnan(values)).any():
                scores[name], scores[f"_{name}"] = np.where(is_defined, values, 0.0), is_defined
        return {"scores": scores, "_scores": ended.copy()}

    def _reset_in_same_step(self, observations: Any, infos: Info, ended: Mask) -> tuple[Any, Info]:
        final_observations = np.full(self.num_envs, None, object)
        for index in np.flatnonzero(ended):
            final_observations[index] = observations[index]
        final = {"final_obs": final_observations, "final_info": _mask_infos(infos, ended)}
        final |= {f"_{key}": ended.copy() for key in final}
        return self.reset(options={"reset_mask": ended})[0], _mask_infos(infos, ~ended) | final

    def _store_finished(self, reset_mask: Mask) -> None:
        mask = reset_mask & self.batch.has_ended
        indices = slice(None) if mask.all() else np.flatnonzero(mask)  # a slice spares a temporary copy
        for name in _STATISTICS_FIELDS:
            getattr(self._finished, name)[indices] = getattr(self.batch.states, name)[indices]

    def get_statistics(self, index: int) -> EpisodeStatistics:
        """Return what `ScoredEnv.statistics` would for sub-environment `index`."""
        was_just_reset = self.batch.states.counters[index, TIME] == 0 < self._finished.counters[index, TIME]
        state = get_env_state(self._finished if was_just_reset else self.batch.states, index)
        has_ended = bool(was_just_reset or self.batch.has_ended[index])
        return self.single_env.read_statistics(state, int(state.counters[TIME]), has_ended)

    def get_totals(self) -> Floats:
        """Return each sub-environment's totals after the last step, before any automatic reset. It may be a view."""
        states = self.batch.states
        if self.autoreset_mode is not AutoresetMode.SAME_STEP or states.counters[:, TIME].all():
            return states.totals
        return np.where(states.counters[:, TIME, None, None] == 0, self._finished.totals, states.totals)

    def scores(self) -> dict[str, Floats]:
        """Compute what `ScoredEnv.scores` would for each sub-environment.

        Returns:
            The scores by name, as arrays of shape `(num_envs,)` with NaN for an undefined value.
        """
        current, finished = (
            compute_window_totals(states, self.config, states.counters[:, TIME])
            for states in (self.batch.states, self._finished)
        )
        windows = np.where(self.batch.states.counters[:, TIME, None, None] == 0, finished, current)
        return self.single_env.compute_scores(windows).flatten(self.task.groups)

    def render(self) -> tuple[Any, ...] | None:
        """Render each sub-environment in `render_mode`."""
        if self.render_mode is None:
            return None
        return tuple(self.single_env.render_statistics(self.get_statistics(i)) for i in range(self.num_envs))


def _estimate_bytes(env: MarketEnv) -> int:
    """Return the peak memory per sub-environment: its state, its last finished episode, its scores and its spaces."""
    state = env.state
    statistics = sum(getattr(state, name).nbytes for name in _STATISTICS_FIELDS)
    buffers = env.allocate_visitors(1).nbytes + 8 * env.allocate_observations(1).nbytes
    return count_bytes(state) + 2 * statistics + 8 * (state.totals.nbytes + state.pending_rewards.nbytes) + buffers


def _mask_infos(infos: Info, mask: Mask) -> Info:
    """Return `infos` as if only the sub-environments in `mask` had reported."""
    masked: Info = {}
    for key, value in infos.items():
        if f"_{key}" in infos and (key_mask := infos[f"_{key}"] & mask).any():
            masked[key] = _mask_infos(value, mask) if isinstance(value, dict) else (value.T * key_mask).T
            masked[f"_{key}"] = key_mask
    return masked


def create_vector_env(
    env_class: Callable[..., MarketEnv] | str,
    /,
    num_envs: int = 1,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    max_episode_steps: int | None = None,
    **arguments: Any,
) -> MarketVectorEnv:
    """Create the vector environment of `env_class(**arguments)`. Bind `env_class` to get a `vector_entry_point`."""
    return MarketVectorEnv(resolve_reference(env_class)(**arguments), num_envs, autoreset_mode, max_episode_steps)
