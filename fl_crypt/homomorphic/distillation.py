"""A client's local training of the homomorphic student, by distillation from the frozen ViT."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fl_crypt.homomorphic.student import (
    HOMOMORPHIC_STAGE,
    IMAGE_SIZE,
    STEM_STRIDE,
    HomomorphicStudent,
    HomomorphicStudentConfig,
)
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.models.preprocessing import Preprocessor
from fl_crypt.modes import VIT, ClientMode, LocalRound
from fl_crypt.seda.training import compute_distillation_loss
from fl_crypt.training import batching, loops
from fl_crypt.training.augmentation import shift_and_flip, should_mirror
from fl_crypt.training.feature_cache import CachedOutputs, DiskCache, compute_cache_key

_DISK_CACHE = DiskCache("blind", max_entry_bytes=2e9, max_total_bytes=8e9)
_LABEL_SMOOTHING = 0.1  # keeps the logits small, and with them the squared activations

_MAX_GRADIENT_NORM = 1.0
_ADAM_LR_FACTOR = 1 / 3
_MUON_MOMENTUM = 0.8  # the optimiser is reset every round, so a long average would never warm up
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Muon's quintic polynomial
_NEWTON_SCHULZ_STEPS = 3


class MuonWithAdam(torch.optim.Optimizer):
    """Muon for convolution kernels and Adam for all other parameters, after gradient clipping.

    `torch.optim.Muon` accepts only matrices and always multiplies in bf16, which is ten times
    slower than fp32 on a CPU that emulates it.

    Args:
        model: The model whose parameters are optimised.
        lr: Muon's learning rate. Adam uses a third of it.
        weight_decay: The decoupled weight decay of the kernels.
        hardware: Selects the dtype of the orthogonalisation.
    """

    def __init__(
        self, model: nn.Module, lr: float, weight_decay: float, hardware: Hardware
    ) -> None:
        parameters = list(model.parameters())
        super().__init__(parameters, {"lr": lr})
        self._kernels = [parameter for parameter in parameters if parameter.ndim == 4]
        other_parameters = [parameter for parameter in parameters if parameter.ndim != 4]
        self._adam = torch.optim.Adam(other_parameters, fused=True)
        self._momentum_buffers = [torch.zeros_like(kernel) for kernel in self._kernels]
        self._weight_decay = weight_decay
        self._dtype = torch.bfloat16 if hardware.bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take one step at the learning rate in `param_groups`."""
        (parameter_group,) = self.param_groups
        lr = parameter_group["lr"]
        nn.utils.clip_grad_norm_(parameter_group["params"], _MAX_GRADIENT_NORM)

        self._adam.param_groups[0]["lr"] = lr * _ADAM_LR_FACTOR
        self._adam.step()

        for kernel, momentum in zip(self._kernels, self._momentum_buffers, strict=True):
            assert kernel.grad is not None
            momentum.lerp_(kernel.grad, 1 - _MUON_MOMENTUM)
            nesterov_update = kernel.grad.lerp(momentum, _MUON_MOMENTUM).flatten(1).to(self._dtype)
            kernel.mul_(1 - lr * self._weight_decay)
            kernel.sub_(orthogonalize_matrix(nesterov_update).reshape(kernel.shape), alpha=lr)


def orthogonalize_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Move the singular values of `matrix` towards 1 by Newton-Schulz iteration.

    The singular vectors are unchanged.
    """
    row_count, column_count = matrix.shape
    if row_count > column_count:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        gram_polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, gram_polynomial, matrix, beta=linear)
    return matrix


def build_homomorphic_classifier(student: HomomorphicStudent, hardware: Hardware) -> Classifier:
    """Return `student` with its resizing and normalisation, on the device of `hardware`."""
    preprocessor = Preprocessor((IMAGE_SIZE, IMAGE_SIZE), mean=[0.5] * 3, std=[0.25] * 3)
    return Classifier(preprocessor, student, (STEM_STRIDE, STEM_STRIDE)).to(hardware.device)


def distill_homomorphic_student(
    mode: ClientMode, local_round: LocalRound, config: HomomorphicStudentConfig, dataset_name: str
) -> float:
    """Train the student for one round, on the labels and on the ViT's logits.

    Args:
        mode: Builds the classifiers of the student and the ViT.
        local_round: The client's data, models and seed. The student is updated in place.
        config: The distillation hyperparameters.
        dataset_name: `data.name`, which decides the default of `config.mirror`.

    Returns:
        The mean training loss.
    """
    data = local_round.data
    hardware = local_round.hardware
    device = hardware.device
    student = mode.classifier(HOMOMORPHIC_STAGE, local_round.models, hardware)
    mirror = should_mirror(config.mirror, dataset_name)

    @cache
    def get_teacher() -> Classifier:
        """Build the teacher only on a cache miss."""
        return mode.classifier(VIT, local_round.models, hardware)

    data_key = compute_cache_key(data)
    teacher_key = compute_cache_key(data.select(slice(0)), local_round.models[VIT])
    load_student_inputs = _cache_outputs(local_round, data_key, "resized", student.preprocess)
    load_teacher_logits = _cache_outputs(
        local_round, data_key, teacher_key, lambda pixels: get_teacher()(pixels)
    )

    def compute_batch_loss(virtual_indices: np.ndarray) -> torch.Tensor:
        indices = virtual_indices % len(data)
        inputs = load_student_inputs(indices, device)
        if config.augment:
            inputs = shift_and_flip(inputs, mirror=mirror)
        logits = student.network(inputs).float()
        soft_targets = load_teacher_logits(indices, device) / config.temperature
        teacher_loss = compute_distillation_loss(logits, soft_targets, config.temperature).mean()
        labels = batching.load_labels(data, indices, device)
        label_loss = F.cross_entropy(logits, labels, label_smoothing=_LABEL_SMOOTHING)
        return torch.lerp(label_loss, teacher_loss, config.teacher_weight)

    def get_lr_factor(round_fraction: float) -> float:
        """Return a warm-up, constant, linear-decay schedule that spans the whole stage."""
        stage_fraction = (local_round.number - 1 + round_fraction) / config.rounds
        return min(0.1 + 50 * stage_fraction, 1.0, 1.5 * (1 - stage_fraction))

    # A partial batch would distort BatchNorm's statistics, so images are repeated to fill it.
    step_count = max(math.ceil(config.epochs * len(data) / config.batch_size), config.min_steps)
    return loops.train(
        compute_batch_loss,
        MuonWithAdam(student.network, config.lr, config.weight_decay, hardware),
        step_count * config.batch_size,
        batch_size=config.batch_size,
        epochs=1,
        seed=local_round.seed,
        hardware=hardware,
        decay=get_lr_factor,
    )


def _cache_outputs(
    local_round: LocalRound,
    data_key: object,
    function_key: object,
    function: Callable[[torch.Tensor], torch.Tensor],
) -> CachedOutputs:
    """Return the fp16 outputs of a frozen `function` on the client's images, cached by the keys."""
    data = local_round.data
    hardware = local_round.hardware

    def compute_outputs(indices: np.ndarray) -> torch.Tensor:
        with torch.no_grad(), hardware.autocast():
            return function(batching.load_pixels(data, indices, hardware.device)).half()

    cache_key = [function_key, data_key, repr(hardware)]
    return CachedOutputs(
        _DISK_CACHE, cache_key, compute_outputs, len(data), hardware.eval_batch_size
    )
