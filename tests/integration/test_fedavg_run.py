"""The main job: FedAvg, then a key and an encrypted model for each client."""

import random
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import (
    TinyRunner,
    find_files_containing,
    list_secret_encodings,
    load_saved_model,
    open_client_model,
)
from tampering import run_with_tampering

from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.system.errors import InputError
from strategies.server.sampling import ClientSampler

CONVERGING_OVERRIDES = [
    "data.train_size=null",
    "data.test_size=null",
    "federation.rounds=4",
    "train.epochs=3",
    "train.lr=0.01",
]
MODEL_FILE = "private/model/model.safetensors"


def preprocess_images(split):
    return torch.from_numpy(split.read_images(slice(None))).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture(scope="module")
def finished_runner(tmp_path_factory):
    """A runner whose last run has finished. Tests must not change that run."""
    runner = TinyRunner(tmp_path_factory.mktemp("finished"))
    runner.run("+hooks.count._target_=plugins.CountingHook")
    return runner


@pytest.mark.parametrize("key_kind", ["orthogonal", "permutation"])
def test_run_trains_model_that_needs_its_key(runner, key_kind):
    results = runner.run(*CONVERGING_OVERRIDES, f"encryption={key_kind}")

    assert results == runner.read_results()
    assert results["format"] == 2
    assert results["status"] == "finished"
    assert [entry["round"] for entry in results["rounds"]] == [1, 2, 3, 4]
    assert results["final"]["encrypted_accuracy"] > 0.6
    assert results["final"]["no_key_accuracy"] < 0.35
    assert results["final"]["wrong_key_accuracy"] < 0.35

    model = load_saved_model(runner.last_directory)
    shards = load_shards(compose_config([*CONVERGING_OVERRIDES, "federation.clients=2"]))
    for client, shard in zip(results["clients"], shards, strict=True):
        predictions = model(preprocess_images(shard.test)).argmax(1).numpy()
        accuracy = np.mean(predictions == shard.test.labels)
        assert client["encrypted_accuracy"] == client["plain_accuracy"] == pytest.approx(accuracy)
        assert 0 < client["max_logit_difference"] < 1e-3


