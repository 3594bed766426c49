"""Checks that the servers which a test started on loopback require authentication."""

import socket
import ssl
from contextlib import suppress

import grpc
import httpx
import psutil
import pytest
from flwr.proto.control_pb2 import ListRunsRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from helpers import find_files_containing

_CONTROL_ROUTES = ["start-run", "list-runs", "stop-run", "stream-logs", "register-node"]


def build_remote_overrides(server_directory, port):
    """Return the overrides that submit a run to the server on this loopback `port`."""
    return [
        "runtime=remote",
        f"runtime.address=127.0.0.1:{port}",
        f"runtime.root_certificates={server_directory}/server.crt",
        f"runtime.token_file={server_directory}/token",
        "federation.secure=false",  # these federations have fewer than three sites
    ]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def get_command_lines(processes):
    """Return the command line of each process that is still alive, by process."""
    command_lines = {}
    for process in processes:
        with suppress(psutil.Error):
            command_lines[process] = " ".join(process.cmdline())
    return command_lines


def assert_flower_requires_auth(processes, server_directory, run_directory):
    """Assert that the SuperLink and SuperNodes in `processes` need a token, and never leak it."""
    certificate = server_directory / "server.crt"
    token_path = server_directory / "token"
    token = token_path.read_text().strip()
    (superlink_port,) = _find_listening_ports(processes, "flower.superlink", " server ")
    superlink_url = f"https://127.0.0.1:{superlink_port}/v1"

    def call_control_api(route, provided_token):
        url = f"{superlink_url}/control/{route}"
        return _post_request(url, ListRunsRequest(), certificate, provided_token).status_code

    assert call_control_api("list-runs", token) == 200
    for route in _CONTROL_ROUTES:
        for invalid_token in (None, "0" * 64, token[:-1]):
            assert call_control_api(route, invalid_token) == 401
    supernode_ports = _find_listening_ports(processes, "flower.supernode", " site ")
    supernode_urls = [f"http://127.0.0.1:{port}/v1" for port in supernode_ports]
    for url in (superlink_url, *supernode_urls):
        response = _post_request(f"{url}/runtime/acquire-task", AcquireTaskRequest(), certificate)
        assert response.status_code == 401

    command_lines = get_command_lines(processes).values()
    assert any("flower.serverapp_process" in line for line in command_lines), "no app is running"
    assert not [line for line in command_lines if token in line or "--token" in line]
    assert not find_files_containing(run_directory, [token.encode()])
    assert find_files_containing(server_directory, [token.encode()]) == [token_path]


def assert_ray_requires_auth(processes, worker):
    """Assert that Ray's GCS in `processes` needs `worker`'s token, which is in no command line."""
    token = worker.environ()["RAY_AUTH_TOKEN"]
    assert not [line for line in get_command_lines(processes).values() if token in line]
    (port,) = _find_listening_ports(processes, "gcs_server")
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        list_nodes = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
        assert list_nodes(b"", timeout=30, metadata=[("authorization", f"Bearer {token}")])
        with pytest.raises(grpc.RpcError) as error_info:
            list_nodes(b"", timeout=30)
    assert error_info.value.code() == grpc.StatusCode.UNAUTHENTICATED


def _post_request(url, request, certificate, token=None):
    headers = {"content-type": "application/protobuf"}
    if token:
        headers["authorization"] = f"Bearer {token}"
    ssl_context = ssl.create_default_context(cafile=certificate)
    body = request.SerializeToString()
    return httpx.post(url, content=body, headers=headers, verify=ssl_context, trust_env=False)


def _find_listening_ports(processes, *substrings):
    """Return the listening ports of the `processes` whose command line has any of `substrings`."""
    return [
        connection.laddr.port
        for process, command_line in get_command_lines(processes).items()
        if any(substring in command_line for substring in substrings)
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]
