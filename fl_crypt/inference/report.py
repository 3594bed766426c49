"""Presenting an evaluation: tables for the terminal, an HTML report, and CSV and JSON files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_crypt.handover.predictions import open_csv_writer
from fl_crypt.inference.classify import build_classified, build_csv_row
from fl_crypt.inference.results import Evaluation
from fl_crypt.metrics.confidence_intervals import Interval
from fl_crypt.reporting import plotting
from fl_crypt.reporting.formatting import METRIC_FORMATS, MetricFormat, TableData
from fl_crypt.reporting.html import FIGURE_FORMATS, REPORT_DIRECTORY, Page, Plot, Section, Table
from fl_crypt.system import files
from fl_crypt.system.spreadsheet import format_csv

# For each class name, the points of `Evaluation.roc`.
RocCurves = dict[str, list[tuple[float, float, float]]]

_MAX_CONFUSION_PLOT_CLASSES = 200
_HEADLINE_METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "macro_auc")
_CLASS_METRIC_FORMATS = {
    "recall": MetricFormat("recall"),
    "specificity": MetricFormat("specificity"),
    "precision": MetricFormat("precision"),
    "f1": MetricFormat("F1"),
    "auc": MetricFormat("AUC", is_percentage=False),
}
_INTERVAL_NOTE = (
    "The 95% confidence intervals show how much a metric could change with other images from the"
    " same source. They do not cover retraining with another seed."
)


def build_metrics_table(evaluation: Evaluation) -> TableData:
    """Return the headers, and a row for each overall metric that is defined."""
    rows = []
    for name, interval in evaluation.metrics.items():
        if interval is not None:
            metric_format = METRIC_FORMATS[name]
            bounds = _format_bounds(metric_format, interval, separator=" to ")
            rows.append([metric_format.name, metric_format.format_value(interval.value), bounds])
    return ["metric", "value", "95% interval"], rows


def build_class_table(evaluation: Evaluation) -> TableData:
    """Return the headers, and a row for each class that occurs or is predicted."""
    rows = []
    for class_name, intervals in evaluation.by_class.items():
        if intervals["f1"] is not None:
            cells = [
                _format_interval(metric_format, intervals[name])
                for name, metric_format in _CLASS_METRIC_FORMATS.items()
            ]
            rows.append([class_name, evaluation.examples[class_name], *cells])
    metric_headers = [metric_format.name for metric_format in _CLASS_METRIC_FORMATS.values()]
    return ["class", "images", *metric_headers], rows


def write_report(evaluation: Evaluation, output_directory: Path) -> None:
    """Write report.html with its figures and CSV files, and evaluation.json.

    None of these files contains an image's name.
    """
    all_curves = {name: evaluation.roc(name) for name in evaluation.classes}
    curves = {name: points for name, points in all_curves.items() if points}
    _build_page(evaluation, curves).write(output_directory, FIGURE_FORMATS)
    for name, rows in _build_csv_tables(evaluation, curves).items():
        if rows:
            path = output_directory / REPORT_DIRECTORY / f"{name}.csv"
            files.write_bytes(path, format_csv(rows).encode("utf-8-sig"))
    files.write_bytes(output_directory / "evaluation.json", _encode_json(evaluation))


def write_private_predictions(
    image_names: Sequence[str],
    logits: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    output_directory: Path,
) -> None:
    """Write private/predictions.csv, which only its owner can read.

    It has the columns of `classify`, and `true_label`.

    Args:
        image_names: The name of each image.
        logits: Shape (images, classes).
        labels: The index in `class_names` of each image's true class.
        class_names: The model's classes.
        output_directory: The report's directory.
    """
    path = files.create_private_directory(output_directory / "private") / "predictions.csv"
    with open_csv_writer(path, private=True) as writer:
        for image_name, image_logits, label in zip(image_names, logits, labels, strict=True):
            row = build_csv_row(build_classified(image_name, image_logits, class_names))
            writer.write_row({"image": image_name, "true_label": class_names[label]} | row)


def _format_bounds(metric_format: MetricFormat, interval: Interval, separator: str) -> str:
    low = metric_format.format_number(interval.low)
    high = metric_format.format_number(interval.high)
    return f"{low}{separator}{high}"


def _format_interval(metric_format: MetricFormat, interval: Interval | None) -> str:
    if interval is None:
        return "-"
    bounds = _format_bounds(metric_format, interval, separator="-")
    return f"{metric_format.format_value(interval.value)} ({bounds})"


def _build_page(evaluation: Evaluation, curves: RocCurves) -> Page:
    headline = {}
    for name in _HEADLINE_METRICS:
        interval = evaluation.metrics[name]
        if interval is not None:
            metric_format = METRIC_FORMATS[name]
            headline[metric_format.title] = metric_format.format_value(interval.value)

    plots = []
    if curves:
        plots.append(_plot_roc_curves(evaluation, curves))
    if len(evaluation.classes) <= _MAX_CONFUSION_PLOT_CLASSES:
        plots.append(_plot_confusion_matrix(evaluation))

    metrics_table = Table("Overall metrics", *build_metrics_table(evaluation), note=_INTERVAL_NOTE)
    class_table = Table("One-versus-rest metrics by class", *build_class_table(evaluation))
    sections = [
        Section("Metrics", " · ".join(evaluation.notes), tables=[metrics_table]),
        Section("Classes", plots=plots, tables=[class_table]),
    ]
    return Page("Evaluation", evaluation.summary, headline, evaluation.warnings, sections)


def _plot_roc_curves(evaluation: Evaluation, curves: RocCurves) -> Plot:
    rates_by_legend = {}
    for class_name, points in curves.items():
        _, false_positive_rates, true_positive_rates = np.transpose(points)
        auc = evaluation.by_class[class_name]["auc"]
        assert auc is not None
        legend = f"{class_name} ({auc.value:.3f})"
        rates_by_legend[legend] = (false_positive_rates, true_positive_rates)
    caption = "The one-versus-rest ROC curve of each class. The legend gives the AUC."
    return Plot("roc", caption, plotting.plot_roc_curves(rates_by_legend))


def _plot_confusion_matrix(evaluation: Evaluation) -> Plot:
    class_names = evaluation.classes
    counts = [
        [evaluation.confusion[true_name, predicted_name] for predicted_name in class_names]
        for true_name in class_names
    ]
    axis_labels = ["true class", "predicted class", "images"]
    figure = plotting.plot_count_matrix(np.array(counts), class_names, class_names, axis_labels)
    return Plot("confusion", "Confusion matrix.", figure)


def _build_csv_tables(evaluation: Evaluation, curves: RocCurves) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each CSV file, by the file's stem."""
    metric_rows = [
        _build_metric_row(name, interval) for name, interval in evaluation.metrics.items()
    ]
    class_rows = [
        {"class": class_name, "examples": evaluation.examples[class_name]}
        | _build_metric_row(name, interval)
        for class_name, intervals in evaluation.by_class.items()
        for name, interval in intervals.items()
    ]
    confusion_rows = [
        {"true": true_name, "predicted": predicted_name, "count": count}
        for (true_name, predicted_name), count in sorted(evaluation.confusion.items())
    ]
    roc_rows = [
        {
            "class": class_name,
            "threshold": threshold,
            "false_positive_rate": false_positive_rate,
            "true_positive_rate": true_positive_rate,
        }
        for class_name, points in curves.items()
        for threshold, false_positive_rate, true_positive_rate in points
    ]
    return {
        "metrics": metric_rows,
        "classes": class_rows,
        "confusion": confusion_rows,
        "roc": roc_rows,
    }


def _build_metric_row(metric_name: str, interval: Interval | None) -> dict[str, Any]:
    value, low, high = interval or (None, None, None)
    return {"metric": metric_name, "value": value, "interval_low": low, "interval_high": high}


def _encode_json(evaluation: Evaluation) -> bytes:
    fields = {
        "summary": evaluation.summary,
        "examples": evaluation.examples,
        "excluded": evaluation.excluded,
        "metrics": _convert_intervals(evaluation.metrics),
        "by_class": {
            class_name: _convert_intervals(intervals)
            for class_name, intervals in evaluation.by_class.items()
        },
        "notes": evaluation.notes,
        "warnings": evaluation.warnings,
    }
    return json.dumps(fields, indent=1).encode()


def _convert_intervals(intervals: dict[str, Interval | None]) -> dict[str, Any]:
    return {name: _convert_interval(interval) for name, interval in intervals.items()}


def _convert_interval(interval: Interval | None) -> dict[str, float | None] | None:
    """Return `interval` as JSON fields. JSON has no infinity, so an infinite bound is null."""
    if interval is None:
        return None
    return {key: value if np.isfinite(value) else None for key, value in interval._asdict().items()}
