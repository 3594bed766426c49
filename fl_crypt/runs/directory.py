"""The layout of a run directory, and validated reading of its config and results.

Everything outside `private/` is safe to share.
"""

import json
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from fl_crypt.config.schema import Config, config_from_dict, format_validation_error
from fl_crypt.runs import format1
from fl_crypt.runs.manifest import (
    MANIFEST_KEY,
    Manifest,
    compute_results_checksum,
    describe_first_difference,
    get_fixed_settings,
)
from fl_crypt.runs.migrations import migrate_class_paths, migrate_config
from fl_crypt.runs.results import RUN_FORMAT, Results, validate_result_fields
from fl_crypt.system import files
from fl_crypt.system.errors import InputError, describe_error

# Paths relative to the run directory.
CONFIG_FILE = "config.yaml"
RESULTS_FILE = "results.json"
LOG_FILE = "run.log"
REPORT_DIRECTORY = "report"
REPORT_PATHS = ("report.html", REPORT_DIRECTORY)
SEALED_DIRECTORY = "sealed"
SEALED_BODY_FILE = "sealed/body.sealed"
PRIVATE_DIRECTORY = "private"
RESULTS_BACKUP_FILE = "private/results.backup.json"
CHECKPOINT_FILE = "private/checkpoint.safetensors"
MODEL_DIRECTORY = "private/model"
CLIENTS_DIRECTORY = "private/clients"

# All that the private directory contains before the first commit.
_STAGING_NAME = "staged"
_LOCK_NAME = "lock"


@dataclass
class RunContents:
    """A run's config and results, validated against each other. Format 1 has no manifest."""

    config: Config
    results: Results
    manifest: Manifest | None


