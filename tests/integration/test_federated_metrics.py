"""The metrics that the server pools from the clients' sums, against scikit-learn's."""

import numpy as np
import pytest
import sklearn.metrics
import torch
from helpers import load_saved_model
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.metrics.classification import (
    compute_class_metrics,
    compute_macro_auc,
    compute_metric_totals,
)

CALIBRATION_BIN_COUNT = 15


def compute_expected_auc(labels, probabilities):
    class_aucs = [
        sklearn.metrics.roc_auc_score(labels == label, probabilities[:, label])
        for label in set(labels)
    ]
    return np.mean(class_aucs)


def compute_expected_calibration_error(labels, probabilities):
    confidences = probabilities.max(axis=1)
    is_correct = probabilities.argmax(axis=1) == labels
    error = 0.0
    for index in range(CALIBRATION_BIN_COUNT):
        lower_bound = index / CALIBRATION_BIN_COUNT
        upper_bound = (index + 1) / CALIBRATION_BIN_COUNT
        in_bin = (confidences > lower_bound) & (confidences <= upper_bound)
        if in_bin.any():
            error += in_bin.mean() * abs(is_correct[in_bin].mean() - confidences[in_bin].mean())
    return error


@torch.no_grad()
def predict_probabilities(model, images):
    inputs = torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1
    return model(inputs).double().softmax(dim=1).numpy()


@given(st.integers(0, 99), st.sampled_from([2, 3, 10]), st.sampled_from([0.02, 1.0, 6.0]))
def test_macro_auc_from_summed_histograms_matches_sklearn(seed, class_count, logit_scale):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=600)
    logits = logit_scale * (rng.normal(size=(600, class_count)) + np.eye(class_count)[labels])
    client_totals = [
        compute_metric_totals(logits[indices], labels[indices])
        for indices in np.split(np.arange(600), [1, 200])
    ]

    actual = compute_macro_auc(sum(totals["ranking"] for totals in client_totals))

    assert actual == pytest.approx(compute_expected_auc(labels, softmax(logits, axis=1)), abs=2e-3)


@pytest.mark.parametrize("variant", [[], ["federation.secure=true"], ["train.precision=bf16"]])
def test_final_metrics_match_sklearn_in_fp32(runner, variant):
    overrides = [
        *("data.train_size=1200", "data.test_size=200", "partition=dirichlet"),
        *("federation.clients=3", "train.lr=0.01", "train.epochs=2", "train.compile=false"),
    ]

    results = runner.run(*overrides, *variant)

    model = load_saved_model(runner.last_directory)
    shards = load_shards(compose_config(runner.build_overrides(*overrides)))
    images = np.concatenate([shard.test.read_images(slice(None)) for shard in shards])
    labels = np.concatenate([shard.test.labels for shard in shards])
    probabilities = predict_probabilities(model, images)
    predictions = probabilities.argmax(axis=1)
    client_accuracies = [client["plain_accuracy"] for client in results["clients"]]
    expected = {
        "accuracy": results["final"]["encrypted_accuracy"],
        "loss": sklearn.metrics.log_loss(labels, probabilities, labels=range(10)),
        "balanced_accuracy": sklearn.metrics.balanced_accuracy_score(labels, predictions),
        "macro_f1": sklearn.metrics.f1_score(labels, predictions, average="macro"),
        "calibration_error": compute_expected_calibration_error(labels, probabilities),
        "worst_client_accuracy": min(client_accuracies),
        "client_accuracy_std": np.std(client_accuracies),
    }
    actual = dict(results["final_metrics"])
    expected_auc = compute_expected_auc(labels, probabilities)
    assert actual.pop("macro_auc") == pytest.approx(expected_auc, abs=2e-3)
    assert actual == pytest.approx(expected, abs=1e-5)

    for label, class_metrics in compute_class_metrics(results["confusion"]["vit"]).items():
        is_target = labels == label
        is_predicted = predictions == label
        recall = sklearn.metrics.recall_score(is_target, is_predicted)
        specificity = sklearn.metrics.recall_score(is_target, is_predicted, pos_label=False)
        assert class_metrics["recall"] == pytest.approx(recall)
        assert class_metrics["specificity"] == pytest.approx(specificity)
