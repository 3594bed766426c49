import pytest
import timm
import torch


@pytest.fixture
def vit():
    """A seeded three-block DeiT for 16x24 images of three classes, in evaluation mode."""
    torch.manual_seed(0)
    options = {"img_size": (16, 24), "patch_size": 4, "embed_dim": 24, "depth": 3}
    return timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, **options).eval()
