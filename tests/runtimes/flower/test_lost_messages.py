"""A SuperLink fails a request that its node will never answer."""

import pytest
from flwr.app import Message, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, ErrorCode
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager

from fl_crypt.runtimes.flower.lost_messages import discard_abandoned_messages
from fl_crypt.runtimes.grid import set_task_identity


class LinkWithRequest:
    """A SuperLink's state with one node, which has pulled one request."""

    def __init__(self):
        self.state = InMemoryLinkState(NoOpFederationManager(), ObjectStoreFactory().store())
        discard_abandoned_messages(self.state)
        self.node_id = self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, b"key", 30)
        self.state.activate_node(self.node_id, 30)
        self.run_id = self.state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        set_task_identity()
        TaskIdentity.run_id = self.run_id
        self.store_message(Message(RecordDict(), self.node_id, "train"))
        (self.request,) = self.poll_as_node()

    def store_message(self, message):
        message.metadata.__dict__["_message_id"] = message.object_id
        session_id = self.state.start_session(self.run_id)
        tree = get_object_tree(message)
        assert self.state.store_message_and_object_tree(message, tree, session_id)[0]
        return session_id

    def announce_reply(self):
        reply = Message(RecordDict(), reply_to=self.request)
        return reply, self.store_message(reply)

    def poll_as_node(self):
        return self.state.get_message_ins(node_id=self.node_id, limit=1)

    def poll_as_server(self):
        return self.state.get_message_res({self.request.metadata.message_id}, self.run_id)


@pytest.mark.parametrize("has_started_upload", [False, True])
def test_superlink_fails_request_when_its_node_polls_again(has_started_upload):
    link = LinkWithRequest()
    assert link.poll_as_server() == []
    if has_started_upload:
        link.announce_reply()

    link.poll_as_node()

    assert [reply.error.code for reply in link.poll_as_server()] == [ErrorCode.MESSAGE_UNAVAILABLE]


def test_superlink_keeps_uploaded_reply():
    link = LinkWithRequest()
    reply, session_id = link.announce_reply()
    for part in (reply.content, reply):
        link.state.store_object(link.run_id, session_id, part.object_id, part.deflate())

    link.poll_as_node()

    assert link.poll_as_server() == [reply]


def test_superlink_aborts_upload_of_offline_node():
    link = LinkWithRequest()
    reply, _ = link.announce_reply()
    assert link.state.get_object(link.run_id, reply.object_id) == b""  # the server would retry

    link.state.deactivate_node(link.node_id)

    assert link.state.get_object(link.run_id, reply.object_id) is None
