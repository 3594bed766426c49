"""The training loop, mostly as the default client mode calls it for one local round."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import timm.optim
import torch
import torch.nn.functional as F
from helpers import build_tiny_overrides
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.device import select_hardware
from fl_crypt.models.flat import flatten_parameters
from fl_crypt.modes import LocalRound, build_models, load_mode
from fl_crypt.protocol.messages import Task
from fl_crypt.training.batching import load_pixels
from fl_crypt.training.gradients import GradientTerms, attach_gradient_terms
from fl_crypt.training.loops import MergedLastBatchSteps, Steps


class ScalarReadCounter(TorchDispatchMode):
    """Counts reads of a tensor's value, each of which would synchronise with a GPU."""

    read_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            self.read_count += 1
        return operation(*args, **(kwargs or {}))


def build_local_round(*overrides, round_number=1, max_resident_bytes=0):
    """Return the client mode of a tiny run, and a local round of client 0 on the CPU."""
    config = compose_config(build_tiny_overrides(*overrides))
    shard = load_shards(config)[0]
    mode = load_mode(config)
    task = Task(classes=shard.classes, image_shape=shard.image_shape)
    hardware = select_hardware("cpu", config.train)
    local_round = LocalRound(
        stage="vit",
        number=round_number,
        client=0,
        data=shard.train,
        models=build_models(mode, config, task, initial=True).train(),
        hardware=replace(hardware, max_resident_bytes=max_resident_bytes),
        seed=0,
    )
    return mode, local_round


def test_train_with_adamw_cosine_and_proximal_term_matches_reference_loop():
    mode, local_round = build_local_round(
        *("train.optimizer=adamw", "train.lr=1e-3", "train.weight_decay=0.1"),
        *("train.schedule=cosine", "train.epochs=4", "train.batch_size=48"),
        round_number=2,
    )
    mu = 5.0
    initial_model = copy.deepcopy(local_round.model)
    reference_model = copy.deepcopy(local_round.model)

    terms = GradientTerms(
        proximal_strength=torch.tensor([[mu]]),
        proximal_center=flatten_parameters(local_round.model),
    )
    with attach_gradient_terms(local_round.model, terms):
        mode.train(local_round)

    images = load_pixels(local_round.data, slice(None), torch.device("cpu")) * 2 - 1
    labels = torch.from_numpy(local_round.data.labels)
    optimizer = torch.optim.AdamW(timm.optim.param_groups_weight_decay(reference_model, 0.1), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    parameter_pairs = list(
        zip(reference_model.parameters(), initial_model.parameters(), strict=True)
    )
    for step in range(8):
        if step >= 4:  # the first of the two rounds only advances the schedule
            distance = sum(
                (current - initial).square().sum() for current, initial in parameter_pairs
            )
            loss = F.cross_entropy(reference_model(images), labels) + mu / 2 * distance
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    expected = reference_model(images)
    assert (expected - initial_model(images)).abs().max() > 1e-2
    torch.testing.assert_close(local_round.model(images), expected, atol=1e-4, rtol=0)


def test_train_gives_same_weights_with_resident_and_streamed_images():
    states = []
    for max_resident_bytes in (0, 1 << 20):
        mode, local_round = build_local_round(
            "train.batch_size=7", max_resident_bytes=max_resident_bytes
        )
        mode.train(local_round)
        states.append(local_round.models.state_dict())

    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("train_mode", ["full", "lora", "head"])
def test_train_synchronizes_with_device_once(train_mode):
    mode, local_round = build_local_round(
        *(f"train.mode={train_mode}", "train.schedule=cosine"),
        *("train.epochs=2", "train.batch_size=7"),
        max_resident_bytes=1 << 20,
    )

    with ScalarReadCounter() as counter:
        mode.train(local_round)

    assert counter.read_count == 1


@given(example_count=st.integers(2, 40), batch_size=st.integers(2, 9))
def test_merged_last_batch_keeps_order_and_has_no_single_example(example_count, batch_size):
    expected = list(Steps().batches(example_count, batch_size, epochs=2, seed=0))

    actual = list(MergedLastBatchSteps().batches(example_count, batch_size, epochs=2, seed=0))

    np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))
    assert len(actual) == sum(len(batch) > 1 for batch in expected)
    assert {len(batch) for batch in actual} <= set(range(2, batch_size + 2))
