"""A file's declared bit depth is applied. A file without one must fit the model's range."""

import imagecodecs
import numpy as np
import pytest
from image_files import (
    build_dicom,
    create_pixels,
    decode_file_content,
    encode_dicom,
    encode_png,
    encode_tiff,
    load_full_dataset,
)

from fl_crypt.system.errors import InputError

GREY_8_BIT = create_pixels(7)
GREY_12_BIT = create_pixels(7, 4095)
GREY_14_BIT = create_pixels(7, 16383)
GREY_16_BIT = create_pixels(7, 65535)
RGB_12_BIT = np.dstack([GREY_12_BIT] * 3)
RANGE_12_BIT = (0, 4095)
RANGE_16_BIT = (0, 65535)
MAX_SAMPLE_VALUE_TAG = 281


def encode_netpbm(magic, max_value, values):
    return f"{magic} 16 16 {max_value}\n".encode() + values.astype(">u2").tobytes()


def encode_tiff_with_max_value(max_value):
    return encode_tiff(GREY_12_BIT, extratags=[(MAX_SAMPLE_VALUE_TAG, "H", 1, max_value)])


# Encodings of one image, each with the range that a dataset of it needs. None if it declares one.
ENCODINGS = {
    "pgm": (encode_netpbm("P5", 4095, GREY_12_BIT), None),
    "plain pgm": (b"P2 16 16 4095\n" + " ".join(map(str, GREY_12_BIT.ravel())).encode(), None),
    "16-bit pgm": (encode_netpbm("P5", 65535, GREY_12_BIT), RANGE_12_BIT),
    "ppm": (encode_netpbm("P6", 4095, RGB_12_BIT), None),
    "16-bit ppm": (encode_netpbm("P6", 65535, RGB_12_BIT), RANGE_12_BIT),
    "signed": (encode_tiff(GREY_12_BIT.astype(np.int16) - 1024), (-1024, 3071)),
    "signed bytes": (encode_tiff((GREY_8_BIT.astype(int) - 128).astype(np.int8)), None),
    "white is zero": (encode_tiff(4095 - GREY_12_BIT, photometric="miniswhite"), RANGE_12_BIT),
    "big-endian": (encode_tiff(GREY_12_BIT, byteorder=">"), RANGE_12_BIT),
    "32 bits": (encode_tiff(GREY_12_BIT.astype(np.uint32) << 20), (0, 2**32 - 1)),
    "float": (encode_tiff(GREY_12_BIT.astype(np.float32) / 4095), (0, 1)),
    "colour tiff": (encode_tiff(RGB_12_BIT, photometric="rgb"), RANGE_12_BIT),
    "compressed colour tiff": (
        encode_tiff(RGB_12_BIT, photometric="rgb", compression="zlib"),
        RANGE_12_BIT,
    ),
    "MaxSampleValue": (encode_tiff_with_max_value(4095), None),
    "wrong MaxSampleValue": (encode_tiff_with_max_value(255), RANGE_12_BIT),
    "colour png": (encode_png(RGB_12_BIT), RANGE_12_BIT),
    "png with alpha": (
        encode_png(np.dstack([GREY_12_BIT, np.full_like(GREY_12_BIT, 65535)])),
        RANGE_12_BIT,
    ),
    "sBIT, shifted": (encode_png(GREY_12_BIT << 4, 12), None),
    "sBIT, unscaled": (encode_png(GREY_12_BIT, 12), None),
    "sBIT, colour": (encode_png(RGB_12_BIT, 12), None),
    "12-bit jpeg 2000": (imagecodecs.jpeg2k_encode(GREY_12_BIT, bitspersample=12), None),
    "16-bit colour jpeg 2000": (imagecodecs.jpeg2k_encode(RGB_12_BIT), RANGE_12_BIT),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decoding_applies_bit_depth_sign_and_polarity(tmp_path, encoding):
    content, expected_range = ENCODINGS[encoding]
    for directory in ("train/a", "train/b", "test/a"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "scan.tif").write_bytes(content)

    dataset = load_full_dataset(
        tmp_path, "data.source.drop_copies=false", "data.source.trust_names=true"
    )

    assert dataset.pixel_range == expected_range
    assert np.abs(dataset.train.store[0].astype(int) - GREY_8_BIT[..., None]).max() <= 1


def test_read_image_keeps_dark_png_with_sbit_dark():
    content = encode_png(create_pixels(7, 200) << 4, 12)
    assert decode_file_content(content).max() == round(200 / 4095 * 255)


def test_read_image_prefers_declared_depth_to_any_range():
    content = encode_dicom(build_dicom(GREY_12_BIT, 12))

    pixels = decode_file_content(content, pixel_range=RANGE_16_BIT, file_range=(0, 1023))

    assert np.abs(pixels[..., 0] - GREY_8_BIT).max() <= 1


@pytest.mark.parametrize(
    ("values", "model_range", "mismatch"),
    [
        (GREY_12_BIT, RANGE_16_BIT, "nearly black"),
        (GREY_14_BIT, RANGE_16_BIT, "14 bits"),
        (GREY_12_BIT, None, "nearly black"),
        (GREY_12_BIT.astype(np.float32) / 4095, RANGE_12_BIT, "nearly black"),
        (GREY_16_BIT, RANGE_12_BIT, "clip"),
        (GREY_14_BIT, RANGE_12_BIT, "clip"),
        (np.where(GREY_12_BIT > 3500, 60000, 100).astype(np.uint16), RANGE_12_BIT, "clip"),
        (GREY_12_BIT.astype(np.int16) - 1024, RANGE_12_BIT, "clip"),
        (GREY_16_BIT, (0, 2000), "clip"),
    ],
)
def test_select_pixel_range_rejects_file_of_another_depth(values, model_range, mismatch):
    with pytest.raises(InputError, match=f"scan declares no bit depth.*{mismatch}.*--pixel-range"):
        decode_file_content(encode_tiff(values), pixel_range=model_range)


@pytest.mark.parametrize(
    ("values", "model_range", "file_range"),
    [
        pytest.param(GREY_12_BIT, RANGE_16_BIT, RANGE_12_BIT, id="explicit_range"),
        pytest.param(GREY_12_BIT, RANGE_16_BIT, RANGE_16_BIT, id="confirmed_as_dark"),
        pytest.param(GREY_12_BIT * 0, RANGE_16_BIT, None, id="blank"),
        pytest.param(
            np.where(GREY_12_BIT == 4095, 65535, GREY_12_BIT), RANGE_12_BIT, None, id="hot_pixel"
        ),
        pytest.param(GREY_12_BIT, (0, 2500), None, id="window"),
    ],
)
def test_select_pixel_range_accepts_file_that_fits(values, model_range, file_range):
    _, white = file_range or model_range
    expected = (values / white).clip(0, 1) * 255

    pixels = decode_file_content(
        encode_tiff(values), pixel_range=model_range, file_range=file_range
    )

    assert np.abs(pixels[..., 0] - expected).max() <= 0.51


def test_select_pixel_range_rejects_file_that_contradicts_explicit_range():
    content = encode_png(GREY_16_BIT)
    with pytest.raises(InputError, match=r"--pixel-range 0\.\.4095 would clip"):
        decode_file_content(content, pixel_range=RANGE_16_BIT, file_range=RANGE_12_BIT)
