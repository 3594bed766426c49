"""Under DP-SGD, adding one file to the data changes the shards by at most that image."""

import csv
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import build_tiny_overrides, write_split_key
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fl_crypt
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.protocol.messages import get_task
from fl_crypt.system.errors import InputError

CLASSES = "data.source.classes=[normal,rare,tumour]"
PIXEL_RANGE = "data.source.pixel_range=[0,4095]"
PARTITIONS = ["iid", "dirichlet", "pathological", "shard", "linear", "square", "exponential"]
LAYOUTS = {
    "flat": "{label}/{index}.png",
    "patients": "{label}/patient{patient}/{index}.png",
    "splits": "{split}/{label}/{index}.png",
    "sites": "hospital_{site}/{label}/{index}.png",
    "table": "images/{index}.png",
}


def add_image(root, layout, index, label, max_value=4095, size=8):
    split_name = "test" if index % 5 == 1 else "train"
    fields = {
        "label": label,
        "index": index,
        "patient": index // 4 % 30,
        "site": "ab"[index // 2 % 2],
    }
    path = root / LAYOUTS[layout].format(split=split_name, **fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(index).integers(max_value + 1, size=(size, size), dtype="u2")
    Image.fromarray(pixels).save(path)
    if layout == "table":
        with (root / "labels.csv").open("a", newline="") as file:
            header = [] if file.tell() else [["image", "label", "patient_id"]]
            csv.writer(file).writerows([*header, [path.name, label, f"P{fields['patient']}"]])


def write_dataset(directory, layout="flat", image_count=120):
    """Write a data set and a keystore, and return the overrides of a DP-SGD run on them."""
    for index in range(image_count):
        add_image(directory / "scans", layout, index, ["normal", "tumour"][index % 2])
    write_split_key(directory / "keystore")
    return [
        "privacy=dp_sgd",
        "data=table" if layout == "table" else "data=folder",
        f"data.path={directory / 'scans'}",
        f"keystore={directory / 'keystore'}",
        "data.train_size=null",
        "data.test_size=null",
    ]


def load_tiny_shards(*overrides):
    return load_shards(compose_config(build_tiny_overrides(*overrides)))


def get_test_rows(shards):
    return [shard.test.rows.tolist() for shard in shards]


def count_examples(shards):
    """Return the multiset of (client, split, label, pixels)."""
    return Counter(
        (client_id, name, label, pixels.tobytes())
        for client_id, shard in enumerate(shards)
        for name, split in shard.splits.items()
        for label, pixels in zip(split.labels.tolist(), split.read_images(slice(None)), strict=True)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4)
@given(
    partition=st.sampled_from(PARTITIONS),
    evaluate=st.sampled_from(["test", "val", "both"]),
    seed=st.integers(0, 9),
    index=st.integers(200, 999),
    label=st.sampled_from(["rare", "normal", "tumour"]),
    max_value=st.sampled_from([65535, 4095]),
    size=st.sampled_from([12, 8]),
)
def test_added_file_changes_the_shards_by_at_most_one_example(
    layout, partition, evaluate, seed, **added_image
):
    with tempfile.TemporaryDirectory() as directory:
        overrides = [
            *write_dataset(Path(directory), layout),
            CLASSES,
            PIXEL_RANGE,
            f"seed={seed}",
            f"data.source.evaluate={evaluate}",
            "partition=site" if layout == "sites" else f"partition={partition}",
        ]
        initial_shards = load_tiny_shards(*overrides)
        add_image(Path(directory, "scans"), layout, **added_image)
        changed_shards = load_tiny_shards(*overrides)

    assert list(map(get_task, changed_shards)) == list(map(get_task, initial_shards))
    assert not count_examples(initial_shards) - count_examples(changed_shards)
    assert (count_examples(changed_shards) - count_examples(initial_shards)).total() <= 1


def test_keyed_split_keeps_patients_together_and_holds_out_a_tenth(tmp_path):
    overrides = write_dataset(tmp_path, "table", image_count=120)
    shards = load_tiny_shards(*overrides, CLASSES, PIXEL_RANGE, "data.source.evaluate=both")
    patients = [set(split.groups) for shard in shards for split in shard.splits.values()]
    assert sum(map(len, patients)) == len(set().union(*patients)) == 30

    shards = load_tiny_shards("privacy=dp_sgd", "data.source.evaluate=both", "data.train_size=null")
    train_counts = [len(shard.train) for shard in shards]
    assert sum(train_counts) == pytest.approx(0.9 * 1437, abs=4 * (1437 * 0.09) ** 0.5)
    assert train_counts[0] == pytest.approx(train_counts[1], abs=4 * 1437**0.5)


def test_hash_partition_follows_the_partitioner():
    overrides = ["privacy=dp_sgd", "data.train_size=null", "federation.clients=3"]
    counts = np.array(
        [len(shard.train) for shard in load_tiny_shards(*overrides, "partition=square")]
    )
    np.testing.assert_allclose(counts / 1437, np.array([1, 4, 9]) / 14, atol=0.04)

    shards = load_tiny_shards(
        *overrides, "partition=pathological", "partition.num_classes_per_partition=2"
    )
    assert [len(set(shard.train.labels)) for shard in shards] == [2, 2, 2]


def test_test_split_is_independent_of_training_labels(tmp_path):
    overrides = [*write_dataset(tmp_path, "splits"), CLASSES, PIXEL_RANGE, "partition=dirichlet"]
    initial_shards = load_tiny_shards(*overrides)
    for path in sorted((tmp_path / "scans/train/normal").iterdir())[:30]:
        path.rename(tmp_path / "scans/train/tumour" / path.name)
    changed_shards = load_tiny_shards(*overrides)
    assert get_test_rows(changed_shards) == get_test_rows(initial_shards)


def test_training_duplicate_of_a_test_image_leaves_the_test_split_unchanged(tmp_path):
    overrides = [*write_dataset(tmp_path, "splits"), CLASSES, PIXEL_RANGE]
    initial_shards = load_tiny_shards(*overrides)
    shutil.copy(tmp_path / "scans/test/tumour/1.png", tmp_path / "scans/train/tumour/copy.png")
    assert count_examples(load_tiny_shards(*overrides)) == count_examples(initial_shards)


def test_split_key_is_secret_and_outlives_the_keystore(runner):
    overrides = [*write_dataset(runner.directory), CLASSES, PIXEL_RANGE, "encryption=none"]
    results = runner.run(*overrides)
    expected = count_examples(load_tiny_shards(*overrides))
    write_split_key(runner.keystore, seed=1)

    assert count_examples(load_tiny_shards(*overrides)) != expected
    assert (
        count_examples(load_tiny_shards(*overrides, f"output_dir={runner.last_directory}"))
        == expected
    )
    assert results["classes"] == ["normal", "rare", "tumour"]
    moved_path = runner.last_directory.rename(runner.directory / "moved")
    test_count = sum(client["test_examples"] for client in results["clients"])
    assert sum(fl_crypt.evaluate(moved_path).examples.values()) == test_count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([PIXEL_RANGE], r"data\.source\.classes=.* has: normal, tumour"),
        ([CLASSES], r"data\.source\.pixel_range=\[0,4095\]"),
        ([PIXEL_RANGE, "data.source.classes=[normal,rare]"], "'tumour', which is not in"),
        ([CLASSES, PIXEL_RANGE, "data.train_size=50"], "data.train_size=50"),
    ],
)
def test_data_dependent_setting_is_rejected(runner, overrides, message):
    with pytest.raises(InputError, match=message):
        runner.run(*write_dataset(runner.directory, image_count=60), *overrides)
    assert not runner.last_directory.exists()
