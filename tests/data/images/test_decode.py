import io

import numpy as np
import pytest
import skimage.data
from image_files import decode_file_content, encode_tiff, encode_with_pillow
from PIL import ExifTags, Image

from fl_crypt.data.images.decode import read_image
from fl_crypt.system.errors import InputError


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK"])
def test_read_image_converts_colour_modes_to_rgb(mode):
    image = Image.new("RGB", (3, 2), (255, 51, 0)).convert(mode)

    pixels = decode_file_content(encode_with_pillow(image, "TIFF"))

    assert pixels.tolist() == [[[255, 51, 0]] * 3] * 2


def test_read_image_scales_16_bit_values():
    image = Image.fromarray(np.array([[0, 257 * 100, 65535]], dtype=np.uint16))

    pixels = decode_file_content(encode_with_pillow(image, "PNG"))

    assert pixels.tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


def test_read_image_applies_exif_orientation():
    upright = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a viewer rotates the image 90 degrees clockwise
    content = encode_with_pillow(Image.fromarray(np.rot90(upright)), "PNG", exif=exif)

    np.testing.assert_array_equal(decode_file_content(content), upright)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_read_image_resizes_large_image_like_pillow(mode):
    image = Image.fromarray(skimage.data.astronaut()[:400]).convert(mode)
    content = encode_with_pillow(image, "BMP")
    expected = np.asarray(image.resize((90, 64), Image.Resampling.BICUBIC).convert("RGB"))

    current_pixels = decode_file_content(content, size=(64, 90))
    version_1_pixels = decode_file_content(content, size=(64, 90), reader_version=1)

    assert np.abs(current_pixels - expected).max() <= 1
    np.testing.assert_array_equal(version_1_pixels, expected)


def test_read_image_rejects_stack():
    content = encode_tiff(np.ones((5, 16, 16), np.uint16))
    with pytest.raises(InputError, match="scan is a stack"):
        read_image(io.BytesIO(content), "scan")


def test_read_image_rejects_nan():
    image = Image.fromarray(np.full((2, 2), np.nan, np.float32))
    with pytest.raises(InputError, match="scan has pixels that are NaN"):
        read_image(io.BytesIO(encode_with_pillow(image, "TIFF")), "scan")
