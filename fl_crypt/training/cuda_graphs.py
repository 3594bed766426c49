"""Forward and backward passes as CUDA graphs, without which a GPU waits for Python."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

# Capturing a graph takes about as long as this many replays save.
MIN_GRAPHED_STEP_COUNT = 8


class _Capture(NamedTuple):
    function: Callable[..., Any]  # keeps the tensors alive that the graph reads
    graph: Any
    inputs: list[torch.Tensor]
    outputs: Any


class GraphCache:
    """Captures a function once for each combination of input shapes, and then replays it.

    All graphs share their memory, so a call's result is valid only until the next call.
    """

    def __init__(self) -> None:
        self._captures: dict[Hashable, _Capture | None] = {}
        self._memory_pool: Any = None

    def run(
        self, function: Callable[..., Any], inputs: Sequence[torch.Tensor], key: Hashable = None
    ) -> Any:
        """Return `function(*inputs)`.

        Args:
            function: For one `key` and equal input shapes, it must always launch the same kernels,
                on the same tensors apart from `inputs`.
            inputs: Tensors on the current CUDA device.
            key: Distinguishes functions.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        if key not in self._captures:  # an eager call initialises the libraries, and compiles
            self._captures[key] = None
            return function(*inputs)

        capture = self._captures[key] or self._capture(function, inputs)
        self._captures[key] = capture
        for static_input, values in zip(capture.inputs, inputs, strict=True):
            static_input.copy_(values)
        capture.graph.replay()
        return capture.outputs

    def _capture(self, function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> _Capture:
        static_inputs = [torch.empty_like(tensor) for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        # The default capture stream belongs to the device of the process's first capture.
        stream = torch.cuda.Stream()
        self._memory_pool = self._memory_pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._memory_pool, stream, capture_error_mode="thread_local"):
            outputs = function(*static_inputs)
        return _Capture(function, graph, static_inputs, outputs)
