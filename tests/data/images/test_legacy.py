"""A stored run's reader version keeps the pixels and the files that it had, defects included."""

import io

import numpy as np
import pytest
from image_files import (
    build_dicom,
    build_lut,
    create_pixels,
    decode_file_content,
    encode_dicom,
    encode_png,
    encode_tiff,
    encode_with_pillow,
    load_full_dataset,
    write_images,
)
from PIL import Image

from fl_crypt.data.images.decode import decode_image
from fl_crypt.data.images.legacy import get_inference_reader_version, infer_reader_version
from fl_crypt.jobs.compose import compose_config


@pytest.mark.parametrize("reader_version", [1, 2])
def test_legacy_reader_drops_alpha(reader_version):
    samples = np.dstack([create_pixels(index) for index in range(4)])
    content = encode_with_pillow(Image.fromarray(samples), "PNG")
    np.testing.assert_array_equal(
        decode_file_content(content, reader_version=reader_version), samples[..., :3]
    )


def test_legacy_reader_ignores_sbit():
    assert (
        decode_image(io.BytesIO(encode_png(create_pixels(0, 4095), 12)), "scan", 2).declared_range
        is None
    )


def test_legacy_reader_reads_planar_tiff_with_pillow():
    planes = np.stack([create_pixels(index, 4095) for index in range(3)])
    content = encode_tiff(planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(
        decode_file_content(content, reader_version=2), Image.open(io.BytesIO(content))
    )


def test_legacy_reader_wraps_an_8_bit_voi_lut():
    entries = np.arange(4096) >> 4
    stored = create_pixels(0, 4095)
    content = encode_dicom(build_dicom(stored, 12, VOILUTSequence=build_lut(entries, 0, 8)))
    np.testing.assert_array_equal(
        decode_file_content(content, reader_version=2)[..., 0], entries[stored % 256]
    )


@pytest.mark.parametrize(("reader_version", "expected_count"), [(2, 4), (3, 5)])
def test_legacy_reader_skips_dicom_without_preamble(tmp_path, reader_version, expected_count):
    write_images(tmp_path, {"train/a": 2, "train/b": 2, "test/a": 1})
    (tmp_path / "train/a/IM1").write_bytes(encode_dicom(build_dicom(create_pixels(9)))[132:])
    assert (
        len(load_full_dataset(tmp_path, f"data.source.rules={reader_version}").train)
        == expected_count
    )


def test_get_inference_reader_version_is_current_for_array_datasets():
    assert get_inference_reader_version(compose_config(["data=digits"]).data) == 3


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"image_shape": [8, 8, 3]}, 1),
        ({"image_shape": [8, 8, 3], "pixel_range": None}, 2),
        ({}, 3),
    ],
)
def test_infer_reader_version_follows_stored_task_fields(task, expected):
    assert infer_reader_version(task) == expected
