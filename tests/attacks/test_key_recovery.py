import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter

from fl_crypt import Key, decrypt_images, encrypt_images
from fl_crypt.attacks.key_recovery import (
    generate_symmetries,
    recover_key_from_checkpoint,
    recover_key_from_pairs,
    recover_thumbnails,
)
from fl_crypt.cipher.vit import mix_kernel

PATCH_SIZE = 4

pytestmark = pytest.mark.parametrize("kind", ["orthogonal", "permutation"])


def test_recover_key_from_pairs_decrypts_other_images_with_four_pairs(kind):
    torch.manual_seed(0)
    key = Key(bytes(32), kind)
    known_images = torch.randn(4, 3, 16, 16)
    secret_images = torch.randn(2, 3, 16, 16)
    known_ciphertexts = encrypt_images(known_images, key, PATCH_SIZE)

    recovered_key = recover_key_from_pairs(known_ciphertexts, known_images, PATCH_SIZE, kind)

    secret_ciphertexts = encrypt_images(secret_images, key, PATCH_SIZE)
    actual = decrypt_images(secret_ciphertexts, recovered_key, PATCH_SIZE)
    torch.testing.assert_close(actual, secret_images, atol=1e-4, rtol=0)


def test_recover_key_from_checkpoint_tolerates_fine_tuning(kind):
    torch.manual_seed(0)
    key = Key(bytes(32), kind)
    kernel = torch.randn(96, 3, PATCH_SIZE, PATCH_SIZE)
    positions = torch.randn(16, 96)
    public_kernel = kernel + 0.05 * torch.randn_like(kernel)
    public_positions = positions + 0.05 * torch.randn_like(positions)
    order = key.block_order(16)

    recovered_key = recover_key_from_checkpoint(
        (mix_kernel(kernel, key), public_kernel), (positions[order], public_positions), kind
    )

    assert torch.equal(recovered_key.order, order)
    torch.testing.assert_close(recovered_key.mixing_matrix, key.matrix(48), atol=0.03, rtol=0)


@pytest.mark.parametrize("image_size", [(32, 32), (24, 36)])
def test_recover_thumbnails_finds_the_block_means_up_to_symmetry(kind, image_size):
    torch.manual_seed(0)
    noise = torch.randn(1000, 1, *image_size).numpy()
    images = torch.from_numpy(gaussian_filter(noise, (0, 0, 4, 4))).expand(-1, 3, -1, -1)
    ciphertexts = encrypt_images(images, Key(bytes(32), kind), PATCH_SIZE)

    thumbnails = recover_thumbnails(ciphertexts.split(100), (PATCH_SIZE, PATCH_SIZE))

    expected = F.avg_pool2d(images[:, :1], PATCH_SIZE)
    errors = [(candidate - expected).norm() for candidate in generate_symmetries(thumbnails)]
    assert min(errors) / expected.norm() < 0.05
