"""The hooks' interface to a run whose training has ended."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn

from fl_crypt.models.adapters import merge_adapters
from fl_crypt.models.flat import load_flat_state
from fl_crypt.modes import VIT, build_models
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.messages import ModeQuery, QueryType
from fl_crypt.system.errors import RunError
from strategies.server.client_manager import Fault, Query
from strategies.server.context import ServerContext


class ServerState:
    """A run on the server, as a hook sees it.

    `config` has the run's settings, and `folder.path` is its output directory. `results` is the
    content of results.json: a hook may add keys of its own, and they are saved.
    """

    def __init__(self, context: ServerContext) -> None:
        self.config = context.config
        self.folder = context.run.directory
        self.results = context.run.results_dict
        self.context = context  # for the built-in hooks; not a stable interface

    @cached_property
    def models(self) -> nn.ModuleDict:
        """The trained models by stage name, such as `models["vit"]`."""
        models = build_models(self.context.mode, self.config, self.context.client_manager.task)
        for stage, model in models.items():
            weights = self.weights(stage)
            load_flat_state(model, weights.parameters, weights.buffers)
        merge_adapters(models[VIT])
        return models

    def weights(self, stage: str) -> Weights:
        """Return the latest weights of `stage` or, once the stage has ended, its final ones."""
        return self.context.get_weights(stage)

    def ask_mode(self, name: str, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Any]:
        """Query the clients about the final models. `ClientMode.answer` handles the query.

        Args:
            name: The name of the query, which the mode gets as `question.name`.
            arguments: The JSON arguments for each client that is to be queried, by client id.

        Returns:
            Each client's answer, by client id.

        Raises:
            RunError: If a client gives no valid answer.
        """
        weight_records = self.context.get_weight_records()
        queries = (
            Query(client_id, ModeQuery(name=name, values=values), weight_records)
            for client_id, values in arguments.items()
        )
        replies = dict(
            self.context.client_manager.query_clients(QueryType.MODE, queries, ModeQuery, step=name)
        )
        answers = {}
        for client_id, reply in replies.items():
            if isinstance(reply, Fault):
                raise RunError(f"client {client_id} could not answer {name}: {reply.reason}")
            answers[client_id] = reply.values
        return answers
