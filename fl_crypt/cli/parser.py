"""The argparse helpers that the commands share, and the translation of errors to flag names."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TypeAlias

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_MIN_FLAG_SIMILARITY = 0.75
# A parameter at the start of an error message, as in "per_key=0" or, in a list, "epsilons.1=8".
_LEADING_PARAMETER = re.compile(r"(?P<name>\w+)(\.\d+)?=")


@dataclass(frozen=True)
class Command:
    """A subcommand of `fl-crypt`.

    Attributes:
        handler: The function that runs the command.
        parser: The parser of the command's own options.
        preloaded_modules: The large modules that `handler` needs. `main` imports them with the
            garbage collector paused.
    """

    handler: Callable[..., None]
    parser: argparse.ArgumentParser
    preloaded_modules: Sequence[str]


def add_command(
    subparsers: Subparsers,
    name: str,
    handler: Callable[..., None],
    *,
    preloaded_modules: Sequence[str],
    epilog: str = "",
) -> argparse.ArgumentParser:
    """Add a subcommand, and return its parser.

    An option that the user omits is not passed to `handler`, so the library's default applies.

    Args:
        subparsers: The subcommands of the top-level parser.
        name: The command's name.
        handler: As for `Command`. Its docstring is the help text.
        preloaded_modules: As for `Command`.
        epilog: Preformatted text that `--help` prints after the options.
    """
    parser = subparsers.add_parser(
        name,
        help=handler.__doc__,
        description=handler.__doc__,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(command=Command(handler, parser, preloaded_modules))
    return parser


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument that names a finished run."""
    parser.add_argument("run_dir", metavar="RUN", help="a finished run's directory")


def add_overrides_argument(
    parser: argparse.ArgumentParser, help_text: str, metavar: str = "KEY=VALUE"
) -> None:
    """Add positional config overrides, which `main` also accepts after the flags."""
    parser.add_argument("overrides", nargs="*", default=[], metavar=metavar, help=help_text)


def add_config_dir_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--config-dir` to a command that composes a config."""
    parser.add_argument(
        "-cd", "--config-dir", metavar="DIR", help="a directory of your own config files"
    )


def add_images_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional arguments that name images."""
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files or directories")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--device` to a command that runs a trained model."""
    parser.add_argument("--device", help="auto, cpu, mps, cuda or cuda:N (default: auto)")


def add_pixel_range_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--pixel-range` to a command that reads images for a trained model."""
    parser.add_argument(
        "--pixel-range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="black and white in 16-bit or float files that declare no bit depth (default: the"
        " model's range)",
    )


def replace_parameter_with_flag(message: str, parser: argparse.ArgumentParser) -> str:
    """Return `message` with a leading `per_key=0` rewritten as `--per-key 0`.

    A parameter for which `parser` has no flag is left unchanged.
    """
    flags = _get_flags_by_parameter(parser)
    match = _LEADING_PARAMETER.match(message)
    if match and match["name"] in flags:
        return f"{flags[match['name']]} {message[match.end() :]}"
    return message


def format_unrecognized_arguments(
    arguments: Sequence[str], parser: argparse.ArgumentParser, *, accepts_overrides: bool
) -> str:
    """Return the error message for `arguments`, with the most similar flag if there is one.

    Args:
        arguments: The arguments that `parser` did not recognise.
        parser: The command's parser.
        accepts_overrides: Whether the command takes `KEY=VALUE` arguments. If it does not, such an
            argument is probably a mistyped flag.
    """
    message = f"unrecognized arguments: {' '.join(arguments)}"
    candidates = [
        argument
        for argument in arguments
        if argument.startswith("-") or (not accepts_overrides and "=" in argument)
    ]
    mistyped_name = candidates[0].partition("=")[0].lstrip("-") if candidates else ""
    flag_names = [flag.lstrip("-") for flag in _get_flags_by_parameter(parser).values()]
    similar_names = get_close_matches(mistyped_name, flag_names, n=1, cutoff=_MIN_FLAG_SIMILARITY)
    if similar_names:
        return f"{message}; did you mean --{similar_names[0]}?"
    if accepts_overrides:
        return f"{message}; a config override is written KEY=VALUE, such as federation.rounds=20"
    return message


def _get_flags_by_parameter(parser: argparse.ArgumentParser) -> dict[str, str]:
    """Return each option's long flag, by the name of its Python parameter."""
    return {
        action.dest: action.option_strings[-1]
        for action in parser._actions
        if action.option_strings
    }
