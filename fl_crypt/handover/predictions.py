"""Predictions, and the CSV files in which every command writes one row per image."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fl_crypt.system import files
from fl_crypt.system.errors import InputError
from fl_crypt.system.spreadsheet import format_csv, unescape_cell

OUT_OF_RANGE = "(out of range)"


@dataclass(frozen=True)
class Prediction:
    """The predicted class of one image, as `predict` and `decrypt` return it.

    Attributes:
        image: The image's file name, or its alias where the keystore does not have the name.
        label: The class name. It is "(out of range)" if a homomorphic student could not classify
            the image.
        probability: The probability of `label`, or None if the image was out of range.
    """

    image: str
    label: str
    probability: float | None


class CsvRowWriter:
    """Streams rows to a binary file as UTF-8 CSV. The keys of the first row are the header."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._has_header = False

    def write_row(self, row: Mapping[str, Any]) -> None:
        """Write one row. A file name that is not valid UTF-8 keeps its bytes."""
        text = format_csv([row], header=not self._has_header)
        self._file.write(text.encode(errors="surrogateescape"))
        self._has_header = True


@contextmanager
def open_csv_writer(output: Path | BinaryIO, *, private: bool = False) -> Iterator[CsvRowWriter]:
    """Yield a writer for `output`.

    Args:
        output: An open binary file, or a new path, which is created only if the block succeeds.
        private: Make a new path readable only by its owner.
    """
    if not isinstance(output, Path):
        yield CsvRowWriter(output)
        return
    with (
        files.write_atomically(output, private=private, replace=False) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        yield CsvRowWriter(file)


def write_predictions(output: Path | BinaryIO, predictions: Sequence[Prediction]) -> None:
    """Write the columns `image`, `label` and `probability` to a new path or an open file."""
    with open_csv_writer(output) as writer:
        for prediction in predictions:
            writer.write_row(asdict(prediction))


def read_predictions(path: Path) -> list[Prediction]:
    """Read the CSV file that `fl-crypt predict` wrote, or raise InputError for any other file."""
    with suppress(ValueError, KeyError, TypeError, csv.Error):
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        if rows:
            return [_parse_row(row) for row in rows]
    raise InputError(
        f"{path} is neither the sealed predictions nor the CSV file from `fl-crypt predict`"
    )


def _parse_row(row: dict[str, str]) -> Prediction:
    return Prediction(
        image=unescape_cell(row["image"]),
        label=unescape_cell(row["label"]),
        probability=float(row["probability"]),
    )
