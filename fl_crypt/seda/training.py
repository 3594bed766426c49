"""The losses and the optimiser of SEDA's stages. `SedaData` defines their batches."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from fl_crypt.models.classifier import Classifier
from fl_crypt.modes import LocalRound
from fl_crypt.seda.adversarial import generate_adversarial_examples
from fl_crypt.seda.config import (
    AdversarialConfig,
    EnsembleConfig,
    StageConfig,
    StudentConfig,
)
from fl_crypt.seda.data import SedaData
from fl_crypt.training.loops import build_round_schedule
from fl_crypt.training.plan import ClientBatches, TrainingPlan


def plan_heads(
    data: Sequence[SedaData],
    heads: nn.Module,
    config: EnsembleConfig,
    adversarial: AdversarialConfig,
) -> TrainingPlan:
    """Return the training of each of the ensemble's `heads`, on clean and adversarial images."""

    def compute_losses(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = heads(tokens.flatten(0, 1).unbind(1))
        logits = logits.unflatten(1, tokens.shape[:2])  # (head, image, view, class)
        targets = labels[None, :, None].expand(logits.shape[:3])
        losses = F.cross_entropy(logits.movedim(3, 1), targets, reduction="none")
        return _combine_view_losses(losses.mean(0), adversarial)

    clients = [client.build_head_batches(config) for client in data]
    return _build_plan(clients, compute_losses, config, data[0].local_round)


def plan_student(
    data: Sequence[SedaData],
    student: Classifier,
    config: StudentConfig,
    adversarial: AdversarialConfig,
) -> TrainingPlan:
    """Return the training of `student` on its teacher's soft labels."""

    def attack_student(
        clean: torch.Tensor, labels: torch.Tensor, start_noise: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return views of `clean` for the current student. A view of weight 0 is omitted."""
        student.eval()
        attacked = generate_adversarial_examples(
            student, clean, labels, adversarial.epsilon, config.self_attack_steps, start_noise
        )
        student.train()
        return torch.stack([clean, attacked] if adversarial.clean_weight else [attacked], dim=1)

    def compute_losses(
        views: torch.Tensor, soft_labels: torch.Tensor, *attack_inputs: torch.Tensor
    ) -> torch.Tensor:
        if attack_inputs:
            views = attack_student(views[:, 0], *attack_inputs)
        logits = student(views.flatten(0, 1)).float().unflatten(0, views.shape[:2])
        losses = compute_distillation_loss(logits, soft_labels, config.temperature)
        return _combine_view_losses(losses, adversarial)

    clients = [client.build_student_batches(config) for client in data]
    return _build_plan(clients, compute_losses, config, data[0].local_round)


def compute_distillation_loss(
    student_logits: torch.Tensor, teacher_logits: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Return KL(teacher || student) over the last dimension, for each example.

    Args:
        student_logits: The student's raw logits.
        teacher_logits: The teacher's logits, already divided by `temperature`.
        temperature: The softmax temperature. The loss is multiplied by its square, so that the
            scale of the gradients does not depend on it.
    """
    teacher_log_probabilities = teacher_logits.log_softmax(dim=-1)
    student_log_probabilities = (student_logits / temperature).log_softmax(dim=-1)
    log_ratios = teacher_log_probabilities - student_log_probabilities
    return (teacher_log_probabilities.exp() * log_ratios).sum(dim=-1) * temperature**2


def _combine_view_losses(losses: torch.Tensor, adversarial: AdversarialConfig) -> torch.Tensor:
    """Reduce (image, view) losses to the weighted sum of the clean and the adversarial view."""
    return adversarial.clean_weight * losses[:, 0] + (1 - adversarial.clean_weight) * losses[:, -1]


def _build_plan(
    clients: list[ClientBatches],
    compute_losses: Callable[..., torch.Tensor],
    config: StageConfig,
    local_round: LocalRound,
) -> TrainingPlan:
    return TrainingPlan(
        clients=clients,
        compute_losses=compute_losses,
        create_optimizer=partial(torch.optim.Adam, fused=True),
        parameter_options=[{"lr": config.lr} for _ in local_round.model.parameters()],
        batch_size=config.batch_size,
        epochs=config.epochs,
        hardware=local_round.hardware,
        schedule=build_round_schedule(config.schedule, local_round.number, config.rounds),
        is_random=True,
        uses_cuda_graphs=False,
    )
