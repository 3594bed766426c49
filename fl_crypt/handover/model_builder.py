"""Building a classifier from the description in a sealed file.

The file is untrusted, so its description may name only a timm architecture, never code or a path.
"""

import inspect
from functools import partial
from typing import Any

import timm
from torch import nn

from fl_crypt.cipher.vit import validate_encryptable
from fl_crypt.keys.sealed_model import Tensors
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.models.factory import create_uninitialized
from fl_crypt.modes import VIT
from fl_crypt.seda.config import ENSEMBLE, STUDENT, EnsembleConfig, StudentConfig
from fl_crypt.seda.factory import SedaModelFactory
from fl_crypt.system.errors import InputError, describe_error

ModelDescription = dict[str, Any]

# For each model that supports block-wise encryption, the stages whose weights it needs.
REQUIRED_STAGES = {VIT: [VIT], ENSEMBLE: [VIT, ENSEMBLE], STUDENT: [STUDENT]}

_PRETRAINED_CFG_FIELDS = ("input_size", "fixed_input_size", "mean", "std")


def build_sealed_classifier(
    model_name: str, description: ModelDescription, tensors: Tensors, hardware: Hardware
) -> Classifier:
    """Return the frozen classifier in a sealed file, in evaluation mode.

    Args:
        model_name: `vit`, `ensemble` or `student`.
        description: The task, and the architecture of each stage in `REQUIRED_STAGES[model_name]`.
        tensors: The state dict of those stages, with each key prefixed by the stage's name.
        hardware: The device on which the classifier runs.

    Raises:
        InputError: `description` is invalid, or does not match `tensors`.
    """
    try:
        models, classifier = _build_models(model_name, description, hardware)
        models.load_state_dict(tensors)
    except (LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(f"the sealed model cannot be built: {describe_error(error)}") from error
    return classifier.eval().requires_grad_(False)


def _build_models(
    model_name: str, description: ModelDescription, hardware: Hardware
) -> tuple[nn.ModuleDict, Classifier]:
    """Return the models of the required stages, and the classifier that shares their weights."""
    task = description["task"]
    class_count = len(task["classes"])
    stages = REQUIRED_STAGES[model_name]
    factory = SedaModelFactory(
        EnsembleConfig(**description[ENSEMBLE]) if ENSEMBLE in stages else None,
        StudentConfig(**description[STUDENT]) if STUDENT in stages else None,
    )
    models = nn.ModuleDict()
    if VIT in stages:
        models[VIT] = _build_vit(description[VIT], class_count)
    factory.add_models(models, task.get("image_shape"), class_count, pretrained=False)
    return models, factory.build_classifier(model_name, models, hardware)


def _build_vit(timm_config: dict[str, Any], class_count: int) -> nn.Module:
    architecture = timm_config["architecture"]
    if architecture not in timm.list_models():
        raise ValueError(f"architecture={architecture!r} is not a timm architecture")

    # The parameters of `create_model` itself can load files or download weights.
    model_args = timm_config["model_args"] | {"num_classes": class_count}
    loader_parameters = inspect.signature(timm.create_model).parameters
    forbidden_args = [
        name for name in model_args if name in loader_parameters or name.startswith("pretrained")
    ]
    if forbidden_args:
        raise ValueError(f"model_args must not contain {forbidden_args}")

    overlay = {field: timm_config["pretrained_cfg"][field] for field in _PRETRAINED_CFG_FIELDS}
    vit = create_uninitialized(
        partial(timm.create_model, architecture, pretrained_cfg_overlay=overlay, **model_args)
    )
    validate_encryptable(vit)
    return vit
