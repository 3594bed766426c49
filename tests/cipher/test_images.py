import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt import Key, decrypt_images, encrypt_images


@given(
    secret=st.binary(min_size=32, max_size=32),
    kind=st.sampled_from(["orthogonal", "permutation"]),
    sizes=st.tuples(*[st.integers(1, 4)] * 5),
    image_count=st.integers(0, 3),
)
def test_decrypt_images_inverts_encryption_for_any_geometry(secret, kind, sizes, image_count):
    channel_count, row_count, column_count, patch_height, patch_width = sizes
    patch_size = (patch_height, patch_width)
    height = row_count * patch_height
    width = column_count * patch_width
    images = torch.randn(image_count, channel_count, height, width)
    key = Key(secret, kind)

    decrypted = decrypt_images(encrypt_images(images, key, patch_size), key, patch_size)

    torch.testing.assert_close(decrypted, images)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(1, 3, 30, 32), "does not divide"),
        (torch.zeros(1, 3, 32, 32, dtype=torch.uint8), "float"),
        (torch.zeros(3, 32, 32), "NCHW"),
    ],
)
def test_encrypt_images_rejects_invalid_batch(images, message):
    with pytest.raises(ValueError, match=message):
        encrypt_images(images, Key.generate(), 8)


def test_encrypt_images_ignores_autocast():
    images = torch.randn(2, 3, 8, 8)
    key = Key.generate()

    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = encrypt_images(images, key, 4)

    assert torch.equal(under_autocast, encrypt_images(images, key, 4))
