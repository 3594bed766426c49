import numpy as np
import pytest
from helpers import write_parquet
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.system.errors import InputError

DIGITS_TRAIN_SIZE = 1437
DIGITS_TEST_SIZE = 360
EXTREME_PARTITIONS = [
    *(["partition=dirichlet", f"partition.alpha={alpha}"] for alpha in (0.0, 1e-300, 1e-3, 1e300)),
    *(
        ["partition=pathological", f"partition.num_classes_per_partition={class_count}"]
        for class_count in (0, 1, 11)
    ),
    *(
        ["partition=shard", f"partition.num_shards_per_partition={shard_count}"]
        for shard_count in (0, 1, 10**6)
    ),
    *([f"partition={name}"] for name in ("linear", "square", "exponential")),
]


def load_shard_rows(*overrides):
    """Return each client's training rows, and each client's test rows."""
    shards = load_shards(compose_config(overrides))
    train_rows = [shard.train.rows.tolist() for shard in shards]
    test_rows = [shard.test.rows.tolist() for shard in shards]
    return train_rows, test_rows


def compute_class_fractions(split, class_count):
    return np.bincount(split.labels, minlength=class_count) / len(split)


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "linear", "square", "exponential"])
def test_load_shards_is_disjoint_complete_and_seeded(partition):
    train_rows, test_rows = load_shard_rows(f"partition={partition}", "seed=0")

    assert sorted(np.concatenate(train_rows)) == list(range(DIGITS_TRAIN_SIZE))
    assert sorted(np.concatenate(test_rows)) == list(range(DIGITS_TEST_SIZE))
    assert load_shard_rows(f"partition={partition}", "seed=0") == (train_rows, test_rows)
    assert load_shard_rows(f"partition={partition}", "seed=1") != (train_rows, test_rows)


@pytest.mark.parametrize(("partition", "max_class_count"), [("pathological", 2), ("shard", 4)])
def test_load_shards_limits_classes_under_label_skew(partition, max_class_count):
    shards = load_shards(compose_config([f"partition={partition}", "federation.clients=10"]))

    assert max(len(set(shard.train.labels)) for shard in shards) <= max_class_count
    assert sum(len(shard.train) for shard in shards) > 0.98 * DIGITS_TRAIN_SIZE


@given(st.sampled_from(EXTREME_PARTITIONS), st.sampled_from([1, 2, 7, 60, 800]))
def test_load_shards_is_valid_or_rejects_extreme_partition(overrides, client_count):
    try:
        train_rows, _ = load_shard_rows(*overrides, f"federation.clients={client_count}")
    except InputError as error:
        assert str(error).startswith("partition")
        return

    all_rows = np.concatenate(train_rows)
    assert len(train_rows) == client_count
    assert len(all_rows) == len(set(all_rows))
    assert all(train_rows)


def test_load_shards_gives_test_images_the_training_label_distribution():
    for shard in load_shards(compose_config(["partition=dirichlet", "partition.alpha=0.1"])):
        train_fractions = compute_class_fractions(shard.train, 10)
        test_fractions = compute_class_fractions(shard.test, 10)

        assert train_fractions.max() > 0.15
        assert np.abs(train_fractions - test_fractions).max() < 0.04


def test_load_shards_shuffles_input_sorted_by_class(tmp_path):
    write_parquet(tmp_path, np.repeat([0, 1, 2], 300), np.repeat([0, 1, 2], 60))
    sizes = ["data.train_size=450", "data.test_size=150", "federation.clients=3"]

    for shard in load_shards(compose_config(["data=cifar10", f"data.path={tmp_path}", *sizes])):
        assert compute_class_fractions(shard.train, 3).min() > 0.2
        assert compute_class_fractions(shard.test, 3).min() > 0.15
