"""The hook of `client=seda`: each client attacks the final models on a few of its test images."""

from collections.abc import Sequence

from torch import nn

from fl_crypt.attacks.table import (
    AttackCounts,
    Budget,
    build_robustness_results,
    get_model_names,
    merge_results,
)
from fl_crypt.config.schema import Config
from fl_crypt.modes import ClientMode
from fl_crypt.protocol.messages import ClientInfo, ProtocolError, QueryType
from fl_crypt.system.errors import RunError
from fl_crypt.system.logs import logger
from fl_crypt.system.progress import get_reporter
from strategies.hooks import Hook
from strategies.server.client_manager import Fault, Query
from strategies.server.context import ServerContext
from strategies.state import ServerState


class ShortRobustness(Hook):
    """Measures the adversarial robustness of each model that has no such results yet.

    Args:
        budget: The attacks. Its `examples` is the number of images over all clients.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        self._budget.select_models(list(models))

    def run(self, server: ServerState) -> None:
        measured_names = get_model_names(server.results.get("robustness", []))
        selected_names = self._budget.select_models(list(server.context.stage_states))
        model_names = tuple(name for name in selected_names if name not in measured_names)
        if not model_names:
            return

        clients = server.context.client_manager.clients
        sample_sizes = _allocate_examples(clients, self._budget.examples)
        client_budgets = {
            client_id: self._budget.model_copy(update={"examples": size, "models": model_names})
            for client_id, size in sample_sizes.items()
        }
        example_count = sum(sample_sizes.values())
        logger.info("Attacking the models on %d test images", example_count)
        get_reporter().start_task("Attacking", example_count)
        client_counts = _request_attacks(server.context, client_budgets)
        new_results = build_robustness_results(client_counts, self._budget, "short")
        server.results.update(merge_results(server.results, new_results))


def _allocate_examples(clients: Sequence[ClientInfo], max_count: int) -> dict[int, int]:
    """Return each client's sample size, in proportion to its test images as in other accuracies."""
    total_count = sum(client.test_examples for client in clients)
    sample_count = min(max_count, total_count)
    sample_sizes = {}
    cumulative_count = 0
    allocated_count = 0
    for client in clients:
        cumulative_count += client.test_examples
        sample_size = cumulative_count * sample_count // total_count - allocated_count
        if sample_size:
            sample_sizes[client.client_id] = sample_size
            allocated_count += sample_size
    return sample_sizes


def _request_attacks(context: ServerContext, budgets: dict[int, Budget]) -> list[AttackCounts]:
    """Send each client its budget, and return the counts. Raise RunError if any client fails."""

    def validate_counts(client_id: int, counts: AttackCounts) -> None:
        budget = budgets[client_id]
        has_valid_entries = all(
            key.model in budget.models and correct_count <= counts.examples
            for key, correct_count in counts.correct
        )
        if counts.examples != budget.examples or not has_valid_entries:
            raise ProtocolError("its counts do not fit the requested models and images")

    weight_records = context.get_weight_records()
    queries = (Query(client_id, budget, weight_records) for client_id, budget in budgets.items())
    replies = context.client_manager.query_clients(
        QueryType.ROBUSTNESS,
        queries,
        AttackCounts,
        step="robustness",
        validate_reply=validate_counts,
    )
    client_counts = []
    for client_id, reply in list(replies):  # wait for all, so that every fault is recorded
        if isinstance(reply, Fault):
            raise RunError(f"client {client_id} could not attack: {reply.reason}")
        client_counts.append(reply)
    return client_counts
