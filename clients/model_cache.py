"""The models of one process, into which every client that the process serves loads its weights."""

from collections.abc import Mapping
from functools import lru_cache

from flwr.app import RecordDict

from clients.context import ClientContext
from fl_crypt.config import schema
from fl_crypt.models import adapters, flat
from fl_crypt.models.device import configure_process, select_hardware
from fl_crypt.models.device_arrays import get_parameters
from fl_crypt.modes import VIT, build_models, load_mode, load_state_entries
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.messages import ClientStateRef, FrozenWeightsDigest, RunContext
from fl_crypt.runs.client_state import ClientState
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError, set_default_error_code
from fl_crypt.system.process_state import register_cleanup
from fl_crypt.training.stacked import StackedTrainer


class ModelCache:
    """A run's models on the selected device. It holds nothing that is specific to a client.

    Use `get_model_cache`, which shares one instance between messages.

    Attributes:
        max_cohort_size: Larger cohorts have run out of memory in this process.
    """

    def __init__(self, run_context: RunContext, merged: bool) -> None:
        assert run_context.task is not None
        config = schema.config_from_json(run_context.config)
        with set_default_error_code(ErrorCode.DEVICE_UNAVAILABLE):
            self.hardware = select_hardware(config.device, config.train)
            configure_process(self.hardware)
        mode = load_mode(config)
        with set_default_error_code(ErrorCode.MODEL_UNAVAILABLE):
            self.models = build_models(mode, config, run_context.task, merged=merged)
        self.layouts = {stage: flat.Layout(model) for stage, model in self.models.items()}
        self._frozen_weights_sha256 = adapters.hash_frozen_weights(self.models[VIT])
        self.models.to(self.hardware.device)
        self.max_cohort_size = config.federation.clients
        self._stacked_trainers: dict[str, StackedTrainer] = {}

    def load_weights(self, content: RecordDict) -> None:
        """Call `load_stage_weights` with the records in a request's `content`."""
        weights = {stage: Weights.find_in(content, stage) for stage in self.models}
        self.load_stage_weights(weights, FrozenWeightsDigest.from_records(content))

    def load_stage_weights(
        self, weights_by_stage: Mapping[str, Weights | None], frozen_digest: FrozenWeightsDigest
    ) -> None:
        """Load the given weights, and disable training for all models.

        Raises:
            InputError: If the local frozen weights differ from the server's.
        """
        if frozen_digest.sha256 != self._frozen_weights_sha256:
            raise InputError(
                "the local copy of model.name has different frozen weights than the server's;"
                " install the same checkpoint",
                code=ErrorCode.MODEL_MISMATCH,
            )
        self.models.eval().requires_grad_(False).zero_grad()
        for stage, weights in weights_by_stage.items():
            if weights:
                flat.load_flat_state(self.models[stage], get_parameters(weights), weights.buffers)

    def get_stacked_trainer(self, stage: str, client_count: int) -> StackedTrainer:
        """Return a trainer for `client_count` clients or more. Only the latest one is retained."""
        trainer = self._stacked_trainers.get(stage)
        if trainer is None or trainer.stack.capacity < client_count:
            del trainer
            self._stacked_trainers.clear()
            self._stacked_trainers[stage] = StackedTrainer(self.models[stage], client_count)
        return self._stacked_trainers[stage]

    def limit_cohort_size(self, client_count: int) -> None:
        """Set `max_cohort_size`, and free the memory of the larger cohorts."""
        self.max_cohort_size = client_count
        self._stacked_trainers.clear()

    def load_personalized_weights(self, context: ClientContext, content: RecordDict) -> None:
        """Call `load_weights`, then load the personalised entries of the client in `context`."""
        self.load_weights(content)
        load_state_entries(self.models[VIT], load_client_state(context, content, VIT).personal)


def get_model_cache(run_context: RunContext, *, merged: bool = False) -> ModelCache:
    """Return this process's models for a run, and build them on the first call.

    Only the most recently requested models are retained, until the run ends.

    Args:
        run_context: Identifies the run. Its `task` must be set.
        merged: Whether the models are in the form that is encrypted, without adapters.
    """
    return _build_model_cache(run_context, merged)


def load_client_state(context: ClientContext, content: RecordDict, stage: str) -> ClientState:
    """Load the version of the client's state in `stage` that matches the weights in `content`."""
    state_ref = ClientStateRef.from_records(content)
    checksum = state_ref.checksum_by_stage.get(stage)
    return context.state_store.load(stage, checksum, state_ref.retained_checksums)


@lru_cache(maxsize=1)
def _build_model_cache(run_context: RunContext, merged: bool) -> ModelCache:
    register_cleanup(_build_model_cache.cache_clear)
    return ModelCache(run_context, merged)
