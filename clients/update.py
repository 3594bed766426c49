"""The client's side of a round: evaluate the global model, compute a model update, or both.

The client mode and the strategy are constructed for each request. One process may serve several
clients, and no attribute may carry data from one client to the next.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from flwr.app import RecordDict
from torch import nn

from clients.context import ClientContext
from clients.model_cache import get_model_cache, load_client_state
from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Split
from fl_crypt.methods.factory import load_head_init_strategy, load_strategy
from fl_crypt.methods.lda_head_init import HEAD_INIT_ROUND
from fl_crypt.methods.strategy import ClientRound, add_standard_fields
from fl_crypt.metrics.classification import compute_metric_totals
from fl_crypt.models import flat
from fl_crypt.models.device import Hardware, trim_heap
from fl_crypt.modes import ClientMode, LocalRound, load_mode
from fl_crypt.privacy.accounting import record_local_round
from fl_crypt.privacy.dp_validation import validate_dp_compatibility
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import (
    BROADCAST_RECORD,
    METRICS_RECORD,
    UPDATE_RECORD,
    Fields,
    Values,
    pack_values,
    unpack_values,
)
from fl_crypt.protocol.messages import (
    EvaluateRequest,
    MaskingRequest,
    Records,
    TrainReply,
    TrainRequest,
)
from fl_crypt.protocol.metric_fields import get_metric_fields
from fl_crypt.runs.client_state import ClientState
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import ClientRejectedError
from fl_crypt.system.seeding import derive_seed
from fl_crypt.training.loops import Steps, evaluate_logits


def run_client_update(client: ClientContext, content: RecordDict) -> Records:
    """Handle a round's message. An evaluation precedes training, so both use the same weights.

    Args:
        client: The recipient.
        content: The global weights, with an `EvaluateRequest`, a `TrainRequest`, or both.

    Returns:
        The content of the reply.
    """
    reply: Records = {}
    with np.errstate(all="ignore"):  # the server reports values that have diverged
        evaluate_request = EvaluateRequest.find_in(content)
        if evaluate_request:
            reply |= _evaluate_model(client, content, evaluate_request)
        train_request = TrainRequest.find_in(content)
        if train_request:
            reply |= _compute_model_update(client, content, train_request)
    return reply


def _evaluate_model(
    client: ClientContext, content: RecordDict, request: EvaluateRequest
) -> Records:
    """Return the classification counts, and this client's part of the metrics' sum."""
    model_cache = get_model_cache(client.run_context)
    model_cache.load_personalized_weights(client, content)
    split = client.data.splits["validation" if request.validation else "test"]
    split = split.select(slice(math.ceil(request.fraction * len(split))))  # it is already shuffled
    logits = torch.empty(0, len(client.data.classes))
    if len(split):
        hardware = model_cache.hardware
        logits = predict_logits(client.config, model_cache.models, hardware, split, request)

    is_secure = client.run_context.secure
    counts = evaluate_logits(logits, split)
    if is_secure:  # the confusion matrix reveals the label counts, so it is masked instead
        counts = counts.model_copy(update={"confusion": []})
    totals = compute_metric_totals(logits.numpy(), split.labels, confusion=is_secure)
    fields = get_metric_fields(logits.shape[1], confusion=is_secure)
    return counts.to_records() | _pack_summands(client, content, METRICS_RECORD, totals, fields)


def predict_logits(
    config: Config,
    models: nn.ModuleDict,
    hardware: Hardware,
    split: Split,
    request: EvaluateRequest,
) -> torch.Tensor:
    """Return the logits of a non-empty `split`, at the precision that `request` asks for."""
    if request.exact:
        hardware = replace(hardware, bf16=False)
    with hardware.use_full_precision() if request.exact else hardware.autocast():
        return load_mode(config).predict(request.stage, models, split, hardware)


def _compute_model_update(
    client: ClientContext, content: RecordDict, request: TrainRequest
) -> Records:
    """Run the strategy's `contribute`, store the client's state, and return the model update."""
    config = client.config
    stage = request.stage
    is_head_init = request.round_number == HEAD_INIT_ROUND
    model_cache = get_model_cache(client.run_context)
    mode = load_mode(config)
    if config.privacy:
        validate_dp_compatibility(config, mode, model_cache.models)
        if is_head_init:
            raise ClientRejectedError(
                "its epsilon would not cover the LDA head's feature statistics",
                code=ErrorCode.NOT_COVERED_BY_DP,
            )

    # Load the global weights and the client's own state.
    model_cache.load_weights(content)
    state = load_client_state(client, content, stage)
    global_weights = Weights.find_in(content, stage)
    assert global_weights
    received = unpack_values(content, BROADCAST_RECORD)
    local_round = create_local_round(
        client, request, client.client_id, client.data.train, received, state
    )
    local_round.model.train().requires_grad_(True)

    # The strategy computes the update, and calls the trainer as often as it needs.
    layout = model_cache.layouts[stage]
    trainer = LocalTrainer(client, mode, layout)
    strategy = load_head_init_strategy(config) if is_head_init else load_strategy(config)
    update = strategy.contribute(
        ClientRound(local_round, mode, global_weights, layout, trainer.train)
    )
    example_count, mean_loss = trainer.first_result or (len(local_round.data), 0.0)
    update |= {"examples": example_count, "loss": example_count * mean_loss}
    fields = add_standard_fields(strategy.channel(layout)).up

    state_checksum = client.state_store.save(stage, request.round_number, state)
    reply = TrainReply(machine=str(model_cache.hardware), state=state_checksum)
    return _pack_summands(client, content, UPDATE_RECORD, update, fields) | reply.to_records()


def create_local_round(
    context: ClientContext,
    request: TrainRequest,
    client_id: int,
    data: Split,
    received: Values,
    state: ClientState,
) -> LocalRound:
    """Return the local round of `client_id`, with the models of this process.

    Args:
        context: That of any client of the run.
        request: Gives the stage and the round number.
        client_id: The client that trains.
        data: Its training split.
        received: The values that the strategy sent to it.
        state: Its stored state, which the local round updates in place.
    """
    model_cache = get_model_cache(context.run_context)
    return LocalRound(
        stage=request.stage,
        number=request.round_number,
        client=client_id,
        data=data,
        models=model_cache.models,
        hardware=model_cache.hardware,
        seed=derive_seed(context.config.seed, request.stage, request.round_number, client_id),
        received=received,
        state=state.values,
        personal=state.personal,
    )


class LocalTrainer:
    """Implements `ClientRound.train`, with DP-SGD if the run uses it.

    Attributes:
        first_result: The image count and the mean loss of the first call, which the update reports.
            None if the strategy has not trained.
    """

    def __init__(self, client: ClientContext, mode: ClientMode, layout: flat.Layout) -> None:
        self.first_result: tuple[int, float] | None = None
        self._client = client
        self._mode = mode
        self._parameter_bytes = layout.parameters * torch.float32.itemsize

    def train(self, local_round: LocalRound) -> tuple[np.ndarray, np.ndarray]:
        """Train `local_round.model` in place, and return its flat parameters and buffers."""
        parameters, buffers = self.train_on_device(local_round)
        return parameters.cpu().numpy(), buffers

    def train_on_device(self, local_round: LocalRound) -> tuple[torch.Tensor, np.ndarray]:
        """Like `train`, but leave the parameters on the model's device."""
        if self._client.config.privacy:
            local_round = replace(local_round, private_steps=self._create_dp_steps(local_round))
        mean_loss = self._mode.train(local_round)
        if self.first_result is None:
            self.first_result = (len(local_round.data), mean_loss)
        trim_heap(self._parameter_bytes)
        buffers = flat.flatten_buffers(flat.get_persistent_buffers(local_round.model))
        return flat.flatten_parameters(local_round.model), buffers

    def _create_dp_steps(self, local_round: LocalRound) -> Steps:
        """Record one local round in the privacy ledger, and return the steps that it covers."""
        from fl_crypt.privacy.dp_sgd import DPSteps  # Opacus takes a second to import

        config = self._client.config
        assert config.privacy
        state = record_local_round(self._client.ledger_path, config, len(local_round.data))
        return DPSteps(local_round.model, state, config.privacy.clipping_norm, config.train)


def _pack_summands(
    client: ClientContext, content: RecordDict, name: str, values: Values, fields: Fields
) -> Records:
    """Pack `values` for the server's aggregator called `name`.

    Under secure aggregation they are always masked: a request without a `MaskingRequest` fails.
    """
    if client.run_context.secure:
        request = MaskingRequest.from_records(content, MaskingRequest.get_record_name(name))
        values = client.secagg_client.mask_values(values, fields, request)
    return pack_values(name, values)
