"""Relaying a ServerApp's log, progress and outcome to its launcher, in Flower's log stream.

`flwr run` exits with 0 even if the run fails, and a remote run's directory is on another host, so
the log stream is the launcher's only channel. An event is one line: a prefix, then a JSON list of
a sequence number, the event type and its arguments. The two ends may be different releases.
"""

import itertools
import json
import logging
import sys
from collections.abc import Callable
from typing import Any

from fl_crypt.runs.results import Results
from fl_crypt.system import progress
from fl_crypt.system.errors import InputError, RunError, describe_error
from fl_crypt.system.logs import attach_log_handler, logger

_EVENT_PREFIX = "fl-crypt-event "


def run_with_log_relay(run_server: Callable[[], Results]) -> None:
    """Call `run_server`, and write its log, its progress and its outcome to stdout as events."""
    sender = _EventSender()
    sender.send_event("begin")
    try:
        with attach_log_handler(sender), progress.use_reporter(sender):
            results = run_server()
    except Exception as error:
        event_type = "refused" if isinstance(error, InputError) else "failed"
        sender.send_event(event_type, describe_error(error))
        raise
    sender.send_event("finished", results)


class EventReceiver:
    """Replays the events of `run_with_log_relay` in the launcher.

    A reopened log stream starts from its beginning, so repeated sequence numbers are skipped.

    Attributes:
        last_sequence_number: That of the latest event, or 0 until the ServerApp has started.
    """

    def __init__(self) -> None:
        self.last_sequence_number = 0

    def process_line(self, line: str) -> Results | None:
        """Replay the event in `line`, if any, and return the results if it ends the run.

        Raises:
            InputError: If the server rejected the run.
            RunError: If the run failed.
        """
        _, prefix, payload = line.partition(_EVENT_PREFIX)
        if not prefix or not payload.endswith("]\n"):  # other output, or a truncated event
            return None
        sequence_number, *event = json.loads(payload)
        if sequence_number <= self.last_sequence_number:
            return None
        self.last_sequence_number = sequence_number
        match event:
            case ["log", level, message]:
                logger.log(level, "%s", message)
            case ["start", label, total]:
                progress.get_reporter().start_task(label, total)
            case ["reach", image_count]:
                progress.get_reporter().set_completed(image_count)
            case ["refused", message]:
                raise InputError(message)
            case ["failed", message]:
                raise RunError(message)
            case ["finished", results]:
                return dict(results)
        return None


class _EventSender(logging.Handler, progress.ProgressReporter):
    def __init__(self) -> None:
        super().__init__()
        self._sequence_numbers = itertools.count(1)

    def send_event(self, event_type: str, *arguments: Any) -> None:
        payload = json.dumps([next(self._sequence_numbers), event_type, *arguments])
        sys.stdout.write(f"{_EVENT_PREFIX}{payload}\n")
        sys.stdout.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send_event("log", record.levelno, self.format(record))

    def start_task(self, label: str, total: int) -> None:
        self.send_event("start", label, total)

    def set_completed(self, image_count: int) -> None:
        self.send_event("reach", image_count)
