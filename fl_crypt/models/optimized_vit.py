"""A faster forward pass for timm's ViTs, which shares the model's parameters."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, Mlp
from timm.models.vision_transformer import Block
from torch import nn

from fl_crypt.cipher.vit import STANDARD_VIT_TYPES
from fl_crypt.models.adapters import LoraLinear
from fl_crypt.models.device import Hardware
from fl_crypt.models.stacked_layers import StackedLinear, apply_linear
from fl_crypt.system import environment, files
from fl_crypt.system.logs import logger
from fl_crypt.system.process_state import INDUCTOR_CACHE_VARIABLE

# A function with the signature of `F.linear`.
_LinearKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

# On a CPU, compiling takes about 27 s, and saves up to a tenth of a step. A GPU's is not measured.
_MIN_FLOPS_FOR_COMPILATION = 6e13
# Per token and block, times embed_dim**2: 12 multiply-adds forward, and twice as many backward.
_TRAINING_FLOPS_FACTOR = 72
_RECOMPILE_LIMIT = 256  # a sweep has many shapes


class OptimizedViT(nn.Module):
    """Computes a timm ViT's logits with faster kernels, and skips tokens that the head ignores.

    Args:
        vit: A model of one of `STANDARD_VIT_TYPES`.
        hardware: Selects the linear kernel, and the batch size that is compiled.
    """

    def __init__(self, vit: nn.Module, hardware: Hardware) -> None:
        super().__init__()
        self.vit: Any = vit
        self._hardware = hardware
        if hardware.compiled_batch_size:
            _set_default_compile_cache()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        _, logits = self.forward_with_patch_tokens(images, 0)
        return logits

    def compute_patch_tokens(self, images: torch.Tensor, block_count: int) -> list[torch.Tensor]:
        """Return the patch tokens after each of the first `block_count` blocks, and run no more."""
        block_outputs = islice(self._run_blocks(images, block_count), block_count)
        return [tokens[:, self.vit.num_prefix_tokens :] for tokens in block_outputs]

    def forward_with_patch_tokens(
        self, images: torch.Tensor, block_count: int
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Return the patch tokens after each of the first `block_count` blocks, and the logits."""
        patch_tokens: list[torch.Tensor] = []
        for tokens in self._run_blocks(images, block_count):
            if len(patch_tokens) < block_count:
                patch_tokens.append(tokens[:, self.vit.num_prefix_tokens :])
        return patch_tokens, self.vit.forward_head(self.vit.norm(tokens))

    def _run_blocks(self, images: torch.Tensor, full_block_count: int) -> Iterator[torch.Tensor]:
        """Yield each block's output tokens.

        If the last block is not among the first `full_block_count`, and the head reads only the
        prefix tokens, that block computes only those.
        """
        vit = self.vit
        tokens = vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed(images))))
        device_type = images.device.type
        is_bf16 = device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)
        is_cpu_bf16 = is_bf16 and device_type == "cpu"
        linear = _apply_onednn_linear if self._hardware.onednn and not is_cpu_bf16 else F.linear
        # Only full batches are compiled, so a smaller last batch causes no recompilation.
        is_compiled = is_bf16 and len(images) == self._hardware.compiled_batch_size
        forward_block = _compile_forward_block() if is_compiled else _forward_block
        head_reads_prefix = vit.global_pool == "token" and vit.attn_pool is None

        for index, block in enumerate(vit.blocks):
            is_last = index == len(vit.blocks) - 1
            if not _is_standard_block(block):
                tokens = block(tokens)
            elif head_reads_prefix and is_last and index >= full_block_count:
                tokens = _forward_block(block, tokens, linear, is_cpu_bf16, vit.num_prefix_tokens)
            else:
                tokens = forward_block(block, tokens, linear, is_cpu_bf16)
            yield tokens


def optimize_forward(model: nn.Module, hardware: Hardware) -> nn.Module:
    """Return an `OptimizedViT` for a standard ViT, and any other `model` unchanged."""
    return OptimizedViT(model, hardware) if type(model) in STANDARD_VIT_TYPES else model


def should_compile(model: nn.Module, image_count: float, hardware: Hardware) -> bool:
    """Return whether compiling saves more time than it takes, with an empty compile cache.

    Args:
        model: A timm model.
        image_count: The number of images that this process will train on, over all epochs.
        hardware: Only a CPU is considered.
    """
    if type(model) not in STANDARD_VIT_TYPES or hardware.device.type != "cpu":
        return False
    vit: Any = model
    token_count = image_count * vit.patch_embed.num_patches
    flops = token_count * len(vit.blocks) * _TRAINING_FLOPS_FACTOR * vit.embed_dim**2
    return bool(flops > _MIN_FLOPS_FOR_COMPILATION)


