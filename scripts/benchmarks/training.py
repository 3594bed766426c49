"""Training time of fl-crypt, stock Flower and Apple's pfl on the same job. Use an idle machine.

pip install --no-deps --target PFL pfl==0.6.0 prv-accountant==0.2.0
python scripts/benchmarks/training.py CIFAR10 OUTPUT --cifar100 CIFAR100 --pfl PFL

It prints a table, and writes OUTPUT/measurements.json and OUTPUT/accuracy.png. A run that is stored
there with the same settings is not repeated, so the groups can be measured in separate calls.

Groups, for --only:
  fp32, bf16                    the same computation as the baselines
  rates                         the baselines' learning rates; this needs no idle machine
  cifar10, cifar100, dirichlet  time to accuracy, with the baselines at their best rate
  messages                      the overhead of a round with a SuperLink and two SuperNodes
  gpu, paper                    ViT-B against Flower, and experiment=paper_cifar10
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from baselines import launcher
from baselines.launcher import (
    BASELINE_OVERRIDES,
    DEFAULT_LEARNING_RATE,
    VIT_BASE,
    VIT_TINY,
    RoundMetrics,
    TimedRun,
    TrainingJob,
)
from harness import create_parser, parse_directory
from machine import describe_machine, has_cpu_bf16
from matplotlib.figure import Figure

from fl_crypt.data import cache
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.factory import save_model
from fl_crypt.reporting.console import print_table
from fl_crypt.reporting.formatting import format_percent
from fl_crypt.system import files
from fl_crypt.system.errors import InputError

TASK_TITLES = {
    "cifar10": "IID CIFAR-10",
    "cifar100": "IID CIFAR-100",
    "dirichlet": "Dirichlet 0.1 CIFAR-10",
}
GROUPS = ["fp32", "bf16", "rates", *TASK_TITLES, "messages", "gpu", "paper"]
SIZE_OPTIONS = {
    "--clients": (6, "clients in the CPU jobs"),
    "--train-size": (900, "training images of all clients together"),
    "--rounds": (3, "rounds in the CPU jobs"),
    "--test-size": (300, "test images in fp32 and bf16"),
    "--accuracy-test-size": (1000, "test images in time to accuracy"),
    "--validation-size": (500, "validation images in rates"),
    "--extra-rounds": (1, "additional rounds that --fast may take to reach the target"),
    "--gpu-train-size": (10_000, "training images in gpu, which has 10 clients"),
    "--gpu-test-size": (2000, "test images in gpu"),
    "--gpu-rounds": (2, "rounds in gpu"),
}

# The runs whose whole durations the table compares.
COMPARED_RUNS = [
    ("fp32/fl-crypt", "fp32/pfl"),
    ("fp32/fl-crypt", "fp32/flower"),
    ("bf16/fl-crypt", "bf16/pfl"),
    ("bf16/fl-crypt", "bf16/flower"),
    ("bf16/fl-crypt", "fp32/flower"),
    ("bf16/fl-crypt, cold", "bf16/pfl"),
    ("messages/fl-crypt", "messages/flower"),
    ("gpu/fl-crypt", "gpu/flower"),
]
LINE_STYLES: dict[str, Any] = {
    "fl-crypt": {"label": "fl-crypt, fast recipe", "color": "#0072b2", "marker": "o"},
    "fl-crypt, default recipe": {"label": "fl-crypt, default", "color": "#56b4e9", "marker": "v"},
    "pfl": {"label": "pfl", "color": "#d55e00", "marker": "s"},
    "flower": {"label": "stock Flower", "color": "#009e73", "marker": "D"},
}
MAX_ACCURACY_GAP = 0.02  # a speed-up is flagged if fl-crypt ends further below the baseline
ACCURACY_TOLERANCE = 1e-6  # the baselines average accuracies in floating point, partly in fp32


class MeasurementStore:
    """A JSON file of runs by name, such as `fp32/pfl`, each with its machine, job and settings."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def measure(
        self, name: str, function: Callable[[], TimedRun], job: dict[str, Any], **settings: Any
    ) -> TimedRun:
        """Return the stored run `name`, after measuring it if none is stored with these inputs.

        Args:
            name: The group and the framework, such as `fp32/pfl`.
            function: Performs the run.
            job: The inputs that two runs must share to be comparable.
            **settings: The other inputs of this run.
        """
        inputs = {"machine": describe_machine(), "job": job, "settings": settings}
        inputs = json.loads(json.dumps(inputs))  # as they would be read back
        is_stored = inputs.items() <= self.entries.get(name, {}).items()
        if not is_stored:
            run = function()
            self.entries[name] = inputs | {
                "date": datetime.now(UTC).isoformat(timespec="seconds"),
                "seconds": run.seconds,
                "rounds": [metrics._asdict() for metrics in run.rounds],
            }
            files.write_bytes(self._path, json.dumps(self.entries, indent=1).encode())

        run = self.get_run(name)
        parts = [f"{name}{' (stored)' if is_stored else ''}: {run.seconds:.1f} s"]
        parts += [f"{metrics.accuracy:.1%} at {metrics.seconds:.1f} s" for metrics in run.rounds]
        print("; ".join(parts), file=sys.stderr, flush=True)
        return run

    def get_run(self, name: str) -> TimedRun:
        entry = self.entries[name]
        return TimedRun(entry["seconds"], [RoundMetrics(**fields) for fields in entry["rounds"]])

    def are_comparable(self, *names: str) -> bool:
        """Return whether all these runs are stored, with the same job and machine."""
        if not self.entries.keys() >= set(names):
            return False
        first, *others = (self.entries[name] for name in names)
        return all(other[key] == first[key] for other in others for key in ("machine", "job"))

    def discard(self, text: str) -> None:
        """Discard the runs whose names contain `text`."""
        self.entries = {name: entry for name, entry in self.entries.items() if text not in name}


