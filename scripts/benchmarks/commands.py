"""Every command, local runtime and client mode, from the shell and from Python, at two sizes.

python scripts/benchmarks/commands.py CIFAR100 [--images 53 530] [--only head predict]

The job differs from those on which the defaults were tuned: a distilled DeiT, uneven shards and
batches of 6. The model is small and has random weights, so that fixed overheads dominate.
"""

import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from harness import FL_CRYPT_COMMAND, create_parser, measure_process, parse_directory, time_call
from PIL import Image

import fl_crypt
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.reporting.console import print_table
from fl_crypt.system import environment

JOB_OVERRIDES = [
    "model.name=deit_tiny_distilled_patch16_224",
    "model.pretrained=false",
    "model.image_size=64",
    "+model.options.depth=4",
    "train.batch_size=6",
    "partition=dirichlet",
    "federation.clients=2",
    "federation.rounds=1",
]
REQUIRED_CASES = ("run", "export", "encrypt")  # later cases read their outputs


class Invocation(NamedTuple):
    """A call of a top-level function of `fl_crypt`, or of the command with the same name."""

    command: str
    arguments: list[Any]
    options: dict[str, Any]


def build_cases(
    data_overrides: list[str], image_count: int, provider: str
) -> dict[str, Invocation]:
    """Return the invocations by name, in execution order. Their paths are relative."""

    def build_run(*overrides: str, data: list[str] = data_overrides) -> Invocation:
        return Invocation("run", [[*JOB_OVERRIDES, *data, *overrides]], {})

    robustness_options = {
        "examples": image_count // 20,
        "extraction_queries": image_count // 2,
        "epsilons": [0.03],
        "pgd_steps": 10,
        "apgd_steps": 10,
        "square_queries": 100,
    }
    audit_options = {"examples": image_count // 5, "per_key": image_count // 50}
    encrypt_options = {"output": "queries", "key": "out/key.sealed", "to": provider}
    return {
        "run": build_run("output_dir=run"),
        "fast": build_run("recipe=fast"),
        "workers": build_run("runtime.workers=2", "train.threads=1"),
        "folder": build_run(data=["data=folder", "data.path=images"]),
        "lora": build_run("train.mode=lora"),
        "head": build_run("train.mode=head"),
        "noisy": build_run("client=noisy"),
        "seda": build_run("client=seda", "client.ensemble.rounds=1", "client.student.rounds=1"),
        "seda_robust": build_run("client=seda_robust", "client.student.rounds=1"),
        "simulation": build_run("runtime=simulation"),
        "multiprocess": build_run("runtime=multiprocess"),
        "resume": Invocation("resume", ["run", ["federation.rounds=2"]], {}),
        "report": Invocation("report", ["run"], {}),
        "robustness": Invocation("robustness", ["run"], robustness_options),
        "audit": Invocation("audit", ["run"], audit_options),
        "identity": Invocation("identity", [], {}),
        "export": Invocation("export", ["run"], {"output": "out", "to": provider, "client": 0}),
        "encrypt": Invocation("encrypt", ["images"], encrypt_options),
        "predict": Invocation("predict", ["out/model.sealed", "queries"], {}),
        "rotate": Invocation("rotate", ["run"], {}),
    }


def time_in_shell(invocation: Invocation) -> float:
    values = list(invocation.arguments)
    for name, value in invocation.options.items():
        values += [f"--{name.replace('_', '-')}", value]
    command = [*FL_CRYPT_COMMAND, invocation.command]
    for value in values:
        command += value if isinstance(value, list) else [value]
    return measure_process(command).seconds


def time_in_python(invocation: Invocation) -> float:
    function = getattr(fl_crypt, invocation.command)
    return time_call(partial(function, *invocation.arguments, **invocation.options)).seconds


def write_images(overrides: list[str], directory: Path) -> None:
    """Write the job's training images as 640x480 JPEG files, in seven class directories."""
    for client_id, shard in enumerate(load_shards(compose_config(overrides))):
        for row, label in zip(shard.train.rows, shard.train.labels, strict=True):
            path = directory / str(label % 7) / f"{client_id}-{row}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(shard.train.store[row]).resize((640, 480)).save(path)


def time_cases(
    time_invocation: Callable[[Invocation], float],
    data_directory: Path,
    image_count: int,
    selected_names: Sequence[str] | None,
) -> Iterator[tuple[str, float]]:
    """Yield each selected case's name and seconds. All start without cached features."""
    data_overrides = [
        "data=cifar100",
        f"data.path='{data_directory}'",
        f"data.train_size={image_count}",
        f"data.test_size={image_count // 5}",
    ]
    for cache_name in ("features", "seda"):
        shutil.rmtree(environment.get_cache_directory() / cache_name, ignore_errors=True)
    with TemporaryDirectory() as directory, chdir(directory):
        write_images([*JOB_OVERRIDES, *data_overrides], Path("images"))
        cases = build_cases(data_overrides, image_count, fl_crypt.identity())
        for name, invocation in cases.items():
            if not selected_names or name in (*selected_names, *REQUIRED_CASES):
                yield name, time_invocation(invocation)


def main() -> None:
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("data", type=parse_directory, help="a directory of CIFAR-100's parquet files")
    add("--images", type=int, nargs="+", default=[53, 530], help="training images of each size")
    add("--only", nargs="+", choices=build_cases([], 0, ""), help="the cases to run")
    options = parser.parse_args()

    headers = []
    cells_by_case = defaultdict(list)
    with TemporaryDirectory() as home:
        os.environ.update(FL_CRYPT_CACHE=f"{home}/cache", XDG_DATA_HOME=home)
        for name in fl_crypt.__all__:  # a Python program imports only once, so this is not timed
            getattr(fl_crypt, name)
        for interface, timer in (("shell", time_in_shell), ("python", time_in_python)):
            for image_count in options.images:
                header = f"{interface}, {image_count} images"
                headers.append(header)
                for name, seconds in time_cases(timer, options.data, image_count, options.only):
                    cells_by_case[name].append(f"{seconds:.1f}")
                    print(f"{header}, {name}: {seconds:.1f} s", file=sys.stderr)
    print_table(["seconds", *headers], [[name, *cells] for name, cells in cells_by_case.items()])


if __name__ == "__main__":
    main()
