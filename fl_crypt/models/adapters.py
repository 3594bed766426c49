"""`train.mode=lora` and `train.mode=head`: freezing most of a model, and adding LoRA adapters.

A frozen weight becomes a non-persistent buffer, so it is neither optimised nor transmitted.
"""

import hashlib
import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fl_crypt.config.schema import TrainConfig
from fl_crypt.models.factory import get_heads
from fl_crypt.models.stacked_layers import apply_linear
from fl_crypt.system.errors import InputError

_LORA_TARGET_SUFFIXES = ("attn.qkv", "attn.proj")
_FROZEN_NAMES_ATTRIBUTE = "_frozen_weight_names"  # set on each module by `apply_train_mode`
_frozen_hash_by_model: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


class LoraLinear(nn.Module):
    """A linear layer whose weight is `base.weight + alpha / rank * up @ down`.

    Args:
        layer: The base layer.
        down: The initial down-projection, with shape (rank, in_features). `up` starts at zero.
        alpha: The LoRA scaling factor.
    """

    def __init__(self, layer: nn.Linear, down: torch.Tensor, alpha: float) -> None:
        super().__init__()
        rank = len(down)
        self.base = layer
        self.scale = alpha / rank
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    @property
    def weight(self) -> torch.Tensor:
        """The adapted weight. BEiT, EVA-02 and SwinV2 read it, and never call the layer."""
        return self.base.weight + self.scale * self.up @ self.down

    @property
    def bias(self) -> torch.Tensor | None:
        """The base layer's bias, which is not adapted."""
        return self.base.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.base(inputs)
        return outputs + self.compute_update(inputs)

    def compute_update(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the adapter's addition to the base layer's outputs."""
        return apply_linear(apply_linear(inputs, self.down) * self.scale, self.up)

    @torch.no_grad()
    def merge_into_base(self) -> nn.Linear:
        """Add the adapter to the base layer's weight, and return that layer."""
        self.base.weight = nn.Parameter(self.weight)
        return self.base


def apply_train_mode(model: Any, config: TrainConfig) -> None:
    """Freeze all of `model` except its head, in place, and under `mode=lora` add adapters.

    With `lora_exact`, `down` is frozen too. The adapted weight is then linear in `up`, so the
    average of the clients' adapters is the average of their models (FFA-LoRA, Sun et al. 2024).

    Args:
        model: A timm model.
        config: Settings whose `mode` is "lora" or "head".

    Raises:
        InputError: The mode is "lora", and `model` has no linear attention layer.
    """
    frozen_parameters = set(model.parameters()) - set(get_heads(model).parameters())
    if config.mode == "lora":
        adapters = _add_adapters(model, config)
        if config.lora_exact:
            frozen_parameters.update(adapter.down for adapter in adapters)

    for module in model.modules():
        frozen_by_name = {
            name: parameter
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in frozen_parameters
        }
        setattr(module, _FROZEN_NAMES_ATTRIBUTE, list(frozen_by_name))
        for name, parameter in frozen_by_name.items():
            delattr(module, name)
            module.register_buffer(name, parameter.data, persistent=False)


def merge_adapters(model: nn.Module) -> None:
    """Undo `apply_train_mode` in place, leaving a standard timm model with the same outputs."""
    for module, name, tensor in _list_frozen_weights(model):
        delattr(module, name)
        module.register_parameter(name, nn.Parameter(tensor))
    for name, module in list(model.named_modules()):
        vars(module).pop(_FROZEN_NAMES_ATTRIBUTE, None)
        if isinstance(module, LoraLinear):
            model.set_submodule(name, module.merge_into_base())


def hash_frozen_weights(model: nn.Module) -> str | None:
    """Return the SHA-256 of the frozen weights, or None if there are none. It is cached per model.

    Each party loads these weights itself, and compares this hash to verify that they are equal.
    """
    if model not in _frozen_hash_by_model:
        frozen_weights = _list_frozen_weights(model)
        digest = hashlib.sha256()
        for _, _, tensor in frozen_weights:
            digest.update(tensor.cpu().contiguous().numpy().data)
        _frozen_hash_by_model[model] = digest.hexdigest() if frozen_weights else None
    return _frozen_hash_by_model[model]


def _add_adapters(model: nn.Module, config: TrainConfig) -> list[LoraLinear]:
    """Replace the attention layers' projections by `LoraLinear` layers, and return those."""
    adapters = []
    for name, layer in list(model.named_modules()):
        if not (isinstance(layer, nn.Linear) and name.endswith(_LORA_TARGET_SUFFIXES)):
            continue
        if config.lora_exact:
            seed = f"{torch.initial_seed()}/{name}"
            down = _derive_sign_matrix(seed, config.lora_rank, layer.in_features)
        else:
            down = nn.Linear(layer.in_features, config.lora_rank).weight.data
        adapter = LoraLinear(layer, down, config.lora_alpha)
        model.set_submodule(name, adapter)
        adapters.append(adapter)
    if not adapters:
        raise InputError(
            "train.mode=lora needs a model with linear attention layers, which a"
            f" {type(model).__name__} lacks; set train.mode to head or full"
        )
    return adapters


def _derive_sign_matrix(seed: str, row_count: int, column_count: int) -> torch.Tensor:
    """Return a matrix of pseudorandom signs, with the variance of a new `nn.Linear`'s weight.

    It is never transmitted, so it comes from a hash: that is equal under any torch and processor.
    """
    stream = bytearray(hashlib.shake_256(seed.encode()).digest(row_count * column_count))
    bits = torch.frombuffer(stream, dtype=torch.uint8).view(row_count, column_count) % 2
    return (2.0 * bits - 1) * (1 / math.sqrt(3 * column_count))


def _list_frozen_weights(model: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """Return the owning module, the attribute name and the tensor of each frozen weight."""
    return [
        (module, name, getattr(module, name))
        for module in model.modules()
        for name in getattr(module, _FROZEN_NAMES_ATTRIBUTE, ())
    ]
