"""The layout of feature maps in CKKS slots, and convolution by the diagonal method.

The 8,192 slots of a ciphertext are viewed as 128 planes of 8x8. A convolution is a sum of rotated
copies of its input, each multiplied by a diagonal: a vector with one weight per slot.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

PLANE_COUNT = 128
GRID_SIZE = 8
SLOTS_PER_PLANE = GRID_SIZE * GRID_SIZE
SLOTS_PER_PLANE_PAIR = 2 * SLOTS_PER_PLANE  # a complex diagonal reads two planes at once
SLOT_COUNT = PLANE_COUNT * SLOTS_PER_PLANE
MAX_CHANNELS = 4 * PLANE_COUNT  # for a feature map that is smaller than the grid

# The left rotations for which a client generates Galois keys.
ROTATION_STEPS = (1, -1, GRID_SIZE, -GRID_SIZE, *(SLOTS_PER_PLANE << power for power in range(7)))

# SEAL's slots alternate between two conjugate roots, so multiplying by this vector is exact.
IMAGINARY_UNIT = np.resize([1j, -1j], SLOT_COUNT)

_UNUSED_INDEX = -1


class SlotShift(NamedTuple):
    """A left rotation of the slots, as offsets along the three axes of the layout."""

    plane_pairs: int
    rows: int
    columns: int


@dataclass(frozen=True)
class SlotLayout:
    """The mapping from a feature map of shape (channels, side, side) to slots.

    Each channel occupies one plane. A map that is smaller than the grid leaves free slots next to
    each pixel, and channels beyond the 128th are interleaved into those.

    Attributes:
        channel_count: The number of channels.
        side_length: The height and width of the map, which divides `GRID_SIZE`.
        period: The number of planes after which the channels repeat.
    """

    channel_count: int
    side_length: int
    period: int

    @cached_property
    def pixel_indices(self) -> np.ndarray:
        """The map's row index at each row of the grid. The same applies to columns."""
        return np.arange(GRID_SIZE) // (GRID_SIZE // self.side_length)

    @cached_property
    def channel_indices(self) -> np.ndarray:
        """The channel index of each (plane, row, column) slot, or -1 if the slot is unused."""
        planes, rows, columns = np.indices((PLANE_COUNT, GRID_SIZE, GRID_SIZE))
        pixel_stride = GRID_SIZE // self.side_length
        row_offsets = rows % pixel_stride
        column_offsets = columns % pixel_stride
        channels = planes % self.period + PLANE_COUNT * (2 * row_offsets + column_offsets)
        is_used = (channels < self.channel_count) & (column_offsets < 2)
        return np.where(is_used, channels, _UNUSED_INDEX)

    def pack(self, feature_map: np.ndarray) -> np.ndarray:
        """Return the slot vector of a (channels, side, side) array. Unused slots are zero."""
        slots = feature_map[self.channel_indices, self.pixel_indices[:, None], self.pixel_indices]
        return np.where(self.channel_indices == _UNUSED_INDEX, 0, slots).ravel()

    def unpack(self, slots: np.ndarray) -> np.ndarray:
        """Return the (channels, side, side) array in a slot vector."""
        # The extra channel, at index -1, receives the unused slots.
        feature_map = np.zeros((self.channel_count + 1, self.side_length, self.side_length))
        slot_grid = slots.reshape(self.channel_indices.shape)
        feature_map[self.channel_indices, self.pixel_indices[:, None], self.pixel_indices] = (
            slot_grid
        )
        return feature_map[:_UNUSED_INDEX]


def get_channel_period(channel_count: int) -> int:
    """Return the smallest power of two, from 2 to 128, that holds `channel_count` planes."""
    return min(PLANE_COUNT, max(2, 1 << (channel_count - 1).bit_length()))


def generate_diagonals(
    kernel: np.ndarray, stride: int, input_layout: SlotLayout, output_layout: SlotLayout
) -> Iterator[tuple[SlotShift, np.ndarray]]:
    """Yield the non-zero diagonals of a zero-padded convolution.

    The diagonals are complex, which halves their number. They multiply an input to which the next
    plane, times `IMAGINARY_UNIT`, has been added. The real part of the sum of the products is the
    convolution.

    Args:
        kernel: The weights, with shape (output channels, input channels, size, size) and an odd
            size.
        stride: The convolution's stride.
        input_layout: The layout of the input ciphertext.
        output_layout: The layout of the output ciphertext.

    Yields:
        A rotation of the input, and the diagonal that multiplies the rotated input.
    """
    kernel_size = kernel.shape[-1]
    padded_kernel = np.pad(kernel, [(0, 1)] * 4)  # index -1 then selects a zero on every axis
    output_channels = output_layout.channel_indices
    plane_offsets = np.arange(input_layout.period)[:, None]
    rotated_planes = (plane_offsets + np.arange(PLANE_COUNT)) % PLANE_COUNT

    def get_kernel_indices(offset: int) -> np.ndarray:
        """Return the kernel row that each grid row applies to the row `offset` below, or -1."""
        grid_indices = np.arange(GRID_SIZE) + offset
        input_pixels = input_layout.pixel_indices[grid_indices % GRID_SIZE]
        kernel_indices = input_pixels - stride * output_layout.pixel_indices + kernel_size // 2
        is_in_grid = (grid_indices >= 0) & (grid_indices < GRID_SIZE)
        is_in_kernel = (kernel_indices >= 0) & (kernel_indices < kernel_size)
        return np.where(is_in_grid & is_in_kernel, kernel_indices, _UNUSED_INDEX)

    for row_shift, column_shift in itertools.product(range(1 - GRID_SIZE, GRID_SIZE), repeat=2):
        kernel_rows = get_kernel_indices(row_shift)[:, None]
        kernel_columns = get_kernel_indices(column_shift)
        input_channels = np.roll(
            input_layout.channel_indices, (-row_shift, -column_shift), axis=(1, 2)
        )
        first_plane_indices = np.broadcast_arrays(
            output_channels[0], input_channels[0], kernel_rows, kernel_columns
        )
        has_weight = (np.stack(first_plane_indices) != _UNUSED_INDEX).all(axis=0)
        if not has_weight.any():
            continue

        real_diagonals = padded_kernel[
            output_channels, input_channels[rotated_planes], kernel_rows, kernel_columns
        ].reshape(-1, SLOT_COUNT)
        imaginary_unit = np.roll(IMAGINARY_UNIT, -column_shift).astype(np.complex64)
        diagonals = real_diagonals[::2] - imaginary_unit * real_diagonals[1::2]
        for pair_shift in np.flatnonzero(diagonals.any(axis=1)).tolist():
            yield SlotShift(pair_shift, row_shift, column_shift), diagonals[pair_shift]
