"""Routing the package's log to the terminal, to run.log and to the results' `warnings`."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger("fl_crypt")

# As a record's `extra`, these say whether it may be stored in run.log and results.json.
SHAREABLE = {"shareable": True}
TERMINAL_ONLY = {"shareable": False}

_SOURCE_ROOT = Path(__file__).parents[2]
# These packages read a client's files, so their records are terminal-only unless marked.
_PRIVATE_PACKAGES = (_SOURCE_ROOT / "fl_crypt" / "data", _SOURCE_ROOT / "clients")
_SERIALIZED_FIELDS = ("created", "msecs", "levelno", "levelname")


@contextmanager
def attach_log_handler(handler: logging.Handler, log_format: str = "%(message)s") -> Iterator[None]:
    """Send the package's records from INFO upward to `handler` during the block, then close it.

    Args:
        handler: Receives each distinct warning only once.
        log_format: The format string of a `logging.Formatter`.
    """
    handler.setFormatter(logging.Formatter(log_format))
    handler.addFilter(_DuplicateWarningFilter())
    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Hydra, or the caller's root handler, would print each line again
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate
        handler.close()


@contextmanager
def buffer_startup_log(serialized: str = "[]") -> Iterator[None]:
    """Buffer the shareable records that the block logs before run.log is open.

    Args:
        serialized: Earlier records from the launcher's process, as `take_startup_log` returns them.
    """
    buffer = _StartupBuffer()
    buffer.records += map(logging.makeLogRecord, json.loads(serialized))
    with attach_log_handler(buffer):
        yield


def take_startup_log() -> str:
    """Remove the buffered records, and return them as JSON for the server's process."""
    return json.dumps([_serialize_record(record) for record in _take_buffered_records()])


@contextmanager
def open_run_log(path: Path, warnings: list[str]) -> Iterator[None]:
    """Append the buffered and all later shareable records to `path`, and warnings to `warnings`."""
    handler = _RunLogHandler(path, warnings)
    with attach_log_handler(handler, "%(asctime)s %(levelname)s %(message)s"):
        for record in _take_buffered_records():
            handler.handle(record)
        yield


def _serialize_record(record: logging.LogRecord) -> dict[str, object]:
    fields = {name: getattr(record, name) for name in _SERIALIZED_FIELDS}
    return {"msg": record.getMessage(), **fields}


def _is_shareable(record: logging.LogRecord) -> bool:
    is_private = any(map(Path(record.pathname).is_relative_to, _PRIVATE_PACKAGES))
    return getattr(record, "shareable", not is_private)


def _take_buffered_records() -> list[logging.LogRecord]:
    """Empty the innermost buffer. An outer one belongs to a launcher in the same process."""
    buffers = [handler for handler in logger.handlers if isinstance(handler, _StartupBuffer)]
    if not buffers:
        return []
    records = buffers[-1].records
    buffers[-1].records = []
    return records


class _DuplicateWarningFilter(logging.Filter):
    """Drops a repeated warning, such as one that both the launcher and the server log."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        is_new = record.getMessage() not in self._messages
        self._messages.add(record.getMessage())
        return is_new


class _StartupBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.addFilter(_is_shareable)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


class _RunLogHandler(logging.FileHandler):
    def __init__(self, path: Path, warnings: list[str]) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.addFilter(_is_shareable)
        self._warnings = warnings

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._warnings.append(record.getMessage())
        super().emit(record)
