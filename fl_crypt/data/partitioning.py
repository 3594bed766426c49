"""Assigning a dataset's images to clients, in the proportions of a flwr-datasets partitioner."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.data.groups import assign_units, get_unit_members, group_indices
from fl_crypt.data.keyed_hash import derive_uniforms
from fl_crypt.system.errors import InputError, describe_error
from fl_crypt.system.seeding import create_generator

Partition = list[np.ndarray]  # each client's indices into a split
PartitionLabels = Callable[[np.ndarray], Partition]

_MIN_SYNTHETIC_LABELS_PER_CLASS = 1000


def apply_partitioner(partitioner: Any, labels: np.ndarray, client_count: int) -> Partition:
    """Return each client's indices into `labels`.

    Args:
        partitioner: An unused partitioner with the interface of flwr-datasets.
        labels: The class index of each example.
        client_count: The partitioner's number of partitions.

    Raises:
        InputError: The partitioner fails, or leaves a client without examples.
    """
    import datasets

    partitioner.dataset = datasets.Dataset.from_dict({"row": range(len(labels)), "label": labels})
    try:
        with warnings.catch_warnings(action="ignore"):  # partitioners warn at each retry
            parts = [partitioner.load_partition(client_id) for client_id in range(client_count)]
    except (ValueError, ArithmeticError) as error:
        raise InputError(
            f"partition: cannot partition the data for federation.clients={client_count}:"
            f" {describe_error(error)}"
        ) from error
    _validate_client_sizes([len(part) for part in parts])
    return [part.with_format("numpy")[:]["row"] for part in parts]


def assign_by_index(
    dataset: Dataset, config: Config, partition_labels: PartitionLabels
) -> dict[str, Partition]:
    """Partition the training images by their order and labels, and the other splits to match.

    A group is assigned as a single image would be, so that a patient stays at one client.

    Args:
        dataset: The shuffled dataset.
        config: Gives the seed and the number of clients.
        partition_labels: The partitioner, as a function of the labels.

    Returns:
        The partition of each split, by the split's name.

    Raises:
        InputError: There are more clients than groups.
    """
    train = dataset.train
    unit_ids, representatives = assign_units(train.labels, train.groups)
    if config.federation.clients > len(representatives):
        raise InputError(
            f"federation.clients={config.federation.clients} is more than the"
            f" {len(representatives)} groups (patients or subdirectories) to train on; use fewer"
            " clients, or set data.source.group_by=none to ignore the groups"
        )
    train_partition = partition_labels(train.labels[representatives])
    if train.groups is not None:
        train_partition = [get_unit_members(unit_ids, units) for units in train_partition]

    partitions = {"train": train_partition}
    for split_name, split in dataset.splits.items():
        if split_name != "train":
            partitions[split_name] = _partition_held_out_split(
                split, dataset, train_partition, config.seed
            )
    return partitions


def assign_by_hash(
    dataset: Dataset, config: Config, partition_labels: PartitionLabels
) -> dict[str, Partition]:
    """Partition every split by its images' keyed hashes.

    `partition_labels` sees only a synthetic, balanced list of labels. Its result gives each class a
    distribution over the clients, from which an image's hash draws. So an image's client depends on
    no other image, and the held-out images reveal nothing about the training labels.

    Args:
        dataset: A dataset whose splits have `hashes`.
        config: Gives the seed and the number of clients.
        partition_labels: The partitioner, as a function of the labels.

    Returns:
        The partition of each split, by the split's name.

    Raises:
        InputError: A client gets no training image.
    """
    client_count = config.federation.clients
    counts = _count_synthetic_labels(partition_labels, len(dataset.classes), client_count)
    is_class_assigned = counts.sum(axis=1) > 0  # a pathological partition may omit a class
    # Without label skew, rounding must not separate a patient's images of different classes.
    has_label_skew = np.ptp(counts, axis=0).max() > 1
    uses_pooled_counts = ~(is_class_assigned & has_label_skew)
    counts[uses_pooled_counts] = counts.sum(axis=0)
    boundaries = np.cumsum(counts, axis=1) / counts.sum(axis=1, keepdims=True)

    def partition_split(split: Split) -> Partition:
        assert split.hashes is not None
        uniforms = derive_uniforms(split.hashes, config.seed, "client")
        owners = np.empty(len(split), dtype=int)
        for label, indices in enumerate(group_indices(split.labels, len(boundaries))):
            owners[indices] = np.searchsorted(boundaries[label], uniforms[indices], side="right")
        return group_indices(owners, client_count)

    partitions = {name: partition_split(split) for name, split in dataset.splits.items()}
    is_trained = is_class_assigned[dataset.train.labels]
    partitions["train"] = [indices[is_trained[indices]] for indices in partitions["train"]]
    _validate_client_sizes([len(indices) for indices in partitions["train"]])
    return partitions


def partition_test_indices(
    labels: np.ndarray, train_counts: np.ndarray, rng: np.random.Generator
) -> Partition:
    """Divide each class among the clients as its training images are, to within one image.

    Args:
        labels: The class index of each held-out image.
        train_counts: The number of training images, with shape (client, class). A class without
            any is divided in proportion to the clients' totals.
        rng: Draws one offset per class.
    """
    owners = np.empty(len(labels), dtype=np.int64)
    for label, client_counts in enumerate(train_counts.T):
        indices = np.flatnonzero(labels == label)
        weights = client_counts if client_counts.any() else train_counts.sum(axis=1)
        boundaries = np.cumsum(weights)
        # Systematic sampling: evenly spaced points from a random offset favour no client.
        points = (np.arange(len(indices)) + rng.random()) / max(len(indices), 1) * boundaries[-1]
        owners[indices] = np.searchsorted(boundaries, points, side="right")
    return group_indices(owners, len(train_counts))


def _partition_held_out_split(
    split: Split, dataset: Dataset, train_partition: Partition, seed: int
) -> Partition:
    """Partition `split` like the training labels. A group with training images keeps its client."""
    train = dataset.train
    class_count = len(dataset.classes)
    train_counts = np.stack(
        [np.bincount(train.labels[indices], minlength=class_count) for indices in train_partition]
    )
    unit_ids, representatives = assign_units(split.labels, split.groups)
    rng = create_generator(seed, "test shards")
    unit_partition = partition_test_indices(split.labels[representatives], train_counts, rng)
    if split.groups is None or train.groups is None:
        return unit_partition

    owners = np.empty(len(split), dtype=int)
    for client_id, units in enumerate(unit_partition):
        owners[get_unit_members(unit_ids, units)] = client_id
    for client_id, train_indices in enumerate(train_partition):
        owners[np.isin(split.groups, train.groups[train_indices])] = client_id
    return group_indices(owners, len(unit_partition))


def _count_synthetic_labels(
    partition_labels: PartitionLabels, class_count: int, client_count: int
) -> np.ndarray:
    """Return the number of labels that the partitioner assigns, with shape (class, client)."""
    labels_per_class = client_count * math.ceil(_MIN_SYNTHETIC_LABELS_PER_CLASS / client_count)
    labels = np.tile(np.arange(class_count), labels_per_class)
    client_counts = [
        np.bincount(labels[indices], minlength=class_count) for indices in partition_labels(labels)
    ]
    return np.stack(client_counts, axis=1)


def _validate_client_sizes(image_counts: list[int]) -> None:
    if 0 in image_counts:
        raise InputError(
            f"partition: client {image_counts.index(0)} would get no training images; lower"
            f" federation.clients={len(image_counts)}, or change the seed"
        )
