"""Loading a run's dataset as one shard per client."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fl_crypt.config import components
from fl_crypt.config.schema import Config
from fl_crypt.data import cache
from fl_crypt.data.dataset import Dataset, Split, read_site_sizes
from fl_crypt.data.keyed_hash import derive_uniforms, get_split_key
from fl_crypt.data.partitioning import (
    Partition,
    PartitionLabels,
    apply_partitioner,
    assign_by_hash,
    assign_by_index,
)
from fl_crypt.system.errors import InputError
from fl_crypt.system.seeding import create_generator, derive_seed


class BySite:
    """`partition=site`: each site is a client, with its own training and held-out images."""

    def create_shards(self, dataset: Dataset, directory: Path, client_count: int) -> list[Dataset]:
        """Return each site's images, in the order of the sites' names.

        Args:
            dataset: The dataset in `directory`, or a subset of it.
            directory: The cache directory, which records the rows of each site.
            client_count: The value of `federation.clients`.

        Raises:
            InputError: `client_count` is not the number of sites, or a site has no training image.
        """
        split_sizes_by_site = read_site_sizes(directory)
        if len(split_sizes_by_site) != client_count:
            raise InputError(
                f"federation.clients={client_count}, but the data has"
                f" {len(split_sizes_by_site)} sites"
            )
        end_rows_by_split = np.cumsum(list(split_sizes_by_site.values()), axis=0).T
        site_ids = {
            name: np.searchsorted(end_rows, split.rows, side="right")
            for end_rows, (name, split) in zip(
                end_rows_by_split, dataset.splits.items(), strict=True
            )
        }

        shards = []
        for site_id, site in enumerate(split_sizes_by_site):
            splits = {
                name: split.select(site_ids[name] == site_id)
                for name, split in dataset.splits.items()
            }
            if not len(splits["train"]):
                raise InputError(
                    f"data.train_size leaves the site {site} no training images; increase it"
                )
            shards.append(replace(dataset.replace_splits(splits), sites=(site,)))
        return shards


def load_shards(config: Config) -> list[Dataset]:
    """Return each client's shard of the run's data. The result is the same in every process.

    Raises:
        InputError: The data cannot be read, or cannot be partitioned for `federation.clients`.
    """
    directory = get_decoded_directory(config)
    dataset = sample_subset(Dataset.read(directory), config)
    client_count = config.federation.clients

    partition_labels: PartitionLabels
    # Importing flwr-datasets takes seconds, so its partitions are cached. A user's code may change.
    if str(config.partition.get("_target_")).startswith("flwr_datasets."):
        partition_labels = partial(_load_cached_partition, config=config, data_directory=directory)
    else:
        partitioner = _build_partitioner(config)
        if isinstance(partitioner, BySite):
            return partitioner.create_shards(dataset, directory, client_count)
        partition_labels = partial(apply_partitioner, partitioner, client_count=client_count)
    if client_count > len(dataset.train):
        raise InputError(
            f"federation.clients={client_count} is more than the {len(dataset.train)} training"
            " images"
        )

    assign_images = assign_by_index if dataset.train.hashes is None else assign_by_hash
    partitions = assign_images(dataset, config, partition_labels)
    shards = []
    for client_id in range(client_count):
        splits = {
            name: split.select(partitions[name][client_id])
            for name, split in dataset.splits.items()
        }
        shards.append(dataset.replace_splits(splits))
    return shards


def get_decoded_directory(config: Config, *, one_site: bool = False) -> Path:
    """Return the cache directory of the run's decoded data or, with `one_site`, of one site's."""
    return cache.decode_dataset(
        config.data,
        config.code_dirs,
        is_complete=not one_site,
        one_site=one_site,
        split_key=get_split_key(config, one_site=one_site),
    )


def sample_subset(dataset: Dataset, config: Config) -> Dataset:
    """Shuffle each split, so that the source's order does not affect the shards, and truncate it.

    Args:
        dataset: A decoded dataset.
        config: Gives the seed, `data.train_size` and `data.test_size`.

    Raises:
        InputError: The training or test split has fewer images than its configured size.
    """
    test_size = config.data.test_size
    splits = {
        "train": _sample_split(dataset.train, "train", config.data.train_size, config.seed),
        "test": _sample_split(dataset.test, "test", test_size, config.seed),
    }
    if dataset.validation is not None:
        # Sampling it as "test" selects the images that `data.source.evaluate=val` would.
        size = test_size and min(test_size, len(dataset.validation))
        splits["validation"] = _sample_split(dataset.validation, "test", size, config.seed)
    return replace(dataset.replace_splits(splits), sites=())


def _sample_split(split: Split, split_name: str, size: int | None, seed: int) -> Split:
    if size and size > len(split):
        raise InputError(
            f"data.{split_name}_size={size} is more than the {len(split)} images in that split"
        )
    if split.hashes is not None and split_name == "train":
        order = np.argsort(derive_uniforms(split.hashes, seed, "subset"), kind="stable")
    else:
        order = create_generator(seed, "subset", split_name).permutation(len(split))
    return split.select(order[:size])


def _load_cached_partition(labels: np.ndarray, config: Config, data_directory: Path) -> Partition:
    client_count = config.federation.clients
    settings = [config.seed, config.data.train_size, client_count, config.partition]
    key = [data_directory.name, *settings, version("flwr-datasets"), np.__version__]

    def write_partition(directory: Path) -> None:
        partition = apply_partitioner(_build_partitioner(config), labels, client_count)
        np.savez(directory / "rows.npz", *partition)

    directory = cache.get_or_create_entry("shards", key, write_partition)
    with np.load(directory / "rows.npz") as arrays:
        return [arrays[f"arr_{client_id}"] for client_id in range(client_count)]


def _build_partitioner(config: Config) -> Any:
    return components.instantiate_component(
        "partition",
        config.partition,
        config.code_dirs,
        num_partitions=config.federation.clients,
        partition_by="label",
        seed=derive_seed(config.seed, "partition"),
    )
