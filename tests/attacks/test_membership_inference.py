import numpy as np
import pytest
import torch
import torch.nn.functional as F
from correlated_scores import sample_correlated_scores
from helpers import build_tiny_overrides
from scipy.stats import mannwhitneyu, norm
from sklearn.metrics import roc_curve

from fl_crypt.attacks.membership_inference import (
    compute_log_odds,
    compute_roc_metrics,
    sample_matched_pairs,
)
from fl_crypt.data.dataset import Split
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config


def sample_independent_scores(rng, count, shift):
    """Return normal scores of members and of non-members, whose means differ by `shift`."""
    return rng.normal([[shift], [0]], 1, (2, count))


def compute_metrics_of_correlated_patients(rng, shift):
    member_scores, member_groups = sample_correlated_scores(rng, patient_count=50)
    non_member_scores, non_member_groups = sample_correlated_scores(rng, patient_count=50)
    groups = np.concatenate([member_groups, non_member_groups + 50])
    return compute_roc_metrics(member_scores + shift, non_member_scores, groups=groups)


def is_in_interval(metrics, name, value):
    return metrics[f"{name}_low"] <= value <= metrics[f"{name}_high"]


def get_label_by_row(splits):
    return {
        row: label for split in splits for row, label in zip(split.rows, split.labels, strict=True)
    }


@pytest.mark.parametrize("count", [1, 30, 100, 700])
@pytest.mark.parametrize("decimals", [0, 6])
def test_compute_roc_metrics_matches_scipy_and_scikit_learn(count, decimals):
    scores = sample_independent_scores(np.random.default_rng(count), count, shift=1).round(decimals)

    metrics = compute_roc_metrics(*scores)

    assert metrics["auc"] == pytest.approx(mannwhitneyu(*scores).statistic / count**2)
    targets = [1] * count + [0] * count
    fpr, tpr, _ = roc_curve(targets, scores.ravel(), drop_intermediate=False)
    assert metrics["tpr"] == pytest.approx(tpr[fpr <= 0.01].max())
    assert is_in_interval(metrics, "auc", metrics["auc"])
    assert is_in_interval(metrics, "tpr", metrics["tpr"])


@pytest.mark.parametrize(("count", "shift"), [(3, 0), (20, 2), (600, 0), (600, 1.5)])
def test_compute_roc_metrics_intervals_cover_the_true_values(count, shift):
    rng = np.random.default_rng(0)
    true_values = {"auc": norm.cdf(shift / 2**0.5), "tpr": norm.sf(norm.isf(0.01) - shift)}

    trials = [
        compute_roc_metrics(*sample_independent_scores(rng, count, shift)) for _ in range(100)
    ]

    for name, value in true_values.items():
        assert sum(is_in_interval(metrics, name, value) for metrics in trials) >= 95
    if count == 600:
        assert all(metrics["auc_high"] - metrics["auc_low"] < 0.09 for metrics in trials)
        assert all((metrics["tpr_low"] > 0.01) == (shift > 0) for metrics in trials)


@pytest.mark.parametrize("trial_count", [80, pytest.param(1000, marks=pytest.mark.slow)])
def test_compute_roc_metrics_intervals_cover_chance_for_correlated_patients(trial_count):
    rng = np.random.default_rng(0)

    trials = [compute_metrics_of_correlated_patients(rng, shift=0) for _ in range(trial_count)]

    assert 0.01 < np.mean([not is_in_interval(metrics, "auc", 0.5) for metrics in trials]) < 0.08
    assert np.mean([not is_in_interval(metrics, "tpr", 0.01) for metrics in trials]) < 0.05


def test_compute_roc_metrics_detects_leakage_for_correlated_patients():
    metrics = compute_metrics_of_correlated_patients(np.random.default_rng(0), shift=1)
    assert 0.6 < metrics["auc_low"] < norm.cdf(0.5**0.5) < metrics["auc_high"] < 0.9


def test_compute_log_odds_ranks_like_the_loss_even_where_it_underflows(cpu_hardware):
    logits = torch.tensor([[0.0, 1, 2], [3, 1, 0], [40, 0, 0], [50, 0, 0]])
    split = Split(np.zeros((4, 1, 1, 3), np.uint8), np.arange(4), np.zeros(4, np.int64))

    log_odds = compute_log_odds(lambda _: logits, split, cpu_hardware)

    losses = F.cross_entropy(logits, torch.from_numpy(split.labels), reduction="none")
    assert np.logaddexp(0, -log_odds) == pytest.approx(losses.numpy(), abs=1e-6)
    assert losses[2] == losses[3]
    assert log_odds[2] < log_odds[3]


def test_sample_matched_pairs_draws_assigned_images_of_matching_classes():
    overrides = build_tiny_overrides("partition=pathological", "data.test_size=200")
    shards = load_shards(compose_config(overrides))
    train_labels = get_label_by_row(shard.train for shard in shards)
    test_labels = get_label_by_row(shard.test for shard in shards)
    assert len(train_labels) < 96  # some classes are assigned to no client

    members, non_members = sample_matched_pairs(shards, 20, np.random.default_rng(0))

    assert len(set(members.rows)) == len(set(non_members.rows)) == 20
    member_labels = [train_labels[row] for row in members.rows]
    assert member_labels == [test_labels[row] for row in non_members.rows]
