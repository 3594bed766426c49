import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt.keys.sealing import SealedFile, open_sealed_file, read_frames, seal, write_frames
from fl_crypt.system.errors import InputError

RECIPIENT = X25519PrivateKey.from_private_bytes(bytes(range(32)))
PAYLOAD = b"a secret payload " * 2000
SEALED = seal(PAYLOAD, RECIPIENT.public_key(), "model", "0123")


@given(chunk=st.binary(max_size=100), repeat_count=st.integers(0, 1000))
def test_seal_round_trips_payload(chunk, repeat_count):
    payload = chunk * repeat_count

    sealed = seal(payload, RECIPIENT.public_key(), "key")

    assert SealedFile(sealed, "key").open(RECIPIENT) == payload


def test_sealed_file_opens_only_for_recipient():
    assert b"secret" not in SEALED
    with pytest.raises(InputError, match="sealed to identity"):
        SealedFile(SEALED, "model").open(X25519PrivateKey.generate())


def test_sealed_file_detects_flipped_truncated_and_appended_bytes():
    for offset in [*range(400), *range(400, len(SEALED), 997), len(SEALED) - 1]:
        flipped = bytearray(SEALED)
        flipped[offset] ^= 1
        truncated = SEALED[:offset]
        extended = SEALED + SEALED[: offset + 1]
        for corrupted in (bytes(flipped), truncated, extended):
            with pytest.raises(InputError):
                SealedFile(corrupted, "model").open(RECIPIENT)


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        (SEALED, "key", "holds a sealed 'model'"),
        (b"\x89PNG" * 10, "model", "not a sealed fl-crypt file"),
        (SEALED[:9] + b"\x02" + SEALED[10:], "model", "newer fl-crypt"),
    ],
    ids=["wrong kind", "wrong magic", "newer version"],
)
def test_sealed_file_rejects_unexpected_header(content, kind, message):
    with pytest.raises(InputError, match=message):
        SealedFile(content, kind)


def test_write_frames_round_trips_empty_and_multi_chunk_frames(tmp_path):
    frames = [b"first", b"", bytes(range(256)) * 5000, b"last"]
    path = tmp_path / "frames.sealed"

    write_frames(path, frames, RECIPIENT.public_key(), "queries", "0123")

    with open_sealed_file(path, "queries") as sealed_file:
        assert list(read_frames(sealed_file, RECIPIENT)) == frames
