"""Randomly generated directory trees and tables are either read correctly or rejected."""

import itertools
import random
from typing import NamedTuple

from image_files import (
    build_dicom,
    create_pixels,
    get_class_and_split_by_id,
    load_client_shards,
    save_dicom,
    write_file,
)

from fl_crypt.system.errors import InputError

SEEDS = range(80, 130)
CLASS_NAMES = [("normal", "tb"), ("0", "1", "2"), ("bénin", "malin (2)"), ("mask", "no_mask")]
# The expected split of each directory name. None means that the reader creates the splits.
SPLITS_BY_DIRECTORY = [
    {"": None},
    {"": None},
    {"train": "train", "test": "test"},
    {"Training": "train", "valid": "validation", "Testing": "test"},
    {"seg_train": "train", "seg_test": "test"},
]
LEVEL_ORDERS = ["site split label patient"] * 4 + [
    "split site label patient",
    "site label split patient",
    "site split patient label",
]


class ExpectedImage(NamedTuple):
    label: str
    split_name: str | None
    site: str
    patient: str


def write_random_table(path, rows, rng):
    columns = rng.sample(list(rows[0]), len(rows[0]))
    shuffled_rows = rng.sample(rows, len(rows))
    lines = [columns, *([row[column] for column in columns] for row in shuffled_rows)]
    delimiter = rng.choice(",;\t")
    title = rng.choice(["", "Labels\n\n"])
    text = "\n".join(delimiter.join(f'"{cell}"' for cell in line) for line in lines)
    write_file(path, title + text)


def write_random_dataset(root, rng):
    """Write a random dataset, and return its overrides and an `ExpectedImage` by image id."""
    class_names = rng.choice(CLASS_NAMES)
    splits_by_directory = rng.choice(SPLITS_BY_DIRECTORY)
    has_table = rng.random() < 0.4
    sites = rng.choice([[""], [""], ["Bern", "Oslo, Nord"]])
    patient_template = rng.choice(["", "patient{}", "{}_x"])
    level_order = rng.choice(LEVEL_ORDERS).split()
    outer_wrapper = rng.choice(["", "download", "a/b"])
    inner_wrapper = rng.choice(["", "", "images"])
    is_dicom = rng.random() < 0.15
    has_masks = rng.random() < 0.15
    images_per_class = 8 if len(splits_by_directory) == 1 else 4

    expected_by_id = {}
    rows = []
    images = itertools.product(sites, splits_by_directory, class_names, range(images_per_class))
    for image_id, (site, split, label, _) in enumerate(images):
        patient = patient_template.format(image_id // 2)
        fields = {"site": site, "split": split, "label": label, "patient": patient}
        levels = [f"part{image_id % 3}"] if has_table else [fields[name] for name in level_order]
        path = root.joinpath(outer_wrapper, *levels, inner_wrapper, f"im{image_id}.png")
        pixels = create_pixels(image_id)
        if is_dicom:
            path = save_dicom(path.with_suffix(""), build_dicom(pixels))
        else:
            write_file(path, pixels)
        if has_masks:
            write_file(path.with_name(f"im{image_id}_mask.png"), pixels // 255 * 255)
        expected_by_id[image_id] = ExpectedImage(label, splits_by_directory[split], site, patient)
        reference = rng.choice([path.stem, path.name, str(path.relative_to(root))])
        rows.append({"image": reference} | {name: cell for name, cell in fields.items() if cell})
    if has_table:
        write_random_table(root / "labels.csv", rows, rng)

    overrides = ["data=table"] if has_table and rng.random() < 0.9 else []
    is_partitioned_by_site = len(sites) > 1 and rng.random() < 0.8
    overrides.append("partition=site" if is_partitioned_by_site else "federation.clients=2")
    return overrides, expected_by_id


def assert_shards_match(shards, expected_by_id):
    assignments_by_patient = {}
    loaded_ids = set()
    for client_id, shard in enumerate(shards):
        actual_by_id = get_class_and_split_by_id(shard)
        assert len(shard.train) + len(shard.test) == len(actual_by_id)
        for image_id, (label, split_name) in actual_by_id.items():
            expected = expected_by_id[image_id]
            assert label == expected.label
            assert expected.split_name in (split_name, None)
            assert shard.sites in ((), (expected.site,))
            assignment = (client_id, split_name)
            patient = expected.patient or image_id
            assert assignments_by_patient.setdefault(patient, assignment) == assignment
        loaded_ids.update(actual_by_id)

    assert loaded_ids >= {
        image_id
        for image_id, expected in expected_by_id.items()
        if expected.split_name in ("train", "test")
    }
    assert len(loaded_ids) >= 0.6 * len(expected_by_id)  # the others are validation images


def test_readers_load_random_layouts_correctly_or_reject_them(tmp_path):
    loaded_count = 0
    for seed in SEEDS:
        root = tmp_path / str(seed)
        overrides, expected_by_id = write_random_dataset(root, random.Random(seed))
        try:
            shards = load_client_shards(root, *overrides)
        except InputError:
            continue
        print(f"seed {seed}")  # shown if an assertion fails
        assert_shards_match(shards, expected_by_id)
        loaded_count += 1

    assert loaded_count > 0.4 * len(SEEDS)  # a reader that rejects everything must not pass
