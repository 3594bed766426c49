"""The user's private disk cache of decoded datasets, partitions and model outputs.

The cache has one directory per namespace, and in it one directory per entry.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from fl_crypt.config import components
from fl_crypt.config.paths import resolve_data_path
from fl_crypt.config.schema import DataConfig
from fl_crypt.data.images.discovery import walk_files
from fl_crypt.data.pins import get_active_pins
from fl_crypt.data.source import IndexedSource
from fl_crypt.system import environment, files
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import (
    InputError,
    RunError,
    WriteError,
    get_error_code,
    set_default_error_code,
)
from fl_crypt.system.logs import logger

# Incrementing a version invalidates all entries, or all decoded datasets.
_CACHE_FORMAT_VERSION = 1
_DATASET_FORMAT_VERSION = 4
_MIN_PRUNE_AGE_SECONDS = 60  # a more recently touched entry may be in use


class DataSource(Protocol):
    """The interface of the class that `data.source` names."""

    def decode(self, path: Path | None, directory: Path) -> None:
        """Decode the dataset at `path`, or at its default location, into `directory`."""


def decode_dataset(
    data: DataConfig,
    code_dirs: Sequence[str] = (),
    *,
    is_complete: bool = False,
    one_site: bool = False,
    split_key: bytes | None = None,
) -> Path:
    """Return the cache directory of a decoded dataset, decoding it if it is not cached.

    A change to the source files gives a new directory, unless the run has pinned the dataset.

    Args:
        data: The source and its path.
        code_dirs: The directories in which to look for a user's source class.
        is_complete: No other site adds classes, so a source can reject the dataset before decoding.
        one_site: Other sites add images, so this dataset may lack classes.
        split_key: The result of `keyed_hash.get_split_key`.

    Raises:
        InputError: `data.path` does not exist, or the source rejects it.
        WriteError: The cache cannot be written.
    """
    source: DataSource = components.instantiate_component(
        "data.source",
        data.source,
        code_dirs,
        whole=is_complete,
        one_site=one_site,
        split_key=split_key,
    )
    path = resolve_data_path(data.path) if data.path else None

    def scan_files() -> list[str]:
        if not data.path:
            return []
        root = resolve_existing_path(data.path)
        with set_default_error_code(ErrorCode.DATA_UNREADABLE):
            paths = source.get_watched_paths(root) if isinstance(source, IndexedSource) else [root]
            return [_hash_file_metadata(watched_path) for watched_path in paths]

    def write_entry(directory: Path) -> None:
        try:
            with set_default_error_code(ErrorCode.DATA_UNREADABLE):
                source.decode(path, directory)
        except RunError as error:
            if get_error_code(error) is ErrorCode.DISK_FULL:
                raise WriteError(f"could not write {directory}: {error}") from error
            raise
        logger.info("Decoded %s into the cache", data.name)

    def get_entry(metadata_hashes: list[str]) -> Path:
        key = [_DATASET_FORMAT_VERSION, data.source, str(path), metadata_hashes, one_site]
        if split_key:
            key.append(split_key.hex())
        return get_or_create_entry("data", key, write_entry)

    pins = get_active_pins()
    if pins is None:
        return get_entry(scan_files())
    settings = dict(data.source)
    pixel_range = json.dumps(settings.pop("pixel_range", None))
    return pins.resolve([settings, data.path, one_site], pixel_range, scan_files, get_entry)


def resolve_existing_path(data_path: str) -> Path:
    """Return the value of `data.path` as an absolute path, or raise InputError if it is missing."""
    path = resolve_data_path(data_path)
    if not path.exists():
        raise InputError(f"data.path {path} does not exist", code=ErrorCode.DATA_NOT_FOUND)
    return path


def get_or_create_entry(namespace: str, key: Any, write_entry: Callable[[Path], None]) -> Path:
    """Return the directory of a cache entry. The first process to request it creates it.

    Args:
        namespace: The cache's subdirectory, such as "data".
        key: A JSON value with everything that the entry's content depends on.
        write_entry: Fills an empty directory, which then becomes the entry atomically.
    """
    encoded_key = json.dumps([_CACHE_FORMAT_VERSION, key], sort_keys=True).encode()
    entry_name = hashlib.sha256(encoded_key).hexdigest()[:24]
    directory = environment.get_cache_directory() / namespace / entry_name
    if directory.exists():
        return directory
    with files.convert_write_errors(directory), _lock_entry(directory):
        if directory.exists():  # another process created it while this one waited for the lock
            return directory
        partial_directory = directory.with_suffix(".partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        try:
            write_entry(files.create_private_directory(partial_directory))
            partial_directory.rename(directory)
        finally:
            shutil.rmtree(partial_directory, ignore_errors=True)
    return directory


def prune_cache(namespace: str, max_bytes: float) -> None:
    """Remove the least recently touched entries until `namespace` has at most `max_bytes`."""
    paths = list((environment.get_cache_directory() / namespace).glob("*"))
    for path in paths:
        if path.suffix == ".removed":  # left by a process that was killed while pruning
            shutil.rmtree(path, ignore_errors=True)
    entries = [path for path in paths if not path.suffix]
    total_bytes = 0
    with suppress(FileNotFoundError):  # another process is pruning too
        for entry in sorted(entries, key=lambda path: -path.stat().st_mtime_ns):
            total_bytes += sum(file.stat().st_size for file in entry.iterdir())
            age_seconds = time.time() - entry.stat().st_mtime
            if total_bytes > max_bytes and age_seconds > _MIN_PRUNE_AGE_SECONDS:
                shutil.rmtree(entry.rename(entry.with_suffix(".removed")))


def _lock_entry(directory: Path) -> FileLock:
    files.create_private_directory(directory.parent)
    return FileLock(directory.with_suffix(".lock"))


def _hash_file_metadata(path: Path) -> str:
    """Return a hash of the names, sizes and timestamps of the files at or under `path`.

    It includes ctime, which changes even when a copy preserves a file's size and mtime.
    """
    digest = hashlib.sha256()
    for file in walk_files(path) if path.is_dir() else [path]:
        stat = file.stat(follow_symlinks=file.is_file())
        metadata = (os.fspath(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(ascii(metadata).encode())
    return digest.hexdigest()
