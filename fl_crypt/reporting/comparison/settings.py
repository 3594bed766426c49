"""Recover the config group choices of a stored config, and find how configs differ.

A stored config holds class paths and values, not the choices that were typed, such as
`strategy=fedadam`. Each choice is recovered by matching the config against the files in conf/.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from fl_crypt.config.choices import CONF_DIRECTORY, list_config_groups
from fl_crypt.config.schema import flatten_config

Settings = dict[str, Any]  # values by dotted key; a config group's own name maps to its choice

_ABSENT = object()


def add_group_choices(settings: Settings) -> Settings:
    """Return `settings` with each group's choice: the closest file's name, or else its class's."""
    choices = {}
    for group, names in list_config_groups().items():
        mismatch_counts = {
            name: _count_mismatches(settings, _load_choice(group, name))
            for name in names
            if _matches_identity(settings, group, name)
        }
        if mismatch_counts:
            choices[group] = min(mismatch_counts, key=mismatch_counts.__getitem__)
        elif f"{group}._target_" in settings:
            choices[group] = _get_class_name(settings[f"{group}._target_"])
    return settings | choices


def find_differences(settings: Settings, others: Sequence[Settings]) -> Settings:
    """Return the entries of `settings` that distinguish it from any of `others`.

    An entry that follows from a differing choice is omitted. The result is ordered by group, with
    each choice before its group's keys.
    """
    keys = [
        key for key in settings if any(_is_difference(key, settings, other) for other in others)
    ]
    groups = list(dict.fromkeys(map(_get_group, settings)))
    keys.sort(key=lambda key: (groups.index(_get_group(key)), "." in key))
    return {key: settings[key] for key in keys}


def is_default(key: str, value: Any) -> bool:
    """Return whether conf/config.yaml gives `key` this value or choice."""
    return bool(_load_defaults().get(key, _ABSENT) == value)


def get_strategy_name(settings: Settings) -> str:
    """Return a name such as "FedAvg": its file's `_name_`, or the choice as its class spells it."""
    choice = settings["strategy"]
    declared_name = _load_choice("strategy", choice).get("strategy._name_")
    if declared_name:
        return str(declared_name)
    class_name = _get_class_name(settings.get("strategy._target_", ""))
    match = re.search(re.escape(choice.replace("_", "")), class_name, re.IGNORECASE)
    return match[0] if match else class_name


def _is_difference(key: str, settings: Settings, other: Settings) -> bool:
    if other.get(key, _ABSENT) == settings[key]:
        return False
    group = _get_group(key)
    has_same_choice = settings.get(group) == other.get(group)
    return key == group or has_same_choice or not _is_implied_by_choice(key, settings)


def _is_implied_by_choice(key: str, settings: Settings) -> bool:
    group = _get_group(key)
    if key == f"{group}._target_" and group in settings:
        return True
    return bool(_load_choice(group, str(settings.get(group))).get(key, _ABSENT) == settings[key])


def _matches_identity(settings: Settings, group: str, name: str) -> bool:
    """Return whether `settings` has the same class, model or data set as the choice `name`."""
    choice = _load_choice(group, name)
    identity_keys = (group, f"{group}._target_", f"{group}.name")
    identity = {key: choice[key] for key in identity_keys if key in choice}
    return bool(identity) and _count_mismatches(settings, identity) == 0


def _count_mismatches(settings: Settings, expected: Settings) -> int:
    mismatch_count = 0
    for key, expected_value in expected.items():
        if key.endswith("._target_") and key in settings:  # a class's module may have changed
            mismatch_count += _get_class_name(settings[key]) != _get_class_name(expected_value)
        else:
            mismatch_count += settings.get(key, _ABSENT) != expected_value
    return mismatch_count


@cache
def _load_choice(group: str, name: str) -> Settings:
    """Return the settings under `group` of a file in conf/, or none if `name` is not there."""
    if name not in list_config_groups().get(group, []):
        return {}
    settings = flatten_config(_read_choice_file(group, name))
    return {key: value for key, value in settings.items() if _get_group(key) == group}


def _read_choice_file(group: str, name: str) -> Any:
    """Return a file's nested values, merged over those of the same group's files in `defaults`."""
    path = CONF_DIRECTORY / group / f"{name}.yaml"
    values: Any = OmegaConf.to_container(OmegaConf.load(path))
    bases = [
        _read_choice_file(group, entry)
        for entry in values.pop("defaults", [])
        if entry in list_config_groups()[group]
    ]
    if not path.read_bytes().startswith(b"# @package _global_"):
        values = {group: values}
    return OmegaConf.to_container(OmegaConf.merge(*bases, values))


@cache
def _load_defaults() -> Settings:
    values: Any = OmegaConf.to_container(OmegaConf.load(CONF_DIRECTORY / "config.yaml"))
    default_choices = [entry for entry in values.pop("defaults") if isinstance(entry, dict)]
    defaults = flatten_config(values)
    for choice in default_choices:
        defaults |= flatten_config(choice)
    return defaults


def _get_group(key: str) -> str:
    return key.partition(".")[0]


def _get_class_name(target: object) -> str:
    return re.split("[.:]", str(target))[-1]
