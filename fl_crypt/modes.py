"""Client modes: the stages of a run, their models, and the local training of each.

The server uses a mode to list the stages and to build their initial weights. A client uses it to
train, to predict and to encrypt.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_crypt.cipher.key import Key
from fl_crypt.config import components
from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.keys.keystore import Keystore
from fl_crypt.models import adapters
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware, select_hardware
from fl_crypt.protocol.channel import Values
from fl_crypt.protocol.messages import Task
from fl_crypt.system.errors import InputError
from fl_crypt.system.seeding import derive_seed
from fl_crypt.training import loops
from fl_crypt.training.plan import TrainingPlan

VIT = "vit"  # the name of the first stage of every mode


@dataclass(frozen=True)
class Stage:
    """The part of a run that trains one model.

    Attributes:
        name: The key of the stage's model in the result of `ClientMode.build`.
        rounds: The number of federated rounds.
        epochs: The number of local epochs in each round.
    """

    name: str
    rounds: int
    epochs: int


@dataclass(frozen=True)
class LocalRound:
    """The inputs and the persistent state of one client's update in one round.

    Attributes:
        stage: The name of the stage.
        number: The round number within the stage, starting at 1.
        client: The client ID, starting at 0.
        data: The client's training split.
        models: The models of this stage and of the earlier ones, with the server's weights loaded.
        hardware: The device and precision to train with.
        seed: The seed for all randomness in this update.
        received: The values that the strategy broadcast in addition to the weights.
        state: The client's own arrays and scalars. They persist until its next update in this
            stage.
        personal: The state dict entries that replace the global ones when this client evaluates
            and encrypts its model. They persist like `state`.
        private_steps: Under DP-SGD, the `steps` argument for `loops.train`; otherwise None.
    """

    stage: str
    number: int
    client: int
    data: Split
    models: nn.ModuleDict
    hardware: Hardware
    seed: int
    received: Mapping[str, Any] = field(default_factory=dict)
    state: Values = field(default_factory=dict)
    personal: dict[str, np.ndarray] = field(default_factory=dict)
    private_steps: loops.Steps | None = None

    @property
    def model(self) -> nn.Module:
        """The model of the stage that is being trained."""
        return self.models[self.stage]

    def use_personal(self) -> None:
        """Load the client's personalised entries, if it has any, into `model`."""
        load_state_entries(self.model, self.personal)

    def keep_personal(self, names: Iterable[str] | None = None) -> None:
        """Store copies of `model`'s current state dict entries in `personal`.

        Args:
            names: The keys of the entries to store. None stores all entries.
        """
        state_dict = self.model.state_dict()
        for name in names or state_dict:
            self.personal[name] = state_dict[name].cpu().numpy().copy()


@dataclass(frozen=True)
class Question:
    """A hook's query to one client about the final models.

    Attributes:
        name: The query name that the hook passed to `server.ask_mode`.
        arguments: The JSON values that the hook passed with it.
        client: The client ID, starting at 0.
        data: All splits of the client's shard.
        keystore: The client's keystore.
        models: The final models, with the client's personalised entries loaded.
        hardware: The device and precision to compute with.
    """

    name: str
    arguments: Mapping[str, Any]
    client: int
    data: Dataset
    keystore: Keystore
    models: nn.ModuleDict
    hardware: Hardware


class ClientMode(ABC):
    """Defines the stages of a run, their models, and a client's local training in each.

    A client instantiates its mode for every message, so instance attributes do not persist. Store
    persistent values in `turn.state`.
    """

    supports_head_start: bool | None = None  # the default of `train.head_start`; None infers it
    supports_pooling: bool | None = None  # whether `train` ignores `turn.client`; None infers it

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Return the run's stages in training order. The first must be named `"vit"`."""

    @abstractmethod
    def build(self, task: Task, *, load_weights: bool) -> nn.ModuleDict:
        """Return one module per stage, by name. Their parameters and buffers are transmitted.

        Args:
            task: The classes and the image shape.
            load_weights: If false, the caller overwrites all weights, so pretrained ones need not
                be loaded.
        """

    @abstractmethod
    def describe(self, stage: str, model: nn.Module, task: Task) -> dict[str, Any]:
        """Return the JSON values from which `model`, the module of `stage`, can be rebuilt.

        They are stored in the sealed copy of the model.
        """

    @abstractmethod
    def classifier(self, stage: str, models: nn.ModuleDict, hardware: Hardware) -> Classifier:
        """Return the network that predicts once `stage` is trained, with its preprocessing."""

    @abstractmethod
    def keyed_tensors(self, stage: str, model: nn.Module, key: Key) -> dict[str, torch.Tensor]:
        """Return the state dict entries of `model` that depend on `key`, encrypted under it.

        Return an empty dict if the model of `stage` stays unencrypted. Several threads may call
        this concurrently, so it must not modify `model`.
        """

    @abstractmethod
    def train(self, turn: LocalRound) -> float:
        """Train `turn.model` in place on `turn.data`, and return the mean loss."""

    def predict(
        self, stage: str, models: nn.ModuleDict, split: Split, hardware: Hardware
    ) -> torch.Tensor:
        """Return the logits of `split`, of shape (images, classes), for a round's evaluation."""
        return loops.predict_logits(self.classifier(stage, models, hardware), split, hardware)

    def trains_privately(self) -> bool:
        """Return whether this mode is compatible with DP-SGD.

        Return true only if `train` accesses the data exclusively through `turn.private_steps`.
        """
        return False

    def answer(self, question: Question) -> dict[str, Any]:
        """Return the JSON values that answer a hook's `server.ask_mode` query.

        Raises:
            InputError: If the mode does not support `question.name`. The default supports none.
        """
        raise InputError(
            f"{type(self).__name__} cannot answer the query {question.name!r}; override `answer`"
        )


