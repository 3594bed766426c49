import numpy as np
import pytest
from ckks_cases import get_arithmetic, get_keys

from fl_crypt.homomorphic.ckks import SCALE, CkksScheme, CkksSecretKey, get_scheme
from fl_crypt.homomorphic.packing import SLOT_COUNT
from fl_crypt.system.errors import InputError

DEPTH = 2


@pytest.mark.parametrize("offset", [1, -1, 4, -16, 32, 192, 4096])
def test_rotate_matches_numpy_roll(offset):
    keys = get_keys(depth=DEPTH)
    slots = np.linspace(-1, 1, SLOT_COUNT)

    rotated = get_arithmetic(depth=DEPTH).rotate(keys.encrypt(slots), offset)

    np.testing.assert_allclose(keys.decrypt(rotated), np.roll(slots, -offset), atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e60])
def test_encode_rejects_unrepresentable_value(value):
    with pytest.raises(InputError, match="too large for CKKS"):
        get_scheme(DEPTH).encode(np.full(SLOT_COUNT, value), level=0, scale=SCALE)


def test_decrypt_with_wrong_key_returns_noise():
    slots = np.ones(SLOT_COUNT)
    ciphertext = get_keys(depth=DEPTH).secret_key.encrypt(slots)

    decrypted = CkksSecretKey(get_scheme(DEPTH)).decrypt(ciphertext)

    assert np.median(np.abs(decrypted - slots)) > 1e6


def test_scheme_enforces_128_bit_security():
    assert CkksScheme(depth=6).context.parameters_set()
    with pytest.raises(InputError, match="depth=7 at 128-bit security"):
        CkksScheme(depth=7)
