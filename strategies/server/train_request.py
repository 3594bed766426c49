"""The request for a round's model updates, and the strategy's step on their aggregate."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import Array, MessageType, RecordDict

from fl_crypt.methods.strategy import ServerRound, Strategy, add_standard_fields, supports_cohorts
from fl_crypt.models import device_arrays
from fl_crypt.models.flat import Layout
from fl_crypt.protocol.arrays import Weights, count_array_bytes, count_serialized_bytes
from fl_crypt.protocol.channel import (
    BROADCAST_RECORD,
    UPDATE_RECORD,
    Field,
    Fields,
    Values,
    create_divergence_error,
    pack_values,
    validate_schema,
)
from fl_crypt.protocol.messages import ProtocolError, Records, TrainReply, TrainRequest
from fl_crypt.runs.unmasking_log import UnmaskingLog
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import RunError
from fl_crypt.system.logs import logger
from strategies.server.aggregators import AggregationProtocol, ListAggregator
from strategies.server.cohorts import CohortScheduler
from strategies.server.requests import RequestHandler


class _TrainMetadata(NamedTuple):
    reply: TrainReply
    update_bytes: int


class TrainRequestHandler(RequestHandler[_TrainMetadata]):
    """Requests the model updates of one round, with the fields that `strategy` declares.

    Args:
        strategy: Selects the clients that train, and the values that they are sent.
        server_round: The current round.
        protocol: Creates the aggregator, unless the strategy needs each update.
        unmasking_log: Under secure aggregation, it restricts a repeated round to the contributors
            of the first attempt. None otherwise.
        on_reply: Called with the id of each client whose reply is valid.

    Attributes:
        replies: The metadata of each valid reply, by client id.
        bytes_sent: The size of the strategy's arrays in the requests, without the weights.
        bytes_received: The size of the arrays in the valid updates.
    """

    message_type = MessageType.TRAIN

    def __init__(
        self,
        strategy: Strategy,
        server_round: ServerRound,
        protocol: AggregationProtocol,
        unmasking_log: UnmaskingLog | None,
        on_reply: Callable[[int], None],
    ) -> None:
        self.replies: dict[int, TrainReply] = {}
        self.bytes_sent = 0
        self.bytes_received = 0
        self._strategy = strategy
        self._round = server_round
        self._unmasking_log = unmasking_log
        self._on_reply = on_reply
        self._channel = add_standard_fields(strategy.channel(server_round.layout))
        # Keyed by `id`. The array is kept too, so that its id is not reused.
        self._validated_arrays: dict[int, Any] = {}
        self._serialized_arrays: dict[int, tuple[np.ndarray, Array]] = {}

        client_ids = strategy.trainers(server_round)
        if strategy.needs != "sum":
            super().__init__(client_ids, ListAggregator(UPDATE_RECORD, self._channel.up))
            return
        example_counts = {client_id: server_round.examples[client_id] for client_id in client_ids}
        previous_contributors = self._load_previous_contributors()
        if previous_contributors:
            client_ids = sorted(previous_contributors.intersection(client_ids))
        aggregator = protocol.create_aggregator(
            UPDATE_RECORD, self._channel.up, example_counts, previous_contributors
        )
        super().__init__(client_ids, aggregator)

    def create_request_records(self, client_id: int) -> Records:
        values = self._get_broadcast(client_id)
        arrays = {
            name: self._serialize(value) for name, value in values.items() if _is_array(value)
        }
        records = pack_values(BROADCAST_RECORD, values | arrays)
        request = TrainRequest(stage=self._round.stage, round_number=self._round.number)
        return records | request.to_records()

    def parse_metadata(self, content: RecordDict) -> _TrainMetadata:
        update_records = {
            name: record for name, record in content.items() if name.startswith(UPDATE_RECORD)
        }
        return _TrainMetadata(TrainReply.from_records(content), count_array_bytes(update_records))

    def record_metadata(self, client_id: int, metadata: _TrainMetadata) -> None:
        self.replies[client_id] = metadata.reply
        self.bytes_received += metadata.update_bytes
        self._on_reply(client_id)

    def run_cohorts(
        self,
        cohorts: CohortScheduler,
        weights: dict[str, Weights],
        exclude_client: Callable[[int, ErrorCode | ProtocolError], None],
    ) -> bool:
        if not supports_cohorts(self._strategy):
            return False
        steps_on_device = vars(type(self._strategy)).get("steps_on_device")
        device = cohorts.device if steps_on_device else torch.device("cpu")
        update_bytes = _count_field_bytes(self._channel.up)
        request = TrainRequest(stage=self._round.stage, round_number=self._round.number)
        for result in cohorts.train(request, weights, list(self.client_ids), self._get_broadcast):
            for client_id, error in sorted(result.failures.items()):
                exclude_client(client_id, error)
            for client_id, reply in result.replies.items():
                self.record_metadata(client_id, _TrainMetadata(reply, update_bytes))
            while result.updates:  # so that each is freed once it has been added
                client_id, values = result.updates.pop(0)
                self.aggregator.add(client_id, _move_arrays(values, self._channel.up, device))
        return True

    def approve_aggregation(self) -> bool:
        if self._unmasking_log is None:
            return True
        # These checks precede the log entry, which would bind every retry to the same failure.
        self.aggregator.validate_contributors()
        sampled_count = len(self._round.clients)
        if len(self.replies) < sampled_count and self._strategy.needs_all_clients:
            raise RunError(
                f"the strategy needs all {sampled_count} updates of a round, and round"
                f" {self._round.number} had {len(self.replies)}; `fl-crypt resume` repeats it"
            )
        self._unmasking_log.write_contributors(
            self._round.stage, self._round.number, self.replies.keys()
        )
        return True

    def compute_next_weights(self) -> tuple[Weights, float]:
        """Run the strategy's step on the aggregate. Return its weights, and the mean training loss.

        Raises:
            RunError: If the weights are not finite, or have another shape or dtype.
        """
        aggregate = self.aggregator.compute_result()
        mean_loss = _compute_mean_loss(aggregate)
        weights = self._strategy.step(self._round, aggregate)
        _validate_weights(weights, self._round.layout)
        return weights, mean_loss

    def _load_previous_contributors(self) -> set[int]:
        """Return the clients whose sum an earlier attempt at this round unmasked, if any."""
        if self._unmasking_log is None:
            return set()
        contributors = self._unmasking_log.read_contributors(self._round.stage, self._round.number)
        if not contributors:
            return set()
        logger.info(
            "%s round %d was already unmasked: repeating it with the same %d clients",
            self._round.stage,
            self._round.number,
            len(contributors),
        )
        return contributors

    def _get_broadcast(self, client_id: int) -> Values:
        """Return the values of `Strategy.send`, and count their bytes.

        Raises:
            RunError: If they do not match the channel. Undeclared values are allowed unless arrays.
        """
        values = self._strategy.send(self._round, client_id)
        fields = self._channel.down
        checked_values = {
            name: value for name, value in values.items() if name in fields or _is_array(value)
        }
        try:
            validate_schema(checked_values, fields)
            for name, value in checked_values.items():
                if id(value) not in self._validated_arrays:
                    _validate_finite(name, value)
                    self._validated_arrays[id(value)] = value
        except ProtocolError as error:
            raise RunError(
                f"the strategy's send() does not match the `down` of its channel(): {error}"
            ) from None
        self.bytes_sent += _count_field_bytes(fields)
        return values

    def _serialize(self, array: np.ndarray) -> Array:
        """Serialise `array` only once, so that all clients' messages share one copy."""
        if id(array) not in self._serialized_arrays:
            self._serialized_arrays[id(array)] = (array, Array(array))
        return self._serialized_arrays[id(array)][1]


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0


