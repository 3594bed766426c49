"""Loading of a dataset with the library `datasets`, and detection of its columns and splits."""

import glob
import hashlib
import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import pyarrow.compute
from datasets.load import CachedDatasetModuleFactory

from fl_crypt.data.dataset import sort_class_names
from fl_crypt.data.images.decode import ImageSource
from fl_crypt.data.images.discovery import list_visible_entries, walk_files
from fl_crypt.data.images.legacy import ReaderVersion
from fl_crypt.data.index import DatasetIndex, EmbeddedImage, Sample
from fl_crypt.data.multi_label import MULTI_LABEL_UNSUPPORTED, reject_multi_labels
from fl_crypt.data.readers import legacy
from fl_crypt.data.readers.group_keys import GroupKeyBuilder, get_patient_ids, sort_keys
from fl_crypt.data.readers.name_patterns import ColumnKind, is_standard_header
from fl_crypt.data.splits import SPLIT_NAME_BY_ALIAS
from fl_crypt.system.errors import InputError, describe_error

HuggingFaceSplits = Mapping[str, datasets.Dataset]

_MISSING_LABELS = {-1, None}


def load_local_splits(path: Path, subset: str | None, scratch_directory: Path) -> HuggingFaceSplits:
    """Load a dataset that `datasets.load_dataset` reads, or that `save_to_disk` wrote.

    Args:
        path: The dataset's directory.
        subset: The dataset's configuration name.
        scratch_directory: A private, temporary replacement for the library's cache, which would
            keep a copy of the images that other users can read.

    Raises:
        InputError: The library cannot read `path`.
    """
    try:
        directory = path
        if glob.has_magic(str(path)):  # the library would expand brackets as a glob pattern
            directory = scratch_directory / "set"
            _link_files(path, directory)
        return _load_saved_splits(directory) or datasets.load_dataset(
            str(directory), subset, cache_dir=str(scratch_directory)
        )
    except Exception as error:
        raise InputError(f"cannot read data.path={path}: {describe_error(error)}") from error


def download_splits(
    repository: str, subset: str | None, scratch_directory: Path
) -> HuggingFaceSplits:
    """Download a dataset from the Hub, or else load it from either of Hugging Face's caches.

    Args:
        repository: The dataset's name on the Hub.
        subset: The dataset's configuration name.
        scratch_directory: A temporary replacement for the library's cache.

    Raises:
        InputError: The download failed, and the dataset is in neither cache.
    """
    try:
        return datasets.load_dataset(repository, subset, cache_dir=str(scratch_directory))
    except Exception as error:
        with suppress(Exception):
            CachedDatasetModuleFactory(repository).get_module()  # raises unless it is cached
            return datasets.load_dataset(repository, subset)
        with suppress(Exception):
            snapshot_path = huggingface_hub.snapshot_download(
                repository, repo_type="dataset", local_files_only=True
            )
            return load_local_splits(Path(snapshot_path), subset, scratch_directory)
        raise InputError(
            f"could not download {repository}; set data.path to a local copy"
            f" ({describe_error(error)})"
        ) from error


def select_known_splits(splits: HuggingFaceSplits) -> HuggingFaceSplits:
    """Return the non-empty splits whose names are aliases of `train`, `val` or `test`, by those."""
    return {
        SPLIT_NAME_BY_ALIAS[name]: split
        for name, split in splits.items()
        if name in SPLIT_NAME_BY_ALIAS and len(split)
    }


