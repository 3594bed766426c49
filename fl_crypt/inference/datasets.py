"""The labelled images that `evaluate` uses: a run's held-out splits, or an external dataset."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from fl_crypt.config import components
from fl_crypt.config.paths import get_image_directory, resolve_data_path
from fl_crypt.config.schema import Config, DataConfig
from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.data.index import DatasetIndex, Sample, format_counts
from fl_crypt.data.readers.directory_tree import TABLE_SUFFIXES, DirectoryTree
from fl_crypt.data.readers.huggingface import has_huggingface_files
from fl_crypt.data.shards import get_decoded_directory, load_shards
from fl_crypt.data.source import IndexedSource
from fl_crypt.jobs.compose import compose_config
from fl_crypt.reporting.metrics import get_scored_split
from fl_crypt.runs.integrity import validate_shards
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.system.errors import InputError

# These `data.source` keys change the pixels or select images, which the run and --split decide.
_FORBIDDEN_SOURCE_KEYS = ("size", "pixel_range", "rules", "evaluate", "drop_copies")
# These describe the run's image directory, and so also apply to any path inside it.
_DIRECTORY_SOURCE_KEYS = (
    "ignore",
    "group_by",
    "ids_per_split",
    "image_column",
    "label_column",
    "group_column",
)
_HUGGINGFACE_DATASETS = ("hub", "cifar10", "cifar100")
_PATH_DATASETS = ("folder", "table", "medmnist", *_HUGGINGFACE_DATASETS)
_SPLITS_BY_PREFERENCE = ("test", "val", "train")


@dataclass(frozen=True)
class HeldOutImages:
    """The images that a run did not train on.

    Attributes:
        client_splits: Each client's images, by client id.
        split_name: "test" or "val".
        shards: The clients' datasets, as the run had them.
        warnings: Reasons why these are not the images that the user might expect.
    """

    client_splits: list[Split]
    split_name: str
    shards: list[Dataset]
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ExternalImages:
    """The samples of one split of an external dataset.

    Attributes:
        samples: The images, which are not yet decoded.
        labels: The index of each sample's class among the model's classes.
        split_name: "test", "val", "train" or "all".
        notes: The numbers of files that were skipped, by reason.
    """

    samples: list[Sample]
    labels: np.ndarray
    split_name: str
    notes: list[str]


def load_held_out_images(run: TrainedRun, split_name: str | None) -> HeldOutImages:
    """Reload a run's test or validation images.

    Args:
        run: A finished run whose data is on this machine.
        split_name: "test" or "val". None is the test split, even if the run evaluated only its
            validation split; if the data has no test split, it is the validation split.

    Raises:
        InputError: The run is remote, its data has changed, or it has no such split.
    """
    if run.config.is_remote:
        raise InputError("this run's images are at its sites; name the labelled data to evaluate")
    if split_name not in (None, "test", "val"):
        raise InputError(f"for the run's own images, --split takes test or val, not {split_name}")
    shards = load_shards(run.config)
    validate_shards(run.stored, shards)

    # `Dataset.test` is the split that the run evaluated, which may be its validation split.
    evaluated_splits = [shard.test for shard in shards]
    evaluated_validation = get_scored_split(run.results, run.config) == "validation"
    if not evaluated_validation:
        if split_name != "val":
            return HeldOutImages(evaluated_splits, "test", shards)
        validation_splits = [shard.validation for shard in shards if shard.validation is not None]
        if len(validation_splits) < len(shards):
            raise InputError("the run has no validation images; remove --split val")
        return HeldOutImages(validation_splits, "val", shards)
    if split_name == "val":
        return HeldOutImages(evaluated_splits, "val", shards)

    test_config = _build_test_split_config(run)
    if test_config is not None:
        return HeldOutImages([shard.test for shard in load_shards(test_config)], "test", shards)
    if split_name == "test":
        raise InputError("the run's data has no test split; name other data, or use --split val")
    warning = "These are validation images, since the run's data has no test split."
    return HeldOutImages(evaluated_splits, "val", shards, [warning])


def build_data_config(
    run: TrainedRun, data: str | Path | None, overrides: Sequence[str]
) -> DataConfig:
    """Return the config that reads an external dataset.

    Args:
        run: The evaluated run, from whose `data.source` keys the defaults are inherited.
        data: The dataset's path. It may be None if `overrides` has `data` or `data.path`.
        overrides: `data=KIND`, `data.path` and `data.source` keys. Without `data=KIND`, the kind
            is detected from the files.

    Raises:
        InputError: An override is not allowed, or the dataset is not named or does not exist.
    """
    if isinstance(overrides, str):
        raise InputError("overrides must be a list of strings, such as ['data=table']")
    # The data readers' errors recommend `partition=site`, which is what a run needs.
    overrides = [
        "data.source.sites=true" if override == "partition=site" else override
        for override in overrides
    ]
    override_values = _parse_data_overrides(overrides)

    path_text = override_values.get("data.path") if data is None else str(data)
    path = None if path_text is None else resolve_data_path(path_text)
    if path and not path.exists():
        raise InputError(f"{path_text} does not exist")
    if not path and "data" not in override_values:
        raise InputError(f"{overrides[0]} applies only to external data; name that data too")

    run_data = run.config.data
    overrides = [override for override in overrides if not override.startswith("data.path=")]
    if path and "data" not in override_values:
        overrides.insert(0, f"data={_detect_dataset_kind(path, run_data)}")
    # With an explicit size, composition does not build a model to find one.
    data_config = compose_config([*overrides, "model.image_size=16"]).data

    source = dict(data_config.source)
    if data_config.name == run_data.name:
        for key, value in _get_inherited_source_keys(run_data, path).items():
            if f"data.source.{key}" not in override_values:
                source[key] = value
    source["evaluate"] = "both"  # so that the index contains every split
    return replace(data_config, source=source, path=str(path) if path else None)


def list_external_images(
    run: TrainedRun, data_config: DataConfig, split_name: str | None, temporary_directory: Path
) -> ExternalImages:
    """List one split of an external dataset, with the same readers as a run's data.

    Args:
        run: The evaluated run, whose classes are matched to the dataset's by name.
        data_config: The output of `build_data_config`.
        split_name: "test", "val", "train" or "all". None is the first of those that the dataset
            has, or "all" if it has no splits.
        temporary_directory: For extracted files. It must exist while the samples are read.

    Raises:
        InputError: The dataset has no such split, or has a class that the model lacks.
    """
    source = components.instantiate_component("data.source", data_config.source, needs_train=False)
    if not isinstance(source, IndexedSource):
        raise InputError(f"evaluate cannot list the images of data={data_config.name}")
    path = Path(data_config.path) if data_config.path else None
    index = source.build_index(path, temporary_directory)

    split_name = _select_split(index, split_name)
    samples = [sample for sample in index.samples if split_name in (sample.split_name, "all")]
    other_split_count = len(index.samples) - len(samples)
    index.skipped_counts["images in other splits, which --split selects"] = other_split_count
    labels = _match_labels(index, samples, run.task.classes)
    if source.rules < 3:  # the groups of these reader versions lack the patient ids in file names
        samples = [
            replace(sample, groups=(*sample.groups, *sample.patient_ids)) for sample in samples
        ]
    return ExternalImages(samples, labels, split_name, format_counts(index.skipped_counts))


def _build_test_split_config(run: TrainedRun) -> Config | None:
    """Return a config with the run's training images and its test split, or None if it has none.

    `data.source.evaluate=both` trains on the same images as `val`, and evaluates the test split.
    """
    config = run.config
    if config.data.source.get("evaluate") != "val":
        return None
    source = config.data.source | {"evaluate": "both"}
    if run.task.pixel_range:  # a brighter test image must not widen the range
        source["pixel_range"] = list(run.task.pixel_range)
    data_config = replace(config.data, source=source)
    full_dataset = Dataset.read(get_decoded_directory(replace(config, data=data_config)))
    if full_dataset.scored_split != "test":
        return None
    if data_config.test_size:
        test_size = min(data_config.test_size, len(full_dataset.test))
        data_config = replace(data_config, test_size=test_size)
    return replace(config, data=data_config)


def _parse_data_overrides(overrides: Sequence[str]) -> dict[str, str]:
    """Return the value of each key, or raise InputError for a key that `evaluate` does not take."""
    values = {}
    for override in overrides:
        prefixed_key, _, value = override.partition("=")
        key = prefixed_key.lstrip("+")
        is_data_key = key in ("data", "data.path") or key.startswith("data.source.")
        if not is_data_key or key.removeprefix("data.source.") in _FORBIDDEN_SOURCE_KEYS:
            raise InputError(
                f"evaluate takes no {key}: only data=KIND, and the data.source keys that describe"
                " the layout and the labels of the images"
            )
        values[key] = value
    return values


def _detect_dataset_kind(path: Path, run_data: DataConfig) -> str:
    """Return the choice of the `data` config group that reads `path`."""
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return "table"
    if run_data.path == str(path) and run_data.name in _PATH_DATASETS:
        return run_data.name
    if path.is_dir() and has_huggingface_files(path) and not DirectoryTree(path).image_paths:
        return run_data.name if run_data.name in _HUGGINGFACE_DATASETS else "hub"
    return "folder"


def _get_inherited_source_keys(run_data: DataConfig, path: Path | None) -> dict[str, Any]:
    """Return the run's `data.source` keys that apply to `path`: all of them for its own path."""
    if path and run_data.path == str(path):
        return {key: value for key, value in run_data.source.items() if key != "_target_"}
    keys = ["trust_names"]
    image_directory = get_image_directory(run_data)
    if path and image_directory and path.is_relative_to(image_directory):
        keys.extend(_DIRECTORY_SOURCE_KEYS)
    return {key: run_data.source[key] for key in keys if key in run_data.source}


