import numpy as np
from sklearn.covariance import oas, shrunk_covariance

from fl_crypt.methods.lda_head_init import fit_lda_head

PRESENT_CLASSES = [0, 1, 3]
ABSENT_CLASS = 2


def compute_log_posteriors(features, labels):
    """Return a shrunk LDA's unnormalised log posteriors, of shape (present classes, images)."""
    means = np.array([features[labels == label].mean(axis=0) for label in PRESENT_CLASSES])
    residuals = features - means[np.searchsorted(PRESENT_CLASSES, labels)]
    shrinkage = max(0.3, oas(residuals, assume_centered=True)[1])
    precision = np.linalg.inv(shrunk_covariance(residuals.T @ residuals / len(labels), shrinkage))
    log_posteriors = []
    for label, mean in zip(PRESENT_CLASSES, means, strict=True):
        offsets = features - mean
        squared_distances = np.einsum("ni,ij,nj->n", offsets, precision, offsets)
        log_posteriors.append(np.log(np.mean(labels == label)) - squared_distances / 2)
    return np.array(log_posteriors)


def test_fit_lda_head_matches_scaled_shrunk_discriminant():
    rng = np.random.default_rng(0)
    labels = rng.choice(PRESENT_CLASSES, 300, p=[0.6, 0.3, 0.1])
    noise = rng.normal(size=(300, 8)) @ rng.normal(size=(8, 8))
    features = noise + 2 * rng.normal(size=(4, 8))[labels]
    feature_sums = np.array([features[labels == label].sum(axis=0) for label in range(4)])

    weight, bias = fit_lda_head(
        np.bincount(labels).astype(float), feature_sums, features.T @ features
    )

    logits = (features @ weight.T + bias).T
    log_posteriors = compute_log_posteriors(features, labels)
    actual_log_odds = logits[PRESENT_CLASSES[1:]] - logits[0]
    expected_log_odds = log_posteriors[1:] - log_posteriors[0]
    scale = actual_log_odds[0, 0] / expected_log_odds[0, 0]
    assert 0 < scale < 1
    np.testing.assert_allclose(actual_log_odds, scale * expected_log_odds, atol=0.01)
    assert ABSENT_CLASS not in logits.argmax(axis=0)
