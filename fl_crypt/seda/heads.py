"""The ensemble's heads: classifiers on the patch-token grids of a ViT's first blocks."""

from typing import Any

import torch
from torch import nn

from fl_crypt.cipher.key import Key
from fl_crypt.config.schema import ModelConfig
from fl_crypt.models.factory import create_model
from fl_crypt.seda.config import HeadKind

# The paper says ResNet-50, but its parameter counts are ResNet-18's.
_RESNET_NAME = "resnet18.a1_in1k"


class EnsembleHeads(nn.Module):
    """One small classifier for each of a ViT's first `head_count` blocks.

    Args:
        vit: The timm ViT, from which only the token grid's shape and the classes are read.
        kind: The architecture of each head.
        head_count: The number of heads.
        pretrained: Whether ResNet heads load their pretrained weights.

    Attributes:
        order: The token index of each grid cell. It is the only tensor that depends on a key.
        accuracy: The validation accuracy of each head and then of the ViT, up to a common factor.
            The weighted vote uses it.
    """

    order: torch.Tensor
    accuracy: torch.Tensor

    def __init__(self, vit: Any, kind: HeadKind, head_count: int, *, pretrained: bool) -> None:
        super().__init__()
        self.grid_size = tuple(vit.patch_embed.grid_size)
        input_shape = (vit.embed_dim, *self.grid_size)
        self.members = nn.ModuleList(
            _build_head(kind, input_shape, vit.num_classes, pretrained) for _ in range(head_count)
        )
        self.register_buffer("order", torch.arange(vit.patch_embed.num_patches))
        self.register_buffer("accuracy", torch.ones(head_count + 1))

    def forward(self, block_tokens: list[torch.Tensor]) -> torch.Tensor:
        """Map each block's (batch, patch, width) tokens to (head, batch, class) logits."""
        grids = (tokens[:, self.order].mT.unflatten(2, self.grid_size) for tokens in block_tokens)
        return torch.stack([head(grid) for head, grid in zip(self.members, grids, strict=True)])

    def keyed_tensors(self, key: Key) -> dict[str, torch.Tensor]:
        """Return the `order` that inverts `key`'s permutation of an encrypted image's tokens."""
        return {"order": key.block_order(len(self.order)).argsort()}


class ResNetHead(nn.Module):
    """A new stem, a ResNet body that is fine-tuned (`_ft`) or frozen (`_tl`), and a classifier."""

    def __init__(
        self, kind: HeadKind, in_channels: int, class_count: int, pretrained: bool
    ) -> None:
        super().__init__()
        config = ModelConfig(_RESNET_NAME, pretrained, image_size=None, options={})
        self.body: Any = create_model(config, 0, load_weights=True)
        self.body.conv1 = nn.Identity()
        self.is_body_frozen = "_tl" in kind
        self.stem = nn.Conv2d(in_channels, 64, 7, stride=2, padding=3, bias=False)
        if kind.endswith("_cnn"):
            conv_layers = [*_build_conv_relu(512, 128), *_build_conv_relu(128, 64)]
            feature_count = 64
        else:
            conv_layers = []
            feature_count = 512
        self.top = nn.Sequential(
            *conv_layers,
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(feature_count, class_count),
        )

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        if self.is_body_frozen:
            self.body.eval().requires_grad_(False)
        logits: torch.Tensor = self.top(self.body.forward_features(self.stem(grid)))
        return logits


def build_pooled_cnn(
    input_shape: tuple[int, ...],
    conv_channels: list[int],
    hidden_sizes: list[int],
    class_count: int,
) -> nn.Sequential:
    """Build a classifier of 3x3 convolutions with max pooling, followed by linear layers.

    Args:
        input_shape: The input's (channels, height, width). Pooling stops once a side is 1.
        conv_channels: The output channels of each convolution. An empty list gives an MLP.
        hidden_sizes: The output features of each hidden linear layer.
        class_count: The number of logits.
    """
    in_channels, height, width = input_shape
    layers: list[nn.Module] = []
    for out_channels in conv_channels:
        layers += _build_conv_relu(in_channels, out_channels)
        in_channels = out_channels
        if min(height, width) > 1:
            layers.append(nn.MaxPool2d(2))
            height //= 2
            width //= 2
    layers.append(nn.Flatten())
    in_features = in_channels * height * width
    for out_features in hidden_sizes:
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
        in_features = out_features
    return nn.Sequential(*layers, nn.Linear(in_features, class_count))


def _build_conv_relu(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU()]


def _build_head(
    kind: HeadKind, input_shape: tuple[int, ...], class_count: int, pretrained: bool
) -> nn.Module:
    if kind == "cnn":
        return build_pooled_cnn(input_shape, [128, 64], [128], class_count)
    if kind == "mlp":
        return build_pooled_cnn(input_shape, [], [4096, 2048, 128], class_count)
    return ResNetHead(kind, input_shape[0], class_count, pretrained)
