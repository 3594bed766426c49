"""Loading a finished run's model for inference, and the image reader that matches it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from fl_crypt.data.dataset import Split
from fl_crypt.data.images.bit_depth import parse_pixel_range
from fl_crypt.data.images.legacy import get_inference_reader_version
from fl_crypt.data.images.reader import ImageReader
from fl_crypt.models.device import Hardware, configure_process, select_inference_hardware
from fl_crypt.modes import VIT, ClientMode, load_mode
from fl_crypt.runs.client_names import format_client_choices, format_client_name, resolve_client_id
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.runs.model_source import validate_finished_run
from fl_crypt.runs.results import get_stage_display_name
from fl_crypt.runs.sweep_directory import is_sweep
from fl_crypt.system.errors import InputError


@dataclass(frozen=True)
class InferenceModel:
    """The model of one stage of a run, on the inference device.

    Attributes:
        run: The run that trained the model.
        stage: The model's stage, such as `vit` or `student`.
        client_id: The client whose personalised model this is, or None for the global model.
        models: The models of the run's stages.
        mode: The client mode that runs them.
        hardware: The inference device.
    """

    run: TrainedRun
    stage: str
    client_id: int | None
    models: nn.ModuleDict
    mode: ClientMode
    hardware: Hardware

    @classmethod
    def load(cls, run: TrainedRun, stage: str, client: int | str | None, device: str) -> Self:
        """Load the model that `client` uses, which is the global one unless the run personalises.

        Args:
            run: A finished run.
            stage: One of the run's stages.
            client: A client's id or its site's name, or None.
            device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.

        Raises:
            InputError: `client` is unknown, or is None and the run's models are personalised.
        """
        client_id = None if client is None else resolve_client_id(run.results, client)
        if not run.results.get("personal"):
            client_id = None
            models = run.load_models(only_vit=stage == VIT)
        elif client_id is not None:
            models = run.load_personalized_models(client_id)
        else:
            raise InputError(
                "each client of this run has a personalised model; choose one with --client"
                f" {format_client_choices(run.results)}"
            )

        hardware = select_inference_hardware(device)
        configure_process(hardware)
        required_models = models[VIT] if stage == VIT else models
        required_models.to(hardware.device)
        # Adapters are already merged, and train.mode=head would cache the features of every image.
        train_config = replace(run.config.train, mode="full")
        mode = load_mode(replace(run.config, train=train_config))
        return cls(run, stage, client_id, models, mode, hardware)

    @property
    def display_name(self) -> str:
        """The model's name within a sentence, such as "the student"."""
        if self.client_id is not None:
            client_name = format_client_name(self.run.results, self.client_id)
            return f"the personalised model of {client_name}"
        return f"the {get_stage_display_name(self.stage)}"

    @torch.no_grad()
    def predict_split(self, split: Split) -> np.ndarray:
        """Return the logits of `split`, computed in fp32 as in the run's final evaluation."""
        with self.hardware.use_full_precision():
            return self.mode.predict(self.stage, self.models, split, self.hardware).numpy()

    def predict_batches(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the logits of uint8 images at the run's stored size, one batch at a time."""
        remaining_images = iter(images)
        while batch := list(islice(remaining_images, self.hardware.eval_batch_size)):
            indices = np.arange(len(batch))
            dummy_labels = np.zeros_like(indices)
            yield self.predict_split(Split(np.stack(batch), indices, dummy_labels))


def load_finished_run(run_dir: str | Path, stage: str) -> TrainedRun:
    """Open a run for reading, without its lock.

    Raises:
        InputError: `run_dir` is not a finished run, or the run has no model for `stage`.
    """
    if is_sweep(run_dir):
        raise InputError(f"{run_dir} contains a sweep; name the directory of one of its jobs")
    run = TrainedRun(RunDirectory(run_dir))
    validate_finished_run(run.stored)
    stage_names = [run_stage.name for run_stage in run.mode.stages()]
    if stage not in stage_names:
        raise InputError(f"the run has no model {stage!r}; --model takes {', '.join(stage_names)}")
    return run


def create_image_reader(run: TrainedRun, pixel_range: Sequence[float] | None) -> ImageReader:
    """Return a reader that gives images the size and bit depth at which `run` stored its own.

    Args:
        run: The run whose model will classify the images.
        pixel_range: The user's (low, high) for high bit depth files that declare no range, or None.
    """
    return ImageReader(
        size=run.task.image_shape[:2],
        model_range=run.task.pixel_range or run.config.data.source.get("pixel_range"),
        reader_version=get_inference_reader_version(run.config.data),
        file_range=parse_pixel_range(pixel_range),
    )
