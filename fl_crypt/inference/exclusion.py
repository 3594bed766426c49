"""Excluding a model's training images, and other images of their patients, from an evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import numpy as np

from fl_crypt.data.groups import assign_group_ids
from fl_crypt.data.images.reader import ImageReader
from fl_crypt.data.index import Sample
from fl_crypt.inference.model import create_image_reader
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.runs.model_source import get_parent_run_directory
from fl_crypt.runs.training_index import TrainingIndex
from fl_crypt.system.errors import InputError

_EXCLUDE_CHOICES = ("patients", "images", "none")


class TrainingMatch(Enum):
    """How an image relates to the training data."""

    NONE = auto()
    IMAGE = auto()
    BLANK_IMAGE = auto()  # equal to a training image of one colour, which identifies no patient
    PATIENT = auto()


@dataclass(frozen=True)
class ExcludedCounts:
    """The numbers of excluded images. The field names are the keys of `Evaluation.excluded`."""

    training_images: int = 0
    images_of_training_patients: int = 0

    def format_notes(self) -> list[str]:
        """Return a sentence for each count that is not zero."""
        notes = []
        if self.training_images:
            notes.append(f"Excluded training images: {self.training_images:,}.")
        if self.images_of_training_patients:
            notes.append(
                "Excluded other images of training patients:"
                f" {self.images_of_training_patients:,}. If the same ids identify other people in"
                " this data, use --exclude images."
            )
        return notes


class TrainingImageFilter:
    """Recognises the training data of a run, and of the runs whose model it started from.

    Args:
        run: The run whose model is evaluated.
        reader: The reader of the pixels that are passed to `match_sample`.
        exclude: `patients`, `images` or `none`, as for `evaluate`.
        data_path: The evaluated data. If a directory in this path is named after one of the run's
            sites, the images' patient ids are taken to be that site's.

    Attributes:
        warnings: The reasons why some training images may not be excluded.

    Raises:
        InputError: `exclude` is invalid, or a run's training index cannot be loaded.
    """

    def __init__(
        self, run: TrainedRun, reader: ImageReader, exclude: str, data_path: str | None
    ) -> None:
        if exclude not in _EXCLUDE_CHOICES:
            raise InputError(f"--exclude takes {', '.join(_EXCLUDE_CHOICES)}, not {exclude!r}")
        self.warnings: list[str] = []
        self._excludes_patients = exclude == "patients"
        self._default_site = _find_site_in_path(run, data_path)
        self._run_index: TrainingIndex | None = None
        self._all_indexes: list[TrainingIndex] = []
        # Indexes whose pixels may differ from those of `reader`, with the reader that matches each.
        self._reread_indexes: list[tuple[ImageReader, TrainingIndex]] = []
        if exclude == "none":
            self.warnings.append("With --exclude none, training images may have been evaluated.")
            return

        self._run_index = self._load_index(run)
        if self._run_index and reader.file_range:
            self._add_reread_index(run, self._run_index)
        for ancestor_run in self._iterate_ancestor_runs(run):
            ancestor_index = self._load_index(ancestor_run)
            if ancestor_index:
                self._add_reread_index(ancestor_run, ancestor_index)

    def match_sample(self, sample: Sample, pixels: np.ndarray) -> TrainingMatch:
        """Compare `sample`, whose `pixels` are as the run stores them, with the training data."""
        if self._is_training_image(sample, pixels):
            is_blank = (pixels == pixels[0, 0]).all()
            return TrainingMatch.BLANK_IMAGE if is_blank else TrainingMatch.IMAGE
        if self._excludes_patients and self._is_training_patient(sample):
            return TrainingMatch.PATIENT
        return TrainingMatch.NONE

    def select_samples(
        self, samples: Sequence[Sample], matches: Sequence[TrainingMatch]
    ) -> tuple[np.ndarray, ExcludedCounts]:
        """Decide which samples are evaluated.

        With `exclude="patients"`, a match also excludes the other samples of its group.

        Args:
            samples: All samples of the evaluated split.
            matches: The result of `match_sample` for each.

        Returns:
            A boolean mask of the samples to evaluate, and the counts of the others.

        Raises:
            InputError: Every sample is excluded.
        """

        def get_mask(*kinds: TrainingMatch) -> np.ndarray:
            return np.array([match in kinds for match in matches], dtype=bool)

        is_excluded = ~get_mask(TrainingMatch.NONE)
        group_ids = assign_group_ids(samples) if self._excludes_patients else None
        if group_ids is not None:
            identifies_patient = get_mask(TrainingMatch.IMAGE, TrainingMatch.PATIENT)
            is_excluded |= np.isin(group_ids, group_ids[identifies_patient])

        image_count = int(get_mask(TrainingMatch.IMAGE, TrainingMatch.BLANK_IMAGE).sum())
        patient_image_count = int(is_excluded.sum()) - image_count
        if is_excluded.all():
            if patient_image_count:
                remedy = "if the same patient ids identify other people here, use --exclude images"
            else:
                remedy = "to measure the accuracy on training images, use --exclude none"
            raise InputError(
                f"no image is left to evaluate: {image_count:,} are training images, and"
                f" {patient_image_count:,} are other images of training patients. Name other data,"
                f" or {remedy}"
            )
        return ~is_excluded, ExcludedCounts(image_count, patient_image_count)

    def _is_training_image(self, sample: Sample, pixels: np.ndarray) -> bool:
        if self._run_index and self._run_index.has_image(pixels):
            return True
        for reader, index in self._reread_indexes:
            with suppress(InputError):  # a run did not train on an image that it cannot read
                if index.has_image(reader.read(sample.get_image_source(), sample.image)):
                    return True
        return False

    def _is_training_patient(self, sample: Sample) -> bool:
        return any(
            index.has_patient(site or self._default_site, patient_id)
            for index in self._all_indexes
            for site, patient_id in sample.patient_ids
        )

    def _load_index(self, run: TrainedRun) -> TrainingIndex | None:
        """Load and register the index of `run`. For a remote run, add a warning and return None."""
        run_path = run.directory.path
        if run.config.is_remote:
            self.warnings.append(
                f"The training images of {run_path.name!r} are at its sites, so they could not be"
                " excluded."
            )
            return None
        try:
            index = TrainingIndex.load(run.stored)
        except InputError as error:
            raise InputError(
                f"cannot determine which images {run_path} trained on: {error}. If the data has"
                " moved, run `fl-crypt resume RUN data.path=NEW`; if you know that these images"
                " and patients are new, use --exclude none"
            ) from error
        self._all_indexes.append(index)
        return index

    def _add_reread_index(self, run: TrainedRun, index: TrainingIndex) -> None:
        """Compare with `index` at the run's own size and pixel range, which accepts every file."""
        self._reread_indexes.append((create_image_reader(run, run.task.pixel_range), index))

    def _iterate_ancestor_runs(self, run: TrainedRun) -> Iterator[TrainedRun]:
        """Yield the run that `model.name` names, then the one that it started from, and so on."""
        visited_paths = {run.directory.path}
        while True:
            parent_path = get_parent_run_directory(run.config.model)
            if parent_path is None or parent_path in visited_paths:
                return
            visited_paths.add(parent_path)
            try:
                run = TrainedRun(RunDirectory(parent_path))
            except InputError:
                self.warnings.append(
                    f"The model started from the run {parent_path.name!r}, which can no longer be"
                    " read, so that run's training images could not be excluded."
                )
                return
            yield run


def _find_site_in_path(run: TrainedRun, data_path: str | None) -> str:
    """Return the innermost component of `data_path` that names one of the run's sites, or ""."""
    site_names = {client.get("site") for client in run.results["clients"]}
    path_components = Path(data_path or "").parts
    return next((name for name in reversed(path_components) if name in site_names), "")
