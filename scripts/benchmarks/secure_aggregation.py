"""CPU time of one secure aggregation, summed over all parties: fl-crypt against Flower's SecAgg+.

python scripts/benchmarks/secure_aggregation.py [--clients 10] [--millions 1 5.5]

Flower's time is that of a round with SecAgg+, minus that of the same round without it. fl-crypt's
is the whole protocol: keys, shares, encoding, masking, serialisation and unmasking.
"""

import copy
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from harness import create_parser, time_call

import fl_crypt  # noqa: F401  (disables Flower's telemetry, so it must be imported first)

# isort: split
from flwr.app import Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fl_crypt.privacy.secure_aggregation.client import SecAggClient
from fl_crypt.protocol.channel import Field, pack_values
from fl_crypt.protocol.messages import MaskingRequest, ShareRequest, get_share_threshold
from fl_crypt.reporting.console import print_table
from fl_crypt.runtimes.grid import InProcessGrid
from strategies.server.secure_aggregation import SecAggSession, SecureAggregator

RECORD_NAME = "sum"
RUN_ID = "0" * 8
VERIFIED_SLICE = slice(100)  # verifying all weights would add to the measured time


class CopyingGrid(InProcessGrid):
    """A grid for Flower's legacy workflow, which reads `run.run_id` and modifies the messages."""

    run = SimpleNamespace(run_id=1)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return super().push_messages(map(copy.deepcopy, messages))


def aggregate_with_fl_crypt(update: np.ndarray, client_count: int) -> None:
    """Sum `update` over `client_count` clients, and verify the result."""
    fields = {"update": Field.like(update)}
    session = SecAggSession(range(client_count))
    private_keys = [X25519PrivateKey.generate() for _ in range(client_count)]
    public_keys = [key.public_key().public_bytes_raw() for key in private_keys]
    with TemporaryDirectory() as directory:
        clients = {
            client_id: SecAggClient(client_id, key, Path(directory, str(client_id)), RUN_ID)
            for client_id, key in enumerate(private_keys)
        }
        for client_id, client in clients.items():
            holders = {holder: public_keys[holder] for holder in session.share_holders[client_id]}
            request = ShareRequest(unmask={}, prepare={session.id: holders})
            reply = client.handle_share_request(request)
            session.advertisements[client_id] = reply.advertisements[session.id]

        aggregator = SecureAggregator(RECORD_NAME, fields, session, dict.fromkeys(clients, 1))
        for client_id, client in clients.items():
            masking = MaskingRequest.from_records(
                RecordDict(aggregator.create_request_records(client_id)),
                MaskingRequest.get_record_name(RECORD_NAME),
            )
            masked_values = client.mask_values({"update": update}, fields, masking)
            records: Any = pack_values(RECORD_NAME, masked_values)
            aggregator.add(client_id, aggregator.parse_values(RecordDict(records)))

        for client_id, client in clients.items():
            unmasking = aggregator.create_unmasking_request(client_id)
            request = ShareRequest(unmask={session.id: unmasking}, prepare={})
            reply = client.handle_share_request(request)
            aggregator.add_shares(client_id, reply.revealed_shares[session.id])
        total = aggregator.compute_result()["update"]
    expected = client_count * update[VERIFIED_SLICE]
    np.testing.assert_allclose(total[VERIFIED_SLICE], expected, atol=1e-4)


def aggregate_with_flower(update: np.ndarray, client_count: int, *, secure: bool) -> None:
    """Average `update` over `client_count` clients in one round, and verify the result."""

    class ConstantClient(NumPyClient):
        def fit(self, parameters: Any, config: Any) -> Any:
            return [update], 1000, {}

    def create_client(context: Context) -> Any:
        return ConstantClient().to_client()

    client_app = ClientApp(create_client, mods=[secaggplus_mod] if secure else [])
    strategy = FedAvg(
        min_fit_clients=client_count,
        min_available_clients=client_count,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters([np.zeros_like(update)]),
    )
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    threshold = get_share_threshold(client_count)
    fit_workflow = SecAggPlusWorkflow(client_count, threshold) if secure else None
    DefaultWorkflow(fit_workflow)(CopyingGrid(client_app, client_count), context)
    (mean,) = context.state.array_records["parameters"].to_numpy_ndarrays()
    np.testing.assert_allclose(mean[VERIFIED_SLICE], update[VERIFIED_SLICE], atol=1e-4)


def main() -> None:
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("--clients", type=int, default=10, help="the number of clients")
    add("--millions", type=float, nargs="+", default=[1, 5.5], help="millions of weights")
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)

    rows = []
    for millions in options.millions:
        update = np.random.default_rng(0).normal(0, 0.01, int(millions * 1e6)).astype(np.float32)
        seconds = time_call(partial(aggregate_with_fl_crypt, update, options.clients)).cpu_seconds
        run_flower = partial(aggregate_with_flower, update, options.clients)
        flower_seconds = time_call(partial(run_flower, secure=True)).cpu_seconds
        flower_seconds -= time_call(partial(run_flower, secure=False)).cpu_seconds
        rows.append(
            [
                millions,
                f"{seconds / millions:.3f}",
                f"{flower_seconds / millions:.3f}",
                f"{flower_seconds / seconds:.1f}",
            ]
        )
    headers = ["million weights", "fl-crypt, s per million", "Flower, s per million", "ratio"]
    print_table(headers, rows)


if __name__ == "__main__":
    main()
