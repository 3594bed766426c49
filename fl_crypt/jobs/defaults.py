"""Defaults that depend on other settings. The stored config holds their resolved values."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fl_crypt.config.components import instantiate_component, locate_component
from fl_crypt.config.schema import (
    PERSONALIZE_ALL_KEY,
    Config,
    ModelConfig,
    TrainConfig,
    config_from_dict,
)
from fl_crypt.jobs import capabilities
from fl_crypt.runs.model_source import resolve_model_directory
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError, set_default_error_code

# The checkpoints on which the default rates and cropped positions were tuned. Without a tag, timm
# takes AugReg's weights for these architectures.
_TUNED_MODEL_NAME = re.compile(r"(hf-hub:timm/)?vit_(tiny|small|base)_patch16_224(\.augreg\w+)?")
# Other checkpoints' gradient norms range from 4 to 500, so no SGD rate suits them all. AdamW's step
# does not depend on that scale. DINOv2 degrades at 1e-5, and collapses at 5e-5.
_CONSERVATIVE_ADAMW_RATE = 3e-6
_CONSERVATIVE_SGD_RATE = 1e-6  # MobileNetV3 diverges at ten times this rate
_CONSERVATIVE_LORA_DIVISOR = 10

# By section and key: a valid value that replaces `null` until the default is known.
_PLACEHOLDERS: dict[tuple[str, str], Any] = {
    ("model", "positions"): "resample",
    ("train", "head_start"): False,
    ("train", "optimizer"): "sgd",
    ("train", "lr"): 1.0,
    ("train", "freeze_batch_norm"): False,
}


def complete_config(values: dict[str, Any]) -> Config:
    """Validate composed settings, and resolve each `null` that requests a derived default.

    Args:
        values: The nested settings. They are modified.

    Raises:
        InputError: A value is invalid, or incompatible with another.
    """
    unresolved_keys = _insert_placeholders(values)
    _enable_validation_split(values)
    config = _resolve_training_defaults(config_from_dict(values), unresolved_keys)
    capabilities.validate_pooling(config)
    if capabilities.is_custom_personal_strategy(config):
        config = replace(config, strategy={PERSONALIZE_ALL_KEY: True} | config.strategy)
    config = _enable_keyed_split(config)
    config = _resolve_noise_multiplier(config)
    config = replace(config, model=resolve_model_directory(config.model))
    return _resolve_decoded_size(config)


def count_sites(data: DictConfig, code_dirs: Sequence[str]) -> int:
    """Return the number of sites in the data. This is the `site_count` resolver of conf/.

    Args:
        data: The config's `data` section.
        code_dirs: More directories in which to find the class of `data.source`.
    """
    from fl_crypt.data.cache import resolve_existing_path
    from fl_crypt.data.source import IndexedSource

    if not data.path:
        raise InputError("partition=site needs data.path, with data=folder or data=table")
    source_spec: Any = OmegaConf.to_container(data.source, resolve=True)
    source = instantiate_component("data.source", source_spec, list(code_dirs))
    if not isinstance(source, IndexedSource):
        raise InputError("partition=site needs federation.clients for this source")
    with set_default_error_code(ErrorCode.DATA_UNREADABLE):
        return len(source.get_site_names(resolve_existing_path(data.path)))


def get_model_input_size(model: ModelConfig) -> int:
    """Return the longer side of the model's input, in pixels."""
    if model.image_size:
        return model.image_size
    with pause_gc():
        from fl_crypt.models import factory

    return max(factory.get_input_size(factory.create_model(model, None, load_weights=False)))


def _insert_placeholders(values: dict[str, Any]) -> set[str]:
    """Replace each `null` that requests a default by a valid value, and return those keys."""
    unresolved_keys = set()
    for (section_name, key), placeholder in _PLACEHOLDERS.items():
        section = values.get(section_name)
        if isinstance(section, dict) and section.get(key) is None:
            section[key] = placeholder
            unresolved_keys.add(key)
    return unresolved_keys


