"""The schema of a run's settings.

conf/ has their defaults, and docs/reference/configuration.md explains them. When you add a key,
add the value that stored runs imply by lacking it to `fl_crypt.runs.migrations`.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from fl_crypt.config.suggestions import UnknownKeyError
from fl_crypt.system.errors import InputError

MAX_CLIENTS = 10_000
MAX_ROUNDS = 10_000
MAX_EPOCHS = 10_000
MAX_IMAGE_SIZE = 2048

# These affect a client's speed, and its results only through floating-point rounding.
SPEED_SETTINGS = ("train.threads", "train.compile", "train.cuda_graphs")

# The key of `strategy` that makes every client train in `Strategy.first_personal_round`.
PERSONALIZE_ALL_KEY = "_personalize_all_"

# A class named by `_target_`, and its options. See `components.instantiate_component`.
Component = dict[str, Any]
Fraction = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
ImageSize = Annotated[int, Field(gt=0, le=MAX_IMAGE_SIZE)]
Rounds = Annotated[int, Field(gt=0, le=MAX_ROUNDS)]
Epochs = Annotated[int, Field(gt=0, le=MAX_EPOCHS)]
Metric = Literal["accuracy", "balanced_accuracy", "macro_f1", "macro_auc", "loss"]
ScheduleKind = Literal["constant", "cosine"]

STRICT_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False)

_REMOTE_RUNTIME = "fl_crypt.runtimes.remote.Remote"
_UNKNOWN_KEY_ERROR_TYPES = ("unexpected_keyword_argument", "extra_forbidden")  # pydantic's


@dataclass(frozen=True, config=STRICT_CONFIG)
class DataConfig:
    """The data source, and the number of images to use from it. None uses all."""

    name: str
    source: Component
    path: str | None
    train_size: PositiveInt | None
    test_size: PositiveInt | None


@dataclass(frozen=True, config=STRICT_CONFIG)
class ModelConfig:
    """The timm model to fine-tune."""

    name: str
    pretrained: bool
    image_size: ImageSize | None
    options: dict[str, Any]
    positions: Literal["resample", "crop"] = "resample"  # as in timm
    public_data: bool = False


@dataclass(frozen=True, config=STRICT_CONFIG)
class FederationConfig:
    """The numbers of clients and rounds, client sampling, timeouts and aggregation."""

    clients: Annotated[int, Field(gt=0, le=MAX_CLIENTS)]
    rounds: Rounds
    fraction: Fraction
    quorum: Fraction
    connect_timeout: Positive
    reply_timeout: Positive
    keep_best: Metric | None
    patience: PositiveInt | None
    secure: bool | Literal["auto"]
    interim_test_size: PositiveInt | None
    evaluate_every: PositiveInt

    @property
    def clients_per_round(self) -> int:
        """The number of clients that are sampled in each round."""
        return max(1, round(self.fraction * self.clients))


@dataclass(frozen=True, config=STRICT_CONFIG)
class TrainConfig:
    """The hyperparameters of a client's local training of the ViT."""

    lr: Positive
    momentum: Annotated[float, Field(ge=0, lt=1)]
    batch_size: PositiveInt
    epochs: Epochs
    threads: PositiveInt | None
    precision: Literal["auto", "fp32", "bf16"]
    compile: bool | Literal["auto"]
    mode: Literal["full", "lora", "head"]
    optimizer: Literal["sgd", "adamw"]
    schedule: ScheduleKind
    weight_decay: Annotated[float, Field(ge=0)]
    augment: bool
    lora_rank: Annotated[int, Field(gt=0, le=1024)]
    lora_alpha: Positive
    lora_exact: bool
    head_start: bool
    loss: Literal["cross_entropy", "logit_adjusted", "class_weighted"]
    logit_tau: Positive
    patch_drop: Annotated[float, Field(ge=0, lt=1)]
    max_gradient_norm: Positive | None
    cuda_graphs: bool
    head_lr: Positive | None
    freeze_batch_norm: bool


@dataclass(frozen=True, config=STRICT_CONFIG)
class PrivacyConfig:
    """DP-SGD's privacy budget for each client, and its per-example gradient clipping norm."""

    epsilon: Positive
    delta: Annotated[float, Field(gt=0, lt=1)]
    clipping_norm: Positive


@dataclass(frozen=True, config=STRICT_CONFIG)
class Config:
    """All the settings of a run."""

    seed: NonNegativeInt
    output_dir: str | None
    keystore: str | None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    code_dirs: list[str]
    data: DataConfig
    partition: Component
    model: ModelConfig
    federation: FederationConfig
    train: TrainConfig
    strategy: Component
    client: Component
    encryption: Component | None
    hooks: dict[str, Component]
    runtime: Component
    report: bool
    label: str | None
    privacy: PrivacyConfig | None

    @property
    def is_remote(self) -> bool:
        """Whether the run is submitted to a SuperLink, whose sites may be on other machines.

        This compares the class path, because reading `Runtime.on_this_machine` would import the
        runtime, which sites and the commands that read a stored run do not need.
        """
        return self.runtime.get("_target_") == _REMOTE_RUNTIME


_CONFIG_ADAPTER = TypeAdapter(Config)


def config_from_json(text: str) -> Config:
    """Parse a complete config, or raise an InputError that names the first invalid key."""
    try:
        return _CONFIG_ADAPTER.validate_json(text, strict=True)
    except ValidationError as error:
        details = error.errors()[0]
        if details["type"] in _UNKNOWN_KEY_ERROR_TYPES:
            raise UnknownKeyError(_join_key(*details["loc"])) from None
        raise InputError(format_validation_error(error)) from None


def config_from_dict(values: Mapping[str, Any]) -> Config:
    """Validate nested JSON values as `config_from_json` does."""
    return config_from_json(json.dumps(values))


def config_to_json(config: Config) -> str:
    """Serialise `config` for `config_from_json`."""
    return _CONFIG_ADAPTER.dump_json(config).decode()


def config_to_dict(config: Config) -> dict[str, Any]:
    """Return a copy of `config` as nested JSON values."""
    values: dict[str, Any] = _CONFIG_ADAPTER.dump_python(config, mode="json")
    return values


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested `values` by their dotted keys, each preceded by `prefix`."""
    settings: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            settings |= flatten_config(value, f"{key}.")
        else:
            settings[key] = value
    return settings


def format_validation_error(error: ValidationError, *parent_keys: str) -> str:
    """Describe the first failure in `error` on one line, with its dotted key and its value.

    Args:
        error: The result of a failed validation.
        parent_keys: The keys of the sections that enclose the validated value, outermost first.
    """
    details = error.errors()[0]
    key = _join_key(*parent_keys, *details["loc"])
    if details["type"] in _UNKNOWN_KEY_ERROR_TYPES:
        return f"unknown config key {key}"
    if details["type"] == "missing":
        return f"{key} is missing"
    cause = details["msg"][0].lower() + details["msg"][1:]
    return f"{key}={repr(details['input'])[:80]}: {cause}" if key else cause


def _join_key(*names: str | int) -> str:
    return ".".join(map(str, names))
