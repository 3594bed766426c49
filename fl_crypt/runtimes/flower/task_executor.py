"""Starting a process for each ServerApp task of a SuperLink.

This replaces Flower's SuperExec, which fetches tasks over the network and passes each task's token
on a command line, where every user of the machine can read it.
"""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence

from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.corestate import CoreState
from flwr.supercore.servicer.runtime.runtime_handlers import acquire_task

_TASK_TYPES = (TaskType.SERVER_APP, TaskType.SIMULATION)
_TASK_PROGRAM = (sys.executable, "-P", "-m", "fl_crypt.runtimes.flower.serverapp_process")
_POLL_SECONDS = 0.1
_SECRET_BYTES = 32


def generate_superexec_secret() -> bytes:
    """Generate a SuperExec secret. It is never shared, so no other process can acquire a task."""
    return secrets.token_bytes(_SECRET_BYTES)


def start_task_executor(state: CoreState, arguments: Sequence[str]) -> None:
    """Start a daemon thread that runs each new ServerApp task in a process of its own.

    Args:
        state: The SuperLink's state, which is polled for tasks.
        arguments: The command-line arguments with which a task's process reaches the SuperLink.
    """

    def poll_tasks() -> None:
        while True:
            response = acquire_task(AcquireTaskRequest(supported_task_types=_TASK_TYPES), state)
            if response.token:
                task = (TaskType(response.task.type), response.token, arguments)
                threading.Thread(target=_run_task, args=task, daemon=True).start()
            time.sleep(_POLL_SECONDS)

    threading.Thread(target=poll_tasks, daemon=True).start()


def _run_task(task_type: TaskType, token: str, arguments: Sequence[str]) -> None:
    command = [*_TASK_PROGRAM, task_type.value, *arguments, "--parent-pid", str(os.getpid())]
    with tempfile.TemporaryFile() as token_file:
        token_file.write(token.encode())
        token_file.seek(0)
        # The process sends its output to the run's submitter itself.
        subprocess.run(
            command, stdin=token_file, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
