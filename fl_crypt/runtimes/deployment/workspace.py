"""A private temporary directory, the Flower processes that run in it, and their environment."""

import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

import psutil
from huggingface_hub import constants as hub_constants

from fl_crypt.runtimes import LOOPBACK
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError, RunError

Command = Sequence[str | Path]

TEMPORARY_PREFIX = "flc"
# macOS limits a socket path to 103 bytes, of which our directory's name and Ray's names take 80.
_MAX_RAY_PARENT_BYTES = 23
_SUPERVISOR_COMMAND = (sys.executable, "-m", "fl_crypt.runtimes.deployment.supervisor")
_MAX_START_ATTEMPTS = 3
_POLL_SECONDS = 0.1
_LOG_TAIL_LENGTH = 400


class Workspace:
    """A context manager for a temporary directory and the processes that are started in it.

    Both are removed when the block exits, or when the launcher is killed.

    Args:
        for_ray: Whether the directory's path must be short enough for Ray's sockets.
        settings: Additional environment variables for the processes.
    """

    def __init__(self, *, for_ray: bool = False, settings: Mapping[str, str] | None = None) -> None:
        self._parent_directory = get_ray_temporary_root() if for_ray else None
        self._extra_variables = settings or {}

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=self._parent_directory))
        self._supervisors: list[subprocess.Popen[str]] = []
        search_path = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
        self._environment = {
            **os.environ,
            **build_flower_environment(self.directory),
            **build_ray_environment(self.directory, self.directory),
            "PATH": os.pathsep.join(search_path),
            **self._extra_variables,
        }
        return self

    def __exit__(self, *_: object) -> None:
        for supervisor in self._supervisors:
            assert supervisor.stdin
            supervisor.stdin.close()
        for supervisor in self._supervisors:
            supervisor.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start_process(self, command: Command, output: int | IO[bytes]) -> subprocess.Popen[str]:
        """Start `command` under a supervisor, which kills its process tree with the workspace.

        Args:
            command: The program and its arguments.
            output: Receives stdout and stderr, as `subprocess.Popen`'s `stdout` does.

        Returns:
            The supervisor, which exits with the command's exit code.
        """
        supervisor = subprocess.Popen(
            [*_SUPERVISOR_COMMAND, self.directory, *command],
            cwd=self.directory,  # Ray imports from here, so it must not be the user's directory
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # only the launcher receives the terminal's SIGINT
        )
        self._supervisors.append(supervisor)
        return supervisor


class ServiceProcess:
    """A process that listens on a loopback port. The constructor starts it without waiting.

    Args:
        workspace: Owns the process, and holds its log as `NAME.log`.
        name: Identifies the process in error messages.
        build_command: Returns the command that listens on a given port.
        port: The port to listen on. None selects a free one.
    """

    def __init__(
        self,
        workspace: Workspace,
        name: str,
        build_command: Callable[[int], Command],
        port: int | None,
    ) -> None:
        self._workspace = workspace
        self._name = name
        self._build_command = build_command
        self._requested_port = port
        self._log_path = workspace.directory / f"{name}.log"
        self._start()

    def wait_until_ready(self, timeout: float) -> None:
        """Wait until the process listens on `port`, and restart it if it exits before that.

        Raises:
            RunError: If it exits repeatedly, or does not listen within `timeout` seconds.
        """
        deadline = time.monotonic() + timeout
        attempt_count = 1
        while not self._is_listening():
            if self._supervisor.poll() is not None:
                # Another program can bind the free port before this process does.
                if attempt_count == _MAX_START_ATTEMPTS:
                    raise RunError(f"the {self._name} did not start: {self._read_log_tail()}")
                attempt_count += 1
                self._start()
            if time.monotonic() > deadline:
                raise RunError(
                    f"the {self._name} did not start within"
                    f" federation.connect_timeout={timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)

    def check_alive(self) -> None:
        """Raise RunError if the process has exited."""
        if self._supervisor.poll() is not None:
            raise RunError(f"the {self._name} exited during the run: {self._read_log_tail()}")

    def _start(self) -> None:
        self.port = find_free_port(self._requested_port)
        with self._log_path.open("wb") as log_file:
            self._supervisor = self._workspace.start_process(
                self._build_command(self.port), log_file
            )

    def _is_listening(self) -> bool:
        with suppress(psutil.Error):
            for process in psutil.Process(self._supervisor.pid).children():
                for connection in process.net_connections("tcp"):
                    if connection.status == psutil.CONN_LISTEN and connection.laddr[1] == self.port:
                        return True
        return False

    def _read_log_tail(self) -> str:
        """Return the end of the process's log, on one line."""
        words = self._log_path.read_text(errors="replace").split()
        return " ".join(words)[-_LOG_TAIL_LENGTH:]


def find_free_port(requested_port: int | None = None) -> int:
    """Return `requested_port` if it is free on loopback, or any free port if it is None.

    Raises:
        InputError: If `requested_port` cannot be bound.
    """
    try:
        with socket.create_server((LOOPBACK, requested_port or 0)) as probe:
            port: int = probe.getsockname()[1]
            return port
    except OSError as error:
        raise InputError(
            f"runtime.port={requested_port} cannot be used: {error.strerror}"
        ) from error


def build_flower_environment(home: Path) -> dict[str, str]:
    """Return the variables that confine Flower to `home`, and bypass any proxy for loopback."""
    exempt_hosts = [LOOPBACK, os.environ.get("NO_PROXY", ""), os.environ.get("no_proxy", "")]
    # urllib treats "*" as a wildcard only if it is the entire value.
    no_proxy = "*" if "*" in exempt_hosts else ",".join(filter(None, dict.fromkeys(exempt_hosts)))
    return {
        "FLWR_HOME": str(home),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
        "PYTHONUNBUFFERED": "1",
    }


def build_ray_environment(home: Path, temporary_directory: Path) -> dict[str, str]:
    """Return the variables of a Ray instance that contacts no other host.

    Args:
        home: Becomes HOME. This function writes Ray's bootstrap config there.
        temporary_directory: Holds Ray's sockets and logs; see `get_ray_temporary_root`.
    """
    # With this file in HOME, Ray does not probe the cloud providers' metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(temporary_directory),
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # no DNS lookup, and listeners on loopback
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # These default to locations under the original HOME.
        "FL_CRYPT_CACHE": str(environment.get_cache_directory()),
        "HF_HOME": str(Path(hub_constants.HF_HOME).absolute()),
        "HF_HUB_CACHE": str(Path(hub_constants.HF_HUB_CACHE).absolute()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def get_ray_temporary_root() -> str:
    """Return the default temporary directory, or /tmp if that is too long for Ray's sockets."""
    default_root = tempfile.gettempdir()
    return default_root if len(os.fsencode(default_root)) <= _MAX_RAY_PARENT_BYTES else "/tmp"
