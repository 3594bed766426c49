"""A dataset's index: each image's location, label, split and groups, known before decoding."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fl_crypt.data.images.decode import ImageSource


class EmbeddedImage(NamedTuple):
    """An image that is a row of an array or of a table's column.

    Attributes:
        fetch: Returns the image in a given row.
        row: The image's row.
        split: The name of the split, for messages.
    """

    fetch: Callable[[int], ImageSource]
    row: int
    split: str

    def __str__(self) -> str:
        return f"{self.split} image {self.row}"


@dataclass(slots=True)
class Sample:
    """One labelled image.

    Attributes:
        image: The path of a file, or an embedded image.
        label: A class name, or a key of `DatasetIndex.class_names`.
        split_name: "train", "val" or "test". In a dataset without splits it is always "train".
        site: The name of the image's site. Empty in a dataset without sites.
        groups: Group keys. Samples that share any key stay in one split and at one client.
        patient_ids: The (site, id) pairs by which the patient is recognised in another dataset.
    """

    image: str | EmbeddedImage
    label: Any
    split_name: str = "train"
    site: str = ""
    groups: tuple[Hashable, ...] = ()
    patient_ids: tuple[tuple[str, str], ...] = ()

    def get_image_source(self) -> ImageSource:
        """Return the path, open file or array from which to decode the image."""
        return self.image if isinstance(self.image, str) else self.image.fetch(self.image.row)


@dataclass
class DatasetIndex:
    """The samples of a dataset, in a deterministic order.

    Attributes:
        origin: Identifies the dataset in messages.
        samples: The images of all splits and sites.
        class_names: The class name of each label, in the dataset's own order. None if the labels
            are the names.
        skipped_counts: The number of skipped files or rows, by a description of them. The
            descriptions are logged, so they must contain no file name.
        keeps_small_images: Whether images that all have one size are stored without upscaling.
        declares_classes: Whether `class_names` comes from metadata, rather than from the labels.
    """

    origin: object
    samples: list[Sample]
    class_names: dict[Any, str] | None = None
    skipped_counts: Counter[str] = field(default_factory=Counter)
    keeps_small_images: bool = False
    declares_classes: bool = False


def format_counts(counts: Counter[str]) -> list[str]:
    """Return a line "DESCRIPTION: COUNT" for each count that is not zero."""
    return [f"{description}: {count:,}" for description, count in counts.items() if count]
