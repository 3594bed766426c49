import pytest
import torch

from fl_crypt.homomorphic.distillation import orthogonalize_matrix


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalize_matrix_changes_only_singular_values(shape):
    left_vectors, _, right_vectors = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left_vectors * torch.linspace(0.05, 1, 8) @ right_vectors

    projected = left_vectors.T @ orthogonalize_matrix(matrix) @ right_vectors.T

    singular_values = projected.diag()
    torch.testing.assert_close(projected, torch.diag(singular_values), atol=1e-4, rtol=0)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3
