"""Run one CIFAR job as whole processes in fl-crypt, in stock Flower and in Apple's pfl.

All three get the same shards and initial weights. Downloading weights and converting images is
timed for none of them.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import datasets
from harness import REPOSITORY_ROOT, build_python_path, measure_run

from baselines import inputs
from baselines.common import BATCH_SIZE, DIRECTORY_VARIABLE, JOB_FILE, METRICS_FILE, MOMENTUM
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.pretrained import fetch_weights
from fl_crypt.modes import VIT
from fl_crypt.runtimes import LOOPBACK
from fl_crypt.runtimes.deployment.loopback import LoopbackSuperLink, NodeConfig, start_supernodes
from fl_crypt.runtimes.deployment.workspace import Command, Workspace, find_free_port
from fl_crypt.system import environment
from strategies.server.sampling import ClientSampler

VIT_TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
VIT_BASE = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
DEFAULT_LEARNING_RATE = 1e-3
# With these overrides, fl-crypt does the same computation as the baselines.
BASELINE_OVERRIDES = (
    "train.head_start=false",
    "train.optimizer=sgd",
    f"train.lr={DEFAULT_LEARNING_RATE}",
    f"train.momentum={MOMENTUM}",
    f"train.batch_size={BATCH_SIZE}",
)

_BENCHMARKS_DIRECTORY = Path(__file__).resolve().parents[1]
_CONNECT_TIMEOUT_SECONDS = 120
_RUN_TIMEOUT_SECONDS = 3600
_DEFAULT_SPIN_COUNT = "300000"  # OpenMP's own, which importing fl_crypt lowers


@dataclass(frozen=True)
class TrainingJob:
    """The settings that all three frameworks share."""

    data_path: str
    client_count: int
    train_size: int
    test_size: int
    round_count: int
    model: str
    device: str = "cpu"
    data: str = "cifar10"
    dirichlet_alpha: float | None = None  # None gives IID shards
    evaluation_split: str = "test"
    overrides: tuple[str, ...] = ()  # pfl follows the model, sampling, batch size and LoRA

    def build_overrides(self) -> list[str]:
        """Return the job as arguments of `fl-crypt run`."""
        overrides = [
            f"data={self.data}",
            f"data.path='{self.data_path}'",
            f"data.train_size={self.train_size}",
            f"data.test_size={self.test_size}",
            f"data.source.evaluate={self.evaluation_split}",
            f"federation.clients={self.client_count}",
            f"federation.rounds={self.round_count}",
            f"model.name='{self.model}'",
            f"device={self.device}",
            "encryption=none",
            *self.overrides,
        ]
        if self.dirichlet_alpha:
            overrides += ["partition=dirichlet", f"partition.alpha={self.dirichlet_alpha}"]
        return overrides


class RoundMetrics(NamedTuple):
    """A round's metrics on all test images."""

    seconds: float  # since the process started
    accuracy: float
    loss: float


@dataclass(frozen=True)
class TimedRun:
    """The duration that is compared between frameworks, and the metrics of each round."""

    seconds: float
    rounds: list[RoundMetrics]

    @property
    def final_accuracy(self) -> float:
        return self.rounds[-1].accuracy


def prepare_shards(overrides: Sequence[str]) -> list[Dataset]:
    """Download the weights, convert the data into the cache, and return the clients' shards."""
    datasets.disable_progress_bars()
    config = compose_config(list(overrides))
    if config.model.pretrained:
        fetch_weights(config.model.name)
    return load_shards(config)


