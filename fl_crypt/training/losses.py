"""`train.loss`: cross-entropy, and two variants of it for clients with imbalanced classes."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from fl_crypt.config.schema import TrainConfig
from fl_crypt.training.batching import copy_to_device
from fl_crypt.training.plan import BatchLoader


def build_target_loader(
    config: TrainConfig, labels: np.ndarray, model: Any, device: torch.device
) -> BatchLoader:
    """Return a loader of one client's `targets` for `compute_classification_losses`.

    Args:
        config: Gives `loss` and `logit_tau`.
        labels: All of the client's training labels, whose class counts the variants use.
        model: The variants read its `num_classes`.
        device: The device of the logits.
    """
    if config.loss == "cross_entropy":
        return lambda indices: [copy_to_device(labels[indices], device)]
    class_counts = torch.from_numpy(np.bincount(labels, minlength=model.num_classes)).float()
    is_weighted = config.loss == "class_weighted"
    if is_weighted:  # each of the client's classes has the same total weight
        class_values = len(labels) / (class_counts.count_nonzero() * class_counts)
    else:  # FedLC (Zhang et al. 2022). An absent class has an infinite margin, and no gradient.
        class_values = config.logit_tau * class_counts**-0.25
    class_values = class_values.to(device)

    def load_targets(indices: np.ndarray) -> list[torch.Tensor]:
        targets = copy_to_device(labels[indices], device)
        values = class_values[targets] if is_weighted else class_values.expand(len(indices), -1)
        return [targets, values]

    return load_targets


def compute_classification_losses(
    config: TrainConfig, logits: torch.Tensor, *targets: torch.Tensor
) -> torch.Tensor:
    """Return the loss of each example, from the tensors that `build_target_loader` loads."""
    if config.loss == "logit_adjusted":
        logits = logits.float() - targets[1]
    losses = F.cross_entropy(logits, targets[0], reduction="none")
    return losses * targets[1] if config.loss == "class_weighted" else losses
