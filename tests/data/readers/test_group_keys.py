"""Which images the readers group as one patient's, and how the cost of indexing scales."""

import cProfile
import pstats
import random

import datasets
import pytest
from image_files import (
    CLASSES,
    build_dicom,
    create_pixels,
    load_client_shards,
    save_dicom,
    write_file,
)
from PIL import Image

from fl_crypt.data.readers.directory import ClassFolders
from fl_crypt.data.readers.huggingface import HuggingFace
from fl_crypt.data.readers.label_table import LabelTable
from fl_crypt.system.errors import InputError

IDENTIFIER_PATHS = ["patient07/a", "case7/a", "MRN0042/a", "8301442/a", "patient7_a"]
COUNTER_PATHS = ["17/a", "0017/a", "study2/a", "scan3/a", "SE000001/a", "20210304/a", "ap/a"]


def create_empty_files(root, paths):
    """Create empty image files. Indexing reads no pixels."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def write_table(root, header, rows):
    lines = [",".join(map(str, row)) for row in rows]
    write_file(root / "labels.csv", "\n".join([header, *lines]))


def write_dicom_sites(root, oslo_patient_id):
    """Write 20 patients for Bern, and 20 images with one PatientID for Oslo."""
    for index in range(40):
        site = "Oslo" if index >= 20 else "Bern"
        patient_id = oslo_patient_id if site == "Oslo" else f"B{index}"
        dicom = build_dicom(create_pixels(index), PatientID=patient_id)
        save_dicom(root / site / CLASSES[index % 2] / f"{index}.dcm", dicom)


def read_groups(root, reader_class=ClassFolders, **settings):
    """Return each image's group keys, by its path relative to `root`."""
    reader = reader_class(**{"rules": 3} | settings)
    samples = reader.build_index(root, root).samples
    return {str(sample.image).removeprefix(f"{root}/"): sample.groups for sample in samples}


@pytest.mark.parametrize("reader_class", [ClassFolders, LabelTable])
@pytest.mark.parametrize(
    ("template", "group_count"),
    [
        ("patient{0:03}_slice{1}.png", 30),
        ("CT-Patient_ID_{0}-{1}.png", 30),
        ("{1}_leftSubject{0}.png", 30),
        ("sub-{0:02}_ses-{1}_T1w.png", 30),
        ("person{0}_virus_{1}.jpeg", 30),
        ("P{0:03}_{1}.png", 30),
        ("TCGA-A1-{0:04}-01Z-{1}.png", 30),
        ("LIDC-IDRI-{0:04}_slice{1}.png", 30),
        ("patient{0}_visit{1}/1.png", 30),
        ("patient_2021_{0}/{1}.png", 30),
        ("patients_1-30/patient{0}/{1}.png", 30),
        ("img{0:03}_{1}.png", 0),
        ("img{0:03}_sub_{1}.png", 0),
        ("outpatient{0}_{1}.png", 0),
        ("patch{0}_{1}.png", 0),
        ("P10{0:03}{1}.JPG", 0),
    ],
)
def test_path_keys_form_one_group_per_patient(tmp_path, reader_class, template, group_count):
    patients_by_path = {
        f"{CLASSES[patient % 2]}/{template.format(patient, index)}": patient
        for patient in range(30)
        for index in range(2)
    }
    create_empty_files(tmp_path, patients_by_path)
    if reader_class is LabelTable:
        rows = [(path, CLASSES[patient % 2]) for path, patient in patients_by_path.items()]
        write_table(tmp_path, "image,label", rows)

    groups = read_groups(tmp_path, reader_class)

    assert len(set(groups.values()) - {()}) == group_count
    assert len({(patient, groups[path]) for path, patient in patients_by_path.items()}) == 30


@pytest.mark.parametrize("name", IDENTIFIER_PATHS + COUNTER_PATHS)
def test_path_keys_span_splits_only_for_identifiers(tmp_path, name):
    train_path = f"train/tb/{name}.png"
    test_path = f"test/tb/{name}.png"
    create_empty_files(tmp_path, [train_path, test_path, "train/normal/b.png"])

    groups = read_groups(tmp_path)
    per_split_groups = read_groups(tmp_path, ids_per_split=True)

    assert groups[train_path]
    assert (groups[train_path] == groups[test_path]) == (name in IDENTIFIER_PATHS)
    assert per_split_groups[train_path] != per_split_groups[test_path]


