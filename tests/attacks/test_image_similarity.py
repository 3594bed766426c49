import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from fl_crypt.attacks.image_similarity import compute_psnr


def test_compute_psnr_matches_scikit_image():
    reconstruction, original = torch.rand(2, 1, 3, 8, 8)
    expected = peak_signal_noise_ratio(original.numpy(), reconstruction.numpy())
    assert compute_psnr(reconstruction, original) == pytest.approx(expected, abs=1e-4)
