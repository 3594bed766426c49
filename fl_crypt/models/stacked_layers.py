"""Layers whose parameters have a leading client dimension.

The input is one batch with all clients' examples: equally many of each, in the order of the
clients. A layer applies each client's parameters to that client's examples only.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerScale
from torch import nn


def apply_linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute `F.linear`, with a weight of shape (out, in) or (client, out, in)."""
    if weight.ndim == 2:
        return F.linear(inputs, weight, bias)
    device_type = inputs.device.type
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        inputs = inputs.to(dtype)
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    outputs: torch.Tensor = _BatchedLinear.apply(_group_rows(inputs, weight), weight, bias)
    return outputs.view(*inputs.shape[:-1], -1)


class StackedLinear(nn.Linear):
    """`nn.Linear` for stacked parameters."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return apply_linear(inputs, self.weight, self.bias)


class StackedLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` over the last dimension, for stacked parameters."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        normalized = F.layer_norm(inputs, self.normalized_shape, eps=self.eps)
        rows = _group_rows(normalized, self.weight)
        if self.bias is None:
            return (rows * self.weight[:, None]).view(inputs.shape)
        return torch.addcmul(self.bias[:, None], rows, self.weight[:, None]).view(inputs.shape)


class StackedLayerScale(LayerScale):
    """timm's `LayerScale` for stacked parameters."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (_group_rows(inputs, self.gamma) * self.gamma[:, None]).view(inputs.shape)


class StackedConv2d(nn.Conv2d):
    """`nn.Conv2d` for stacked parameters: a grouped convolution, or a linear map of patches."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        reads_disjoint_patches = (
            self.kernel_size == self.stride
            and self.padding == (0, 0)
            and self.dilation == (1, 1)
            and self.groups == 1
        )
        if reads_disjoint_patches:
            height, width = self.kernel_size
            patches = inputs.unfold(2, height, height).unfold(3, width, width).movedim(1, 3)
            return apply_linear(patches.flatten(3), self.weight.flatten(2), self.bias).movedim(3, 1)

        client_count = len(self.weight)
        outputs = F.conv2d(
            _move_clients_to_channels(inputs, client_count),
            self.weight.flatten(0, 1),
            None if self.bias is None else self.bias.flatten(),
            self.stride,
            self.padding,
            self.dilation,
            self.groups * client_count,
        )
        return _move_clients_to_batch(outputs, client_count)


class StackedBatchNorm2d(nn.BatchNorm2d):
    """`nn.BatchNorm2d` for stacked parameters and stacked, contiguous running statistics."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        layer: Any = self
        client_count = len(self.weight)
        if self.training:
            layer.num_batches_tracked.add_(1)
        outputs = F.batch_norm(
            _move_clients_to_channels(inputs, client_count),
            layer.running_mean.view(-1),
            layer.running_var.view(-1),
            self.weight.flatten(),
            self.bias.flatten(),
            self.training,
            layer.momentum,
            self.eps,
        )
        return _move_clients_to_batch(outputs, client_count)


class _BatchedLinear(torch.autograd.Function):
    """`baddbmm` with a transposed weight. Autograd's own weight gradient would be transposed."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        if bias is None:
            return torch.bmm(inputs, weight.mT)
        return torch.baddbmm(bias[:, None], inputs, weight.mT)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (
            torch.bmm(gradient, weight) if needs_input_grad else None,
            torch.bmm(gradient.mT, inputs) if needs_weight_grad else None,
            gradient.sum(1) if needs_bias_grad else None,
        )


def _group_rows(inputs: torch.Tensor, stacked_parameter: torch.Tensor) -> torch.Tensor:
    """Reshape (client * example, ..., feature) to (client, row, feature)."""
    return inputs.reshape(len(stacked_parameter), -1, inputs.shape[-1])


def _move_clients_to_channels(images: torch.Tensor, client_count: int) -> torch.Tensor:
    """Reshape (client * example, channel, ...) to (example, client * channel, ...)."""
    return images.unflatten(0, (client_count, -1)).transpose(0, 1).flatten(1, 2)


def _move_clients_to_batch(images: torch.Tensor, client_count: int) -> torch.Tensor:
    """Invert `_move_clients_to_channels`."""
    return images.unflatten(1, (client_count, -1)).transpose(0, 1).flatten(0, 1)
