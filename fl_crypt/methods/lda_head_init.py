"""`train.head_start`: closed-form initialisation of the classifier head, before round 1.

The head is a linear discriminant (LDA) with a shrunk covariance, fitted to the pretrained features.
It depends only on sums over all images, so it is independent of their partition among the clients.
"""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from fl_crypt.config.schema import Config
from fl_crypt.methods.strategy import ClientRound, ServerRound, Strategy
from fl_crypt.models.factory import get_heads, keeps_pretrained_head
from fl_crypt.models.flat import Layout, load_flat_state
from fl_crypt.modes import VIT
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Channel, Field, Values
from fl_crypt.protocol.messages import Task

HEAD_INIT_ROUND = 0  # the round number in messages and in client states

_MAX_MARGIN = 3.0  # of the true class's logit over the others' mean, in addition to log(classes)
_MIN_SHRINKAGE = 0.3  # a head that relies on low-variance directions fails once the features change
_ABSENT_CLASS_BIAS = -10.0


class LdaHeadInit(Strategy):
    """Each client sends feature statistics from one forward pass, and the server fits the head."""

    def channel(self, layout: Layout) -> Channel:
        head_count = len(layout.head) // 2  # each head has a weight and a bias
        class_count, feature_count = layout.shapes[layout.head[0]]
        return Channel(
            {
                "counts": Field((class_count,)),
                "feature_totals": Field((head_count, class_count, feature_count)),
                "second_moments": Field((head_count, feature_count, feature_count)),
            }
        )

    def contribute(self, client_round: ClientRound) -> Values:
        layout = client_round.layout
        labels = client_round.turn.data.labels
        class_count = layout.shapes[layout.head[0]][0]
        features = _extract_features(client_round)
        head_count, _, feature_count = features.shape

        feature_sums = np.zeros((class_count, head_count, feature_count))
        np.add.at(feature_sums, labels, features.numpy().swapaxes(0, 1))
        return {
            "counts": np.bincount(labels, minlength=class_count).astype(float),
            "feature_totals": np.ascontiguousarray(feature_sums.swapaxes(0, 1)),
            "second_moments": (features.mT @ features).numpy(),  # NumPy would use every core
        }

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        weights = server_round.weights
        return Weights(_replace_heads(weights, server_round.layout, total), weights.buffers)


class LocalLdaHeadInit(LdaHeadInit):
    """Each client fits a personalised head to its own images, and sends no statistics."""

    def channel(self, layout: Layout) -> Channel:
        return Channel({})

    def contribute(self, client_round: ClientRound) -> Values:
        statistics = super().contribute(client_round)
        parameters = _replace_heads(client_round.start, client_round.layout, statistics)
        load_flat_state(client_round.turn.model, parameters, client_round.start.buffers)
        client_round.turn.keep_personal(client_round.layout.head)
        return {}

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        return server_round.weights


def is_head_init_enabled(config: Config, task: Task, vit: nn.Module) -> bool:
    """Return whether the run starts with round 0.

    That needs `train.head_start`, a pretrained `vit`, and a linear head that is new for `task`.
    """
    if not (config.train.head_start and config.model.pretrained and hasattr(vit, "get_classifier")):
        return False
    has_linear_heads = all(
        isinstance(head, nn.Linear) and head.bias is not None for head in get_heads(vit)
    )
    return has_linear_heads and not keeps_pretrained_head(config.model, task.classes)


