"""`strategy=fedper`: a global backbone with personalised heads."""

import torch
from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.models.device_arrays import create_zeros
from fl_crypt.models.flat import Layout
from fl_crypt.modes import ClientMode
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Field, Values
from fl_crypt.system.errors import InputError


class FedPer(Strategy):
    """Averages the backbone, while each client keeps its own head (Arivazhagan et al. 2019)."""

    personal = True
    steps_on_device = True

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        if config.train.mode == "head":
            raise InputError(
                "strategy=fedper shares nothing with train.mode=head; use full or lora"
            )

    def channel(self, layout: Layout) -> Channel:
        backbone_size = sum(part.stop - part.start for part in _list_backbone_slices(layout))
        return Channel({**super().channel(layout).up, "update": Field((backbone_size,), "float32")})

    def contribute_cohort(self, cohort: Cohort) -> Values:
        cohort.use_personal()
        updates = super().contribute_cohort(cohort)
        cohort.keep_personal(cohort.layout.head)
        parts = [updates["update"][:, columns] for columns in _list_backbone_slices(cohort.layout)]
        return updates | {"update": torch.cat(parts, dim=1)}

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        backbone_update = total.pop("update")
        full_update = create_zeros(server_round.layout.parameters, backbone_update)
        offset = 0
        for columns in _list_backbone_slices(server_round.layout):
            length = columns.stop - columns.start
            full_update[columns] = backbone_update[offset : offset + length]
            offset += length
        return super().step(server_round, total | {"update": full_update})


def _list_backbone_slices(layout: Layout) -> list[slice]:
    """Return the slices of the flat parameters that are outside the head."""
    return [columns for name, columns in layout.places.items() if name not in layout.head]
