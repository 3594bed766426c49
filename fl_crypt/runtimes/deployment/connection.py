"""A client for a SuperLink's Control API, implemented with Flower's `flwr` command."""

import base64
import json
import queue
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from fl_crypt.runs.results import Results
from fl_crypt.runtimes.base import CLIENT_APP, SERVER_APP
from fl_crypt.runtimes.deployment.log_relay import EventReceiver
from fl_crypt.runtimes.deployment.workspace import Workspace
from fl_crypt.system import files
from fl_crypt.system.errors import FlCryptError, InputError, RunError

_APP_NAME = "fl-crypt"
_CONNECTION_NAME = "fl-crypt"  # the SuperLink's entry in Flower's config.toml
_LOG_POLL_SECONDS = 1


class SuperLinkConnection:
    """Registers nodes with one SuperLink, and submits, monitors and stops its runs.

    Args:
        workspace: Runs the `flwr` commands, and is their FLWR_HOME.
        address: The SuperLink's HOST:PORT.
        certificate_path: The SuperLink's certificate. None uses the default authorities.
        timeout: The time limit, in seconds, of each command and of the ServerApp's start.
        token: The SuperLink's token, or None if it does not authenticate its callers.
    """

    def __init__(
        self,
        workspace: Workspace,
        address: str,
        certificate_path: Path | None,
        timeout: float,
        token: str | None = None,
    ) -> None:
        self.address = address
        self.certificate_path = certificate_path
        self._workspace = workspace
        self._timeout = timeout
        write_flower_config(workspace.directory, address, certificate_path, token)

    def register_node(self, public_key_path: Path) -> None:
        """Authorise the SuperNode that has this public key."""
        self._run_flwr("supernode", "register", str(public_key_path), _CONNECTION_NAME)

    def submit_run(
        self,
        run_config: Mapping[str, Any],
        federation_config: str | None = None,
        components: tuple[str, str] = (SERVER_APP, CLIENT_APP),
    ) -> str:
        """Submit a run, and return its ID.

        The app bundle contains no code, only a pyproject.toml that names the installed apps.

        Args:
            run_config: Flower's run config.
            federation_config: The options of a simulation, or None for real SuperNodes.
            components: The import paths of the ServerApp and the ClientApp.
        """
        server_app, client_app = components
        project = {
            "name": _APP_NAME,
            "version": "1.0.0",
            "description": "",
            "license": "Apache-2.0",
        }
        app_table = {
            "publisher": _APP_NAME,
            "components": {"serverapp": server_app, "clientapp": client_app},
            "config": dict(run_config),
        }
        app_directory = Path(tempfile.mkdtemp(dir=self._workspace.directory)) / _APP_NAME
        app_directory.mkdir()
        pyproject = {"project": project, "tool": {"flwr": {"app": app_table}}}
        _write_toml(app_directory / "pyproject.toml", pyproject)
        options = ["--federation-config", federation_config] if federation_config else []
        return str(self._run_flwr("run", str(app_directory), _CONNECTION_NAME, *options)["run-id"])

    def wait_for_results(
        self, run_id: str, check_alive: Callable[[], None] = lambda: None
    ) -> Results:
        """Replay a run's log and progress in this process until it ends, and return its results.

        Args:
            run_id: The result of `submit_run`.
            check_alive: Called at least once per second. It raises to abort the wait.

        Raises:
            InputError: If the server rejects the run.
            RunError: If the run fails, or its ServerApp does not start in time.
        """
        receiver = EventReceiver()
        start_deadline = time.monotonic() + self._timeout
        final_status = None
        while True:
            for line in self._stream_log(run_id):
                results = receiver.process_line(line)
                if results:
                    return results
                check_alive()
                if not receiver.last_sequence_number and time.monotonic() > start_deadline:
                    raise RunError(
                        "the ServerApp did not start within"
                        f" federation.connect_timeout={self._timeout:g} s"
                    )
            check_alive()
            if final_status:  # the run had ended before this pass, so the log was complete
                raise RunError(f"the ServerApp exited without a result ({final_status})")
            final_status = self._get_final_status(run_id)

    def stop_run(self, run_id: str) -> None:
        """Stop a run, unless it has already ended or the SuperLink is unreachable."""
        with suppress(FlCryptError):
            self._run_flwr("stop", run_id, _CONNECTION_NAME)

    def _get_final_status(self, run_id: str) -> str | None:
        """Return Flower's status of a finished run with its details, or None if it is running."""
        (run,) = self._run_flwr("ls", _CONNECTION_NAME, "--run-id", run_id)["runs"]
        if not run["status"].startswith("finished"):
            return None
        return " ".join(filter(None, [run["status"], run.get("status-details")]))

    def _stream_log(self, run_id: str) -> Iterator[str]:
        """Yield the run's log from its beginning, with an empty string for each idle second."""
        command = ["flwr", "log", run_id, _CONNECTION_NAME, "--stream"]
        process = self._workspace.start_process(command, subprocess.PIPE)
        lines: queue.Queue[str | None] = queue.Queue()

        def enqueue_lines() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    lines.put(line)
            lines.put(None)

        threading.Thread(target=enqueue_lines, daemon=True).start()
        while True:
            try:
                line = lines.get(timeout=_LOG_POLL_SECONDS)
            except queue.Empty:
                line = ""
            if line is None:
                return
            yield line

    def _run_flwr(self, subcommand: str, *arguments: str) -> dict[str, Any]:
        """Run a `flwr` subcommand, and return its JSON response if it reports success."""
        command = ["flwr", subcommand, *arguments, "--format", "json"]
        with tempfile.TemporaryFile(dir=self._workspace.directory) as output_file:
            process = self._workspace.start_process(command, output_file)
            try:
                process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise RunError(
                    f"the SuperLink at {self.address} did not respond within"
                    f" federation.connect_timeout={self._timeout:g} s"
                ) from None
            output_file.seek(0)
            output = output_file.read().decode(errors="replace")

        response: dict[str, Any] = {}
        with suppress(ValueError):  # log lines may precede the JSON, or replace it
            response, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
        if response.get("success"):
            return response
        cause = " ".join(response.get("error-message", output).split())
        if "authentication failed" in cause.lower():
            raise InputError(
                f"the SuperLink at {self.address} takes jobs only with its token; set"
                " runtime.token_file to a copy of the file `token` in the server's directory"
            )
        raise RunError(f"`flwr {subcommand}` failed on {self.address}: {cause}")


def write_flower_config(
    home: Path, address: str, certificate_path: Path | None, token: str | None
) -> None:
    """Configure the `flwr` command to use one SuperLink by default.

    Args:
        home: The directory that `flwr` gets as FLWR_HOME.
        address: The SuperLink's HOST:PORT.
        certificate_path: The SuperLink's certificate. None uses the default authorities.
        token: The token to authenticate with, or None to send none.
    """
    connection = {"address": address}
    if certificate_path:
        connection["root-certificates"] = str(certificate_path)
    superlinks = {"default": _CONNECTION_NAME, _CONNECTION_NAME: connection}
    _write_toml(home / "config.toml", {"superlink": superlinks})
    if token:
        # The format in which `flwr login` stores a token. The server never refreshes it.
        login = {"authn-type": "oidc", "oidc-access-token": token, "oidc-refresh-token": "none"}
        entries = {
            f"flower.account-auth.{address}.{key}": base64.b64encode(value.encode()).decode()
            for key, value in login.items()
        }
        files.write_bytes(home / "credentials.yaml", json.dumps(entries).encode(), private=True)


def _write_toml(path: Path, values: dict[str, Any]) -> None:
    files.write_bytes(path, tomli_w.dumps(values).encode())
