"""`strategy=scaffold`: stochastic controlled averaging."""

from dataclasses import replace

import numpy as np
import torch

from fl_crypt.config.schema import Positive
from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.models.device_arrays import to_device_of, to_float32, to_host, to_tensor
from fl_crypt.models.flat import Layout
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Values

_VARIATE_CHANGE_BOUND = 256  # for secure aggregation; see `Field`


class Scaffold(Strategy):
    """Corrects client drift with control variates (Karimireddy et al. 2020).

    A client's variate is the mean of its uncorrected gradients in its last local round. Under plain
    SGD that is the paper's option II, and it remains valid with momentum, Adam or a schedule.

    Args:
        server_learning_rate: The factor on the mean update.
    """

    steps_on_device = True

    def __init__(self, server_learning_rate: Positive = 1.0) -> None:
        self._server_learning_rate = server_learning_rate

    def channel(self, layout: Layout) -> Channel:
        fields = super().channel(layout).up
        change_field = replace(fields["update"], bound=_VARIATE_CHANGE_BOUND)
        return Channel(
            up={**fields, "variate_change": change_field}, down={"variate": fields["update"]}
        )

    def send(self, server_round: ServerRound, client_id: int) -> Values:
        if "variate" not in server_round.state:
            server_round.state["variate"] = np.zeros_like(server_round.weights.parameters)
        return {"variate": server_round.state["variate"]}

    def contribute_cohort(self, cohort: Cohort) -> Values:
        shape = (len(cohort.local_rounds), cohort.layout.parameters)
        old_variates = torch.zeros(shape, device=cohort.device)
        for row, local_round in enumerate(cohort.local_rounds):
            if "variate" in local_round.state:
                old_variates[row].copy_(to_tensor(local_round.state["variate"]))
        terms = cohort.request_terms()
        terms.correction = -old_variates
        for row, local_round in enumerate(cohort.local_rounds):
            terms.correction[row].add_(to_tensor(local_round.received["variate"], cohort.device))
        terms.gradient_sums = torch.zeros_like(old_variates)

        updates = super().contribute_cohort(cohort)

        variates = terms.gradient_sums.div_(cohort.to_column(np.maximum(terms.step_counts, 1)))
        for local_round, variate in zip(cohort.local_rounds, to_host(variates), strict=True):
            local_round.state["variate"] = variate
        changes = (variates - old_variates).mul_(cohort.to_column(cohort.example_counts))
        return updates | {"variate_change": changes}

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        # Divide by the images of all clients, sampled or not, so that the server's variate remains
        # the weighted mean of theirs.
        variate = total.pop("variate_change")
        variate /= to_device_of(float(sum(server_round.examples)), variate)
        variate += to_device_of(server_round.state["variate"], variate)
        server_round.state["variate"] = to_float32(variate)
        total["update"] *= self._server_learning_rate
        return super().step(server_round, total)
