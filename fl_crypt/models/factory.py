"""Creating the timm model that the config names, and saving it in a form that timm loads."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from safetensors import SafetensorError
from timm.layers import DropPath, PatchDropout, PatchEmbed
from torch import nn

from fl_crypt.cipher.images import validate_patch_size
from fl_crypt.cipher.vit import STANDARD_VIT_TYPES
from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import ModelConfig
from fl_crypt.models.pretrained import (
    WEIGHTS_FILENAME,
    crop_position_embedding,
    fetch_weights,
    find_head_rows,
)
from fl_crypt.system import files
from fl_crypt.system.errors import InputError, describe_error

# What timm raises for an invalid name, option or checkpoint.
_TIMM_ERRORS = (
    RuntimeError,
    TypeError,
    ValueError,
    LookupError,
    AssertionError,
    OSError,
    SafetensorError,
)
_RGB_CHANNEL_COUNT = 3


def create_model(
    config: ModelConfig, classes: Sequence[str] | int | None, *, load_weights: bool
) -> nn.Module:
    """Create the timm model for `config.image_size`, with one output per class.

    A pretrained head is kept if it has every class, and is otherwise initialised to zero.

    Args:
        config: The model's name and options.
        classes: The class names, or their number, or None for the checkpoint's own classes.
        load_weights: If False, the weights are undefined, and the caller must load its own.

    Raises:
        InputError: timm cannot build the model, or it does not take RGB images of that size.
    """
    class_count = classes if classes is None or isinstance(classes, int) else len(classes)
    is_pretrained = load_weights and config.pretrained
    _validate_model_name(config.name)
    with _translate_timm_errors(config.name):
        options = _build_timm_options(config, is_pretrained)
        create_with_checkpoint_head = partial(
            timm.create_model, config.name, is_pretrained, **options
        )
        create = partial(create_with_checkpoint_head, num_classes=class_count)
        model: Any = create() if load_weights else create_uninitialized(create)
        if is_pretrained and config.positions == "crop":
            crop_position_embedding(model, fetch_weights(config.name))
        if is_pretrained and classes is not None:
            head_rows = find_head_rows(model.pretrained_cfg, classes)
            _initialize_head(model, head_rows, create_with_checkpoint_head)
    _validate_channel_count(model, config)
    _validate_input_size(model, config)
    return model


def create_uninitialized(create: Callable[[], nn.Module]) -> nn.Module:
    """Return `create()`, but skip the random initialisation if the model is a standard ViT.

    That saves over a second for ViT-B. Other models may compute buffers, so they are initialised.
    """
    with suppress(RuntimeError), torch.device("meta"):
        model = create()
        if type(model) in STANDARD_VIT_TYPES and not list(model.buffers()):
            return model.to_empty(device="cpu")
    return create()


def keeps_pretrained_head(config: ModelConfig, classes: Sequence[str] | int) -> bool:
    """Return whether `create_model` initialises the head for `classes` from the checkpoint."""
    if not config.pretrained:
        return False
    _validate_model_name(config.name)
    with _translate_timm_errors(config.name):
        pretrained_cfg = timm.models.resolve_model_input_args(config.name)["pretrained_cfg"]
        return find_head_rows(pretrained_cfg, classes) is not None


def get_heads(model: Any) -> nn.ModuleList:
    """Return the final linear layers of a timm model: one, or two for a distilled DeiT."""
    heads = model.get_classifier()
    return nn.ModuleList(heads if isinstance(heads, tuple) else [heads])


def has_stochastic_layers(model: nn.Module) -> bool:
    """Return whether `model` has a layer that draws random numbers in training mode."""
    return any(
        module.p > 0
        if isinstance(module, nn.Dropout)
        else isinstance(module, DropPath | PatchDropout)
        for module in model.modules()
    )


def get_input_size(model: Any) -> tuple[int, int]:
    """Return the height and width of a timm model's input."""
    patch_embed = getattr(model, "patch_embed", None)
    height, width = getattr(patch_embed, "img_size", None) or model.pretrained_cfg["input_size"][1:]
    return height, width


def describe_model(model: Any, classes: Sequence[str]) -> dict[str, Any]:
    """Return timm's config.json for `model`: its architecture, preprocessing and class names."""
    pretrained_cfg = model.pretrained_cfg
    return {
        "architecture": pretrained_cfg["architecture"],
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": timm.models.get_model_args(model),
        "pretrained_cfg": {
            "mean": pretrained_cfg["mean"],
            "std": pretrained_cfg["std"],
            "classifier": pretrained_cfg["classifier"],
            "input_size": [_RGB_CHANNEL_COUNT, *get_input_size(model)],
            "fixed_input_size": pretrained_cfg["fixed_input_size"],
            "first_conv": pretrained_cfg["first_conv"],
            "interpolation": "bicubic",
            "crop_pct": 1.0,
            "crop_mode": "squash",
        },
    }


