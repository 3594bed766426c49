import numpy as np
import pytest
from image_files import build_dicom, build_lut, create_pixels, decode_file_content, encode_dicom
from pydicom.pixels import apply_modality_lut, apply_voi_lut

MAX_ROUNDING_ERROR = 0.51


def decode_greyscale(scan, **options):
    return decode_file_content(encode_dicom(scan), **options)[..., 0]


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_rescale_and_window_match_pydicom(function, photometric):
    window = {"WindowCenter": [40, 0], "WindowWidth": [900, 5], "VOILUTFunction": function}
    scan = build_dicom(
        create_pixels(0, 1023), 12, photometric, RescaleSlope=2, RescaleIntercept=-1024, **window
    )
    windowed = apply_voi_lut(apply_modality_lut(scan.pixel_array, scan), scan)
    expected = (windowed + 1024) / (2 * 4095) * 255
    if photometric == "MONOCHROME1":
        expected = 255 - expected

    assert np.abs(decode_greyscale(scan) - expected).max() <= MAX_ROUNDING_ERROR


@pytest.mark.parametrize(
    ("entry_bits", "declared_bits", "is_packed"),
    [
        (8, 8, False),
        (8, 8, True),
        (12, 12, False),
        (12, 16, False),
        (16, 16, False),
        (12, 8, False),
    ],
)
@pytest.mark.parametrize("first_value", [100, -900])
def test_voi_lut_follows_standard(entry_bits, declared_bits, is_packed, first_value):
    """PS3.3 C.11.2.1.1: values outside the table take its first or last entry."""
    white = 2**entry_bits - 1
    entries = np.round(np.sqrt(np.linspace(0, 1, 2000)) * white).astype(int)
    lut_data = bytes(entries.tolist()) if is_packed else None
    stored = create_pixels(0, 4095)
    scan = build_dicom(stored, 12, RescaleSlope=1, RescaleIntercept=-1024)
    scan.VOILUTSequence = build_lut(entries, first_value, declared_bits, lut_data)
    indices = [min(max(int(value) - 1024 - first_value, 0), 1999) for value in stored.flat]
    expected = entries[indices].reshape(stored.shape) / white * 255

    assert np.abs(decode_greyscale(scan) - expected).max() <= MAX_ROUNDING_ERROR


def test_modality_lut_does_not_overflow_signed_pixels():
    stored = (create_pixels(0, 65535).astype(int) - 2**15).astype(np.int16)
    scan = build_dicom(stored, ModalityLUTSequence=build_lut(np.arange(2**16) >> 4, -(2**15), 16))

    pixels = decode_greyscale(scan, pixel_range=(0, 4095))

    assert np.abs(pixels - create_pixels(0)).max() <= 1


@pytest.mark.parametrize("width", [0.02, 0.5, 1])
def test_narrow_window_on_fractional_values_is_linear_exact(width):
    """PS3.3 C.11.2.1.3.2: y = (x - c) / w + 0.5."""
    stored = create_pixels(0, 4000)
    window = {"WindowCenter": 0.4, "WindowWidth": width}
    scan = build_dicom(stored, 12, RescaleSlope=0.00025, RescaleIntercept=0, **window)
    expected = ((stored * 0.00025 - 0.4) / width + 0.5).clip(0, 1) * 255

    assert np.abs(decode_greyscale(scan) - expected).max() <= MAX_ROUNDING_ERROR


def test_window_of_width_one_on_integers_is_threshold():
    """PS3.3 C.11.2.1.2.1: x <= c - 0.5 is black, and any other x is white."""
    stored = np.arange(256, dtype=np.uint8).reshape(16, 16)
    scan = build_dicom(stored, WindowCenter=100, WindowWidth=1)

    np.testing.assert_array_equal(decode_greyscale(scan), np.where(stored <= 99.5, 0, 255))


def test_invalid_window_on_integers_is_ignored():
    scan = build_dicom(create_pixels(0), WindowCenter=0.5, WindowWidth=0.5)
    np.testing.assert_array_equal(decode_greyscale(scan), create_pixels(0))
