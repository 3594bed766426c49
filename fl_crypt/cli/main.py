"""The entry point: argument parsing, process setup and exit codes."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

from fl_crypt.cli import attack, data, deploy, handover, inference, run
from fl_crypt.cli.parser import Command, format_unrecognized_arguments, replace_parameter_with_flag
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.errors import FlCryptError, InputError, describe_error
from fl_crypt.system.process_state import claim_process

_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2  # the same as argparse's
_EXIT_INTERRUPTED = 128 + signal.SIGINT


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit.

    An expected error is printed on one line, or with its traceback if FL_CRYPT_TRACEBACK is set.
    """
    command, options = _parse_arguments()
    _set_up_process()
    try:
        with pause_gc():
            for module_name in command.preloaded_modules:
                import_module(module_name)
        command.handler(**options)
    except KeyboardInterrupt:
        _exit_with_message(_EXIT_INTERRUPTED, "interrupted")
    except (FlCryptError, OSError) as error:
        if os.environ.get("FL_CRYPT_TRACEBACK"):
            raise
        message = replace_parameter_with_flag(describe_error(error), command.parser)
        exit_code = _EXIT_INVALID_INPUT if isinstance(error, InputError) else _EXIT_FAILURE
        _exit_with_message(exit_code, f"error: {message}")
    sys.exit(0)


def build_parser() -> argparse.ArgumentParser:
    """Return the top-level parser, with every command."""
    parser = argparse.ArgumentParser(
        prog="fl-crypt", description="Federated ViT fine-tuning with a key per client."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('fl-crypt')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, inference, data, attack, handover, deploy):
        module.add_commands(subparsers)
    return parser


def _parse_arguments() -> tuple[Command, dict[str, Any]]:
    """Return the selected command, and the keyword arguments of its handler."""
    # argparse alone rejects overrides that follow a flag, so they are collected here.
    namespace, extra_arguments = build_parser().parse_known_args()
    options = vars(namespace)
    command = options.pop("command")
    if extra_arguments:
        accepts_overrides = "overrides" in options
        has_unknown_flag = any(argument.startswith("-") for argument in extra_arguments)
        if has_unknown_flag or not accepts_overrides:
            command.parser.error(
                format_unrecognized_arguments(
                    extra_arguments, command.parser, accepts_overrides=accepts_overrides
                )
            )
        options["overrides"] += extra_arguments
    return command, options


def _set_up_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    claim_process()
    atexit.register(gc.freeze)  # skips a garbage collection at exit, which takes a second
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _exit_with_message(exit_code: int, message: str) -> NoReturn:
    print(f"fl-crypt: {message}", file=sys.stderr)
    sys.exit(exit_code)
