"""Each party's secrets on disk: its identity (an X25519 key pair), and its sealed cipher keys.

A keystore root has one directory per party. Parties exchange public keys as text of the form
`flc1-KEY-FINGERPRINT`, in which the fingerprint detects copying errors.
"""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fl_crypt.keys.sealing import SealedFile, compute_key_fingerprint, open_sealed_file, seal
from fl_crypt.system import environment, files
from fl_crypt.system.errors import InputError

if TYPE_CHECKING:
    from fl_crypt.cipher.key import Key

SERVER_PARTY = "server"
DEFAULT_PARTY = "me"

_IDENTITY_FILENAME = "identity.pem"
_PUBLIC_KEY_PREFIX = "flc1-"
_PUBLIC_KEY_PATTERN = re.compile(rf"{_PUBLIC_KEY_PREFIX}(?P<key>[0-9a-f]{{64}})-[0-9a-f]{{16}}")


class Keystore:
    """One party's directory, `root/party`, which only its owner can read.

    Args:
        root: The keystore root, or None for the user's default.
        party: The party's name.

    Raises:
        InputError: `party` is not a valid directory name.
    """

    def __init__(self, root: str | Path | None, party: str) -> None:
        if not re.fullmatch(r"\w[\w.-]*", party):
            raise InputError(
                f"party={party!r} is invalid: a party's name has letters, digits, dots and dashes"
            )
        self._root = get_keystore_root(root)
        self.directory = self._root / party
        self._identity_path = self.directory / _IDENTITY_FILENAME

    @cached_property
    def identity(self) -> X25519PrivateKey:
        """The party's private key, which is generated on first use."""
        if not self._identity_path.exists():
            self._create_identity()
        return self.existing_identity

    @cached_property
    def existing_identity(self) -> X25519PrivateKey:
        """The party's private key. Raises InputError if it is missing or invalid."""
        if not self._identity_path.exists():
            raise InputError(f"there is no identity in {self.directory}; check the keystore's path")
        with suppress(ValueError, TypeError):
            pem = self._identity_path.read_bytes()
            private_key = serialization.load_pem_private_key(pem, password=None)
            if isinstance(private_key, X25519PrivateKey):
                return private_key
        raise InputError(f"{self._identity_path} is not an X25519 private key")

    def add_key(self, sealed_key: bytes) -> "Key":
        """Store a cipher key that `seal_key` sealed to this party, and return it opened."""
        key, _ = open_key(SealedFile(sealed_key, "key"), self.existing_identity)
        files.write_bytes(self._get_key_path(key.id), sealed_key, private=True)
        return key

    def load_key(self, key_id: str) -> "Key":
        """Return the stored cipher key with this id, or raise InputError if there is none."""
        path = self._get_key_path(key_id)
        if not path.is_file():
            raise InputError(f"the keystore {self.directory} has no key {key_id}")
        with open_sealed_file(path, "key") as sealed_file:
            key, _ = open_key(sealed_file, self.existing_identity)
        return key

    def _get_key_path(self, key_id: str) -> Path:
        return self.directory / f"{key_id}.key"

    def _create_identity(self) -> None:
        pem = X25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        files.create_private_directory(self._root)
        files.create_private_directory(self.directory)
        with suppress(FileExistsError):  # a concurrent process created one first; both use that
            files.write_bytes(self._identity_path, pem, private=True, replace=False)


def get_keystore_root(root: str | Path | None) -> Path:
    """Return `root` with `~` expanded, or the user's default keystore root if it is not set."""
    return Path(root).expanduser() if root else environment.get_default_keystore()


def get_client_party(client_id: int) -> str:
    """Return the party name under which a client of a run stores its keys."""
    return f"client-{client_id}"


def find_recipient_keystore(sealed_file: SealedFile, root: str | Path | None) -> Keystore:
    """Return the keystore, among the parties under `root`, whose identity opens `sealed_file`.

    Raises:
        InputError: No party is the file's recipient.
    """
    root_directory = get_keystore_root(root)
    recipient = sealed_file.header.recipient
    for identity_path in root_directory.glob(f"*/{_IDENTITY_FILENAME}"):
        with suppress(InputError):  # one damaged identity must not block the other parties
            keystore = Keystore(root_directory, identity_path.parent.name)
            if compute_key_fingerprint(keystore.existing_identity.public_key()) == recipient:
                return keystore
    raise InputError(
        f"{sealed_file.name} is sealed to identity {recipient!r}, not one in {root_directory}"
    )


def seal_key(key: "Key", recipient: X25519PublicKey, model_input: Any = None) -> bytes:
    """Return a sealed file of kind `key`.

    Args:
        key: The cipher key.
        recipient: The public key of the client that will use it.
        model_input: For an export, the model's image preprocessing, as JSON values.
    """
    payload = json.dumps({"kind": key.kind, "secret": key.secret.hex(), "input": model_input})
    return seal(payload.encode(), recipient, "key", key.id)


def open_key(sealed_file: SealedFile, identity: X25519PrivateKey) -> tuple["Key", Any]:
    """Return the `key` and the `model_input` that `seal_key` sealed to `identity`."""
    from fl_crypt.cipher.key import Key  # imports torch, which the rest of this module avoids

    payload = json.loads(sealed_file.open(identity))
    return Key(bytes.fromhex(payload["secret"]), payload["kind"]), payload.get("input")


def identity(*, keystore: str | Path | None = None, party: str = DEFAULT_PARTY) -> str:
    """Return a party's public key, as text to send to others.

    The key pair is generated on the first call.

    Args:
        keystore: The directory of your keys, if not the default one.
        party: The name of the subdirectory in which the key pair is stored.
    """
    return _format_public_key(Keystore(keystore, party).identity.public_key())


def read_public_key(key_or_file: str | Path) -> X25519PublicKey:
    """Parse a public key that `identity` returned, given as text or as the path of a text file.

    Raises:
        InputError: The text is malformed, or its fingerprint does not match.
    """
    text = str(key_or_file).strip()
    if not text.lower().startswith(_PUBLIC_KEY_PREFIX) and Path(text).is_file():
        text = Path(text).read_text(encoding="utf-8-sig", errors="replace").strip()
    match = _PUBLIC_KEY_PATTERN.fullmatch(text.lower())
    if match:
        public_key = X25519PublicKey.from_public_bytes(bytes.fromhex(match["key"]))
        if _format_public_key(public_key) == text.lower():
            return public_key
    raise InputError(
        f"{key_or_file} is neither a whole public key from `fl-crypt identity`, nor a UTF-8 file"
        " that contains one"
    )


def _format_public_key(public_key: X25519PublicKey) -> str:
    key_hex = public_key.public_bytes_raw().hex()
    return f"{_PUBLIC_KEY_PREFIX}{key_hex}-{compute_key_fingerprint(public_key)}"
