"""Conversion of a label table's rows to samples. An invalid row is rejected with its number."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fl_crypt.data.images.legacy import ReaderVersion
from fl_crypt.data.index import Sample
from fl_crypt.data.multi_label import MULTI_LABEL_UNSUPPORTED
from fl_crypt.data.readers.directory_tree import FileIndex
from fl_crypt.data.readers.name_patterns import parse_split_name
from fl_crypt.data.readers.table_file import TableFile
from fl_crypt.system.errors import InputError

MISSING_PATIENT_NOTE = "rows without a patient, taken as one each"

_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_TRUE_VALUES = ("1", "true")
_FALSE_VALUES = ("0", "", "false")
_ZERO_WIDTH_JOINER = "\u200d"  # not printable, but part of many emoji


@dataclass(frozen=True)
class ColumnMapping:
    """The indices of a table's columns, by kind.

    Attributes:
        image_column: The column that refers to the images.
        label_columns: The label column, or one column per class if the labels are one-hot.
        split_column: The split column, if any.
        site_column: The site column, if any.
        group_columns: The columns of patient ids or other group ids.
        default_split_name: The split of every row if there is no `split_column`.
    """

    image_column: int
    label_columns: list[int]
    split_column: int | None
    site_column: int | None
    group_columns: list[int]
    default_split_name: str


class TableRow(NamedTuple):
    """A labelled row."""

    sample: Sample  # without groups, which depend on all rows of the image
    location: str  # the row's number and table, for error messages
    group_cells: list[tuple[str, str]]  # the header and the cell of each group column


def read_rows(
    table: TableFile,
    mapping: ColumnMapping,
    file_index: FileIndex,
    skipped_counts: Counter[str],
    reader_version: ReaderVersion,
) -> Iterator[TableRow]:
    """Yield the labelled rows of `table`, in order.

    Args:
        table: The parsed table.
        mapping: Its columns.
        file_index: The images that rows may refer to.
        skipped_counts: Receives the number of rows in validation or test splits that have no label
            at all. Many public datasets withhold those.
        reader_version: From version 3, multi-hot rows are rejected even in such a split.

    Raises:
        InputError: A row does not have exactly one image, label, split and site.
    """
    split_names = [_parse_split(row, mapping) for row in table.rows]
    labels = [_parse_label(row, table.header, mapping.label_columns) for row in table.rows]
    labelled_splits = {"train"} | {
        split_name for split_name, label in zip(split_names, labels, strict=True) if label
    }
    for number, row, split_name, label in zip(
        table.row_numbers, table.rows, split_names, labels, strict=True
    ):
        location = f"row {number} of {table.path}"
        if reader_version >= 3 and _is_multi_hot(row, mapping.label_columns):
            raise InputError(
                f"{location} has several classes marked 1, and {MULTI_LABEL_UNSUPPORTED}; mark one,"
                " or remove the row"
            )
        if split_name and split_name not in labelled_splits:
            skipped_counts[describe_unlabelled_rows(split_name)] += 1
            continue

        path = _resolve_image_path(table, row, mapping.image_column, file_index, location)
        if split_name is None:
            assert mapping.split_column is not None
            raise InputError(
                f"{location} is in the split {row[mapping.split_column]!r}; write train, val or"
                " test, or set data.source.split_column=false to split the images automatically"
            )
        if not label:
            is_one_hot = len(mapping.label_columns) > 1
            problem = "does not mark exactly one class with 1" if is_one_hot else "has no label"
            raise InputError(f"{location} {problem}; correct it, or remove the row")
        site = ""
        if mapping.site_column is not None:
            site = row[mapping.site_column]
            if not site:
                raise InputError(f"{location} has no site; add one, or remove the row")
        group_cells = [(table.header[column], row[column]) for column in mapping.group_columns]
        yield TableRow(Sample(path, label, split_name, site), location, group_cells)


def validate_samples(
    samples: Sequence[Sample], table_path: Path, reader_version: ReaderVersion
) -> None:
    """Raise InputError unless the `samples` of a table have a training split and valid classes.

    Labels and site names must each have one spelling. From reader version 3, HTML or Markdown
    markup counts as another spelling.
    """
    if not any(sample.split_name == "train" for sample in samples):
        raise InputError(f"{table_path} has no training rows; set the split of some to train")
    labels = {sample.label for sample in samples}
    sites = {sample.site for sample in samples}
    for names in (labels, sites):
        _validate_spellings(names, table_path, strips_markup=reader_version >= 3)
    if len(labels) > max(10, len(samples) / 2):
        raise InputError(
            f"the labels in {table_path} have {len(labels):,} values for {len(samples):,} images,"
            " so they are not classes; set data.source.label_column"
        )


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty, or a marker such as `N/A`."""
    return cell.lower() in _MISSING_VALUES


def describe_unlabelled_rows(split_name: str) -> str:
    """Return the key in `skipped_counts` for the rows of a split without labels."""
    return f"rows of the {split_name} split without labels, left out"


def _parse_split(row: list[str], mapping: ColumnMapping) -> str | None:
    if mapping.split_column is None:
        return mapping.default_split_name
    return parse_split_name(row[mapping.split_column])


def _parse_label(row: list[str], header: list[str], label_columns: list[int]) -> str | None:
    """Return the row's class name, or None if it is missing or not one-hot."""
    if len(label_columns) == 1:
        label = row[label_columns[0]]
        return None if is_missing_value(label) else label
    marked_columns = [
        column for column in label_columns if row[column].lower() not in _FALSE_VALUES
    ]
    if len(marked_columns) == 1 and row[marked_columns[0]].lower() in _TRUE_VALUES:
        return header[marked_columns[0]]
    return None


def _is_multi_hot(row: list[str], label_columns: list[int]) -> bool:
    return sum(row[column].lower() in _TRUE_VALUES for column in label_columns) > 1


def _resolve_image_path(
    table: TableFile, row: list[str], image_column: int, file_index: FileIndex, location: str
) -> str:
    paths = file_index.find_paths(row[image_column])
    if not paths:
        missing_count = sum(not file_index.has_match(cells[image_column]) for cells in table.rows)
        raise InputError(
            f"{location} refers to {row[image_column]!r}, which is not an image under data.path"
            f" ({missing_count:,} of {len(table.rows):,} rows have no image); add the images, or"
            " remove the rows"
        )
    if len(paths) > 1:
        raise InputError(
            f"{location} could refer to {paths[0]} or {paths[1]}; write its path, or exclude one"
            " directory with data.source.ignore=[NAME]"
        )
    return paths[0]


def _validate_spellings(names: Collection[str], table_path: Path, *, strips_markup: bool) -> None:
    names_by_normal_form: dict[str, str] = {}
    for name in sorted(names):
        text = _strip_markup(name) if strips_markup else name
        folded_text = unicodedata.normalize("NFKC", text).casefold()
        normal_form = " ".join(folded_text.rstrip(".").split())
        first_name = names_by_normal_form.setdefault(normal_form, name)
        if first_name != name:
            raise InputError(
                f"{first_name!r} and {name!r} in {table_path} are two spellings of one name; use"
                " only one"
            )
        if not normal_form.replace(_ZERO_WIDTH_JOINER, "").isprintable():
            raise InputError(f"{name!r} in {table_path} has control characters; remove them")


def _strip_markup(cell: str) -> str:
    """Return the text of a cell that was pasted as HTML or Markdown, such as `**normal**`."""
    text = html.unescape(re.sub(r"</?[a-z]+/?>", "", cell)).strip()
    return re.sub(r"^([*_`]+)(.+)\1$", r"\2", text)
