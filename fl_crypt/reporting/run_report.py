"""The HTML report of one run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fl_crypt.attacks.archive import ARCHIVE_KEY, describe_rounds
from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import Config, config_to_dict, flatten_config
from fl_crypt.metrics.classification import compute_balanced_metrics, compute_class_metrics
from fl_crypt.reporting import attack_tables, lda_head, plotting, tables
from fl_crypt.reporting.csv_export import write_csv_files
from fl_crypt.reporting.formatting import (
    METRIC_FORMATS,
    MISSING,
    format_bytes,
    format_duration,
    format_percent,
)
from fl_crypt.reporting.html import Page, Plot, Section, Table
from fl_crypt.reporting.loader import ReportedRun, read_reported_run
from fl_crypt.reporting.metrics import (
    ACCURACY_FIELDS,
    get_curve_split,
    get_final_metrics,
    get_round_split,
    get_scored_split,
)
from fl_crypt.reporting.model_warnings import list_model_warnings
from fl_crypt.reporting.privacy import describe_privacy, get_privacy
from fl_crypt.reporting.tensorboard import write_events
from fl_crypt.runs.directory import REPORT_DIRECTORY, RunDirectory
from fl_crypt.runs.privacy_record import list_coverage_gaps
from fl_crypt.runs.results import Results, get_round_entries, get_values_by_round
from fl_crypt.system.errors import InputError

# These settings name the user's directories and servers, and do not describe the experiment.
_OMITTED_KEY_PREFIXES = ("output_dir", "keystore", "code_dirs", "data.path", "runtime.", "report")
_CLASS_METRIC_HEADERS = {
    "recall": "sensitivity (recall)",
    "specificity": "specificity",
    "precision": "precision",
    "f1": "F1",
}
_MAX_PLOTTED_CLASSES = 1000  # with more, the confusion matrix is not plotted


def write_run_report(directory: RunDirectory, formats: Sequence[str] = ()) -> Path:
    """Write a run's page, figures, CSV files and TensorBoard events.

    Args:
        directory: The run.
        formats: Figure formats to write besides SVG.

    Returns:
        The path of report.html.

    Raises:
        InputError: If the run is damaged, or has no results yet.
    """
    run = read_reported_run(directory)
    results = run.results
    if not run.config or not results.get("clients"):
        raise InputError(f"the run in {directory.path} has no results yet")
    settings = _get_displayed_settings(run.config)
    sections = [
        _build_learning_section(results),
        _build_clients_section(results),
        _build_classes_section(results),
        _build_homomorphic_section(results),
        *_build_attack_sections(results),
        *map(_build_archive_section, results.get(ARCHIVE_KEY, [])),
        _build_cost_section(results),
        _build_method_section(results, settings),
    ]
    page = Page(
        title=f"Run {directory.path.name}",
        summary=_describe_run(run, settings),
        headline=_build_headline(results),
        warnings=_list_warnings(results),
        sections=[section for section in sections if section],
    )
    page_path = page.write(directory.path, formats)
    write_csv_files(results, directory.path / REPORT_DIRECTORY)
    write_events(results, directory.path / REPORT_DIRECTORY)
    return page_path


def _get_displayed_settings(config: Config) -> dict[str, Any]:
    """Return the flat config without any local path."""
    settings = {}
    for key, value in flatten_config(config_to_dict(config)).items():
        if str(value).startswith(LOCAL_MODEL_PREFIX):
            settings[key] = "a local model"
        elif not key.startswith(_OMITTED_KEY_PREFIXES):
            settings[key] = value
    return settings


def _describe_run(run: ReportedRun, settings: dict[str, Any]) -> str:
    clients = run.results["clients"]
    train_count = sum(client["train_examples"] for client in clients)
    test_count = sum(client["test_examples"] for client in clients)
    suffix = lda_head.SUFFIX if run.uses_lda_head else ""
    return (
        f"{settings['model.name']}{suffix} on {settings['data.name']}: {len(clients):,} clients,"
        f" {train_count:,} training and {test_count:,} {run.split} images,"
        f" {len(run.results['classes']):,} classes."
    )


def _build_headline(results: Results) -> dict[str, str]:
    metrics = get_final_metrics(results)
    headline = {
        "Plaintext accuracy": format_percent(metrics["plain_accuracy"]),
        "Encrypted accuracy": format_percent(metrics["encrypted_accuracy"]),
    }
    for name, metric_format in METRIC_FORMATS.items():
        if name not in ("accuracy", "loss"):
            headline[metric_format.title] = metric_format.format_value(metrics[name])
    headline["Training time"] = format_duration(metrics["seconds"])
    headline["Traffic"] = format_bytes(metrics["bytes"])

    if "head_start" in results:
        title = f"Round 0 ({lda_head.NAME})"
        if get_round_split(results, results["head_start"]) != get_scored_split(results):
            title += ", validation"
        headline[title] = format_percent(results["head_start"]["accuracy"])

    privacy = results.get("privacy")
    if privacy:
        titles = {
            "epsilon": f"Epsilon at delta {privacy['delta']:g}",
            "replace_one_epsilon": "Replace-one epsilon",
            "prior_epsilon": "Prior part of epsilon",
        }
        for name, title in titles.items():
            if privacy.get(name):
                headline[title] = f"{privacy[name]:.3g}"
    return {title: text for title, text in headline.items() if text != MISSING}


def _list_warnings(results: Results) -> list[str]:
    warnings = []
    if results["status"] != "finished":
        warnings.append(f"This run is not finished: its status is {results['status']}.")
    if results["faults"]:
        fault_count = len(results["faults"])
        warnings.append(f"{fault_count} replies were excluded. See the faults in results.json.")
    warnings += list_model_warnings(results)
    warnings += tables.list_evaluation_notes(results)
    if results.get("privacy"):
        warnings.append(
            f"{describe_privacy(get_privacy(results))} The epsilon covers the weights. It does not"
            " cover this page's metrics and label counts."
        )
        warnings += list_coverage_gaps(results)
    return warnings


def _build_learning_section(results: Results) -> Section | None:
    stages = list(dict.fromkeys(entry["stage"] for entry in get_round_entries(results)))
    if not stages:
        return None
    plots = [_plot_accuracy(results, stages), *(_plot_loss(results, stage) for stage in stages)]
    model_tables = []
    if results["models"]:
        model_tables.append(Table("Final models", *tables.build_models_table(results)))
    return Section("Learning", plots=plots, tables=model_tables)


def _plot_accuracy(results: Results, stages: Sequence[str]) -> Plot:
    curves = {
        tables.format_model_name(results, stage): [get_values_by_round(results, stage, "accuracy")]
        for stage in stages
    }
    y_label = f"{get_curve_split([results])} accuracy"
    subject = "personalised models" if results.get("personal") else "global model"
    caption = f"Accuracy of the {subject} after each evaluated round."
    if "head_start" in results:
        caption += f" Round 0 is the {lda_head.NAME} initialisation, before any training."
    figure = plotting.plot_learning_curves(curves, y_label, is_percentage=True)
    return Plot("accuracy", caption, figure)


def _plot_loss(results: Results, stage: str) -> Plot:
    curves = {}
    for label, field in (("training", "train_loss"), (get_curve_split([results], stage), "loss")):
        curve = get_values_by_round(results, stage, field)
        if curve:
            curves[label] = [curve]
    # A single curve has no legend, so the axis names it.
    y_label = f"{next(iter(curves))} loss" if len(curves) == 1 else "loss"
    model_name = tables.format_model_name(results, stage)
    caption = f"Loss of the {model_name}. Training loss is averaged over the round."
    figure = plotting.plot_learning_curves(curves, y_label, is_percentage=False)
    return Plot(f"loss-{stage}", caption, figure)


def _build_clients_section(results: Results) -> Section:
    clients = results["clients"]
    split = get_scored_split(results)
    names = [client.get("site") or str(client["id"]) for client in clients]

    accuracies = {
        label: [client[field] for client in clients]
        for label, field in zip(tables.ACCURACY_LABELS, ACCURACY_FIELDS, strict=True)
    }
    caption = f"Accuracy on each client's own {split} images."
    if results["final"]["encrypted_accuracy"] is not None:
        caption += " The no-key and wrong-key baselines use a sample of them."
    plots = [Plot("clients", caption, plotting.plot_client_accuracies(names, accuracies))]
    if all(client["label_counts"] for client in clients):  # a private run withholds them
        counts = np.array([client["label_counts"] for client in clients]).T
        axis_labels = ["class", "client", "images"]
        figure = plotting.plot_count_matrix(counts, results["classes"], names, axis_labels)
        plots.append(Plot("labels", "Training images of each class at each client.", figure))

    headers = ["client", "training images", f"{split} images", *tables.ACCURACY_HEADERS]
    rows = [
        [
            name,
            client["train_examples"],
            client["test_examples"],
            *tables.format_accuracy_cells(client),
        ]
        for name, client in zip(names, clients, strict=True)
    ]
    table = Table(f"All {len(rows)} clients", headers, rows)
    return Section("Clients", plots=plots, tables=[table])


def _build_classes_section(results: Results) -> Section | None:
    stages = list(results.get("confusion", {}))
    if not stages:
        return None
    plots = []
    if len(results["classes"]) <= _MAX_PLOTTED_CLASSES:
        plots = [_plot_confusion_matrix(results, stage) for stage in stages]
    class_tables = [
        _build_class_table(results, stage, is_collapsed=index > 0)
        for index, stage in enumerate(stages)
    ]
    return Section("Classes", plots=plots, tables=class_tables)


def _plot_confusion_matrix(results: Results, stage: str) -> Plot:
    class_names = results["classes"]
    confusion = results["confusion"][stage]
    counts = np.zeros((len(class_names), len(class_names)), dtype=int)
    for true_label, predicted_label, count in confusion:
        counts[true_label, predicted_label] = count
    metrics = compute_balanced_metrics(confusion)
    caption = (
        f"Confusion matrix of the {tables.format_model_name(results, stage)}: balanced accuracy"
        f" {metrics['balanced_accuracy']:.1%}, macro F1 {metrics['macro_f1']:.1%}."
    )
    axis_labels = ["true class", "predicted class", "images"]
    figure = plotting.plot_count_matrix(counts, class_names, class_names, axis_labels)
    return Plot(f"confusion-{stage}", caption, figure)


def _build_class_table(results: Results, stage: str, *, is_collapsed: bool) -> Table:
    headers = ["class", f"{get_scored_split(results)} images", *_CLASS_METRIC_HEADERS.values()]
    rows = [
        [
            results["classes"][label],
            metrics["test_examples"],
            *(format_percent(metrics.get(name)) for name in _CLASS_METRIC_HEADERS),
        ]
        for label, metrics in compute_class_metrics(results["confusion"][stage]).items()
    ]
    caption = f"Per-class metrics of the {tables.format_model_name(results, stage)}"
    return Table(caption, headers, rows, is_collapsed=is_collapsed)


def _build_homomorphic_section(results: Results) -> Section | None:
    if "blind" not in results:
        return None
    text = "A sample of the evaluated images, classified under homomorphic encryption (CKKS)."
    table = Table("The student", *tables.build_homomorphic_table(results))
    return Section("Homomorphic inference", text, tables=[table])


def _build_attack_sections(results: Results) -> list[Section]:
    """Return a section for each kind of attack in a run's results, or in an archived entry."""
    sections = []
    if "robustness" in results:
        sections.append(_build_robustness_section(results))
    if "audit" in results:
        text = (
            "What an attacker without the key recovers from the block-wise encryption alone. That"
            " encryption is not what protects the files: they are also sealed."
        )
        table = Table("Key-recovery attacks", *attack_tables.build_audit_table(results["audit"]))
        sections.append(Section("Audit", text, tables=[table]))
    if "membership" in results:
        text = attack_tables.MEMBERSHIP_INFERENCE_NOTE
        table_data = attack_tables.build_membership_table(results["membership"])
        table = Table("Loss-threshold attack", *table_data)
        sections.append(Section("Membership inference", text, tables=[table]))
    return sections


