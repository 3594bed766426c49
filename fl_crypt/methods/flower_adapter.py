"""The adapter that runs an unmodified Flower strategy as a `Strategy`."""

import gc
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import nn

from fl_crypt.config.components import instantiate_component
from fl_crypt.config.schema import Config
from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.models.flat import Layout
from fl_crypt.modes import ClientMode
from fl_crypt.protocol.arrays import Weights, view_as_numpy
from fl_crypt.protocol.channel import Channel, Field, Values
from fl_crypt.protocol.messages import get_record
from fl_crypt.system.errors import InputError, RunError

PARAMETERS_KEY = "parameters"  # the only array that a Flower strategy sees

_FIRST_NODE_ID = 2  # Flower reserves node 1 for the server
_GC_THRESHOLD_BYTES = 32 << 20
_MAX_POLL_COUNT = 5


class FlowerStrategy(Strategy):
    """Has the Flower strategy that `config.strategy` names aggregate the flat parameters.

    Besides the Flower strategy's own options, `config.strategy` may have these keys:

    - `_checkpoint_`: the names of the attributes that a resume must restore.
    - `_buffers_`: `mean` or `median`, the aggregation of the model's buffers.
    - `_needs_`: `each`, or `sum` for a strategy that uses only the weighted mean. It then gets that
      mean as its only reply.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._checkpointed_attributes = config.strategy.get("_checkpoint_", [])
        self._uses_median_buffers = _get_option(config, "_buffers_", "mean", "median") == "median"
        accepts_sum = _get_option(config, "_needs_", "each", "sum") == "sum"
        self.needs = "sum" if accepts_sum and not self._uses_median_buffers else "each"
        self._requests: dict[int, Message] = {}  # of the current round, by client id

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        for name in self._checkpointed_attributes:
            if not hasattr(self._flower_strategy, name):
                raise InputError(f"strategy._checkpoint_: the strategy has no attribute {name!r}")
        if not hasattr(self._flower_strategy, "aggregate_train"):
            raise InputError(
                f"strategy._target_={config.strategy['_target_']} is neither a subclass of"
                " fl_crypt.methods.strategy.Strategy nor a Flower strategy"
            )

    def channel(self, layout: Layout) -> Channel:
        if self.needs == "sum":
            return super().channel(layout)
        parameters_field = Field((layout.parameters,), "float32")
        return Channel({PARAMETERS_KEY: parameters_field, "buffers": Field((layout.buffers,))})

    def trainers(self, server_round: ServerRound) -> list[int]:
        for name, value in server_round.state.items():
            setattr(self._flower_strategy, name, value)
        parameters = server_round.weights.arrays[PARAMETERS_KEY]
        grid = _SampledClientGrid(server_round.clients)
        requests = self._flower_strategy.configure_train(
            server_round.number, ArrayRecord({PARAMETERS_KEY: parameters}), ConfigRecord(), grid
        )
        self._requests = {
            request.metadata.dst_node_id - _FIRST_NODE_ID: request for request in requests
        }
        if len(self._requests) != len(server_round.clients):
            raise InputError("the strategy must not sample clients; set federation.fraction")
        for request in self._requests.values():
            arrays = get_record(request.content, "arrays", ArrayRecord)
            if arrays[PARAMETERS_KEY].data != parameters.data:
                raise InputError(
                    "a Flower strategy may only aggregate, but its configure_train changed the"
                    " weights; subclass fl_crypt.methods.strategy.Strategy instead"
                )
        return server_round.clients

    def send(self, server_round: ServerRound, client_id: int) -> Values:
        return dict(get_record(self._requests[client_id].content, "config", ConfigRecord))

    def contribute_cohort(self, cohort: Cohort) -> Values:
        # Flower's FedProx only sends the coefficient, and leaves the term to the client.
        cohort.add_proximal_term(
            [local_round.received.get("proximal-mu", 0) for local_round in cohort.local_rounds]
        )
        if self.needs == "sum":
            return super().contribute_cohort(cohort)
        parameters, buffers = cohort.train()
        return {PARAMETERS_KEY: parameters, "buffers": buffers}

    def step(self, server_round: ServerRound, total: Any) -> Weights:
        if self.needs == "sum":
            mean = super().step(server_round, total)
            buffers = mean.buffers
            first_client_id = server_round.clients[0]
            replies = [self._create_reply(first_client_id, mean.arrays[PARAMETERS_KEY], total)]
        else:
            buffers = self._aggregate_buffers(server_round.layout, total)
            replies = [
                self._create_reply(update["client"], Array(update.pop(PARAMETERS_KEY)), update)
                for update in total
            ]
        arrays, _ = self._flower_strategy.aggregate_train(server_round.number, replies)
        if not arrays:
            raise RunError("the strategy's aggregate_train returned no model")
        for name in self._checkpointed_attributes:
            server_round.state[name] = getattr(self._flower_strategy, name)

        replies.clear()
        self._requests.clear()
        if server_round.weights.parameters.nbytes > _GC_THRESHOLD_BYTES:
            gc.collect()  # Flower's strategies leave the replies in reference cycles

        parameters = arrays[PARAMETERS_KEY]
        if parameters.dtype != "float32":  # some strategies promote to float64
            parameters = view_as_numpy(parameters).astype(np.float32)
        return Weights(parameters, buffers)

    @cached_property
    def _flower_strategy(self) -> Any:
        """The wrapped strategy. It is lazy, because only the server uses it."""
        return instantiate_component(
            "strategy",
            self._config.strategy,
            self._config.code_dirs,
            config=self._config,
            # By default, a Flower strategy waits for two nodes.
            min_train_nodes=1,
            min_evaluate_nodes=1,
            min_available_nodes=1,
        )

    def _aggregate_buffers(self, layout: Layout, updates: list[Values]) -> np.ndarray:
        buffers = [update["buffers"] for update in updates]
        if self._uses_median_buffers:
            return layout.compute_median_buffers(buffers)
        return np.average(buffers, axis=0, weights=[update["examples"] for update in updates])

    def _create_reply(self, client_id: int, parameters: Array, update: Values) -> Message:
        """Return the reply that a Flower client with these trained `parameters` would send."""
        example_count = round(update["examples"])
        mean_loss = float(update["loss"] / example_count)
        content = RecordDict(
            {
                "arrays": ArrayRecord({PARAMETERS_KEY: parameters}),
                "metrics": MetricRecord({"num-examples": example_count, "loss": mean_loss}),
            }
        )
        return Message(content, reply_to=self._requests[client_id])


class _SampledClientGrid:
    """The Grid that a Flower strategy sees: one node for each sampled client."""

    def __init__(self, client_ids: list[int]) -> None:
        self._node_ids = [client_id + _FIRST_NODE_ID for client_id in client_ids]
        self._poll_count = 0

    def get_node_ids(self) -> list[int]:
        self._poll_count += 1
        if self._poll_count > _MAX_POLL_COUNT:  # Flower's strategies poll without a timeout
            raise InputError(
                f"the strategy waits for more than the {len(self._node_ids)} clients of a round;"
                " set its min_train_nodes and min_available_nodes to 1"
            )
        return list(self._node_ids)


def _get_option(config: Config, key: str, *choices: str) -> str:
    """Return `config.strategy[key]`, which must be one of `choices`. The first is the default."""
    value: str = config.strategy.get(key, choices[0])
    if value not in choices:
        raise InputError(f"strategy.{key} must be {' or '.join(choices)}, not {value!r}")
    return value
