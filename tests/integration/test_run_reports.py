"""The reports of whole runs."""

import html
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import (
    REPOSITORY_ROOT,
    SEDA_OVERRIDES,
    find_files_containing,
    list_secret_encodings,
    load_saved_model,
    write_class_directories,
)
from sklearn.metrics import confusion_matrix
from synthetic_runs import read_csv_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fl_crypt
from fl_crypt.cli import run as cli
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.jobs.sweep import run_sweep
from fl_crypt.reporting.console import print_results
from fl_crypt.training.batching import load_pixels

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
DIGIT_COUNT = 10
ALL_IMAGES_OVERRIDES = ["data.train_size=null", "data.test_size=null"]


def compute_confusion_matrix(run_directory, overrides):
    """Evaluate the run's saved timm model on its test images, independently of the run."""
    model = load_saved_model(run_directory)
    matrix = np.zeros((DIGIT_COUNT, DIGIT_COUNT), dtype=int)
    for shard in load_shards(compose_config(overrides)):
        with torch.no_grad():
            logits = model(load_pixels(shard.test, slice(None), torch.device("cpu")) * 2 - 1)
        matrix += confusion_matrix(shard.test.labels, logits.argmax(1), labels=range(DIGIT_COUNT))
    return matrix


def read_confusion_matrix(report_directory):
    matrix = np.zeros((DIGIT_COUNT, DIGIT_COUNT), dtype=int)
    for row in read_csv_rows(report_directory / "confusion.csv"):
        assert int(row["count"]) > 0
        matrix[int(row["true"]), int(row["predicted"])] = int(row["count"])
    return matrix


def read_accuracy_events(report_directory):
    return EventAccumulator(str(report_directory)).Reload().Scalars("vit/accuracy")


def test_report_has_true_metrics_and_no_private_data(runner):
    overrides = runner.build_overrides("report=true", "data.train_size=600")
    results = fl_crypt.run(overrides)
    run_directory = runner.last_directory
    report_directory = run_directory / "report"

    expected_matrix = compute_confusion_matrix(run_directory, overrides)
    np.testing.assert_array_equal(read_confusion_matrix(report_directory), expected_matrix)
    accuracies = [entry["accuracy"] for entry in results["rounds"]]
    round_rows = read_csv_rows(report_directory / "rounds.csv")
    assert [float(row["accuracy"]) for row in round_rows] == accuracies
    events = read_accuracy_events(report_directory)
    assert [event.value for event in events] == pytest.approx(accuracies)
    assert len(list(report_directory.glob("events.out.tfevents.*"))) == 1

    assert not find_files_containing(run_directory, list_secret_encodings(runner.keystore))
    page = (run_directory / "report.html").read_text()
    assert str(runner.directory) not in page
    assert f"{results['final']['encrypted_accuracy']:.1%}" in page

    # The command rebuilds the same page without the private files, and without importing torch.
    shutil.rmtree(run_directory / "private")
    shutil.rmtree(report_directory)
    exit_code, output = runner.run_command(
        "report", run_directory, "--formats", "pdf", PYTHONPROFILEIMPORTTIME="1"
    )
    assert exit_code == 0, output
    imported_modules = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert imported_modules & {"matplotlib", "torch"} == {"matplotlib"}
    assert (run_directory / "report.html").read_text() == page
    assert (report_directory / "figures/accuracy.pdf").read_bytes().startswith(b"%PDF")


def test_report_escapes_names(runner):
    class_names = ["=1+1", "<script>x", "$\\frac{$", "_猫\x07"]
    root = write_class_directories(runner.directory / "images", dict.fromkeys(class_names, 10))
    run_directory = runner.directory / "<i>run"

    data_overrides = ["data=folder", f"data.path={root}", *ALL_IMAGES_OVERRIDES]
    runner.run("report=true", *data_overrides, f"output_dir={run_directory}")

    page = (run_directory / "report.html").read_text()
    assert "<script" not in page
    assert "<i>" not in page
    assert "&lt;script&gt;x" in page
    assert "&lt;i&gt;run" in page
    class_rows = read_csv_rows(run_directory / "report/classes.csv")
    assert {row["class"] for row in class_rows} == {"'=1+1", *class_names[1:]}
    svg = ElementTree.parse(run_directory / "report/figures/labels.svg").getroot()
    assert {text.strip() for text in svg.itertext()} >= {*class_names[:3], "_猫"}


def test_report_includes_later_attack_results(runner):
    runner.run(*SEDA_OVERRIDES, "report=true")
    page_path = runner.last_directory / "report.html"
    assert "A short check" in page_path.read_text()

    fl_crypt.robustness(
        runner.last_directory, examples=4, attacks=["fgsm"], pgd_steps=1, extraction_queries=8
    )
    page = page_path.read_text()
    assert "A short check" not in page
    assert "Model extraction" in page

    fl_crypt.audit(runner.last_directory, examples=4, per_key=1)
    audited_page = page_path.read_text()
    assert "Key-recovery attacks" in audited_page
    assert "Membership inference" in audited_page
    assert audited_page.count("<img") == page.count("<img")  # the audit's images are private


