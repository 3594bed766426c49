"""The README.md of an unsealed export: the model's training, its metrics, and usage examples."""

from importlib.metadata import version
from typing import Any

from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.inference.model import InferenceModel
from fl_crypt.inference.onnx_export import ONNX_FILE, ONNX_INPUT_NAME, ONNX_OUTPUT_NAME
from fl_crypt.metrics import classification
from fl_crypt.modes import VIT
from fl_crypt.reporting.formatting import METRIC_FORMATS, format_percent
from fl_crypt.reporting.html import Table
from fl_crypt.reporting.markup import render_markdown
from fl_crypt.reporting.metrics import get_scored_split
from fl_crypt.reporting.tables import list_privacy_notes
from fl_crypt.runs.results import has_partial_confusion

_HEADER_TEMPLATE = """\
---
pipeline_tag: image-classification
library_name: {library}
---

# Model card

An image classifier that was trained by federated learning with fl-crypt.

**These weights are not sealed and not encrypted.** Anyone who has this directory can run the model,
copy it, and attack it for information about its training images.
"""

_PREPROCESSING_TEMPLATE = """\
## Usage

Run this in the model's directory. For an 8-bit image, `preprocess_image` equals the run's
preprocessing, up to rounding.

```python
import numpy as np
import torch
from PIL import Image, ImageOps


def preprocess_image(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    resized = image.resize(({stored_size[1]}, {stored_size[0]}), Image.Resampling.BICUBIC)
    pixels = torch.tensor(np.array(resized)).permute(2, 0, 1)[None] / 255
    pixels = torch.nn.functional.interpolate(pixels, {input_size}, mode="bicubic", antialias=True)
    mean = torch.tensor({mean})[:, None, None]
    std = torch.tensor({std})[:, None, None]
    return (pixels - mean) / std
```
"""

_TIMM_EXAMPLE = """\
```python
import timm

model = timm.create_model("local-dir:.", pretrained=True).eval()
logits = model(preprocess_image("image.jpg"))
print(model.pretrained_cfg["label_names"][logits.argmax()])
```
"""

_ONNX_EXAMPLE = f"""\
```python
import json

import onnxruntime

session = onnxruntime.InferenceSession("{ONNX_FILE}")
images = preprocess_image("image.jpg").numpy()
(logits,) = session.run(["{ONNX_OUTPUT_NAME}"], {{"{ONNX_INPUT_NAME}": images}})
print(json.loads(session.get_modelmeta().custom_metadata_map["classes"])[logits.argmax()])
```
"""

_LIMITATIONS = """\
## Limitations

The metrics were measured on images from the same sources as the training images, and may not hold
for others. The model predicts one of its classes for any input. The licence of the checkpoint that
it started from, and the terms of its training data, apply to it.
"""


def render_model_card(model: InferenceModel, *, for_timm: bool, for_onnx: bool) -> str:
    """Return the model card as Markdown. It contains no local path and no image name.

    Args:
        model: The exported model.
        for_timm: Include an example that loads the model with timm.
        for_onnx: Include an example that loads it with ONNX Runtime.
    """
    preprocessor = model.mode.classifier(model.stage, model.models, model.hardware).preprocess
    stored_size = model.run.task.image_shape[:2]
    input_size = tuple(preprocessor.size)
    sections = [
        _HEADER_TEMPLATE.format(library="timm" if for_timm else "onnx"),
        _PREPROCESSING_TEMPLATE.format(
            stored_size=stored_size,
            input_size=input_size,
            mean=[round(value, 8) for value in preprocessor.mean.flatten().tolist()],
            std=[round(value, 8) for value in preprocessor.std.flatten().tolist()],
        ),
    ]
    if for_timm:
        sections.append(_TIMM_EXAMPLE)
    if for_onnx:
        sections.append(_ONNX_EXAMPLE)

    confusion = _get_confusion(model)
    tables = [
        _build_training_table(model),
        _build_metrics_table(model, confusion),
        _build_class_table(model, confusion),
    ]
    sections += [
        _format_input_notes(model, timm_transform_differs=for_timm and stored_size != input_size),
        "\n## Training and metrics\n",
        render_markdown(tables),
        _LIMITATIONS,
    ]
    return "\n".join(sections)


