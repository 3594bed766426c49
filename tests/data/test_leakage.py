"""A patient is in one split of one client, and duplicates of training images are not evaluated."""

import shutil

import datasets
import pytest
from image_files import (
    CLASSES,
    build_dicom,
    create_pixels,
    get_image_ids,
    load_client_shards,
    load_full_dataset,
    save_dicom,
    write_file,
    write_images,
)
from PIL import Image

import fl_crypt
from fl_crypt.system.errors import InputError

# The patient and the label of each of 100 images. A patient has 1 to 4 images, and every fifth
# patient has both classes.
PATIENTS = [patient for patient in range(40) for _ in range(1 + patient % 4)]
LABELS = [
    CLASSES[(image_id if patient % 5 == 0 else patient) % 2]
    for image_id, patient in enumerate(PATIENTS)
]
IMAGE_IDS = range(len(PATIENTS))


def write_table_dataset(root, header, format_cells):
    """Write the images and a table whose columns after the label are `format_cells(image_id)`."""
    write_images(root, {"": len(IMAGE_IDS)})
    lines = [
        f"s{image_id:03},{LABELS[image_id]},{format_cells(image_id)}" for image_id in IMAGE_IDS
    ]
    write_file(root / "labels.csv", "\n".join([header, *lines]))


def write_patient_dataset(root, id_source):
    """Write the dataset with its patient ids in `id_source`, and return the overrides for it."""
    if id_source == "column":
        write_table_dataset(root, "file,diagnosis,Patient ID", lambda index: f"P{PATIENTS[index]}")
        return ["data=table"]
    if id_source == "hub":
        images = [Image.fromarray(create_pixels(image_id)) for image_id in IMAGE_IDS]
        columns = {"image": images, "label": LABELS, "patient_id": PATIENTS}
        datasets.Dataset.from_dict(columns).to_parquet(root / "train.parquet")
        return ["data=hub"]
    for image_id, patient, label in zip(IMAGE_IDS, PATIENTS, LABELS, strict=True):
        pixels = create_pixels(image_id)
        if id_source == "patient_id":
            dicom = build_dicom(pixels, PatientID=f"MRN{patient}")
            save_dicom(root / label / f"IM{image_id}", dicom)
        elif id_source == "subfolder":
            write_file(
                root / label / f"patient{patient}/study{image_id % 2}/s{image_id}.png", pixels
            )
        else:
            write_file(root / f"{8000 + patient}/{label}/s{image_id}.png", pixels)
    return ["data.source.group_by=top_folder"] if id_source == "top_folder" else []


def write_overlapping_splits(root, test_ids):
    write_table_dataset(
        root,
        "image,label,patient,split",
        lambda index: f"P{PATIENTS[index]},{'test' if index in test_ids else 'train'}",
    )


def get_patients(splits):
    return {PATIENTS[image_id] for split in splits for image_id in get_image_ids(split)}


@pytest.mark.parametrize("id_source", ["subfolder", "top_folder", "patient_id", "column", "hub"])
def test_groups_keep_patient_in_one_split_of_one_client(tmp_path, id_source):
    overrides = write_patient_dataset(tmp_path, id_source)

    shards = load_client_shards(tmp_path, *overrides, "data.source.evaluate=both")

    assignments_by_patient = {}
    for client_id, shard in enumerate(shards):
        for split_name, split in shard.splits.items():
            assignment = (client_id, split_name)
            for image_id, label in zip(get_image_ids(split), split.labels, strict=True):
                assert shard.classes[label] == LABELS[image_id]
                assert (
                    assignments_by_patient.setdefault(PATIENTS[image_id], assignment) == assignment
                )
    split_sizes = [sum(len(shard.splits[name]) for shard in shards) for name in shards[0].splits]
    assert sum(split_sizes) == 100
    assert all(7 <= size <= 13 for size in split_sizes[1:])