class RunDirectory:
    """Read-only access to the directory of one run, which need not exist. `StoredRun` writes it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.private = self.path / PRIVATE_DIRECTORY
        self.log_path = self.path / LOG_FILE

    def read(self) -> RunContents:
        """Return the run's config, migrated to the current schema, and its results.

        Raises:
            InputError: There is no run, or a file is missing, damaged, edited, out of date or from
                another run.
        """
        if not self._has_run():
            raise InputError(f"{self.path} holds no run: it has no {CONFIG_FILE}")
        results = self._read_latest_results()
        manifest = Manifest(**results[MANIFEST_KEY]) if results and results["format"] > 1 else None
        values = self._read_config_values(manifest)
        config_format = values.pop("format")
        run_id = values.pop("run_id", None)
        if config_format == 1 and not manifest:
            config = format1.parse_config(values, self.path)
            return RunContents(config, format1.validate_results(results, config, self.path), None)

        config_path = self.path / CONFIG_FILE
        results_path = self.path / RESULTS_FILE
        if not results:
            raise InputError(f"{results_path} is missing; restore it from a copy")
        if not manifest or run_id != results["run_id"]:
            raise InputError(
                f"{results_path} and {config_path} belong to different runs; restore the one that"
                f" was replaced{self._get_backup_hint()}"
            )
        manifest.settings = migrate_class_paths(manifest.settings)
        settings = get_fixed_settings(migrate_class_paths(values))
        difference = describe_first_difference(settings, manifest.settings)
        if difference:
            raise InputError(
                f"{config_path} has {difference}; undo that change, or start a new run"
            )
        return RunContents(config_from_dict(migrate_config(values, RUN_FORMAT)), results, manifest)

    def read_config(self) -> Config:
        """Return the config from `read`."""
        return self.read().config

    def read_results(self) -> Results | None:
        """Return the results from `read`, or None if the directory holds no run."""
        return self.read().results if self._has_run() else None

    def is_uncommitted(self) -> bool:
        """Return whether the directory holds only what a run writes before its first commit."""
        return files.contains_only(self.path, PRIVATE_DIRECTORY) and not _has_other_entries(
            self.private, _STAGING_NAME, _LOCK_NAME
        )

    def get_staging_directory(self, commit: str) -> Path:
        """Return the directory that holds the files of `commit` until they are moved into place."""
        return self.private / _STAGING_NAME / commit

    def locate_file(self, name: str, manifest: Manifest | None) -> Path:
        """Return the path of the committed version of the file `name`.

        It is still in the staging directory if the writer was killed right after its commit.
        """
        if manifest:
            staged_path = self.get_staging_directory(manifest.commit) / name
            if os.access(staged_path, os.R_OK):
                return staged_path
        return self.path / name

    def lock(self) -> AbstractContextManager[None]:
        """Return a context in which this process is the run's only writer.

        Raises:
            InputError: The private directory is missing, or another process holds the lock.
        """
        if not self.private.is_dir():
            self.read()  # raises a more specific error if this is no run
            raise InputError(
                f"{self.private} is missing. A shared run can be reported and exported; for this"
                " command, restore that directory"
            )
        return files.hold_lock(self.private / _LOCK_NAME, f"the run in {self.path}")

    def _has_run(self) -> bool:
        return (self.path / CONFIG_FILE).is_file() or (self.path / RESULTS_FILE).is_file()

    def _read_latest_results(self) -> Results | None:
        """Return results.json, or the backup if it is missing. Reject one older than the backup."""
        path = self.path / RESULTS_FILE
        backup = self._read_backup()
        if not path.exists():
            return backup
        results = self._parse_results(path)
        if backup and backup["run_id"] == results.get("run_id"):
            is_stale = results[MANIFEST_KEY]["revision"] < backup[MANIFEST_KEY]["revision"]
            if is_stale:
                raise InputError(
                    f"{path} is older than the rest of the run{self._get_backup_hint()}"
                )
        return results

    def _read_backup(self) -> Results | None:
        """Return None for a missing or damaged backup, which the next commit replaces."""
        try:
            backup = self._parse_results(self.path / RESULTS_BACKUP_FILE, is_backup=True)
        except InputError:
            return None
        return backup if backup["format"] > 1 else None

    def _get_backup_hint(self) -> str:
        if not self._read_backup():
            return ""
        return f"; deleting {RESULTS_FILE} brings back the run's own backup"

    def _parse_results(self, path: Path, *, is_backup: bool = False) -> Results:
        try:
            results = dict(json.loads(path.read_bytes()))
            if "format" in results:
                validate_format(results["format"], path)
            if results.get("format") == 1:
                format1.migrate_results(results)
            validate_result_fields(results)
            if results["format"] == 1 or _has_valid_checksum(results):
                return results
            cause = "its checksum does not match"
        except ValidationError as error:
            cause = format_validation_error(error)
        except InputError:
            raise
        except (OSError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = describe_error(error)
        hint = "" if is_backup else f"; restore it from a copy{self._get_backup_hint()}"
        raise InputError(f"{path} is damaged: {cause}{hint}")

    def _read_config_values(self, manifest: Manifest | None) -> dict[str, Any]:
        path = self.locate_file(CONFIG_FILE, manifest)
        try:
            # The JSON round trip rejects YAML's other types, such as dates.
            values = json.loads(json.dumps(dict(yaml.safe_load(path.read_bytes()))))
        except (OSError, yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
            problem = "is damaged" if path.exists() else "is missing"
            raise InputError(
                f"{path} {problem}: {describe_error(error)}; restore it from a copy"
            ) from None
        validate_format(values.get("format"), path)
        return values


def get_client_model_path(client_id: int) -> str:
    """Return the relative path of the sealed per-client tensors of a client's encrypted model."""
    return f"{SEALED_DIRECTORY}/client-{client_id}.sealed"


def validate_format(file_format: Any, path: Path) -> None:
    """Raise InputError if the file at `path` has no format number, or that of a later release."""
    if not isinstance(file_format, int) or file_format > RUN_FORMAT:
        raise InputError(
            f"{path} has format {file_format!r}; this fl-crypt reads up to {RUN_FORMAT}"
        )


def validate_output_directory(path: Path) -> None:
    """Raise InputError if a new run or sweep in `path` would overwrite something.

    The leftovers of a run or a sweep that was killed before its first commit are ignored.
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"output_dir {path} is a file")
    has_private_files = _has_other_entries(path / PRIVATE_DIRECTORY, _STAGING_NAME, _LOCK_NAME)
    if has_private_files or (path / RESULTS_FILE).exists():
        raise InputError(
            f"output_dir {path} already holds a run; resume it, or name a new directory"
        )
    for name in (CONFIG_FILE, LOG_FILE, SEALED_DIRECTORY, "summary.csv", *REPORT_PATHS):
        if (path / name).exists():
            raise InputError(f"output_dir {path} already holds {name}; name a new directory")
    if _has_other_entries(path / "jobs", _LOCK_NAME):
        raise InputError(f"output_dir {path} already holds jobs; name a new directory")


def _has_other_entries(directory: Path, *allowed_names: str) -> bool:
    return directory.exists() and not files.contains_only(directory, *allowed_names)


def _has_valid_checksum(results: Results) -> bool:
    return bool(results[MANIFEST_KEY]["sha256"] == compute_results_checksum(results))