def _count_field_bytes(fields: Fields) -> int:
    """Return the size that the arrays of `fields` have in a message."""
    return count_serialized_bytes(
        math.prod(field.shape) * np.dtype(field.dtype).itemsize
        for field in fields.values()
        if field.shape
    )


def _move_arrays(values: Values, fields: Fields, device: torch.device) -> Values:
    """Move the float32 arrays to where `device` sums them, and all other values to the host."""
    return {
        name: device_arrays.to_summable(value, device)
        if fields[name].shape and fields[name].dtype == "float32"
        else device_arrays.to_host(value)
        for name, value in values.items()
    }


def _validate_finite(name: str, value: Any) -> None:
    rows = value[None] if _is_array(value) else np.array([value])
    if not device_arrays.is_finite_by_row(rows).all():
        raise create_divergence_error(name)


def _compute_mean_loss(aggregate: Values | list[Values]) -> float:
    """Return the mean training loss per image, from the updates' sum or from their list."""
    updates = aggregate if isinstance(aggregate, list) else [aggregate]
    return sum(update["loss"] for update in updates) / sum(update["examples"] for update in updates)


def _validate_weights(weights: Weights, layout: Layout) -> None:
    """Raise RunError unless `weights` is finite, and has the shapes of `layout`."""
    fields = {
        "parameters": Field((layout.parameters,), "float32"),
        "buffers": Field((layout.buffers,)),
    }
    values = {"parameters": device_arrays.get_parameters(weights), "buffers": weights.buffers}
    try:
        validate_schema(values, fields)
        for name, value in values.items():
            _validate_finite(name, value)
    except ProtocolError as error:
        raise RunError(f"the strategy's step() returned invalid weights: {error}") from None
