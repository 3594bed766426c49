"""The selection of each round's clients."""

from fl_crypt.config.schema import PERSONALIZE_ALL_KEY, Config
from fl_crypt.methods.factory import load_strategy
from fl_crypt.system.seeding import create_generator


class ClientSampler:
    """Samples clients as a function of the config alone, so a resumed run selects the same ones."""

    def __init__(self, config: Config) -> None:
        self._seed = config.seed
        self._client_count = config.federation.clients
        self._clients_per_round = config.federation.clients_per_round
        self._first_personal_round: int | None = None
        if config.strategy.get(PERSONALIZE_ALL_KEY):
            self._first_personal_round = load_strategy(config).first_personal_round

    def sample_clients(self, stage: str, round_number: int) -> list[int]:
        """Return the ids of the clients that train in a round of `stage`, in ascending order."""
        if self.requires_all_clients(round_number):
            return list(range(self._client_count))
        generator = create_generator(self._seed, stage, round_number, "sampling")
        client_ids = generator.choice(self._client_count, self._clients_per_round, replace=False)
        return sorted(client_ids.tolist())

    def requires_all_clients(self, round_number: int) -> bool:
        """Return whether this round creates the personalised models, so no client may miss it.

        From that round on, every client has a trained personalised model, whichever round is best.
        """
        return round_number == self._first_personal_round
