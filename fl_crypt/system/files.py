"""Atomic writes, locks and checksums. A crash leaves a file's old or new content, never a part."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fl_crypt.system.errors import InputError, WriteError

_PARTIAL_SUFFIX = ".fl-crypt-partial"
_PARTIAL_PATTERN = f".*.{'[0-9a-f]' * 8}{_PARTIAL_SUFFIX}"
_LOCK_TIMEOUT_SECONDS = 2  # the workers of a killed launcher take a moment to exit


def create_private_directory(path: Path) -> Path:
    """Create the directory `path` with owner-only permissions unless it exists, and return it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError from the block to a WriteError that names `path` and the cause."""
    try:
        yield
    except (WriteError, FileExistsError):
        raise
    except OSError as error:
        raise WriteError(f"could not write {path}: {error}") from error


@contextmanager
def write_atomically(path: Path, *, private: bool = False, replace: bool = True) -> Iterator[Path]:
    """Yield the path of a temporary file, which is flushed and becomes `path` on success.

    Args:
        path: The destination. Its parent directories are created.
        private: Whether only the owner may read the file.
        replace: Whether to overwrite an existing file.

    Raises:
        FileExistsError: `path` exists, and `replace` is false.
        WriteError: Any other OSError occurred.
    """
    partial_path = _generate_partial_path(path)
    with convert_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_path.touch(mode=0o600 if private else 0o666)
            mode = partial_path.stat().st_mode
            yield partial_path
            partial_path.chmod(mode)  # some writers replace the file instead of writing into it
            fsync_path(partial_path)
            if replace:
                partial_path.replace(path)
            else:
                path.hardlink_to(partial_path)
            fsync_path(path.parent)
        finally:
            partial_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose content is moved to `path` on success.

    Raises:
        InputError: `path` exists, and is not an empty directory.
    """
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists; name a new or empty directory")
    path = path.resolve()
    partial_path = _generate_partial_path(path)
    partial_path.mkdir(parents=True)
    try:
        yield partial_path
        if path.exists():  # it may be a shell's working directory, so it is not replaced
            for entry in partial_path.iterdir():
                shutil.move(entry, path / entry.name)
        else:
            partial_path.rename(path)
    finally:
        shutil.rmtree(partial_path, ignore_errors=True)


def write_bytes(path: Path, data: bytes, *, private: bool = False, replace: bool = True) -> None:
    """Write `data` to `path` with `write_atomically`."""
    with write_atomically(path, private=private, replace=replace) as partial_path:
        partial_path.write_bytes(data)


def validate_new_file(path: Path) -> None:
    """Raise InputError if the output `path` exists. Call this before any long work."""
    if path.exists():
        raise InputError(f"{path} exists; remove it, or name another output")


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. The caller must hold the directory's lock."""
    for path in directory.glob(_PARTIAL_PATTERN):
        path.unlink()


def contains_only(directory: Path, *names: str) -> bool:
    """Return whether `directory` has no entries except `names` and temporary files of ours."""
    return directory.is_dir() and all(
        path.name in names or path.match(_PARTIAL_PATTERN) for path in directory.iterdir()
    )


@contextmanager
def hold_lock(path: Path, resource_name: str) -> Iterator[None]:
    """Hold an inter-process lock. The operating system releases that of a killed process.

    Args:
        path: The lock file.
        resource_name: What the lock protects, such as "the run in DIR", for the error message.

    Raises:
        InputError: Another process holds the lock.
        WriteError: The lock file cannot be written.
    """
    lock = FileLock(path)
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise InputError(
            f"{resource_name} is still going in another process; wait for it, or stop it"
        ) from None
    except OSError as error:
        raise WriteError(f"could not write {path}: {error}") from error
    try:
        yield
    finally:
        lock.release()


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _generate_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{_PARTIAL_SUFFIX}")