def fit_lda_head(
    class_counts: np.ndarray, feature_sums: np.ndarray, second_moments: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear head by LDA with a shrunk covariance, and scale down its logits.

    Args:
        class_counts: The image count of each class, of shape (classes,).
        feature_sums: The sum of each class's feature vectors, of shape (classes, features).
        second_moments: The sum of x x^T over all feature vectors x, of shape (features, features).

    Returns:
        The weight, of shape (classes, features), and the bias, of shape (classes,). A class without
        images gets a zero weight and a large negative bias.
    """
    class_counts = class_counts.round()  # secure aggregation adds quantisation error
    is_present = class_counts > 0
    example_count = class_counts.sum()
    priors = class_counts[is_present] / example_count
    means = feature_sums[is_present] / class_counts[is_present, None]
    covariance = _estimate_covariance(second_moments, means, priors, example_count)

    global_mean = priors @ means
    centred_means = means - global_mean
    weight = np.linalg.solve(covariance, centred_means.T).T
    bias = -np.einsum("cw,cw->c", weight, global_mean + centred_means / 2)

    # LDA is overconfident, and fine-tuning would diverge from such large weights.
    scale = _get_logit_scale(means @ weight.T + bias, priors)
    full_weight = np.zeros(feature_sums.shape)
    full_weight[is_present] = scale * weight
    full_bias = np.full(len(class_counts), _ABSENT_CLASS_BIAS)
    full_bias[is_present] = scale * (bias + np.log(priors))
    return full_weight, full_bias


def _estimate_covariance(
    second_moments: np.ndarray, means: np.ndarray, priors: np.ndarray, example_count: float
) -> np.ndarray:
    """Return the within-class covariance, shrunk towards a multiple of the identity.

    The shrinkage is oracle-approximating (Chen et al. 2010), so it is stronger for fewer images.
    """
    feature_count = len(second_moments)
    covariance = second_moments / example_count - (means.T * priors) @ means
    mean_variance = np.trace(covariance) / feature_count
    mean_square = np.mean(covariance**2)
    denominator = (example_count + 1) * (mean_square - mean_variance**2 / feature_count)
    shrinkage = 1.0
    if denominator > 0:
        shrinkage = np.clip((mean_square + mean_variance**2) / denominator, _MIN_SHRINKAGE, 1)
    jitter = 1e-6 * np.trace(second_moments) / (example_count * feature_count)
    ridge = shrinkage * mean_variance + jitter + 1e-12
    return (1 - shrinkage) * covariance + ridge * np.eye(feature_count)


def _get_logit_scale(mean_logits: np.ndarray, priors: np.ndarray) -> float:
    """Return the factor, at most 1, that limits the mean margin. Row i is class i's mean logits."""
    class_count = len(mean_logits)
    summed_margins = class_count * mean_logits.diagonal() - mean_logits.sum(axis=1)
    margin = priors @ summed_margins / max(class_count - 1, 1)
    return min(1.0, (_MAX_MARGIN + math.log(class_count)) / max(margin, 1e-12))


def _replace_heads(weights: Weights, layout: Layout, statistics: Values) -> np.ndarray:
    """Return a copy of `weights.parameters` with every head fitted to `statistics`."""
    parameters = weights.parameters.copy()
    tensor_names = iter(layout.head)  # the weight and the bias of each head in turn
    head_statistics = zip(statistics["feature_totals"], statistics["second_moments"], strict=True)
    for feature_sums, second_moments in head_statistics:
        for tensor in fit_lda_head(statistics["counts"], feature_sums, second_moments):
            parameters[layout.places[next(tensor_names)]] = tensor.ravel()
    return parameters


def _extract_features(client_round: ClientRound) -> torch.Tensor:
    """Return each head's input for the training images, of shape (heads, images, features)."""
    local_round = client_round.turn
    heads = get_heads(local_round.model.eval())
    batches_by_head: dict[nn.Module, list[torch.Tensor]] = {head: [] for head in heads}

    def record_input(head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        batches_by_head[head].append(inputs[0])

    with ExitStack() as hooks, torch.no_grad(), local_round.hardware.autocast():
        for head in batches_by_head:
            hooks.enter_context(head.register_forward_pre_hook(record_input))
        client_round.mode.predict(VIT, local_round.models, local_round.data, local_round.hardware)
    # On a cache miss, a mode that caches features runs the head twice. Use the last pass.
    example_count = len(local_round.data)
    features = [torch.cat(batches)[-example_count:] for batches in batches_by_head.values()]
    return torch.stack(features).cpu().double()
