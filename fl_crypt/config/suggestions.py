"""The error for an unknown config key, which suggests the most similar key in conf/."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

import yaml

from fl_crypt.config.choices import CONF_DIRECTORY, list_config_groups
from fl_crypt.system.errors import InputError

_MIN_SIMILARITY = 0.7
_SYNONYMS = {"learning_rate": "lr", "dataset": "data", "dir": "path", "mu": "proximal_mu"}
_PRESET_GROUPS = ("experiment", "recipe")  # they set only keys that other groups define


class UnknownKeyError(InputError):
    """The config has no such key. The message suggests the most similar key that exists."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key

    def __str__(self) -> str:
        return f"unknown config key {self.key}; {_format_suggestion(self.key)}"


def _format_suggestion(unknown_key: str) -> str:
    choices_by_key = _get_required_choices()
    if choices_by_key.get(unknown_key):
        return f"it needs {' or '.join(choices_by_key[unknown_key])}"

    def rank_key(key: str) -> tuple[float, bool, int]:
        """Break ties in favour of a key that every config has, and then of the shallowest."""
        return _compute_similarity(unknown_key, key), not choices_by_key[key], -key.count(".")

    best_key = max(choices_by_key, key=rank_key)
    if best_key == unknown_key or _compute_similarity(unknown_key, best_key) < _MIN_SIMILARITY:
        return "`fl-crypt run --cfg job` lists the keys"
    if choices_by_key[best_key]:
        return f"did you mean {best_key}, which comes with {' or '.join(choices_by_key[best_key])}?"
    return f"did you mean {best_key}?"


def _compute_similarity(unknown_key: str, key: str) -> float:
    """Return a value from 0 to 1. The last name dominates: its section may be omitted or wrong."""
    unknown_section, _, unknown_name = unknown_key.rpartition(".")
    section, _, name = key.rpartition(".")
    unknown_name = _SYNONYMS.get(unknown_name, unknown_name)
    name_similarity = SequenceMatcher(None, unknown_name, name).ratio()
    section_similarity = (
        SequenceMatcher(None, unknown_section, section).ratio() if unknown_section else 0.5
    )
    return 0.8 * name_similarity + 0.2 * section_similarity


def _get_required_choices() -> dict[str, list[str]]:
    """Map each key in conf/ to the choices that define it; to none if every config has it."""
    groups = list_config_groups()
    choices_by_key: dict[str, list[str]] = {}
    for group, names in groups.items():
        if group in _PRESET_GROUPS:
            continue
        for name in names:
            for key in _iterate_keys(_load_choice(group, name)):
                choices_by_key.setdefault(key, []).append(f"{group}={name}")
    for key, choices in choices_by_key.items():
        group = choices[0].partition("=")[0]
        if all(f"{group}={name}" in choices for name in groups[group]):
            choices_by_key[key] = []
    base_values = yaml.safe_load((CONF_DIRECTORY / "config.yaml").read_bytes())
    return choices_by_key | {key: [] for key in (*groups, *_iterate_keys(base_values))}


def _load_choice(group: str, name: str) -> dict[str, Any]:
    """Return the values of a choice's file, at the position where Hydra merges them."""
    text = (CONF_DIRECTORY / group / f"{name}.yaml").read_text(encoding="utf-8")
    values = yaml.safe_load(text) or {}
    return values if "@package _global_" in text else {group: values}


def _iterate_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every section and value, except for Hydra's own."""
    for name, value in values.items():
        if name not in ("defaults", "hydra"):
            yield f"{prefix}{name}"
            if isinstance(value, dict):
                yield from _iterate_keys(value, f"{prefix}{name}.")
