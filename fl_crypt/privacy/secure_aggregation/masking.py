"""Masks that are expanded from 16-byte seeds, and Shamir secret sharing of those seeds.

Every cryptographic primitive comes from `cryptography` or PyCryptodome.
"""

import secrets
from collections.abc import Iterable, Mapping

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fl_crypt.privacy.secure_aggregation.fixed_point import RingElements
from fl_crypt.protocol.messages import get_share_threshold

SEED_BYTES = 16
_AES_BLOCK_BYTES = 16
_CHUNK_BYTES = 1 << 17  # fits into the CPU cache

# The AES key of a mask's keystream, and whether the mask is added (True) or subtracted (False).
Mask = tuple[bytes, bool]


def generate_seed() -> bytes:
    """Return a seed from the operating system's CSPRNG."""
    return secrets.token_bytes(SEED_BYTES)


def derive_mask_key(seed: bytes) -> X25519PrivateKey:
    """Return the key-agreement key from which a client's pairwise masks are derived."""
    return X25519PrivateKey.from_private_bytes(_derive_key(seed, "mask key"))


def derive_self_mask(seed: bytes, session_id: str) -> Mask:
    """Return the self mask, which hides a client's values if it is falsely reported as dropped."""
    return _derive_key(seed, f"own mask/{session_id}"), True


def derive_pairwise_masks(
    client_id: int, mask_key: X25519PrivateKey, neighbour_keys: Mapping[int, bytes], session_id: str
) -> list[Mask]:
    """Return a client's pairwise masks. The lower id of a pair adds, and the other subtracts.

    Args:
        client_id: The client's id.
        mask_key: The client's key from `derive_mask_key`.
        neighbour_keys: Each neighbour's public mask key, by client id.
        session_id: The id of this aggregation.
    """
    masks = []
    for neighbour_id, public_key in neighbour_keys.items():
        shared_secret = mask_key.exchange(X25519PublicKey.from_public_bytes(public_key))
        stream_key = _derive_key(shared_secret, f"pair mask/{session_id}")
        masks.append((stream_key, client_id < neighbour_id))
    return masks


def apply_masks(elements: RingElements, masks: Iterable[Mask]) -> None:
    """Add each mask's AES-CTR keystream to `elements`, or subtract it, in place."""
    keystreams = []
    for stream_key, is_added in masks:
        cipher = Cipher(algorithms.AES(stream_key), modes.CTR(bytes(_AES_BLOCK_BYTES)))
        keystreams.append((cipher.encryptor(), np.add if is_added else np.subtract))
    zeros = memoryview(bytes(_CHUNK_BYTES))
    buffer = bytearray(_CHUNK_BYTES + _AES_BLOCK_BYTES)  # update_into requires a spare block
    for array in elements.values():
        chunk_size = _CHUNK_BYTES // array.itemsize
        for start in range(0, len(array), chunk_size):
            chunk = array[start : start + chunk_size]
            mask_view = np.frombuffer(buffer, array.dtype.newbyteorder("<"), len(chunk))
            for encryptor, operation in keystreams:
                encryptor.update_into(zeros[: chunk.nbytes], buffer)
                operation(chunk, mask_view, out=chunk)


def split_seed(seed: bytes, holder_ids: Iterable[int]) -> dict[int, bytes]:
    """Return Shamir shares of `seed`, by holder id.

    A majority of the shares reconstructs the seed, and fewer reveal nothing about it.
    """
    sorted_ids = sorted(holder_ids)
    threshold = get_share_threshold(len(sorted_ids))
    shares = Shamir.split(threshold, len(sorted_ids), seed, ssss=False)
    return {sorted_ids[share_index - 1]: share for share_index, share in shares}


def reconstruct_seed(shares: Mapping[int, bytes], holder_ids: Iterable[int]) -> bytes | None:
    """Return the seed that `split_seed` shared, or None if `shares` are below the threshold.

    Args:
        shares: The revealed shares, by holder id.
        holder_ids: All the holders that were passed to `split_seed`.
    """
    sorted_ids = sorted(holder_ids)
    indexed_shares = [
        (share_index, shares[holder_id])
        for share_index, holder_id in enumerate(sorted_ids, start=1)
        if holder_id in shares
    ]
    threshold = get_share_threshold(len(sorted_ids))
    if len(indexed_shares) < threshold:
        return None
    return Shamir.combine(indexed_shares[:threshold], ssss=False)


def _derive_key(secret: bytes, purpose: str) -> bytes:
    info = f"fl-crypt/sum/1/{purpose}".encode()
    return HKDF(hashes.SHA256(), length=32, salt=None, info=info).derive(secret)
