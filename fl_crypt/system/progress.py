"""The interface through which work reports its progress. The entry point chooses the display."""

from collections.abc import Iterator
from contextlib import contextmanager


class ProgressReporter:
    """Tracks one task at a time, counted in images. This base class discards all progress."""

    def start_task(self, label: str, total: int) -> None:
        """Replace the current task by a new one of `total` images."""

    def set_completed(self, image_count: int) -> None:
        """Report that the server has received replies for `image_count` images in total."""

    def advance(self, image_count: int) -> None:
        """Report that this process has finished a batch of `image_count` images."""


_reporter = ProgressReporter()


def get_reporter() -> ProgressReporter:
    """Return the reporter of the innermost `use_reporter` block, or else a no-op reporter."""
    return _reporter


@contextmanager
def use_reporter(reporter: ProgressReporter) -> Iterator[None]:
    """Send the progress of all threads to `reporter` during the block."""
    global _reporter
    previous_reporter = _reporter
    _reporter = reporter
    try:
        yield
    finally:
        _reporter = previous_reporter
