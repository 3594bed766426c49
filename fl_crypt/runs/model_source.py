"""Resolving a `model.name` that is a directory: a finished run, or a model saved for timm."""

import os
from dataclasses import replace
from pathlib import Path

from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import ModelConfig
from fl_crypt.runs.directory import CONFIG_FILE, MODEL_DIRECTORY, RESULTS_FILE, RunDirectory
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.errors import InputError

MODEL_WEIGHTS_FILE = f"{MODEL_DIRECTORY}/model.safetensors"

_TIMM_CONFIG_FILE = "config.json"


def resolve_model_directory(model: ModelConfig) -> ModelConfig:
    """Return `model` with a directory in `model.name` replaced by timm's `local-dir:` name.

    Raises:
        InputError: The directory holds neither a timm model nor a finished run with a global model.
    """
    name = model.name.removeprefix(LOCAL_MODEL_PREFIX)
    # Unlike pathlib, os.path does not raise for a name that is too long, or an unknown `~user`.
    directory = Path(os.path.expanduser(name))  # noqa: PTH111
    if not name or not os.path.isdir(directory) or _is_timm_model_name(model.name):  # noqa: PTH112
        return model

    is_timm_model = (directory / _TIMM_CONFIG_FILE).exists()
    is_run = (directory / CONFIG_FILE).exists() or (directory / RESULTS_FILE).exists()
    if is_run and not is_timm_model:
        if not model.pretrained:
            raise InputError(f"model.pretrained=false would discard the model in {directory}")
        directory = _get_global_model_directory(StoredRun(RunDirectory(directory)))
    elif model.name.startswith(LOCAL_MODEL_PREFIX):
        return model
    elif not is_timm_model:
        raise InputError(
            f"model.name={name} is a directory that holds no run and no timm model; for a sweep,"
            " name one job's directory"
        )
    return replace(model, name=f"{LOCAL_MODEL_PREFIX}{directory.resolve()}")


def get_parent_run_directory(model: ModelConfig) -> Path | None:
    """Return the run directory that `resolve_model_directory` turned into `model.name`, if any."""
    if not model.name.endswith(f"/{MODEL_DIRECTORY}"):
        return None
    return Path(model.name.removeprefix(LOCAL_MODEL_PREFIX).removesuffix(MODEL_DIRECTORY))


def validate_finished_run(run: StoredRun) -> None:
    """Raise InputError unless `run` is finished and has its private directory."""
    if not run.is_finished:
        raise InputError(f"the run in {run.directory.path} is not finished; resume it first")
    if not run.directory.private.is_dir():
        raise InputError(
            f"{run.directory.private} is missing, and the run's plaintext models are in it;"
            " restore it"
        )


def verify_saved_model(run: StoredRun) -> Path:
    """Verify the files of the run's ViT in timm's format, and return their directory."""
    run.verify_file(f"{MODEL_DIRECTORY}/{_TIMM_CONFIG_FILE}")
    return run.verify_file(MODEL_WEIGHTS_FILE).parent


def _get_global_model_directory(run: StoredRun) -> Path:
    validate_finished_run(run)
    if run.results.get("personal"):
        raise InputError(
            f"each client of {run.directory.path} has a model of its own; write one with `fl-crypt"
            " export RUN --plain --client N -o DIR`, and set model.name=DIR"
        )
    return verify_saved_model(run)


def _is_timm_model_name(name: str) -> bool:
    """A timm name such as `resnet18` takes precedence over a directory; `./resnet18` does not."""
    if os.sep in name:
        return False
    with pause_gc():
        import timm
    return bool(timm.is_model(name))
