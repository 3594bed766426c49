"""`supernode ARGUMENT...` is `flower-supernode`, restricted to running the installed fl-crypt."""

import socket
import threading
import time
from collections.abc import Callable
from importlib import import_module
from logging import WARNING
from typing import Any, cast

import httpx
import uvicorn
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import UserConfig
from flwr.common.constant import ISOLATION_MODE_PROCESS
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.main import create_app
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState

from fl_crypt.runtimes import LOOPBACK
from fl_crypt.runtimes.flower import patch_attribute, shorten_pull_backoff
from fl_crypt.runtimes.flower.persistent_worker import PersistentWorker
from fl_crypt.runtimes.flower.task_executor import generate_superexec_secret
from fl_crypt.system.errors import RunError

# The poll interval is a fraction of the time since the last message. Flower always waits 3 s.
_POLL_BACKOFF_FACTOR = 0.1
_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 3.0
_STOP_TIMEOUT_SECONDS = 2.0  # Flower forces an exit 5 s after the node has stopped


class _RecordingAuthInterceptor(NodeAuthHttpInterceptor):
    """Signs requests, and records their outcomes.

    Flower exits with code 0 both when it is interrupted and when the SuperLink rejects the node.
    """

    was_accepted = False
    was_rejected = False

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        response = super().intercept(context, call_next)
        self.was_accepted |= response.is_success
        self.was_rejected |= response.status_code == httpx.codes.UNAUTHORIZED
        return response


def run_supernode(
    address: str,
    certificate: bytes,
    private_key: EllipticCurvePrivateKey,
    node_config: UserConfig,
    port: int,
) -> None:
    """Run a SuperNode, and return if the SuperLink drops it, as it does when it restarts.

    Args:
        address: The SuperLink's HOST:PORT.
        certificate: The SuperLink's certificate, in PEM format.
        private_key: The key with which the node signs its requests.
        node_config: The node config that the ClientApp receives.
        port: The loopback port on which the node serves its worker. 0 selects a free one.

    Raises:
        RunError: If the SuperLink never accepted the node.
        SystemExit: If the node was interrupted.
    """
    state_factory = NodeStateFactory(objectstore_factory=ObjectStoreFactory())
    runtime_api_address, stop_runtime_api = _start_runtime_api(state_factory, port)
    worker = PersistentWorker(cast(InMemoryNodeState, state_factory.state()), runtime_api_address)
    _patch_message_loop(worker)
    shorten_pull_backoff(start_client_internal)
    interceptor = _RecordingAuthInterceptor(private_key, private_key.public_key())
    patch_attribute(fleet_http_connection, "NodeAuthHttpInterceptor", lambda *_: interceptor)
    try:
        start_client_internal.start_client_internal(
            state_factory=state_factory,
            server_address=address,
            node_config=node_config,
            root_certificates=certificate,
            authentication_keys=(private_key, private_key.public_key()),
            isolation=ISOLATION_MODE_PROCESS,
        )
    except SystemExit as system_exit:
        was_interrupted = not system_exit.code and not interceptor.was_rejected
        if was_interrupted:
            raise
        if not interceptor.was_accepted:
            raise RunError(
                f"the server at {address} did not admit this site. Check that the invitation is"
                " the latest one and is not in use (a killed site stays connected for a minute),"
                " and that this machine's clock is within five minutes of the server's"
            ) from None
    finally:
        worker.close()
        stop_runtime_api()


def main() -> None:
    """Run a SuperNode with the command-line arguments of `flower-supernode`."""
    flower_supernode = import_module("flwr.supernode.cli.flower_supernode")
    config = flower_supernode._parse_supernode_lifespan_config()
    private_key, _ = config.authentication_keys
    run_supernode(
        config.server_address,
        config.root_certificates,
        private_key,
        config.node_config,
        config.port,
    )


def _start_runtime_api(
    state_factory: NodeStateFactory, port: int
) -> tuple[str, Callable[[], None]]:
    """Serve the node's Runtime API on loopback, and return its address and a function to stop it.

    The process can crash if the server's thread still runs while the interpreter shuts down.
    """
    listener = socket.create_server((LOOPBACK, port))
    # Nagle's algorithm would delay each call by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    app = create_app(state_factory, superexec_auth_secret=generate_superexec_secret())
    server = uvicorn.Server(uvicorn.Config(app, log_level=WARNING))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()

    def stop_server() -> None:
        server.should_exit = True
        thread.join(_STOP_TIMEOUT_SECONDS)

    return f"{LOOPBACK}:{listener.getsockname()[1]}", stop_server


def _patch_message_loop(worker: PersistentWorker) -> None:
    """Make each pull of Flower's loop block until a message has arrived and has been handled.

    The loop then always finds a reply to push, and never reaches its fixed sleeps.
    """
    pull_message = start_client_internal._pull_and_store_message

    def pull_and_handle_message(**arguments: Any) -> int:
        start_time = time.monotonic()
        while (run_id := pull_message(**arguments)) is None:
            interval = (time.monotonic() - start_time) * _POLL_BACKOFF_FACTOR
            time.sleep(min(max(interval, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))
        worker.run_pending_task(run_id)
        return run_id

    patch_attribute(start_client_internal, "_pull_and_store_message", pull_and_handle_message)


if __name__ == "__main__":
    main()
