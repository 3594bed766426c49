"""Estimates of how many clients a machine can run concurrently, and with how many threads each."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fl_crypt.config.schema import Config
from fl_crypt.system import environment

_PROCESS_OVERHEAD_BYTES = 800 << 20  # Python and torch
_MODEL_COPIES_PER_CLIENT = 8  # such as weights, gradients, optimiser state and messages
_BYTES_PER_FLOAT = 4
ACTIVATION_BYTES = 80  # per token, block and embedding dimension
_MAX_BUFFERED_REPLY_BYTES = 1 << 30
_PIXELS_PER_PATCH = 16 * 16

_MIN_PARALLEL_CORE_SECONDS = 6  # less work does not amortise another process's imports
_OVERHEAD_SECONDS_PER_CLIENT = 0.1  # its messages and its key
_FLOPS_PER_CORE = 200e9
_MIN_MULTI_GPU_FLOPS = 2e15
_FORWARD_FLOPS = 2  # per token and parameter
_TRAINING_FLOPS = 6
_THREAD_SCALING_EXPONENT = 0.75  # t threads train one client t ** 0.75 times as fast as one does


@dataclass(frozen=True)
class Workload:
    """The size of a run, for estimating its time and memory.

    Attributes:
        config: The run's config.
        example_counts: The number of training examples in each client update of one round.
        parameter_count: The number of parameters of all stages.
        image_size: The side length of the model's input, in pixels.
    """

    config: Config
    example_counts: Sequence[int]
    parameter_count: int
    image_size: int

    @property
    def is_small(self) -> bool:
        """Whether one process would finish the run before further processes had started."""
        overhead_seconds = self.config.federation.clients * _OVERHEAD_SECONDS_PER_CLIENT
        return self._flops / _FLOPS_PER_CORE + overhead_seconds < _MIN_PARALLEL_CORE_SECONDS

    @property
    def occupies_gpus(self) -> bool:
        """Whether a second GPU would save more time than its worker takes to start."""
        return self._flops > _MIN_MULTI_GPU_FLOPS

    def get_max_worker_count(self, memory_bytes: int) -> int:
        """Return how many training processes fit in `memory_bytes`, beside the server."""
        depth_times_width = math.isqrt(self.parameter_count)  # an approximation for ViTs
        batch_token_count = self.config.train.batch_size * self._token_count
        activation_bytes = ACTIVATION_BYTES * batch_token_count * depth_times_width
        model_bytes = _BYTES_PER_FLOAT * self.parameter_count
        return _count_processes(memory_bytes, model_bytes, activation_bytes)

    def get_prefetch_count(self, worker_count: int) -> int:
        """Return how many replies may be buffered. More of them balance uneven shards better."""
        reply_bytes = _BYTES_PER_FLOAT * max(self.parameter_count, 1)
        return max(2 * worker_count, _MAX_BUFFERED_REPLY_BYTES // reply_bytes)

    @property
    def _flops(self) -> int:
        if self.config.train.mode == "head":  # the features are computed once
            flops_per_token = _FORWARD_FLOPS * self.parameter_count
        else:
            epoch_count = self.config.federation.rounds * self.config.train.epochs
            flops_per_token = _TRAINING_FLOPS * epoch_count * self.parameter_count
        return sum(self.example_counts) * self._token_count * flops_per_token

    @property
    def _token_count(self) -> int:
        return self.image_size**2 // _PIXELS_PER_PATCH + 1


def get_max_client_count(model_bytes: int) -> int:
    """Return how many client processes with a model of `model_bytes` fit in the free memory."""
    return _count_processes(environment.get_available_memory(), model_bytes)


def select_thread_count(workload: Workload, core_count: int, max_worker_count: int) -> int:
    """Return the number of threads per client that minimises the estimated time of a round.

    Results depend on the thread count, so it is a function of the run and the machine only. It
    depends neither on `runtime.workers` nor on the memory that is currently free.

    Args:
        workload: The size of the run.
        core_count: The number of cores that all workers share.
        max_worker_count: The limit that the device and the run's classes impose.
    """
    if workload.is_small:
        return core_count
    worker_limit = min(
        max_worker_count,
        core_count,
        len(workload.example_counts),
        workload.get_max_worker_count(environment.get_total_memory()),
    )

    def estimate_round_time(thread_count: int) -> float:
        worker_count = min(worker_limit, core_count // thread_count)
        makespan = _compute_makespan(workload.example_counts, worker_count)
        return makespan / thread_count**_THREAD_SCALING_EXPONENT

    candidates = {core_count // worker_count for worker_count in range(1, worker_limit + 1)}
    return min(sorted(candidates, reverse=True), key=estimate_round_time)  # ties: more threads


def select_worker_count(
    workload: Workload, core_count: int, thread_count: int, max_worker_count: int
) -> int:
    """Return as many workers as the cores and the free memory allow, or 1 for a small workload.

    Args:
        workload: The size of the run.
        core_count: The number of cores that all workers share.
        thread_count: The number of threads of each worker.
        max_worker_count: The limit that the device and the run's classes impose.
    """
    if workload.is_small:
        return 1
    worker_count = min(
        max_worker_count,
        core_count // thread_count,
        workload.config.federation.clients,
        workload.get_max_worker_count(environment.get_available_memory()),
    )
    return max(1, worker_count)


def _count_processes(memory_bytes: int, model_bytes: int, activation_bytes: int = 0) -> int:
    """Return how many client processes fit in `memory_bytes` beside the server, at least 1."""
    process_bytes = (
        _PROCESS_OVERHEAD_BYTES + _MODEL_COPIES_PER_CLIENT * model_bytes + activation_bytes
    )
    return max(1, memory_bytes // process_bytes - 1)


def _compute_makespan(example_counts: Sequence[int], worker_count: int) -> int:
    """Return the busiest worker's number of examples, under longest-job-first scheduling."""
    loads = [0] * worker_count
    for example_count in sorted(example_counts, reverse=True):
        heapq.heapreplace(loads, loads[0] + example_count)
    return max(loads)
