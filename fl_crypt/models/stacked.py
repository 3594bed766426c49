"""Several clients' copies of a model as one module, whose parameters are views of one matrix."""

import copy
import math
from typing import Any

import numpy as np
import torch
from timm.layers import AttentionPoolLatent, LayerNorm, LayerScale, PatchEmbed
from timm.models.vision_transformer import Block
from torch import nn

from fl_crypt.cipher.vit import STANDARD_VIT_TYPES
from fl_crypt.models import flat, stacked_layers
from fl_crypt.models.adapters import LoraLinear
from fl_crypt.models.factory import has_stochastic_layers

_STACKED_TYPES: dict[type, type[nn.Module]] = {
    nn.Linear: stacked_layers.StackedLinear,
    nn.LayerNorm: stacked_layers.StackedLayerNorm,
    LayerNorm: stacked_layers.StackedLayerNorm,
    LayerScale: stacked_layers.StackedLayerScale,
    nn.Conv2d: stacked_layers.StackedConv2d,
    nn.BatchNorm2d: stacked_layers.StackedBatchNorm2d,
    LoraLinear: LoraLinear,
}
# These broadcast their own parameters, the learned tokens and positions, over the batch.
_TOKEN_OWNER_TYPES = (*STANDARD_VIT_TYPES, AttentionPoolLatent)
_ROW_ALIGNMENT = 64  # elements, so that every client's tensors are aligned like the first one's


class StackedModel:
    """Holds the weights of up to `capacity` clients. Frozen weights are shared with `model`.

    Args:
        model: A module on its device, for which `describe_stacking_conflict` returns None.
        capacity: The maximum number of clients.

    Attributes:
        module: Computes like `model`, on one batch with the examples of the clients in `bind`.
        parameters: A row for each client, in the order of `flat.Layout`.
        gradients: The storage for the gradients of `parameters`.
        parameter_sizes: The number of columns of each of the model's parameters.
    """

    def __init__(self, model: nn.Module, capacity: int) -> None:
        self.capacity = capacity
        self._layout = flat.Layout(model)
        self.parameter_sizes = [parameter.numel() for parameter in model.parameters()]
        row_length = math.ceil(self._layout.parameters / _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        device = next(model.parameters()).device
        storage = torch.empty(2, capacity, row_length, device=device)
        self.parameters = storage[0, :, : self._layout.parameters]
        self.gradients = storage[1, :, : self._layout.parameters]
        self._buffers = {
            name: torch.stack([buffer] * capacity)
            for name, buffer in flat.get_persistent_buffers(model).items()
        }

        shared_tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self.module = copy.deepcopy(model, shared_tensors)
        self._token_names = []
        for name in self._layout.places:
            owner, attribute = self._get_owner(name)
            if type(owner) in _TOKEN_OWNER_TYPES:
                self._token_names.append(name)
                delattr(owner, attribute)
            else:
                owner.__class__ = _STACKED_TYPES.get(type(owner), type(owner))
        self._bound_parameters: dict[str, torch.Tensor] = {}
        self._bound_count = 0

    def load_weights(self, parameters: torch.Tensor, buffers: np.ndarray) -> None:
        """Give every client the same flat `parameters` and `buffers`."""
        self.parameters.copy_(parameters)
        first_buffers = self.get_buffers(0)
        flat.load_flat_buffers(first_buffers, buffers)
        for name, stacked_buffer in self._buffers.items():
            stacked_buffer[1:] = first_buffers[name]

    def get_buffers(self, index: int) -> dict[str, torch.Tensor]:
        """Return views of one client's persistent buffers, by name."""
        return {name: buffer[index] for name, buffer in self._buffers.items()}

    def get_state(self, index: int) -> dict[str, torch.Tensor]:
        """Return views of one client's state dict entries, by name."""
        views = self.split_columns(self.parameters[index])
        return views | self.get_buffers(index)

    def split_columns(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return views of the last dimension of `values`, with each parameter's shape, by name."""
        shapes = self._layout.shapes
        parts = values.split(self.parameter_sizes, dim=-1)
        return {
            name: part.unflatten(-1, shape)
            for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }

    def bind(self, client_count: int, example_count: int) -> list[torch.Tensor]:
        """Prepare `module` for one forward pass, and return the leaf tensor of each parameter.

        Args:
            client_count: The batch has the examples of this many clients, from the first.
            example_count: The number of examples of each client.
        """
        if client_count != self._bound_count:
            self._bind_rows(client_count)
        for name in self._token_names:
            tokens = self._bound_parameters[name]  # (client, 1, token, feature)
            setattr(*self._get_owner(name), tokens.expand(-1, example_count, -1, -1).flatten(0, 1))
        return list(self._bound_parameters.values())

    def release_tokens(self) -> None:
        """Free the autograd nodes of the last `bind`. A CUDA graph must not capture old ones."""
        for name in self._token_names:
            setattr(*self._get_owner(name), None)

    def _bind_rows(self, client_count: int) -> None:
        self._bound_count = client_count
        for name, view in self.split_columns(self.parameters[:client_count]).items():
            self._bound_parameters[name] = nn.Parameter(view)
            if name not in self._token_names:
                setattr(*self._get_owner(name), self._bound_parameters[name])
        for name, buffer in self._buffers.items():
            owner, attribute = self._get_owner(name)
            is_trained = isinstance(owner, nn.BatchNorm2d)  # other buffers are equal in all rows
            setattr(owner, attribute, buffer[:client_count] if is_trained else buffer[0])

    def _get_owner(self, name: str) -> tuple[nn.Module, str]:
        """Return the submodule that has the tensor `name`, and the name of its attribute."""
        module_name, _, attribute = name.rpartition(".")
        return self.module.get_submodule(module_name), attribute


def describe_stacking_conflict(model: nn.Module) -> str | None:
    """Return why the layers of `model` cannot be stacked, or None if they can.

    The caller must know that the model calls each layer with the examples in dimension 0.
    """
    if has_stochastic_layers(model):
        return "the model has dropout, which needs a random stream for each client"
    for module in model.modules():
        has_parameters = any(True for _ in module.parameters(recurse=False))
        if has_parameters and type(module) not in (*_STACKED_TYPES, *_TOKEN_OWNER_TYPES):
            return f"the model has a {type(module).__name__} layer"
    return None


def is_stackable_vit(model: Any) -> bool:
    """Return whether `model` is a ViT that only calls its layers, and never reads their weights."""
    return (
        type(model) in STANDARD_VIT_TYPES
        and type(model.patch_embed) is PatchEmbed
        and not model.dynamic_img_size
        and all(type(block) is Block for block in model.blocks)
    )


def has_batch_norm(model: nn.Module) -> bool:
    """Return whether padding a batch would change the outputs of its other examples."""
    return any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
