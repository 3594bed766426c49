"""Error replies. A client sends only a code, and the server reads only the code."""

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode as FlowerErrorCode

from fl_crypt.system.error_codes import ErrorCode

MESSAGE_LOST = "the message was lost: the site disconnected, restarted or could not transfer it"

_FLOWER_MESSAGES = {
    FlowerErrorCode.LOAD_CLIENT_APP_EXCEPTION: "it cannot import fl-crypt; install it at the site",
    FlowerErrorCode.MESSAGE_UNAVAILABLE: MESSAGE_LOST,
    FlowerErrorCode.REPLY_MESSAGE_UNAVAILABLE: MESSAGE_LOST,
    FlowerErrorCode.NODE_UNAVAILABLE: MESSAGE_LOST,
    FlowerErrorCode.INVALID_FAB: "its SuperNode cannot verify the app bundle's signature",
    FlowerErrorCode.CLIENT_APP_CRASHED: ErrorCode.WORKER_CRASHED.message,
}
_MESSAGES = _FLOWER_MESSAGES | {int(code): code.message for code in ErrorCode}
_FATAL_CODES = frozenset(code for code in ErrorCode if code.is_fatal)

# Flower's simulation engine reports a Ray failure only as text that starts with its type.
_RAY_EXCEPTION_PREFIX = "<class 'ray.exceptions."


def create_error(code: ErrorCode) -> Error:
    """Return Flower's `Error` for `code`. Its reason is the code's name."""
    return Error(int(code), code.name)


def create_error_reply(request: Message, code: ErrorCode) -> Message:
    """Return the reply to `request` that carries `code` and nothing else."""
    return Message(create_error(code), reply_to=request)


def get_error_message(error: Error) -> str:
    """Return the fixed message for `error.code`, which may be one of Flower's, or unknown."""
    return _MESSAGES.get(error.code, ErrorCode.UNEXPECTED_EXCEPTION.message)


def is_fatal_error(error: Error) -> bool:
    """Return whether `error.code` says that the client cannot continue the run."""
    return error.code in _FATAL_CODES


def is_unclassified_error(error: Error) -> bool:
    """Return whether `error` has no code, as in every reply of a version without `ErrorCode`."""
    return error.code == FlowerErrorCode.UNKNOWN


def is_ray_worker_error(error: Error) -> bool:
    """Return whether `error` reports that a Ray worker of Flower's simulation engine died.

    This is the only function that inspects the text of an error reply.
    """
    return (error.reason or "").startswith(_RAY_EXCEPTION_PREFIX)