def test_round_matches_weighted_mean_of_local_sgd(runner):
    runner.run("encryption=none", "federation.rounds=1")
    initial_model = f"model.name=local-dir:{runner.last_directory}/private/model"
    client_models = [load_saved_model(runner.last_directory) for _ in range(2)]
    overrides = [
        "partition=dirichlet",
        "train.batch_size=96",
        "train.epochs=3",
        "federation.rounds=1",
    ]
    shards = load_shards(compose_config(runner.build_overrides(*overrides)))
    for model, shard in zip(client_models, shards, strict=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            logits = model(preprocess_images(shard.train))
            F.cross_entropy(logits, torch.tensor(shard.train.labels)).backward()
            optimizer.step()
    fraction = len(shards[0].train) / 96
    assert fraction != 0.5
    first, second = (model.state_dict() for model in client_models)
    expected = {name: fraction * first[name] + (1 - fraction) * second[name] for name in first}

    runner.run(*overrides, initial_model, "model.pretrained=true")

    torch.testing.assert_close(load_saved_model(runner.last_directory).state_dict(), expected)


def test_seed_determines_model_but_not_keys(runner):
    dropout_model = "+model.options={depth:1,embed_dim:24,patch_size:4,drop_rate:0.3}"
    first = runner.run(dropout_model)
    # The run must neither depend on the global generators nor advance them.
    torch.rand(5)
    np.random.rand(5)
    random.random()
    torch_state = torch.get_rng_state()

    second = runner.run(dropout_model)

    assert torch.equal(torch_state, torch.get_rng_state())
    assert first["model_sha256"] == second["model_sha256"]
    assert first["model_sha256"] != runner.run(dropout_model, "seed=1")["model_sha256"]
    assert len({client["key_id"] for client in first["clients"] + second["clients"]}) == 4


def test_model_is_independent_of_node_ids_and_reply_order(runner):
    class ReversedGrid(InProcessGrid):
        def get_node_ids(self):
            return super().get_node_ids()[::-1]

        def push_messages(self, messages):
            message_ids = super().push_messages(messages)
            reversed_ids = message_ids[::-1]
            self.replies = dict(zip(reversed_ids, super().pull_messages(reversed_ids), strict=True))
            return message_ids

        def pull_messages(self, message_ids):
            return [self.replies[message_id] for message_id in message_ids]

    overrides = ["federation.clients=5", "federation.fraction=0.6", "partition=dirichlet"]
    expected = runner.run(*overrides)

    actual = run_with_tampering(runner, *overrides, grid=ReversedGrid)

    assert actual["model_sha256"] == expected["model_sha256"]


def test_run_trains_sampled_clients_and_gives_keys_to_all(runner):
    overrides = ["federation.clients=15", "federation.fraction=0.2", "seed=1"]
    sampler = ClientSampler(compose_config(overrides))

    results = runner.run(*overrides)

    expected = [sampler.sample_clients("vit", round_number) for round_number in (1, 2)]
    assert [entry["clients"] for entry in results["rounds"]] == expected
    assert all(client["key_id"] for client in results["clients"])


def test_client_without_test_images_gets_key_but_no_weight(runner):
    results = runner.run("federation.clients=6", "data.test_size=3")

    empty_clients = [client for client in results["clients"] if not client["test_examples"]]
    assert empty_clients
    assert all(client["key_id"] for client in empty_clients)
    assert all(client["encrypted_accuracy"] is None for client in empty_clients)
    last_accuracy = results["rounds"][-1]["accuracy"]
    assert results["final"]["encrypted_accuracy"] == pytest.approx(last_accuracy)


def test_run_with_one_client_and_no_encryption(runner):
    results = runner.run("federation.clients=1", "encryption=none")

    assert results["final"]["plain_accuracy"] == pytest.approx(results["rounds"][-1]["accuracy"])
    assert results["final"]["encrypted_accuracy"] is None
    assert not (runner.last_directory / "sealed").exists()


def test_aggregation_keeps_integer_buffer_exact(runner):
    runner.run(
        *("model.name=test_resnet", "+model.options={}", "model.image_size=64", "encryption=none"),
        *("federation.clients=3", "federation.rounds=1", "data.train_size=168"),
    )

    tensors = safetensors.torch.load_file(runner.last_directory / MODEL_FILE)
    batch_count = tensors["bn1.num_batches_tracked"]
    assert batch_count.item() == 7
    assert not batch_count.is_floating_point()


def test_server_memory_is_independent_of_client_count(runner):
    def measure_peak_bytes(client_count):
        tracemalloc.start()
        try:
            runner.run(
                "+model.options={depth:2,embed_dim:192,patch_size:4}",
                f"federation.clients={client_count}",
                *("federation.rounds=1", "encryption=none", "strategy=scaffold"),
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(2)  # the first run also allocates imports and caches

    assert measure_peak_bytes(12) < 1.1 * measure_peak_bytes(2)


def test_custom_hook_reads_final_models_and_adds_results(finished_runner):
    model = load_saved_model(finished_runner.last_directory)

    expected = sum(parameter.numel() for parameter in model.parameters())
    assert finished_runner.read_results()["parameters"] == expected


def test_sealed_model_opens_only_for_its_client(finished_runner):
    run_directory = finished_runner.last_directory

    torch.testing.assert_close(*open_client_model(run_directory, finished_runner.keystore, 1))
    with pytest.raises(InputError, match="sealed to identity"):
        open_client_model(run_directory, finished_runner.keystore, 1, party="client-0")


def test_plaintext_weights_are_only_in_private_directory(finished_runner):
    run_directory = finished_runner.last_directory
    tensors = safetensors.torch.load_file(run_directory / MODEL_FILE)
    tensor_prefixes = [tensor.numpy().tobytes()[:32] for tensor in tensors.values()]

    paths = find_files_containing(run_directory, tensor_prefixes)

    assert {path.relative_to(run_directory).parts[0] for path in paths} == {"private"}
    assert (run_directory / "private").stat().st_mode & 0o077 == 0


def test_secrets_are_in_no_message_and_no_run_file(runner):
    payloads = []

    def record_payloads(client_id, request, reply):
        for content in (request.content, reply.content):
            for record in content.array_records.values():
                payloads.extend(array.data for array in record.values())
            for record in content.config_records.values():
                payloads.append(repr(dict(record)).encode())
        return reply

    run_with_tampering(runner, tamper=record_payloads)

    secrets = list_secret_encodings(runner.keystore)
    assert find_files_containing(runner.keystore, secrets)  # the search can find them
    assert not find_files_containing(runner.last_directory, secrets)
    assert not any(secret in payload for payload in payloads for secret in secrets)
