"""A reference federation in timm and torch alone, to check a strategy against its paper."""

import copy

import torch
import torch.nn.functional as F
from helpers import load_saved_model
from torch.nn.utils import parameters_to_vector

from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config

LEARNING_RATE = 0.05
STEP_COUNT = 3


class ReferenceFederation:
    """Full-batch SGD on each client's shard, so the order of the examples does not matter.

    Weights and gradients are flat vectors in the order of `model.parameters()`.

    Attributes:
        overrides: The overrides of the equivalent fl-crypt run.
        initial_weights: The weights from which that run starts.
        head_slice: The part of a weight vector that belongs to the head.
    """

    def __init__(self, runner, *overrides):
        runner.run("encryption=none", "federation.rounds=1")
        self.model = load_saved_model(runner.last_directory)
        self.initial_weights = parameters_to_vector(self.model.parameters()).detach()
        self.overrides = [
            f"model.name=local-dir:{runner.last_directory}/private/model",
            "model.pretrained=true",
            "train.batch_size=96",
            f"train.epochs={STEP_COUNT}",
            f"train.lr={LEARNING_RATE}",
            "train.momentum=0",
            "federation.clients=4",
            "federation.rounds=3",
            *overrides,
        ]
        self.shards = load_shards(compose_config(runner.build_overrides(*self.overrides)))
        head_size = sum(parameter.numel() for parameter in self.model.head.parameters())
        self.head_slice = slice(-head_size, None)

    def build_model(self, weights):
        model = copy.deepcopy(self.model)
        torch.nn.utils.vector_to_parameters(weights.clone(), model.parameters())
        return model

    def compute_logits(self, model, split):
        pixels = torch.from_numpy(split.read_images(slice(None))).permute(0, 3, 1, 2)
        return model(pixels / 127.5 - 1)

    def compute_gradient(self, weights, client_id, loss=F.cross_entropy):
        model = self.build_model(weights)
        split = self.shards[client_id].train
        loss_value = loss(self.compute_logits(model, split), torch.from_numpy(split.labels))
        gradients = torch.autograd.grad(loss_value, model.parameters())
        return torch.cat([gradient.flatten() for gradient in gradients])

    def run_sgd(self, weights, client_id, extra_gradient=lambda weights: 0, **options):
        """Return the weights after a local round, adding `extra_gradient(weights)` at each step."""
        for _ in range(STEP_COUNT):
            gradient = self.compute_gradient(weights, client_id, **options)
            weights = weights - LEARNING_RATE * (gradient + extra_gradient(weights))
        return weights

    def compute_weighted_mean(self, vector_by_client):
        """Return the mean of the clients' vectors, weighted by their numbers of examples."""
        counts = [len(self.shards[client_id].train) for client_id in vector_by_client]
        pairs = zip(counts, vector_by_client.values(), strict=True)
        return sum(count * vector for count, vector in pairs) / sum(counts)

    def assert_saved(self, run_directory, expected):
        """Assert that the run saved the `expected` weights, and that training changed them."""
        actual = parameters_to_vector(load_saved_model(run_directory).parameters())
        assert (expected - self.initial_weights).abs().max() > 1e-3
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
