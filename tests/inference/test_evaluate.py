"""`evaluate` on a run's own images, and on external datasets of each kind."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import write_parquet
from sklearn.metrics import roc_auc_score

import fl_crypt
from fl_crypt.system.errors import InputError


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def assert_matches_final_metrics(evaluation, run_directory):
    expected = read_results(run_directory)["final_metrics"]
    assert evaluation.metrics["accuracy"].value == expected["accuracy"]
    for name, (value, low, high) in evaluation.metrics.items():
        tolerance = 0.03 if name == "macro_auc" else 1e-6  # a run computes the AUC from histograms
        assert value == pytest.approx(expected[name], abs=tolerance)
        assert low <= value < high


def test_evaluate_reproduces_run_on_own_images(photo_run):
    assert_matches_final_metrics(fl_crypt.evaluate(photo_run), photo_run)


@pytest.mark.parametrize(("subdirectory", "split"), [("", None), ("test", None), ("", "all")])
def test_evaluate_reproduces_run_on_class_directories(
    photo_run, photo_directory, subdirectory, split
):
    """With `split="all"`, the training images are excluded."""
    evaluation = fl_crypt.evaluate(photo_run, photo_directory / subdirectory, split=split)

    assert_matches_final_metrics(evaluation, photo_run)


def test_evaluate_prefers_test_split_and_ignores_letter_case(photo_run, photo_directory, tmp_path):
    shutil.copytree(photo_directory / "test", tmp_path / "test")
    shutil.copytree(photo_directory / "train", tmp_path / "val")
    (tmp_path / "test/dog").rename(tmp_path / "test/DOG")

    assert_matches_final_metrics(fl_crypt.evaluate(photo_run, tmp_path), photo_run)


def test_evaluate_reproduces_run_on_label_table(photo_run, photo_directory, tmp_path):
    lines = ["file;age;what"]
    for index, path in enumerate((photo_directory / "test").rglob("*.jpg")):
        shutil.copy(path, tmp_path)
        lines.append(f"{path.stem};{index};{path.parent.name}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))

    evaluation = fl_crypt.evaluate(
        photo_run, tmp_path / "labels.csv", overrides=["data.source.label_column=what"]
    )

    assert_matches_final_metrics(evaluation, photo_run)


def test_evaluate_matches_classes_by_normalized_name(photo_run, photo_directory, tmp_path):
    shutil.copytree(photo_directory / "test/émeu", tmp_path / "e\u0301meu")

    evaluation = fl_crypt.evaluate(photo_run, tmp_path)

    assert evaluation.metrics["accuracy"] == fl_crypt.evaluate(photo_run).by_class["émeu"]["recall"]
    assert evaluation.metrics["macro_auc"] is None
    assert evaluation.roc("émeu") == []


def test_evaluate_rejects_unknown_class_unless_ignored(photo_run, photo_directory, tmp_path):
    data_directory = tmp_path / "data"
    shutil.copytree(photo_directory / "test/émeu", data_directory / "émeu")
    shutil.copytree(photo_directory / "test/dog", data_directory / "wolf")

    with pytest.raises(InputError, match=r"no class 'wolf' of .* classes are '=cat', 'dog'"):
        fl_crypt.evaluate(photo_run, data_directory, tmp_path / "report")
    assert list(tmp_path.iterdir()) == [data_directory]

    overrides = ["data.source.ignore=[wolf]"]
    evaluation = fl_crypt.evaluate(photo_run, data_directory, overrides=overrides)
    assert evaluation.examples == {"=cat": 0, "dog": 0, "émeu": 15}


def test_report_has_roc_curves_and_no_image_name(photo_run, photo_directory, tmp_path):
    evaluation = fl_crypt.evaluate(photo_run, photo_directory / "test", tmp_path)

    predictions = read_csv_rows(tmp_path / "private/predictions.csv")
    expected_auc = roc_auc_score(
        [row["true_label"] == "dog" for row in predictions],
        [float(row["probability_dog"]) for row in predictions],
    )
    curve = [row for row in read_csv_rows(tmp_path / "report/roc.csv") if row["class"] == "dog"]
    true_positive_rates = [float(point["true_positive_rate"]) for point in curve]
    false_positive_rates = [float(point["false_positive_rate"]) for point in curve]
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(expected_auc)
    assert evaluation.by_class["dog"]["auc"].value == pytest.approx(expected_auc)

    accuracy_row = read_csv_rows(tmp_path / "report/metrics.csv")[0]
    assert list(accuracy_row.values()) == ["accuracy", *map(str, evaluation.metrics["accuracy"])]
    assert (tmp_path / "report/figures/roc.pdf").is_file()
    assert ".jpg" not in (tmp_path / "report.html").read_text()


def test_evaluate_rejects_invalid_options(photo_run, photo_directory):
    cases = [
        ({"output": photo_run}, "exists"),
        ({"output": photo_directory / "report"}, "would be read as data"),
        ({"split": "val"}, "no validation images"),
        ({"exclude": "none"}, "--exclude none applies only to external data"),
        ({"pixel_range": (0, 4095)}, "--pixel-range applies only to external data"),
        ({"data": photo_directory, "split": "val"}, "--split takes test, train, all"),
        ({"data": photo_directory, "overrides": ["data.source.size=4"]}, "no data.source.size"),
    ]

    for options, message in cases:
        with pytest.raises(InputError, match=message):
            fl_crypt.evaluate(photo_run, **options)


def test_evaluate_uses_test_split_of_validation_run(photo_directory, train_run, tmp_path):
    data_directory = shutil.copytree(photo_directory / "train", tmp_path / "unsplit")
    validation_run = train_run(data_directory, "data.source.evaluate=val")
    test_run = train_run(data_directory)

    assert_matches_final_metrics(fl_crypt.evaluate(validation_run), test_run)
    assert_matches_final_metrics(fl_crypt.evaluate(validation_run, split="val"), validation_run)

    next(data_directory.rglob("*.jpg")).unlink()
    with pytest.raises(InputError, match="not the data that the run began with"):
        fl_crypt.evaluate(validation_run)


def test_evaluate_pools_sites_with_site_partition(sites_directory, photo_run):
    with pytest.raises(InputError, match="partition=site"):
        fl_crypt.evaluate(photo_run, sites_directory)

    evaluation = fl_crypt.evaluate(photo_run, sites_directory, overrides=["partition=site"])

    assert set(evaluation.examples.values()) == {16}


def test_evaluate_drops_same_duplicates_as_run(sites_directory, train_run, tmp_path):
    data_directory = shutil.copytree(sites_directory / "bonn", tmp_path / "bonn")
    training_image = next((data_directory / "train/dog").iterdir())
    shutil.copy(training_image, data_directory / "test/dog/copy.jpg")
    run_directory = train_run(data_directory, "train.mode=head")

    for data in (None, data_directory / "test"):
        assert_matches_final_metrics(fl_crypt.evaluate(run_directory, data), run_directory)


def test_evaluate_reads_huggingface_dataset_with_only_test_split(runner, tmp_path):
    write_parquet(tmp_path / "full", [0, 1, 2] * 32, [0, 1, 2, 2] * 10)
    runner.run("data=cifar10", f"data.path={tmp_path / 'full'}", "encryption=none")
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "full/test.parquet", tmp_path / "other")

    evaluation = fl_crypt.evaluate(runner.last_directory, tmp_path / "other")

    assert_matches_final_metrics(evaluation, runner.last_directory)


@pytest.mark.parametrize("run_name", ["seda", "lora"])
def test_evaluate_reproduces_each_model_of_format_1_run(format_1_runs, run_name):
    run_directory = format_1_runs / run_name

    for model_name, cells in read_results(run_directory)["confusion"].items():
        expected = {(str(true), str(predicted)): count for true, predicted, count in cells}
        assert fl_crypt.evaluate(run_directory, model=model_name).confusion == expected


@pytest.mark.slow
def test_evaluate_command_prints_accuracy_and_report_path(photo_run, photo_directory, runner):
    exit_code, output = runner.run_command(
        "evaluate", photo_run, "--model", "vit", photo_directory, "data=folder"
    )

    assert exit_code == 0
    assert f"{read_results(photo_run)['final']['plain_accuracy']:.1%}" in output
    assert (runner.directory / output.split()[-1]).is_file()
