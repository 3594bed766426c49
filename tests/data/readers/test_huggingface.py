import shutil

import datasets
import numpy as np
import pytest
from helpers import write_parquet
from image_files import (
    build_dicom,
    create_pixels,
    get_class_and_split_by_id,
    load_full_dataset,
    save_dicom,
    write_file,
    write_images,
)
from PIL import Image

from fl_crypt.data.cache import decode_dataset
from fl_crypt.data.dataset import Dataset
from fl_crypt.jobs.compose import compose_config
from fl_crypt.system.errors import InputError

UNUSED_VALIDATION_NOTE = "validation images, which this run does not use: 2"


def load_hub_dataset(path, *overrides):
    return load_full_dataset(path, *overrides, data="hub")


def write_split(directory, split_name, labels, label_column="label"):
    """Write solid images of different widths. A training image's value is its row index."""
    offset = 0 if split_name == "train" else 100
    images = [Image.new("L", (4 + index, 9), index + offset) for index in range(len(labels))]
    split = datasets.Dataset.from_dict({"scan": images, label_column: labels})
    split.to_parquet(directory / f"{split_name}.parquet")


def build_split(image_ids):
    images = [Image.fromarray(create_pixels(image_id)) for image_id in image_ids]
    labels = [image_id % 2 for image_id in image_ids]
    return datasets.Dataset.from_dict({"image": images, "label": labels})


def test_huggingface_detects_columns_and_keeps_small_images(tmp_path):
    images_by_split = write_parquet(tmp_path, [0, 1, 2], [2, 0])

    dataset = load_hub_dataset(tmp_path)

    np.testing.assert_array_equal(dataset.train.read_images(slice(None)), images_by_split["train"])


def test_huggingface_reads_text_labels_mixed_sizes_and_validation_split(tmp_path):
    write_split(tmp_path, "train", ["ill", "fit", "ill"], "finding")
    write_split(tmp_path, "validation", ["ill"], "finding")
    with pytest.raises(InputError, match=r"only scan, finding; set data\.source\.label_column"):
        load_hub_dataset(tmp_path)

    dataset = load_hub_dataset(tmp_path, "data.source.label_column=finding")

    assert dataset.classes == ("fit", "ill")
    assert dataset.image_shape == (16, 16, 3)
    assert dataset.train.labels.tolist() == [1, 0, 1]
    assert dataset.test.labels.tolist() == [1]


def test_huggingface_skips_unlabelled_test_split(tmp_path):
    write_split(tmp_path, "train", [3, 7] * 10)
    write_split(tmp_path, "test", [-1] * 5)

    dataset = load_hub_dataset(tmp_path)

    assert dataset.classes == ("3", "7")
    assert (len(dataset.train), len(dataset.test)) == (16, 2)
    row_indices = np.concatenate(
        [split.read_images(slice(None))[:, 0, 0, 0] for split in (dataset.train, dataset.test)]
    )
    assert len(set(row_indices)) == 18
    assert (row_indices % 2).tolist() == [*dataset.train.labels, *dataset.test.labels]
    assert dataset.notes == (
        "images in unlabelled or unknown splits, left out: 5",
        UNUSED_VALIDATION_NOTE,
    )


@pytest.mark.parametrize("layout", ["Dataset", "DatasetDict", "directory per split"])
def test_huggingface_reads_save_to_disk_directory(tmp_path, layout):
    if layout == "Dataset":
        saved = build_split(range(20)).shuffle(seed=0)
    else:
        saved = datasets.DatasetDict(train=build_split(range(16)), test=build_split([16, 17]))
    saved.save_to_disk(tmp_path / "set")
    path = (tmp_path / "set").rename(tmp_path / "set[1]")
    if layout == "directory per split":
        (path / "dataset_dict.json").unlink()

    dataset = load_hub_dataset(path)

    assert (len(dataset.train), len(dataset.test)) == (16, 2)
    for image_id, (class_name, _) in get_class_and_split_by_id(dataset).items():
        assert class_name == str(image_id % 2)
    with pytest.raises(InputError, match="use data=hub"):
        load_full_dataset(path, data="folder")


def test_huggingface_does_not_detect_group_column_as_label(tmp_path):
    columns = {
        "image": [Image.fromarray(create_pixels(index)) for index in range(40)],
        "label": ["a", "a", "b", "b"] * 10,
        "donor": [f"d{index // 2}" for index in range(40)],
    }
    split = datasets.Dataset.from_dict(columns).class_encode_column("donor")
    split.to_parquet(tmp_path / "train.parquet")

    dataset = load_hub_dataset(tmp_path, "data.source.group_column=donor")

    assert dataset.classes == ("a", "b")
    assert len(set(dataset.train.groups)) == 16


def test_huggingface_reads_path_with_glob_characters(tmp_path):
    images_by_split = write_parquet(tmp_path / "set[1]", [0, 1, 2], [2, 0])

    dataset = load_hub_dataset(tmp_path / "set[1]")

    np.testing.assert_array_equal(dataset.test.store, images_by_split["test"])


def test_huggingface_delegates_class_directories_to_class_folders(tmp_path):
    write_images(tmp_path, {"a": 9, "b": 10})
    save_dicom(tmp_path / "a/IM1", build_dicom(create_pixels(50)))  # `datasets` would skip it
    assert len(load_hub_dataset(tmp_path).train) == 16

    write_images(tmp_path, {"unlabeled": 2})
    with pytest.raises(InputError, match="with data=folder, not data=hub"):
        load_hub_dataset(tmp_path)


def test_huggingface_counts_images_missing_from_metadata(tmp_path):
    write_images(tmp_path, {"train": 23})
    lines = [f"s{image_id:03}.png,{'ab'[image_id % 2]}" for image_id in range(20)]
    write_file(tmp_path / "train/metadata.csv", "\n".join(["file_name,label", *lines]))

    assert load_hub_dataset(tmp_path).notes == (
        "images that no row names, left out: 3",
        UNUSED_VALIDATION_NOTE,
    )


@pytest.mark.parametrize("cache_name", ["datasets", "hub"])
def test_huggingface_finds_cached_repository_offline(tmp_path, monkeypatch, cache_name):
    commit = "0" * 40
    repository_directory = tmp_path / f"hub/datasets--lab--{cache_name}"
    snapshot_directory = repository_directory / "snapshots" / commit
    prepared_directory = tmp_path / "prepared"
    images_by_split = write_parquet(snapshot_directory, [0, 1, 2], [2, 0])
    write_file(repository_directory / "refs/main", commit)
    if cache_name == "datasets":  # the state in which `load_dataset` leaves its cache
        source_directory = shutil.move(snapshot_directory, tmp_path / cache_name)
        datasets.load_dataset(str(source_directory), cache_dir=str(prepared_directory))
        entry_directory = prepared_directory / f"lab___{cache_name}"
        (prepared_directory / cache_name).rename(entry_directory)
        assert [path.name for path in entry_directory.iterdir()] == ["default"]
        shutil.rmtree(repository_directory)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", prepared_directory)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    config = compose_config(
        ["data=hub", f"data.source.repository=lab/{cache_name}", "model.image_size=16"]
    )

    dataset = Dataset.read(decode_dataset(config.data))

    np.testing.assert_array_equal(dataset.test.store, images_by_split["test"])
