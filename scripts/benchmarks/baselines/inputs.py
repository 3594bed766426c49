"""Write a job's initial model and its images in the formats that the baselines read."""

from pathlib import Path

import datasets
import numpy as np
import timm
import torch
from PIL import Image

from baselines.common import LORA_FILE, create_image_transform
from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.models.adapters import LoraLinear, merge_adapters
from fl_crypt.models.factory import save_model
from fl_crypt.modes import VIT, build_models, load_mode
from fl_crypt.protocol.messages import get_task


def write_initial_model(config: Config, shard: Dataset, directory: Path) -> str:
    """Save fl-crypt's initial weights and LoRA down projections, and return the model's name."""
    model = build_models(load_mode(config), config, get_task(shard), initial=True)[VIT]
    down_projections = {
        name: layer.scale * layer.down.detach()
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLinear)
    }
    torch.save(down_projections, directory / LORA_FILE)
    merge_adapters(model)
    save_model(model, shard.classes, directory / "model")
    return f"local-dir:{directory / 'model'}"


def write_png_shards(model_name: str, shards: list[Dataset], directory: Path) -> None:
    """Write Hugging Face datasets of PNG files, which is how Flower's examples read CIFAR."""
    for client_id, shard in enumerate(shards):
        for name, split in shard.splits.items():
            if len(split):
                columns = {"img": _read_images(split), "label": split.labels}
                datasets.Dataset.from_dict(columns).save_to_disk(directory / f"{name}-{client_id}")


def write_tensors(model_name: str, shards: list[Dataset], directory: Path, *, resize: bool) -> None:
    """Write each split's normalised images in client order, so that pfl does not preprocess them.

    Args:
        model_name: Gives the input size and the normalisation.
        shards: The clients' shards.
        directory: Gets the images and labels as NumPy files.
        resize: If False, the images keep their stored size, and pfl resizes each batch.
    """
    pretrained_config = timm.models.resolve_model_input_args(model_name)["pretrained_cfg"]
    if not resize:
        pretrained_config["input_size"] = (3, *shards[0].train.store.shape[1:3])
    transform = create_image_transform(pretrained_config)
    for name in ("train", "test"):
        splits = [shard.splits[name] for shard in shards]
        images = [transform(image) for split in splits for image in _read_images(split)]
        labels = np.concatenate([split.labels for split in splits])
        np.save(directory / f"{name}-images.npy", torch.stack(images).numpy())
        np.save(directory / f"{name}-labels.npy", labels)


def _read_images(split: Split) -> list[Image.Image]:
    return list(map(Image.fromarray, split.read_images(slice(None))))
