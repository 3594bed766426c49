"""Compositing images that have an alpha channel onto an opaque background."""

import numpy as np
from PIL import Image

from fl_crypt.data.images.bit_depth import PixelRange

# Content that is everywhere at least this fraction of white would be invisible on white.
_LIGHT_THRESHOLD = 7 / 8


def composite_image(image: Image.Image) -> Image.Image:
    """Return an 8-bit `image` without its alpha channel, palette transparency or colour key."""
    if not image.has_transparency_data:
        return image
    if image.mode not in ("RGBA", "LA"):
        image = image.convert("RGBA")
    min_alpha, max_alpha = image.getchannel("A").getextrema()
    if min_alpha == max_alpha:
        return image.convert(image.mode.removesuffix("A"))
    samples = np.asarray(image)
    opacity = samples[..., -1] / np.float32(255)
    values = composite_values(samples[..., :-1], opacity, (0, 255))
    return Image.fromarray(values if image.mode == "RGBA" else values[..., 0])


def composite_values(
    values: np.ndarray, opacity: np.ndarray, value_range: PixelRange
) -> np.ndarray:
    """Return `values` composited on white, or on black if all visible pixels are nearly white.

    Args:
        values: Samples with shape (height, width, channels), not premultiplied.
        opacity: Alpha in 0..1, with shape (height, width). Some pixel must be visible.
        value_range: The values of black and white.
    """
    black, white = value_range
    weight = opacity[..., None]
    min_visible_value = values.min(where=weight > 0, initial=values.max())
    is_light = (float(min_visible_value) - black) / (white - black) >= _LIGHT_THRESHOLD
    background = black if is_light else white
    composited = values * weight + background * (1 - weight)
    if values.dtype.kind != "f":
        composited = np.rint(composited)
    return composited.astype(values.dtype)
