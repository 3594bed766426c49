"""Keys and random convolutions for the tests of homomorphic inference."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from fl_crypt.homomorphic.ckks import (
    CiphertextArithmetic,
    CkksSecretKey,
    get_scheme,
    serialize_seal_object,
)
from fl_crypt.homomorphic.packing import SlotLayout, get_channel_period


class CkksKeys:
    """A client's keys for a network of `depth` layers, with SEAL's production parameters."""

    def __init__(self, depth):
        self.scheme = get_scheme(depth)
        self.secret_key = CkksSecretKey(self.scheme)
        self.evaluation_keys = self.secret_key.generate_evaluation_keys()

    def encrypt(self, slots):
        return self.scheme.deserialize("Ciphertext", self.secret_key.encrypt(slots))

    def decrypt(self, ciphertext):
        return self.secret_key.decrypt(serialize_seal_object(ciphertext))


@cache
def get_keys(*, depth):
    """Return keys that all tests share, since generating them takes seconds."""
    return CkksKeys(depth)


@cache
def get_arithmetic(*, depth):
    keys = get_keys(depth=depth)
    return CiphertextArithmetic(keys.scheme, keys.evaluation_keys)


class ConvolutionShape(NamedTuple):
    in_channels: int
    out_channels: int
    side_length: int
    stride: int
    kernel_size: int


class RandomConvolution:
    """A random kernel and input of this shape, with torch's output and the slot layouts."""

    def __init__(self, shape):
        in_channels, out_channels, side_length, stride, kernel_size = shape
        generator = torch.Generator().manual_seed(in_channels)
        kernel_shape = (out_channels, in_channels, kernel_size, kernel_size)
        kernel = torch.randn(kernel_shape, generator=generator)
        self.kernel = kernel / (kernel_size * in_channels**0.5)
        self.input = torch.randn(in_channels, side_length, side_length, generator=generator)
        self.output = F.conv2d(self.input, self.kernel, stride=stride, padding=kernel_size // 2)
        self.input_layout = SlotLayout(in_channels, side_length, get_channel_period(in_channels))
        self.output_layout = SlotLayout(
            out_channels, side_length // stride, get_channel_period(out_channels)
        )


@st.composite
def draw_convolution_shape(draw, max_channels):
    """Draw a shape whose input and output each fit one ciphertext."""

    def draw_channel_count(side_length):
        capacity = 128 if side_length == 8 else 512
        return draw(st.integers(1, min(max_channels, capacity)))

    side_length, stride = draw(st.sampled_from([(8, 1), (8, 2), (4, 1), (1, 1)]))
    return ConvolutionShape(
        in_channels=draw_channel_count(side_length),
        out_channels=draw_channel_count(side_length // stride),
        side_length=side_length,
        stride=stride,
        kernel_size=draw(st.sampled_from([1, 3])),
    )
