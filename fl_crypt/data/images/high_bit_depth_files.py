"""Decoding PNG, Netpbm and JPEG 2000 files of more than 8 bits.

Pillow would reduce their colour samples to the most significant byte, and ignores PNG's sBIT.
"""

import re
import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from fl_crypt.data.images.bit_depth import HighBitDepthImage, PixelRange
from fl_crypt.data.images.pixel_arrays import (
    ORIENTATION_TAG,
    apply_orientation,
    build_image,
    get_bit_range,
)

_PNG_SIGNATURE_BYTES = 8
_JPEG2000_SIZ = b"\xff\x4f\xff\x51"  # the start of the codestream, and its SIZ segment
_JPEG2000_DEPTH_OFFSET = 42


def read_high_bit_depth(image: Any, file: BinaryIO) -> Image.Image | HighBitDepthImage | None:
    """Decode `image`, which is opened from `file` but not loaded. Return None if it has 8 bits."""
    if image.format == "PNG" and ";16" in image.tile[0].args:
        return _read_png(image, file)
    if image.format == "PPM" and _get_netpbm_maximum(image) > 255:
        return _read_netpbm(image, file)
    if image.format == "JPEG2000":
        return _read_jpeg2000(file)
    if image.mode.startswith(("I", "F")):
        return HighBitDepthImage(np.asarray(image))
    return None


def _read_png(image: Any, file: BinaryIO) -> Image.Image | HighBitDepthImage:
    file.seek(0)
    content = file.read()
    if image.mode == "I;16":
        samples = np.asarray(image)
    else:
        import imagecodecs

        samples = imagecodecs.png_decode(content)
    samples = apply_orientation(samples, image.getexif().get(ORIENTATION_TAG))
    bit_count = _find_significant_bits(content)
    if not 0 < bit_count < 16:
        return build_image(samples)
    return build_image(samples, _get_png_range(samples, bit_count))


def _find_significant_bits(content: bytes) -> int:
    """Return the largest colour depth in a PNG file's sBIT chunk, or 16 if it has none."""
    offset = _PNG_SIGNATURE_BYTES
    while True:
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        if chunk_type == b"IDAT":
            return 16
        if chunk_type == b"sBIT":
            channel_count = 3 if length >= 3 else 1  # without alpha
            return max(content[offset + 8 : offset + 8 + channel_count])
        offset += length + 12  # the length, the type and the CRC take 4 bytes each


def _get_png_range(samples: np.ndarray, bit_count: int) -> PixelRange:
    """Return the range of 16-bit samples with `bit_count` significant bits.

    PNG requires such samples to be scaled up to 16 bits, but some writers store them unscaled.
    Scaling leaves the top padding bit of a dark sample at 0, which tells the two cases apart.
    """
    samples = np.atleast_3d(samples)
    colours = samples[..., : 3 if samples.shape[2] >= 3 else 1]
    top_padding_bit = 1 << (15 - bit_count)
    is_unscaled = colours.max() < 2**bit_count and (colours & top_padding_bit).any()
    return (0, 2**bit_count - 1) if is_unscaled else (0, 65535)


def _get_netpbm_maximum(image: Any) -> int:
    """Return the header's maxval. Pillow passes it to every decoder except the raw one."""
    tile = image.tile[0]
    if tile.codec_name != "raw" and image.mode != "1":
        return int(tile.args[-1])
    return 65535 if image.mode == "I" else 255


def _read_netpbm(image: Any, file: BinaryIO) -> Image.Image | HighBitDepthImage:
    maximum = _get_netpbm_maximum(image)
    shape = (image.height, image.width, len(image.getbands()))
    file.seek(image.tile[0].offset)
    if image.tile[0].codec_name == "ppm_plain":
        text_without_comments = re.sub(rb"#.*", b"", file.read())
        samples = np.array(text_without_comments.split()).astype(np.uint16)
    else:
        samples = np.frombuffer(file.read(), ">u2", count=int(np.prod(shape)))
    declared_range = (0, maximum) if maximum < 65535 else None
    return build_image(samples.reshape(shape), declared_range)


def _read_jpeg2000(file: BinaryIO) -> Image.Image | HighBitDepthImage | None:
    file.seek(0)
    content = file.read()
    depth_field = content[content.index(_JPEG2000_SIZ) + _JPEG2000_DEPTH_OFFSET]
    bit_count = (depth_field & 0x7F) + 1
    if bit_count <= 8:
        return None
    import imagecodecs

    declared_range = get_bit_range(bit_count, signed=depth_field > 0x7F)
    return build_image(imagecodecs.jpeg2k_decode(content), declared_range)
