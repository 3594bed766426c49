import signal
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from fl_crypt.cli.main import build_parser, main


@pytest.fixture
def call_main(monkeypatch, capsys):
    """Return a function that runs a command line in this process, for its exit code and output."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # keeps pytest's SIGTERM handler

    def call(command_line):
        monkeypatch.setattr(sys, "argv", ["fl-crypt", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return call


def get_command_parsers():
    return build_parser()._subparsers._group_actions[0].choices


def test_main_prints_package_version(call_main):
    assert call_main("--version") == (0, f"fl-crypt {version('fl-crypt')}\n")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("audit RUN --per-key 0", "error: --per-key 0: "),
        ("robustness RUN --pgd-steps 0", "error: --pgd-steps 0: "),
        ("robustness RUN --epsilons 0.1 8", "error: --epsilons 8.0: "),
        ("report RUN --target 90", "error: --target 90.0 must be an accuracy"),
        ("audit RUN per_key=5", "did you mean --per-key?"),
        ("report RUN --metrik loss", "did you mean --metric?"),
        ("run seed=1 --rounds 3", "a config override is written KEY=VALUE"),
    ],
)
def test_main_names_flags_in_errors(call_main, command_line, message):
    exit_code, output = call_main(command_line)

    assert exit_code == 2
    assert message in output


@pytest.mark.parametrize("command_name", get_command_parsers())
def test_command_has_help_and_existing_preloaded_modules(call_main, command_name):
    command = get_command_parsers()[command_name].get_default("command")

    exit_code, output = call_main(f"{command_name} --help")

    assert exit_code == 0
    assert command.handler.__doc__ in output
    assert [name for name in command.preloaded_modules if find_spec(name) is None] == []
