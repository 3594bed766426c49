"""Evaluating a finished run's model on labelled images."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from fl_crypt.config.schema import DataConfig
from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.data.groups import assign_group_ids
from fl_crypt.data.images.decode import read_in_parallel
from fl_crypt.data.images.reader import ImageReader
from fl_crypt.data.index import Sample
from fl_crypt.inference.datasets import (
    build_data_config,
    list_external_images,
    load_held_out_images,
)
from fl_crypt.inference.exclusion import ExcludedCounts, TrainingImageFilter, TrainingMatch
from fl_crypt.inference.model import InferenceModel, create_image_reader, load_finished_run
from fl_crypt.inference.results import Evaluation
from fl_crypt.metrics.estimation import MetricEstimator
from fl_crypt.reporting.model_warnings import BaselineCheck
from fl_crypt.runs.client_names import format_client_name, resolve_client_id
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.runs.training_index import TrainingIndex
from fl_crypt.system import environment, files, progress
from fl_crypt.system.errors import InputError
from fl_crypt.system.process_state import restore_process_state

_SPLIT_DESCRIPTIONS = {
    "test": "test images",
    "val": "validation images",
    "train": "training images",
    "all": "images",
}


@dataclass(frozen=True)
class _LabelledLogits:
    """A model's logits for labelled images.

    Attributes:
        description: A phrase that states which model ran on which images.
        logits: Shape (images, classes).
        labels: The true class index of each image.
        group_ids: The patient or group of each image, or None if the images are independent.
        warnings: For `Evaluation.warnings`.
        notes: For `Evaluation.notes`.
        image_names: Empty for a run's own images, whose names it does not store.
        excluded: The numbers of images that were excluded as training data.
    """

    description: str
    logits: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray | None
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    image_names: list[str] = field(default_factory=list)
    excluded: ExcludedCounts = field(default_factory=ExcludedCounts)


@restore_process_state()
def evaluate(
    run_dir: str | Path,
    data: str | Path | None = None,
    output: str | Path | None = None,
    *,
    overrides: Sequence[str] = (),
    split: str | None = None,
    model: str = "vit",
    client: int | str | None = None,
    device: str = "auto",
    pixel_range: Sequence[float] | None = None,
    exclude: str = "patients",
) -> Evaluation:
    """Evaluate a finished run's model on labelled images, with 95% confidence intervals.

    Each image is preprocessed exactly as the run's own images were, and classes are matched by
    name. Images in `data` that the model was trained on, and other images of their patients, are
    excluded and counted.

    Args:
        run_dir: A finished run's directory.
        data: Class directories, a label table, or any other dataset that a run reads. None is the
            run's own test images, even if the run evaluated validation images.
        output: A new directory for a report with ROC curves, and CSV files.
        overrides: How to read `data`, as for a run, such as `["data.source.label_column=dx"]`.
        split: `test`, `val`, `train` or `all`. By default, the first of these that `data` has.
        model: `vit`, or for a run that has them, `ensemble`, `student` or `blind`.
        client: A client's id, or its site's name. Its personalised model is used if it has one,
            and without `data`, only its own test images.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        pixel_range: The values of black and white, such as `(0, 4095)`, in files of more than
            8 bits that declare no bit depth. By default it is the model's range, and a file
            that does not fit it is rejected.
        exclude: What to exclude from `data`: `patients` for training images and other images of
            their patients; `images` for training images alone, if equal patient ids in `data`
            identify other people; or `none`.

    Returns:
        The metrics, overall and by class.

    Raises:
        InputError: The data cannot be read, has a class that the model lacks, or consists only of
            training data; or `output` is not empty.
    """
    run = load_finished_run(run_dir, model)
    data_config = None
    if data is not None or overrides:
        data_config = build_data_config(run, data, overrides)
    elif exclude != "patients":
        raise InputError(f"--exclude {exclude} applies only to external data; name that data too")
    elif pixel_range is not None:
        raise InputError("--pixel-range applies only to external data; name that data too")
    reader = create_image_reader(run, pixel_range)

    output_directory = None if output is None else Path(output).expanduser()
    if output_directory:
        _validate_output_directory(output_directory, run.config.data, data_config)
    with (
        files.write_directory_atomically(output_directory) if output_directory else nullcontext()
    ) as report_directory:
        if data_config:
            inference_model = InferenceModel.load(run, model, client, device)
            outputs = _predict_external_images(inference_model, reader, data_config, split, exclude)
        else:
            outputs = _predict_held_out_images(run, model, client, device, split)
        evaluation = _build_evaluation(outputs, run.task.classes)
        if report_directory:
            from fl_crypt.inference import report  # matplotlib takes a second to import

            report.write_report(evaluation, report_directory)
            if outputs.image_names:
                report.write_private_predictions(
                    outputs.image_names,
                    outputs.logits,
                    outputs.labels,
                    run.task.classes,
                    report_directory,
                )
    return evaluation


def _validate_output_directory(output_directory: Path, *data_configs: DataConfig | None) -> None:
    """Reject a directory inside a dataset, whose reader would index the report's figures."""
    for data_config in data_configs:
        data_path = data_config.path if data_config else None
        if data_path and output_directory.resolve().is_relative_to(data_path):
            raise InputError(
                f"{output_directory} would be read as data; name a directory outside {data_path}"
                " with -o"
            )


