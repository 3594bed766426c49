"""Detection of the image, label, split, site and group columns of a label table."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fl_crypt.data.images.legacy import ReaderVersion
from fl_crypt.data.multi_label import MULTI_LABEL_UNSUPPORTED
from fl_crypt.data.readers.directory_tree import FileIndex
from fl_crypt.data.readers.name_patterns import (
    ColumnKind,
    is_secondary_label_header,
    is_standard_header,
    normalize_words,
    parse_split_name,
)
from fl_crypt.data.readers.table_file import TableFile
from fl_crypt.system.errors import InputError

# The value of `data.source.*_column`: a header, False for no column, or None to detect it. The
# headers of a table without a header row are the numbers from 1.
ColumnSetting = str | int | Literal[False] | None
LabelColumnSetting = ColumnSetting | list[str]

_SAMPLE_ROW_COUNT = 200
_MAX_LISTED_HEADER_COUNT = 20


@dataclass(frozen=True)
class ColumnDetector:
    """Finds the indices of a table's columns from a setting, from headers or from values.

    Attributes:
        table: The parsed table.
        file_index: The images that cells may refer to.
        reader_version: From version 3, a split column may contain misspelt cells.
    """

    table: TableFile
    file_index: FileIndex
    reader_version: ReaderVersion = 2

    def find_configured_columns(
        self, settings: Mapping[ColumnKind, LabelColumnSetting]
    ) -> set[int]:
        """Return the columns that any of `settings` names."""
        return {
            self._find_by_header(kind, header)
            for kind, setting in settings.items()
            for header in (setting if isinstance(setting, list) else [setting])
            if header
        }

    def find_image_column(
        self,
        setting: ColumnSetting,
        *,
        is_strict: bool = True,
        configured_columns: Collection[int] = (),
    ) -> int:
        """Return the column whose cells refer to the images.

        Args:
            setting: The value of `data.source.image_column`.
            is_strict: Whether candidates that refer to different images are an error. Otherwise the
                first is returned.
            configured_columns: Columns that other settings name. One of them is returned only if no
                other column refers to the images.

        Raises:
            InputError: No column refers to an image, or the choice is ambiguous.
        """
        if setting:
            return self._find_by_header("image", setting)
        matches_by_column = self._match_sampled_cells(includes_group_columns=is_strict)
        match_counts = {
            column: len(set(matches) - {()}) for column, matches in matches_by_column.items()
        }
        max_count = max(match_counts.values(), default=0)
        candidates = [column for column, count in match_counts.items() if 2 * count > max_count]
        unconfigured = [column for column in candidates if column not in configured_columns]
        candidates = unconfigured or candidates
        candidates = self._filter_by_header("image", candidates) or candidates
        if not candidates:
            raise InputError(
                f"no column of {self.table.path} refers to an image under data.path; set data.path"
                " to a directory that contains the images, or data.source.image_column to one of"
                f" {self._format_headers()}"
            )
        first_matches = matches_by_column[candidates[0]]
        if is_strict and any(matches_by_column[column] != first_matches for column in candidates):
            raise self._create_detection_error("image", candidates)
        return candidates[0]

    def find_label_columns(
        self, setting: LabelColumnSetting, used_columns: Collection[int] = ()
    ) -> list[int]:
        """Return the label column, or one column per class if the labels are one-hot.

        Args:
            setting: The value of `data.source.label_column`.
            used_columns: The columns that are known to be of another kind.

        Raises:
            InputError: There is no label column, the choice is ambiguous, or rows are multi-hot.
        """
        if setting:
            headers = setting if isinstance(setting, list) else [setting]
            return [self._find_by_header("label", header) for header in headers]

        unused_columns = self._list_columns(excluded=used_columns)
        standard_columns = self._filter_by_header("label", unused_columns)
        standard_columns = list(filter(self._get_values, standard_columns)) or standard_columns
        if len(standard_columns) == 1 or self._are_equivalent(standard_columns):
            return [min(standard_columns, key=self._is_numeric)]  # class names before class ids

        # pandas writes its row index under an empty header.
        candidates = [column for column in unused_columns if self.table.header[column]]
        # In a wider table, the one remaining column could be an attribute such as the age.
        if len(candidates) == len(used_columns) == 1:
            return candidates
        if not standard_columns and len(candidates) > 1:
            if self._are_one_hot(candidates):
                return candidates
            if all(self._get_values(column) <= {"0", "1"} for column in candidates):
                raise InputError(
                    f"the 0/1 columns of {self.table.path} do not mark exactly one class in every"
                    f" row, and {MULTI_LABEL_UNSUPPORTED}; mark one or, to train on one column, set"
                    f" data.source.label_column to one of {self._format_headers(candidates)}"
                )
        raise self._create_detection_error("label", standard_columns or candidates)

    def find_optional_columns(
        self, kind: ColumnKind, setting: ColumnSetting, used_columns: Collection[int]
    ) -> list[int]:
        """Return the split or site column, or all group columns. The list may be empty.

        Args:
            kind: `split`, `site` or `group`.
            setting: The value of `data.source.<kind>_column`.
            used_columns: The columns that are known to be of another kind.

        Raises:
            InputError: Several columns could be the split or the site.
        """
        if setting is not None:
            return [self._find_by_header(kind, setting)] if setting else []
        candidates = list(filter(self._get_values, self._list_columns(excluded=used_columns)))
        columns = self._filter_by_header(kind, candidates)
        if kind == "split":
            columns = list(filter(self._contains_split_names, candidates)) or columns
        if len(columns) > 1 and kind != "group":
            raise self._create_detection_error(kind, columns)
        return columns

    def has_group_column(self, image_column: int) -> bool:
        """Return whether a column other than `image_column` has a group column's header."""
        return bool(self._filter_by_header("group", self._list_columns(excluded=[image_column])))

    def has_label_candidate(self, image_column: int) -> bool:
        """Return whether another column has a label column's header, or few distinct values."""
        columns = self._list_columns(excluded=[image_column])
        return bool(self._filter_by_header("label", columns)) or any(
            1 < len(self._get_values(column)) <= len(self.table.rows) / 2 for column in columns
        )

    def reject_label_lists(self, setting: LabelColumnSetting) -> None:
        """Raise InputError if the configured or detected label column contains lists."""
        for header in self.table.list_headers:
            if header == setting or (not setting and is_standard_header("label", header)):
                raise InputError(
                    f"the column {header!r} of {self.table.path} contains lists of labels, and"
                    f" {MULTI_LABEL_UNSUPPORTED}; set data.source.label_column to a column with one"
                    " class for each image"
                )

    def reject_secondary_labels(self, label_column: int, used_columns: Collection[int]) -> None:
        """Raise InputError if an unused column like `label2` shares values with `label_column`."""
        for column in self._list_columns(excluded=used_columns):
            if not is_secondary_label_header(self.table.header[column]):
                continue
            if self._get_values(column) & self._get_values(label_column):
                raise InputError(
                    f"the columns {self._format_headers([label_column, column])} of"
                    f" {self.table.path} give an image several classes, and"
                    f" {MULTI_LABEL_UNSUPPORTED}; to train on one of them, name it in"
                    " data.source.label_column"
                )

    def _match_sampled_cells(
        self, *, includes_group_columns: bool
    ) -> dict[int, list[tuple[str, ...]]]:
        """Return, for each possible image column, the image paths that each sampled cell matches.

        Any counter would match the files `0.png`, `1.png` and so on. So a numeric column needs an
        image column's header or, with `includes_group_columns`, a group column's.
        """
        rows = self.table.rows[:: max(1, len(self.table.rows) // _SAMPLE_ROW_COUNT)]
        matches_by_column = {}
        for column, header in enumerate(self.table.header):
            is_numeric = self.table.has_header and all(row[column].isdecimal() for row in rows)
            is_id = is_standard_header("image", header) or (
                includes_group_columns and is_standard_header("group", header)
            )
            if is_id or not is_numeric:
                matches_by_column[column] = [
                    tuple(self.file_index.find_paths(row[column])) for row in rows
                ]
        return matches_by_column

    def _list_columns(self, excluded: Collection[int]) -> list[int]:
        return [column for column in range(len(self.table.header)) if column not in excluded]

    def _filter_by_header(self, kind: ColumnKind, columns: Sequence[int]) -> list[int]:
        return [column for column in columns if is_standard_header(kind, self.table.header[column])]

    def _get_values(self, column: int) -> set[str]:
        """Return the distinct non-empty cells of `column`."""
        return {row[column] for row in self.table.rows} - {""}

    def _is_numeric(self, column: int) -> bool:
        return all(value.isdecimal() for value in self._get_values(column))

    def _contains_split_names(self, column: int) -> bool:
        is_split = [bool(parse_split_name(row[column])) for row in self.table.rows if row[column]]
        if self.reader_version < 3:
            return all(is_split)
        # A misspelt cell must be rejected with its row number, and must not disable the splits.
        return 2 * sum(is_split) > len(is_split)

    def _are_equivalent(self, columns: Sequence[int]) -> bool:
        """Return whether several `columns` map one to one, like `label` and `label_name`."""
        if len(columns) < 2:
            return False
        combinations = {tuple(row[column] for column in columns) for row in self.table.rows}
        return all(len(combinations) == len(self._get_values(column)) for column in columns)

    def _are_one_hot(self, columns: Sequence[int]) -> bool:
        one_hot = ["0"] * (len(columns) - 1) + ["1"]
        return all(sorted(row[column] for column in columns) == one_hot for row in self.table.rows)

    def _find_by_header(self, kind: ColumnKind, name: str | int) -> int:
        """Return the column called `name`, exactly or else ignoring case and punctuation."""
        for normalize in (str, normalize_words):
            columns = [
                column
                for column, header in enumerate(self.table.header)
                if normalize(header) == normalize(str(name))
            ]
            if len(columns) == 1:
                return columns[0]
        problem = "several columns" if columns else "no column"
        raise InputError(
            f"{self.table.path} has {problem} {name!r}; set data.source.{kind}_column to one of"
            f" {self._format_headers()}"
        )

    def _create_detection_error(self, kind: ColumnKind, candidates: Sequence[int]) -> InputError:
        if not candidates:
            return InputError(
                f"{self.table.path} has no {kind} column, only {self._format_headers()}"
            )
        return InputError(
            f"the {kind} column of {self.table.path} is ambiguous; set data.source.{kind}_column to"
            f" one of {self._format_headers(candidates)}"
        )

    def _format_headers(self, columns: Collection[int] | None = None) -> str:
        """Return the shell-quoted headers of `columns`, or of all columns, for an error message."""
        headers = [
            header
            for column, header in enumerate(self.table.header)
            if header and (columns is None or column in columns)
        ]
        return ", ".join(map(shlex.quote, headers[:_MAX_LISTED_HEADER_COUNT]))
