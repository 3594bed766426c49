"""`strategy=krum`: Byzantine-robust aggregation with Flower's Krum."""

from collections.abc import Iterable

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid, strategy
from pydantic import NonNegativeInt

from fl_crypt.config.schema import Config
from fl_crypt.methods.flower_adapter import PARAMETERS_KEY
from fl_crypt.protocol.arrays import view_as_numpy
from fl_crypt.protocol.messages import get_record
from fl_crypt.system.errors import InputError, RunError
from fl_crypt.system.logs import logger


class Krum(strategy.Krum):
    """Selects the update that is closest to its nearest neighbours (Blanchard et al. 2017).

    Flower's Krum gets the updates instead of the weights. It computes distances from float32 norms,
    and with whole weights the rounding error would exceed the distances.

    Args:
        config: The run's settings.
        num_malicious_nodes: The number of Byzantine clients to tolerate. None is the maximum that
            each round's reply count allows.
    """

    def __init__(self, config: Config, num_malicious_nodes: NonNegativeInt | None) -> None:
        self._configured_byzantine_count = num_malicious_nodes
        self._clients_per_round = config.federation.clients_per_round
        super().__init__(num_malicious_nodes=self._get_byzantine_count(self._clients_per_round))
        problem = self._describe_client_shortage(self._clients_per_round)
        if problem:
            raise InputError(problem)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._global_parameters = view_as_numpy(arrays[PARAMETERS_KEY])
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        problem = self._describe_client_shortage(len(replies))
        if problem:
            raise RunError(f"{problem}; `fl-crypt resume` repeats round {server_round}")
        self.num_malicious_nodes = self._get_byzantine_count(len(replies))
        if self.num_malicious_nodes < self._get_byzantine_count(self._clients_per_round):
            logger.warning(
                "With %d replies in round %d, Krum tolerates only %d Byzantine clients",
                len(replies),
                server_round,
                self.num_malicious_nodes,
            )

        for reply in replies:
            arrays = get_record(reply.content, "arrays", ArrayRecord)
            update = view_as_numpy(arrays[PARAMETERS_KEY]) - self._global_parameters
            reply.content["arrays"] = ArrayRecord({PARAMETERS_KEY: Array(update)})
        selected, metrics = super().aggregate_train(server_round, replies)
        assert selected
        parameters = self._global_parameters + view_as_numpy(selected[PARAMETERS_KEY])
        return ArrayRecord({PARAMETERS_KEY: Array(parameters)}), metrics

    def _get_byzantine_count(self, client_count: int) -> int:
        """Return how many Byzantine clients a round of `client_count` clients must tolerate."""
        if self._configured_byzantine_count is not None:
            return self._configured_byzantine_count
        return max(0, (client_count - 3) // 2)

    def _describe_client_shortage(self, client_count: int) -> str | None:
        """Return an error message if `client_count` is below Krum's minimum of 2f + 3."""
        byzantine_count = self._get_byzantine_count(client_count)
        min_client_count = 2 * byzantine_count + 3
        if client_count >= min_client_count:
            return None
        return (
            f"Krum with strategy.num_malicious_nodes={byzantine_count} needs {min_client_count}"
            f" clients in a round, not {client_count}"
        )
