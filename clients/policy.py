"""The site policy: which parts of the server's config a node accepts.

A run's config comes from the server, and names classes to import and paths to read. A node checks
both against its allow list, unless its launcher has declared that it trusts the server. The local
runtimes declare that with `trust-jobs=true` in the node config, and Flower's simulation engine by
being the ClientApp's caller. Nothing that the server sends affects either declaration.
"""

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import yaml

from fl_crypt.config import schema
from fl_crypt.config.choices import CONF_DIRECTORY
from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import Config
from fl_crypt.runtimes.flower import is_called_by_simulation_engine
from fl_crypt.system import environment
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import ClientRejectedError, InputError

NodeConfig = Mapping[str, Any]
KeyPath = tuple[str, ...]

# A pattern admits no further dot, which could reach any object that the package imports.
_LIBRARY_CLASS_PATTERNS = {
    "strategy": re.compile(r"flwr\.serverapp\.strategy\.[A-Z]\w*"),
    "partition": re.compile(r"flwr_datasets\.partitioner\.[A-Z]\w*"),
}
_LOCATION_PATTERN = re.compile(r"[/\\:]|^[.~]")  # a path, a URL or a hub repository
_TIMM_FILE_OPTIONS = ("checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay")
_FREE_TEXT_KEYS = ("label", "device")
_SERVER_ONLY_GROUPS = ("hooks", "encryption", "runtime")
_CLASS_NAMES_KEY = ("data", "source", "classes")

_REQUIREMENT_KEYS = ("require-secure", "max-epsilon")
_MISSPELLING_SIMILARITY = 0.7
_MAX_DELTA = 1e-5
_MAX_QUOTED_LENGTH = 200


@dataclass(frozen=True)
class SiteRequirements:
    """The privacy protections without which a site does not take part in a run.

    Attributes:
        secure_aggregation: Whether the run must use secure aggregation.
        max_epsilon: If not None, the run must use DP-SGD with at most this epsilon.
    """

    secure_aggregation: bool
    max_epsilon: float | None

    def validate_run(self, config: Config, *, is_secure: bool) -> None:
        """Raise ClientRejectedError unless the run meets the requirements.

        Args:
            config: The run's config.
            is_secure: Whether the server has enabled secure aggregation.
        """
        if self.secure_aggregation and not is_secure:
            raise ClientRejectedError(
                "this site requires secure aggregation; set federation.secure=true",
                code=ErrorCode.SECURE_AGGREGATION_REQUIRED,
            )
        if self.max_epsilon is None:
            return
        privacy = config.privacy
        if not (privacy and privacy.epsilon <= self.max_epsilon and privacy.delta <= _MAX_DELTA):
            raise ClientRejectedError(
                f"this site requires privacy=dp_sgd, with privacy.epsilon <= {self.max_epsilon:g}"
                f" and privacy.delta <= {_MAX_DELTA:g}",
                code=ErrorCode.DP_REQUIRED,
            )


def parse_site_requirements(node_config: NodeConfig) -> SiteRequirements:
    """Parse the node config's `require-secure` and `max-epsilon`.

    Raises:
        InputError: If a value is invalid, or a key is a misspelling of either. Ignoring such a key
            would silently disable the protection.
    """
    for key in node_config:
        matches = difflib.get_close_matches(
            key.lower(), _REQUIREMENT_KEYS, n=1, cutoff=_MISSPELLING_SIMILARITY
        )
        if matches and matches != [key]:
            raise InputError(f"the node config has the unknown key {key}; write {matches[0]}")
    max_epsilon = node_config.get("max-epsilon")
    if max_epsilon is not None:
        if type(max_epsilon) not in (int, float) or not 0 < max_epsilon < math.inf:
            raise InputError(
                f"the node config's max-epsilon must be finite and above 0, not {max_epsilon!r}"
            )
        max_epsilon = float(max_epsilon)
    return SiteRequirements(_get_flag(node_config, "require-secure"), max_epsilon)


def apply_site_policy(config: Config, node_config: NodeConfig) -> Config:
    """Return the config as this site runs it, with the site's own paths.

    The site must build and read everything from the result, never from the server's config.

    Args:
        config: The config that the server sent.
        node_config: The site's paths, its allow list and `trust-jobs`.

    Raises:
        InputError: If `config` names a class or a location that the site does not allow.
    """
    site_config = _substitute_site_paths(config, node_config)
    if _get_flag(node_config, "trust-jobs") or is_called_by_simulation_engine():
        return site_config

    _validate_file_access(site_config, node_config)
    allow_list = _get_allow_list(node_config)
    values = schema.config_to_dict(site_config)
    replacements: dict[str, Any] = {
        "output_dir": None,
        "keystore": str(node_config.get("keystore") or environment.get_default_keystore()),
        "code_dirs": [str(node_config["code-dir"])] if "code-dir" in node_config else [],
    }
    for group, value in values.items():
        if group in _SERVER_ONLY_GROUPS:
            replacements[group] = _remove_custom_targets(group, value)
        elif group not in replacements and group not in _FREE_TEXT_KEYS:
            _validate_group(group, value, allow_list)
    return schema.config_from_dict(values | replacements)


