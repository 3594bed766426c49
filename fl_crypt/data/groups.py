"""Groups: images that must stay in one split and at one client, such as those of one patient.

A unit is what splitting and partitioning assign atomically: a group, or an ungrouped image.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from fl_crypt.data.index import Sample


def assign_group_ids(samples: Sequence[Sample]) -> np.ndarray | None:
    """Return each sample's connected component, where a shared group key connects two samples.

    Returns:
        An id for each sample, or None if no two samples share a key.
    """
    first_index_by_key: dict[Hashable, int] = {}
    edges = [
        (index, first_index_by_key.setdefault(key, index))
        for index, sample in enumerate(samples)
        for key in sample.groups
    ]
    if len(first_index_by_key) == len(edges):
        return None
    from scipy.sparse import coo_array, csgraph  # slow to import, and needed only with groups

    shape = (len(samples), len(samples))
    graph = coo_array((np.ones(len(edges)), np.transpose(edges)), shape=shape)
    group_ids: np.ndarray = csgraph.connected_components(graph, directed=False)[1]
    return group_ids


def assign_units(labels: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Number the units in order of first appearance, and select a representative for each.

    Args:
        labels: Each image's label.
        groups: Each image's group id. None makes each image a unit.

    Returns:
        Each image's unit id, and the index of each unit's representative. That is its first image
        of its rarest class, so a group with several classes counts as its rarest class.
    """
    if groups is None:
        return np.arange(len(labels)), np.arange(len(labels))
    _, first_indices, sorted_group_ids = np.unique(groups, return_index=True, return_inverse=True)
    appearance_ranks = np.argsort(np.argsort(first_indices))
    unit_ids = appearance_ranks[sorted_group_ids]

    _, class_ids, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    indices_by_rarity = np.lexsort((class_ids, class_sizes[class_ids]))
    _, first_in_unit = np.unique(unit_ids[indices_by_rarity], return_index=True)
    return unit_ids, indices_by_rarity[first_in_unit]


def get_unit_members(unit_ids: np.ndarray, selected_units: np.ndarray) -> np.ndarray:
    """Return the indices of the images in some units, in the order of those units.

    Args:
        unit_ids: Each image's unit id, from `assign_units`.
        selected_units: Distinct unit ids.
    """
    rank_by_unit = np.full(len(unit_ids), -1)
    rank_by_unit[selected_units] = np.arange(len(selected_units))
    ranks = rank_by_unit[unit_ids]
    indices = np.flatnonzero(ranks >= 0)
    return indices[np.argsort(ranks[indices], kind="stable")]


def group_indices(owners: np.ndarray, owner_count: int) -> list[np.ndarray]:
    """Return, for each value below `owner_count`, its indices in `owners`, in ascending order."""
    sizes = np.bincount(owners, minlength=owner_count)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])
