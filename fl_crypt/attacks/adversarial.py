"""L-infinity attacks: FGSM and PGD from foolbox, and AutoPGD and Square from ART.

ART is the Adversarial Robustness Toolbox. All attacks perturb the stored pixels in [0, 1], so
resizing and normalisation must be part of the model.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_crypt.attacks.model_wrappers import UnfilteredModel
from fl_crypt.system.errors import RunError

_FOOLBOX_DEFAULT_STEP_COUNT = 40
_PIXEL_TOLERANCE = 1e-6


@dataclass(frozen=True)
class AdversarialAttack:
    """One untargeted attack with fixed parameters.

    Attributes:
        name: `fgsm`, `pgd`, `apgd` or `square`.
        epsilon: The L-infinity bound of the perturbation.
        step_count: The number of steps, or for Square, of queries.
        class_count: The number of the model's classes.
        loss: AutoPGD's loss: `cross_entropy` or `difference_logits_ratio`.
    """

    name: str
    epsilon: float
    step_count: int
    class_count: int
    loss: str = "cross_entropy"

    @torch.enable_grad()
    def __call__(self, model: nn.Module, pixels: torch.Tensor, labels: torch.Tensor) -> Any:
        """Return adversarial examples for at most 128 images, which is ART's own batch size."""
        run_attack = self._run_foolbox if self.name in ("fgsm", "pgd") else self._run_art
        return run_attack(model.eval(), pixels, labels)

    def _run_foolbox(self, model: nn.Module, pixels: torch.Tensor, labels: torch.Tensor) -> Any:
        import foolbox

        # foolbox's default step size at its default count. Fewer steps cover the same distance.
        relative_step_size = max(1, _FOOLBOX_DEFAULT_STEP_COUNT / self.step_count) / 30
        attack = (
            foolbox.attacks.PGD(rel_stepsize=relative_step_size, steps=self.step_count)
            if self.name == "pgd"
            else foolbox.attacks.FGSM()
        )
        foolbox_model = foolbox.PyTorchModel(model, bounds=(0, 1), device=pixels.device)
        return attack.run(foolbox_model, pixels, labels, epsilon=self.epsilon)

    def _run_art(self, model: nn.Module, pixels: torch.Tensor, labels: torch.Tensor) -> Any:
        with warnings.catch_warnings(action="ignore"):  # about other deep learning frameworks
            from art.attacks.evasion import AutoProjectedGradientDescent, SquareAttack
            from art.estimators.classification import PyTorchClassifier

        one_hot_labels = np.eye(self.class_count, dtype=np.float32)[labels.cpu().numpy()]
        if self.name != "square":
            model = UnfilteredModel(model, torch.from_numpy(one_hot_labels))
        estimator = PyTorchClassifier(
            model,
            nn.CrossEntropyLoss(),
            input_shape=tuple(pixels.shape[1:]),
            nb_classes=self.class_count,
            clip_values=(0, 1),
            device_type="cpu",  # the model moves each batch to its own device
        )
        options = {
            "eps": self.epsilon,
            "max_iter": self.step_count,
            "batch_size": len(pixels),
            "verbose": False,
        }
        if self.name == "square":
            height, width = pixels.shape[2:]
            # The first squares cover 80% of the image, or less in a tiny or oblong one.
            initial_fraction = min(0.8, (min(height, width) - 1) ** 2 / (height * width))
            attack = SquareAttack(estimator, p_init=initial_fraction, nb_restarts=1, **options)
        else:
            attack = AutoProjectedGradientDescent(
                estimator,
                eps_step=2 * self.epsilon,  # as in Croce and Hein (2020)
                nb_random_init=1,
                loss_type=self.loss,
                **options,
            )
        adversarial = attack.generate(pixels.cpu().numpy(), one_hot_labels)
        return torch.from_numpy(adversarial).to(pixels.device)


def validate_perturbation(adversarial: torch.Tensor, clean: torch.Tensor, epsilon: float) -> None:
    """Raise RunError unless `adversarial` is in [0, 1] and within `epsilon` of `clean`."""
    distance = (adversarial - clean).abs().max().item()
    # Each comparison is false for NaN.
    is_valid = (
        distance <= epsilon + _PIXEL_TOLERANCE
        and adversarial.min() >= -_PIXEL_TOLERANCE
        and adversarial.max() <= 1 + _PIXEL_TOLERANCE
    )
    if not is_valid:
        raise RunError(
            "an adversarial example is outside [0, 1] or the perturbation budget: its L-infinity"
            f" distance is {distance:g}, and epsilon={epsilon:g}"
        )
