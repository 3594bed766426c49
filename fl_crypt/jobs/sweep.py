"""Sweeps (`fl-crypt run -m`): creating or extending a plan, and running its unfinished jobs."""

import gc
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fl_crypt.config.paths import generate_output_dir, resolve_paths
from fl_crypt.config.schema import SPEED_SETTINGS, Config
from fl_crypt.jobs import grid, launchers
from fl_crypt.jobs.run import apply_resume_overrides, resume_run, start_run
from fl_crypt.reporting.comparison import grouping, summary
from fl_crypt.reporting.console import print_sweep
from fl_crypt.reporting.loader import ReportedRun, has_started, read_sweep_runs
from fl_crypt.runs.directory import validate_output_directory
from fl_crypt.runs.results import Results, create_results, mark_stopped
from fl_crypt.runs.sweep_directory import SweepDirectory, SweepJob, SweepPlan, is_sweep
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.errors import InputError, RunError, describe_error, redact_error
from fl_crypt.system.files import convert_write_errors

_SPEED_KEYS = (*SPEED_SETTINGS, "runtime.workers")
_UNPRINTED_OVERRIDES = ("code_dirs=", "output_dir=")


def run_sweep(overrides: Sequence[str], config_dir: str | Path | None = None) -> dict[str, Any]:
    """Run every combination of the overrides' values.

    If `output_dir` already holds a sweep, the combinations that it lacks are added to it.

    Args:
        overrides: Settings as for `fl-crypt run -m`, such as `["seed=0,1,2"]`.
        config_dir: A directory with the user's config files and classes.

    Returns:
        `output_dir`, `status`, and the rows of the two CSV files as `jobs` and `summary`.

    Raises:
        InputError: No combination is valid, or the sweep already holds all of them.
        RunError: A job failed. The other jobs still run.
    """
    combinations = grid.compose_combinations(overrides, config_dir)
    output_directory = Path(combinations[0].tree.output_dir or generate_output_dir())
    directory = SweepDirectory(output_directory)
    if not is_sweep(directory.path):
        validate_output_directory(directory.path)
    requested_jobs = list(grid.create_jobs(combinations, output_directory))
    if not any(job.config for job in requested_jobs):
        raise InputError(str(requested_jobs[0].error))
    launcher = launchers.select_launcher(overrides, config_dir)

    with convert_write_errors(directory.path), directory.lock():
        plan, finished_numbers = _load_plan(directory)
        initial_job_count = len(plan.jobs)
        planned_jobs = _extend_plan(plan, requested_jobs)
        if len(plan.jobs) == initial_job_count:
            raise InputError(
                f"the sweep in {directory.path} already holds these jobs;"
                " finish it with `fl-crypt resume`, or name a new output_dir"
            )
        plan.launcher = launcher
        pending_jobs = [job for job in planned_jobs if job.number not in finished_numbers]
        return _run_jobs(directory, plan, pending_jobs)