class TrainingBenchmark:
    """Measures groups of runs into `store`, and skips those that this machine cannot run."""

    def __init__(self, options: argparse.Namespace, store: MeasurementStore) -> None:
        self._options = options
        self._store = store
        self._is_flower_warm = False
        self._job = TrainingJob(
            data_path=str(options.cifar10),
            client_count=options.clients,
            train_size=options.train_size,
            test_size=options.test_size,
            round_count=options.rounds,
            model=options.model,
        )

    def measure_group(self, group: str) -> None:
        if group in TASK_TITLES:
            self._measure_time_to_accuracy(group)
        elif group in ("gpu", "paper") and not torch.cuda.is_available():
            print_skipped(group, "a CUDA device")
        elif group == "bf16" and not has_cpu_bf16():
            print_skipped(group, "a CPU with bf16")
        else:
            getattr(self, f"_measure_{group}")()

    def _measure_fp32(self) -> None:
        self._measure_fl_crypt(
            "fp32/fl-crypt", self._job, *BASELINE_OVERRIDES, "train.precision=fp32"
        )
        self._measure_baselines("fp32", self._job, autocast=False)

    def _measure_bf16(self) -> None:
        overrides = [*BASELINE_OVERRIDES, "train.precision=bf16"]
        run = partial(launcher.run_fl_crypt, [*self._job.build_overrides(), *overrides])
        has_compiled = False

        def run_cold() -> TimedRun:
            nonlocal has_compiled
            has_compiled = True
            return run()

        def run_warm() -> TimedRun:
            if not has_compiled:  # the cold run was stored, and its compiler cache is deleted
                run_cold()
            return run(reuse_compiled=True)

        self._store.measure("bf16/fl-crypt, cold", run_cold, asdict(self._job), overrides=overrides)
        self._store.measure("bf16/fl-crypt", run_warm, asdict(self._job), overrides=overrides)
        self._measure_baselines("bf16", self._job, autocast=True)
        self._measure_flower("fp32/flower", self._job, autocast=False)

    def _measure_rates(self) -> None:
        for task in TASK_TITLES:
            job = self._build_task_job(task)
            if job:
                self._select_learning_rate(task, job)

    def _measure_time_to_accuracy(self, task: str) -> None:
        job = self._build_task_job(task)
        if not job:
            return
        rounds_override = f"federation.rounds={job.round_count + self._options.extra_rounds}"
        self._measure_fl_crypt(f"{task}/fl-crypt", job, rounds_override, *self._options.fast)
        if self._options.default_recipe:
            self._measure_fl_crypt(f"{task}/fl-crypt, default recipe", job)
        lr = self._select_learning_rate(task, job)
        self._measure_baselines(task, job, autocast=has_cpu_bf16(), lr=lr)

    def _measure_messages(self) -> None:
        shared_inputs = {"model": self._job.model, "round_count": self._job.round_count}
        for name, function in (
            ("messages/fl-crypt", launcher.measure_fl_crypt_overhead),
            ("messages/flower", launcher.measure_flower_overhead),
        ):
            self._store.measure(name, partial(function, self._job), shared_inputs)

    def _measure_gpu(self) -> None:
        job = replace(
            self._job,
            client_count=10,
            train_size=self._options.gpu_train_size,
            test_size=self._options.gpu_test_size,
            round_count=self._options.gpu_rounds,
            model=self._resolve_gpu_model(),
            device="cuda",
        )
        self._measure_fl_crypt("gpu/fl-crypt", job, *BASELINE_OVERRIDES)
        self._measure_flower("gpu/flower", job, autocast=False)

    def _measure_paper(self) -> None:
        model = self._resolve_gpu_model()
        overrides = [
            "experiment=paper_cifar10",
            "device=cuda",
            f"data.path='{self._options.cifar10}'",
            f"model.name='{model}'",
        ]
        shards = launcher.prepare_shards(overrides)
        job = {
            "model": model,
            "train_size": sum(len(shard.train) for shard in shards),
            "test_size": sum(len(shard.test) for shard in shards),
        }
        run = partial(launcher.run_fl_crypt, overrides)
        self._store.measure("paper/fl-crypt", run, job, overrides=overrides)

    def _build_task_job(self, task: str) -> TrainingJob | None:
        """Return the job of a time-to-accuracy task, or None if a required option is missing."""
        options = self._options
        if not options.pfl or (task == "cifar100" and not options.cifar100):
            print_skipped(task, "--cifar100" if options.pfl else "--pfl")
            return None
        job = replace(self._job, test_size=options.accuracy_test_size)
        if task == "cifar100":
            return replace(job, data=task, data_path=str(options.cifar100))
        return replace(job, dirichlet_alpha=0.1) if task == "dirichlet" else job

    def _select_learning_rate(self, task: str, job: TrainingJob) -> float:
        """Return the rate with pfl's best validation accuracy. Flower runs the same algorithm."""
        job = replace(job, evaluation_split="val", test_size=self._options.validation_size)
        accuracies = {}
        for lr in self._options.rates:
            settings = {"autocast": has_cpu_bf16(), "lr": lr}
            function = partial(
                launcher.run_pfl, job, self._options.pfl, evaluate_every_round=False, **settings
            )
            run = self._store.measure(f"rates/{task}, {lr:g}", function, asdict(job), **settings)
            accuracies[lr] = run.final_accuracy
        best_rate: float = max(accuracies, key=accuracies.__getitem__)
        if best_rate in (min(accuracies), max(accuracies)):
            print(f"{task}: the best rate, {best_rate:g}, is at an end of --rates", file=sys.stderr)
        return best_rate

    def _resolve_gpu_model(self) -> str:
        """Return the model's name. Random weights are saved, so that both sides load the same."""
        name: str = self._options.gpu_model
        if not self._options.random_weights:
            return name

        def save_random_model(directory: Path) -> None:
            torch.manual_seed(0)
            save_model(timm.create_model(name, num_classes=2), ["a", "b"], directory)

        return f"local-dir:{cache.get_or_create_entry('random-weights', name, save_random_model)}"

    def _measure_fl_crypt(self, name: str, job: TrainingJob, *overrides: str) -> None:
        run = partial(launcher.run_fl_crypt, [*job.build_overrides(), *overrides])
        self._store.measure(name, run, asdict(job), overrides=overrides)

    def _measure_baselines(
        self, group: str, job: TrainingJob, *, autocast: bool, lr: float = DEFAULT_LEARNING_RATE
    ) -> None:
        if self._options.pfl:
            run = partial(launcher.run_pfl, job, self._options.pfl, autocast=autocast, lr=lr)
            self._store.measure(f"{group}/pfl", run, asdict(job), autocast=autocast, lr=lr)
        self._measure_flower(f"{group}/flower", job, autocast=autocast, lr=lr)

    def _measure_flower(
        self, name: str, job: TrainingJob, *, autocast: bool, lr: float = DEFAULT_LEARNING_RATE
    ) -> None:
        def run() -> TimedRun:
            if not self._is_flower_warm:  # an untimed run loads Ray into the page cache
                launcher.run_flower(launcher.shrink_job(job, 1), autocast=autocast, lr=lr)
                self._is_flower_warm = True
            return launcher.run_flower(job, autocast=autocast, lr=lr)

        self._store.measure(name, run, asdict(job), autocast=autocast, lr=lr)


