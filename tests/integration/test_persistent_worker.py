"""The lifetime of a SuperNode's worker process, in a federation that serves consecutive runs."""

import sys
from contextlib import contextmanager

import psutil
import pytest
from auth_checks import build_remote_overrides
from helpers import wait_until

from fl_crypt.runtimes.deployment.loopback import LoopbackSuperLink, start_supernodes
from fl_crypt.runtimes.deployment.workspace import Workspace
from fl_crypt.system.error_codes import ErrorCode

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 120
# The mode returns LOSS, which identifies the version of this source. Client 0 injects FAULTS.
MODE_SOURCE = """
import os
import signal
from pathlib import Path
from flwr.supernode.runtime import run_clientapp
from clients.plain import PlainClient

class PidRecordingMode(PlainClient):
    def train(self, turn):
        Path(__file__).with_name(f"{turn.client}-{turn.number}.pid").write_text(str(os.getpid()))
        fault = FAULTS.get(turn.number) if turn.client == 0 else None
        if fault == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exit during reply":
            run_clientapp.push_objects = lambda *_, **__: os._exit(7)
        if fault == "exception":
            raise ArithmeticError("injected fault")
        return LOSS
"""
SUPERNODE_SOURCE = """
from fl_crypt.runtimes.flower import persistent_worker, supernode
persistent_worker.IDLE_TIMEOUT_SECONDS = {idle_timeout}
supernode.main()
"""


@contextmanager
def start_federation(runner, site_count, idle_timeout):
    """Yield a function that submits a run, and returns its results and its worker PIDs.

    The PIDs are indexed by client ID, then by round.
    """
    code_directory = runner.directory / "code"
    code_directory.mkdir()

    def read_worker_pids(client_id, round_count):
        paths = [code_directory / f"{client_id}-{index + 1}.pid" for index in range(round_count)]
        return [int(path.read_text()) for path in paths]

    def submit_run(round_count, loss=1.0, faults_by_round=None):
        source = f"{MODE_SOURCE}\nLOSS = {loss}\nFAULTS = {faults_by_round or {}}\n"
        (code_directory / "pid_recording.py").write_text(source)
        results = runner.run(
            *build_remote_overrides(workspace.directory, connection.address.partition(":")[2]),
            "client._target_=pid_recording.PidRecordingMode",
            f"code_dirs=['{code_directory}']",
            "train.head_start=false",
            f"federation.rounds={round_count}",
            f"federation.clients={site_count}",
        )
        pids = [read_worker_pids(client_id, round_count) for client_id in range(site_count)]
        return results, pids

    with Workspace() as workspace:
        connection = LoopbackSuperLink(workspace, None, TIMEOUT_SECONDS, simulation=False).connect()
        node_configs = [
            {"partition-id": client_id, "trust-jobs": True} for client_id in range(site_count)
        ]
        program = [sys.executable, "-c", SUPERNODE_SOURCE.format(idle_timeout=idle_timeout)]
        start_supernodes(workspace, connection, node_configs, TIMEOUT_SECONDS, program)
        yield submit_run


def test_worker_is_replaced_only_after_fault_or_new_run(runner):
    faults_by_round = {2: "sigkill", 3: "exit during reply", 4: "exception"}

    with start_federation(runner, site_count=2, idle_timeout=600) as submit_run:
        results, (faulty_pids, healthy_pids) = submit_run(5, faults_by_round=faults_by_round)
        assert psutil.pid_exists(healthy_pids[0])
        next_results, _ = submit_run(1, loss=33.0)
        assert not psutil.pid_exists(healthy_pids[0])

    assert len(set(healthy_pids)) == 1
    assert faulty_pids[0] == faulty_pids[1]
    assert len(set(faulty_pids)) == 4
    assert [entry["clients"] for entry in results["rounds"]] == [[0, 1], [1], [1], [1], [0, 1]]
    assert [fault["reason"] for fault in results["faults"]] == [
        ErrorCode.WORKER_KILLED.message,
        ErrorCode.WORKER_CRASHED.message,
        ErrorCode.UNEXPECTED_EXCEPTION.message,
    ]
    assert next_results["rounds"][0]["train_loss"] == 33.0  # the modified source was imported


def test_idle_worker_exits_without_fault(runner):
    with start_federation(runner, site_count=1, idle_timeout=0) as submit_run:
        results, (worker_pids,) = submit_run(1)
        wait_until(lambda: not psutil.pid_exists(worker_pids[0]), timeout=30)

    assert not results["faults"]
