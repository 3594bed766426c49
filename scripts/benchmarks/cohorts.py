"""The speed targets of the cohort executor, as measured. Use an idle machine.

pip install --no-deps --target PFL pfl==0.6.0 prv-accountant==0.2.0
python scripts/benchmarks/cohorts.py CIFAR10 --pfl PFL [--rows ROW ...] [--json FILE]

Both sides of a row do the same arithmetic, and evaluate the same images after every round. They are
compared by the wall time between their rounds' metrics, without the first and the last round.

Rows, for --rows:
  one-thread, all-cores  1,000 clients of 50 images and a very small ViT, against pfl
  full, lora             ViT-Tiny at 64 px and 100 Dirichlet clients, against pfl
  head                   1,000 clients with cached features, against commit 13ffb99
  large                  six clients and ViT-Tiny at 224 px, against pfl and --previous
  fake-device            operations and transfers in the paper's setting at a small width
  population, history    the cost of ten times the clients, and of ten times the rounds
  gpu, paper             ViT-B against pfl, and the paper's two experiments; both need CUDA
"""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from baselines.launcher import VIT_BASE
from harness import create_parser, parse_directory
from machine import describe_machine
from targets.rows import MEASUREMENTS, CohortBenchmark, PflVariant, parse_pfl_variant
from targets.table import MIN_ROUND_COUNT, Row, print_rows

from fl_crypt.system import files
from fl_crypt.system.errors import InputError

PFL_ROWS = {"one-thread", "all-cores", "full", "lora", "large", "gpu"}


def build_parser() -> argparse.ArgumentParser:
    parser = create_parser(__doc__)
    add = parser.add_argument
    row_names = list(MEASUREMENTS)
    add("cifar10", type=parse_directory, help="a directory of CIFAR-10's parquet files")
    add("--cifar100", type=parse_directory, help="a directory of CIFAR-100's, for paper")
    add("--pfl", type=parse_directory, help="pfl's directory, unless it is importable")
    add("--rows", nargs="+", choices=row_names, default=row_names, metavar="ROW", help="see above")
    add("--json", type=Path, metavar="FILE", help="write the measurements to it after each row")
    add("--quick", action="store_true", help="check the script on tiny inputs; ignore its figures")
    add("--rounds", type=int, metavar="N", help="in all rows but history and paper")
    add("--overrides", nargs="+", default=[], help="for this checkout's runs only")
    add("--previous", default="29bb679", metavar="REVISION", help="the previous release")
    add("--large-size", type=int, default=96, metavar="N", help="training images in large")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="of one-thread and all-cores")
    add("--gpu-device", choices=["cpu", "cuda"], default="cuda", help="cpu rehearses gpu and paper")
    add("--gpu-model", default=VIT_BASE, help="the model of gpu and paper")
    add("--gpu-size", type=int, default=10_000, metavar="N", help="training images in gpu")
    add("--random-weights", action="store_true", help="in gpu and paper, to avoid a download")
    add(
        "--pfl-variants",
        nargs="+",
        type=parse_pfl_variant,
        default=[
            PflVariant(count, is_compiled) for count in (1, 5) for is_compiled in (False, True)
        ],
        metavar="WORKERS[+compile]",
        help="pfl's configurations on a GPU, of which the fastest counts",
    )
    return parser


def write_json(options: argparse.Namespace, rows: list[Row]) -> None:
    entries = [asdict(row) | {"runs": [run._asdict() for run in row.runs]} for row in rows]
    content = {"machine": describe_machine(), "options": vars(options), "rows": entries}
    files.write_bytes(options.json, json.dumps(content, indent=1, default=str).encode())


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < MIN_ROUND_COUNT:
        parser.error(f"--rounds={options.rounds} is less than {MIN_ROUND_COUNT}")
    has_pfl = (options.pfl / "pfl").is_dir() if options.pfl else find_spec("pfl")
    if PFL_ROWS & set(options.rows) and not has_pfl:
        parser.error("pfl was not found; set --pfl to the directory in which it is installed")

    options.overrides = ["runtime.cohort_size=auto", *options.overrides]
    benchmark = CohortBenchmark(options)
    rows: list[Row] = []
    has_failed = False
    for name in options.rows:
        print(f"{name}:", file=sys.stderr, flush=True)
        try:
            rows.extend(MEASUREMENTS[name](benchmark))
        except (SystemExit, InputError) as error:  # the harness exits if a process fails
            print(error, file=sys.stderr, flush=True)
            rows.append(Row(name, "-", "failed"))
            has_failed = True
        if options.json:
            write_json(options, rows)

    print_rows(rows)
    print(describe_machine() + ("; --quick, so the figures are not valid" if options.quick else ""))
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
