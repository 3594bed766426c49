"""Compiling a trained student to a CKKS circuit, and packing its input and output.

BatchNorm, the activation's constants and the divisors of average pooling are all folded into the
weights. A circuit layer is then a convolution, a square and a sum of rotations.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from fl_crypt.homomorphic.packing import (
    GRID_SIZE,
    PLANE_COUNT,
    SLOTS_PER_PLANE,
    SlotLayout,
    SlotShift,
    generate_diagonals,
    get_channel_period,
)
from fl_crypt.homomorphic.student import (
    CURVATURE,
    STEM_STRIDE,
    HomomorphicStudent,
    normalize_contrast,
)

# The bound of the uniform noise that the provider adds to the output slots that hold no logit.
MASK_AMPLITUDE = 2.0**-8

# Completing the square, the activation is CURVATURE * ((x + offset)² - offset²).
_ACTIVATION_OFFSET = 1 / (2 * CURVATURE)

# One pooled output of the stem reads a window of 6x6 pixels, with four 4x4 kernels.
_STEM_WINDOW_SIZE = 6
_STEM_KERNEL_OFFSETS = [(0, 0), (0, 2), (2, 0), (2, 2)]  # (top, left) within the window
_INPUT_LAYOUT = SlotLayout(3 * _STEM_WINDOW_SIZE**2, GRID_SIZE, PLANE_COUNT)

# The rotations that sum a 4x4 feature map, whose pixels are two slots apart.
_GLOBAL_POOLING_ROTATIONS = (2, 4, 2 * GRID_SIZE, 4 * GRID_SIZE)


@dataclass(frozen=True)
class PackedConvolution:
    """A convolution from one ciphertext to another, as slot vectors."""

    diagonals: dict[SlotShift, np.ndarray]
    bias: np.ndarray

    @classmethod
    def from_kernel(
        cls,
        kernel: torch.Tensor,
        bias: torch.Tensor,
        stride: int,
        input_layout: SlotLayout,
        output_layout: SlotLayout,
    ) -> Self:
        """Pack a zero-padded convolution.

        Args:
            kernel: The weights, with shape (output channels, input channels, size, size).
            bias: Shape (output channels, 1, 1), or (output channels, side, side).
            stride: The convolution's stride.
            input_layout: The layout of the input ciphertext.
            output_layout: The layout of the output ciphertext.
        """
        diagonals = generate_diagonals(kernel.float().numpy(), stride, input_layout, output_layout)
        bias_map = bias.expand(-1, output_layout.side_length, output_layout.side_length)
        return cls(dict(diagonals), output_layout.pack(bias_map.numpy()))


@dataclass(frozen=True)
class CircuitLayer:
    """A layer with an activation.

    Attributes:
        convolutions: The layer's output is the sum of their squared outputs.
        pooling_rotations: For each offset in turn, the output is added to its own rotation.
    """

    convolutions: list[PackedConvolution]
    pooling_rotations: tuple[int, ...]


@dataclass(frozen=True)
class Circuit:
    """A compiled student. The output of `head` holds the logits, and zero in all other slots."""

    layers: list[CircuitLayer]
    head: PackedConvolution
    class_count: int

    @property
    def depth(self) -> int:
        """The number of linear layers, each of which consumes one CKKS level."""
        return len(self.layers) + 1


@torch.no_grad()
def compile_circuit(student: HomomorphicStudent) -> Circuit:
    """Return the circuit that computes the logits of `student`, which must be on the CPU."""
    stem_layer, input_layout = _compile_stem(student.stem)
    layers = [stem_layer]
    pooled_count = len(_STEM_KERNEL_OFFSETS)

    block: Any
    for block in student.blocks:
        kernel, bias = _fold_batch_norm(block)
        stride = block.convolution.stride[0]
        width = len(kernel)
        output_layout = SlotLayout(
            width, input_layout.side_length // stride, get_channel_period(width)
        )
        convolution = _fold_previous_activation(
            kernel, bias, stride, input_layout, output_layout, pooled_count
        )
        is_last_block = block is student.blocks[-1]
        pooling_rotations = _GLOBAL_POOLING_ROTATIONS if is_last_block else ()
        layers.append(CircuitLayer([convolution], pooling_rotations))
        input_layout = output_layout
        pooled_count = output_layout.side_length**2 if is_last_block else 1

    class_count = student.head.out_features
    head = _fold_previous_activation(
        kernel=student.head.weight[..., None, None],
        bias=student.head.bias[:, None, None],
        stride=1,
        input_layout=SlotLayout(input_layout.channel_count, 1, input_layout.period),
        output_layout=get_logit_layout(class_count),
        pooled_count=pooled_count,
    )
    return Circuit(layers, head, class_count)


def pack_image(image: torch.Tensor) -> np.ndarray:
    """Return a circuit's input slots for a normalised (3, 32, 32) image.

    The stem's windows are unfolded into channels, which makes the stem a 1x1 convolution.
    """
    batch = normalize_contrast(image[None])
    windows = F.unfold(batch, _STEM_WINDOW_SIZE, padding=1, stride=STEM_STRIDE)
    return _INPUT_LAYOUT.pack(windows.view(-1, GRID_SIZE, GRID_SIZE).numpy())


def get_logit_layout(class_count: int) -> SlotLayout:
    """Return the layout of the logits in a circuit's output."""
    return SlotLayout(class_count, 1, PLANE_COUNT)


