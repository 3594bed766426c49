"""The student CNNs into which the ensemble is distilled."""

import math
from typing import Any

import torch
from torch import nn

from fl_crypt.cipher.key import Key
from fl_crypt.cipher.vit import mix_kernel
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.models.preprocessing import Preprocessor
from fl_crypt.seda.config import StudentConfig
from fl_crypt.seda.heads import build_pooled_cnn

_PAPER_INPUT_SIZE = (224, 224)
_MAX_GRID_SIZE = 16  # patches per side


class PatchStudent(nn.Module):
    """A small residual CNN at the images' stored size.

    The stem's kernel size equals its stride, so it reads each patch separately and can be
    encrypted like a ViT's patch embedding.

    Args:
        image_size: The stored images' (height, width). It is rounded up to whole patches.
        width: The number of channels of the stem.
        class_count: The number of logits.
    """

    order: torch.Tensor

    def __init__(self, image_size: tuple[int, int], width: int, class_count: int) -> None:
        super().__init__()
        patch_side = max(2, math.ceil(max(image_size) / _MAX_GRID_SIZE))
        row_count, column_count = (math.ceil(side / patch_side) for side in image_size)
        self.grid_size = (row_count, column_count)
        self.patch_size = (patch_side, patch_side)
        self.input_size = (row_count * patch_side, column_count * patch_side)
        self.stem = nn.Conv2d(3, width, patch_side, stride=patch_side)
        self.register_buffer("order", torch.arange(row_count * column_count))
        self.body = nn.Sequential(
            _build_conv_norm_act(width, width),
            _build_conv_norm_act(width, 2 * width, stride=2),
            _ResidualBlock(2 * width),
            _build_conv_norm_act(2 * width, 4 * width, stride=2),
            _ResidualBlock(4 * width),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * width, class_count),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.stem(images).flatten(2).mT[:, self.order]
        grid = tokens.mT.unflatten(2, self.grid_size)  # in channels-last memory format
        logits: torch.Tensor = self.body(grid)
        return logits

    def keyed_tensors(self, key: Key) -> dict[str, torch.Tensor]:
        """Return the tensors with which this model classifies images encrypted under `key`."""
        order = key.block_order(len(self.order)).argsort()
        return {"stem.weight": mix_kernel(self.stem.weight, key), "order": order}


class PaperStudent(nn.Module):
    """The paper's five convolutions. They span patch boundaries, so it cannot be encrypted."""

    input_size = _PAPER_INPUT_SIZE
    patch_size = None

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.body = build_pooled_cnn(
            input_shape=(3, *_PAPER_INPUT_SIZE),
            conv_channels=[32, 64, 128, 256, 512],
            hidden_sizes=[1024, 512],
            class_count=class_count,
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.body(images)
        return logits

    def keyed_tensors(self, key: Key) -> dict[str, torch.Tensor]:
        """Return no tensors, since this model cannot be encrypted."""
        return {}


def create_student(
    config: StudentConfig, image_size: tuple[int, int], class_count: int
) -> nn.Module:
    """Return a new student of `config.architecture`, for images stored at `image_size`."""
    if config.architecture == "paper":
        return PaperStudent(class_count)
    return PatchStudent(image_size, config.width, class_count)


def build_student_classifier(student: Any, hardware: Hardware) -> Classifier:
    """Return `student` on `hardware`, with its resizing and normalisation."""
    preprocessor = Preprocessor(student.input_size, mean=[0.5] * 3, std=[0.25] * 3)
    return Classifier(preprocessor, student, student.patch_size).to(hardware.device)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = _build_conv_norm_act(channels, channels)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = inputs + self.branch(inputs)
        return outputs


def _build_conv_norm_act(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.SiLU())
