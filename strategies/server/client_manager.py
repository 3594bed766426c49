"""Communication with the clients: the handshake, ordered replies, timeouts and faults.

This module does not import torch.
"""

import itertools
import secrets
import textwrap
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeVar

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fl_crypt.config.schema import config_to_json
from fl_crypt.protocol.error_replies import (
    MESSAGE_LOST,
    create_error,
    get_error_message,
    is_fatal_error,
    is_ray_worker_error,
    is_unclassified_error,
)
from fl_crypt.protocol.messages import (
    VERSION_HINT,
    ClientInfo,
    JsonRecord,
    ProtocolError,
    QueryType,
    Records,
    RunContext,
)
from fl_crypt.runs.results import FaultResult
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError, RunError
from fl_crypt.system.logs import logger
from strategies.server.node_monitor import NodeMonitor
from strategies.server.task_reconciliation import reconcile_tasks

_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.25


class Reply(Protocol):
    """A type that can be parsed from a client's reply, such as any `JsonRecord`."""

    @classmethod
    def from_records(cls, content: RecordDict) -> Self: ...


ParsedT = TypeVar("ParsedT")
ReplyT = TypeVar("ReplyT", bound=Reply)


@dataclass(frozen=True)
class Query:
    """A request to one client. `attachments` has any further records, such as weights."""

    client_id: int
    request: JsonRecord
    attachments: Records = field(default_factory=dict)


@dataclass(frozen=True)
class Fault:
    """The reason why a client is excluded from one step, such as "vit round 3"."""

    client_id: int
    step: str
    reason: str


@dataclass(frozen=True)
class _MissingReply:
    reason: str


class _InFlightRequest(NamedTuple):
    node_id: int
    message_id: str | None  # None if the node was offline, so that nothing was sent