def _resolve_training_defaults(config: Config, unresolved_keys: set[str]) -> Config:
    """Return `config` with the default in place of each placeholder in `unresolved_keys`."""
    model = config.model
    train = config.train
    is_tuned_model = bool(_TUNED_MODEL_NAME.fullmatch(model.name))
    is_untuned_backbone = model.pretrained and not is_tuned_model
    # An explicit rate was chosen for the mode's usual optimiser, so it keeps that optimiser.
    is_conservative = is_untuned_backbone and train.mode != "head" and "lr" in unresolved_keys
    if "positions" in unresolved_keys:
        model = replace(model, positions="crop" if is_tuned_model else "resample")
    if "freeze_batch_norm" in unresolved_keys:
        train = replace(train, freeze_batch_norm=is_untuned_backbone)  # tuned models have none
    if "head_start" in unresolved_keys:
        is_supported = not config.privacy and capabilities.supports_head_start(config)
        train = replace(train, head_start=is_supported)
    if "optimizer" in unresolved_keys:
        uses_sgd = train.mode == "full" and not is_conservative
        train = replace(train, optimizer="sgd" if uses_sgd else "adamw")
    config = replace(config, model=model, train=train)
    if is_conservative:
        return replace(config, train=_apply_conservative_rates(config))
    if "lr" in unresolved_keys:
        is_full_adamw = train.mode == "full" and train.optimizer == "adamw"
        learning_rate = 5e-5 if is_full_adamw else _get_base_learning_rate(config)
        return replace(config, train=replace(train, lr=learning_rate))
    return config


def _apply_conservative_rates(config: Config) -> TrainConfig:
    """Return `config.train` with a low rate for the backbone, and the base rate for the head."""
    train = config.train
    base_rate = _get_base_learning_rate(config)
    if train.optimizer == "sgd":
        backbone_rate = _CONSERVATIVE_SGD_RATE
    elif train.mode == "lora":
        backbone_rate = base_rate / _CONSERVATIVE_LORA_DIVISOR
    else:
        backbone_rate = _CONSERVATIVE_ADAMW_RATE
    return replace(train, lr=backbone_rate, head_lr=train.head_lr or base_rate)


def _get_base_learning_rate(config: Config) -> float:
    if config.privacy:
        return 1e-2  # DP-SGD clips its gradients, and takes few steps
    if config.train.head_start and config.model.pretrained and config.train.mode != "lora":
        return 5e-4 if config.data.name == "digits" else 3e-4  # digits differ from photos
    return 1e-3


def _enable_validation_split(values: dict[str, Any]) -> None:
    """Load the validation split too if `federation.keep_best` needs it to select a round."""
    with suppress(LookupError, TypeError):  # the schema reports malformed settings
        source = values["data"]["source"]
        if values["federation"]["keep_best"] and source["evaluate"] == "test":
            source["evaluate"] = "both"


def _enable_keyed_split(config: Config) -> Config:
    """Under DP-SGD, ensure that one file cannot change the split or the client of any other."""
    if not config.privacy:
        return config
    from fl_crypt.data.keyed_hash import is_benchmark
    from fl_crypt.data.source import IndexedSource

    data = config.data
    source_class = locate_component("data.source", data.source, config.code_dirs)
    if not (isinstance(source_class, type) and issubclass(source_class, IndexedSource)):
        raise InputError(f"privacy=dp_sgd cannot split data.source={data.source['_target_']}")
    if data.train_size and not is_benchmark(data):
        raise InputError(
            f"under privacy=dp_sgd, data.train_size={data.train_size} would let one file displace"
            " another; leave it out, or put the images to train on in a directory of their own"
        )
    return _update_source(config, keyed_split=True)


def _resolve_noise_multiplier(config: Config) -> Config:
    """Replace `strategy.noise_multiplier=null` by the value that meets `strategy.epsilon`, or 1.

    The number is stored, so that adding rounds cannot change what the earlier rounds spent.
    """
    if config.strategy.get("noise_multiplier", 0) is not None:
        return config
    spec = config.strategy | {"noise_multiplier": 1.0}
    if spec.get("epsilon") is not None:
        with pause_gc():
            strategy = instantiate_component("strategy", spec, config.code_dirs, config=config)
        spec["noise_multiplier"] = strategy.get_noise_multiplier(config.federation.rounds)
    return replace(config, strategy=spec)


def _resolve_decoded_size(config: Config) -> Config:
    """Replace `data.source.size=null` by the model's input size."""
    if config.data.source.get("size", 0) is not None:
        return config
    return _update_source(config, size=get_model_input_size(config.model))


def _update_source(config: Config, **options: Any) -> Config:
    return replace(config, data=replace(config.data, source=config.data.source | options))
