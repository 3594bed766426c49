import os
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
from helpers import get_class_red_value
from image_files import build_data_config, load_client_shards
from PIL import Image

from fl_crypt.data.cache import decode_dataset
from fl_crypt.data.dataset import Dataset
from fl_crypt.jobs.compose import compose_config
from fl_crypt.system.errors import InputError

SITE_COUNTS = {"Oslo/a": 10, "Oslo/c": 20, "Bern/train/b": 5, "Bern/train/c": 6, "Bern/test/c": 4}


def write_solid_images(root, counts):
    """Write distinct images whose red encodes the class, green the index, blue the directory."""
    for directory_index, (directory, count) in enumerate(counts.items()):
        (root / directory).mkdir(parents=True)
        red_value = get_class_red_value((root / directory).name)
        for index in range(count):
            image = Image.new("RGB", (8, 8), (red_value, index, directory_index))
            image.save(root / directory / f"{index}.png")
    return root


def load_dataset(path, *overrides):
    """Return the decoded dataset. Unlike `load_full_dataset`, this accepts a single class."""
    return Dataset.read(decode_dataset(build_data_config(path, *overrides).data))


def assert_labels_match_directories(dataset):
    for split in (dataset.train, dataset.test):
        expected = [get_class_red_value(dataset.classes[label]) for label in split.labels]
        assert split.read_images(slice(None))[:, 0, 0, 0].tolist() == expected


def get_image_keys(split):
    """Return the red and green values of each image, which identify it within a split."""
    return {tuple(pixel[:2]) for pixel in split.read_images(slice(None))[:, 0, 0]}


def test_class_folders_handle_case_unicode_links_and_hidden_files(tmp_path):
    nfd_name = unicodedata.normalize("NFD", "é b")
    counts = {"Train/é b": 2, "Train/a": 2, "Train/z": 2, f"TEST/{nfd_name}": 1, "TEST/z": 1}
    root = write_solid_images(tmp_path / "my images", counts)
    Image.new("RGB", (40, 7), (get_class_red_value("a"), 0, 0)).save(root / "Train/a/wide one.BMP")
    for name in (".DS_Store", "Train/a/._0.png", "Train/a/Thumbs.db", "Train/notes.txt"):
        (root / name).write_bytes(b"junk")
    write_solid_images(root, {"Train/.ipynb_checkpoints": 1, "__MACOSX/Train/a": 1})
    write_solid_images(tmp_path, {"linked": 2})
    (root / "Train/linked").symlink_to(tmp_path / "linked")

    dataset = load_dataset(root)

    assert dataset.classes == ("a", "linked", "z", "é b")
    assert (len(dataset.train), len(dataset.test)) == (9, 2)
    assert dataset.image_shape == (16, 16, 3)
    assert_labels_match_directories(dataset)


def test_class_folders_without_splits_get_disjoint_80_10_10_splits(tmp_path):
    write_solid_images(tmp_path, {"train": 20, "tram": 30})  # `train` is a class here

    with_test = load_dataset(tmp_path)
    with_validation = load_dataset(tmp_path, "data.source.evaluate=val")

    assert get_image_keys(with_test.train) == get_image_keys(with_validation.train)
    splits = (with_test.train, with_test.test, with_validation.test)
    keys_by_split = [get_image_keys(split) for split in splits]
    assert list(map(len, keys_by_split)) == [40, 5, 5]
    assert len(set.union(*keys_by_split)) == 50


@pytest.mark.parametrize(
    ("evaluation_counts", "evaluate", "expected_count"),
    [
        ({"val/a": 3, "test/a": 4}, "test", 4),
        ({"valid/a": 3, "test/a": 4}, "val", 3),
        ({"validation/a": 3}, "test", 3),
        ({}, "test", 2),
    ],
)
def test_evaluate_setting_selects_split(tmp_path, evaluation_counts, evaluate, expected_count):
    write_solid_images(tmp_path, {"train/a": 10, "train/b": 10, **evaluation_counts})

    dataset = load_dataset(tmp_path, f"data.source.evaluate={evaluate}")

    assert len(dataset.test) == expected_count


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"x/a": 9, "x/b": 9, "y/a": 9}, "could be sites or classes"),
        ({"train/a": 2, "test/a": 2, "extra/a": 2}, "extra is a sibling of a train directory"),
        ({"val/a": 2, "test/a": 2}, "no train directory"),
        ({"train/cat": 2, "test/Cat": 2}, "'Cat' and 'cat' look like one"),
        ({"train/a": 2, "test": 2}, "is in no class directory"),
        ({"a": 2, "b": 2}, "too few images"),
    ],
)
def test_class_folders_reject_invalid_layout(tmp_path, counts, message):
    write_solid_images(tmp_path, counts)

    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


