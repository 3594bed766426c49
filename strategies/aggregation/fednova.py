"""`strategy=fednova`: normalised averaging."""

from fl_crypt.config.schema import Config
from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.models.flat import Layout
from fl_crypt.modes import VIT
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Field, Values


class FedNova(Strategy):
    """Normalises each update by its local steps, so more steps add no weight (Wang et al. 2020)."""

    steps_on_device = True

    def __init__(self, config: Config) -> None:
        self._momentum = config.train.momentum if config.train.optimizer == "sgd" else 0.0

    def channel(self, layout: Layout) -> Channel:
        return Channel({**super().channel(layout).up, "effective_steps": Field()})

    def contribute_cohort(self, cohort: Cohort) -> Values:
        terms = cohort.request_terms()
        updates = super().contribute_cohort(cohort)
        momentum = self._momentum if cohort.local_rounds[0].stage == VIT else 0.0
        effective_steps = [
            _count_effective_steps(max(step_count, 1), momentum) for step_count in terms.step_counts
        ]
        updates["update"] /= cohort.to_column(effective_steps)
        return updates | {"effective_steps": cohort.example_counts * effective_steps}

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        total["update"] *= total["effective_steps"] / total["examples"]
        return super().step(server_round, total)


def _count_effective_steps(step_count: int, momentum: float) -> float:
    """Return the paper's |a|: the sum of the coefficients of all gradients in the update."""
    return (step_count - momentum * (1 - momentum**step_count) / (1 - momentum)) / (1 - momentum)
