"""Streaming aggregation of the clients' values, and the interface of an aggregation protocol.

Values are added in order of client id, so the floating-point result is reproducible. The protocol
hides from the round loop and the strategy whether a sum is plaintext or secure.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from flwr.app import RecordDict

from fl_crypt.models.device_arrays import copy_as_float64
from fl_crypt.protocol.channel import Fields, Values, unpack_values, validate_values
from fl_crypt.protocol.messages import ProtocolError, Records


class Aggregator(ABC):
    """Aggregates one group of values from the replies of one step.

    Args:
        name: The name under which the clients pack the values, such as `UPDATE_RECORD`.
        fields: The schema of the values.
    """

    def __init__(self, name: str, fields: Fields) -> None:
        self.name = name
        self.fields = fields

    def is_client_ready(self, client_id: int) -> bool:
        """Return whether the client has completed any setup that it needs to send its values."""
        return True

    def create_request_records(self, client_id: int) -> Records:
        """Return any records that the client needs in order to send its values."""
        return {}

    def parse_values(self, content: RecordDict) -> Values:
        """Return the values in a reply, without adding them.

        Raises:
            ProtocolError: If they do not match `fields`, or the example count is invalid.
        """
        values = validate_values(unpack_values(content, self.name), self.fields)
        example_count = values.get("examples", 1)
        if not isinstance(example_count, int) or example_count <= 0:
            raise ProtocolError(f"its example count is {example_count!r}, not a positive integer")
        return values

    @abstractmethod
    def add(self, client_id: int, values: Values) -> None:
        """Add the values that `parse_values` returned for a client."""

    def validate_contributors(self) -> None:  # noqa: B027
        """Raise RunError if the clients that were added are insufficient for a result."""

    @abstractmethod
    def compute_result(self) -> Any:
        """Return the aggregate, which the caller then owns. Call this only once."""


class SumAggregator(Aggregator):
    """Sums plaintext values in float64, in memory that is independent of the client count.

    A value may be a tensor on a device, and a partial sum over a cohort.
    """

    def __init__(self, name: str, fields: Fields) -> None:
        super().__init__(name, fields)
        self._sums: Values = {}

    def add(self, client_id: int, values: Values) -> None:
        for name, value in values.items():
            if name in self._sums:
                self._sums[name] += value
            else:
                self._sums[name] = copy_as_float64(value)

    def compute_result(self) -> Values:
        sums = self._sums
        self._sums = {}
        return sums


class ListAggregator(Aggregator):
    """Collects every client's values in a list, each with the client's id under `client`."""

    def __init__(self, name: str, fields: Fields) -> None:
        super().__init__(name, fields)
        self._client_values: list[Values] = []

    def add(self, client_id: int, values: Values) -> None:
        self._client_values.append(values | {"client": client_id})

    def compute_result(self) -> list[Values]:
        client_values = sorted(self._client_values, key=lambda values: values["client"])
        self._client_values = []
        return client_values


class AggregationProtocol(ABC):
    """Creates the aggregators for sums, and exchanges any additional messages that they need."""

    @abstractmethod
    def create_aggregator(
        self,
        name: str,
        fields: Fields,
        example_counts: Mapping[int, int],
        required_client_ids: Collection[int] = (),
    ) -> Aggregator:
        """Return an aggregator that sums the clients' values.

        Args:
            name: The name under which the clients pack the values.
            fields: The schema of the values.
            example_counts: The image count of each client in the sum, by client id.
            required_client_ids: Clients that must get a request, even if they missed the setup
                that `schedule_aggregation` started.
        """

    def schedule_aggregation(self, name: str, client_ids: Sequence[int]) -> None:  # noqa: B027
        """Announce the next sum called `name`, so that `finish` can include its setup."""

    def prepare(self, step: str, aggregators: Sequence[Aggregator]) -> None:  # noqa: B027
        """Complete the setup of `aggregators`, before their values are requested."""

    def finish(self, step: str, aggregators: Sequence[Aggregator]) -> None:  # noqa: B027
        """Make the results of `aggregators` computable, after all values have been added."""


class PlaintextAggregationProtocol(AggregationProtocol):
    """The server sees each client's values, and needs no additional messages."""

    def create_aggregator(
        self,
        name: str,
        fields: Fields,
        example_counts: Mapping[int, int],
        required_client_ids: Collection[int] = (),
    ) -> Aggregator:
        return SumAggregator(name, fields)
