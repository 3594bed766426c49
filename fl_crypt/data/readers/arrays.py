"""Readers of datasets that are stored as arrays: scikit-learn's digits, MedMNIST and CIFAR."""

import shutil
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fl_crypt.data.index import DatasetIndex, EmbeddedImage, Sample
from fl_crypt.data.readers.safe_pickle import load_cifar_pickle
from fl_crypt.data.source import IndexedSource
from fl_crypt.system.errors import InputError, describe_error

_ArraysBySplit = Mapping[str, tuple[np.ndarray, np.ndarray]]  # the images and the labels

_DIGITS_MAX_VALUE = 16
_DIGITS_TEST_STRIDE = 5


@dataclass(frozen=True)
class _CifarFormat:
    """The file names of a CIFAR download, as torchvision stores it."""

    directory_name: str
    archive_name: str
    metadata_name: str
    batch_names_by_split: Mapping[str, list[str]]
    default_label_column: str


_CIFAR_10 = _CifarFormat(
    directory_name="cifar-10-batches-py",
    archive_name="cifar-10-python.tar.gz",
    metadata_name="batches.meta",
    batch_names_by_split={
        "train": [f"data_batch_{number}" for number in range(1, 6)],
        "test": ["test_batch"],
    },
    default_label_column="label",
)
_CIFAR_100 = _CifarFormat(
    directory_name="cifar-100-python",
    archive_name="cifar-100-python.tar.gz",
    metadata_name="meta",
    batch_names_by_split={"train": ["train"], "test": ["test"]},
    default_label_column="fine_label",
)


class Digits(IndexedSource):
    """Reads scikit-learn's 1,797 handwritten digits of 8x8 pixels, with a fixed 20% test split."""

    def build_index(self, path: Path | None, scratch_directory: Path) -> DatasetIndex:
        from sklearn.datasets import load_digits

        if path is not None:
            raise InputError(
                "data=digits reads no data.path; select the dataset too, as in data=cifar10"
            )
        digits = load_digits()
        images = np.round(digits.images * 255 / _DIGITS_MAX_VALUE).astype(np.uint8)
        is_test = np.zeros(len(images), dtype=bool)
        is_test[np.argsort(digits.target, kind="stable")[::_DIGITS_TEST_STRIDE]] = True
        arrays_by_split = {
            "train": (images[~is_test], digits.target[~is_test]),
            "test": (images[is_test], digits.target[is_test]),
        }
        return _build_array_index("digits", arrays_by_split)


def find_array_dataset(
    path: Path, label_column: str | None, scratch_directory: Path
) -> DatasetIndex | None:
    """Return the index of the MedMNIST or CIFAR download at `path`, or None if there is none.

    Args:
        path: An archive, an extracted CIFAR directory, or the parent directory of either.
        label_column: `label` selects CIFAR-10, and any other name CIFAR-100. None accepts both, and
            MedMNIST.
        scratch_directory: Receives extracted arrays. It must exist as long as the index is used.

    Raises:
        InputError: `path` contains several datasets, or a corrupt one.
    """
    if label_column is None:
        cifar_formats = [_CIFAR_10, _CIFAR_100]
    else:
        cifar_formats = [_CIFAR_10 if label_column == "label" else _CIFAR_100]

    candidates: list[tuple[Path, Callable[[], DatasetIndex]]] = []
    for cifar_format in cifar_formats:
        cifar_path = _find_cifar_path(path, cifar_format)
        if cifar_path is not None:
            read_cifar = partial(_read_cifar, cifar_path, cifar_format, label_column)
            candidates.append((cifar_path, read_cifar))
    if not label_column:
        for file_path in [path] if path.is_file() else sorted(path.glob("[!.]*.npz")):
            if file_path.suffix == ".npz":
                read_medmnist = partial(_read_medmnist, file_path, scratch_directory)
                candidates.append((file_path, read_medmnist))

    if not candidates:
        return None
    if len(candidates) > 1:
        names = ", ".join(dataset_path.name for dataset_path, _ in candidates)
        raise InputError(f"{path} contains several datasets; set data.path to one of {names}")
    dataset_path, read_dataset = candidates[0]
    try:
        return read_dataset()
    except InputError:
        raise
    except Exception as error:  # a corrupt archive can raise any exception type
        raise InputError(
            f"cannot read {dataset_path}: {describe_error(error)}; download it again"
        ) from error


