"""Timing and memory measurement for the benchmarks. Measuring a process requires Linux.

This module imports neither torch nor fl_crypt: a child process inherits its parent's peak memory
and environment variables.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
FL_CRYPT_COMMAND = (sys.executable, "-m", "fl_crypt")

_PSS_INTERVAL_SECONDS = 1.0  # each sample walks the page tables, which is slow


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


class LogLine(NamedTuple):
    """A line of a process's stderr."""

    seconds: float  # since the process started
    resident_gb: float
    text: str


@dataclass(frozen=True)
class ProcessMeasurement:
    """The cost of a whole process, including its imports and its exit."""

    seconds: float
    cpu_seconds: float
    peak_gb: float  # resident memory of the largest single process
    peak_pss_gb: float  # proportional set size of the process and its children; 0 if not sampled
    log_lines: list[LogLine]

    def find_log_lines(self, text: str) -> list[LogLine]:
        """Return the lines of stderr that contain `text`."""
        return [line for line in self.log_lines if text in line.text]


def time_call(function: Callable[[], Any]) -> Timing:
    """Call `function`, and return its wall time and the CPU time of this process."""
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    function()
    return Timing(time.perf_counter() - start_time, time.process_time() - start_cpu_time)


def measure_process(
    command: Sequence[object],
    *,
    directory: str | None = None,
    variables: Mapping[str, str] | None = None,
    sample_pss: bool = False,
) -> ProcessMeasurement:
    """Run `command` to completion. If it fails, exit with its stderr.

    Args:
        command: The program and its arguments, each converted with `str`.
        directory: The working directory. None keeps the current one.
        variables: Environment variables to add.
        sample_pss: Whether to measure `peak_pss_gb`, which slows the process slightly.
    """
    start_time = time.monotonic()
    process = psutil.Popen(
        list(map(str, command)),
        cwd=directory,
        env={**os.environ, **(variables or {})},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    has_exited = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        peak_pss = executor.submit(_sample_peak_pss, process, has_exited) if sample_pss else None
        try:
            log_lines = [
                LogLine(time.monotonic() - start_time, process.memory_info().rss / 1e9, text)
                for text in process.stderr
            ]
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.monotonic() - start_time
        finally:
            has_exited.set()
    if status:
        stderr = "".join(line.text for line in log_lines)
        sys.exit(f"{stderr}A benchmarked process exited with {os.waitstatus_to_exitcode(status)}")
    return ProcessMeasurement(
        seconds=seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_gb=usage.ru_maxrss * 1024 / 1e9,
        peak_pss_gb=peak_pss.result() / 1e9 if peak_pss else 0.0,
        log_lines=log_lines,
    )


def measure_run(
    *overrides: str, source_directory: Path | str = REPOSITORY_ROOT, **variables: str
) -> tuple[ProcessMeasurement, dict[str, Any]]:
    """Measure `fl-crypt run` with a temporary output directory and keystore.

    Args:
        *overrides: The command's arguments.
        source_directory: The checkout whose code runs.
        **variables: Environment variables to add.

    Returns:
        The measurement, and the content of results.json. For a sweep, that of its first job.
    """
    with TemporaryDirectory() as directory:
        paths = [f"output_dir={directory}/run", f"keystore={directory}/keys"]
        measurement = measure_process(
            [*FL_CRYPT_COMMAND, "run", *overrides, *paths],
            directory=directory,  # `python -m` would prefer a checkout in the working directory
            variables=variables | {"PYTHONPATH": build_python_path(Path(source_directory))},
        )
        results_path = min(Path(directory).rglob("results.json"))
        return measurement, json.loads(results_path.read_text())


@contextmanager
def extract_revision(revision: str) -> Iterator[Path]:
    """Yield a temporary directory with the byte-compiled files of a git revision."""
    with TemporaryDirectory() as directory:
        archive_path = Path(directory, "revision.tar")
        measure_process(["git", "-C", REPOSITORY_ROOT, "archive", "-o", archive_path, revision])
        measure_process(["tar", "-xf", archive_path], directory=directory)
        compileall.compile_dir(directory, quiet=1)
        yield Path(directory)


def build_python_path(*directories: Path) -> str:
    """Return a PYTHONPATH of absolute paths: `directories`, then this process's own."""
    inherited = [Path(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.pathsep.join(str(path.resolve()) for path in (*directories, *inherited))


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help keeps the lines of `description`, and shows the defaults."""
    return argparse.ArgumentParser(description=description, formatter_class=_HelpFormatter)


def parse_directory(text: str) -> Path:
    """Convert a command-line argument to the absolute path of an existing directory."""
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return Path(text).resolve()


class _HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def _sample_peak_pss(process: psutil.Process, has_exited: threading.Event) -> int:
    peak_bytes = 0
    while not has_exited.is_set():
        with suppress(psutil.Error):
            members = [process, *process.children()]
            peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in members))
        has_exited.wait(_PSS_INTERVAL_SECONDS)
    return peak_bytes
