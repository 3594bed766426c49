"""Converting stored pixels and image files to a model's normalised input.

This module does not import timm at load time, because that would double the time of `encrypt`.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import nn

from fl_crypt.data.images.bit_depth import PixelRange
from fl_crypt.data.images.legacy import ReaderVersion, infer_reader_version
from fl_crypt.data.images.reader import ImageReader

_Size = tuple[PositiveInt, PositiveInt]  # height and width
_ChannelValues = tuple[float, float, float]


class Preprocessor(nn.Module):
    """Normalises an NCHW batch in [0, 1], and resizes it with Pillow's bicubic filter.

    Args:
        size: The output's height and width.
        mean: The mean to subtract from each channel.
        std: The standard deviation by which to divide each channel.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, size: tuple[int, int], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        images = (pixels - self.mean) / self.std  # there are fewer values before upscaling
        if images.shape[2:] == self.size:
            return images
        row_matrix = _build_resize_matrix(images.shape[2], self.size[0], images.device)
        column_matrix = _build_resize_matrix(images.shape[3], self.size[1], images.device)
        with torch.autocast(images.device.type, enabled=False):
            return row_matrix.T @ images @ column_matrix


class CropConfig(BaseModel):
    """A timm checkpoint's resizing and cropping, as arguments of `timm.data.create_transform`."""

    interpolation: str
    crop_pct: float
    crop_mode: str


class InputSpec(BaseModel):
    """How to convert image files to a model's input. It is stored with keys and with queries.

    Attributes:
        size: The model's input size.
        patch_size: The block size for image encryption.
        mean: The normalisation's mean of each channel.
        std: The normalisation's standard deviation of each channel.
        stored_size: For a run's model, the size of its training images. Otherwise None.
        crop: For a timm checkpoint, its own transform. Otherwise None.
        pixel_range: The model's range for high bit depth files that declare none.
        rules: The reader version.
    """

    model_config = ConfigDict(frozen=True)

    size: _Size
    patch_size: _Size
    mean: _ChannelValues
    std: _ChannelValues
    stored_size: _Size | None
    crop: CropConfig | None
    # An export of the first release lacks these two fields, and means their defaults.
    pixel_range: tuple[float, float] | None = None
    rules: ReaderVersion = 1

    @classmethod
    def from_description(
        cls, preprocess: Preprocessor, patch_size: _Size | None, description: dict[str, Any]
    ) -> Self:
        """Return the input specification of the model in a sealed file.

        Args:
            preprocess: The model's preprocessor.
            patch_size: The model's patch size.
            description: The sealed file's metadata: `task`, and optionally `crop` and `rules`.
        """
        task = description["task"]
        image_shape = task.get("image_shape")
        return cls.model_validate(
            {
                "size": preprocess.size,
                "patch_size": patch_size,
                "mean": preprocess.mean.flatten().tolist(),
                "std": preprocess.std.flatten().tolist(),
                "stored_size": image_shape and image_shape[:2],
                "crop": description.get("crop"),
                "pixel_range": task.get("pixel_range"),
                "rules": description.get("rules", infer_reader_version(task)),
            }
        )

    def load_batch(self, paths: list[Path], file_range: PixelRange | None = None) -> torch.Tensor:
        """Read image files as a normalised NCHW batch on the CPU.

        Args:
            paths: The files.
            file_range: The user's range for high bit depth files that declare none.

        Raises:
            InputError: A file cannot be decoded, or its values do not fit the range.
        """
        reader = ImageReader(self.stored_size, self.pixel_range, self.rules, file_range)
        images = list(reader.read_files(paths))
        if self.crop:
            from timm.data import create_transform

            options = self.crop.model_dump()
            transform = create_transform((3, *self.size), mean=self.mean, std=self.std, **options)
            return torch.stack([transform(Image.fromarray(image)) for image in images])
        pixels = torch.stack([torch.tensor(image) for image in images]).permute(0, 3, 1, 2) / 255
        batch: torch.Tensor = Preprocessor(self.size, self.mean, self.std)(pixels)
        return batch


@lru_cache(maxsize=16)
def _build_resize_matrix(input_size: int, output_size: int, device: torch.device) -> torch.Tensor:
    """Return the (input_size, output_size) matrix that resizes one axis.

    Resizing is linear, and a matrix product is several times faster than `F.interpolate`.
    """
    identity = torch.eye(input_size)[None, None]
    matrix = F.interpolate(identity, (input_size, output_size), mode="bicubic", antialias=True)
    return matrix[0, 0].to(device)
