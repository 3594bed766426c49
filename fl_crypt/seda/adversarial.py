"""The FGSM and PGD attacks of adversarial training."""

from collections.abc import Callable

import torch
import torch.nn.functional as F


@torch.enable_grad()
def generate_adversarial_examples(
    model: Callable[[torch.Tensor], torch.Tensor],
    pixels: torch.Tensor,
    labels: torch.Tensor,
    epsilon: float,
    step_count: int,
    start_noise: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return adversarial examples for training. Reported accuracies use `attacks.adversarial`.

    foolbox is not used here, because it would accumulate gradients in `model`'s parameters.

    Args:
        model: Maps pixels to logits.
        pixels: The clean images, in [0, 1].
        labels: Their true classes.
        epsilon: The L-infinity bound of the perturbation.
        step_count: 1 for FGSM, or the number of PGD steps from a random start.
        start_noise: Uniform values in [0, 1) that define that start. None draws them.
    """
    lower_bound = (pixels - epsilon).clamp(min=0)
    upper_bound = (pixels + epsilon).clamp(max=1)
    step_size = epsilon * min(1, 2 / step_count)
    adversarial = pixels
    if step_count != 1:
        noise = torch.rand_like(pixels) if start_noise is None else start_noise
        adversarial = lower_bound + (upper_bound - lower_bound) * noise
    for _ in range(step_count):
        adversarial = adversarial.detach().requires_grad_()
        loss = F.cross_entropy(model(adversarial), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, adversarial)
        adversarial = adversarial.detach() + step_size * gradient.sign()
        adversarial = adversarial.clamp(lower_bound, upper_bound)
    return adversarial
