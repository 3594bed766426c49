"""`runtime=inprocess`, the default: no Flower processes, and parallel clients where they fit."""

import logging
import os
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Literal

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid
from pydantic import PositiveInt

from fl_crypt.config.schema import Config, config_to_dict, flatten_config
from fl_crypt.data.dataset import Dataset
from fl_crypt.protocol.cohorts import CohortOptions
from fl_crypt.protocol.messages import get_task
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.results import Results
from fl_crypt.runtimes.base import (
    CLIENT_APP,
    SERVER_APP,
    Runtime,
    build_run_config,
    replace_thread_count,
)
from fl_crypt.runtimes.grid import RUN_ID, SERVER_NODE_ID
from fl_crypt.runtimes.preflight import prepare_shards
from fl_crypt.runtimes.process_pool import ProcessPoolGrid
from fl_crypt.runtimes.resources import Workload, select_thread_count, select_worker_count
from fl_crypt.runtimes.worker_process import WorkerProcess
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger

# Assumed until the models are built.
_MIN_PRETRAINED_PARAMETER_COUNT = 5_000_000
_DEFAULT_IMAGE_SIZE = 224
_VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


class InProcess(Runtime):
    """Runs the server in the calling process, which is also the first of the clients' workers.

    Args:
        workers: The number of processes that train concurrently. None selects it from the size of
            the run, the cores, the GPUs and the free memory.
        cohort_size: The maximum number of clients that train as one batched computation. "auto"
            selects it from the model and the device. None sends each client a message instead.
    """

    def __init__(
        self,
        workers: PositiveInt | None = None,
        cohort_size: PositiveInt | Literal["auto"] | None = None,
    ) -> None:
        self._cohort_size = cohort_size
        self._requested_worker_count = workers

    def resolve_threads(self, config: Config) -> Config:
        return config  # `run` selects the thread count, once the data and the models are known

    def run(self, config: Config, *, directory_exists: bool) -> Results:
        shards = prepare_shards(config)
        app = pkgutil.resolve_name(CLIENT_APP)
        with ExitStack() as stack:
            processes: list[WorkerProcess] = []
            stack.callback(_resize_pool, processes, 0)

            # Workers that start from an estimate import torch in parallel with this process.
            estimate = _estimate_workload(config, shards)
            _, worker_count = self._select_parallelism(estimate, config.federation.clients)
            _resize_pool(processes, worker_count - 1)

            workload, max_worker_count, gpu_ids = self._measure_workload(estimate, shards[0])
            thread_count, worker_count = self._select_parallelism(workload, max_worker_count)
            config = replace_thread_count(config, thread_count)
            core_group_count = max(1, environment.count_usable_cores() // thread_count)
            parallelism = 1 if workload.is_small else min(core_group_count, max_worker_count)
            if len(gpu_ids) > 1:
                parallelism = len(gpu_ids)
                worker_count = self._requested_worker_count or len(gpu_ids)
                _resize_pool(processes, 0)  # a process must see its GPU from the start
            _resize_pool(processes, worker_count - 1, gpu_ids)

            prefetch_count = 0
            if processes:
                logger.info("Running %d workers", worker_count)
                prefetch_count = workload.get_prefetch_count(worker_count)
            options = CohortOptions(self._cohort_size, parallelism) if self._cohort_size else None
            with closing(ProcessPoolGrid(app, shards, processes, prefetch_count, options)) as grid:
                return run_server_app(grid, config, directory_exists=directory_exists)

    def _select_parallelism(self, workload: Workload, max_worker_count: int) -> tuple[int, int]:
        """Return the number of threads per client, and the number of workers."""
        config = workload.config
        core_count = environment.count_usable_cores()
        thread_count = config.train.threads or select_thread_count(
            workload, core_count, max_worker_count
        )
        worker_count = self._requested_worker_count or select_worker_count(
            workload, core_count, thread_count, max_worker_count
        )
        return thread_count, min(worker_count, config.federation.clients)

    def _measure_workload(
        self, estimate: Workload, shard: Dataset
    ) -> tuple[Workload, int, list[str]]:
        """Build the models, and return their workload and the maximum number of CPU workers.

        The third value has the ids of the GPUs, if the run uses several.
        """
        with environment.pause_gc():
            from fl_crypt.methods.factory import load_strategy
            from fl_crypt.models.device import select_hardware
            from fl_crypt.modes import VIT, build_models, load_mode

        config = estimate.config
        hardware = select_hardware(config.device, config.train)
        example_counts = estimate.example_counts
        if load_strategy(config).pools_turns:
            example_counts = [sum(example_counts)]
        models = build_models(load_mode(config), config, get_task(shard), merged=True)
        pretrained_config = getattr(models[VIT], "pretrained_cfg", {})
        input_shape = pretrained_config.get("input_size", [estimate.image_size])
        workload = Workload(
            config=config,
            example_counts=example_counts,
            parameter_count=sum(parameter.numel() for parameter in models.parameters()),
            image_size=config.model.image_size or max(input_shape),
        )

        local_name = _find_unimportable_name(config, pretrained_config.get("architecture"))
        if local_name and (self._requested_worker_count or 1) > 1:
            raise InputError(
                f"runtime.workers={self._requested_worker_count}, but a worker process cannot"
                f" import {local_name}, which only this process defines; set runtime.workers=1"
            )
        if local_name:
            return workload, 1, []
        if hardware.device.type == "cpu":
            return workload, config.federation.clients, []
        # A GPU may be in exclusive mode, so it is shared only if `runtime.workers` requests that.
        may_use_all_gpus = config.device == "auto" and hardware.device.type == "cuda"
        is_divisible = may_use_all_gpus and hardware.device.index == 0 and workload.occupies_gpus
        return workload, 1, _list_gpu_ids()[: len(example_counts)] if is_divisible else []


def run_server_app(grid: Grid, config: Config, *, directory_exists: bool) -> Results:
    """Run the ServerApp in this process, and return the results that it stored.

    Args:
        grid: Reaches the clients.
        config: The run's config, with `output_dir` set.
        directory_exists: See `Runtime.run`.
    """
    run_config = build_run_config(
        config, directory_exists=directory_exists, relay=False, piggyback_evaluation=False
    )
    context = Context(
        run_id=RUN_ID,
        node_id=SERVER_NODE_ID,
        node_config={},
        state=RecordDict(),
        run_config={**run_config},
    )
    with _suppress_flower_info_log():
        pkgutil.resolve_name(SERVER_APP)(grid, context)
    results = RunDirectory(str(config.output_dir)).read_results()
    assert results is not None
    return results


def _estimate_workload(config: Config, shards: Sequence[Dataset]) -> Workload:
    """Estimate the workload without importing torch."""
    sampled_shards = shards[: config.federation.clients_per_round]
    return Workload(
        config=config,
        example_counts=[len(shard.train) for shard in sampled_shards],
        parameter_count=_MIN_PRETRAINED_PARAMETER_COUNT if config.model.pretrained else 0,
        image_size=config.model.image_size or _DEFAULT_IMAGE_SIZE,
    )


def _find_unimportable_name(config: Config, architecture: str | None) -> str | None:
    """Return a `_target_` in `__main__`, or `architecture` if the caller registered it in timm."""
    from timm.models import model_entrypoint

    for key, value in flatten_config(config_to_dict(config)).items():
        if key.endswith("._target_") and str(value).startswith("__main__"):
            return str(value)
    if architecture and not model_entrypoint(architecture).__module__.startswith("timm."):
        return architecture
    return None


def _list_gpu_ids() -> list[str]:
    """Return the value of CUDA_VISIBLE_DEVICES that selects each of this process's GPUs."""
    import torch

    gpu_count = torch.cuda.device_count()
    visible_ids = os.environ.get(_VISIBLE_GPUS_VARIABLE)
    return visible_ids.split(",")[:gpu_count] if visible_ids else list(map(str, range(gpu_count)))


def _resize_pool(
    processes: list[WorkerProcess], process_count: int, gpu_ids: Sequence[str] = ()
) -> None:
    """Stop or start workers. They get `gpu_ids` round-robin; the first is this process's."""
    while len(processes) > process_count:
        processes.pop().kill()
    while len(processes) < process_count:
        variables = {}
        if gpu_ids:
            variables[_VISIBLE_GPUS_VARIABLE] = gpu_ids[(len(processes) + 1) % len(gpu_ids)]
        processes.append(WorkerProcess(variables))


@contextmanager
def _suppress_flower_info_log() -> Iterator[None]:
    """Hide the log lines of Flower's strategies, which duplicate those of the round loop."""
    flower_logger = logging.getLogger("flwr")
    original_level = flower_logger.level
    flower_logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        flower_logger.setLevel(original_level)