def print_skipped(group: str, requirement: str) -> None:
    print(f"{group}: skipped, because it requires {requirement}", file=sys.stderr)


def has_meaningful_accuracy(store: MeasurementStore, name: str) -> bool:
    """Return False for a run on random weights or on two test images."""
    has_random_weights = "/random-weights/" in store.entries[name]["job"]["model"]
    return not has_random_weights and not name.startswith("messages/")


def format_run(store: MeasurementStore, name: str) -> str:
    run = store.get_run(name)
    if has_meaningful_accuracy(store, name):
        return f"{run.seconds:.1f} s, {format_percent(run.final_accuracy)}"
    return f"{run.seconds:.1f} s"


def find_faster_baseline(store: MeasurementStore, task: str) -> str | None:
    """Return the name of the shorter baseline run, if all three frameworks have run `task`."""
    names = [f"{task}/pfl", f"{task}/flower"]
    if not store.are_comparable(f"{task}/fl-crypt", *names):
        return None
    return min(names, key=lambda name: store.get_run(name).seconds)


def get_seconds_to_accuracy(run: TimedRun, target: float) -> float | None:
    for metrics in run.rounds:
        if metrics.accuracy >= target - ACCURACY_TOLERANCE:
            return metrics.seconds
    return None


def build_duration_rows(store: MeasurementStore) -> Iterator[list[str]]:
    for name, baseline_name in COMPARED_RUNS:
        if not store.are_comparable(name, baseline_name):
            continue
        run = store.get_run(name)
        baseline = store.get_run(baseline_name)
        speed_up = f"{baseline.seconds / run.seconds:.2f}x"
        accuracy_gap = baseline.final_accuracy - run.final_accuracy - ACCURACY_TOLERANCE
        if has_meaningful_accuracy(store, name) and accuracy_gap > MAX_ACCURACY_GAP:
            speed_up += ", less accurate"
        results = [format_run(store, name), format_run(store, baseline_name)]
        yield [name, baseline_name, *results, speed_up]

    paper_name = "paper/fl-crypt"
    if paper_name in store.entries:
        job = store.entries[paper_name]["job"]
        sizes = f"{job['train_size']:,} training and {job['test_size']:,} test images"
        yield [f"{paper_name}, {sizes}", "-", format_run(store, paper_name), "-", "-"]


