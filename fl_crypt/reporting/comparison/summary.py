"""The rows of a sweep's jobs.csv and summary.csv."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from fl_crypt.reporting import lda_head, model_warnings
from fl_crypt.reporting.comparison.grouping import RunGroup, get_seed, group_runs
from fl_crypt.reporting.formatting import METRIC_FORMATS, append_remarks
from fl_crypt.reporting.loader import ReportedRun
from fl_crypt.reporting.metrics import ACCURACY_FIELDS
from fl_crypt.reporting.privacy import get_privacy, merge_privacy
from fl_crypt.runs.results import Results
from fl_crypt.system import files
from fl_crypt.system.spreadsheet import format_csv

Row = dict[str, Any]

# In these files, `accuracy` is the column `plain_accuracy` of `ACCURACY_FIELDS`.
_OTHER_METRICS = [name for name in METRIC_FORMATS if name != "accuracy"]


def summarise_runs(runs: Sequence[ReportedRun]) -> tuple[list[Row], list[Row]]:
    """Return a row for each run, and a row for each group of runs that differ only in the seed."""
    groups = group_runs(runs)
    group_names = {id(run): group.name for group in groups for run in group.runs}
    job_rows = [_build_job_row(run, group_names[id(run)]) for run in runs]
    return job_rows, [build_summary_row(group) for group in groups]


def write_summary_files(
    directory: Path, job_rows: Sequence[Row], summary_rows: Sequence[Row]
) -> None:
    """Write the results of `summarise_runs` into `directory`, as jobs.csv and summary.csv."""
    for file_name, rows in (("jobs.csv", job_rows), ("summary.csv", summary_rows)):
        files.write_bytes(directory / file_name, format_csv(rows).encode(errors="replace"))


def list_sweep_warnings(runs: Sequence[ReportedRun]) -> list[str]:
    """Return a line for each kind of model warning among the finished `runs`, with their jobs."""
    checks: dict[str, Callable[[Results], object]] = {
        "a class is missed, or guessing does as well": model_warnings.list_baseline_warnings,
        "the model ends far below its round 0": model_warnings.get_degradation_warning,
    }
    lines = []
    for description, check in checks.items():
        job_numbers = [
            str(run.job_number) for run in runs if run.is_finished and check(run.results)
        ]
        if job_numbers:
            lines.append(f"{description}, in job {', '.join(job_numbers)}")
    return lines


def build_summary_row(group: RunGroup) -> Row:
    """Return a group's job counts, and each metric's mean and standard deviation over its seeds."""
    runs = group.finished_runs
    statuses = [run.status for run in group.runs]
    row: Row = {
        "settings": group.name,
        "finished": len(runs),
        "failed": sum(status not in ("finished", "waiting") for status in statuses),
    }
    for name in (*ACCURACY_FIELDS, *_OTHER_METRICS):
        values = [run.final_metrics[name] for run in runs]
        row[f"{name}_mean"], row[f"{name}_std"] = compute_mean_and_std(values)
    privacy = merge_privacy(run.results for run in runs)
    first_run = (runs or group.runs)[0]
    return row | {
        "epsilon": privacy["epsilon"],  # this fixes the column's position
        "split": first_run.split,
        "personal": first_run.is_personalised,
        "waiting": statuses.count("waiting"),
        "lda_head": group.uses_lda_head,
        **privacy,
    }


def compute_mean_and_std(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation.

    Both are None if `values` is empty or contains None. A single value has no standard deviation.
    """
    values = list(values)
    numbers = [value for value in values if value is not None]
    if not numbers or len(numbers) < len(values):
        return None, None
    return statistics.fmean(numbers), statistics.stdev(numbers) if len(numbers) > 1 else None


def format_mean_and_std(summary_row: Row, metric: str) -> str:
    """Return a cell such as "91.0% ± 0.4" for `metric`, or for one of the `ACCURACY_FIELDS`."""
    metric_format = METRIC_FORMATS.get(metric, METRIC_FORMATS["accuracy"])
    mean = metric_format.format_value(summary_row[f"{metric}_mean"])
    std = summary_row[f"{metric}_std"]
    return mean if std is None else f"{mean} ± {metric_format.format_number(std)}"


def format_group_name(summary_row: Row) -> str:
    """Return a group's name, marked for an LDA head, personalised models or validation images."""
    name = summary_row["settings"] + (lda_head.SUFFIX if summary_row["lda_head"] else "")
    remarks = []
    if summary_row["personal"]:
        remarks.append("personalised models")
    if summary_row["split"] != "test":
        remarks.append("validation")
    return append_remarks(name, remarks)


def _build_job_row(run: ReportedRun, group_name: str) -> Row:
    return {
        "job": run.job_number,
        "settings": group_name,
        "seed": get_seed(run),
        "status": run.status,
        **{name: run.final_metrics[name] for name in ACCURACY_FIELDS},
        "model_sha256": run.results.get("model_sha256"),
        "error": run.error,
        **{name: run.final_metrics[name] for name in (*_OTHER_METRICS, "epsilon")},
        "split": run.split,
        "personal": run.is_personalised,
        "lda_head": run.uses_lda_head,
        **get_privacy(run.results),
        "warnings": "\n".join(model_warnings.list_run_warnings(run.results)),
    }
