"""`runtime=multiprocess`: a SuperLink and one SuperNode per client, on this machine."""

from collections.abc import Sequence

from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Dataset
from fl_crypt.runs.results import Results
from fl_crypt.runtimes.base import Runtime, build_run_config
from fl_crypt.runtimes.deployment.loopback import (
    LoopbackSuperLink,
    NodeConfig,
    Port,
    start_supernodes,
)
from fl_crypt.runtimes.deployment.workspace import Workspace
from fl_crypt.runtimes.preflight import prepare_models, prepare_shards
from fl_crypt.runtimes.resources import get_max_client_count
from fl_crypt.system import files
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger


class Multiprocess(Runtime):
    """Runs each client behind its own SuperNode, which is given only that client's shard.

    Args:
        port: The SuperLink's loopback port. None selects a free one.
    """

    def __init__(self, port: Port | None) -> None:
        self._port = port

    def get_default_thread_count(self, config: Config, core_count: int) -> int:
        return max(1, core_count // config.federation.clients)

    def run(self, config: Config, *, directory_exists: bool) -> Results:
        timeout = config.federation.connect_timeout
        with Workspace() as workspace:
            superlink = LoopbackSuperLink(workspace, self._port, timeout, simulation=False)
            shards = prepare_shards(config)
            max_client_count = get_max_client_count(prepare_models(config, shards[0]))
            if len(shards) > max_client_count:
                raise InputError(
                    f"runtime=multiprocess runs all federation.clients={len(shards)} clients"
                    f" concurrently, but only about {max_client_count} fit in the free memory; use"
                    " fewer clients, or runtime=simulation"
                )
            node_configs = _write_shards(workspace, shards)

            connection = superlink.connect()
            logger.info(
                "Starting %d SuperNodes for the SuperLink on %s", len(shards), connection.address
            )
            start_supernodes(workspace, connection, node_configs, timeout)
            run_config = build_run_config(
                config, directory_exists=directory_exists, relay=True, piggyback_evaluation=True
            )
            run_id = connection.submit_run(run_config)
            return connection.wait_for_results(run_id, superlink.check_alive)


def _write_shards(workspace: Workspace, shards: Sequence[Dataset]) -> list[NodeConfig]:
    """Write each shard to a private directory, and return the config of the node that reads it."""
    node_configs: list[NodeConfig] = []
    for client_id, shard in enumerate(shards):
        directory = files.create_private_directory(workspace.directory / f"shard-{client_id}")
        shard.write(directory)
        node_configs.append(
            {"partition-id": client_id, "shard": str(directory), "trust-jobs": True}
        )
    return node_configs
