"""A sweep's directory: its plan and its jobs' outcomes in `jobs/`, and a run directory per job."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from fl_crypt.config.schema import Config, format_validation_error
from fl_crypt.runs.directory import CONFIG_FILE, RunDirectory
from fl_crypt.runs.migrations import migrate_config
from fl_crypt.runs.results import Results
from fl_crypt.system import files
from fl_crypt.system.errors import InputError

SWEEP_FORMAT = 2  # format 1 has no plan

_JOBS_DIRECTORY = "jobs"
_JSON_OBJECT_ADAPTER = TypeAdapter(dict[str, Any])


@dataclass
class SweepJob:
    """One planned run of a sweep.

    Attributes:
        number: The job's index, which is also the name of its run directory.
        overrides: The overrides that it was composed from.
        config: None if its settings are invalid, or were not recorded.
        error: Why its settings are invalid.
        remote: Whether it runs on a remote server, and so has no run directory here.
        changes: The overrides of a resume that has not yet reached this job.
    """

    number: NonNegativeInt
    overrides: list[str]
    config: Config | None = None
    error: str | None = None
    remote: bool = False
    changes: list[str] = field(default_factory=list)


@dataclass
class LauncherConfig:
    """How Hydra launches the jobs: its `hydra.launcher` config, and other `hydra.*` overrides."""

    config: dict[str, Any] | None = None
    overrides: list[str] = field(default_factory=list)


@dataclass
class SweepPlan:
    """Every job of a sweep, whether it has started or not."""

    jobs: list[SweepJob] = field(default_factory=list)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)


@dataclass
class JobOutcome:
    """A job's latest status. An invalid or remote job has no run directory that records it."""

    job: NonNegativeInt
    overrides: list[str]
    status: str
    error: str | None
    final: dict[str, float | None] | None
    model_sha256: str | None
    results: Results | None = None  # only for a finished remote job


_RecordT = TypeVar("_RecordT", SweepPlan, JobOutcome)


class SweepDirectory:
    """Reads and writes a sweep's own files. Reading a damaged one raises InputError."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self._jobs_directory = self.path / _JOBS_DIRECTORY
        self._plan_path = self._jobs_directory / "plan.json"

    def get_run_directory(self, job: SweepJob) -> RunDirectory:
        """Return the job's run directory, which need not exist."""
        return RunDirectory(self.path / str(job.number))

    def lock(self) -> AbstractContextManager[None]:
        """Return a context in which only this process launches the sweep's jobs."""
        with files.convert_write_errors(self._jobs_directory):
            self._jobs_directory.mkdir(parents=True, exist_ok=True)
        return files.hold_lock(self._jobs_directory / "lock", f"the sweep in {self.path}")

    def read_plan(self) -> SweepPlan:
        """Return the plan, with migrated configs. For format 1, it lists the jobs that started."""
        plan = _read_record(self._plan_path, SweepPlan) if self._plan_path.exists() else SweepPlan()
        planned_numbers = {job.number for job in plan.jobs}
        for path in self._jobs_directory.glob("[0-9]*.json"):
            outcome = _read_record(path, JobOutcome)
            if outcome.job not in planned_numbers:
                is_remote = "runtime=remote" in outcome.overrides
                plan.jobs.append(
                    SweepJob(outcome.job, outcome.overrides, error=outcome.error, remote=is_remote)
                )
        plan.jobs.sort(key=lambda job: job.number)
        return plan

    def write_plan(self, plan: SweepPlan) -> None:
        """Atomically replace the plan."""
        _write_record(self._plan_path, plan)

    def read_outcome(self, job: SweepJob) -> JobOutcome | None:
        """Return the job's latest outcome, or None if it has not started."""
        path = self._get_outcome_path(job)
        return _read_record(path, JobOutcome) if path.exists() else None

    def write_outcome(self, job: SweepJob, results: Results) -> None:
        """Store the outcome in a job's `results`. Each job has its own file, so needs no lock."""
        outcome = JobOutcome(
            job=job.number,
            overrides=job.overrides,
            status=results["status"],
            error=results["error"],
            final=results["final"],
            model_sha256=results["model_sha256"],
            results=results if job.remote and results["status"] == "finished" else None,
        )
        _write_record(self._get_outcome_path(job), outcome)

    def _get_outcome_path(self, job: SweepJob) -> Path:
        return self._jobs_directory / f"{job.number}.json"


def is_sweep(path: str | Path) -> bool:
    """Return whether the directory `path` holds a sweep, as opposed to a single run."""
    directory = Path(path).expanduser()
    has_jobs = any((directory / _JOBS_DIRECTORY).glob("*.json"))
    return has_jobs and not (directory / CONFIG_FILE).exists()


def _write_record(path: Path, record: SweepPlan | JobOutcome) -> None:
    values = TypeAdapter(type(record)).dump_python(record, mode="json")
    files.write_bytes(path, json.dumps({"format": SWEEP_FORMAT, **values}, indent=1).encode())


def _read_record(path: Path, record_type: type[_RecordT]) -> _RecordT:
    try:
        values = _JSON_OBJECT_ADAPTER.validate_json(path.read_bytes())
        file_format = values.get("format")
        if file_format not in range(1, SWEEP_FORMAT + 1):
            raise InputError(
                f"{path} has format {file_format!r}; this fl-crypt reads up to {SWEEP_FORMAT}"
            )
        if record_type is SweepPlan:
            _migrate_job_configs(values)
        return TypeAdapter(record_type).validate_python(values)
    except ValidationError as error:
        cause = format_validation_error(error)
        raise InputError(f"{path} is damaged ({cause}); restore or delete it") from None


def _migrate_job_configs(plan: dict[str, Any]) -> None:
    """Migrate the configs of a parsed plan in place. Validation reports any malformed part."""
    jobs = plan.get("jobs")
    for job in jobs if isinstance(jobs, list) else []:
        if isinstance(job, dict) and isinstance(job.get("config"), dict):
            job["config"] = migrate_config(job["config"], run_format=2)  # the first with a plan
