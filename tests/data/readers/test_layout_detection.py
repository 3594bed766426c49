"""A directory tree is read as intended, or rejected with a remedy that makes it readable."""

import re
import shlex

import numpy as np
import pytest
from image_files import (
    create_pixels,
    get_class_and_split_by_id,
    get_image_ids,
    load_client_shards,
    load_full_dataset,
    write_file,
    write_images,
)

from fl_crypt.system.errors import InputError

CLASS_COUNTS = {"normal": 10, "tb": 10}
UNUSED_VALIDATION_NOTE = "validation images, which this run does not use: 2"


def build_counts(*templates):
    """Return the image count by directory, with `{}` in each template replaced by each class."""
    return {
        template.format(class_name): count
        for template in templates
        for class_name, count in CLASS_COUNTS.items()
    }


def capture_error_message(root, *overrides):
    with pytest.raises(InputError) as error_info:
        load_client_shards(root, *overrides)
    message = str(error_info.value)
    assert "\n" not in message
    return message


def parse_ignore_override(message):
    """Return the `data.source.ignore` override in an error message, as a shell would pass it."""
    (override,) = shlex.split(re.search(r"'data\.source\.ignore=.*?'", message)[0])
    return override


def assert_dataset_matches(dataset, directory_by_id, expected_sizes):
    assert dataset.classes == tuple(CLASS_COUNTS)
    assert (len(dataset.train), len(dataset.test)) == expected_sizes
    for image_id, (class_name, _) in get_class_and_split_by_id(dataset).items():
        assert class_name in directory_by_id[image_id].split("/")


@pytest.mark.parametrize(
    ("templates", "expected_sizes"),
    [
        (["download/archive (1)/{}"], (16, 2)),
        (["download/train/{}", "download/test/{}"], (20, 20)),
        (["train/train/{}", "test/images/{}"], (20, 20)),
        (["{}/images"], (16, 2)),
        (["{}/part1", "{}/part2"], (32, 4)),
        (["{}/train", "{}/test"], (20, 20)),
        (["train/{}"], (16, 2)),
    ],
)
def test_layout_detection_skips_wrappers(tmp_path, templates, expected_sizes):
    directory_by_id = write_images(tmp_path, build_counts(*templates))

    dataset = load_full_dataset(tmp_path)

    assert_dataset_matches(dataset, directory_by_id, expected_sizes)
    assert all("test" not in directory_by_id[image_id] for image_id in get_image_ids(dataset.train))


@pytest.mark.parametrize("layout", ["export/{site}/{split}/{}", "{split}/{site}/{}"])
def test_layout_detection_finds_sites_above_or_below_splits(tmp_path, layout):
    sites = ("Bern", "Oslo")
    templates = [
        layout.format("{}", site=site, split=split) for site in sites for split in ("train", "test")
    ]
    directory_by_id = write_images(tmp_path, build_counts(*templates))
    assert "could be sites or classes" in capture_error_message(tmp_path)

    shards = load_client_shards(tmp_path, "partition=site")

    for shard, site in zip(shards, sites, strict=True):
        assert_dataset_matches(shard, directory_by_id, (20, 20))
        for image_id, (_, split_name) in get_class_and_split_by_id(shard).items():
            assert {site, split_name} <= set(directory_by_id[image_id].split("/"))


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("photo", "scan"), ("train", "tram")])
def test_validation_accepts_classes_named_like_masks_wrappers_or_splits(tmp_path, classes):
    write_images(tmp_path, dict.fromkeys(classes, 10))

    assert load_full_dataset(tmp_path).classes == classes


@pytest.mark.parametrize(
    ("counts", "expected_message"),
    [
        ({"images_part_1": 10, "images_part_2": 10}, "look like parts"),
        ({"site1": 10, "site2": 10}, "look like sites"),
        ({"patient1": 10, "patient2": 10}, "look like patients"),
        ({"TrainImages": 10, "TestImages": 10}, "look like splits"),
        (CLASS_COUNTS | {"unlabeled": 10}, "looks like unlabelled"),
    ],
)
def test_validation_rejects_implausible_classes_unless_trusted(tmp_path, counts, expected_message):
    write_images(tmp_path, counts)
    assert expected_message in capture_error_message(tmp_path)

    dataset = load_full_dataset(tmp_path, "data.source.trust_names=true")

    assert dataset.classes == tuple(sorted(counts))