def test_path_keys_do_not_span_sites(tmp_path):
    create_empty_files(tmp_path, ["Bern/tb/patient1_a.png", "Oslo/tb/patient1_a.png"])

    assert read_groups(tmp_path, sites=True) == {
        "Bern/tb/patient1_a.png": (("path", "Bern", "", "patient 1"),),
        "Oslo/tb/patient1_a.png": (("path", "Oslo", "", "patient 1"),),
    }


def test_path_keys_ignore_initial_of_surname(tmp_path):
    create_empty_files(tmp_path, [f"{label}/patient-Müller-1.png" for label in CLASSES])

    assert set(read_groups(tmp_path).values()) == {()}


def test_keyed_split_groups_are_independent_of_other_files_and_data_path(tmp_path):
    rng = random.Random(0)
    subdirectories = ["", "", "images/", "DOE/", "17/", "patient3/", "export/patient4/"]
    file_names = ["a", "patient3_b", "0042_slice1", "img1_2"]
    first_groups_by_path = {}
    comparison_count = 0
    for trial in range(60):
        paths = {
            f"{label}/{rng.choice(subdirectories)}{rng.choice(file_names)}.png"
            for label in (*CLASSES, *rng.choices(CLASSES, k=trial % 4))
        }
        create_empty_files(tmp_path / str(trial), paths)
        try:
            groups = read_groups(tmp_path / str(trial), keyed_split=True)
        except InputError as error:
            assert "only subdirectory" in str(error)
            continue
        for path in paths:
            comparison_count += path in first_groups_by_path
            assert first_groups_by_path.setdefault(path, groups[path]) == groups[path]

    assert comparison_count > 60


def test_wrapper_names_form_no_group(tmp_path):
    create_empty_files(tmp_path, ["normal/Normal cases/1.png", "tb/resized/1.png"])
    assert set(read_groups(tmp_path).values()) == {()}

    create_empty_files(tmp_path, ["tb/DOE_tb/1.png"])
    assert read_groups(tmp_path)["tb/DOE_tb/1.png"] == (("directory", "", "train", "doe tb"),)


@pytest.mark.parametrize(
    ("reader_class", "settings"),
    [
        (ClassFolders, {}),
        (HuggingFace, dict.fromkeys(["repository", "image_column", "label_column"])),
    ],
)
def test_single_subdirectories_are_wrappers_except_with_keyed_split(
    tmp_path, reader_class, settings
):
    create_empty_files(tmp_path, ["normal/first/1.png", "tb/second/1.png"])

    assert set(read_groups(tmp_path, reader_class, **settings).values()) == {()}
    with pytest.raises(InputError, match=r"only subdirectory.*data\.source\.group_by"):
        read_groups(tmp_path, reader_class, keyed_split=True, **settings)


def test_column_keys_end_with_patient_in_any_row_and_column_order(tmp_path):
    create_empty_files(tmp_path, ["a.png", "b.png"])
    rows = [("a", "tb", "P07", "L1"), ("a", "tb", "P07", "L2"), ("b", "normal", "p7", "L3")]
    patient_key = ("patient column", "", "", "p 7")
    expected = {
        "a.png": (("column", "", "", "lesion:l 1"), ("column", "", "", "lesion:l 2"), patient_key),
        "b.png": (("column", "", "", "lesion:l 3"), patient_key),
    }

    write_table(tmp_path, "image,label,patient_id,lesion_id", rows)
    assert read_groups(tmp_path, LabelTable) == expected

    write_table(tmp_path, "Lesion,PatientID,label,image", [row[::-1] for row in rows[::-1]])
    assert read_groups(tmp_path, LabelTable) == expected


@pytest.mark.parametrize("reader_class", [LabelTable, HuggingFace])
def test_column_keys_skip_placeholders(tmp_path, reader_class):
    patient_ids = ["unknown", "Anonymous", "-1", "", "0", "1", "ANON7"]
    if reader_class is LabelTable:
        create_empty_files(tmp_path, [f"s{index}.png" for index in range(7)])
        rows = [(f"s{index}", "tb", cell) for index, cell in enumerate(patient_ids)]
        write_table(tmp_path, "image,label,patient", rows)
        settings = {}
    else:
        images = [Image.fromarray(create_pixels(0))] * 7
        columns = {"image": images, "label": [0] * 7, "patient": patient_ids}
        datasets.Dataset.from_dict(columns).save_to_disk(tmp_path)
        settings = dict.fromkeys(["repository", "image_column", "label_column"])

    groups = read_groups(tmp_path, reader_class, **settings)

    assert list(map(len, groups.values())) == [0, 0, 0, 0, 1, 1, 1]


