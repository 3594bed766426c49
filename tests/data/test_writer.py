"""High bit depth files that declare no range share one, which the writer derives from them."""

import pytest
from high_bit_depth_datasets import write_16_bit_dataset
from image_files import load_full_dataset

from fl_crypt.system.errors import InputError


def get_train_maxima(dataset):
    return dataset.train.store.max(axis=(1, 2, 3)).tolist()


def test_writer_rescales_images_written_before_range_is_final(tmp_path):
    max_values = [400, 1000] * 15 + [4095]

    dataset = load_full_dataset(write_16_bit_dataset(tmp_path, max_values))

    assert dataset.pixel_range == (0, 4095)
    assert get_train_maxima(dataset) == [round(value / 4095 * 255) for value in max_values]


def test_writer_rejects_bright_outlier_unless_range_is_fixed(tmp_path):
    write_16_bit_dataset(tmp_path, [4095] * 5 + [65535])

    with pytest.raises(InputError, match=r"nearly black.*pixel_range=\[0,4095\]"):
        load_full_dataset(tmp_path)
    dataset = load_full_dataset(tmp_path, "data.source.pixel_range=[0,4095]")
    assert get_train_maxima(dataset) == [255] * 6


def test_writer_rejects_one_dark_file_from_reader_version_3(tmp_path):
    write_16_bit_dataset(tmp_path, [65535] * 5 + [4095])

    with pytest.raises(InputError, match=r"1 high bit depth images.*pixel_range=\[0,65535\]"):
        load_full_dataset(tmp_path)
    assert get_train_maxima(load_full_dataset(tmp_path, "data.source.rules=2"))[-1] == 16


def test_writer_accepts_blank_file(tmp_path):
    dataset = load_full_dataset(write_16_bit_dataset(tmp_path, [65535] * 5 + [0]))
    assert get_train_maxima(dataset) == [255] * 5 + [0]
