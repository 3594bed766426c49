import ast
import importlib.metadata
import inspect
import subprocess
import sys

import pytest

import fl_crypt


@pytest.mark.parametrize("name", fl_crypt.__all__)
def test_public_name_resolves(name):
    assert getattr(fl_crypt, name).__name__ == name


def test_type_checkers_see_every_public_name():
    nodes = ast.walk(ast.parse(inspect.getsource(fl_crypt)))
    module_by_name = {
        alias.asname: node.module.removeprefix("fl_crypt.")
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert module_by_name == fl_crypt._MODULE_BY_NAME


def test_dir_lists_public_names():
    assert {"run", "Classified", "Evaluation", "Interval", "__version__"} <= set(dir(fl_crypt))


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'train'"):
        _ = fl_crypt.train


def test_version_is_that_of_installed_distribution():
    assert fl_crypt.__version__ == importlib.metadata.version("fl-crypt")


def test_import_disables_telemetry_and_loads_no_large_library():
    program = (
        "import os, sys; os.environ['FLWR_TELEMETRY_ENABLED'] = '1'; import fl_crypt;"
        " print(os.environ['FLWR_TELEMETRY_ENABLED'],"
        " *{'flwr', 'hydra', 'numpy', 'pydantic', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0\n"
