"""The commands that use a trained model: `classify` and `evaluate`."""

import sys
from argparse import ArgumentParser
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import fl_crypt
from fl_crypt.cli.parser import (
    Subparsers,
    add_command,
    add_device_argument,
    add_images_argument,
    add_overrides_argument,
    add_pixel_range_argument,
    add_run_argument,
)

_CLASSIFY_EXAMPLES = """\
examples:
  fl-crypt classify outputs/RUN photo.jpg
  fl-crypt classify outputs/RUN scans/ -o classes.csv
"""
_EVALUATE_EXAMPLES = """\
examples:
  fl-crypt evaluate outputs/RUN                  the run's own test images
  fl-crypt evaluate outputs/RUN other-hospital/  a directory for each class
  fl-crypt evaluate outputs/RUN export/labels.csv data.source.label_column=finding
"""
_MAX_PRINTED_CLASSES = 30


def add_commands(subparsers: Subparsers) -> None:
    """Add `classify` and `evaluate`."""
    _add_classify_command(subparsers)
    _add_evaluate_command(subparsers)


def handle_classify(output: str | None = None, **options: Any) -> None:
    """Classify image files with a run's model, and write every class's probability as CSV."""
    from fl_crypt.system import console

    # A progress bar would be interleaved with rows that go to the terminal.
    writes_to_terminal = not output and sys.stdout.isatty()
    with nullcontext() if writes_to_terminal else console.show_progress():
        fl_crypt.classify(**options, output=output or sys.stdout.buffer, keep=False)
    if output:
        print(f"The classes are in {output}")


def handle_evaluate(overrides: list[str], output: str | Path | None = None, **options: Any) -> None:
    """Evaluate a run's model on labelled images, with confidence intervals and ROC curves."""
    from fl_crypt.config.paths import generate_output_dir
    from fl_crypt.system import console

    # The first positional argument is the dataset's path, unless it is an override.
    if overrides and ("=" not in overrides[0] or Path(overrides[0]).exists()):
        options["data"], *overrides = overrides
    if output is None:
        output = Path("evaluations") / generate_output_dir().name
    with console.show_progress():
        evaluation = fl_crypt.evaluate(**options, output=output, overrides=overrides)

    from fl_crypt.inference.report import build_class_table, build_metrics_table
    from fl_crypt.reporting.console import print_table

    print(evaluation.summary, end="\n\n")
    print_table(*build_metrics_table(evaluation))
    class_headers, class_rows = build_class_table(evaluation)
    if len(class_rows) <= _MAX_PRINTED_CLASSES:
        print_table(class_headers, class_rows)
    for line in (*evaluation.notes, *evaluation.warnings):
        print(line)
    print(f"Report: {Path(output) / 'report.html'}")


def _add_classify_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "classify",
        handle_classify,
        preloaded_modules=["fl_crypt.inference.classify"],
        epilog=_CLASSIFY_EXAMPLES,
    )
    add_run_argument(parser)
    add_images_argument(parser)
    parser.add_argument(
        "-o", "--output", metavar="CSV", help="a new file (default: standard output)"
    )
    _add_model_arguments(parser)


def _add_evaluate_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "evaluate",
        handle_evaluate,
        preloaded_modules=["fl_crypt.inference.evaluate"],
        epilog=_EVALUATE_EXAMPLES,
    )
    add_run_argument(parser)
    add_overrides_argument(
        parser,
        "class directories or a label table, and any data.source keys for reading them",
        metavar="DATA [KEY=VALUE]",
    )
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="the report's directory (default: evaluations/DATE)"
    )
    parser.add_argument(
        "--split",
        choices=["test", "val", "train", "all"],
        help="the split to evaluate (default: the first of these that the data has)",
    )
    parser.add_argument(
        "--exclude",
        choices=["patients", "images", "none"],
        help="exclude training images and their patients, only those images, or none (default:"
        " patients)",
    )
    _add_model_arguments(parser)


def _add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="NAME", help="vit, ensemble, student or blind (default: vit)"
    )
    parser.add_argument(
        "--client", metavar="N|SITE", help="the client whose personalised model is used"
    )
    add_device_argument(parser)
    add_pixel_range_argument(parser)
