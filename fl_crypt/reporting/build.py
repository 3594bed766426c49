"""`fl-crypt report`: write the report of a run or a sweep, or a comparison of several."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fl_crypt.reporting.comparison.report import TableOptions, write_comparison
from fl_crypt.reporting.comparison.summary import summarise_runs, write_summary_files
from fl_crypt.reporting.formatting import METRIC_FORMATS
from fl_crypt.reporting.html import FIGURE_FORMATS, REPORT_DIRECTORY
from fl_crypt.reporting.loader import ReportedRun, read_reported_run, read_sweep_runs
from fl_crypt.reporting.run_report import write_run_report
from fl_crypt.runs.directory import CONFIG_FILE, REPORT_PATHS, RunDirectory
from fl_crypt.runs.sweep_directory import SweepDirectory, is_sweep
from fl_crypt.system.errors import InputError

_FORMATS = (*FIGURE_FORMATS, "tex", "md", "csv")
_DEFAULT_OUTPUT_DIRECTORY = "comparison"


def report(
    path: str | Path | Sequence[str | Path],
    formats: Sequence[str] = (),
    *,
    output: str | Path | None = None,
    metric: str = "accuracy",
    baseline: str | None = None,
    target: float | None = None,
    labels: Mapping[str, str] | None = None,
) -> Path:
    """Write report.html with its tables and figures.

    Only the runs' configs and results are read, so no private file is needed.

    Args:
        path: A run or a sweep, which gets its own report, or a list of them, which are compared.
        formats: Additional formats: `tex` for the tables, and `pdf` or `png` for the figures.
        output: The directory for a comparison, by default `./comparison`.
        metric: The metric in the comparison table.
        baseline: The method that the others are compared with.
        target: The accuracy up to which rounds and traffic are counted, such as 0.9.
        labels: New names for rows and columns, as in `{"FedProx": "Ours"}`.

    Returns:
        The path of report.html.

    Raises:
        InputError: If an argument is invalid, or a run is damaged. Nothing is written then.
    """
    options = TableOptions(metric, baseline, target, labels or {})
    _validate_options(formats, options)
    paths = [path] if isinstance(path, str | Path) else path
    directories = list(dict.fromkeys(Path(item).expanduser().resolve() for item in paths))
    if not directories:
        raise InputError("path is empty; name at least one run or sweep")

    if len(directories) == 1 and not output:
        (directory,) = directories
        if is_sweep(directory):
            return _write_sweep_report(directory, formats, options)
        is_table_requested = options != TableOptions() or "tex" in formats or "md" in formats
        if not is_table_requested:
            return write_run_report(RunDirectory(directory), formats)

    runs = _read_runs(directories)
    if not any(run.is_finished for run in runs):
        raise InputError("none of these runs is finished; finish them with `fl-crypt resume`")
    _validate_metric_is_measured(runs, metric)
    output_directory = _resolve_output_directory(output or _DEFAULT_OUTPUT_DIRECTORY)
    return write_comparison(runs, "Comparison", output_directory, formats, options)


def _validate_options(formats: Sequence[str], options: TableOptions) -> None:
    if isinstance(formats, str) or not set(formats) <= set(_FORMATS):
        raise InputError(f"formats must be a list of {', '.join(_FORMATS)}, not {formats!r}")
    if options.metric not in METRIC_FORMATS:
        raise InputError(f"metric={options.metric} must be one of {', '.join(METRIC_FORMATS)}")
    if options.target is not None and not 0 < options.target <= 1:
        raise InputError(f"target={options.target} must be an accuracy in (0, 1], such as 0.9")


def _write_sweep_report(directory: Path, formats: Sequence[str], options: TableOptions) -> Path:
    runs = read_sweep_runs(SweepDirectory(directory))
    _validate_metric_is_measured(runs, options.metric)
    page_path = write_comparison(runs, f"Sweep {directory.name}", directory, formats, options)
    write_summary_files(directory, *summarise_runs(runs))
    return page_path


def _read_runs(directories: Sequence[Path]) -> list[ReportedRun]:
    runs = []
    for directory in directories:
        is_job_of_listed_sweep = directory.parent in directories and directory.name.isdigit()
        if is_sweep(directory):
            runs += read_sweep_runs(SweepDirectory(directory))
        elif not is_job_of_listed_sweep:
            runs.append(read_reported_run(RunDirectory(directory)))
    return runs


def _validate_metric_is_measured(runs: Sequence[ReportedRun], metric: str) -> None:
    values = [run.final_metrics[metric] for run in runs if run.is_finished]
    if values and all(value is None for value in values):
        raise InputError(f"metric={metric}: none of these runs measured it; choose another")


def _resolve_output_directory(output: str | Path) -> Path:
    """Return `output` as an absolute path. It may hold an earlier comparison, but no other run."""
    directory = Path(output).expanduser().resolve()
    if (directory / REPORT_DIRECTORY / "table.csv").exists() and not is_sweep(directory):
        return directory
    reserved_names = (*REPORT_PATHS, CONFIG_FILE, "jobs")
    if directory.is_file() or any((directory / name).exists() for name in reserved_names):
        raise InputError(
            f"output={directory} holds something other than a comparison; name another directory"
        )
    return directory