def unpack_logits(slots: np.ndarray, class_count: int, logit_limit: float) -> np.ndarray | None:
    """Return the logits in a circuit's decrypted output.

    Args:
        slots: The value of every slot.
        class_count: The number of logits.
        logit_limit: The largest absolute logit that is accepted.

    Returns:
        None if the image was out of range: a logit exceeds `logit_limit`, or a value wrapped
        around the modulus. A wraparound corrupts every slot, so the unused slots reveal it.
    """
    layout = get_logit_layout(class_count)
    logits = layout.unpack(slots)
    is_intact = np.abs(slots - layout.pack(logits)).max() < 2 * MASK_AMPLITUDE
    if is_intact and np.abs(logits).max() <= logit_limit:
        return logits.ravel()
    return None


def _fold_batch_norm(block: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the kernel and bias that compute x + offset, the value that `block` squares."""
    norm = block.norm
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    bias = norm.bias - gain * norm.running_mean + _ACTIVATION_OFFSET
    return block.convolution.weight * gain.view(-1, 1, 1, 1), bias.view(-1, 1, 1)


def _fold_previous_activation(
    kernel: torch.Tensor,
    bias: torch.Tensor,
    stride: int,
    input_layout: SlotLayout,
    output_layout: SlotLayout,
    pooled_count: int,
) -> PackedConvolution:
    """Pack a convolution whose input is a sum of `pooled_count` squares.

    The convolution absorbs the activation's factor and constant term, and the pooling's divisor.
    """
    input_shape = (input_layout.channel_count, input_layout.side_length, input_layout.side_length)
    constant_term = torch.full(input_shape, -CURVATURE * _ACTIVATION_OFFSET**2)
    padding = kernel.shape[-1] // 2
    folded_bias = bias + F.conv2d(constant_term, kernel, stride=stride, padding=padding)
    folded_kernel = kernel * CURVATURE / pooled_count
    return PackedConvolution.from_kernel(
        folded_kernel, folded_bias, stride, input_layout, output_layout
    )


def _compile_stem(stem: Any) -> tuple[CircuitLayer, SlotLayout]:
    """Return the stem's layer and its output layout.

    The four outputs that are pooled are computed as separate channels, in as few ciphertexts as
    possible.
    """
    kernel, bias = _fold_batch_norm(stem)
    width = len(kernel)
    period = get_channel_period(width)
    unused_channel_count = period - width

    window_kernels = []
    for top, left in _STEM_KERNEL_OFFSETS:
        window_kernel = F.pad(kernel, (left, 2 - left, top, 2 - top)).reshape(width, -1, 1, 1)
        window_kernels.append(_append_zero_channels(window_kernel, unused_channel_count))
    kernels = torch.cat(window_kernels)
    biases = _append_zero_channels(bias, unused_channel_count).repeat(len(window_kernels), 1, 1)

    plane_count = min(PLANE_COUNT, len(kernels))
    chunk_layout = SlotLayout(plane_count, GRID_SIZE, plane_count)
    chunks = zip(kernels.split(plane_count), biases.split(plane_count), strict=True)
    convolutions = [
        PackedConvolution.from_kernel(chunk_kernel, chunk_bias, 1, _INPUT_LAYOUT, chunk_layout)
        for chunk_kernel, chunk_bias in chunks
    ]
    pooling_rotations = tuple(
        plane_offset * SLOTS_PER_PLANE
        for plane_offset in (period, 2 * period)
        if plane_offset < plane_count
    )
    return CircuitLayer(convolutions, pooling_rotations), SlotLayout(width, GRID_SIZE, period)


def _append_zero_channels(tensor: torch.Tensor, channel_count: int) -> torch.Tensor:
    return torch.cat([tensor, tensor.new_zeros(channel_count, *tensor.shape[1:])])
