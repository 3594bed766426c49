"""Atomic updates of a run's stored state.

Changed files are written to a staging directory. They are committed by replacing results.json,
whose manifest has every file's checksum, and are then moved into place. So a run that is killed at
any moment is consistent, in either its old or its new state.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self, cast

import yaml
from pydantic import ValidationError
from safetensors import SafetensorError

from fl_crypt.config.schema import Config, config_to_dict, format_validation_error
from fl_crypt.protocol.messages import ClientStateRef
from fl_crypt.runs import format1
from fl_crypt.runs.directory import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    PRIVATE_DIRECTORY,
    RESULTS_BACKUP_FILE,
    RESULTS_FILE,
    SEALED_DIRECTORY,
    RunContents,
    RunDirectory,
    validate_output_directory,
)
from fl_crypt.runs.manifest import (
    MANIFEST_KEY,
    Manifest,
    generate_token,
    get_fixed_settings,
)
from fl_crypt.runs.results import (
    RUN_FORMAT,
    FaultResult,
    Results,
    RunResults,
    create_results,
    get_round_entries,
    mark_stopped,
)
from fl_crypt.runs.results_encoder import ResultsEncoder
from fl_crypt.system import files
from fl_crypt.system.errors import InputError, RunError, describe_error, redact_error


class StoredRun:
    """A run's config, results and files. Hold `directory.lock()` while changing them.

    Changes to the attributes, and staged files, are stored by the next `commit`. Each `name` is a
    POSIX path relative to the run directory.

    Args:
        directory: The run's directory.
        contents: The result of `directory.read()`, if the caller already has it.

    Attributes:
        id: The run's random id.
        config: The run's settings.
        results: The content of results.json.
        manifest: The files' checksums and the training progress.
    """

    def __init__(self, directory: RunDirectory, contents: RunContents | None = None) -> None:
        contents = contents or directory.read()
        self.directory = directory
        self.config = contents.config
        self.manifest = contents.manifest or format1.build_manifest(
            directory.path, contents.results
        )
        self.results = cast(RunResults, contents.results)
        self.id = self.results.setdefault("run_id", generate_token())
        # None makes the next commit write config.yaml, which upgrades a run of format 1.
        self._committed_config = contents.config if contents.manifest else None
        self._next_commit: str | None = None
        self._staged_names: set[str] = set()
        self._removed_names: set[str] = set()
        self._encoder = ResultsEncoder()
        self._committed_client_states = self._copy_client_states()

    @classmethod
    def create(cls, path: str | Path, config: Config) -> Self:
        """Create a run with no rounds in the directory `path`. On failure, remove what was written.

        Raises:
            InputError: The directory cannot be created, or already holds a run or a sweep.
        """
        directory = RunDirectory(path)
        validate_output_directory(directory.path)
        try:
            files.create_private_directory(directory.private).chmod(0o700)
        except OSError as error:
            raise InputError(f"cannot use output_dir {path}: {describe_error(error)}") from error
        with directory.lock():
            validate_output_directory(directory.path)  # a concurrent run may have locked it first
            run = cls(directory, RunContents(config, create_results(), Manifest()))
            run._committed_config = None
            try:
                run.commit()
            except BaseException:
                with suppress(OSError):
                    _delete_new_run(directory)
                raise
        return run

    @property
    def relocated_config(self) -> Config:
        """The config with `output_dir` set to the run's directory, which may have been moved."""
        return replace(self.config, output_dir=str(self.directory.path))

    @property
    def is_finished(self) -> bool:
        """Whether the latest attempt completed all rounds and hooks."""
        return self.results["status"] == "finished"

    @property
    def reuses_data(self) -> bool:
        """Whether a resume continues with the pinned data, even if `data.path` has changed."""
        return bool(get_round_entries(self.results)) and not self.is_finished

    @property
    def results_dict(self) -> Results:
        """The same object as `results`, typed as the plain dict that users and hooks receive."""
        return cast(Results, self.results)

    def get_state_ref(self, client_id: int) -> ClientStateRef:
        """Return which of a client's stored states belong to the run's current weights.

        The states of the last commit are retained too, because a killed run resumes from them.
        """
        checksum_by_stage = {}
        checksums = [states.get(client_id) for states in self._committed_client_states]
        for stage, progress in self.manifest.stages.items():
            latest = progress.client_states.get(client_id)
            best = progress.best.client_states.get(client_id) if progress.best else None
            current = best if progress.uses_earlier_round else latest
            if current:
                checksum_by_stage[stage] = current
            checksums += [latest, best]
        return ClientStateRef(
            checksum_by_stage=checksum_by_stage,
            retained_checksums=tuple(dict.fromkeys(filter(None, checksums))),
        )

    def has_file(self, name: str) -> bool:
        """Return whether the manifest lists the file `name`, and it exists."""
        return name in self.manifest.files and self._locate_file(name).exists()

    def verify_file(self, name: str) -> Path:
        """Return the path of the file `name`, or raise InputError if it is missing or changed."""
        path = self._locate_file(name)
        expected_checksum = self.manifest.files.get(name)
        if not self.has_file(name):
            problem = "is missing"
        elif expected_checksum and files.compute_file_sha256(path) != expected_checksum:
            problem = "is not the file that this run wrote: it is damaged, older or another run's"
        else:
            return path
        raise InputError(f"{path} {problem}; {get_recovery_hint(name)}")

    def verify_files(self) -> bool:
        """Verify every stored file, and return whether all of them exist.

        Raises:
            InputError: A file has changed, or the checkpoint is missing. A resume can regenerate
                any other missing file.
        """
        for name in self.manifest.files:
            if name == CHECKPOINT_FILE or self.has_file(name):
                self.verify_file(name)
        return all(map(self.has_file, self.manifest.files))

    @contextmanager
    def stage_file(self, name: str) -> Iterator[Path]:
        """Yield the path at which to write the file, or the flat directory of files, `name`."""
        with files.convert_write_errors(self.directory.path / name):
            staging_directory = self._prepare_staging_directory()
            path = staging_directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield path
            except SafetensorError as error:  # safetensors does not raise OSError
                raise OSError(str(error)) from error
            for file_path in path.iterdir() if path.is_dir() else [path]:
                self._add_staged_file(
                    file_path.relative_to(staging_directory).as_posix(), file_path
                )
            files.fsync_path(path.parent)

    def stage_bytes(self, name: str, data: bytes) -> None:
        """Stage `data` as the content of the file `name`."""
        with self.stage_file(name) as path:
            path.write_bytes(data)

    def stage_removal(self, name: str) -> None:
        """Make the next commit delete the file `name`."""
        self._prepare_staging_directory()
        self.manifest.files.pop(name, None)
        self._removed_names.add(name)

    def commit(self) -> None:
        """Atomically store the results, the config and all staged changes.

        Raises:
            RunError: A file cannot be written, or `results` is not valid JSON of its schema.
        """
        self._prepare_staging_directory()
        if self.config != self._committed_config:
            self._stage_config()
        self._add_missing_checksums()
        self.manifest.commit = str(self._next_commit)
        self.manifest.revision += 1
        content = self._serialize_results()

        files.write_bytes(self.directory.path / RESULTS_FILE, content)  # the commit point

        self._committed_config = self.config
        self._committed_client_states = self._copy_client_states()
        self._next_commit = generate_token()
        self._apply_commit()
        files.write_bytes(self.directory.path / RESULTS_BACKUP_FILE, content, private=True)

    def commit_failure(self, error: BaseException, faults: list[FaultResult] | None = None) -> None:
        """Commit the status for `error`, its shareable text, and `faults` if there are any."""
        mark_stopped(self.results, redact_error(error))
        if faults:
            self.results["faults"] = faults
        self.commit()

    def _copy_client_states(self) -> list[dict[int, str]]:
        """Return the state checksums by client id, for each stage's latest and best round."""
        return [
            entry.client_states.copy()
            for progress in self.manifest.stages.values()
            for entry in (progress, progress.best)
            if entry
        ]

    def _add_staged_file(self, name: str, path: Path) -> None:
        if _is_private(name):
            path.chmod(0o600)
        files.fsync_path(path)
        self._staged_names.add(name)
        self._removed_names.discard(name)
        # A user may edit paths in config.yaml. `manifest.settings` protects its other values.
        if name != CONFIG_FILE:
            self.manifest.files[name] = files.compute_file_sha256(path)

    def _stage_config(self) -> None:
        values = config_to_dict(self.config)
        self.manifest.settings = get_fixed_settings(values)
        text = yaml.safe_dump({"format": RUN_FORMAT, "run_id": self.id, **values}, sort_keys=False)
        self.stage_bytes(CONFIG_FILE, text.encode())

    def _add_missing_checksums(self) -> None:
        """Hash the files of format 1, except for sealed files, which are authenticated."""
        for name, checksum in self.manifest.files.items():
            if not checksum and self.has_file(name) and not name.startswith(SEALED_DIRECTORY):
                self.manifest.files[name] = files.compute_file_sha256(self._locate_file(name))

    def _serialize_results(self) -> bytes:
        """Update the format, the path, the manifest and the checksum in `results`; encode them."""
        results = self.results_dict
        results["format"] = RUN_FORMAT
        results["output_dir"] = str(self.directory.path)
        results[MANIFEST_KEY] = self.manifest.model_dump(mode="json")
        try:
            return self._encoder.encode(results)
        except ValidationError as error:
            cause = format_validation_error(error)
            raise RunError(f"the results cannot be stored: {cause}") from None
        except (TypeError, ValueError) as error:
            cause = describe_error(error)
            raise RunError(f"the results cannot be stored as JSON: {cause}") from None

    def _locate_file(self, name: str) -> Path:
        if name in self._staged_names:
            return self._prepare_staging_directory() / name
        return self.directory.locate_file(name, self.manifest)

    def _prepare_staging_directory(self) -> Path:
        """Return the next commit's directory. The first call recovers from a killed writer."""
        if not self._next_commit:
            self._apply_commit()
            files.remove_partial_files(self.directory.path)
            files.remove_partial_files(self.directory.private)
            self._next_commit = generate_token()
        return self.directory.get_staging_directory(self._next_commit)

    def _apply_commit(self) -> None:
        """Move the latest commit's files into place, and delete all other staged files."""
        staging_directory = self.directory.get_staging_directory(self.manifest.commit)
        for name in self._staged_names or (CONFIG_FILE, *self.manifest.files):
            if (staging_directory / name).exists():
                target = self.directory.path / name
                with files.convert_write_errors(target):
                    target.parent.mkdir(0o700 if _is_private(name) else 0o777, exist_ok=True)
                    shutil.move(staging_directory / name, target)
        for name in self._removed_names:
            (self.directory.path / name).unlink(missing_ok=True)
        self._staged_names.clear()
        self._removed_names.clear()
        shutil.rmtree(staging_directory.parent, ignore_errors=True)


