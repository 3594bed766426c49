"""The size of a cohort, and the assignment of a round's clients to cohorts."""

import heapq
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_crypt.models.device import Hardware
from fl_crypt.runtimes.resources import ACTIVATION_BYTES
from fl_crypt.system.environment import get_available_memory

_MAX_COHORT_SIZE = 128
# The values in one layer's activations: tokens times width. Beyond this, a step of several clients
# is no faster than their separate steps: a CPU's caches overflow, and a GPU is saturated.
_CPU_ACTIVATIONS_PER_THREAD = 200_000
_GPU_ACTIVATIONS = 16_000_000
# On a CPU, the stacked weights beyond which a step is limited by reading them.
_CPU_STACKED_PARAMETERS = 8_000_000
_BYTES_PER_PARAMETER = 4 * 9  # weights, two gradients, Adam's moments, casts, the update, terms
_MAX_MEMORY_FRACTION = 0.7
_CNN_ACTIVATIONS = 100_000  # per image, for a model that is not a ViT
_CNN_DEPTH = 8


def select_cohort_size(model: nn.Module, batch_size: int, hardware: Hardware) -> int:
    """Return the size for `runtime.cohort_size=auto`. It needs a stackable `model`."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    activation_count, depth = _estimate_activations(model)
    activation_count *= batch_size
    if hardware.device.type == "cpu":
        limits = [
            _CPU_ACTIVATIONS_PER_THREAD * hardware.thread_count // activation_count,
            _CPU_STACKED_PARAMETERS // parameter_count,
        ]
    else:
        client_bytes = (
            _BYTES_PER_PARAMETER * parameter_count + ACTIVATION_BYTES * activation_count * depth
        )
        fitting_count = int(_MAX_MEMORY_FRACTION * _get_free_memory(hardware.device) / client_bytes)
        # A power of two, so that a small change in the free memory rarely changes the result.
        limits = [_GPU_ACTIVATIONS // activation_count, 2 ** int(math.log2(max(1, fitting_count)))]
    return max(1, min(_MAX_COHORT_SIZE, *limits))


def select_evaluation_batch_size(model: nn.Module, hardware: Hardware) -> int:
    """Return the batch size for one pass of `model` over many clients' images."""
    activation_count, _ = _estimate_activations(model)
    is_cpu = hardware.device.type == "cpu"
    limit = _CPU_ACTIVATIONS_PER_THREAD * hardware.thread_count if is_cpu else _GPU_ACTIVATIONS
    return max(hardware.eval_batch_size, limit // activation_count)


def assign_cohorts(
    example_counts: Mapping[int, int], max_size: int, parallelism: int, *, equal_sizes: bool
) -> list[list[int]]:
    """Return cohorts of client ids, each in descending order of example count.

    Clients of similar size share a cohort, so that few of its steps lack a client.

    Args:
        example_counts: By the id of each client that trains.
        max_size: The maximum number of clients in a cohort. With 1, the cohorts are in order of id,
            as the replies to messages are.
        parallelism: The clients are first divided into this many groups of similar total size.
        equal_sizes: Whether all clients of a cohort must have the same example count.
    """
    if max_size == 1:
        return [[client_id] for client_id in sorted(example_counts)]
    groups: list[list[int]] = [[] for _ in range(parallelism)]
    loads = [(0, index) for index in range(parallelism)]
    for client_id in sorted(example_counts, key=lambda key: (-example_counts[key], key)):
        load, index = loads[0]
        groups[index].append(client_id)
        heapq.heapreplace(loads, (load + example_counts[client_id], index))
    if equal_sizes:
        groups = [
            list(run) for group in groups for _, run in itertools.groupby(group, example_counts.get)
        ]
    return [
        cohort.tolist()
        for group in groups
        if group
        for cohort in np.array_split(group, math.ceil(len(group) / max_size))
    ]


def _estimate_activations(model: Any) -> tuple[int, int]:
    """Return the number of values in one layer's output for one image, and the model's depth."""
    if isinstance(model, nn.ModuleList):  # the heads, on cached features
        return sum(max(parameter.shape) for parameter in model.parameters()), 1
    patch_count = getattr(getattr(model, "patch_embed", None), "num_patches", None)
    if not (patch_count and hasattr(model, "embed_dim") and hasattr(model, "blocks")):
        return _CNN_ACTIVATIONS, _CNN_DEPTH
    return (patch_count + 1) * model.embed_dim, len(model.blocks)


def _get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can allocate on an accelerator."""
    if device.type != "cuda":  # MPS shares the host's memory
        return get_available_memory() // 2
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
