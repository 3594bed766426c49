"""Print the results of runs and sweeps to standard output."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from fl_crypt.attacks.archive import ARCHIVE_KEY, describe_rounds
from fl_crypt.reporting import privacy, tables
from fl_crypt.reporting.attack_tables import build_robustness_table, list_robustness_notes
from fl_crypt.reporting.comparison.summary import format_group_name, format_mean_and_std
from fl_crypt.reporting.formatting import MISSING, TableData
from fl_crypt.reporting.metrics import get_scored_split
from fl_crypt.runs.results import Results, get_round_entries
from fl_crypt.system.console import create_console

_REDIRECTED_WIDTH = 200  # columns, if standard output is not a terminal
_SWEEP_METRIC_HEADERS = {
    "plain_accuracy": "plaintext",
    "encrypted_accuracy": "encrypted",
    "balanced_accuracy": "balanced",
}


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table whose first column is left-aligned. Cells are converted with `str`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = create_console(stderr=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    console.print(table, "")


def print_results(results: Results) -> None:
    """Print a finished run's tables, the notes that qualify them, and its paths."""
    print_table(*_build_clients_table(results))
    if len(results["models"]) > 1:
        print_table(*tables.build_models_table(results))
    if results.get("confusion"):
        print_table(*tables.build_baseline_table(results))
    if "head_start" in results:
        round_zero, *rounds = (
            entry for entry in get_round_entries(results) if entry["stage"] == "vit"
        )
        print_table(*tables.build_rounds_table(results, [round_zero, *rounds[-1:]]))
    if "blind" in results:
        print_table(*tables.build_homomorphic_table(results))
    if "robustness" in results:
        print_robustness(results)

    print(*tables.list_evaluation_notes(results), *tables.list_privacy_notes(results), sep="\n")
    if results["faults"]:
        print(f"{len(results['faults'])} replies were excluded: see `faults` in results.json")
    for entry in results.get(ARCHIVE_KEY, []):
        print(f"Audit and robustness results of {describe_rounds(entry)}: see `{ARCHIVE_KEY}`")
    if results.get("warnings"):
        print(f"Warnings: {len(results['warnings'])}; see `warnings` in results.json")
    print(f"Results: {results['output_dir']}")
    print_report_path(results["output_dir"])


def print_robustness(results: Results) -> None:
    """Print the robustness table and its notes."""
    print_table(*build_robustness_table(results))
    print(*list_robustness_notes(results), sep="\n")


def print_report_path(run_dir: str | Path) -> None:
    """Print the path of a run's report, if it exists on this machine."""
    page_path = Path(run_dir).expanduser() / "report.html"
    if page_path.is_file():
        print(f"Report: {page_path}")


def print_sweep(summary_rows: list[dict[str, Any]]) -> None:
    """Print the rows of summary.csv, one for each group of a sweep's jobs."""
    statuses = ["finished", "failed"]
    if any(row["waiting"] for row in summary_rows):
        statuses.append("waiting")
    has_privacy = any(row["epsilon"] is not None for row in summary_rows)

    headers = ["settings", *statuses, *_SWEEP_METRIC_HEADERS.values()]
    if has_privacy:
        headers.append("epsilon")
    rows = []
    for row in summary_rows:
        cells = [format_group_name(row), *(row[status] for status in statuses)]
        cells += [format_mean_and_std(row, metric) for metric in _SWEEP_METRIC_HEADERS]
        if has_privacy:
            cells.append(privacy.format_epsilons(row))
        rows.append(cells)
    print_table(headers, rows)
    for note in privacy.list_table_notes((row["settings"], row) for row in summary_rows):
        print(note.replace("ε", "Epsilon", 1))


def _build_clients_table(results: Results) -> TableData:
    rows = [
        [
            client.get("site") or client["id"],
            client["key_id"] or MISSING,
            client["test_examples"],
            *tables.format_accuracy_cells(client),
        ]
        for client in results["clients"]
    ]
    example_count = sum(client["test_examples"] for client in results["clients"])
    rows.append(["all", "", example_count, *tables.format_accuracy_cells(results["final"])])
    return ["client", "key", f"{get_scored_split(results)} images", *tables.ACCURACY_HEADERS], rows
