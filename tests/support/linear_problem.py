"""A linear classifier whose robust accuracy has a closed form, for tests of the attacks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fl_crypt.data.dataset import Split

EPSILON = 0.02
IMAGE_COUNT = 64


@dataclass(frozen=True)
class LinearProblem:
    """A model, images that it classifies correctly, and its exact accuracy at `EPSILON`."""

    model: nn.Sequential
    class_count: int
    split: Split
    pixels: torch.Tensor
    labels: torch.Tensor
    robust_accuracy: float


def create_linear_problem(class_count):
    torch.manual_seed(class_count)
    images = torch.randint(20, 235, (IMAGE_COUNT, 4, 4, 3), dtype=torch.uint8)
    pixels = images.permute(0, 3, 1, 2) / 255
    layer = nn.Linear(48, class_count).requires_grad_(False)
    layer.bias.copy_(-layer.weight.sum(1) / 2)
    model = nn.Sequential(nn.Flatten(), layer).eval()
    logits = model(pixels)
    labels = logits.argmax(1)

    # An L-infinity perturbation reduces a margin by at most epsilon times the weights' L1 distance.
    margins = logits.max(1, keepdim=True).values - logits
    max_reductions = EPSILON * (layer.weight[labels, None] - layer.weight).abs().sum(-1)
    robust_accuracy = (margins - max_reductions >= 0).all(1).double().mean().item()
    split = Split(images.numpy(), np.arange(IMAGE_COUNT), labels.numpy())
    return LinearProblem(model, class_count, split, pixels, labels, robust_accuracy)