def _build_array_index(
    origin: object, arrays_by_split: _ArraysBySplit, class_names: dict[int, str] | None = None
) -> DatasetIndex:
    """Return an index of array rows. Without `class_names`, each class is named by its label."""
    samples = [
        Sample(EmbeddedImage(images.__getitem__, row_index, split_name), label, split_name)
        for split_name, (images, labels) in arrays_by_split.items()
        for row_index, label in zip(range(len(images)), labels.tolist(), strict=True)
    ]
    distinct_labels = {sample.label for sample in samples}
    if class_names and not class_names.keys() >= distinct_labels:
        raise InputError(f"{origin} has labels without a class name; download it again")
    return DatasetIndex(
        origin,
        samples,
        class_names or {label: str(label) for label in sorted(distinct_labels)},
        keeps_small_images=True,
        declares_classes=bool(class_names),
    )


def _read_medmnist(path: Path, scratch_directory: Path) -> DatasetIndex:
    arrays_by_split = {}
    with zipfile.ZipFile(path) as archive:
        member_names = set(archive.namelist())
        for split_name in ("train", "val", "test"):
            images_name = f"{split_name}_images.npy"
            labels_name = f"{split_name}_labels.npy"
            if {images_name, labels_name} <= member_names:
                images = _extract_array(archive, images_name, scratch_directory)
                labels = _extract_array(archive, labels_name, scratch_directory)
                arrays_by_split[split_name] = (images, labels)
    if "train" not in arrays_by_split:
        raise InputError(f"{path} lacks MedMNIST's arrays train_images and train_labels")

    for split_name, (images, labels) in arrays_by_split.items():
        channel_shape = images.shape[3:]
        if images.ndim < 3 or channel_shape not in ((), (1,), (3,)):
            raise InputError(
                f"{path} contains volumes or other arrays of shape {images.shape[1:]}, not images;"
                " use a 2D dataset"
            )
        if labels.size != len(images) or (labels % 1).any():
            raise InputError(
                f"{path} does not give each image one class; use a single-label dataset"
            )
        if channel_shape == (1,):
            images = images[..., 0]
        arrays_by_split[split_name] = (images, labels.ravel().astype(int))
    return _build_array_index(path, arrays_by_split)


def _extract_array(archive: zipfile.ZipFile, name: str, directory: Path) -> np.ndarray:
    """Extract a `.npy` member and memory-map it, since the largest datasets exceed the memory.

    `open_memmap` rejects object arrays, so nothing is unpickled.
    """
    with archive.open(name) as member, (directory / name).open("wb") as file:
        shutil.copyfileobj(member, file)
    return np.asarray(np.lib.format.open_memmap(directory / name, "r"))


def _find_cifar_path(path: Path, cifar_format: _CifarFormat) -> Path | None:
    """Return the extracted directory at or in `path`, or else the archive, or None."""
    if path.is_file():
        return path if path.name == cifar_format.archive_name else None
    for directory in (path, path / cifar_format.directory_name):
        if (directory / cifar_format.metadata_name).is_file():
            return directory
    archive_path = path / cifar_format.archive_name
    return archive_path if archive_path.is_file() else None


def _read_cifar(path: Path, cifar_format: _CifarFormat, label_column: str | None) -> DatasetIndex:
    expected_names = {cifar_format.metadata_name}.union(*cifar_format.batch_names_by_split.values())
    pickles = dict(_load_pickles(path, expected_names))
    missing_names = expected_names - pickles.keys()
    if missing_names:
        raise InputError(f"{path} lacks {min(missing_names)}; download it again")

    label_column = label_column or cifar_format.default_label_column
    metadata = pickles[cifar_format.metadata_name]
    if f"{label_column}_names" not in metadata:
        raise InputError(f"{path} has no {label_column!r}; set data.source.label_column=fine_label")
    class_names = dict(enumerate(map(str, metadata[f"{label_column}_names"])))

    arrays_by_split = {}
    for split_name, batch_names in cifar_format.batch_names_by_split.items():
        batches = [pickles[name] for name in batch_names]
        images = np.concatenate([batch.pop("data") for batch in batches]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([batch[f"{label_column}s"] for batch in batches])
        arrays_by_split[split_name] = (images.transpose(0, 2, 3, 1), labels)
    return _build_array_index(path, arrays_by_split, class_names)


def _load_pickles(path: Path, names: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the content of each of `names` in the directory or tar archive `path`."""
    if path.is_dir():
        for file_path in path.iterdir():
            if file_path.name in names:
                with file_path.open("rb") as file:
                    yield file_path.name, load_cifar_pickle(file, file_path)
        return
    # Members are read in memory, so no member name is used as a file system path.
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            member_file = archive.extractfile(member) if name in names and member.isfile() else None
            if member_file is not None:
                yield name, load_cifar_pickle(member_file, f"{name} in {path}")