def test_label_table_rejects_oversized_patient_zero(tmp_path):
    create_empty_files(tmp_path, [f"s{index}.png" for index in range(30)])
    rows = [(f"s{index}", "tb", max(0, index - 19)) for index in range(30)]
    write_table(tmp_path, "image,label,patient", rows)

    with pytest.raises(InputError, match=r"20 images .* have the patient id 0"):
        read_groups(tmp_path, LabelTable)


def test_dicom_keys_skip_placeholder_patient_id(tmp_path):
    write_dicom_sites(tmp_path, "Anonymous")

    shards = load_client_shards(tmp_path, "partition=site")

    assert [(len(shard.train), len(shard.test)) for shard in shards] == [(16, 2), (16, 2)]


def test_dicom_keys_use_study_without_patient_id(tmp_path):
    for index in range(8):
        study_uid = f"1.2.{index % 4}"
        dicom = build_dicom(create_pixels(index), PatientID="ANON", StudyInstanceUID=study_uid)
        save_dicom(tmp_path / CLASSES[index % 2] / f"{index}.dcm", dicom)

    assert read_groups(tmp_path) == {
        f"{CLASSES[index % 2]}/{index}.dcm": (("study", "", "", f"study:1.2.{index % 4}"),)
        for index in range(8)
    }


def test_class_folders_reject_site_with_one_group(tmp_path):
    write_dicom_sites(tmp_path, "OSLO-EXPORT")

    with pytest.raises(InputError, match=r"20 images of the site 'Oslo'.*data\.source\.group_by"):
        read_groups(tmp_path, sites=True)


def test_version_2_class_folders_group_by_subdirectory_within_split(tmp_path):
    expected = {
        "train/a/patient1/1.png": (("", "train", "patient1"),),
        "test/a/patient1/1.png": (("", "test", "patient1"),),
        "train/b/patient2_slice1.png": (),
    }
    create_empty_files(tmp_path, expected)

    assert read_groups(tmp_path, rules=2) == expected


def test_version_2_label_table_groups_by_cells_or_else_directory(tmp_path):
    expected = {
        "patient1/a.png": (("patient", "p07"), ("patient", "anonymous")),
        "patient2/b.png": ("patient2",),
        "patient3_c.png": (),
    }
    create_empty_files(tmp_path, expected)
    rows = [
        ("a", "tb", "P07"),
        ("a", "tb", "Anonymous"),
        ("b", "tb", "NA"),
        ("patient3_c", "tb", ""),
    ]
    write_table(tmp_path, "image,label,Patient", rows)

    assert read_groups(tmp_path, LabelTable, rules=2) == expected


@pytest.mark.parametrize(
    ("template", "reader_class", "settings"),
    [
        ("{label}/patient{index}/1.png", ClassFolders, {"sites": None}),
        ("{site}/{split}/{label}/patient{index}/1.png", ClassFolders, {"sites": True}),
        ("patient{index}/{label}/1.png", ClassFolders, {"group_by": "top_folder"}),
        ("patient{index}/1.png", LabelTable, {"sites": True}),
    ],
)
def test_build_index_call_count_is_linear_in_patients(tmp_path, template, reader_class, settings):
    def count_calls(patient_count):
        root = tmp_path / str(patient_count)
        rows = []
        for index in range(patient_count):
            label = index % 2
            site = f"site{index // 2 % 2}"
            split = "test" if index % 5 == 0 else "train"
            path = template.format(index=index, label=label, site=site, split=split)
            rows.append((path, label, site, split, index))
        create_empty_files(root, [row[0] for row in rows])
        if reader_class is LabelTable:
            write_table(root, "image,label,site,split,patient", rows)
        profile = cProfile.Profile()
        profile.runcall(read_groups, root, reader_class, **settings)
        return pstats.Stats(profile).total_calls

    count_calls(20)  # imports modules and compiles patterns

    assert count_calls(160) < 4.2 * count_calls(40)
