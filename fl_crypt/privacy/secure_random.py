"""Random numbers from the operating system's CSPRNG, which no seed can reproduce."""

import os

import numpy as np


def sample_uniform(count: int) -> np.ndarray:
    """Return `count` float64 samples that are uniform on the open interval (0, 1)."""
    random_52_bit_integers = np.frombuffer(os.urandom(8 * count), np.uint64) >> 12
    return (random_52_bit_integers + 0.5) / 2**52


def sample_normal(count: int) -> np.ndarray:
    """Return `count` float64 samples from the standard normal distribution."""
    from scipy.special import ndtri  # deferred: SciPy is slow to import

    samples: np.ndarray = ndtri(sample_uniform(count))
    return samples
