"""Image encryption: section 3.3 of the block-wise encryption paper.

A block is the part of an image that a ViT embeds as one patch. Encryption permutes the blocks, and
multiplies the values of each by the key's matrix.
"""

from typing import Protocol

import torch

from fl_crypt.system.errors import InputError

PatchSize = int | tuple[int, int]  # the side length, or the height and the width


class KeyMaterial(Protocol):
    """The operations of a `Key` on images. A key-recovery attack's estimate implements them too."""

    def mix(self, rows: torch.Tensor, inverse: bool = False) -> torch.Tensor: ...

    def block_order(self, blocks: int) -> torch.Tensor: ...


def encrypt_images(images: torch.Tensor, key: KeyMaterial, patch_size: PatchSize) -> torch.Tensor:
    """Encrypt a batch of images for a model that is encrypted with the same key.

    Args:
        images: A float NCHW batch that is already resized and normalised for the model.
        key: The cipher key.
        patch_size: The model's patch size.

    Returns:
        A float tensor with the shape of `images`. Clipping or rounding it corrupts it.

    Raises:
        InputError: `images` is not a float NCHW batch, or `patch_size` does not divide its size.
    """
    blocks = split_into_blocks(images, patch_size)
    block_order = key.block_order(blocks.shape[1])
    with torch.autocast(images.device.type, enabled=False):
        encrypted_blocks = key.mix(blocks[:, block_order])
    return merge_blocks(encrypted_blocks, images.shape, patch_size)


def decrypt_images(images: torch.Tensor, key: KeyMaterial, patch_size: PatchSize) -> torch.Tensor:
    """Invert `encrypt_images`, given the same `key` and `patch_size`."""
    blocks = split_into_blocks(images, patch_size)
    inverse_order = key.block_order(blocks.shape[1]).argsort()
    with torch.autocast(images.device.type, enabled=False):
        decrypted_blocks = key.mix(blocks[:, inverse_order], inverse=True)
    return merge_blocks(decrypted_blocks, images.shape, patch_size)


def split_into_blocks(images: torch.Tensor, patch_size: PatchSize) -> torch.Tensor:
    """Split a float NCHW batch into blocks of `patch_size`.

    Returns:
        A tensor of shape (image, block, value). Blocks are in row-major order, and values in the
        order of a flattened convolution kernel: channel, row, column.
    """
    if images.ndim != 4 or not images.is_floating_point():
        raise InputError(
            f"images must be a float NCHW batch, not {images.dtype} of shape {tuple(images.shape)}"
        )
    _, _, height, width = images.shape
    patch_height, patch_width = _convert_to_pair(patch_size)
    validate_patch_size((height, width), (patch_height, patch_width))
    grid = images.unflatten(3, (width // patch_width, patch_width))
    grid = grid.unflatten(2, (height // patch_height, patch_height))
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def merge_blocks(blocks: torch.Tensor, shape: torch.Size, patch_size: PatchSize) -> torch.Tensor:
    """Invert `split_into_blocks`, and return a batch of the NCHW `shape`."""
    image_count, channel_count, height, width = shape
    patch_height, patch_width = _convert_to_pair(patch_size)
    grid_shape = (height // patch_height, width // patch_width)
    grid = blocks.reshape(image_count, *grid_shape, channel_count, patch_height, patch_width)
    return grid.permute(0, 3, 1, 4, 2, 5).reshape(shape)


def validate_patch_size(image_size: tuple[int, int], patch_size: tuple[int, int]) -> None:
    """Raise InputError unless `patch_size` divides `image_size`. Both are (height, width)."""
    height, width = image_size
    patch_height, patch_width = patch_size
    if min(patch_size) < 1 or height % patch_height or width % patch_width:
        raise InputError(
            f"the patch size {patch_height}x{patch_width} does not divide the image size"
            f" {height}x{width}"
        )


def _convert_to_pair(patch_size: PatchSize) -> tuple[int, int]:
    return (patch_size, patch_size) if isinstance(patch_size, int) else patch_size
