"""Robust accuracy: which images each model classifies correctly under each attack and threat."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from fl_crypt.attacks.adversarial import AdversarialAttack, validate_perturbation
from fl_crypt.attacks.model_wrappers import (
    AllMisclassified,
    EarlyStoppingModel,
    ForwardCachingModel,
    MemoizedModel,
    TargetModel,
)
from fl_crypt.attacks.table import (
    GRADIENT,
    TRANSFER,
    UNBOUNDED,
    WHITE_BOX,
    WORST,
    AttackCounts,
    AttackKey,
    Budget,
)
from fl_crypt.data.dataset import Split
from fl_crypt.metrics.confidence_intervals import GroupSums
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.modes import VIT
from fl_crypt.system import progress
from fl_crypt.system.seeding import derive_seed, seed_global_generators
from fl_crypt.training import batching

_BATCH_SIZE = 32  # at most 128, which is ART's own batch size
_SQUARE_BATCH_SIZE = 64  # Square stores no activations for gradients
_UNBOUNDED_STEP_COUNT = 100

# Pairs of an attack and a boolean mask of the batch's robustly classified images.
_RobustMasks = Iterator[tuple[AttackKey, torch.Tensor]]


def measure_robustness(
    classifiers: Mapping[str, Classifier],
    split: Split,
    class_count: int,
    budget: Budget,
    hardware: Hardware,
    seed: int,
) -> AttackCounts:
    """Count the images that each model classifies correctly under each attack.

    Args:
        classifiers: The frozen models in evaluation mode, by name. Transfer attacks need `vit`.
        split: The images to attack. All are used, whatever `budget.examples` is.
        class_count: The number of classes.
        budget: The models, attacks, threats and epsilons.
        hardware: The device on which the models are.
        seed: The seed from which each batch's seed is derived.

    Raises:
        InputError: If `budget.models` names a model that is not in `classifiers`.
    """
    targets = {name: TargetModel(model, hardware.device) for name, model in classifiers.items()}
    model_names = budget.select_models(list(targets))

    @contextmanager
    def open_batch(indices: np.ndarray) -> Iterator[_BatchAttacker]:
        pixels = batching.load_pixels(split, indices, hardware.device)
        labels = batching.load_labels(split, indices, hardware.device)
        batch_seed = derive_seed(seed, "attacks", int(indices[0]))
        with (
            hardware.use_full_precision(),  # rounded gradients would weaken the attacks
            hardware.use_seed(batch_seed),
            seed_global_generators(batch_seed),
        ):
            yield _BatchAttacker(targets, pixels, labels, class_count, budget)
        progress.get_reporter().advance(len(indices))

    robust_masks: dict[AttackKey, np.ndarray] = defaultdict(lambda: np.zeros(len(split), bool))
    for indices in batching.split_into_batches(np.arange(len(split)), _BATCH_SIZE):
        with open_batch(indices) as attacker:
            for key, batch_mask in attacker.run_gradient_attacks(model_names):
                robust_masks[key][indices] = batch_mask.cpu().numpy()

    # Square runs last and only on the images that are still robust, which keeps its batches full.
    if "square" in budget.attacks:
        for key in [key for key in robust_masks if key.attack == WORST]:
            robust_mask = robust_masks[key]
            robust_masks[key._replace(attack="square")] = robust_mask  # both keys share one array
            robust_indices = np.flatnonzero(robust_mask)
            progress.get_reporter().start_task(f"Square on the {key.model}", len(robust_indices))
            for indices in batching.split_into_batches(robust_indices, _SQUARE_BATCH_SIZE):
                with open_batch(indices) as attacker:
                    robust_mask[indices] = attacker.run_square(key.model, key.epsilon).cpu().numpy()

    correct = [(key, int(mask.sum())) for key, mask in robust_masks.items()]
    group_sums = None
    if split.groups is not None:
        group_sums = [GroupSums.from_outcomes(mask, split.groups) for mask in robust_masks.values()]
    return AttackCounts(examples=len(split), correct=correct, group_sums=group_sums)


@dataclass(frozen=True)
class _BatchAttacker:
    """Runs the attacks of `budget` on one batch."""

    targets: Mapping[str, TargetModel]
    pixels: torch.Tensor
    labels: torch.Tensor
    class_count: int
    budget: Budget

    def run_gradient_attacks(self, model_names: Sequence[str]) -> _RobustMasks:
        """Run all attacks but Square. An image that is misclassified when clean is never robust."""
        clean_masks = {
            name: self._verify_and_classify(self.targets[name], self.pixels, epsilon=0)
            for name in model_names
        }
        unbounded_attack = AdversarialAttack("pgd", 1.0, _UNBOUNDED_STEP_COUNT, self.class_count)
        for name in model_names:
            for threat in self.budget.threats:
                yield AttackKey(name, "none", 0.0, threat), clean_masks[name]
            mask = self._run_white_box(self.targets[name], unbounded_attack, clean_masks[name])
            yield AttackKey(name, UNBOUNDED, 1.0, WHITE_BOX), mask

        for epsilon in self.budget.epsilons:
            attacks = [
                self._build_attack(attack_name, epsilon)
                for attack_name in self.budget.attacks
                if attack_name != "square"
            ]
            transfer_examples = {attack: self._generate_on_vit(attack) for attack in attacks}
            for name in model_names:
                yield from self._attack_model(name, clean_masks[name], epsilon, transfer_examples)

    def run_square(self, model_name: str, epsilon: float) -> torch.Tensor:
        """Return the mask of the images that are robust to the Square attack."""
        target = self.targets[model_name]
        attack = self._build_attack("square", epsilon)
        adversarial = attack(MemoizedModel(target, len(self.pixels)), self.pixels, self.labels)
        return self._verify_and_classify(target, adversarial, epsilon)

    def _build_attack(self, attack_name: str, epsilon: float) -> AdversarialAttack:
        step_count = self.budget.get_step_count(attack_name)
        return AdversarialAttack(attack_name, epsilon, step_count, self.class_count)

    def _generate_on_vit(self, attack: AdversarialAttack) -> torch.Tensor | None:
        """Return the transfer examples for all models, or None without the transfer threat.

        The attack is not stopped early, because its last iterate transfers better.
        """
        if TRANSFER not in self.budget.threats:
            return None
        vit = ForwardCachingModel(self.targets[VIT])
        adversarial: torch.Tensor = attack(vit, self.pixels, self.labels)
        return adversarial

    def _attack_model(
        self,
        model_name: str,
        clean_mask: torch.Tensor,
        epsilon: float,
        transfer_examples: dict[AdversarialAttack, torch.Tensor | None],
    ) -> _RobustMasks:
        """Yield one model's masks at one `epsilon`: for each attack, then their intersections."""
        target = self.targets[model_name]
        gradient_mask = clean_mask
        worst_mask = clean_mask
        for attack, adversarial in transfer_examples.items():
            transfer_mask = clean_mask
            if adversarial is not None:
                transfer_mask = clean_mask & self._verify_and_classify(target, adversarial, epsilon)
                yield AttackKey(model_name, attack.name, epsilon, TRANSFER), transfer_mask
            if model_name != VIT or adversarial is None:
                white_box_mask = self._run_white_box(target, attack, clean_mask)
            elif attack.name == "apgd":  # its second loss has not been tried
                white_box_mask = self._run_white_box(target, attack, transfer_mask)
            else:  # on the ViT, the transfer attack is the white-box attack
                white_box_mask = transfer_mask
            yield AttackKey(model_name, attack.name, epsilon, WHITE_BOX), white_box_mask
            gradient_mask = gradient_mask & white_box_mask
            worst_mask = worst_mask & white_box_mask & transfer_mask
        if transfer_examples:
            yield AttackKey(model_name, GRADIENT, epsilon, WHITE_BOX), gradient_mask
        yield AttackKey(model_name, WORST, epsilon, WHITE_BOX), worst_mask

    def _run_white_box(
        self, target: TargetModel, attack: AdversarialAttack, robust_mask: torch.Tensor
    ) -> torch.Tensor:
        """Run each variant of `attack` on the images that are still robust, and return the mask."""
        variants = [(objective, attack) for objective in target.objectives]
        if attack.name == "apgd" and self.class_count > 2:  # the DLR loss needs three classes
            variants.append(("mean", replace(attack, loss="difference_logits_ratio")))
        for objective, variant in variants:
            if not robust_mask.any():
                break
            pixels = self.pixels[robust_mask]
            labels = self.labels[robust_mask]
            model = EarlyStoppingModel(target, objective, pixels, labels, self.class_count)
            try:
                attack_output = variant(ForwardCachingModel(model), pixels, labels)
            except AllMisclassified:
                attack_output = model.last_queries
            adversarial = model.select_adversarial_examples(attack_output)
            is_correct = self._verify_and_classify(target, adversarial, attack.epsilon, robust_mask)
            robust_mask = robust_mask.masked_scatter(robust_mask, is_correct)
        return robust_mask

    @torch.no_grad()
    def _verify_and_classify(
        self,
        target: TargetModel,
        adversarial: torch.Tensor,
        epsilon: float,
        selection: torch.Tensor | slice = slice(None),
    ) -> torch.Tensor:
        """Return which `adversarial` examples of the images in `selection` are still correct.

        The libraries' own reports are not trusted: this validates the perturbation bound and
        evaluates the unwrapped model.
        """
        validate_perturbation(adversarial, self.pixels[selection], epsilon)
        return target(adversarial).argmax(dim=1) == self.labels[selection]
