"""Every encoding of several labels for one image is rejected, and real class names are not."""

import shutil

import datasets
import pyarrow as pa
import pytest
from image_files import create_pixels, load_full_dataset, write_file, write_images
from PIL import Image
from pyarrow import parquet

from fl_crypt.data.multi_label import reject_multi_labels
from fl_crypt.system.errors import InputError

UNSUPPORTED_MESSAGE = "multi-label training is not supported"
SEPARATORS = ["|", " | ", ",", ", ", ";", "; ", " ", "+", " + ", "/", " & ", " and ", "_", "\n"]


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path, {"images": 30})
    return tmp_path


def write_table(root, header, cells):
    """Write a table of 30 images, whose other columns cycle through `cells`."""
    lines = [f"s{index:03},{cells[index % len(cells)]}" for index in range(30)]
    write_file(root / "labels.csv", "\n".join([f"image,{header}", *lines]))


@pytest.mark.parametrize("classes", [("scab", "rust"), ("0", "12"), ("no finding", "Lung Mass")])
def test_reject_multi_labels_detects_concatenation_with_any_separator(classes):
    for separator in SEPARATORS:
        for are_declared in (False, True):
            labels = {*classes, separator.join(classes)}
            with pytest.raises(
                InputError, match=rf"{UNSUPPORTED_MESSAGE}.*data\.source\.trust_names"
            ):
                reject_multi_labels(labels, "set", are_declared=are_declared)


@pytest.mark.parametrize(
    "labels",
    [
        ["healthy", "scab|rust"],
        ["healthy", "scab;rust"],
        ["healthy", "scab,rust"],
        ["scab", "scab, rust"],
        ["scab+mildew", "rust+mildew"],
        ["scab", "scab/rust"],
        ["['scab']", "['scab', 'rust']"],
        ['["scab","rust"]', "[]"],
        ["[0 1 0]", "[1 0 0]"],
        ["('scab', 'rust')", "healthy"],
        ["{scab,rust}", "healthy"],
        ["5", "16 0"],
        ["scab", "rust", "scab rust complex"],
        ["clear primary", "clear primary water", "haze primary", "haze primary water"],
    ],
    ids=str,
)
def test_reject_multi_labels_detects_list_of_otherwise_unseen_classes(labels):
    with pytest.raises(InputError, match=UNSUPPORTED_MESSAGE):
        reject_multi_labels(labels, "set", are_declared=False)


@pytest.mark.parametrize(
    "labels",
    [
        ["no finding", "basal cell carcinoma", "squamous cell carcinoma", "nevus", "blue nevus"],
        ["T-shirt/top", "Shirt", "Ankle boot"],
        ["mask", "no mask", "helmet", "no helmet"],
        ["mild", "very mild", "non-demented"],
        ["HER2+", "HER2-", "CD4+ T cell", "CD8+ T cell"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["-1", "0", "0.5", "1", "1.5", "5", "11"],
        ["(0, 10]", "(10, 20]"],
    ],
    ids=str,
)
def test_label_table_accepts_compound_class_names(root, labels):
    split_names = ["train"] * 29 + ["test"]
    cells = [f'"{labels[index % len(labels)]}",{name}' for index, name in enumerate(split_names)]
    write_table(root, "labels,split", cells)

    assert load_full_dataset(root, data="table").classes == tuple(sorted(labels))


def test_trust_names_accepts_ambiguous_labels(root):
    write_table(root, "label", ["3+4", "4+3"])
    with pytest.raises(InputError, match=r"'3\+4' .* data\.source\.trust_names=true"):
        load_full_dataset(root, data="table")

    dataset = load_full_dataset(root, "data.source.trust_names=true", data="table")

    assert dataset.classes == ("3+4", "4+3")


@pytest.mark.parametrize(
    ("header", "cells", "overrides"),
    [
        ("labels", ["healthy", "scab", "rust", "mildew", "scab rust", "rust mildew"], []),
        ("labels", ["0", "1", "2", "0|1", "1|2"], []),
        ("label", ["scab", "rust", "scab\ns002,rust"], []),
        ("label,label2", ["scab,", "rust,", "scab,rust"], []),
        ("scab,rust", ["1,0", "0,1", "1,1"], []),
        ("a,b,split", ["1,0,train", "0,1,train", "1,1,test"], ["data.source.label_column=[a,b]"]),
    ],
)
def test_label_table_rejects_multi_label_rows(root, header, cells, overrides):
    write_table(root, header, cells)
    with pytest.raises(InputError, match=UNSUPPORTED_MESSAGE):
        load_full_dataset(root, *overrides, data="table")


def test_label_table_rejects_parquet_list_column(root):
    columns = {
        "image": [f"s{index:03}" for index in range(30)],
        "labels": [["scab"], ["scab", "rust"]] * 15,
        "sex": ["f", "m"] * 15,
    }
    parquet.write_table(pa.table(columns), root / "labels.parquet")
    with pytest.raises(InputError, match=f"'labels' .* {UNSUPPORTED_MESSAGE}"):
        load_full_dataset(root, data="table")


def test_class_folders_reject_multi_label_directory(tmp_path):
    write_images(tmp_path, {"scab": 1, "rust": 1, "scab rust": 1})
    with pytest.raises(InputError, match=UNSUPPORTED_MESSAGE):
        load_full_dataset(tmp_path)


@pytest.mark.parametrize("encoding", ["sequence", "text", "repeated rows"])
def test_huggingface_rejects_multi_label_dataset(tmp_path, encoding):
    images = [Image.fromarray(create_pixels(index)) for index in range(3)]
    features = datasets.Features(image=datasets.Image(), labels=datasets.Value("string"))
    columns = {"image": images, "labels": ["scab", "rust", "scab rust"]}
    overrides = ["data.source.label_column=labels"]
    if encoding == "sequence":
        features["labels"] = datasets.Sequence(datasets.ClassLabel(names=["scab", "rust"]))
        features["sex"] = datasets.ClassLabel(names=["f", "m"])
        columns |= {"labels": [[0], [1], [0, 1]], "sex": [0, 1, 0]}
        overrides = []
    elif encoding == "repeated rows":
        paths = [
            str(write_file(tmp_path / f"{index}.png", create_pixels(index))) for index in (0, 1, 1)
        ]
        columns = {"image": paths, "labels": ["scab", "scab", "rust"]}
    datasets.Dataset.from_dict(columns, features).save_to_disk(tmp_path / "set")
    with pytest.raises(InputError, match=UNSUPPORTED_MESSAGE):
        load_full_dataset(tmp_path / "set", *overrides, data="hub")


def test_class_folders_reject_one_file_in_two_classes(tmp_path):
    write_images(tmp_path, {"scab": 10, "rust": 10})
    shutil.copy(next((tmp_path / "scab").iterdir()), tmp_path / "rust")
    with pytest.raises(InputError, match="one image in two classes"):
        load_full_dataset(tmp_path)
    assert len(load_full_dataset(tmp_path, "data.source.trust_names=true").train) == 17
