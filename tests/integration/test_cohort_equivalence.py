"""Cohorts of any size against the message path, on very uneven shards."""

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, TinyRunner, load_checkpoint_weights
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fl_crypt.runs.client_state import ClientStateStore
from strategies.aggregation import dp_fedavg

CLIENT_COUNT = 5
UNEVEN_OVERRIDES = [
    f"federation.clients={CLIENT_COUNT}",
    "partition=exponential",  # 1, 3, 8, 22 and 62 images
    "federation.rounds=1",
    "encryption=none",
]
STRATEGY_NAMES = sorted(path.stem for path in (REPOSITORY_ROOT / "conf/strategy").glob("*.yaml"))
TOLERANCE = 1e-5


def run_with_cohort_size(runner, cohort_size, overrides):
    """Return the results, and all weights and client states by name."""
    results = runner.run(*overrides, f"runtime.cohort_size={cohort_size}")
    assert results["faults"] == []
    assert "repeating it in halves" not in (runner.last_directory / "run.log").read_text()
    arrays = {}
    for stage, progress in results["manifest"]["stages"].items():
        weights = load_checkpoint_weights(runner.last_directory, stage)
        arrays |= {f"{stage}/parameters": weights.parameters, f"{stage}/buffers": weights.buffers}
        for client_id, checksum in progress["client_states"].items():
            store = ClientStateStore.from_run_directory(runner.last_directory, client_id)
            state = store.load(stage, checksum)
            for name, value in (state.values | state.personal).items():
                arrays[f"{stage}/client {client_id}/{name}"] = value
    return results, arrays


def assert_cohorts_match_messages(runner, overrides, cohort_sizes=(1, 3, CLIENT_COUNT)):
    expected_results, expected_arrays = run_with_cohort_size(runner, "null", overrides)

    for cohort_size in cohort_sizes:
        results, arrays = run_with_cohort_size(runner, cohort_size, overrides)

        assert arrays.keys() == expected_arrays.keys()
        for name, expected in expected_arrays.items():
            tolerance = 0 if cohort_size == 1 else TOLERANCE
            np.testing.assert_allclose(arrays[name], expected, 0, tolerance, err_msg=name)
        for entry, expected in zip(results["rounds"], expected_results["rounds"], strict=True):
            for name in ("clients", "bytes_to_clients", "bytes_from_clients", "test_examples"):
                assert entry[name] == expected[name]
            for name in ("train_loss", "loss"):
                assert entry[name] == pytest.approx(expected[name], abs=1e-4)


def read_log(runner):
    return (runner.last_directory / "run.log").read_text()


@pytest.mark.parametrize(
    "train_mode",
    ["full", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("lora", "head"))],
)
@pytest.mark.parametrize("strategy_name", STRATEGY_NAMES)
def test_cohorts_match_messages_for_strategy(runner, monkeypatch, strategy_name, train_mode):
    if (strategy_name, train_mode) == ("fedper", "head"):
        pytest.skip("FedPer rejects train.mode=head")
    monkeypatch.setattr(dp_fedavg.secure_random, "sample_normal", np.zeros)
    overrides = [f"strategy={strategy_name}", f"train.mode={train_mode}", "train.optimizer=sgd"]

    assert_cohorts_match_messages(runner, [*UNEVEN_OVERRIDES, *overrides])

    assert ("stacked cohorts of up to 5" in read_log(runner)) == (strategy_name != "pooled")
    assert ("Pooled overrides contribute" in read_log(runner)) == (strategy_name == "pooled")


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.mode=lora", "train.lora_exact=false", "train.optimizer=sgd"],
        ["train.mode=head", "train.optimizer=adamw", "train.loss=class_weighted"],
        ["train.schedule=cosine", "train.weight_decay=0.1", "train.head_lr=0.05", "train.epochs=2"],
        ["train.max_gradient_norm=0.5", "train.loss=logit_adjusted"],
        ["train.augment=true", "train.patch_drop=0.5"],
        ["strategy=scaffold", "federation.rounds=3", "federation.fraction=0.8", "train.lr=0.002"],
        ["strategy=ditto", "federation.rounds=2", "train.lr=0.002"],
        ["strategy=fedper", "federation.rounds=2", "train.lr=0.002"],
    ],
    ids=" ".join,
)
def test_stacked_cohort_matches_messages_with_options(runner, overrides):
    assert_cohorts_match_messages(runner, [*UNEVEN_OVERRIDES, *overrides], [CLIENT_COUNT])

    assert "stacked cohorts" in read_log(runner)


@settings(max_examples=8, phases=[Phase.generate])
@given(
    shard_sizes=st.lists(st.integers(1, 30), min_size=2, max_size=6),
    batch_size=st.integers(1, 12),
    epochs=st.integers(1, 3),
    cohort_size=st.integers(2, 6),
)
def test_stacked_cohort_matches_messages_for_any_shape(
    tmp_path_factory, shard_sizes, batch_size, epochs, cohort_size
):
    overrides = [
        *("federation.rounds=1", "encryption=none", "strategy=fednova", "train.lr=0.001"),
        *("train.schedule=cosine", "train.weight_decay=0.1"),
        f"federation.clients={len(shard_sizes)}",
        f"data.train_size={sum(shard_sizes)}",
        "partition._target_=plugins.FixedSizePartitioner",
        f"+partition.sizes={shard_sizes}",
        f"train.batch_size={batch_size}",
        f"train.epochs={epochs}",
    ]
    runner = TinyRunner(tmp_path_factory.mktemp("runs"))

    assert_cohorts_match_messages(runner, overrides, [cohort_size])
