"""Model wrappers that adapt a classifier to the attack libraries and avoid redundant passes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fl_crypt.models.classifier import Classifier
from fl_crypt.seda.ensemble import Ensemble, compute_log_mean_probability


class TargetModel:
    """A classifier under attack, with its real output and a differentiable objective.

    Attributes:
        objectives: The objectives that a white-box attack must try. An ensemble's vote has no
            gradient, so its members are attacked jointly: through their `mean` probability, and
            through the `sum` of their losses.
    """

    def __init__(self, classifier: Classifier, device: torch.device) -> None:
        self.classifier = classifier
        self.device = device
        self._is_ensemble = isinstance(classifier.network, Ensemble)
        self.objectives = ("mean", "sum") if self._is_ensemble else ("mean",)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.classifier(pixels.to(self.device))
        return logits.float()

    def compute_attack_logits(
        self, pixels: torch.Tensor, labels: torch.Tensor, objective: str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run one forward pass for a white-box attack.

        Args:
            pixels: The images, in [0, 1].
            labels: Their true classes.
            objective: One of `objectives`.

        Returns:
            The logits whose loss the attack maximises, and the model's real predicted labels.
        """
        if not self._is_ensemble:
            logits = self(pixels)
            return logits, logits.argmax(dim=1)
        ensemble: Any = self.classifier.network
        member_logits = ensemble.compute_member_logits(self.classifier.preprocess(pixels))
        predicted_labels = ensemble.aggregate_votes(member_logits.detach()).argmax(dim=1)
        if objective == "mean":
            return compute_log_mean_probability(member_logits), predicted_labels
        # The cross-entropy of these logits is an increasing function of the summed loss alone.
        losses = [F.cross_entropy(logits, labels, reduction="none") for logits in member_logits]
        wrong_class_mask = 1 - F.one_hot(labels, member_logits.shape[-1])
        return wrong_class_mask * torch.stack(losses).sum(0)[:, None], predicted_labels


class AllMisclassified(Exception):
    """Ends an attack early, when every image of the batch is misclassified."""


class EarlyStoppingModel(nn.Module):
    """Records each image's first misclassified query, and skips that image afterwards.

    An attack's last step may undo an earlier success, so this is never weaker than the attack.

    Args:
        target: The model under attack.
        objective: One of `target.objectives`.
        pixels: The clean images.
        labels: Their true classes.
        class_count: The number of classes.

    Attributes:
        last_queries: Each image's last query that was evaluated.
    """

    def __init__(
        self,
        target: TargetModel,
        objective: str,
        pixels: torch.Tensor,
        labels: torch.Tensor,
        class_count: int,
    ) -> None:
        super().__init__()
        self._target = target
        self._objective = objective
        self._labels = labels
        self._is_misclassified = torch.zeros_like(labels, dtype=torch.bool)
        # The logits of skipped images are distinct, since AutoPGD divides by their differences.
        offsets = torch.linspace(0, 1, class_count, device=labels.device)
        self._placeholder_logits = 3 * F.one_hot(labels, class_count) - offsets
        self.last_queries = pixels.clone()

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        """Return the objective's logits, or raise AllMisclassified if no image is left."""
        pixels = queries.to(self._target.device)
        active_indices = (~self._is_misclassified).nonzero()[:, 0]
        labels = self._labels[active_indices]
        logits, predicted_labels = self._target.compute_attack_logits(
            pixels[active_indices], labels, self._objective
        )
        self.last_queries[active_indices] = pixels[active_indices].detach()
        self._is_misclassified[active_indices] = predicted_labels != labels
        if self._is_misclassified.all():
            raise AllMisclassified
        return self._placeholder_logits.index_copy(0, active_indices, logits).to(queries.device)

    def select_adversarial_examples(self, attack_output: torch.Tensor) -> torch.Tensor:
        """Return each image's first misclassified query, or else its `attack_output`."""
        is_misclassified = self._is_misclassified[:, None, None, None]
        return torch.where(is_misclassified, self.last_queries, attack_output)


class UnfilteredModel(nn.Module):
    """Makes ART's AutoPGD attack every image, and return the last iterate of each.

    ART queries the model without gradients before the attack, to skip misclassified images, and
    after it, to return the random start of images that are still correct. This wrapper reports
    every image as correct before the attack, and as misclassified after it.
    """

    def __init__(self, model: nn.Module, one_hot_labels: torch.Tensor) -> None:
        super().__init__()
        self._model = model
        self._has_attack_started = False
        self._correct_logits = 2 * one_hot_labels - 1  # ART rejects outputs like probabilities

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            correct_logits = self._correct_logits[: len(queries)]
            return -correct_logits if self._has_attack_started else correct_logits
        self._has_attack_started = True
        logits: torch.Tensor = self._model(queries)
        return logits


class DeviceLockedModel(nn.Module):
    """A model that the attack libraries can call, but cannot move to another device."""

    def __init__(self, model: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._models = [model]  # nn.Module does not register the items of a list as submodules

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        return self._models[0](queries).to(queries.device)


class ForwardCachingModel(DeviceLockedModel):
    """Shares one forward pass between AutoPGD's query for a loss and its query for the gradient."""

    _cached_pass: tuple[torch.Tensor, torch.Tensor] | None = None  # (inputs, logits)

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        if not (self._cached_pass and torch.equal(self._cached_pass[0], queries)):
            self._cached_pass = None  # frees its graph before the next one is built
            inputs = queries.detach().clone().requires_grad_()
            self._cached_pass = (inputs, super().forward(inputs))
        if not queries.requires_grad:
            return self._cached_pass[1].detach()
        logits: torch.Tensor = _CachedPassFunction.apply(queries, self._cached_pass)
        self._cached_pass = None  # the backward pass frees its graph
        return logits


class MemoizedModel(DeviceLockedModel):
    """An LRU cache of logits by image, since two of Square's three queries per step are repeats."""

    def __init__(self, model: Callable[[torch.Tensor], torch.Tensor], batch_size: int) -> None:
        super().__init__(model)
        self._cache: dict[bytes, np.ndarray] = {}  # from least to most recently used
        self._capacity = 4 * batch_size

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        keys = [query.tobytes() for query in queries.numpy()]
        miss_indices = [index for index, key in enumerate(keys) if key not in self._cache]
        if miss_indices:
            new_logits = super().forward(queries[miss_indices]).numpy()
            for index, image_logits in zip(miss_indices, new_logits, strict=True):
                self._cache[keys[index]] = image_logits
        for key in keys:
            self._cache[key] = self._cache.pop(key)
        logits = np.stack([self._cache[key] for key in keys])
        for key in list(self._cache)[: -self._capacity]:
            del self._cache[key]
        return torch.from_numpy(logits)


class _CachedPassFunction(torch.autograd.Function):
    """Returns the logits of a cached forward pass, and backpropagates through its graph."""

    @staticmethod
    def forward(ctx: Any, queries: torch.Tensor, cached_pass: tuple[torch.Tensor, ...]) -> Any:
        ctx.inputs, ctx.logits = cached_pass
        return ctx.logits.detach().clone()

    @staticmethod
    def backward(ctx: Any, output_gradient: torch.Tensor) -> Any:
        return torch.autograd.grad(ctx.logits, ctx.inputs, output_gradient)[0], None
