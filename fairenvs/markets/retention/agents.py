"""The agents of the retention market. None of them sees a visitor's group before it acts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.agents.base import Agent, Outcome
from fairenvs.compiled import Task, jit_methods, jit_noinline, to_index
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_bool, validate_choice, validate_float
from fairenvs.envs.scored_env import Info
from fairenvs.markets.items.agents.base import FeaturingAgent
from fairenvs.markets.items.agents.ctr_estimates import CtrEstimates, write_utilities
from fairenvs.markets.items.agents.ctr_estimators import Learner
from fairenvs.markets.items.agents.learners import LEARNERS
from fairenvs.markets.items.agents.mixture_policies import CategoricalSampler, create_categorical_sampler
from fairenvs.markets.items.agents.pooled_estimator import PooledEstimator
from fairenvs.markets.items.dynamics import ItemInput
from fairenvs.markets.retention.departure_estimator import DepartureEstimator, create_departure_estimator
from fairenvs.markets.retention.dynamics import RetentionFeedback
from fairenvs.markets.retention.env import RetentionTask
from fairenvs.markets.retention.schedules import get_schedule_search
from fairenvs.markets.retention.steady_solvers import (
    MIN_RETURN_RATE,
    OBJECTIVES,
    SteadySolver,
    compute_steady_weights,
    create_steady_solver,
)
from fairenvs.numerics.simd import LANES, allocate_aligned, convert_to_float64, load, store

CLICK_PRIOR = (1.0, 1.0)
REPLANNING_INTERVAL = 32  # in visits
START_COUNT, TOLERANCE = 2, 1e-3  # of the solver: far finer than the spread of the posterior samples
VISITS_TO_REPLAN, SUPPORT_SIZE = range(2)


class PerVisitAgent(FeaturingAgent):
    """The base class of the compiled agents, which make one decision per visit.

    Args:
        objective: `clicks`, or the name of a principle, which applies to the utilities per member.
    """

    markets = ("retention",)
    actions = "per-visit"

    def __init__(self, objective: str = "clicks") -> None:
        self.objective = validate_choice(objective, OBJECTIVES, "objective")

    def start(self, task: Task, rng: np.random.Generator) -> None:
        if not isinstance(task, RetentionTask) or task.ticks_per_step is not None:
            raise InputError(f'{type(self).__name__} needs a retention environment with actions="per-visit".')
        super().start(task, rng)

    def encode_outcome(self, outcome: Outcome) -> RetentionFeedback:
        return RetentionFeedback(*super().encode_outcome(outcome), outcome.left)  # type: ignore[attr-defined, call-arg]


@jit_methods
class DeferredPooledEstimator(NamedTuple):
    """Updates an item's posterior when estimates are requested, and not after each of the visits since then."""

    estimates: CtrEstimates
    pooled: PooledEstimator
    is_stale: NDArray[np.bool_]  # [item]

    def update_estimates(self) -> None:
        for item in range(len(self.is_stale)):
            if self.is_stale[item]:
                self.is_stale[item] = False
                self.pooled.update_item(item)
        self.pooled.update_estimates()

    def record_outcome(self, group: int, item: int, reward: float) -> None:
        self.pooled.count_outcome(group, item, reward)
        self.is_stale[item] = True

    @property
    def posterior_means(self) -> Floats:
        return self.pooled.posterior_means


@jit_methods
class RetentionAwarePolicy(NamedTuple):
    """Samples CTRs and churn probabilities from their posteriors, and plays each sample's best steady mixture."""

    clicks: Learner | DeferredPooledEstimator
    departures: DepartureEstimator
    models_churn: bool
    return_rate: float
    maximizes_clicks: bool
    solver: SteadySolver
    sampler: CategoricalSampler
    gains: Floats
    ratios: Floats
    counters: Ints

    def select_action(self, policy_input: ItemInput) -> int:
        if self.counters[VISITS_TO_REPLAN] == 0:
            _replan_mixture(self)
        self.counters[VISITS_TO_REPLAN] -= 1
        return self.sampler.sample_item(self.solver.items, self.solver.weights, self.counters[SUPPORT_SIZE])

    def observe_feedback(self, feedback: Any) -> None:
        group, item = to_index(feedback.group), to_index(feedback.action)
        self.clicks.record_outcome(group, item, feedback.reward)
        self.departures.record_visit(group * self.clicks.estimates.item_count + item, feedback.left)


@jit_noinline
def _replan_mixture(policy: RetentionAwarePolicy) -> None:
    """Sample the CTRs and the churn probabilities, and solve for their best steady mixture."""
    estimates, gains, item_count = policy.clicks.estimates, policy.gains, policy.clicks.estimates.item_count
    policy.clicks.update_estimates()
    if policy.models_churn:
        policy.departures.sample_churn(policy.ratios, item_count, 1 / policy.return_rate)
    if policy.maximizes_clicks:
        for group in range(len(gains)):
            for start in range(0, item_count, LANES):
                store(gains, (group, start), convert_to_float64(load(estimates.ctr, group * item_count + start)))
    else:
        write_utilities(gains, estimates, item_count)
    policy.counters[SUPPORT_SIZE] = policy.solver.maximize_steady_value(gains, policy.ratios, item_count)
    policy.counters[VISITS_TO_REPLAN] = REPLANNING_INTERVAL


