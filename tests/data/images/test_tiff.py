"""TIFF files of every layout are read, or rejected with an error that names the cause."""

import io

import numpy as np
import pytest
import tifffile
from image_files import create_pixels, decode_file_content, encode_tiff, encode_with_pillow
from PIL import Image, ImageOps

from fl_crypt.data.images.decode import read_image_size
from fl_crypt.data.images.discovery import find_images
from fl_crypt.system.errors import InputError

RGB = np.dstack([create_pixels(index)[:12] for index in range(3)])
RGB_12_BIT = np.round(RGB * (4095 / 255)).astype(np.uint16)


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "packbits", "zstd"])
@pytest.mark.parametrize("options", [{}, {"tile": (16, 16), "byteorder": ">", "bigtiff": True}])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_read_tiff_decodes_planar_16_bit_samples(compression, options, photometric):
    planes = np.moveaxis(RGB_12_BIT, -1, 0)
    content = encode_tiff(
        planes, photometric=photometric, planarconfig="separate", compression=compression, **options
    )
    np.testing.assert_array_equal(decode_file_content(content, pixel_range=(0, 4095)), RGB)
    assert read_image_size(io.BytesIO(content), "scan") == (12, 16)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *[(mode, "tiff_lzw") for mode in ("1", "L", "P", "RGB", "RGBA", "LA", "CMYK", "LAB")],
        *[(mode, "jpeg") for mode in ("L", "RGB", "YCbCr", "CMYK")],
        ("1", "group4"),
        ("YCbCr", "tiff_lzw"),
    ],
)
def test_read_tiff_matches_pillow(mode, compression):
    content = encode_with_pillow(
        Image.fromarray(RGB).convert(mode), "TIFF", compression=compression
    )
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    assert np.abs(decode_file_content(content) - expected).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_tiff_applies_orientation(orientation):
    image = Image.fromarray(RGB)
    image.getexif()[0x0112] = orientation
    content = encode_tiff(RGB, extratags=[(0x0112, "H", 1, orientation)])
    np.testing.assert_array_equal(decode_file_content(content), ImageOps.exif_transpose(image))


def test_read_tiff_uses_declared_depth_of_packed_samples():
    values = RGB_12_BIT[..., 0]
    bits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=-1)[..., 4:]
    file = io.BytesIO(encode_tiff(values))
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        page.tags["BitsPerSample"].overwrite(12)
        page.tags["StripByteCounts"].overwrite(bits.size // 8)
        file.seek(page.dataoffsets[0])
        file.write(np.packbits(bits).tobytes())
    np.testing.assert_array_equal(decode_file_content(file.getvalue())[..., 0], RGB[..., 0])


@pytest.mark.parametrize("pages", [(RGB, RGB[::2, ::2]), (RGB[::2, ::2], RGB)])
def test_read_tiff_skips_preview_page(pages):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for page in pages:
            writer.write(page)
    np.testing.assert_array_equal(decode_file_content(file.getvalue()), RGB)


def test_find_images_detects_bigtiff_without_suffix(tmp_path):
    (tmp_path / "scan").write_bytes(encode_tiff(RGB, bigtiff=True))
    assert find_images(tmp_path) == [tmp_path / "scan"]


@pytest.mark.parametrize("reader_version", [2, 3])
@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((8, 8, 13), {"planarconfig": "contig"}, "has 13 bands"),
        ((8, 8, 2), {"planarconfig": "contig"}, "has 2 bands"),
        ((5, 8, 8), {}, "is a stack"),
    ],
)
def test_read_tiff_names_unsupported_layout(shape, options, cause, reader_version):
    content = encode_tiff(np.ones(shape, np.uint16), photometric="minisblack", **options)
    with pytest.raises(InputError, match=f"scan {cause}"):
        decode_file_content(content, reader_version=reader_version)


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_read_tiff_rejects_truncated_file(compression):
    content = encode_tiff(RGB, compression=compression)
    for length in (6, 40, len(content) - 30):
        with pytest.raises(InputError, match="cannot read scan"):
            decode_file_content(content[:length])
