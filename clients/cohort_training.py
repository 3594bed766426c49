"""The updates of a cohort of clients, computed in one call and without messages."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from clients.context import ClientContext
from clients.model_cache import get_model_cache
from clients.update import LocalTrainer, create_local_round
from fl_crypt.methods.cohort import Cohort, SingleClientCohort, StackedCohort
from fl_crypt.methods.factory import load_strategy
from fl_crypt.methods.strategy import add_standard_fields
from fl_crypt.models import device_arrays
from fl_crypt.modes import CohortMode, LocalRound, load_mode
from fl_crypt.protocol.channel import Values, create_divergence_error, validate_schema
from fl_crypt.protocol.cohorts import CohortMember, TrainResult, TrainTask
from fl_crypt.protocol.messages import ProtocolError, TrainReply
from fl_crypt.runs.client_state import ClientState, ClientStateStore
from fl_crypt.runs.error_log import log_exception
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import get_error_code
from fl_crypt.system.logs import logger


class CohortTrainer:
    """Executes one `TrainTask`.

    Args:
        context: That of any client, for the config and the shards.
        task: The weights, the round and the clients.
    """

    def __init__(self, context: ClientContext, task: TrainTask) -> None:
        self._context = context
        self._task = task
        self._stage = task.request.stage
        self._result = TrainResult()

    def run(self) -> TrainResult:
        """Return the clients' updates and metadata. No client's failure affects another client."""
        self._train_or_bisect(self._task.members)
        return self._result

    def _train_or_bisect(self, members: Sequence[CohortMember]) -> None:
        """Train `members` together or, if that fails, each half of them separately."""
        model_cache = None
        try:
            model_cache = get_model_cache(self._context.run_context)
            if len(members) <= model_cache.max_cohort_size:
                self._train_members(members)
                return
        except (Exception, SystemExit) as error:
            if len(members) == 1:
                client_id = members[0].client_id
                log_exception(error, "train", self._get_state_store(client_id).directory)
                self._result.failures[client_id] = get_error_code(error)
                return
            is_out_of_memory = get_error_code(error) == ErrorCode.OUT_OF_MEMORY
            if model_cache and is_out_of_memory:
                model_cache.limit_cohort_size((len(members) + 1) // 2)
            # The text of an exception may be private, and the log is not.
            cause = "ran out of memory" if is_out_of_memory else f"raised {type(error).__name__}"
            logger.warning("A cohort of %d clients %s: repeating it in halves", len(members), cause)
        # Outside the handler, whose traceback would keep the cohort's tensors alive.
        middle = (len(members) + 1) // 2
        self._train_or_bisect(members[:middle])
        self._train_or_bisect(members[middle:])

    def _train_members(self, members: Sequence[CohortMember]) -> None:
        """Add the outcome for `members` to the result, or raise without changing it."""
        config = self._context.config
        model_cache = get_model_cache(self._context.run_context)
        model_cache.load_stage_weights(self._task.weights, self._task.frozen_digest)
        mode = load_mode(config)
        strategy = load_strategy(config)
        local_rounds = [self._create_local_round(member) for member in members]
        start = self._task.weights[self._stage]
        layout = model_cache.layouts[self._stage]
        device = model_cache.hardware.device

        cohort: Cohort
        if len(local_rounds) == 1:
            local_rounds[0].model.train().requires_grad_(True)
            trainer = LocalTrainer(self._context, mode, layout)
            cohort = SingleClientCohort(
                local_rounds[0], start, layout, device, trainer.train_on_device
            )
            updates = strategy.contribute_cohort(cohort)
            losses = [trainer.first_result[1] if trainer.first_result else 0.0]
        else:
            assert isinstance(mode, CohortMode)
            stacked_trainer = model_cache.get_stacked_trainer(self._stage, len(local_rounds))
            cohort = StackedCohort(local_rounds, start, layout, mode, stacked_trainer)
            updates = strategy.contribute_cohort(cohort)
            losses = cohort.first_losses or [0.0] * len(local_rounds)
        updates |= {"examples": cohort.example_counts, "loss": cohort.example_counts * losses}

        fields = add_standard_fields(strategy.channel(layout)).up
        validate_schema({name: values[0] for name, values in updates.items()}, fields)
        errors = _find_diverged_rows(updates)
        valid_rows = [row for row in range(len(local_rounds)) if row not in errors]
        replies = {
            local_rounds[row].client: self._store_state(local_rounds[row]) for row in valid_rows
        }
        if strategy.needs == "sum":
            row_groups = [valid_rows] if valid_rows else []
        else:
            row_groups = [[row] for row in valid_rows]
            device = torch.device("cpu")
        sums = [
            (local_rounds[rows[0]].client, _sum_rows(updates, rows, device)) for rows in row_groups
        ]

        self._result.updates += sums
        self._result.replies |= replies
        self._result.failures |= {local_rounds[row].client: error for row, error in errors.items()}

    def _create_local_round(self, member: CohortMember) -> LocalRound:
        client_id, state_ref, received = member
        state = self._get_state_store(client_id).load(
            self._stage, state_ref.checksum_by_stage.get(self._stage), state_ref.retained_checksums
        )
        data = self._context.shards[client_id].train
        return create_local_round(
            self._context, self._task.request, client_id, data, received, state
        )

    def _store_state(self, local_round: LocalRound) -> TrainReply:
        state = ClientState(local_round.state, local_round.personal)
        checksum = self._get_state_store(local_round.client).save(
            self._stage, local_round.number, state
        )
        return TrainReply(machine=str(local_round.hardware), state=checksum)

    def _get_state_store(self, client_id: int) -> ClientStateStore:
        return ClientStateStore.from_run_directory(
            Path(str(self._context.config.output_dir)), client_id
        )


def _find_diverged_rows(updates: Values) -> dict[int, ProtocolError]:
    """Return an error for each client with a value that is not finite, by row."""
    errors: dict[int, ProtocolError] = {}
    for name, values in updates.items():
        for row in np.flatnonzero(~device_arrays.is_finite_by_row(values)).tolist():
            errors.setdefault(row, create_divergence_error(name))
    return errors


def _sum_rows(updates: Values, rows: list[int], device: torch.device) -> Values:
    """Return the float64 sum of `rows`. A single row keeps its dtype, as in a message."""
    sums = {}
    for name, values in updates.items():
        matrix = device_arrays.to_summable(values, device) if torch.is_tensor(values) else values
        total = (
            matrix[rows[0]] if len(rows) == 1 else device_arrays.copy_as_float64(matrix[rows[0]])
        )
        for row in rows[1:]:
            total += matrix[row]
        sums[name] = total.item() if isinstance(total, np.generic) else total
    return sums
