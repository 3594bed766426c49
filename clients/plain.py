"""`client=plain`: the client mode that fine-tunes the ViT."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_crypt.cipher.key import Key
from fl_crypt.cipher.vit import STANDARD_VIT_TYPES, compute_key_dependent_tensors
from fl_crypt.config.schema import Config, TrainConfig
from fl_crypt.data.dataset import Split
from fl_crypt.models import stacked
from fl_crypt.models.classifier import Classifier, build_timm_classifier
from fl_crypt.models.device import Hardware
from fl_crypt.models.factory import create_model, describe_model, get_heads
from fl_crypt.models.optimized_vit import should_compile
from fl_crypt.modes import VIT, CohortMode, LocalRound, Stage
from fl_crypt.protocol.messages import Task
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError
from fl_crypt.training import augmentation, batching, feature_cache, loops, losses
from fl_crypt.training.plan import BatchLoader, ClientBatches, TrainingPlan, train_client


class PlainClient(CohortMode):
    """The default client mode, which fine-tunes the ViT according to `config.train`.

    It implements every method of `ClientMode`, so a subclass overrides only what differs, which is
    usually `train`.
    """

    supports_cohorts = True

    def __init__(self, config: Config) -> None:
        self.config = config

    def stages(self) -> list[Stage]:
        return [Stage(VIT, self.config.federation.rounds, self.config.train.epochs)]

    def build(self, task: Task, *, load_weights: bool) -> nn.ModuleDict:
        model = create_model(self.config.model, task.classes, load_weights=load_weights)
        if self.config.train.patch_drop and type(model) not in STANDARD_VIT_TYPES:
            raise InputError(
                f"train.patch_drop needs a standard ViT, not a {type(model).__name__}; set it to 0"
            )
        return nn.ModuleDict({VIT: model})

    def describe(self, stage: str, model: nn.Module, task: Task) -> dict[str, Any]:
        return describe_model(model, task.classes)

    def classifier(self, stage: str, models: nn.ModuleDict, hardware: Hardware) -> Classifier:
        return build_timm_classifier(models[VIT], hardware)

    def keyed_tensors(self, stage: str, model: nn.Module, key: Key) -> dict[str, torch.Tensor]:
        return compute_key_dependent_tensors(model, key)

    def predict(
        self, stage: str, models: nn.ModuleDict, split: Split, hardware: Hardware
    ) -> torch.Tensor:
        if stage == VIT and self._can_cache_features(models[VIT]):
            features = self._build_feature_loader(models, split, hardware)(np.arange(len(split)))
            return feature_cache.apply_heads(models[VIT], features).detach().float().cpu()
        return super().predict(stage, models, split, hardware)

    def train(self, turn: LocalRound) -> float:
        train_config = self.config.train
        plan = self.plan_training([turn], turn.models)
        has_single_image_batches = min(len(turn.data), train_config.batch_size) == 1
        if train_config.freeze_batch_norm or has_single_image_batches:
            loops.freeze_batch_norm(turn.model)
        steps = turn.private_steps
        if not steps and loops.uses_batch_statistics(turn.model):
            steps = loops.MergedLastBatchSteps()
        return train_client(plan, turn.models[VIT], steps)

    def describe_stacking_conflict(self, stage: str, model: nn.Module) -> str | None:
        if not stacked.is_stackable_vit(model):
            return f"a {type(model).__name__} with these layers is not a standard ViT"
        return stacked.describe_stacking_conflict(model)

    def get_batch_size(self, stage: str) -> int:
        return self.config.train.batch_size

    def get_computed_part(self, stage: str, model: nn.Module) -> nn.Module:
        has_features = stage == VIT and self._trains_on_features(model)
        return get_heads(model) if has_features else model

    def trains_privately(self) -> bool:
        # An overriding `train` may access the data in other ways, so it must opt in itself.
        return type(self).train is PlainClient.train

    def plan_training(
        self, local_rounds: Sequence[LocalRound], models: nn.ModuleDict
    ) -> TrainingPlan:
        train_config = self.config.train
        first_round = local_rounds[0]
        vit = models[VIT]
        hardware = self._resolve_compilation(local_rounds)
        uses_feature_cache = self._trains_on_features(vit)
        # Patch dropout saves no computation on cached features, so those are of whole images.
        drops_patches = bool(train_config.patch_drop) and not uses_feature_cache
        forward: Any = partial(feature_cache.apply_heads, vit)
        if not uses_feature_cache:
            forward = self.classifier(VIT, models, hardware)
            if first_round.private_steps:  # per-example gradients need timm's own forward pass
                forward.network = vit

        def compute_losses(inputs: torch.Tensor, *targets: torch.Tensor) -> torch.Tensor:
            with augmentation.keep_patches(vit, targets[-1]) if drops_patches else nullcontext():
                logits = forward(inputs)
            return losses.compute_classification_losses(train_config, logits, *targets)

        return TrainingPlan(
            clients=[
                ClientBatches(
                    len(local_round.data),
                    local_round.seed,
                    self._build_batch_loader(local_round, uses_feature_cache),
                )
                for local_round in local_rounds
            ],
            compute_losses=compute_losses,
            create_optimizer=partial(_create_optimizer, train_config),
            parameter_options=_list_parameter_options(first_round.models[VIT], train_config),
            batch_size=train_config.batch_size,
            epochs=train_config.epochs,
            hardware=hardware,
            schedule=loops.build_round_schedule(
                train_config.schedule, first_round.number, self.config.federation.rounds
            ),
            is_random=train_config.augment or drops_patches,
            # Only these architectures are known to launch the same kernels for every batch.
            uses_cuda_graphs=train_config.cuda_graphs
            and hardware.device.type == "cuda"
            and type(vit) in STANDARD_VIT_TYPES
            and not uses_feature_cache,
            max_gradient_norm=train_config.max_gradient_norm,
        )

    def _can_cache_features(self, vit: nn.Module) -> bool:
        return self.config.train.mode == "head" and feature_cache.has_deterministic_features(vit)

    def _trains_on_features(self, vit: nn.Module) -> bool:
        return not self.config.train.augment and self._can_cache_features(vit)

    def _build_feature_loader(
        self, models: nn.ModuleDict, split: Split, hardware: Hardware
    ) -> feature_cache.ComputeBatch:
        get_classifier = cache(lambda: self.classifier(VIT, models, hardware))
        return feature_cache.build_feature_loader(
            models[VIT], get_classifier, split, hardware, self.config.model
        )

    def _build_batch_loader(self, local_round: LocalRound, uses_feature_cache: bool) -> BatchLoader:
        """Return a loader of the features or the pixels, the targets, and any kept patches."""
        train_config = self.config.train
        data = local_round.data
        hardware = local_round.hardware
        vit: Any = local_round.models[VIT]
        load_targets = losses.build_target_loader(train_config, data.labels, vit, hardware.device)
        if uses_feature_cache:
            load_features = self._build_feature_loader(local_round.models, data, hardware)
            return lambda indices: [load_features(indices), *load_targets(indices)]
        pixel_loader = batching.PixelLoader(data, hardware)

        def load_batch(indices: np.ndarray) -> list[torch.Tensor]:
            pixels = pixel_loader.load_batch(indices)
            if train_config.augment:
                pixels = augmentation.shift_and_flip(pixels)
            tensors = [pixels, *load_targets(indices)]
            if train_config.patch_drop:
                tensors.append(
                    augmentation.sample_kept_patches(vit, pixels, train_config.patch_drop)
                )
            return tensors

        return load_batch

    def _resolve_compilation(self, local_rounds: Sequence[LocalRound]) -> Hardware:
        """Return the hardware for training these clients together, with `train.compile` resolved.

        `auto` compiles if the images that one process trains on in the run amortise it.
        """
        train_config = self.config.train
        federation = self.config.federation
        hardware = local_rounds[0].hardware
        is_compiled = train_config.compile
        if is_compiled == "auto":
            core_fraction = hardware.thread_count / environment.count_usable_cores()
            updates_per_round = max(1, federation.clients_per_round * core_fraction)
            shard_size = min(len(local_round.data) for local_round in local_rounds)
            images_per_update = shard_size * (1 - train_config.patch_drop) * train_config.epochs
            image_count = images_per_update * federation.rounds * updates_per_round
            is_compiled = should_compile(local_rounds[0].model, image_count, hardware)
        if not is_compiled:
            return hardware
        return replace(hardware, compiled_batch_size=len(local_rounds) * train_config.batch_size)


def _list_parameter_options(model: nn.Module, train_config: TrainConfig) -> list[dict[str, float]]:
    """Return each parameter's rate and weight decay. Biases and normalisation do not decay."""
    head_parameters = set(get_heads(model).parameters()) if train_config.head_lr else set()
    head_rate = train_config.head_lr or train_config.lr
    return [
        {
            "lr": head_rate if parameter in head_parameters else train_config.lr,
            "weight_decay": train_config.weight_decay if parameter.ndim > 1 else 0.0,
        }
        for parameter in model.parameters()
    ]


def _create_optimizer(
    train_config: TrainConfig, parameter_groups: list[dict[str, Any]]
) -> torch.optim.Optimizer:
    if train_config.optimizer == "adamw":
        return torch.optim.AdamW(parameter_groups, train_config.lr, fused=True)
    return torch.optim.SGD(parameter_groups, train_config.lr, train_config.momentum, fused=True)
