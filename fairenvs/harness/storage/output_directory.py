"""The results directory. One run at a time locks it, and results of different configurations are never mixed."""

import re
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path

from msgspec.structs import replace
lazy import pandas as pd
lazy import pyarrow.parquet as parquet
lazy from filelock import FileLock, Timeout

from fairenvs.core.errors import InputError
from fairenvs.core.storage import FilePath, open_atomic_path, write_atomically
from fairenvs.harness.entries import StoredResults, add_stored_entries, write_stored_results
from fairenvs.harness.execution.job_result import JobResult, append_to_journal, recover_journal
from fairenvs.harness.plan import Plan
from fairenvs.harness.storage.manifest import (
    MANIFEST_NAME,
    build_manifest,
    find_difference,
    migrate_runs,
    read_manifest,
    restore_agents,
    restore_suite,
    write_manifest,
)
lazy from fairenvs.harness.results import Results
lazy from fairenvs.results.dataframes import format_csv

TABLES = ("runs", "curves", "featured")
POLICY_DIRECTORY = "policies"
STORED_RESULTS_NAME = "stored-results.json"
_MAX_NAME_LENGTH = 60


class OutputDirectory:
    """A results directory that this process has locked."""

    def __init__(self, path: Path, plan: Plan, resume: bool) -> None:
        self.path, self.manifest = path, build_manifest(plan)
        self._journal_path = path / "journal.bin"
        self._agent_names = _create_file_names({label: label for label in plan.agents})
        self._setting_names = _create_file_names(dict(enumerate(s.task_name for s in plan.suite.settings)))
        if resume and (path / MANIFEST_NAME).exists():
            stored = read_manifest(path)
            if cause := find_difference(stored, self.manifest):
                raise InputError(
                    f"Cannot resume {path}: {cause}. Restore the original configuration, or choose a new directory."
                )
            self.manifest = replace(self.manifest, files=stored.files)
        else:
            write_manifest(path, self.manifest)

    @property
    def is_final(self) -> bool:
        """Whether the tables are written and no failed run is left to repeat."""
        return self.manifest.files is not None and not self._journal_path.exists()

    def recover_results(self) -> list[JobResult]:
        """Return the saved results without a failed run. Any failure may be the machine's, so each is repeated."""
        return [result for result in recover_journal(self._journal_path) if "failed" not in result.statuses]

    def save_result(self, result: JobResult) -> None:
        """Write the policies of `result`, name each file in its run's diagnostics, and append it to the journal."""
        try:
            for seed, (suffix, content) in result.policies.items():
                agent, setting = self._agent_names[result.agent], self._setting_names[result.setting]
                name = f"{POLICY_DIRECTORY}/{agent}/{setting}-{seed}{suffix}"
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.path / name, content)
                result.diagnostics[result.seeds.index(seed)]["policy"] = name
            append_to_journal(self._journal_path, result)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. The finished runs are saved, so you can resume."
            ) from None

    def write_tables(self, results: Results) -> None:
        """Write the tables and then their checksums, which mark the directory as complete."""
        checksums = {}
        for name in TABLES:
            path, table = self.path / f"{name}.parquet", getattr(results, name)
            dictionary_columns = [column for column, dtype in table.dtypes.items() if dtype.kind != "f"]
            with open_atomic_path(path) as temporary_path:  # made absolute, or pandas would expand a ~
                table.to_parquet(temporary_path.absolute(), index=False, use_dictionary=dictionary_columns)
            checksums[path.name] = _compute_checksum(path)
        write_atomically(self.path / "summary.csv", format_csv(results.summary()))
        if results.suite.stored_entries:  # a copy, since a later release may ship other runs
            write_stored_results(self.path / STORED_RESULTS_NAME, StoredResults.from_suite(results.suite))
        for costs in results.costs:
            costs.save(self.path)
        write_manifest(self.path, replace(self.manifest, files=checksums, score_names=dict(results.score_names)))
        if not results.errors:
            self._journal_path.unlink(missing_ok=True)


def _create_file_names[K](labels: dict[K, str]) -> dict[K, str]:
    """Return a portable file name for each label. Names that would be equal, ignoring case, get a number."""
    names = {key: re.sub(r"[^A-Za-z0-9=-]+", "_", label)[-_MAX_NAME_LENGTH:] for key, label in labels.items()}
    counts = Counter(name.lower() for name in names.values())
    return {
        key: name if counts[name.lower()] == 1 else f"{name}.{index}" for index, (key, name) in enumerate(names.items())
    }


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def create_output_directory(name: str, parent: Path = Path("results")) -> Path:
    """Create and return a new directory in `parent`, named after `name` and the time."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, number = parent / stem, 1
    with _convert_os_errors(path):
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                path.mkdir()
                return path
            number += 1
            path = parent / f"{stem}-{number}"


@contextmanager
def lock_output_directory(path: Path, plan: Plan, resume: bool) -> Iterator[OutputDirectory]:
    """Create and lock the directory `path`. The system releases the lock if the process is killed."""
    lock = FileLock(path / ".lock", blocking=False)
    with _convert_os_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        if not (path / MANIFEST_NAME).exists() and any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise InputError(f"{path} holds other files. Choose a new or empty directory.")
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{path} is in use by another run. Wait for it, or choose another directory.") from None
    try:
        if (path / MANIFEST_NAME).exists() and not resume:
            raise InputError(f"{path} holds results already. Resume to complete them, or choose another directory.")
        yield OutputDirectory(path, plan, resume)
    finally:
        lock.release()


@contextmanager
def _convert_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot use {path} as a results directory: {error.strerror}.") from None


def load_results(directory: FilePath) -> Results:
    """Open a complete results directory. No user code is needed or run.

    Args:
        directory: The directory that `fairenvs.run` or the `run` command wrote.

    Returns:
        The results, as they were saved.
    """
    directory = Path(directory)
    manifest = read_manifest(directory)
    if manifest.files is None:
        raise InputError(f"The run in {directory} is not finished. Resume it with the same suite, agents and options.")
    paths = [directory / f"{name}.parquet" for name in TABLES]
    for path in paths:
        if not path.is_file() or _compute_checksum(path) != manifest.files.get(path.name):
            raise InputError(f"{path} is missing or damaged. Restore it from a copy, or run the suite again.")
    runs, curves, featured = map(_read_table, paths)
    suite, agents, score_names = restore_suite(manifest), restore_agents(manifest), manifest.score_names
    if manifest.settings is None:
        runs, score_names = migrate_runs(runs, suite, agents)
    if (directory / STORED_RESULTS_NAME).exists():
        suite = add_stored_entries(suite, directory / STORED_RESULTS_NAME)
    return Results(suite, agents, runs, curves, featured, score_names, directory)


def _read_table(path: Path) -> pd.DataFrame:
    """Read the columns in 16 batches: all at once takes three times their memory, and singly takes quadratic time."""
    with path.open("rb") as stream:
        file = parquet.ParquetFile(stream)
        names = file.schema_arrow.names
        batches = batched(names, len(names) // 16 + 1, strict=False)
        tables = (file.read(batch, use_threads=False).select(batch) for batch in map(list, batches))
        return pd.concat([table.to_pandas(use_threads=False) for table in tables], axis=1)
