"""Run jobs in this process: play their episodes, and record the scores or the failure of each run."""

import json
import traceback
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from fairenvs.agents.base import Agent, get_base_env, initialize_agent
from fairenvs.agents.evaluation import SCORED_EPISODE, play_episode, play_frozen_episodes
from fairenvs.agents.registry import AgentFactory, resolve_agent
from fairenvs.agents.spec import AgentSpec
from fairenvs.core.errors import Infeasible, InputError
from fairenvs.envs.config import exceeds_access
from fairenvs.harness.execution.job_result import JobResult
from fairenvs.harness.execution.scoring import Episode, ScoredRuns, score_episodes, store_scores
from fairenvs.harness.plan import Job
from fairenvs.harness.processes.system import limit_time
from fairenvs.harness.user_code import seed_global_rngs
from fairenvs.numerics.kernel_cache import KernelLockedError
lazy from fairenvs.harness.execution.training_runs import TrainingRun

_PACKAGE_DIRECTORY = Path(__file__).parents[2]

# The markets and environments of one setting, by access level, kind of action and interface.
type _Environments = dict[tuple[str, str, str | None], tuple[Any, gym.Env[Any, Any]]]


def run_batch(jobs: list[Job], raise_errors: bool = False) -> list[JobResult]:
    """Run jobs of one setting. Trusted jobs share environments, so that each seed's random inputs are drawn once.

    With `raise_errors`, a run's exception propagates instead of being recorded.
    """
    environments: _Environments = {}
    return [run_job(job, environments, raise_errors=raise_errors) for job in jobs]


def run_job(
    job: Job, environments: _Environments, timeout: float | None = None, raise_errors: bool = False
) -> JobResult:
    """Run each seed of `job`. This process exits if a run takes over `timeout` seconds. See also `run_batch`."""
    result = JobResult(job.setting_index, job.spec.label)
    blocks: list[ScoredRuns] = []
    unscored: list[Episode] = []  # runs that share an environment are scored together, in one vectorized call
    factory = None
    for seeds in job.seed_groups:
        seed, base_env, has_started = seeds[0], None, False
        spec = job.spec.select_run(job.setting.task_name, seed)
        try:
            if factory is None or not job.is_trusted:
                with _seed_user_code(job, seed):
                    factory = spec.source.load()
            time_limit = None if timeout is None else timeout * len(seeds)
            # Seeded again: a library may draw numbers when it is imported, which happens in some runs only.
            with _seed_user_code(job, seed), limit_time(time_limit):
                env = get_environment(job, seed, environments)
                task = get_base_env(env).task
                result.access, result.interface = task.access, task.market
                create_env = partial(get_environment, job, seed)
                create_agent = partial(_create_agent, spec, factory, task.market, bool(job.setting.training))
                if job.setting.training:
                    run, has_started = TrainingRun(job.setting, seed, create_env, create_agent), True
                    block, agent, policy = run.run()
                    diagnostics = _collect_diagnostics(agent, env)
                    if policy:
                        result.policies[seed] = policy
                    blocks.append(block)
                elif job.is_batched:
                    agent = create_agent()
                    episodes = [Episode(record, []) for record in play_frozen_episodes(agent, create_env, seeds)]
                    diagnostics = _collect_diagnostics(agent, env)
                    blocks.append(score_episodes(episodes, get_base_env(env), agent, job.setting.spec.curves))
                else:
                    base_env = get_base_env(env)  # only the failure of a single episode has a step
                    agent = create_agent()
                    initialize_agent(agent, env, seed, SCORED_EPISODE)
                    has_started = True
                    episode = Episode(play_episode(agent, env, seed), base_env.estimate_errors)
                    diagnostics = _collect_diagnostics(agent, env)
                    scoring_arguments = base_env, agent, job.setting.spec.curves
                    if job.is_trusted and not job.setting.varies_by_seed:
                        unscored.append(episode)
                    else:
                        block = score_episodes([episode], *scoring_arguments)
                        env.close()  # if it raises, the run has failed and must have no row of scores
                        blocks.append(block)
        except KernelLockedError:
            if base_env is not None:
                base_env.scores()  # compiles the kernels of the scores, while another process compiles the episode's
            raise
        except Infeasible as error:
            for seed in seeds:
                result.add_problem(seed, "infeasible", str(error), getattr(base_env, "time", None))
        except (Exception, SystemExit) as error:
            if raise_errors:
                raise
            message, stack = f"{type(error).__name__}: {error}", _format_traceback(error, has_started)
            for seed in seeds:
                result.add_problem(seed, "failed", message, getattr(base_env, "time", None), stack)
        else:
            for seed in seeds:
                result.add_success(seed, diagnostics)
    if blocks or unscored:
        store_scores(result, blocks or [score_episodes(unscored, *scoring_arguments)])
    return result


def _seed_user_code(job: Job, seed: int) -> AbstractContextManager[None]:
    """Seed the global generators for a block, unless `job` is trusted and so reads none of them."""
    return nullcontext() if job.is_trusted else seed_global_rngs(seed)


def get_environment(job: Job, seed: int, environments: _Environments | None = None) -> gym.Env[Any, Any]:
    """Return the environment of a run. A trusted job reuses one from `environments`; user code may mutate it."""
    environments = {} if environments is None else environments
    market, key = job.setting.sample_market(seed), (job.declaration.access, job.declaration.actions, job.interface)
    if not (job.is_trusted and key in environments and environments[key][0] is market):
        environments[key] = market, job.setting.create_env(market, *key)
        access = get_base_env(environments[key][1]).task.access
        if not job.is_trusted and exceeds_access(access, job.declaration.access):
            raise InputError(
                f"The agent declares access={job.declaration.access!r}, but the market's environment has {access!r}."
            )
    return environments[key][1]


def _create_agent(spec: AgentSpec, factory: AgentFactory, market: str, is_training: bool) -> Agent:
    return resolve_agent(spec.create_agent(factory), market, is_training)


def _collect_diagnostics(agent: Agent, env: gym.Env[Any, Any]) -> dict[str, Any]:
    diagnostics = agent.diagnose(get_base_env(env).market)
    return json.loads(json.dumps(diagnostics, default=_convert_to_json)) if diagnostics else {}


def _convert_to_json(value: Any) -> Any:
    """Convert a NumPy or PyTorch array or scalar, or any other number."""
    return value.tolist() if hasattr(value, "tolist") else float(value)


def _format_traceback(error: BaseException, has_started: bool) -> str:
    """Omit the frames of fairenvs that lead to user code or, if there is none, those of the harness.

    An `InputError` that fairenvs raises before the episode `has_started` gets none, since its message names the cause.
    """
    report = traceback.TracebackException.from_exception(error)
    paths = [Path(frame.filename) for frame in report.stack]
    has_user_frames = not all(path.is_relative_to(_PACKAGE_DIRECTORY) for path in paths)
    if isinstance(error, InputError) and not (has_started or has_user_frames):
        return ""
    omitted = _PACKAGE_DIRECTORY if has_user_frames else _PACKAGE_DIRECTORY / "harness"
    del report.stack[: next((index for index, path in enumerate(paths) if not path.is_relative_to(omitted)), 0)]
    return "".join(report.format())
