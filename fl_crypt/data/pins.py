"""Pinning of a run to the decoded data that it started with.

A cache entry is immutable, so a pin only records its name. Each attempt at a run (its start, or a
resume) has its own pins, which all processes that share the cache directory read. While a
`DataPins` is active, `cache.decode_dataset` resolves through it and does not scan the data again.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel

from fl_crypt.system import environment, files
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import ClientRejectedError

_active_pins: ContextVar["DataPins | None"] = ContextVar("active_pins", default=None)


class _Pin(BaseModel):
    """One dataset: a digest of its files' metadata, and a cache entry for each pixel range."""

    stamps: list[str]  # a digest of the file metadata under each watched path
    entries: dict[str, str] = {}  # paths relative to the cache directory

    def has_all_entries(self) -> bool:
        cache_directory = environment.get_cache_directory()
        return all((cache_directory / entry).exists() for entry in self.entries.values())


class DataPins:
    """The pins of one attempt at a run.

    Args:
        run_id: The run's id.
        attempt: The attempt's id.
        is_starting: Whether the attempt's data is yet to be validated against the run's.
        reuse_accepted: Whether to start from the pins that `accept` last stored for this run.
    """

    def __init__(
        self, run_id: str, attempt: str, *, is_starting: bool, reuse_accepted: bool
    ) -> None:
        self._run_directory = environment.get_cache_directory() / "pins" / run_id
        self._attempt_directory = self._run_directory / attempt
        self._is_starting = is_starting
        self._reuse_accepted = reuse_accepted
        self._used_pins: dict[str, _Pin] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Return a context in which `cache.decode_dataset` uses these pins."""
        if self._is_starting:
            with files.convert_write_errors(self._attempt_directory):
                files.create_private_directory(self._run_directory.parent)
                self._attempt_directory.mkdir(parents=True, exist_ok=True)
        token = _active_pins.set(self)
        try:
            yield
        finally:
            _active_pins.reset(token)

    def resolve(
        self,
        identity: Any,
        variant: str,
        scan_files: Callable[[], list[str]],
        get_entry: Callable[[list[str]], Path],
    ) -> Path:
        """Return the pinned cache entry of a dataset, and pin it on first use.

        Args:
            identity: The dataset's settings, as JSON values.
            variant: Names one decoding of the dataset. All variants come from the same files.
            scan_files: Returns the current digests of the dataset's file metadata.
            get_entry: Returns the cache entry for those digests, and decodes it if necessary.

        Raises:
            ClientRejectedError: The pins or the entry were deleted, or the files changed before a
                new variant was decoded.
        """
        if not self._attempt_directory.is_dir():
            raise _create_data_lost_error(f"{self._attempt_directory} does not exist")
        cache_directory = environment.get_cache_directory()
        pin_name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]
        pin_path = self._attempt_directory / pin_name
        with files.convert_write_errors(pin_path), FileLock(pin_path.with_suffix(".lock")):
            pin = _read_pin(pin_path) or self._find_accepted_pin(pin_name)
            if pin is None or variant not in pin.entries:
                file_digests = scan_files()
                pin = pin or _Pin(stamps=file_digests)
                if file_digests != pin.stamps:
                    raise _create_data_lost_error("its files changed before they were rescaled")
                pin.entries[variant] = str(get_entry(file_digests).relative_to(cache_directory))
            _write_pin(pin_path, pin)
        self._used_pins[pin_name] = pin

        directory = cache_directory / pin.entries[variant]
        if not directory.is_dir():
            raise _create_data_lost_error(f"{directory} does not exist")
        if not self._is_starting:
            self.accept()
        return directory

    def accept(self) -> None:
        """Store the pins used so far as the run's, for a later attempt with `reuse_accepted`."""
        for name, pin in self._used_pins.items():
            _write_pin(self._run_directory / name, pin)

    def _find_accepted_pin(self, name: str) -> _Pin | None:
        pin = _read_pin(self._run_directory / name) if self._reuse_accepted else None
        if pin and self._is_starting and not pin.has_all_entries():
            return None  # decode again; the run's fingerprints reject data that has changed
        return pin


def get_active_pins() -> DataPins | None:
    """Return the pins of the enclosing `DataPins.activate` block, if there is one."""
    return _active_pins.get()


def _read_pin(path: Path) -> _Pin | None:
    return _Pin.model_validate_json(path.read_bytes()) if path.exists() else None


def _write_pin(path: Path, pin: _Pin) -> None:
    if pin != _read_pin(path):
        files.write_bytes(path, pin.model_dump_json().encode(), private=True)


def _create_data_lost_error(cause: str) -> ClientRejectedError:
    return ClientRejectedError(
        f"the data that the run started with is unavailable: {cause}",
        code=ErrorCode.PINNED_DATA_LOST,
    )
