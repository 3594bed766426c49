from concurrent.futures import ThreadPoolExecutor

import pytest

from fl_crypt import Key
from fl_crypt.keys.keystore import Keystore, seal_key
from fl_crypt.system.errors import InputError


def test_add_key_stores_key_sealed_and_owner_only(tmp_path):
    keystore = Keystore(tmp_path / "keys", "client-0")
    key = Key.generate("permutation")

    keystore.add_key(seal_key(key, keystore.identity.public_key()))

    assert Keystore(tmp_path / "keys", "client-0").load_key(key.id) == key
    assert key.secret.hex().encode() not in (keystore.directory / f"{key.id}.key").read_bytes()
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


def test_identity_is_unique_under_concurrent_creation(tmp_path):
    def load_private_key(_):
        return Keystore(tmp_path, "server").identity.private_bytes_raw()

    with ThreadPoolExecutor(8) as executor:
        private_keys = set(executor.map(load_private_key, range(8)))

    assert len(private_keys) == 1


def test_identity_does_not_replace_corrupt_file(tmp_path):
    identity_path = tmp_path / "server/identity.pem"
    identity_path.parent.mkdir()
    identity_path.write_text("corrupt")

    with pytest.raises(InputError, match="not an X25519 private key"):
        _ = Keystore(tmp_path, "server").identity
    assert identity_path.read_text() == "corrupt"
