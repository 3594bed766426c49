import zipfile

import pyarrow as pa
import pytest
from image_files import (
    create_pixels,
    get_class_and_split_by_id,
    load_client_shards,
    load_full_dataset,
    write_file,
    write_images,
)
from pyarrow import parquet

from fl_crypt.data.readers.label_table import LabelTable
from fl_crypt.system.errors import InputError

LABELS = ["névus" if index % 2 else "None" for index in range(20)]
ROWS = [[f"s{index:03}", label] for index, label in enumerate(LABELS)]


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path, {"part 1": 10, "part 2/more": 10})
    return tmp_path


def format_table(rows, header=("image", "label"), delimiter=",", line_end="\n"):
    return "".join(delimiter.join(map(str, row)) + line_end for row in [header, *rows] if row)


def load_table_dataset(path, *overrides):
    return load_full_dataset(path, "data.source.evaluate=both", *overrides, data="table")


def get_labels(dataset):
    """Return the class name of each of the image ids from 0."""
    class_and_split_by_id = get_class_and_split_by_id(dataset)
    return [class_and_split_by_id[image_id][0] for image_id in range(len(class_and_split_by_id))]


def write_workbook(path, rows):
    """Write a minimal XLSX file with one sheet."""
    schema_root = "http://schemas.openxmlformats.org"
    sheet_schema = f"{schema_root}/spreadsheetml/2006/main"
    relationship_schema = f"{schema_root}/officeDocument/2006/relationships"
    package_schema = f"{schema_root}/package/2006/relationships"

    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    def format_relationship(kind, target):
        entry = f'<Relationship Id="r" Type="{relationship_schema}/{kind}" Target="{target}"/>'
        return f'<Relationships xmlns="{package_schema}">{entry}</Relationships>'

    sheet_data = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
    members = {
        "_rels/.rels": format_relationship("officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": format_relationship("worksheet", "worksheets/sheet1.xml"),
        "xl/workbook.xml": (
            f'<workbook xmlns="{sheet_schema}" xmlns:r="{relationship_schema}">'
            '<sheets><sheet name="Labels" sheetId="1" r:id="r"/></sheets></workbook>'
        ),
        "xl/worksheets/sheet1.xml": (
            f'<worksheet xmlns="{sheet_schema}"><sheetData>{sheet_data}</sheetData></worksheet>'
        ),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


TABLE_CONTENTS = {
    "byte order mark": format_table(ROWS).encode("utf-8-sig"),
    "Windows-1252": format_table(ROWS, delimiter=";", line_end="\r\n").encode("cp1252"),
    "UTF-16": format_table(ROWS, delimiter="\t").encode("utf-16"),
    "sep directive": ("sep=;\n" + format_table(ROWS, delimiter=";")).encode(),
    "title and empty rows": f"Exported by,the archive\n\n{format_table(ROWS)},\n\n".encode(),
    "padded cells": format_table(ROWS, ("Image ID ", " Diagnosis"), delimiter=" , ").encode(),
    "no header": format_table(ROWS, header=()).encode(),
    "space delimiter": format_table(ROWS, header=(), delimiter=" ").encode(),
    "repeated header": (format_table(ROWS[:5]) + format_table(ROWS[5:])).encode(),
    "pandas index": format_table(
        [[index, *row] for index, row in enumerate(ROWS)], ("", "x", "what")
    ).encode(),
    "class id and name": format_table(
        [[name, index % 2, label] for index, (name, label) in enumerate(ROWS)],
        ("id", "target", "dx"),
    ).encode(),
    "one-hot": format_table(
        [[name, 1.0 - index % 2, index % 2] for index, (name, _) in enumerate(ROWS)],
        ("id", *LABELS[:2]),
    ).encode(),
}


@pytest.mark.parametrize("variant", TABLE_CONTENTS)
def test_label_table_reads_csv_variant(root, variant):
    (root / "labels.csv").write_bytes(TABLE_CONTENTS[variant])

    assert get_labels(load_table_dataset(root)) == LABELS


@pytest.mark.parametrize("file_name", ["labels.xlsx", "labels.parquet"])
def test_label_table_reads_numeric_ids_and_labels(tmp_path, file_name):
    image_ids = list(range(20))
    grades = [float(image_id % 2) for image_id in image_ids]
    for image_id in image_ids:
        write_file(tmp_path / f"{image_id:04}.png", create_pixels(image_id))
    path = tmp_path / file_name
    if path.suffix == ".xlsx":
        write_workbook(path, [["Grades"], ["id", "grade"], *zip(image_ids, grades, strict=True)])
    else:
        parquet.write_table(pa.table({"id": image_ids, "grade": grades}), path)

    assert get_labels(load_table_dataset(path)) == ["0", "1"] * 10


@pytest.mark.parametrize(
    "template",
    [
        "{directory}/{stem}.png",
        "./{directory}/{stem}",
        "{stem}.PNG",
        "D:\\export\\{directory}\\{stem}.png",
    ],
)
def test_label_table_resolves_image_reference(root, template):
    directories = ["part 1"] * 10 + ["part 2/more"] * 10
    rows = [
        [template.format(directory=directory, stem=stem), label]
        for directory, (stem, label) in zip(directories, ROWS, strict=True)
    ]
    write_file(root / "labels.csv", format_table(rows))

    assert get_labels(load_table_dataset(root)) == LABELS


def test_label_table_split_ignores_row_order_duplicates_and_unlabelled_images(root):
    write_file(root / "labels.csv", format_table(ROWS))
    expected = get_class_and_split_by_id(load_table_dataset(root))
    write_file(root / "labels.csv", format_table([*ROWS[::-1], ROWS[0]]))
    write_images(root, {"extra": 3}, first_id=30)

    dataset = load_table_dataset(root)

    assert get_class_and_split_by_id(dataset) == expected
    assert dataset.notes == (
        "rows that repeat another: 1",
        "images that no labelled row names, left out: 3",
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["missing", "None"], *ROWS], r"row 2 of .* 'missing', which is not an image .*1 of 21"),
        ([*ROWS, ["same", "None"]], r"row 22 of .* could refer to .*a/same.png or .*b/same.png"),
        ([*ROWS, ["s001.png", "None"]], "row 3 of .* and row 22 of .* two labels"),
        ([["s000", "#N/A"], *ROWS[1:]], "row 2 of .* has no label"),
        ([["s000", "névus."], *ROWS[1:]], "two spellings of one name"),
        ([["s000", "<b>névus</b>&nbsp;"], *ROWS[1:]], "two spellings of one name"),
        ([["s000", "**névus**"], *ROWS[1:]], "two spellings of one name"),
        ([["(id)", ""], *ROWS], r"row 2 of .* refers to '\(id\)'"),
        ([["s000", "None|névus"], *ROWS[1:]], "is several classes"),
        ([*ROWS[1:], ["s000", "None", "extra"]], "row 21 of .* more cells than the header"),
        ([[row[0], index / 7] for index, row in enumerate(ROWS)], "they are not classes"),
    ],
)
def test_label_table_rejects_invalid_row(root, rows, message):
    for directory in "ab":
        write_file(root / directory / "same.png", create_pixels(40))
    write_file(root / "labels.csv", format_table(rows))

    with pytest.raises(InputError, match=message):
        load_table_dataset(root)