class HuggingFaceDataset:
    """The labelled splits of a loaded dataset.

    Args:
        splits: The result of `load_local_splits` or `download_splits`.
        origin: The dataset's name in error messages.
        image_column: The name of the image column, or None to detect it.
        label_column: The name of the label column, or None to detect it.
        group_column: The name of the column of patient ids, or None to detect it.
        reader_version: The value of `data.source.rules`.

    Raises:
        InputError: A column is missing or has the wrong type, or no split has labels.
    """

    def __init__(
        self,
        splits: HuggingFaceSplits,
        origin: object,
        *,
        image_column: str | None,
        label_column: str | None,
        group_column: str | None,
        reader_version: ReaderVersion,
    ) -> None:
        self._all_splits = splits
        self._origin = origin
        self._group_column = group_column
        self._reader_version = reader_version
        self._splits = select_known_splits(splits)
        if not self._splits:
            raise InputError(f"{origin} has no train, val or test split, only {', '.join(splits)}")
        first_split = next(iter(self._splits.values()))
        self._features = self._splits.get("train", first_split).features

        self._image_column = image_column or self._detect_column("image", datasets.Image)
        self._validate_column("image", self._image_column)
        if reader_version >= 3:
            self._reject_label_lists(label_column)
        self._label_column = label_column or self._detect_column("label", datasets.ClassLabel)
        self._validate_column("label", self._label_column)
        self._declares_classes = hasattr(self._features[self._label_column], "names")
        self._labels_by_split = self._read_labels()

    def build_index(self, *, is_grouped: bool, ids_per_split: bool) -> DatasetIndex:
        """Return the index of the labelled images.

        Args:
            is_grouped: Whether images with the same value in a group column form a group.
            ids_per_split: Whether those values are unique only within a split.
        """
        group_columns = self._find_group_columns()
        samples: list[Sample] = []
        for split_name in self._labels_by_split:
            samples += self._build_samples(
                split_name, group_columns if is_grouped else [], ids_per_split=ids_per_split
            )
        unused_count = sum(map(len, self._all_splits.values())) - len(samples)
        return DatasetIndex(
            self._origin,
            samples,
            self._get_class_names(),
            Counter({"images in unlabelled or unknown splits, left out": unused_count}),
            keeps_small_images=True,
            declares_classes=self._declares_classes,
        )

    def reject_multi_labels(self) -> None:
        """Raise InputError if a class name, or a repeated row, gives an image several classes."""
        class_names = list(self._get_class_names().values())
        reject_multi_labels(class_names, self._origin, are_declared=self._declares_classes)
        if isinstance(self._features[self._image_column], datasets.Image):
            for split_name in self._labels_by_split:
                self._reject_repeated_images(split_name)

    def get_referenced_paths(self) -> set[str]:
        """Return the real paths of the image files that the rows of any split refer to."""
        return {
            str(Path(path).resolve())
            for split in self._all_splits.values()
            for path in _read_image_paths(split.data.column(self._image_column))
            if path
        }

    def _detect_column(self, kind: ColumnKind, feature_type: type) -> str:
        """Return the only column of `feature_type`, or else the conventional name, `kind`."""
        names = [
            name for name, feature in self._features.items() if isinstance(feature, feature_type)
        ]
        if self._reader_version >= 3:
            names = [name for name in names if name != self._group_column]
        return names[0] if len(names) == 1 else kind

    def _validate_column(self, kind: ColumnKind, name: str) -> None:
        if name not in self._features:
            raise InputError(
                f"{self._origin} has no column {name!r}, only {', '.join(self._features)};"
                f" set data.source.{kind}_column"
            )

    def _find_group_columns(self) -> list[str]:
        if self._group_column:
            self._validate_column("group", self._group_column)
            return [self._group_column]
        excluded_names = [self._label_column]
        if self._reader_version >= 3:
            excluded_names.append(self._image_column)
        return [
            name
            for name in self._features
            if is_standard_header("group", name) and name not in excluded_names
        ]

    def _read_labels(self) -> dict[str, list[Any]]:
        """Return the labels by split, without the evaluation splits that withhold theirs."""
        dtype = getattr(self._features[self._label_column], "dtype", "")
        if not any(type_name in dtype for type_name in ("int", "string", "bool")):
            raise InputError(
                f"the column {self._label_column!r} of {self._origin} contains no class labels; set"
                " data.source.label_column to a column of integers or strings"
            )
        labels_by_split = {}
        for split_name, split in self._splits.items():
            if self._label_column not in split.column_names:
                continue
            labels = split.data.column(self._label_column).to_pylist()
            if split_name == "train" or set(labels) - _MISSING_LABELS:
                labels_by_split[split_name] = labels
        if not labels_by_split:
            raise InputError(f"no split of {self._origin} has labels")
        return labels_by_split

    def _get_class_names(self) -> dict[Any, str]:
        """Return the class name of each label, in the order of the class indices."""
        feature, *other_features = (
            self._splits[split_name].features[self._label_column]
            for split_name in self._labels_by_split
        )
        if any(other_feature != feature for other_feature in other_features):
            raise InputError(f"the splits of {self._origin} declare different classes")

        if hasattr(feature, "names"):
            class_names: dict[Any, str] = dict(enumerate(feature.names))
        else:
            values = set().union(*self._labels_by_split.values()) - _MISSING_LABELS
            sorted_values = (
                sort_class_names(values) if "string" in feature.dtype else sorted(values)
            )
            class_names = {value: str(value) for value in sorted_values}
        for split_name, labels in self._labels_by_split.items():
            if not class_names.keys() >= set(labels):
                raise InputError(f"the {split_name} split has images without a valid label")
        return class_names

    def _build_samples(
        self, split_name: str, group_columns: list[str], *, ids_per_split: bool
    ) -> Iterator[Sample]:
        arrow_table = self._splits[split_name].data
        fetch_image = partial(_fetch_image, arrow_table.column(self._image_column), split_name)
        group_values = {name: arrow_table.column(name).to_pylist() for name in group_columns}
        builder = GroupKeyBuilder("column", "", split_name, ids_per_split)
        for row_index, label in enumerate(self._labels_by_split[split_name]):
            ids_by_column = {name: values[row_index] for name, values in group_values.items()}
            cells = {name: _format_id(value) for name, value in ids_by_column.items()}
            keys = sort_keys(builder.build_column_keys(cells, is_declared=bool(self._group_column)))
            sample = Sample(
                image=EmbeddedImage(fetch_image, row_index, split_name),
                label=label,
                split_name=split_name,
                groups=keys,
                patient_ids=get_patient_ids(keys),
            )
            if self._reader_version < 3:
                sample.groups = legacy.build_version_2_huggingface_groups(ids_by_column)
            yield sample

    def _reject_label_lists(self, label_column: str | None) -> None:
        """Raise InputError if `label_column`, or a column that could be it, contains lists."""
        has_class_label = isinstance(self._features.get("label"), datasets.ClassLabel)
        for name, feature in self._features.items():
            element = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
            if element is None:
                continue
            if label_column:
                is_label = name == label_column
            else:
                is_label = not has_class_label and (
                    is_standard_header("label", name) or isinstance(element, datasets.ClassLabel)
                )
            if is_label:
                raise InputError(
                    f"the column {name!r} of {self._origin} contains lists of labels, and"
                    f" {MULTI_LABEL_UNSUPPORTED}; set data.source.label_column to a column with one"
                    " class for each image"
                )

    def _reject_repeated_images(self, split_name: str) -> None:
        """Raise InputError if two rows of a split give one image file different labels."""
        column = self._splits[split_name].data.column(self._image_column)
        labels = self._labels_by_split[split_name]
        indices_by_path = defaultdict(list)
        for row_index, path in enumerate(_read_image_paths(column)):
            if path:
                indices_by_path[path].append(row_index)

        for row_indices in indices_by_path.values():
            if len(row_indices) == 1:
                continue
            # Embedded files keep only their base names, which different images may share.
            first_index_by_digest: dict[bytes, int] = {}
            for row_index in row_indices:
                digest = hashlib.sha256(column[row_index]["bytes"].as_py() or b"").digest()
                first_index = first_index_by_digest.setdefault(digest, row_index)
                if labels[first_index] != labels[row_index]:
                    raise InputError(
                        f"{split_name} rows {first_index} and {row_index} of {self._origin} give"
                        f" one image two labels, and {MULTI_LABEL_UNSUPPORTED}; remove one of the"
                        " rows, or set data.source.trust_names=true to read them as two images"
                    )


