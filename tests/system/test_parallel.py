import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fl_crypt.system.parallel import open_torch_thread_pool, parallel_map

# The child inherits the pipe of standard output, so the pipe closes only when both have exited.
PARENT_SCRIPT = """
import os, time
from fl_crypt.system.parallel import exit_with_parent

parent_pid = os.getpid()
if os.fork() == 0:
    exit_with_parent(parent_pid)
    print("started", flush=True)
time.sleep(90)
print("timed out", flush=True)
"""


def test_parallel_map_is_concurrent_ordered_and_bounded():
    barrier = threading.Barrier(3, timeout=60)
    started = []

    def negate(index):
        started.append(index)
        if index < 3:
            barrier.wait()
        return -index

    with ThreadPoolExecutor(3) as executor:
        for index, value in enumerate(parallel_map(executor, negate, range(100), prefetch_count=6)):
            assert value == -index
            assert max(started) <= index + 6
    assert sorted(started) == list(range(100))


def test_parallel_map_cancels_pending_calls_when_closed():
    is_closed = threading.Event()
    started = []

    def block_after_first(index):
        started.append(index)
        return index == 0 or is_closed.wait(60)

    with ThreadPoolExecutor(1) as executor:
        values = parallel_map(executor, block_after_first, itertools.count(), prefetch_count=5)
        next(values)
        values.close()
        is_closed.set()
    assert started in ([0], [0, 1])


def test_torch_thread_pool_propagates_exception_and_joins_threads():
    thread_count = threading.active_count()
    with pytest.raises(ZeroDivisionError), open_torch_thread_pool(3) as executor:
        list(parallel_map(executor, lambda index: 1 / (index - 5), range(100), prefetch_count=6))
    assert threading.active_count() == thread_count


def test_torch_thread_pool_is_single_threaded_and_keeps_caller_thread_count():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with open_torch_thread_pool(3) as executor:
            for worker_count in executor.map(lambda _: torch.get_num_threads(), range(20)):
                assert (worker_count, torch.get_num_threads()) == (1, 2)
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(original_count)


def test_exit_with_parent_ends_orphaned_child():
    command = [sys.executable, "-c", PARENT_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "started\n"
        parent.kill()
        assert parent.stdout.read() == ""
