"""Labelled uint8 images, and the directory format in which they are stored.

A dataset's directory has `classes.json`, and `SPLIT-images.npy` and `SPLIT-labels.npy` for each
split. `about.json`, `sites.json`, `SPLIT-groups.npy` and `SPLIT-hashes.npy` are optional.
"""

import json
import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import numpy as np

from fl_crypt.system import progress
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError

ScoredSplit = Literal["test", "validation"]


@dataclass(frozen=True)
class Split:
    """A selection of labelled images from a memory-mapped array. Pixels are read on demand.

    Attributes:
        store: uint8 images with shape (row, height, width, channel). Splits may share it.
        rows: Each image's row in `store`.
        labels: Each image's class index.
        groups: Each image's group id, which one patient's images share. None without groups.
        hashes: Each image's hash from `keyed_hash`. None without `data.source.keyed_split`.
    """

    store: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None
    hashes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @staticmethod
    def concatenate(splits: Sequence["Split"]) -> "Split":
        """Return the images and the labels of `splits`, which must share their store."""
        rows = np.concatenate([split.rows for split in splits])
        return Split(splits[0].store, rows, np.concatenate([split.labels for split in splits]))

    def read_images(self, indices: np.ndarray | slice) -> np.ndarray:
        """Read the images at `indices` into memory, as a uint8 NHWC array."""
        return np.asarray(self.store[self.rows[indices]])

    def select(self, indices: np.ndarray | slice) -> "Split":
        """Return the split of the images at `indices`, without reading any pixel."""
        return Split(
            store=self.store,
            rows=self.rows[indices],
            labels=self.labels[indices],
            groups=None if self.groups is None else self.groups[indices],
            hashes=None if self.hashes is None else self.hashes[indices],
        )


@dataclass(frozen=True)
class Dataset:
    """A complete dataset, or one client's shard of it.

    Attributes:
        train: The training images.
        test: The images on which a run's results are reported.
        classes: The class names, by label.
        sites: The names of the sites that the images belong to. Empty if the data has no sites.
        scored_split: Whether `test` has the source's test images or its validation images.
        pixel_range: The values that were mapped to black and white in high bit depth files that
            declare no range. None if there were no such files.
        validation: The validation images under `data.source.evaluate=both`, and otherwise None.
        notes: Counts of skipped and duplicate images. They contain no file name.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    sites: tuple[str, ...] = ()
    scored_split: ScoredSplit = "test"
    pixel_range: tuple[float, float] | None = None
    validation: Split | None = None
    notes: tuple[str, ...] = ()

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that are not None, by attribute name."""
        splits = {"train": self.train, "test": self.test}
        if self.validation is not None:
            splits["validation"] = self.validation
        return splits

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The height, width and channel count of the stored images."""
        _, height, width, channel_count = self.train.store.shape
        return height, width, channel_count

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Open a decoded dataset or a written shard. The images are memory-mapped."""
        class_names = json.loads((directory / "classes.json").read_bytes())
        metadata = _read_optional_json(directory / "about.json")  # a user's source writes none
        pixel_range = metadata.get("pixel_range")
        has_validation = (directory / "validation-labels.npy").exists()
        return cls(
            train=_read_split(directory, "train"),
            test=_read_split(directory, "test"),
            classes=tuple(class_names),
            sites=tuple(read_site_sizes(directory)),
            scored_split=metadata.get("scored_split", "test"),
            pixel_range=tuple(pixel_range) if pixel_range else None,
            validation=_read_split(directory, "validation") if has_validation else None,
            notes=tuple(metadata.get("notes", ())),
        )

    def write(self, directory: Path) -> None:
        """Write the selected images, and no other row of their stores, for `read` to open."""
        write_classes(directory, self.classes)
        if len(self.sites) == 1:
            split_sizes = [len(split) for split in self.splits.values()]
            write_site_sizes(directory, {self.sites[0]: split_sizes})
        write_metadata(directory, self.scored_split, self.pixel_range, self.notes)
        for split_name, split in self.splits.items():
            images = (split.store[row] for row in split.rows)
            write_images(directory, split_name, images, len(split), self.image_shape)
            write_labels(directory, split_name, split.labels)
            if split.groups is not None:
                write_column(directory, "groups", {split_name: split.groups})

    def replace_splits(self, splits: Mapping[str, Split]) -> Self:
        """Return a copy with the same metadata, and with `splits` by attribute name."""
        return replace(
            self, train=splits["train"], test=splits["test"], validation=splits.get("validation")
        )

    def remap_labels(self, class_names: tuple[str, ...]) -> Self:
        """Return a copy whose labels index `class_names`, a superset of `self.classes`."""
        if class_names == self.classes:
            return self
        index_by_name = {name: index for index, name in enumerate(class_names)}
        label_map = np.array([index_by_name[name] for name in self.classes])
        splits = {
            split_name: replace(split, labels=label_map[split.labels])
            for split_name, split in self.splits.items()
        }
        return replace(self.replace_splits(splits), classes=class_names)


