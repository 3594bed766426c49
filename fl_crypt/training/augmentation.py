"""Data augmentation of a whole training batch, on its device."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F

_MIRROR_INVARIANT_DATASETS = ("cifar10", "cifar100")


def should_mirror(mirror: bool | None, dataset_name: str) -> bool:
    """Return `mirror` or, if it is None, whether no class of the dataset depends on orientation."""
    return dataset_name in _MIRROR_INVARIANT_DATASETS if mirror is None else mirror


def shift_and_flip(images: torch.Tensor, *, mirror: bool = True) -> torch.Tensor:
    """Shift the batch by one random offset of up to an eighth of its size, with reflect padding.

    Args:
        images: A batch with shape (image, ..., row, column). All views of an image change alike.
        mirror: Whether also to flip each image horizontally, with probability 1/2.
    """
    height, width = images.shape[-2:]
    shorter_side = min(height, width)
    padding = min(math.ceil(shorter_side / 8), shorter_side - 1)
    top, left = torch.randint(2 * padding + 1, (2,)).tolist()
    padded = F.pad(images.flatten(1, -3), [padding] * 4, mode="reflect")
    shifted = padded[..., top : top + height, left : left + width].reshape(images.shape)
    if not mirror:
        return shifted
    mask_shape = (len(images), *[1] * (images.ndim - 1))
    is_flipped = torch.rand(mask_shape, device=images.device) < 0.5
    return torch.where(is_flipped, shifted.flip(-1), shifted)


def sample_kept_patches(vit: Any, images: torch.Tensor, drop_rate: float) -> torch.Tensor:
    """Return the indices of the patches that remain when each image loses `drop_rate` of them.

    The blocks of `vit` then have fewer tokens to compute (PatchDropout, Liu et al. 2023).
    """
    patch_count = vit.patch_embed.num_patches
    kept_count = max(1, int(patch_count * (1 - drop_rate)))
    scores = torch.randn(len(images), patch_count, device=images.device)
    return scores.argsort(dim=-1)[:, :kept_count]


def keep_patches(vit: Any, kept_indices: torch.Tensor) -> AbstractContextManager[object]:
    """Return a context in which a standard ViT drops all patches but those at `kept_indices`."""

    def select_tokens(module: object, inputs: object, tokens: torch.Tensor) -> torch.Tensor:
        prefix, patches = tokens.tensor_split([vit.num_prefix_tokens], dim=1)
        indices = kept_indices[..., None].expand(-1, -1, tokens.shape[-1])
        return torch.cat([prefix, patches.gather(1, indices)], dim=1)

    handle: AbstractContextManager[object] = vit.patch_drop.register_forward_hook(select_tokens)
    return handle