def get_recovery_hint(name: str) -> str:
    """Return the remedy for a stored file that is missing or has changed."""
    if name == CHECKPOINT_FILE:
        return "restore it from a copy, or start a new run"
    action = "issues new keys" if name.startswith(SEALED_DIRECTORY) else "writes it again"
    return f"restore it from a copy, or delete it, and `fl-crypt resume` {action}"


@contextmanager
def record_failure(
    directory: RunDirectory, *, is_new: bool, faults: list[FaultResult] | None = None
) -> Iterator[None]:
    """If the block raises, store the run's status as failed or interrupted, and re-raise.

    Args:
        directory: The run's directory. Its lock must be free when the block exits.
        is_new: Whether the block starts the run. A new run that raises InputError before its first
            checkpoint is deleted, so that its `output_dir` can be used again. A resumed run that
            raises before its first commit is left unchanged.
        faults: The client faults so far, including those that are not yet stored.
    """
    initial_manifest = None if is_new else directory.read().manifest
    try:
        yield
    except BaseException as error:
        with suppress(InputError, OSError), directory.lock():  # must not mask `error`
            contents = directory.read()
            run = StoredRun(directory, contents)
            if is_new and isinstance(error, InputError) and not run.has_file(CHECKPOINT_FILE):
                _delete_new_run(directory)
            elif contents.manifest != initial_manifest and run.results["status"] == "running":
                run.commit_failure(error, faults)
        raise


def _is_private(name: str) -> bool:
    return name.startswith(f"{PRIVATE_DIRECTORY}/")


def _delete_new_run(directory: RunDirectory) -> None:
    shutil.rmtree(directory.private)
    for path in (directory.path / CONFIG_FILE, directory.path / RESULTS_FILE, directory.log_path):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # the directory also contains files of the user's
        directory.path.rmdir()
