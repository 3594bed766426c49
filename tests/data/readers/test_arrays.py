import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from image_files import create_pixels, get_class_and_split_by_id, load_full_dataset

from fl_crypt.system.errors import InputError

CIFAR_IMAGES = np.random.default_rng(0).integers(256, size=(12, 3, 32, 32), dtype=np.uint8)


def write_medmnist(path, **replaced_arrays):
    ids_by_split = {"train": range(8), "val": range(8, 10), "test": range(10, 14)}
    arrays = {}
    for split_name, image_ids in ids_by_split.items():
        images = [create_pixels(image_id, size=9) for image_id in image_ids]
        arrays[f"{split_name}_images"] = np.stack(images)
        arrays[f"{split_name}_labels"] = np.array(image_ids, np.uint8)[:, None] % 2
    np.savez_compressed(path, **arrays | replaced_arrays)
    return path


def write_pickles(directory, contents_by_name, protocol=2):
    directory.mkdir()
    for name, content in contents_by_name.items():
        (directory / name).write_bytes(pickle.dumps(content, protocol))
    return directory


def write_cifar10(root, protocol=2):
    batch_names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    contents_by_name = {
        name: {"data": batch, "labels": [1, 0]}
        for name, batch in zip(batch_names, CIFAR_IMAGES.reshape(6, 2, -1), strict=True)
    }
    contents_by_name["batches.meta"] = {"label_names": ["plane", "car"]}
    return write_pickles(root / "cifar-10-batches-py", contents_by_name, protocol)


@pytest.mark.parametrize("data_name", ["medmnist", "folder"])
def test_medmnist_loads_from_file_or_parent_directory(tmp_path, data_name):
    file_path = write_medmnist(tmp_path / "scansmnist.npz")
    split_names = ["train"] * 8 + ["validation"] * 2 + ["test"] * 4
    expected = {image_id: (str(image_id % 2), name) for image_id, name in enumerate(split_names)}

    for path in (file_path, tmp_path):
        dataset = load_full_dataset(path, "data.source.evaluate=both", data=data_name)
        assert get_class_and_split_by_id(dataset) == expected


@pytest.mark.parametrize("data_name", ["medmnist", "folder"])
def test_medmnist_rejects_directory_with_two_datasets(tmp_path, data_name):
    write_medmnist(tmp_path / "scansmnist.npz")
    write_medmnist(tmp_path / "othermnist.npz")

    with pytest.raises(InputError, match="several datasets"):
        load_full_dataset(tmp_path, data=data_name)


@pytest.mark.parametrize(
    ("replaced_arrays", "message"),
    [
        ({"train_images": np.zeros((8, 9, 9, 9), np.uint8)}, "contains volumes"),
        ({"train_labels": np.zeros((8, 14), np.uint8)}, "each image one class"),
        ({"train_labels": np.array([None] * 8)}, "cannot read"),
    ],
    ids=["3D", "multi-label", "object array"],
)
def test_medmnist_rejects_unsupported_arrays(tmp_path, replaced_arrays, message):
    path = write_medmnist(tmp_path / "set.npz", **replaced_arrays)

    with pytest.raises(InputError, match=message):
        load_full_dataset(path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_loads_from_torchvision_directory_or_archive(tmp_path, protocol):
    directory = write_cifar10(tmp_path, protocol)
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)

    from_parent = load_full_dataset(tmp_path, data="cifar10")
    from_directory = load_full_dataset(directory, data="cifar10")
    shutil.rmtree(directory)
    from_archive = load_full_dataset(tmp_path, data="cifar10")

    for dataset in (from_parent, from_directory, from_archive):
        assert dataset.classes == ("plane", "car")
        assert dataset.test.labels.tolist() == [1, 0]
        np.testing.assert_array_equal(dataset.train.store, CIFAR_IMAGES[:10].transpose(0, 2, 3, 1))


def test_cifar100_is_selected_by_label_column(tmp_path):
    write_cifar10(tmp_path)
    batch = {
        b"data": CIFAR_IMAGES[:2].reshape(2, -1),
        b"fine_labels": [2, 0],
        b"coarse_labels": [0, 1],
    }
    metadata = {b"fine_label_names": [b"oak", b"elm", b"ash"], b"coarse_label_names": [b"x", b"y"]}
    write_pickles(tmp_path / "cifar-100-python", {"train": batch, "test": batch, "meta": metadata})

    fine = load_full_dataset(tmp_path, data="cifar100")
    coarse = load_full_dataset(tmp_path, "data.source.label_column=coarse_label", data="cifar100")

    assert fine.classes == ("oak", "elm", "ash")
    assert fine.train.labels.tolist() == [2, 0]
    assert coarse.classes == ("x", "y")


def test_cifar_rejects_pickled_call_without_executing_it(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    batch_path = write_cifar10(tmp_path) / "test_batch"
    batch_path.write_bytes(pickle.dumps({"data": DirectoryCreator(), "labels": [0]}))

    with pytest.raises(InputError, match=r"forbidden global \w+\.mkdir"):
        load_full_dataset(tmp_path, data="cifar10")
    assert not (tmp_path / "created").exists()


def test_cifar_rejects_pickled_object_array(tmp_path):
    batch_path = write_cifar10(tmp_path) / "test_batch"
    batch_path.write_bytes(pickle.dumps({"data": np.array([None]), "labels": [0]}))

    with pytest.raises(InputError, match="non-numeric array"):
        load_full_dataset(tmp_path, data="cifar10")