class ClientManager:
    """The clients of a run. Callers address them by client id, never by Flower's node id.

    The constructor waits for `federation.clients` nodes, and performs the handshake with each.

    Args:
        grid: Flower's connection to the nodes.
        run: Provides the config and the clients' state checksums, and records the faults.
        is_secure: Whether the run uses secure aggregation.

    Attributes:
        clients: Each client's handshake reply, indexed by client id.
        task: The task that all clients share.
        run_context: The part of every request that identifies the run.

    Raises:
        InputError: If the nodes do not match the config, or a client rejects the run.
        RunError: If a client does not connect or fails the handshake.
    """

    def __init__(self, grid: Grid, run: StoredRun, *, is_secure: bool) -> None:
        self.is_secure = is_secure
        self._grid = grid
        self._run = run
        self._config = run.config.federation
        self.run_context = RunContext(
            config=config_to_json(run.config),
            run_id=run.id,
            attempt=secrets.token_hex(8),
            secure=is_secure,
            reuse_data=run.reuses_data,
        )
        self._client_by_node: dict[int, int] = {}

        info_by_node = self._collect_client_info(self._wait_for_nodes())
        self._client_by_node = {node_id: info.client_id for node_id, info in info_by_node.items()}
        self._node_ids = sorted(info_by_node, key=self._client_by_node.__getitem__)
        self.clients = reconcile_tasks([info_by_node[node_id] for node_id in self._node_ids])
        self.task = self.clients[0].task
        self.run_context = self.run_context.model_copy(update={"task": self.task})

        # A second handshake makes a site rescale its images now, before its files can change.
        rescaling_node_ids = [
            node_id
            for node_id in self._node_ids
            if info_by_node[node_id].task.pixel_range not in (None, self.task.pixel_range)
        ]
        self._collect_client_info(rescaling_node_ids)

    def query_clients(
        self,
        query_type: QueryType,
        queries: Iterable[Query],
        reply_type: type[ReplyT],
        *,
        step: str,
        validate_reply: Callable[[int, ReplyT], None] | None = None,
        max_in_flight: int | None = None,
    ) -> Iterator[tuple[int, ReplyT | Fault]]:
        """Send queries, and yield each client's id with its typed reply or its fault, in order.

        Args:
            query_type: Selects the handler on the client.
            queries: At most one for each client.
            reply_type: The type to parse from each reply.
            step: The name of this step in logs and recorded faults.
            validate_reply: Gets a client id and its reply. A ProtocolError makes that a fault.
            max_in_flight: As in `send_messages`.
        """

        def create_message(query: Query) -> Message:
            records = query.attachments | query.request.to_records()
            return self.create_message(query.client_id, query_type.message_type, records)

        def parse_reply(client_id: int, content: RecordDict) -> ReplyT:
            reply = reply_type.from_records(content)
            if validate_reply:
                validate_reply(client_id, reply)
            return reply

        messages = map(create_message, queries)
        return self.send_messages(messages, parse_reply, step=step, max_in_flight=max_in_flight)

    def send_messages(
        self,
        messages: Iterable[Message],
        parse_reply: Callable[[int, RecordDict], ParsedT],
        *,
        step: str,
        max_in_flight: int | None = None,
    ) -> Iterator[tuple[int, ParsedT | Fault]]:
        """Send messages, and yield each client's id with its parsed reply or its fault, in order.

        A fault is a reply that is missing, is an error, or is invalid. Each is logged, and added to
        the run's results.

        Args:
            messages: From `create_message`, at most one for each client.
            parse_reply: Gets a client id and the content of its reply. It raises ProtocolError if
                the reply is invalid.
            step: The name of this step in logs and recorded faults.
            max_in_flight: The maximum number of unanswered messages, or None for no limit.
                `messages` is consumed only as far as this allows.

        Raises:
            InputError: If a client reports that it cannot continue the run.
            RunError: If a worker of the simulation runtime has died.
        """
        for node_id, reply in self._send_and_receive(messages, max_in_flight):
            client_id = self._client_by_node[node_id]
            outcome: ParsedT | Fault
            try:
                outcome = parse_reply(client_id, _get_content(reply, f"client {client_id}"))
            except ProtocolError as error:
                outcome = self.record_error(client_id, step, error)
            yield client_id, outcome

    def create_message(self, client_id: int, message_type: str, records: Records) -> Message:
        """Return a message with `records`, the run context and the client's state reference."""
        records = records | self._run.get_state_ref(client_id).to_records()
        return self._create_node_message(self._node_ids[client_id], message_type, records)

    def record_error(self, client_id: int, step: str, error: ErrorCode | ProtocolError) -> Fault:
        """Log a client's exception or invalid reply, and add it to the run's results.

        Raises:
            InputError: If the code says that the client cannot continue the run.
        """
        if isinstance(error, ErrorCode):
            error = _translate_error(create_error(error), f"client {client_id}")
        reason = str(error)
        self._run.results["faults"].append(FaultResult(client=client_id, step=step, reason=reason))
        logger.warning("Client %d is excluded from %s: %s", client_id, step, reason)
        return Fault(client_id, step, reason)

    def _create_node_message(self, node_id: int, message_type: str, records: Records) -> Message:
        # Clients may run sequentially, and Flower must not expire a message before its timeout.
        ttl = self._config.reply_timeout * (self._config.clients + 1)
        content = RecordDict(records | self.run_context.to_records())
        return Message(content, node_id, message_type, ttl=ttl)

    def _wait_for_nodes(self) -> list[int]:
        expected_count = self._config.clients
        timeout = self._config.connect_timeout
        deadline = time.monotonic() + timeout
        while len(node_ids := list(self._grid.get_node_ids())) < expected_count:
            if time.monotonic() > deadline:
                raise RunError(
                    f"only {len(node_ids)} of {expected_count} clients connected within"
                    f" federation.connect_timeout={timeout:g} s"
                )
            time.sleep(_MAX_POLL_SECONDS)
        if len(node_ids) > expected_count:
            raise InputError(
                f"{len(node_ids)} nodes are connected, but federation.clients={expected_count}"
            )
        return node_ids

    def _collect_client_info(self, node_ids: Sequence[int]) -> dict[int, ClientInfo]:
        """Perform the handshake, and return the replies by node id.

        Any failure is fatal: no work is lost yet, and a missing client would never get its key.
        """
        message_type = QueryType.CLIENT_INFO.message_type
        messages = (self._create_node_message(node_id, message_type, {}) for node_id in node_ids)
        info_by_node = {}
        failure_by_node = {}
        for node_id, reply in self._send_and_receive(messages, max_in_flight=None):
            try:
                info_by_node[node_id] = ClientInfo.from_records(_get_content(reply, "a client"))
            except ProtocolError as error:
                failure_by_node[node_id] = _describe_handshake_failure(reply, error)
        if not failure_by_node:
            return info_by_node

        if self._client_by_node:
            failed_ids = {self._client_by_node[node_id] for node_id in failure_by_node}
        else:  # an error reply has no client id, so infer the ids from the successful replies
            joined_ids = {info.client_id for info in info_by_node.values()}
            failed_ids = set(range(len(node_ids))) - joined_ids
        id_list = textwrap.shorten(", ".join(map(str, sorted(failed_ids))), 100)
        causes = ". Also, ".join(dict.fromkeys(failure_by_node.values()))
        raise RunError(f"client {id_list} could not join: {causes}")

    def _send_and_receive(
        self, messages: Iterable[Message], max_in_flight: int | None
    ) -> Iterator[tuple[int, Message | _MissingReply]]:
        """Yield each message's node id and reply, in the order of `messages`.

        Replies that arrive early wait in the runtime, so the server's memory does not grow with the
        client count. The timeout restarts after each push and each reply.
        """
        unsent_messages = iter(messages)
        monitor = NodeMonitor(self._grid, self._client_by_node)
        in_flight: deque[_InFlightRequest] = deque()
        deadline = 0.0
        while True:
            capacity = None if max_in_flight is None else max_in_flight - len(in_flight)
            batch = list(itertools.islice(unsent_messages, capacity))
            if batch:
                in_flight.extend(self._push_messages(batch, monitor))
                deadline = time.monotonic() + self._config.reply_timeout
            if not in_flight:
                return
            request = in_flight.popleft()
            reply = self._wait_for_reply(request, monitor, deadline)
            monitor.unwatch(request.node_id)
            yield request.node_id, reply
            if isinstance(reply, Message):
                deadline = time.monotonic() + self._config.reply_timeout

    def _push_messages(
        self, messages: Sequence[Message], monitor: NodeMonitor
    ) -> list[_InFlightRequest]:
        """Push the messages whose nodes are online, and return a request for every message."""
        message_by_node = {message.metadata.dst_node_id: message for message in messages}
        online_node_ids = [node_id for node_id in message_by_node if monitor.watch(node_id)]
        message_id_by_node = {}
        if online_node_ids:
            online_messages = [message_by_node[node_id] for node_id in online_node_ids]
            message_ids = self._grid.push_messages(online_messages)
            message_id_by_node = dict(zip(online_node_ids, message_ids, strict=False))
        return [
            _InFlightRequest(node_id, message_id_by_node.get(node_id))
            for node_id in message_by_node
        ]

    def _wait_for_reply(
        self, request: _InFlightRequest, monitor: NodeMonitor, deadline: float
    ) -> Message | _MissingReply:
        """Poll for the reply. One that a node sent before it restarted is still accepted."""
        if request.message_id is None:
            return _MissingReply("it is not connected")
        poll_seconds = _MIN_POLL_SECONDS
        while not (replies := list(self._grid.pull_messages([request.message_id]))):
            if monitor.was_interrupted(request.node_id):
                return _MissingReply(MESSAGE_LOST)
            if time.monotonic() > deadline:
                timeout = self._config.reply_timeout
                return _MissingReply(f"no reply within federation.reply_timeout={timeout:g} s")
            time.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
            monitor.refresh()
        return replies[0]


