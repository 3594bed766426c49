"""Loading the data of a Flower node, as its node config specifies."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from fl_crypt.config.schema import Config, config_from_json, config_to_json
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.images.bit_depth import is_too_dark
from fl_crypt.data.shards import get_decoded_directory, load_shards, sample_subset
from fl_crypt.protocol.messages import RunContext
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError
from fl_crypt.system.process_state import register_cleanup


def get_client_id(node_config: Mapping[str, Any]) -> int:
    """Return the node's `partition-id`, or raise InputError unless it is an integer from 0."""
    client_id = node_config.get("partition-id")
    if not isinstance(client_id, int) or client_id < 0:
        raise InputError(
            "the node config needs partition-id, the client's id as an integer from 0",
            code=ErrorCode.INVALID_NODE_CONFIG,
        )
    return client_id


def load_node_data(run_context: RunContext, node_config: Mapping[str, Any]) -> Dataset:
    """Return the node's data, scaled by the sites' common pixel range once the run has one.

    Args:
        run_context: The run's config, and its task if the server has determined that.
        node_config: With `shard`, the data is the prepared shard in that directory. With
            `data-path`, it is the site's own. Otherwise it is shard `partition-id` of the run's.

    Raises:
        InputError: The node config is invalid, or the data cannot use the common pixel range.
    """
    config = config_from_json(run_context.config)
    dataset = _load_dataset(config, run_context, node_config)
    common_range = run_context.task.pixel_range if run_context.task else None
    if not common_range or dataset.pixel_range == common_range:
        return dataset
    if dataset.pixel_range is None:  # no image of this node depends on the range
        return replace(dataset, pixel_range=common_range)
    if is_too_dark(dataset.pixel_range, common_range):
        low, high = dataset.pixel_range
        common_low, common_high = common_range
        raise InputError(
            f"this site's pixel values lie within {low:g}..{high:g}, and would be nearly black in"
            f" the sites' common range of {common_low:g}..{common_high:g}; export all sites' images"
            " with one bit depth",
            code=ErrorCode.PIXEL_RANGE_MISMATCH,
        )

    source = config.data.source | {"pixel_range": list(common_range)}
    config = replace(config, data=replace(config.data, source=source))
    dataset = _load_dataset(config, run_context, node_config)
    if dataset.pixel_range != common_range:
        raise InputError(
            "a prepared shard cannot change its pixel range; set data-path in the node config",
            code=ErrorCode.PIXEL_RANGE_MISMATCH,
        )
    return dataset


def load_run_shards(config: Config, run_context: RunContext) -> list[Dataset]:
    """Return the shards of all clients, for a node that has no data of its own."""
    return _load_cached_shards(config_to_json(config), run_context)


def _load_dataset(
    config: Config, run_context: RunContext, node_config: Mapping[str, Any]
) -> Dataset:
    if "shard" in node_config:
        return Dataset.read(Path(node_config["shard"]))
    client_id = get_client_id(node_config)
    client_count = config.federation.clients
    if client_id >= client_count:
        raise InputError(
            f"partition-id={client_id} must be below federation.clients={client_count}",
            code=ErrorCode.INVALID_NODE_CONFIG,
        )
    if "data-path" not in node_config:
        return load_run_shards(config, run_context)[client_id]

    def get_site_size(total_size: int | None) -> int | None:
        """Return this site's part of `total_size`, divided evenly, but at least one image."""
        return total_size and max(1, len(range(client_id, total_size, client_count)))

    site_data = replace(
        config.data,
        path=node_config["data-path"],
        train_size=get_site_size(config.data.train_size),
        test_size=get_site_size(config.data.test_size),
    )
    site_config = replace(config, data=site_data)
    directory = get_decoded_directory(site_config, one_site=True)
    return sample_subset(Dataset.read(directory), site_config)


@lru_cache(maxsize=1)  # one worker serves many clients of a run
def _load_cached_shards(config_json: str, run_context: RunContext) -> list[Dataset]:
    """Return all shards. `run_context` is only a cache key.

    It changes with each attempt, and once the task is known, so the pins are resolved for each.
    """
    register_cleanup(_load_cached_shards.cache_clear)
    return load_shards(config_from_json(config_json))
