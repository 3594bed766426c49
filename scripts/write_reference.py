"""Generate docs/reference/api.md and interfaces.md from signatures and docstrings.

python scripts/write_reference.py
"""

import argparse
import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fl_crypt
from clients.plain import PlainClient
from fl_crypt import modes
from fl_crypt.attacks.table import Budget
from fl_crypt.data.overview import Overview
from fl_crypt.handover.predictions import Prediction
from fl_crypt.methods.strategy import ClientRound, ServerRound, Strategy
from fl_crypt.models.flat import Layout
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Field
from fl_crypt.system import errors
from strategies.hooks import Hook
from strategies.state import ServerState

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Edit the docstrings, and run it again. -->"
MAX_SIGNATURE_WIDTH = 90
MAX_TEXT_WIDTH = 110

API_INTRODUCTION = """# The Python API

Each entry starts with the name under which you import it. A command and a function with the same
name do the same. Invalid input raises an `InputError` whose message names the cause. To write a
strategy, a client mode or a hook, see [the interfaces](interfaces.md)."""

INTERFACES_INTRODUCTION = """# The three interfaces

To extend fl-crypt, subclass `Strategy`, `ClientMode` or `Hook`, and name your class in a YAML file.
[The guide](../guides/extending.md) has a working example of each. Below, each base class is
followed by the types that its methods take and return. You must implement the methods that are
marked as abstract. `Values` is a dict of NumPy arrays and numbers, and `Config` holds the run's
settings as attributes, such as `config.train.lr`."""

# A string is a top-level name of `fl_crypt`.
API_SECTIONS: dict[str, list[Any]] = {
    "Running experiments": ["run", "resume", "report", "inspect_data"],
    "Using a trained model": ["classify", "evaluate", "export"],
    "Attacking a model": ["robustness", "audit"],
    "Deploying an encrypted model": ["identity", "encrypt", "predict", "decrypt", "rotate"],
    "The cipher": ["Key", "encrypt_model", "encrypt_images", "decrypt_model", "decrypt_images"],
    "Arguments and results": [Budget, "Classified", "Evaluation", "Interval", Overview, Prediction],
    "Errors": [errors.FlCryptError, errors.InputError, errors.RunError],
}

INTERFACE_SECTIONS: dict[str, list[Any]] = {
    "Strategies": [Strategy, ServerRound, ClientRound, Channel, Field, Weights, Layout],
    "Client modes": [modes.ClientMode, PlainClient, modes.Stage, modes.LocalRound, modes.Question],
    "Hooks": [Hook, ServerState],
}

# Of these classes, only the listed methods are public API.
PUBLIC_METHODS: dict[type, set[str]] = {
    Budget: set(),
    Layout: set(),
    Overview: set(),
    PlainClient: set(),
    ServerState: {"models", "weights", "ask_mode"},
    Weights: set(),
}

# A Google-style section: a title line, and all indented or blank lines up to the last indented one.
DOCSTRING_SECTION = re.compile(
    r"^(Args|Attributes|Raises|Returns|Yields|Note|Examples?):\n((?:\n*[ ]+.*)+)", re.MULTILINE
)


def build_pages() -> dict[str, str]:
    """Return the Markdown of each page, by file name."""
    return {
        "api.md": render_page(API_INTRODUCTION, API_SECTIONS),
        "interfaces.md": render_page(INTERFACES_INTRODUCTION, INTERFACE_SECTIONS),
    }


def render_page(introduction: str, sections: dict[str, list[Any]]) -> str:
    """Return a page with a linked index and the entries of each section."""
    blocks = [NOTICE, introduction]
    for title, entries in sections.items():
        items = [getattr(fl_crypt, entry) if isinstance(entry, str) else entry for entry in entries]
        links = [f"[`{item.__name__}`](#{item.__name__.lower()})" for item in items]
        blocks += [f"## {title}", textwrap.fill(", ".join(links), MAX_TEXT_WIDTH)]
        for item in items:
            blocks += render_entry(item)
    return "\n\n".join(blocks) + "\n"


