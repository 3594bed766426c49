"""Concurrency helpers for thread pools, process pools and their workers."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

_PARENT_POLL_SECONDS = 0.2


def parallel_map(
    executor: Executor,
    function: Callable[[InputT], OutputT],
    items: Iterable[InputT],
    *,
    prefetch_count: int,
) -> Generator[OutputT, None, None]:
    """Yield `function(item)` for each item, in order.

    Unlike `Executor.map`, this consumes `items` lazily, so memory use is bounded. An exception, or
    closing the generator, cancels the calls that have not started.

    Args:
        executor: Runs the calls. The caller shuts it down.
        function: Must be picklable if `executor` is a process pool.
        items: The arguments, one for each call.
        prefetch_count: The maximum number of calls submitted beyond the one being awaited.
    """
    pending: deque[Future[OutputT]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@contextmanager
def open_torch_thread_pool(thread_count: int) -> Iterator[Executor]:
    """Yield a pool of `thread_count` threads, in each of which torch is single-threaded."""
    import torch

    def disable_intra_op_parallelism() -> None:
        torch.get_num_threads()  # torch's lazy setup of this thread would undo the next line
        torch.set_num_threads(1)

    caller_thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(thread_count, initializer=disable_intra_op_parallelism)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(caller_thread_count)  # later threads inherit the last setting


def exit_with_parent(parent_pid: int | None = None) -> None:
    """Start a daemon thread that exits this process once its parent has terminated.

    The workers of a killed process would otherwise block forever, and keep their memory.

    Args:
        parent_pid: The id of the process that started this one. None is the current parent, which
            misses a parent that terminated before this call.
    """
    expected_pid = os.getppid() if parent_pid is None else parent_pid

    def monitor_parent() -> None:
        while os.getppid() == expected_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=monitor_parent, daemon=True).start()
