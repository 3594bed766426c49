"""The reader of `data=folder`: one directory per class, optionally within splits and sites."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fl_crypt.data.index import DatasetIndex, Sample, format_counts
from fl_crypt.data.multi_label import reject_multi_labels
from fl_crypt.data.readers import legacy, validation
from fl_crypt.data.readers.arrays import find_array_dataset
from fl_crypt.data.readers.directory_tree import DirectoryTree
from fl_crypt.data.readers.group_keys import GroupKeyBuilder, get_patient_ids, sort_keys
from fl_crypt.data.readers.layout_detection import (
    ClassDirectory,
    LayoutDetector,
    has_single_subdirectories,
)
from fl_crypt.data.readers.name_patterns import is_wrapper_name, normalize_unicode
from fl_crypt.data.source import IndexedSource
from fl_crypt.system.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ClassFolders(IndexedSource):
    """Reads images that are labelled by their directory, or a MedMNIST or CIFAR download.

    Attributes:
        sites: Whether the tree has site directories. None means that it has none, unless the layout
            is ambiguous, which is then rejected.
        group_by: The evidence by which images are grouped by patient.
        ids_per_split: Whether patient ids are unique only within a split.
        ignore: Glob patterns of files and directories to exclude.
    """

    sites: bool | None = False
    group_by: Literal["auto", "subfolder", "top_folder", "file_name", "patient_id", "none"] = "auto"
    ids_per_split: bool = False
    ignore: tuple[str, ...] = ()

    def build_index(self, path: Path | None, scratch_directory: Path) -> DatasetIndex:
        if path is None:
            raise InputError("data=folder needs data.path")
        tree = DirectoryTree(path, self.ignore, self.rules)
        if path.is_file() or not tree.image_paths:
            array_index = find_array_dataset(path, None, scratch_directory)
            if array_index is None:
                raise InputError(_describe_missing_images(tree))
            return array_index
        if self.rules == 1:
            return DatasetIndex(path, self._build_version_1_samples(tree))

        validation.reject_unused_table(tree)
        if not self.trust_names:
            validation.reject_masks(tree)
        class_directories = self._detect_class_directories(tree, needs_train=self.needs_train)
        if not self.trust_names:
            validation.reject_implausible_classes(tree, class_directories)
            if self.sites is not False:
                validation.reject_nested_classes(class_directories, has_sites=bool(self.sites))
        tree.skipped_counts["tables and text files, not used"] += len(tree.table_paths)

        samples = self._build_samples(tree, class_directories)
        if self.rules == 2:
            groups = legacy.build_version_2_directory_groups(tree, class_directories, self.group_by)
            for sample in samples:
                sample.groups = groups[str(sample.image)]
        elif self.needs_train:
            self._validate_training_samples(path, class_directories, samples)
        return DatasetIndex(path, samples, skipped_counts=tree.skipped_counts)

    def get_site_names(self, path: Path) -> set[str]:
        if not path.is_dir():
            raise InputError(
                f"partition=site needs data.path to be a directory of sites, not {path}"
            )
        tree = DirectoryTree(path, self.ignore, self.rules)
        class_directories = self._detect_class_directories(tree, needs_train=True)
        return {directory.site for directory in class_directories}

    def _detect_class_directories(
        self, tree: DirectoryTree, *, needs_train: bool
    ) -> list[ClassDirectory]:
        detector = LayoutDetector(
            tree, self.evaluate, needs_train, has_top_level_patients=self.group_by == "top_folder"
        )
        if not self.sites:
            return detector.detect_single_site(has_all_classes=not self.one_site)
        try:
            return detector.detect_sites()
        except InputError as error:
            raise InputError(f"each site needs a directory of classes: {error}") from None

    def _build_samples(
        self, tree: DirectoryTree, class_directories: list[ClassDirectory]
    ) -> list[Sample]:
        # Under DP-SGD (`keyed_split`), an image's group must not depend on other directories.
        is_wrapped = (
            self.group_by == "auto"
            and not self.keyed_split
            and has_single_subdirectories(class_directories)
        )
        return [
            self._build_sample(tree, directory, path, is_wrapped=is_wrapped)
            for directory in class_directories
            for path in directory.node.walk_images()
        ]

    def _build_version_1_samples(self, tree: DirectoryTree) -> list[Sample]:
        detector = LayoutDetector(tree, self.evaluate, self.needs_train)
        samples = []
        for directory, path in legacy.walk_version_1_images(detector, has_sites=bool(self.sites)):
            sample = self._build_sample(tree, directory, path, is_wrapped=False)
            sample.groups = ()  # version 1 does not group images
            samples.append(sample)
        return samples

    def _build_sample(
        self, tree: DirectoryTree, directory: ClassDirectory, path: str, *, is_wrapped: bool
    ) -> Sample:
        """Return the sample of the image at `path`, which is inside `directory`.

        If `is_wrapped`, the outermost subdirectory forms a group only if it names a patient.
        """
        relative_path = normalize_unicode(path.removeprefix(f"{directory.node.path}{os.sep}"))
        *subdirectories, file_name = relative_path.split(os.sep)  # noqa: PTH206
        candidates = subdirectories[1:] if is_wrapped else subdirectories
        group_directory = directory.patient or next(
            (name for name in candidates if not is_wrapper_name(name, directory.label)), None
        )

        builder = GroupKeyBuilder(
            self.group_by, directory.site, directory.split_name, self.ids_per_split
        )
        keys = builder.build_path_keys(subdirectories, file_name, group_directory)
        if path in tree.dicom_paths:
            keys += builder.build_dicom_keys(path)
        sorted_keys = sort_keys(keys)
        return Sample(
            image=path,
            label=directory.label,
            split_name=directory.split_name,
            site=directory.site,
            groups=sorted_keys,
            patient_ids=get_patient_ids(sorted_keys),
        )

    def _validate_training_samples(
        self, path: Path, class_directories: list[ClassDirectory], samples: list[Sample]
    ) -> None:
        if not self.trust_names:
            labels = {directory.label for directory in class_directories}
            reject_multi_labels(labels, path, are_declared=True)
        if self.group_by == "auto" and self.keyed_split:
            validation.reject_ambiguous_wrappers(class_directories, samples)
        validation.reject_unevaluable_sites(samples)


def _describe_missing_images(tree: DirectoryTree) -> str:
    """Return the error message for a `data.path` without images."""
    if tree.path.is_file():
        return f"data.path {tree.path} is not a directory; extract the archive, or use data=table"
    if any(tree.path.glob("**/*.arrow")):
        return f"data.path {tree.path} contains a Hugging Face dataset, not images; use data=hub"
    problem = f"data.path {tree.path} contains no images"
    return "; ".join([problem, *format_counts(tree.skipped_counts)])
