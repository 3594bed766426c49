"""The clients that a strategy computes updates for at once: a single client, or a stacked cohort.

A strategy that uses only `Cohort` is written once, for messages and for vectorized training.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_crypt.models import flat
from fl_crypt.models.device_arrays import get_parameters, to_tensor
from fl_crypt.modes import CohortMode, LocalRound
from fl_crypt.protocol.arrays import Weights
from fl_crypt.training.gradients import GradientTerms, attach_gradient_terms
from fl_crypt.training.stacked import StackedTrainer


class Cohort(ABC):
    """Some clients of one round. Each has a model, which starts with the global weights.

    Every matrix has a row for each client, in the order of `local_rounds`.

    Attributes:
        local_rounds: Each client's data, state and received values.
        start: The global weights at the start of the round.
        layout: The position of each tensor in the flat weights.
        device: The device of all tensors that are passed to or returned by this object.
        terms: What `train` adds to the gradients, or None.
    """

    def __init__(
        self,
        local_rounds: Sequence[LocalRound],
        start: Weights,
        layout: flat.Layout,
        device: torch.device,
    ) -> None:
        self.local_rounds = local_rounds
        self.start = start
        self.layout = layout
        self.device = device
        self.terms: GradientTerms | None = None

    @cached_property
    def start_parameters(self) -> torch.Tensor:
        """The flat global parameters. Do not modify them."""
        return to_tensor(get_parameters(self.start), self.device)

    @cached_property
    def example_counts(self) -> np.ndarray:
        """Each client's number of training images."""
        return np.array([len(local_round.data) for local_round in self.local_rounds])

    def to_column(self, values: Sequence[float] | np.ndarray) -> torch.Tensor:
        """Return one value for each client as a float32 matrix with one column."""
        return to_tensor(np.array(values, np.float32)[:, None], self.device)

    def request_terms(self) -> GradientTerms:
        """Return `terms`, and create it if it is None. `train` then counts the steps in it."""
        self.terms = self.terms or GradientTerms()
        return self.terms

    def add_proximal_term(self, strengths: Sequence[float]) -> None:
        """Regularise training towards the global weights, with each client's FedProx mu."""
        if any(strengths):
            terms = self.request_terms()
            terms.proximal_strength = self.to_column(strengths)
            terms.proximal_center = self.start_parameters

    @abstractmethod
    def train(self) -> tuple[torch.Tensor, np.ndarray]:
        """Train each client's model, and return new matrices of their parameters and buffers."""

    @abstractmethod
    def reset_models(self) -> None:
        """Load the global weights into each client's model."""

    @abstractmethod
    def use_personal(self) -> None:
        """Apply `LocalRound.use_personal` to each client's model."""

    @abstractmethod
    def keep_personal(self, names: Iterable[str] | None = None) -> None:
        """Apply `LocalRound.keep_personal` to each client's model."""


class SingleClientCohort(Cohort):
    """One client, which trains `local_round.model`. It supports every mode and every model.

    Args:
        local_round: The client's local round, with the global weights loaded.
        train: Trains that model, and returns new flat copies of its parameters and buffers.
    """

    def __init__(
        self,
        local_round: LocalRound,
        start: Weights,
        layout: flat.Layout,
        device: torch.device,
        train: Callable[[LocalRound], tuple[Any, np.ndarray]],
    ) -> None:
        super().__init__([local_round], start, layout, device)
        self._local_round = local_round
        self._train = train

    def train(self) -> tuple[torch.Tensor, np.ndarray]:
        model = self._local_round.model
        with attach_gradient_terms(model, self.terms) if self.terms else nullcontext():
            parameters, buffers = self._train(self._local_round)
        return to_tensor(parameters, self.device)[None], buffers[None]

    def reset_models(self) -> None:
        flat.load_flat_state(self._local_round.model, self.start_parameters, self.start.buffers)

    def use_personal(self) -> None:
        self._local_round.use_personal()

    def keep_personal(self, names: Iterable[str] | None = None) -> None:
        self._local_round.keep_personal(names)


class StackedCohort(Cohort):
    """Clients that train as one batched computation.

    Args:
        local_rounds: The local rounds, in descending order of their image counts.
        mode: Plans the training.
        trainer: Holds the clients' models, and has capacity for all of `local_rounds`.

    Attributes:
        first_losses: Each client's mean loss in the first call of `train`, or None before that.
    """

    def __init__(
        self,
        local_rounds: Sequence[LocalRound],
        start: Weights,
        layout: flat.Layout,
        mode: CohortMode,
        trainer: StackedTrainer,
    ) -> None:
        super().__init__(local_rounds, start, layout, local_rounds[0].hardware.device)
        self.first_losses: list[float] | None = None
        self._mode = mode
        self._trainer = trainer
        self._stack = trainer.stack
        self.reset_models()

    def train(self) -> tuple[torch.Tensor, np.ndarray]:
        first_round = self.local_rounds[0]
        models = nn.ModuleDict({**first_round.models, first_round.stage: self._stack.module})
        losses = self._trainer.train(
            self._mode.plan_training(self.local_rounds, models), self.terms
        )
        self.first_losses = self.first_losses or losses
        client_count = len(self.local_rounds)
        buffers = [
            flat.flatten_buffers(self._stack.get_buffers(row)) for row in range(client_count)
        ]
        return self._stack.parameters[:client_count].clone(), np.stack(buffers)

    def reset_models(self) -> None:
        self._stack.load_weights(self.start_parameters, self.start.buffers)

    def use_personal(self) -> None:
        for row, local_round in enumerate(self.local_rounds):
            state = self._stack.get_state(row) if local_round.personal else {}
            for name, array in local_round.personal.items():
                state[name].copy_(to_tensor(array))

    def keep_personal(self, names: Iterable[str] | None = None) -> None:
        names = list(names or ())
        for row, local_round in enumerate(self.local_rounds):
            state = self._stack.get_state(row)
            for name in names or state:
                local_round.personal[name] = state[name].cpu().numpy().copy()
