"""Every source has validation images, which are disjoint from its training and test images."""

import numpy as np
import pytest
from helpers import write_parquet
from image_files import write_images

from fl_crypt.data.dataset import Dataset
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config

IMAGE_COUNTS_BY_LAYOUT = {
    "train and test": {"train/a": 20, "train/b": 30, "test/a": 4, "test/b": 4},
    "unsplit": {"a": 20, "b": 30},
    "sites": {"x/a": 20, "x/b": 10, "y/train/a": 20, "y/test/a": 5},
}


def load_shards_for(evaluate, *overrides):
    return load_shards(compose_config([*overrides, f"data.source.evaluate={evaluate}"]))


def read_client_images(shards, split_name):
    """Return each client's images in a split, as bytes."""
    return [
        [image.tobytes() for image in shard.splits[split_name].read_images(slice(None))]
        for shard in shards
    ]


def read_pooled_images(shards, split_name):
    return {image for images in read_client_images(shards, split_name) for image in images}


def write_directory_dataset(root, image_counts):
    """Write class directories, and return the overrides that read them."""
    write_images(root, image_counts)
    return ["data=folder", f"data.path={root}", "model.image_size=8"]


@pytest.fixture(scope="module", params=["digits", "cifar", *IMAGE_COUNTS_BY_LAYOUT])
def shards_by_setting(request, tmp_path_factory):
    """One source's shards under each value of `data.source.evaluate`."""
    root = tmp_path_factory.mktemp("source")
    if request.param == "digits":
        overrides = []
    elif request.param == "cifar":
        write_parquet(root, np.arange(90) % 3, np.arange(12) % 3)
        overrides = ["data=cifar10", f"data.path={root}"]
    else:
        overrides = write_directory_dataset(root, IMAGE_COUNTS_BY_LAYOUT[request.param])
        overrides.append("partition=site" if request.param == "sites" else "partition=iid")
    return {evaluate: load_shards_for(evaluate, *overrides) for evaluate in ("test", "val", "both")}


def test_evaluate_both_combines_val_and_test_settings(shards_by_setting):
    test_shards = shards_by_setting["test"]
    val_shards = shards_by_setting["val"]
    both_shards = shards_by_setting["both"]

    assert read_client_images(both_shards, "train") == read_client_images(val_shards, "train")
    assert read_client_images(both_shards, "validation") == read_client_images(val_shards, "test")
    assert read_pooled_images(both_shards, "test") == read_pooled_images(test_shards, "test")


def test_validation_split_is_disjoint_from_train_and_test(shards_by_setting):
    shards = shards_by_setting["both"]

    validation_images = read_pooled_images(shards, "validation")

    assert validation_images
    assert validation_images.isdisjoint(read_pooled_images(shards, "train"))
    assert validation_images.isdisjoint(read_pooled_images(shards, "test"))


def test_evaluate_setting_determines_scored_and_validation_splits(shards_by_setting):
    scored_splits = {name: shards[0].scored_split for name, shards in shards_by_setting.items()}

    assert scored_splits == {"test": "test", "val": "validation", "both": "test"}
    assert shards_by_setting["test"][0].validation is None
    assert shards_by_setting["val"][0].validation is None


@pytest.mark.parametrize("evaluate", ["val", "both"])
def test_written_shard_keeps_its_splits(shards_by_setting, evaluate, tmp_path):
    shard = shards_by_setting[evaluate][0]

    shard.write(tmp_path)
    loaded_shard = Dataset.read(tmp_path)

    assert loaded_shard.scored_split == shard.scored_split
    assert list(loaded_shard.splits) == list(shard.splits)
    for name in shard.splits:
        assert read_client_images([loaded_shard], name) == read_client_images([shard], name)


@pytest.mark.parametrize(("test_size", "expected_count"), [(20, 20), (300, 143)])
def test_test_size_limits_validation_split(test_size, expected_count):
    shards = load_shards_for("both", f"data.test_size={test_size}")
    assert sum(len(shard.validation) for shard in shards) == expected_count


def test_evaluate_both_halves_validation_split_without_test_split(tmp_path):
    image_counts = {"train/a": 5, "train/b": 5, "val/a": 4, "val/b": 4}
    overrides = write_directory_dataset(tmp_path, image_counts)

    test_shards = load_shards_for("test", *overrides)
    both_shards = load_shards_for("both", *overrides)

    assert test_shards[0].scored_split == both_shards[0].scored_split == "validation"
    first_half = read_pooled_images(both_shards, "test")
    second_half = read_pooled_images(both_shards, "validation")
    assert len(first_half) == len(second_half) == 4
    assert first_half | second_half == read_pooled_images(test_shards, "test")
