"""`evaluate` excludes training images, and other images of their patients."""

import json
import shutil
import signal
import sys

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, TinyRunner, find_files_containing
from image_files import CLASSES, create_pixels, get_image_ids, write_file

import fl_crypt
from fl_crypt.cli.main import main
from fl_crypt.data.shards import load_shards
from fl_crypt.metrics.estimation import MetricEstimator
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun
from fl_crypt.runs.training_index import TRAINING_INDEX
from fl_crypt.system.errors import InputError

RUN_OVERRIDES = (
    "data=folder",
    "data.train_size=null",
    "data.test_size=null",
    "data.source.size=16",
    "encryption=none",
    "federation.rounds=1",
)
PATIENT_COUNT = 20


def write_patient_images(root, name_template, patient_ids=range(PATIENT_COUNT), first_image_id=0):
    """Write two images for each patient p, with the ids `first_image_id + 2p` and the next."""
    for patient_id in patient_ids:
        for offset in (0, 1):
            image_id = first_image_id + 2 * patient_id + offset
            name = name_template.format(patient=patient_id, image=image_id)
            write_file(root / CLASSES[patient_id % 2] / name, create_pixels(image_id))
    return root


def get_counts(evaluation):
    """Return the numbers of evaluated images, training images, and their patients' other images."""
    return (
        sum(evaluation.examples.values()),
        evaluation.excluded["training_images"],
        evaluation.excluded["images_of_training_patients"],
    )


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_patient_images(
        tmp_path_factory.mktemp("data"), "patient{patient:03}_slice{image}.png"
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, data_directory):
    """A run that trained on 16 of the 20 patients."""
    runner = TinyRunner(tmp_path_factory.mktemp("run"))
    runner.run(*RUN_OVERRIDES, f"data.path={data_directory}")
    return runner.last_directory


