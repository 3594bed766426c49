"""Keyed hashes that assign each image to a split and a client, independently of all other images.

Differential privacy needs this: under a stratified split or a shuffle, one added file moves many.
"""

import hashlib
import hmac
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fl_crypt.config.schema import Config, DataConfig
from fl_crypt.data.images.decode import read_in_parallel
from fl_crypt.data.index import Sample
from fl_crypt.keys.keystore import Keystore
from fl_crypt.system import files
from fl_crypt.system.errors import InputError, describe_error

# The split key of a published dataset, which every machine must split identically.
PUBLIC_SPLIT_KEY = bytes(32)

_BENCHMARK_NAMES = ("digits", "cifar10", "cifar100", "medmnist")
_KEYSTORE_PARTY = "data"


def is_benchmark(data: DataConfig) -> bool:
    """Return whether `data` names a published dataset with a fixed list of images."""
    return data.name in _BENCHMARK_NAMES


def get_split_key(config: Config, *, one_site: bool) -> bytes | None:
    """Return the key of the hashes, or None without `data.source.keyed_split`.

    For private data the key is secret, since the published image counts would otherwise reveal some
    bits of each image's hash. It derives from the keystore, so that all of a user's runs have the
    same test images. A run keeps a copy under `private/`, so that it outlives the keystore.

    Args:
        config: The run's settings.
        one_site: Whether the data is one site's own, rather than the run's `data`.

    Raises:
        InputError: Remote sites would partition private data, each with a different key.
    """
    if not config.data.source.get("keyed_split"):
        return None
    if not one_site:
        if is_benchmark(config.data) or (config.is_remote and not config.data.path):
            return PUBLIC_SPLIT_KEY
        if config.is_remote and not config.runtime.get("simulation"):
            raise InputError(
                "under privacy=dp_sgd, remote sites cannot partition the run's data.path, because"
                " each has its own secret split key; give each site its own data"
            )

    copy_path = Path(config.output_dir, "private", "split.key") if config.output_dir else None
    if copy_path and copy_path.exists():
        return copy_path.read_bytes()
    secret = Keystore(config.keystore, _KEYSTORE_PARTY).identity.private_bytes_raw()
    key = hmac.digest(secret, b"fl-crypt/split/1", "sha256")
    if copy_path and copy_path.parent.is_dir():
        with suppress(FileExistsError):  # another worker wrote the same key
            files.write_bytes(copy_path, key, private=True, replace=False)
    return key


def hash_samples(samples: Sequence[Sample], key: bytes) -> np.ndarray:
    """Return a uint64 HMAC for each sample: of its last group key, or else of its content."""

    def hash_sample(sample: Sample) -> bytes:
        message = ascii(sample.groups[-1]).encode() if sample.groups else _read_content(sample)
        return hmac.digest(key, message, "sha256")[:8]

    return np.frombuffer(b"".join(read_in_parallel(hash_sample, samples)), "<u8")


def derive_uniforms(hashes: np.ndarray, *purpose: str | int) -> np.ndarray:
    """Return a number in [0, 1) for each hash. Different purposes give independent numbers."""
    prefix = ascii(purpose).encode()
    digests = (hashlib.sha256(prefix + value.to_bytes(8)).digest()[:4] for value in hashes.tolist())
    return np.frombuffer(b"".join(digests), "<u4") / 2**32


def _read_content(sample: Sample) -> bytes:
    source = sample.get_image_source()
    if isinstance(source, np.ndarray):
        return source.tobytes()
    try:
        return Path(source).read_bytes() if isinstance(source, str | Path) else source.read()
    except OSError as error:
        raise InputError(f"cannot read {sample.image}: {describe_error(error)}") from error
