"""The defaults of the optimiser, the learning rates and the position embedding."""

import pytest

from fl_crypt.jobs.compose import compose_config

DINOV2_OVERRIDE = "model.name=vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ("sgd", 5e-4)),
        (["data=cifar10"], ("sgd", 3e-4)),
        (["privacy=dp_sgd"], ("adamw", 1e-2)),
        (["train.head_start=false"], ("sgd", 1e-3)),
        (["model.pretrained=false"], ("sgd", 1e-3)),
        (["train.optimizer=adamw"], ("adamw", 5e-5)),
        (["train.mode=lora"], ("adamw", 1e-3)),
        (["train.mode=head", "train.optimizer=sgd", "train.lr=0.1"], ("sgd", 0.1)),
    ],
)
def test_default_optimizer_and_learning_rate_follow_other_settings(overrides, expected):
    train = compose_config(overrides).train
    assert (train.optimizer, train.lr) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ("adamw", 3e-6, 5e-4)),
        (["strategy=median"], ("adamw", 3e-6, 1e-3)),
        (["train.mode=lora"], ("adamw", 1e-4, 1e-3)),
        (["train.mode=head"], ("adamw", 5e-4, None)),
        (["privacy=dp_sgd", "train.mode=full"], ("adamw", 3e-6, 1e-2)),
        (["train.head_lr=0.1"], ("adamw", 3e-6, 0.1)),
        (["train.optimizer=sgd"], ("sgd", 1e-6, 5e-4)),
        (["train.lr=0.1"], ("sgd", 0.1, None)),
        (["model.pretrained=false"], ("sgd", 1e-3, None)),
    ],
)
def test_default_learning_rates_are_conservative_for_untuned_backbone(overrides, expected):
    train = compose_config([DINOV2_OVERRIDE, *overrides]).train
    assert (train.optimizer, train.lr, train.head_lr) == expected


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model=vit_base", "crop"),
        ("model.name=vit_tiny_patch16_224", "crop"),
        ("model.name=vit_small_patch16_224.dino", "resample"),
        (DINOV2_OVERRIDE, "resample"),
    ],
)
def test_default_positions_are_cropped_only_for_tuned_checkpoints(override, expected):
    assert compose_config(["data=cifar10", override]).model.positions == expected
