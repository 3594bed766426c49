"""Migrations of stored settings: the class paths and the defaults of every earlier release.

When a class that a config can name by `_target_` moves, or the schema gains a key, add an entry
here. Every reader of stored settings applies these functions, and each of them is idempotent.
"""

from collections.abc import Mapping
from typing import Any

_TARGET_KEY = "_target_"

# The keys are the paths that stored files contain. The values are the current paths.
_FORMAT_1_CLASS_PATHS = {
    "strategies.encryption.EncryptPerClient": "strategies.hooks.encryption.EncryptPerClient",
    "strategies.robustness.ShortRobustness": "strategies.hooks.robustness.ShortRobustness",
    "strategies.fedavg.StreamingFedAvg": "strategies.aggregation.fedavg.FedAvg",
    "strategies.krum.Krum": "strategies.aggregation.krum.Krum",
    "strategies.privacy.PrivateFedAvg": "strategies.aggregation.dp_fedavg.PrivateFedAvg",
}
_FORMAT_2_CLASS_PATHS = {
    "fl_crypt.data.folders.ClassFolders": "fl_crypt.data.readers.directory.ClassFolders",
    "fl_crypt.data.table.LabelTable": "fl_crypt.data.readers.label_table.LabelTable",
    "fl_crypt.data.sources.HuggingFace": "fl_crypt.data.readers.huggingface.HuggingFace",
    "fl_crypt.data.sources.Digits": "fl_crypt.data.readers.arrays.Digits",
}

# How the releases that lacked each key behaved. The defaults for new runs are in conf/.
_LEGACY_DEFAULTS: dict[str, Any] = {"report": True, "label": None, "privacy": None}
_LEGACY_SECTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "model": {"positions": "resample", "public_data": False},
    "federation": {
        "keep_best": None,
        "patience": None,
        "secure": False,
        "interim_test_size": None,
        "evaluate_every": 1,
    },
    "train": {
        "mode": "full",
        "optimizer": "sgd",
        "schedule": "constant",
        "weight_decay": 0.0,
        "augment": False,
        "lora_rank": 8,
        "lora_alpha": 16.0,
        "lora_exact": False,
        "head_start": False,
        "loss": "cross_entropy",
        "logit_tau": 1.0,
        "patch_drop": 0.0,
        "max_gradient_norm": None,
        "cuda_graphs": False,
        "head_lr": None,
        "freeze_batch_norm": False,
    },
}


def migrate_config(values: Mapping[str, Any], run_format: int) -> dict[str, Any]:
    """Return a stored config in the current schema, with the meaning that its release gave it.

    Args:
        values: The nested settings, without `format` and `run_id`. They need not be valid.
        run_format: The format of the file that holds them.
    """
    if run_format == 1:
        values = _migrate_format_1_components(values)
    migrated = _LEGACY_DEFAULTS | migrate_class_paths(values)
    for section, defaults in _LEGACY_SECTION_DEFAULTS.items():
        if isinstance(migrated.get(section), dict):
            migrated[section] = defaults | migrated[section]
    return migrated


def migrate_class_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of nested or dotted settings in which each `_target_` is the current path."""
    migrated = dict(values)
    for key, value in values.items():
        if isinstance(value, dict):
            migrated[key] = migrate_class_paths(value)
        elif isinstance(value, str) and str(key).rpartition(".")[2] == _TARGET_KEY:
            migrated[key] = _FORMAT_2_CLASS_PATHS.get(value, value)
    return migrated


def _migrate_format_1_components(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace format 1's classes. Its strategies that took Flower's options become Flower's."""
    migrated = {
        key: _migrate_format_1_components(value) if isinstance(value, dict) else value
        for key, value in values.items()
    }
    target = str(values.get(_TARGET_KEY))
    class_name = target.rpartition(".")[2].removeprefix("Streaming")
    has_flower_options = target == "strategies.fedavg.StreamingFedAvg" and len(values) > 1
    if target.startswith("strategies.optimisers.") or has_flower_options:
        return migrated | {_TARGET_KEY: f"flwr.serverapp.strategy.{class_name}", "_needs_": "sum"}
    if class_name == "PrivateFedAvg":
        migrated.pop("_checkpoint_", None)
    if target in _FORMAT_1_CLASS_PATHS:
        migrated[_TARGET_KEY] = _FORMAT_1_CLASS_PATHS[target]
    return migrated
