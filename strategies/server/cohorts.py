"""Serving a round's requests with cohort tasks instead of messages, wherever that is possible."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.serverapp import Grid
from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.methods.factory import RunComponents, load_strategy
from fl_crypt.methods.strategy import supports_cohorts
from fl_crypt.models.device import select_hardware
from fl_crypt.models.stacked import has_batch_norm
from fl_crypt.modes import ClientMode, CohortMode
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Values
from fl_crypt.protocol.cohorts import (
    CohortMember,
    EvaluateResult,
    EvaluateTask,
    TrainResult,
    TrainTask,
)
from fl_crypt.protocol.messages import EvaluateRequest, FrozenWeightsDigest, TrainRequest
from fl_crypt.runs.store import StoredRun
from fl_crypt.runtimes import cohort_plan
from fl_crypt.runtimes.process_pool import ProcessPoolGrid
from fl_crypt.system.logs import logger
from strategies.server.client_manager import ClientManager


class _StagePlan(NamedTuple):
    cohort_size: int
    stacking_conflict: str | None
    needs_equal_sizes: bool
    evaluation_batch_size: int


class CohortScheduler:
    """Divides requests into cohort tasks, and has the in-process runtime execute them.

    Args:
        grid: Its `cohort_options` must be set.
        run: A run for which `describe_message_requirement` returns None.
        client_manager: Provides the run context and the clients' sizes.
        components: The client mode and its models.

    Attributes:
        device: The device on which the clients train, and on which their updates are added.
    """

    def __init__(
        self,
        grid: Grid,
        run: StoredRun,
        client_manager: ClientManager,
        components: RunComponents,
    ) -> None:
        assert isinstance(grid, ProcessPoolGrid) and grid.cohort_options
        assert isinstance(components.mode, CohortMode)
        self._grid = grid
        self._options = grid.cohort_options
        self._run = run
        self._client_manager = client_manager
        self._mode = components.mode
        self._strategy = load_strategy(run.config)
        self._hardware = select_hardware(run.config.device, run.config.train)
        self.device = self._hardware.device
        self._plans = {
            stage: self._plan_stage(stage, model) for stage, model in components.models.items()
        }
        self._logged_stages: set[str] = set()
        self._evaluation_ranges: dict[bool, list[tuple[range, int]]] = {}  # by `validation`

    def train(
        self,
        request: TrainRequest,
        weights: dict[str, Weights],
        client_ids: Sequence[int],
        get_received: Callable[[int], Values],
    ) -> Iterator[TrainResult]:
        """Yield the result of each cohort of `client_ids`, in an order that is reproducible."""
        clients = self._client_manager.clients
        example_counts = {client_id: clients[client_id].train_examples for client_id in client_ids}
        members = {
            client_id: CohortMember(
                client_id, self._run.get_state_ref(client_id), get_received(client_id)
            )
            for client_id in sorted(client_ids)
        }
        cohorts = cohort_plan.assign_cohorts(
            example_counts,
            self._get_cohort_size(request.stage),
            # An explicit size is not reduced in order to occupy more workers.
            self._options.parallelism if self._options.size == "auto" else 1,
            equal_sizes=self._plans[request.stage].needs_equal_sizes,
        )
        return self._grid.run_tasks(
            TrainTask(
                **self._get_task_fields(weights),
                example_count=sum(example_counts[client_id] for client_id in cohort),
                request=request,
                members=[members[client_id] for client_id in cohort],
            )
            for cohort in cohorts
        )

    def evaluate(
        self, request: EvaluateRequest, weights: dict[str, Weights]
    ) -> list[EvaluateResult] | None:
        """Return results that cover every client, or None if the clients need messages."""
        if self._strategy.personal or not self._mode.predicts_images_independently(request.stage):
            return None
        tasks = (
            EvaluateTask(
                **self._get_task_fields(weights),
                example_count=example_count,
                request=request,
                client_ids=client_ids,
                batch_size=self._plans[request.stage].evaluation_batch_size,
            )
            for client_ids, example_count in self._get_evaluation_ranges(request.validation)
        )
        results = list(self._grid.run_tasks(tasks))
        return results if all(results) else None

    def _plan_stage(self, stage: str, model: nn.Module) -> _StagePlan:
        conflict = self._mode.describe_stacking_conflict(stage, model)
        cohort_size = 1 if conflict else self._options.size
        if cohort_size == "auto":
            batch_size = self._mode.get_batch_size(stage)
            computed_model = self._mode.get_computed_part(stage, model)
            cohort_size = cohort_plan.select_cohort_size(computed_model, batch_size, self._hardware)
        return _StagePlan(
            cohort_size=cohort_size,
            stacking_conflict=conflict,
            needs_equal_sizes=has_batch_norm(model),
            evaluation_batch_size=cohort_plan.select_evaluation_batch_size(model, self._hardware),
        )

    def _get_cohort_size(self, stage: str) -> int:
        """Return the stage's cohort size, and log it once. A resume keeps an automatic size."""
        plan = self._plans[stage]
        cohort_size = plan.cohort_size
        if self._options.size == "auto":
            stored_sizes = self._run.manifest.stages[stage].cohort_sizes
            cohort_size = stored_sizes.setdefault(str(self._hardware), cohort_size)
        if stage not in self._logged_stages:
            self._logged_stages.add(stage)
            if cohort_size > 1:
                size = min(cohort_size, self._run.config.federation.clients_per_round)
                logger.info("%s trains in stacked cohorts of up to %d clients", stage, size)
            else:
                reason = plan.stacking_conflict or "runtime.cohort_size=1"
                if self._options.size == "auto" and not plan.stacking_conflict:
                    reason = "stacking this model is no faster on this device"
                logger.info("%s trains in cohorts of one client: %s", stage, reason)
        return cohort_size

    def _get_evaluation_ranges(self, is_validation: bool) -> list[tuple[range, int]]:
        """Return ranges of client ids with similar, positive image counts, and those counts."""
        if is_validation not in self._evaluation_ranges:
            sizes = [
                info.validation_examples if is_validation else info.test_examples
                for info in self._client_manager.clients
            ]
            offsets = np.cumsum([0, *sizes])
            targets = np.linspace(0, offsets[-1], self._options.parallelism + 1)
            bounds = np.searchsorted(offsets, targets).tolist()
            self._evaluation_ranges[is_validation] = [
                (range(start, stop), int(offsets[stop] - offsets[start]))
                for start, stop in itertools.pairwise(bounds)
                if offsets[stop] > offsets[start]
            ]
        return self._evaluation_ranges[is_validation]

    def _get_task_fields(self, weights: dict[str, Weights]) -> dict[str, Any]:
        return {
            "run_context": self._client_manager.run_context,
            "frozen_digest": FrozenWeightsDigest(sha256=self._run.results_dict["fixed_sha256"]),
            "weights": weights,
        }


def describe_message_requirement(
    grid: Grid, config: Config, mode: ClientMode, *, is_secure: bool
) -> str | None:
    """Return why each client needs a message of its own, or None if cohorts can serve the run."""
    if not isinstance(grid, ProcessPoolGrid):
        return "the runtime has separate ClientApps"
    if grid.cohort_options is None:
        return "runtime.cohort_size=null"
    if is_secure:
        return "under secure aggregation, each client masks its own update"
    if config.privacy:
        return "under DP-SGD, each client keeps its own ledger"
    if not vars(type(mode)).get("supports_cohorts"):
        return f"the client mode {type(mode).__name__} is not built in"
    strategy = load_strategy(config)
    if not supports_cohorts(strategy):
        return f"the strategy {type(strategy).__name__} overrides contribute"
    return None
