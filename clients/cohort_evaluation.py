"""The evaluation of a shared model on many clients' images, in one pass and without messages."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clients.context import ClientContext
from clients.model_cache import get_model_cache
from clients.update import predict_logits
from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.metrics.classification import compute_metric_totals
from fl_crypt.protocol.channel import validate_values
from fl_crypt.protocol.cohorts import EvaluateResult, EvaluateTask
from fl_crypt.protocol.metric_fields import get_metric_fields
from fl_crypt.system.identity_cache import IdentityCache
from fl_crypt.training.loops import evaluate_logits


class _PooledSplit(NamedTuple):
    """The concatenated images of the clients that have any, and each one's number of them."""

    split: Split
    client_ids: list[int]
    example_counts: np.ndarray


_pooled_splits: IdentityCache[_PooledSplit] = IdentityCache()


def evaluate_cohort(context: ClientContext, task: EvaluateTask) -> EvaluateResult:
    """Return each client's counts, and the sum of their metric totals.

    Args:
        context: That of any client, for the config and the shards.
        task: Its clients must have at least one image in the requested split.

    Raises:
        ProtocolError: If a total is not finite.
    """
    pooled = _get_pooled_split(context.shards, task)
    model_cache = get_model_cache(context.run_context)
    model_cache.load_stage_weights(task.weights, task.frozen_digest)
    hardware = replace(model_cache.hardware, eval_batch_size=task.batch_size)
    logits = predict_logits(
        context.config, model_cache.models, hardware, pooled.split, task.request
    )

    labels = pooled.split.labels
    totals = compute_metric_totals(logits.numpy(), labels)
    validate_values(totals, get_metric_fields(logits.shape[1]))
    is_correct = logits.argmax(dim=1).numpy() == labels
    first_indices = pooled.example_counts.cumsum() - pooled.example_counts
    correct_counts = np.add.reduceat(is_correct, first_indices, dtype=int)
    counts = zip(pooled.example_counts.tolist(), correct_counts.tolist(), strict=True)
    return EvaluateResult(
        counts=dict(zip(pooled.client_ids, counts, strict=True)),
        confusion=evaluate_logits(logits, pooled.split).confusion,
        totals=totals,
    )


def _get_pooled_split(shards: list[Dataset], task: EvaluateTask) -> _PooledSplit:
    """Return the same object in every round, so that its cached features stay in memory."""
    request = task.request
    pooled_by_key = _pooled_splits.get_entries(shards[0])
    key = (task.client_ids, request.validation, request.fraction)
    if key not in pooled_by_key:
        splits = {}
        for client_id in task.client_ids:
            split = shards[client_id].splits["validation" if request.validation else "test"]
            if len(split):
                splits[client_id] = split.select(slice(math.ceil(request.fraction * len(split))))
        example_counts = np.array([len(split) for split in splits.values()])
        pooled = Split.concatenate(list(splits.values()))
        pooled_by_key[key] = _PooledSplit(pooled, list(splits), example_counts)
    return pooled_by_key[key]
