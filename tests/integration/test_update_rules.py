"""Each strategy against a reference implementation of the update rule in its paper."""

import math

import numpy as np
import pytest
import torch
from helpers import load_checkpoint_weights
from reference_federation import LEARNING_RATE, STEP_COUNT, ReferenceFederation
from sklearn.utils.class_weight import compute_sample_weight
from tampering import is_train_request, read_model_update, run_with_tampering

import fl_crypt
from fl_crypt.jobs.compose import compose_config
from fl_crypt.keys.keystore import Keystore
from fl_crypt.keys.sealed_model import open_model
from fl_crypt.keys.sealing import SealedFile
from fl_crypt.methods.factory import load_strategy
from fl_crypt.protocol.arrays import Weights
from fl_crypt.system.errors import InputError

# As in ReferenceFederation.
CLIENT_IDS = range(4)
ROUND_COUNT = 3

HALF_SAMPLED = "federation.fraction=0.5"


def assert_sealed_models(runner, reference, expected_weights):
    """Assert that each client's sealed model has its expected weights, under its own key."""
    sealed_directory = runner.last_directory / "sealed"
    client_results = runner.read_results()["clients"]
    for client_id, weights in enumerate(expected_weights):
        keystore = Keystore(runner.keystore, f"client-{client_id}")
        client_path = sealed_directory / f"client-{client_id}.sealed"
        client_file = SealedFile(client_path.read_bytes(), "model")
        shared_file = SealedFile((sealed_directory / "body.sealed").read_bytes(), "body")
        actual, _ = open_model(client_file, shared_file, keystore.identity)
        model = reference.build_model(weights)
        encrypted = fl_crypt.encrypt_model(model, keystore.load_key(client_file.header.key_id))
        expected = {f"vit.{name}": tensor for name, tensor in encrypted.state_dict().items()}
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)

        test_split = reference.shards[client_id].test
        predictions = reference.compute_logits(model, test_split).argmax(1).numpy()
        accuracy = np.mean(predictions == test_split.labels)
        assert client_results[client_id]["encrypted_accuracy"] == pytest.approx(accuracy)


def assert_personalized_models(runner, reference, expected_weights):
    """Assert the clients' sealed models, before and after a key rotation."""
    assert_sealed_models(runner, reference, expected_weights)
    fl_crypt.rotate(runner.last_directory)
    assert_sealed_models(runner, reference, expected_weights)
    assert runner.read_results()["personal"]


def run_fedavg_round(reference, weights, client_ids=CLIENT_IDS, **options):
    trained = {
        client_id: reference.run_sgd(weights, client_id, **options) for client_id in client_ids
    }
    return reference.compute_weighted_mean(trained)


def test_scaffold_matches_algorithm_1_with_option_ii(runner):
    reference = ReferenceFederation(
        runner, "strategy=scaffold", "strategy.server_learning_rate=0.8", HALF_SAMPLED
    )

    results = runner.run(*reference.overrides)

    weights = reference.initial_weights
    server_variate = 0
    client_variates = [0] * len(CLIENT_IDS)
    for entry in results["rounds"]:
        updates = []
        variate_changes = []
        for client_id in entry["clients"]:
            correction = server_variate - client_variates[client_id]
            trained = reference.run_sgd(weights, client_id, lambda _, term=correction: term)
            new_variate = (weights - trained) / (STEP_COUNT * LEARNING_RATE) - correction
            updates.append(trained - weights)
            variate_changes.append(new_variate - client_variates[client_id])
            client_variates[client_id] = new_variate
        weights = weights + 0.8 * sum(updates) / len(updates)
        server_variate = server_variate + sum(variate_changes) / len(CLIENT_IDS)
    reference.assert_saved(runner.last_directory, weights)


def test_fedper_averages_backbone_and_keeps_client_heads(runner):
    reference = ReferenceFederation(runner, "strategy=fedper", "partition=linear", HALF_SAMPLED)

    results = runner.run(*reference.overrides)

    head_slice = reference.head_slice
    initial_head = reference.initial_weights[head_slice]
    backbone = reference.initial_weights[: head_slice.start]
    heads = [initial_head] * len(CLIENT_IDS)
    for entry in results["rounds"]:
        trained = {}
        for client_id in entry["clients"]:
            trained[client_id] = reference.run_sgd(
                torch.cat([backbone, heads[client_id]]), client_id
            )
            heads[client_id] = trained[client_id][head_slice]
        backbone = reference.compute_weighted_mean(trained)[: head_slice.start]
    reference.assert_saved(runner.last_directory, torch.cat([backbone, initial_head]))
    assert_personalized_models(runner, reference, [torch.cat([backbone, head]) for head in heads])


def test_ditto_matches_algorithm_2(runner):
    reference = ReferenceFederation(
        runner, "strategy=ditto", "strategy.pull=2", "partition=linear", HALF_SAMPLED
    )

    results = runner.run(*reference.overrides)

    weights = reference.initial_weights
    personalized = {}
    for entry in results["rounds"]:
        for client_id in entry["clients"]:
            personalized[client_id] = reference.run_sgd(
                personalized.get(client_id, weights),
                client_id,
                lambda local_weights, global_weights=weights: 2 * (local_weights - global_weights),
            )
        weights = run_fedavg_round(reference, weights, entry["clients"])
    reference.assert_saved(runner.last_directory, weights)
    expected = [personalized.get(client_id, weights) for client_id in CLIENT_IDS]
    assert_personalized_models(runner, reference, expected)


