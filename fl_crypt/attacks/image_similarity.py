"""Similarity metrics for reconstructed images, and a figure that compares them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from fl_crypt.system import files

GRID_COLUMN_COUNT = 8
_MIN_SQUARED_ERROR = 1e-10  # caps the PSNR at 100 dB, since JSON cannot represent infinity


def compute_psnr(reconstructions: torch.Tensor, originals: torch.Tensor) -> float:
    """Return the mean peak signal-to-noise ratio, in dB, of two NCHW batches in [0, 1]."""
    squared_errors = (reconstructions - originals).square().mean(dim=(1, 2, 3))
    return -10 * squared_errors.clamp(min=_MIN_SQUARED_ERROR).log10().mean().item()


def compute_ssim(reconstructions: torch.Tensor, originals: torch.Tensor) -> float:
    """Return the mean structural similarity, from -1 to 1, of two NCHW batches in [0, 1]."""
    from skimage.metrics import structural_similarity

    window_size = min(7, (min(originals.shape[2:]) - 1) | 1)  # odd, and no larger than the image
    pairs = zip(reconstructions.expand_as(originals).numpy(), originals.numpy(), strict=True)
    similarities = [
        structural_similarity(
            reconstruction, original, win_size=window_size, data_range=1, channel_axis=0
        )
        for reconstruction, original in pairs
    ]
    return float(np.mean(similarities))


def normalize_for_display(ciphertexts: torch.Tensor) -> torch.Tensor:
    """Map three standard deviations on each side of the mean to [0, 1], and clamp the rest."""
    return ((ciphertexts - ciphertexts.mean()) / (6 * ciphertexts.std()) + 0.5).clamp(0, 1)


def save_image_grid(
    images_by_label: Mapping[str, torch.Tensor], path: Path, *, private: bool
) -> None:
    """Save a figure with the first `GRID_COLUMN_COUNT` images of each batch in a labelled row.

    Args:
        images_by_label: Two or more NCHW batches in [0, 1], with one or three channels.
        path: The PNG file, which is written atomically.
        private: Whether only the owner may read the file.
    """
    row_count = len(images_by_label)
    figure = Figure(figsize=(1.1 * GRID_COLUMN_COUNT + 1.6, 1.15 * row_count), layout="constrained")
    rows = zip(figure.subplots(row_count), images_by_label.items(), strict=True)
    for axes, (label, images) in rows:
        row_image = torch.cat(list(images[:GRID_COLUMN_COUNT].expand(-1, 3, -1, -1)), dim=2)
        axes.imshow(row_image.permute(1, 2, 0).clamp(0, 1).numpy())
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    with files.write_atomically(path, private=private) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=120, bbox_inches="tight")
