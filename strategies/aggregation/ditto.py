"""`strategy=ditto`: personalised models that are regularised towards the global model."""

from pydantic import NonNegativeFloat
from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import Strategy
from fl_crypt.modes import ClientMode
from fl_crypt.protocol.channel import Values
from fl_crypt.system.errors import InputError
from strategies.aggregation.local import train_personalized_models


class Ditto(Strategy):
    """FedAvg, plus a personalised model on each client with a proximal term (Li et al. 2021).

    Args:
        pull: The regularisation strength, the paper's lambda.
    """

    personal = True
    steps_on_device = True

    def __init__(self, pull: NonNegativeFloat) -> None:
        self._regularization_strength = pull

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        if config.privacy:
            raise InputError(
                "strategy=ditto trains twice in a round, but the budget of privacy=dp_sgd assumes"
                " once; choose another strategy"
            )

    def contribute_cohort(self, cohort: Cohort) -> Values:
        updates = super().contribute_cohort(cohort)
        cohort.reset_models()
        cohort.add_proximal_term([self._regularization_strength] * len(cohort.local_rounds))
        train_personalized_models(cohort)
        return updates
