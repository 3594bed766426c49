import hashlib
import weakref
from statistics import NormalDist

import numpy as np
import pytest
import scipy.special
import torch

from fl_crypt import Key
from fl_crypt.cipher.key import _transform_cache

SECRET = bytes(range(32))


def derive_integers(purpose, count):
    """Return the 64-bit integers of the documented key derivation, computed independently."""
    shake = hashlib.shake_256(f"fl-crypt/key/1/{purpose}/{count}/".encode() + SECRET)
    data = shake.digest(8 * count)
    return [int.from_bytes(data[start : start + 8], "little") for start in range(0, len(data), 8)]


def derive_uniform_values(size):
    return [((value >> 12) + 0.5) / 2**52 for value in derive_integers("matrix", size**2)]


def test_matrix_matches_gram_schmidt_of_documented_derivation():
    size = 12
    gaussian_values = list(map(NormalDist().inv_cdf, derive_uniform_values(size)))
    basis = []
    for column in np.reshape(gaussian_values, (size, size)).T:
        residual = column - sum((column @ vector) * vector for vector in basis)
        basis.append(residual / np.linalg.norm(residual))

    np.testing.assert_allclose(Key(SECRET).matrix(size), np.stack(basis, axis=1), atol=1e-10)


def test_matrix_matches_numpy_qr_at_full_size():
    gaussian_matrix = scipy.special.ndtri(derive_uniform_values(768)).reshape(768, 768)
    q_factor, r_factor = np.linalg.qr(gaussian_matrix)
    expected = q_factor * np.sign(r_factor.diagonal())

    np.testing.assert_allclose(Key(SECRET).matrix(768), expected, atol=1e-10)


def test_block_order_is_argsort_of_documented_derivation():
    expected = sorted(range(49), key=derive_integers("blocks", 49).__getitem__)

    assert Key(SECRET).block_order(49).tolist() == expected


def test_key_matches_known_answers():
    key = Key(SECRET)

    assert key.id == "21876c488a17b131"
    assert key.block_order(196)[:6].tolist() == [141, 182, 113, 48, 30, 194]
    assert key.matrix(768)[0, -3:].tolist() == pytest.approx(
        [0.02077419525, -0.02688363663, 0.02652095271], abs=1e-9
    )
    assert Key(SECRET, "permutation").matrix(768).argmax(1)[:4].tolist() == [179, 532, 654, 647]


@pytest.mark.parametrize(("kind", "nonzero_count"), [("orthogonal", 48 * 48), ("permutation", 48)])
def test_matrix_is_orthogonal(kind, nonzero_count):
    matrix = Key.generate(kind).matrix(48)

    torch.testing.assert_close(matrix @ matrix.T, torch.eye(48, dtype=torch.float64))
    assert matrix.count_nonzero() == nonzero_count


@pytest.mark.parametrize("kind", ["orthogonal", "permutation"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("row_count", [0, 1, 100])  # few rows use the reflectors, many the matrix
def test_mix_equals_matrix_product(kind, dtype, row_count):
    key = Key.generate(kind)
    rows = torch.randn(2, row_count, 48, dtype=dtype)
    matrix = key.matrix(48).to(dtype)

    torch.testing.assert_close(key.mix(rows), rows @ matrix.T)
    torch.testing.assert_close(key.mix(rows, inverse=True), rows @ matrix)


@pytest.mark.parametrize("row_count", [1, 100])
def test_mix_is_differentiable_after_inference_mode(row_count):
    key = Key.generate()
    rows = torch.randn(row_count, 48, requires_grad=True)
    with torch.inference_mode():
        key.mix(rows)

    key.mix(rows).sum().backward()

    torch.testing.assert_close(rows.grad, key.matrix(48).sum(0).float().expand(row_count, -1))


def test_transform_cache_reuses_transform_and_frees_it_with_key():
    key = Key.generate()
    transform_ref = weakref.ref(_transform_cache.get_transform(key, 48))

    key.mix(torch.randn(100, 48))
    assert _transform_cache.get_transform(key, 48) is transform_ref()

    del key
    assert transform_ref() is None


def test_transform_cache_is_bounded():
    keys = [Key.generate() for _ in range(20)]

    transform_refs = [weakref.ref(_transform_cache.get_transform(key, 12)) for key in keys]

    assert sum(transform_ref() is not None for transform_ref in transform_refs) <= 4


def test_generate_ignores_global_seeds():
    key_ids = set()
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        key_ids.add(Key.generate().id)

    assert len(key_ids) == 2


def test_repr_omits_secret():
    key = Key(SECRET)

    assert repr(key) == str(key) == "Key(id='21876c488a17b131', kind='orthogonal')"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((b"short",), "must be 32 bytes"),
        (("x" * 32,), "must be 32 bytes"),
        ((SECRET, "caesar"), "unknown key kind 'caesar'"),
    ],
)
def test_key_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Key(*arguments)
