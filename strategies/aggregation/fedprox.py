"""`strategy=fedprox`: FedAvg with a proximal term."""

from pydantic import NonNegativeFloat

from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import Strategy
from fl_crypt.protocol.channel import Values


class FedProx(Strategy):
    """Regularises local training towards the global weights (Li et al. 2020).

    Args:
        proximal_mu: The coefficient of the proximal term.
    """

    steps_on_device = True

    def __init__(self, proximal_mu: NonNegativeFloat) -> None:
        self._proximal_mu = proximal_mu

    def contribute_cohort(self, cohort: Cohort) -> Values:
        cohort.add_proximal_term([self._proximal_mu] * len(cohort.local_rounds))
        return super().contribute_cohort(cohort)
