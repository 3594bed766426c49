"""`strategy=local`: the baseline without collaboration."""

from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.models.flat import Layout
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Values


class Local(Strategy):
    """Each client trains a personalised model on its own images, and sends no update."""

    personal = True
    steps_on_device = True
    shares_first_head = False

    def channel(self, layout: Layout) -> Channel:
        return Channel({})

    def contribute_cohort(self, cohort: Cohort) -> Values:
        train_personalized_models(cohort)
        return {}

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        return server_round.weights


def train_personalized_models(cohort: Cohort) -> None:
    """Train and store each client's personalised model, which starts as the global model."""
    cohort.use_personal()
    cohort.train()
    cohort.keep_personal()
