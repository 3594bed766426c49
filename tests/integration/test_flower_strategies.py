"""Flower's strategies, run through the adapter: server optimisers and robust aggregation."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower_strategies
from helpers import SEDA_OVERRIDES, load_checkpoint_weights, load_saved_model
from scipy.spatial.distance import cdist
from tampering import is_train_request, read_model_update, replace_model_update, run_with_tampering

from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.flat import Layout, flatten_state, load_flat_state
from fl_crypt.protocol.arrays import Weights
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.system.errors import InputError
from strategies.aggregation.krum import Krum

ROBUST_STRATEGY_NAMES = ["median", "trimmed_mean", "krum"]
FLOWER_CLASSES = {
    "fedprox": flower_strategies.FedProx,
    "fedavgm": flower_strategies.FedAvgM,
    "fedadam": flower_strategies.FedAdam,
    "fedyogi": flower_strategies.FedYogi,
}


def run_flower_round(strategy, round_number, global_parameters, client_parameters, example_counts):
    """Return the parameters that a Flower strategy aggregates from one reply for each client."""

    def to_record(parameters):
        return ArrayRecord({"parameters": Array(parameters)})

    grid = InProcessGrid(None, len(client_parameters))
    requests = strategy.configure_train(
        round_number, to_record(global_parameters), ConfigRecord(), grid
    )
    replies = []
    for request, parameters, count in zip(requests, client_parameters, example_counts, strict=True):
        content = {
            "arrays": to_record(parameters),
            "metrics": MetricRecord({"num-examples": count}),
        }
        replies.append(Message(RecordDict(content), reply_to=request))
    arrays, _ = strategy.aggregate_train(round_number, replies)
    return arrays["parameters"].numpy().astype(np.float32)


def run_student_round(runner, strategy_name, client_0_offset=0):
    """Train a student for one round, and return the clients' buffers and the aggregated ones."""
    client_buffers = []

    def offset_buffers(client_id, request, reply):
        if is_train_request(request) and Weights.find_in(request.content, "student"):
            buffers = read_model_update(reply)["buffers"] + client_0_offset * (client_id == 0)
            client_buffers.append(buffers)
            replace_model_update(reply, buffers=buffers)
        return reply

    overrides = [item for item in SEDA_OVERRIDES if "ensemble" not in item and "hooks" not in item]
    overrides += ["client.ensemble=null", "client.student.teacher=vit", "client.student.rounds=1"]
    overrides += ["federation.clients=3", "encryption=none", "~hooks.robustness"]
    run_with_tampering(runner, *overrides, f"strategy={strategy_name}", tamper=offset_buffers)
    weights = load_checkpoint_weights(runner.last_directory, "student")
    assert weights.parameters.dtype == np.float32
    assert len(client_buffers) == 3
    return client_buffers, weights.buffers


@pytest.mark.parametrize("strategy_name", FLOWER_CLASSES)
def test_step_on_sum_matches_flower_on_individual_replies(runner, strategy_name):
    global_parameters = []  # at the start of each round, and at the end of the run
    updates_by_round = []

    def record_update(client_id, request, reply):
        if is_train_request(request):
            if client_id == 0:
                global_parameters.append(Weights.find_in(request.content, "vit").parameters)
                updates_by_round.append([])
            updates_by_round[-1].append(read_model_update(reply))
        return reply

    overrides = [f"strategy={strategy_name}", "federation.rounds=3", "partition=square"]
    run_with_tampering(runner, *overrides, "encryption=none", tamper=record_update)
    global_parameters.append(load_checkpoint_weights(runner.last_directory).parameters)

    strategy_config = compose_config(overrides).strategy
    options = {key: value for key, value in strategy_config.items() if not key.startswith("_")}
    flower_strategy = FLOWER_CLASSES[strategy_name](**options)
    assert len(updates_by_round) == 3
    for round_number, updates in enumerate(updates_by_round, start=1):
        initial = global_parameters[round_number - 1]
        trained = [initial + update["update"] / update["examples"] for update in updates]
        counts = [update["examples"] for update in updates]
        expected = run_flower_round(flower_strategy, round_number, initial, trained, counts)
        np.testing.assert_allclose(global_parameters[round_number], expected, atol=1e-5)