def test_local_trains_each_client_independently(runner):
    reference = ReferenceFederation(runner, "strategy=local", "partition=linear")

    results = runner.run(*reference.overrides)

    expected = [reference.initial_weights] * len(CLIENT_IDS)
    for _ in range(ROUND_COUNT):
        expected = [reference.run_sgd(expected[client_id], client_id) for client_id in CLIENT_IDS]
    assert_personalized_models(runner, reference, expected)
    assert [entry["bytes_from_clients"] for entry in results["rounds"]] == [0] * ROUND_COUNT


def test_finetuned_trains_client_copies_in_last_round(runner):
    reference = ReferenceFederation(runner, "strategy=finetuned", "partition=linear")

    runner.run(*reference.overrides)

    weights = reference.initial_weights
    for _ in range(ROUND_COUNT - 1):
        weights = run_fedavg_round(reference, weights)
    expected = [reference.run_sgd(weights, client_id) for client_id in CLIENT_IDS]
    assert_personalized_models(runner, reference, expected)


def test_pooled_matches_centralized_sgd_and_evaluates_each_client(runner):
    reference = ReferenceFederation(
        runner, "strategy=pooled", "partition=pathological", "partition.num_classes_per_partition=1"
    )

    results = runner.run(*reference.overrides)

    weights = reference.initial_weights
    for _ in range(ROUND_COUNT * STEP_COUNT):
        gradients = {
            client_id: reference.compute_gradient(weights, client_id) for client_id in CLIENT_IDS
        }
        weights = weights - LEARNING_RATE * reference.compute_weighted_mean(gradients)
    reference.assert_saved(runner.last_directory, weights)
    assert all(client["encrypted_accuracy"] is not None for client in results["clients"])


def test_pooled_rejects_remote_runtime():
    with pytest.raises(InputError, match="one machine"):
        load_strategy(
            compose_config(["strategy=pooled", "runtime=remote", "runtime.address=host:1"])
        )


@pytest.mark.parametrize("mode", ["client=noisy", "client._target_=plugins.LabelFlippingMode"])
def test_pooled_rejects_mode_that_may_depend_on_client_id(runner, mode):
    with pytest.raises(InputError, match=r"ignore client\.ids"):
        compose_config(runner.build_overrides("strategy=pooled", mode))


def test_pooled_accepts_mode_that_supports_pooling(runner):
    overrides = ["strategy=pooled", "encryption=none", "federation.rounds=1"]
    expected = runner.run(*overrides)

    actual = runner.run(*overrides, "client._target_=plugins.OptedInMode")

    assert actual["model_sha256"] == expected["model_sha256"]


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_fednova_normalizes_each_update_by_its_steps(runner, momentum):
    overrides = ["partition=square", "federation.clients=3", "federation.rounds=1"]
    overrides += ["encryption=none", f"train.momentum={momentum}"]
    global_parameters = []
    updates = []

    def record_update(client_id, request, reply):
        if is_train_request(request):
            global_parameters.append(Weights.find_in(request.content, "vit").parameters)
            updates.append(read_model_update(reply))
        return reply

    def count_effective_steps(step_count):
        """A gradient that j more steps follow has the coefficient 1 + rho + ... + rho^j."""
        return sum(momentum**power for later in range(step_count) for power in range(later + 1))

    run_with_tampering(runner, *overrides, tamper=record_update)
    fractions = np.array([update["examples"] for update in updates]) / 96
    step_counts = [math.ceil(update["examples"] / 8) for update in updates]
    assert len(set(step_counts)) == 3
    effective_steps = np.array([count_effective_steps(count) for count in step_counts])
    normalized_updates = [
        update["update"] / update["examples"] / steps
        for update, steps in zip(updates, effective_steps, strict=True)
    ]
    expected = global_parameters[0] + (fractions @ effective_steps) * (
        fractions @ normalized_updates
    )

    runner.run(*overrides, "strategy=fednova")

    actual = load_checkpoint_weights(runner.last_directory).parameters
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def compute_cross_entropies(logits, labels):
    return logits.logsumexp(1) - logits[range(len(labels)), labels]


def compute_fedlc_loss(logits, labels):
    offsets = 0.5 * torch.bincount(labels, minlength=10).clamp(min=1e-12) ** -0.25
    return compute_cross_entropies(logits - offsets, labels).mean()


def compute_class_weighted_loss(logits, labels):
    sample_weights = torch.tensor(compute_sample_weight("balanced", labels))
    return (sample_weights * compute_cross_entropies(logits, labels)).mean()


@pytest.mark.parametrize(
    ("loss_name", "reference_loss"),
    [("logit_adjusted", compute_fedlc_loss), ("class_weighted", compute_class_weighted_loss)],
)
def test_class_imbalance_loss_matches_reference(runner, loss_name, reference_loss):
    overrides = [f"train.loss={loss_name}", "train.logit_tau=0.5", "partition=dirichlet"]
    reference = ReferenceFederation(runner, *overrides, "encryption=none", "federation.rounds=1")

    runner.run(*reference.overrides)

    expected = run_fedavg_round(reference, reference.initial_weights, loss=reference_loss)
    reference.assert_saved(runner.last_directory, expected)
