"""The reader of `data=table`: a table of images and labels, and optional splits, sites, groups."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fl_crypt.data.index import DatasetIndex, Sample
from fl_crypt.data.multi_label import MULTI_LABEL_UNSUPPORTED, reject_multi_labels
from fl_crypt.data.readers import legacy, validation
from fl_crypt.data.readers.column_detection import (
    ColumnDetector,
    ColumnSetting,
    LabelColumnSetting,
)
from fl_crypt.data.readers.directory_tree import DirectoryTree, FileIndex
from fl_crypt.data.readers.group_keys import GroupKey, GroupKeyBuilder, get_patient_ids, sort_keys
from fl_crypt.data.readers.name_patterns import (
    ColumnKind,
    find_split_name,
    is_patient_name,
    normalize_unicode,
)
from fl_crypt.data.readers.table_file import TableFile, read_table
from fl_crypt.data.readers.table_rows import (
    MISSING_PATIENT_NOTE,
    ColumnMapping,
    TableRow,
    describe_unlabelled_rows,
    read_rows,
    validate_samples,
)
from fl_crypt.data.source import IndexedSource
from fl_crypt.system.errors import InputError

_MAX_LISTED_TABLE_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class LabelTable(IndexedSource):
    """Reads the images under a directory, labelled by a CSV, TSV, Parquet or spreadsheet table.

    Each `*_column` attribute is a header, or None to detect the column. False disables a split,
    site or group column.

    Attributes:
        table: The table's path, or one path per split, relative to the image directory. None
            detects the tables.
        label_column: May also be a list of one-hot columns, one per class.
        group_by: The evidence by which images are grouped by patient.
        ids_per_split: Whether patient ids are unique only within a split.
        sites: Whether the site column is used.
        ignore: Glob patterns of files and directories to exclude.
    """

    table: str | list[str] | None = None
    image_column: ColumnSetting = None
    label_column: LabelColumnSetting = None
    split_column: ColumnSetting = None
    site_column: ColumnSetting = None
    group_column: ColumnSetting = None
    group_by: Literal["auto", "column", "file_name", "patient_id", "none"] = "auto"
    ids_per_split: bool = False
    sites: bool | None = False
    ignore: tuple[str, ...] = ()

    def build_index(self, path: Path | None, scratch_directory: Path) -> DatasetIndex:
        if path is None:
            raise InputError(
                "data=table needs data.path: the table, or the directory that contains it"
            )
        # Tables were added in reader version 2.
        tree = DirectoryTree(_get_image_directory(path), self.ignore, max(self.rules, 2))
        file_index = FileIndex(tree)
        tables = self._read_tables(path, tree, file_index)
        origin = tables[0].path

        skipped_counts: Counter[str] = Counter()
        rows_by_path = self._read_rows_by_path(tables, file_index, skipped_counts)
        # The order of the files, so that sorting the table does not change the split.
        samples = [
            rows_by_path[image_path][0].sample
            for image_path in tree.image_paths
            if image_path in rows_by_path
        ]
        self._assign_groups(rows_by_path, tree, skipped_counts)
        if self.needs_train:
            self._validate_training_samples(samples, origin)

        unlabelled_count = len(tree.image_paths) - len(samples)
        skipped_counts["images that no labelled row names, left out"] = unlabelled_count
        return DatasetIndex(origin, samples, skipped_counts=skipped_counts + tree.skipped_counts)

    def get_watched_paths(self, path: Path) -> list[Path]:
        return [_get_image_directory(path), *self._get_configured_table_paths(path)]

    def get_site_names(self, path: Path) -> set[str]:
        return {sample.site for sample in self.build_index(path, Path()).samples}

    def _get_configured_table_paths(self, path: Path) -> list[Path]:
        """Return the tables that `data.source.table` or `data.path` names. There may be none."""
        names = [self.table] if isinstance(self.table, str) else self.table or []
        if not names:
            return [path] if path.is_file() else []
        table_paths = [_get_image_directory(path) / Path(name).expanduser() for name in names]
        for table_path in table_paths:
            if not table_path.is_file():
                raise InputError(
                    f"the table {table_path} does not exist; set data.source.table to an absolute"
                    " path, or to one relative to data.path"
                )
        return table_paths

    def _read_tables(
        self, path: Path, tree: DirectoryTree, file_index: FileIndex
    ) -> list[TableFile]:
        if not tree.image_paths:
            raise InputError(
                f"{tree.path} contains no images; set data.path to their directory, and"
                " data.source.table to the table"
            )
        table_paths = self._get_configured_table_paths(path)
        if table_paths:
            return [read_table(table_path, file_index.has_match) for table_path in table_paths]

        tables = self._detect_tables(tree, file_index)
        split_names = [find_split_name(table.path.stem) for table in tables]
        if len(tables) > 1 and (None in split_names or len(set(split_names)) < len(tables)):
            names = [tree.get_relative_path(table.path) for table in tables]
            raise InputError(
                "several tables refer to images; set data.source.table to one of"
                f" {', '.join(names[:_MAX_LISTED_TABLE_COUNT])}"
            )
        return tables

    def _detect_tables(self, tree: DirectoryTree, file_index: FileIndex) -> list[TableFile]:
        """Return the tables in `tree` that refer to its images. There is at least one."""
        tables = []
        failures = []
        for table_path in tree.find_candidate_tables():
            try:
                table = read_table(table_path, file_index.has_match)
                detector = ColumnDetector(table, file_index)
                detector.find_image_column(self.image_column, is_strict=False)
            except InputError as error:
                failures.append((_is_text_file(table_path), str(error)))
                continue
            if "submission" not in table_path.name.lower():  # Kaggle's has placeholder labels
                tables.append(table)

        if not tables and failures:
            _, message = min(failures)  # a .txt file is the least likely to be the table
            raise InputError(message)
        if not tables:
            raise InputError(
                f"{tree.path} contains no table; set data.source.table to a CSV, Parquet or Excel"
                " file"
            )

        # An unusable table of a split is included, so that it raises an error and is not skipped.
        omitted_paths = {
            table_path
            for table_path in tree.table_paths
            if find_split_name(table_path.stem) and not _is_text_file(table_path)
        } - {table.path for table in tables}
        if omitted_paths:
            tables.append(read_table(min(omitted_paths), file_index.has_match))
        return tables

    def _read_rows_by_path(
        self, tables: list[TableFile], file_index: FileIndex, skipped_counts: Counter[str]
    ) -> dict[str, list[TableRow]]:
        """Return the rows that refer to each image. They agree on its label, split and site."""
        rows_by_path: dict[str, list[TableRow]] = defaultdict(list)
        for table in tables:
            split_name = find_split_name(table.path.stem) if len(tables) > 1 else None
            detector = ColumnDetector(table, file_index, self.rules)
            mapping = self._map_columns(detector, split_name or "train")
            if mapping is None:
                assert split_name is not None
                skipped_counts[describe_unlabelled_rows(split_name)] += len(table.rows)
                continue
            for row in read_rows(table, mapping, file_index, skipped_counts, self.rules):
                rows = rows_by_path[str(row.sample.image)]
                if rows:
                    _reject_conflicting_rows(rows[0], row)
                    skipped_counts["rows that repeat another"] += 1
                rows.append(row)
        return rows_by_path

    def _map_columns(self, detector: ColumnDetector, split_name: str) -> ColumnMapping | None:
        """Return a table's columns, or None for a validation or test table without labels."""
        optional_settings: dict[ColumnKind, ColumnSetting] = {
            "split": self.split_column,
            "site": self.site_column,
            "group": self.group_column,
        }
        configured_columns: set[int] = set()
        if self.rules >= 3:
            detector.reject_label_lists(self.label_column)
            configured_columns = detector.find_configured_columns(
                {"label": self.label_column, **optional_settings}
            )
        image_column = detector.find_image_column(
            self.image_column, configured_columns=configured_columns
        )
        label_columns = detector.find_label_columns(self.label_column) if self.label_column else []

        used_columns = {image_column, *label_columns, *configured_columns}
        columns_by_kind = {}
        for kind, setting in optional_settings.items():
            columns_by_kind[kind] = detector.find_optional_columns(kind, setting, used_columns)
            used_columns.update(columns_by_kind[kind])

        has_unused_columns = len(used_columns) < len(detector.table.header)
        if split_name != "train" and not label_columns and not has_unused_columns:
            return None
        if self.sites and not columns_by_kind["site"]:
            raise InputError(
                f"{detector.table.path} has no site column; set data.source.site_column"
            )
        if not label_columns:
            label_columns = detector.find_label_columns(None, used_columns)
            if self.rules >= 3:
                detector.reject_secondary_labels(label_columns[0], {*used_columns, *label_columns})
        return ColumnMapping(
            image_column=image_column,
            label_columns=label_columns,
            split_column=next(iter(columns_by_kind["split"]), None),
            site_column=columns_by_kind["site"][0] if self.sites else None,
            group_columns=columns_by_kind["group"] if self.group_by in ("auto", "column") else [],
            default_split_name=split_name,
        )

    def _assign_groups(
        self,
        rows_by_path: dict[str, list[TableRow]],
        tree: DirectoryTree,
        skipped_counts: Counter[str],
    ) -> None:
        """Set `groups` and `patient_ids` on the sample of each image's first row."""
        legacy_groups = None
        if self.rules < 3:
            legacy_groups = legacy.build_version_2_table_groups(
                tree, rows_by_path, self.group_by, skipped_counts
            )
        for path, rows in rows_by_path.items():
            sample = rows[0].sample
            keys = self._build_group_keys(path, rows, tree)
            sample.patient_ids = get_patient_ids(keys)
            if legacy_groups is not None:
                sample.groups = legacy_groups[path]
            elif keys:
                sample.groups = keys
            elif rows[0].group_cells:
                skipped_counts[MISSING_PATIENT_NOTE] += 1

    def _build_group_keys(
        self, path: str, rows: list[TableRow], tree: DirectoryTree
    ) -> tuple[GroupKey, ...]:
        sample = rows[0].sample
        builder = GroupKeyBuilder(self.group_by, sample.site, sample.split_name, self.ids_per_split)
        keys = []
        for row in rows:
            cells = dict(row.group_cells)
            keys += builder.build_column_keys(cells, is_declared=bool(self.group_column))
        relative_path = normalize_unicode(tree.get_relative_path(path))
        *directories, file_name = relative_path.split(os.sep)  # noqa: PTH206
        patient_directory = next(filter(is_patient_name, directories), None)
        keys += builder.build_path_keys(directories, file_name, patient_directory)
        if path in tree.dicom_paths:
            keys += builder.build_dicom_keys(path)
        return sort_keys(keys)

    def _validate_training_samples(self, samples: list[Sample], table_path: Path) -> None:
        if self.rules >= 3 and not self.trust_names:
            labels = {sample.label for sample in samples}
            reject_multi_labels(labels, table_path, are_declared=False)
        validate_samples(samples, table_path, self.rules)
        if self.rules >= 3:
            validation.reject_zero_as_placeholder(samples, table_path)
            validation.reject_unevaluable_sites(samples)


def _get_image_directory(path: Path) -> Path:
    return path.parent if path.is_file() else path


def _is_text_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def _reject_conflicting_rows(first_row: TableRow, second_row: TableRow) -> None:
    """Raise InputError if two rows of one image differ in label, split or site."""
    first = first_row.sample
    second = second_row.sample
    for field_name, first_value, second_value in (
        ("label", first.label, second.label),
        ("split", first.split_name, second.split_name),
        ("site", first.site, second.site),
    ):
        if first_value != second_value:
            reason = f", and {MULTI_LABEL_UNSUPPORTED}" if field_name == "label" else ""
            raise InputError(
                f"{first_row.location} and {second_row.location} give one image two {field_name}s,"
                f" {first_value!r} and {second_value!r}{reason}; remove one of the rows"
            )
