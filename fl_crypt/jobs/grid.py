"""Expanding a sweep's overrides into its grid of jobs, all composed before any of them runs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from fl_crypt.config.components import locate_component
from fl_crypt.config.paths import resolve_paths
from fl_crypt.config.suggestions import UnknownKeyError
from fl_crypt.jobs import compose
from fl_crypt.jobs.launchers import is_hydra_override, load_master_config
from fl_crypt.runs.sweep_directory import SweepJob
from fl_crypt.system.errors import InputError, redact_error

MAX_JOBS = 5000


class Combination(NamedTuple):
    """One point of the grid: the overrides that apply to it, and its unvalidated config."""

    overrides: list[str]
    tree: DictConfig


def compose_combinations(
    overrides: Sequence[str], config_dir: str | Path | None
) -> list[Combination]:
    """Compose every combination of the overrides' values.

    A key that only some choices of a group have, such as `partition.alpha`, applies only to those.

    Raises:
        InputError: The grid has more than `MAX_JOBS` points, or a key applies to none of them.
    """
    axes = _parse_axes(overrides, config_dir)
    if len(axes.get("output_dir", [])) > 1:
        raise InputError("output_dir cannot be swept: each job gets a directory inside it")
    if math.prod(map(len, axes.values())) > MAX_JOBS:
        raise InputError(f"a sweep takes at most {MAX_JOBS:,} jobs; split it, and join the reports")

    combinations = [
        _compose_combination(list(point), config_dir) for point in itertools.product(*axes.values())
    ]
    applied_overrides = {
        override for combination in combinations for override in combination.overrides
    }
    for key, axis in axes.items():
        if applied_overrides.isdisjoint(axis):
            raise UnknownKeyError(key) if axis else InputError(f"{key} has no values")
    return combinations


def create_jobs(combinations: Sequence[Combination], output_dir: Path) -> Iterator[SweepJob]:
    """Yield a job for each combination. An invalid one has an `error` instead of a `config`."""
    for number, (overrides, tree) in enumerate(combinations):
        job = SweepJob(number, overrides)
        try:
            config = replace(compose.validate_tree(tree), output_dir=str(output_dir))
            runtime_class = locate_component("runtime", config.runtime, config.code_dirs)
            job.remote = not runtime_class.on_this_machine
            job.config = config if job.remote else resolve_paths(config)
        except InputError as error:
            job.error = str(redact_error(error))
        yield job


def _parse_axes(overrides: Sequence[str], config_dir: str | Path | None) -> dict[str, list[str]]:
    """Return the single-valued overrides of each key, including those of `hydra.sweeper.params`."""
    prepared = compose.prepare_overrides(overrides)
    search_path_overrides = compose.build_search_path_overrides(config_dir)
    with load_master_config([*search_path_overrides, *prepared]) as (master_config, loader):
        sweeper = master_config.hydra.sweeper
        if not sweeper._target_.endswith(".BasicSweeper"):
            raise InputError("a sweep plans its jobs first, so hydra/sweeper must be basic")
        file_overrides = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
        job_overrides = [override for override in prepared if not is_hydra_override(override)]
        parsed = OverridesParser.create(loader).parse_overrides([*file_overrides, *job_overrides])
        # The last override of a key takes precedence.
        return {override.get_key_element(): _expand_override(override) for override in parsed}


def _expand_override(override: Override) -> list[str]:
    """Turn `seed=0,1` into `["seed=0", "seed=1"]`."""
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line} lists no values; use {key}=a,b,c or range()")
    values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    return [f"{key}={value}" for value in values]


def _compose_combination(overrides: list[str], config_dir: str | Path | None) -> Combination:
    """Compose `overrides`, without those whose key does not exist in this combination."""
    try:
        return Combination(overrides, compose.compose_tree(overrides, config_dir))
    except UnknownKeyError as error:
        remaining = [override for override in overrides if override.partition("=")[0] != error.key]
        if remaining == overrides:
            raise
        return _compose_combination(remaining, config_dir)