def _substitute_site_paths(config: Config, node_config: NodeConfig) -> Config:
    """Return `config` with the node's `data-path`, `model-path` and `keystore`."""
    data = config.data
    if "data-path" in node_config:
        source = dict(data.source)
        if "repository" in source:
            source["repository"] = None
        data = replace(data, path=str(node_config["data-path"]), source=source)
    model = config.model
    if "model-path" in node_config and model.name.startswith(LOCAL_MODEL_PREFIX):
        model = replace(model, name=f"{LOCAL_MODEL_PREFIX}{node_config['model-path']}")
    keystore = node_config.get("keystore", config.keystore)
    return replace(config, data=data, model=model, keystore=keystore)


def _get_allow_list(node_config: NodeConfig) -> set[str]:
    """Return the entries of the node's `allow`, and the node's own paths."""
    allow_list = {entry.strip() for entry in str(node_config.get("allow", "")).split(",")} - {""}
    if "data-path" in node_config:
        allow_list.add(str(node_config["data-path"]))
    if "model-path" in node_config:
        allow_list.add(f"{LOCAL_MODEL_PREFIX}{node_config['model-path']}")
    return allow_list


def _validate_file_access(config: Config, node_config: NodeConfig) -> None:
    """Reject the keys that name a file even if their value does not look like a path."""
    for option in _TIMM_FILE_OPTIONS:
        if option in config.model.options:
            raise InputError(
                f"this site does not accept model.options.{option}; remove it",
                code=ErrorCode.MODEL_OPTION_NOT_ALLOWED,
            )
    if config.data.path and "data-path" not in node_config:
        raise InputError(
            "this site does not read the server's data.path; set data-path in its node config",
            code=ErrorCode.DATA_PATH_NOT_ALLOWED,
        )


def _validate_group(group: str, group_value: Any, allow_list: set[str]) -> None:
    """Reject each class and location in a config group that is neither built in nor allowed."""
    strings = list(_iter_strings((group,), group_value))
    # A class on the allow list may take any locations as options.
    allowed_components = [
        key[:-1] for key, value in strings if key[-1] == "_target_" and value in allow_list
    ]
    for key, value in strings:
        if value in allow_list:
            continue
        if key[-1] == "_target_":
            error_code = ErrorCode.CLASS_NOT_ALLOWED
            is_accepted = _is_built_in_class(group, value)
        else:
            error_code = ErrorCode.LOCATION_NOT_ALLOWED
            is_accepted = (
                not _is_location(key, value)
                or (group, key[-1], value) in _load_built_in_values()
                or any(key[: len(component)] == component for component in allowed_components)
            )
        if not is_accepted:
            raise InputError(
                f"this site does not accept {'.'.join(key)}={value[:_MAX_QUOTED_LENGTH]}; its"
                " operator can list the value under `allow` in the node config, or with"
                " `fl-crypt site --allow`",
                code=error_code,
            )


def _is_location(key: KeyPath, value: str) -> bool:
    if key[:-1] == _CLASS_NAMES_KEY:  # a class name may contain a slash, as in "T-shirt/top"
        return False
    # Any `repository` may name a relative directory.
    return key[-1] == "repository" or bool(_LOCATION_PATTERN.search(value))


def _remove_custom_targets(group: str, value: Any) -> Any:
    """Return `value` without the `_target_` keys that are not built in.

    Server-side components then need no entry in the allow list, and a site cannot instantiate them.
    """
    if isinstance(value, list):
        return [_remove_custom_targets(group, item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _remove_custom_targets(group, item)
        for key, item in value.items()
        if key != "_target_" or _is_built_in_class(group, str(item))
    }


def _is_built_in_class(group: str, target: str) -> bool:
    """Return whether conf/ names `target` in `group`, or it is a library's class for `group`."""
    if (group, "_target_", target) in _load_built_in_values():
        return True
    pattern = _LIBRARY_CLASS_PATTERNS.get(group)
    return bool(pattern and pattern.fullmatch(target))


@cache
def _load_built_in_values() -> frozenset[tuple[str, str, str]]:
    """Return (top-level key, leaf key, value) for every string in the installed conf/."""
    built_in_values = set()
    for path in CONF_DIRECTORY.rglob("*.yaml"):
        text = path.read_text(encoding="utf-8")
        is_global = path.parent == CONF_DIRECTORY or text.startswith("# @package _global_")
        package = () if is_global else path.relative_to(CONF_DIRECTORY).parts[:1]
        for key, value in _iter_strings(package, yaml.safe_load(text)):
            built_in_values.add((key[0], key[-1], value))
    return frozenset(built_in_values)


def _iter_strings(key: KeyPath, value: Any) -> Iterator[tuple[KeyPath, str]]:
    """Yield each string nested in `value` with its key path, which starts with `key`."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for name, child in children:
            yield from _iter_strings((*key, str(name)), child)


def _get_flag(node_config: NodeConfig, key: str) -> bool:
    value = node_config.get(key, False)
    if not isinstance(value, bool):
        raise InputError(f"the node config's {key} must be true or false, not {value!r}")
    return value
