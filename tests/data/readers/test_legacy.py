"""A data config that the first release stored gives the same pixels, labels, splits and shards."""

import hashlib
from dataclasses import replace
from typing import Any, NamedTuple

import datasets
import numpy as np
import pytest
from PIL import Image

from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.runs.migrations import migrate_class_paths

# These are the stored class paths, which the migration maps to the current ones.
DIGITS_SOURCE = {"_target_": "fl_crypt.data.sources.Digits"}
DIRECTORY_SOURCE = {
    "_target_": "fl_crypt.data.folders.ClassFolders",
    "size": 12,
    "evaluate": "test",
}
HUB_SOURCE = {
    "_target_": "fl_crypt.data.sources.HuggingFace",
    "repository": None,
    "size": 12,
    "image_column": None,
    "label_column": None,
    "subset": None,
    "evaluate": "test",
}


class StoredCase(NamedTuple):
    source: dict[str, Any]  # `data.source`, as it was stored
    directories: list[str]  # those that contain images
    expected_digest: str  # computed with the first release


CASES = {
    "digits": StoredCase(DIGITS_SOURCE, [], "a33b313b5ada"),
    "patients": StoredCase(
        DIRECTORY_SOURCE | {"sites": False},
        ["a/p1", "a", "a/z/p2", "é/p1", "é/masks"],
        "fc4f1ac3a496",
    ),
    "validation": StoredCase(
        DIRECTORY_SOURCE | {"sites": None, "evaluate": "val"},
        ["a", "B", "part1"],
        "7f9eba28a476",
    ),
    "duplicates": StoredCase(
        DIRECTORY_SOURCE | {"sites": None},
        ["train/a", "train/b", "test/a", "test/c", "val"],
        "71f129cd873f",
    ),
    "sites": StoredCase(
        DIRECTORY_SOURCE | {"sites": True},
        ["y/a", "y/b", "x/train/b", "x/val/b", "z/a"],
        "a6c7bb59e6c1",
    ),
    "hub directories": StoredCase(HUB_SOURCE, ["a", "b"], "1d6a679c70d6"),
    "parquet": StoredCase(HUB_SOURCE, [], "ab134fc6e65b"),
}


@pytest.fixture(scope="module")
def base_config():
    return compose_config(["partition=dirichlet", "federation.clients=3", "seed=5"])


def create_image(seed):
    """Return an RGB image or, for every third seed, 12-bit values in a 16-bit grey image."""
    rng = np.random.default_rng(seed)
    if seed % 3:
        return Image.fromarray(rng.integers(256, size=(9, 14, 3), dtype=np.uint8))
    return Image.fromarray(rng.integers(4096, size=(15, 15), dtype=np.uint16))


def write_case_files(root, case_name):
    for directory in CASES[case_name].directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        for seed in range(15):  # the same images in every directory
            create_image(seed).save(root / directory / f"{seed}.png")
        create_image(20).save(root / directory / "no suffix", "PNG")
    if case_name == "parquet":
        columns = {
            "image": [create_image(seed) for seed in range(60)],
            "label": [2, 10, 10] * 20,
            "patient_id": [index // 4 for index in range(60)],
        }
        datasets.Dataset.from_dict(columns).to_parquet(root / "train.parquet")


def hash_shards(shards):
    digest = hashlib.sha256()
    for shard in shards:
        digest.update(repr((shard.classes, shard.sites)).encode())
        for split in (shard.train, shard.test):
            for array in (split.store, split.rows, split.labels):
                digest.update(repr((array.shape, array.dtype.str)).encode() + array.tobytes())
    return digest.hexdigest()[:12]


@pytest.mark.parametrize("case_name", CASES)
def test_stored_config_reproduces_first_release_shards(tmp_path, base_config, case_name):
    case = CASES[case_name]
    write_case_files(tmp_path, case_name)
    data_path = None if case_name == "digits" else str(tmp_path)
    data_config = replace(base_config.data, source=migrate_class_paths(case.source), path=data_path)
    config = replace(base_config, data=data_config)
    if case_name == "sites":
        config = replace(config, partition={"_target_": "fl_crypt.data.shards.BySite"})

    assert hash_shards(load_shards(config)) == case.expected_digest
