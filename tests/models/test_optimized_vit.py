import copy
from dataclasses import replace

import pytest
import timm
import torch
from helpers import requires_cuda

from fl_crypt.models.device import select_inference_hardware
from fl_crypt.models.optimized_vit import OptimizedViT, optimize_forward, should_compile

SMALL_OPTIONS = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 3, "num_heads": 2}
ARCHITECTURES = [
    ("vit_tiny_patch16_224", {}),
    ("vit_tiny_patch16_224", {"global_pool": "avg", "qk_norm": True, "qkv_bias": False}),
    ("deit_tiny_distilled_patch16_224", {}),
    ("deit3_small_patch16_224", {"init_values": 0.5}),
    ("vit_small_patch14_reg4_dinov2", {"init_values": 0.5}),
    ("vit_base_patch16_clip_224", {}),
    ("vit_base_patch16_siglip_224", {}),
    ("vit_base_patch16_rpn_224", {"init_values": 0.5}),
]


def build_hardware(device_name="cpu", **changes):
    return replace(select_inference_hardware(device_name), **changes)


def compute_relative_error(actual, expected):
    # The lower bound is for gradients that are zero except for rounding.
    return ((actual.cpu() - expected).norm() / expected.norm().clamp(min=0.05)).item()


def compare_with_timm(hardware, name="vit_tiny_patch16_224", options=None, batch_size=8):
    """Return the relative error of the logits, and the largest of any parameter's gradient."""
    torch.manual_seed(0)
    reference_model = timm.create_model(name, num_classes=5, **SMALL_OPTIONS, **(options or {}))
    for parameter in reference_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model = copy.deepcopy(reference_model).to(hardware.device)
    optimized_model = optimize_forward(model, hardware)
    assert isinstance(optimized_model, OptimizedViT)
    images = torch.randn(batch_size, 3, 16, 16)
    output_gradient = torch.randn(batch_size, 5)

    expected_logits = reference_model(images)
    with hardware.use_full_precision(), hardware.autocast():
        actual_logits = optimized_model(images.to(hardware.device)).float().cpu()
    expected_logits.backward(output_gradient)
    actual_logits.backward(output_gradient)

    parameter_pairs = zip(model.parameters(), reference_model.parameters(), strict=True)
    gradient_error = max(
        compute_relative_error(actual.grad, expected.grad) for actual, expected in parameter_pairs
    )
    return compute_relative_error(actual_logits, expected_logits), gradient_error


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("name", "options"), ARCHITECTURES)
def test_optimized_vit_matches_timm_in_fp32(name, options, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    assert max(compare_with_timm(build_hardware(onednn=onednn), name, options)) < 1e-4


@pytest.mark.parametrize("compiled_batch_size", [None, pytest.param(8, marks=pytest.mark.slow)])
def test_optimized_vit_matches_timm_within_bf16_rounding(compiled_batch_size):
    hardware = build_hardware(bf16=True, compiled_batch_size=compiled_batch_size)

    logit_error, gradient_error = compare_with_timm(hardware)
    with torch.compiler.set_stance("fail_on_recompile"):
        small_batch_error, _ = compare_with_timm(hardware, batch_size=3)

    assert 1e-4 < logit_error < 0.03
    assert gradient_error < 0.06
    assert small_batch_error < 0.03


@requires_cuda
def test_optimized_vit_matches_timm_on_cuda():
    assert max(compare_with_timm(build_hardware("cuda"))) < 1e-3


def test_optimize_forward_returns_unknown_architecture_unchanged():
    model = timm.create_model("vit_relpos_small_patch16_224", **SMALL_OPTIONS)
    assert optimize_forward(model, build_hardware()) is model


@pytest.mark.parametrize(
    ("name", "image_count", "expected"),
    [
        ("vit_tiny_patch16_224", 3_000, False),
        ("vit_tiny_patch16_224", 100_000, True),
        ("resnet10t", 3_000, False),
        ("resnet10t", 100_000, False),
    ],
)
def test_should_compile_only_long_vit_training(name, image_count, expected):
    with torch.device("meta"):
        model = timm.create_model(name)
    assert should_compile(model, image_count, build_hardware()) is expected
