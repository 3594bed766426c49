"""The commands that run experiments: `run`, `resume` and `report`."""

from collections.abc import Sequence
from typing import Any

import fl_crypt
from fl_crypt.cli.parser import (
    Subparsers,
    add_command,
    add_config_dir_argument,
    add_overrides_argument,
)
from fl_crypt.config import choices

_COMMON_KEYS = """\
common keys, with examples:
  data=folder data.path=DIR   your own images, with a directory for each class
  data.train_size=5000        the number of training images, over all clients
  federation.clients=10       the number of clients
  federation.rounds=20        the number of rounds of local training and aggregation
  partition=dirichlet partition.alpha=0.1
                              non-IID clients: a lower alpha gives more label skew
  model.name=deit_tiny_patch16_224
                              a ViT from timm
  recipe=fast                 train with less computation
  train.lr=0.001 train.batch_size=32 train.epochs=2
                              each client's local training in a round
  runtime.workers=4           the number of clients that train in parallel
  device=cuda                 auto, cpu, mps, cuda or cuda:N
  seed=1                      seeds the split, the initial weights and the batch order
  output_dir=DIR              the run's directory
"""

_RUN_EXAMPLES = """\
examples:
  fl-crypt run
  fl-crypt run data=cifar10 data.train_size=5000 federation.clients=10 federation.rounds=2
  fl-crypt run -m partition=iid,dirichlet seed=0,1,2
  fl-crypt run --cfg job
"""

_REPORT_EXAMPLES = """\
examples:
  fl-crypt report RUN --formats pdf
  fl-crypt report SWEEP --formats tex --target 0.9
  fl-crypt report SWEEP RUN RUN --output table --label FedProx Ours --baseline FedAvg
"""


def add_commands(subparsers: Subparsers) -> None:
    """Add `run`, `resume` and `report`."""
    _add_run_command(subparsers)
    _add_resume_command(subparsers)
    _add_report_command(subparsers)


def handle_run(
    overrides: list[str], multirun: bool = False, cfg: str = "", config_dir: str | None = None
) -> None:
    """Run an experiment, or a sweep of experiments."""
    from fl_crypt.jobs.compose import compose_yaml
    from fl_crypt.jobs.sweep import run_sweep
    from fl_crypt.reporting.console import print_results

    if cfg:
        print(compose_yaml(overrides, config_dir), end="")
    elif multirun:
        run_sweep(overrides, config_dir)
    else:
        print_results(fl_crypt.run(overrides, config_dir=config_dir))


def handle_resume(run_dir: str, overrides: list[str]) -> None:
    """Resume a run from its checkpoint, or finish a sweep."""
    from fl_crypt.jobs.sweep import resume_sweep
    from fl_crypt.reporting.console import print_results
    from fl_crypt.reporting.loader import read_reported_run
    from fl_crypt.runs.directory import RunDirectory
    from fl_crypt.runs.sweep_directory import is_sweep

    if is_sweep(run_dir):
        resume_sweep(run_dir, overrides)
        return
    results = fl_crypt.resume(run_dir, overrides)
    split_name = read_reported_run(RunDirectory(run_dir)).split  # format-1 results lack it
    print_results(results | {"scored_split": split_name})


def handle_report(labels: Sequence[tuple[str, str]] = (), **options: Any) -> None:
    """Rebuild the report of a run or a sweep, or compare several in one table."""
    report_path = fl_crypt.report(labels=dict(labels), **options)
    print(f"Report: {report_path}")


def _add_run_command(subparsers: Subparsers) -> None:
    group_lines = "".join(
        f"  {group}={'|'.join(names)}\n" for group, names in choices.list_config_groups().items()
    )
    parser = add_command(
        subparsers,
        "run",
        handle_run,
        preloaded_modules=[
            "fl_crypt.jobs.run",
            "fl_crypt.jobs.sweep",
            "fl_crypt.reporting.console",
        ],
        epilog=f"{_COMMON_KEYS}\ngroups:\n{group_lines}\n{_RUN_EXAMPLES}",
    )
    add_overrides_argument(parser, "config overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over a,b,c values")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed config and exit")
    add_config_dir_argument(parser)


def _add_resume_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "resume",
        handle_resume,
        preloaded_modules=[
            "fl_crypt.jobs.commands",
            "fl_crypt.jobs.sweep",
            "fl_crypt.reporting.console",
            "fl_crypt.reporting.loader",
        ],
    )
    parser.add_argument("run_dir", metavar="RUN_OR_SWEEP", help="its directory")
    add_overrides_argument(parser, "config overrides, such as federation.rounds=20")


def _add_report_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "report",
        handle_report,
        preloaded_modules=["fl_crypt.reporting.build"],
        epilog=_REPORT_EXAMPLES,
    )
    parser.add_argument(
        "path", nargs="+", metavar="RUN_OR_SWEEP", help="one directory, or several to compare"
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=["pdf", "png", "tex", "md", "csv"],
        help="in addition to SVG figures, and the table in Markdown and CSV",
    )
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="a comparison's directory (default: comparison)"
    )
    parser.add_argument(
        "--metric", help="the table's metric, such as macro_auc (default: accuracy)"
    )
    parser.add_argument(
        "--baseline", metavar="METHOD", help="the method to compare with (default: FedAvg)"
    )
    parser.add_argument(
        "--target",
        type=float,
        metavar="ACCURACY",
        help="count the rounds and traffic up to this accuracy, such as 0.9",
    )
    parser.add_argument(
        "--label",
        dest="labels",
        action="append",
        nargs=2,
        metavar=("OLD", "NEW"),
        help="rename a row or a column; may be repeated",
    )
