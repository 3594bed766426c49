"""`classify` reproduces what the run itself computed."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY_ROOT, load_saved_model, snapshot_files
from image_files import CLASSES, build_dicom, create_pixels, encode_png, save_dicom, write_file

import fl_crypt
from fl_crypt.system.errors import InputError


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def assert_matches_final_evaluation(rows, run_directory):
    """Compare the confusion matrix, and the loss, which reveals smaller changes in the pixels."""
    results = read_results(run_directory)
    class_names = results["classes"]
    confusion = Counter()
    losses = []
    for row in rows:
        true_name = Path(row.image).parent.name
        confusion[class_names.index(true_name), class_names.index(row.label)] += 1
        losses.append(-np.log(row.probabilities[true_name]))
    cells = sorted([*label_pair, count] for label_pair, count in confusion.items())
    assert cells == results["confusion"]["vit"]
    assert np.mean(losses) == pytest.approx(results["final_metrics"]["loss"], abs=1e-6)


def get_class_directory(root, index, images_per_class):
    """Alternate between the training and the test split."""
    return root / ("train", "test")[index % 2] / CLASSES[index // images_per_class]


def test_classify_reproduces_run_on_jpegs_without_modifying_it(photo_run, photo_directory):
    expected_files = snapshot_files(photo_run)

    rows = fl_crypt.classify(photo_run, photo_directory / "test")

    assert_matches_final_evaluation(rows, photo_run)
    assert snapshot_files(photo_run) == expected_files


def test_classify_reproduces_run_on_dicom_and_high_bit_depth(tmp_path, train_run):
    data_directory = tmp_path / "scans"
    for index in range(48):
        directory = get_class_directory(data_directory, index, images_per_class=24)
        pixels = create_pixels(index, max_value=1000 if index % 3 else 4095, size=10 + index)
        if index % 4 > 1:
            write_file(directory / f"{index}.png", pixels)
        else:
            window = {"WindowCenter": 500, "WindowWidth": 900} if index % 8 < 2 else {}
            dicom = build_dicom(pixels, photometric=f"MONOCHROME{1 + index % 5 % 2}", **window)
            save_dicom(directory / f"IM{index}", dicom)
    run_directory = train_run(data_directory, "train.mode=lora")

    rows = fl_crypt.classify(run_directory, data_directory / "test")
    evaluation = fl_crypt.evaluate(run_directory, data_directory / "test")

    assert_matches_final_evaluation(rows, run_directory)
    expected_loss = read_results(run_directory)["final_metrics"]["loss"]
    assert evaluation.metrics["loss"].value == pytest.approx(expected_loss)
    bright_path = write_file(tmp_path / "bright.png", create_pixels(0, max_value=60000))
    with pytest.raises(InputError, match=r"0\.\.65535; the model's range 0\.\.4095 would clip"):
        fl_crypt.classify(run_directory, bright_path)


def test_classify_scales_each_file_by_its_own_bit_depth(tmp_path, train_run):
    for index in range(24):
        directory = get_class_directory(tmp_path / "scans", index, images_per_class=12)
        write_file(directory / f"{index}.png", create_pixels(index, max_value=65535))
    run_directory = train_run(tmp_path / "scans")
    pixels = create_pixels(99)
    twelve_bit_pixels = np.round(pixels * (4095 / 255)).astype(np.uint16)
    (expected,) = fl_crypt.classify(run_directory, write_file(tmp_path / "8.png", pixels))
    declared_directory = tmp_path / "declared"
    write_file(declared_directory / "16.png", pixels.astype(np.uint16) * 257)
    save_dicom(declared_directory / "12.dcm", build_dicom(twelve_bit_pixels, 12))
    (declared_directory / "sbit.png").write_bytes(encode_png(twelve_bit_pixels, 12))
    labelled_directory = tmp_path / "labelled"
    undeclared_path = write_file(labelled_directory / "tb/12.png", twelve_bit_pixels)

    rows = fl_crypt.classify(run_directory, declared_directory)
    rows += fl_crypt.classify(run_directory, undeclared_path, pixel_range=(0, 4095))

    assert [row.probabilities for row in rows] == [pytest.approx(expected.probabilities)] * 4
    with pytest.raises(InputError, match=r"12\.png .* nearly black.* --pixel-range 0 4095"):
        fl_crypt.classify(run_directory, [declared_directory, undeclared_path])

    write_file(labelled_directory / "normal/12.png", twelve_bit_pixels)
    with pytest.raises(InputError, match="--pixel-range 0 4095"):
        fl_crypt.evaluate(run_directory, labelled_directory)
    evaluation = fl_crypt.evaluate(run_directory, labelled_directory, pixel_range=(0, 4095))
    expected_loss = -np.log(list(expected.probabilities.values())).mean()
    assert evaluation.metrics["loss"].value == pytest.approx(expected_loss)


@pytest.mark.parametrize(
    "overrides",
    [
        ("strategy=fedper", "train.mode=lora"),
        ("strategy=ditto", "train.mode=lora"),
        ("strategy=local", "federation.keep_best=loss", "train.lr=0.3", "federation.rounds=3"),
    ],
    ids=["fedper", "ditto", "local"],
)
def test_inference_uses_personalized_model_of_each_site(
    train_run, sites_directory, tmp_path, overrides
):
    run_directory = train_run(sites_directory, "partition=site", *overrides)
    results = read_results(run_directory)
    expected_files = snapshot_files(run_directory)
    assert results.get("kept_round") != 3  # so that the best model differs from the last

    rows = []
    for site in ("bonn", "oslo"):
        rows += fl_crypt.classify(run_directory, sites_directory / site / "test", client=site)
    pooled_metrics = fl_crypt.evaluate(run_directory).metrics
    oslo_metrics = fl_crypt.evaluate(run_directory, client="oslo").metrics

    assert_matches_final_evaluation(rows, run_directory)
    assert pooled_metrics["loss"].value == pytest.approx(results["final_metrics"]["loss"])
    assert oslo_metrics["accuracy"].value == results["clients"][1]["plain_accuracy"]
    assert snapshot_files(run_directory) == expected_files

    fl_crypt.export(run_directory, tmp_path / "oslo/private/model", plain=True, client="oslo")
    image = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    (row,) = fl_crypt.classify(run_directory, write_file(tmp_path / "one.png", image), client=1)
    batch = torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1
    exported_probabilities = load_saved_model(tmp_path / "oslo")(batch)[0].softmax(0).tolist()
    assert exported_probabilities == pytest.approx(list(row.probabilities.values()), abs=1e-5)

    with pytest.raises(InputError, match=r"--client 0 to 1 \(bonn, oslo\)"):
        fl_crypt.classify(run_directory, sites_directory)
    with pytest.raises(InputError, match="export RUN --plain --client"):
        train_run(sites_directory, f"model.name={run_directory}", "model.pretrained=true")
    shutil.rmtree(run_directory / "private/clients/1")
    with pytest.raises(InputError, match="client 1's personal model is not in"):
        fl_crypt.classify(run_directory, sites_directory, client="oslo")


def test_classify_completes_csv_despite_unreadable_image(photo_run, photo_directory, tmp_path):
    image_directory = shutil.copytree(photo_directory / "test/dog", tmp_path / "images")
    (image_directory / "a.jpg").write_text("not an image")
    output = tmp_path / "classes.csv"

    with pytest.raises(InputError, match=r"a\.jpg"):
        fl_crypt.classify(photo_run, image_directory)
    with pytest.raises(InputError, match="1 of 16 images could not be read"):
        fl_crypt.classify(photo_run, image_directory, output)

    header, unreadable_row, *rows = csv.reader(output.read_text().splitlines())
    class_columns = ["probability_=cat", "probability_dog", "probability_émeu"]
    assert header == ["image", "label", "probability", *class_columns]
    assert unreadable_row[1:] == ["(unreadable)", "", "", "", ""]
    expected_rows = fl_crypt.classify(photo_run, photo_directory / "test/dog")
    for (_, label, *probabilities), expected in zip(rows, expected_rows, strict=True):
        assert label == expected.label.replace("=", "'=")  # escaped for spreadsheets
        expected_probabilities = [expected.probability, *expected.probabilities.values()]
        assert list(map(float, probabilities)) == pytest.approx(expected_probabilities, abs=1e-5)


def test_classify_rejects_unusable_run(photo_run, photo_directory, tmp_path):
    public_run = shutil.copytree(
        photo_run, tmp_path / "public", ignore=shutil.ignore_patterns("private")
    )
    corrupt_run = shutil.copytree(photo_run, tmp_path / "corrupt")
    (corrupt_run / "private/model/model.safetensors").write_text("other")
    messages_by_directory = {
        photo_directory: "holds no run",
        public_run: "private is missing",
        corrupt_run: "not the file that this run wrote",
        REPOSITORY_ROOT / "tests/fixtures/format-1-sweep": "contains a sweep",
    }

    for run_directory, message in messages_by_directory.items():
        with pytest.raises(InputError, match=message):
            fl_crypt.classify(run_directory, photo_directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "student"}, "--model takes vit"),
        ({"pixel_range": (5, 5)}, "LOW below HIGH"),
        ({"pixel_range": "0,4095"}, "two finite numbers"),
        ({"client": "2"}, "clients 0 to 1"),
    ],
)
def test_classify_rejects_invalid_options(photo_run, photo_directory, options, message):
    with pytest.raises(InputError, match=message):
        fl_crypt.classify(photo_run, photo_directory, **options)


def test_classify_rejects_existing_output(photo_run, photo_directory):
    with pytest.raises(InputError, match="exists"):
        fl_crypt.classify(photo_run, photo_directory, photo_run / "results.json")


@pytest.mark.slow
def test_classify_command_prints_csv(photo_run, photo_directory, runner):
    image_path = next(photo_directory.rglob("*.jpg"))

    exit_code, output = runner.run_command(
        "classify", photo_run, image_path, "--pixel-range", "-1024", "3071"
    )

    assert exit_code == 0
    (row,) = csv.DictReader(output.splitlines())
    assert row["image"] == str(image_path)
