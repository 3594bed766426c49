"""Conversion of a decoder's array of samples to an oriented image without alpha."""

import numpy as np
from PIL import Image

from fl_crypt.data.images.bit_depth import HighBitDepthImage, PixelRange
from fl_crypt.data.images.channels import composite_values

ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to transpose, and then the step of the rows and the columns.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def apply_orientation(samples: np.ndarray, orientation: int | None) -> np.ndarray:
    """Return `samples` transformed as the EXIF or TIFF Orientation tag `orientation` specifies."""
    is_transposed, row_step, column_step = _ORIENTATIONS.get(orientation or 1, (False, 1, 1))
    if is_transposed:
        samples = samples.swapaxes(0, 1)
    return samples[::row_step, ::column_step]


def get_bit_range(bit_count: int, *, signed: bool = False) -> PixelRange | None:
    """Return the range of an integer of `bit_count` bits, or None for 16 bits or more.

    Exporters declare the container's 16 or 32 bits, whichever part of it the values fill.
    """
    if bit_count >= 16:
        return None
    min_value = -(2 ** (bit_count - 1)) if signed else 0
    return min_value, min_value + 2**bit_count - 1


def build_image(
    samples: np.ndarray,
    declared_range: PixelRange | None = None,
    *,
    inverted: bool = False,
    premultiplied: bool = False,
) -> Image.Image | HighBitDepthImage:
    """Return the opaque image of grey or RGB `samples`. A second or fourth channel is alpha.

    Args:
        samples: An array with shape (height, width) or (height, width, channels).
        declared_range: The values of black and white, if the file declares them. The default for
            uint8 is 0..255.
        inverted: Whether the lowest value is white.
        premultiplied: Whether the colour channels are already multiplied by alpha.
    """
    samples = np.atleast_3d(samples)
    if samples.dtype == np.uint8:
        declared_range = declared_range or (0, 255)
    if samples.shape[2] in (2, 4):
        samples, declared_range = _remove_alpha(samples, declared_range, inverted, premultiplied)
    values = samples[..., 0] if samples.shape[2] == 1 else samples
    if values.dtype == np.uint8 and declared_range == (0, 255) and not inverted:
        return Image.fromarray(values)
    return HighBitDepthImage(values, declared_range, inverted)


def _remove_alpha(
    samples: np.ndarray, declared_range: PixelRange | None, inverted: bool, premultiplied: bool
) -> tuple[np.ndarray, PixelRange | None]:
    """Return the composited colour channels and their declared range. Constant alpha is ignored."""
    values = samples[..., :-1]
    alpha = samples[..., -1:]
    if alpha.min() == alpha.max():
        return values, declared_range
    alpha_range = declared_range or HighBitDepthImage(alpha).compute_value_range()
    opacity = (alpha / alpha_range[1]).clip(0, 1)
    if premultiplied:
        values = (values / np.where(opacity > 0, opacity, 1)).clip(None, alpha_range[1])
        values = values.astype(samples.dtype)
    if not values.any():  # black is 0 on any scale, so the alpha channel gives the scale
        declared_range = alpha_range
    low, high = declared_range or HighBitDepthImage(values).compute_value_range()
    value_range = (high, low) if inverted else (low, high)
    return composite_values(values, opacity[..., 0], value_range), declared_range