def test_report_labels_splits_with_keep_best(runner):
    best_overrides = ["federation.keep_best=accuracy", "data.source.evaluate=both"]
    results = runner.run("report=true", "encryption=none", *best_overrides)
    report_directory = runner.last_directory / "report"
    metrics = results["final_metrics"]

    (final_row,) = read_csv_rows(report_directory / "metrics.csv")
    assert {name: float(final_row[name]) for name in metrics} == pytest.approx(metrics)
    assert (final_row["split"], int(final_row["kept_round"])) == ("test", results["kept_round"])
    round_rows = read_csv_rows(report_directory / "rounds.csv")
    assert {row["split"] for row in round_rows} == {"validation"}

    matrix = read_confusion_matrix(report_directory)
    for row in read_csv_rows(report_directory / "classes.csv"):
        label = int(row["class"])
        negatives = np.delete(matrix, label, axis=0)
        false_positive_rate = negatives[:, label].sum() / negatives.sum()
        assert float(row["specificity"]) == pytest.approx(1 - false_positive_rate)

    assert "validation accuracy" in (report_directory / "figures/accuracy.svg").read_text()
    page = (runner.last_directory / "report.html").read_text()
    assert f"<dt>Macro AUC</dt><dd>{metrics['macro_auc']:.3f}</dd>" in page
    assert f"round {results['kept_round']}, the best on validation images" in page


def test_run_outputs_show_round_zero_and_degradation(runner, capsys):
    results = runner.run(
        f"model.name=local-dir:{FIXTURES / 'format-2-methods/pretrained'}",
        "model.pretrained=true",
        "+model.options={}",
        "data.train_size=300",
        "data.test_size=300",
        "federation.rounds=1",
        "train.head_start=true",
        "train.optimizer=adamw",
        "train.lr=1",
        "encryption=none",
        "report=true",
    )
    print_results(results)

    initial_accuracy = results["head_start"]["accuracy"]
    stdout, stderr = capsys.readouterr()
    report_directory = runner.last_directory / "report"
    page = (runner.last_directory / "report.html").read_text()
    (line,) = (line for line in stdout.splitlines() if line.startswith("vit 0 (LDA head)"))
    assert line.endswith(f"{initial_accuracy:.1%}")
    assert "vit 0 (LDA head)" in page
    assert "vit + LDA head" in (report_directory / "figures/accuracy.svg").read_text()
    rows = read_csv_rows(report_directory / "rounds.csv")
    assert [(row["round"], row["lda_head"]) for row in rows] == [("0", "True"), ("1", "False")]
    assert float(rows[0]["accuracy"]) == initial_accuracy
    events = read_accuracy_events(report_directory)
    assert [event.step for event in events] == [0, 1]
    assert events[0].value == pytest.approx(initial_accuracy)
    run_log = (runner.last_directory / "run.log").read_text()
    for text in (stderr, page, run_log, str(results["warnings"])):
        assert text.count(f"its accuracy fell from {initial_accuracy:.1%} in round 0") == 1


def test_run_outputs_flag_majority_class_predictor(runner, capsys):
    counts = {"train/common": 60, "train/rare": 2, "test/common": 15, "test/rare": 2}
    root = write_class_directories(runner.directory / "images", counts)
    data_overrides = ["data=folder", f"data.path={root}", *ALL_IMAGES_OVERRIDES]

    cli.handle_run(
        runner.build_overrides(*data_overrides, "data.source.drop_copies=false", "report=true")
    )

    stdout, stderr = capsys.readouterr()
    page_path = runner.last_directory / "report.html"
    assert re.search(r"vit +88\.2% +50\.0% +rare +0\.0%", stdout)
    for text in (stderr, html.unescape(page_path.read_text())):
        assert "The ViT is no better than always guessing 'common' (88.2%)." in text
    assert stdout.endswith(f"Report: {page_path}\n")


def test_resumed_run_shows_each_round_once_in_tensorboard(runner):
    runner.run("report=true", "encryption=none", "federation.rounds=1")
    results = fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])

    events = read_accuracy_events(runner.last_directory / "report")
    assert [event.step for event in events] == [1, 2, 3]
    expected_accuracies = [entry["accuracy"] for entry in results["rounds"]]
    assert [event.value for event in events] == pytest.approx(expected_accuracies)


def test_comparison_joins_stored_and_new_runs(runner):
    run_sweep(runner.build_overrides("federation.rounds=1", "encryption=none"))
    paths = [
        runner.last_directory,
        FIXTURES / "format-1-sweep",
        FIXTURES / "format-1-methods/dp",
        FIXTURES / "format-1-methods/seda",
        FIXTURES / "format-1-sweep/1",  # already included by its sweep
    ]

    exit_code, output = runner.run_command("report", *paths, "--formats", "tex", "--target", "0.1")

    assert exit_code == 0, output
    output_directory = runner.directory / "comparison"
    rows = read_csv_rows(output_directory / "report/table.csv")
    new_accuracy = runner.read_results(runner.last_directory / "0")["final"]["plain_accuracy"]
    assert [float(row["mean"]) for row in rows[:3]] == [new_accuracy, 0.125, 0.0625]
    assert [row["seeds"] for row in rows] == ["1", "2", "1", "1"]
    assert [bool(row["epsilon"]) for row in rows] == [False, False, True, False]
    assert str(runner.directory) not in (output_directory / "report.html").read_text()
    assert (output_directory / "report/table.tex").exists()
