"""The runtimes that start Flower's processes on this machine: `simulation` and `multiprocess`."""

import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from auth_checks import assert_flower_requires_auth, assert_ray_requires_auth
from helpers import (
    CLI_PATH,
    REPOSITORY_ROOT,
    build_sleeping_overrides,
    find_files_containing,
    list_secret_encodings,
    wait_for_exit,
    wait_until,
    write_class_directories,
)

from fl_crypt.system.errors import InputError

FLOWER_RUNTIMES = ["simulation", "multiprocess"]
# The variables with which the test session itself prevents outside connections.
OFFLINE_VARIABLES = [
    "FLWR_TELEMETRY_ENABLED",
    "FLWR_DISABLE_UPDATE_CHECK",
    "RAY_USAGE_STATS_ENABLED",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "HF_HUB_OFFLINE",
    "HF_UPDATE_DOWNLOAD_COUNTS",
]


def get_learning_curve(results):
    return [(entry["accuracy"], entry["loss"]) for entry in results["rounds"]]


def wait_for_client_process(pid_path):
    return psutil.Process(int(wait_until(lambda: pid_path.exists() and pid_path.read_text())))


@pytest.fixture(scope="module")
def wheel_cli(tmp_path_factory):
    """The `fl-crypt` of a wheel, in a virtual environment that shares only our dependencies."""
    venv = tmp_path_factory.mktemp("wheel")
    python = venv / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", venv]
    subprocess.run(build_command, cwd=REPOSITORY_ROOT, check=True)
    pip_command = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run(
        [*pip_command, "install", "--no-deps", "--no-index", *venv.glob("*.whl")], check=True
    )
    (site_packages,) = venv.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for flower_script in CLI_PATH.parent.glob("fl[ow]*"):
        _shebang, _, body = flower_script.read_text().partition("\n")
        script_copy = venv / "bin" / flower_script.name
        script_copy.write_text(f"#!{python}\n{body}")
        script_copy.chmod(0o755)
    return venv / "bin/fl-crypt"


@pytest.mark.slow
@pytest.mark.parametrize(
    "runtime", ["inprocess", "simulation", "simulation runtime.workers=1", "multiprocess"]
)
def test_wheel_trains_same_model_in_every_runtime(runner, wheel_cli, runtime):
    runner.write_shadowing_modules()
    overrides = ["federation.clients=3", "partition=dirichlet"]
    expected = runner.run(*overrides)
    if "simulation" in runtime:  # client 0 replies last
        overrides += build_sleeping_overrides(runner.directory / "client.pid", seconds=1)
    overrides += f"runtime={runtime}".split()

    exit_code, output = runner.run_command(
        "run", *runner.build_overrides(*overrides), command=[wheel_cli]
    )

    assert exit_code == 0, output
    actual = runner.read_results()
    assert actual["model_sha256"] == expected["model_sha256"]
    assert get_learning_curve(actual) == get_learning_curve(expected)
    assert actual["final"]["encrypted_accuracy"] == expected["final"]["plain_accuracy"]
    assert output.count("round 2/2") == 1
    assert not runner.list_processes()
    secrets = list_secret_encodings(runner.keystore)
    assert not find_files_containing(runner.last_directory, secrets)
    assert not any(secret in output.encode() for secret in secrets)


@pytest.mark.slow
def test_wheel_multiprocess_supports_sites_lora_and_fedprox(runner, wheel_cli):
    image_counts = {"Bern/a": 10, "Bern/b": 10, "Oslo/b": 10, "Oslo/c": 20}
    overrides = [
        "data=folder",
        f"data.path={write_class_directories(runner.directory / 'sites', image_counts)}",
        "data.train_size=null",
        "data.test_size=null",
        "partition=site",
        "federation.rounds=1",
        "train.mode=lora",
        "strategy=fedprox",
        "report=true",
    ]
    expected = runner.run(*overrides)

    exit_code, output = runner.run_command(
        "run", *runner.build_overrides(*overrides, "runtime=multiprocess"), command=[wheel_cli]
    )

    assert exit_code == 0, output
    assert runner.read_results()["model_sha256"] == expected["model_sha256"]
    assert "Oslo" in (runner.last_directory / "report.html").read_text()


