"""Verifying that a run's external inputs, its data and its keystore, are still its own."""

import hashlib
import hmac
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fl_crypt.data.dataset import Dataset
from fl_crypt.keys.keystore import SERVER_PARTY, Keystore, get_client_party, get_keystore_root
from fl_crypt.keys.sealing import compute_key_fingerprint, open_sealed_file
from fl_crypt.runs.client_state import ClientStateStore
from fl_crypt.runs.directory import SEALED_BODY_FILE, SEALED_DIRECTORY, get_client_model_path
from fl_crypt.runs.results import RunResults, get_round_entries
from fl_crypt.runs.store import StoredRun, get_recovery_hint
from fl_crypt.system.errors import InputError

# The keys of a shard's fingerprint, which are also fields of `ClientResult`.
SHARD_FIELDS = {"train_examples", "test_examples", "label_counts", "data_sha256", "data_tag"}

# What a change in each of these fields means.
_DIFFERENCE_BY_FIELD = {
    "label_counts": "labels",
    "data_sha256": "images or labels",
    "data_tag": "images or labels, or has lost its directory in private/clients",
}


def fingerprint_shard(shard: Dataset, salt: bytes | None) -> dict[str, Any]:
    """Return the `SHARD_FIELDS` of a client's data: its counts, and a hash of all its splits.

    Args:
        shard: The client's data. The hash covers its pixels, labels and class names.
        salt: A secret of the client's, under DP-SGD. The hash is then an HMAC, and the label counts
            are omitted, so that the result reveals only the number of images.
    """
    digest = hashlib.sha256(ascii((shard.classes, shard.image_shape)).encode())
    for split in shard.splits.values():
        digest.update(np.append(split.labels, -1).astype("<i8").tobytes())
        pixels = np.asarray(split.store)  # indexing a memmap is several times slower
        for row in split.rows.tolist():
            digest.update(pixels[row].data)
    label_counts = np.bincount(shard.train.labels, minlength=len(shard.classes)).tolist()
    return {
        "train_examples": len(shard.train),
        "test_examples": len(shard.test),
        "label_counts": label_counts if salt is None else None,
        "data_sha256": digest.hexdigest() if salt is None else None,
        "data_tag": None if salt is None else hmac.new(salt, digest.digest(), "sha256").hexdigest(),
    }


def validate_data_fingerprints(
    results: RunResults, class_names: Sequence[str], fingerprints: Sequence[Mapping[str, Any]]
) -> None:
    """Raise InputError unless the clients' data is the data that `results` records.

    Args:
        results: The run's results.
        class_names: The classes of the current data.
        fingerprints: The result of `fingerprint_shard` for each client, in order of their ids.
    """
    difference = _describe_data_difference(results, list(class_names), fingerprints)
    if difference:
        raise InputError(
            f"this is not the data that the run began with: {difference}; restore the data, name"
            " its new location with `resume RUN data.path=`, or start a new run"
        )


def validate_shards(run: StoredRun, shards: Sequence[Dataset]) -> None:
    """Raise InputError if `run` has stored a round, and `shards` differ from its data."""
    if not get_round_entries(run.results):
        return
    fingerprints = []
    for client_id, shard in enumerate(shards):
        state_store = ClientStateStore.from_run_directory(run.directory.path, client_id)
        salt = state_store.get_salt() if run.config.privacy else None
        fingerprints.append(fingerprint_shard(shard, salt))
    validate_data_fingerprints(run.results, shards[0].classes, fingerprints)


def has_key(keystore: Keystore, key_id: str) -> bool:
    """Return whether `keystore` has the undamaged key `key_id`, and the identity that opens it."""
    try:
        with open_sealed_file(keystore.directory / f"{key_id}.key", "key") as sealed:
            sealed.open(keystore.existing_identity)
    except InputError:
        return False
    return sealed.header.key_id == key_id


def has_all_keys(run: StoredRun) -> bool:
    """Return whether the keystore on this machine has every key that `run` has issued."""
    return all(
        has_key(Keystore(run.config.keystore, get_client_party(client["id"])), client["key_id"])
        for client in run.results["clients"]
        if client["key_id"]
    )


def validate_keystore(run: StoredRun) -> None:
    """Raise InputError if the run has sealed files, and its keystore can open none of them.

    A wrong path is more likely than the loss of all keys, and new keys would replace those files.
    """
    party_by_file = {SEALED_BODY_FILE: SERVER_PARTY}
    for client in run.results["clients"]:
        party_by_file[get_client_model_path(client["id"])] = get_client_party(client["id"])
    names = [name for name in party_by_file if run.has_file(name)]
    root = get_keystore_root(run.config.keystore)
    if not names or any(
        _is_sealed_to(run.verify_file(name), Keystore(root, party_by_file[name])) for name in names
    ):
        return
    problem = "holds none of the run's identities" if root.exists() else "does not exist"
    raise InputError(
        f"the keystore {root} {problem}; name the run's own with `resume RUN keystore=DIR`."
        f" If that is permanently lost, move {run.directory.path / SEALED_DIRECTORY} away, and"
        " `fl-crypt resume` issues new keys"
    )


def get_verified_client_model(run: StoredRun, client_id: int, keystore: Keystore) -> Path:
    """Return the path of a client's sealed model.

    Raises:
        InputError: The file is missing or out of date, or the client's `keystore` lacks its key.
    """
    clients = run.results["clients"]
    key_id = clients[client_id]["key_id"] if client_id in range(len(clients)) else None
    if not key_id:
        raise InputError(f"{run.directory.path} holds no sealed model for client {client_id}")
    path = run.verify_file(get_client_model_path(client_id))
    with open_sealed_file(path, "model") as sealed:
        if sealed.header.key_id != key_id:  # format 1 has no checksum that detects this
            hint = get_recovery_hint(SEALED_DIRECTORY)
            raise InputError(f"{path} is not under the run's key {key_id}; {hint}")
    if not has_key(keystore, key_id):
        raise InputError(
            f"the keystore {keystore.directory} has no key {key_id}; name the keystore that has it,"
            " or `fl-crypt resume` issues a new one"
        )
    return path


def _describe_data_difference(
    results: RunResults, class_names: list[str], fingerprints: Sequence[Mapping[str, Any]]
) -> str | None:
    if class_names != results["classes"]:
        actual_names = textwrap.shorten(", ".join(class_names), 100)
        expected_names = textwrap.shorten(", ".join(results["classes"]), 100)
        return f"the classes are {actual_names}, and were {expected_names}"
    clients: Sequence[Mapping[str, Any]] = results["clients"]
    for split_name in ("train", "test"):
        field = f"{split_name}_examples"
        actual_count = sum(fingerprint[field] for fingerprint in fingerprints)
        expected_count = sum(client[field] for client in clients)
        if actual_count != expected_count:
            return f"there are {actual_count} {split_name} images, and were {expected_count}"
    for client, fingerprint in zip(clients, fingerprints, strict=True):
        for field, difference in _DIFFERENCE_BY_FIELD.items():
            if client.get(field) not in (None, fingerprint[field]):  # format 1 has no hash
                return f"client {client['id']} holds other {difference}"
    return None


def _is_sealed_to(path: Path, keystore: Keystore) -> bool:
    with open_sealed_file(path, "model", "body") as sealed, suppress(InputError):
        public_key = keystore.existing_identity.public_key()
        return sealed.header.recipient == compute_key_fingerprint(public_key)
    return False
