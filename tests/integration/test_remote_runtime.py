"""`runtime=remote` and `flwr run .`, against SuperLinks that the tests start on loopback."""

import json
import shlex
import signal
import subprocess
from types import SimpleNamespace

import pytest
from auth_checks import build_remote_overrides, is_listening
from helpers import (
    REPOSITORY_ROOT,
    SUPPORT_DIRECTORY,
    build_sleeping_overrides,
    find_files_containing,
    list_secret_encodings,
    wait_for_exit,
    wait_until,
    write_parquet,
)

from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.loopback import (
    LoopbackSuperLink,
    start_supernode,
    start_supernodes,
)
from fl_crypt.runtimes.deployment.workspace import Workspace, find_free_port

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """Flower's own SuperLink, which requires no token, and two of Flower's own SuperNodes."""
    sites_directory = tmp_path_factory.mktemp("sites")
    with Workspace() as workspace:
        program = ["flower-superlink", "--database", workspace.directory / "state.db"]
        connection = LoopbackSuperLink(
            workspace, None, TIMEOUT_SECONDS, simulation=False, program=program
        ).connect()
        node_configs = []
        for client_id, images_per_class in enumerate([10, 20]):
            data_path = sites_directory / f"data {client_id}"
            write_parquet(data_path, [0, 1, 2] * images_per_class, [0, 1] * images_per_class)
            node_configs.append(
                {
                    "partition-id": client_id,
                    "data-path": str(data_path),
                    "keystore": str(sites_directory / f"keys{client_id}"),
                    "allow": "plugins.SleepingMode",
                    "code-dir": str(SUPPORT_DIRECTORY),
                }
            )
        start_supernodes(
            workspace, connection, node_configs, TIMEOUT_SECONDS, program=["flower-supernode"]
        )
        overrides = [
            "runtime=remote",
            f"runtime.address={connection.address}",
            f"runtime.root_certificates={connection.certificate_path}",
            "federation.secure=false",  # secure aggregation needs at least three sites
            "federation.rounds=1",
            "data=cifar10",
            "data.train_size=null",
            "data.test_size=null",
        ]
        yield SimpleNamespace(
            workspace=workspace,
            connection=connection,
            sites_directory=sites_directory,
            overrides=overrides,
        )


def test_sites_use_their_own_data_and_keystores(runner, federation):
    runner.write_shadowing_modules()

    exit_code, output = runner.run_command("run", *runner.build_overrides(*federation.overrides))

    assert exit_code == 0, output
    clients = runner.read_results()["clients"]
    example_counts = [(client["train_examples"], client["test_examples"]) for client in clients]
    assert example_counts == [(30, 20), (60, 40)]
    assert [path.name for path in runner.keystore.iterdir()] == ["server"]
    secrets = list_secret_encodings(runner.keystore)
    for client_id, client in enumerate(clients):
        keystore = federation.sites_directory / f"keys{client_id}"
        assert (keystore / f"client-{client_id}/{client['key_id']}.key").exists()
        secrets += list_secret_encodings(keystore)

    # It holds the SuperLink's database, every process's log, and the unpacked app bundle.
    workspace_directory = federation.workspace.directory
    assert find_files_containing(workspace_directory, [clients[0]["key_id"].encode()])
    assert list(workspace_directory.glob("apps/*/pyproject.toml"))
    assert not find_files_containing(workspace_directory, secrets)
    assert not find_files_containing(runner.last_directory, secrets)


def test_superlink_rejects_unregistered_node(runner, federation):
    workspace = federation.workspace
    private_key_path, _ = credentials.write_node_key(runner.directory)
    start_supernode(
        workspace, federation.connection, runner.directory, private_key_path, {"partition-id": 2}
    )
    log_path = workspace.directory / f"SuperNode {runner.directory.name}.log"
    wait_until(lambda: "Exit Code" in log_path.read_text())
    overrides = [*federation.overrides, "federation.clients=3", "federation.connect_timeout=20"]

    exit_code, output = runner.run_command("run", *runner.build_overrides(*overrides))

    assert exit_code == 1
    assert "only 2 of 3 clients connected" in output


def test_sigint_stops_remote_run(runner, federation):
    pid_path = runner.directory / "client.pid"
    overrides = runner.build_overrides(*federation.overrides, *build_sleeping_overrides(pid_path))
    launcher = runner.start_command("run", *overrides)
    wait_until(pid_path.exists)

    launcher.send_signal(signal.SIGINT)

    exit_code, _ = wait_for_exit(launcher)
    assert exit_code == 130
    remote_runs = federation.connection._run_flwr("ls", "fl-crypt")["runs"]
    assert "finished:stopped" in [run["status"] for run in remote_runs]
    assert not runner.list_processes()


def test_unreachable_superlink_is_named_in_error(runner):
    address = f"127.0.0.1:{find_free_port()}"
    overrides = ["runtime=remote", f"runtime.address={address}", "federation.connect_timeout=20"]

    exit_code, output = runner.run_command("run", *runner.build_overrides(*overrides))

    assert exit_code == 1
    assert address in output


def test_simulating_server_matches_inprocess_run(runner):
    expected = runner.run("federation.rounds=1")
    server_directory = runner.directory / "server"
    port = find_free_port()
    server = runner.start_command(
        "server", server_directory, f"--address=127.0.0.1:{port}", "--simulation"
    )

    try:
        wait_until(lambda: is_listening(port))
        actual = runner.run(
            *build_remote_overrides(server_directory, port),
            "runtime.simulation='num-supernodes=2 client-resources-num-cpus=1'",
            "federation.rounds=1",
        )
    finally:
        server.terminate()
        wait_for_exit(server)

    assert actual["model_sha256"] == expected["model_sha256"]
    wait_until(lambda: not runner.list_processes(), timeout=60)


def test_flwr_run_with_custom_class_matches_inprocess_run(runner):
    """The custom class is on no allow list, so this also tests that simulated nodes trust it."""
    expected = runner.run("federation.clients=3", "federation.rounds=1")
    custom_mode = build_sleeping_overrides(runner.directory / "client.pid", seconds=0)
    overrides = [
        override
        for override in runner.build_overrides(*custom_mode, f"code_dirs=[{SUPPORT_DIRECTORY}]")
        if not override.startswith(("federation.", "data.", "report"))
    ]
    run_config = (
        """federation.rounds=1 data='digits' "data.train_size"=96 "data.test_size"=40"""
        f" overrides={json.dumps(shlex.join(overrides))}"
    )
    command = [
        *("flwr", "run", REPOSITORY_ROOT, "fl-crypt", "--stream"),
        *("--run-config", run_config),
        *("--federation-config", "num-supernodes=3 client-resources-num-cpus=1"),
    ]

    with Workspace(for_ray=True) as workspace:
        LoopbackSuperLink(
            workspace, None, TIMEOUT_SECONDS, simulation=True, program=["flower-superlink"]
        ).connect()
        process = workspace.start_process(command, subprocess.PIPE)
        process.wait(300)
        output = process.stdout.read()

    assert "Results: " in output, output
    assert (runner.last_directory / "report.html").exists()
    assert runner.read_results()["model_sha256"] == expected["model_sha256"]
