"""The base class of the dataset readers, which turns a reader's index into a decoded dataset."""

import tempfile
import textwrap
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fl_crypt.config.schema import ImageSize
from fl_crypt.data import dataset, digests, keyed_hash, splits
from fl_crypt.data.groups import assign_group_ids
from fl_crypt.data.images.bit_depth import PixelRange
from fl_crypt.data.images.decode import Resolution, read_image_size
from fl_crypt.data.images.legacy import ReaderVersion
from fl_crypt.data.index import DatasetIndex, Sample, format_counts
from fl_crypt.data.writer import SplitWriter
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError

_SamplesBySplit = Mapping[str, list[Sample]]


@dataclass(frozen=True, kw_only=True)
class IndexedSource(ABC):
    """A data source whose subclass only builds an index. This class splits and decodes it.

    The fields up to `keyed_split` are the keys of `data.source` in docs/reference/data.md. Their
    defaults apply to a stored config that lacks a key; a new run takes its defaults from conf/data.

    Attributes:
        split_key: The result of `keyed_hash.get_split_key`.
        whole: Whether this is all of the run's data, so that no other site adds classes.
        one_site: Whether other sites may train on a class that has only held-out images here.
        needs_train: False if the dataset is indexed only to evaluate a trained model.
    """

    size: ImageSize | None = None
    evaluate: splits.EvaluationSetting = "test"
    rules: ReaderVersion = 1
    drop_copies: bool = False
    pixel_range: PixelRange | None = None
    classes: tuple[str | int, ...] | None = None
    trust_names: bool = False
    keyed_split: bool = False
    split_key: bytes | None = field(default=None, repr=False)
    whole: bool = False
    one_site: bool = False
    needs_train: bool = True

    def __post_init__(self) -> None:
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[1]:
            raise InputError(
                "data.source.pixel_range must be [LOW,HIGH], with LOW below HIGH;"
                f" got {list(self.pixel_range)}"
            )

    @abstractmethod
    def build_index(self, path: Path | None, scratch_directory: Path) -> DatasetIndex:
        """Return the index of a dataset, without decoding its images.

        Args:
            path: The value of `data.path`. None is the source's default location.
            scratch_directory: For temporary files. It exists until the images are decoded.
        """

    def get_watched_paths(self, path: Path) -> list[Path]:
        """Return the files and directories whose modification invalidates the cached dataset."""
        return [path]

    def get_site_names(self, path: Path) -> set[str]:
        """Return the names of the sites in the dataset at `path`, for `partition=site`."""
        raise InputError("partition=site needs data=folder or data=table")

    def decode(self, path: Path | None, directory: Path) -> None:
        """Decode the dataset at `path`, or at its default location, into `directory`."""
        with tempfile.TemporaryDirectory(dir=directory) as scratch_directory:
            self._write_dataset(self.build_index(path, Path(scratch_directory)), directory)

    @property
    def _is_private(self) -> bool:
        """Whether the class list, the pixel range and the size must not depend on the images."""
        return self.keyed_split and self.split_key != keyed_hash.PUBLIC_SPLIT_KEY

    def _write_dataset(self, index: DatasetIndex, directory: Path) -> None:
        _validate_training_split(index)
        groups = assign_group_ids(index.samples)
        hashes = self._hash_samples(index, groups)
        indices_by_split, scored_split = self._assign_splits(index, groups, hashes)
        samples_by_split = _select_samples(index, indices_by_split)
        class_names = self._get_class_names(index, samples_by_split)
        _validate_split_sizes(index, samples_by_split, has_groups=groups is not None)
        self._validate_classes(index, samples_by_split, class_names)

        writer = SplitWriter(
            directory=directory,
            size=self._select_size(index, samples_by_split),
            should_resize=bool(self.size),
            class_index_by_label={label: position for position, label in enumerate(class_names)},
            reader_version=self.rules,
            drop_duplicates=self.drop_copies,
            fixed_range=self.pixel_range,
            requires_fixed_range=self._is_private,
            rejects_multi_labels=self.rules >= 3 and not self.trust_names,
        )
        split_names = list(samples_by_split)
        # The writer drops the later of two duplicates. Under DP the held-out images are published,
        # so no training image may remove one of them.
        for split_name in reversed(split_names) if self.keyed_split else split_names:
            written = writer.write_split(split_name, samples_by_split[split_name])
            indices_by_split[split_name] = indices_by_split[split_name][written]
        samples_by_split = _select_samples(index, indices_by_split)
        if not all(samples_by_split.values()):
            raise InputError(
                f"every scored image of {index.origin} is a copy of a training image; provide other"
                " images, or remove that split so that one is held out from the training images"
            )
        writer.apply_final_range()

        for split_name, samples in samples_by_split.items():
            digests.write_patient_digests(directory, split_name, samples)
        for column, values in {"groups": groups, "hashes": hashes}.items():
            if values is not None:
                by_split = {name: values[indices] for name, indices in indices_by_split.items()}
                dataset.write_column(directory, column, by_split)
        dataset.write_classes(directory, class_names.values())
        notes = format_counts(index.skipped_counts + writer.duplicate_counts)
        dataset.write_metadata(directory, scored_split, writer.pixel_range, notes)
        _write_site_sizes(directory, index, samples_by_split)

    def _hash_samples(self, index: DatasetIndex, groups: np.ndarray | None) -> np.ndarray | None:
        """Return each sample's keyed hash, or None without `keyed_split`."""
        if not self.keyed_split:
            return None
        assert self.split_key
        hashes = keyed_hash.hash_samples(index.samples, self.split_key)
        if groups is None:
            return hashes
        _, first_indices, group_ranks = np.unique(groups, return_index=True, return_inverse=True)
        mismatches = np.flatnonzero(hashes != hashes[first_indices[group_ranks]])
        if len(mismatches):
            raise InputError(
                f"{index.samples[mismatches[0]].image} is linked to other images by one patient"
                " identifier but differs in another, and under privacy=dp_sgd one file must not"
                " join two groups; choose one with data.source.group_by or group_column"
            )
        return hashes

    def _assign_splits(
        self, index: DatasetIndex, groups: np.ndarray | None, hashes: np.ndarray | None
    ) -> tuple[dict[str, np.ndarray], dataset.ScoredSplit]:
        """Call `splits.assign_splits`, and add the omitted samples to `index.skipped_counts`."""
        indices_by_split, scored_split = splits.assign_splits(
            index.samples, groups, self.evaluate, hashes
        )
        unused_count = len(index.samples) - sum(map(len, indices_by_split.values()))
        unused_split = "test" if self.evaluate == "val" else "val"
        index.skipped_counts[splits.describe_unused_split(unused_split)] += unused_count
        if groups is not None and self.rules >= 3:
            indices_by_split = self._drop_shared_groups(index, indices_by_split, groups)
        return indices_by_split, scored_split

    def _drop_shared_groups(
        self, index: DatasetIndex, indices_by_split: dict[str, np.ndarray], groups: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Keep a patient who is in two of the source's splits in one, and count the rest."""
        remaining = splits.drop_shared_groups(indices_by_split, groups, from_train=self.keyed_split)
        for split_name, indices in indices_by_split.items():
            if len(indices) and not len(remaining[split_name]):
                raise InputError(
                    f"every {split_name} image of {index.origin} is of a patient who is both"
                    " trained on and scored; split the dataset by patient or, if each split numbers"
                    " its patients independently, set data.source.ids_per_split=true"
                )
            note = f"{split_name} images of patients who are both trained on and scored, left out"
            index.skipped_counts[note] += len(indices) - len(remaining[split_name])
        return remaining

    def _get_class_names(
        self, index: DatasetIndex, samples_by_split: _SamplesBySplit
    ) -> dict[object, str]:
        """Return the class name of each label, in the order of the model's outputs."""
        class_names: dict[object, str] = index.class_names or {
            name: name for name in dataset.sort_class_names(_collect_labels(samples_by_split))
        }
        if self.classes:
            return self._apply_declared_classes(index, class_names)
        if self._is_private and not index.declares_classes:
            raise InputError(
                "under privacy=dp_sgd the class list is published, so it must not depend on the"
                " images; set it, as in 'data.source.classes=[normal,tumour]'."
                f" {index.origin} has: {textwrap.shorten(', '.join(class_names.values()), 300)}",
                code=ErrorCode.DP_NEEDS_CLASSES,
            )
        return class_names

    def _apply_declared_classes(
        self, index: DatasetIndex, class_names: dict[object, str]
    ) -> dict[object, str]:
        """Return `data.source.classes` by label. A class without images gets a unique label."""
        declared_names = dataset.sort_class_names(
            unicodedata.normalize("NFC", str(name)) for name in self.classes or ()
        )
        declared_set = set(declared_names)
        for sample in index.samples:
            name = class_names.get(sample.label, sample.label)
            if name not in declared_set:
                raise InputError(
                    f"{sample.image} has the class {name!r}, which is not in data.source.classes;"
                    " add the class, or remove its images"
                )
        label_by_name = {name: label for label, name in class_names.items()}
        return {label_by_name.get(name, object()): name for name in declared_names}

    def _validate_classes(
        self, index: DatasetIndex, samples_by_split: _SamplesBySplit, class_names: dict[object, str]
    ) -> None:
        """Raise InputError if there is only one class, or a class has no training image."""
        if self.whole and not index.class_names:
            dataset.validate_class_count(tuple(class_names.values()))
        if self.rules == 1 or self.one_site or self.keyed_split:
            return
        train_labels = {sample.label for sample in samples_by_split["train"]}
        untrained_labels = _collect_labels(samples_by_split) - train_labels
        if untrained_labels:
            raise InputError(
                f"the class {class_names[min(untrained_labels)]!r} of {index.origin} is scored but"
                " has no training image; spell it as the training split does, or remove its images"
            )

    def _select_size(self, index: DatasetIndex, samples_by_split: _SamplesBySplit) -> Resolution:
        """Return the size of the stored images: `size`, unless the images' own size applies."""
        is_size_public = not self._is_private or isinstance(
            index.samples[0].get_image_source(), np.ndarray
        )
        if self.size and not (index.keeps_small_images and is_size_public):
            return self.size, self.size
        sizes = (
            read_image_size(sample.get_image_source(), sample.image)
            for samples in samples_by_split.values()
            for sample in samples
        )
        first_size = next(sizes)
        if self.size and (max(first_size) > self.size or any(size != first_size for size in sizes)):
            return self.size, self.size
        return first_size


def _select_samples(
    index: DatasetIndex, indices_by_split: Mapping[str, np.ndarray]
) -> _SamplesBySplit:
    return {
        split_name: [index.samples[sample_index] for sample_index in indices]
        for split_name, indices in indices_by_split.items()
    }


def _collect_labels(samples_by_split: _SamplesBySplit) -> set[Any]:
    return {sample.label for samples in samples_by_split.values() for sample in samples}


def _validate_training_split(index: DatasetIndex) -> None:
    """Raise InputError unless the dataset, or each of its sites, has a training image."""
    sites = {sample.site for sample in index.samples}
    training_sites = {sample.site for sample in index.samples if sample.split_name == "train"}
    if sites != training_sites:
        name = min(sites - training_sites) or index.origin
        raise InputError(f"{name} has no training images; add some")


def _validate_split_sizes(
    index: DatasetIndex, samples_by_split: _SamplesBySplit, *, has_groups: bool
) -> None:
    """Raise InputError if a split is empty."""
    if all(samples_by_split.values()):
        return
    if has_groups:
        raise InputError(
            f"{index.origin} has too few groups (patients or subdirectories) to hold any out;"
            " set data.source.group_by=none if they are not patients, or provide a test split"
        )
    raise InputError(
        f"{index.origin} has too few images to hold out a tenth of any class; add images, or"
        " provide a test split"
    )


def _write_site_sizes(
    directory: Path, index: DatasetIndex, samples_by_split: _SamplesBySplit
) -> None:
    sites = sorted({sample.site for sample in index.samples} - {""})
    if not sites:
        return
    counters = [Counter(sample.site for sample in samples) for samples in samples_by_split.values()]
    split_sizes_by_site = {site: [counter[site] for counter in counters] for site in sites}
    dataset.write_site_sizes(directory, split_sizes_by_site)
