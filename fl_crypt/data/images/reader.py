"""Reading image files for inference, with the settings that a model's training images had."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_crypt.data.images.bit_depth import PixelRange
from fl_crypt.data.images.decode import ImageSource, read_image, read_in_parallel
from fl_crypt.data.images.legacy import ReaderVersion


@dataclass(frozen=True)
class ImageReader:
    """Decodes images to upright uint8 RGB arrays. It is stateless, so threads may share it.

    Attributes:
        size: The (height, width) at which the model's training images were stored. None keeps
            each image's own size.
        model_range: The model's range for high bit depth files that declare none. None is 16 bits.
        reader_version: The version of the decoding rules that the model was trained with.
        file_range: The range of such files, if the user has stated it with `pixel_range`.
    """

    size: tuple[int, int] | None
    model_range: PixelRange | None
    reader_version: ReaderVersion
    file_range: PixelRange | None = None

    def read(self, source: ImageSource, name: object) -> np.ndarray:
        """Return the pixels of one image, with shape (height, width, 3).

        Args:
            source: The file, or its samples.
            name: The image's name in error messages.

        Raises:
            InputError: The file cannot be decoded, or its pixel range is ambiguous.
        """
        return read_image(
            source,
            name,
            self.size,
            self.model_range,
            self.reader_version,
            file_range=self.file_range,
        )

    def read_files(self, paths: Iterable[Path]) -> Iterator[np.ndarray]:
        """Yield the pixels of each file in order, decoding on all cores."""
        return read_in_parallel(lambda path: self.read(path, path), paths)