def _predict_external_images(
    model: InferenceModel,
    reader: ImageReader,
    data_config: DataConfig,
    split_name: str | None,
    exclude: str,
) -> _LabelledLogits:
    cache_directory = files.create_private_directory(environment.get_cache_directory())
    image_filter = TrainingImageFilter(model.run, reader, exclude, data_config.path)
    with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
        images = list_external_images(model.run, data_config, split_name, Path(temporary_directory))
        matches, logit_batches = _predict_unmatched(model, reader, image_filter, images.samples)

    # An image that matched nothing is still excluded if another image of its group matched.
    is_selected, excluded_counts = image_filter.select_samples(images.samples, matches)
    has_logits = np.array([match is TrainingMatch.NONE for match in matches])
    samples = list(compress(images.samples, is_selected))
    dataset_name = Path(data_config.path).name if data_config.path else data_config.name
    images_description = f"{len(samples):,} {_SPLIT_DESCRIPTIONS[images.split_name]}"
    return _LabelledLogits(
        description=f"{model.display_name} on {images_description} from {dataset_name!r}",
        logits=np.concatenate(logit_batches)[is_selected[has_logits]],
        labels=images.labels[is_selected],
        group_ids=assign_group_ids(samples),
        warnings=image_filter.warnings,
        notes=excluded_counts.format_notes() + images.notes,
        image_names=[str(sample.image) for sample in samples],
        excluded=excluded_counts,
    )


def _predict_unmatched(
    model: InferenceModel,
    reader: ImageReader,
    image_filter: TrainingImageFilter,
    samples: list[Sample],
) -> tuple[list[TrainingMatch], list[np.ndarray]]:
    """Return each sample's match, and the logits of the unmatched ones in batches, in one pass."""
    matches = []

    def read_sample(sample: Sample) -> tuple[np.ndarray, TrainingMatch]:
        pixels = reader.read(sample.get_image_source(), sample.image)
        return pixels, image_filter.match_sample(sample, pixels)

    def iterate_unmatched_images() -> Iterator[np.ndarray]:
        for pixels, match in read_in_parallel(read_sample, samples):
            matches.append(match)
            if match is TrainingMatch.NONE:
                yield pixels

    progress.get_reporter().start_task("Evaluating", len(samples))
    logit_batches = list(model.predict_batches(iterate_unmatched_images()))
    return matches, logit_batches


