from types import SimpleNamespace

import pytest
from flwr.app import Error, Message, RecordDict

from fl_crypt.jobs.compose import compose_config
from fl_crypt.protocol.messages import (
    ClientInfo,
    ClientStateRef,
    KeyQuery,
    ProtocolError,
    QueryType,
    Task,
)
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import RunError
from strategies.server.client_manager import ClientManager, Fault, Query
from strategies.server.task_reconciliation import reconcile_tasks

CLIENT_COUNT = 3


def create_client_info(client_id, classes=("a", "b"), label_counts=None):
    return ClientInfo(
        client_id=client_id,
        public_key=bytes(32),
        task=Task(classes=classes, image_shape=(8, 8, 3)),
        train_examples=1,
        test_examples=0,
        validation_examples=0,
        label_counts=label_counts,
        data_sha256=None,
        data_tag=None,
        ledger=None,
        site=None,
        state_checksums=(),
    )


def echo_key_query(request, context):
    """A ClientApp that completes the handshake, and returns each KeyQuery unchanged."""
    if request.metadata.message_type == QueryType.CLIENT_INFO.message_type:
        reply = create_client_info(context.node_config["partition-id"])
    else:
        reply = KeyQuery.from_records(request.content)
    return Message(RecordDict(reply.to_records()), reply_to=request)


def create_queries():
    for client_id in range(CLIENT_COUNT):
        yield Query(client_id, KeyQuery(key_id=str(client_id) * 8))


@pytest.fixture(scope="module")
def config():
    return compose_config([f"federation.clients={CLIENT_COUNT}"])


@pytest.fixture
def run(config):
    return SimpleNamespace(
        config=config,
        id="0" * 8,
        reuses_data=False,
        get_state_ref=lambda client_id: ClientStateRef(),
        results={"faults": []},
    )


def test_query_clients_yields_typed_replies_and_records_invalid_ones(run):
    def reject_client_1(client_id, reply):
        if client_id == 1:
            raise ProtocolError("wrong key")

    manager = ClientManager(InProcessGrid(echo_key_query, CLIENT_COUNT), run, is_secure=False)

    replies = manager.query_clients(
        QueryType.HAS_KEY, create_queries(), KeyQuery, step="check", validate_reply=reject_client_1
    )

    assert list(replies) == [
        (0, KeyQuery(key_id="0" * 8)),
        (1, Fault(1, "check", "wrong key")),
        (2, KeyQuery(key_id="2" * 8)),
    ]
    assert run.results["faults"] == [{"client": 1, "step": "check", "reason": "wrong key"}]


def test_query_clients_consumes_only_max_in_flight_queries(run):
    manager = ClientManager(InProcessGrid(echo_key_query, CLIENT_COUNT), run, is_secure=False)
    queries = create_queries()

    next(manager.query_clients(QueryType.HAS_KEY, queries, KeyQuery, step="check", max_in_flight=2))

    assert [query.client_id for query in queries] == [2]


@pytest.mark.parametrize("error_code", [0, int(ErrorCode.INVALID_REQUEST)])
def test_handshake_reports_site_with_other_version(run, error_code):
    """A version without error codes replies with code 0."""

    def client_app(request, context):
        if context.node_config["partition-id"] == 1:
            return Message(Error(error_code, "the Job record is missing"), reply_to=request)
        return echo_key_query(request, context)

    with pytest.raises(RunError, match=r"client 1 could not join: .*same fl-crypt version"):
        ClientManager(InProcessGrid(client_app, CLIENT_COUNT), run, is_secure=False)


def test_reconcile_tasks_remaps_label_counts_to_union_of_classes():
    clients = [create_client_info(0, ("b", "c"), (1, 2)), create_client_info(1, ("a", "b"), (3, 4))]

    reconciled = reconcile_tasks(clients)

    assert [client.task.classes for client in reconciled] == [("a", "b", "c")] * 2
    assert [client.label_counts for client in reconciled] == [(0, 1, 2), (3, 4, 0)]
