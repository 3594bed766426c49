"""`client=seda`: the ViT, then an adversarially trained ensemble, then a distilled student."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import nn

from clients.plain import PlainClient
from fl_crypt.cipher.key import Key
from fl_crypt.cipher.vit import STANDARD_VIT_TYPES
from fl_crypt.config.schema import Config
from fl_crypt.models import stacked
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.modes import VIT, LocalRound, Stage
from fl_crypt.protocol.messages import Task
from fl_crypt.seda import training
from fl_crypt.seda.config import ENSEMBLE, STUDENT, AdversarialConfig, EnsembleConfig, StudentConfig
from fl_crypt.seda.data import SedaData
from fl_crypt.seda.factory import SedaModelFactory
from fl_crypt.seda.heads import EnsembleHeads
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError
from fl_crypt.training.plan import TrainingPlan, train_client

# Nine float32 copies: the weights, the gradients and Adam's two moments on a client, and the
# messages and the aggregate on the server.
_TRAINING_BYTES_PER_PARAMETER = 4 * 9


class SedaClient(PlainClient):
    """Fine-tunes the ViT, then trains SEDA's ensemble heads and its student, one stage each.

    Args:
        config: The run's config.
        fine_tune: Whether the ViT is trained. If false, its stage has no rounds.
        adversarial: The adversarial training of the ensemble and the student.
        ensemble: The ensemble stage, or None to omit it.
        student: The student stage, or None to omit it.
        cache_gb: The disk space, in GB over all clients, for caching the frozen ViT's tokens.
    """

    supports_cohorts = True

    def __init__(
        self,
        config: Config,
        fine_tune: bool,
        adversarial: AdversarialConfig,
        ensemble: EnsembleConfig | None,
        student: StudentConfig | None,
        cache_gb: NonNegativeFloat,
    ) -> None:
        super().__init__(config)
        self._fine_tune = fine_tune
        self._adversarial_config = adversarial
        self._ensemble_config = ensemble
        self._student_config = student
        self._stage_configs = {ENSEMBLE: ensemble, STUDENT: student}
        self._model_factory = SedaModelFactory(ensemble, student)
        self._max_cache_bytes = cache_gb * 1e9
        if student and student.teacher == ENSEMBLE and not ensemble:
            raise InputError(
                "client.student.teacher=ensemble needs client.ensemble, which is null; configure"
                " the ensemble, or choose another teacher"
            )
        if ensemble and ensemble.vote == "random" and ensemble.subset > ensemble.m:
            raise InputError(
                f"client.ensemble.subset={ensemble.subset} must be at most the number of heads,"
                f" client.ensemble.m={ensemble.m}"
            )

    def stages(self) -> list[Stage]:
        stages = super().stages() if self._fine_tune else [Stage(VIT, rounds=0, epochs=0)]
        for name, stage_config in self._stage_configs.items():
            if stage_config:
                stages.append(Stage(name, stage_config.rounds, stage_config.epochs))
        return stages

    def build(self, task: Task, *, load_weights: bool) -> nn.ModuleDict:
        models = super().build(task, load_weights=load_weights)
        if self._ensemble_config:
            _validate_ensemble(models[VIT], self._ensemble_config)
        pretrained = load_weights and self.config.model.pretrained
        self._model_factory.add_models(
            models, task.image_shape, len(task.classes), pretrained=pretrained
        )
        return models

    def describe(self, stage: str, model: nn.Module, task: Task) -> dict[str, Any]:
        stage_config = self._stage_configs.get(stage)
        return asdict(stage_config) if stage_config else super().describe(stage, model, task)

    def classifier(self, stage: str, models: nn.ModuleDict, hardware: Hardware) -> Classifier:
        return self._model_factory.build_classifier(stage, models, hardware)

    def keyed_tensors(self, stage: str, model: Any, key: Key) -> dict[str, torch.Tensor]:
        if stage == VIT:
            return super().keyed_tensors(stage, model, key)
        return model.keyed_tensors(key)

    def train(self, turn: LocalRound) -> float:
        if turn.stage == VIT:
            return super().train(turn)
        loss = train_client(self.plan_training([turn], turn.models), turn.model)
        if self._get_vote(turn.stage) == "weighted":
            self._create_data(turn).measure_member_accuracy()
        return loss

    def plan_training(
        self, local_rounds: Sequence[LocalRound], models: nn.ModuleDict
    ) -> TrainingPlan:
        first_round = local_rounds[0]
        if first_round.stage == VIT:
            return super().plan_training(local_rounds, models)
        data = [self._create_data(local_round) for local_round in local_rounds]
        adversarial = self._adversarial_config
        if first_round.stage == ENSEMBLE:
            assert self._ensemble_config
            return training.plan_heads(data, models[ENSEMBLE], self._ensemble_config, adversarial)
        assert self._student_config
        student = self.classifier(STUDENT, models, first_round.hardware)
        return training.plan_student(data, student, self._student_config, adversarial)

    def describe_stacking_conflict(self, stage: str, model: nn.Module) -> str | None:
        if stage == VIT:
            return super().describe_stacking_conflict(stage, model)
        if self._get_vote(stage) == "weighted":
            return "for the weighted vote, each client validates its own heads"
        return stacked.describe_stacking_conflict(model)

    def get_batch_size(self, stage: str) -> int:
        stage_config = self._stage_configs.get(stage)
        return stage_config.batch_size if stage_config else super().get_batch_size(stage)

    def predicts_images_independently(self, stage: str) -> bool:
        return self._get_vote(stage) != "random"

    def _get_vote(self, stage: str) -> str | None:
        return self._ensemble_config.vote if stage == ENSEMBLE and self._ensemble_config else None

    def _create_data(self, local_round: LocalRound) -> SedaData:
        return SedaData(
            self, local_round, self.config, self._adversarial_config, self._max_cache_bytes
        )


def _validate_ensemble(vit: Any, ensemble: EnsembleConfig) -> None:
    """Raise InputError unless `vit` can host the heads, and this machine can train them."""
    if type(vit) not in STANDARD_VIT_TYPES:
        raise InputError(
            f"client.ensemble needs a standard ViT, not a {type(vit).__name__}; change model.name,"
            " or set client.ensemble=null"
        )
    if ensemble.m > len(vit.blocks):
        raise InputError(
            f"client.ensemble.m={ensemble.m} is too large: the ViT has {len(vit.blocks)} blocks"
        )
    with torch.device("meta"):
        heads = EnsembleHeads(vit, ensemble.head, ensemble.m, pretrained=False)
    parameter_count = sum(parameter.numel() for parameter in heads.parameters())
    required_bytes = parameter_count * _TRAINING_BYTES_PER_PARAMETER
    total_bytes = environment.get_total_memory()
    if required_bytes > total_bytes:
        raise InputError(
            f"client.ensemble.m={ensemble.m} heads of type {ensemble.head} have"
            f" {parameter_count / 1e6:.1f} M parameters and need about"
            f" {required_bytes / 1e9:.0f} GB to train, but this machine has"
            f" {total_bytes / 1e9:.0f} GB; use fewer heads, or another client.ensemble.head"
        )