def test_validation_suggests_renaming_nonstandard_splits(tmp_path):
    counts = build_counts("seg_train/seg_train/{}", "seg_test/seg_test/{}")
    directory_by_id = write_images(tmp_path, counts | {"seg_pred/seg_pred": 3})
    message = capture_error_message(tmp_path)

    for old_name, new_name in re.findall(r"rename (\w+) to (\w+)", message):
        (tmp_path / old_name).rename(tmp_path / new_name)
    dataset = load_full_dataset(tmp_path, parse_ignore_override(message))

    assert_dataset_matches(dataset, directory_by_id, (20, 20))


@pytest.mark.parametrize("override", ["seed=0", "data.source.sites=false", "partition=site"])
@pytest.mark.parametrize("template", ["{}/lung masks/s{:03}.png", "{}/images/s{:03}_mask.png"])
def test_validation_suggests_ignoring_masks(tmp_path, template, override):
    directory_by_id = write_images(tmp_path, build_counts("{}/images"))
    for image_id, directory in directory_by_id.items():
        mask = (create_pixels(image_id) > 127).astype(np.uint8) * 255
        write_file(tmp_path / template.format(directory.split("/")[0], image_id), mask)
    message = capture_error_message(tmp_path, override)
    assert "segmentation masks" in message

    dataset = load_full_dataset(tmp_path, parse_ignore_override(message))

    assert_dataset_matches(dataset, directory_by_id, (16, 2))
    assert dataset.notes == ("files left out by data.source.ignore: 20", UNUSED_VALIDATION_NOTE)


def test_validation_accepts_redundant_and_unrelated_tables(tmp_path):
    directory_by_id = write_images(tmp_path, CLASS_COUNTS)
    lines = [f"s{image_id:03},{directory}" for image_id, directory in directory_by_id.items()]
    write_file(tmp_path / "same.csv", "\n".join(["image,label", *lines]))
    write_file(tmp_path / "log.csv", "epoch,loss\n1,0.5\n2,0.5\n")

    dataset = load_full_dataset(tmp_path)

    assert dataset.notes == ("tables and text files, not used: 2", UNUSED_VALIDATION_NOTE)


def test_validation_suggests_ignoring_table_with_other_labels(tmp_path):
    directory_by_id = write_images(tmp_path, CLASS_COUNTS)
    lines = [f"s{image_id:03},{image_id % 2}" for image_id in directory_by_id]
    write_file(tmp_path / "other.csv", "\n".join(["image,label", *lines]))
    message = capture_error_message(tmp_path)
    assert "other.csv refers to these images" in message

    dataset = load_full_dataset(tmp_path, parse_ignore_override(message))

    assert_dataset_matches(dataset, directory_by_id, (16, 2))


def test_validation_suggests_ignoring_evaluation_splits_without_classes(tmp_path):
    counts = build_counts("train/{}/images") | {"val/images": 4, "test/images": 4}
    directory_by_id = write_images(tmp_path, counts)
    lines = [f"s{index:03}.png\t{'tb' if index % 2 else 'normal'}\t0" for index in range(20, 24)]
    write_file(tmp_path / "val/annotations.txt", "\n".join(lines))
    val_message = capture_error_message(tmp_path)
    assert "annotations.txt" in val_message
    test_message = capture_error_message(tmp_path, parse_ignore_override(val_message))

    dataset = load_full_dataset(tmp_path, parse_ignore_override(test_message))

    assert_dataset_matches(dataset, directory_by_id, (16, 2))


def test_validation_rejects_test_class_without_training_images(tmp_path):
    write_images(tmp_path, build_counts("train/{}") | {"test/normal": 2, "test/tuberculosis": 2})

    assert "'tuberculosis' of" in capture_error_message(tmp_path)


def test_directory_tree_counts_skipped_entries(tmp_path):
    write_images(tmp_path, CLASS_COUNTS)
    write_file(tmp_path / "tb/no suffix", create_pixels(50))
    for name in ("tb/weights.h5", "covid/0.npy", "covid/1.npy"):
        write_file(tmp_path / name, "not an image")

    dataset = load_full_dataset(tmp_path)

    assert len(dataset.train) == 17
    assert set(dataset.notes) == {
        ".h5 files, not read as images: 1",
        ".npy files, not read as images: 2",
        "directories without images: 1",
        UNUSED_VALIDATION_NOTE,
    }


def test_directory_tree_does_not_skip_volumes(tmp_path):
    write_images(tmp_path, CLASS_COUNTS)
    write_file(tmp_path / "tb/chest.nii.gz", "a volume")

    message = capture_error_message(tmp_path, "data.source.evaluate=both")

    assert "chest.nii.gz is a volume" in message
