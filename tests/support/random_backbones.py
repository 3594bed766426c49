"""Small random checkpoints that substitute for pretrained ones."""

import timm
import torch

from fl_crypt.models.factory import save_model

HEAD_START_EMBED_DIM = 24


def create_vit(embed_dim=48):
    """Return a seeded one-block ViT with a 3-class head, whose features separate the digits."""
    torch.manual_seed(0)
    model = timm.create_model(
        "vit_tiny_patch16_224",
        img_size=8,
        patch_size=4,
        depth=1,
        embed_dim=embed_dim,
        num_classes=3,
    )
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.15)
    return model


def save_checkpoint(model, directory):
    """Save `model`, and return overrides that fine-tune it at the default learning rate."""
    return [
        *_save_as_pretrained(model, directory),
        "train.lr=null",
        "data.train_size=400",
        "data.test_size=200",
        "encryption=none",
    ]


def build_head_start_overrides(directory):
    """Save a ViT whose head is for other classes, and return overrides that run round 0 on it."""
    model = create_vit(HEAD_START_EMBED_DIM)
    return [*_save_as_pretrained(model, directory), "train.head_start=true"]


def _save_as_pretrained(model, directory):
    save_model(model, "abc", directory)
    return [f"model.name=local-dir:{directory}", "model.pretrained=true", "+model.options={}"]
