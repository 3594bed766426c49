"""The homomorphic student: a small convolutional network that only adds and multiplies."""

from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass
from torch import nn

from fl_crypt.config.schema import STRICT_CONFIG, Epochs, Positive, Rounds
from fl_crypt.homomorphic.packing import GRID_SIZE, MAX_CHANNELS, PLANE_COUNT
from fl_crypt.system.errors import InputError

HOMOMORPHIC_STAGE = "blind"

IMAGE_SIZE = 32
STEM_STRIDE = IMAGE_SIZE // GRID_SIZE  # of the first convolution and its pooling together
# The activation's quadratic coefficient. A larger one is unstable, and a smaller one learns slowly.
CURVATURE = 1 / 3

_MIN_LOGIT_LIMIT = 12.0
_LOGIT_LIMIT_FACTOR = 4.0  # times the typical largest logit
_TYPICAL_LOGIT_MOMENTUM = 0.1
_CONTRAST_EPSILON = 0.02


def _validate_widths(widths: tuple[int, ...]) -> tuple[int, ...]:
    """Return `widths` if every feature map fits one ciphertext."""
    if max(widths[:2]) > PLANE_COUNT or max(widths) > MAX_CHANNELS:
        raise ValueError(
            f"the first two widths must be at most {PLANE_COUNT}, and the others at most"
            f" {MAX_CHANNELS}"
        )
    return widths


# The output channels of each convolution. A sixth needs more primes than 128-bit security allows.
Widths = Annotated[
    tuple[PositiveInt, ...], Field(min_length=3, max_length=5), AfterValidator(_validate_widths)
]


@dataclass(frozen=True, config=STRICT_CONFIG)
class HomomorphicStudentConfig:
    """The `client.student` keys: the student's size, and its distillation hyperparameters.

    conf/client/blind.yaml has their defaults and descriptions.
    """

    widths: Widths
    rounds: Rounds
    epochs: Epochs
    min_steps: Annotated[NonNegativeInt, Field(le=10_000)]
    batch_size: Annotated[int, Field(gt=0, le=4096)]
    lr: Positive
    weight_decay: Annotated[float, Field(ge=0, le=1)]
    temperature: Positive
    teacher_weight: Annotated[float, Field(ge=0, le=1)]
    augment: bool
    mirror: bool | None = True  # the value for stored configs that lack this key


class PolynomialBlock(nn.Module):
    """A convolution, BatchNorm, and the activation x + CURVATURE * x²."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding=1, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.norm(self.convolution(features))
        return torch.addcmul(features, features, features, value=CURVATURE)


class HomomorphicStudent(nn.Module):
    """A pooled stem from 32x32 to 8x8, one block at 8x8, the others at 4x4, and a linear head.

    Args:
        widths: The output channels of the stem and of each block.
        class_count: The number of logits.

    Raises:
        InputError: The logits do not fit one ciphertext.
    """

    # The running mean, over training images, of the largest absolute logit.
    typical_logit: torch.Tensor

    def __init__(self, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        if class_count > MAX_CHANNELS:
            raise InputError(
                f"client=blind supports at most {MAX_CHANNELS} classes, and the data has"
                f" {class_count}"
            )
        self.widths = tuple(widths)
        self.stem = PolynomialBlock(3, widths[0], kernel_size=4, stride=2)
        self.blocks = nn.ModuleList()
        for index in range(len(widths) - 1):
            stride = 2 if index == 1 else 1
            self.blocks.append(
                PolynomialBlock(widths[index], widths[index + 1], kernel_size=3, stride=stride)
            )
        self.head = nn.Linear(widths[-1], class_count)
        self.register_buffer("typical_logit", torch.zeros(()))

    @property
    def depth(self) -> int:
        """The number of linear layers, each of which consumes one CKKS level."""
        return len(self.widths) + 1

    @property
    def logit_limit(self) -> float:
        """The absolute logit above which the polynomial is outside its training range."""
        return max(_MIN_LOGIT_LIMIT, _LOGIT_LIMIT_FACTOR * self.typical_logit.item())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = normalize_contrast(images).contiguous(memory_format=torch.channels_last)
        features = F.avg_pool2d(self.stem(features), 2)
        for block in self.blocks:
            features = block(features)
        logits: torch.Tensor = self.head(F.adaptive_avg_pool2d(features, 1).flatten(1))
        if self.training:
            mean_max_logit = logits.detach().float().abs().amax(dim=1).mean()
            self.typical_logit.lerp_(mean_max_logit, _TYPICAL_LOGIT_MOMENTUM)
        return logits


def normalize_contrast(images: torch.Tensor) -> torch.Tensor:
    """Scale each image of a normalised NCHW batch to about the same mean squared gradient.

    This keeps the squared activations in range. It has no weights and is not a polynomial, so the
    client applies it before encryption.
    """
    image_axes = (1, 2, 3)
    mean = images.mean(image_axes, keepdim=True)
    vertical_energy = images.diff(dim=2).square().mean(image_axes, keepdim=True)
    horizontal_energy = images.diff(dim=3).square().mean(image_axes, keepdim=True)
    gain = (vertical_energy + horizontal_energy + _CONTRAST_EPSILON).rsqrt()
    return ((images - mean) * gain + mean) / 2
