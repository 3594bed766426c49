"""Running a sweep's jobs through a Hydra launcher: sequentially, or in parallel with joblib.

`hydra.main` is not used: it reads the command line itself, with a parser that Python 3.14 rejects.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from fl_crypt.jobs.compose import build_search_path_overrides, initialize_hydra, prepare_overrides
from fl_crypt.jobs.hydra_errors import translate_hydra_errors
from fl_crypt.runs.sweep_directory import LauncherConfig
from fl_crypt.system.extras import require_extra
from fl_crypt.system.parallel import exit_with_parent
from fl_crypt.system.process_state import claim_process

_LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher")
_JOBLIB_OVERRIDE = "hydra/launcher=joblib"


def is_hydra_override(override: str) -> bool:
    """Return whether `override` configures Hydra itself instead of a job."""
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


@contextmanager
def load_master_config(overrides: Sequence[str]) -> Iterator[tuple[DictConfig, ConfigLoader]]:
    """Yield the config of a whole sweep, with its `hydra` section, and Hydra's config loader."""
    # A key inside a group is omitted, because it may belong to a choice that only some jobs make.
    shared_overrides = [
        override
        for override in overrides
        if is_hydra_override(override) or "." not in override.partition("=")[0]
    ]
    if _JOBLIB_OVERRIDE in overrides:
        require_extra("joblib", _JOBLIB_OVERRIDE)
    with translate_hydra_errors(), initialize_hydra():
        loader = GlobalHydra.instance().config_loader()
        yield loader.load_configuration("config", shared_overrides, RunMode.MULTIRUN), loader


def select_launcher(
    overrides: Sequence[str], config_dir: str | Path | None = None
) -> LauncherConfig:
    """Return the launcher that `overrides`, or the config files that they name, select."""
    prepared = [*build_search_path_overrides(config_dir), *prepare_overrides(overrides)]
    with load_master_config(prepared) as (master_config, _):
        launcher_values: Any = OmegaConf.to_container(master_config.hydra.launcher)
    other_hydra_overrides = [
        override
        for override in overrides
        if is_hydra_override(override) and not override.lstrip("+~").startswith(_LAUNCHER_KEYS)
    ]
    return LauncherConfig(launcher_values, other_hydra_overrides)


def launch_tasks(launcher: LauncherConfig, tasks: Sequence[Callable[[], None]]) -> None:
    """Call every task in the processes that `launcher` provides, and re-raise any exception."""
    launcher_pid = os.getpid()

    def run_task(task_config: DictConfig) -> None:
        _monitor_parent_once()
        if os.getpid() != launcher_pid:
            claim_process()
        tasks[task_config.task]()

    # Hydra creates a directory for each task, which must not collide with the run directories.
    with tempfile.TemporaryDirectory() as hydra_directory:
        overrides = [*launcher.overrides, f"hydra.sweep.dir='{hydra_directory}'"]
        with load_master_config(overrides) as (master_config, loader):
            if launcher.config:
                OmegaConf.update(master_config, "hydra.launcher", None)
                master_config.hydra.launcher = launcher.config
            context = HydraContext(loader, Callbacks(master_config))
            plugin = Plugins.instance().instantiate_launcher(context, run_task, master_config)
            task_overrides = [[f"+task={index}"] for index in range(len(tasks))]
            for job_return in plugin.launch(task_overrides, initial_job_idx=0):
                _ = job_return.return_value  # raises the task's exception


@cache
def _monitor_parent_once() -> None:
    """Keep a parallel launcher's worker from outliving a killed sweep."""
    if multiprocessing.parent_process():
        exit_with_parent()
