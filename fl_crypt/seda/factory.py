"""The factory of SEDA's models, which both a run and a sealed model file use."""

from dataclasses import dataclass

from torch import nn

from fl_crypt.models.classifier import Classifier, build_timm_classifier
from fl_crypt.models.device import Hardware
from fl_crypt.modes import VIT
from fl_crypt.seda.config import ENSEMBLE, STUDENT, EnsembleConfig, StudentConfig
from fl_crypt.seda.ensemble import build_ensemble_classifier
from fl_crypt.seda.heads import EnsembleHeads
from fl_crypt.seda.student import build_student_classifier, create_student


@dataclass(frozen=True)
class SedaModelFactory:
    """Builds the models of the stages after the ViT's. A stage whose config is None is omitted."""

    ensemble: EnsembleConfig | None
    student: StudentConfig | None

    def add_models(
        self,
        models: nn.ModuleDict,
        image_shape: tuple[int, ...],
        class_count: int,
        *,
        pretrained: bool,
    ) -> None:
        """Add the models of the configured stages to `models`.

        Args:
            models: The models by stage. For an ensemble, it must contain the ViT.
            image_shape: The stored images' (height, width, channels).
            class_count: The number of classes.
            pretrained: Whether ResNet heads load their pretrained weights.
        """
        if self.ensemble:
            models[ENSEMBLE] = EnsembleHeads(
                models[VIT], self.ensemble.head, self.ensemble.m, pretrained=pretrained
            )
        if self.student:
            height, width, _ = image_shape
            models[STUDENT] = create_student(self.student, (height, width), class_count)

    def build_classifier(self, stage: str, models: nn.ModuleDict, hardware: Hardware) -> Classifier:
        """Return the classifier of `stage` on `hardware`. It shares its weights with `models`."""
        if stage == ENSEMBLE:
            assert self.ensemble
            return build_ensemble_classifier(models[VIT], models[ENSEMBLE], self.ensemble, hardware)
        if stage == STUDENT:
            return build_student_classifier(models[STUDENT], hardware)
        return build_timm_classifier(models[VIT], hardware)
