"""Replacing the keys of a finished run's clients, without retraining."""

from pathlib import Path

from fl_crypt.cipher.key import Key
from fl_crypt.cipher.vit import compute_key_dependent_tensors
from fl_crypt.keys import sealed_model
from fl_crypt.keys.keystore import Keystore, get_client_party, seal_key
from fl_crypt.keys.sealed_model import Tensors
from fl_crypt.keys.sealing import open_sealed_file
from fl_crypt.modes import VIT, get_key_dependent_tensors
from fl_crypt.runs.client_names import resolve_client_id
from fl_crypt.runs.directory import SEALED_BODY_FILE, get_client_model_path
from fl_crypt.runs.integrity import get_verified_client_model
from fl_crypt.runs.loader import TrainedRun, open_run
from fl_crypt.system.errors import InputError
from fl_crypt.system.process_state import restore_process_state


@restore_process_state()
def rotate(
    run_dir: str | Path, client: int | str | None = None, *, keystore: str | Path | None = None
) -> dict[int, str]:
    """Re-encrypt the model of one client of a run, or of all, under a new key.

    The old keys stay in the keystore, so earlier exports keep working.

    Args:
        run_dir: A finished run's directory.
        client: A client's id, or its site's name. None rotates the key of every client.
        keystore: The directory of the clients' keys. None is the run's keystore.

    Returns:
        The fingerprint of each new key, by client id.

    Raises:
        InputError: The run has no encryption, a sealed file is corrupt, or `keystore` lacks a key.
    """
    with open_run(run_dir) as run:
        if not run.config.encryption:
            raise InputError("the run had encryption=none, so it has no keys")
        client_results = run.stored.results["clients"]
        if client is None:
            client_ids = list(range(len(client_results)))
        else:
            client_ids = [resolve_client_id(run.results, client)]
        keystore_root = keystore or run.config.keystore
        keystores = {
            client_id: Keystore(keystore_root, get_client_party(client_id))
            for client_id in client_ids
        }

        # Verify every input before anything is written.
        run.stored.verify_file(SEALED_BODY_FILE)
        for client_id in client_ids:
            _open_client_tensors(run, client_id, keystores[client_id])

        new_key_ids = {
            client_id: _rotate_client_key(run, client_id, keystores[client_id])
            for client_id in client_ids
        }
        for client_id, key_id in new_key_ids.items():
            client_results[client_id]["key_id"] = key_id
        run.stored.commit()
        return new_key_ids


def _open_client_tensors(
    run: TrainedRun, client_id: int, keystore: Keystore
) -> tuple[Tensors, str]:
    """Return a client's per-client tensors, and the id of the key that they depend on."""
    path = get_verified_client_model(run.stored, client_id, keystore)
    with open_sealed_file(path, "model") as sealed_file:
        tensors = sealed_model.open_tensors(sealed_file, keystore.existing_identity)
        return tensors, str(sealed_file.header.key_id)


def _rotate_client_key(run: TrainedRun, client_id: int, keystore: Keystore) -> str:
    """Store a new key, stage the client's tensors under it, and return its id."""
    tensors, old_key_id = _open_client_tensors(run, client_id, keystore)
    shared_content_key = sealed_model.pop_shared_content_key(tensors)
    old_key = keystore.load_key(old_key_id)
    if run.results.get("personal"):
        # A personalised model may have embeddings of its own, which only this file contains.
        run.models.load_state_dict(tensors, strict=False)
        plaintext_tensors = compute_key_dependent_tensors(run.models[VIT], old_key, inverse=True)
        run.models[VIT].load_state_dict(plaintext_tensors, strict=False)

    new_key = Key.generate(old_key.kind)
    tensors |= get_key_dependent_tensors(run.mode, run.models, new_key)
    public_key = keystore.existing_identity.public_key()
    # The key is stored first, so that an interruption never leaves a model without its key.
    keystore.add_key(seal_key(new_key, public_key))
    sealed_bytes = sealed_model.seal_client_tensors(
        tensors, shared_content_key, public_key, new_key.id
    )
    run.stored.stage_bytes(get_client_model_path(client_id), sealed_bytes)
    return new_key.id
