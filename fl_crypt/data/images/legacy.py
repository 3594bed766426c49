"""Reader versions, and decoding as versions 1 and 2 did it.

`data.source.rules` is the reader version. A stored run keeps its version, because it verifies the
hash of its data when it resumes. So the defects in this module must not be corrected:

- Both versions drop alpha, ignore PNG's sBIT chunk, read TIFF with Pillow, and apply DICOM lookup
  tables with pydicom, which overflows.
- Version 1 also scales 16-bit greyscale by 65535, keeps only the high byte of 16-bit colour, reads
  the first page of a TIFF stack, and always resizes with Pillow.
"""

import sys
from collections.abc import Mapping
from typing import Any, BinaryIO, Final, Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fl_crypt.config.schema import DataConfig
from fl_crypt.data.images import discovery
from fl_crypt.data.images.bit_depth import UINT16_RANGE, HighBitDepthImage, PixelRange, is_too_dark
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger

ReaderVersion = Literal[1, 2, 3]
CURRENT_READER_VERSION: Final = 3

_ARRAY_DATASETS = ("digits", "cifar10", "cifar100")  # every reader version gives the same pixels
_BITS_PER_SAMPLE_TAG = 258
_PHOTOMETRIC_TAG = 262
_SAMPLE_FORMAT_TAG = 339
_WHITE_IS_ZERO = 0  # a value of the PhotometricInterpretation tag
_SIGNED_INTEGER = 2  # a value of the SampleFormat tag
# By the last letter of a raw mode of Pillow: big-endian, little-endian or native.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Version1Image(HighBitDepthImage):
    """A 16-bit greyscale image, whose range version 1 assumed although the file declares none."""


def get_inference_reader_version(data: DataConfig) -> ReaderVersion:
    """Return the reader version for new images, given the `data` that a model was trained on."""
    default_version = CURRENT_READER_VERSION if data.name in _ARRAY_DATASETS else 1
    reader_version: ReaderVersion = data.source.get("rules", default_version)
    return reader_version


def infer_reader_version(task: Mapping[str, Any]) -> ReaderVersion:
    """Return the reader version of a sealed model that records none, from its stored `task`."""
    if not task.get("image_shape"):  # a timm checkpoint, which no run has trained
        return CURRENT_READER_VERSION
    return 2 if "pixel_range" in task else 1


def decode_legacy_array(samples: np.ndarray) -> Image.Image | HighBitDepthImage:
    """Return `samples` as an image, without compositing an alpha channel."""
    return Image.fromarray(samples) if samples.dtype == np.uint8 else HighBitDepthImage(samples)


def decode_legacy_file(
    file: BinaryIO, name: object, reader_version: ReaderVersion
) -> Image.Image | HighBitDepthImage | None:
    """Decode `file` as `reader_version` did.

    Args:
        file: The open file.
        name: Identifies the file in error messages.
        reader_version: 1 or 2.

    Returns:
        The image, or None if that version could not identify the format. No stored run has read
        such a file, so the current decoders may.
    """
    if discovery.is_dicom(discovery.read_header(file)):
        return _read_dicom(file, name)
    try:
        return _read_with_pillow(file, name, reader_version)
    except UnidentifiedImageError:
        return None


def rescale_version_1(
    image: Version1Image, name: object, file_range: PixelRange | None
) -> HighBitDepthImage:
    """Return a new input `image` for a model of version 1, with `file_range` or else 16 bits.

    A dark image gets only a warning: such a run divided by 257 and recorded no range, so its
    training images may have been as dark.
    """
    if not file_range and is_too_dark(image.compute_value_range(), UINT16_RANGE):
        logger.warning(
            "%s is nearly black on this model's range of 0..65535; if it has fewer bits than the"
            " training images, set --pixel-range LOW HIGH",
            name,
        )
    return HighBitDepthImage(image.values, file_range or UINT16_RANGE)


def _read_dicom(file: BinaryIO, name: object) -> HighBitDepthImage:
    """Decode a DICOM file with Pillow where it has the codec, and with pydicom's lookup tables."""
    from pydicom import pixels

    from fl_crypt.data.images import dicom

    dataset = dicom.load_dataset(file, name)
    if dataset.file_meta.TransferSyntaxUID in dicom.PILLOW_SYNTAXES:
        values = pixels.pixel_array(dataset, decoding_plugin="pillow")
    else:
        values = dicom.decode_pixels(dataset, name)
    return dicom.interpret_pixels(values, dataset, name, pixels.apply_modality_lut, _apply_voi)


