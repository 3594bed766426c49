"""`fl-crypt server` and `fl-crypt site`. Each takes over the calling process until it stops."""

import os
import re
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import chdir, suppress
from pathlib import Path

import psutil
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from fl_crypt.config.schema import MAX_CLIENTS
from fl_crypt.runtimes import LOOPBACK
from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.connection import write_flower_config
from fl_crypt.runtimes.deployment.credentials import (
    CERTIFICATE_FILE,
    CERTIFICATE_KEY_FILE,
    TOKEN_FILE,
    SiteCredentials,
)
from fl_crypt.runtimes.deployment.workspace import (
    TEMPORARY_PREFIX,
    build_flower_environment,
    build_ray_environment,
    get_ray_temporary_root,
)
from fl_crypt.system import extras, files
from fl_crypt.system.errors import InputError

_ALL_INTERFACES = "0.0.0.0"
_ADDRESS_PATTERN = re.compile(r"(?P<host>[A-Za-z0-9.-]+):(?P<port>[0-9]{1,5})")
_MAX_PORT = 65535
_INVITATIONS_DIRECTORY = "invitations"


def run_server(directory: Path, address: str, site_count: int | None) -> None:
    """Run a SuperLink until it is interrupted.

    Args:
        directory: Keeps the certificate, the token and the invitations across restarts. It must
            be new, empty, or from an earlier start.
        address: The HOST:PORT at which the sites reach this machine.
        site_count: The number of invitations. None starts a SuperLink that simulates its clients.

    Raises:
        InputError: If an argument is invalid, or the port is in use.
    """
    host, port = _parse_address(address)
    if site_count is None:
        extras.require_extra("simulation", "--simulation")
    elif not 0 < site_count <= MAX_CLIENTS:
        raise InputError(f"--sites must be from 1 to {MAX_CLIENTS}, not {site_count}")
    interface = LOOPBACK if host in (LOOPBACK, "localhost") else _ALL_INTERFACES
    try:
        socket.create_server((interface, port)).close()
    except OSError as error:
        raise InputError(f"port {port} of --address cannot be used: {error.strerror}") from error
    directory = directory.expanduser().absolute()
    _prepare_server_directory(directory, host, port)
    node_keys = [
        _write_invitation(directory, address, client_id) for client_id in range(site_count or 0)
    ]

    arguments = ["--host", interface, "--port", str(port)]
    arguments += credentials.build_tls_arguments(directory)
    os.environ.update(build_flower_environment(directory))
    os.chdir(directory)  # Ray imports from here, and a relative output_dir resolves from here
    with tempfile.TemporaryDirectory(
        prefix=TEMPORARY_PREFIX, dir=get_ray_temporary_root()
    ) as ray_directory:
        if site_count is None:
            arguments.append("--simulation")
            if os.environ.get("RAY_ADDRESS", "local") == "local":
                os.environ.update(build_ray_environment(directory, Path(ray_directory)))
        from fl_crypt.runtimes.flower import superlink  # Flower reads its environment on import

        if site_count:
            invitations = directory / _INVITATIONS_DIRECTORY
            print(f"Send each site its own file from {invitations}, over a private channel.")
        print(
            f"Submit with: fl-crypt run runtime=remote runtime.address={address}"
            f" runtime.root_certificates={directory / CERTIFICATE_FILE}"
            f" runtime.token_file={directory / TOKEN_FILE}",
            flush=True,
        )
        superlink.run_superlink(arguments, node_keys)


def run_site(
    site_credentials: SiteCredentials, node_config: Mapping[str, str | float | bool]
) -> None:
    """Run a SuperNode until it is interrupted, and reconnect whenever the server restarts.

    Args:
        site_credentials: The server's invitation, which also assigns the `partition-id`.
        node_config: The site's paths and its policy.

    Raises:
        RunError: If the server rejects the credentials.
    """
    # The working directory is empty, so a relative path in a run's config matches no file.
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX) as home, chdir(home):
        os.environ.update(build_flower_environment(Path(home)))
        from fl_crypt.runtimes.flower import supernode  # Flower reads its environment on import

        supernode.run_supernode(
            address=site_credentials.address,
            certificate=site_credentials.certificate.encode(),
            private_key=site_credentials.load_private_key(),
            node_config={**node_config, "partition-id": site_credentials.client},
            port=0,
        )
    print("Disconnected from the server; reconnecting.", flush=True)
    _restart_process()  # Flower cannot start a second node in one process


def _restart_process() -> None:
    """Kill this process's descendants, and replace it with a new run of its command."""
    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _parse_address(address: str) -> tuple[str, int]:
    match = _ADDRESS_PATTERN.fullmatch(address)
    if not match or not 0 < int(match["port"]) <= _MAX_PORT or match["host"] == _ALL_INTERFACES:
        raise InputError(
            f"--address {address} must be the HOST:PORT at which the sites reach this machine,"
            " with a DNS name or an IPv4 address"
        )
    return match["host"], int(match["port"])


def _prepare_server_directory(directory: Path, host: str, port: int) -> None:
    """Create the missing credentials, and configure the `flwr` command for this server."""
    certificate_path = directory / CERTIFICATE_FILE
    key_path = directory / CERTIFICATE_KEY_FILE
    token_path = directory / TOKEN_FILE
    if not token_path.exists() and not key_path.exists():
        if directory.exists() and (directory.is_file() or any(directory.iterdir())):
            raise InputError(f"{directory} is not a server directory; name a new or an empty one")
        files.create_private_directory(directory)
    if not (certificate_path.exists() and key_path.exists()):
        credentials.write_certificate(directory, host)
    elif not all(
        credentials.is_certificate_for(certificate_path, name) for name in (host, LOOPBACK)
    ):
        raise InputError(
            f"{certificate_path} is not a certificate for {host} and {LOOPBACK}; remove it to"
            " generate a new one, and send the invitations again"
        )
    if not token_path.exists():
        credentials.write_token(directory)
    token = credentials.read_token(token_path)
    write_flower_config(directory, f"{LOOPBACK}:{port}", certificate_path, token)


def _write_invitation(directory: Path, address: str, client_id: int) -> EllipticCurvePublicKey:
    """Write a site's invitation, and return its public key. An existing key is reused."""
    path = directory / _INVITATIONS_DIRECTORY / f"site-{client_id}.toml"
    if path.exists():
        private_key = SiteCredentials.read(path).load_private_key()
    else:
        private_key = credentials.generate_node_key()
    site_credentials = SiteCredentials(
        address=address,
        client=client_id,
        certificate=(directory / CERTIFICATE_FILE).read_text(),
        key=credentials.serialize_node_key(private_key).decode(),
    )
    site_credentials.write(path)
    return private_key.public_key()
