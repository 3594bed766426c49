"""The local training loop and the evaluation loop, which every client mode shares."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_crypt.config.schema import ScheduleKind
from fl_crypt.data.dataset import Split
from fl_crypt.models.device import Hardware
from fl_crypt.protocol.messages import ClassificationCounts
from fl_crypt.system import progress
from fl_crypt.training.batching import PixelLoader, split_into_batches

# Maps a batch of indices into a split to the mean loss of those examples.
BatchLoss = Callable[[np.ndarray], torch.Tensor]
# Maps the completed fraction of a client's steps in a round to a factor on the learning rate.
LrSchedule = Callable[[float], float]

# In a parameter group: the length of its schedule, if that differs from the loop's step count.
STEP_COUNT_KEY = "step_count"


class Steps:
    """The training loop's batch sampling and gradient computation. DP-SGD overrides both."""

    def batches(
        self, examples: int, batch_size: int, epochs: int, seed: int
    ) -> Iterator[np.ndarray]:
        """Yield batches of indices below `examples`, from a seeded permutation for each epoch."""
        rng = np.random.default_rng(seed)
        for _ in range(epochs):
            yield from split_into_batches(rng.permutation(examples), batch_size)

    def backward(
        self, batch_loss: BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> torch.Tensor:
        """Accumulate the gradient of `batch_loss(batch)`, and return that loss, detached."""
        with hardware.autocast():
            loss = batch_loss(batch)
        loss.backward()
        return loss.detach()

    def clip_gradients(self, parameters: list[torch.Tensor], max_norm: float) -> None:
        """Scale the gradients of `parameters` down to an L2 norm of at most `max_norm`."""
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)


class MergedLastBatchSteps(Steps):
    """Merges a last batch of one example into the previous batch: BatchNorm needs at least two."""

    def batches(
        self, examples: int, batch_size: int, epochs: int, seed: int
    ) -> Iterator[np.ndarray]:
        """Yield the indices in the order of `Steps.batches`."""
        rng = np.random.default_rng(seed)
        batch_starts = range(batch_size, examples - 1, batch_size)
        for _ in range(epochs):
            yield from np.split(rng.permutation(examples), batch_starts)


def train(
    batch_loss: BatchLoss,
    optimizer: torch.optim.Optimizer,
    examples: int,
    *,
    batch_size: int,
    epochs: int,
    seed: int,
    hardware: Hardware,
    decay: LrSchedule | None = None,
    steps: Steps | None = None,
    max_gradient_norm: float | None = None,
) -> float:
    """Run the optimiser for some epochs, and return the mean loss per example.

    Args:
        batch_loss: Computes the mean loss of a batch of indices.
        optimizer: Updates the parameters. Its current learning rates are those that `decay` scales.
        examples: The number of training examples.
        batch_size: The number of examples per step.
        epochs: The number of passes over the examples.
        seed: Seeds the order of the examples, and torch's default generators during training.
        hardware: The device and the precision.
        decay: The learning rate schedule. None keeps the rates constant.
        steps: Samples the batches and computes their gradients. None is `Steps()`.
        max_gradient_norm: The L2 norm to which a step's gradient is clipped. None clips nothing.
    """
    steps = steps or Steps()
    step_count = epochs * math.ceil(examples / batch_size)
    base_rates = [group["lr"] for group in optimizer.param_groups]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # The sum stays on the device, because reading a value synchronises with the device.
    loss_sum = torch.zeros((), device=hardware.device)

    with hardware.use_seed(seed), torch.enable_grad():
        for step, batch in enumerate(steps.batches(examples, batch_size, epochs, seed)):
            if decay:
                for group, base_rate in zip(optimizer.param_groups, base_rates, strict=True):
                    group["lr"] = base_rate * decay(step / group.get(STEP_COUNT_KEY, step_count))
            loss_sum += steps.backward(batch_loss, batch, hardware) * len(batch)
            if max_gradient_norm:
                steps.clip_gradients(parameters, max_gradient_norm)
            optimizer.step()
            optimizer.zero_grad()
            progress.get_reporter().advance(len(batch))
    return loss_sum.item() / (examples * epochs)


def build_round_schedule(
    kind: ScheduleKind, round_number: int, round_count: int
) -> LrSchedule | None:
    """Return one round's part of a stage's learning rate schedule, or None if it is constant.

    One half cosine spans the whole stage, so each round continues where the previous one ended.

    Args:
        kind: "constant" or "cosine".
        round_number: The round's number in its stage, from 1.
        round_count: The number of rounds in the stage.
    """
    if kind == "constant":
        return None

    def compute_factor(completed_fraction: float) -> float:
        completed_rounds = round_number - 1 + completed_fraction
        return (1 + math.cos(math.pi * completed_rounds / round_count)) / 2

    return compute_factor


def freeze_batch_norm(model: nn.Module) -> None:
    """Make BatchNorm use, and not update, its running statistics until the next `model.train()`.

    The layers' scales and biases still train.
    """
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.eval()


def uses_batch_statistics(model: nn.Module) -> bool:
    """Return whether any BatchNorm layer of `model` normalises by the statistics of its batch."""
    return any(isinstance(module, _BatchNorm) and module.training for module in model.modules())


@torch.no_grad()
def predict_logits(
    model: Callable[[torch.Tensor], torch.Tensor], split: Split, hardware: Hardware
) -> torch.Tensor:
    """Return the logits of all images in a split, as float32 on the CPU.

    Args:
        model: Maps pixels in [0, 1] to logits. It runs under the caller's autocast setting.
        split: The images. It must not be empty.
        hardware: The device and the batch size.
    """
    batches = split_into_batches(np.arange(len(split)), hardware.eval_batch_size)
    loader = PixelLoader(split, hardware)
    logits = [model(loader.load_batch(batch)).float() for batch in batches]
    return torch.cat(logits).cpu()


def evaluate_logits(logits: torch.Tensor, split: Split) -> ClassificationCounts:
    """Return the number of correct predictions and the sparse confusion matrix.

    Args:
        logits: A row for each image of `split`.
        split: Gives the true labels.
    """
    predictions = logits.argmax(dim=1).tolist()
    pair_counts = Counter(zip(split.labels.tolist(), predictions, strict=True))
    confusion = [(label, prediction, count) for (label, prediction), count in pair_counts.items()]
    correct_count = sum(count for label, prediction, count in confusion if label == prediction)
    return ClassificationCounts(examples=len(split), correct=correct_count, confusion=confusion)
