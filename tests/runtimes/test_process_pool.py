"""The scheduling of `ProcessPoolGrid`, with fake workers."""

import threading
import time
from contextlib import closing

import numpy as np
from flwr.app import Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.runtimes.process_pool import ProcessPoolGrid
from fl_crypt.runtimes.worker_process import Reply


class FakeWorker:
    """Stands in for a worker process and for the ClientApp, and records which clients started."""

    def __init__(self):
        self.started_ids = []
        self._lock = threading.Lock()

    def handle_message(self, message, context):
        with self._lock:
            self.started_ids.append(context.node_config["partition-id"])
        time.sleep(0.001)
        return Message(RecordDict(), reply_to=message)

    def execute(self, request):
        return Reply(self.handle_message(*request))


def run_round(shard_sizes, process_count, prefetch_count):
    """Return, for each pulled reply, its client ID and the IDs of the clients started by then."""
    splits = [Split(np.empty(0), np.arange(size), np.arange(size)) for size in shard_sizes]
    shards = [Dataset(split, split, ()) for split in splits]
    worker = FakeWorker()
    grid = ProcessPoolGrid(worker.handle_message, shards, [worker] * process_count, prefetch_count)
    node_ids = grid.get_node_ids()
    messages = [Message(RecordDict(), node_id, "train") for node_id in node_ids]
    pulls = []
    with closing(grid):
        for message_id in grid.push_messages(messages):
            (reply,) = grid.pull_messages([message_id])
            pulls.append((node_ids.index(reply.metadata.src_node_id), list(worker.started_ids)))
    return pulls


@given(
    shard_sizes=st.lists(st.integers(1, 50), min_size=1, max_size=12),
    process_count=st.integers(0, 3),
    prefetch_count=st.integers(0, 5),
)
def test_grid_returns_replies_in_order_with_bounded_prefetch(
    shard_sizes, process_count, prefetch_count
):
    pulls = run_round(shard_sizes, process_count, prefetch_count)

    expected_ids = list(range(len(shard_sizes)))
    _, all_started_ids = pulls[-1]
    assert [client_id for client_id, _ in pulls] == expected_ids
    assert sorted(all_started_ids) == expected_ids
    for client_id, started_ids in pulls:
        assert max(started_ids) <= client_id + prefetch_count


def test_grid_schedules_largest_shard_first():
    _, started_ids = run_round([1, 5, 9, 3], process_count=0, prefetch_count=4)[-1]

    assert started_ids == [2, 1, 3, 0]
