"""The agent `cma`: CMA-ES (Hansen, 2016) on the scores of whole episodes."""

import math
from collections import deque
from typing import NamedTuple

import gymnasium as gym
import numpy as np
lazy import cmaes

from fairenvs.agents.base import ANY_MARKET
from fairenvs.agents.cma.features import fit_features
from fairenvs.agents.cma.penalty import (
    CALIBRATION_ROUND_COUNT,
    CALIBRATION_SHARE,
    AugmentedLagrangian,
    compute_deviation,
)
from fairenvs.agents.cma.policy import PolicyAgent
from fairenvs.agents.cma.population import PopulationPlayer, SearchSpace
from fairenvs.agents.training import Training
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_float, validate_integer

# These constants were selected on benchmarks/tuning-tasks.toml.
GENERATION_FACTOR, MAX_GENERATION_COUNT = 2.0, 200  # the factor is on the square root of the budget's episodes
PROBE_SHARE = 0.15  # of a generation's episodes, in which the mean plays to measure its constraint
MIN_POPULATION_SIZE, MAX_DEFAULT_POPULATION_SIZE = 4, 64
MAX_FULL_COVARIANCE_SIZE = 40  # with more parameters the covariance matrix is diagonal
AVERAGED_SHARE = 0.2  # the policy is the average of the means of this last share of the generations
BOX_WEIGHT_DECAY, DISCRETE_WEIGHT_DECAY = 0.25, 0.015  # in deviations of the fitness, per mean squared weight
NOISE_DECAY_FACTOR = 10.0  # a positive noise parameter counts as this many weights
CANDIDATE_BIASES = (0.0, -2.0, 2.0, -4.0, 4.0, -6.0, 6.0, -9.0, 9.0)

MAX_BATCH_SIZE = 1024
MIN_CALIBRATION_ROUND_SIZE = 8
MAX_BIAS_SEARCH_SHARE = 0.1  # of the budget
SAMPLE_SHARE = 0.01  # of the budget, for the observations to which the features are fitted
SAMPLE_SIGMA = 2.0  # of the biases of the policies that produce them
MAX_SAMPLE_SIZE, MAX_SAMPLE_BATCH_SIZE = 50_000, 32


