"""`clientapp_process ADDRESS PARENT_PID` handles a SuperNode's messages, one per token on stdin.

It replaces Flower's `flwr-clientapp`, which exits after one message. It runs the installed
ClientApp, and never unpacks the app bundle.
"""

import pkgutil
import sys

from flwr.common.constant import SubStatus
from flwr.common.serde import context_to_proto
from flwr.proto.runtime_pb2 import PushTaskOutputRequest
from flwr.supercore.app_utils import start_parent_process_monitor
from flwr.supercore.exit import register_signal_handlers
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, RuntimeVersionHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.telemetry import EventType
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message

from fl_crypt.runtimes.base import CLIENT_APP
from fl_crypt.runtimes.grid import call_client_app
from fl_crypt.system.process_state import claim_process


def main(address: str, parent_pid: str) -> None:
    """Run tasks until the SuperNode closes stdin or exits.

    Args:
        address: The loopback HOST:PORT of the SuperNode's Runtime API.
        parent_pid: The SuperNode's process ID.
    """
    claim_process()
    register_signal_handlers(EventType.FLWR_CLIENTAPP_RUN_LEAVE)
    start_parent_process_monitor(int(parent_pid))
    for line in sys.stdin:
        _run_task(address, token=line.strip())


def _run_task(address: str, token: str) -> None:
    """Pull the message of the task that `token` authorises, and push the ClientApp's reply."""
    interceptors: list[ProtobufClientInterceptor] = [
        RuntimeVersionHttpInterceptor(component_name="flwr-clientapp"),
        RuntimeTokenHttpInterceptor(token),
    ]
    with RuntimeHttpClient.from_server_address(
        address,
        insecure=True,
        root_certificates=None,
        interceptors=interceptors,
        retry_invoker=make_simple_http_retry_invoker(),  # the SuperNode closes idle connections
    ) as runtime_client:
        message, context, _run, _bundle = pull_task_input(runtime_client)
        reply = call_client_app(pkgutil.resolve_name(CLIENT_APP), message, context)
        del message  # free the received weights before the reply is serialised
        sub_status = SubStatus.FAILED if reply.has_error() else SubStatus.COMPLETED
        push_message(runtime_client, reply, context)
        request = PushTaskOutputRequest(context=context_to_proto(context), sub_status=sub_status)
        runtime_client.PushTaskOutput(request)


if __name__ == "__main__":
    main(*sys.argv[1:])
