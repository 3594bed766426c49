"""Key-recovery and ciphertext-only attacks on block-wise encryption.

Each function receives only what the attacker would have.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from fl_crypt.cipher.images import PatchSize, split_into_blocks
from fl_crypt.cipher.key import KeyKind

# The search for the blocks' spatial layout.
_ANGLE_COUNT = 12
_REFINEMENT_STEP_COUNT = 20
_REFINEMENT_MOMENTUM = 0.7


@dataclass(frozen=True)
class RecoveredKey:
    """An estimate of a key's mixing matrix and block order. It implements `KeyMaterial`."""

    mixing_matrix: torch.Tensor
    order: torch.Tensor

    def mix(self, rows: torch.Tensor, inverse: bool = False) -> torch.Tensor:
        matrix = self.mixing_matrix.to(rows.dtype).to(rows.device)
        return rows @ (matrix if inverse else matrix.T)

    def block_order(self, blocks: int) -> torch.Tensor:
        return self.order


def recover_key_from_checkpoint(
    kernels: tuple[torch.Tensor, torch.Tensor],
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    kind: KeyKind,
) -> RecoveredKey:
    """Recover a key by aligning an encrypted model's embeddings with its public checkpoint's.

    This works because fine-tuning barely changes the embeddings.

    Args:
        kernels: The (encrypted, public) patch embedding kernels.
        position_embeddings: The (encrypted, public) position embeddings of the patches.
        kind: The kind of the key.
    """
    encrypted_kernel, public_kernel = kernels
    matrix = _fit_mixing_matrix(encrypted_kernel.flatten(1), public_kernel.flatten(1), kind)
    return RecoveredKey(matrix, _fit_permutation(*position_embeddings))


def recover_key_from_pairs(
    ciphertexts: torch.Tensor, plaintexts: torch.Tensor, patch_size: PatchSize, kind: KeyKind
) -> RecoveredKey:
    """Recover a key by a known-plaintext attack.

    The mixing matrix preserves each block's norm, which reveals the block order. Aligning the
    ordered blocks then gives the matrix.

    Args:
        ciphertexts: Encrypted images, in NCHW layout.
        plaintexts: The same images before encryption.
        patch_size: The size of the cipher's blocks.
        kind: The kind of the key.
    """
    encrypted_blocks = split_into_blocks(ciphertexts, patch_size).double()
    plaintext_blocks = split_into_blocks(plaintexts, patch_size).double()
    order = _fit_permutation(encrypted_blocks.norm(dim=2).T, plaintext_blocks.norm(dim=2).T)
    ordered_blocks = plaintext_blocks[:, order]
    matrix = _fit_mixing_matrix(encrypted_blocks.flatten(0, 1), ordered_blocks.flatten(0, 1), kind)
    return RecoveredKey(matrix, order)


