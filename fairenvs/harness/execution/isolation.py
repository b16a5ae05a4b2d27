"""Call user code in processes of its own, so that a crash or a timeout affects nothing else."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple

lazy import cloudpickle

from fairenvs.agents.spec import AgentSpec
from fairenvs.core.errors import InputError
from fairenvs.harness.execution.job_result import JobResult
from fairenvs.harness.execution.runs import run_batch, run_job
from fairenvs.harness.inspection import AgentInspection, inspect_agent, inspect_settings
from fairenvs.harness.plan import Job
from fairenvs.harness.processes.pool import WorkerPool
from fairenvs.harness.processes.protocol import ProcessExitError
from fairenvs.harness.processes.system import limit_time
from fairenvs.harness.processes.transport import Payload, Serializer
from fairenvs.harness.setting import Setting
from fairenvs.harness.user_code import seed_global_rngs

MAX_ATTEMPTS = 3  # for a run whose process dies, as the cause may lie outside it
MIN_LOAD_TIMEOUT_SECONDS = 30  # importing a library such as PyTorch can take longer than a run

_HARNESS_PATH = str(PurePath("fairenvs", "harness"))


class SerializedJob(NamedTuple):
    """A job that a process can forward to its workers without loading any user code."""

    setting_index: int
    label: str
    seed_groups: list[range]
    libraries: tuple[str, ...]
    payload: Payload


class JobSerializer:
    """Serializes jobs. The user code of an agent and of a `[[markets]]` table is pickled once for all their jobs."""

    def __init__(self, serializer: Serializer, jobs: list[Job]) -> None:
        self._serializer = serializer
        self._settings: dict[int, dict[int, Setting]] = {}  # those with user code, by table and by index
        for job in jobs:
            if job.setting.has_user_code:
                self._settings.setdefault(job.setting.table_index, {})[job.setting_index] = job.setting
        self._payloads: dict[tuple[str, int | None], Payload] = {}

    def serialize_user_code(self, job: Job) -> Payload:
        """Return the payload that `job` shares with others. Raises `UnpicklableError`."""
        table_index = job.setting.table_index if job.setting.has_user_code else None
        key = job.spec.label, table_index
        if key not in self._payloads:
            settings = {} if table_index is None else self._settings[table_index]
            description = f"The agent {job.spec.label!r} or its environment"
            self._payloads[key] = self._serializer.serialize((job.spec, settings), description)
        return self._payloads[key]

    def serialize_job(self, job: Job) -> SerializedJob:
        """Serialize `job`. Raises `UnpicklableError`."""
        omitted: dict[str, Any] = {"spec": None, "setting": None} if job.setting.has_user_code else {"spec": None}
        content = cloudpickle.dumps(replace(job, libraries=(), **omitted))
        payload = self.serialize_user_code(job)._replace(convert=partial(_restore_job, content))
        return SerializedJob(job.setting_index, job.spec.label, job.seed_groups, job.libraries, payload)


def _restore_job(content: bytes, user_code: tuple[AgentSpec, dict[int, Setting]]) -> Job:
    job, (spec, settings) = pickle.loads(content), user_code
    return replace(job, spec=spec, setting=settings.get(job.setting_index, job.setting))


def run_in_worker(
    pool: WorkerPool, batch: list[Job], jobs: Iterable[SerializedJob], timeout: float | None, wait: bool = True
) -> Iterator[JobResult]:
    """Run a trusted `batch` in a shared worker. If it is empty or the worker crashes, run `jobs` in isolation."""
    if batch:
        try:
            yield from pool.call_function(partial(run_batch, batch), isolate=False, wait=wait).value
        except ProcessExitError:
            pass  # isolate the runs, to find the one that crashes
        else:
            return
    for job in jobs:
        for seeds in job.seed_groups:
            yield _run_with_retries(pool, job, seeds, timeout)


def _run_with_retries(pool: WorkerPool, job: SerializedJob, seeds: range, timeout: float | None) -> JobResult:
    call = partial(
        _call_with_payload, partial(_run_seeds, seeds=seeds, timeout=timeout), job.payload, timeout, seeds[0]
    )
    for _ in range(MAX_ATTEMPTS):
        try:
            return pool.call_function(call, isolate=True, libraries=job.libraries).value
        except ProcessExitError as error:
            message, stack = f"The run crashed in each of {MAX_ATTEMPTS} attempts: {error}.", _get_user_frames(error)
            if error.timed_out:
                message = f"The run exceeded the timeout of {timeout:g} seconds."
                break
        except (RuntimeError, InputError) as error:  # from loading or scoring
            message, stack = str(error), "".join(getattr(error, "__notes__", ()))
            break
    result = JobResult(job.setting_index, job.label)
    for seed in seeds:
        result.add_problem(seed, "failed", message, traceback=stack + message)
    return result


def _run_seeds(job: Job, seeds: range, timeout: float | None) -> JobResult:
    return run_job(replace(job, seeds=seeds), {}, timeout)


def inspect_agent_in_isolation(
    pool: WorkerPool, spec: AgentSpec, timeout: float | None, serializer: Serializer | None = None
) -> AgentInspection:
    """Call `inspect_agent` in a process of its own. If the constructor crashes, the class gives the declaration."""
    payload = (serializer or Serializer(pool)).serialize(spec, f"The agent {spec.label!r}")
    for instantiate in (True, False):
        inspect = partial(inspect_agent, instantiate=instantiate)
        try:
            reply = pool.call_function(partial(_call_with_payload, inspect, payload, timeout), isolate=True)
        except (ProcessExitError, RuntimeError) as error:
            cause = _describe_failure(error)
        else:
            fingerprint = reply.value.fingerprint + payload.patch_fingerprint
            return reply.value._replace(fingerprint=fingerprint, libraries=reply.libraries)
    raise InputError(f"Cannot load the agent {spec.label!r}: {cause}")


def inspect_settings_in_isolation(
    pool: WorkerPool, settings: list[Setting], timeout: float | None, serializer: Serializer
) -> list[Any]:
    """Call `inspect_settings` in a process of its own. A crash or a timeout raises `InputError`."""
    name = " or ".join(dict.fromkeys(repr(setting.env_name) for setting in settings))
    payload = serializer.serialize(settings, f"The environment {name}")
    inspect = partial(inspect_settings, timeout=get_load_timeout(timeout))
    try:
        reply = pool.call_function(partial(_call_with_payload, inspect, payload, timeout), isolate=True)
    except (ProcessExitError, RuntimeError) as error:
        raise InputError(f"Cannot create the environment {name}: {_describe_failure(error)}") from None
    for inspection in reply.value:
        if inspection["fingerprint"]:  # the setting has user code
            inspection["fingerprint"] += payload.patch_fingerprint
    return reply.value


def _call_with_payload(function: Callable[[Any], Any], payload: Payload, timeout: float | None, seed: int = 0) -> Any:
    """Call `function` with the value of `payload`. This is the entry point of an isolated process."""
    with limit_time(get_load_timeout(timeout)), seed_global_rngs(seed):
        return function(payload.deserialize())


def get_load_timeout(timeout: float | None) -> float | None:
    """Return the time limit for loading user code, given the limit of a run."""
    return None if timeout is None else max(timeout, MIN_LOAD_TIMEOUT_SECONDS)


def _describe_failure(error: Exception) -> str:
    frames = _get_user_frames(error) if isinstance(error, ProcessExitError) else ""
    return f"{error}.\n{frames}".rstrip()


def _get_user_frames(error: ProcessExitError) -> str:
    """Return the dump of `faulthandler`, which lists the most recent call first, up to the harness's frames."""
    return "".join(takewhile(lambda line: _HARNESS_PATH not in line, error.stack.splitlines(keepends=True)))
