"""Random scores that are correlated within patients, for tests of confidence intervals."""

import numpy as np


def sample_correlated_scores(rng, patient_count, correlation=0.9):
    """Return standard normal scores, about 12 for each patient, and their patient ids."""
    groups = np.repeat(np.arange(patient_count), rng.integers(4, 21, patient_count))
    patient_effects = rng.normal(size=patient_count)[groups]
    noise = rng.normal(size=len(groups))
    return correlation**0.5 * patient_effects + (1 - correlation) ** 0.5 * noise, groups
