"""The client's side of secure aggregation (Bonawitz et al. 2017). It must not import torch.

Between messages, a session's state is stored in a private file. Each step deletes that file before
it acts, so no mask is used twice, and a repeated request cannot obtain a share of a neighbour's
other seed.
"""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fl_crypt.privacy.secure_aggregation import masking
from fl_crypt.privacy.secure_aggregation.fixed_point import FixedPointEncoder, RingElements
from fl_crypt.protocol.channel import Fields, Values, validate_values
from fl_crypt.protocol.messages import (
    MIN_SECURE_CLIENTS,
    KeyAdvertisement,
    MaskingRequest,
    ShareReply,
    ShareRequest,
    UnmaskingRequest,
    get_share_threshold,
)
from fl_crypt.system import files
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import RunError

_HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

# The last step that a session completed, which is part of its state file's name.
_ADVERTISED = "offered"
_MASKED = "masked"


class SecAggClient:
    """One client in the secure aggregation sessions of one attempt of a run.

    A session has three steps: advertise a key and share the seeds, mask the values, and reveal
    shares. Each can be executed once, in that order.

    Args:
        client_id: This client's id.
        identity: The private key that decrypts the shares addressed to this client.
        state_directory: A private directory for the sessions' state.
        attempt_id: The id of this attempt. The state of other attempts is deleted.
    """

    def __init__(
        self, client_id: int, identity: X25519PrivateKey, state_directory: Path, attempt_id: str
    ) -> None:
        self._client_id = client_id
        self._identity = identity
        self._state_directory = state_directory
        self._attempt_id = attempt_id

    def handle_share_request(self, request: ShareRequest) -> ShareReply:
        """Reveal shares for the sessions that end, and advertise keys for those that start.

        Raises:
            RunError: If a step is repeated or out of order, or a session has too few clients.
        """
        revealed_shares = {
            session_id: self._reveal_shares(session_id, unmasking_request)
            for session_id, unmasking_request in request.unmask.items()
        }
        advertisements = {
            session_id: self._advertise_key(session_id, identity_keys)
            for session_id, identity_keys in request.prepare.items()
        }
        return ShareReply(revealed_shares=revealed_shares, advertisements=advertisements)

    def mask_values(self, values: Values, fields: Fields, request: MaskingRequest) -> RingElements:
        """Encode `values` and add the self mask and the pairwise masks.

        Args:
            values: The client's plaintext values, which the server must never receive.
            fields: The schema of `values`.
            request: The session, the neighbours' mask keys and the quantization.

        Raises:
            RunError: If the step is repeated or out of order, too few neighbours remain, or a
                value exceeds its bound.
        """
        session_id = request.session_id
        state = self._pop_state(session_id, _ADVERTISED)
        _validate_participant_count({self._client_id, *request.neighbours}, state["holders"])
        encoder = FixedPointEncoder(fields, request.quantization)
        validate_values(values, fields)
        elements = encoder.encode(values, request.example_count)

        self_mask = masking.derive_self_mask(bytes.fromhex(state["own_seed"]), session_id)
        mask_key = masking.derive_mask_key(bytes.fromhex(state["key_seed"]))
        pairwise_masks = masking.derive_pairwise_masks(
            self._client_id, mask_key, request.neighbours, session_id
        )
        masking.apply_masks(elements, [self_mask, *pairwise_masks])
        self._save_state(session_id, _MASKED, {"holders": state["holders"]})
        return elements

    def _advertise_key(self, session_id: str, identity_keys: dict[int, bytes]) -> KeyAdvertisement:
        """Generate both seeds, and encrypt a share of each to every holder in `identity_keys`."""
        holder_ids = list(identity_keys)
        _validate_participant_count(holder_ids, holder_ids)
        self._delete_stale_states()
        self._register_session(session_id)

        key_seed = masking.generate_seed()
        self_mask_seed = masking.generate_seed()
        key_shares = masking.split_seed(key_seed, holder_ids)
        self_mask_shares = masking.split_seed(self_mask_seed, holder_ids)
        encrypted_shares = {
            holder_id: _HPKE_SUITE.encrypt(
                key_shares[holder_id] + self_mask_shares[holder_id],
                X25519PublicKey.from_public_bytes(identity_key),
                _build_hpke_info(session_id, self._client_id),
            )
            for holder_id, identity_key in identity_keys.items()
        }
        self._save_state(
            session_id,
            _ADVERTISED,
            {"holders": holder_ids, "key_seed": key_seed.hex(), "own_seed": self_mask_seed.hex()},
        )
        return KeyAdvertisement(
            mask_key=masking.derive_mask_key(key_seed).public_key().public_bytes_raw(),
            seed_sha256=hashlib.sha256(self_mask_seed).digest(),
            shares=encrypted_shares,
        )

    def _reveal_shares(self, session_id: str, request: UnmaskingRequest) -> dict[int, bytes]:
        """Reveal a share of each contributor's self-mask seed, and of each dropout's key seed."""
        holder_ids = self._pop_state(session_id, _MASKED)["holders"]
        # This client sent values, so a list of contributors without it is false.
        is_listed = self._client_id in request.contributors
        _validate_participant_count(request.contributors if is_listed else (), holder_ids)
        revealed_shares = {}
        for owner_id, ciphertext in request.shares.items():
            info = _build_hpke_info(session_id, owner_id)
            plaintext = _HPKE_SUITE.decrypt(ciphertext, self._identity, info)
            key_share = plaintext[: masking.SEED_BYTES]
            self_mask_share = plaintext[masking.SEED_BYTES :]
            has_contributed = owner_id in request.contributors
            revealed_shares[owner_id] = self_mask_share if has_contributed else key_share
        return revealed_shares

    def _delete_stale_states(self) -> None:
        for path in self._state_directory.glob("*.json"):
            if not path.name.startswith(self._attempt_id):
                path.unlink(missing_ok=True)

    def _register_session(self, session_id: str) -> None:
        """Record `session_id`, and reject a known one: its shares could be revealed again."""
        ids_path = files.create_private_directory(self._state_directory) / "ids"
        with ids_path.open("a+") as ids_file:
            ids_file.seek(0)
            if session_id in ids_file.read().split():
                raise RunError(f"secure aggregation session {session_id} was started twice")
            print(session_id, file=ids_file)

    def _save_state(self, session_id: str, step: str, state: dict[str, Any]) -> None:
        path = self._get_state_path(session_id, step)
        files.write_bytes(path, json.dumps(state).encode(), private=True)

    def _pop_state(self, session_id: str, step: str) -> dict[str, Any]:
        path = self._get_state_path(session_id, step)
        try:
            state: dict[str, Any] = json.loads(path.read_bytes())
            path.unlink()
        except FileNotFoundError:
            raise RunError(
                f"a step of secure aggregation session {session_id} was requested twice or out"
                " of order",
                code=ErrorCode.SECURE_AGGREGATION_FAILED,
            ) from None
        return state

    def _get_state_path(self, session_id: str, step: str) -> Path:
        return self._state_directory / f"{self._attempt_id}-{session_id}-{step}.json"


def _validate_participant_count(
    participant_ids: Collection[int], holder_ids: Collection[int]
) -> None:
    """Raise unless the participants include a majority of the holders, and at least three."""
    min_count = max(MIN_SECURE_CLIENTS, get_share_threshold(len(holder_ids)))
    participant_count = len(set(participant_ids) & set(holder_ids))
    if participant_count < min_count:
        raise RunError(
            f"secure aggregation with fewer than {min_count} clients is rejected, and the request"
            f" has {participant_count}",
            code=ErrorCode.SECURE_AGGREGATION_FAILED,
        )


def _build_hpke_info(session_id: str, owner_id: int) -> bytes:
    return f"fl-crypt/sum/1/shares/{session_id}/{owner_id}".encode()
