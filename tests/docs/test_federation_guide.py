"""A server and a site on loopback, started by the federation guide's commands, and their guards."""

import re
import signal
import sys
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from auth_checks import (
    assert_flower_requires_auth,
    build_remote_overrides,
    get_command_lines,
    is_listening,
)
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode import node_auth_http_interceptor
from flwr.supernode.fleet_http_client import FleetHttpClient
from helpers import (
    CLI_PATH,
    REPOSITORY_ROOT,
    SUPPORT_DIRECTORY,
    TinyRunner,
    build_sleeping_overrides,
    find_files_containing,
    wait_for_exit,
    wait_until,
    write_class_directories,
)

from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.credentials import SiteCredentials
from fl_crypt.runtimes.deployment.workspace import find_free_port
from fl_crypt.system.errors import InputError

pytestmark = pytest.mark.slow

# A Flower app whose server queries one node, and whose client code must never run at a site.
FOREIGN_SERVER_APP = """
import time
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()

@server.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.5)
    (reply,) = grid.send_and_receive([Message(RecordDict(), nodes[0], "query.foreign")])
    Path({reply!r}).write_text(reply.error.reason if reply.has_error() else "answered")
"""
FOREIGN_CLIENT_APP = """
from pathlib import Path
from flwr.clientapp import ClientApp

Path({flag!r}).touch()
app = ClientApp()
"""


class GuideDeployment:
    """The guide's commands, adapted to loopback and a temporary directory, and their processes."""

    def __init__(self, directory):
        self.runner = TinyRunner(directory)
        self.port = find_free_port()
        self.server_directory = directory / "server"
        self.processes = {}
        text = (REPOSITORY_ROOT / "docs/guides/federation.md").read_text()
        replacements = {
            "server.example.org:8000": f"127.0.0.1:{self.port}",
            "/srv/study": str(self.server_directory),
            "/data/": f"{directory}/",
            "site site-0.toml": f"site {self.server_directory}/invitations/site-0.toml",
            "--sites 1": "--sites 2",  # the tests themselves connect as the second site
            "data=folder": "data=folder client=seda client.ensemble.rounds=1",
        }
        for old, new in replacements.items():
            assert old in text
            text = text.replace(old, new)
        commands = re.findall(r"```sh\n(.*?)[ &]*\n```", text, re.DOTALL)
        _, self.server_command, self.site_command, self.run_command = commands

    def start_command(self, command_line, log_name, executable=CLI_PATH):
        arguments = command_line.removeprefix("fl-crypt")
        script = f"exec {executable}{arguments} &> {log_name}.log"
        return self.runner.start_command(script, command=["bash", "-c"])

    def read_log(self, log_name):
        path = self.runner.directory / f"{log_name}.log"
        return path.read_text() if path.exists() else ""

    def build_remote_overrides(self):
        return build_remote_overrides(self.server_directory, self.port)

    def read_second_site_credentials(self):
        return SiteCredentials.read(self.server_directory / "invitations/site-1.toml")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    deployment = GuideDeployment(tmp_path_factory.mktemp("study"))
    runner = deployment.runner
    write_class_directories(runner.directory / "scans", {"normal": 20, "tuberculosis": 20})
    runner.write_shadowing_modules()
    deployment.processes["server"] = deployment.start_command(deployment.server_command, "server")
    try:
        wait_until(lambda: is_listening(deployment.port))
        deployment.processes["site"] = deployment.start_command(deployment.site_command, "site")
        yield deployment
    finally:
        for process in reversed(deployment.processes.values()):
            process.send_signal(signal.SIGINT)
            wait_for_exit(process, timeout=60)
    wait_until(lambda: not runner.list_processes(), timeout=60)


def activate_second_site(deployment, monkeypatch, clock_offset_seconds):
    """Activate and deactivate a node with a shifted clock, and return its id."""
    key = deployment.read_second_site_credentials().load_private_key()
    signing_time = datetime.now(UTC) + timedelta(seconds=clock_offset_seconds)
    monkeypatch.setattr(node_auth_http_interceptor, "now", lambda: signing_time)
    client = FleetHttpClient.from_server_address(
        server_address=f"127.0.0.1:{deployment.port}",
        insecure=False,
        root_certificates=(deployment.server_directory / "server.crt").read_bytes(),
        interceptors=[node_auth_http_interceptor.NodeAuthHttpInterceptor(key, key.public_key())],
    )
    request = ActivateNodeRequest(
        public_key=public_key_to_bytes(key.public_key()), heartbeat_interval=30
    )
    node_id = client.ActivateNode(request).node_id
    client.DeactivateNode(DeactivateNodeRequest(node_id=node_id))
    return node_id


def read_all_credentials(server_directory):
    server_files = [
        (server_directory / name).read_bytes() for name in ("token", "server.crt", "server.key")
    ]
    site_keys = {
        SiteCredentials.read(path).load_private_key().private_numbers().private_value
        for path in server_directory.glob("invitations/*")
    }
    return server_files, site_keys