def run_fl_crypt(
    overrides: Sequence[str],
    *,
    reuse_compiled: bool = False,
    source_directory: Path = REPOSITORY_ROOT,
    warm_up_overrides: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> TimedRun:
    """Run fl-crypt with a cache that holds the converted data, but no features of earlier runs.

    Args:
        overrides: The arguments of `fl-crypt run`.
        reuse_compiled: Whether to keep the compiler cache of the previous call.
        source_directory: The checkout whose code runs.
        warm_up_overrides: If given, an untimed run with these further arguments fills the cache.
        variables: Environment variables to add.
    """
    prepare_shards(overrides)
    if not reuse_compiled:
        _get_compiler_cache.cache_clear()
    compiler_cache = _get_compiler_cache().name
    with TemporaryDirectory() as cache_directory:
        for name in ("data", "shards"):
            Path(cache_directory, name).symlink_to(environment.get_cache_directory() / name)
        Path(cache_directory, "compiled").symlink_to(compiler_cache)
        # torch keeps its precompiled headers in TMPDIR, regardless of its own settings.
        variables = {
            "FL_CRYPT_CACHE": cache_directory,
            "TMPDIR": compiler_cache,
            **(variables or {}),
        }
        run = partial(measure_run, *overrides, source_directory=source_directory, **variables)
        if warm_up_overrides:
            run(*warm_up_overrides)
        measurement, results = run()

    seconds_by_round = {}
    for line in measurement.log_lines:
        match = re.search(r"vit round (\d+)/", line.text)
        if match:
            seconds_by_round[int(match[1])] = line.seconds
    test_size = results["rounds"][-1]["test_examples"]
    rounds = [
        RoundMetrics(seconds_by_round[entry["round"]], entry["accuracy"], entry["loss"])
        for entry in results["rounds"]
        if entry.get("test_examples") == test_size  # the others were evaluated on a sample
    ]
    return TimedRun(measurement.seconds, rounds)


def run_flower(job: TrainingJob, *, autocast: bool, lr: float) -> TimedRun:
    """Run the Flower baseline in Flower's Ray simulation, on all cores."""
    with _create_job_directory(job, inputs.write_png_shards, autocast=autocast, lr=lr) as directory:
        return _run_baseline([sys.executable, "-m", "baselines.flower"], directory)


def run_pfl(
    job: TrainingJob,
    pfl_directory: Path | None,
    *,
    autocast: bool,
    lr: float,
    evaluate_every_round: bool = True,
    evaluation_batch_size: int = 16,
    core_count: int | None = None,
    worker_count: int | None = None,
    is_compiled: bool = False,
    resize_on_device: bool = False,
) -> TimedRun:
    """Run the pfl baseline on `job.device`. Several workers run under torchrun.

    Args:
        job: The job to run.
        pfl_directory: The directory in which pfl is installed, or None if it is importable.
        autocast: Whether to train with bf16 autocast.
        lr: The clients' learning rate.
        evaluate_every_round: If False, only the last round is evaluated.
        evaluation_batch_size: The batch size for the test images.
        core_count: The cores that the workers divide among themselves. None uses all.
        worker_count: The number of processes. None starts one per core.
        is_compiled: Whether to compile the model's blocks for training.
        resize_on_device: Whether to resize each batch, instead of storing resized images.
    """
    core_count = core_count or environment.count_usable_cores()
    worker_count = min(worker_count or core_count, job.client_count, job.test_size)
    command = [sys.executable, "-m", "baselines.pfl_worker"]
    if worker_count > 1:
        command[2:2] = [
            "torch.distributed.run",
            f"--nproc-per-node={worker_count}",
            f"--master-addr={LOOPBACK}",
            f"--master-port={find_free_port()}",
            "--module",
        ]
    directories = filter(None, (REPOSITORY_ROOT, _BENCHMARKS_DIRECTORY, pfl_directory))
    with _create_job_directory(
        job,
        partial(inputs.write_tensors, resize=not resize_on_device),
        autocast=autocast,
        lr=lr,
        evaluate_every_round=evaluate_every_round,
        evaluation_batch_size=evaluation_batch_size,
        is_compiled=is_compiled,
    ) as directory:
        return _run_baseline(
            command,
            directory,
            PYTHONPATH=build_python_path(*directories),
            OMP_NUM_THREADS=str(max(1, core_count // worker_count)),
            GOMP_SPINCOUNT=_DEFAULT_SPIN_COUNT,
            GLOO_SOCKET_IFNAME="lo",
            PFL_PYTORCH_DEVICE=job.device,
            **({"CUDA_VISIBLE_DEVICES": ""} if job.device == "cpu" else {}),
        )


def shrink_job(job: TrainingJob, round_count: int) -> TrainingJob:
    """Return `job` with two clients, each with one training image and one test image."""
    return replace(job, client_count=2, train_size=2, test_size=2, round_count=round_count)


def measure_fl_crypt_overhead(job: TrainingJob) -> TimedRun:
    """Measure a mean round with a SuperLink and two SuperNodes that have almost no work."""
    job = shrink_job(job, job.round_count + 2)
    run = run_fl_crypt([*job.build_overrides(), *BASELINE_OVERRIDES, "runtime=multiprocess"])
    # A round is evaluated during the next one, so the last interval contains no training.
    return _average_round_time(run.rounds[:-1])


def measure_flower_overhead(job: TrainingJob) -> TimedRun:
    """Measure the same as `measure_fl_crypt_overhead`, with Flower's own SuperLink and nodes."""
    job = shrink_job(job, job.round_count + 1)
    thread_count = max(1, environment.count_usable_cores() // job.client_count)  # as in fl-crypt
    with (
        _create_job_directory(
            job, inputs.write_png_shards, autocast=False, lr=DEFAULT_LEARNING_RATE
        ) as directory,
        _create_workspace(directory, OMP_NUM_THREADS=str(thread_count)) as workspace,
    ):
        start_time = time.monotonic()
        connection = LoopbackSuperLink(
            workspace,
            None,
            _CONNECT_TIMEOUT_SECONDS,
            simulation=False,
            program=["flower-superlink"],
        ).connect()
        nodes: list[NodeConfig] = [{"partition-id": index} for index in range(job.client_count)]
        start_supernodes(
            workspace, connection, nodes, _CONNECT_TIMEOUT_SECONDS, program=["flower-supernode"]
        )
        connection.submit_run(
            {}, components=("baselines.flower:server_app", "baselines.flower:client_app")
        )
        while time.monotonic() < start_time + _RUN_TIMEOUT_SECONDS:
            rounds = _read_round_metrics(directory, start_time)
            if len(rounds) >= job.round_count:
                return _average_round_time(rounds)
            time.sleep(0.5)
    sys.exit(f"the Flower baseline did not finish within {_RUN_TIMEOUT_SECONDS} s")


@cache
def _get_compiler_cache() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


def _average_round_time(rounds: list[RoundMetrics]) -> TimedRun:
    return TimedRun((rounds[-1].seconds - rounds[0].seconds) / (len(rounds) - 1), rounds)


@contextmanager
def _create_job_directory(
    job: TrainingJob,
    write_images: Callable[[str, list[Dataset], Path], None],
    **options: float,
) -> Iterator[Path]:
    """Yield a temporary directory with the job, `options` and the shards, for a baseline."""
    shards = prepare_shards(job.build_overrides())
    config = compose_config(job.build_overrides())
    sampler = ClientSampler(config)
    settings: dict[str, Any] = asdict(job) | options
    settings["train"] = asdict(config.train)
    settings["sampled_clients"] = [
        sampler.sample_clients(VIT, number) for number in range(1, job.round_count + 1)
    ]
    settings["class_count"] = len(shards[0].classes)
    settings["core_count"] = environment.count_usable_cores()
    settings["example_counts"] = {
        name: [len(shard.splits[name]) for shard in shards] for name in ("train", "test")
    }
    with TemporaryDirectory() as name:
        directory = Path(name)
        settings["model"] = inputs.write_initial_model(config, shards[0], directory)
        (directory / JOB_FILE).write_text(json.dumps(settings))
        (directory / METRICS_FILE).touch()
        write_images(settings["model"], shards, directory)
        yield directory


def _create_workspace(job_directory: Path, **variables: str) -> Workspace:
    defaults = {
        DIRECTORY_VARIABLE: str(job_directory),
        "PYTHONPATH": build_python_path(REPOSITORY_ROOT, _BENCHMARKS_DIRECTORY),
        "HF_HUB_OFFLINE": "1",  # otherwise timm queries the hub for a newer checkpoint
    }
    return Workspace(for_ray=True, settings=defaults | variables)


def _run_baseline(command: Command, job_directory: Path, **variables: str) -> TimedRun:
    log_path = job_directory / "log"
    with _create_workspace(job_directory, **variables) as workspace, log_path.open("wb") as log:
        start_time = time.monotonic()
        exit_code = workspace.start_process(command, log).wait()
        seconds = time.monotonic() - start_time
    rounds = _read_round_metrics(job_directory, start_time)
    if exit_code or not rounds:
        sys.exit(log_path.read_text(errors="replace"))
    return TimedRun(seconds, rounds)


def _read_round_metrics(job_directory: Path, start_time: float) -> list[RoundMetrics]:
    records = map(json.loads, (job_directory / METRICS_FILE).read_text().splitlines())
    return [
        RoundMetrics(timestamp - start_time, accuracy, loss)
        for timestamp, accuracy, loss in records
    ]
