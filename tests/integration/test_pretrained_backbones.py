"""Runs on backbones that the default settings were not tuned for."""

import pytest
import timm
import torch
from helpers import load_saved_model
from random_backbones import create_vit, save_checkpoint

from fl_crypt.system.errors import InputError

RANDOM_RESNET_OVERRIDES = [
    "model.name=test_resnet",
    "+model.options={}",
    "encryption=none",
    "federation.rounds=1",
    "data.test_size=8",
]


@torch.no_grad()
def create_vit_with_large_gradients():
    """Scale the residual stream down. LayerNorm undoes that, so only the gradients grow."""
    model = create_vit()
    block = model.blocks[0]
    for module in (model.patch_embed, block.attn.proj, block.mlp.fc2):
        for parameter in module.parameters():
            parameter *= 0.005
    model.cls_token *= 0.005
    model.pos_embed *= 0.005
    return model


@pytest.mark.slow
def test_default_settings_keep_accuracy_of_backbone_with_large_gradients(runner):
    base_overrides = save_checkpoint(create_vit_with_large_gradients(), runner.directory / "base")

    def measure_accuracy(*overrides):
        results = runner.run(*base_overrides, "federation.rounds=1", *overrides)
        return results["final"]["plain_accuracy"]

    round_0_accuracy = measure_accuracy("train.mode=head", "train.lr=1e-12")

    assert measure_accuracy() > round_0_accuracy - 0.05
    assert measure_accuracy("train.lr=5e-4") < round_0_accuracy - 0.2


def test_pretrained_batch_norm_keeps_running_statistics(runner):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3)
    overrides = save_checkpoint(model, runner.directory / "base")

    runner.run(*overrides, "data.train_size=32", "data.test_size=8", "federation.rounds=1")

    trained_model = load_saved_model(runner.last_directory)
    torch.testing.assert_close(dict(trained_model.named_buffers()), dict(model.named_buffers()))
    assert not torch.equal(trained_model.bn1.bias, model.bn1.bias)


@pytest.mark.parametrize(
    "overrides",
    [["data.train_size=17"], ["data.train_size=3"], ["data.train_size=4", "train.batch_size=1"]],
    ids=["last_batch", "shard", "batch_size"],
)
def test_batch_norm_trains_with_single_image(runner, overrides):
    results = runner.run(*RANDOM_RESNET_OVERRIDES, *overrides)
    assert results["rounds"][0]["clients"] == [0, 1]


def test_run_rejects_single_channel_model(runner):
    with pytest.raises(InputError, match=r"always read as RGB.*model\.options\.in_chans"):
        runner.run("+model.options.in_chans=1")
