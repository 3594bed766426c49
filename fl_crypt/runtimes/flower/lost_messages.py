"""Making a SuperLink report the messages that a SuperNode will never answer.

Flower sends no reply if a SuperNode restarts, or fails to download a request or upload a reply.
A SuperNode handles one message at a time, so when it polls for the next, it has abandoned any
request that it has not answered and any upload that it has not completed.
"""

from typing import Any

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NodeStatus

from fl_crypt.runtimes.flower import patch_attribute


def discard_abandoned_messages(state: InMemoryLinkState) -> None:
    """Patch `state` to delete abandoned messages, so that the ServerApp gets error replies."""
    get_message_ins = state.get_message_ins
    get_object = state.get_object
    store_message = state.store_message_and_object_tree
    upload_sessions: dict[int, str] = {}  # the ID of each node's latest reply upload, by node ID

    def abort_upload(node_id: int) -> None:
        session_id = upload_sessions.pop(node_id, None)
        session = state._object_push_sessions.get(session_id or "")
        if session_id and session and session.pending_object_ids:
            state._cleanup_push_session(session_id, cleanup_messages=True)

    def record_upload(message: Message, tree: ObjectTree, session_id: str) -> Any:
        if message.metadata.reply_to_message_id:
            upload_sessions[message.metadata.src_node_id] = session_id
        return store_message(message, tree, session_id)

    def discard_and_get_messages(node_id: int, limit: int | None, **options: Any) -> list[Message]:
        if node_id != SUPERLINK_NODE_ID:
            abort_upload(node_id)
            with state.lock:
                state.delete_messages(_find_unanswered_ids(state, node_id))
        return get_message_ins(node_id, limit, **options)

    def abort_uploads_and_get_object(run_id: int, object_id: str) -> bytes | None:
        if state.object_store.get(object_id) == b"":  # announced, and not yet uploaded
            for node in state.get_node_info(statuses=[NodeStatus.OFFLINE]):
                abort_upload(node.node_id)
        return get_object(run_id, object_id)

    patch_attribute(state, "store_message_and_object_tree", record_upload)
    patch_attribute(state, "get_message_ins", discard_and_get_messages)
    patch_attribute(state, "get_object", abort_uploads_and_get_object)


def _find_unanswered_ids(state: InMemoryLinkState, node_id: int) -> set[str]:
    return {
        message_id
        for message_id, message in state.message_ins_store.items()
        if message.metadata.dst_node_id == node_id
        and message.metadata.delivered_at
        and message_id not in state.message_ins_id_to_message_res_id
    }
