"""Decoding a dataset's images into the cache, with one pixel range and duplicate detection."""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fl_crypt.data import dataset
from fl_crypt.data.images.bit_depth import HighBitDepthImage, PixelRange, is_too_dark, merge_ranges
from fl_crypt.data.images.decode import Resolution, convert_to_rgb, decode_image, read_in_parallel
from fl_crypt.data.images.legacy import ReaderVersion
from fl_crypt.data.index import Sample
from fl_crypt.data.multi_label import MULTI_LABEL_UNSUPPORTED
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError


class _DecodedSample(NamedTuple):
    pixels: np.ndarray
    digest: bytes  # of the content, independent of `applied_range`
    applied_range: PixelRange | None  # None unless the dataset's range scaled the pixels


class _ScaledImage(NamedTuple):
    """A stored image that was scaled by the dataset's range as it was known at the time."""

    split_name: str
    row: int
    sample: Sample
    applied_range: PixelRange


@dataclass(kw_only=True)
class SplitWriter:
    """Writes the splits of one dataset. Call `apply_final_range` after the last `write_split`.

    Without `fixed_range`, the range of high bit depth images widens as they are decoded.

    Attributes:
        directory: The dataset's directory.
        size: The height and width of the stored images.
        should_resize: Whether to resize the images. If not, each must already have `size`.
        class_index_by_label: The stored label for each `Sample.label`.
        reader_version: The version whose pixels and checks to reproduce.
        drop_duplicates: Whether to drop the later of two equal images, one trained, one held out.
        fixed_range: The value of `data.source.pixel_range`.
        requires_fixed_range: Whether to reject a file whose scale would depend on other files.
        rejects_multi_labels: Whether to reject a file that was copied into a second class.
        pixel_range: The dataset's range so far, or None if no image has needed one.
        duplicate_counts: The number of duplicates so far, by a description of them.
    """

    directory: Path
    size: Resolution
    should_resize: bool
    class_index_by_label: dict[object, int]
    reader_version: ReaderVersion
    drop_duplicates: bool
    fixed_range: PixelRange | None
    requires_fixed_range: bool
    rejects_multi_labels: bool

    def __post_init__(self) -> None:
        self.pixel_range = self.fixed_range if self.requires_fixed_range else None
        self.duplicate_counts: Counter[str] = Counter()
        self._range_lock = threading.Lock()
        self._value_range_counts: Counter[PixelRange] = Counter()
        self._scaled_images: list[_ScaledImage] = []
        self._train_label_by_digest: dict[bytes, object] = {}
        self._held_out_digests: set[bytes] = set()
        self._first_sample_by_file: dict[tuple[bytes, str], Sample] = {}  # by digest and file name

    def write_split(self, split_name: str, samples: list[Sample]) -> list[int]:
        """Decode and write one split, and return the indices of the `samples` that were written.

        Raises:
            InputError: A file cannot be decoded, or is rejected as the attributes specify.
        """
        written_indices: list[int] = []

        def generate_images() -> Iterator[np.ndarray]:
            for index, decoded in enumerate(read_in_parallel(self._decode_sample, samples)):
                sample = samples[index]
                if self.rejects_multi_labels:
                    self._reject_second_label(sample, decoded)
                if not self._register_image(split_name, decoded.digest, sample.label):
                    continue
                if decoded.applied_range:
                    row = len(written_indices)
                    self._scaled_images.append(
                        _ScaledImage(split_name, row, sample, decoded.applied_range)
                    )
                written_indices.append(index)
                yield decoded.pixels

        shape = (*self.size, 3)
        dataset.write_images(self.directory, split_name, generate_images(), len(samples), shape)
        labels = [self.class_index_by_label[samples[index].label] for index in written_indices]
        dataset.write_labels(self.directory, split_name, np.array(labels))
        return written_indices

    def apply_final_range(self) -> None:
        """Decode again the images that were written before the range reached its final width.

        Raises:
            InputError: The final range leaves some images nearly black.
        """
        if not self.pixel_range:
            return
        if not self.fixed_range:
            self._reject_dark_images(self.pixel_range)
        stale_images = [
            image for image in self._scaled_images if image.applied_range != self.pixel_range
        ]
        decoded_samples = read_in_parallel(
            self._decode_sample, [image.sample for image in stale_images]
        )
        for image, decoded in zip(stale_images, decoded_samples, strict=True):
            dataset.replace_image(self.directory, image.split_name, image.row, decoded.pixels)

    def _decode_sample(self, sample: Sample) -> _DecodedSample:
        """Decode one sample, and widen `pixel_range` to include it. This is thread-safe."""
        image = decode_image(sample.get_image_source(), sample.image, self.reader_version)
        size = self.size if self.should_resize else None
        if not isinstance(image, HighBitDepthImage) or image.declared_range:
            pixels = convert_to_rgb(image, size, (0, 255), self.reader_version)
            return _DecodedSample(pixels, _hash_array(pixels), None)

        value_range = image.compute_value_range()
        if self.requires_fixed_range and not self.fixed_range:
            low, high = value_range
            raise InputError(
                f"{sample.image} does not declare its range of pixel values, and under"
                " privacy=dp_sgd the range must not depend on the images; set it, as in"
                f" 'data.source.pixel_range=[{low:.10g},{high:.10g}]'",
                code=ErrorCode.DP_NEEDS_PIXEL_RANGE,
            )
        with self._range_lock:
            if self.reader_version < 3 or image.values.any():  # zero is black in any range
                self._value_range_counts[value_range] += 1
            pixel_range = self.fixed_range or merge_ranges(self.pixel_range, value_range)
            self.pixel_range = pixel_range
        pixels = convert_to_rgb(image, size, pixel_range, self.reader_version)
        return _DecodedSample(pixels, _hash_array(image.values.astype("f4")), pixel_range)

    def _register_image(self, split_name: str, digest: bytes, label: object) -> bool:
        """Record an image, count it if it is a duplicate, and return whether to keep it."""
        is_in_train = digest in self._train_label_by_digest
        if split_name != "train":
            self._held_out_digests.add(digest)
            if not is_in_train:
                return True
            action = "left out" if self.drop_duplicates else "kept"
            note = f"scored images that are copies of training images, {action}"
            self.duplicate_counts[note] += 1
            return not self.drop_duplicates

        if self.drop_duplicates and digest in self._held_out_digests:
            self.duplicate_counts["training images that are copies of scored images, left out"] += 1
            return False
        first_label = self._train_label_by_digest.setdefault(digest, label)
        if is_in_train:
            conflict = " under another label" if first_label != label else ""
            self.duplicate_counts[f"copies within the training images{conflict}, kept"] += 1
        return True

    def _reject_second_label(self, sample: Sample, decoded: _DecodedSample) -> None:
        """Raise InputError if a file that is not blank was copied into a second class."""
        if not isinstance(sample.image, str):
            return
        file_key = (decoded.digest, Path(sample.image).name)
        first_sample = self._first_sample_by_file.setdefault(file_key, sample)
        if first_sample.label != sample.label and (decoded.pixels != decoded.pixels[0, 0]).any():
            raise InputError(
                f"{first_sample.image} and {sample.image} are one image in two classes, and"
                f" {MULTI_LABEL_UNSUPPORTED}; keep one of them, or set data.source.trust_names=true"
                " to treat them as two images"
            )

    def _reject_dark_images(self, pixel_range: PixelRange) -> None:
        """Raise InputError if `pixel_range` leaves an image nearly black.

        Reader versions before 3 accept that for fewer than half of the images.
        """
        dark_ranges = [
            value_range
            for value_range in self._value_range_counts.elements()
            if is_too_dark(value_range, pixel_range)
        ]
        is_minority = 2 * len(dark_ranges) < self._value_range_counts.total()
        if not dark_ranges or (self.reader_version < 3 and is_minority):
            return
        dark_low = min(low for low, _ in dark_ranges)
        dark_high = max(high for _, high in dark_ranges)
        low, high = pixel_range
        raise InputError(
            f"{len(dark_ranges):,} high bit depth images lie within {dark_low:g}..{dark_high:g},"
            f" and would be nearly black beside others that reach {low:g}..{high:g}; convert those,"
            f" or clip them with 'data.source.pixel_range=[{dark_low:.10g},{dark_high:.10g}]'. If"
            f" all have one bit depth, set 'data.source.pixel_range=[{low:.10g},{high:.10g}]'"
        )


def _hash_array(values: np.ndarray) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(values).data, usedforsecurity=False).digest()
