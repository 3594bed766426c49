"""A client's batches in SEDA's stages. The ViT is frozen, and soft labels stay on the client.

A batch holds one or two views of each image: the clean image, then its adversarial example.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Split
from fl_crypt.models.classifier import Classifier
from fl_crypt.modes import VIT, ClientMode, LocalRound
from fl_crypt.seda.adversarial import generate_adversarial_examples
from fl_crypt.seda.config import (
    ENSEMBLE,
    AdversarialConfig,
    EnsembleConfig,
    StudentConfig,
)
from fl_crypt.seda.ensemble import compute_log_mean_probability
from fl_crypt.system.seeding import derive_seed
from fl_crypt.training import batching, loops
from fl_crypt.training.augmentation import shift_and_flip, should_mirror
from fl_crypt.training.feature_cache import (
    CachedOutputs,
    ComputeBatch,
    DiskCache,
    compute_cache_key,
)
from fl_crypt.training.plan import BatchLoader, ClientBatches

_VALIDATION_FRACTION = 0.1  # of a client's training images, for the weighted vote


class SedaData:
    """One client's inputs for training the ensemble's heads or the student, in one local round.

    The outputs of frozen models (perturbations, tokens and soft labels) are cached on disk.

    Args:
        mode: The client mode, which builds each stage's classifier.
        local_round: The stage, data, models, hardware and seed of this round.
        config: The run's config.
        adversarial: The settings of adversarial training.
        cache_bytes: The size limit of one cached output, summed over all clients.
    """

    def __init__(
        self,
        mode: ClientMode,
        local_round: LocalRound,
        config: Config,
        adversarial: AdversarialConfig,
        cache_bytes: float,
    ) -> None:
        self._mode = mode
        self.local_round = local_round
        self._config = config
        self._adversarial = adversarial
        self._data = local_round.data
        self._hardware = local_round.hardware
        self._device = local_round.hardware.device
        # The total allows for a run's perturbations and soft labels in addition to its tokens.
        self._cache = DiskCache("seda", cache_bytes / config.federation.clients, 1.5 * cache_bytes)

    def build_head_batches(self, config: EnsembleConfig) -> ClientBatches:
        """Return batches of the ViT's tokens, and of labels."""
        classifier: Any = self._build_classifier(ENSEMBLE)
        ensemble = classifier.network

        def compute_tokens(batch: np.ndarray) -> torch.Tensor:
            """Return tokens of shape (image, view, block, patch, width)."""
            images = classifier.preprocess(self._load_views(batch).flatten(0, 1))
            tokens = torch.stack(ensemble.vit.compute_patch_tokens(images, config.m), dim=1)
            return tokens.unflatten(0, (len(batch), -1))

        load_tokens = self._cache_outputs(["tokens", config.m], compute_tokens)

        def load_batch(batch: np.ndarray) -> list[torch.Tensor]:
            labels = batching.load_labels(self._data, batch, self._device)
            return [load_tokens(batch, self._device), labels]

        is_validated = config.vote == "weighted"
        example_count = self._count_unvalidated_examples() if is_validated else len(self._data)
        return self._build_batches(example_count, load_batch)

    def build_student_batches(self, config: StudentConfig) -> ClientBatches:
        """Return batches of views and of the teacher's soft labels.

        If the student is attacked, the only view is the clean one, and a batch also has the labels
        and, for PGD, the noise of its random start.
        """
        # The teacher's label for the clean image then applies to both views.
        attacks_student = self._adversarial.enabled and config.self_attack_steps > 0
        load_soft_labels = self._cache_soft_labels(config, clean_only=attacks_student)
        mirror = should_mirror(config.mirror, self._config.data.name)

        def load_batch(batch: np.ndarray) -> list[torch.Tensor]:
            views = self._load_views(batch, clean_only=attacks_student)
            if config.augment:
                views = shift_and_flip(views, mirror=mirror)
            tensors = [views, load_soft_labels(batch, self._device)]
            if attacks_student:
                tensors.append(batching.load_labels(self._data, batch, self._device))
                if config.self_attack_steps > 1:
                    tensors.append(torch.rand_like(views[:, 0]))
            return tensors

        return self._build_batches(len(self._data), load_batch)

    def measure_member_accuracy(self) -> None:
        """Store each member's accuracy on the validation images in the ensemble's heads."""
        classifier: Any = self._build_classifier(ENSEMBLE).eval()
        validation_split = self._data.select(slice(self._count_unvalidated_examples(), None))
        correct_counts = self._count_correct_by_member(classifier, validation_split)
        # The server weights this by the shard's size, so each validation image counts once.
        accuracy = correct_counts / (len(self._data) * _VALIDATION_FRACTION)
        classifier.network.heads.accuracy.copy_(accuracy)

    def _count_unvalidated_examples(self) -> int:
        return len(self._data) - int(len(self._data) * _VALIDATION_FRACTION)

    def _build_batches(self, example_count: int, load_batch: BatchLoader) -> ClientBatches:
        def load_padded_batch(batch: np.ndarray) -> Sequence[torch.Tensor]:
            # BatchNorm cannot train on a single example.
            return load_batch(batch.repeat(2) if len(batch) == 1 else batch)

        return ClientBatches(example_count, self.local_round.seed, load_padded_batch)

    def _build_classifier(self, stage: str) -> Classifier:
        return self._mode.classifier(stage, self.local_round.models, self._hardware)

    def _count_correct_by_member(self, classifier: Any, split: Split) -> torch.Tensor:
        if not len(split):
            return torch.zeros(())

        def compute_logits(pixels: torch.Tensor) -> torch.Tensor:
            images = classifier.preprocess(pixels)
            member_logits: torch.Tensor = classifier.network.compute_member_logits(images)
            return member_logits.transpose(0, 1)

        logits = loops.predict_logits(compute_logits, split, self._hardware)
        return (logits.argmax(dim=-1) == torch.from_numpy(split.labels)[:, None]).sum(0)

    def _load_views(self, batch: np.ndarray, *, clean_only: bool = False) -> torch.Tensor:
        """Return pixels of shape (image, view, channel, height, width)."""
        clean = batching.load_pixels(self._data, batch, self._device)
        if clean_only or not self._adversarial.enabled:
            return clean[:, None]
        adversarial = (clean + self._perturbations(batch, self._device)).clamp(0, 1)
        return torch.stack([clean, adversarial], dim=1)

    @cached_property
    def _perturbations(self) -> CachedOutputs:
        """Each image's adversarial perturbation against the ViT."""
        vit = self._build_classifier(VIT)

        def compute_perturbations(batch: np.ndarray) -> torch.Tensor:
            clean = batching.load_pixels(self._data, batch, self._device)
            labels = batching.load_labels(self._data, batch, self._device)
            with self._hardware.use_seed(derive_seed(self._config.seed, "attack", int(batch[0]))):
                adversarial = generate_adversarial_examples(
                    vit, clean, labels, self._adversarial.epsilon, self._adversarial.steps
                )
            return adversarial - clean

        return self._cache_outputs(["perturbations"], compute_perturbations)

    @cached_property
    def _vit_cache_key(self) -> str:
        return compute_cache_key(self._data, self.local_round.models[VIT])

    def _cache_soft_labels(self, config: StudentConfig, *, clean_only: bool) -> CachedOutputs:
        """Cache the teacher's (image, view, class) log-probabilities at `config.temperature`."""
        teacher: Any = self._build_classifier(config.teacher)

        def compute_soft_labels(batch: np.ndarray) -> torch.Tensor:
            pixels = self._load_views(batch, clean_only=clean_only).flatten(0, 1)
            if config.teacher == VIT:
                member_logits = teacher(pixels).float()[None]
            else:
                member_logits = teacher.network.compute_member_logits(teacher.preprocess(pixels))
            soft_labels = compute_log_mean_probability(member_logits / config.temperature)
            return soft_labels.unflatten(0, (len(batch), -1))

        teacher_key = compute_cache_key(self._data, self.local_round.models[config.teacher])
        output_key = ["teacher", teacher_key, config.temperature, clean_only]
        return self._cache_outputs(output_key, compute_soft_labels)

    def _cache_outputs(self, output_key: list[Any], compute_batch: ComputeBatch) -> CachedOutputs:
        """Cache `compute_batch` in float16, under `output_key` and the inputs that all share."""

        def compute_without_gradients(batch: np.ndarray) -> torch.Tensor:
            with torch.no_grad(), self._hardware.autocast():
                return compute_batch(batch).detach().half()

        attack_settings = asdict(self._adversarial) | {"clean_weight": None}  # affects no output
        cache_key = [
            output_key,
            self._vit_cache_key,
            attack_settings,
            self._config.seed,
            repr(self._hardware),
        ]
        return CachedOutputs(
            self._cache,
            cache_key,
            compute_without_gradients,
            len(self._data),
            self._hardware.eval_batch_size,
        )
