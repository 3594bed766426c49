"""The base class of hooks, which run on the server after the last round."""

from abc import ABC, abstractmethod

from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.modes import ClientMode
from strategies.state import ServerState


class Hook(ABC):
    """A step on the server after the last round. Hooks run in order, with the encryption first."""

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:  # noqa: B027
        """Validate the run before any training.

        Args:
            config: The run's settings.
            mode: The run's client mode.
            models: The initial model of each stage, by stage name, with any adapters merged.

        Raises:
            InputError: If `run` could not succeed.
        """

    @abstractmethod
    def run(self, server: ServerState) -> None:
        """Execute the hook, and add any results to `server.results`. Raise to fail the run.

        A resumed run calls this again, so it must be idempotent.
        """
