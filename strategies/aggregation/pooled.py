"""`strategy=pooled`: the centralised baseline."""

from dataclasses import replace

from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Split
from fl_crypt.data.shards import load_shards
from fl_crypt.methods.strategy import ClientRound, ServerRound, Strategy
from fl_crypt.modes import ClientMode
from fl_crypt.protocol.channel import Values
from fl_crypt.system.errors import InputError


class Pooled(Strategy):
    """One client trains on the union of all sampled shards. Every client still evaluates."""

    pools_turns = True

    def __init__(self, config: Config) -> None:
        self._config = config
        if config.is_remote:
            raise InputError("strategy=pooled needs all shards on one machine, not runtime=remote")

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        if config.privacy or config.federation.secure is True:
            raise InputError(
                "strategy=pooled centralises the images, so it supports neither privacy=dp_sgd nor"
                " federation.secure=true"
            )

    def trainers(self, server_round: ServerRound) -> list[int]:
        return server_round.clients[:1]

    def send(self, server_round: ServerRound, client_id: int) -> Values:
        return {"sampled": server_round.clients}

    def contribute(self, client_round: ClientRound) -> Values:
        shards = load_shards(self._config)
        splits = [shards[client_id].train for client_id in client_round.turn.received["sampled"]]
        pooled_round = replace(client_round.turn, data=Split.concatenate(splits))
        return super().contribute(replace(client_round, turn=pooled_round))
