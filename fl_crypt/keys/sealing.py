"""Sealed files: HPKE wraps a content key, under which Cobblestone encrypts the payload as a stream.

The layout is the magic, the version (2 bytes), the header length (4 bytes), the JSON header and the
payload. Everything before the payload is authenticated as its context, so a change to any byte is
detected. See docs/reference/formats.md.

A large payload is a sequence of frames, so that neither side keeps more than one in memory. A frame
is its length (8 bytes), followed by its content.
"""

import hashlib
import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import BaseModel, ConfigDict, ValidationError

from fl_crypt.system import files
from fl_crypt.system.errors import InputError

_FORMAT_VERSION = 1
_MAGIC = b"FLCRYPT\n"
_PREFIX = struct.Struct(">8sHI")  # the magic, the version and the header length
_FRAME_LENGTH = struct.Struct(">Q")
_MAX_HEADER_BYTES = 4096
_MAX_FRAME_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 20
_HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_HPKE_INFO = b"fl-crypt/sealed/1"


class SealedHeader(BaseModel):
    """The unencrypted part of a sealed file."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")

    kind: str  # the payload's type, such as "key" or "model"
    recipient: str  # the fingerprint of the recipient's public key
    key_id: str | None  # the id of the cipher key that the payload belongs to
    wrapped_key: bytes  # the content key, encrypted with HPKE


class SealedFile:
    """A sealed file whose header has been read. Its payload can be read once.

    Args:
        source: The file's content, or a binary stream at its start.
        kind: The expected value of `header.kind`.
        other_kinds: Further accepted values.

    Attributes:
        name: The file's name in error messages.
        header: The header. It is authenticated only when the payload is read.

    Raises:
        InputError: `source` is no sealed file, or has a newer format or another kind.
    """

    def __init__(self, source: BinaryIO | bytes, kind: str, *other_kinds: str) -> None:
        self._stream = io.BytesIO(source) if isinstance(source, bytes) else source
        self.name = getattr(source, "name", f"the sealed {kind}")
        self._preamble, self.header = self._read_header()
        if self.header.kind not in (kind, *other_kinds):
            raise InputError(f"{self.name} holds a sealed {self.header.kind!r}, not a {kind!r}")

    def open(self, identity: X25519PrivateKey) -> bytes:
        """Return the payload, or raise InputError if it is damaged or not for `identity`."""
        return self.read_payload(self.unwrap_content_key(identity))

    def unwrap_content_key(self, identity: X25519PrivateKey) -> bytes:
        """Return the payload's key, or raise InputError if it is damaged or not for `identity`."""
        fingerprint = compute_key_fingerprint(identity.public_key())
        if self.header.recipient != fingerprint:
            raise InputError(
                f"{self.name} is sealed to identity {self.header.recipient!r}, not to"
                f" {fingerprint!r}"
            )
        try:
            return _HPKE_SUITE.decrypt(self.header.wrapped_key, identity, _HPKE_INFO)
        except (InvalidTag, ValueError):
            raise self._create_damage_error() from None

    def read_payload(self, content_key: bytes) -> bytes:
        """Return the payload, or raise InputError if it fails authentication with `content_key`."""
        payload = io.BytesIO()
        payload.writelines(self.stream_payload(content_key))
        return payload.getvalue()

    def stream_payload(self, content_key: bytes) -> Iterator[bytes]:
        """Yield the payload in authenticated chunks. Truncation raises only after the last one."""
        try:
            decryptor = Cobblestone256Decryptor(content_key, self._preamble)
            while chunk := self._stream.read(_CHUNK_BYTES):
                yield decryptor.update(chunk)
            yield decryptor.finalize()
        except (InvalidTag, ValueError):
            raise self._create_damage_error() from None

    def _read_header(self) -> tuple[bytes, SealedHeader]:
        """Return all bytes before the payload, and the parsed header."""
        prefix = self._stream.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise InputError(f"{self.name} is not a sealed fl-crypt file")
        _, version, header_length = _PREFIX.unpack(prefix)
        if version > _FORMAT_VERSION:
            raise InputError(f"{self.name} has format {version}: it needs a newer fl-crypt")
        header_json = self._stream.read(min(header_length, _MAX_HEADER_BYTES))
        try:
            return prefix + header_json, SealedHeader.model_validate_json(header_json)
        except ValidationError:
            raise self._create_damage_error() from None

    def _create_damage_error(self) -> InputError:
        return InputError(f"{self.name} is damaged: it was truncated or modified")


