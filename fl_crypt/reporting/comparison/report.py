"""The report of a sweep, or of any runs and sweeps together: tables, curves, and every run."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fl_crypt.reporting import lda_head, plotting, privacy
from fl_crypt.reporting.comparison.estimates import compute_estimates
from fl_crypt.reporting.comparison.grouping import (
    RunGroup,
    get_seed,
    group_runs,
    list_exclusion_warnings,
)
from fl_crypt.reporting.comparison.layout import MethodComparison, build_comparison
from fl_crypt.reporting.comparison.summary import (
    Row,
    build_summary_row,
    compute_mean_and_std,
    format_group_name,
    format_mean_and_std,
)
from fl_crypt.reporting.comparison.tables import build_comparison_tables, list_pairing_warnings
from fl_crypt.reporting.formatting import (
    METRIC_FORMATS,
    MISSING,
    format_bytes,
    format_duration,
    format_percent,
)
from fl_crypt.reporting.html import Page, Plot, Section, Table
from fl_crypt.reporting.loader import ReportedRun
from fl_crypt.reporting.markup import render_latex, render_markdown
from fl_crypt.reporting.metrics import get_curve_split, join_alternatives
from fl_crypt.reporting.model_warnings import get_degradation_warning
from fl_crypt.runs.directory import REPORT_DIRECTORY
from fl_crypt.runs.results import get_values_by_round
from fl_crypt.system import files
from fl_crypt.system.spreadsheet import format_csv

_RunsByName = dict[str, list[ReportedRun]]

_MAX_CURVES = 16  # in one figure
_MAX_PANELS = 6  # with more settings, all share one figure


@dataclass(frozen=True)
class TableOptions:
    """The options of `fl_crypt.report` that affect the comparison tables."""

    metric: str = "accuracy"
    baseline: str | None = None
    target: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


def write_comparison(
    runs: Sequence[ReportedRun],
    title: str,
    directory: Path,
    formats: Sequence[str],
    options: TableOptions,
) -> Path:
    """Write the page of a comparison, its figures, and its tables as CSV and Markdown.

    Args:
        runs: The runs to compare. Unfinished ones are listed, but not averaged.
        title: The page's heading.
        directory: The directory that receives report.html and report/.
        formats: Additional formats. `tex` is also written if table.tex already exists.
        options: The metric, baseline, target and labels.

    Returns:
        The path of report.html.
    """
    groups = group_runs(runs)
    comparison = build_comparison(groups, options.labels, options.baseline)
    estimates = compute_estimates(comparison, options.metric, options.target)
    tables = build_comparison_tables(comparison, estimates)

    summary_rows = [build_summary_row(group) for group in groups]
    detail_tables = [_build_metrics_table(summary_rows), _build_cost_table(groups, summary_rows)]
    runs_table = _build_runs_table(groups)
    sections = [Section("Comparison", tables=tables)] if tables else []
    sections += [
        Section("Details", plots=_build_plots(comparison), tables=detail_tables),
        Section("Runs", "Each run's directory holds its own report.", tables=[runs_table]),
    ]
    page = Page(
        title=title,
        summary=(
            f"{len(runs)} runs in {len(groups)} groups, whose runs differ only in their seed."
            " Values are means over a group; bands and ± are one sample standard deviation."
        ),
        warnings=[
            *list_exclusion_warnings(groups),
            *list_pairing_warnings(comparison),
            *_list_degradation_warnings(runs),
        ],
        sections=sections,
    )

    report_directory = directory / REPORT_DIRECTORY
    texts = {
        "table.csv": format_csv([asdict(estimate) for estimate in estimates]),
        "table.md": render_markdown(tables),
    }
    if "tex" in formats or (report_directory / "table.tex").exists():
        texts["table.tex"] = render_latex(tables)
    page_path = page.write(directory, formats)
    for file_name, text in texts.items():
        encoding = "utf-8-sig" if file_name == "table.csv" else "utf-8"
        files.write_bytes(report_directory / file_name, text.encode(encoding, errors="replace"))
    return page_path


def _list_degradation_warnings(runs: Sequence[ReportedRun]) -> list[str]:
    names = [run.name for run in runs if run.is_finished and get_degradation_warning(run.results)]
    return [f"These runs end far below their round 0: {', '.join(names)}."] if names else []


def _build_metrics_table(summary_rows: Sequence[Row]) -> Table:
    headers = {"plain_accuracy": "plaintext", "encrypted_accuracy": "encrypted"}
    for metric, metric_format in METRIC_FORMATS.items():
        if metric != "accuracy":
            headers[metric] = metric_format.name
    metrics = [
        metric
        for metric in headers
        if any(row[f"{metric}_mean"] is not None for row in summary_rows)
    ]
    rows = [
        [
            format_group_name(row),
            row["finished"],
            *(format_mean_and_std(row, metric) for metric in metrics),
        ]
        for row in summary_rows
    ]
    return Table("All metrics", ["settings", "runs", *(headers[name] for name in metrics)], rows)


def _build_cost_table(groups: Sequence[RunGroup], summary_rows: Sequence[Row]) -> Table:
    has_privacy = any(row["epsilon"] is not None for row in summary_rows)
    headers = ["settings", "training time", "traffic"]
    if has_privacy:
        headers.append("epsilon")
    rows = []
    for group, summary_row in zip(groups, summary_rows, strict=True):
        runs = group.finished_runs
        seconds, _ = compute_mean_and_std(run.final_metrics["seconds"] for run in runs)
        byte_count, _ = compute_mean_and_std(run.final_metrics["bytes"] for run in runs)
        if seconds is None:
            continue
        cells = [format_group_name(summary_row), format_duration(seconds), format_bytes(byte_count)]
        if has_privacy:
            cells.append(privacy.format_epsilons(summary_row))
        rows.append(cells)
    notes = privacy.list_table_notes((row["settings"], row) for row in summary_rows)
    return Table("Cost of a run", headers, rows, note=" ".join(notes))


def _build_runs_table(groups: Sequence[RunGroup]) -> Table:
    has_validation = any(run.split != "test" for group in groups for run in group.runs)
    headers = ["run", "seed", "status", "accuracy"]
    if has_validation:
        headers.append("images")
    rows = []
    for group in groups:
        for run in group.runs:
            name = f"{run.name}: {group.name}{lda_head.SUFFIX if run.uses_lda_head else ''}"
            accuracy = run.final_metrics["accuracy"] if run.is_finished else None
            cells = [name, get_seed(run), run.status, format_percent(accuracy)]
            if has_validation:
                cells.append(run.split if run.is_finished else MISSING)
            rows.append(cells)
    return Table(f"All {len(rows)} runs", headers, rows)


def _build_plots(comparison: MethodComparison) -> list[Plot]:
    """Return two figures for each stage. For legibility, a few settings each get their own."""
    setting_count = len(comparison.settings)
    has_panel_per_setting = len(comparison.methods) > 1 and 1 < setting_count <= _MAX_PANELS
    panels: dict[str, _RunsByName] = {}
    for (method, setting), group in comparison.cells.items():
        name = method if has_panel_per_setting or setting_count == 1 else f"{method}: {setting}"
        if group.finished_runs[0].is_personalised:
            name += " †"
        panels.setdefault(setting if has_panel_per_setting else "", {})[name] = group.finished_runs

    plots = []
    for number, (setting, runs_by_name) in enumerate(panels.items(), 1):
        runs = [run for runs in runs_by_name.values() for run in runs]
        stages = dict.fromkeys(stage for run in runs for stage in run.results.get("models", ()))
        file_suffix = f"-{number}" if number > 1 else ""
        for stage in stages:
            plots += _plot_stage(runs_by_name, stage, setting, file_suffix)
    return plots


def _plot_stage(
    runs_by_name: _RunsByName, stage: str, setting: str, file_suffix: str
) -> list[Plot]:
    """Return the learning curves and the final accuracies of `stage`, if any run has them."""
    accuracies = {name: _list_final_accuracies(runs, stage) for name, runs in runs_by_name.items()}
    names = [name for name in accuracies if accuracies[name]]
    if not names:
        return []
    runs = [run for name in names for run in runs_by_name[name]]
    best_names = sorted(names, key=lambda name: -statistics.fmean(accuracies[name]))[:_MAX_CURVES]
    # The same order in both figures gives a group the same colour in both.
    names.sort(key=lambda name: name not in best_names)

    subject = f"the {stage} ({setting})" if setting else f"the {stage}"
    selection = f", for the {len(best_names)} best groups" if len(best_names) < len(names) else ""
    curve_caption = f"Accuracy of {subject} after each round{selection}."
    if stage == "vit" and any("head_start" in run.results for run in runs):
        curve_caption += f" Round 0 is the {lda_head.NAME} initialisation."
    if any(run.is_personalised for run in runs):
        curve_caption += " † marks personalised models."
    curves = {
        name: [get_values_by_round(run.results, stage, "accuracy") for run in runs_by_name[name]]
        for name in names[: len(best_names)]
    }
    curve_label = f"{get_curve_split((run.results for run in runs), stage)} accuracy"
    curve_figure = plotting.plot_learning_curves(curves, curve_label, is_percentage=True)

    final_caption = f"Final accuracy of {subject}: a dot for each seed, and a bar at their mean."
    final_label = f"{join_alternatives(run.split for run in runs)} accuracy"
    final_accuracies = {name: accuracies[name] for name in names}
    final_figure = plotting.plot_final_accuracies(final_accuracies, final_label)
    return [
        Plot(f"accuracy-{stage}{file_suffix}", curve_caption, curve_figure),
        Plot(f"final-{stage}{file_suffix}", final_caption, final_figure),
    ]


def _list_final_accuracies(runs: Sequence[ReportedRun], stage: str) -> list[float]:
    """Return the accuracies of the final evaluation. The ViT's are those in the tables."""
    accuracies = []
    for run in runs:
        metrics = run.final_metrics
        if stage != "vit":
            metrics = run.results.get("models", {}).get(stage, {})
        if metrics.get("plain_accuracy") is not None:
            accuracies.append(metrics["plain_accuracy"])
    return accuracies
