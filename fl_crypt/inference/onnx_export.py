"""Exporting a model to ONNX, and verifying the file with ONNX Runtime."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fl_crypt.inference.model import InferenceModel
from fl_crypt.models.optimized_vit import OptimizedViT
from fl_crypt.seda.ensemble import Ensemble
from fl_crypt.system import files
from fl_crypt.system.errors import InputError, RunError, describe_error

ONNX_FILE = "model.onnx"
ONNX_INPUT_NAME = "images"
ONNX_OUTPUT_NAME = "logits"

# Relative to the largest logit. Rounding errors are far below it, and a wrong graph far above.
_RELATIVE_TOLERANCE = 1e-3
_MAX_CAUSE_LENGTH = 300


def export_onnx(model: InferenceModel, output_directory: Path) -> None:
    """Write `model.onnx`, which maps a normalised NCHW batch of any size to its logits.

    The file's metadata has the class names and the normalisation's mean and standard deviation.

    Raises:
        InputError: The model cannot be represented in ONNX.
        RunError: ONNX Runtime's logits differ from torch's.
    """
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    portable_hardware = replace(model.hardware, onednn=False)
    classifier = model.mode.classifier(model.stage, model.models, portable_hardware).eval()
    preprocessor = classifier.preprocess
    network = classifier.network
    if isinstance(network, Ensemble) and network.settings.vote == "random":
        raise InputError(
            "an ensemble with vote=random samples its voters on every call, which an ONNX export"
            " does not support"
        )
    if isinstance(network, OptimizedViT):
        network = network.vit

    # Tracing uses two images and verification three, which also tests the dynamic batch size.
    pixels = torch.rand(3, 3, *preprocessor.size, generator=torch.Generator().manual_seed(0))
    images = preprocessor(pixels)
    program = _trace_network(network, images[:2], model.display_name)

    ClearMetadataAndDocStringPass()(program.model)  # the exporter's metadata has local paths
    metadata = {
        "classes": model.run.task.classes,
        "mean": preprocessor.mean.flatten().tolist(),
        "std": preprocessor.std.flatten().tolist(),
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    onnx_path = output_directory / ONNX_FILE
    program.save(onnx_path)
    _verify_logits(onnx_path, network, images)

    for path in output_directory.glob(f"{ONNX_FILE}*"):  # weights over 2 GB are in a second file
        path.chmod(0o600)
        files.fsync_path(path)


def _trace_network(
    network: nn.Module, example_images: torch.Tensor, display_name: str
) -> "torch.onnx.ONNXProgram":
    try:
        with _suppress_warnings():
            program = torch.onnx.export(
                network,
                (example_images,),
                input_names=[ONNX_INPUT_NAME],
                output_names=[ONNX_OUTPUT_NAME],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe_error(error.__cause__ or error)[:_MAX_CAUSE_LENGTH]
        raise InputError(f"torch cannot export {display_name} to ONNX: {cause}") from error
    assert program is not None
    return program


@torch.no_grad()
def _verify_logits(onnx_path: Path, network: nn.Module, images: torch.Tensor) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx_path, providers=["CPUExecutionProvider"])
    (actual_logits,) = session.run([ONNX_OUTPUT_NAME], {ONNX_INPUT_NAME: images.numpy()})
    expected_logits = network(images).numpy()
    max_difference = np.abs(actual_logits - expected_logits).max()
    tolerance = _RELATIVE_TOLERANCE * max(1, np.abs(expected_logits).max())
    if not max_difference <= tolerance:  # this form also rejects NaN
        raise RunError(
            f"ONNX Runtime's logits differ from torch's by {max_difference:.2g}, above the"
            f" tolerance of {tolerance:.2g}; nothing was written"
        )


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings about torch's internals, on which a user cannot act."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