def build_time_to_accuracy_rows(store: MeasurementStore) -> Iterator[list[str]]:
    """Yield a row per task and recipe. The target is the faster baseline's final accuracy."""
    for task in TASK_TITLES:
        baseline_name = find_faster_baseline(store, task)
        if not baseline_name:
            continue
        baseline = store.get_run(baseline_name)
        target = baseline.final_accuracy
        baseline_seconds = get_seconds_to_accuracy(baseline, target)
        assert baseline_seconds is not None
        lr = store.entries[baseline_name]["settings"]["lr"]
        for name in (f"{task}/fl-crypt", f"{task}/fl-crypt, default recipe"):
            if not store.are_comparable(name, baseline_name):
                continue
            run = store.get_run(name)
            seconds = get_seconds_to_accuracy(run, target)
            best_accuracy = max(metrics.accuracy for metrics in run.rounds)
            yield [
                f"{name}, to {target:.1%}",
                f"{baseline_name}, lr {lr:g}",
                f"{seconds:.1f} s" if seconds else f"not reached, at best {best_accuracy:.1%}",
                f"{baseline_seconds:.1f} s",
                f"{baseline_seconds / seconds:.2f}x" if seconds else "-",
            ]


def print_measurements(store: MeasurementStore) -> None:
    print_table(
        ["run", "baseline", "fl-crypt's result", "baseline's result", "speed-up"],
        [*build_duration_rows(store), *build_time_to_accuracy_rows(store)],
    )
    groups_by_machine: dict[str, list[str]] = {}
    for name, entry in store.entries.items():
        groups_by_machine.setdefault(entry["machine"], []).append(name.partition("/")[0])
    for machine, groups in groups_by_machine.items():
        print(f"{', '.join(dict.fromkeys(groups))}: {machine}")


