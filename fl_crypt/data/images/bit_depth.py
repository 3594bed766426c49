"""Reducing images of more than 8 bits per sample to 8 bits, and selecting the range for that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_crypt.system.errors import InputError

PixelRange = tuple[float, float]  # the values that are mapped to black and to white
UINT16_RANGE = (0.0, 65535.0)

_UINT14_MAX = 2**14 - 1
_CLIPPING_MARGIN = 1 / 16  # of the range's width, for overshoot from resampling
# The fraction of the foreground that may be clipped. A bit depth allows for hot pixels and
# annotations. Any other range is a window, which is meant to clip.
_MAX_CLIPPED_BY_BIT_DEPTH = 0.01
_MAX_CLIPPED_BY_WINDOW = 0.5


@dataclass(frozen=True)
class HighBitDepthImage:
    """An image's unscaled values, with the file's metadata on how to display them.

    Attributes:
        values: The samples, with shape (height, width) or (height, width, 3).
        declared_range: The file's black and white. None if the values may fill only part of their
            container, as 12-bit values in a 16-bit PNG file do.
        is_inverted: Whether the lowest value is white.
    """

    values: np.ndarray
    declared_range: PixelRange | None = None
    is_inverted: bool = False

    def compute_value_range(self) -> PixelRange:
        """Return the range that contains all values, rounded outward to whole bits.

        Rounding makes most images and sites agree, and keeps the exact extrema private.
        """
        minimum = float(self.values.min())
        maximum = float(self.values.max())
        low = -_round_up_to_power_of_two(-minimum) + 0.0  # adding zero turns -0.0 into 0.0
        if self.values.dtype.kind == "f":
            return low, _round_up_to_power_of_two(maximum)
        level_count = max(256, _round_up_to_power_of_two(maximum - low + 1))
        return low, low + level_count - 1

    def to_uint8(self, default_range: PixelRange) -> np.ndarray:
        """Return the values scaled to uint8 by the declared range, or else by `default_range`."""
        low, high = self.declared_range or default_range
        scale = np.float32(255 / ((high - low) or 1))
        scaled = (self.values.astype(np.float32) - low) * scale
        scaled.clip(0, 255, out=scaled)
        pixels = np.rint(scaled, out=scaled).astype(np.uint8)
        return 255 - pixels if self.is_inverted else pixels


def merge_ranges(first: PixelRange | None, second: PixelRange) -> PixelRange:
    """Return the smallest range that contains `second` and, unless it is None, `first`."""
    if not first:
        return second
    return min(first[0], second[0]), max(first[1], second[1])


def is_too_dark(value_range: PixelRange, pixel_range: PixelRange) -> bool:
    """Return whether scaling by `pixel_range` leaves `value_range` about 16 levels or fewer."""
    return 15 * (value_range[1] - value_range[0]) < pixel_range[1] - pixel_range[0]


def parse_pixel_range(pixel_range: Sequence[float] | None) -> PixelRange | None:
    """Return the user's `pixel_range` as a tuple of floats, or None if it is None.

    Raises:
        InputError: `pixel_range` is not two finite numbers in ascending order.
    """
    if pixel_range is None:
        return None
    try:
        low, high = np.asarray(pixel_range, dtype=float).tolist()
        if -math.inf < low < high < math.inf:
            return low, high
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"--pixel-range must be two finite numbers, with LOW below HIGH; got {pixel_range!r}"
    )


def select_pixel_range(
    image: HighBitDepthImage,
    name: object,
    model_range: PixelRange | None,
    file_range: PixelRange | None,
) -> PixelRange:
    """Return the range by which to scale a model's input file that declares no bit depth.

    The result depends on that file alone, never on the other files of the call.

    Args:
        image: The file's values.
        name: Identifies the file in error messages.
        model_range: The range of the model's training images. None stands for 16 bits.
        file_range: The user's range, which replaces the model's. If it equals the model's, the
            user has confirmed that range, and even a dark or saturated image is accepted.

    Raises:
        InputError: The range would leave the image nearly black, or clip it.
    """
    low, high = model_range or UINT16_RANGE
    if file_range == (low, high):
        return low, high
    if file_range:
        low, high = file_range
    mismatch = _describe_mismatch(image, (low, high), is_explicit=file_range is not None)
    if not mismatch:
        return low, high

    if file_range:
        origin = "--pixel-range"
    elif model_range:
        origin = "the model's range"
    else:
        origin = "the model was trained without a scale for such files, and the 16-bit range"
    value_low, value_high = image.compute_value_range()
    raise InputError(
        f"{name} declares no bit depth and has values within {value_low:.10g}..{value_high:.10g};"
        f" {origin} {low:.10g}..{high:.10g} would {mismatch}. Set --pixel-range (pixel_range in"
        " Python) to the black and white of its source, such as --pixel-range 0 4095 for 12 bits,"
        " with one call for each bit depth. The model's own range accepts the file as it is"
    )


def _describe_mismatch(
    image: HighBitDepthImage, pixel_range: PixelRange, *, is_explicit: bool
) -> str | None:
    """Return how `pixel_range` would degrade `image`, or None if the values fit it."""
    if not image.values.any():  # zero is black in any range
        return None
    low, high = pixel_range
    maximum = float(image.values.max())
    value_ranges = (image.compute_value_range(), (low, maximum))
    if any(is_too_dark(value_range, pixel_range) for value_range in value_ranges):
        return "leave it nearly " + ("white" if image.is_inverted else "black")

    margin = _CLIPPING_MARGIN * (high - low)
    clipped_count = np.count_nonzero(image.values > high + margin)
    foreground_count = np.count_nonzero(image.values > low)
    max_clipped_fraction = _MAX_CLIPPED_BY_WINDOW
    is_bit_depth = low == 0 and (math.log2(high + 1).is_integer() or math.log2(high).is_integer())
    if is_bit_depth:
        clipped_count += np.count_nonzero(image.values < -margin)
        max_clipped_fraction = _MAX_CLIPPED_BY_BIT_DEPTH
    if clipped_count > max_clipped_fraction * foreground_count:
        return f"clip {clipped_count:,} of its {image.values.size:,} values"

    # 14-bit detectors write 16-bit files too.
    if pixel_range == UINT16_RANGE and not is_explicit and maximum <= _UINT14_MAX:
        return "darken it fourfold or more, if it has 14 bits or fewer"
    return None


def _round_up_to_power_of_two(value: float) -> float:
    """Return the smallest power of two that is at least `value`, or 0 unless it is positive."""
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0