def save_model(model: nn.Module, classes: Sequence[str], directory: Path) -> None:
    """Save a model so that timm loads it by the name `local-dir:DIRECTORY`.

    Args:
        model: A timm model without adapters.
        classes: The class name of each output.
        directory: Gets the weights and config.json, which only their owner can read.
    """
    files.create_private_directory(directory)
    with files.write_atomically(directory / WEIGHTS_FILENAME, private=True) as partial_path:
        safetensors.torch.save_model(model, str(partial_path))
    description = json.dumps(describe_model(model, classes), indent=2)
    files.write_bytes(directory / "config.json", description.encode(), private=True)


def load_saved_weights(model: nn.Module, directory: Path) -> None:
    """Load the weights that `save_model` wrote to `directory` into `model`."""
    safetensors.torch.load_model(model, fetch_weights(f"{LOCAL_MODEL_PREFIX}{directory}"))


@contextmanager
def _translate_timm_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _TIMM_ERRORS as error:
        raise InputError(
            f"cannot build model.name={model_name}: {describe_error(error)}"
        ) from error


def _build_timm_options(config: ModelConfig, is_pretrained: bool) -> dict[str, Any]:
    """Return the keyword arguments of `timm.create_model`, with the checkpoint's class count."""
    overlay: dict[str, Any] = {}
    options = config.options | {"num_classes": None, "pretrained_cfg_overlay": overlay}
    if is_pretrained:
        overlay.update(file=str(fetch_weights(config.name)), custom_load=False, source="")
    size = config.image_size
    if size:
        overlay["input_size"] = (_RGB_CHANNEL_COUNT, size, size)
        # A size among a checkpoint's saved arguments would take precedence over the overlay.
        if "img_size" in timm.models.resolve_model_input_args(config.name):
            options.setdefault("img_size", (size, size))
    return options


@torch.no_grad()
def _initialize_head(
    model: Any, head_rows: list[int] | None, create_with_checkpoint_head: Callable[[], nn.Module]
) -> None:
    """Set the head of `model` to `head_rows` of the checkpoint's head or, for None, to zero."""
    parameters = list(get_heads(model).parameters())
    if head_rows is None:
        # As in the ViT paper. A random head's first gradients degrade the pretrained features.
        for parameter in parameters:
            parameter.zero_()
        return
    checkpoint_model = model
    if len(head_rows) != model.pretrained_cfg["num_classes"]:  # timm has discarded the head
        with torch.random.fork_rng(devices=[]):
            checkpoint_model = create_with_checkpoint_head()
    checkpoint_parameters = get_heads(checkpoint_model).parameters()
    for parameter, checkpoint_parameter in zip(parameters, checkpoint_parameters, strict=True):
        parameter.copy_(checkpoint_parameter[head_rows])


def _validate_model_name(name: str) -> None:
    if ":" in name or timm.is_model(name):
        return
    hub_hint = f", and a model on the hub is hf-hub:{name}" if name.count("/") == 1 else ""
    raise InputError(
        f"cannot build model.name={name}: timm has no such model, there is no such"
        f" directory{hub_hint}"
    )


def _validate_channel_count(model: nn.Module, config: ModelConfig) -> None:
    channel_count = getattr(model, "in_chans", _RGB_CHANNEL_COUNT)
    if channel_count != _RGB_CHANNEL_COUNT:
        raise InputError(
            f"model.name={config.name} was built with in_chans={channel_count}, but images are"
            " always read as RGB, greyscale ones too; set model.options.in_chans to 3"
        )


def _validate_input_size(model: Any, config: ModelConfig) -> None:
    size = config.image_size
    if size and get_input_size(model) != (size, size):
        raise InputError(
            f"model.name={config.name} was built for {get_input_size(model)} pixels, not"
            f" model.image_size={size}; set model.options.img_size to {size} too"
        )
    patch_embed = getattr(model, "patch_embed", None)
    if isinstance(patch_embed, PatchEmbed) and patch_embed.img_size:
        # timm would silently crop an image that is not a whole number of patches.
        validate_patch_size(patch_embed.img_size, patch_embed.patch_size)