def plot_time_to_accuracy(store: MeasurementStore) -> Figure | None:
    """Return a figure with a panel for each task that all three frameworks have run, if any."""
    candidates = {task: find_faster_baseline(store, task) for task in TASK_TITLES}
    baseline_names = {task: name for task, name in candidates.items() if name}
    if not baseline_names:
        return None
    panel_count = len(baseline_names)
    figure = Figure((max(6.5, 3.8 * panel_count), 3.6), layout="constrained")
    handles = {}
    for index, (task, baseline_name) in enumerate(baseline_names.items()):
        axes = figure.add_subplot(1, panel_count, index + 1)
        for name, style in LINE_STYLES.items():
            if store.are_comparable(baseline_name, f"{task}/{name}"):
                seconds, accuracies, _ = zip(*store.get_run(f"{task}/{name}").rounds, strict=True)
                (handles[name],) = axes.plot(seconds, accuracies, markersize=4, **style)
        handles["target"] = axes.axhline(
            store.get_run(baseline_name).final_accuracy,
            color="grey",
            linestyle="--",
            linewidth=1,
            label="faster baseline's final accuracy",
        )
        axes.set(title=TASK_TITLES[task], xlabel="seconds since the process started", xlim=0)
        axes.set_ylabel("" if index else "test accuracy")
        axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:.4g}%")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(
        handles=list(handles.values()),
        loc="outside lower center",
        ncols=len(handles) if panel_count == len(TASK_TITLES) else 3,
        frameon=False,
    )
    return figure


def build_parser() -> argparse.ArgumentParser:
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("cifar10", type=parse_directory, help="a directory of CIFAR-10's parquet files")
    add("output", type=Path, help="the directory for the measurements and the plot")
    add("--cifar100", type=parse_directory, help="a directory of CIFAR-100's parquet files")
    add("--pfl", type=parse_directory, help="the directory in which pfl is installed")
    add(
        "--only",
        nargs="*",
        choices=GROUPS,
        default=GROUPS,
        metavar="GROUP",
        help="the groups to measure; with none, the stored runs are printed",
    )
    add("--again", nargs="+", default=[], metavar="TEXT", help="discard runs with it in their name")
    add("--model", default=VIT_TINY, help="the model of the CPU jobs")
    add("--gpu-model", default=VIT_BASE, help="the model of gpu and paper")
    add("--random-weights", action="store_true", help="in gpu and paper, to avoid a download")
    add("--rates", nargs="+", type=float, default=[3e-4, 1e-3, 3e-3], help="the rates to try")
    add("--fast", nargs="+", default=["recipe=fast"], help="overrides for time to accuracy")
    add("--default-recipe", action="store_true", help="measure fl-crypt's default recipe too")
    for flag, (default, description) in SIZE_OPTIONS.items():
        add(flag, type=int, default=default, metavar="N", help=description)
    return parser


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    if options.pfl and not (options.pfl / "pfl").is_dir():
        parser.error(f"--pfl={options.pfl} does not contain the pfl package")

    store = MeasurementStore(options.output / "measurements.json")
    for text in options.again:
        store.discard(text)
    benchmark = TrainingBenchmark(options, store)
    try:
        if set(options.only) & set(TASK_TITLES):
            compose_config(options.fast)  # validates the overrides before the first run
        for group in options.only:
            benchmark.measure_group(group)
    except InputError as error:
        parser.error(str(error))

    print_measurements(store)
    figure = plot_time_to_accuracy(store)
    if figure:
        plot_path = options.output / "accuracy.png"
        with files.write_atomically(plot_path) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=150)
        print(f"Plot: {plot_path}")


if __name__ == "__main__":
    main()
