"""Group the runs that may be averaged: those whose settings differ only in the seed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import SPEED_SETTINGS, Config, config_to_dict, flatten_config
from fl_crypt.reporting.comparison.settings import Settings, add_group_choices, find_differences
from fl_crypt.reporting.loader import ReportedRun

# These have no effect on a result.
BOOKKEEPING_KEYS = (
    "output_dir",
    "keystore",
    "code_dirs",
    "report",
    "strategy._name_",
    "strategy._needs_",
    "strategy._checkpoint_",
)
# The defaults of these depend on the strategy, the mode or the backbone. They appear in a name only
# if nothing else distinguishes two groups.
DEPENDENT_KEYS = (
    "train.head_start",
    "train.optimizer",
    "train.lr",
    "train.max_gradient_norm",
    "train.head_lr",
    "train.freeze_batch_norm",
    "model.positions",
)
# These affect only a result's rounding. They count only if two runs differ in nothing else.
_MACHINE_KEYS = (
    "device",
    "runtime",
    *SPEED_SETTINGS,
    "federation.connect_timeout",
    "federation.reply_timeout",
)


@dataclass
class RunGroup:
    """Runs with equal settings.

    Attributes:
        settings: The shared settings, without the seed and `BOOKKEEPING_KEYS`.
        name: The overrides that distinguish it from the other groups, or "all".
        runs: All of its runs, finished or not.
        finished_by_seed: The first finished run of each seed. Only these are averaged.
    """

    settings: Settings
    name: str = ""
    runs: list[ReportedRun] = field(default_factory=list)
    finished_by_seed: dict[Any, ReportedRun] = field(default_factory=dict)

    @property
    def finished_runs(self) -> list[ReportedRun]:
        return list(self.finished_by_seed.values())

    @property
    def has_config(self) -> bool:
        """Whether `settings` come from a stored config, rather than from typed overrides."""
        return self.runs[0].config is not None

    @property
    def uses_lda_head(self) -> bool:
        return any(run.uses_lda_head for run in self.runs)


def group_runs(runs: Sequence[ReportedRun]) -> list[RunGroup]:
    """Group `runs` by their stored settings, in the order of each group's first run."""
    run_settings = [_get_run_settings(run, runs) for run in runs]
    _add_class_digests(runs, run_settings)
    portable_settings = [drop_settings(settings, _MACHINE_KEYS) for settings in run_settings]
    if _count_distinct_runs(runs, portable_settings) == _count_distinct_runs(runs, run_settings):
        run_settings = portable_settings  # the machines are not what is being compared

    groups_by_key: dict[str, RunGroup] = {}
    for run, settings in zip(runs, run_settings, strict=True):
        group = groups_by_key.setdefault(serialize_settings(settings), RunGroup(settings))
        group.runs.append(run)
        if run.is_finished:
            group.finished_by_seed.setdefault(get_seed(run), run)
    groups = list(groups_by_key.values())
    _assign_names(groups)
    return groups


def list_exclusion_warnings(groups: Iterable[RunGroup]) -> list[str]:
    """Return sentences on the runs that are not averaged: unfinished ones, and duplicates."""
    names_by_status: dict[str, list[str]] = {}
    warnings = []
    for group in groups:
        for run in group.runs:
            if not run.is_finished:
                names_by_status.setdefault(run.status, []).append(run.name)
                continue
            original = group.finished_by_seed[get_seed(run)]
            if original is not run:
                warnings.append(
                    f"{run.name} has the settings and seed of {original.name}, and is excluded."
                )
    if names_by_status:
        job_count = sum(map(len, names_by_status.values()))
        subject, verb = ("1 job", "is") if job_count == 1 else (f"{job_count} jobs", "are")
        details = "; ".join(
            f"{status}: {', '.join(names)}" for status, names in names_by_status.items()
        )
        warnings.insert(0, f"{subject} did not finish, and {verb} excluded ({details}).")
    return warnings


def get_seed(run: ReportedRun) -> int | str | None:
    """Return the run's seed. For a run without a config, it is the text of its override, if any."""
    return run.config.seed if run.config else _parse_overrides(run).get("seed")


def flatten_run_config(config: Config) -> Settings:
    """Return the values of `config` by dotted key, normalised for comparison."""
    settings = flatten_config(config_to_dict(config))
    settings.setdefault("data.source.evaluate", "test")
    # DP-SGD implies a keyed split. Without DP-SGD it counts as part of the method rather than of
    # the data, so that all these runs share one column of a table.
    if settings.pop("data.source.keyed_split", False) and not config.privacy:
        settings["keyed_split"] = True
    if config.train.mode == "lora":
        return settings
    return {key: value for key, value in settings.items() if not key.startswith("train.lora_")}


