"""Showing log records and a progress bar in the terminal."""

import logging
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from fl_crypt.system.logs import attach_log_handler, buffer_startup_log
from fl_crypt.system.progress import ProgressReporter, use_reporter


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the block's log records and progress on the standard error stream.

    Records are also buffered, so that run.log can include those from before it was opened.
    """
    console = create_console(stderr=True)
    is_worker_process = multiprocessing.parent_process() is not None
    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        "images,",
        rich.progress.TimeRemainingColumn(),
        "left",
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # long enough to span several rounds
        # The bars of a sweep's parallel jobs would overwrite each other.
        disable=not console.is_terminal or is_worker_process,
    )
    with (
        display,
        use_reporter(_ProgressBar(display)),
        attach_log_handler(_ConsoleHandler(console)),
        buffer_startup_log(),
    ):
        yield


def create_console(*, stderr: bool) -> Console:
    """Return a console that prints text literally, without markup, emoji or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._console.print(f"Warning: {self.format(record)}", style="yellow", soft_wrap=True)
        else:
            self._console.print(self.format(record), soft_wrap=True)


class _ProgressBar(ProgressReporter):
    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display
        self._task_id = display.add_task("", visible=False)

    def start_task(self, label: str, total: int) -> None:
        self._display.reset(self._task_id, description=label, total=total, visible=True)

    def set_completed(self, image_count: int) -> None:
        # Clients that have not replied yet may have advanced the bar further.
        completed = max(image_count, self._display.tasks[0].completed)
        self._display.update(self._task_id, completed=completed)

    def advance(self, image_count: int) -> None:
        self._display.advance(self._task_id, image_count)
