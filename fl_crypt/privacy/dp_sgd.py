"""DP-SGD (Abadi et al. 2016): per-sample gradient clipping, and Gaussian noise on the sum.

This module imports Opacus, which takes about a second, so import it only for a private run.
"""

import secrets
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from opacus.grad_sample import GradSampleModule, register_grad_sampler
from torch import nn

from fl_crypt.config.schema import TrainConfig
from fl_crypt.models.adapters import LoraLinear
from fl_crypt.models.device import Hardware
from fl_crypt.privacy import secure_random
from fl_crypt.protocol.messages import AccountantState
from fl_crypt.training import feature_cache
from fl_crypt.training.batching import split_into_batches
from fl_crypt.training.loops import BatchLoss, Steps

_MAX_GRAD_SAMPLE_BYTES = 256 << 20  # of the per-sample gradients that are in memory at once
_MAX_PHYSICAL_BATCH_SIZE = 32


class DPSteps(Steps):
    """The DP-SGD steps of one local round.

    Args:
        model: The model whose trainable parameters receive the noisy gradients.
        accountant_state: The noise multiplier, sample rate and number of steps. The caller must
            already have recorded this round in it.
        max_grad_norm: The L2 norm to which each per-sample gradient is clipped.
        train_config: The training settings, which determine whether the forward pass is random.
    """

    def __init__(
        self,
        model: nn.Module,
        accountant_state: AccountantState,
        max_grad_norm: float,
        train_config: TrainConfig,
    ) -> None:
        self._model = model
        self._accountant_state = accountant_state
        self._max_grad_norm = max_grad_norm
        drops_patches = train_config.patch_drop > 0 and train_config.mode != "head"
        self._is_stochastic = (
            train_config.augment
            or drops_patches
            or not feature_cache.has_deterministic_features(model)
        )
        self._parameters: list[Any] = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        bytes_per_sample = sum(parameter.nbytes for parameter in self._parameters)
        max_sample_count = _MAX_GRAD_SAMPLE_BYTES // bytes_per_sample
        self._physical_batch_size = max(1, min(max_sample_count, _MAX_PHYSICAL_BATCH_SIZE))

    def batches(
        self, examples: int, batch_size: int, epochs: int, seed: int
    ) -> Iterator[np.ndarray]:
        """Yield Poisson-sampled batches. The draws are secret, so `seed` is not used."""
        sample_rate = self._accountant_state.sample_rate
        self._expected_batch_size = examples * sample_rate
        for _ in range(self._accountant_state.steps_per_turn):
            yield np.flatnonzero(secure_random.sample_uniform(examples) < sample_rate)

    def backward(
        self, batch_loss: BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> torch.Tensor:
        """Accumulate the batch's clipped, noisy gradient. Return zero: the loss is not private."""
        gradients = self.sum_clipped_gradients(batch_loss, batch, hardware)
        noise_std = self._accountant_state.noise_multiplier * self._max_grad_norm
        for gradient in gradients:
            noise = torch.from_numpy(noise_std * secure_random.sample_normal(gradient.numel()))
            gradient.add_(noise.float().to(gradient.device).view_as(gradient))
            gradient.div_(self._expected_batch_size)
        # Through autograd, so that a strategy's gradient hooks receive the noisy gradient.
        torch.autograd.backward(self._parameters, gradients)
        return torch.zeros((), device=hardware.device)

    def sum_clipped_gradients(
        self, batch_loss: BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> list[torch.Tensor]:
        """Return each parameter's sum of the clipped per-sample gradients, without noise."""
        if self._is_stochastic:
            physical_batches = self._compute_grad_samples_separately(batch_loss, batch, hardware)
        else:
            physical_batches = self._compute_grad_samples_batched(batch_loss, batch, hardware)
        summed_gradients = [torch.zeros_like(parameter) for parameter in self._parameters]
        for grad_samples in physical_batches:
            flat_grad_samples = [
                grad_sample.flatten(1).float().nan_to_num(0, 0, 0) for grad_sample in grad_samples
            ]
            per_parameter_norms = [grad_sample.norm(dim=1) for grad_sample in flat_grad_samples]
            per_sample_norms = torch.stack(per_parameter_norms).norm(dim=0)
            clip_factors = (self._max_grad_norm / (per_sample_norms + 1e-6)).clamp(max=1)
            for total, grad_sample in zip(summed_gradients, flat_grad_samples, strict=True):
                total += (clip_factors @ grad_sample).view_as(total)
        return summed_gradients

    def _compute_grad_samples_batched(
        self, batch_loss: BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> Iterator[list[torch.Tensor]]:
        """Yield each parameter's per-sample gradients, one physical batch at a time."""
        grad_sample_module = GradSampleModule(self._model, loss_reduction="mean", strict=False)
        try:
            for physical_batch in split_into_batches(batch, self._physical_batch_size):
                with warnings.catch_warnings(action="ignore"):  # about hooks and batching rules
                    self._compute_gradients(batch_loss, physical_batch, hardware)
                yield [parameter.grad_sample for parameter in self._parameters]
                grad_sample_module.set_grad_sample_to_none()
        finally:
            grad_sample_module.to_standard_module()

    def _compute_grad_samples_separately(
        self, batch_loss: BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> Iterator[list[torch.Tensor]]:
        """Yield each sample's gradients from a separate forward pass, under a secret seed.

        With a shared random stream, one sample would change the augmentation and dropout masks of
        the later ones, so the sensitivity of the sum would exceed `max_grad_norm`.
        """
        for physical_batch in split_into_batches(batch, 1):
            with hardware.use_seed(secrets.randbits(63)):
                gradients = self._compute_gradients(batch_loss, physical_batch, hardware)
            yield [gradient[None] for gradient in gradients]

    def _compute_gradients(
        self, batch_loss: BatchLoss, batch: np.ndarray, hardware: Hardware
    ) -> tuple[torch.Tensor, ...]:
        with hardware.autocast():
            loss = batch_loss(batch)
        return torch.autograd.grad(loss, self._parameters, materialize_grads=True)


@register_grad_sampler(LoraLinear)
def _compute_lora_grad_sample(
    layer: LoraLinear, activations: list[torch.Tensor], backprops: torch.Tensor
) -> dict[torch.Tensor, torch.Tensor]:
    """Return the per-sample gradients of a LoRA layer's trainable factors."""
    inputs = activations[0].float()
    output_gradients = layer.scale * backprops.float()
    grad_samples: dict[torch.Tensor, torch.Tensor] = {
        layer.up: output_gradients.mT @ (inputs @ layer.down.T)
    }
    if layer.down.requires_grad:
        grad_samples[layer.down] = (output_gradients @ layer.up).mT @ inputs
    return grad_samples
