"""Each training option of the config takes effect in a run."""

import pytest
import torch
from helpers import TinyRunner
from reference_federation import LEARNING_RATE, STEP_COUNT, ReferenceFederation

from fl_crypt.system.errors import InputError

BASELINE_OVERRIDES = ["encryption=none", "federation.rounds=1"]


@pytest.fixture(scope="module")
def baseline_hash(tmp_path_factory):
    runner = TinyRunner(tmp_path_factory.mktemp("baseline"))
    return runner.run(*BASELINE_OVERRIDES)["model_sha256"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    runner = TinyRunner(tmp_path_factory.mktemp("reference"))
    return ReferenceFederation(runner, "federation.clients=1", "federation.rounds=1")


def test_fedprox_without_proximal_term_matches_fedavg(runner, baseline_hash):
    results = runner.run(*BASELINE_OVERRIDES, "strategy=fedprox", "strategy.proximal_mu=0.0")
    assert results["model_sha256"] == baseline_hash


@pytest.mark.parametrize("override", ["strategy=fedprox", "train.augment=true"])
def test_option_changes_trained_weights(runner, baseline_hash, override):
    assert runner.run(*BASELINE_OVERRIDES, override)["model_sha256"] != baseline_hash


def test_max_gradient_norm_clips_each_step(runner, reference):
    runner.run(*reference.overrides, "train.max_gradient_norm=0.1", "encryption=none")

    weights = reference.initial_weights
    for _ in range(STEP_COUNT):
        gradient = reference.compute_gradient(weights, 0)
        assert gradient.norm() > 0.1
        weights = weights - LEARNING_RATE * 0.1 * gradient / gradient.norm()
    reference.assert_saved(runner.last_directory, weights)


def test_head_lr_applies_to_head_only(runner, reference):
    runner.run(*reference.overrides, "train.head_lr=0.5", "encryption=none")

    learning_rates = torch.full_like(reference.initial_weights, LEARNING_RATE)
    learning_rates[reference.head_slice] = 0.5
    weights = reference.initial_weights
    for _ in range(STEP_COUNT):
        weights = weights - learning_rates * reference.compute_gradient(weights, 0)
    reference.assert_saved(runner.last_directory, weights)


def test_patch_drop_matches_timm_and_is_not_saved(runner):
    actual = runner.run("train.patch_drop=0.5")
    saved_config = (runner.last_directory / "private/model/config.json").read_text()
    expected = runner.run("+model.options.patch_drop_rate=0.5")
    without_dropout = runner.run("encryption=none")

    assert "patch_drop" not in saved_config
    assert actual["model_sha256"] == expected["model_sha256"] != without_dropout["model_sha256"]
    assert actual["rounds"][0]["loss"] == expected["rounds"][0]["loss"]


def test_patch_drop_rejects_model_without_patches(runner):
    resnet_overrides = ["model.name=resnet10t", "+model.options={}", "encryption=none"]
    with pytest.raises(InputError, match=r"train\.patch_drop.* needs a .*ViT, not a ResNet"):
        runner.run(*resnet_overrides, "train.patch_drop=0.5")


@pytest.mark.parametrize("is_secure", [False, True])
def test_interim_test_size_applies_to_all_rounds_but_last(runner, is_secure):
    overrides = ["federation.clients=3", f"federation.secure={is_secure}", "encryption=none"]
    expected = runner.run(*overrides)

    actual = runner.run(*overrides, "federation.interim_test_size=10")

    first_count, last_count = (entry["test_examples"] for entry in actual["rounds"])
    assert 10 <= first_count <= 10 + 3  # each of the three clients rounds up
    assert last_count == 40
    for field in ("model_sha256", "final", "final_metrics", "confusion"):
        assert actual[field] == expected[field]


def test_compile_falls_back_to_eager_mode_without_compiler(runner):
    overrides = runner.build_overrides("train.precision=bf16", "train.compile=true")
    environment = {
        "CXX": str(runner.directory / "no-compiler"),
        "FL_CRYPT_CACHE": str(runner.directory / "cache"),
    }

    exit_code, output = runner.run_command("run", *overrides, **environment)

    assert exit_code == 0, output
    assert output.count("Running uncompiled") == 1
    assert runner.read_results()["final"]["max_logit_difference"] < 1e-4  # compared in fp32
