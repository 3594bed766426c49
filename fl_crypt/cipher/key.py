"""The cipher key, and the derivation of its matrix and block order."""

import hashlib
import secrets
import threading
from dataclasses import dataclass
from typing import Literal, Self, get_args
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fl_crypt.system.errors import InputError

KeyKind = Literal["orthogonal", "permutation"]

_SECRET_BYTES = 32
_MAX_CACHED_KEY_COUNT = 4


@dataclass(frozen=True, repr=False)
class Key:
    """A key for block-wise encryption.

    SHAKE-256 expands the secret into a matrix and a block order.

    Attributes:
        secret: 32 random bytes.
        kind: Whether the matrix mixes a block's values ("orthogonal") or only permutes them
            ("permutation").
    """

    secret: bytes
    kind: KeyKind = "orthogonal"

    def __post_init__(self) -> None:
        if not isinstance(self.secret, bytes) or len(self.secret) != _SECRET_BYTES:
            raise InputError(
                f"a key's secret must be {_SECRET_BYTES} bytes; create a key with Key.generate()"
            )
        if self.kind not in get_args(KeyKind):
            raise InputError(f"unknown key kind {self.kind!r}; use orthogonal or permutation")

    @classmethod
    def generate(cls, kind: KeyKind = "orthogonal") -> Self:
        """Return a new key from the operating system's random source, regardless of any seed."""
        return cls(secrets.token_bytes(_SECRET_BYTES), kind)

    @property
    def id(self) -> str:
        """A fingerprint that identifies the key, and is safe to publish."""
        return _derive_bytes(self.secret, f"id/{self.kind}", 8).hex()

    def __repr__(self) -> str:
        return f"Key(id={self.id!r}, kind={self.kind!r})"

    def matrix(self, size: int) -> torch.Tensor:
        """Return the matrix that mixes the `size` values of a block, in float64: the paper's E_a.

        Both kinds of matrix are orthogonal, so the inverse is the transpose.
        """
        return _transform_cache.get_transform(self, size).build_matrix()

    def mix(self, rows: torch.Tensor, inverse: bool = False) -> torch.Tensor:
        """Multiply each vector along the last axis of `rows` by the matrix, or by its inverse."""
        return _transform_cache.get_transform(self, rows.shape[-1]).apply(rows, inverse)

    def block_order(self, blocks: int) -> torch.Tensor:
        """Return the order of `blocks` blocks: encrypted block i is plaintext block `order[i]`.

        This is the paper's l_t, indexed from zero.
        """
        return _derive_permutation(self.secret, "blocks", blocks)


class _PermutationTransform:
    """The matrix of a permutation key, stored as indices."""

    def __init__(self, secret: bytes, size: int) -> None:
        self._indices = _derive_permutation(secret, "pixels", size)

    def build_matrix(self) -> torch.Tensor:
        return torch.eye(len(self._indices), dtype=torch.float64)[self._indices]

    def apply(self, rows: torch.Tensor, inverse: bool) -> torch.Tensor:
        return rows[..., self._indices.argsort() if inverse else self._indices]


class _OrthogonalTransform:
    """The matrix of an orthogonal key: the factor Q of a Gaussian matrix's QR decomposition.

    It is stored as Householder reflectors, because forming Q costs as much as the decomposition.
    """

    def __init__(self, secret: bytes, size: int) -> None:
        self._size = size
        gaussian_values = _convert_to_gaussian(_derive_uint64(secret, "matrix", size**2))
        self._reflectors = torch.geqrf(gaussian_values.view(size, size))
        # With the signs of R's diagonal, Q is the result of Gram-Schmidt on the columns.
        self._signs = self._reflectors[0].diagonal().sign()
        self._matrices: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}

    def build_matrix(self) -> torch.Tensor:
        q_factor: torch.Tensor = torch.linalg.householder_product(*self._reflectors)
        return q_factor * self._signs

    def apply(self, rows: torch.Tensor, inverse: bool) -> torch.Tensor:
        has_few_rows = 4 * rows.numel() <= self._size**2
        if rows.is_cpu and (has_few_rows or rows.dtype == torch.float64):
            products = self._apply_reflectors(rows.double().reshape(-1, self._size), inverse)
            return products.reshape(rows.shape).to(rows.dtype)
        matrix = self._get_matrix(rows.dtype, rows.device)
        return rows @ (matrix if inverse else matrix.T)

    def _apply_reflectors(self, rows: torch.Tensor, inverse: bool) -> torch.Tensor:
        if inverse:
            return torch.ormqr(*self._reflectors, rows, left=False) * self._signs
        return torch.ormqr(*self._reflectors, rows * self._signs, left=False, transpose=True)

    def _get_matrix(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if (dtype, device) not in self._matrices:
            with torch.inference_mode(False):  # a later caller may need gradients
                self._matrices[dtype, device] = self.build_matrix().to(dtype).to(device)
        return self._matrices[dtype, device]


_Transform = _PermutationTransform | _OrthogonalTransform


class _TransformCache(threading.local):
    """The transforms of a thread's recent keys. The decomposition costs more than one batch.

    Keys are weakly referenced, so that no derived key material outlives its key.
    """

    def __init__(self) -> None:
        self._transforms: WeakKeyDictionary[Key, dict[int, _Transform]] = WeakKeyDictionary()

    def get_transform(self, key: Key, size: int) -> _Transform:
        if key not in self._transforms and len(self._transforms) >= _MAX_CACHED_KEY_COUNT:
            self._transforms.clear()
        transforms_by_size = self._transforms.setdefault(key, {})
        if size not in transforms_by_size:
            with torch.inference_mode(False):  # a later caller may need gradients
                if key.kind == "permutation":
                    transforms_by_size[size] = _PermutationTransform(key.secret, size)
                else:
                    transforms_by_size[size] = _OrthogonalTransform(key.secret, size)
        return transforms_by_size[size]


_transform_cache = _TransformCache()


def _derive_bytes(secret: bytes, purpose: str, length: int) -> bytes:
    label = f"fl-crypt/key/1/{purpose}/".encode()
    return hashlib.shake_256(label + secret).digest(length)


def _derive_uint64(secret: bytes, purpose: str, count: int) -> np.ndarray:
    return np.frombuffer(_derive_bytes(secret, f"{purpose}/{count}", 8 * count), dtype="<u8")


def _derive_permutation(secret: bytes, purpose: str, count: int) -> torch.Tensor:
    return torch.from_numpy(_derive_uint64(secret, purpose, count).argsort(kind="stable"))


def _convert_to_gaussian(values: np.ndarray) -> torch.Tensor:
    """Return the normal quantile of u = ((value >> 12) + 0.5) / 2**52 for each uint64 value.

    The quantile is sqrt(2) erfinv(2u - 1), and 2u - 1 is computed exactly. The factor sqrt(2) is
    omitted, since it does not change Q.
    """
    bits = values >> 12
    bits |= np.float64(2).view(np.uint64)  # the bits of the float 2 + (value >> 12) / 2**51
    return torch.from_numpy(bits.view(np.float64)).sub_(3).add_(2**-52).erfinv_()
