"""Measuring a model's size, FLOPs and inference speed."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware


@torch.no_grad()
def profile_model(model: Classifier, pixels: torch.Tensor, hardware: Hardware) -> dict[str, float]:
    """Measure a model's size and speed.

    Args:
        model: The classifier, on `hardware.device`.
        pixels: A batch in [0, 1]. Throughput is measured on all of it, latency on its first image.
        hardware: Gives the precision of the timed passes.

    Returns:
        `parameters`, `bytes`, `latency_seconds`, `images_per_second`, and `flops`, which is per
        image and counts a multiply-add as two.
    """
    single_image = pixels[:1]
    network_input = model.preprocess(single_image)
    # torch's counter has no formula for oneDNN's linear layer or for the CPU's fused attention.
    formulas = {torch.ops.mkldnn._linear_pointwise: _count_linear_flops}
    flop_counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with sdpa_kernel(SDPBackend.MATH), flop_counter:
        model.network(network_input)
    with hardware.autocast():
        latency_seconds = measure_median_seconds(lambda: model(single_image).cpu())
        batch_seconds = measure_median_seconds(lambda: model(pixels).cpu())
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "flops": flop_counter.get_total_flops(),
        "bytes": sum(tensor.nbytes for tensor in model.state_dict().values()),
        "latency_seconds": latency_seconds,
        "images_per_second": len(pixels) / batch_seconds,
    }


def measure_median_seconds(function: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the median duration of `repeat_count` calls of `function`, after a warm-up call."""
    function()
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _count_linear_flops(
    input_shape: torch.Size, weight_shape: torch.Size, *args: Any, **kwargs: Any
) -> int:
    return 2 * math.prod(input_shape) * weight_shape[0]
