"""A SuperNode's ClientApp process, reused across messages so that it imports torch only once."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
from flwr.common.constant import Status, SubStatus
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState

from fl_crypt.protocol.error_replies import create_error
from fl_crypt.system.error_codes import ErrorCode

IDLE_TIMEOUT_SECONDS = 60  # Flower does not notify a node when a run ends
_EXIT_TIMEOUT_SECONDS = 3
_POLL_SECONDS = 0.01
_WORKER_PROGRAM = (sys.executable, "-P", "-m", "fl_crypt.runtimes.flower.clientapp_process")


class PersistentWorker:
    """Runs a SuperNode's tasks in one process, and replaces that process when necessary.

    A process serves only one run, so that no state passes to the next. It is also stopped after a
    failed message, which may have left its GPU unusable, and after `IDLE_TIMEOUT_SECONDS`.

    Args:
        state: The SuperNode's state, which holds the tasks and the messages.
        address: The HOST:PORT of the SuperNode's Runtime API.
    """

    def __init__(self, state: InMemoryNodeState, address: str) -> None:
        self._state = state
        self._address = address
        self._process: subprocess.Popen[bytes] | None = None
        self._run_id: int | None = None
        self._idle_timer: threading.Timer | None = None

    def run_pending_task(self, run_id: int) -> None:
        """Handle the message that the node has just received for `run_id`.

        On return, the node's state holds a complete reply, which is an error if the process died.
        """
        state = self._state
        self._cancel_idle_timer()
        process = self._get_or_start_process(run_id)
        *_, task = state.get_tasks(statuses=[Status.PENDING], order_by="pending_at", ascending=True)
        token = state.claim_task(task.task_id)
        assert process.stdin
        with suppress(BrokenPipeError):
            # As a command-line argument, the token would be visible to every user.
            process.stdin.write(f"{token}\n".encode())
        while state.acknowledge_task_heartbeat(task.task_id) and process.poll() is None:
            time.sleep(_POLL_SECONDS)

        (task,) = state.get_tasks(task_ids=[task.task_id])
        if task.status.sub_status == SubStatus.COMPLETED:
            self._start_idle_timer()
            return
        self._stop_process()
        was_unfinished = state.finish_task(task.task_id, SubStatus.FAILED, details="")
        if was_unfinished:
            self._store_crash_reply(run_id, process.returncode)

    def close(self) -> None:
        """Stop the process, if one is running."""
        self._cancel_idle_timer()
        self._stop_process()

    def _get_or_start_process(self, run_id: int) -> subprocess.Popen[bytes]:
        if self._process and (run_id != self._run_id or self._process.poll() is not None):
            self._stop_process()
        if not self._process:
            command = [*_WORKER_PROGRAM, self._address, str(os.getpid())]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
            self._run_id = run_id
        return self._process

    def _stop_process(self) -> None:
        """Close the process's stdin, then kill it if it does not exit, and its descendants."""
        process = self._process
        if not process:
            return
        self._process = None
        descendants = []
        if process.poll() is None:
            descendants = psutil.Process(process.pid).children(recursive=True)
        assert process.stdin
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT_SECONDS)
        process.kill()
        process.wait()
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()

    def _start_idle_timer(self) -> None:
        self._idle_timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self._stop_process)
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer.join()  # it may be stopping the process

    def _store_crash_reply(self, run_id: int, exit_code: int) -> None:
        """Delete the crashed task's message and partial reply, and store an error reply."""
        state = self._state
        # Flower stores error replies only for messages that have been fetched.
        state.get_messages_legacy(run_ids=[run_id], is_reply=False)
        partial_replies = state.get_messages_legacy(run_ids=[run_id], is_reply=True)
        state.delete_messages(message_ids=[reply.metadata.message_id for reply in partial_replies])
        state.object_store.delete_objects_in_run(run_id)
        cause = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
        print(f"The worker process terminated with {cause}", file=sys.stderr, flush=True)
        was_killed = exit_code == -signal.SIGKILL
        error_code = ErrorCode.WORKER_KILLED if was_killed else ErrorCode.WORKER_CRASHED
        state._store_error_replies({run_id}, create_error(error_code))