def compute_key_fingerprint(public_key: X25519PublicKey) -> str:
    """Return the first 16 hex digits of the SHA-256 of `public_key`."""
    return hashlib.sha256(public_key.public_bytes_raw()).hexdigest()[:16]


def seal(payload: bytes, recipient: X25519PublicKey, kind: str, key_id: str | None = None) -> bytes:
    """Return the content of a sealed file, which only `recipient`'s private key opens.

    Args:
        payload: The plaintext.
        recipient: The recipient's public key.
        kind: The payload's type, for the unencrypted header.
        key_id: The id of the cipher key that the payload belongs to, for the unencrypted header.

    Raises:
        InputError: `recipient` is not a valid public key.
    """
    return b"".join(_seal_chunks([payload], recipient, kind, key_id))


@contextmanager
def open_sealed_file(path: Path, kind: str, *other_kinds: str) -> Iterator[SealedFile]:
    """Open `path` as a `SealedFile` of `kind` or `other_kinds`, and close it after the block."""
    with _open_binary_file(path) as stream:
        yield SealedFile(stream, kind, *other_kinds)


def is_sealed_file(path: Path) -> bool:
    """Return whether the file at `path` starts with the magic of a sealed file."""
    with _open_binary_file(path) as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


def write_frames(
    path: Path,
    frames: Iterable[bytes],
    recipient: X25519PublicKey,
    kind: str,
    key_id: str,
    *,
    private: bool = False,
) -> None:
    """Atomically write a new sealed file whose payload is `frames`.

    Args:
        path: The file to create.
        frames: The content of each frame. They are consumed one at a time.
        recipient: The recipient's public key.
        kind: The payload's type, for the unencrypted header.
        key_id: The id of the cipher key that the payload belongs to, for the unencrypted header.
        private: Whether only the owner may read the file.

    Raises:
        FileExistsError: `path` exists.
    """
    chunks = (chunk for frame in frames for chunk in (_FRAME_LENGTH.pack(len(frame)), frame))
    with (
        files.write_atomically(path, private=private, replace=False) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        file.writelines(_seal_chunks(chunks, recipient, kind, key_id))


def read_frames(sealed_file: SealedFile, identity: X25519PrivateKey) -> Iterator[bytes]:
    """Yield the content of each frame of `sealed_file`, decrypted with `identity`.

    Raises:
        InputError: The file is damaged or not for `identity`. A truncated file raises only after
            its last complete frame, so exhaust the iterator before using the results.
    """
    buffer = bytearray()
    for chunk in sealed_file.stream_payload(sealed_file.unwrap_content_key(identity)):
        buffer += chunk
        while len(buffer) >= _FRAME_LENGTH.size:
            (content_length,) = _FRAME_LENGTH.unpack_from(buffer)
            frame_end = _FRAME_LENGTH.size + content_length
            if frame_end > _MAX_FRAME_BYTES:
                raise InputError(f"{sealed_file.name} contains a frame of more than 1 GiB")
            if len(buffer) < frame_end:
                break
            yield bytes(buffer[_FRAME_LENGTH.size : frame_end])
            del buffer[:frame_end]
    if buffer:
        raise InputError(f"{sealed_file.name} ends in the middle of a frame")


def _seal_chunks(
    chunks: Iterable[bytes], recipient: X25519PublicKey, kind: str, key_id: str | None
) -> Iterator[bytes]:
    """Yield the bytes of a sealed file whose payload is the concatenation of `chunks`."""
    fingerprint = compute_key_fingerprint(recipient)
    content_key = Cobblestone256Encryptor.generate_key()
    try:
        wrapped_key = _HPKE_SUITE.encrypt(content_key, recipient, _HPKE_INFO)
    except ValueError:  # a point of low order
        raise InputError(f"identity {fingerprint} is not a usable public key") from None
    header = SealedHeader(kind=kind, recipient=fingerprint, key_id=key_id, wrapped_key=wrapped_key)
    header_json = header.model_dump_json().encode()
    preamble = _PREFIX.pack(_MAGIC, _FORMAT_VERSION, len(header_json)) + header_json
    encryptor = Cobblestone256Encryptor(content_key, preamble)
    yield preamble
    yield from map(encryptor.update, chunks)
    yield encryptor.finalize()


def _open_binary_file(path: Path) -> BinaryIO:
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    return path.open("rb")