def recover_thumbnails(
    ciphertext_batches: Sequence[torch.Tensor], patch_size: tuple[int, int]
) -> torch.Tensor:
    """Recover greyscale thumbnails by a ciphertext-only attack, up to rotation, flip and sign.

    Args:
        ciphertext_batches: NCHW batches of images that are encrypted under one key.
        patch_size: The (height, width) of the cipher's blocks.

    Returns:
        Each block's mean at its original position, of shape (image, 1, row, column).
    """
    height, width = ciphertext_batches[0].shape[2:]
    grid_size = (height // patch_size[0], width // patch_size[1])
    # Brightness is the blocks' first principal component, which an orthogonal matrix only rotates.
    second_moments = []
    for batch in ciphertext_batches:
        blocks = split_into_blocks(batch, patch_size).flatten(0, 1)
        second_moments.append(blocks.T @ blocks)
    eigenvectors = torch.linalg.eigh(torch.stack(second_moments).sum(0).double()).eigenvectors
    direction = eigenvectors[:, -1].float()
    brightness = torch.cat(
        [split_into_blocks(batch, patch_size) @ direction for batch in ciphertext_batches]
    )
    affinity = _compute_partial_correlations(brightness.double().numpy())
    cell_indices = _assign_blocks_to_cells(affinity, grid_size)
    thumbnails: torch.Tensor = brightness[:, cell_indices.argsort()] / len(direction) ** 0.5
    return thumbnails.unflatten(1, grid_size)[:, None]


def generate_symmetries(thumbnails: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the rotations, flips and signs that `recover_thumbnails` cannot distinguish.

    A square grid has 16, and any other grid has 8.
    """
    for sign in (1, -1):
        for flipped in (thumbnails, thumbnails.flip(3)):
            for rotation_count in range(4):
                candidate = sign * flipped.rot90(rotation_count, (2, 3))
                if candidate.shape == thumbnails.shape:
                    yield candidate


def _fit_permutation(permuted: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Return the `order` that minimises the distance from `original[order]` to `permuted`."""
    squared_distances = torch.cdist(permuted.double(), original.double()) ** 2
    return torch.from_numpy(linear_sum_assignment(squared_distances.numpy())[1])


def _fit_mixing_matrix(mixed: torch.Tensor, original: torch.Tensor, kind: KeyKind) -> torch.Tensor:
    """Return the `matrix` of this `kind` for which `original @ matrix.T` is nearest to `mixed`."""
    if kind == "permutation":
        return torch.eye(mixed.shape[1], dtype=torch.float64)[_fit_permutation(mixed.T, original.T)]
    # Orthogonal Procrustes. Directions outside the span of the rows are mapped to zero.
    left_vectors, _, right_vectors = torch.linalg.svd(mixed.double().T @ original.double())
    max_rank = len(mixed)
    matrix: torch.Tensor = left_vectors[:, :max_rank] @ right_vectors[:max_rank]
    return matrix


def _compute_partial_correlations(brightness: np.ndarray) -> np.ndarray:
    """Return the positive partial correlations between the columns (blocks) of `brightness`.

    Given all other blocks, a block depends only on its spatial neighbours.
    """
    covariance = np.atleast_2d(np.cov(brightness.T))
    ridge = 0.05 * covariance.diagonal().mean() + 1e-12
    precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
    scale = np.sqrt(precision.diagonal())
    correlations: np.ndarray = (-precision / np.outer(scale, scale)).clip(min=0)
    return correlations


def _assign_blocks_to_cells(affinity: np.ndarray, grid_size: tuple[int, int]) -> np.ndarray:
    """Return each block's row-major grid index, so that blocks of high `affinity` are adjacent."""
    if len(affinity) < 3:
        return np.arange(len(affinity))
    coordinates = np.indices(grid_size).reshape(2, -1).T
    adjacency = (cdist(coordinates, coordinates, "cityblock") == 1).astype(float)

    def score_assignment(cell_indices: np.ndarray) -> float:
        return float((affinity**2 * adjacency[cell_indices][:, cell_indices]).sum())

    # A higher power suppresses false neighbours, but also weak true ones, so both are tried.
    assignments = (
        assignment
        for power in (2, 4)
        for assignment in _generate_assignments(affinity**power, coordinates, adjacency)
    )
    return max(assignments, key=score_assignment)


def _generate_assignments(
    weights: np.ndarray, coordinates: np.ndarray, adjacency: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield assignments of blocks to grid cells, from a spectral embedding and its refinements."""
    # The Laplacian's two smoothest non-constant modes are the grid's axes, at an unknown angle.
    laplacian = np.diag(weights.sum(1)) - weights
    embedding = np.linalg.eigh(laplacian).eigenvectors[:, 1:3]
    grid_embedding = np.cos(np.pi * (coordinates + 0.5) / (coordinates[-1] + 1))
    for angle in np.linspace(0, np.pi, _ANGLE_COUNT, endpoint=False):
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        similarity = embedding @ rotation @ grid_embedding.T
        cell_indices = linear_sum_assignment(similarity, maximize=True)[1]
        # Each step moves every block towards the cells next to its high-affinity blocks.
        cell_scores = np.zeros_like(weights)
        for _ in range(_REFINEMENT_STEP_COUNT):
            yield cell_indices
            cell_scores = _REFINEMENT_MOMENTUM * cell_scores + weights @ adjacency[cell_indices]
            cell_indices = linear_sum_assignment(cell_scores, maximize=True)[1]