def test_label_table_does_not_take_invalid_first_row_as_header(root):
    write_file(root / "labels.csv", format_table([["missing", "None"], *ROWS], header=()))

    with pytest.raises(InputError, match="row 1 of"):
        load_table_dataset(root)


def test_label_table_requires_setting_for_ambiguous_label_column(root):
    rows = [[*row, index % 3] for index, row in enumerate(ROWS)]
    write_file(root / "labels.csv", format_table(rows, ("x", "Lésion (1)", "b")))

    with pytest.raises(InputError, match=r"label_column to one of 'Lésion \(1\)', b"):
        load_table_dataset(root)
    with pytest.raises(InputError, match="has no column 'c'"):
        load_table_dataset(root, "data.source.label_column=c")
    assert get_labels(load_table_dataset(root, "data.source.label_column=Lésion (1)")) == LABELS


def test_label_table_detects_split_and_site_columns(root):
    rows = [
        [*row, "Test" if index % 10 > 7 else "train", "Oslo" if index < 10 else "Bern"]
        for index, row in enumerate(ROWS)
    ]
    write_file(root / "labels.csv", format_table(rows, ("image", "label", "fold", "hospital")))

    bern, oslo = load_client_shards(root, "partition=site", data="table")

    assert (bern.sites, oslo.sites) == (("Bern",), ("Oslo",))
    assert get_class_and_split_by_id(bern) == {
        index: (LABELS[index], "test" if index > 17 else "train") for index in range(10, 20)
    }


