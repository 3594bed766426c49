"""Model extraction: a surrogate CNN is trained only on a target model's predictions."""

import numpy as np
import torch
import torch.nn.functional as F

from fl_crypt.data.dataset import Split
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.models.preprocessing import Preprocessor
from fl_crypt.seda.heads import build_pooled_cnn
from fl_crypt.system import progress
from fl_crypt.training import batching, loops

_EPOCH_COUNT = 10
_BATCH_SIZE = 32
_LEARNING_RATE = 1e-3


def train_surrogate(
    queries: Split, target_probabilities: torch.Tensor, hardware: Hardware, seed: int
) -> Classifier:
    """Train a small CNN to imitate a target model, and return it in evaluation mode.

    Args:
        queries: The images that were sent to the target model. Their labels are not read.
        target_probabilities: The target model's outputs, of shape (query, class).
        hardware: The device and precision for training.
        seed: The seed of the initial weights and the batch order.
    """
    _, height, width, channel_count = queries.store.shape
    with hardware.use_seed(seed):
        network = build_pooled_cnn(
            input_shape=(channel_count, height, width),
            conv_channels=[16, 32, 64],
            hidden_sizes=[128],
            class_count=target_probabilities.shape[1],
        )
    preprocessor = Preprocessor(
        (height, width), mean=[0.5] * channel_count, std=[0.25] * channel_count
    )
    surrogate = Classifier(preprocessor, network, None).to(hardware.device)

    def compute_batch_loss(batch: np.ndarray) -> torch.Tensor:
        logits = surrogate(batching.load_pixels(queries, batch, hardware.device))
        return F.cross_entropy(logits, target_probabilities[batch].to(hardware.device))

    progress.get_reporter().start_task("Extracting", _EPOCH_COUNT * len(queries))
    loops.train(
        compute_batch_loss,
        torch.optim.Adam(surrogate.parameters(), _LEARNING_RATE, fused=True),
        len(queries),
        batch_size=_BATCH_SIZE,
        epochs=_EPOCH_COUNT,
        seed=seed,
        hardware=hardware,
    )
    return surrogate.eval()