class Cma(PolicyAgent):
    """Searches the weights of a policy that is linear in features of the observation.

    A generation plays as the sub-environments of one vector environment, with common episodes and action noise.

    Args:
        population_size: The number of policies in a generation. By default it grows with the budget.
        episodes: The number of episodes that each of them plays. By default it grows with the budget.
        sigma: The initial standard deviation of the weights.
    """

    markets = (ANY_MARKET,)
    description = "Searches a small policy's weights by CMA-ES, directly on the objective and the constraint."

    def __init__(self, population_size: int | None = None, episodes: int | None = None, sigma: float = 1.0) -> None:
        if population_size is not None:
            validate_integer(population_size, "population_size", MIN_POPULATION_SIZE, MAX_BATCH_SIZE)
        if episodes is not None:
            validate_integer(episodes, "episodes", 1, MAX_BATCH_SIZE)
        self.population_size, self.episodes = population_size, episodes
        self.sigma = validate_float(sigma, "sigma", 0, 1000, above=True)

    def train(self, training: Training, rng: np.random.Generator) -> None:
        """Run generations, and under a constraint use the end of the budget to move the result to the bound."""
        bias = _select_initial_bias(training, rng)
        observations, episode_length = _sample_observations(training, bias, rng)
        space = SearchSpace(training.task, fit_features(observations))
        layout = self._plan_generation(training, episode_length)
        optimizer_class = cmaes.CMA if space.size <= MAX_FULL_COVARIANCE_SIZE else cmaes.SepCMA
        initial_mean, seed = space.create_constant_vector(bias), int(rng.integers(2**32))
        optimizer = optimizer_class(initial_mean.copy(), self.sigma, seed=seed, population_size=layout.population_size)
        weight_decay = BOX_WEIGHT_DECAY if isinstance(training.action_space, gym.spaces.Box) else DISCRETE_WEIGHT_DECAY
        lagrangian = training.constraint and AugmentedLagrangian(training, training.constraint)
        round_size = _plan_calibration_round(training, episode_length)
        required_steps = (len(layout.streams) + CALIBRATION_ROUND_COUNT * round_size) * episode_length
        means = deque[Floats]()
        with PopulationPlayer(training, layout.streams, rng) as player:
            while training.remaining_steps >= required_steps:
                members = _sample_mirrored_members(optimizer)
                totals = player.play_episodes(space, layout.arrange_parameters(members, optimizer.mean))
                if totals is None:
                    break
                member_totals = totals.select_episodes(layout.member_indices)
                fitness = training.score_totals(member_totals)["objective"]
                if lagrangian:
                    probes = totals.select_episodes(layout.probe_indices)
                    fitness = lagrangian.compute_fitness(members, fitness, member_totals, probes)
                ranks = _rank_members(fitness, members - initial_mean, weight_decay)
                optimizer.tell(list(zip(members, ranks, strict=True)))
                means.append(optimizer.mean.copy())
                if len(means) > math.ceil(AVERAGED_SHARE * optimizer.generation):
                    means.popleft()
                self.policy = space.create_policy(np.mean(means, axis=0))
        if not means:
            raise _create_budget_error(training, len(layout.streams), episode_length)
        if lagrangian and round_size:
            with PopulationPlayer(training, np.arange(round_size), rng) as player:
                parameters = lagrangian.calibrate_parameters(
                    np.mean(means, axis=0),
                    len(means),
                    lambda vector: player.play_episodes(space, np.tile(vector, (round_size, 1))),
                )
            self.policy = space.create_policy(parameters)

    def _plan_generation(self, training: Training, episode_length: int) -> _GenerationLayout:
        episode_count = training.remaining_steps / episode_length
        generation_count = min(GENERATION_FACTOR * math.sqrt(episode_count), MAX_GENERATION_COUNT)
        batch_size = min(episode_count / (generation_count or 1), MAX_BATCH_SIZE)
        probe_count = max(math.ceil(PROBE_SHARE * batch_size), 2) if training.constraint else 0
        member_episodes = max(int(batch_size) - probe_count, 1)
        episodes = self.episodes or math.ceil(member_episodes / (self.population_size or MAX_DEFAULT_POPULATION_SIZE))
        population_size = self.population_size or max(member_episodes // episodes, MIN_POPULATION_SIZE)
        return _GenerationLayout(population_size, episodes, probe_count)


class _GenerationLayout(NamedTuple):
    """The sub-environments of a generation: `episodes` for each member, and then the probes, which the mean plays."""

    population_size: int
    episodes: int
    probe_count: int

    @property
    def member_indices(self) -> Ints:
        return np.arange(self.population_size * self.episodes).reshape(-1, self.episodes)

    @property
    def probe_indices(self) -> Ints:
        return self.population_size * self.episodes + np.arange(self.probe_count)

    @property
    def streams(self) -> Ints:
        return np.append(np.tile(np.arange(self.episodes), self.population_size), np.arange(self.probe_count))

    def arrange_parameters(self, members: Floats, mean: Floats) -> Floats:
        """Return the parameter vector of each sub-environment."""
        return np.vstack([members.repeat(self.episodes, axis=0), np.tile(mean, (self.probe_count, 1))])


def _sample_mirrored_members(optimizer: cmaes.CMA | cmaes.SepCMA) -> Floats:
    """Sample a generation in pairs that are symmetric about the mean, so that less of the mean's step is noise."""
    samples = np.array([optimizer.ask() for _ in range(math.ceil(optimizer.population_size / 2))])
    return np.vstack([samples, 2 * optimizer.mean - samples])[: optimizer.population_size]


def _rank_members(fitness: Floats, displacements: Floats, weight_decay: float) -> list[int]:
    """Rank by standardized fitness minus a penalty on the squared distance from the initial mean. NaN ranks last.

    A policy whose actions are saturated is insensitive to sampling, so without the penalty the search drifts to ever
    larger weights. The penalty fades as the population contracts, and does not apply to less action noise.
    """
    if not (deviation := compute_deviation(fitness)):  # a plateau, from which only the distance leads back
        losses = np.linalg.norm(displacements, axis=1) - fitness
    elif np.count_nonzero(fitness == np.nanmax(fitness)) > 1:  # the penalty alone would select among the best
        losses = -fitness
    else:
        squared_noise = NOISE_DECAY_FACTOR * np.maximum(displacements[:, -1], 0) ** 2
        penalties = ((displacements[:, :-1] ** 2).sum(axis=1) + squared_noise) / displacements.shape[1]
        losses = weight_decay * penalties - fitness / deviation
    return np.argsort(np.argsort(losses, kind="stable")).tolist()


def _plan_calibration_round(training: Training, episode_length: int) -> int:
    """Return the number of episodes in a round of calibration, or 0 without a constraint or with too small a budget."""
    episode_count = int(CALIBRATION_SHARE * training.total_steps / (CALIBRATION_ROUND_COUNT * episode_length))
    if not training.constraint or episode_count < MIN_CALIBRATION_ROUND_SIZE:
        return 0
    return min(episode_count, MAX_BATCH_SIZE)


def _select_initial_bias(training: Training, rng: np.random.Generator) -> float:
    """Return the bias with the best objective in one episode, since most of a wide `Box` can be a plateau."""
    task, count = training.task, len(CANDIDATE_BIASES)
    is_affordable = count * (task.horizon or math.inf) <= MAX_BIAS_SEARCH_SHARE * training.total_steps
    if not (isinstance(task.action_space, gym.spaces.Box) and is_affordable):
        return 0.0
    space = SearchSpace(task)
    with PopulationPlayer(training, np.zeros(count, np.int64), rng) as player:
        totals = player.play_episodes(space, np.array([space.create_constant_vector(b) for b in CANDIDATE_BIASES]))
    if totals is None:
        raise _create_budget_error(training, count, training.total_steps // count)
    objectives = training.score_totals(totals.select_episodes(np.arange(count)[:, None]))["objective"]
    return CANDIDATE_BIASES[np.argsort(-objectives, kind="stable")[0]]


def _sample_observations(training: Training, bias: float, rng: np.random.Generator) -> tuple[Floats, int]:
    """Play random policies that ignore the observation. Return flattened observations and the mean episode length."""
    task, sample_size = training.task, min(SAMPLE_SHARE * training.total_steps, MAX_SAMPLE_SIZE)
    count = int(np.clip(sample_size // (task.horizon or math.inf), 1, MAX_SAMPLE_BATCH_SIZE))
    space, record_interval = SearchSpace(task), math.ceil((task.horizon or 1) / MAX_SAMPLE_SIZE)
    first_step, episode_count = training.used_steps, 0
    batches: list[Floats] = []
    with PopulationPlayer(training, np.arange(count), rng) as player:
        while training.used_steps - first_step < sample_size:
            parameters = rng.normal(space.create_constant_vector(bias), SAMPLE_SIGMA, (count, space.size))
            if player.play_episodes(space, parameters, batches, record_interval) is None:
                raise _create_budget_error(training, MIN_POPULATION_SIZE + 1, task.horizon or training.total_steps)
            episode_count += count
    return np.concatenate(batches), (training.used_steps - first_step) // episode_count


def _create_budget_error(training: Training, batch_size: int, episode_length: int) -> InputError:
    return InputError(
        f"train_steps={training.total_steps:,} is too small for cma, which plays an episode to sample observations and "
        f"then {batch_size} per generation, of about {episode_length:,} steps each. Set train_steps to at least "
        f"{2 * (batch_size + 1) * episode_length:,}."
    )