def _format_input_notes(model: InferenceModel, *, timm_transform_differs: bool) -> str:
    sentences = ["DICOM files and high bit depth images must be converted to 8 bits first."]
    pixel_range = model.run.task.pixel_range
    if pixel_range:
        low, high = pixel_range
        sentences.append(
            f"For files that declared no window or range, the run mapped {low:g} to black and"
            f" {high:g} to white."
        )
    if timm_transform_differs:
        sentences.append("timm's own transform resizes only once, so it gives different pixels.")
    return " ".join(sentences)


def _build_training_table(model: InferenceModel) -> Table:
    config = model.run.config
    results = model.run.results
    vit: Any = model.models[VIT]
    if not config.model.pretrained:
        initial_weights = "random weights"
    elif config.model.name.startswith(LOCAL_MODEL_PREFIX):
        initial_weights = "a local model"
    else:
        initial_weights = config.model.name
    train_example_count = sum(client["train_examples"] for client in results["clients"])
    round_count = sum(round_result["stage"] == model.stage for round_result in results["rounds"])

    rows: list[list[Any]] = [
        ["model", model.display_name],
        ["the ViT's architecture", vit.pretrained_cfg["architecture"]],
        ["the ViT started from", initial_weights],
        ["clients", len(results["clients"])],
        ["training images", f"{train_example_count:,}"],
        ["rounds", round_count],
    ]
    if results.get("kept_round") is not None:
        rows.append(["best round", results["kept_round"]])
    rows.append(["strategy", str(config.strategy["_target_"]).rpartition(".")[2]])
    if "head_start" in results:
        rows.append(["round 0", "LDA head (train.head_start)"])
    rows += [
        ["train.mode", config.train.mode],
        ["the run's model_sha256", results["model_sha256"][:16]],
        # `runs.privacy_record` recognises an exported model by the text of this row.
        ["exported by", f"fl-crypt {version('fl-crypt')}"],
    ]
    return Table("Training", ["setting", "value"], rows, note=_format_privacy_note(model))


def _format_privacy_note(model: InferenceModel) -> str:
    results = model.run.results
    notes = list_privacy_notes(results)
    if not results.get("privacy"):
        notes.insert(0, "It was trained without differential privacy.")
    elif model.client_id is not None and not model.run.config.privacy:
        notes = ["The run's epsilon is for the global model, and does not cover this one."]
    return " ".join(notes)


def _build_metrics_table(model: InferenceModel, confusion: classification.Confusion) -> Table:
    results = model.run.results
    if model.client_id is None:
        accuracy = results["models"][model.stage]["plain_accuracy"]
        example_count = sum(client["test_examples"] for client in results["clients"])
    else:
        client_results = results["clients"][model.client_id]
        accuracy = client_results["plain_accuracy"]
        example_count = client_results["test_examples"]

    metrics = {"accuracy": accuracy}
    if confusion:
        metrics |= classification.compute_balanced_metrics(confusion)
        example_count = sum(count for *_, count in confusion)
    rows = [
        [METRIC_FORMATS[name].name, METRIC_FORMATS[name].format_value(value)]
        for name, value in metrics.items()
    ]
    split_name = get_scored_split(results, model.run.config)
    return Table(f"Metrics on {example_count:,} {split_name} images", ["metric", "value"], rows)


def _build_class_table(model: InferenceModel, confusion: classification.Confusion) -> Table:
    class_metrics = classification.compute_class_metrics(confusion)
    headers = ["class", "output", "recall"] if class_metrics else ["class", "output"]
    rows = []
    for class_index, class_name in enumerate(model.run.task.classes):
        row = [class_name, class_index]
        if class_metrics:
            row.append(format_percent(class_metrics.get(class_index, {}).get("recall")))
        rows.append(row)
    return Table("Classes", headers, rows)


def _get_confusion(model: InferenceModel) -> classification.Confusion:
    """Return the confusion matrix if it covers the same images as the accuracy, else an empty one.

    The stored matrix pools all personalised models. In a run of an earlier release it may also lack
    a client that the encrypted evaluation, which gives the accuracy, includes.
    """
    results = model.run.stored.results
    is_encrypted = results["models"][model.stage]["encrypted"]
    if model.client_id is not None or (
        is_encrypted and has_partial_confusion(results, model.stage)
    ):
        return []
    return results.get("confusion", {}).get(model.stage, [])
