"""Starting and resuming one run."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fl_crypt.config.components import instantiate_component
from fl_crypt.config.paths import resolve_paths
from fl_crypt.config.schema import SPEED_SETTINGS, Config, config_from_dict, config_to_dict
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config, compose_tree
from fl_crypt.reporting.model_warnings import log_model_warnings
from fl_crypt.runs.directory import CLIENTS_DIRECTORY, RESULTS_FILE, RunDirectory
from fl_crypt.runs.error_log import print_new_errors
from fl_crypt.runs.integrity import has_all_keys, validate_keystore, validate_shards
from fl_crypt.runs.manifest import get_unevaluated_stages
from fl_crypt.runs.privacy_record import validate_budget
from fl_crypt.runs.results import Results
from fl_crypt.runs.store import StoredRun, record_failure
from fl_crypt.runtimes.base import Runtime
from fl_crypt.runtimes.preflight import pin_run_data
from fl_crypt.system.console import show_progress
from fl_crypt.system.errors import FlCryptError, InputError, RunError, describe_error
from fl_crypt.system.process_state import restore_process_state

# The keys that a resume may override. None of them affects the shards or the completed rounds.
_MUTABLE_KEYS = (
    "federation.rounds",
    "client.ensemble.rounds",
    "client.student.rounds",
    "federation.quorum",
    "federation.connect_timeout",
    "federation.reply_timeout",
    "federation.secure",
    "privacy.epsilon",
    "strategy.epsilon",
    "data.path",
    "keystore",
    "device",
    "label",
    "report",
    *SPEED_SETTINGS,
    "runtime",
)
# The keys of these groups depend on the choice, so the default config may lack a stored run's.
_CHOICE_DEPENDENT_PREFIXES = ("runtime.", "client.", "privacy.", "strategy.")
_TOP_LEVEL_PACKAGES = ("strategies", "clients")


def run(overrides: Sequence[str] = (), *, config_dir: str | Path | None = None) -> Results:
    """Run one experiment, and return the content of its results.json.

    Args:
        overrides: Settings as for `fl-crypt run`, such as `["data=cifar10", "seed=1"]`.
        config_dir: A directory with config files and classes of your own.

    Raises:
        InputError: A setting, the data or the model cannot be used.
        RunError: The run started and did not finish. `resume` continues it.
    """
    return start_run(compose_config(overrides, config_dir))


@restore_process_state()
def start_run(config: Config) -> Results:
    """Start a new run from a composed config, and return the content of its results.json."""
    runtime = _create_runtime(config)
    if not runtime.on_this_machine:
        return _call_runtime(runtime, config, directory_exists=False)
    config = runtime.resolve_threads(resolve_paths(config))
    # Created before the slow imports, so that a run killed in its first seconds can be resumed.
    directory = StoredRun.create(str(config.output_dir), config).directory
    return _run_in_directory(runtime, config, directory, is_new=True)


@restore_process_state()
def resume_run(run_dir: str | Path, overrides: Sequence[str] = ()) -> Results:
    """Do whatever work a stored run still needs, and return the content of its results.json.

    Args:
        run_dir: The run's directory.
        overrides: Changes to the stored config. See `apply_resume_overrides`.

    Raises:
        InputError: An override is not allowed, or the run's files, data or keystore have changed.
        RunError: The run continued and did not finish.
    """
    directory = RunDirectory(run_dir)
    stored = StoredRun(directory)
    config = apply_resume_overrides(stored.config, overrides)
    validate_budget(stored, config)
    runtime = _create_runtime(config)
    config = resolve_paths(replace(config, output_dir=str(directory.path)))
    config = runtime.resolve_threads(config)

    # A run that was shared without its private directory is read-only.
    if not overrides and not directory.private.exists() and stored.is_finished:
        log_model_warnings(stored.results_dict)
        return stored.results_dict

    with directory.lock():
        stored = StoredRun(directory)
        is_complete = _prepare_resume(stored, config, runtime)
        if is_complete:
            if overrides or not (directory.path / RESULTS_FILE).exists():
                stored.commit()
            log_model_warnings(stored.results_dict)
            return stored.results_dict | {"output_dir": str(directory.path)}
    return _run_in_directory(runtime, config, directory, is_new=False)


def apply_resume_overrides(stored_config: Config, overrides: Sequence[str]) -> Config:
    """Return a stored run's config with `overrides` applied.

    Raises:
        InputError: An override names a key that cannot change, or that the run does not have.
    """
    keys = [override.partition("=")[0] for override in overrides]
    for key in keys:
        if not _is_mutable_key(key):
            raise InputError(
                f"{key} cannot change on resume; these can: {', '.join(_MUTABLE_KEYS)}"
            )
    if not overrides:
        return stored_config

    # Hydra parses the values. Its "++" prefix sets a key whether or not the default config has it.
    forced_overrides = [
        f"++{override}" if override.startswith(_CHOICE_DEPENDENT_PREFIXES) else override
        for override in overrides
    ]
    parsed_values: Any = OmegaConf.to_container(compose_tree(forced_overrides), resolve=True)
    values = config_to_dict(stored_config)
    for key in keys:
        _copy_setting(key, source=parsed_values, target=values)
    config = config_from_dict(values)
    _validate_secure_change(stored_config, config)
    return config


def _is_mutable_key(key: str) -> bool:
    is_stage_round_count = key.startswith("client.") and key.endswith(".rounds")
    return key in _MUTABLE_KEYS or key.startswith("runtime.") or is_stage_round_count


def _copy_setting(key: str, source: dict[str, Any], target: dict[str, Any]) -> None:
    """Copy the value of a dotted `key` between nested settings."""
    *section_names, name = key.split(".")
    for section_name in section_names:
        source = source[section_name]
        target = target.get(section_name) or {}
    must_exist = key.startswith(("client.", "strategy."))
    if not target or (must_exist and name not in target):
        raise InputError(f"this run has no {key}")
    target[name] = source[name]


def _validate_secure_change(stored_config: Config, config: Config) -> None:
    old_value = stored_config.federation.secure
    new_value = config.federation.secure
    is_plaintext_consent = old_value == "auto" and new_value is False and config.is_remote
    if new_value != old_value and not is_plaintext_consent:
        raise InputError(
            "federation.secure can change on resume only from auto to false, with runtime=remote"
        )


def _prepare_resume(stored: StoredRun, config: Config, runtime: Runtime) -> bool:
    """Give `stored` the new `config`, and validate its files, keystore and data.

    Returns:
        Whether the run needs no further work. Only the server can decide that for a remote run,
        whose data and keys are at the sites.
    """
    previous_config = stored.config
    stored.config = config
    has_all_files = stored.verify_files()
    validate_keystore(stored)  # before the data is read, and before any identity is generated
    if not runtime.on_this_machine:
        return False

    is_complete = (
        has_all_files
        and stored.is_finished
        and config.federation.rounds == previous_config.federation.rounds
        and config.client == previous_config.client  # holds the later stages' round counts
        and not get_unevaluated_stages(stored.results, stored.manifest)
        and has_all_keys(stored)
    )
    if not is_complete or config.data != previous_config.data:
        with pin_run_data(stored):
            validate_shards(stored, load_shards(config))
    return is_complete


def _run_in_directory(
    runtime: Runtime, config: Config, directory: RunDirectory, *, is_new: bool
) -> Results:
    clients_directory = directory.path / CLIENTS_DIRECTORY
    with record_failure(directory, is_new=is_new), print_new_errors(clients_directory):
        return _call_runtime(runtime, config, directory_exists=True)


def _call_runtime(runtime: Runtime, config: Config, *, directory_exists: bool) -> Results:
    """Call `runtime.run` with a progress bar, and convert any other exception to a RunError."""
    try:
        with show_progress():
            return runtime.run(config, directory_exists=directory_exists)
    except FlCryptError:
        raise
    except OSError as error:  # a failed write to an open file names no path
        raise RunError(f"the run in {config.output_dir} failed: {describe_error(error)}") from error
    except Exception as error:  # the same error as from a server in another process
        raise RunError(describe_error(error)) from error


def _create_runtime(config: Config) -> Runtime:
    for package in _TOP_LEVEL_PACKAGES:
        _validate_not_shadowed(package)
    runtime: Runtime = instantiate_component("runtime", config.runtime, config.code_dirs)
    return runtime


def _validate_not_shadowed(package: str) -> None:
    """Raise InputError if importing `package` would load a user's module of the same name."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        return
    expected_origin = Path(__file__).resolve().parents[2] / package / "__init__.py"
    origin = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    if origin and Path(origin).resolve() != expected_origin:
        raise InputError(
            f"{origin} hides fl-crypt's own `{package}` package; rename it, or use the fl-crypt"
            " command, which does not import from the working directory"
        )