@pytest.mark.slow
def test_concurrent_runs_do_not_interfere(runner):
    launchers = {}
    for runtime in FLOWER_RUNTIMES:
        overrides = runner.build_overrides(f"runtime={runtime}", "federation.rounds=1")
        launchers[runner.last_directory] = runner.start_command("run", *overrides)

    for launcher in launchers.values():
        exit_code, output = wait_for_exit(launcher)
        assert exit_code == 0, output

    hashes = {runner.read_results(directory)["model_sha256"] for directory in launchers}
    assert hashes == {runner.run("federation.rounds=1")["model_sha256"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "signal_number", "expected_exit_code", "expected_status"),
    [
        ("simulation", signal.SIGINT, 130, "interrupted"),
        ("simulation", signal.SIGKILL, -signal.SIGKILL, "running"),
        ("multiprocess", signal.SIGKILL, -signal.SIGKILL, "running"),
    ],
)
def test_services_require_authentication_and_exit_with_launcher(
    runner, runtime, signal_number, expected_exit_code, expected_status
):
    pid_path = runner.directory / "client.pid"
    temporary_directory = runner.directory / ("a long name" * 4)  # too long for Ray's sockets
    temporary_directory.mkdir()
    overrides = runner.build_overrides(f"runtime={runtime}", *build_sleeping_overrides(pid_path))
    launcher = runner.start_command("run", *overrides, TMPDIR=str(temporary_directory))
    client = wait_for_client_process(pid_path)
    assert client in runner.list_processes()
    workspace_directory = Path(psutil.Process(launcher.pid).children()[0].cwd())

    try:
        assert_flower_requires_auth(
            runner.list_processes(), workspace_directory, runner.last_directory
        )
        if runtime == "simulation":
            assert_ray_requires_auth(runner.list_processes(), client)
    finally:
        launcher.send_signal(signal_number)

    exit_code, _ = wait_for_exit(launcher, timeout=30)
    assert exit_code == expected_exit_code
    wait_until(lambda: not runner.list_processes(), timeout=20)
    assert not workspace_directory.exists()
    assert runner.read_results()["status"] == expected_status


@pytest.mark.slow
def test_killed_supernode_is_excluded_and_fails_key_delivery(runner):
    pid_path = runner.directory / "client.pid"
    sleeping_mode = build_sleeping_overrides(pid_path, client=1)
    launcher = runner.start_command(
        "run", *runner.build_overrides("runtime=multiprocess", *sleeping_mode)
    )
    supernode = next(
        process
        for process in wait_for_client_process(pid_path).parents()
        if "fl_crypt.runtimes.flower.supernode" in process.cmdline()
    )

    supernode.kill()

    exit_code, output = wait_for_exit(launcher)
    assert exit_code == 1
    assert "no key reached client 1" in output
    results = runner.read_results()
    assert results["status"] == "failed"
    assert [entry["clients"] for entry in results["rounds"]] == [[0], [0]]
    assert {fault["client"] for fault in results["faults"]} == {1}
    assert not runner.list_processes()


@pytest.mark.slow
def test_server_exception_sets_launcher_exit_code(runner):
    overrides = ["runtime=simulation", "+hooks.failing._target_=plugins.FailingHook"]

    exit_code, output = runner.run_command("run", *runner.build_overrides(*overrides))

    assert exit_code == 1
    assert "LookupError: the hook failed" in output.splitlines()[-1]
    assert runner.read_results()["status"] == "failed"
    assert not runner.list_processes()


@pytest.mark.slow
@pytest.mark.parametrize("runtime", FLOWER_RUNTIMES)
def test_runtime_connects_only_to_loopback(runner, runtime):
    """The run is in a network namespace with only loopback, so a regression reaches no host."""
    isolate = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]
    if not all(map(shutil.which, ["strace", "unshare"])) or subprocess.call([*isolate, "true"]):
        pytest.skip("needs strace and the permission to create a network namespace")
    trace_path = runner.directory / "trace"
    command = [
        *isolate,
        *("env", *(f"--unset={name}" for name in OFFLINE_VARIABLES), f"HOME={runner.directory}"),
        *("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg", "-o", trace_path),
        CLI_PATH,
    ]
    overrides = runner.build_overrides(
        f"runtime={runtime}", "federation.rounds=1", "federation.clients=1"
    )

    exit_code, output = runner.run_command(
        "run", *overrides, command=command, FL_CRYPT_CACHE=str(runner.directory)
    )

    assert exit_code == 0, output
    system_calls = trace_path.read_text()
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', system_calls)
    assert "127.0.0.1" in addresses
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in system_calls  # DNS


@pytest.mark.parametrize("runtime", FLOWER_RUNTIMES)
def test_runtime_rejects_port_in_use(runner, runtime):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

        with pytest.raises(InputError, match=f"runtime.port={port} cannot be used"):
            runner.run(f"runtime={runtime}", f"runtime.port={port}")

    assert not runner.last_directory.exists()