def resume_sweep(path: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Run a sweep's unfinished jobs. The result and the errors are as for `run_sweep`.

    Args:
        path: The sweep's directory.
        overrides: Hydra's launcher settings, and overrides that `resume_run` applies to every job.
    """
    if not is_sweep(path):
        raise InputError(f"{path} holds no sweep: it has no jobs/plan.json")
    if isinstance(overrides, str):
        raise InputError("overrides must be a list of strings, such as ['federation.rounds=20']")
    hydra_overrides = list(filter(launchers.is_hydra_override, overrides))
    job_overrides = [override for override in overrides if override not in hydra_overrides]
    directory = SweepDirectory(path)

    with convert_write_errors(directory.path), directory.lock():
        plan, finished_numbers = _load_plan(directory)
        if hydra_overrides:
            plan.launcher = launchers.select_launcher(hydra_overrides)
        for job in plan.jobs:
            if job.config and job_overrides:
                if job.remote and job.number in finished_numbers:
                    raise InputError(f"job {job.number} ran remotely; resume it on its server")
                job.changes += job_overrides
                _resolve_job_config(job)  # rejects an invalid override before any job starts
        pending_jobs = [
            job for job in plan.jobs if job.changes or job.number not in finished_numbers
        ]
        return _run_jobs(directory, plan, pending_jobs)


def _load_plan(directory: SweepDirectory) -> tuple[SweepPlan, set[int | None]]:
    """Return the plan and the numbers of its finished jobs. A damaged job raises InputError."""
    plan = directory.read_plan()
    runs = read_sweep_runs(directory)
    for job, run in zip(plan.jobs, runs, strict=True):
        job.config = job.config or run.config  # format 1 stores configs only in run directories
    return plan, _get_finished_numbers(runs)


def _get_finished_numbers(runs: Iterable[ReportedRun]) -> set[int | None]:
    return {run.job_number for run in runs if run.is_finished}


def _extend_plan(plan: SweepPlan, requested_jobs: Iterable[SweepJob]) -> list[SweepJob]:
    """Append the jobs that `plan` lacks, and return its entry for each distinct requested job."""
    job_by_key = {_get_job_key(job): job for job in plan.jobs}
    requested_by_key = {}
    for job in requested_jobs:
        key = _get_job_key(job)
        if key not in job_by_key:
            next_number = plan.jobs[-1].number + 1 if plan.jobs else 0
            job_by_key[key] = replace(job, number=next_number)
            plan.jobs.append(job_by_key[key])
        requested_by_key[key] = job_by_key[key]
    return list(requested_by_key.values())


def _get_job_key(job: SweepJob) -> str:
    """Return a key that is equal for equivalent jobs. Speed settings count only if overridden."""
    if not job.config:
        return repr(sorted(job.overrides))
    overridden_keys = {override.partition("=")[0] for override in job.overrides}
    default_speed_keys = [key for key in _SPEED_KEYS if key not in overridden_keys]
    settings = grouping.flatten_run_config(job.config)
    settings = grouping.drop_settings(settings, (*grouping.BOOKKEEPING_KEYS, *default_speed_keys))
    return grouping.serialize_settings(settings)


def _resolve_job_config(job: SweepJob) -> Config:
    """Return the job's config with `job.changes` applied, or raise InputError if it has none."""
    if not job.config:
        raise InputError(
            job.error
            or "its settings were not recorded; repeat the sweep's command to add it again"
        )
    if not job.changes:
        return job.config
    config = apply_resume_overrides(job.config, job.changes)
    return config if job.remote else resolve_paths(config)


def _run_jobs(
    directory: SweepDirectory, plan: SweepPlan, pending_jobs: Sequence[SweepJob]
) -> dict[str, Any]:
    """Launch `pending_jobs`, write the summary and the report, and update the stored plan."""
    directory.write_plan(plan)
    tasks = [partial(_run_job, directory, job) for job in pending_jobs]
    try:
        launchers.launch_tasks(plan.launcher, tasks)
    finally:
        runs = read_sweep_runs(directory)
        tables = _write_summary(directory, runs)
        if any(job.config and job.config.report for job in plan.jobs):
            _write_report(directory)

    finished_numbers = _get_finished_numbers(runs)
    failed_numbers = []
    for job in pending_jobs:
        outcome = directory.read_outcome(job)
        if outcome and outcome.status == "finished":
            job.config = _resolve_job_config(job)
        else:
            failed_numbers.append(str(job.number))
        if job.number in finished_numbers:  # includes a finished run that rejected the changes
            job.changes = []
    directory.write_plan(plan)
    if failed_numbers:
        raise RunError(
            f"{len(failed_numbers)} of {len(tables['jobs'])} jobs failed:"
            f" {', '.join(failed_numbers)}"
        )
    return {"output_dir": str(directory.path), "status": "finished", **tables}


def _write_summary(directory: SweepDirectory, runs: Sequence[ReportedRun]) -> dict[str, Any]:
    """Write jobs.csv and summary.csv, print the latter, and return their rows by name."""
    job_rows, summary_rows = summary.summarise_runs(runs)
    summary.write_summary_files(directory.path, job_rows, summary_rows)
    print_sweep(summary_rows)
    for warning in summary.list_sweep_warnings(runs):
        print(f"Warning: {warning}")
    print(f"Summary: {directory.path / 'summary.csv'}")
    return {"jobs": job_rows, "summary": summary_rows}


def _write_report(directory: SweepDirectory) -> None:
    with pause_gc():
        from fl_crypt.reporting.build import report  # imports matplotlib

    print(f"Report: {report(directory.path)}")


def _run_job(directory: SweepDirectory, job: SweepJob) -> None:
    """Run one job and record its outcome. An exception does not stop the other jobs."""
    printed_overrides = [
        override for override in job.overrides if not override.startswith(_UNPRINTED_OVERRIDES)
    ]
    print(f"Job {job.number}: {' '.join(printed_overrides)}", file=sys.stderr)
    results = create_results()
    directory.write_outcome(job, results)
    try:
        results = _start_or_resume_job(directory, job)
    except BaseException as error:
        mark_stopped(results, redact_error(error))
        if not isinstance(error, Exception):
            raise
        print(f"Job {job.number} failed: {describe_error(error)}", file=sys.stderr)
    finally:
        directory.write_outcome(job, results)
        gc.collect()  # a job's models and messages are in reference cycles


def _start_or_resume_job(directory: SweepDirectory, job: SweepJob) -> Results:
    run_directory = directory.get_run_directory(job)
    if has_started(run_directory) and not job.remote:
        return resume_run(run_directory.path, job.changes)
    config = _resolve_job_config(job)
    # A remote job's output_dir is a path on its server.
    sweep_path = Path(str(config.output_dir)) if job.remote else directory.path
    return start_run(replace(config, output_dir=str(sweep_path / str(job.number))))
