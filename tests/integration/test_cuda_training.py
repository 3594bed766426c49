"""Runs on a real GPU."""

import pytest
import torch
from helpers import SEDA_OVERRIDES, load_saved_model, requires_cuda

pytestmark = requires_cuda


@pytest.mark.parametrize("train_mode", ["full", "lora", "head"])
def test_cuda_run_matches_cpu_run(runner, train_mode):
    overrides = [f"train.mode={train_mode}", "train.optimizer=sgd", "train.batch_size=7"]
    states = []

    for device in ("cpu", "cuda"):
        results = runner.run(f"device={device}", *overrides)
        assert results["final"]["max_logit_difference"] < 1e-4
        states.append(load_saved_model(runner.last_directory).state_dict())

    torch.testing.assert_close(*states, atol=5e-3, rtol=0)


def test_seda_encryption_is_exact_after_training_at_auto_precision(runner):
    results = runner.run(*SEDA_OVERRIDES, "device=cuda", "train.precision=auto")

    assert results["machines"][0].startswith("cuda")
    assert max(model["max_logit_difference"] for model in results["models"].values()) < 1e-3


@pytest.mark.parametrize(
    "train_overrides",
    [
        [],
        ["train.precision=bf16", "train.schedule=cosine", "train.optimizer=adamw", "train.lr=1e-3"],
        ["train.mode=lora", "train.loss=logit_adjusted"],
        ["train.augment=true", "train.loss=class_weighted"],
        ["+model.options.drop_path_rate=0.2"],
        ["train.patch_drop=0.5", "train.max_gradient_norm=1"],
        *([f"strategy={name}"] for name in ("scaffold", "fedprox", "fednova", "ditto")),
    ],
)
def test_cuda_graphs_match_eager_steps(runner, monkeypatch, train_overrides):
    overrides = ["device=cuda", "train.batch_size=5", "train.epochs=2", *train_overrides]
    replay_count = 0
    original_replay = torch.cuda.CUDAGraph.replay

    def replay_and_count(graph):
        nonlocal replay_count
        replay_count += 1
        original_replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay_and_count)

    assert runner.run(*overrides, "train.cuda_graphs=true")["faults"] == []
    graphed_state = load_saved_model(runner.last_directory).state_dict()
    graphed_replay_count = replay_count
    runner.run(*overrides)
    eager_state = load_saved_model(runner.last_directory).state_dict()

    assert replay_count == graphed_replay_count > 60
    torch.testing.assert_close(graphed_state, eager_state, atol=1e-5, rtol=0)


def test_workers_sharing_gpu_match_single_worker(runner):
    overrides = [
        "device=cuda",
        "train.precision=bf16",
        "federation.clients=3",
        "train.batch_size=3",
    ]
    expected = runner.run(*overrides, "runtime.workers=1")

    actual = runner.run(*overrides, "runtime.workers=3")

    assert actual["faults"] == []
    assert actual["model_sha256"] == expected["model_sha256"]
