"""`client=noisy`: Byzantine clients that send noise, for testing a strategy's robustness."""

import torch
from pydantic import NonNegativeInt
from torch import nn

from clients.plain import PlainClient
from fl_crypt.config.schema import Config, Positive
from fl_crypt.modes import LocalRound
from fl_crypt.system.errors import InputError


class NoisyClient(PlainClient):
    """Makes some clients send the global weights plus Gaussian noise. The others train as usual.

    Args:
        config: The run's config.
        ids: The IDs of the Byzantine clients.
        scale: The standard deviation of the noise.
    """

    supports_cohorts = True

    def __init__(self, config: Config, ids: list[NonNegativeInt], scale: Positive) -> None:
        super().__init__(config)
        self._byzantine_ids = ids
        self._noise_scale = scale
        client_count = config.federation.clients
        if max(ids, default=0) >= client_count:
            raise InputError(
                f"client.ids={ids} must all be below federation.clients={client_count}"
            )

    def describe_stacking_conflict(self, stage: str, model: nn.Module) -> str | None:
        return "client=noisy trains its clients differently"

    def train(self, turn: LocalRound) -> float:
        if turn.client not in self._byzantine_ids:
            return super().train(turn)
        with torch.no_grad(), turn.hardware.use_seed(turn.seed):
            for parameter in turn.model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=self._noise_scale)
        return 0.0
