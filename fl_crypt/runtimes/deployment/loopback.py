"""A temporary federation on loopback: a SuperLink and SuperNodes, with TLS and authentication."""

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import tomli_w
from pydantic import Field

from fl_crypt.runtimes import LOOPBACK
from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.connection import SuperLinkConnection
from fl_crypt.runtimes.deployment.workspace import Command, ServiceProcess, Workspace
from fl_crypt.system import environment, files

Port = Annotated[int, Field(gt=0, lt=65536)]
NodeConfig = Mapping[str, str | int]

_SUPERLINK_PROGRAM = (sys.executable, "-m", "fl_crypt.runtimes.flower.superlink")
_SUPERNODE_PROGRAM = (sys.executable, "-m", "fl_crypt.runtimes.flower.supernode")


class LoopbackSuperLink:
    """A SuperLink with a new certificate and token, which lives as long as its workspace.

    The constructor starts the process without waiting, so the caller can work while it loads.

    Args:
        workspace: Owns the process and its credentials.
        port: The port to listen on. None selects a free one.
        timeout: The time limit, in seconds, of its start and of each call to it.
        simulation: Whether it simulates its clients, instead of accepting SuperNodes.
        program: The executable. Flower's `flower-superlink` takes the same arguments.
    """

    def __init__(
        self,
        workspace: Workspace,
        port: int | None,
        timeout: float,
        *,
        simulation: bool,
        program: Command = _SUPERLINK_PROGRAM,
    ) -> None:
        self._workspace = workspace
        self._timeout = timeout
        self._certificate_path = credentials.write_certificate(workspace.directory)
        self._token = credentials.write_token(workspace.directory)

        def build_command(port: int) -> Command:
            return [
                *program,
                *("--host", LOOPBACK),
                *("--port", str(port)),
                *credentials.build_tls_arguments(workspace.directory),
                "--simulation" if simulation else "--enable-supernode-auth",
            ]

        self._process = ServiceProcess(workspace, "SuperLink", build_command, port)

    def connect(self) -> SuperLinkConnection:
        """Wait until the SuperLink listens, and return an authenticated connection to it."""
        self._process.wait_until_ready(self._timeout)
        address = f"{LOOPBACK}:{self._process.port}"
        return SuperLinkConnection(
            self._workspace, address, self._certificate_path, self._timeout, self._token
        )

    def check_alive(self) -> None:
        """Raise RunError if the SuperLink has exited."""
        self._process.check_alive()


def start_supernodes(
    workspace: Workspace,
    connection: SuperLinkConnection,
    node_configs: Sequence[NodeConfig],
    timeout: float,
    program: Command = _SUPERNODE_PROGRAM,
) -> None:
    """Register and start one SuperNode per node config, and wait until all are ready.

    Args:
        workspace: Owns the processes and their keys.
        connection: The SuperLink that they join.
        node_configs: The node config of each SuperNode.
        timeout: The time limit, in seconds, of each SuperNode's start.
        program: The executable. Flower's `flower-supernode` takes the same arguments.
    """

    def register_and_start(index: int, node_config: NodeConfig) -> None:
        directory = files.create_private_directory(workspace.directory / f"node-{index}")
        private_key_path, public_key_path = credentials.write_node_key(directory)
        connection.register_node(public_key_path)
        node = start_supernode(
            workspace, connection, directory, private_key_path, node_config, program
        )
        node.wait_until_ready(timeout)

    executor = ThreadPoolExecutor(environment.count_usable_cores())
    try:
        list(executor.map(register_and_start, range(len(node_configs)), node_configs))
    finally:
        executor.shutdown(cancel_futures=True)


def start_supernode(
    workspace: Workspace,
    connection: SuperLinkConnection,
    directory: Path,
    private_key_path: Path,
    node_config: NodeConfig,
    program: Command = _SUPERNODE_PROGRAM,
) -> ServiceProcess:
    """Start a SuperNode, without registering it or waiting for it.

    Args:
        workspace: Owns the process.
        connection: The SuperLink that it joins.
        directory: Receives the node config file. Its name identifies the node's log.
        private_key_path: The key with which the node signs its requests.
        node_config: The node config.
        program: The executable. Flower's `flower-supernode` takes the same arguments.
    """
    config_path = directory / "node.toml"  # unlike an argument, a file needs no quoting of paths
    config_path.write_bytes(tomli_w.dumps(node_config).encode())

    def build_command(port: int) -> Command:
        return [
            *program,
            *("--superlink", connection.address),
            *("--port", str(port)),
            *("--root-certificates", str(connection.certificate_path)),
            *("--auth-supernode-private-key", private_key_path),
            *("--node-config", config_path),
        ]

    return ServiceProcess(workspace, f"SuperNode {directory.name}", build_command, port=None)
