"""One step of a round: send each client one message, and aggregate the valid replies.

A message can carry several requests, such as "evaluate these weights, then train them". Each has a
`RequestHandler`, which creates its part of the message and parses its part of the reply.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from flwr.app import Message, RecordDict

from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import (
    Values,
)
from fl_crypt.protocol.messages import ProtocolError, Records
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import RunError
from strategies.server.aggregators import Aggregator
from strategies.server.client_manager import Fault
from strategies.server.cohorts import CohortScheduler
from strategies.server.context import ServerContext

MetadataT = TypeVar("MetadataT")


class RequestHandler(ABC, Generic[MetadataT]):
    """The server's side of one request in a step: for model updates, or for an evaluation.

    A reply has values, which `aggregator` parses and adds, and metadata, which the handler parses
    and records. Nothing is added or recorded until every part of the reply has been parsed.

    Attributes:
        message_type: The Flower message type, if this is the first request in a message.
        min_quorum: The fraction of `client_ids` that must reply, if above `federation.quorum`.
        client_ids: The clients that get this request.
    """

    message_type: str
    min_quorum = 0.0

    def __init__(self, client_ids: Iterable[int], aggregator: Aggregator) -> None:
        self.client_ids = set(client_ids)
        self.aggregator = aggregator

    @abstractmethod
    def create_request_records(self, client_id: int) -> Records:
        """Return this request's part of the message to a client."""

    @abstractmethod
    def parse_metadata(self, content: RecordDict) -> MetadataT:
        """Return the metadata in a reply, or raise ProtocolError if it is invalid."""

    @abstractmethod
    def record_metadata(self, client_id: int, metadata: MetadataT) -> None:
        """Record what `parse_metadata` returned, once the whole reply is known to be valid."""

    @abstractmethod
    def run_cohorts(
        self,
        cohorts: CohortScheduler,
        weights: dict[str, Weights],
        exclude_client: Callable[[int, ErrorCode | ProtocolError], None],
    ) -> bool:
        """Serve this request without messages, or return False if that is impossible.

        Args:
            cohorts: Executes the tasks.
            weights: The global weights, by stage.
            exclude_client: Records a client's failure, and enforces the quorum.
        """

    @abstractmethod
    def approve_aggregation(self) -> bool:
        """Return whether the aggregator's result may be computed, or raise to fail the step.

        It is called after the last reply, and before secure aggregation requests any share.
        """


def send_and_aggregate(
    context: ServerContext, step: str, stage: str, handlers: Sequence[RequestHandler]
) -> None:
    """Send the handlers' requests, and add each valid reply to their aggregators.

    A client with an invalid reply is excluded from all requests of this step. On return, the
    aggregator of each handler that approved it is ready for `compute_result`.

    Args:
        context: Provides the clients, the quorum and the aggregation protocol.
        step: The name of this step in logs and recorded faults.
        stage: The last stage whose global weights the clients get.
        handlers: The requests. The first one for a client determines its message type.

    Raises:
        RunError: As soon as a request cannot reach its quorum, or if a handler fails the step.
    """
    protocol = context.aggregation_protocol
    protocol.prepare(step, [handler.aggregator for handler in handlers])
    _RequestBatch(context, step, stage, handlers).collect_replies()
    approved = [handler.aggregator for handler in handlers if handler.approve_aggregation()]
    protocol.finish(step, approved)


class _ParsedReply(NamedTuple):
    """One handler's part of a reply."""

    handler: RequestHandler
    metadata: Any
    values: Values


class _RequestBatch:
    """The messages of one step. It multiplexes the handlers, and enforces their quorums."""

    def __init__(
        self,
        context: ServerContext,
        step: str,
        stage: str,
        handlers: Sequence[RequestHandler],
    ) -> None:
        self._client_manager = context.client_manager
        self._quorum = context.config.federation.quorum
        self._step = step
        self._context = context
        self._stage = stage
        self._handlers = handlers
        self._excluded_ids: set[int] = set()

    def collect_replies(self) -> None:
        """Send the messages, and aggregate the replies in order of client id."""
        cohorts = self._context.cohorts
        if cohorts:
            (handler,) = self._handlers  # only messages combine requests
            weights = self._context.get_weights_by_stage(self._stage)
            if handler.run_cohorts(cohorts, weights, self._record_error):
                return
        weight_records = self._context.get_weight_records(self._stage)
        messages = map(partial(self._create_message, weight_records), self._select_ready_clients())
        replies = self._client_manager.send_messages(messages, self._parse_reply, step=self._step)
        for client_id, reply in replies:
            if isinstance(reply, Fault):
                self._exclude_client(reply)
                continue
            for part in reply:
                part.handler.record_metadata(client_id, part.metadata)
                part.handler.aggregator.add(client_id, part.values)

    def _select_ready_clients(self) -> list[int]:
        """Return the clients that can get their requests, and exclude the others."""
        client_ids = {client_id for handler in self._handlers for client_id in handler.client_ids}
        for client_id in sorted(client_ids):
            handlers = self._get_handlers(client_id)
            if not all(handler.aggregator.is_client_ready(client_id) for handler in handlers):
                self._exclude_client(Fault(client_id, self._step, "it advertised no mask key"))
        return sorted(client_ids - self._excluded_ids)

    def _create_message(self, weight_records: Records, client_id: int) -> Message:
        handlers = self._get_handlers(client_id)
        records = dict(weight_records)
        for handler in handlers:
            records |= handler.create_request_records(client_id)
            records |= handler.aggregator.create_request_records(client_id)
        return self._client_manager.create_message(client_id, handlers[0].message_type, records)

    def _parse_reply(self, client_id: int, content: RecordDict) -> list[_ParsedReply]:
        return [
            _ParsedReply(
                handler, handler.parse_metadata(content), handler.aggregator.parse_values(content)
            )
            for handler in self._get_handlers(client_id)
        ]

    def _record_error(self, client_id: int, error: ErrorCode | ProtocolError) -> None:
        self._exclude_client(self._client_manager.record_error(client_id, self._step, error))

    def _exclude_client(self, fault: Fault) -> None:
        """Exclude a client, and raise RunError if a request can no longer reach its quorum."""
        self._excluded_ids.add(fault.client_id)
        for handler in self._handlers:
            requested_count = len(handler.client_ids)
            quorum = max(self._quorum, handler.min_quorum)
            required_count = math.ceil(round(quorum * requested_count, 9))  # 0.07 * 100 > 7
            if len(handler.client_ids - self._excluded_ids) < required_count:
                raise RunError(
                    f"{self._step} needs valid replies from {required_count} of {requested_count}"
                    f" clients; client {fault.client_id}: {fault.reason}"
                )

    def _get_handlers(self, client_id: int) -> list[RequestHandler]:
        return [handler for handler in self._handlers if client_id in handler.client_ids]
