"""Resolving the paths in a config, so that they mean the same in every process."""

import secrets
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from fl_crypt.config.schema import Config, DataConfig
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError

LOCAL_MODEL_PREFIX = "local-dir:"  # timm's prefix for a model in a directory


def generate_output_dir() -> Path:
    """Return a new relative path under `outputs`, named by the time and a random suffix."""
    return Path("outputs") / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"


def resolve_paths(config: Config) -> Config:
    """Return `config` with absolute paths, and with defaults for `output_dir` and `keystore`.

    Raises:
        InputError: The keystore is inside `output_dir`, or `output_dir` is inside the data.
    """
    output_dir = _resolve_path(config.output_dir or generate_output_dir())
    keystore = _resolve_path(config.keystore or environment.get_default_keystore())
    if Path(keystore).is_relative_to(output_dir):
        raise InputError("the keystore must be outside output_dir, which is meant to be shared")
    image_directory = get_image_directory(config.data)
    if image_directory and Path(output_dir).is_relative_to(image_directory):
        raise InputError(
            f"output_dir must be outside data.path's directory {image_directory}, or the run's own"
            " files would be read as data"
        )

    model_name = config.model.name
    if model_name.startswith(LOCAL_MODEL_PREFIX):
        model_name = LOCAL_MODEL_PREFIX + _resolve_path(model_name.removeprefix(LOCAL_MODEL_PREFIX))
    data_path = config.data.path and str(resolve_data_path(config.data.path))
    return replace(
        config,
        output_dir=output_dir,
        keystore=keystore,
        code_dirs=[_resolve_path(directory) for directory in config.code_dirs],
        data=replace(config.data, path=data_path),
        model=replace(config.model, name=model_name),
    )


def resolve_data_path(data_path: str) -> Path:
    """Return `data.path` as an absolute path.

    A symbolic link to a file is not followed, because a label table's images are beside the link.
    """
    path = Path(data_path).expanduser()
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def get_image_directory(data: DataConfig) -> Path | None:
    """Return the directory that is searched for images, or None if the source searches none."""
    if not data.path or data.name not in ("folder", "table"):
        return None
    path = resolve_data_path(data.path)
    return path.parent if data.name == "table" and path.is_file() else path


def _resolve_path(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())
