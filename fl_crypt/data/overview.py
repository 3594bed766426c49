"""A summary of a run's data: its image counts by split, client and class."""

import logging
import mimetypes
from dataclasses import dataclass
from typing import Self

import numpy as np

from fl_crypt.config.schema import Config
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.splits import describe_unused_split
from fl_crypt.system.logs import SHAREABLE, TERMINAL_ONLY, logger

_MAX_LISTED_CLASSES = 8


@dataclass(frozen=True)
class Overview:
    """The result of `inspect_data`: the counts that `fl-crypt data` prints.

    It contains no file name and no patient id.
    """

    name: str
    classes: tuple[str, ...]
    clients: tuple[str, ...]  # the names of their sites, or "client N"
    counts: dict[str, list[list[int]]]  # by split, then client, then class
    groups: dict[str, int]  # patients or subdirectories by split; empty if there are none
    image_shape: tuple[int, int, int]
    pixel_range: tuple[float, float] | None
    notes: tuple[str, ...]  # counts of skipped images, duplicates and classes without images

    @classmethod
    def from_shards(cls, config: Config, shards: list[Dataset]) -> Self:
        """Count the images in `shards`, the result of `load_shards(config)`."""
        first_shard = shards[0]
        class_count = len(first_shard.classes)
        counts = {}
        group_ids = {}
        for split_name in first_shard.splits:
            title = _get_split_title(first_shard, split_name)
            splits = [shard.splits[split_name] for shard in shards]
            counts[title] = [
                np.bincount(split.labels, minlength=class_count).tolist() for split in splits
            ]
            client_group_ids = [split.groups for split in splits if split.groups is not None]
            if client_group_ids:
                group_ids[title] = np.unique(np.concatenate(client_group_ids))

        client_names = (
            shard.sites[0] if shard.sites else f"client {client_id}"
            for client_id, shard in enumerate(shards)
        )
        test_title = _get_split_title(first_shard, "test")
        return cls(
            name=config.data.name,
            classes=first_shard.classes,
            clients=tuple(client_names),
            counts=counts,
            groups={title: len(ids) for title, ids in group_ids.items()},
            image_shape=first_shard.image_shape,
            pixel_range=first_shard.pixel_range,
            notes=(*first_shard.notes, *_list_split_defects(counts, group_ids, test_title)),
        )

    def format_summary(self) -> list[str]:
        """Return a line that describes the dataset, followed by an indented line for each note."""
        class_names = list(self.classes[:_MAX_LISTED_CLASSES])
        if len(self.classes) > _MAX_LISTED_CLASSES:
            class_names.append("...")

        split_sizes = []
        for title, counts in self.counts.items():
            group_text = f" in {self.groups[title]:,} groups" if self.groups else ""
            split_sizes.append(f"{np.sum(counts):,} {title}{group_text}")

        height, width, _ = self.image_shape
        summary = (
            f"Data: {self.name}, {len(self.classes)} classes ({', '.join(class_names)});"
            f" images: {', '.join(split_sizes)}; stored at {height}x{width}"
        )
        if self.pixel_range:
            low, high = self.pixel_range
            summary += f", high bit depth pixels scaled from {low:g}..{high:g}"
        return [summary, *(f"  {note}" for note in self.notes)]


def log_overview(config: Config, shards: list[Dataset]) -> None:
    """Log the summary of `shards`. Each note on a defect is logged as a warning.

    Under DP-SGD the counts are not covered by epsilon, so they stay out of the shareable files.
    """
    overview = Overview.from_shards(config, shards)
    visibility = TERMINAL_ONLY if config.privacy else SHAREABLE
    logger.info("%s", overview.format_summary()[0], extra=visibility)
    unused_split_notes = (describe_unused_split("val"), describe_unused_split("test"))
    for note in overview.notes:
        level = logging.INFO if note.startswith(unused_split_notes) else logging.WARNING
        logger.log(level, "Data: %s", _redact_extension(note), extra=visibility)


def _get_split_title(dataset: Dataset, split_name: str) -> str:
    """Return the displayed name of a split. `dataset.test` may have validation images."""
    if split_name != "test" or dataset.scored_split == "test":
        return split_name
    return "validation" if dataset.validation is None else "validation, scored"


def _list_split_defects(
    counts: dict[str, list[list[int]]], group_ids: dict[str, np.ndarray], test_title: str
) -> list[str]:
    """Return notes on classes that are in only one split, and on groups that are in both."""
    is_trained = np.sum(counts["train"], axis=0) > 0
    is_evaluated = np.sum(counts[test_title], axis=0) > 0
    untrained_count = np.count_nonzero(is_evaluated & ~is_trained)
    unevaluated_count = np.count_nonzero(is_trained & ~is_evaluated)
    shared_group_count = 0
    if group_ids:
        shared_group_count = len(np.intersect1d(group_ids["train"], group_ids[test_title]))

    notes = []
    if untrained_count:
        notes.append(f"scored classes without a training image: {untrained_count}")
    if unevaluated_count:
        notes.append(f"classes without a scored image: {unevaluated_count}")
    if shared_group_count:
        notes.append(
            f"patients that the set's own splits both train on and score: {shared_group_count:,}"
        )
    return notes


def _redact_extension(note: str) -> str:
    """Replace a leading file extension that is not a known one: it could be a patient id."""
    extension, _, text = note.partition(" ")
    is_unknown = extension.startswith(".") and extension not in mimetypes.types_map
    return f"other {text}" if is_unknown else note
