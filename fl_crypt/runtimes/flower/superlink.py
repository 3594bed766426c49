"""`superlink ARGUMENT...` is `flower-superlink` with token authentication.

The token is the one in the directory FLWR_HOME.
"""

import hmac
import os
import secrets
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from logging import WARNING
from pathlib import Path

import uvicorn
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.common.constant import (
    ACCESS_TOKEN_KEY,
    HEARTBEAT_DEFAULT_INTERVAL,
    ISOLATION_MODE_PROCESS,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
)
from flwr.supercore.auth.typing import AccountInfo
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet import node_auth

from fl_crypt.runtimes import LOOPBACK
from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.flower import patch_attribute
from fl_crypt.runtimes.flower.lost_messages import discard_abandoned_messages
from fl_crypt.runtimes.flower.task_executor import generate_superexec_secret, start_task_executor

# The package exports a function of the same name, which an import statement would return.
_flower_superlink = import_module("flwr.superlink.cli.flower_superlink")

_MAX_CLOCK_SKEW_SECONDS = 300  # Flower allows 5, and a site whose clock is further ahead exits
_RAY_TOKEN_BYTES = 32

_Metadata = Sequence[tuple[str, str | bytes]]


class TokenAuthPlugin(NoOpControlAuthnPlugin):
    """Authenticates every holder of one token as the default account of an open SuperLink."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def validate_tokens_in_metadata(self, metadata: _Metadata) -> tuple[bool, AccountInfo | None]:
        """Return whether `metadata` contains the token, and the account if it does."""
        provided_token = str(dict(metadata).get(ACCESS_TOKEN_KEY, "")).encode()
        if hmac.compare_digest(provided_token, self._token):
            return super().validate_tokens_in_metadata(metadata)
        return False, None

    def refresh_tokens(self, metadata: _Metadata) -> tuple[None, None]:
        """Reject the request: the token does not expire, and the server issues no other."""
        return None, None


def run_superlink(
    arguments: Sequence[str], node_keys: Sequence[EllipticCurvePublicKey] = ()
) -> None:
    """Run a SuperLink until it is interrupted.

    Args:
        arguments: The arguments of `flower-superlink`. They must enable TLS.
        node_keys: The public keys of the SuperNodes to register at the start.
    """
    sys.argv[1:] = [*arguments, "--enable-supernode-auth"]  # Flower's parser reads only `sys.argv`
    token = credentials.read_token(Path(os.environ["FLWR_HOME"]) / credentials.TOKEN_FILE)
    config = replace(
        _flower_superlink._parse_superlink_lifespan_config(),
        authn_plugin=TokenAuthPlugin(token),
        isolation=ISOLATION_MODE_PROCESS,
        superexec_auth_secret=generate_superexec_secret(),
    )
    patch_attribute(node_auth, "SYSTEM_TIME_TOLERANCE", _MAX_CLOCK_SKEW_SECONDS)
    if os.environ.get("RAY_ADDRESS") == "local":  # an external cluster has its own token
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(_RAY_TOKEN_BYTES))

    app = create_app(config, _flower_superlink.SuperLinkLifespan)
    state = app.state.linkstate_factory.state()
    discard_abandoned_messages(state)
    for key_bytes in map(public_key_to_bytes, node_keys):
        state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key_bytes, HEARTBEAT_DEFAULT_INTERVAL)
    task_arguments = [
        *("--runtime-api-address", f"{LOOPBACK}:{config.port}"),
        *("--root-certificates", config.ssl_ca_certfile),
    ]
    start_task_executor(state, task_arguments)
    uvicorn.run(
        app,
        host=config.host,
        port=config.port,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        log_level=WARNING,
        timeout_graceful_shutdown=1,  # an open log stream would block the shutdown indefinitely
    )


if __name__ == "__main__":
    run_superlink(sys.argv[1:])
