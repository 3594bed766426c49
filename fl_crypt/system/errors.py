"""The exception hierarchy, and the mapping from any exception to an error code."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from fl_crypt.system.error_codes import ErrorCode

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch raises a plain RuntimeError for the CPU and for MPS, and a subclass for CUDA.
_TORCH_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory")


class FlCryptError(Exception):
    """The base class of fl-crypt's errors.

    The message names the cause, and is meant for the user.
    """

    code: ErrorCode | None = None  # what a client sends to the server in place of the message

    def __init__(self, *args: object, code: ErrorCode | None = None) -> None:
        super().__init__(*args)
        if code is not None:
            self.code = code


class InputError(FlCryptError, ValueError):
    """An `FlCryptError` for a setting, path, file or model that cannot be used."""


class ClientRejectedError(InputError):
    """A client cannot continue the run at all, so the server must stop it, not skip the client."""

    code = ErrorCode.REJECTED


class RunError(FlCryptError):
    """An `FlCryptError` for a run that started and did not finish."""


class WriteError(RunError, OSError):
    """A file or directory could not be written. The operating system's error is `__cause__`."""

    code = ErrorCode.WRITE_FAILED


def describe_error(error: BaseException) -> str:
    """Return the text of `error` on one line, after its type unless it is an `FlCryptError`."""
    text = " ".join(str(error).split())
    return text if isinstance(error, FlCryptError) else f"{type(error).__name__}: {text}"


def get_error_code(error: BaseException) -> ErrorCode:
    """Return the code of the innermost exception that has one, among `error` and its causes."""
    codes = filter(None, map(_get_direct_code, reversed(_list_causes(error))))
    return next(codes, ErrorCode.UNEXPECTED_EXCEPTION)


@contextmanager
def set_default_error_code(code: ErrorCode) -> Iterator[None]:
    """Set `code` on an exception from the block that has no error code.

    An exception that is not an `FlCryptError` becomes the cause of a `RunError`.
    """
    try:
        yield
    except FlCryptError as error:
        error.code = error.code or code
        raise
    except Exception as error:
        raise RunError(describe_error(error), code=code) from error


def redact_error(error: BaseException) -> BaseException:
    """Return `error` as a shareable file may record it: an error from reading data has no text."""
    # An error raised `from None` can still repeat the text of its context.
    for cause in _list_causes(error, include_context=isinstance(error, Exception)):
        if _get_direct_code(cause) is ErrorCode.DATA_UNREADABLE:
            return FlCryptError(get_error_code(cause).message)
    return error


def _list_causes(error: BaseException, *, include_context: bool = False) -> list[BaseException]:
    """Return `error` and its chain of `__cause__`, or else `__context__`, outermost first."""
    chain: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in chain:
        chain.append(current)
        current = current.__cause__ or (current.__context__ if include_context else None)
    return chain


def _get_direct_code(error: BaseException) -> ErrorCode | None:
    if isinstance(error, FlCryptError):
        return error.code
    if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
        return ErrorCode.DISK_FULL
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and any(text in str(error) for text in _TORCH_OUT_OF_MEMORY_TEXTS)
    ):
        return ErrorCode.OUT_OF_MEMORY
    return None
