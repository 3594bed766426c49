"""The measurement of each row: which runs it needs, and which target they are compared with."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from baselines import launcher
from baselines.launcher import TimedRun, TrainingJob
from harness import extract_revision

from fl_crypt.jobs.compose import compose_config
from fl_crypt.system import environment
from targets import device_counts, jobs
from targets.table import Row, RunSummary, check_limit, compare_runs, format_run, summarize_run

REFERENCE_REVISION = "13ffb99"
NOT_MEASURED = "not measured"

_PAPER_ACCURACIES = {"cifar10": 0.977, "cifar100": 0.851}
_MAX_PAPER_SECONDS = 300
_MAX_SCALING_OVERHEAD = 1.2
# pfl's evaluation batch sizes. On a CPU, a batch of about 4,000 tokens is the fastest.
_SMALL_IMAGE_BATCH_SIZE = 256
_LARGE_IMAGE_BATCH_SIZE = 16
_GPU_BATCH_SIZE = 1024


class PflVariant(NamedTuple):
    worker_count: int
    is_compiled: bool = False

    def __str__(self) -> str:
        return f"pfl (workers={self.worker_count}{', compiled' if self.is_compiled else ''})"


def parse_pfl_variant(text: str) -> PflVariant:
    """Convert a command-line argument such as `4` or `4+compile`."""
    match = re.fullmatch(r"([1-9]\d*)(\+compile)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text} is neither WORKERS nor WORKERS+compile")
    return PflVariant(int(match[1]), bool(match[2]))


class CohortBenchmark:
    """Measures rows with the command line's `options`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._data_path = str(options.cifar10)
        self._lacks_gpu = options.gpu_device == "cuda" and not torch.cuda.is_available()

    def measure_one_thread(self) -> Iterator[Row]:
        job = self._build_many_clients_job()
        run = self._run_fl_crypt(
            jobs.add_overrides(job, "train.threads=1", "runtime.workers=1"),
            variables={"OMP_NUM_THREADS": "1"},
        )
        baselines = self._run_pfl(job, _SMALL_IMAGE_BATCH_SIZE, [PflVariant(1)], core_count=1)
        yield compare_runs(f"1,000 clients, one thread, {job.device}", 1.5, run, baselines)

    def measure_all_cores(self) -> Iterator[Row]:
        job = self._build_many_clients_job()
        run = self._run_fl_crypt(job)
        baselines = self._run_pfl(job, _SMALL_IMAGE_BATCH_SIZE)
        yield compare_runs(f"1,000 clients, all cores, {job.device}", 1.5, run, baselines)

    def measure_dirichlet(self, mode: str) -> Iterator[Row]:
        job = self._scale_job(jobs.build_dirichlet_job(self._data_path, mode))
        run = self._run_fl_crypt(job)
        baselines = self._run_pfl(job, _SMALL_IMAGE_BATCH_SIZE)
        yield compare_runs(f"ViT-Tiny, 64 px, 100 Dirichlet clients, {mode}", 1.3, run, baselines)

    def measure_head(self) -> Iterator[Row]:
        job = self._scale_job(jobs.build_head_job(self._data_path))
        warm_up = ["federation.fraction=1.0", "federation.rounds=1"]  # caches all features
        run = self._run_fl_crypt(job, warm_up_overrides=warm_up)
        baseline = self._run_revision(job, REFERENCE_REVISION, warm_up_overrides=warm_up)
        yield compare_runs("Head mode, 1,000 clients, cached features", 10, run, [baseline])

    def measure_large_clients(self) -> Iterator[Row]:
        options = self._options
        job = self._scale_job(jobs.build_large_clients_job(self._data_path, options.large_size))
        work = "Six clients, ViT-Tiny, 224 px"
        run = self._run_fl_crypt(job)
        previous_run = self._run_revision(job, options.previous)
        yield compare_runs(f"{work}, against the previous release", 1, run, [previous_run])
        baselines = self._run_pfl(job, _LARGE_IMAGE_BATCH_SIZE)
        has_only_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        yield compare_runs(f"{work}, against pfl", 1.15 if has_only_avx2 else 1, run, baselines)

    def measure_fake_device(self) -> Iterator[Row]:
        job = self._scale_job(jobs.build_fake_device_job(self._data_path))
        overrides = job.build_overrides()
        counts = device_counts.count_round([*overrides, *self._options.overrides])
        with extract_revision(REFERENCE_REVISION) as directory:
            reference_counts = device_counts.count_round(overrides, directory)
        image_count = job.train_size * compose_config(overrides).federation.fraction
        per_image = counts.operation_count / image_count
        reference_per_image = reference_counts.operation_count / image_count
        work = (
            f"Fake device, operations per image ({REFERENCE_REVISION}: {reference_per_image:.0f})"
        )
        row = check_limit(work, 1 / 6, per_image / reference_per_image, "x")
        yield replace(row, values=row.values | {"operations_per_image": per_image})
        model_count = counts.byte_count / device_counts.count_model_bytes(overrides)
        yield check_limit("Fake device, bytes per round, no checkpoint", 1, model_count, " models")

    def measure_population(self) -> Iterator[Row]:
        runs = []
        for client_count in (100, 1000) if self._options.quick else (1000, 10_000):
            job = jobs.build_population_job(self._data_path, client_count)
            job = replace(job, round_count=self._scale_job(job).round_count)
            runs.append(self._run_fl_crypt(job, f"{client_count:,} clients"))
        ratio = runs[1].round_seconds / runs[0].round_seconds
        yield check_limit("10x the clients, per round", _MAX_SCALING_OVERHEAD, ratio, "x", runs)

    def measure_history(self) -> Iterator[Row]:
        runs = [
            self._run_fl_crypt(
                jobs.build_short_rounds_job(self._data_path, count), f"{count} rounds"
            )
            for count in ((4, 40) if self._options.quick else (100, 1000))
        ]
        ratio = 10 * runs[1].round_seconds / runs[0].round_seconds
        yield check_limit("10x the rounds, in total", 10 * _MAX_SCALING_OVERHEAD, ratio, "x", runs)

    def measure_gpu(self) -> Iterator[Row]:
        options = self._options
        work = f"ViT-B, 224 px, 10 clients, bf16, {options.gpu_device}"
        if self._lacks_gpu:
            yield Row(work, "at least 4x", NOT_MEASURED)
            return
        job = self._scale_job(jobs.build_paper_job(self._data_path, options.gpu_size))
        job = replace(job, model=options.gpu_model, device=options.gpu_device)
        job = jobs.add_overrides(job, "train.precision=bf16", *self._build_gpu_model_overrides())
        run = self._run_fl_crypt(job)
        baselines = self._run_pfl(job, _GPU_BATCH_SIZE, options.pfl_variants, resize_on_device=True)
        yield compare_runs(work, 4, run, baselines)

    def measure_paper(self) -> Iterator[Row]:
        options = self._options
        for data, min_accuracy in _PAPER_ACCURACIES.items():
            experiment = f"experiment=paper_{data}"
            target = f"{_MAX_PAPER_SECONDS} s, {min_accuracy:.1%}"
            data_path = getattr(options, data)
            if self._lacks_gpu or not data_path:
                yield Row(experiment, target, NOT_MEASURED)
                continue
            overrides = [experiment, f"data.path='{data_path}'", f"device={options.gpu_device}"]
            overrides += [*self._build_gpu_model_overrides(), *options.overrides]
            if options.quick:
                overrides += ["data.train_size=20", "data.test_size=10", "federation.rounds=3"]
            run = _report_run("fl-crypt", launcher.run_fl_crypt(overrides))
            measured = f"{run.command_seconds:.0f} s, "
            if options.random_weights:
                yield Row(experiment, target, f"{measured}random weights", runs=[run])
            else:
                is_met = run.command_seconds <= _MAX_PAPER_SECONDS and run.accuracy >= min_accuracy
                yield Row(experiment, target, f"{measured}{run.accuracy:.1%}", is_met, [run])

    def _build_many_clients_job(self) -> TrainingJob:
        job = jobs.build_many_clients_job(self._data_path)
        return self._scale_job(replace(job, device=self._options.device))

    def _build_gpu_model_overrides(self) -> list[str]:
        options = self._options
        overrides = [f"model.name='{options.gpu_model}'"]
        if options.random_weights:
            overrides.append("model.pretrained=false")
        if options.quick:
            overrides += ["model.image_size=48", "+model.options.depth=1"]
        return overrides

    def _scale_job(self, job: TrainingJob) -> TrainingJob:
        job = jobs.shrink_job(job) if self._options.quick else job
        return replace(job, round_count=self._options.rounds or job.round_count)

    def _run_fl_crypt(self, job: TrainingJob, name: str = "fl-crypt", **kwargs: Any) -> RunSummary:
        overrides = [*job.build_overrides(), *self._options.overrides]
        return _report_run(name, launcher.run_fl_crypt(overrides, **kwargs))

    def _run_revision(self, job: TrainingJob, revision: str, **kwargs: Any) -> RunSummary:
        with extract_revision(revision) as directory:
            run = launcher.run_fl_crypt(job.build_overrides(), source_directory=directory, **kwargs)
        return _report_run(revision, run)

    def _run_pfl(
        self, job: TrainingJob, batch_size: int, variants: Sequence[PflVariant] = (), **kwargs: Any
    ) -> list[RunSummary]:
        """Run each variant with the job's rate and precision, and `batch_size` for evaluation.

        On a CPU, the default variants are one process with all threads, and one for each core.
        """
        config = compose_config(job.build_overrides())
        if job.device == "cpu":
            max_count = min(environment.count_usable_cores(), config.federation.clients_per_round)
            variants = variants or [PflVariant(count) for count in sorted({1, max_count})]
        run = partial(
            launcher.run_pfl,
            job,
            self._options.pfl,
            autocast=config.train.precision == "bf16",
            lr=config.train.lr,
            evaluation_batch_size=batch_size if job.device == "cpu" else _GPU_BATCH_SIZE,
            **kwargs,
        )
        return [
            _report_run(str(variant), run(**variant._asdict()))
            for variant in variants or self._options.pfl_variants
        ]


MEASUREMENTS: dict[str, Callable[[CohortBenchmark], Iterator[Row]]] = {
    "one-thread": CohortBenchmark.measure_one_thread,
    "all-cores": CohortBenchmark.measure_all_cores,
    "full": partial(CohortBenchmark.measure_dirichlet, mode="full"),
    "lora": partial(CohortBenchmark.measure_dirichlet, mode="lora"),
    "head": CohortBenchmark.measure_head,
    "large": CohortBenchmark.measure_large_clients,
    "fake-device": CohortBenchmark.measure_fake_device,
    "population": CohortBenchmark.measure_population,
    "history": CohortBenchmark.measure_history,
    "gpu": CohortBenchmark.measure_gpu,
    "paper": CohortBenchmark.measure_paper,
}


def _report_run(name: str, run: TimedRun) -> RunSummary:
    """Summarise `run`, and print that as progress."""
    summary = summarize_run(name, run)
    round_time, command_time, accuracy = format_run(summary)
    details = f"{round_time} a round, {command_time} in all, accuracy {accuracy}"
    print(f"  {name}: {details}, loss {run.rounds[-1].loss:.4f}", file=sys.stderr, flush=True)
    return summary
