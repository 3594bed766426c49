"""Arrays that are either NumPy arrays on the host, or tensors on an accelerator.

Both kinds support the arithmetic operators, so code that uses these helpers is written once.
"""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
from flwr.app import Array

from fl_crypt.protocol.arrays import Weights, count_serialized_bytes, view_as_numpy


class DeviceWeights(Weights):
    """Weights whose parameters stay on an accelerator until `parameters` or `arrays` is read.

    Args:
        tensor: The flat float32 parameters. They must not be modified afterwards.
        buffers: The flat float64 buffers.
    """

    def __init__(self, tensor: torch.Tensor, buffers: np.ndarray) -> None:
        self.tensor = tensor
        self.buffers = view_as_numpy(Array(buffers))

    @cached_property
    def arrays(self) -> dict[str, Array]:  # type: ignore[override]
        return {"parameters": Array(to_host(self.tensor)), "buffers": Array(self.buffers)}

    @cached_property
    def parameters(self) -> np.ndarray:  # type: ignore[override]
        return view_as_numpy(self.arrays["parameters"])

    def count_bytes(self) -> int:
        return count_serialized_bytes([self.tensor.nbytes, self.buffers.nbytes])


def create_weights(parameters: Any, buffers: np.ndarray) -> Weights:
    """Return weights whose float32 `parameters` stay on the device that they are on."""
    weights_type = DeviceWeights if torch.is_tensor(parameters) else Weights
    return weights_type(parameters, buffers)


def get_parameters(weights: Weights) -> Any:
    """Return the flat parameters of `weights` where they are stored, without a copy."""
    return weights.tensor if isinstance(weights, DeviceWeights) else weights.parameters


def to_tensor(values: Any, device: torch.device | None = None) -> torch.Tensor:
    """Return `values` on `device`, by default their own. It may share their read-only memory."""
    if isinstance(values, np.ndarray):
        with warnings.catch_warnings(action="ignore"):  # torch warns about a read-only array
            values = torch.from_numpy(values)
    tensor: torch.Tensor = values.to(device)
    return tensor


def to_host(values: Any) -> Any:
    """Return a tensor as a NumPy array, and any other value unchanged."""
    return values.cpu().numpy() if torch.is_tensor(values) else values


def to_device_of(values: Any, reference: Any) -> Any:
    """Return an array, a tensor or a number as the kind of array that `reference` is.

    CUDA divides by a number on the host through its reciprocal, which rounds unlike NumPy.
    """
    if not torch.is_tensor(reference):
        return to_host(values)
    return to_tensor(values if torch.is_tensor(values) else np.asarray(values), reference.device)


def create_zeros(length: int, reference: Any) -> Any:
    """Return a vector of zeros with the kind, the dtype and the device of `reference`."""
    if torch.is_tensor(reference):
        return reference.new_zeros(length)
    return np.zeros(length, reference.dtype)


def to_float32(values: Any) -> Any:
    """Return `values` rounded to float32."""
    return values.float() if torch.is_tensor(values) else values.astype(np.float32)


def copy_as_float64(values: Any) -> Any:
    """Return a float64 copy of an array or a tensor, or a number as a float."""
    if torch.is_tensor(values):
        return values.to(torch.float64, copy=True)
    return np.array(values, np.float64) if np.ndim(values) else float(values)


def to_summable(values: Any, device: torch.device) -> Any:
    """Return float32 or float64 `values` where float64 sums for `device` are computed.

    That is the host for the CPU, and for MPS, which has no float64.
    """
    if device.type == "cpu" or not _has_float64(device):
        return to_host(values)
    return to_tensor(values, device)


def is_finite_by_row(values: Any) -> np.ndarray:
    """Return whether each entry in dimension 0 of an array or a tensor is entirely finite."""
    if not torch.is_tensor(values):
        is_finite: np.ndarray = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        return is_finite
    if not values.numel():
        return np.ones(len(values), bool)
    rows = values.reshape(len(values), -1)
    return is_finite_by_row(to_host(torch.stack([rows.amin(1), rows.amax(1)], dim=1)))


def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True
