import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.protocol.arrays import Weights
from fl_crypt.runtimes.grid import set_task_identity
from strategies.server.aggregators import SumAggregator

NO_BUFFERS = np.empty(0)


def compute_flower_fedavg(client_parameters, example_counts):
    set_task_identity()
    replies = []
    for parameters, example_count in zip(client_parameters, example_counts, strict=True):
        content = {
            "arrays": ArrayRecord({"parameters": Array(parameters)}),
            "metrics": MetricRecord({"num-examples": example_count}),
        }
        replies.append(Message(RecordDict(content), 2, "train"))
    arrays, _ = FedAvg().aggregate_train(1, replies)
    return arrays["parameters"].numpy()


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=8), st.integers(1, 150_000))
def test_sum_aggregator_with_default_step_matches_flower_fedavg(example_counts, parameter_count):
    rng = np.random.default_rng(parameter_count)
    shape = (len(example_counts) + 1, parameter_count)
    global_parameters, *client_parameters = rng.standard_normal(shape, np.float32) / 2
    aggregator = SumAggregator("", {})
    for client_id, count in enumerate(example_counts):
        update = (client_parameters[client_id] - global_parameters) * count
        aggregator.add(client_id, {"update": update, "buffers": NO_BUFFERS, "examples": count})
    weights = Weights(global_parameters, NO_BUFFERS)
    server_round = ServerRound("vit", 1, [], example_counts, weights, None, {})

    actual = Strategy().step(server_round, aggregator.compute_result()).parameters

    assert actual.dtype == np.float32
    expected = compute_flower_fedavg(client_parameters, example_counts)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
