"""Loading batches of a split's images and labels onto a device, without synchronising with it."""

import numpy as np
import torch

from fl_crypt.data.dataset import Split
from fl_crypt.models.device import Hardware
from fl_crypt.models.device_arrays import to_tensor
from fl_crypt.system.identity_cache import IdentityCache

_resident_stores: IdentityCache[torch.Tensor] = IdentityCache()


class PixelLoader:
    """Loads batches of a split that is read in every round.

    A store of at most `hardware.max_resident_bytes` is copied to the device once, as uint8, and
    serves all splits that share it.
    """

    def __init__(self, split: Split, hardware: Hardware) -> None:
        self._split = split
        self._device = hardware.device
        self._resident_images: torch.Tensor | None = None
        if split.store.nbytes <= hardware.max_resident_bytes:
            store_by_device = _resident_stores.get_entries(split.store)
            if self._device not in store_by_device:
                store_by_device[self._device] = to_tensor(np.array(split.store), self._device)
            self._resident_images = store_by_device[self._device]

    def load_batch(self, indices: np.ndarray) -> torch.Tensor:
        """Return the images at `indices`, as `load_pixels` does."""
        if self._resident_images is None:
            return load_pixels(self._split, indices, self._device)
        rows = copy_to_device(self._split.rows[indices], self._device)
        return _to_float_nchw(self._resident_images[rows])


def split_into_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Return consecutive slices of `indices`. Only the last may be shorter than `batch_size`."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def load_pixels(split: Split, indices: np.ndarray | slice, device: torch.device) -> torch.Tensor:
    """Return the images of `split` at `indices`, as a float NCHW batch in [0, 1] on `device`.

    They are transferred as uint8, and converted on the device.
    """
    return _to_float_nchw(copy_to_device(split.read_images(indices), device))


def load_labels(split: Split, indices: np.ndarray | slice, device: torch.device) -> torch.Tensor:
    """Return the labels of `split` at `indices`, on `device`."""
    return copy_to_device(split.labels[indices], device)


def copy_to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `values` as a tensor on `device`. On the CPU, the tensor shares their memory."""
    # Only CUDA has finished reading unpinned memory when a non-blocking copy returns.
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


def _to_float_nchw(images: torch.Tensor) -> torch.Tensor:
    return images.permute(0, 3, 1, 2).contiguous() / 255
