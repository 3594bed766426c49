import json
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import timm
import torch
from timm.layers import resample_abs_pos_embed

from fl_crypt.config.schema import ModelConfig
from fl_crypt.models.factory import create_model, get_input_size, keeps_pretrained_head, save_model
from fl_crypt.system.errors import InputError

VIT = "vit_tiny_patch16_224"
DISTILLED_DEIT = "deit_tiny_distilled_patch16_224"
SMALL_OPTIONS = {"depth": 1, "embed_dim": 24, "patch_size": 8, "img_size": 32}
CLASS_NAMES = ["ant", "bee", "cat"]


def write_checkpoint(directory, name=DISTILLED_DEIT, **config_changes):
    """Save a small model for `CLASS_NAMES`, with changes to its config.json, and return it."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=len(CLASS_NAMES), **SMALL_OPTIONS).eval()
    save_model(model, CLASS_NAMES, directory)
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_changes))
    return model


def build_local_config(directory, **changes):
    return replace(ModelConfig(f"local-dir:{directory}", True, None, {}), **changes)


def test_create_model_resizes_local_checkpoint(tmp_path):
    saved_model = write_checkpoint(tmp_path, VIT)
    config = build_local_config(tmp_path, image_size=64)

    for load_weights in (False, True):
        model = create_model(config, CLASS_NAMES, load_weights=load_weights)
        assert get_input_size(model) == (64, 64)
        assert model.pos_embed.shape == (1, 65, 24)
    expected = resample_abs_pos_embed(saved_model.pos_embed, (8, 8))
    torch.testing.assert_close(model.pos_embed, expected)


def test_create_model_rejects_conflicting_image_sizes():
    config = ModelConfig(VIT, False, 64, SMALL_OPTIONS)
    with pytest.raises(InputError, match=r"built for \(32, 32\) pixels, not model.image_size=64"):
        create_model(config, 3, load_weights=False)


@pytest.mark.parametrize("label_names", [CLASS_NAMES, {"0": "ant", "1": "bee", "2": "cat"}])
@pytest.mark.parametrize("classes", [CLASS_NAMES, ["cat", "ant", "bee"], ["cat", "bee"]])
def test_create_model_matches_head_rows_by_class_name(tmp_path, classes, label_names):
    saved_model = write_checkpoint(tmp_path, label_names=label_names)
    config = build_local_config(tmp_path)
    images = torch.rand(2, 3, 32, 32)
    rows = [CLASS_NAMES.index(name) for name in classes]

    model = create_model(config, classes, load_weights=True).eval()

    torch.testing.assert_close(model(images), saved_model(images)[:, rows])
    assert keeps_pretrained_head(config, classes)
    assert not keeps_pretrained_head(replace(config, pretrained=False), classes)


@pytest.mark.parametrize(
    ("label_names", "classes", "is_head_kept"),
    [
        (CLASS_NAMES, ["ant", "bee", "dog"], False),
        (CLASS_NAMES, [*CLASS_NAMES, "dog"], False),
        (None, CLASS_NAMES, False),
        (None, ["0", "1"], False),
        (None, ["0", "1", "2"], True),
    ],
)
def test_create_model_zeroes_head_for_unmatched_classes(
    tmp_path, label_names, classes, is_head_kept
):
    write_checkpoint(tmp_path, label_names=label_names)
    config = build_local_config(tmp_path)

    model = create_model(config, classes, load_weights=True).eval()

    assert keeps_pretrained_head(config, classes) == is_head_kept
    assert model(torch.rand(2, 3, 32, 32)).any() == is_head_kept


def test_keeps_pretrained_head_matches_imagenet_wordnet_ids():
    config = ModelConfig(VIT, True, None, {})

    assert keeps_pretrained_head(config, ["n01440764", "n02102040"])
    assert not keeps_pretrained_head(config, list("0123456789"))


def test_create_model_consumes_no_random_numbers_to_match_head(tmp_path):
    write_checkpoint(tmp_path)
    rng_states = []

    for classes in (["cat", "bee"], 2):
        torch.manual_seed(1)
        create_model(build_local_config(tmp_path), classes, load_weights=True)
        rng_states.append(torch.get_rng_state())

    assert torch.equal(*rng_states)


def test_create_model_accepts_hub_name_with_revision(tmp_path, monkeypatch):
    saved_model = write_checkpoint(tmp_path / "saved")
    revision = "a" * 40
    shutil.copytree(tmp_path / "saved", tmp_path / f"models--lab--vit/snapshots/{revision}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    config = ModelConfig(f"hf-hub:lab/vit@{revision}", True, 32, {})

    model = create_model(config, CLASS_NAMES, load_weights=True)

    torch.testing.assert_close(model.state_dict(), saved_model.state_dict())


def test_create_model_rejects_corrupt_checkpoint(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"truncated")

    with pytest.raises(InputError, match="cannot build"):
        create_model(build_local_config(tmp_path), CLASS_NAMES, load_weights=True)


@pytest.mark.parametrize("name", [VIT, DISTILLED_DEIT])
def test_cropped_positions_treat_smaller_image_as_centre_crop(tmp_path, name):
    saved_model = write_checkpoint(tmp_path, name)
    prefix_count = saved_model.num_prefix_tokens
    centre_patches = (5, 6, 9, 10)  # of the 4x4 grid
    token_indices = [*range(prefix_count), *(prefix_count + patch for patch in centre_patches)]
    saved_model.patch_drop.register_forward_hook(
        lambda module, inputs, tokens: tokens[:, token_indices]
    )
    config = build_local_config(tmp_path, image_size=16, positions="crop")
    images = torch.rand(2, 3, 32, 32)

    model = create_model(config, CLASS_NAMES, load_weights=True).eval()

    torch.testing.assert_close(model(images[..., 8:24, 8:24]), saved_model(images))


@pytest.mark.parametrize("name", [VIT, DISTILLED_DEIT])
def test_cropped_positions_are_resampled_for_larger_image(tmp_path, name):
    saved_model = write_checkpoint(tmp_path, name)
    config = build_local_config(tmp_path, image_size=64, positions="crop")

    model = create_model(config, 3, load_weights=True)

    expected = resample_abs_pos_embed(
        saved_model.pos_embed, (8, 8), num_prefix_tokens=saved_model.num_prefix_tokens
    )
    torch.testing.assert_close(model.pos_embed, expected)
