"""`strategy=dp_fedavg`: client-level differential privacy."""

import math
from typing import Annotated

import numpy as np
import pydantic
from torch import nn

from fl_crypt.config.schema import Config, Positive
from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.models.device_arrays import to_host
from fl_crypt.models.flat import Layout, get_persistent_buffers
from fl_crypt.modes import VIT, ClientMode
from fl_crypt.privacy import accounting, secure_random
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Field, Values
from fl_crypt.runs.results import Privacy
from fl_crypt.system.errors import InputError, RunError

_NOISE_CHUNK_SIZE = 1 << 16
# In clipping norms. Replacing a client's data can negate its update.
_SENSITIVITY = 2
# In clipping norms. With more noise in the mean update than this, `advice` warns.
_MAX_USEFUL_NOISE_NORM = 1.0


class PrivateFedAvg(Strategy):
    """DP-FedAvg (McMahan et al. 2018): clients clip their updates, and the server adds noise.

    The number of clients in a round is fixed and public, and all have the same weight.

    Args:
        noise_multiplier: The standard deviation of the noise on the sum, in clipping norms.
        clipping_norm: The maximum L2 norm of a client's update.
        delta: The delta at which epsilon is reported.
        epsilon: The privacy budget, or None for no limit.
    """

    needs_all_clients = True

    def __init__(
        self,
        noise_multiplier: Positive,
        clipping_norm: Positive,
        delta: Annotated[float, pydantic.Field(gt=0, lt=1)],
        epsilon: Positive | None = None,
    ) -> None:
        self._noise_multiplier = noise_multiplier
        self._clipping_norm = clipping_norm
        self._delta = delta
        self._max_epsilon = epsilon

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        round_count = config.federation.rounds
        final_epsilon = self.privacy_spent(round_count)["epsilon"]
        if self._max_epsilon and final_epsilon > self._max_epsilon:
            raise InputError(
                f"federation.rounds={round_count} at strategy.noise_multiplier="
                f"{self._noise_multiplier:.3g} would spend epsilon {final_epsilon:.3g}, past"
                f" strategy.epsilon={self._max_epsilon:g}; raise that, or lower federation.rounds"
            )
        if config.privacy:
            raise InputError("use strategy=dp_fedavg or privacy=dp_sgd: a run has one epsilon")
        if config.train.head_start:
            raise InputError(
                "the epsilon of strategy=dp_fedavg would not cover the LDA head's feature"
                " statistics; set train.head_start=false"
            )
        if len(models) > 1:
            later_stages = " and ".join(list(models)[1:])
            raise InputError(
                f"the epsilon of strategy=dp_fedavg would not cover the {later_stages} stage;"
                " set client=plain"
            )
        if get_persistent_buffers(models[VIT]):
            raise InputError(
                "the epsilon of strategy=dp_fedavg would not cover this model's buffers, such as"
                " BatchNorm's statistics; choose a model.name without buffers"
            )

    def advice(self, config: Config, layout: Layout) -> str | None:
        client_count = config.federation.clients_per_round
        min_client_count = self._get_min_client_count(layout.parameters)
        if client_count >= min_client_count:
            return None
        noise_norm = _MAX_USEFUL_NOISE_NORM * min_client_count / client_count
        head_size = sum(math.prod(layout.shapes[name]) for name in layout.head)
        return (
            f"The noise will be {noise_norm:.0f} times as large as the largest update, so the model"
            " will not learn. Use train.mode=head with"
            f" {math.ceil(self._get_min_client_count(head_size))} clients or more in a round; for"
            " few clients, use privacy=dp_sgd"
        )

    def channel(self, layout: Layout) -> Channel:
        bound = 1.01 * self._clipping_norm  # with a margin for rounding
        update_field = Field((layout.parameters,), "float32", bound, per_image=False)
        return Channel({"update": update_field, "clients": Field()})

    def contribute_cohort(self, cohort: Cohort) -> Values:
        updates, _ = cohort.train()
        updates -= cohort.start_parameters
        rows = map(to_host, updates)  # one at a time, because the norm needs float64
        norms = np.sqrt([np.einsum("i,i", row, row, dtype=np.float64) for row in rows])
        updates *= cohort.to_column(self._clipping_norm / np.maximum(norms, self._clipping_norm))
        return {"update": updates, "clients": np.ones(len(updates))}

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        update_count = round(total["clients"])
        if update_count < len(server_round.clients):
            raise RunError(
                f"differential privacy needs all {len(server_round.clients)} updates of a round,"
                f" and round {server_round.number} had {update_count}; `fl-crypt resume` repeats it"
            )
        noise_std = self._noise_multiplier * self._clipping_norm
        for offset in range(0, server_round.layout.parameters, _NOISE_CHUNK_SIZE):
            chunk = total["update"][offset : offset + _NOISE_CHUNK_SIZE]
            chunk += noise_std * secure_random.sample_normal(len(chunk))
        # The unweighted mean. `check` has ensured that the buffers are empty.
        total |= {"examples": update_count, "buffers": server_round.weights.buffers}
        return super().step(server_round, total)

    def privacy_spent(self, rounds: int) -> Privacy:
        effective_multiplier = self._noise_multiplier / _SENSITIVITY
        return {
            "epsilon": accounting.get_epsilon(effective_multiplier, 1.0, rounds, self._delta),
            "delta": self._delta,
            "neighbours": "one client's data replaced",
        }

    def get_noise_multiplier(self, round_count: int) -> float:
        """Return the noise multiplier at which `round_count` rounds spend just under `epsilon`."""
        effective_multiplier = accounting.get_noise_multiplier(
            self._max_epsilon, 1.0, round_count, self._delta
        )
        return _SENSITIVITY * effective_multiplier

    def _get_min_client_count(self, parameter_count: int) -> float:
        """Return the round size at which the noise in the mean has `_MAX_USEFUL_NOISE_NORM`."""
        return self._noise_multiplier * math.sqrt(parameter_count) / _MAX_USEFUL_NOISE_NORM
