"""The base class of all federated algorithms. Its defaults implement FedAvg."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.methods.cohort import Cohort, SingleClientCohort
from fl_crypt.models import device_arrays
from fl_crypt.models.flat import Layout
from fl_crypt.modes import ClientMode, LocalRound
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Field, Values
from fl_crypt.runs.results import Privacy


@dataclass(frozen=True)
class ServerRound:
    """The context of one round on the server.

    Attributes:
        stage: The name of the stage.
        number: The round number within the stage, from 1.
        clients: The ids of the clients that were sampled for this round.
        examples: The training image count of every client, sampled or not, by client id.
        weights: The global weights at the start of the round.
        layout: The position of each tensor in the flat weights.
        state: The strategy's own arrays and numbers. They are checkpointed, and passed to the
            stage's next round.
    """

    stage: str
    number: int
    clients: list[int]
    examples: list[int]
    weights: Weights
    layout: Layout
    state: dict[str, Any]


@dataclass(frozen=True)
class ClientRound:
    """The context of one round on a client.

    Attributes:
        turn: The local round: the client's data, models and state, and the values it received.
        mode: The client mode, which implements local training.
        start: The global weights at the start of the round.
        layout: The position of each tensor in the flat weights.
        train: `train(turn)` has the mode train the model in place. It returns the trained
            parameters and buffers, as two new flat arrays.
    """

    turn: LocalRound
    mode: ClientMode
    start: Weights
    layout: Layout
    train: Callable[[LocalRound], tuple[np.ndarray, np.ndarray]]


class Strategy:
    """A federated algorithm: its message schema, a client's model update, and the server's step.

    The defaults implement FedAvg, so override only the methods that differ. In each round, the
    server calls `trainers` and `send`, each client calls `contribute`, and the server calls `step`.

    The server and each client construct their own instance. Keep only settings in its attributes.
    State that must persist between rounds belongs in `this.state` on the server, and in
    `this.turn.state` on a client.
    """

    needs: Literal["sum", "each"] = "sum"  # whether `step` gets the updates' sum, or their list
    personal = False  # whether each client has a personalised model
    first_personal_round = 1  # with `personal`: the first round that trains those models
    supports_head_start: bool | None = None  # the default of `train.head_start`; None infers it
    shares_first_head = True  # whether `train.head_start` fits one head to all clients' images
    needs_all_clients = False  # whether `step` rejects a round that lacks a sampled client
    pools_turns = False  # whether one client trains on all sampled clients' images
    # Whether `send` and `step` accept tensors in place of NumPy arrays. It is not inherited.
    steps_on_device = False

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        """Validate the run before any training.

        Args:
            config: The run's settings.
            mode: The run's client mode.
            models: The initial model of each stage, by stage name, with any adapters merged.

        Raises:
            InputError: If the strategy does not support this run.
        """

    def advice(self, config: Config, layout: Layout) -> str | None:
        """Return a warning to log before training, if the settings are valid but will do badly."""
        return None

    def channel(self, layout: Layout) -> Channel:
        """Return the schema of the values that `send` and `contribute` return.

        fl-crypt adds the fields `examples` and `loss` to every model update.
        """
        update_field = Field((layout.parameters,), "float32")
        buffers_field = Field((layout.buffers,))
        return Channel(up={"update": update_field, "buffers": buffers_field})

    def trainers(self, this: ServerRound) -> list[int]:
        """On the server: return the ids of the sampled clients that train. By default, all do."""
        return this.clients

    def send(self, this: ServerRound, client: int) -> Values:
        """On the server: return the values to send to a client with the global weights.

        Args:
            this: The current round.
            client: The id of the recipient.

        Returns:
            Values that match the channel's `down`. The client gets them as `this.turn.received`.
        """
        return {}

    def contribute(self, this: ClientRound) -> Values:
        """On a client: train, and return a model update that matches the channel's `up`.

        Multiply each value by the client's image count, so that the server gets a weighted mean by
        dividing their sum by `examples`.
        """
        host = torch.device("cpu")
        cohort = SingleClientCohort(this.turn, this.start, this.layout, host, this.train)
        updates = self.contribute_cohort(cohort)
        return {name: device_arrays.to_host(values[0]) for name, values in updates.items()}

    def contribute_cohort(self, cohort: Cohort) -> Values:
        """Like `contribute`, for several clients: each value has a row for each of them.

        The default `contribute` calls this with a cohort of one client. A strategy that overrides
        only this method therefore runs in every runtime, and is vectorized in `runtime=inprocess`.
        """
        updates, buffers = cohort.train()
        updates -= cohort.start_parameters
        updates *= cohort.to_column(cohort.example_counts)
        return {"update": updates, "buffers": buffers * cohort.example_counts[:, None]}

    def step(self, this: ServerRound, total: Any) -> Weights:
        """On the server: return the next global weights.

        Args:
            this: The current round.
            total: A dict with the float64 sum of each value that the clients contributed, which
                this method may overwrite. If `needs` is "each", it is a list of the clients' own
                dicts instead, each with the client's id under `client`.
        """
        parameters = total.pop("update")  # in place, and popped so that the sum is freed early
        parameters /= device_arrays.to_device_of(total["examples"], parameters)
        start = device_arrays.get_parameters(this.weights)
        parameters += device_arrays.to_device_of(start, parameters)
        parameters = device_arrays.to_float32(parameters)
        return device_arrays.create_weights(parameters, total["buffers"] / total["examples"])

    def privacy_spent(self, rounds: int) -> Privacy | None:
        """Return the `epsilon`, `delta` and `neighbours` (adjacency relation) after `rounds`.

        A strategy without a differential privacy guarantee returns None.
        """
        return None


def supports_cohorts(strategy: Strategy) -> bool:
    """Return whether `contribute_cohort` is the whole of the strategy's work on a client."""
    return type(strategy).contribute is Strategy.contribute


def add_standard_fields(channel: Channel) -> Channel:
    """Return a copy of `channel` whose updates also have `examples` and the summed `loss`."""
    return Channel({**channel.up, "examples": Field(), "loss": Field()}, channel.down)
