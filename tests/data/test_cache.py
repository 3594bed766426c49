import numpy as np
import pytest
from helpers import write_parquet

from fl_crypt.data.cache import decode_dataset
from fl_crypt.data.dataset import Dataset
from fl_crypt.jobs.compose import compose_config
from fl_crypt.system.errors import InputError

TRAIN_LABELS = [0, 1, 2, 1]
TEST_LABELS = [2, 0]


@pytest.fixture
def data_config(tmp_path):
    return compose_config(["data=cifar10", f"data.path={tmp_path}"]).data


def test_decode_dataset_is_lossless_and_private(tmp_path, data_config):
    images = write_parquet(tmp_path, TRAIN_LABELS, TEST_LABELS)

    directory = decode_dataset(data_config)

    dataset = Dataset.read(directory)
    np.testing.assert_array_equal(dataset.train.read_images(slice(None)), images["train"])
    assert dataset.test.labels.tolist() == TEST_LABELS
    assert dataset.classes == ("class 0", "class 1", "class 2")
    assert directory.stat().st_mode & 0o077 == 0


def test_decode_dataset_decodes_again_only_after_files_change(tmp_path, data_config):
    write_parquet(tmp_path, TRAIN_LABELS, TEST_LABELS)
    first_mtime = decode_dataset(data_config).stat().st_mtime_ns
    assert decode_dataset(data_config).stat().st_mtime_ns == first_mtime

    new_images = write_parquet(tmp_path, TRAIN_LABELS, TEST_LABELS, seed=1)

    dataset = Dataset.read(decode_dataset(data_config))
    np.testing.assert_array_equal(dataset.test.read_images(slice(None)), new_images["test"])


def test_decode_dataset_rejects_empty_directory(data_config):
    with pytest.raises(InputError, match=r"cannot read data\.path"):
        decode_dataset(data_config)


def test_decode_dataset_names_missing_label_column(tmp_path):
    write_parquet(tmp_path, [0], [0])
    config = compose_config(["data=cifar100", f"data.path={tmp_path}"])

    with pytest.raises(InputError, match="no column 'fine_label'"):
        decode_dataset(config.data)
