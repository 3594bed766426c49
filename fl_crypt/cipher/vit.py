"""Model encryption: section 3.2 of the block-wise encryption paper.

The encrypted model is exact only if its patch embedding reads each block separately, and all later
modules are equivariant to a permutation of the tokens. Modules are checked against an allow list,
so one that a later timm release adds is rejected until it is listed here.
"""

import copy
from typing import Any, TypeVar

import torch
from timm import layers
from timm.models import deit, vision_transformer
from torch import nn

from fl_crypt.cipher.images import validate_patch_size
from fl_crypt.cipher.key import Key
from fl_crypt.system.errors import InputError

Model = TypeVar("Model", bound=nn.Module)

STANDARD_VIT_TYPES = (vision_transformer.VisionTransformer, deit.VisionTransformerDistilled)

_POSITION_AGNOSTIC_TYPES = {
    nn.Sequential,
    nn.ModuleList,
    nn.Identity,
    nn.Linear,
    # Normalisation and regularisation
    nn.Dropout,
    nn.LayerNorm,
    nn.RMSNorm,
    layers.DropPath,
    layers.LayerNorm,
    layers.LayerScale,
    layers.PatchDropout,
    layers.RmsNorm,
    # Activations
    nn.GELU,
    nn.ReLU,
    nn.Sigmoid,
    nn.SiLU,
    layers.GELU,
    layers.GELUTanh,
    layers.QuickGELU,
    # Transformer blocks and their parts
    layers.Attention,
    layers.AttentionPoolLatent,
    layers.DiffAttention,
    layers.GluMlp,
    layers.Mlp,
    layers.SwiGLU,
    vision_transformer.Block,
    vision_transformer.DiffParallelScalingBlock,
    vision_transformer.ParallelScalingBlock,
    vision_transformer.ParallelThingsBlock,
    vision_transformer.ResPostBlock,
}


def encrypt_model(model: Model, key: Key) -> Model:
    """Return a copy of a timm ViT that takes images encrypted with `key`.

    Its logits for an encrypted image equal the original's for the plaintext image.

    Args:
        model: The ViT, which is not modified.
        key: The cipher key.

    Raises:
        InputError: The cipher is not exact for the model's architecture.
    """
    return _copy_with_tensors(model, compute_key_dependent_tensors(model, key))


def decrypt_model(model: Model, key: Key) -> Model:
    """Invert `encrypt_model`: return a copy of `model` that takes plaintext images."""
    return _copy_with_tensors(model, compute_key_dependent_tensors(model, key, inverse=True))


@torch.no_grad()
def compute_key_dependent_tensors(
    model: Any, key: Key, *, inverse: bool = False
) -> dict[str, torch.Tensor]:
    """Return the encrypted patch embedding and position embedding, by their state dict keys.

    Args:
        model: A timm ViT, on any device. The results are on the CPU.
        key: The cipher key.
        inverse: Whether to decrypt the tensors instead.

    Raises:
        InputError: The cipher is not exact for the model's architecture.
    """
    validate_encryptable(model)
    tensors = {"patch_embed.proj.weight": mix_kernel(model.patch_embed.proj.weight, key, inverse)}
    if model.pos_embed is not None:
        block_count = model.patch_embed.num_patches
        block_order = key.block_order(block_count)
        if inverse:
            block_order = block_order.argsort()
        position_embedding = model.pos_embed.cpu().clone()
        # The positions of the class and register tokens come first, and are not permuted.
        position_embedding[:, -block_count:] = position_embedding[:, -block_count:][:, block_order]
        tensors["pos_embed"] = position_embedding
    return tensors


def mix_kernel(kernel: torch.Tensor, key: Key, inverse: bool = False) -> torch.Tensor:
    """Return a patch embedding's `kernel` multiplied by the key's matrix, or by its inverse.

    A convolution stores the paper's E transposed, so the paper's E_a E is W E_a^T here. The product
    is computed in float64 on the CPU, and has the dtype and the shape of `kernel`.
    """
    mixed_rows = key.mix(kernel.detach().cpu().flatten(1).double(), inverse)
    return mixed_rows.reshape(kernel.shape).to(kernel.dtype)


def validate_encryptable(model: nn.Module) -> None:
    """Raise an InputError that names the model, unless the cipher is exact for it."""
    reason = _find_incompatibility(model)
    if reason:
        name = getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__)
        raise InputError(
            f"{name} cannot be encrypted exactly: {reason}. The cipher needs a standard timm ViT,"
            " without windows, relative or rotary positions, or a convolutional stem"
        )
    stem = model.get_submodule("patch_embed")
    assert isinstance(stem, layers.PatchEmbed)
    validate_patch_size(stem.img_size, stem.patch_size)


def _find_incompatibility(model: nn.Module) -> str | None:
    """Return why the cipher is not exact for `model`, or None if it is."""
    if type(model) not in STANDARD_VIT_TYPES:
        return f"it is a {type(model).__name__}"
    stem = model.get_submodule("patch_embed")
    if type(stem) is not layers.PatchEmbed:
        return f"its stem is a {type(stem).__name__}"
    projection = stem.proj
    if type(projection) is not nn.Conv2d or not _is_block_wise(projection, stem.patch_size):
        return "its patches overlap or are padded"
    for name, module in model.named_modules():
        if module in (model, stem, projection):
            continue
        if type(module) not in _POSITION_AGNOSTIC_TYPES:
            return f"{name} is a {type(module).__name__}"
        if getattr(module, "pos_embed", None) is not None:
            return f"{name} has a position embedding of its own"
    return None


def _is_block_wise(convolution: nn.Conv2d, patch_size: tuple[int, int]) -> bool:
    return (
        convolution.kernel_size == convolution.stride == tuple(patch_size)
        and convolution.padding == (0, 0)
        and convolution.dilation == (1, 1)
        and convolution.groups == 1
    )


def _copy_with_tensors(model: Any, tensors: dict[str, torch.Tensor]) -> Any:
    model_copy = copy.deepcopy(model)
    model_copy.load_state_dict(tensors, strict=False)
    # Resampling a permuted position embedding to another image size would give wrong logits.
    model_copy.patch_embed.strict_img_size = True
    return model_copy
