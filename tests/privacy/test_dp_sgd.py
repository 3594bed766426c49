"""DP-SGD's steps as the real client mode executes them: clipping, noise and sensitivity."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_tiny_overrides
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models import flat
from fl_crypt.models.device import select_hardware
from fl_crypt.modes import LocalRound, build_models, load_mode
from fl_crypt.privacy import dp_sgd
from fl_crypt.protocol.messages import AccountantState, get_task

SHARD_SIZE = 40
UNIT_SGD = ["train.optimizer=sgd", "train.lr=1.0", "train.momentum=0", "data.train_size=80"]


def build_model_options(**options):
    extra_options = "".join(f",{name}:{value}" for name, value in options.items())
    return f"+model.options={{depth:2,embed_dim:24,patch_size:4{extra_options}}}"


RANDOMIZATIONS = {
    "augment": ["train.augment=true"],
    "patch_drop": ["recipe=fast"],
    "dropout": [build_model_options(drop_rate=0.3, attn_drop_rate=0.3, proj_drop_rate=0.3)],
    "drop_path": [
        build_model_options(drop_path_rate=0.5, patch_drop_rate=0.3),
        "train.augment=true",
    ],
}


class ClippedSumSteps(dp_sgd.DPSteps):
    """Stores the clipped sum of `requested_batch` in `clipped_sum`, and changes no weight."""

    def batches(self, examples, batch_size, epochs, seed):
        yield self.requested_batch

    def backward(self, batch_loss, batch, hardware):
        sums = self.sum_clipped_gradients(batch_loss, batch, hardware)
        self.clipped_sum = torch.cat([total.flatten() for total in sums])
        return torch.zeros(())


class PrivateClient:
    """Client 0 of a tiny run, with weights that are perturbed so that no gradient is zero."""

    def __init__(self, *overrides):
        self.config = compose_config(build_tiny_overrides(*overrides))
        self.shard = load_shards(self.config)[0]
        self.mode = load_mode(self.config)
        self.models = build_models(self.mode, self.config, get_task(self.shard), initial=True)
        self.models.train()
        torch.manual_seed(0)
        for parameter in self.models.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)

    def compute_per_sample_gradients(self):
        """Return an (image, parameter) matrix, by one backward pass for each image."""
        model = copy.deepcopy(self.models["vit"])
        split = self.shard.train
        images = torch.from_numpy(split.read_images(slice(None))).permute(0, 3, 1, 2) / 127.5 - 1
        rows = []
        for image, label in zip(images, torch.from_numpy(split.labels), strict=True):
            loss = F.cross_entropy(model(image[None]), label[None])
            gradients = torch.autograd.grad(loss, model.parameters())
            rows.append(torch.cat([gradient.flatten() for gradient in gradients]))
        return torch.stack(rows).numpy()

    def run_full_batch_step(self, noise_multiplier, max_grad_norm):
        """Execute one step on the whole shard, and return the old weights minus the new ones."""
        initial_weights, _ = flat.flatten_state(self.models)
        self._train(self._create_steps(dp_sgd.DPSteps, noise_multiplier, max_grad_norm))
        final_weights, _ = flat.flatten_state(self.models)
        return initial_weights - final_weights

    def compute_clipped_sum(self, indices, max_grad_norm):
        steps = self._create_steps(ClippedSumSteps, 1, max_grad_norm)
        steps.requested_batch = np.array(indices)
        self._train(steps)
        return steps.clipped_sum

    def _create_steps(self, steps_class, noise_multiplier, max_grad_norm):
        state = AccountantState(
            noise_multiplier=noise_multiplier, sample_rate=1, steps_per_turn=1, turns=1
        )
        return steps_class(self.models["vit"], state, max_grad_norm, self.config.train)

    def _train(self, steps):
        hardware = select_hardware("cpu", self.config.train)
        self.mode.train(
            LocalRound("vit", 1, 0, self.shard.train, self.models, hardware, 0, private_steps=steps)
        )


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.mode=head"],
        ["train.mode=lora"],
        ["train.mode=lora", "train.lora_exact=false"],
        ["train.mode=full"],
    ],
    ids=" ".join,
)
def test_step_is_the_mean_of_the_clipped_per_sample_gradients(overrides):
    client = PrivateClient(*UNIT_SGD, *overrides)
    gradients = client.compute_per_sample_gradients()
    norms = np.linalg.norm(gradients, axis=1)
    max_grad_norm = float(np.median(norms))

    actual = client.run_full_batch_step(noise_multiplier=1e-9, max_grad_norm=max_grad_norm)

    expected = np.minimum(1, max_grad_norm / norms) @ gradients / SHARD_SIZE
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(actual).max())


def test_noise_has_the_calibrated_scale_and_is_not_determined_by_the_seed():
    first_step, second_step = (
        PrivateClient(*UNIT_SGD, "train.mode=full").run_full_batch_step(1000.0, max_grad_norm=0.01)
        for _ in range(2)
    )

    assert first_step.std() == pytest.approx(1000 * 0.01 / SHARD_SIZE, rel=0.03)
    assert abs(np.corrcoef(first_step, second_step)[0, 1]) < 0.05


def test_batches_are_poisson_samples_that_are_not_determined_by_the_seed():
    state = AccountantState(noise_multiplier=1, sample_rate=0.1, steps_per_turn=2000, turns=1)
    train_config = compose_config(build_tiny_overrides()).train
    steps = dp_sgd.DPSteps(torch.nn.Linear(1, 1), state, 1, train_config)

    first_sizes, second_sizes = (
        [len(batch) for batch in steps.batches(100, 10, 200, seed=0)] for _ in range(2)
    )

    assert (np.mean(first_sizes), np.var(first_sizes)) == pytest.approx((10, 9), rel=0.2)
    assert first_sizes != second_sizes


@pytest.mark.parametrize("randomization", ["none", *RANDOMIZATIONS])
@pytest.mark.parametrize("train_mode", ["head", "lora", "full"])
def test_added_image_changes_the_clipped_sum_by_the_clipping_norm(train_mode, randomization):
    max_grad_norm = 0.01  # below the norm of every gradient
    overrides = RANDOMIZATIONS.get(randomization, [])
    client = PrivateClient("privacy=dp_sgd", f"train.mode={train_mode}", *overrides)

    def compute_coupled_sum(indices):
        """Give each image the same secret seed in both batches."""
        with mock.patch.object(dp_sgd.secrets, "randbits", side_effect=indices):
            return client.compute_clipped_sum(indices, max_grad_norm)

    @settings(max_examples=2)
    @given(indices=st.permutations(range(10)), added_index=st.integers(0, 8))
    def check_sensitivity(indices, added_index):
        other_indices = indices[:added_index] + indices[added_index + 1 :]
        difference = compute_coupled_sum(indices) - compute_coupled_sum(other_indices)
        assert difference.norm().item() == pytest.approx(max_grad_norm, rel=1e-3)

    check_sensitivity()


@pytest.mark.parametrize("randomization", RANDOMIZATIONS)
def test_augmentation_is_not_determined_by_the_seed(randomization):
    client = PrivateClient("privacy=dp_sgd", "train.mode=full", *RANDOMIZATIONS[randomization])

    first_sum = client.compute_clipped_sum(range(10), max_grad_norm=1.0)
    second_sum = client.compute_clipped_sum(range(10), max_grad_norm=1.0)

    assert not torch.allclose(first_sum, second_sum, atol=1e-3)
