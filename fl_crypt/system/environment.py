"""The process's environment: telemetry switches, CPU and memory limits, and user directories."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

_TELEMETRY_VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}

# The same switches as module attributes, for libraries that were imported before fl_crypt.
_TELEMETRY_ATTRIBUTES = [
    ("flwr.supercore.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("flwr_datasets.common.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
    ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
]

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class _MemoryController(NamedTuple):
    limit_file: str
    usage_file: str
    stat_prefix: str  # of the entries in memory.stat that include descendant cgroups


# By the controller's name, which is empty in cgroup v2.
_MEMORY_CONTROLLERS = {
    "": _MemoryController("memory.max", "memory.current", ""),
    "memory": _MemoryController("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def prepare_process() -> None:
    """Disable third-party telemetry and shorten OpenMP's spin-wait, also in child processes."""
    os.environ.update(_TELEMETRY_VARIABLES)
    for module_name, attribute, value in _TELEMETRY_ATTRIBUTES:
        if module_name in sys.modules:
            setattr(sys.modules[module_name], attribute, value)
    # OpenMP's long default spin makes two runs that share cores many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection during the block, which imports large libraries.

    Collection would take a fifth of the time that torch and timm need to load.
    """
    was_enabled = gc.isenabled()
    initial_module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > initial_module_count and not gc.get_freeze_count():
            # This pair moves the new objects to the oldest generation without traversing them.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def get_cache_directory() -> Path:
    """Return `$FL_CRYPT_CACHE`, or else the platform's cache directory for this user."""
    directory = os.environ.get("FL_CRYPT_CACHE")
    return Path(directory).absolute() if directory else platformdirs.user_cache_path("fl-crypt")


def get_default_keystore() -> Path:
    """Return the keystore for `keystore=null`, in the platform's data directory for this user."""
    return platformdirs.user_data_path("fl-crypt") / "keystore"


def count_usable_cores() -> int:
    """Return the number of physical cores, at most OMP_NUM_THREADS, which Ray and joblib set."""
    import joblib

    core_count: int = joblib.cpu_count(only_physical_cores=True)
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(core_count, int(thread_limit))) if thread_limit.isdigit() else core_count


def get_total_memory() -> int:
    """Return the machine's memory in bytes, or the limit of a container or batch job if less."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_cgroup_limits())])


def get_available_memory() -> int:
    """Return the bytes that can still be allocated, on the machine and within every cgroup."""
    import psutil

    cgroup_headroom = [max(0, limit - usage) for limit, usage in _read_cgroup_limits()]
    return min([psutil.virtual_memory().available, *cgroup_headroom])


def _read_cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage in bytes of this process's cgroup, and of its ancestors."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controller_name, path = line.split(":", 2)
        if controller_name not in _MEMORY_CONTROLLERS:
            continue
        own_cgroup = Path(path.lstrip("/"))
        for cgroup in (own_cgroup, *own_cgroup.parents):
            directory = _CGROUP_ROOT / controller_name / cgroup
            with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                yield _read_cgroup_memory(directory, _MEMORY_CONTROLLERS[controller_name])


def _read_cgroup_memory(directory: Path, controller: _MemoryController) -> tuple[int, int]:
    """Return the limit, and the usage without the page cache, which the kernel can reclaim."""
    limit = int((directory / controller.limit_file).read_text())
    usage = int((directory / controller.usage_file).read_text())
    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    page_cache = sum(
        int(statistics.get(controller.stat_prefix + name, 0))
        for name in ("active_file", "inactive_file")
    )
    return limit, usage - page_cache
