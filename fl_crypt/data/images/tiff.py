"""Decoding TIFF files with tifffile."""

from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fl_crypt.data.images.bit_depth import HighBitDepthImage, PixelRange
from fl_crypt.data.images.pixel_arrays import (
    ORIENTATION_TAG,
    apply_orientation,
    build_image,
    get_bit_range,
)
from fl_crypt.system.errors import InputError

_GREYSCALE_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA_SAMPLE_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)  # tifffile converts their YCbCr to RGB
# The colour spaces that Pillow converts to RGB, with its name for each.
_PILLOW_MODES = {
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}


def read_tiff(file: BinaryIO, name: object) -> Image.Image | HighBitDepthImage:
    """Return the full-resolution image of a TIFF file, upright and opaque.

    Args:
        file: The open file.
        name: Identifies the file in error messages.

    Raises:
        InputError: The file is truncated, too large or a stack, or its samples are neither
            greyscale nor colour.
    """
    with tifffile.TiffFile(file, name="image", offset=0) as tiff:
        page = _select_page(tiff, name)
        samples = page.asarray(squeeze=False, maxworkers=1)
        # The axes are (planes, depth, height, width, interleaved samples).
        samples = np.moveaxis(samples[:, 0], 0, -1).reshape(*samples.shape[2:4], -1)
        samples = apply_orientation(samples, page.tags.valueof(ORIENTATION_TAG))
        return _interpret_samples(samples, page, name)


def _select_page(tiff: Any, name: object) -> Any:
    """Return the largest page. Smaller pages are previews or levels of a pyramid."""
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if not page.is_mask]
    if not pages:
        raise InputError(f"cannot read {name}: the TIFF file is truncated, or has no page")
    areas = [page.imagewidth * page.imagelength for page in pages]
    max_area = max(areas)
    page = pages[areas.index(max_area)]
    # ImageJ writes only the first page's header for a large stack.
    imagej_count = (tiff.imagej_metadata or {}).get("images", 1)
    page_count = max(areas.count(max_area), page.imagedepth, imagej_count)
    if page_count > 1:
        raise InputError(f"{name} is a stack of {page_count} pages; export the slices to classify")
    if Image.MAX_IMAGE_PIXELS and max_area > 2 * Image.MAX_IMAGE_PIXELS:
        raise InputError(
            f"{name} has {max_area:,} pixels, and the limit is {2 * Image.MAX_IMAGE_PIXELS:,};"
            " export tiles, or a lower resolution"
        )
    segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if page.compression != COMPRESSION.NONE and max(segment_ends) > tiff.filehandle.size:
        # Some codecs would pad the missing rows without an error.
        raise InputError(f"cannot read {name}: the TIFF file is truncated")
    return page


def _interpret_samples(
    samples: np.ndarray, page: Any, name: object
) -> Image.Image | HighBitDepthImage:
    """Return the image that `samples` encode under the page's PhotometricInterpretation."""
    photometric = page.photometric
    if photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS:
        photometric = PHOTOMETRIC.RGB
    if samples.dtype.kind == "c":
        raise InputError(f"{name} has complex samples; export their magnitude")
    if samples.dtype == bool:
        samples = samples.astype(np.uint8)
    if photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T
        if palette.max() > 255:
            palette = palette >> 8
        colours = palette.astype(np.uint8)[samples[..., 0]]
        alpha = samples[..., 1:2].astype(np.uint8)  # empty if the file has no alpha
        return build_image(np.dstack([colours, alpha]))
    if photometric in _PILLOW_MODES and samples.dtype.kind == "u":
        return _convert_colour_space(samples, _PILLOW_MODES[photometric])
    if photometric not in (*_GREYSCALE_PHOTOMETRICS, PHOTOMETRIC.RGB):
        raise InputError(
            f"{name} has the PhotometricInterpretation {getattr(photometric, 'name', photometric)}"
            f" with {samples.dtype} samples, which is not supported; export it as grey or RGB"
        )
    samples = _select_bands(
        samples, page, name, is_greyscale=photometric in _GREYSCALE_PHOTOMETRICS
    )
    return build_image(
        samples,
        _get_declared_range(samples, page),
        inverted=photometric == PHOTOMETRIC.MINISWHITE,
        premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
    )


def _select_bands(
    samples: np.ndarray, page: Any, name: object, *, is_greyscale: bool
) -> np.ndarray:
    """Return the grey or RGB bands, and alpha. Three bands without a colour space are RGB."""
    band_count = samples.shape[2]
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_SAMPLE_TYPES
    if band_count - has_alpha in (1, 3):
        return samples
    if band_count == 4 and not is_greyscale:  # RGB, and one band of padding or other data
        return samples[..., :3]
    raise InputError(
        f"{name} has {band_count} bands, and images must be grey or RGB; export 1 or 3 of its bands"
    )


def _get_declared_range(samples: np.ndarray, page: Any) -> PixelRange | None:
    """Return the range that BitsPerSample or MaxSampleValue declares."""
    if samples.dtype.kind == "f":
        return None
    if isinstance(page.bitspersample, tuple):  # tifffile expands RGB565 to 8 bits
        return 0, 255
    if page.bitspersample < 16:
        return get_bit_range(page.bitspersample, signed=samples.dtype.kind == "i")
    maximum = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    # Some writers store this image's own maximum. Only 2**n - 1 is a bit depth.
    is_bit_depth = maximum >= 255 and maximum & (maximum + 1) == 0
    if is_bit_depth and samples.min() >= 0 and samples.max() <= maximum:
        return get_bit_range(maximum.bit_length())
    return None


def _convert_colour_space(samples: np.ndarray, mode: str) -> Image.Image:
    """Return `samples` as RGB, from the most significant byte of each."""
    samples = samples[..., : Image.getmodebands(mode)] >> 8 * (samples.itemsize - 1)
    size = samples.shape[1::-1]
    return Image.frombytes(mode, size, samples.astype(np.uint8).tobytes()).convert("RGB")
