"""What the command line and the top-level functions import at start-up."""

import gc
import subprocess
import sys

import pytest

from fl_crypt.system.environment import pause_gc


def test_help_imports_no_large_library(runner):
    exit_code, output = runner.run_command("run", "--help", PYTHONPROFILEIMPORTTIME="1")

    imported_modules = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert exit_code == 0
    assert "argparse" in imported_modules
    assert not imported_modules & {"torch", "flwr", "hydra", "numpy"}


@pytest.mark.parametrize(
    ("function_name", "unused_module"),
    [("identity", "torch"), ("report", "torch"), ("encrypt", "timm")],
)
def test_function_does_not_import_unused_library(function_name, unused_module):
    program = (
        f"import sys, fl_crypt; fl_crypt.{function_name};"
        f" sys.exit({unused_module!r} in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("is_enabled", [False, True])
def test_pause_gc_restores_collector_after_error(is_enabled):
    if not is_enabled:
        gc.disable()
    try:
        with pytest.raises(ImportError), pause_gc():
            import nonexistent_module  # noqa: F401

        assert gc.isenabled() == is_enabled
        assert gc.get_freeze_count() == 0
    finally:
        gc.enable()