def _apply_voi(values: np.ndarray, dataset: Any) -> tuple[np.ndarray, PixelRange] | None:
    from pydicom import pixels

    from fl_crypt.data.images.dicom_luts import get_first_number

    width = get_first_number(dataset, "WindowWidth", 0)
    if width > 0:
        centre = get_first_number(dataset, "WindowCenter", 0)
        function = dataset.get("VOILUTFunction")
        if function == "SIGMOID":
            return np.tanh(2 * (values - centre) / width), (-1, 1)
        white_offset = 0 if function == "LINEAR_EXACT" else 1
        return values, (centre - width / 2, centre + width / 2 - white_offset)
    if not dataset.get("VOILUTSequence"):
        return None
    bit_count = dataset.VOILUTSequence[0].LUTDescriptor[2]
    return pixels.apply_voi(values.astype(np.int64), dataset), (0, 2**bit_count - 1)


def _read_with_pillow(
    file: BinaryIO, name: object, reader_version: ReaderVersion
) -> Image.Image | HighBitDepthImage:
    """Decode any format except DICOM. The later conversion to RGB drops alpha."""
    image = Image.open(file)
    if reader_version == 1 and image.mode.startswith("I;16"):
        return Version1Image(_read_upright(image), UINT16_RANGE)
    if reader_version > 1 and image.format == "TIFF":
        _reject_stack(image, name)
    if reader_version > 1 or image.mode in ("I", "F"):
        high_bit_depth_image = _read_high_bit_depth(image, file)
        if high_bit_depth_image is not None:
            return high_bit_depth_image
    ImageOps.exif_transpose(image, in_place=True)  # this also loads the pixels
    return image


def _reject_stack(image: Any, name: object) -> None:
    """Raise InputError if a second page has the first one's size. A smaller page is a preview."""
    if not image.is_animated:
        return
    first_size = image.size
    image.seek(1)
    if image.size == first_size:
        raise InputError(f"{name} is a stack of pages; export the slices to classify")
    image.seek(0)


def _read_high_bit_depth(image: Any, file: BinaryIO) -> HighBitDepthImage | None:
    """Decode `image`, which is opened from `file` but not loaded. Return None if it is uint8."""
    tags = getattr(image, "tag_v2", {})
    is_signed = tags.get(_SAMPLE_FORMAT_TAG, (1,))[0] == _SIGNED_INTEGER
    if image.mode in ("RGB", "RGBA") and ";16" in _get_raw_mode(image):
        return _read_16_bit_colour(image, file) if image.format in ("PNG", "TIFF") else None
    if image.mode == "L" and is_signed:
        return HighBitDepthImage(_read_upright(image).view(np.int8), (-128, 127))
    if not image.mode.startswith(("I", "F")):
        return None
    if image.format == "PPM" and image.tile[0].codec_name != "raw":
        return _read_pgm(image)

    bit_count = tags.get(_BITS_PER_SAMPLE_TAG, (16,))[0]
    values = _read_upright(image)
    if tags and image.mode == "I" and not is_signed:
        values = values.view(np.uint32)
    declared_range = (0, 2**bit_count - 1) if bit_count < 16 else None
    return HighBitDepthImage(values, declared_range, tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO)


def _read_pgm(image: Any) -> HighBitDepthImage:
    """Decode a PGM file that Pillow would rescale from its maxval to 16 bits."""
    tile = image.tile[0]
    max_value = tile.args[-1]
    if tile.codec_name == "ppm":  # this decoder rescales pixel by pixel, in Python
        image.tile = [tile._replace(codec_name="raw", args="I;16B")]
        return HighBitDepthImage(np.asarray(image), (0, max_value))
    return HighBitDepthImage(np.asarray(image), (0, 65535) if max_value < 65535 else None)


def _read_16_bit_colour(image: Any, file: BinaryIO) -> HighBitDepthImage:
    """Decode twice: Pillow keeps each sample's high byte or, in the opposite order, its low one."""
    raw_mode = _get_raw_mode(image)  # loading the image clears it
    high_bytes = _read_upright(image)[..., :3].astype(np.uint16)
    is_greyscale = raw_mode.startswith("LA")
    swapped_mode = "ARGB" if is_greyscale else raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]

    def swap_byte_order(tile: Any) -> Any:
        arguments = swapped_mode if isinstance(tile.args, str) else (swapped_mode, *tile.args[1:])
        return tile._replace(args=arguments)

    swapped_image: Any = Image.open(file)
    swapped_image.tile = [swap_byte_order(tile) for tile in swapped_image.tile]
    low_bytes = _read_upright(swapped_image)[..., : 1 if is_greyscale else 3]
    return HighBitDepthImage(high_bytes << 8 | low_bytes)


def _get_raw_mode(image: Any) -> str:
    """Return Pillow's name for the sample layout of an unloaded `image`, such as "RGB;16B"."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _read_upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)