def _build_robustness_section(results: Results) -> Section:
    table_data = {"Accuracy under attack": attack_tables.build_robustness_table(results)}
    if "extraction" in results:
        table_data["Model extraction"] = attack_tables.build_extraction_table(results["extraction"])
    if "cost" in results:
        table_data["Cost"] = attack_tables.build_records_table(results["cost"])
    notes = attack_tables.list_robustness_notes(results)
    if "detector" in results:
        notes.append(f"The detector's AUC is {results['detector']['auc']:.3f}.")
    section_tables = [Table(caption, *data) for caption, data in table_data.items()]
    return Section("Robustness", " ".join(notes), tables=section_tables)


def _build_archive_section(entry: Results) -> Section:
    """Return the tables of an archived entry, collapsed and labelled with its rounds."""
    rounds = describe_rounds(entry)
    archived_tables = []
    for section in _build_attack_sections(entry):
        first_table, *other_tables = section.tables
        for table in (replace(first_table, note=section.text), *other_tables):
            caption = f"{table.caption} ({rounds})"
            archived_tables.append(replace(table, caption=caption, is_collapsed=True))
    text = "These were measured on the model as it was before rounds were added."
    return Section(f"Archived results: {rounds}", text, tables=archived_tables)


def _build_cost_section(results: Results) -> Section:
    headers, rows = tables.build_rounds_table(results, get_round_entries(results))
    text = "Traffic is the weights sent for training. Evaluation and key delivery are not counted."
    table = Table(f"All {len(rows)} rounds", headers, rows)
    return Section("Time and traffic", text, tables=[table])


def _build_method_section(results: Results, settings: dict[str, Any]) -> Section:
    machines = "; ".join(results["machines"]) or "nothing yet"
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    sentences = [f"Trained on {machines}, with {versions}.", *tables.list_privacy_notes(results)]
    rows = [*settings.items(), ("model_sha256", (results["model_sha256"] or MISSING)[:16])]
    table = Table("Settings", ["key", "value"], rows, is_collapsed=True)
    return Section("Method", " ".join(sentences), tables=[table])
