"""Parsing of a CSV, TSV, Parquet or spreadsheet file into a header and rows of strings."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_crypt.data.readers.name_patterns import is_standard_header, normalize_unicode
from fl_crypt.system.errors import InputError, describe_error
from fl_crypt.system.text_files import read_text_file

_SAMPLE_ROW_COUNT = 50  # from which the delimiter, the sheet and the header are detected
_DELIMITERS = ",\t;| "
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d\.\d+E\+0\d", re.IGNORECASE)
_INTEGER_AS_FLOAT_PATTERN = re.compile(r"(-?\d+)[.,]0+")

_RawSheet = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class TableFile:
    """A parsed table, without its title, empty rows and repeated headers.

    Attributes:
        path: The file's path.
        header: The column names; "1", "2" and so on if the file has none.
        rows: The data rows. Each has as many cells as `header`.
        row_numbers: The number of each row in the file, from 1, as a spreadsheet shows it.
        has_header: Whether `header` is from the file.
        list_headers: The names of Parquet columns of lists, which `header` and `rows` omit.
    """

    path: Path
    header: list[str]
    rows: list[list[str]]
    row_numbers: list[int]
    has_header: bool = True
    list_headers: tuple[str, ...] = ()


def read_table(path: Path, is_image_reference: Callable[[str], bool]) -> TableFile:
    """Parse a table file, and detect its delimiter and header.

    Args:
        path: The file. Its suffix selects the format; an unknown one means delimited text.
        is_image_reference: Returns whether a cell refers to an image. It locates the first data
            row, and selects the sheet of a workbook.

    Raises:
        InputError: The file is unreadable or empty, several sheets refer to images, or a row is
            longer than the header.
    """
    sheet = _select_sheet(path, is_image_reference)
    rows_by_number = {number: row for number, row in enumerate(sheet, 1) if any(row)}
    if len(rows_by_number) < 2:
        raise InputError(f"the table {path} has no rows")

    leading_rows = list(rows_by_number.values())[:_SAMPLE_ROW_COUNT]
    start_index = _find_start_index(leading_rows, is_image_reference)
    first_row = leading_rows[start_index]
    row_numbers = list(rows_by_number)[start_index:]
    other_numbers = [number for number in row_numbers if rows_by_number[number] != first_row]
    other_rows = [rows_by_number[number] for number in other_numbers]

    has_header = _is_header(first_row) or not _is_data_row(
        first_row, other_rows, is_image_reference
    )
    if has_header:
        header = first_row
        row_numbers = other_numbers
    else:
        column_count = max(len(rows_by_number[number]) for number in row_numbers)
        header = [str(column + 1) for column in range(column_count)]

    rows = []
    for number in row_numbers:
        row = rows_by_number[number]
        if any(row[len(header) :]):
            raise InputError(
                f"row {number} of {path} has more cells than the header; quote any cell that"
                " contains the delimiter"
            )
        rows.append(row[: len(header)] + [""] * (len(header) - len(row)))
    return TableFile(path, header, rows, row_numbers, has_header, _read_list_headers(path))


def _select_sheet(path: Path, is_image_reference: Callable[[str], bool]) -> list[list[str]]:
    """Return the normalised cells of the sheet that refers to images, or else of the first one."""
    try:
        sheets = [
            [list(map(_normalize_cell, row)) for row in sheet] for sheet in _read_sheets(path)
        ]
    except Exception as error:  # each parser has its own exception types
        raise InputError(f"cannot read the table {path}: {describe_error(error)}") from error
    matching_sheets = [
        sheet
        for sheet in sheets
        if any(is_image_reference(cell) for row in sheet[:_SAMPLE_ROW_COUNT] for cell in row)
    ]
    if len(matching_sheets) > 1:
        raise InputError(
            f"{len(matching_sheets)} sheets of {path} refer to images; save the sheet with the"
            " labels as a separate file"
        )
    return (matching_sheets or sheets)[0]


def _read_sheets(path: Path) -> list[_RawSheet]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return [_read_parquet(path)]
    if suffix in _WORKBOOK_SUFFIXES:
        return _read_workbook(path)
    return [_read_delimited_text(path)]


def _read_parquet(path: Path) -> _RawSheet:
    from pyarrow import parquet, types

    with path.open("rb") as file:
        parquet_file = parquet.ParquetFile(file)
        scalar_names = [
            field.name for field in parquet_file.schema_arrow if not types.is_nested(field.type)
        ]
        columns = parquet_file.read(scalar_names).to_pydict()
    return [list(columns), *zip(*columns.values(), strict=True)]


def _read_list_headers(path: Path) -> tuple[str, ...]:
    if path.suffix.lower() != ".parquet":
        return ()
    from pyarrow import parquet

    with path.open("rb") as file:
        schema = parquet.read_schema(file)
    return tuple(field.name for field in schema if hasattr(field.type, "value_field"))


def _read_workbook(path: Path) -> list[_RawSheet]:
    from python_calamine import CalamineWorkbook

    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    sheets = map(workbook.get_sheet_by_name, workbook.sheet_names)
    return [sheet.to_python(skip_empty_area=False) for sheet in sheets]


def _read_delimited_text(path: Path) -> _RawSheet:
    text = read_text_file(path)
    sample_lines = text.splitlines()[:_SAMPLE_ROW_COUNT]
    delimiter = max(_DELIMITERS, key=lambda candidate: _rank_delimiter(candidate, sample_lines))
    lines = io.StringIO(text, newline="")
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _rank_delimiter(delimiter: str, lines: list[str]) -> tuple[bool, int, bool]:
    """Return a sort key: the number of `lines` that `delimiter` splits into equally many cells.

    A space ranks below any other delimiter that splits two lines, and a comma loses ties.
    """
    rows = csv.reader(lines, delimiter=delimiter)
    row_counts_by_width = Counter(len(row) for row in rows if len(row) > 1)
    row_count = max(row_counts_by_width.values(), default=0)
    return delimiter != " " and row_count > 1, row_count, delimiter != ","


def _normalize_cell(value: Any) -> str:
    """Return a cell as stripped text, with integers restored from `7.0` or `1.2E+05`."""
    text = "" if value is None else str(value).strip("\0").strip()
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(text):
        text = f"{float(text):.15g}"
    integer_match = _INTEGER_AS_FLOAT_PATTERN.fullmatch(text) if text.endswith("0") else None
    if integer_match:
        return integer_match[1]
    return text if text.isascii() else normalize_unicode(text)


def _find_start_index(rows: list[list[str]], is_image_reference: Callable[[str], bool]) -> int:
    """Return the index of the header, or of the first data row if there is no header.

    The title rows above it are recognised by being narrower than the data.
    """
    data_index = next(
        (index for index, row in enumerate(rows) if any(map(is_image_reference, row))),
        len(rows) - 1,
    )
    widths = [max(column for column, cell in enumerate(row) if cell) + 1 for row in rows]
    data_width, _ = Counter(widths[data_index:]).most_common(1)[0]
    full_width_indices = [
        index
        for index in range(data_index + 1)
        if widths[index] >= data_width and sum(map(bool, rows[index])) > 1
    ]
    # Rows between the header and `data_index` refer to no image. They are kept, to be rejected.
    header_indices = [index for index in full_width_indices if _is_header(rows[index])]
    if header_indices:
        return header_indices[-1]
    while data_index - 1 in full_width_indices:
        data_index -= 1
    return data_index


def _is_header(row: list[str]) -> bool:
    return any(
        is_standard_header("image", cell) or is_standard_header("label", cell)
        for cell in row
        if len(cell) > 1
    )


def _is_data_row(
    row: list[str], other_rows: list[list[str]], is_image_reference: Callable[[str], bool]
) -> bool:
    """Return whether `row` refers to an image, or has a value that recurs in the same column."""
    if any(map(is_image_reference, row)):
        return True
    return any(
        cell and cell == other_cell
        for other_row in other_rows
        for cell, other_cell in zip(row, other_row, strict=False)
    )
