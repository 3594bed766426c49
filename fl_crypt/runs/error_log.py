"""A client's private log of its exceptions. The server receives only their error codes."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from fl_crypt.system import files

ERROR_LOG = "errors.log"

_MAX_PRINTED_LOGS = 3
_MAX_PRINTED_BYTES = 6000


def log_exception(error: BaseException, message_type: str, directory: Path | None) -> None:
    """Append the traceback of `error` to the error log in `directory`.

    Args:
        error: The exception that a request handler raised.
        message_type: The request's type, for the entry's header.
        directory: The client's private directory. If it is None or not writable, the entry is
            printed to the standard error stream.
    """
    header = f"{datetime.now():%Y-%m-%d %H:%M:%S} The {message_type} request failed:\n"
    text = header + "".join(traceback.format_exception(error))
    if directory is not None:
        with suppress(OSError):
            with (files.create_private_directory(directory) / ERROR_LOG).open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
            return
    with suppress(OSError):  # a redirected stream can be on the full disk too
        print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def print_new_errors(clients_directory: Path) -> Iterator[None]:
    """When the block ends, print the end of each client's error log that has grown.

    This bypasses the package's logger, whose records are also written to the shareable run.log.
    """
    initial_sizes = _get_log_sizes(clients_directory)
    try:
        yield
    finally:
        sizes = _get_log_sizes(clients_directory)
        paths = [path for path, size in sizes.items() if size > initial_sizes.get(path, 0)]
        paths.sort(key=lambda path: int(path.parent.name))
        for path in paths[:_MAX_PRINTED_LOGS]:
            with path.open("rb") as file:
                file.seek(max(initial_sizes.get(path, 0), sizes[path] - _MAX_PRINTED_BYTES))
                text = file.read().decode(errors="replace")
            print(f"Client {path.parent.name}, from {path}:\n{text}", end="", file=sys.stderr)
        if len(paths) > _MAX_PRINTED_LOGS:
            remaining_count = len(paths) - _MAX_PRINTED_LOGS
            print(
                f"{remaining_count} more clients' logs are in {clients_directory}", file=sys.stderr
            )


def _get_log_sizes(clients_directory: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in clients_directory.glob(f"[0-9]*/{ERROR_LOG}")}