def serialize_settings(settings: Settings) -> str:
    """Return a string that is equal for equal settings. The values 1 and 1.0 are equal."""
    return json.dumps(json.loads(json.dumps(settings), parse_int=float), sort_keys=True)


def drop_settings(settings: Settings, keys: Sequence[str]) -> Settings:
    """Return `settings` without `keys`, and without all keys nested under them."""
    prefixes = tuple(f"{key}." for key in keys)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(prefixes)}


def drop_dependent_settings(
    configs: Sequence[Settings], scopes: Sequence[object] | None = None
) -> list[Settings]:
    """Return `configs` without the `DEPENDENT_KEYS` that are not being compared.

    A key is compared if it differs between two configs that have the same scope and agree in all
    independent keys. All configs with those independent values then keep it.

    Args:
        configs: The settings of each group.
        scopes: A hashable value for each config. None puts all into one scope.
    """
    identities = [serialize_settings(drop_settings(config, DEPENDENT_KEYS)) for config in configs]
    first_configs: dict[object, Settings] = {}
    compared_keys: dict[str, set[str]] = defaultdict(set)
    for config, identity, scope in zip(configs, identities, scopes or identities, strict=True):
        first = first_configs.setdefault((identity, scope), config)
        compared_keys[identity] |= {
            key for key in DEPENDENT_KEYS if config.get(key) != first.get(key)
        }
    return [
        drop_settings(config, [key for key in DEPENDENT_KEYS if key not in compared_keys[identity]])
        for config, identity in zip(configs, identities, strict=True)
    ]


def format_override_value(value: Any) -> str:
    """Return `value` as it is spelled in a command-line override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _get_run_settings(run: ReportedRun, all_runs: Sequence[ReportedRun]) -> Settings:
    ignored_keys = ["seed", *BOOKKEEPING_KEYS]
    if not run.config:  # only its overrides are known, so keep those that vary
        overrides = drop_settings(_parse_overrides(run), ignored_keys)
        return {
            key: value
            for key, value in overrides.items()
            if any(_parse_overrides(other).get(key) != value for other in all_runs)
        }
    settings = flatten_run_config(run.config)
    if settings["data.path"]:
        settings["data.path"] = _redact_path(settings["data.path"])
    if settings["model.name"].startswith(LOCAL_MODEL_PREFIX):
        settings["model.name"] = _redact_path(settings["model.name"])
    return drop_settings(add_group_choices(settings), ignored_keys)


def _parse_overrides(run: ReportedRun) -> dict[str, str]:
    parts = (override.lstrip("+").partition("=") for override in run.overrides)
    return {key: value for key, _, value in parts}


def _redact_path(path: str) -> str:
    """Return the last component of `path` and a digest of all of it. A report shows no path."""
    return f"{PurePath(path).name}#{_compute_digest(path)}"


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]


def _add_class_digests(runs: Sequence[ReportedRun], run_settings: Sequence[Settings]) -> None:
    """Add `data.classes` to the runs of any data source whose classes changed between runs."""
    entries_by_source = defaultdict(list)
    for run, settings in zip(runs, run_settings, strict=True):
        class_names = run.results.get("classes")
        if class_names:
            source = {key: value for key, value in settings.items() if key.startswith("data.")}
            digest = f"{len(class_names)}#{_compute_digest(class_names)}"
            entries_by_source[serialize_settings(source)].append((settings, digest))
    for entries in entries_by_source.values():
        if len({digest for _, digest in entries}) > 1:
            for settings, digest in entries:
                settings["data.classes"] = digest


def _count_distinct_runs(runs: Sequence[ReportedRun], run_settings: Sequence[Settings]) -> int:
    return len(set(zip(map(get_seed, runs), map(serialize_settings, run_settings), strict=True)))


def _assign_names(groups: Sequence[RunGroup]) -> None:
    """Name each group by its distinguishing settings, with typed overrides first and in order."""
    stored_settings = [group.settings for group in groups if group.has_config]
    typed_keys = list(
        dict.fromkeys(key for group in groups for key in _parse_overrides(group.runs[0]))
    )
    # A group without a config cannot be diffed, so every name shows the keys that vary for it.
    required_keys = {key for group in groups if not group.has_config for key in group.settings}
    compared_settings = drop_dependent_settings([group.settings for group in groups])
    for group, compared in zip(groups, compared_settings, strict=True):
        differences = find_differences(group.settings, stored_settings)
        name_keys = required_keys | {
            key for key in differences if key in compared or key in typed_keys
        }
        ordered_keys = dict.fromkeys([*typed_keys, *group.settings])
        overrides = [
            f"{key}={format_override_value(group.settings[key])}"
            for key in ordered_keys
            if key in name_keys and key in group.settings
        ]
        group.name = " ".join(overrides) or "all"
