"""Validation that DP-SGD's guarantee covers everything that a client sends."""

from torch import nn

from fl_crypt.cipher.vit import STANDARD_VIT_TYPES
from fl_crypt.config.schema import Config
from fl_crypt.models import flat
from fl_crypt.modes import VIT, ClientMode
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import ClientRejectedError


def validate_dp_compatibility(config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
    """Reject a run in which a client would send data-dependent values that DP-SGD does not cover.

    The server calls this before training, and each client before every local round.

    Args:
        config: The run's config.
        mode: The client mode that trains the models.
        models: The run's models, by stage.

    Raises:
        ClientRejectedError: If such a value exists. The message names it.
    """
    vit = models[VIT]
    if not mode.trains_privately():
        uncovered = "this client mode's training; use client=plain"
    elif config.train.head_start:
        uncovered = "the LDA head's feature statistics; set train.head_start=false"
    elif config.train.loss != "cross_entropy":
        uncovered = f"the label counts in train.loss={config.train.loss}; use cross_entropy"
    elif flat.get_persistent_buffers(vit):
        uncovered = "this model's buffers, such as BatchNorm's statistics; use a ViT or DeiT"
    elif type(vit) not in STANDARD_VIT_TYPES:
        uncovered = f"a {type(vit).__name__}; use a standard ViT or DeiT"
    else:
        return
    raise ClientRejectedError(
        f"the epsilon of privacy=dp_sgd would not cover {uncovered}",
        code=ErrorCode.NOT_COVERED_BY_DP,
    )
