"""A membership inference attack, which predicts from an image's loss whether it was trained on.

It is the loss-threshold attack of Yeom et al. (2018), evaluated at a low false positive rate as
Carlini et al. (2022) advise. Stronger attacks exist, so it can show leakage but not prove privacy.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import binom
from sklearn.metrics import roc_auc_score

from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.metrics.confidence_intervals import (
    CONFIDENCE,
    GroupSums,
    compute_conservative_bounds,
    compute_effective_sample_size,
)
from fl_crypt.metrics.estimation import compute_auc_residuals
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.system.errors import InputError
from fl_crypt.training import loops

FALSE_POSITIVE_RATE = 0.01
_TAIL_QUANTILE = 0.9  # the top 1% has too few images to estimate the clustering of groups


def sample_matched_pairs(
    shards: Sequence[Dataset], max_pair_count: int, rng: np.random.Generator
) -> tuple[Split, Split]:
    """Sample members and non-members in pairs of the same client and class.

    Without matching, an easy class or site that is rarer in the test split would resemble leakage.

    Args:
        shards: The shards of the clients that trained.
        max_pair_count: The maximum number of pairs.
        rng: The source of the random pairing and selection.

    Returns:
        The members, from the training splits, and the non-members, from the test splits.

    Raises:
        InputError: If no client has both a training and a test image of one class.
    """
    pairs: list[tuple[int, int, int]] = []
    for shard in shards:
        for label in np.unique(shard.test.labels):
            train_rows = rng.permutation(shard.train.rows[shard.train.labels == label])
            test_rows = rng.permutation(shard.test.rows[shard.test.labels == label])
            row_pairs = zip(train_rows, test_rows, strict=False)
            pairs += [(train_row, test_row, label) for train_row, test_row in row_pairs]
    if not pairs:
        raise InputError(
            "membership inference needs test or validation images of a class that their client"
            " trained on; raise data.test_size in a new run"
        )
    member_rows, non_member_rows, labels = rng.permutation(pairs)[:max_pair_count].T.copy()
    return (
        _select_rows([shard.train for shard in shards], member_rows, labels),
        _select_rows([shard.test for shard in shards], non_member_rows, labels),
    )


def compute_log_odds(model: Classifier, split: Split, hardware: Hardware) -> np.ndarray:
    """Return the log-odds that `model` gives the true label of each image in `split`.

    They rank images like the negative loss, but do not tie where the loss underflows to zero.
    """
    logits = loops.predict_logits(model, split, hardware).double()
    labels = torch.from_numpy(split.labels)[:, None]
    other_classes_logit = logits.scatter(1, labels, -math.inf).logsumexp(dim=1)
    return (logits.gather(1, labels)[:, 0] - other_classes_logit).numpy()


def compute_roc_metrics(
    member_scores: np.ndarray, non_member_scores: np.ndarray, *, groups: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the attack's AUC and its TPR at `FALSE_POSITIVE_RATE`, with 95% intervals.

    Args:
        member_scores: The scores of training images. A higher score predicts membership.
        non_member_scores: The scores of other images.
        groups: The group (patient) of each member, then of each non-member. None means that all
            images are independent.

    Returns:
        A row of `membership` in results.json, without its `model`.
    """
    member_count = len(member_scores)
    non_member_count = len(non_member_scores)
    if groups is None:
        groups = np.arange(member_count + non_member_count)
    member_groups, non_member_groups = np.split(groups, [member_count])

    targets = [1] * member_count + [0] * non_member_count
    auc = float(roc_auc_score(targets, [*member_scores, *non_member_scores]))
    auc_sample_size = _compute_auc_sample_size(auc, member_scores, non_member_scores, groups)
    auc_low, auc_high = compute_conservative_bounds(auc, auc_sample_size)

    thresholds = np.concatenate([[np.inf], np.sort(non_member_scores)[::-1], [-np.inf]])

    def count_true_positives(rank: float) -> GroupSums:
        """Count the members that score above the non-member of this 1-based `rank`."""
        threshold = thresholds[min(int(rank), non_member_count + 1)]
        return GroupSums.from_outcomes(member_scores > threshold, member_groups)

    # The threshold is an estimate too: bound the number of non-members above the true threshold.
    is_in_tail = non_member_scores > np.quantile(non_member_scores, _TAIL_QUANTILE)
    sample_size = round(
        GroupSums.from_outcomes(is_in_tail, non_member_groups).compute_sample_size()
    )
    min_count, max_count = binom.interval(CONFIDENCE, sample_size, FALSE_POSITIVE_RATE)
    design_effect = non_member_count / sample_size
    true_positives = count_true_positives(FALSE_POSITIVE_RATE * non_member_count + 1)
    return {
        "members": member_count,
        "non_members": non_member_count,
        "auc": auc,
        "auc_low": auc_low,
        "auc_high": auc_high,
        "fpr": FALSE_POSITIVE_RATE,
        "tpr": true_positives.successes / member_count,
        "tpr_low": count_true_positives(min_count * design_effect).compute_interval()[0],
        "tpr_high": count_true_positives((max_count + 1) * design_effect).compute_interval()[1],
    }


def _select_rows(splits: Sequence[Split], rows: np.ndarray, labels: np.ndarray) -> Split:
    """Return `rows` of the store that all `splits` share, with their groups."""
    group_by_row: dict[int, int] = {}
    for split in splits:
        if split.groups is not None:
            group_by_row.update(zip(split.rows, split.groups, strict=True))
    groups = np.array([group_by_row[row] for row in rows]) if group_by_row else None
    return Split(splits[0].store, rows, labels, groups)


def _compute_auc_sample_size(
    auc: float, member_scores: np.ndarray, non_member_scores: np.ndarray, groups: np.ndarray
) -> float:
    """Return the size of an independent sample whose proportion has the variance of `auc`.

    The variance is DeLong's, with the residuals of each group summed before they are squared.
    """
    residuals = np.concatenate(compute_auc_residuals(auc, member_scores, non_member_scores))
    group_residuals = np.bincount(np.unique(groups, return_inverse=True)[1], residuals)
    variance = float(group_residuals @ group_residuals)
    group_count = min(
        GroupSums.from_outcomes(np.zeros(len(class_groups)), class_groups).effective_group_count
        for class_groups in np.split(groups, [len(member_scores)])
    )
    # For independent images, an AUC varies at most as much as a proportion of the smaller class.
    image_count = min(len(member_scores), len(non_member_scores))
    return compute_effective_sample_size(auc, variance, group_count, image_count)
