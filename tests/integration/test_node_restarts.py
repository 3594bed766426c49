"""The server detects a message that will never be answered, long before `reply_timeout`."""

from collections import Counter

import pytest
from flwr.proto.node_pb2 import NodeInfo
from tampering import is_train_request, run_with_tampering

from fl_crypt.protocol.error_replies import MESSAGE_LOST
from fl_crypt.runtimes.grid import InProcessGrid
from strategies.server import node_monitor

OVERRIDES = ["federation.clients=3", "federation.reply_timeout=5", "train.head_start=false"]


class RestartingGrid(InProcessGrid):
    """Client 1 restarts in round 1, while the server polls client 0."""

    loses_message = True

    def __init__(self, app, client_count):
        super().__init__(app, client_count)
        self.restart_counts = Counter()
        self.lost_message_ids = set()

    def get_nodes(self):
        return [
            NodeInfo(node_id=node_id, last_activated_at=str(self.restart_counts[node_id]))
            for node_id in self.get_node_ids()
        ]

    def pull_messages(self, message_ids):
        (message_id,) = message_ids
        node_id = self.get_node_ids()[1]
        if (
            is_train_request(self._pending_messages[message_id])
            and not self.restart_counts[node_id]
        ):
            self.restart_node(node_id)
            return []
        return [] if message_id in self.lost_message_ids else super().pull_messages(message_ids)

    def restart_node(self, node_id):
        self.restart_counts[node_id] += 1
        if self.loses_message:
            self.lost_message_ids = {
                message_id
                for message_id, message in self._pending_messages.items()
                if message.metadata.dst_node_id == node_id
            }


class RestartingAfterReplyGrid(RestartingGrid):
    loses_message = False


@pytest.fixture(autouse=True)
def disable_refresh_limit(monkeypatch):
    monkeypatch.setattr(node_monitor, "_REFRESH_SECONDS", 0)


def test_restart_loses_one_message(runner):
    results = run_with_tampering(runner, *OVERRIDES, grid=RestartingGrid)

    assert results["faults"] == [{"client": 1, "step": "vit round 1", "reason": MESSAGE_LOST}]
    assert [entry["clients"] for entry in results["rounds"]] == [[0, 2], [0, 1, 2]]
    log = (runner.last_directory / "run.log").read_text()
    assert log.count("Client 1 disconnected or restarted") == 1


def test_restart_keeps_reply_sent_before_it(runner):
    results = run_with_tampering(runner, *OVERRIDES, grid=RestartingAfterReplyGrid)

    assert results["faults"] == []
    assert [entry["clients"] for entry in results["rounds"]] == [[0, 1, 2]] * 2
