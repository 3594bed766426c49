"""Detecting nodes that disconnect or restart while they have a message in flight.

A SuperLink reports a message as lost only if it is polled while its node is offline. After a
restart the node is online again, with the same id, and the message is never delivered again.
"""

import time

from flwr.serverapp import Grid

from fl_crypt.system.logs import logger

_REFRESH_SECONDS = 1.0


class NodeMonitor:
    """Compares each watched node's activation time with the one it had when it got a message."""

    def __init__(self, grid: Grid, client_by_node: dict[int, int]) -> None:
        self._grid = grid
        self._client_by_node = client_by_node
        self._activation_times: dict[int, str] = {}  # of the nodes that are online
        self._refresh_time = 0.0
        self._watched: dict[int, str] = {}
        self._interrupted: set[int] = set()

    def watch(self, node_id: int) -> bool:
        """Start to watch a node that is about to get a message. Return False if it is offline."""
        self.refresh()
        if node_id not in self._activation_times:
            return False
        self._watched[node_id] = self._activation_times[node_id]
        return True

    def unwatch(self, node_id: int) -> None:
        """Stop watching a node."""
        self._watched.pop(node_id, None)
        self._interrupted.discard(node_id)

    def was_interrupted(self, node_id: int) -> bool:
        """Return whether the node has been offline since `watch`, as of the last refresh."""
        return node_id in self._interrupted

    def refresh(self) -> None:
        """Query the nodes, at most once in `_REFRESH_SECONDS`, and log each new interruption."""
        if time.monotonic() < self._refresh_time:
            return
        nodes = self._grid.get_nodes()
        self._activation_times = {node.node_id: node.last_activated_at for node in nodes}
        self._refresh_time = time.monotonic() + _REFRESH_SECONDS
        for node_id, activation_time in list(self._watched.items()):
            if self._activation_times.get(node_id) != activation_time:
                del self._watched[node_id]
                self._interrupted.add(node_id)
                if node_id in self._client_by_node:
                    logger.warning(
                        "Client %d disconnected or restarted", self._client_by_node[node_id]
                    )
