"""Process-wide state: restoring it in a caller's process, and claiming a process of our own."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

# torch sets this variable to its default as a side effect of importing `torch._dynamo`.
INDUCTOR_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

_cleanup_stack: ContextVar[ExitStack | None] = ContextVar("cleanup_stack", default=None)
_is_claimed = False


def claim_process() -> None:
    """Declare that this process runs only fl-crypt, which permits irreversible tuning.

    Entry points call this: the command line, worker processes and Flower's app processes.
    """
    global _is_claimed
    _is_claimed = True


def is_process_claimed() -> bool:
    """Return whether an entry point has called `claim_process`."""
    return _is_claimed


@contextmanager
def restore_process_state() -> Iterator[None]:
    """Run the block's registered cleanups on exit, and restore TORCHINDUCTOR_CACHE_DIR.

    Every public function that builds a model is decorated with this. Cleanups run in reverse
    order of registration, also after an exception.
    """
    with ExitStack() as stack:
        stack.callback(_cleanup_stack.reset, _cleanup_stack.set(stack))
        stack.callback(_set_inductor_cache, os.environ.get(INDUCTOR_CACHE_VARIABLE))
        yield


def register_cleanup(cleanup: Callable[[], object]) -> None:
    """Call `cleanup` when the innermost `restore_process_state` block of this thread exits.

    Outside such a block, as in a worker process, `cleanup` is discarded.
    """
    stack = _cleanup_stack.get()
    if stack is not None:
        stack.callback(cleanup)


def _set_inductor_cache(directory: str | None) -> None:
    if directory is None:
        os.environ.pop(INDUCTOR_CACHE_VARIABLE, None)
    else:
        os.environ[INDUCTOR_CACHE_VARIABLE] = directory
