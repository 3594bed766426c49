"""Load and validate the runs of a report, before any of its files is written."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fl_crypt.config.schema import Config, format_validation_error
from fl_crypt.reporting import lda_head
from fl_crypt.reporting.metrics import get_final_metrics, get_scored_split
from fl_crypt.runs.directory import RESULTS_FILE, RunDirectory
from fl_crypt.runs.results import Results, validate_result_fields
from fl_crypt.runs.sweep_directory import SweepDirectory, SweepJob
from fl_crypt.system.errors import InputError


@dataclass(frozen=True)
class ReportedRun:
    """A run, or a job of a sweep, as a report reads it.

    Attributes:
        name: The name of its directory, prefixed with the sweep's for a job.
        status: That of results.json, or "waiting" or "missing" for a job without a directory.
        config: Its config. A job that has not started, or was rejected, may have none.
        results: The content of results.json, or an empty dict.
        error: The reason why it failed, if it did.
        job: Its number in the sweep, or None for a single run.
        overrides: The job's overrides as they were typed.
    """

    name: str
    status: str
    config: Config | None = None
    results: Results = field(default_factory=dict)
    error: str | None = None
    job_number: int | None = None
    overrides: list[str] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    @property
    def split(self) -> str:
        """The split of its final metrics: "test" or "validation"."""
        if not self.config and "data.source.evaluate=val" in self.overrides:
            return "validation"
        return get_scored_split(self.results, self.config)

    @property
    def is_personalised(self) -> bool:
        """Whether its metrics are of personalised models, each on its own client's images."""
        return bool(self.results.get("personal"))

    @property
    def uses_lda_head(self) -> bool:
        return lda_head.uses_lda_head(self.results)

    @cached_property
    def final_metrics(self) -> dict[str, Any]:
        """The final ViT's metrics and the run's cost."""
        return get_final_metrics(self.results)


def has_started(directory: RunDirectory) -> bool:
    """Return whether a job's path is occupied by more than an uncommitted start."""
    return directory.path.is_file() or (directory.path.exists() and not directory.is_uncommitted())


def read_reported_run(directory: RunDirectory) -> ReportedRun:
    """Read a run's config and results.

    Raises:
        InputError: If a file is missing or damaged. The message names it.
    """
    contents = directory.read()
    _validate_results(contents.results, directory.path / RESULTS_FILE)
    split = get_scored_split(contents.results, contents.config)
    results = contents.results | {"scored_split": split}
    return ReportedRun(
        name=directory.path.name,
        status=results["status"],
        config=contents.config,
        results=results,
        error=results["error"],
    )


def read_sweep_runs(sweep: SweepDirectory) -> list[ReportedRun]:
    """Read every planned job, in order. A job's own directory takes precedence over the plan.

    Raises:
        InputError: If a file of the sweep or of a job is damaged.
    """
    return [_read_job(sweep, job) for job in sweep.read_plan().jobs]


def _read_job(sweep: SweepDirectory, job: SweepJob) -> ReportedRun:
    name = f"{sweep.path.name}/{job.number}"
    directory = sweep.get_run_directory(job)
    outcome = sweep.read_outcome(job)
    if has_started(directory):
        try:
            run = read_reported_run(directory)
        except InputError as error:
            raise InputError(
                f"job {job.number} cannot be read: {error}. Restore it, or delete {directory.path}"
                " so that `fl-crypt resume` runs the job again"
            ) from None
        return replace(run, name=name, job_number=job.number, overrides=job.overrides)

    planned_run = ReportedRun(
        name, "waiting", job.config, job_number=job.number, overrides=job.overrides
    )
    if not outcome:
        return planned_run
    if outcome.status != "finished":
        return replace(planned_run, status=outcome.status, error=outcome.error)
    if not job.remote:
        return replace(planned_run, status="missing", error="its directory was deleted")
    if outcome.results:
        _validate_results(outcome.results, sweep.path / f"jobs/{job.number}.json")
    results = outcome.results or {"final": outcome.final, "model_sha256": outcome.model_sha256}
    return replace(planned_run, status="finished", results=results)


def _validate_results(results: Results, path: Path) -> None:
    """Check the fields that a report reads. Format 1 and remote jobs have no checksum for them."""
    try:
        validate_result_fields(results)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {format_validation_error(error)}") from None
    accuracy = results["final"]["plain_accuracy"]
    if results["status"] == "finished" and (accuracy is None or not 0 <= accuracy <= 1):
        raise InputError(f"{path} is damaged: it is finished, with an accuracy of {accuracy}")
    for client in results["clients"]:
        label_counts = client["label_counts"]
        if label_counts is not None and len(label_counts) != len(results["classes"]):
            raise InputError(f"{path} is damaged: its label counts do not match its classes")
