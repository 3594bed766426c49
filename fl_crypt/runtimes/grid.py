"""A Flower Grid that delivers each message by calling a ClientApp in this process."""

import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity  # private, but `Message` requires it

from fl_crypt.protocol.error_replies import create_error_reply
from fl_crypt.runs.error_log import log_exception
from fl_crypt.system.errors import get_error_code

RUN_ID = 1
SERVER_NODE_ID = 1
_TASK_ID = 1


class InProcessGrid(Grid):
    """Runs a client when its reply is pulled, so that only one reply is in memory at a time.

    The clients run with their launcher's own privileges, so their node configs trust its runs.

    Args:
        app: Handles the messages of all clients.
        client_count: The number of nodes. Their `partition-id`s count from 0.
    """

    def __init__(self, app: ClientApp, client_count: int) -> None:
        set_task_identity()
        self._app = app
        self._contexts: dict[int, Context] = {}
        for client_id in range(client_count):
            node_id = SERVER_NODE_ID + 1 + client_id
            self._contexts[node_id] = Context(
                run_id=RUN_ID,
                node_id=node_id,
                node_config=create_node_config(client_id),
                state=RecordDict(),
                run_config={},
            )
        self._pending_messages: dict[str, Message] = {}
        self._message_ids = map(str, itertools.count())

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages_by_id = {next(self._message_ids): message for message in messages}
        self._pending_messages |= messages_by_id
        return list(messages_by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._handle(self._pending_messages.pop(message_id)) for message_id in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _handle(self, message: Message) -> Message:
        return call_client_app(self._app, message, self._get_context(message))

    def _get_context(self, message: Message) -> Context:
        return self._contexts[message.metadata.dst_node_id]

    def _raise_unsupported(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("InProcessGrid only lists nodes and transports messages")

    set_run = _raise_unsupported
    create_message = _raise_unsupported
    run = property(_raise_unsupported)


def create_node_config(client_id: int) -> dict[str, Any]:
    """Return the node config of a client that runs with its launcher's privileges."""
    return {"partition-id": client_id, "trust-jobs": True}


def call_client_app(app: ClientApp, message: Message, context: Context) -> Message:
    """Return `app`'s reply to `message`. If it raises, log that and reply with the error code."""
    try:
        return app(message, context)
    except Exception as error:
        log_exception(error, message.metadata.message_type, None)
        return create_error_reply(message, get_error_code(error))


def set_task_identity() -> None:
    """Let this process create messages, which Flower otherwise permits only in its own."""
    TaskIdentity.run_id = RUN_ID
    TaskIdentity.node_id = SERVER_NODE_ID
    TaskIdentity.task_id = _TASK_ID


def is_deployment_grid(grid: Grid) -> bool:
    """Return whether `grid` reaches real SuperNodes, rather than simulated ones."""
    from flwr.superlink.grid import HttpGrid  # private, and slow to import

    return isinstance(grid, HttpGrid)