def _select_split(index: DatasetIndex, requested_split: str | None) -> str:
    present_splits = {sample.split_name for sample in index.samples}
    choices = [name for name in _SPLITS_BY_PREFERENCE if name in present_splits]
    if not choices:
        raise InputError(f"{index.origin} has no labelled images")
    if choices == ["train"]:  # an index assigns the images of an unsplit dataset to "train"
        choices = []
    choices.append("all")
    split_name = requested_split or choices[0]
    if split_name not in choices:
        raise InputError(
            f"{index.origin} has no {split_name} split; --split takes {', '.join(choices)}"
        )
    return split_name


def _match_labels(
    index: DatasetIndex, samples: list[Sample], class_names: Sequence[str]
) -> np.ndarray:
    """Return each sample's index in `class_names`, ignoring case and spacing if necessary."""
    class_indices = {_normalize_class_name(name): i for i, name in enumerate(class_names)}
    class_indices |= {name: i for i, name in enumerate(class_names)}

    class_index_by_label = {}
    unknown_names = []
    for label in {sample.label for sample in samples}:
        name = index.class_names[label] if index.class_names else label
        class_index = class_indices.get(name, class_indices.get(_normalize_class_name(name)))
        if class_index is None:
            unknown_names.append(repr(name))
        class_index_by_label[label] = class_index
    if unknown_names:
        unknown_text = shorten(", ".join(sorted(unknown_names)), 200)
        known_text = shorten(", ".join(map(repr, class_names)), 300)
        raise InputError(
            f"the model has no class {unknown_text} of {index.origin}; its classes are"
            f" {known_text}. Rename them, or exclude those images; for class directories, use"
            " 'data.source.ignore=[NAME]'"
        )
    return np.array([class_index_by_label[sample.label] for sample in samples])


def _normalize_class_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
