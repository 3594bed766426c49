"""`runtime=remote`: submitting a run to a SuperLink that is already running."""

from pathlib import Path

from fl_crypt.config.schema import Config
from fl_crypt.runs.results import Results
from fl_crypt.runtimes.base import Runtime, build_run_config
from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.connection import SuperLinkConnection
from fl_crypt.runtimes.deployment.workspace import Workspace
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger


class Remote(Runtime):
    """Submits the run to a federation's server. The config's other paths refer to that host.

    Args:
        address: The SuperLink's HOST:PORT.
        root_certificates: The local path of the SuperLink's certificate. None uses the default
            certificate authorities.
        simulation: The options of `flwr run --federation-config`, for a SuperLink that simulates
            its clients; None for one with real SuperNodes.
        token_file: The local path of the SuperLink's token, so that the token itself is never in
            a config. None for a SuperLink without authentication.
    """

    on_this_machine = False

    def __init__(
        self,
        address: str,
        root_certificates: str | None,
        simulation: str | None,
        token_file: str | None = None,
    ) -> None:
        self._address = address
        self._federation_config = simulation
        self._token = credentials.read_token(Path(token_file).expanduser()) if token_file else None
        self._certificate_path = None
        if root_certificates:
            self._certificate_path = Path(root_certificates).expanduser().absolute()
            if not self._certificate_path.is_file():
                raise InputError(
                    f"runtime.root_certificates={self._certificate_path} does not exist; copy"
                    f" {credentials.CERTIFICATE_FILE} from the server's directory"
                )

    def resolve_threads(self, config: Config) -> Config:
        return config  # each site counts its own cores

    def run(self, config: Config, *, directory_exists: bool) -> Results:
        timeout = config.federation.connect_timeout
        with Workspace() as workspace:
            connection = SuperLinkConnection(
                workspace, self._address, self._certificate_path, timeout, self._token
            )
            run_config = build_run_config(
                config,
                directory_exists=directory_exists,
                relay=True,
                piggyback_evaluation=not self._federation_config,
            )
            run_id = connection.submit_run(run_config, self._federation_config)
            logger.info("Submitted run %s to %s", run_id, self._address)
            try:
                return connection.wait_for_results(run_id)
            except BaseException:
                connection.stop_run(run_id)
                raise
