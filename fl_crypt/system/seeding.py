"""Independent random streams, each named by its purpose, so that none depends on call order."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 32-bit seed for one purpose.

    Args:
        seed: The run's seed.
        purpose: Names the stream, such as `"train", round_number, client_id`. Changing these values
            changes the results of stored runs.
    """
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:4])


def create_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a NumPy generator seeded with `derive_seed(seed, *purpose)`."""
    return np.random.default_rng(derive_seed(seed, *purpose))


@contextmanager
def seed_global_generators(seed: int | None) -> Iterator[None]:
    """Seed NumPy's and Python's global generators for the block, and restore them afterwards.

    This is for libraries that draw from them. None seeds them from the operating system.
    """
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    np.random.seed(np.random.SeedSequence(seed).generate_state(8))
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