def _predict_held_out_images(
    run: TrainedRun, stage: str, client: int | str | None, device: str, split_name: str | None
) -> _LabelledLogits:
    """Run each client's model on that client's images, for all clients or only for `client`."""
    selected_id = None if client is None else resolve_client_id(run.results, client)
    is_personalized = run.results.get("personal")
    global_model = None if is_personalized else InferenceModel.load(run, stage, None, device)

    images = load_held_out_images(run, split_name)
    splits_by_client = {
        client_id: client_split
        for client_id, client_split in enumerate(images.client_splits)
        if len(client_split) and selected_id in (None, client_id)
    }
    split_description = _SPLIT_DESCRIPTIONS[images.split_name]
    owner_name = "the run" if selected_id is None else format_client_name(run.results, selected_id)
    if not splits_by_client:
        raise InputError(
            f"{owner_name} has no {split_description}; name the labelled data to evaluate"
        )
    splits = list(splits_by_client.values())
    labels = np.concatenate([client_split.labels for client_split in splits])

    progress.get_reporter().start_task("Evaluating", len(labels))
    client_logits = []
    for client_id, client_split in splits_by_client.items():
        model = global_model or InferenceModel.load(run, stage, client_id, device)
        client_logits.append(model.predict_split(client_split))
        progress.get_reporter().advance(len(client_split))

    if is_personalized and selected_id is None:
        subject = "the clients' personalised models, each on its own part of"
    else:
        subject = f"{model.display_name} on"
    group_ids = [client_split.groups for client_split in splits if client_split.groups is not None]
    return _LabelledLogits(
        description=f"{subject} the {len(labels):,} {split_description} of {owner_name}",
        logits=np.concatenate(client_logits),
        labels=labels,
        group_ids=np.concatenate(group_ids) if group_ids else None,
        warnings=images.warnings + _list_overlap_warnings(images.shards, splits),
    )


def _list_overlap_warnings(shards: list[Dataset], evaluated_splits: list[Split]) -> list[str]:
    """Warn of training data in a run's own split, which is evaluated without exclusions."""
    index = TrainingIndex.from_shards(shards)
    overlap_count = sum(map(index.count_overlap, evaluated_splits))
    if not overlap_count:
        return []
    return [
        f"The run's split has {overlap_count:,} evaluated images that are duplicates of training"
        " images, or belong to training patients. Name the run's data in the command to exclude"
        " them."
    ]


def _build_evaluation(outputs: _LabelledLogits, class_names: tuple[str, ...]) -> Evaluation:
    if not np.isfinite(outputs.logits).all():
        raise InputError("the model's logits contain NaN or infinity, so it cannot be evaluated")
    estimator = MetricEstimator(outputs.logits, outputs.labels, outputs.group_ids)
    class_counts = np.bincount(outputs.labels, minlength=len(class_names))
    label_pairs = zip(outputs.labels.tolist(), estimator.predicted_labels.tolist(), strict=True)
    confusion_cells = [(*label_pair, count) for label_pair, count in Counter(label_pairs).items()]

    notes = list(outputs.notes)
    if outputs.group_ids is not None:
        group_count = len(np.unique(outputs.group_ids))
        notes.append(
            f"The intervals treat the images as clusters of {group_count:,} patients or groups."
        )
    absent_class_count = int((class_counts == 0).sum())
    if absent_class_count:
        notes.append(
            f"{absent_class_count:,} of the model's {len(class_names):,} classes have no image in"
            " this data."
        )
    baseline_check = BaselineCheck.from_confusion(confusion_cells, class_names)

    confusion_by_name = {
        (class_names[true_label], class_names[predicted_label]): count
        for true_label, predicted_label, count in confusion_cells
    }
    return Evaluation(
        summary=f"{outputs.description[0].upper()}{outputs.description[1:]}.",
        classes=class_names,
        examples=dict(zip(class_names, class_counts.tolist(), strict=True)),
        metrics=estimator.estimate_overall_metrics(),
        by_class={
            name: estimator.estimate_class_metrics(index) for index, name in enumerate(class_names)
        },
        confusion=Counter(confusion_by_name),
        notes=notes,
        warnings=[*outputs.warnings, *baseline_check.list_warnings("The model")],
        excluded=asdict(outputs.excluded),
        _estimator=estimator,
    )
