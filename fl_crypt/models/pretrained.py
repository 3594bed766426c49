"""Reading a pretrained checkpoint: its weights file, its classes and its position embedding."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from fl_crypt.cipher.vit import STANDARD_VIT_TYPES
from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.system.errors import InputError, describe_error

WEIGHTS_FILENAME = "model.safetensors"


def fetch_weights(model_name: str) -> Path:
    """Return the path of a checkpoint's safetensors file, downloading it only if it is not cached.

    Raises:
        InputError: The file does not exist, or cannot be downloaded.
    """
    if model_name.startswith(LOCAL_MODEL_PREFIX):
        path = Path(model_name.removeprefix(LOCAL_MODEL_PREFIX)) / WEIGHTS_FILENAME
        if not path.is_file():
            raise InputError(f"model.name: {path} does not exist")
        return path

    source, hub_id = timm.models.parse_model_name(model_name)
    if not source:
        hub_id = getattr(timm.get_pretrained_cfg(model_name), "hf_hub_id", "")
    if not hub_id:
        raise InputError(
            f"model.name={model_name} has no weights on the hub; set model.pretrained=false"
        )
    try:
        return _download_weights(hub_id)
    except Exception as error:
        raise InputError(
            f"could not download the weights of {hub_id}; model.name={LOCAL_MODEL_PREFIX}DIRECTORY"
            f" reads a local copy ({describe_error(error)})"
        ) from error


def find_head_rows(
    pretrained_cfg: dict[str, Any], classes: Sequence[str] | int
) -> list[int] | None:
    """Return each class's row in a checkpoint's head, or None unless the head has every class.

    Args:
        pretrained_cfg: timm's description of the checkpoint.
        classes: Class names, which are matched by name, or a count, which is matched by index.
    """
    rows = range(pretrained_cfg["num_classes"])
    if isinstance(classes, int):
        return list(rows) if classes == len(rows) else None
    checkpoint_names = _get_checkpoint_class_names(pretrained_cfg, classes)
    row_by_name = {str(name): row for row, name in zip(rows, checkpoint_names, strict=False)}
    if not row_by_name.keys() >= set(classes):
        return None
    return [row_by_name[name] for name in classes]


@torch.no_grad()
def crop_position_embedding(model: Any, weights_path: Path) -> None:
    """Set a ViT's patch positions to the centre of the checkpoint's grid, if that grid is larger.

    This is `model.positions=crop`. timm's default, resampling, moves adjacent patches further apart
    than the ViT has seen them in pretraining.

    Args:
        model: A timm model, which is modified in place. Only a standard ViT is changed.
        weights_path: The checkpoint's safetensors file.
    """
    if type(model) not in STANDARD_VIT_TYPES or model.pos_embed is None:
        return
    with safetensors.safe_open(weights_path, "pt") as file:
        if "pos_embed" not in file.keys():  # noqa: SIM118  (`file` is not a mapping)
            return
        embedding = file.get_tensor("pos_embed")
    row_count, column_count = model.patch_embed.grid_size
    prefix_count = model.pos_embed.shape[1] - row_count * column_count
    grid_size = math.isqrt(embedding.shape[-2] - prefix_count)
    is_square_grid = embedding.shape == (1, prefix_count + grid_size**2, model.embed_dim)
    if not is_square_grid or grid_size <= max(row_count, column_count):
        return
    top = (grid_size - row_count) // 2
    left = (grid_size - column_count) // 2
    grid = embedding[0, prefix_count:].unflatten(0, (grid_size, grid_size))
    centre = grid[top : top + row_count, left : left + column_count]
    model.pos_embed[0, prefix_count:] = centre.flatten(0, 1)


def _download_weights(hub_id: str) -> Path:
    """Return the weights of `REPOSITORY[@REVISION]`. A cached file needs no network access."""
    repository, _, revision = hub_id.partition("@")
    options: dict[str, Any] = {"filename": WEIGHTS_FILENAME, "revision": revision or None}
    try:
        return Path(huggingface_hub.hf_hub_download(repository, local_files_only=True, **options))
    except LocalEntryNotFoundError:
        return Path(huggingface_hub.hf_hub_download(repository, **options))


def _get_checkpoint_class_names(
    pretrained_cfg: dict[str, Any], dataset_classes: Sequence[str]
) -> Iterable[object]:
    """Return the class name of each row of a checkpoint's head, or nothing if they are unknown."""
    row_numbers = [str(row) for row in range(pretrained_cfg["num_classes"])]
    label_names = pretrained_cfg.get("label_names")
    if isinstance(label_names, dict):
        return [label_names.get(number) for number in row_numbers]
    if label_names:
        return list(label_names)
    if sorted(dataset_classes) == sorted(row_numbers):  # the dataset names its classes by index
        return row_numbers
    subset = timm.data.infer_imagenet_subset(pretrained_cfg)
    if subset:
        return timm.data.ImageNetInfo(subset).label_names()  # WordNet ids, such as n01440764
    return ()
