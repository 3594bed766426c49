"""A Grid that runs clients in parallel, in this process and in worker processes."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from flwr.app import Message, MessageType
from flwr.clientapp import ClientApp

from fl_crypt.data.dataset import Dataset
from fl_crypt.protocol.cohorts import CohortOptions, CohortTask
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.runtimes.worker_process import Reply, Request, WorkerProcess, execute_request


class ProcessPoolGrid(InProcessGrid):
    """Schedules the longest pending request on each idle worker, to balance their loads.

    The thread that pulls a reply is a worker too, for as long as it would otherwise wait. The
    server still pulls the replies in its own order, so results do not depend on the schedule.

    Args:
        app: Handles the messages that run in this process.
        shards: Each client's data, whose size estimates the duration of a message.
        workers: The worker processes. The caller kills them.
        prefetch_count: Only this many of the oldest unread requests may start before they are
            pulled, which bounds the number of replies in memory.
        cohort_options: None if the server must use messages only.
    """

    def __init__(
        self,
        app: ClientApp,
        shards: Sequence[Dataset],
        workers: Sequence[WorkerProcess],
        prefetch_count: int,
        cohort_options: CohortOptions | None = None,
    ) -> None:
        super().__init__(app, len(shards))
        self.cohort_options = cohort_options
        self._shard_by_node = dict(zip(self.get_node_ids(), shards, strict=True))
        self._prefetch_count = prefetch_count
        # The condition guards the four attributes below.
        self._condition = threading.Condition()
        self._pending_requests: dict[str, Request] = {}
        self._unread_replies: dict[str, Reply | None] = {}  # in push order; None until ready
        self._worker_error: Exception | None = None
        self._is_closed = False
        for worker in workers:
            threading.Thread(target=self._dispatch_to, args=[worker], daemon=True).start()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return self._push_requests([(message, self._get_context(message)) for message in messages])

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._await_reply(message_id).value for message_id in message_ids]

    def run_tasks(self, tasks: Iterable[CohortTask]) -> Iterator[Any]:
        """Yield the result of each task, in order."""
        for request_id in self._push_requests(list(tasks)):
            yield self._await_reply(request_id).value

    def close(self) -> None:
        """Stop dispatching requests to the workers."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _push_requests(self, requests: Sequence[Request]) -> list[str]:
        request_by_id = {next(self._message_ids): request for request in requests}
        with self._condition:
            self._pending_requests |= request_by_id
            self._unread_replies |= dict.fromkeys(request_by_id)
            self._condition.notify_all()
        return list(request_by_id)

    def _await_reply(self, awaited_id: str) -> Reply:
        """Execute pending requests in this thread until the reply to `awaited_id` is ready."""

        def can_proceed() -> bool:
            is_resolved = self._worker_error or self._unread_replies[awaited_id]
            return bool(is_resolved or self._list_schedulable_ids(awaited_id))

        while True:
            with self._condition:
                self._condition.wait_for(can_proceed)
                if self._worker_error:
                    raise self._worker_error
                reply = self._unread_replies[awaited_id]
                if reply:
                    del self._unread_replies[awaited_id]
                    self._condition.notify_all()
                    return reply
                request_id, request = self._pop_longest_request(awaited_id)
            self._store_reply(request_id, execute_request(self._app, request))

    def _dispatch_to(self, worker: WorkerProcess) -> None:
        """Send pending requests to `worker` until the grid is closed or the worker fails."""
        try:
            while True:
                with self._condition:
                    self._condition.wait_for(
                        lambda: self._is_closed or self._list_schedulable_ids()
                    )
                    if self._is_closed:
                        return
                    request_id, request = self._pop_longest_request()
                self._store_reply(request_id, worker.execute(request))
        except Exception as error:
            with self._condition:
                self._worker_error = error
                self._condition.notify_all()

    def _list_schedulable_ids(self, *awaited_ids: str) -> list[str]:
        """Return the pending requests that are in the prefetch window, or among `awaited_ids`."""
        candidate_ids = (*islice(self._unread_replies, self._prefetch_count), *awaited_ids)
        return [request_id for request_id in candidate_ids if request_id in self._pending_requests]

    def _pop_longest_request(self, *awaited_ids: str) -> tuple[str, Request]:
        request_id = max(self._list_schedulable_ids(*awaited_ids), key=self._get_example_count)
        return request_id, self._pending_requests.pop(request_id)

    def _get_example_count(self, request_id: str) -> int:
        request = self._pending_requests[request_id]
        if isinstance(request, CohortTask):
            return request.example_count
        metadata = request[0].metadata
        shard = self._shard_by_node[metadata.dst_node_id]
        return len(shard.train if metadata.message_type == MessageType.TRAIN else shard.test)

    def _store_reply(self, request_id: str, reply: Reply) -> None:
        with self._condition:
            self._unread_replies[request_id] = reply
            self._condition.notify_all()
