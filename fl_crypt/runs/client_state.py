"""A client's state between rounds, stored on its own disk. The server knows only its checksum.

Each round's state is a new file, `STAGE/ROUND-CHECKSUM.safetensors`. A request names the checksum
to start from, so a round that is repeated, or whose reply was excluded, starts from the right one.
"""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from fl_crypt.protocol.channel import Values
from fl_crypt.runs.directory import CLIENTS_DIRECTORY
from fl_crypt.system import files
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import ClientRejectedError

_STATE_FORMAT = "1"
_VALUE_PREFIX = "value/"
_PERSONAL_PREFIX = "personal/"
_SALT_BYTES = 16


@dataclass(frozen=True)
class ClientState:
    """What a client keeps from one round to its next.

    Attributes:
        values: The arrays and numbers of the strategy or the client mode.
        personal: The state-dict entries of the client's personalised model.
    """

    values: Values = field(default_factory=dict)
    personal: dict[str, np.ndarray] = field(default_factory=dict)


class ClientStateStore:
    """The stored states of one client in one run."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @classmethod
    def from_run_directory(cls, run_directory: Path, client_id: int) -> Self:
        """Return the store of a client on the same machine as the run directory."""
        return cls(run_directory / CLIENTS_DIRECTORY / str(client_id))

    def get_salt(self, *, create: bool = False) -> bytes:
        """Return the client's secret for hashes that must reveal nothing to the server.

        If there is none, it is generated with `create`, and is otherwise empty.
        """
        path = self.directory / "salt"
        if create and not path.exists():
            files.create_private_directory(self.directory)
            files.write_bytes(path, secrets.token_bytes(_SALT_BYTES), private=True)
        return path.read_bytes() if path.exists() else b""

    def list_valid_checksums(self) -> list[str]:
        """Return the checksums of the undamaged states of all stages."""
        return [
            _parse_checksum(path)
            for path in self.directory.glob("*/*.safetensors")
            if _parse_checksum(path) == _compute_checksum(path.read_bytes())
        ]

    def load(
        self, stage: str, checksum: str | None, retained_checksums: Collection[str] = ()
    ) -> ClientState:
        """Return a stored state, and delete the stage's states from earlier rounds.

        Args:
            stage: The name of the stage.
            checksum: The result of `save`. None gives an empty state.
            retained_checksums: Earlier states to keep, such as that of the best round.

        Raises:
            ClientRejectedError: The state is missing or damaged.
        """
        if checksum is None:
            return ClientState()
        paths = (self.directory / stage).glob("*.safetensors")
        path_by_checksum = {_parse_checksum(path): path for path in paths}
        content = path_by_checksum[checksum].read_bytes() if checksum in path_by_checksum else b""
        if _compute_checksum(content) != checksum:
            raise ClientRejectedError(
                f"its state in {self.directory} is lost or damaged; restore that directory",
                code=ErrorCode.STATE_LOST,
            )
        round_number = _parse_round(path_by_checksum[checksum])
        for other_checksum, path in path_by_checksum.items():
            if _parse_round(path) < round_number and other_checksum not in retained_checksums:
                path.unlink(missing_ok=True)
        return _deserialize_state(content)

    def save(self, stage: str, round_number: int, state: ClientState) -> str | None:
        """Store `state` as the result of a round, and return its checksum; None if it is empty."""
        if not state.values and not state.personal:
            return None
        content = _serialize_state(state)
        checksum = _compute_checksum(content)
        files.create_private_directory(self.directory)
        stage_directory = files.create_private_directory(self.directory / stage)
        path = stage_directory / f"{round_number}-{checksum}.safetensors"
        files.write_bytes(path, content, private=True)
        return checksum


def _serialize_state(state: ClientState) -> bytes:
    arrays = {
        prefix + name: np.asarray(value, order="C")
        for prefix, values in ((_VALUE_PREFIX, state.values), (_PERSONAL_PREFIX, state.personal))
        for name, value in values.items()
    }
    # With the random salt, the checksum reveals nothing about the values to the server.
    metadata = {"format": _STATE_FORMAT, "salt": secrets.token_hex(_SALT_BYTES)}
    return safetensors.numpy.save(arrays, metadata)


def _deserialize_state(content: bytes) -> ClientState:
    state = ClientState()
    for name, array in safetensors.numpy.load(content).items():
        if name.startswith(_PERSONAL_PREFIX):
            state.personal[name.removeprefix(_PERSONAL_PREFIX)] = array
        else:
            state.values[name.removeprefix(_VALUE_PREFIX)] = array if array.ndim else array.item()
    return state


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _parse_checksum(path: Path) -> str:
    return path.stem.partition("-")[2]


def _parse_round(path: Path) -> int:
    return int(path.stem.partition("-")[0])
