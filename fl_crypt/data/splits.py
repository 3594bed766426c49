"""Assigning a dataset's samples to the training, validation and test splits."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np

from fl_crypt.data.dataset import ScoredSplit
from fl_crypt.data.groups import assign_units, get_unit_members
from fl_crypt.data.index import Sample
from fl_crypt.data.keyed_hash import derive_uniforms
from fl_crypt.system.seeding import create_generator

EvaluationSetting = Literal["test", "val", "both"]  # the values of `data.source.evaluate`

SPLIT_NAME_BY_ALIAS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_HOLDOUT_DIVISOR = 10  # a missing split gets a tenth of the training images


def find_unused_split(split_names: Collection[str], evaluate: EvaluationSetting) -> str | None:
    """Return the one of `split_names` that a run with this `evaluate` does not use, if any."""
    other_name = {"test": "val", "val": "test"}.get(evaluate)
    return other_name if evaluate in split_names and other_name in split_names else None


def describe_unused_split(split_name: str) -> str:
    """Return the overview's description of the images in an unused split."""
    title = "validation" if split_name == "val" else split_name
    return f"{title} images, which this run does not use"


def assign_splits(
    samples: Sequence[Sample],
    groups: np.ndarray | None,
    evaluate: EvaluationSetting,
    hashes: np.ndarray | None,
) -> tuple[dict[str, np.ndarray], ScoredSplit]:
    """Select the samples of each stored split. A site's missing splits are held out from others.

    Args:
        samples: The samples, with the splits that the source gave them.
        groups: Each sample's group id, or None if there are no groups.
        evaluate: The value of `data.source.evaluate`.
        hashes: Each sample's keyed hash, which alone then decides whether it is held out. With
            None, the holdout is stratified by site and class.

    Returns:
        The sample indices of "train", "test" and, under `evaluate="both"`, "validation", each
        ordered by site name; and whether "test" has test or validation images.
    """
    labels = np.array([sample.label for sample in samples])
    source_splits = np.array([sample.split_name for sample in samples])
    _, site_ids = np.unique([sample.site for sample in samples], return_inverse=True)

    def hold_out(indices: np.ndarray, divisor: int, holdout_count: int) -> list[np.ndarray]:
        """Return `holdout_count` parts of 1/`divisor` of `indices` each, and then the remainder."""
        if hashes is not None:
            part_ids = (derive_uniforms(hashes[indices], "split") * divisor).astype(int)
            part_ids = part_ids.clip(max=holdout_count)
            return [indices[part_ids == part_id] for part_id in range(holdout_count + 1)]
        part_groups = None if groups is None else groups[indices]
        parts = _split_stratified(
            labels[indices], site_ids[indices], part_groups, divisor, holdout_count
        )
        return [indices[part] for part in parts]

    # Sites with the same splits are split together, since a patient may have visited several.
    sites_by_split_names = defaultdict(list)
    for site_id in range(site_ids.max() + 1):
        split_names = tuple(np.unique(source_splits[site_ids == site_id]).tolist())
        sites_by_split_names[split_names].append(site_id)

    scored_split: ScoredSplit = "validation" if evaluate == "val" else "test"
    parts_by_split = defaultdict(list)
    for split_names, sites in sites_by_split_names.items():
        is_in_sites = np.isin(site_ids, sites)
        parts = {
            name: np.flatnonzero(is_in_sites & (source_splits == name)) for name in split_names
        }
        if split_names == ("train",):
            parts["test"], parts["val"], parts["train"] = hold_out(
                parts["train"], _HOLDOUT_DIVISOR, 2
            )
        elif "val" not in split_names and evaluate != "test":
            parts["val"], parts["train"] = map(
                np.sort, hold_out(parts["train"], _HOLDOUT_DIVISOR, 1)
            )
        elif "test" not in split_names:  # many datasets publish no test labels
            scored_split = "validation"
            parts["test"] = parts["val"]
            if evaluate == "both":
                parts["test"], parts["val"] = map(np.sort, hold_out(parts["val"], 2, 1))
        parts_by_split["train"].append(parts["train"])
        parts_by_split["test"].append(parts["val" if evaluate == "val" else "test"])
        if evaluate == "both":
            parts_by_split["validation"].append(parts["val"])

    indices_by_split = {}
    for split_name, split_parts in parts_by_split.items():
        indices = np.concatenate(split_parts)
        indices_by_split[split_name] = indices[np.argsort(site_ids[indices], kind="stable")]
    return indices_by_split, scored_split


def drop_shared_groups(
    indices_by_split: Mapping[str, np.ndarray], groups: np.ndarray, *, from_train: bool
) -> dict[str, np.ndarray]:
    """Return `indices_by_split` with no group in both the training split and a held-out split.

    Args:
        indices_by_split: The result of `assign_splits`.
        groups: Each sample's group id.
        from_train: Whether to drop a shared group's training images, or else its held-out images.
    """
    train_indices = indices_by_split["train"]
    held_out = {name: indices for name, indices in indices_by_split.items() if name != "train"}
    if from_train:
        held_out_groups = groups[np.concatenate(list(held_out.values()))]
        train_indices = train_indices[~np.isin(groups[train_indices], held_out_groups)]
    else:
        held_out = {
            name: indices[~np.isin(groups[indices], groups[train_indices])]
            for name, indices in held_out.items()
        }
    return {"train": train_indices, **held_out}


def _split_stratified(
    labels: np.ndarray,
    site_ids: np.ndarray,
    groups: np.ndarray | None,
    divisor: int,
    holdout_count: int,
) -> list[np.ndarray]:
    """Return the indices of `holdout_count` holdouts, and then of the remaining images.

    Each holdout has about 1/`divisor` of every class of every site, in whole groups. The result
    does not depend on the run's seed.
    """
    unit_ids, representatives = assign_units(labels, groups)
    unit_sizes = np.bincount(unit_ids)
    strata = zip(site_ids[representatives].tolist(), labels[representatives].tolist(), strict=True)
    units_by_stratum = defaultdict(list)
    for unit_id, stratum in enumerate(strata):
        units_by_stratum[stratum].append(unit_id)

    holdouts: list[list[int]] = [[] for _ in range(holdout_count)]
    remainder: list[int] = []
    for (_, label), units in sorted(units_by_stratum.items()):
        available = create_generator(0, str(label)).permutation(units).tolist()
        target_size = round(unit_sizes[units].sum() / divisor)
        for holdout in holdouts:
            if target_size and len(available) > 1:  # the last unit is reserved for training
                selected = _select_units(available[:-1], unit_sizes, target_size)
                holdout.extend(selected)
                available = np.setdiff1d(available, selected, assume_unique=True).tolist()
        remainder.extend(available)
    return [
        get_unit_members(unit_ids, np.array(units, dtype=int)) for units in (*holdouts, remainder)
    ]


def _select_units(candidates: list[int], unit_sizes: np.ndarray, target_size: int) -> list[int]:
    """Greedily select each unit that brings the image count nearer to `target_size`.

    If there is none, select the smallest.
    """
    selected = []
    missing_count = target_size
    for unit_id in candidates:
        if unit_sizes[unit_id] < 2 * missing_count:
            selected.append(unit_id)
            missing_count -= unit_sizes[unit_id]
    return selected or [min(candidates, key=lambda unit_id: unit_sizes[unit_id])]
