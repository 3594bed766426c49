"""The ensemble of a ViT and its heads, and SEViT's detector of adversarial examples."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fl_crypt.models.classifier import Classifier, build_timm_classifier
from fl_crypt.models.device import Hardware
from fl_crypt.models.optimized_vit import OptimizedViT
from fl_crypt.seda.config import EnsembleConfig
from fl_crypt.seda.heads import EnsembleHeads

_TIE_BREAK_WEIGHT = 1e-3  # of the mean probability, which decides a tied vote


class Ensemble(nn.Module):
    """A classifier whose members, the heads and then the ViT, vote on each image."""

    def __init__(self, vit: OptimizedViT, heads: EnsembleHeads, settings: EnsembleConfig) -> None:
        super().__init__()
        self.vit = vit
        self.heads = heads
        self.settings = settings
        # With a fixed seed, every new instance repeats the same random votes.
        self._generator = torch.Generator().manual_seed(0)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.aggregate_votes(self.compute_member_logits(images))

    def compute_member_logits(self, images: torch.Tensor) -> torch.Tensor:
        """Return float32 logits of shape (member, batch, class), from one pass through the ViT."""
        tokens, vit_logits = self.vit.forward_with_patch_tokens(images, self.settings.m)
        return torch.cat([self.heads(tokens), vit_logits[None]]).float()

    def aggregate_votes(self, member_logits: torch.Tensor) -> torch.Tensor:
        """Return the log of each class's fraction of the vote, of shape (batch, class)."""
        weights = self._sample_member_weights(member_logits.shape[:2])
        weights = weights.to(member_logits.device)[..., None]
        scores = (weights * member_logits.softmax(dim=-1)).sum(0) / weights.sum(0)
        if self.settings.vote == "weighted":
            accuracy = self.heads.accuracy  # all zero without validation images: every vote ties
            weights = weights * (accuracy / accuracy.max().clamp(min=1e-12))[:, None, None]
        if self.settings.vote != "average":
            votes = F.one_hot(member_logits.argmax(dim=-1), member_logits.shape[-1])
            scores = (weights * votes).sum(0) + _TIE_BREAK_WEIGHT * scores
        return (scores / scores.sum(dim=-1, keepdim=True)).clamp(min=1e-12).log()

    def _sample_member_weights(self, shape: torch.Size) -> torch.Tensor:
        """Return (member, batch) weights. A random vote zeroes all heads but `subset` of them."""
        weights = torch.ones(shape)
        if self.settings.vote == "random":
            ranks = torch.rand(weights[:-1].shape, generator=self._generator).argsort(dim=0)
            weights[:-1] = ranks < self.settings.subset
        weights[-1] = self.settings.vit_weight
        return weights


def build_ensemble_classifier(
    vit: Any, heads: Any, config: EnsembleConfig, hardware: Hardware
) -> Classifier:
    """Return the ensemble of `vit` and `heads` on `hardware`, with the ViT's preprocessing."""
    vit_classifier = build_timm_classifier(vit, hardware)
    network = Ensemble(OptimizedViT(vit, hardware), heads, config).to(hardware.device)
    return Classifier(vit_classifier.preprocess, network, vit_classifier.patch_size)


def compute_log_mean_probability(member_logits: torch.Tensor) -> torch.Tensor:
    """Return the log of the mean probability over dimension 0: a differentiable soft vote."""
    return member_logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(member_logits))


def compute_disagreement(member_logits: torch.Tensor) -> torch.Tensor:
    """Return SEViT's detection score for each image, which is higher on adversarial examples.

    The score is the Frobenius norm of the matrix of KL divergences between all pairs of members.
    """
    log_probabilities = member_logits.log_softmax(dim=-1)
    log_ratios = log_probabilities[:, None] - log_probabilities[None]
    divergences = (log_probabilities.exp()[:, None] * log_ratios).sum(dim=-1)
    disagreement: torch.Tensor = torch.linalg.matrix_norm(divergences, dim=(0, 1))
    return disagreement


def compute_detector_roc(
    clean_scores: torch.Tensor, adversarial_scores: torch.Tensor
) -> dict[str, Any]:
    """Return the detector's ROC curve, with adversarial examples as the positive class.

    Args:
        clean_scores: `compute_disagreement` of clean images.
        adversarial_scores: `compute_disagreement` of adversarial examples.

    Returns:
        `auc`, and the lists `false_positive_rate`, `true_positive_rate` and `thresholds`.
    """
    from sklearn.metrics import auc, roc_curve

    targets = [0] * len(clean_scores) + [1] * len(adversarial_scores)
    scores = torch.cat([clean_scores, adversarial_scores]).cpu()
    false_positive_rates, true_positive_rates, thresholds = roc_curve(targets, scores)
    return {
        "auc": float(auc(false_positive_rates, true_positive_rates)),
        # The first point has an infinite threshold, which JSON cannot represent.
        "false_positive_rate": false_positive_rates[1:].tolist(),
        "true_positive_rate": true_positive_rates[1:].tolist(),
        "thresholds": thresholds[1:].tolist(),
    }
