"""Decoding an image file of any supported format to upright 8-bit RGB."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fl_crypt.data.images import discovery, legacy
from fl_crypt.data.images.bit_depth import (
    UINT16_RANGE,
    HighBitDepthImage,
    PixelRange,
    select_pixel_range,
)
from fl_crypt.data.images.channels import composite_image
from fl_crypt.data.images.high_bit_depth_files import read_high_bit_depth
from fl_crypt.data.images.legacy import CURRENT_READER_VERSION, ReaderVersion
from fl_crypt.data.images.pixel_arrays import build_image
from fl_crypt.system import environment, progress
from fl_crypt.system.errors import InputError
from fl_crypt.system.parallel import parallel_map

ImageSource = str | Path | BinaryIO | np.ndarray
Resolution = tuple[int, int]  # height and width
DecodedImage = Image.Image | HighBitDepthImage
InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

_IMAGES_PER_TASK = 8
# Pillow resizes images with fewer pixels, so that a dataset of those need not import torch.
_MIN_TORCH_RESIZE_PIXELS = 256 * 256


def read_image(
    source: ImageSource,
    name: object,
    size: Resolution | None = None,
    pixel_range: PixelRange | None = None,
    reader_version: ReaderVersion = CURRENT_READER_VERSION,
    *,
    file_range: PixelRange | None = None,
) -> np.ndarray:
    """Read a trained model's input image as its training images were read.

    Args:
        source: The file, or its samples.
        name: Identifies the file in error messages.
        size: The size of the model's training images. None keeps the file's size.
        pixel_range: The model's range for high bit depth files that declare none. None is 16 bits.
        reader_version: The version that read the model's training images.
        file_range: The range of such files, if the user has specified it.

    Returns:
        Upright uint8 RGB pixels, with shape (height, width, 3).

    Raises:
        InputError: The file cannot be decoded, or its values do not fit the range.
    """
    image = decode_image(source, name, reader_version)
    if isinstance(image, legacy.Version1Image):
        image = legacy.rescale_version_1(image, name, file_range)
    if isinstance(image, HighBitDepthImage) and not image.declared_range:
        pixel_range = select_pixel_range(image, name, pixel_range, file_range)
    return convert_to_rgb(image, size, pixel_range or UINT16_RANGE, reader_version)


def decode_image(
    source: ImageSource, name: object, reader_version: ReaderVersion = CURRENT_READER_VERSION
) -> DecodedImage:
    """Decode `source` to an upright image at its own size and bit depth.

    Args:
        source: The file, or its samples.
        name: Identifies the file in error messages.
        reader_version: The version whose pixels to reproduce.

    Raises:
        InputError: The file cannot be decoded, or contains NaN or infinity.
    """
    with discovery.translate_decode_errors(name):
        if isinstance(source, np.ndarray):
            is_legacy = reader_version < CURRENT_READER_VERSION
            image = legacy.decode_legacy_array(source) if is_legacy else build_image(source)
        else:
            with _open_source(source) as file:
                image = _decode_file(file, name, reader_version)
    if isinstance(image, HighBitDepthImage) and not np.isfinite(image.values).all():
        raise InputError(f"{name} has pixels that are NaN or infinite; replace them")
    return image


def convert_to_rgb(
    image: DecodedImage,
    size: Resolution | None,
    pixel_range: PixelRange,
    reader_version: ReaderVersion = CURRENT_READER_VERSION,
) -> np.ndarray:
    """Return a decoded image as uint8 RGB pixels, with shape (height, width, 3).

    The bit depth is reduced before resizing, so that every encoding of an image resizes alike.

    Args:
        image: The result of `decode_image`.
        size: The size to resize to. None keeps the image's size.
        pixel_range: Scales a high bit depth image that declares no range.
        reader_version: The version whose resizing to reproduce.
    """
    if isinstance(image, HighBitDepthImage):
        image = Image.fromarray(image.to_uint8(pixel_range))
    if image.mode not in ("RGB", "L"):  # greyscale is resized as one channel
        image = image.convert("RGB")
    if size:
        pixels = _resize_image(image, size, allow_torch=reader_version >= 2)
    else:
        pixels = np.asarray(image)
    return np.ascontiguousarray(pixels) if pixels.ndim == 3 else np.dstack([pixels] * 3)


def read_image_size(source: ImageSource, name: object) -> Resolution:
    """Return the height and width of `source`, from its header alone where Pillow can read that."""
    if isinstance(source, np.ndarray):
        return source.shape[0], source.shape[1]
    with discovery.translate_decode_errors(name), _open_source(source) as file:
        if not discovery.is_dicom(discovery.read_header(file)):
            with suppress(UnidentifiedImageError):
                return Image.open(file).size[::-1]
        image = _decode_file(file, name, CURRENT_READER_VERSION)
        return convert_to_rgb(image, None, UINT16_RANGE).shape[:2]


def read_in_parallel(
    read: Callable[[InputT], OutputT], images: Iterable[InputT]
) -> Iterator[OutputT]:
    """Yield `read(image)` for each of `images`, in order, computed by one thread per core.

    Only a few results are in memory at a time. Each advances the current progress task.
    """
    image_iterator = iter(images)
    chunks = iter(lambda: list(itertools.islice(image_iterator, _IMAGES_PER_TASK)), [])
    core_count = environment.count_usable_cores()

    def read_chunk(chunk: list[InputT]) -> list[OutputT]:
        return [read(image) for image in chunk]

    with ThreadPoolExecutor(core_count) as executor:
        for outputs in parallel_map(executor, read_chunk, chunks, prefetch_count=2 * core_count):
            yield from outputs
            progress.get_reporter().advance(len(outputs))


def _open_source(source: str | Path | BinaryIO) -> AbstractContextManager[BinaryIO]:
    """Open a path. An open file is passed through, and is not closed on exit."""
    if isinstance(source, str | Path):
        return open(source, "rb")  # noqa: PTH123
    return nullcontext(source)


def _decode_file(file: BinaryIO, name: object, reader_version: ReaderVersion) -> DecodedImage:
    if reader_version < CURRENT_READER_VERSION:
        legacy_image = legacy.decode_legacy_file(file, name, reader_version)
        if legacy_image is not None:
            return legacy_image

    header = discovery.read_header(file)
    # pydicom and tifffile are slow to import, and most datasets need neither.
    if discovery.is_dicom(header):
        from fl_crypt.data.images.dicom import read_dicom

        return read_dicom(file, name)
    if discovery.is_tiff(header):
        from fl_crypt.data.images.tiff import read_tiff

        return read_tiff(file, name)

    image = Image.open(file)
    high_bit_depth_image = read_high_bit_depth(image, file)
    if high_bit_depth_image is not None:
        return high_bit_depth_image
    ImageOps.exif_transpose(image, in_place=True)  # this also loads the pixels
    return composite_image(image)


def _resize_image(image: Image.Image, size: Resolution, *, allow_torch: bool) -> np.ndarray:
    """Return the pixels of an RGB or greyscale `image`, resized with a bicubic filter.

    torch has the same filter as Pillow, and is several times faster. Only their rounding differs.
    """
    height, width = size
    is_small = image.width * image.height < _MIN_TORCH_RESIZE_PIXELS
    if not allow_torch or is_small or image.size == (width, height):
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    torch = _import_torch()
    batch = torch.from_numpy(np.atleast_3d(np.array(image))[None]).permute(0, 3, 1, 2)
    batch = torch.nn.functional.interpolate(batch, size, mode="bicubic", antialias=True)
    pixels: np.ndarray = batch[0].numpy().transpose(1, 2, 0)
    return pixels if image.mode == "RGB" else pixels[..., 0]


@cache
def _import_torch() -> Any:
    with environment.pause_gc():
        import torch
    return torch