@pytest.mark.parametrize("name", ["empty.png", "truncated.png", "photo.HEIC", "broken_link.jpg"])
def test_class_folders_name_unreadable_image(tmp_path, name):
    write_solid_images(tmp_path, {"train/a": 2, "test/a": 2})
    path = tmp_path / "train/a" / name
    if name == "broken_link.jpg":
        path.symlink_to(tmp_path / "missing")
    elif name == "truncated.png":
        path.write_bytes((tmp_path / "train/a/0.png").read_bytes()[:50])
    else:
        path.touch()

    with pytest.raises(InputError, match=name):
        load_dataset(tmp_path)


def test_class_folders_reject_single_class_before_decoding(tmp_path):
    write_solid_images(tmp_path, {"train/a": 9, "test/a": 2})
    (tmp_path / "train/a/0.png").write_bytes(b"")

    with pytest.raises(InputError, match="two classes or more"):
        load_client_shards(tmp_path)


def test_decode_dataset_ignores_hidden_files_but_detects_overwritten_image(tmp_path):
    write_solid_images(tmp_path, {"train/a": 2, "test/a": 1})
    data_config = build_data_config(tmp_path).data
    first_entry = decode_dataset(data_config)

    (tmp_path / ".DS_Store").touch()
    assert decode_dataset(data_config) == first_entry

    image_path = tmp_path / "train/a/0.png"
    original_stat = image_path.stat()
    shutil.copyfile(tmp_path / "train/a/1.png", image_path)
    os.utime(image_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    dataset = Dataset.read(decode_dataset(data_config))
    assert get_image_keys(dataset.train) == {(get_class_red_value("a"), 1)}


def test_decode_dataset_streams_images_to_disk(tmp_path):
    write_solid_images(tmp_path, {"train/a": 250, "train/b": 250, "test/a": 1})
    data_config = build_data_config(tmp_path, "data.source.size=256").data

    tracemalloc.start()
    dataset = Dataset.read(decode_dataset(data_config))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < dataset.train.store.nbytes / 4


@pytest.mark.parametrize(
    ("overrides", "expected_size"),
    [(["data=folder"], 224), (["data=hub", "model.name=vit_tiny_patch16_384"], 384)],
)
def test_source_size_defaults_to_model_input_size(overrides, expected_size):
    assert compose_config(overrides).data.source["size"] == expected_size


def test_site_partition_gives_each_site_its_own_images(tmp_path):
    write_solid_images(tmp_path, SITE_COUNTS)

    bern, oslo = load_client_shards(tmp_path, "partition=site")

    assert (bern.sites, oslo.sites) == (("Bern",), ("Oslo",))
    assert oslo.classes == ("a", "b", "c")
    assert np.bincount(bern.train.labels).tolist() == [0, 5, 6]
    assert np.bincount(oslo.train.labels).tolist() == [8, 0, 16]
    assert (len(bern.test), len(oslo.test)) == (4, 3)
    assert_labels_match_directories(bern)
    assert_labels_match_directories(oslo)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("federation.clients=3", "has 2 sites"),
        ("+partition.alpha=0.1", r"unknown config key partition\.alpha"),
    ],
)
def test_site_partition_rejects_invalid_override(tmp_path, override, message):
    write_solid_images(tmp_path, {"x/a": 10, "y/b": 10})

    with pytest.raises(InputError, match=message):
        load_client_shards(tmp_path, "partition=site", override)


def test_site_partition_requires_data_path():
    with pytest.raises(InputError, match=r"^partition=site needs data\.path"):
        compose_config(["data=folder", "partition=site"])
