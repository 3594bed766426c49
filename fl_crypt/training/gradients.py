"""The terms that a strategy adds to each training step's gradient, in any client mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn


@dataclass
class GradientTerms:
    """The inputs and the outputs for one local round. Each matrix has a row for each client.

    Attributes:
        correction: Added to the flat gradient.
        proximal_strength: A column with FedProx's mu, for the term `mu / 2 * |w - center|^2`.
        proximal_center: The flat parameters at which that term is zero.
        gradient_sums: If set, each gradient is added to it, before any term is applied.
        step_counts: After training, each client's number of steps.
    """

    correction: torch.Tensor | None = None
    proximal_strength: torch.Tensor | None = None
    proximal_center: torch.Tensor | None = None
    gradient_sums: torch.Tensor | None = None
    step_counts: list[int] = field(default_factory=list)

    def apply(self, gradients: torch.Tensor, parameters: torch.Tensor, columns: slice) -> None:
        """Add the terms to `gradients` in place.

        Args:
            gradients: One entry in dimension 0 for each of the first clients.
            parameters: The current values, with the shape of `gradients`.
            columns: The position of these values in the flat parameters.
        """
        rows = slice(len(gradients))
        if self.gradient_sums is not None:
            self.gradient_sums[rows, columns].view_as(gradients).add_(gradients)
        if self.correction is not None:
            gradients.add_(self.correction[rows, columns].view_as(gradients))
        if self.proximal_strength is not None and self.proximal_center is not None:
            offsets = parameters - self.proximal_center[columns].view(parameters.shape[1:])
            strength = self.proximal_strength[rows].view(-1, *[1] * (gradients.ndim - 1))
            gradients.addcmul_(offsets, strength)


@contextmanager
def attach_gradient_terms(model: nn.Module, terms: GradientTerms) -> Iterator[None]:
    """Within the block, apply one client's `terms` whenever autograd has accumulated a gradient.

    This works with any training loop. The tensors of `terms` may be on another device than `model`.
    """
    parameters = list(model.parameters())
    tensors: dict[str, Any] = {
        name: value.to(parameters[0].device)
        for name, value in vars(terms).items()
        if torch.is_tensor(value)
    }
    device_terms = replace(terms, **tensors)
    gradient_counts = [0] * len(parameters)

    def apply_terms(index: int, columns: slice, parameter: Any) -> None:
        gradient_counts[index] += 1
        device_terms.apply(parameter.grad[None], parameter.detach()[None], columns)

    with ExitStack() as handles:
        offset = 0
        for index, parameter in enumerate(parameters):
            hook = partial(apply_terms, index, slice(offset, offset + parameter.numel()))
            offset += parameter.numel()
            if parameter.requires_grad:
                handles.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        yield
    terms.step_counts = [max(gradient_counts)]
    if terms.gradient_sums is not None:
        terms.gradient_sums = tensors["gradient_sums"].to(terms.gradient_sums.device)
