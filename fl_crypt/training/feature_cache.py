"""Caching the outputs of frozen models on disk, across epochs, rounds and processes."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_crypt.cipher.vit import STANDARD_VIT_TYPES
from fl_crypt.data import cache
from fl_crypt.data.dataset import Split
from fl_crypt.models.adapters import hash_frozen_weights
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.models.factory import get_heads, has_stochastic_layers
from fl_crypt.system.identity_cache import IdentityCache
from fl_crypt.training.batching import copy_to_device, load_pixels, split_into_batches

# Returns a tensor with one row for each index into a split.
ComputeBatch = Callable[[np.ndarray], torch.Tensor]

_FORMAT_VERSION = 3  # increment it when the results of any cached `ComputeBatch` change


@dataclass(frozen=True)
class DiskCache:
    """A namespace of the user's cache, with its size limits.

    Attributes:
        name: The namespace.
        max_entry_bytes: The size at which an entry is truncated. It always has its first batch.
        max_total_bytes: The size to which the namespace is pruned before an entry is added.
    """

    name: str
    max_entry_bytes: float
    max_total_bytes: float


_HEAD_FEATURE_CACHE = DiskCache("features", max_entry_bytes=8e9, max_total_bytes=8e9)
_MAX_RESIDENT_FEATURE_BYTES = 256 << 20  # of one split
_resident_features: IdentityCache[torch.Tensor] = IdentityCache()


class CachedOutputs:
    """A function's outputs for a split: memory-mapped up to a size limit, and recomputed beyond.

    Args:
        disk_cache: The namespace and its limits.
        key: A JSON value with everything that the outputs depend on.
        compute: The deterministic function.
        example_count: The length of the split.
        batch_size: The number of examples per call of `compute`, when the entry is created.
    """

    def __init__(
        self,
        disk_cache: DiskCache,
        key: Any,
        compute: ComputeBatch,
        example_count: int,
        batch_size: int,
    ) -> None:
        self._compute = compute

        def write_entry(directory: Path) -> None:
            cache.prune_cache(disk_cache.name, disk_cache.max_total_bytes)
            with (directory / "values").open("wb") as file:
                for batch in split_into_batches(np.arange(example_count), batch_size):
                    values = compute(batch).cpu().numpy()
                    is_first_batch = batch[0] == 0
                    is_full = file.tell() + values.nbytes > disk_cache.max_entry_bytes
                    if is_full and not is_first_batch:
                        break
                    file.write(values.tobytes())
            np.save(directory / "empty.npy", values[:0])  # records the dtype and the row shape

        entry_key = [_FORMAT_VERSION, key, example_count, batch_size, disk_cache.max_entry_bytes]
        directory = cache.get_or_create_entry(disk_cache.name, entry_key, write_entry)
        directory.touch()  # pruning removes the least recently touched entries first
        template = np.load(directory / "empty.npy")
        flat_values = np.memmap(directory / "values", template.dtype, "r")
        self._values = flat_values.reshape(-1, *template.shape[1:])

    @property
    def cached_bytes(self) -> int:
        """The size of the outputs on disk."""
        return self._values.nbytes

    def __call__(self, indices: np.ndarray, device: torch.device) -> torch.Tensor:
        """Return the outputs for `indices`, as float32 on `device`."""
        is_cached = indices < len(self._values)
        values = copy_to_device(self._values[np.where(is_cached, indices, 0)], device)
        if not is_cached.all():
            missing_rows = copy_to_device(np.flatnonzero(~is_cached), device)
            values[missing_rows] = self._compute(indices[~is_cached])
        return values.float()


def compute_cache_key(split: Split, *models: nn.Module) -> str:
    """Return a hash of the labels and images of `split`, and of the tensors of `models`."""
    digest = hashlib.sha256(split.labels.tobytes())
    for row in split.rows:
        digest.update(split.store[row].data)
    for model in models:
        for tensor in (*model.parameters(), *model.buffers()):
            digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def has_deterministic_features(model: nn.Module) -> bool:
    """Return whether the head's input depends only on the image, even in training mode."""
    return type(model) in STANDARD_VIT_TYPES and not has_stochastic_layers(model)


def build_feature_loader(
    vit: nn.Module,
    get_classifier: Callable[[], Classifier],
    split: Split,
    hardware: Hardware,
    model_config: object,
) -> ComputeBatch:
    """Return a function from indices into `split` to the inputs of the ViT's heads.

    This serves `train.mode=head`: each image's features are computed once, and cached on disk.
    Those of a small split also stay on the device, for as long as `split` exists.

    Args:
        vit: A frozen ViT for which `has_deterministic_features` is true.
        get_classifier: Returns the classifier around `vit`. It is called only on a cache miss.
        split: The images.
        hardware: The device and the precision.
        model_config: Its `repr` must cover whatever affects the features besides the weights.
    """

    def compute_features(batch: np.ndarray) -> torch.Tensor:
        """Return the heads' inputs, with shape (image, head, feature)."""
        head_inputs: list[torch.Tensor] = []

        def record_inputs(head: nn.Module, inputs: tuple[torch.Tensor]) -> None:
            head_inputs.extend(inputs)

        with ExitStack() as hooks, torch.no_grad(), hardware.autocast():
            for head in get_heads(vit):
                hooks.enter_context(head.register_forward_pre_hook(record_inputs))
            classifier = get_classifier()
            classifier(load_pixels(split, batch, hardware.device))
        return torch.stack(head_inputs, dim=1).float()

    settings = (hash_frozen_weights(vit), repr(model_config), repr(hardware))
    features_by_settings = _resident_features.get_entries(split)
    if settings not in features_by_settings:
        key = [compute_cache_key(split), *settings]
        load_features = CachedOutputs(
            _HEAD_FEATURE_CACHE, key, compute_features, len(split), hardware.eval_batch_size
        )
        if load_features.cached_bytes > _MAX_RESIDENT_FEATURE_BYTES:
            return lambda batch: load_features(batch, hardware.device)
        features_by_settings[settings] = load_features(np.arange(len(split)), hardware.device)
    features = features_by_settings[settings]
    return lambda batch: features[copy_to_device(batch, hardware.device)]


def apply_heads(vit: nn.Module, features: torch.Tensor) -> torch.Tensor:
    """Return the logits for a batch from `build_feature_loader`: the mean over the ViT's heads."""
    heads = zip(get_heads(vit), features.unbind(1), strict=True)
    return torch.stack([head(inputs) for head, inputs in heads]).mean(0)
