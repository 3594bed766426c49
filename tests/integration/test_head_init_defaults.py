"""The LDA head is off by default wherever it would bypass the strategy or the client mode."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, SUPPORT_DIRECTORY
from PIL import Image
from random_backbones import create_vit, save_checkpoint
from sklearn.datasets import load_digits

from fl_crypt.jobs.compose import compose_config

STRATEGY_NAMES = sorted(path.stem for path in (REPOSITORY_ROOT / "conf/strategy").glob("*.yaml"))
BYPASSED_STRATEGY_NAMES = {"median", "trimmed_mean", "krum", "dp_fedavg"}


def write_sites_with_one_mislabelled(root):
    """Write five sites with two digits. The last site is the largest, and swaps the labels."""
    digits = load_digits(n_class=2)
    site_indices = np.minimum(np.arange(len(digits.target)) // 36, 4)
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        is_test = index % 4 == 0
        is_mislabelled = site_indices[index] == 4 and not is_test
        split_directory = root / f"site{site_indices[index]}" / ("test" if is_test else "train")
        class_directory = split_directory / f"class{label ^ is_mislabelled}"
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * image).astype(np.uint8)).save(class_directory / f"{index}.png")


@pytest.mark.parametrize("strategy_name", STRATEGY_NAMES)
def test_head_start_default_follows_built_in_strategy(strategy_name):
    train = compose_config([f"strategy={strategy_name}"]).train

    expected = (False, 1e-3) if strategy_name in BYPASSED_STRATEGY_NAMES else (True, 5e-4)
    assert (train.head_start, train.lr) == expected


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("client=seda", True),
        ("client=blind", True),
        ("client=noisy", False),
        ("client._target_=plugins.LabelFlippingMode", False),
        ("client._target_=plugins:OptedInMode", True),
        ("client._target_=plugins.OverriddenOptedInMode", False),
        ("client._target_=plugins.AnsweringMode", True),
        ("client._target_=installed_only_on_the_server.Mode", False),
        ("strategy._target_=plugins.CustomStepStrategy", False),
        ("strategy._target_=plugins.OptedInStrategy", True),
        ("strategy._target_=plugins.OptedOutStrategy", False),
        ("strategy._target_=flwr.serverapp.strategy.Bulyan", False),
    ],
)
def test_head_start_default_follows_class(override, expected):
    config = compose_config([override, f"code_dirs=['{SUPPORT_DIRECTORY}']"])

    assert config.train.head_start is expected


def test_head_start_explicit_value_overrides_default():
    train = compose_config(["strategy=median", "client=noisy", "train.head_start=true"]).train

    assert (train.head_start, train.lr) == (True, 5e-4)


@pytest.mark.slow
def test_compose_config_imports_no_torch_for_built_in_classes():
    script = (
        "import sys\n"
        "from fl_crypt.jobs.compose import compose_config\n"
        "compose_config(['strategy=pooled', 'client=seda'])\n"
        "compose_config(['strategy=krum'])\n"
        "print('torch' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_custom_train_with_flipped_labels_is_not_bypassed(runner):
    overrides = save_checkpoint(create_vit(), runner.directory / "base")
    overrides += ["train.mode=head", "federation.rounds=1"]
    overrides += ["client._target_=plugins.LabelFlippingMode"]

    assert runner.run(*overrides)["final"]["plain_accuracy"] < 0.1
    assert runner.run(*overrides, "train.head_start=true")["final"]["plain_accuracy"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("strategy_name", ["median", "krum"])
def test_robust_strategy_tolerates_mislabelled_site(runner, strategy_name):
    write_sites_with_one_mislabelled(runner.directory / "sites")
    overrides = [
        *save_checkpoint(create_vit(), runner.directory / "base"),
        *("data=folder", f"data.path={runner.directory / 'sites'}", "partition=site"),
        *("data.train_size=null", "data.test_size=null", "federation.clients=5"),
        *("train.mode=head", "train.epochs=10", f"strategy={strategy_name}"),
    ]

    assert runner.run(*overrides)["final"]["plain_accuracy"] > 0.85
    assert runner.run(*overrides, "train.head_start=true")["final"]["plain_accuracy"] < 0.5
