"""The tables and notes of a run that both the terminal and the HTML report show."""

from collections.abc import Sequence
from typing import Any

from fl_crypt.reporting import lda_head
from fl_crypt.reporting.formatting import (
    MISSING,
    TableData,
    format_bytes,
    format_duration,
    format_percent,
)
from fl_crypt.reporting.metrics import ACCURACY_FIELDS, get_curve_split, get_scored_split
from fl_crypt.reporting.model_warnings import build_baseline_checks
from fl_crypt.reporting.privacy import describe_privacy, get_privacy
from fl_crypt.runs.privacy_record import list_coverage_gaps
from fl_crypt.runs.results import Results

ACCURACY_LABELS = ("plaintext", "encrypted", "no key", "wrong key")  # of `ACCURACY_FIELDS`
ACCURACY_HEADERS = (*ACCURACY_LABELS, "logit gap")


def format_accuracy_cells(comparison: dict[str, Any]) -> list[str]:
    """Return the cells under `ACCURACY_HEADERS` for a client, a model or the whole run."""
    logit_difference = comparison["max_logit_difference"]
    cells = [format_percent(comparison[name]) for name in ACCURACY_FIELDS]
    return [*cells, MISSING if logit_difference is None else f"{logit_difference:.0e}"]


def format_model_name(results: Results, stage: str) -> str:
    """Return the name of the model of `stage`, such as "vit + LDA head"."""
    if stage == "vit" and lda_head.uses_lda_head(results):
        return lda_head.add_suffix(stage)
    return stage


def build_models_table(results: Results) -> TableData:
    """Return the accuracy of each stage's model with and without block-wise encryption."""
    rows = []
    for stage, model in results["models"].items():
        name = format_model_name(results, stage)
        if not model["encrypted"]:
            name += " (not encrypted)"
        rows.append([name, *format_accuracy_cells(model)])
    return ["model", *ACCURACY_HEADERS], rows


def build_rounds_table(results: Results, entries: Sequence[dict[str, Any]]) -> TableData:
    """Return the client count, cost and accuracy of each round in `entries`."""
    is_lda_head_in_round_1 = lda_head.uses_lda_head(results) and "head_start" not in results
    rows = []
    for entry in entries:
        name = f"{entry['stage']} {lda_head.format_round(entry['round'])}"
        if is_lda_head_in_round_1 and name == "vit 1":
            name = lda_head.add_suffix(name)
        rows.append(
            [
                name,
                len(entry["clients"]),
                format_duration(entry["seconds"]),
                format_bytes(entry.get("bytes_to_clients")),
                format_bytes(entry.get("bytes_from_clients")),
                format_percent(entry["accuracy"]),
            ]
        )
    accuracy_header = f"{get_curve_split([results])} accuracy"
    return ["round", "clients", "time", "to clients", "from clients", accuracy_header], rows


def build_baseline_table(results: Results) -> TableData:
    """Return each model's accuracy beside the metrics that reveal a missed class."""
    rows = [
        [
            format_model_name(results, stage),
            format_percent(check.accuracy),
            format_percent(check.balanced_accuracy),
            check.worst_class,
            format_percent(check.recalls[check.worst_class]),
        ]
        for stage, check in build_baseline_checks(results).items()
    ]
    return ["model", "accuracy", "balanced accuracy", "worst class", "its recall"], rows


def build_homomorphic_table(results: Results) -> TableData:
    """Return the results on the sample of images that the student classified under CKKS."""
    sample = results["blind"]
    cells = {
        "images": sample["examples"],
        "under CKKS": format_percent(sample["encrypted_accuracy"]),
        "plaintext student": format_percent(sample["plain_accuracy"]),
        "ViT": format_percent(sample["vit_accuracy"]),
        "same prediction": sample["same_answer"],
        "out of range": sample["out_of_range"],
    }
    return list(cells), [list(cells.values())]


def list_evaluation_notes(results: Results) -> list[str]:
    """Return sentences that say which model was evaluated, and on which split."""
    notes = []
    if results.get("personal"):
        notes.append("All metrics are of personalised models, each on its own client's images.")
    if get_scored_split(results) == "validation":
        notes.append("The metrics are of validation images.")
    if results.get("kept_round") is not None:
        best_round = lda_head.format_round(results["kept_round"])
        notes.append(f"The model is that of round {best_round}, the best on validation images.")
    return notes


def list_privacy_notes(results: Results) -> list[str]:
    """Return sentences on the privacy spent, if any, and on secure aggregation."""
    notes = []
    if results.get("privacy"):
        notes += [describe_privacy(get_privacy(results)), *list_coverage_gaps(results)]
    return [*notes, f"Secure aggregation: {'yes' if results.get('secure') else 'no'}."]
