"""Per-round metrics as TensorBoard event files.

TensorBoard reads a directory's files in name order, each from its last offset, and stalls if the
current one is deleted. So a file is only appended to, and a changed history goes into a new file,
which begins by purging all earlier steps.

Records are written by TensorBoard's `RecordWriter`. Its `EventFileWriter` is not used, because it
puts the host name and process id into the file name, and a report is meant to be shared.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_crypt.reporting.metrics import get_round_split
from fl_crypt.runs.results import Results, get_round_entries
from fl_crypt.system import files

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_FILE_PREFIX = "events.out.tfevents."
_FILE_SUFFIX = ".fl-crypt"
# Fields with these prefixes are not evaluation metrics, so they never get a `validation_` tag.
_TRAINING_FIELD_PREFIXES = ("train_loss", "clients", "seconds", "bytes_", "epsilon")


class RoundEventWriter:
    """Keeps the event files in `directory` up to date while a run trains.

    The first call writes the run's history, and later calls serialise only the new rounds. No file
    stays open between calls.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path: Path | None = None
        self._entry_count = 0
        self._last_entry: dict[str, Any] = {}
        self._elapsed_seconds = 0.0

    def write_new_rounds(self, results: Results) -> None:
        """Write the rounds of `results` that were evaluated since the previous call."""
        entries = get_round_entries(results)
        while entries and entries[-1]["accuracy"] is None:  # not evaluated, or not yet
            entries.pop()
        if not entries:
            return
        if self._path and self._can_append(entries):
            new_entries = entries[self._entry_count :]
            events = _build_round_events(results, new_entries, self._elapsed_seconds)
            with self._path.open("ab") as file:
                file.write(_encode_records(events))
        else:
            new_entries = entries
            self._elapsed_seconds = 0.0
            self._path = write_events(results, self._directory)
        for entry in new_entries:
            self._elapsed_seconds += entry["seconds"]
        self._entry_count = len(entries)
        self._last_entry = dict(entries[-1])

    def _can_append(self, entries: Sequence[Mapping[str, Any]]) -> bool:
        """Return whether the last written round is unchanged, and its file is still the latest."""
        return (
            self._entry_count <= len(entries)
            and entries[self._entry_count - 1] == self._last_entry
            and self._path == _find_latest_file(self._directory)
        )


def write_events(results: Results, directory: Path) -> Path:
    """Make the events in `directory` show exactly the evaluated rounds of `results`.

    Args:
        results: The content of a run's results.json.
        directory: The run's report directory. It is created if it does not exist.

    Returns:
        The event file that holds these rounds. It is new, unless the latest file already did.
    """
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    # TensorBoard ignores the first START that it reads. Each later one purges all earlier steps.
    start_event = Event(session_log=SessionLog(status=SessionLog.START))
    header_events = [Event(file_version="brain.Event:2"), start_event, start_event]
    round_events = _build_round_events(results, get_round_entries(results), elapsed_seconds=0.0)
    content = _encode_records([*header_events, *round_events])

    latest_path = _find_latest_file(directory)
    if latest_path and latest_path.read_bytes() == content:
        return latest_path
    file_index = _get_file_index(latest_path) + 1 if latest_path else 0
    path = directory / f"{_FILE_PREFIX}{file_index:06d}{_FILE_SUFFIX}"
    files.write_bytes(path, content)
    return path


def _build_round_events(
    results: Results, entries: Iterable[dict[str, Any]], elapsed_seconds: float
) -> list["Event"]:
    """Return an event for each evaluated round in `entries`.

    An event's wall time is the cumulative training time, so equal rounds give equal bytes.
    """
    from tensorboard.compat.proto.event_pb2 import Event

    events = []
    for entry in entries:
        elapsed_seconds += entry["seconds"]
        if entry["accuracy"] is None:
            continue
        event = Event(step=entry["round"], wall_time=elapsed_seconds)
        is_validation = get_round_split(results, entry) == "validation"
        for name, value in sorted((entry | {"clients": len(entry["clients"])}).items()):
            if name == "round" or not isinstance(value, int | float):
                continue
            tag = name
            if is_validation and not name.startswith(_TRAINING_FIELD_PREFIXES):
                tag = f"validation_{name.removeprefix('test_')}"
            event.summary.value.add(tag=f"{entry['stage']}/{tag}", simple_value=value)
        events.append(event)
    return events


def _encode_records(events: Iterable["Event"]) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def _find_latest_file(directory: Path) -> Path | None:
    return max(directory.glob(f"{_FILE_PREFIX}[0-9]*{_FILE_SUFFIX}"), default=None)


def _get_file_index(path: Path) -> int:
    return int(path.name.removeprefix(_FILE_PREFIX).partition(".")[0])
