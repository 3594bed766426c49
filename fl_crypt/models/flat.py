"""A module's state as two flat arrays: float32 parameters and float64 buffers.

float64 represents integer buffers exactly. A BatchNorm variance is stored as a second moment, so
that the mean of the clients' buffers gives the variance of their pooled data.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import nn

from fl_crypt.models.device_arrays import to_tensor
from fl_crypt.models.factory import get_heads
from fl_crypt.system.errors import InputError


class Layout:
    """The location of each of a module's tensors in its two flat arrays.

    Attributes:
        parameters: The length of the array of parameters.
        buffers: The length of the array of buffers.
        places: Each parameter's slice of its array, by name.
        shapes: Each parameter's shape, by name.
        head: The names of the classifier head's parameters.
    """

    def __init__(self, module: nn.Module) -> None:
        parameters = dict(module.named_parameters())
        self.places, self.parameters = _assign_slices(parameters)
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._buffer_slices, self.buffers = _assign_slices(get_persistent_buffers(module))
        has_head = hasattr(module, "get_classifier")
        head_parameters = set(get_heads(module).parameters()) if has_head else set()
        self.head = [name for name, parameter in parameters.items() if parameter in head_parameters]

    def compute_median_buffers(self, buffers: list[np.ndarray]) -> np.ndarray:
        """Return the element-wise median of the clients' flat `buffers`.

        For BatchNorm, the median is of the variances, rather than of the second moments.
        """
        stacked = np.array(buffers)
        moment_slices = [
            (self._buffer_slices[variance_name], self._buffer_slices[mean_name])
            for variance_name, mean_name in _find_batch_norm_statistics(self._buffer_slices)
        ]
        for variance_slice, mean_slice in moment_slices:
            stacked[:, variance_slice] -= stacked[:, mean_slice] ** 2
        median: np.ndarray = np.median(stacked, axis=0)
        for variance_slice, mean_slice in moment_slices:
            median[variance_slice] += median[mean_slice] ** 2
        return median


def flatten_state(module: nn.Module) -> tuple[np.ndarray, np.ndarray]:
    """Return copies of the parameters and of the persistent buffers of `module`, as flat arrays."""
    buffers = flatten_buffers(get_persistent_buffers(module))
    return flatten_parameters(module).cpu().numpy(), buffers


@torch.no_grad()
def flatten_parameters(module: nn.Module) -> torch.Tensor:
    """Return a flat copy of the parameters of `module`, on their device."""
    return torch.cat([parameter.flatten() for parameter in module.parameters()])


def flatten_buffers(named_buffers: Mapping[str, torch.Tensor]) -> np.ndarray:
    """Return a flat copy of a module's persistent buffers."""
    buffers = {name: buffer.detach().cpu().double() for name, buffer in named_buffers.items()}
    for variance_name, mean_name in _find_batch_norm_statistics(buffers):
        buffers[variance_name] = buffers[variance_name] + buffers[mean_name] ** 2
    return np.concatenate([np.empty(0), *(buffer.numpy().ravel() for buffer in buffers.values())])


@torch.no_grad()
def load_flat_state(
    module: nn.Module, parameters: np.ndarray | torch.Tensor, buffers: np.ndarray
) -> None:
    """Copy the two arrays of `flatten_state` into `module`. The parameters may be on a device.

    Raises:
        InputError: An array's length does not match `module`.
    """
    target_parameters: list[torch.Tensor] = list(module.parameters())
    parameter_values = unflatten_like(parameters, target_parameters)
    for target, value in zip(target_parameters, parameter_values, strict=True):
        target.copy_(value)
    load_flat_buffers(get_persistent_buffers(module), buffers)


@torch.no_grad()
def load_flat_buffers(target_buffers: Mapping[str, torch.Tensor], buffers: np.ndarray) -> None:
    """Copy the result of `flatten_buffers` into `target_buffers`."""
    buffer_values = unflatten_like(buffers, list(target_buffers.values()))
    value_by_name = dict(zip(target_buffers, buffer_values, strict=True))
    for variance_name, mean_name in _find_batch_norm_statistics(value_by_name):
        variance = value_by_name[variance_name] - value_by_name[mean_name] ** 2
        value_by_name[variance_name] = variance.clamp(min=0)
    for name, target in target_buffers.items():
        value = value_by_name[name]
        if not target.is_floating_point():
            value = value.round()
        target.copy_(value.to(target.dtype))


def get_persistent_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers that are in the state dict, by name. Only those are transmitted."""
    state = module.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in module.named_buffers() if name in state}


def unflatten_like(
    values: np.ndarray | torch.Tensor, tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Return consecutive views of the flat array `values`, with the shapes of `tensors`.

    Raises:
        InputError: `values` and `tensors` have different numbers of elements.
    """
    sizes = [tensor.numel() for tensor in tensors]
    if sum(sizes) != len(values):
        raise InputError(f"{len(values)} weights do not fit a model that has {sum(sizes)}")
    views = to_tensor(values).split(sizes) if sizes else ()
    return [view.view(tensor.shape) for view, tensor in zip(views, tensors, strict=True)]


def _assign_slices(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, slice], int]:
    """Return each tensor's slice of their concatenation, and the concatenation's length."""
    slices = {}
    offset = 0
    for name, tensor in tensors.items():
        slices[name] = slice(offset, offset + tensor.numel())
        offset += tensor.numel()
    return slices, offset


def _find_batch_norm_statistics(buffer_names: Iterable[str]) -> list[tuple[str, str]]:
    """Return the names of each BatchNorm layer's running variance and running mean."""
    return [
        (name, name.removesuffix("var") + "mean")
        for name in buffer_names
        if name.endswith("running_var")
    ]