def test_groups_keep_patient_of_two_sites_in_one_split(tmp_path):
    write_table_dataset(
        tmp_path, "image,label,patient,site", lambda index: f"{PATIENTS[index]},{'AB'[index % 2]}"
    )

    shards = load_client_shards(tmp_path, "partition=site", data="table")

    for site_index, shard in enumerate(shards):
        assert {image_id % 2 for image_id in get_image_ids(shard.train)} == {site_index}
    assert len(shards) == 2
    train_patients = get_patients(shard.train for shard in shards)
    test_patients = get_patients(shard.test for shard in shards)
    assert test_patients
    assert train_patients.isdisjoint(test_patients)


@pytest.mark.parametrize(
    ("overrides", "expected_test_ids", "dropped_train_ids", "expected_note"),
    [
        (
            [],
            [0, 10],
            [],
            "test images of patients who are both trained on and scored, left out: 2",
        ),
        (
            ["privacy=dp_sgd", f"data.source.classes=[{','.join(CLASSES)}]"],
            [0, 1, 4, 10],
            [2, 3, 5],
            "train images of patients who are both trained on and scored, left out: 3",
        ),
        (
            ["data.source.rules=2"],
            [0, 1, 4, 10],
            [],
            "patients that the set's own splits both train on and score: 2",
        ),
    ],
    ids=["default", "DP-SGD", "reader version 2"],
)
def test_patient_in_two_predefined_splits_is_dropped_from_one_or_reported(
    tmp_path, overrides, expected_test_ids, dropped_train_ids, expected_note
):
    test_ids = {0, 1, 4, 10}  # the patients of images 0 and 10 have no other image
    write_overlapping_splits(tmp_path, test_ids)
    overrides = [*overrides, "federation.clients=1"]

    (shard,) = load_client_shards(tmp_path, *overrides, data="table")
    overview = fl_crypt.inspect_data(
        ["data=table", f"data.path={tmp_path}", "model.image_size=16", *overrides]
    )

    assert sorted(get_image_ids(shard.test)) == expected_test_ids
    assert set(get_image_ids(shard.train)) == set(IMAGE_IDS) - {*test_ids, *dropped_train_ids}
    assert expected_note in overview.notes


def test_test_split_of_only_training_patients_is_rejected(tmp_path):
    write_overlapping_splits(tmp_path, {1, 4})

    with pytest.raises(InputError, match=r"every test image .* both trained on and scored"):
        load_client_shards(tmp_path, data="table")


def test_single_patient_id_is_rejected_unless_grouping_is_disabled(tmp_path):
    for image_id in range(20):
        dicom = build_dicom(create_pixels(image_id), PatientID="STUDY-X")
        save_dicom(tmp_path / CLASSES[image_id % 2] / f"{image_id}.dcm", dicom)

    with pytest.raises(InputError, match=r"too few groups.*group_by=none"):
        load_full_dataset(tmp_path)
    assert len(load_full_dataset(tmp_path, "data.source.group_by=none").test) == 2


def test_duplicates_of_training_images_are_dropped_from_test_split(tmp_path):
    write_images(tmp_path, {"train/normal": 5, "train/tb": 5})
    write_file(tmp_path / "test/normal/in another format.bmp", create_pixels(1))
    (tmp_path / "test/tb").mkdir()
    shutil.copy(tmp_path / "train/tb/s007.png", tmp_path / "test/tb/a.png")
    with pytest.raises(InputError, match=r"every scored image .* is a copy"):
        load_full_dataset(tmp_path)
    write_images(tmp_path, {"test/normal": 1, "test/tb": 2}, first_id=10)

    dataset = load_full_dataset(tmp_path)

    assert get_image_ids(dataset.test) == [10, 11, 12]
    assert dataset.test.labels.tolist() == [0, 1, 1]
    assert dataset.test.store.shape == (3, 16, 16, 3)
    assert dataset.notes == ("scored images that are copies of training images, left out: 2",)
    assert len(load_full_dataset(tmp_path, "data.source.drop_copies=false").test) == 5