def test_adapter_applies_proximal_term_of_flower_fedprox(runner):
    overrides = ["strategy=fedprox", "strategy.proximal_mu=5.0", "encryption=none"]
    runner.run(*overrides)
    expected = load_checkpoint_weights(runner.last_directory).parameters

    runner.run(*overrides, "strategy._target_=flwr.serverapp.strategy.FedProx")

    actual = load_checkpoint_weights(runner.last_directory).parameters
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_adapter_rejects_strategy_that_waits_for_more_nodes(runner):
    with pytest.raises(InputError, match="waits for more than the 2 clients"):
        runner.run("strategy=fedadam", "+strategy.min_available_nodes=3")


def test_adapter_rejects_unknown_buffer_aggregation(runner):
    with pytest.raises(InputError, match="mean or median, not 'max'"):
        runner.run("strategy=median", "strategy._buffers_=max")


@pytest.mark.parametrize(("seed", "client_count"), [(0, 7), (1, 7), (2, 11)])
def test_krum_matches_paper_for_updates_much_smaller_than_weights(seed, client_count):
    reply_count = 7
    byzantine_count = 2
    rng = np.random.default_rng(seed)
    global_parameters = rng.normal(size=100_000).astype(np.float32)
    updates = rng.normal(size=(reply_count, 100_000)) * rng.uniform(1e-5, 3e-5, (reply_count, 1))
    updates = updates.astype(np.float32)
    sorted_distances = np.sort(cdist(updates, updates, "sqeuclidean"))[:, 1:]
    scores = sorted_distances[:, : reply_count - byzantine_count - 2].sum(axis=1)
    krum = Krum(compose_config([f"federation.clients={client_count}"]), None)

    actual = run_flower_round(
        krum, 1, global_parameters, global_parameters + updates, [1] * reply_count
    )

    np.testing.assert_allclose(actual, global_parameters + updates[scores.argmin()], atol=1e-6)


def test_krum_rejects_too_few_clients(runner):
    with pytest.raises(InputError, match="num_malicious_nodes=1 needs 5 clients in a round, not 4"):
        runner.run("strategy=krum", "strategy.num_malicious_nodes=1", "federation.clients=4")


@pytest.mark.parametrize("strategy_name", ["fedavg", *ROBUST_STRATEGY_NAMES])
def test_only_robust_strategies_tolerate_noisy_client(runner, strategy_name):
    runner.run(
        f"strategy={strategy_name}", "federation.clients=5", "client=noisy", "client.scale=100"
    )

    parameters = load_saved_model(runner.last_directory).parameters()
    max_magnitude = max(parameter.abs().max() for parameter in parameters)
    assert (max_magnitude < 2) == (strategy_name in ROBUST_STRATEGY_NAMES)


def test_server_optimizer_averages_buffers(runner):
    client_buffers, actual = run_student_round(runner, "fedadam")

    np.testing.assert_allclose(actual, np.sum(client_buffers, axis=0) / 96)


def test_median_tolerates_poisoned_buffers(runner):
    client_buffers, actual = run_student_round(runner, "median", client_0_offset=1e6)

    assert np.abs(actual).max() < 2 * np.abs(client_buffers[1:]).max()


def test_median_variance_tolerates_one_byzantine_client():
    batch_norm = torch.nn.BatchNorm1d(1)

    def create_buffers(mean, variance):
        batch_norm.running_mean.fill_(mean)
        batch_norm.running_var.fill_(variance)
        return flatten_state(batch_norm)[1]

    byzantine_buffers = create_buffers(9.0, 0.0)
    byzantine_buffers[1] = 0  # a second moment of zero, with a large mean
    client_buffers = [create_buffers(1.0, 0.5), create_buffers(2.0, 0.7), byzantine_buffers]

    median = Layout(batch_norm).compute_median_buffers(client_buffers)

    load_flat_state(batch_norm, flatten_state(batch_norm)[0], median)
    assert batch_norm.running_mean.item() == 2.0
    assert batch_norm.running_var.item() == 0.5