def count_nodes(grid: Grid, timeout: float) -> int:
    """Return the number of connected nodes, once it is positive and stable for one second.

    Raises:
        RunError: If that does not happen within `timeout` seconds.
    """
    deadline = time.monotonic() + timeout
    previous_count = 0
    while time.monotonic() < deadline:
        node_count = len(list(grid.get_node_ids()))
        if node_count and node_count == previous_count:
            return node_count
        previous_count = node_count
        time.sleep(1)
    raise RunError(f"no node connected within {timeout:g} s")


def _get_content(reply: Message | _MissingReply, sender: str) -> RecordDict:
    """Return the content of `reply`, or raise the error that its code stands for.

    The text of an error reply may contain private data, so it is never repeated.
    """
    if isinstance(reply, _MissingReply):
        raise ProtocolError(reply.reason)
    if not reply.has_error():
        return reply.content
    raise _translate_error(reply.error, sender)


def _translate_error(error: Error, sender: str) -> ProtocolError:
    """Return the fault that `error` stands for, or raise if it ends the run."""
    if is_fatal_error(error):
        raise InputError(f"{sender} cannot take part: {get_error_message(error)}")
    if is_ray_worker_error(error):
        # The dead worker stays in Flower's pool, and would fail other clients too.
        raise RunError(
            "a Ray worker died, possibly out of memory, and its clients' replies are lost;"
            " `fl-crypt resume` repeats this step"
        )
    return ProtocolError(get_error_message(error))


def _describe_handshake_failure(reply: Message | _MissingReply, error: ProtocolError) -> str:
    if isinstance(reply, Message) and reply.has_error() and is_unclassified_error(reply.error):
        return f"{error}; {VERSION_HINT}"
    return str(error)
