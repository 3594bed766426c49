"""The LDA head initialisation is named wherever it was used."""

import shutil

import pytest
from helpers import REPOSITORY_ROOT
from synthetic_runs import (
    build_synthetic_run,
    compare_synthetic_runs,
    estimate_accuracy_cells,
    read_csv_rows,
)

import fl_crypt
from fl_crypt.reporting.comparison.report import TableOptions, write_comparison
from fl_crypt.reporting.comparison.summary import summarise_runs
from fl_crypt.reporting.console import print_sweep
from fl_crypt.reporting.lda_head import uses_lda_head
from fl_crypt.runs.directory import RunDirectory

FIXTURES = REPOSITORY_ROOT / "tests/fixtures/format-2-methods"
ROUND_ZERO = {
    "stage": "vit",
    "round": 0,
    "accuracy": 0.4,
    "clients": [0],
    "seconds": 1.0,
    "bytes_to_clients": 1000,
    "bytes_from_clients": 1,
    "test_examples": 100,
}
MEDIAN_OVERRIDES = "strategy=median train.head_start=false"


def build_lda_run(overrides=""):
    run = build_synthetic_run(f"train.head_start=true {overrides}", head_start=ROUND_ZERO)
    for entry in run.results["rounds"]:
        entry["test_examples"] = 100
    return run


def test_comparison_names_lda_head_in_every_output(tmp_path, capsys):
    runs = [
        build_lda_run("train.lr=0.0003"),
        build_synthetic_run(f"{MEDIAN_OVERRIDES} train.lr=0.001"),
    ]

    write_comparison(runs, "", tmp_path, ["tex"], TableOptions())
    _, summary_rows = summarise_runs(runs)
    print_sweep(summary_rows)

    rows = read_csv_rows(tmp_path / "report/table.csv")
    assert [row["method"] for row in rows] == ["FedAvg + LDA head", "Median"]
    for name in ("table.md", "table.tex", "figures/accuracy-vit.svg", "figures/final-vit.svg"):
        assert "FedAvg + LDA head" in (tmp_path / "report" / name).read_text()
    assert [row["lda_head"] for row in summary_rows] == [True, False]
    assert "strategy=fedavg + LDA head  " in capsys.readouterr().out


def test_comparison_keeps_one_row_when_defaults_follow_backbone():
    rates_by_backbone = {
        "model=vit_tiny model.positions=crop": (0.0003, 0.001),
        "model=vit_small model.positions=resample train.max_gradient_norm=1": (1e-5, 1e-5),
    }
    runs = []
    for backbone, (lda_rate, median_rate) in rates_by_backbone.items():
        runs.append(build_lda_run(f"{backbone} train.lr={lda_rate}"))
        runs.append(build_synthetic_run(f"{backbone} {MEDIAN_OVERRIDES} train.lr={median_rate}"))

    comparison = compare_synthetic_runs(runs)

    assert comparison.methods == ["FedAvg + LDA head", "Median"]
    assert comparison.settings == ["vit_tiny", "vit_small"]
    assert "train.lr is 0.0003 for FedAvg + LDA head: vit_tiny; 0.001" in " ".join(comparison.notes)
    assert "model.positions is crop for vit_tiny; resample for vit_small." in comparison.notes


def test_comparison_separates_rows_by_lda_head_and_swept_rate():
    runs = [build_lda_run(f"train.lr={rate}") for rate in (0.1, 0.2)]
    runs.append(build_synthetic_run("train.head_start=false train.lr=0.1"))
    expected = ["FedAvg + LDA head, lr=0.1", "FedAvg + LDA head, lr=0.2", "FedAvg, lr=0.1"]
    assert compare_synthetic_runs(runs).methods == expected


@pytest.mark.parametrize(
    ("overrides", "labels", "baseline"),
    [
        ("label=Ours", {}, "Ours"),
        ("", {"FedAvg": "Ours"}, "FedAvg"),
        ("", {"FedAvg + LDA head": "Ours"}, "Ours + LDA head"),
    ],
)
def test_label_keeps_lda_head_suffix(overrides, labels, baseline):
    runs = [build_synthetic_run(MEDIAN_OVERRIDES), build_lda_run(overrides)]
    comparison = compare_synthetic_runs(runs, labels, baseline)
    assert comparison.methods == ["Median", "Ours + LDA head"]
    assert comparison.baseline == "Ours + LDA head"


@pytest.mark.parametrize(("target", "expected"), [(0.4, (0, 1001)), (0.5, (1, 1111))])
def test_cost_to_target_includes_round_zero(target, expected):
    (cell,) = estimate_accuracy_cells([build_lda_run()], target).values()
    assert (cell.rounds_to_target, cell.bytes_to_target) == expected


def test_report_names_lda_head_of_stored_run_without_round_zero(tmp_path):
    run_directory = shutil.copytree(FIXTURES / "head-start", tmp_path / "run")
    assert "vit 1 + LDA head" in fl_crypt.report(run_directory).read_text()


@pytest.mark.parametrize("round_count", [1, 2])
@pytest.mark.parametrize("name", ["head-start", "secure", "scaffold"])
def test_uses_lda_head_follows_stored_traffic(name, round_count):
    """The last two skipped the initialisation, like a pretrained model that keeps its own head."""
    results = RunDirectory(FIXTURES / name).read_results()
    results["manifest"]["settings"]["model.pretrained"] = True
    results["rounds"] = results["rounds"][:round_count]
    assert uses_lda_head(results) == (name == "head-start")