def _is_standard_block(block: Any) -> bool:
    """Return whether `_forward_block` is equivalent to calling `block`."""
    if type(block) is not Block or type(block.attn) is not Attention or type(block.mlp) is not Mlp:
        return False
    layers = (block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2)
    has_known_layers = all(
        type(layer) in (nn.Linear, LoraLinear, StackedLinear) for layer in layers
    )
    return has_known_layers and block.attn.gate is None


def _forward_block(
    block: Any,
    tokens: torch.Tensor,
    linear: _LinearKernel,
    is_cpu_bf16: bool,
    output_count: int | None = None,
) -> torch.Tensor:
    """Return the first `output_count` output tokens of a transformer block, or all for None."""
    attention_output = _forward_attention(
        block.attn, block.norm1(tokens), linear, is_cpu_bf16, output_count
    )
    if output_count:
        tokens = tokens[:, :output_count]
    tokens = tokens + block.drop_path1(block.ls1(attention_output))

    mlp = block.mlp
    hidden = _apply_layer(mlp.fc1, block.norm2(tokens), linear)
    hidden = mlp.norm(mlp.drop1(mlp.act(hidden)))
    mlp_output = mlp.drop2(_apply_layer(mlp.fc2, hidden, linear))
    outputs: torch.Tensor = tokens + block.drop_path2(block.ls2(mlp_output))
    return outputs


def _forward_attention(
    attention: Any,
    tokens: torch.Tensor,
    linear: _LinearKernel,
    is_cpu_bf16: bool,
    output_count: int | None,
) -> torch.Tensor:
    qkv = _apply_layer(attention.qkv, tokens, linear).unflatten(2, (3, attention.num_heads, -1))
    # Unbinding before the transpose lets the gradients stack directly into the layout of `qkv`.
    query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
    if output_count:
        query = query[:, :, :output_count]
    query = attention.q_norm(query)
    key = attention.k_norm(key)

    if is_cpu_bf16:  # the fused CPU kernel is slow in bf16
        weights = ((query * attention.scale) @ key.mT).softmax(dim=-1)
        head_outputs = attention.attn_drop(weights) @ value
    else:
        dropout = attention.attn_drop.p if attention.training else 0.0
        head_outputs = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
    concatenated = attention.norm(head_outputs.transpose(1, 2).flatten(2))
    outputs: torch.Tensor = attention.proj_drop(_apply_layer(attention.proj, concatenated, linear))
    return outputs


def _apply_layer(
    layer: nn.Linear | LoraLinear, inputs: torch.Tensor, linear: _LinearKernel
) -> torch.Tensor:
    if isinstance(layer, LoraLinear):
        return _apply_layer(layer.base, inputs, linear) + layer.compute_update(inputs)
    if isinstance(layer, StackedLinear):
        linear = apply_linear
    return linear(inputs, layer.weight, layer.bias)


def _apply_onednn_linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Compute `F.linear` in fp32 with oneDNN. torch's default, MKL, ignores AVX-512 on AMD CPUs."""
    outputs: torch.Tensor = _OneDnnLinear.apply(inputs.flatten(0, -2), weight, bias)
    return outputs.unflatten(0, inputs.shape[:-1])


class _OneDnnLinear(torch.autograd.Function):
    """Adds a backward pass to oneDNN's linear kernel, for 2-D inputs."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: Any) -> Any:
        ctx.save_for_backward(inputs, weight)
        return _call_onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (
            _call_onednn(gradient, weight.T) if needs_input_grad else None,
            _call_onednn(gradient.T, inputs.contiguous().T) if needs_weight_grad else None,
            gradient.sum(0) if needs_bias_grad else None,
        )


def _call_onednn(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _set_default_compile_cache() -> None:
    """Keep compiled code in fl-crypt's cache, unless the user has set TORCHINDUCTOR_CACHE_DIR."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    current_value = os.environ.get(INDUCTOR_CACHE_VARIABLE)
    # torch sets the variable to its default on import, which is not the user's choice.
    if not current_value or Path(current_value) == Path(default_cache_dir()).absolute():
        directory = files.create_private_directory(environment.get_cache_directory() / "compiled")
        os.environ[INDUCTOR_CACHE_VARIABLE] = str(directory)


@cache
def _compile_forward_block() -> Callable[..., torch.Tensor]:
    """Return `_forward_block`, compiled. If compilation fails, it falls back to eager mode.

    One compilation serves every block, and later runs through the disk cache.
    """
    from torch._dynamo.exc import TorchDynamoException

    forward_block = torch.compile(_forward_block, dynamic=False)

    def forward_with_fallback(*arguments: Any) -> torch.Tensor:
        nonlocal forward_block
        try:
            with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
                return forward_block(*arguments)
        except TorchDynamoException as error:
            cause = str(error).strip().splitlines()[0]
            logger.warning("Running uncompiled, which is slower: %s", cause)
            forward_block = _forward_block
            return forward_block(*arguments)

    return forward_with_fallback