class CohortMode(ClientMode):
    """A built-in mode that can describe its training, so that several clients train at once."""

    # Not inherited: a subclass that overrides any method may need its own instance for each client.
    supports_cohorts = False

    @abstractmethod
    def plan_training(
        self, local_rounds: Sequence[LocalRound], models: nn.ModuleDict
    ) -> TrainingPlan:
        """Return the training that `train` would perform for each of `local_rounds`.

        Args:
            local_rounds: The local rounds of one stage and round number.
            models: The models that the losses use. The stage's own may be stacked.
        """

    @abstractmethod
    def describe_stacking_conflict(self, stage: str, model: nn.Module) -> str | None:
        """Return why clients cannot train `model` as a stacked cohort, or None if they can."""

    @abstractmethod
    def get_batch_size(self, stage: str) -> int:
        """Return the number of images in one client's training step."""

    def get_computed_part(self, stage: str, model: nn.Module) -> nn.Module:
        """Return the part of `model` that a training step runs, which determines its cost."""
        return model

    def predicts_images_independently(self, stage: str) -> bool:
        """Return whether an image's logits are independent of the other images in its split."""
        return True


def load_mode(config: Config) -> ClientMode:
    """Instantiate the client mode that `config.client` specifies."""
    mode: ClientMode = components.instantiate_component(
        "client", config.client, config.code_dirs, config=config
    )
    return mode


def build_models(
    mode: ClientMode, config: Config, task: Task, *, initial: bool = False, merged: bool = False
) -> nn.ModuleDict:
    """Build the models of all stages, on the CPU and in evaluation mode.

    Args:
        mode: The client mode, which defines the models.
        config: Supplies the seed and `train.mode`.
        task: The classes and the image shape.
        initial: Whether the models must have the run's initial weights. If false, the caller loads
            the weights.
        merged: Whether to build the form that is saved and encrypted, instead of the form with
            adapters or frozen weights that `train.mode` trains.
    """
    hardware = select_hardware("cpu", config.train)
    has_frozen_weights = config.train.mode != "full" and not merged
    with hardware.use_seed(derive_seed(config.seed, "initial weights")):
        # Frozen weights are not transmitted, so every party loads them itself.
        models = mode.build(task, load_weights=initial or has_frozen_weights)
        if has_frozen_weights:
            adapters.apply_train_mode(models[VIT], config.train)
        return models.eval()


def get_merged_models(models: nn.ModuleDict) -> nn.ModuleDict:
    """Return a copy of `models` with the adapters merged, or `models` if nothing is frozen."""
    if not adapters.hash_frozen_weights(models[VIT]):
        return models
    merged_models = copy.deepcopy(models)
    adapters.merge_adapters(merged_models[VIT])
    return merged_models


def load_state_entries(model: nn.Module, entries: Mapping[str, np.ndarray]) -> None:
    """Copy `entries`, a subset of the state dict, into `model`."""
    if entries:
        tensors = {name: torch.tensor(array) for name, array in entries.items()}
        model.load_state_dict(tensors, strict=False)


def get_key_dependent_tensors(
    mode: ClientMode, models: nn.ModuleDict, key: Key
) -> dict[str, torch.Tensor]:
    """Return the entries of `models.state_dict()` that depend on `key`, encrypted under it."""
    return {
        f"{stage}.{name}": tensor
        for stage, model in models.items()
        for name, tensor in mode.keyed_tensors(stage, model, key).items()
    }
