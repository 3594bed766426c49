"""A child process that executes messages and cohort tasks for the in-process runtime.

The parent and its workers exchange pickles. That is safe because no other process can write to
their pipes.

A general-purpose executor does not fit: a worker keeps its model and the last weights between
messages, streams log records and progress while it trains, and grows by design, which loky treats
as a memory leak and answers with a restart.
"""

import io
import logging.handlers
import os
import pickle
import pkgutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NamedTuple

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_crypt.protocol.cohorts import CohortTask
from fl_crypt.runtimes.base import CLIENT_APP, COHORT_APP
from fl_crypt.runtimes.grid import call_client_app, set_task_identity
from fl_crypt.system import environment, progress
from fl_crypt.system.errors import RunError
from fl_crypt.system.logs import attach_log_handler, logger
from fl_crypt.system.parallel import exit_with_parent
from fl_crypt.system.process_state import claim_process

_MIN_BLOB_BYTES = 1 << 20  # a `bytes` object of this size, such as weights, is sent only once
_PIPE_BYTES = 1 << 20
_PRELOADED_MODULE = "clients.cohort_app"  # imports torch and timm
# The parent handles SIGINT, and then kills the worker. The arguments are the parent's `sys.path`.
_WORKER_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:];"
    f" from {__name__} import run_worker; run_worker()"
)

_Blobs = dict[int, bytes]  # by their `id` in the parent


# A message with its node's context, or a cohort task.
Request = tuple[Message, Context] | CohortTask


class Reply(NamedTuple):
    """The reply message, or the task's result."""

    value: Any


class WorkerProcess:
    """A child process that executes one request at a time.

    The constructor starts the process and returns while it imports its libraries.

    Args:
        variables: Environment variables to set in addition to those of this process.
    """

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER_PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pipesize=_PIPE_BYTES,
            env={**os.environ, **(variables or {})},
        )
        assert self._process.stdin and self._process.stdout
        self._request_pipe = self._process.stdin
        self._event_pipe = self._process.stdout
        # A mirror of the worker's cache. Holding the blobs prevents the reuse of their ids.
        self._cached_blobs: _Blobs = {}

    def execute(self, request: Request) -> Reply:
        """Return the reply, and forward the worker's log records and progress until then.

        Raises:
            RunError: If the process has died.
        """
        try:
            self._send_request(request)
            while True:
                event = pickle.load(self._event_pipe)
                if isinstance(event, Reply):
                    return event
                if isinstance(event, logging.LogRecord):
                    logger.handle(event)
                else:
                    progress.get_reporter().advance(event)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RunError(
                "a worker process died, possibly out of memory; `fl-crypt resume` repeats this"
                " step, and runtime.workers=1 needs the least memory"
            ) from None

    def kill(self) -> None:
        """Kill the process, wait for it, and close its pipes."""
        self._process.kill()
        self._process.wait()
        for pipe in (self._request_pipe, self._event_pipe):
            with suppress(OSError):  # a partly written request cannot be flushed
                pipe.close()

    def _send_request(self, request: Request) -> None:
        """Send the blobs, with None for each that the worker has cached, and the other data."""
        body = io.BytesIO()
        pickler = _BlobPickler(body)
        pickler.dump(request)
        blobs = {
            blob_id: None if blob_id in self._cached_blobs else blob
            for blob_id, blob in pickler.blobs.items()
        }
        self._cached_blobs = pickler.blobs or self._cached_blobs
        _write_pickle((blobs, body.getvalue()), self._request_pipe)


def execute_request(app: ClientApp, request: Request) -> Reply:
    """Execute `request` in this process. `app` handles a message."""
    if isinstance(request, CohortTask):
        with environment.pause_gc():
            run_cohort_task = pkgutil.resolve_name(COHORT_APP)
        return Reply(run_cohort_task(request))
    return Reply(call_client_app(app, *request))


def run_worker() -> None:
    """Handle the requests on stdin until it is closed. This is a worker process's entry point."""
    claim_process()
    exit_with_parent()
    events = _EventWriter(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # output of a user's client mode must not corrupt the event pipe
    sys.stdout = sys.stderr
    with environment.pause_gc():
        app = pkgutil.resolve_name(CLIENT_APP)
        import_module(_PRELOADED_MODULE)
    set_task_identity()
    cached_blobs: _Blobs = {}
    log_handler = logging.handlers.QueueHandler(events)  # type: ignore[arg-type]
    with progress.use_reporter(events), attach_log_handler(log_handler):
        while True:
            try:
                blobs, body = pickle.load(sys.stdin.buffer)
            except (EOFError, pickle.UnpicklingError):
                return
            if blobs:
                cached_blobs = {
                    blob_id: blob or cached_blobs[blob_id] for blob_id, blob in blobs.items()
                }
            # No variable holds the request or the reply, so both are freed before the next request.
            events.put_nowait(execute_request(app, _BlobUnpickler(body, cached_blobs).load()))


class _HostPickler(pickle.Pickler):
    """Pickles a tensor as a NumPy array, because the processes may use different devices."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")  # this module must load without it
        if torch and torch.is_tensor(value):
            return value.cpu().numpy().__reduce__()
        return NotImplemented


class _BlobPickler(_HostPickler):
    """Pickles each large `bytes` object as a reference into `blobs`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.blobs: _Blobs = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, bytes) or len(value) < _MIN_BLOB_BYTES:
            return None
        self.blobs[id(value)] = value
        return id(value)


class _BlobUnpickler(pickle.Unpickler):
    """Resolves the references that `_BlobPickler` wrote."""

    def __init__(self, body: bytes, blobs: _Blobs) -> None:
        super().__init__(io.BytesIO(body))
        self._blobs = blobs

    def persistent_load(self, blob_id: int) -> bytes:
        return self._blobs[blob_id]


class _EventWriter(progress.ProgressReporter):
    """The worker's end of the event pipe. It also serves as the queue of a `QueueHandler`."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe

    def put_nowait(self, event: Reply | logging.LogRecord | int) -> None:
        try:
            _write_pickle(event, self._pipe)
        except BrokenPipeError:
            # The parent was killed. The ClientApp would log an exception to the run directory,
            # which a resume may already have locked.
            os._exit(1)

    def advance(self, image_count: int) -> None:
        self.put_nowait(image_count)


def _write_pickle(value: object, pipe: IO[bytes]) -> None:
    _HostPickler(pipe, pickle.HIGHEST_PROTOCOL).dump(value)
    pipe.flush()
