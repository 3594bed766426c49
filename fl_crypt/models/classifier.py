"""A network together with the preprocessing that it expects."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fl_crypt.cipher.images import KeyMaterial, encrypt_images
from fl_crypt.models.device import Hardware
from fl_crypt.models.factory import get_input_size
from fl_crypt.models.optimized_vit import optimize_forward
from fl_crypt.models.preprocessing import Preprocessor


class Classifier(nn.Module):
    """Maps an NCHW batch of pixels in [0, 1] to logits.

    Args:
        preprocess: Resizes and normalises the pixels.
        network: Maps the preprocessed images to logits.
        patch_size: The block size for image encryption. None if `network` has no patches.
    """

    def __init__(
        self, preprocess: Preprocessor, network: nn.Module, patch_size: tuple[int, int] | None
    ) -> None:
        super().__init__()
        self.preprocess = preprocess
        self.network = network
        self.patch_size = patch_size

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.network(self.preprocess(pixels))
        return logits

    def with_image_key(self, key: KeyMaterial | None) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return a forward pass that encrypts the preprocessed images, unless `key` is None."""
        if not key:
            return self

        def forward_encrypted(pixels: torch.Tensor) -> torch.Tensor:
            assert self.patch_size
            encrypted_images = encrypt_images(self.preprocess(pixels), key, self.patch_size)
            logits: torch.Tensor = self.network(encrypted_images)
            return logits

        return forward_encrypted


def build_timm_classifier(model: Any, hardware: Hardware) -> Classifier:
    """Wrap a timm model with its checkpoint's preprocessing, and move it to `hardware.device`.

    The classifier shares the parameters of `model`, and uses the optimised forward pass if any.
    """
    pretrained_cfg = model.pretrained_cfg
    preprocess = Preprocessor(get_input_size(model), pretrained_cfg["mean"], pretrained_cfg["std"])
    patch_embed = getattr(model, "patch_embed", None)
    patch_size = getattr(patch_embed, "patch_size", None)
    return Classifier(preprocess, optimize_forward(model, hardware), patch_size).to(hardware.device)
