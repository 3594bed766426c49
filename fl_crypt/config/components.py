"""Importing and instantiating the classes that a config names by `_target_`.

These components are the strategy, the client mode, hooks, the data source, the partitioner and the
runtime.
"""

import inspect
import json
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fl_crypt.config.schema import Component, format_validation_error
from fl_crypt.config.suggestions import UnknownKeyError
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.errors import InputError, describe_error


def instantiate_component(
    key: str, spec: Component, code_dirs: Sequence[str] = (), **optional_arguments: Any
) -> Any:
    """Call the class `spec["_target_"]` with the options in `spec`.

    Args:
        key: The dotted config key of `spec`, for error messages.
        spec: `_target_` and the constructor's arguments, which are validated against its type
            annotations. Keys that start with an underscore are not passed.
        code_dirs: More directories in which to find the class's module.
        optional_arguments: Each is passed if the constructor declares it and `spec` does not.

    Raises:
        InputError: The class cannot be imported, or an option is unknown or invalid.
    """
    component_class = locate_component(key, spec, code_dirs)
    parameters = inspect.signature(component_class).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    annotations = _get_constructor_annotations(component_class)

    arguments = {name: value for name, value in optional_arguments.items() if name in parameters}
    for name, value in spec.items():
        if name.startswith("_"):
            continue
        if name not in parameters and not has_kwargs:
            raise UnknownKeyError(f"{key}.{name}")
        arguments[name] = _parse_option(f"{key}.{name}", value, annotations.get(name, Any))
    try:
        return component_class(**arguments)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: {describe_error(error)}") from error


def locate_component(key: str, spec: Component, code_dirs: Sequence[str] = ()) -> Any:
    """Import the class `spec["_target_"]`. The arguments are as for `instantiate_component`."""
    target = spec.get("_target_")
    if not isinstance(target, str):
        raise InputError(f"{key}._target_ must name a class")
    try:
        with _extend_import_path(code_dirs), pause_gc():
            return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key}: cannot import {target}: {describe_error(error)}") from error


@contextmanager
def _extend_import_path(directories: Sequence[str]) -> Iterator[None]:
    """Append to `sys.path` for the block only: a user's clients.py must not shadow ours later."""
    sys.path.extend(directories)
    try:
        yield
    finally:
        for directory in directories:
            last_index = max(index for index, entry in enumerate(sys.path) if entry == directory)
            del sys.path[last_index]


def _get_constructor_annotations(component_class: Any) -> dict[str, Any]:
    try:
        return get_type_hints(component_class.__init__, include_extras=True)
    except NameError:  # an annotation that is imported only for type checkers
        return {}


def _parse_option(key: str, value: Any, annotation: Any) -> Any:
    try:
        return TypeAdapter(annotation).validate_json(json.dumps(value), strict=True)
    except ValidationError as error:
        raise InputError(format_validation_error(error, key)) from None
    except PydanticUserError:  # pydantic has no schema for the type, so the class must validate it
        return value