@pytest.mark.parametrize("header", ["dataset", "category", "group"])  # a split, label or group
def test_label_table_does_not_detect_site_column_as_another_kind(root, header):
    rows = [[*row, "north" if index < 10 else "south"] for index, row in enumerate(ROWS)]
    write_file(root / "labels.csv", format_table(rows, ("image", "label", header)))

    samples = LabelTable(rules=3, sites=True, site_column=header).build_index(root, root).samples

    assert [[sample.label, sample.site] for sample in samples] == [row[1:] for row in rows]
    assert not any(sample.groups for sample in samples)


def test_label_table_does_not_detect_group_column_as_split(root):
    rows = [[*row, f"series {index // 2}"] for index, row in enumerate(ROWS)]
    write_file(root / "labels.csv", format_table(rows, ("image", "label", "set")))

    dataset = load_table_dataset(root, "data.source.group_column=set")

    assert len(set(dataset.train.groups)) == 8


def test_label_table_rejects_misspelt_split_under_nonstandard_header(root):
    rows = [[*row, "train" if index < 15 else "test"] for index, row in enumerate(ROWS)]
    rows[-1][-1] = "tset"
    write_file(root / "labels.csv", format_table(rows, ("image", "label", "fold")))

    with pytest.raises(InputError, match=r"row 21 of .* is in the split 'tset'"):
        load_table_dataset(root)


def test_label_table_reads_one_table_per_split(root):
    write_file(root / "train.csv", format_table(ROWS[:16]))
    write_file(root / "test.csv", format_table(ROWS[16:]))
    submission_rows = [[name, "None"] for name, _ in ROWS[16:]]
    write_file(root / "sample_submission.csv", format_table(submission_rows))

    dataset = load_full_dataset(root, data="table")

    assert get_class_and_split_by_id(dataset) == {
        index: (LABELS[index], "train" if index < 16 else "test") for index in range(20)
    }


def test_label_table_skips_test_table_without_labels(root):
    write_file(root / "train.csv", format_table(ROWS[:16]))
    write_file(root / "test.csv", format_table([row[:1] for row in ROWS[16:]], ["image"]))

    assert "rows of the test split without labels, left out: 4" in load_table_dataset(root).notes


def test_label_table_rejects_extra_table_without_split_name(root):
    write_file(root / "train.csv", format_table(ROWS[:16]))
    write_file(root / "test.csv", format_table(ROWS[16:]))
    write_file(root / "old.csv", format_table(ROWS))

    with pytest.raises(InputError, match="several tables"):
        load_table_dataset(root)


def test_label_table_detects_changes_to_table_outside_data_path(root, tmp_path_factory):
    table_path = tmp_path_factory.mktemp("tables") / "labels, 2021.csv"
    override = f"data.source.table={table_path}"
    write_file(table_path, format_table(ROWS))
    assert get_labels(load_table_dataset(root, override)) == LABELS

    write_file(table_path, format_table(ROWS).replace("None", "clear"))

    assert load_table_dataset(root, override).classes == ("clear", "névus")