def sort_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct `names` in sorted order, so that labels agree between splits and sites.

    Raises:
        InputError: Two names differ only in case or in surrounding whitespace.
    """
    name_by_normalized_name: dict[str, str] = {}
    for name in sorted(set(names)):
        first_name = name_by_normalized_name.setdefault(name.strip().casefold(), name)
        if first_name != name:
            raise InputError(
                f"the classes {first_name!r} and {name!r} look like one class; rename either"
            )
    return tuple(name_by_normalized_name.values())


def validate_class_count(class_names: tuple[str, ...]) -> None:
    """Raise InputError if there is only one class."""
    if len(class_names) < 2:
        raise InputError(f"the data needs two classes or more, but has only {class_names[0]!r}")


def write_classes(directory: Path, class_names: Iterable[str]) -> None:
    """Write the class names, in the order of their labels."""
    (directory / "classes.json").write_text(json.dumps(list(class_names)))


def write_metadata(
    directory: Path,
    scored_split: ScoredSplit,
    pixel_range: tuple[float, float] | None,
    notes: Iterable[str],
) -> None:
    """Write the attributes of `Dataset` that have the names of these parameters."""
    metadata = {"scored_split": scored_split, "pixel_range": pixel_range, "notes": list(notes)}
    (directory / "about.json").write_text(json.dumps(metadata))


def write_column(directory: Path, column: str, values_by_split: Mapping[str, np.ndarray]) -> None:
    """Write each split's values of `column`, an optional attribute of `Split`."""
    for split_name, values in values_by_split.items():
        np.save(directory / f"{split_name}-{column}.npy", values)


def write_site_sizes(directory: Path, split_sizes_by_site: dict[str, list[int]]) -> None:
    """Write each site's image count in each split. A split's rows must be ordered by site."""
    (directory / "sites.json").write_text(json.dumps(split_sizes_by_site))


def read_site_sizes(directory: Path) -> dict[str, list[int]]:
    """Return what `write_site_sizes` wrote, or an empty dict for a dataset without sites."""
    return _read_optional_json(directory / "sites.json")


def write_labels(directory: Path, split_name: str, labels: np.ndarray) -> None:
    """Write the class index of each image of a split."""
    np.save(directory / f"{split_name}-labels.npy", labels.astype(np.int64))


def write_images(
    directory: Path,
    split_name: str,
    images: Iterable[np.ndarray],
    max_count: int,
    image_shape: tuple[int, ...],
) -> None:
    """Write a split's images one at a time, so that the split may be larger than memory.

    Args:
        directory: The dataset's directory.
        split_name: "train", "test" or "validation".
        images: uint8 arrays.
        max_count: An upper bound on the number of `images`.
        image_shape: The height, width and channel count of every image.

    Raises:
        InputError: The disk lacks space for `max_count` images, or an image has another shape.
    """
    required_bytes = max_count * math.prod(image_shape)
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"the {split_name} images need {required_bytes / 1e9:.1f} GB in the cache directory,"
            f" which has {free_bytes / 1e9:.1f} GB free; lower data.source.size, or set"
            " FL_CRYPT_CACHE",
            code=ErrorCode.DISK_FULL,
        )
    progress.get_reporter().start_task(f"Storing the {split_name} images", max_count)
    image_count = 0
    with (directory / f"{split_name}-images.npy").open("wb") as file:
        _write_npy_header(file, (max_count, *image_shape))
        for image in images:
            if image.shape != image_shape:
                raise InputError(
                    f"{split_name} image {image_count} has shape {image.shape}, but the first image"
                    f" has shape {image_shape}; set data.source.size to resize them"
                )
            file.write(np.ascontiguousarray(image).data)
            image_count += 1
        file.seek(0)  # numpy pads the header, so that the count can be overwritten
        _write_npy_header(file, (image_count, *image_shape))


def replace_image(directory: Path, split_name: str, row: int, image: np.ndarray) -> None:
    """Overwrite one image of a split, in a dataset that no reader has opened yet."""
    store = np.load(directory / f"{split_name}-images.npy", mmap_mode="r+")
    store[row] = image


def _write_npy_header(file: BinaryIO, shape: tuple[int, ...]) -> None:
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _read_split(directory: Path, split_name: str) -> Split:
    def read_optional_column(column: str) -> np.ndarray | None:
        path = directory / f"{split_name}-{column}.npy"
        return np.load(path) if path.exists() else None

    labels = np.load(directory / f"{split_name}-labels.npy")
    return Split(
        store=np.load(directory / f"{split_name}-images.npy", mmap_mode="r"),
        rows=np.arange(len(labels)),
        labels=labels,
        groups=read_optional_column("groups"),
        hashes=read_optional_column("hashes"),
    )


def _read_optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
