"""The reader of `data=hub` and the CIFAR configs: a dataset in a Hugging Face format.

The library `datasets` is slow to import, so everything that needs it is in `huggingface_dataset`.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fl_crypt.data.images.discovery import walk_files
from fl_crypt.data.index import DatasetIndex
from fl_crypt.data.readers.arrays import find_array_dataset
from fl_crypt.data.readers.directory import ClassFolders
from fl_crypt.data.readers.directory_tree import DirectoryTree
from fl_crypt.data.readers.validation import reject_zero_as_placeholder
from fl_crypt.data.source import IndexedSource
from fl_crypt.system.errors import InputError

_HUGGINGFACE_FILE_SUFFIXES = (".parquet", ".arrow", ".tar", "metadata.csv", "metadata.jsonl")


@dataclass(frozen=True, kw_only=True)
class HuggingFace(IndexedSource):
    """Reads a dataset from the Hugging Face Hub, or from a local copy at `data.path`.

    A local copy may also be a CIFAR or MedMNIST download, or class directories.

    Attributes:
        repository: The dataset's name on the Hub.
        image_column: The name of the image column, or None to detect it.
        label_column: The name of the label column, or None to detect it.
        subset: The dataset's configuration name.
        group_column: The name of the column of patient ids, or None to detect it.
        group_by: `none` disables grouping by patient.
        ids_per_split: Whether patient ids are unique only within a split.
    """

    repository: str | None
    image_column: str | None
    label_column: str | None
    subset: str | None = None
    group_column: str | None = None
    group_by: Literal["auto", "none"] = "auto"
    ids_per_split: bool = False

    def build_index(self, path: Path | None, scratch_directory: Path) -> DatasetIndex:
        if path is None:
            return self._build_dataset_index(None, [], scratch_directory)
        array_index = find_array_dataset(path, self.label_column, scratch_directory)
        if array_index is not None:
            return array_index
        if path.is_file():
            raise InputError(
                f"data.path {path} is not a directory; set it to the directory that contains the"
                " file"
            )
        # Reader version 1 passes every directory to `datasets`.
        image_paths = DirectoryTree(path, (), self.rules).image_paths if self.rules > 1 else []
        if image_paths and not has_huggingface_files(path):
            return self._build_directory_index(path, scratch_directory)
        return self._build_dataset_index(path, image_paths, scratch_directory)

    def _build_dataset_index(
        self, path: Path | None, image_paths: list[str], scratch_directory: Path
    ) -> DatasetIndex:
        """Load the dataset with `datasets`, and count the `image_paths` that it does not use."""
        from fl_crypt.data.readers import huggingface_dataset

        if path is not None:
            splits = huggingface_dataset.load_local_splits(path, self.subset, scratch_directory)
        elif self.repository:
            splits = huggingface_dataset.download_splits(
                self.repository, self.subset, scratch_directory
            )
        else:
            raise InputError("data=hub needs data.source.repository, or data.path for a local copy")

        origin = path or self.repository
        if self.needs_train and "train" not in huggingface_dataset.select_known_splits(splits):
            raise InputError(f"{origin} has no train split, only {', '.join(splits)}")
        dataset = huggingface_dataset.HuggingFaceDataset(
            splits,
            origin,
            image_column=self.image_column,
            label_column=self.label_column,
            group_column=self.group_column,
            reader_version=self.rules,
        )
        index = dataset.build_index(
            is_grouped=self.rules > 1 and self.group_by == "auto", ids_per_split=self.ids_per_split
        )
        if self.rules >= 3 and self.needs_train:
            if not self.trust_names:
                dataset.reject_multi_labels()
            reject_zero_as_placeholder(index.samples, origin)
        if image_paths:
            real_paths = {str(Path(image_path).resolve()) for image_path in image_paths}
            unused_paths = real_paths - dataset.get_referenced_paths()
            index.skipped_counts["images that no row names, left out"] = len(unused_paths)
        return index

    def _build_directory_index(self, path: Path, scratch_directory: Path) -> DatasetIndex:
        """Read class directories directly: `datasets` silently drops formats it does not know."""
        reader = ClassFolders(
            rules=self.rules,
            sites=None,
            evaluate=self.evaluate,
            group_by=self.group_by,
            ids_per_split=self.ids_per_split,
            trust_names=self.trust_names,
            keyed_split=self.keyed_split,
            one_site=self.one_site,
            needs_train=self.needs_train,
        )
        try:
            index = reader.build_index(path, scratch_directory)
        except InputError as error:
            raise InputError(
                f"read this directory with data=folder, not data=hub: {error}"
            ) from None
        return replace(index, keeps_small_images=True)


def has_huggingface_files(path: Path) -> bool:
    """Return whether the directory `path` contains data or metadata files of `datasets`."""
    return any(entry.name.endswith(_HUGGINGFACE_FILE_SUFFIXES) for entry in walk_files(path))
