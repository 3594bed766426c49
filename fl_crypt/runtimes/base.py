"""The interface of a runtime, and the run config that it passes to the ServerApp."""

from abc import ABC, abstractmethod
from dataclasses import replace

from fl_crypt.config.schema import Config, config_to_json
from fl_crypt.runs.results import Results
from fl_crypt.system import environment
from fl_crypt.system.logs import take_startup_log

SERVER_APP = "strategies.app:app"
CLIENT_APP = "clients.app:app"
COHORT_APP = "clients.cohort_app:run_cohort_task"


class Runtime(ABC):
    """Launches the server and the clients, and transports their messages.

    Attributes:
        on_this_machine: Whether the run directory, the data and the keystores are on the
            launcher's machine.
    """

    on_this_machine = True

    @abstractmethod
    def run(self, config: Config, *, directory_exists: bool) -> Results:
        """Execute a run to its end, and return its results.

        Args:
            config: The run's config.
            directory_exists: Whether the run directory has been created. If false, the server
                creates it.

        Raises:
            FlCryptError: If the run is rejected or fails.
        """

    def resolve_threads(self, config: Config) -> Config:
        """Return `config` with `train.threads` set.

        Results depend on the thread count, so it is stored with the run, and a resume reuses it.
        """
        core_count = environment.count_usable_cores()
        thread_count = config.train.threads or self.get_default_thread_count(config, core_count)
        return replace_thread_count(config, thread_count)

    def get_default_thread_count(self, config: Config, core_count: int) -> int:
        """Return the number of threads per client for a config without `train.threads`."""
        return core_count


def replace_thread_count(config: Config, thread_count: int) -> Config:
    """Return a copy of `config` whose `train.threads` is `thread_count`."""
    return replace(config, train=replace(config.train, threads=thread_count))


def build_run_config(
    config: Config, *, directory_exists: bool, relay: bool, piggyback_evaluation: bool
) -> dict[str, str | bool]:
    """Return Flower's run config. Every client can read it, so it must contain no secret.

    Args:
        config: The run's config.
        directory_exists: See `Runtime.run`.
        relay: Whether the ServerApp runs in another process, and must relay its log and results.
        piggyback_evaluation: Whether a round's evaluation shares the next round's train message,
            so that the weights are transmitted once per round.
    """
    return {
        "config": config_to_json(config),
        "directory-exists": directory_exists,
        "relay": relay,
        "piggyback-evaluation": piggyback_evaluation,
        "startup-log": take_startup_log(),
    }
