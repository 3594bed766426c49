import pytest
import timm
import torch
from helpers import build_tiny_overrides

from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.adapters import apply_train_mode, merge_adapters
from fl_crypt.models.device import select_hardware
from fl_crypt.models.optimized_vit import OptimizedViT


@pytest.fixture(scope="module")
def lora_config():
    return compose_config(build_tiny_overrides("train.mode=lora", "train.lora_alpha=16")).train


def create_vit():
    return timm.create_model("test_vit", img_size=32).eval()


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_apply_train_mode_keeps_outputs(lora_config):
    model = create_vit()
    images = torch.rand(2, 3, 32, 32)
    expected = model(images)

    apply_train_mode(model, lora_config)

    assert torch.equal(model(images), expected)


def test_merged_and_optimized_models_match_adapted_model(lora_config):
    torch.manual_seed(0)
    model = create_vit()
    apply_train_mode(model, lora_config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    images = torch.rand(2, 3, 32, 32)
    expected = model(images)

    optimized_model = OptimizedViT(model, select_hardware("cpu", lora_config))
    torch.testing.assert_close(optimized_model(images), expected)

    merge_adapters(model)
    timm_model = create_vit()
    timm_model.load_state_dict(model.state_dict())
    torch.testing.assert_close(timm_model(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_name", "options"),
    [
        ("beit_base_patch16_224", {"depth": 1, "embed_dim": 24}),
        ("eva02_tiny_patch14_224", {"depth": 1, "embed_dim": 24, "patch_size": 16}),
        ("swinv2_tiny_window8_256", {"depths": (1, 1), "embed_dim": 12, "num_heads": (2, 2)}),
    ],
)
def test_lora_trains_layers_whose_weight_is_read_directly(lora_config, model_name, options):
    torch.manual_seed(0)
    model = timm.create_model(model_name, img_size=32, **options).eval()
    images = torch.rand(2, 3, 32, 32)
    for parameter in model.parameters():  # SwinV2's blocks start as the identity
        torch.nn.init.normal_(parameter, std=0.3)

    apply_train_mode(model, lora_config)
    model(images).square().sum().backward()

    up_projections = {
        name: parameter for name, parameter in model.named_parameters() if name.endswith(".up")
    }
    assert any("qkv" in name for name in up_projections)
    for name, parameter in up_projections.items():
        assert parameter.grad.abs().max() > 0, name
        torch.nn.init.normal_(parameter, std=0.1)
    expected = model(images)
    merge_adapters(model)
    torch.testing.assert_close(model(images), expected, atol=1e-4, rtol=0)


def test_default_lora_trains_under_one_percent_of_vit_base():
    with torch.device("meta"):
        model = timm.create_model("vit_base_patch16_224", num_classes=10)
        full_count = count_parameters(model)
        apply_train_mode(model, compose_config(["train.mode=lora"]).train)

    assert count_parameters(model) < full_count / 100


def test_frozen_down_projection_depends_only_on_seed_and_layer(lora_config):
    def create_projections(seed, earlier_draw_count):
        torch.manual_seed(seed)
        torch.rand(earlier_draw_count)
        model = create_vit()
        apply_train_mode(model, lora_config)
        return torch.stack([block.attn.qkv.down for block in model.blocks])

    projections = create_projections(seed=0, earlier_draw_count=0)

    assert torch.equal(projections, create_projections(seed=0, earlier_draw_count=5))
    assert not torch.equal(projections, create_projections(seed=1, earlier_draw_count=0))
    assert not torch.equal(projections[0], projections[1])
