"""The minimum time between commits, which bounds their share of a run's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_INTERVAL_FACTOR = 50  # so commits take 2% of the time
_MAX_INTERVAL_SECONDS = 30.0  # bounds the work that a killed run loses


class CommitTimer:
    """Spaces commits by a multiple of the last one's duration. The first is due at once.

    Attributes:
        interval_seconds: The time from the end of the last commit until the next is due.
    """

    def __init__(self) -> None:
        self.interval_seconds = 0.0
        self._last_end_time = time.monotonic()

    def is_commit_due(self) -> bool:
        """Return whether `interval_seconds` have passed since the last commit."""
        return time.monotonic() - self._last_end_time >= self.interval_seconds

    @contextmanager
    def measure_commit(self) -> Iterator[None]:
        """Time the commit in the block, and start the next interval."""
        start_time = time.monotonic()
        yield
        self._last_end_time = time.monotonic()
        duration = self._last_end_time - start_time
        self.interval_seconds = min(_INTERVAL_FACTOR * duration, _MAX_INTERVAL_SECONDS)
