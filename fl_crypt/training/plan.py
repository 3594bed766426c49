"""Local training as data, so that one description serves a single client and a stacked cohort."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_crypt.models.device import Hardware
from fl_crypt.training import cuda_graphs, loops

# Maps indices into a client's split to tensors with the examples in dimension 0.
BatchLoader = Callable[[np.ndarray], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class ClientBatches:
    """One client's training data.

    Attributes:
        example_count: The number of examples in an epoch.
        seed: Seeds their order, and torch's default generators for `load_batch`.
        load_batch: Returns the inputs of `TrainingPlan.compute_losses`, including any random ones.
    """

    example_count: int
    seed: int
    load_batch: BatchLoader


@dataclass(frozen=True)
class TrainingPlan:
    """One local round of one or more clients.

    Attributes:
        clients: The clients' data.
        compute_losses: Maps a batch's tensors to the loss of each example. It may use nothing that
            is specific to a client or a round, besides the model's weights.
        create_optimizer: Builds the optimiser from parameter groups.
        parameter_options: The optimiser's options for each of the model's parameters, in order.
        batch_size: The number of examples per client and step.
        epochs: The number of passes over each client's examples.
        hardware: The device, the precision and the compiled batch size.
        schedule: The learning rate schedule, or None for constant rates.
        is_random: Whether any `load_batch` draws random numbers.
        uses_cuda_graphs: Whether to replay `compute_losses` and its backward pass as CUDA graphs.
        max_gradient_norm: The L2 norm to which a client's gradient is clipped, or None.
    """

    clients: Sequence[ClientBatches]
    compute_losses: Callable[..., torch.Tensor]
    create_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
    parameter_options: Sequence[dict[str, float]]
    batch_size: int
    epochs: int
    hardware: Hardware
    schedule: loops.LrSchedule | None
    is_random: bool
    uses_cuda_graphs: bool
    max_gradient_norm: float | None = None

    def run_loop(
        self,
        batch_loss: loops.BatchLoss,
        tensors_with_options: Sequence[tuple[torch.Tensor, dict[str, float]]],
        steps: loops.Steps | None,
    ) -> float:
        """Run the training loop on the examples of all clients, and return their mean loss."""
        groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for tensor, options in tensors_with_options:
            group = groups.setdefault(tuple(options.items()), {"params": [], **options})
            group["params"].append(tensor)
        return loops.train(
            batch_loss,
            self.create_optimizer(list(groups.values())),
            sum(client.example_count for client in self.clients),
            batch_size=self.batch_size,
            epochs=self.epochs,
            seed=self.clients[0].seed,
            hardware=self.hardware,
            decay=self.schedule,
            steps=steps,
            max_gradient_norm=self.max_gradient_norm,
        )


def train_client(plan: TrainingPlan, model: nn.Module, steps: loops.Steps | None = None) -> float:
    """Train `model` in place on the only client of `plan`, and return the mean loss.

    Args:
        plan: Its `compute_losses` uses `model`.
        model: An ordinary module.
        steps: Replaces the default batches and gradients, and disables CUDA graphs.
    """
    (client,) = plan.clients
    full_step_count = client.example_count // plan.batch_size * plan.epochs
    if (
        not steps
        and plan.uses_cuda_graphs
        and full_step_count >= cuda_graphs.MIN_GRAPHED_STEP_COUNT
    ):
        steps = _GraphedSteps(plan, model)
    return plan.run_loop(
        lambda batch: plan.compute_losses(*client.load_batch(batch)).mean(),
        list(zip(model.parameters(), plan.parameter_options, strict=True)),
        steps,
    )


class _GraphedSteps(loops.Steps):
    """Replays one client's forward and backward pass. Gradient hooks run outside the graph."""

    def __init__(self, plan: TrainingPlan, model: nn.Module) -> None:
        self._plan = plan
        self._model = model
        self._graphs = cuda_graphs.GraphCache()

    def backward(
        self, batch_loss: loops.BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> torch.Tensor:
        if len(batch) != self._plan.batch_size:
            return super().backward(batch_loss, batch, hardware)
        inputs = self._plan.clients[0].load_batch(batch)
        loss, gradient_by_parameter = self._graphs.run(self._compute_gradients, inputs)
        # Accumulating through autograd runs the parameters' gradient hooks.
        torch.autograd.backward(list(gradient_by_parameter), list(gradient_by_parameter.values()))
        return torch.as_tensor(loss)

    def _compute_gradients(
        self, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, dict[torch.Tensor, torch.Tensor]]:
        with self._plan.hardware.autocast():
            loss = self._plan.compute_losses(*inputs).mean()
        return loss.detach(), compute_gradients(loss, list(self._model.parameters()))


def compute_gradients(
    loss: torch.Tensor, parameters: Sequence[torch.Tensor]
) -> dict[torch.Tensor, torch.Tensor]:
    """Return the gradient of each trainable parameter on which `loss` depends."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trainable, allow_unused=True)
    return {
        parameter: gradient
        for parameter, gradient in zip(trainable, gradients, strict=True)
        if gradient is not None
    }
