"""The commands that attack a finished run: `robustness` and `audit`."""

from argparse import ArgumentTypeError
from fractions import Fraction
from typing import Any

import fl_crypt
from fl_crypt.cli.parser import Subparsers, add_command, add_run_argument

_PRELOADED_MODULES = ("fl_crypt.jobs.attacks", "fl_crypt.reporting.console")
_ROBUSTNESS_COUNT_FLAGS = {
    "--examples": "the number of test images (default: 256)",
    "--pgd-steps": "the iterations of PGD (default: 40)",
    "--apgd-steps": "the iterations of APGD, for each loss (default: 100)",
    "--square-queries": "the query budget of the Square attack (default: 5000)",
    "--extraction-queries": (
        "the query budget of model extraction; 0 skips it, the detector and the costs (default:"
        " 2000)"
    ),
}
_AUDIT_COUNT_FLAGS = {
    "--examples": "the number of test images for each key-recovery attack (default: 200)",
    "--per-key": "the number of images for each random key (default: 20)",
    "--members": "the number of training images for membership inference (default: 1000)",
}


def add_commands(subparsers: Subparsers) -> None:
    """Add `robustness` and `audit`."""
    _add_robustness_command(subparsers)
    _add_audit_command(subparsers)


def handle_robustness(**options: Any) -> None:
    """Attack a finished run's models with adversarial examples, and by model extraction."""
    from fl_crypt.reporting.attack_tables import build_extraction_table, build_records_table
    from fl_crypt.reporting.console import print_report_path, print_robustness, print_table
    from fl_crypt.system import console

    with console.show_progress():
        results = fl_crypt.robustness(**options)
    print_robustness(results)
    if options.get("extraction_queries") != 0:
        print_table(*build_extraction_table(results["extraction"]))
        print_table(*build_records_table(results["cost"]))
        if "detector" in results:
            print(f"The detector's AUC on transferred PGD: {results['detector']['auc']:.3f}")
    print_report_path(options["run_dir"])


def handle_audit(**options: Any) -> None:
    """Run key-recovery and membership inference attacks against a finished run."""
    from fl_crypt.reporting import attack_tables
    from fl_crypt.reporting.console import print_report_path, print_table
    from fl_crypt.runs.directory import RunDirectory
    from fl_crypt.system import console

    run_dir = options["run_dir"]
    with console.show_progress():
        recovery_rows = fl_crypt.audit(**options)
    if recovery_rows:
        print_table(*attack_tables.build_audit_table(recovery_rows))
        print(f"The pictures show private images: {run_dir}/private/audit\n")
    results = RunDirectory(run_dir).read_results() or {}
    print_table(*attack_tables.build_membership_table(results["membership"]))
    print(attack_tables.MEMBERSHIP_INFERENCE_NOTE)
    print_report_path(run_dir)


def _add_robustness_command(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "robustness", handle_robustness, preloaded_modules=_PRELOADED_MODULES
    )
    add_run_argument(parser)
    parser.add_argument(
        "--attacks",
        nargs="+",
        choices=["fgsm", "pgd", "apgd", "square"],
        help="the attacks to run (default: all)",
    )
    parser.add_argument(
        "--epsilons",
        nargs="+",
        type=_parse_fraction,
        metavar="E",
        help="the L-infinity bounds, on pixels in [0, 1] (default: 0.03 0.003 8/255)",
    )
    parser.add_argument(
        "--models", nargs="+", metavar="M", help="vit, ensemble or student (default: all)"
    )
    parser.add_argument(
        "--threats",
        nargs="+",
        choices=["transfer", "white_box"],
        help="the threat models (default: both)",
    )
    for flag, help_text in _ROBUSTNESS_COUNT_FLAGS.items():
        parser.add_argument(flag, type=int, metavar="N", help=help_text)


def _add_audit_command(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "audit", handle_audit, preloaded_modules=_PRELOADED_MODULES)
    add_run_argument(parser)
    for flag, help_text in _AUDIT_COUNT_FLAGS.items():
        parser.add_argument(flag, type=int, metavar="N", help=help_text)


def _parse_fraction(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError):
        raise ArgumentTypeError(f"{text} is not a number such as 0.03 or 8/255") from None