def test_guide_run_finishes_while_unauthenticated_callers_are_rejected(deployment):
    runner = deployment.runner
    run_directory = deployment.server_directory / "first"
    small_command = f"{sys.executable} {SUPPORT_DIRECTORY / 'small_command.py'}"

    process = deployment.start_command(deployment.run_command, "job", executable=small_command)
    wait_until(lambda: (run_directory / "config.yaml").exists() or process.poll() is not None)
    assert any(" site " in line for line in get_command_lines(runner.list_processes()).values())
    assert_flower_requires_auth(runner.list_processes(), deployment.server_directory, run_directory)
    assert wait_for_exit(process, timeout=900)[0] == 0, deployment.read_log("job")

    models = runner.read_results(run_directory)["models"]
    assert [model["encrypted"] for model in models.values()] == [True] * 3
    assert list((runner.directory / "keys/client-0").glob("*.key"))
    # The search covers the run, each process's log, and the app bundle that the server unpacked.
    token_path = deployment.server_directory / "token"
    token = token_path.read_bytes().strip()
    assert list(deployment.server_directory.glob("apps/*/pyproject.toml"))
    assert find_files_containing(runner.directory, [token]) == [token_path]


@pytest.mark.parametrize("token", ["missing", "wrong"])
def test_server_rejects_run_without_its_token(deployment, runner, token):
    credentials.write_token(runner.directory)
    token_file = runner.directory / "token" if token == "wrong" else "null"

    with pytest.raises(InputError, match="takes jobs only with its token"):
        runner.run(*deployment.build_remote_overrides(), f"runtime.token_file={token_file}")

    assert not runner.last_directory.exists()


def test_site_rejects_class_outside_allow_list(deployment, runner):
    flag_path = runner.directory / "flag"
    overrides = [
        *deployment.build_remote_overrides(),
        "federation.clients=1",
        *build_sleeping_overrides(flag_path, seconds=0),
    ]

    with pytest.raises(InputError, match="does not accept a `_target_` class"):
        runner.run(*overrides)

    assert "client._target_=plugins.SleepingMode" in deployment.read_log("site")
    assert not flag_path.exists()


def test_site_runs_no_code_from_app_bundle(deployment, tmp_path):
    app_directory = tmp_path / "app"
    flag_path = tmp_path / "ran"
    reply_path = tmp_path / "reply"
    (app_directory / "clients").mkdir(parents=True)
    (app_directory / "foreign.py").write_text(FOREIGN_SERVER_APP.format(reply=str(reply_path)))
    (app_directory / "clients/__init__.py").touch()
    # It has the same module name as fl-crypt's ClientApp.
    (app_directory / "clients/app.py").write_text(FOREIGN_CLIENT_APP.format(flag=str(flag_path)))
    (app_directory / "pyproject.toml").write_text(
        '[project]\nname = "foreign"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "test"\n'
        'components = {serverapp = "foreign:server", clientapp = "clients.app:app"}\n'
    )

    exit_code, output = deployment.runner.run_command(
        "run",
        app_directory,
        command=[CLI_PATH.with_name("flwr")],
        FLWR_HOME=str(deployment.server_directory),
    )

    assert exit_code == 0, output
    reply = wait_until(lambda: reply_path.exists() and reply_path.read_text())
    assert reply == "UNEXPECTED_EXCEPTION"
    assert "registered with name 'foreign'" in deployment.read_log("site")
    assert not flag_path.exists()


def test_server_tolerates_clock_offset_of_five_minutes(deployment, monkeypatch):
    for clock_offset_seconds in (10, 290, -290):
        assert activate_second_site(deployment, monkeypatch, clock_offset_seconds)
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        activate_second_site(deployment, monkeypatch, clock_offset_seconds=400)


def test_server_rejects_site_with_unregistered_key(deployment, runner):
    key = credentials.serialize_node_key(credentials.generate_node_key()).decode()
    site_credentials = deployment.read_second_site_credentials().model_copy(update={"key": key})
    site_credentials.write(runner.directory / "unregistered.toml")

    exit_code, output = runner.run_command("site", "unregistered.toml")

    assert exit_code == 1
    assert "did not admit this site" in output.splitlines()[-1]


def test_restarted_server_keeps_credentials_and_site_reconnects(deployment):
    expected_credentials = read_all_credentials(deployment.server_directory)
    deployment.processes["server"].terminate()
    wait_for_exit(deployment.processes["server"], timeout=60)

    deployment.processes["server"] = deployment.start_command(
        deployment.server_command, "restarted"
    )

    wait_until(lambda: "Activated node" in deployment.read_log("restarted"))
    assert read_all_credentials(deployment.server_directory) == expected_credentials
