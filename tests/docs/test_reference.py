"""The generated reference pages match the code."""

import inspect
import re
import runpy

import pytest
from helpers import REPOSITORY_ROOT

import fl_crypt

FUNCTION_SIGNATURE = re.compile(r"```python\nfl_crypt\.(\w+)(\(.*?)\n```", re.DOTALL)


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(REPOSITORY_ROOT / "scripts/write_reference.py"))["build_pages"]()


def test_reference_pages_are_up_to_date(pages):
    for name, expected_text in pages.items():
        committed_text = (REPOSITORY_ROOT / "docs/reference" / name).read_text()
        assert committed_text == expected_text, "run `python scripts/write_reference.py`"


def test_api_page_lists_parameters_of_every_public_function(pages):
    public_objects = [getattr(fl_crypt, name) for name in fl_crypt.__all__]
    expected = {
        function.__name__: list(inspect.signature(function).parameters)
        for function in filter(inspect.isfunction, public_objects)
    }
    actual = {
        name: re.findall(r"(\w+): ", signature)
        for name, signature in FUNCTION_SIGNATURE.findall(pages["api.md"])
    }
    assert actual == expected
