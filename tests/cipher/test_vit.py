import subprocess
import sys

import pytest
import timm
import torch
import torch.nn.functional as F

from fl_crypt import Key, decrypt_model, encrypt_images, encrypt_model

SMALL_OPTIONS = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
SUPPORTED_MODELS = [
    ("vit_tiny_patch16_224", {}),
    ("vit_tiny_patch16_224", {"img_size": (16, 40), "patch_size": (4, 8), "in_chans": 1}),
    ("vit_tiny_patch16_224", {"class_token": False, "global_pool": "avg"}),
    ("vit_tiny_patch16_224", {"global_pool": "max", "qk_norm": True}),
    ("vit_tiny_patch16_224", {"pos_embed": "none"}),
    ("vit_tiny_patch16_224", {"dynamic_img_size": True}),
    ("deit_tiny_distilled_patch16_224", {}),
    ("deit3_small_patch16_224", {}),
    ("vit_small_patch14_reg4_dinov2", {}),
    ("vit_giant_patch14_reg4_dinov2", {}),
    ("vit_base_patch32_clip_quickgelu_224", {}),
    ("vit_base_patch16_siglip_224", {}),
    ("vit_base_patch16_rpn_224", {}),
    ("vit_small_patch16_18x2_224", {}),
    ("vit_pwee_patch16_reg1_gap_256", {}),
]
UNSUPPORTED_MODELS = [
    "swin_tiny_patch4_window7_224",
    "vit_relpos_small_patch16_224",
    "beit_base_patch16_224",
    "eva02_tiny_patch14_224",
    "vit_small_patch16_rope_224",
    "vit_tiny_r_s16_p8_224",
    "convit_tiny",
    "resnet18",
]


def create_random_model(name, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=5, **(SMALL_OPTIONS | options)).eval()
    for parameter in model.parameters():  # timm's small initial values would mask an error
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def create_random_images(model):
    return torch.randn(3, model.patch_embed.proj.in_channels, *model.patch_embed.img_size)


def get_embedding_matrix(model):
    """Return the paper's E."""
    return model.patch_embed.proj.weight.flatten(1).T


@pytest.mark.parametrize("kind", ["orthogonal", "permutation"])
@pytest.mark.parametrize(("name", "options"), SUPPORTED_MODELS)
def test_encrypt_model_preserves_logits_only_with_matching_key(name, options, kind):
    model = create_random_model(name, **options)
    images = create_random_images(model)
    patch_size = model.patch_embed.patch_size
    key = Key(bytes(32), kind)
    wrong_key = Key(b"x" * 32, kind)
    expected_logits = model(images)

    encrypted_model = encrypt_model(model, key)

    actual_logits = encrypted_model(encrypt_images(images, key, patch_size))
    torch.testing.assert_close(actual_logits, expected_logits, atol=2e-5, rtol=0)
    for wrong_images in (images, encrypt_images(images, wrong_key, patch_size)):
        assert (encrypted_model(wrong_images) - expected_logits).abs().max() > 5e-4
    assert torch.equal(model(images), expected_logits)  # the original is not modified
    torch.testing.assert_close(decrypt_model(encrypted_model, key).state_dict(), model.state_dict())


def test_encryption_matches_paper_equations():
    """The variable names and the equation numbers are the paper's."""
    model = create_random_model("vit_tiny_patch16_224").double()
    images = create_random_images(model).double()
    key = Key.generate()
    e_a = key.matrix(3 * 8 * 8)
    permutation = F.one_hot(key.block_order(16)).double()  # (5)
    e_b = torch.block_diag(torch.ones(1, 1), permutation)  # (6)

    encrypted_model = encrypt_model(model, key)
    encrypted_images = encrypt_images(images, key, patch_size=8)

    expected_embedding = e_a @ get_embedding_matrix(model)  # (3)
    torch.testing.assert_close(get_embedding_matrix(encrypted_model), expected_embedding)
    torch.testing.assert_close(encrypted_model.pos_embed, e_b @ model.pos_embed)  # (8)
    blocks = permutation @ F.unfold(images, 8, stride=8).mT @ e_a.inverse()  # (9) to (12)
    torch.testing.assert_close(encrypted_images, F.fold(blocks.mT, 32, 8, stride=8))
    z_0 = model._pos_embed(model.patch_embed(images))
    encrypted_z_0 = encrypted_model._pos_embed(encrypted_model.patch_embed(encrypted_images))
    torch.testing.assert_close(encrypted_z_0, e_b @ z_0)  # (14)


@pytest.mark.parametrize("name", UNSUPPORTED_MODELS)
def test_encrypt_model_rejects_unsupported_architecture(name):
    with torch.device("meta"):  # skips the initialisation of the weights
        model = timm.create_model(name)

    with pytest.raises(ValueError, match=f"{name} cannot be encrypted"):
        encrypt_model(model, Key.generate())


def test_encrypt_model_rejects_unknown_submodule():
    model = create_random_model("vit_tiny_patch16_224")
    model.blocks[1].mlp = torch.nn.Conv1d(17, 17, 1)

    with pytest.raises(ValueError, match=r"blocks\.1\.mlp is a Conv1d"):
        encrypt_model(model, Key.generate())


def test_encrypted_model_rejects_other_image_size():
    model = create_random_model("vit_tiny_patch16_224", dynamic_img_size=True)
    encrypted_model = encrypt_model(model, Key.generate())

    with pytest.raises(AssertionError, match="height"):
        encrypted_model(torch.randn(1, 3, 64, 64))


def test_encrypt_model_imports_neither_flower_nor_hydra():
    code = (
        "from fl_crypt import encrypt_model; import sys; print({'flwr', 'hydra'} & {*sys.modules})"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