class RetentionAware(PerVisitAgent):
    """The agent `retention-aware`. It knows the groups' sizes and the return rate, and learns the CTRs and the churn.

    Args:
        objective: See `PerVisitAgent`.
        learner: The CTR estimator, as for the featuring market's welfare agents. Defaults to `annealed` for clicks,
            and to `pooled` for a principle, whose utilities also depend on the CTRs of rarely shown items.
        models_churn: If false, the same algorithm assumes that nobody leaves, which isolates the effect of the model.
    """

    description = "Learns each item's clicks and churn, and seeks the best long-run clicks or welfare per member."
    access = "feedback"

    def __init__(self, objective: str = "clicks", learner: str | None = None, models_churn: bool = True) -> None:
        super().__init__(objective)
        self.models_churn = validate_bool(models_churn, "models_churn")
        default_learner = "annealed" if objective == "clicks" else "pooled"
        self.learner = validate_choice(learner or default_learner, LEARNERS, "learner")

    def build_policy(self, task: Any, rng: np.random.Generator) -> RetentionAwarePolicy:
        shape, shares = (len(task.groups), len(task.items)), np.divide(task.group_sizes, sum(task.group_sizes))
        clicks: Learner | DeferredPooledEstimator = LEARNERS[self.learner](*shape, task.horizon, CLICK_PRIOR, rng)
        if isinstance(clicks, PooledEstimator):
            clicks = DeferredPooledEstimator(clicks.estimates, clicks, np.zeros(len(task.items), np.bool_))
        return RetentionAwarePolicy(
            clicks=clicks,
            departures=create_departure_estimator(shape[0] * shape[1], rng),
            models_churn=self.models_churn,
            return_rate=max(task.return_rate, MIN_RETURN_RATE),
            maximizes_clicks=self.objective == "clicks",
            solver=create_steady_solver(self.objective, shares, len(task.items), START_COUNT, TOLERANCE),
            sampler=create_categorical_sampler(rng),
            gains=allocate_aligned(*shape),
            ratios=allocate_aligned(*shape),
            counters=np.zeros(2, np.int64),
        )

    def estimates(self) -> Floats:
        return self.policy.clicks.posterior_means


@jit_methods
class FixedMixturePolicy(NamedTuple):
    """Samples each item from a constant mixture."""

    items: Ints
    weights: Floats
    sampler: CategoricalSampler

    def select_action(self, policy_input: ItemInput) -> int:
        return self.sampler.sample_item(self.items, self.weights, len(self.items))

    def observe_feedback(self, feedback: Any) -> None:
        pass


class BestSteadyMixture(PerVisitAgent):
    """The agent `steady-mixture`: a reference that receives the true model."""

    description = "Knows the true model, and plays the group-blind mixture with the best steady state."
    access = "none"
    foresight = True

    def build_policy(self, task: Task, rng: np.random.Generator) -> FixedMixturePolicy:
        weights = compute_steady_weights(task.audience, self.objective)
        return FixedMixturePolicy(np.flatnonzero(weights), weights[weights > 0], create_categorical_sampler(rng))


class BestSchedule(Agent):
    """The agent `best-schedule`: a reference that receives the true model, and plays the result of `solve_schedule`.

    Args:
        objective: `clicks`, or the name of a principle, which applies to the utilities per member.
        minimum: With `clicks`, the floor of `solve_floor_schedules`. Each episode draws one of its schedules.
    """

    description = "Knows the true model, and plays the best group-blind schedule found for the scored ticks."
    markets = ("retention",)
    access = "none"
    foresight = True
    compiled = True  # its search and the ticks of a step are, so its runs share a process and their cached searches
    task: RetentionTask

    def __init__(self, objective: str = "clicks", minimum: float = 0.0) -> None:
        self.objective = validate_choice(objective, OBJECTIVES, "objective")
        self.minimum = validate_float(minimum, "minimum", 0, 1)
        if self.minimum > 0 and objective != "clicks":
            raise InputError(f"minimum needs objective=clicks; got objective={objective}.")

    def start(self, task: Task, rng: np.random.Generator) -> None:
        if not isinstance(task, RetentionTask) or task.ticks_per_step is None:
            raise InputError('BestSchedule needs a retention environment with actions="per-step".')
        if task.audience is None:
            raise InputError("BestSchedule needs the true model. Run it with fairenvs.play or fairenvs.run.")
        super().start(task, rng)
        search = get_schedule_search(task.audience, task.timing)
        if self.minimum > 0:
            schedules, probabilities = search.find_floor_mixture(self.minimum)
            self.schedule = schedules[rng.choice(len(schedules), p=probabilities)]
            self._highest_floor = schedules[0].minimum_utility
        else:
            self.schedule = search.find_schedule(self.objective)
        self._cumulative_weights = self.schedule.weights.cumsum(axis=1)
        self._tick = 0

    def act(self, observation: Any, info: Info) -> int:
        cumulative = self._cumulative_weights[self.schedule.find_segment(self._tick)]
        self._tick += self.task.timing.ticks_per_step
        return int(cumulative.searchsorted(self.rng.random() * cumulative[-1], side="right"))

    def diagnose(self, market: Any) -> dict[str, Any]:
        """Report a `minimum` that no schedule was found to reach."""
        if self.minimum == 0 or self._highest_floor >= self.minimum:
            return {}
        return {"unattainable_floor": self.minimum, "highest_floor": self._highest_floor}
