import os
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from image_files import (
    CLASSES,
    build_dicom,
    create_pixels,
    decode_file_content,
    encode_dicom,
    encode_with_pillow,
    load_full_dataset,
    save_dicom,
    write_file,
)
from PIL import Image

from fl_crypt.data.images.decode import read_image
from fl_crypt.data.images.dicom import call_in_subprocess
from fl_crypt.data.images.discovery import find_images
from fl_crypt.system.errors import InputError

PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"
ADOBE_YCBCR_SEGMENT = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\x01"


def read_pixels(path, **options):
    return read_image(path, path, **options).astype(int)


def read_greyscale(path, **options):
    return read_pixels(path, **options)[..., 0]


@pytest.fixture(scope="module")
def equivalent_datasets(tmp_path_factory):
    """The same images as 8-bit class directories, as a table of 12-bit files, and as DICOM."""
    root = tmp_path_factory.mktemp("equivalent")
    table_rows = ["image,label"]
    for index in range(20):
        class_name = CLASSES[index // 10]
        pixels = create_pixels(index)
        values = np.round(pixels * (4095 / 255)).astype(np.uint16)
        scan = build_dicom(4095 - values, 12, "MONOCHROME1") if index % 2 else build_dicom(values)
        write_file(root / f"directories/{class_name}/{index:02}.png", pixels)
        write_file(root / f"table/{index:02}.png", values)
        save_dicom(root / f"dicom/{class_name}/1.2.840.{index:02}", scan)
        table_rows.append(f"{index:02},{class_name}")
    write_file(root / "table/labels.csv", "\n".join(table_rows))
    return root


@pytest.mark.parametrize("size", [16, 11, 40])
def test_dicom_and_table_datasets_match_8_bit_directories(equivalent_datasets, size):
    size_override = f"data.source.size={size}"
    expected = load_full_dataset(equivalent_datasets / "directories", size_override)

    for actual in (
        load_full_dataset(equivalent_datasets / "table", size_override, data="table"),
        load_full_dataset(equivalent_datasets / "dicom", size_override),
    ):
        assert actual.classes == expected.classes
        for name, split in expected.splits.items():
            assert actual.splits[name].labels.tolist() == split.labels.tolist()
            assert np.abs(actual.splits[name].store.astype(int) - split.store).max() <= 1


def test_read_dicom_maps_physical_units_independently_of_stored_values():
    hounsfield_units = create_pixels(0, 4095).astype(np.int16) - 1024
    offset_values = (hounsfield_units + 1024).astype(np.uint16)
    rescaled_scan = build_dicom(offset_values, 12, RescaleSlope=1, RescaleIntercept=-1024)
    padded_values = np.where(hounsfield_units == -1024, -2000, hounsfield_units).astype(np.int16)
    padded_scan = build_dicom(padded_values, 14, Modality="CT")
    padded_scan.add_new("PixelPaddingValue", "SS", -2000)

    for scan in (rescaled_scan, padded_scan):
        pixels = decode_file_content(encode_dicom(scan), pixel_range=(-1024, 3071))
        assert np.abs(pixels[..., 0] - create_pixels(0)).max() <= 1


@pytest.mark.parametrize(
    "syntax", ["RLE", "jp2klossless", "jpeg_ls_lossless", "bigendian", "implicit"]
)
def test_read_dicom_decodes_lossless_transfer_syntax(syntax):
    expected = read_greyscale(PYDICOM_FILES / "MR_small.dcm")

    actual = read_greyscale(PYDICOM_FILES / f"MR_small_{syntax}.dcm")

    assert expected.std() > 30
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("syntax", ["jpeg_gdcm", "jpeg_dcmtk", "dcmtk_+eb+cr", "rle_16bit"])
def test_read_dicom_decodes_compressed_colour(syntax):
    expected = read_pixels(PYDICOM_FILES / "SC_rgb_rle.dcm")

    actual = read_pixels(PYDICOM_FILES / f"SC_rgb_{syntax}.dcm")

    assert expected[0, 0].tolist() == [255, 0, 0]
    assert np.abs(actual - expected).mean() < 3


def test_read_dicom_accepts_file_without_meta_information(tmp_path):
    path = tmp_path / "IM1"
    scan = build_dicom(create_pixels(3))
    del scan.file_meta
    scan.save_as(path, implicit_vr=True)

    assert find_images(tmp_path) == [path]
    np.testing.assert_array_equal(read_greyscale(path), create_pixels(3))


@pytest.mark.parametrize("file_name", ["IM1.dcm", "IM1", "IM1.img"])
@pytest.mark.parametrize("missing_bytes", [128, 132])
def test_read_dicom_accepts_file_without_preamble(tmp_path, file_name, missing_bytes):
    path = tmp_path / file_name
    path.write_bytes(encode_dicom(build_dicom(create_pixels(3)))[missing_bytes:])

    assert find_images(tmp_path) == [path]
    np.testing.assert_array_equal(read_greyscale(path), create_pixels(3))


@pytest.mark.parametrize("decoder", ["gdcm", "pillow"])
@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL_422"])
@pytest.mark.parametrize("subsampling", ["4:2:2", "4:4:4"])
@pytest.mark.parametrize("segment", [b"", ADOBE_YCBCR_SEGMENT], ids=["no_segment", "adobe"])
def test_read_dicom_converts_ycbcr_jpeg_once(
    monkeypatch, decoder, photometric, subsampling, segment
):
    if decoder == "pillow":
        baseline_decoder = pydicom.pixels.get_decoder(pydicom.uid.JPEGBaseline8Bit)
        monkeypatch.delitem(baseline_decoder._available, "gdcm")
        monkeypatch.setitem(sys.modules, "gdcm", None)
    colour = (200, 120, 100)
    image = Image.new("RGB", (16, 16), colour)
    jpeg = encode_with_pillow(image, "JPEG", quality=95, subsampling=subsampling)
    jfif_end = 4 + int.from_bytes(jpeg[4:6], "big")
    scan = build_dicom(np.asarray(image), photometric="RGB", PhotometricInterpretation=photometric)
    scan.PixelData = pydicom.encaps.encapsulate([jpeg[:2] + segment + jpeg[jfif_end:]])
    scan.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit

    assert np.abs(decode_file_content(encode_dicom(scan)) - colour).max() <= 3


@pytest.mark.parametrize("file_name", ["GDCMJ2K_TextGBR.dcm", "SC_jpeg_no_color_transform.dcm"])
def test_read_dicom_matches_pydicom_on_colour_files(file_name):
    path = PYDICOM_FILES / file_name
    np.testing.assert_array_equal(read_pixels(path), pydicom.dcmread(path).pixel_array)


def test_read_dicom_rejects_volume(tmp_path):
    path = save_dicom(tmp_path / "chest.dcm", build_dicom(np.stack([create_pixels(0)] * 5)))
    with pytest.raises(InputError, match=r"chest\.dcm is a volume of 5 frames"):
        read_pixels(path)


@pytest.mark.parametrize("end_offset", [140, 400, -9])
def test_truncated_dicom_is_rejected_not_skipped(tmp_path, end_offset):
    path = tmp_path / "truncated"
    path.write_bytes(encode_dicom(build_dicom(create_pixels(0)))[:end_offset])

    # Either the listing or the decoding may detect the truncation.
    with pytest.raises(InputError, match=r"cannot read .*/truncated"):
        assert path in find_images(tmp_path)
        read_pixels(path)


def test_call_in_subprocess_recovers_from_crash():
    with pytest.raises(OSError, match="crashed the decoder"):
        call_in_subprocess(os._exit, 134)
    assert call_in_subprocess(os.getpid) != os.getpid()
