"""Composing conf/ and a user's overrides into a validated `Config`, with Hydra."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from fl_crypt.config.choices import CONF_DIRECTORY
from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import Config, config_to_dict, flatten_config
from fl_crypt.jobs.config_source import (
    MAX_NESTING,
    SCHEME,
    create_nesting_error,
    register_config_source,
    validate_nesting,
)
from fl_crypt.jobs.defaults import complete_config, count_sites
from fl_crypt.jobs.hydra_errors import MISSING_HEADER_MESSAGE, translate_hydra_errors
from fl_crypt.runs.migrations import migrate_class_paths
from fl_crypt.system.errors import InputError

# The keys whose values are paths or column names, which Hydra's grammar must not interpret.
_LITERAL_KEY = re.compile(r"output_dir|keystore|data\.path|data\.source\.(table|\w+_column)")
# A value that is empty, null, quoted, a choice() sweep or an interpolation.
_HYDRA_EXPRESSION = re.compile(r"""(null)?|(['"]).*\2|choice\(.*\)|.*\$\{.*""")
_LIST_OR_FALSE = re.compile(r"\[.*\]|false")
_MAX_COMMA_SEPARATED_PARTS = 32  # of one path


def compose_config(overrides: Sequence[str], config_dir: str | Path | None = None) -> Config:
    """Return the validated config of one run, with all derived defaults filled in.

    Args:
        overrides: Hydra overrides, such as `["data=cifar10", "seed=1"]`.
        config_dir: A directory with the user's config files and classes.

    Raises:
        InputError: An override, a config file or a resulting value is invalid.
    """
    return validate_tree(compose_tree(overrides, config_dir))


def compose_yaml(overrides: Sequence[str], config_dir: str | Path | None) -> str:
    """Return the result of `compose_config` as YAML."""
    config = compose_config(overrides, config_dir)
    return yaml.safe_dump(config_to_dict(config), sort_keys=False)


def compose_tree(overrides: Sequence[str], config_dir: str | Path | None = None) -> DictConfig:
    """Return Hydra's unresolved, unvalidated config. The arguments are as for `compose_config`."""
    with translate_hydra_errors(), initialize_hydra():
        prepared = prepare_overrides(overrides, sweeping=False)
        return hydra.compose("config", [*build_search_path_overrides(config_dir), *prepared])


def validate_tree(tree: DictConfig) -> Config:
    """Resolve the result of `compose_tree`, validate it, and fill in the derived defaults."""
    with translate_hydra_errors():
        _update_class_paths(tree)
        values = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    if "experiment" in tree:
        raise InputError(MISSING_HEADER_MESSAGE)
    return complete_config(cast(dict[str, Any], values))


def parse_run_config(run_config: Mapping[str, Any]) -> list[str]:
    """Return the overrides in `flwr run . --run-config`, whose keys pyproject.toml declares."""
    settings = {key: value for key, value in run_config.items() if value != ""}
    extra_overrides = shlex.split(str(settings.pop("overrides", "")))
    return [*(f"{key}={value}" for key, value in settings.items()), *extra_overrides]


def build_search_path_overrides(config_dir: str | Path | None) -> list[str]:
    """Return the overrides that add the config files and Python modules in `config_dir`."""
    if config_dir is None:
        return []
    directory = Path(config_dir).expanduser().resolve()
    if not directory.is_dir():
        raise InputError(f"the config directory {config_dir} does not exist")
    search_path = f"{SCHEME}://{directory}"
    return [
        f"hydra.searchpath=[{_quote(search_path)}]",
        f"code_dirs=[{_quote(str(directory))},{_quote(str(directory.parent))}]",
    ]


def prepare_overrides(overrides: Sequence[str], *, sweeping: bool = True) -> list[str]:
    """Validate `overrides`, and quote their paths and column names.

    Unquoted, Hydra would parse `007` as a number, and reject accents and brackets.

    Args:
        overrides: The overrides as the user typed them.
        sweeping: Whether a comma separates values, unless it is part of a path that exists.

    Raises:
        InputError: An override is nested too deeply, or sets Hydra's output directory.
    """
    if isinstance(overrides, str):
        raise InputError("overrides must be a list of strings, such as ['seed=1']")
    return [_prepare_override(override, sweeping=sweeping) for override in overrides]


@contextmanager
def initialize_hydra() -> Iterator[None]:
    """Initialise Hydra with conf/ for the block, then restore the caller's Hydra singleton."""
    register_config_source()
    OmegaConf.register_new_resolver("site_count", count_sites, replace=True)
    previous_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF_DIRECTORY), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = previous_hydra


def _update_class_paths(tree: DictConfig) -> None:
    """Update the paths of moved classes in a user's files, before a resolver imports them."""
    settings = flatten_config(cast(dict[str, Any], OmegaConf.to_container(tree)))
    for key, value in migrate_class_paths(settings).items():
        if value is not settings[key]:
            OmegaConf.update(tree, key, value)


def _prepare_override(override: str, *, sweeping: bool) -> str:
    prefixed_key, separator, value = override.partition("=")
    key = prefixed_key.lstrip("+")
    if key in ("hydra.run.dir", "hydra.sweep.dir"):
        raise InputError(f"{prefixed_key} has no effect here; set output_dir")
    if key.count(".") > MAX_NESTING:
        raise create_nesting_error(f"the key {prefixed_key[:40]}...")
    validate_nesting(override, f"the override of {prefixed_key[:40]}")
    if not separator or not _is_literal(key, value):
        return override
    literals = _split_paths(value) if sweeping else [value]
    return f"{prefixed_key}={','.join(map(_quote_literal, literals))}"


def _is_literal(key: str, value: str) -> bool:
    """Return whether `value` is a path or a column name that is not in Hydra's grammar."""
    if not (_LITERAL_KEY.fullmatch(key) or (key == "model.name" and _is_local_model(value))):
        return False
    if key.startswith("data.source.") and _LIST_OR_FALSE.fullmatch(value):
        return False
    return not _HYDRA_EXPRESSION.fullmatch(value) or _is_existing_path(value)


def _is_local_model(model_name: str) -> bool:
    return LOCAL_MODEL_PREFIX in model_name or any(map(_is_existing_path, _split_paths(model_name)))


def _split_paths(text: str) -> list[str]:
    """Split `text` at its commas, except for those inside the longest paths that exist."""
    parts = text.split(",")
    paths = []
    while parts:
        part_count = min(len(parts), _MAX_COMMA_SEPARATED_PARTS)
        while part_count > 1 and not _is_existing_path(",".join(parts[:part_count])):
            part_count -= 1
        paths.append(",".join(parts[:part_count]))
        del parts[:part_count]
    return paths


def _is_existing_path(text: str) -> bool:
    # Unlike pathlib, os.path does not raise for a name that is too long, or an unknown `~user`.
    path = os.path.expanduser(text.removeprefix(LOCAL_MODEL_PREFIX))  # noqa: PTH111
    return os.path.exists(path)  # noqa: PTH110


def _quote_literal(text: str) -> str:
    """Quote `text` and escape its interpolations. `null` keeps its meaning."""
    return text if text == "null" else _quote(text.replace("${", "\\${"))


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
