"""Classifying image files with a finished run's model."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from fl_crypt.data.images.decode import read_in_parallel
from fl_crypt.data.images.discovery import expand_image_paths
from fl_crypt.data.images.reader import ImageReader
from fl_crypt.handover.predictions import open_csv_writer
from fl_crypt.inference.model import InferenceModel, create_image_reader, load_finished_run
from fl_crypt.inference.results import Classified
from fl_crypt.system import files, progress
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger
from fl_crypt.system.process_state import restore_process_state

_UNREADABLE_LABEL = "(unreadable)"


@restore_process_state()
def classify(
    run_dir: str | Path,
    images: str | Path | Sequence[str | Path],
    output: str | Path | BinaryIO | None = None,
    *,
    model: str = "vit",
    client: int | str | None = None,
    device: str = "auto",
    keep: bool = True,
    pixel_range: Sequence[float] | None = None,
) -> list[Classified]:
    """Classify image files, or directories of them, with a finished run's model.

    Each image is preprocessed exactly as the run's own images were.

    Args:
        run_dir: A finished run's directory.
        images: A file or a directory, or a list of them.
        output: A new CSV file, or an open binary file, which receives one row per image.
        model: `vit`, or for a run that has them, `ensemble`, `student` or `blind`.
        client: The id or site name of the client whose personalised model is used.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        keep: False returns an empty list, so that no image's result stays in memory.
        pixel_range: The values of black and white, such as `(0, 4095)`, in files of more than
            8 bits that declare no bit depth. By default it is the model's range, and a file
            that does not fit it is rejected.

    Returns:
        A result for each image, in the order of `images`. A directory's files are sorted by name.

    Raises:
        InputError: An image cannot be read. With `output` and several images, the file is
            completed first, and the rows of such images have the label `(unreadable)`.
    """
    if isinstance(output, str | Path):
        output = Path(output).expanduser()
        files.validate_new_file(output)
    run = load_finished_run(run_dir, model)
    image_paths = expand_image_paths(images)
    reader = create_image_reader(run, pixel_range)
    inference_model = InferenceModel.load(run, model, client, device)

    results = []
    unreadable_count = 0
    with nullcontext() if output is None else open_csv_writer(output) as writer:
        for path, result in _classify_files(inference_model, reader, image_paths):
            if isinstance(result, InputError):
                if writer is None or len(image_paths) == 1:
                    raise result
                logger.warning("%s", result)
                unreadable_count += 1
                writer.write_row(_build_unreadable_row(path, run.task.classes))
                continue
            if keep:
                results.append(result)
            if writer is not None:
                writer.write_row(build_csv_row(result))
    if unreadable_count:
        raise InputError(
            f"{unreadable_count:,} of {len(image_paths):,} images could not be read. The table is"
            f" complete, and their label in it is {_UNREADABLE_LABEL}"
        )
    return results


def build_classified(image_name: str, logits: np.ndarray, class_names: Sequence[str]) -> Classified:
    """Return the result for one image, whose `logits` are in the order of `class_names`."""
    probabilities = torch.from_numpy(logits).double().softmax(dim=0).tolist()
    class_index = int(logits.argmax())
    return Classified(
        image=image_name,
        label=class_names[class_index],
        probability=probabilities[class_index],
        probabilities=dict(zip(class_names, probabilities, strict=True)),
    )


def build_csv_row(result: Classified) -> dict[str, Any]:
    """Return the CSV row of `result`, with probabilities rounded to six significant digits."""
    rounded = {name: float(f"{value:.6g}") for name, value in result.probabilities.items()}
    return _build_row(result.image, result.label, rounded[result.label], rounded)


def _build_unreadable_row(path: Path, class_names: Sequence[str]) -> dict[str, Any]:
    return _build_row(str(path), _UNREADABLE_LABEL, None, dict.fromkeys(class_names))


def _build_row(
    image_name: str, label: str, probability: float | None, probabilities: dict[str, Any]
) -> dict[str, Any]:
    class_columns = {f"probability_{name}": value for name, value in probabilities.items()}
    return {"image": image_name, "label": label, "probability": probability, **class_columns}


def _classify_files(
    model: InferenceModel, reader: ImageReader, paths: list[Path]
) -> Iterator[tuple[Path, Classified | InputError]]:
    """Yield each path with its result or its read error. Decoding overlaps with inference."""

    def try_read(path: Path) -> tuple[Path, np.ndarray | InputError]:
        try:
            return path, reader.read(path, path)
        except InputError as error:
            return path, error

    progress.get_reporter().start_task("Classifying", len(paths))
    decoded_files = read_in_parallel(try_read, paths)
    while batch := list(islice(decoded_files, model.hardware.eval_batch_size)):
        readable_images = [image for _, image in batch if isinstance(image, np.ndarray)]
        logit_rows = chain.from_iterable(model.predict_batches(readable_images))
        for path, image in batch:
            if isinstance(image, InputError):
                yield path, image
            else:
                yield path, build_classified(str(path), next(logit_rows), model.run.task.classes)
