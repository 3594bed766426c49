"""`client=blind`: the ViT, then a polynomial student for homomorphic (CKKS) inference."""

from typing import Any

import torch
from torch import nn

from clients.plain import PlainClient
from fl_crypt.cipher.key import Key
from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Split
from fl_crypt.homomorphic import validation
from fl_crypt.homomorphic.distillation import (
    build_homomorphic_classifier,
    distill_homomorphic_student,
)
from fl_crypt.homomorphic.student import (
    HOMOMORPHIC_STAGE,
    HomomorphicStudent,
    HomomorphicStudentConfig,
)
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.modes import VIT, LocalRound, Question, Stage
from fl_crypt.protocol.messages import Task

_MAX_EVALUATED_LOGIT = 100.0


class BlindClient(PlainClient):
    """Fine-tunes the ViT, then distils it into a student that can be evaluated under CKKS.

    Args:
        config: The run's config.
        fine_tune: Whether the ViT is trained. If false, its stage has no rounds.
        student: The student's architecture and training.
    """

    supports_cohorts = True

    def __init__(self, config: Config, fine_tune: bool, student: HomomorphicStudentConfig) -> None:
        super().__init__(config)
        self._fine_tune = fine_tune
        self._student_config = student

    def stages(self) -> list[Stage]:
        vit_stages = super().stages() if self._fine_tune else [Stage(VIT, rounds=0, epochs=0)]
        student_config = self._student_config
        return [*vit_stages, Stage(HOMOMORPHIC_STAGE, student_config.rounds, student_config.epochs)]

    def build(self, task: Task, *, load_weights: bool) -> nn.ModuleDict:
        models = super().build(task, load_weights=load_weights)
        widths = self._student_config.widths
        models[HOMOMORPHIC_STAGE] = HomomorphicStudent(widths, len(task.classes))
        return models

    def describe(self, stage: str, model: nn.Module, task: Task) -> dict[str, Any]:
        if stage == HOMOMORPHIC_STAGE:
            return {"widths": self._student_config.widths}
        return super().describe(stage, model, task)

    def classifier(self, stage: str, models: Any, hardware: Hardware) -> Classifier:
        if stage == HOMOMORPHIC_STAGE:
            return build_homomorphic_classifier(models[HOMOMORPHIC_STAGE], hardware)
        return super().classifier(stage, models, hardware)

    def keyed_tensors(self, stage: str, model: nn.Module, key: Key) -> dict[str, torch.Tensor]:
        return {} if stage == HOMOMORPHIC_STAGE else super().keyed_tensors(stage, model, key)

    def predict(
        self, stage: str, models: nn.ModuleDict, split: Split, hardware: Hardware
    ) -> torch.Tensor:
        logits = super().predict(stage, models, split, hardware)
        if stage != HOMOMORPHIC_STAGE:
            return logits
        # One image on which the polynomial diverges must not make the round's loss infinite.
        logits = logits.nan_to_num()
        scale = (logits.abs().amax(1, keepdim=True) / _MAX_EVALUATED_LOGIT).clamp(min=1)
        return logits / scale

    def describe_stacking_conflict(self, stage: str, model: nn.Module) -> str | None:
        if stage == HOMOMORPHIC_STAGE:
            return "its optimiser orthogonalises each client's matrices"
        return super().describe_stacking_conflict(stage, model)

    def train(self, turn: LocalRound) -> float:
        if turn.stage != HOMOMORPHIC_STAGE:
            return super().train(turn)
        return distill_homomorphic_student(self, turn, self._student_config, self.config.data.name)

    def answer(self, question: Question) -> dict[str, Any]:
        if question.name != validation.ENCRYPTED_SAMPLE_QUERY:
            return super().answer(question)
        hardware = question.hardware
        student = self.classifier(HOMOMORPHIC_STAGE, question.models, hardware)
        vit = self.classifier(VIT, question.models, hardware)
        sample = question.data.test.select(slice(question.arguments["examples"]))
        return validation.evaluate_encrypted_sample(student, vit, sample, hardware).model_dump()
