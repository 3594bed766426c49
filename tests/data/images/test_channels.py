"""Transparent images are composited, so that their content stays visible."""

import numpy as np
import pytest
from image_files import (
    create_pixels,
    decode_file_content,
    encode_png,
    encode_tiff,
    encode_with_pillow,
)
from PIL import Image

from fl_crypt.data.images.decode import read_image

ALPHA = create_pixels(1)
DRAWING = np.dstack([ALPHA * 0] * 3 + [ALPHA])
COLOUR = np.dstack([create_pixels(index) for index in range(2, 5)])


def encode_palette_drawing():
    image = Image.fromarray(ALPHA)
    image.putpalette(bytes(768))
    return encode_with_pillow(image, "PNG", transparency=bytes(range(256)))


DRAWINGS = {
    "RGBA": encode_with_pillow(Image.fromarray(DRAWING), "PNG"),
    "LA": encode_with_pillow(Image.fromarray(DRAWING[..., 2:]), "PNG"),
    "palette": encode_palette_drawing(),
    "WebP": encode_with_pillow(Image.fromarray(DRAWING), "WEBP", lossless=True),
    "TIFF": encode_tiff(DRAWING),
    "16-bit RGBA": encode_png(DRAWING.astype(np.uint16) * 257),
    "16-bit LA": encode_png(DRAWING[..., 2:].astype(np.uint16) * 257),
}


@pytest.mark.parametrize("kind", DRAWINGS)
def test_composite_puts_black_strokes_on_white(kind):
    np.testing.assert_array_equal(decode_file_content(DRAWINGS[kind]), np.dstack([255 - ALPHA] * 3))


def test_composite_puts_white_strokes_on_black():
    strokes = np.dstack([np.full_like(COLOUR, 255), ALPHA])
    np.testing.assert_array_equal(read_image(strokes, "array"), np.dstack([ALPHA] * 3))


def test_composite_matches_pillow():
    image = Image.fromarray(np.dstack([COLOUR, ALPHA]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    premultiplied = encode_tiff(np.asarray(image.convert("RGBa")), extrasamples=["assocalpha"])
    for content in (encode_with_pillow(image, "PNG"), premultiplied):
        assert np.abs(decode_file_content(content) - expected).max() <= 1


@pytest.mark.parametrize("alpha", [0, 255])
@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_composite_ignores_constant_alpha(alpha, file_format):
    image = Image.fromarray(np.dstack([COLOUR, np.full_like(ALPHA, alpha)]))
    np.testing.assert_array_equal(
        decode_file_content(encode_with_pillow(image, file_format)), COLOUR
    )
