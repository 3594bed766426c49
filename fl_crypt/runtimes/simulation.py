"""`runtime=simulation`: Flower's simulation engine, whose clients share a pool of Ray workers."""

import math
from typing import Annotated

from pydantic import Field, PositiveInt

from fl_crypt.config.schema import Config
from fl_crypt.runs.results import Results
from fl_crypt.runtimes.base import Runtime, build_run_config
from fl_crypt.runtimes.deployment.loopback import LoopbackSuperLink, Port
from fl_crypt.runtimes.deployment.workspace import Workspace
from fl_crypt.runtimes.preflight import prepare_models, prepare_shards
from fl_crypt.runtimes.resources import get_max_client_count
from fl_crypt.system import environment, extras
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger

_DEFAULT_CLIENTS_PER_GPU = 2
_GPU_FRACTION_RESOLUTION = 1e4  # Ray accounts for resources in units of 0.0001


class Simulation(Runtime):
    """Runs the clients on a pool of Ray workers, behind a SuperLink of its own.

    Args:
        workers: The number of Ray workers. None uses as many as the clients of a round, the cores,
            the free memory and the GPUs allow.
        cpus_per_client: The number of CPUs that Ray reserves for a worker. None uses
            `train.threads`.
        gpus_per_client: The fraction of a GPU that Ray reserves for a worker. None divides the
            GPUs equally.
        port: The SuperLink's loopback port. None selects a free one.
    """

    def __init__(
        self,
        workers: PositiveInt | None,
        cpus_per_client: PositiveInt | None,
        gpus_per_client: Annotated[float, Field(ge=0, le=1)] | None,
        port: Port | None,
    ) -> None:
        extras.require_extra("simulation", "runtime=simulation")
        self._requested_worker_count = workers
        self._cpus_per_client = cpus_per_client
        self._gpus_per_client = gpus_per_client
        self._port = port

    def get_default_thread_count(self, config: Config, core_count: int) -> int:
        worker_count = self._requested_worker_count or config.federation.clients_per_round
        return self._cpus_per_client or max(1, core_count // worker_count)

    def run(self, config: Config, *, directory_exists: bool) -> Results:
        cpus_per_client = self._cpus_per_client or config.train.threads or 1
        self._validate_request("CPUs", cpus_per_client, environment.count_usable_cores())
        ray_variables = build_gpu_visibility_environment(config.device)
        with Workspace(for_ray=True, settings=ray_variables) as workspace:
            timeout = config.federation.connect_timeout
            superlink = LoopbackSuperLink(workspace, self._port, timeout, simulation=True)
            model_bytes = prepare_models(config, prepare_shards(config)[0])
            federation_config = self.build_federation_config(
                config, cpus_per_client, count_gpus(config.device), model_bytes
            )
            connection = superlink.connect()
            run_config = build_run_config(
                config, directory_exists=directory_exists, relay=True, piggyback_evaluation=False
            )
            options = " ".join(f"{name}={value}" for name, value in federation_config.items())
            run_id = connection.submit_run(run_config, options)
            return connection.wait_for_results(run_id, superlink.check_alive)

    def build_federation_config(
        self, config: Config, cpus_per_client: int, gpu_count: int, model_bytes: int
    ) -> dict[str, float]:
        """Return the options of `flwr run --federation-config`.

        Flower starts as many workers as Ray's total resources allow, so the totals in the result
        determine the number of workers.

        Args:
            config: The run's config.
            cpus_per_client: The number of CPUs to reserve for each worker.
            gpu_count: The number of GPUs that the workers share.
            model_bytes: The size of the models' parameters.
        """
        worker_limits = [
            config.federation.clients_per_round,
            get_max_client_count(model_bytes),
            environment.count_usable_cores() // cpus_per_client,
        ]
        if self._gpus_per_client:
            self._validate_request("GPUs", self._gpus_per_client, gpu_count)
            worker_limits.append(gpu_count * math.floor(1 / self._gpus_per_client))
        elif gpu_count and self._gpus_per_client is None:
            worker_limits.append(gpu_count * _DEFAULT_CLIENTS_PER_GPU)
        worker_count = self._requested_worker_count or min(worker_limits)

        gpus_per_client = self._gpus_per_client
        if gpus_per_client is None:
            gpus_per_client = _divide_gpus(gpu_count, worker_count)
        logger.info(
            "Starting %d Ray workers, each with %d CPUs and %g GPUs",
            worker_count,
            cpus_per_client,
            gpus_per_client,
        )
        return {
            "num-supernodes": config.federation.clients,
            "client-resources-num-cpus": cpus_per_client,
            "client-resources-num-gpus": gpus_per_client,
            "init-args-num-cpus": worker_count * cpus_per_client,
            "init-args-num-gpus": gpu_count,
        }

    def _validate_request(self, resource: str, amount_per_client: float, available: int) -> None:
        """Reject a request that exceeds the machine, for which Ray would wait indefinitely."""
        requested = (self._requested_worker_count or 1) * amount_per_client
        if requested > available:
            raise InputError(
                f"the simulation requests {requested:g} {resource}, but this machine has"
                f" {available}; lower runtime.workers or runtime.{resource.lower()}_per_client"
            )


def build_gpu_visibility_environment(device: str) -> dict[str, str]:
    """Return the variables that keep an indexed `device`, such as `cuda:1`, visible to workers.

    Ray otherwise exposes one GPU to each worker, as index 0.
    """
    return {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} if ":" in device else {}


def count_gpus(device: str) -> int:
    """Return the number of CUDA GPUs that the workers share, for the config's `device`."""
    import torch

    from fl_crypt.models.device import select_device

    if select_device(device).type != "cuda":
        return 0
    return 1 if ":" in device else torch.cuda.device_count()


def _divide_gpus(gpu_count: int, worker_count: int) -> float:
    """Return each worker's fraction of a GPU, rounded down: 3 * 0.3334 would exceed one GPU."""
    if not gpu_count:
        return 0.0
    workers_per_gpu = math.ceil(worker_count / gpu_count)
    return math.floor(_GPU_FRACTION_RESOLUTION / workers_per_gpu) / _GPU_FRACTION_RESOLUTION