def render_entry(item: Any) -> Iterator[str]:
    """Yield the Markdown blocks of a function or class.

    They come from its source code, where annotations are spelled as their author wrote them.
    """
    name = item.__name__
    source = inspect.getsource(item)
    node: Any = ast.parse(source).body[0]
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield render_code(format_signature(node, prefix="fl_crypt."))
        yield render_docstring(get_docstring(node))
        return
    module_name = "fl_crypt" if name in fl_crypt.__all__ else item.__module__
    field_lines = list_field_lines(node, source.splitlines())
    yield render_code("\n".join([f"class {module_name}.{name}", *field_lines]))
    yield render_docstring(get_docstring(node))
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and is_public_method(item, member.name):
            yield from render_method(name, member)


def render_method(class_name: str, method: ast.FunctionDef) -> Iterator[str]:
    """Yield the Markdown blocks of a method or property."""
    decorators = {ast.unparse(decorator) for decorator in method.decorator_list}
    suffix = " (abstract)" if "abstractmethod" in decorators else ""
    yield f"#### {class_name}.{method.name}{suffix}"
    if decorators & {"property", "cached_property"} and method.returns:
        yield render_code(f"{method.name}: {ast.unparse(method.returns)}")
    else:
        prefix = f"{class_name}." if "classmethod" in decorators else ""
        yield render_code(format_signature(method, prefix))
    yield render_docstring(get_docstring(method))


def is_public_method(owner: type, method_name: str) -> bool:
    if owner in PUBLIC_METHODS:
        return method_name in PUBLIC_METHODS[owner]
    return not method_name.startswith("_")


def list_field_lines(node: ast.ClassDef, source_lines: list[str]) -> list[str]:
    """Return the source lines that declare a class's attributes, with their trailing comments."""
    field_lines = []
    for member in node.body:
        is_assignment = isinstance(member, ast.AnnAssign | ast.Assign)
        if is_assignment and not ast.unparse(member).startswith(("_", "model_config")):
            field_lines += source_lines[member.lineno - 1 : member.end_lineno]
    return field_lines


def format_signature(node: ast.FunctionDef, prefix: str) -> str:
    """Return a signature without `self` or `cls`, with one parameter per line if it is long."""
    arguments = node.args
    positional = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(format_parameter, positional, defaults))
    if arguments.vararg:
        parameters.append(f"*{format_parameter(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{format_parameter(arguments.kwarg)}")

    opening = f"{prefix}{node.name}("
    closing = f") -> {ast.unparse(node.returns) if node.returns else None}"
    single_line = opening + ", ".join(parameters) + closing
    if len(single_line) <= MAX_SIGNATURE_WIDTH:
        return single_line
    return "\n".join([opening, *(f"    {parameter}," for parameter in parameters), closing])


def format_parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    text = ast.unparse(argument)
    return f"{text} = {ast.unparse(default)}" if default else text


def get_docstring(node: ast.FunctionDef | ast.ClassDef) -> str:
    docstring = ast.get_docstring(node)
    if not docstring:
        raise ValueError(f"{node.name} is public API and has no docstring; add one")
    return docstring


def render_docstring(docstring: str) -> str:
    """Convert the Google-style sections of `docstring` to Markdown, and keep all other text."""
    return DOCSTRING_SECTION.sub(lambda match: render_section(*match.groups()), docstring)


def render_section(title: str, indented_body: str) -> str:
    body = textwrap.dedent(indented_body).strip("\n")
    if title in ("Args", "Attributes", "Raises"):
        items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
        items = items.replace("\n    ", "\n  ")
        return f"**{'Arguments' if title == 'Args' else title}:**\n\n{items}"
    if title.startswith("Example"):
        return f"**{title}:**\n\n{body if '```' in body else render_code(body)}"
    return f"**{title}:** {body}"


def render_code(code: str) -> str:
    return f"```python\n{code}\n```"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for file_name, text in build_pages().items():
        (OUTPUT_DIRECTORY / file_name).write_text(text)


if __name__ == "__main__":
    main()
