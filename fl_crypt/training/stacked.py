"""Training a cohort of clients as one batched computation, in the ordinary training loop.

The clients are in descending order of size, so those that still train are always the first ones.
A finished client has no gradient, so the optimiser applies neither momentum nor decay to it.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn

from fl_crypt.models.device import Hardware, RandomStream
from fl_crypt.models.stacked import StackedModel, has_batch_norm
from fl_crypt.training import loops
from fl_crypt.training.batching import copy_to_device
from fl_crypt.training.cuda_graphs import GraphCache
from fl_crypt.training.gradients import GradientTerms
from fl_crypt.training.plan import TrainingPlan, compute_gradients


class StackedTrainer:
    """Trains cohorts of one stage. It keeps its memory and its CUDA graphs between cohorts.

    Args:
        model: The stage's model, on its device.
        capacity: The maximum number of clients in a cohort.
    """

    def __init__(self, model: nn.Module, capacity: int) -> None:
        self.stack = StackedModel(model, capacity)
        self._graphs = GraphCache()
        self._gradient_views: dict[int, list[torch.Tensor]] = {}  # by client count

    def train(self, plan: TrainingPlan, terms: GradientTerms | None) -> list[float]:
        """Train the first rows of `stack` in place, and return each client's mean loss.

        Args:
            plan: Its `compute_losses` uses `stack.module`. Its clients are in descending order of
                size and, if the model has BatchNorm, of equal size.
            terms: The strategy's gradient terms, if it has any.
        """
        self.stack.module.train()
        steps = _StackedSteps(self, plan, terms)
        plan.run_loop(steps.compute_step, steps.list_optimized_tensors(), steps)
        if terms:
            terms.step_counts = steps.step_counts
        return [
            loss_sum / (client.example_count * plan.epochs)
            for loss_sum, client in zip(steps.loss_sums.tolist(), plan.clients, strict=True)
        ]

    def compute_gradients(
        self, plan: TrainingPlan, weights: torch.Tensor, inputs: list[torch.Tensor]
    ) -> torch.Tensor:
        """Write each client's gradient to `stack.gradients`, and return each one's mean loss.

        Args:
            plan: Defines the losses.
            weights: Each example's weight in its client's mean, of shape (client, example).
            inputs: The tensors of the batch.
        """
        function = partial(self._run_passes, plan)
        if not plan.uses_cuda_graphs:
            return function(weights, *inputs)
        losses: torch.Tensor = self._graphs.run(function, [weights, *inputs], plan.hardware)
        return losses

    def _run_passes(
        self, plan: TrainingPlan, weights: torch.Tensor, *inputs: torch.Tensor
    ) -> torch.Tensor:
        client_count, example_count = weights.shape
        parameters = self.stack.bind(client_count, example_count)
        with plan.hardware.autocast():
            losses = (plan.compute_losses(*inputs).view_as(weights) * weights).sum(1)
        self.stack.release_tokens()
        gradients = compute_gradients(losses.sum(), parameters)

        if client_count not in self._gradient_views:
            views = self.stack.split_columns(self.stack.gradients[:client_count])
            self._gradient_views[client_count] = list(views.values())
        for view, parameter in zip(self._gradient_views[client_count], parameters, strict=True):
            if parameter in gradients:
                view.copy_(gradients[parameter])
            else:
                view.zero_()
        return losses.detach()


class _StackedSteps(loops.Steps):
    """One cohort's steps. A batch has indices into the concatenation of the clients' examples."""

    def __init__(
        self, trainer: StackedTrainer, plan: TrainingPlan, terms: GradientTerms | None
    ) -> None:
        self._trainer = trainer
        self._stack = trainer.stack
        self._plan = plan
        self._terms = terms
        self._device = plan.hardware.device
        sizes = [client.example_count for client in plan.clients]
        is_paddable = not has_batch_norm(self._stack.module)
        assert sizes == sorted(sizes, reverse=True) and (is_paddable or sizes[0] == sizes[-1])
        self._offsets = np.cumsum([0, *sizes[:-1]])
        self.step_counts = [plan.epochs * math.ceil(size / plan.batch_size) for size in sizes]
        self.loss_sums = torch.zeros(len(sizes), device=self._device)

        # On an accelerator, few distinct shapes matter more than the cost of padding.
        has_fixed_shape = is_paddable and self._device.type != "cpu"
        self._min_example_count = min(plan.batch_size, sizes[0]) if has_fixed_shape else 1
        self._random_streams = [
            RandomStream(plan.hardware, client.seed) if plan.is_random else nullcontext()
            for client in plan.clients
        ]
        self._segments = self._list_segments()
        self._tensors = self._split_rows(self._stack.parameters)
        self._gradients = self._split_rows(self._stack.gradients)
        self._active_count = 0

    def list_optimized_tensors(self) -> list[tuple[torch.Tensor, dict[str, float]]]:
        """Return each contiguous segment of each client's parameters, with its options."""
        return [
            (tensor, options | {loops.STEP_COUNT_KEY: count} if self._plan.schedule else options)
            for tensors, count in zip(self._tensors, self.step_counts, strict=True)
            for tensor, (_, options) in zip(tensors, self._segments, strict=True)
        ]

    def batches(
        self, examples: int, batch_size: int, epochs: int, seed: int
    ) -> Iterator[np.ndarray]:
        """Yield the concatenation of the batches that the clients would each get on their own."""
        iterators = [
            loops.Steps().batches(client.example_count, batch_size, epochs, client.seed)
            for client in self._plan.clients
        ]
        for batches in itertools.zip_longest(*iterators):
            shifted = zip(batches, self._offsets, strict=True)
            yield np.concatenate([batch + offset for batch, offset in shifted if batch is not None])

    def backward(
        self, batch_loss: loops.BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> torch.Tensor:
        return batch_loss(batch)

    def compute_step(self, batch: np.ndarray) -> torch.Tensor:
        """Set the gradients of the clients in `batch`, and return its mean loss."""
        parts = np.split(batch, np.searchsorted(batch, self._offsets[1:]))
        batches = [part - offset for part, offset in zip(parts, self._offsets, strict=True)]
        batches = [indices for indices in batches if len(indices)]
        self._active_count = len(batches)
        rows = slice(self._active_count)

        mean_losses = self._trainer.compute_gradients(self._plan, *self._load_batches(batches))
        if self._terms:
            self._terms.apply(
                self._stack.gradients[rows], self._stack.parameters[rows], slice(None)
            )
        for tensors, gradients in zip(self._tensors[rows], self._gradients, strict=False):
            for tensor, gradient in zip(tensors, gradients, strict=True):
                tensor.grad = gradient

        example_counts = np.array([len(indices) for indices in batches], np.float32)
        loss_sums = mean_losses * copy_to_device(example_counts, self._device)
        self.loss_sums[rows].add_(loss_sums)
        return loss_sums.sum() / len(batch)

    def clip_gradients(self, parameters: list[torch.Tensor], max_norm: float) -> None:
        """Clip each client's gradient separately, as `clip_grad_norm_` would."""
        gradients = self._stack.gradients[: self._active_count]
        norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        gradients.mul_((max_norm / (norms + 1e-6)).clamp(max=1))

    def _load_batches(self, batches: list[np.ndarray]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the examples' weights and tensors. Padding repeats an example, with weight 0."""
        loaded = []
        clients = zip(batches, self._plan.clients, self._random_streams, strict=False)
        for indices, client, random_stream in clients:
            with random_stream:
                loaded.append(client.load_batch(indices))
        lengths = np.array([len(tensors[0]) for tensors in loaded])[:, None]
        padded_length = max(self._min_example_count, int(lengths.max()))
        weights = ((np.arange(padded_length) < lengths) / lengths).astype(np.float32)
        inputs = [_concatenate_padded(parts, padded_length) for parts in zip(*loaded, strict=True)]
        return copy_to_device(weights, self._device), inputs

    def _list_segments(self) -> list[tuple[int, dict[str, float]]]:
        """Return the length and the options of each run of parameters with equal options."""
        entries = zip(self._stack.parameter_sizes, self._plan.parameter_options, strict=True)
        return [
            (sum(size for size, _ in run), options)
            for options, run in itertools.groupby(entries, key=lambda entry: entry[1])
        ]

    def _split_rows(self, matrix: torch.Tensor) -> list[list[torch.Tensor]]:
        lengths = [length for length, _ in self._segments]
        return [list(row.split(lengths)) for row in matrix[: len(self._plan.clients)].unbind()]


def _concatenate_padded(parts: tuple[torch.Tensor, ...], padded_length: int) -> torch.Tensor:
    pieces = []
    for part in parts:
        pieces.append(part)
        if len(part) < padded_length:
            pieces.append(part[:1].expand(padded_length - len(part), *part.shape[1:]))
    return torch.cat(pieces)
