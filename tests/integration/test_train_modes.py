"""Runs with `train.mode=lora` and `train.mode=head`."""

import copy
import shutil

import pytest
import torch
from helpers import SEDA_OVERRIDES, build_tiny_overrides, load_saved_model, open_client_model

import fl_crypt
from clients.plain import PlainClient
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.adapters import merge_adapters
from fl_crypt.models.optimized_vit import OptimizedViT
from fl_crypt.modes import build_models, load_mode
from fl_crypt.protocol.messages import Task
from fl_crypt.system.errors import InputError
from fl_crypt.training import feature_cache

TRAIN_SIZE = 96
TEST_SIZE = 40
HEAD_NAMES = ("head.weight", "head.bias")
HEAD_PARAMETER_COUNT = 10 * (24 + 1)
LORA_PARAMETER_COUNT = 2 * 8 * (72 + 24)  # blocks * rank * outputs of qkv and proj
MAX_MESSAGE_OVERHEAD_BYTES = 256


@pytest.mark.parametrize(
    ("mode", "trained_suffixes", "parameter_count"),
    [
        ("head", HEAD_NAMES, HEAD_PARAMETER_COUNT),
        (
            "lora",
            (*HEAD_NAMES, "qkv.weight", "attn.proj.weight"),
            HEAD_PARAMETER_COUNT + LORA_PARAMETER_COUNT,
        ),
    ],
)
def test_run_changes_and_transmits_only_trainable_weights(
    runner, mode, trained_suffixes, parameter_count
):
    overrides = [f"train.mode={mode}", "train.lora_rank=8"]

    results = runner.run(*overrides)

    config = compose_config(build_tiny_overrides())
    task = Task(classes=results["classes"], image_shape=results["image_shape"])
    initial_state = build_models(load_mode(config), config, task, initial=True)["vit"].state_dict()
    for name, tensor in load_saved_model(runner.last_directory).state_dict().items():
        is_changed = not torch.equal(tensor, initial_state[name])
        assert is_changed == name.endswith(trained_suffixes), name
    for field in ("bytes_to_clients", "bytes_from_clients"):
        bytes_per_client = results["rounds"][0][field] / 2
        assert 0 < bytes_per_client - 4 * parameter_count <= MAX_MESSAGE_OVERHEAD_BYTES
    assert results["final"]["encrypted_accuracy"] == results["rounds"][-1]["accuracy"]

    # Key rotation and resuming must rebuild the frozen weights, which the run does not store.
    fl_crypt.rotate(runner.last_directory)
    torch.testing.assert_close(*open_client_model(runner.last_directory, runner.keystore, 0))
    resumed_results = fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])
    uninterrupted_results = runner.run(*overrides, "federation.rounds=3")
    assert resumed_results["model_sha256"] == uninterrupted_results["model_sha256"]


@pytest.mark.parametrize("is_exact", [True, False])
def test_lora_round_is_weighted_mean_of_merged_models_only_if_exact(runner, monkeypatch, is_exact):
    client_updates = []
    original_train = PlainClient.train

    def train_and_record(self, local_round):
        loss = original_train(self, local_round)
        model = copy.deepcopy(local_round.models["vit"])
        merge_adapters(model)
        client_updates.append((len(local_round.data), model.state_dict()))
        return loss

    monkeypatch.setattr(PlainClient, "train", train_and_record)
    lora_overrides = ["train.mode=lora", "train.lora_alpha=16", f"train.lora_exact={is_exact}"]
    runner.run(*lora_overrides, "partition=square", "federation.clients=3", "encryption=none")

    last_updates = client_updates[-3:]
    assert len({size for size, _ in last_updates}) == 3
    differences = []
    for name, tensor in load_saved_model(runner.last_directory).state_dict().items():
        weighted_mean = sum(size / TRAIN_SIZE * state[name] for size, state in last_updates)
        differences.append((tensor - weighted_mean).abs().max())
    if is_exact:
        assert max(differences) < 1e-6
    else:
        assert max(differences) > 1e-3


def test_seda_encrypts_models_built_on_lora(runner):
    results = runner.run(*SEDA_OVERRIDES, "train.mode=lora")

    expected = {entry["stage"]: entry["accuracy"] for entry in results["rounds"]}
    actual = {name: model["encrypted_accuracy"] for name, model in results["models"].items()}
    assert actual == expected


def test_resume_rejects_changed_frozen_weights(runner):
    checkpoints = []
    for seed in (0, 1):
        runner.run(f"seed={seed}", "encryption=none", "federation.rounds=1")
        checkpoints.append(runner.last_directory / "private/model")
    runner.run("train.mode=head", f"model.name=local-dir:{checkpoints[0]}", "model.pretrained=true")

    shutil.copytree(checkpoints[1], checkpoints[0], dirs_exist_ok=True)

    with pytest.raises(InputError, match="no longer has the weights"):
        fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])


@pytest.mark.parametrize("model_name", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_feature_cache_trains_same_head_with_one_forward_pass_per_image(
    runner, monkeypatch, model_name
):
    overrides = [
        f"model.name={model_name}",
        "train.mode=head",
        "encryption=none",
        "federation.rounds=3",
        "seed=77",  # no other test has cached this model's features
    ]
    batch_sizes = []

    def record_batch_size(module, inputs):
        if isinstance(module, OptimizedViT):
            batch_sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_batch_size):
        runner.run(*overrides)
    cached_state = load_saved_model(runner.last_directory).state_dict()
    monkeypatch.setattr(feature_cache, "has_deterministic_features", lambda model: False)
    runner.run(*overrides)
    uncached_state = load_saved_model(runner.last_directory).state_dict()

    assert sum(batch_sizes) == TRAIN_SIZE + TEST_SIZE
    torch.testing.assert_close(cached_state, uncached_state, atol=1e-4, rtol=0)
