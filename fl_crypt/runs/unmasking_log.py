"""A write-ahead log of the contributors of each secure aggregation that may have been unmasked.

Training is deterministic, so two sums of one round that differ by a client reveal its update. The
server writes an entry before it requests any share, and repeats the round only with those clients.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError

from fl_crypt.keys.keystore import SERVER_PARTY, Keystore
from fl_crypt.runs.store import StoredRun
from fl_crypt.system import files
from fl_crypt.system.errors import RunError, describe_error

_DIRECTORY_NAME = "unmasked"


class _UnmaskingEntry(BaseModel):
    format: int = 1
    contributors: list[NonNegativeInt]


class UnmaskingLog:
    """One run's entries. Each is stored twice, in the run directory and in the server's keystore.

    So an entry survives either a restored older copy of the run directory, or a lost keystore.
    """

    def __init__(self, run: StoredRun, stage_names: Sequence[str]) -> None:
        self._run = run
        self._stage_names = stage_names
        _ = Keystore(run.config.keystore, SERVER_PARTY).identity  # creates the keystore, owner-only

    def read_contributors(self, stage: str, round_number: int) -> set[int] | None:
        """Return the contributors of an earlier attempt at this round, or None without an entry."""
        paths = [path for path in self._get_paths(stage, round_number) if path.exists()]
        for path in paths:
            try:
                return set(_UnmaskingEntry.model_validate_json(path.read_bytes()).contributors)
            except (OSError, ValidationError):
                continue
        if paths:
            raise RunError(
                f"{paths[0]} is damaged, so the contributors of {stage} round {round_number} are"
                " unknown. Restore it from a copy; or delete it, which allows a sum over other"
                " clients, whose difference from the first would reveal their updates"
            )
        return None

    def write_contributors(
        self, stage: str, round_number: int, client_ids: Collection[int]
    ) -> None:
        """Flush an entry to disk. Raise RunError if an earlier attempt had other contributors."""
        paths = self._get_paths(stage, round_number)
        expected_ids = self.read_contributors(stage, round_number)
        if expected_ids is not None and expected_ids != set(client_ids):
            differing_ids = ", ".join(map(str, sorted(expected_ids ^ set(client_ids))))
            raise RunError(
                f"{stage} round {round_number} was already unmasked with other contributors, and a"
                f" second sum would reveal the update of client {differing_ids}."
                " `fl-crypt resume` completes the round once the same clients reply. To accept"
                f" that disclosure instead, delete {_DIRECTORY_NAME}/{paths[0].name} in RUN/private"
                " and in the server's keystore"
            )
        content = _UnmaskingEntry(contributors=sorted(client_ids)).model_dump_json().encode()
        for path in paths:
            try:
                files.write_bytes(path, content, private=True)
            except OSError as error:
                raise RunError(
                    f"could not write {path}, so the sum was not unmasked: {describe_error(error)}"
                ) from error

    def _get_paths(self, stage: str, round_number: int) -> list[Path]:
        """The name includes the earlier stages' final rounds: a stage restarts if they change."""
        progress = self._run.manifest.stages
        earlier_stages = self._stage_names[: self._stage_names.index(stage)]
        parts = [f"{name}-{progress[name].selected_round}" for name in earlier_stages]
        file_name = ".".join([*parts, f"{stage}-{round_number}", "json"])
        return [directory / file_name for directory in _get_directories(self._run)]


def has_unmasked_sums(run: StoredRun) -> bool:
    """Return whether the log of `run` has any entry."""
    return any(any(directory.glob("*.json")) for directory in _get_directories(run))


def _get_directories(run: StoredRun) -> tuple[Path, Path]:
    keystore_directory = Keystore(run.config.keystore, SERVER_PARTY).directory / "runs" / run.id
    return keystore_directory / _DIRECTORY_NAME, run.directory.private / _DIRECTORY_NAME