@pytest.fixture(scope="module")
def training_patient_ids(run_directory):
    shards = load_shards(StoredRun(RunDirectory(run_directory)).config)
    return {image_id // 2 for shard in shards for image_id in get_image_ids(shard.train)}


@pytest.fixture(scope="module")
def held_out_patient_ids(training_patient_ids):
    return sorted(set(range(PATIENT_COUNT)) - training_patient_ids)


def test_every_output_counts_training_images(
    run_directory, data_directory, held_out_patient_ids, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # keeps pytest's SIGTERM handler
    arguments = ["evaluate", str(run_directory), str(data_directory), f"-o{tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["fl-crypt", *arguments])

    with pytest.raises(SystemExit, match="0"):
        main()

    assert "Excluded training images: 32." in capsys.readouterr().out
    assert "Excluded training images: 32." in (tmp_path / "report.html").read_text()
    stored = json.loads((tmp_path / "evaluation.json").read_text())
    assert stored["excluded"] == {"training_images": 32, "images_of_training_patients": 0}
    rows = (tmp_path / "private/predictions.csv").read_text().splitlines()[1:]
    evaluated_patient_ids = [int(row.split("/patient")[1][:3]) for row in rows]
    assert sorted(evaluated_patient_ids) == sorted(held_out_patient_ids * 2)


def test_intervals_are_clustered_by_remaining_patients(
    run_directory, data_directory, held_out_patient_ids
):
    patient_ids = np.repeat(held_out_patient_ids, 2)
    image_paths = [
        path
        for patient_id in held_out_patient_ids
        for path in data_directory.glob(f"*/patient{patient_id:03}_*")
    ]
    rows = fl_crypt.classify(run_directory, image_paths)
    logits = np.log([[row.probabilities[name] for name in CLASSES] for row in rows])
    expected = MetricEstimator(logits, patient_ids % 2, patient_ids).estimate_overall_metrics()

    evaluation = fl_crypt.evaluate(run_directory, data_directory)

    assert list(evaluation.metrics) == list(expected)
    for name, interval in evaluation.metrics.items():
        assert interval == pytest.approx(expected[name], rel=1e-4, abs=1e-6)
    assert "of 4 patients" in evaluation.notes[-1]
    assert "of 2 patients" in fl_crypt.evaluate(run_directory).notes[-1]


def test_renamed_duplicates_in_label_table_are_excluded(run_directory, tmp_path):
    rows = ["image,label"]
    for image_id in range(2 * PATIENT_COUNT):
        write_file(tmp_path / f"x{image_id}.bmp", create_pixels(image_id))
        rows.append(f"x{image_id},{CLASSES[image_id // 2 % 2]}")
    table_path = write_file(tmp_path / "labels.csv", "\n".join(rows))

    assert get_counts(fl_crypt.evaluate(run_directory, table_path)) == (8, 32, 0)
    assert get_counts(fl_crypt.evaluate(run_directory, table_path, exclude="none")) == (40, 0, 0)


def test_new_images_of_training_patients_are_excluded(run_directory, tmp_path):
    write_patient_images(tmp_path, "Patient_{patient}/{image}.png", range(22), first_image_id=100)

    assert get_counts(fl_crypt.evaluate(run_directory, tmp_path)) == (12, 0, 32)
    assert get_counts(fl_crypt.evaluate(run_directory, tmp_path, exclude="images")) == (44, 0, 0)


def test_evaluate_rejects_data_with_only_training_images(
    run_directory, training_patient_ids, tmp_path
):
    write_patient_images(tmp_path / "data", "{image}.png", training_patient_ids)

    with pytest.raises(InputError, match="no image is left to evaluate: 32 are training images"):
        fl_crypt.evaluate(run_directory, tmp_path / "data", tmp_path / "report")
    assert not (tmp_path / "report").exists()


def test_exclusion_works_after_data_moves_and_grows(runner, tmp_path):
    name_template = "{patient}/{image}.png"
    original_directory = write_patient_images(tmp_path / "original", name_template)
    runner.run(*RUN_OVERRIDES, f"data.path={original_directory}")
    moved_directory = original_directory.rename(tmp_path / "moved")
    write_patient_images(moved_directory, name_template, range(21), first_image_id=100)

    assert get_counts(fl_crypt.evaluate(runner.last_directory, moved_directory)) == (18, 32, 32)

    (runner.last_directory / TRAINING_INDEX).unlink()
    with pytest.raises(InputError, match=r"cannot determine which images .* --exclude none"):
        fl_crypt.evaluate(runner.last_directory, moved_directory)


def test_blank_training_image_excludes_no_patient(runner, tmp_path):
    """The other images have 12 bits, which the run scales by its stored range."""
    for dataset_name, first_image_id in (("own", 0), ("other", 100)):
        for index in range(8):
            split_name = "train" if index < 4 else "test"
            directory = tmp_path / dataset_name / split_name / CLASSES[index % 2] / str(index)
            write_file(
                directory / "scan.png", create_pixels(first_image_id + index, max_value=4095)
            )
            write_file(directory / "blank.png", np.zeros((16, 16), np.uint8))
    runner.run(*RUN_OVERRIDES, f"data.path={tmp_path / 'own'}")

    own_evaluation = fl_crypt.evaluate(runner.last_directory, tmp_path / "own", split="all")
    other_evaluation = fl_crypt.evaluate(runner.last_directory, tmp_path / "other")

    assert get_counts(own_evaluation) == (4, 12, 0)
    assert get_counts(other_evaluation) == (4, 4, 0)


def test_patient_ids_of_other_site_are_not_excluded(runner, tmp_path):
    root = tmp_path / "sites"
    name_template = "patient{patient}_{image}.png"
    write_patient_images(root / "Bern/train", name_template, [0, 1])
    write_patient_images(root / "Bern/test", name_template, [2, 3])
    write_patient_images(root / "Oslo/train", name_template, [2, 3], first_image_id=100)
    write_patient_images(root / "Oslo/test", name_template, [0, 1], first_image_id=100)
    runner.run(*RUN_OVERRIDES, f"data.path={root}", "partition=site")

    assert get_counts(fl_crypt.evaluate(runner.last_directory, root)) == (8, 0, 0)

    write_patient_images(root / "Oslo/test", name_template, [2], first_image_id=200)
    assert get_counts(fl_crypt.evaluate(runner.last_directory, root / "Oslo")) == (4, 0, 2)


def test_training_images_of_initial_model_are_excluded(
    run_directory, data_directory, runner, tmp_path
):
    other_directory = write_patient_images(tmp_path / "other", "{image}.png", first_image_id=100)
    runner.run(
        *RUN_OVERRIDES,
        f"data.path={other_directory}",
        f"model.name={run_directory}",
        "model.pretrained=true",
        "data.source.size=12",
    )

    assert get_counts(fl_crypt.evaluate(runner.last_directory, data_directory)) == (8, 32, 0)


def test_training_index_is_private_and_contains_no_patient_id(run_directory):
    assert (run_directory / TRAINING_INDEX).stat().st_mode & 0o777 == 0o600
    assert not find_files_containing(run_directory, [b"patient0", b"patient 1"])


def test_format_2_run_is_compared_with_its_reloaded_data(tmp_path):
    """The run was split without regard to the patient ids in its file names."""
    fixture_directory = REPOSITORY_ROOT / "tests/fixtures/format-2-methods"
    stored_run = shutil.copytree(fixture_directory / "folder", tmp_path / "run")
    stored_data = fixture_directory / "folder-data"
    config_path = stored_run / "config.yaml"
    config_text = config_path.read_text().replace("/tmp/example/folder-data", str(stored_data))
    config_path.write_text(config_text)

    assert get_counts(fl_crypt.evaluate(stored_run, stored_data, exclude="images")) == (8, 32, 0)
    with pytest.raises(InputError, match="32 are training images, and 8 are other images"):
        fl_crypt.evaluate(stored_run, stored_data)
    own_evaluation = fl_crypt.evaluate(stored_run)
    assert get_counts(own_evaluation) == (4, 0, 0)
    assert "split has 4 evaluated images" in own_evaluation.warnings[0]