def _link_files(source_directory: Path, link_directory: Path) -> None:
    """Mirror the files under `source_directory` as symbolic links under `link_directory`."""
    for entry in walk_files(source_directory):
        link_path = link_directory / Path(entry.path).relative_to(source_directory)
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.symlink_to(entry.path)


def _load_saved_splits(path: Path) -> HuggingFaceSplits | None:
    """Return the splits that `save_to_disk` wrote at `path`, or None if it wrote none there."""
    if (path / "dataset_dict.json").exists():
        return dict(datasets.load_from_disk(str(path)))
    if _is_saved_split(path):
        return {"train": datasets.load_from_disk(str(path))}
    directories = [Path(entry.path) for entry in list_visible_entries(path) if entry.is_dir()]
    if directories and all(map(_is_saved_split, directories)):
        return {
            directory.name: datasets.load_from_disk(str(directory)) for directory in directories
        }
    return None


def _is_saved_split(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def _read_image_paths(column: pyarrow.ChunkedArray) -> list[str | None]:
    return pyarrow.compute.struct_field(column, "path").to_pylist()


def _fetch_image(column: pyarrow.ChunkedArray, split_name: str, row_index: int) -> ImageSource:
    cell = column[row_index].as_py()
    if not isinstance(cell, dict) or not (cell.get("bytes") or cell.get("path")):
        raise InputError(f"{split_name} image {row_index} is missing")
    return io.BytesIO(cell["bytes"]) if cell.get("bytes") else Path(cell["path"])


def _format_id(value: object) -> str:
    """Return an id as text. A column with missing values stores its integers as floats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
