"""`supervisor DIRECTORY COMMAND...` runs a command, and leaves none of its processes running.

The launcher holds the write end of this process's stdin. When that closes, even because the
launcher was killed, the command's process tree is killed and DIRECTORY is removed.
"""

import ctypes
import select
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.1
_KILL_TIMEOUT_SECONDS = 0.2


def main(directory: str, *command: str) -> int:
    """Return the exit code of `command`, or 1 if stdin was closed before it exited."""
    if sys.platform == "linux":  # adopt orphaned descendants, such as Ray's agents
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    is_stdin_closed = False
    while child.poll() is None and not is_stdin_closed:
        readable, _, _ = select.select([sys.stdin], [], [], _POLL_SECONDS)
        is_stdin_closed = bool(readable)
    _kill_descendants()
    if is_stdin_closed:
        shutil.rmtree(directory, ignore_errors=True)
        return 1
    return child.returncode


def _kill_descendants() -> None:
    """Repeat until none is left, since a descendant may fork while the others are killed."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=_KILL_TIMEOUT_SECONDS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
