"""The CSV files of a run's report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_crypt.attacks.archive import ARCHIVE_KEY, describe_rounds
from fl_crypt.attacks.table import ROW_KEYS
from fl_crypt.metrics.classification import compute_class_metrics
from fl_crypt.reporting.lda_head import uses_lda_head
from fl_crypt.reporting.metrics import get_final_metrics, get_round_split, get_scored_split
from fl_crypt.reporting.privacy import get_privacy
from fl_crypt.runs.results import Results, get_round_entries
from fl_crypt.system import files
from fl_crypt.system.spreadsheet import format_csv

CsvRow = dict[str, Any]


def write_csv_files(results: Results, directory: Path) -> None:
    """Write a run's CSV files into `directory`, and delete those that would have no rows."""
    split = get_scored_split(results)
    rows_by_name = {
        "metrics": [_build_metrics_row(results)],
        "rounds": [_build_round_row(results, entry) for entry in get_round_entries(results)],
        "clients": [client | {"split": split} for client in results["clients"]],
        "labels": _build_label_rows(results),
        "classes": _build_class_rows(results, split),
        "confusion": _build_confusion_rows(results, split),
    }
    for name in ROW_KEYS:
        rows_by_name[name] = results.get(name, [])
        rows_by_name[f"archived_{name}"] = _build_archived_rows(results, name)

    for name, rows in rows_by_name.items():
        path = directory / f"{name}.csv"
        if rows:
            files.write_bytes(path, format_csv(_align_columns(rows)).encode("utf-8-sig"))
        else:
            path.unlink(missing_ok=True)


def _build_metrics_row(results: Results) -> CsvRow:
    return {
        **get_final_metrics(results),
        "split": get_scored_split(results),
        "personal": results.get("personal", False),
        "kept_round": results.get("kept_round"),
        "lda_head": uses_lda_head(results),
        **get_privacy(results),
    }


def _build_round_row(results: Results, entry: dict[str, Any]) -> CsvRow:
    split = None if entry["accuracy"] is None else get_round_split(results, entry)
    row = entry | {"clients": len(entry["clients"]), "split": split}
    if "epsilon" in entry:
        privacy = get_privacy(results)
        if entry["epsilon"] != privacy["epsilon"]:
            privacy["replace_one_epsilon"] = None  # it is recorded only for the latest epsilon
        row |= {name: value for name, value in privacy.items() if name not in entry}
    # In results without a `head_start` entry, the initialisation is part of round 1.
    is_first_round = entry is (results.get("head_start") or results["rounds"][0])
    return row | {"lda_head": is_first_round and uses_lda_head(results)}


def _build_label_rows(results: Results) -> list[CsvRow]:
    return [
        {"client": client["id"], "class": class_name, "train_examples": count}
        for client in results["clients"]
        for class_name, count in zip(results["classes"], client["label_counts"] or (), strict=False)
        if count
    ]


def _build_class_rows(results: Results, split: str) -> list[CsvRow]:
    return [
        {"model": stage, "class": results["classes"][label], **metrics, "split": split}
        for stage, confusion in results.get("confusion", {}).items()
        for label, metrics in compute_class_metrics(confusion).items()
    ]


def _build_confusion_rows(results: Results, split: str) -> list[CsvRow]:
    class_names = results["classes"]
    return [
        {
            "model": stage,
            "true": class_names[true_label],
            "predicted": class_names[predicted_label],
            "count": count,
            "split": split,
        }
        for stage, confusion in results.get("confusion", {}).items()
        for true_label, predicted_label, count in confusion
    ]


def _build_archived_rows(results: Results, key: str) -> list[CsvRow]:
    return [
        {"rounds": describe_rounds(entry), "model_sha256": entry["model_sha256"], **row}
        for entry in results.get(ARCHIVE_KEY, [])
        for row in entry.get(key, [])
    ]


def _align_columns(rows: Sequence[CsvRow]) -> list[CsvRow]:
    """Return flat rows that all have the same columns, with None for a missing value."""
    flat_rows = [_flatten_row(row) for row in rows]
    empty_row = dict.fromkeys(name for row in flat_rows for name in row)
    return [empty_row | row for row in flat_rows]


def _flatten_row(row: CsvRow) -> CsvRow:
    """Split `interval` into two columns, and drop all other nested values."""
    flat_row = {name: value for name, value in row.items() if not isinstance(value, list | dict)}
    if row.get("interval"):
        flat_row["interval_low"], flat_row["interval_high"] = row["interval"]
    return flat_row
