"""The job, initial model and metrics file of both baselines. It imports nothing from fl-crypt."""

import json
import os
import time
from functools import cache
from pathlib import Path
from typing import Any

import timm
from torchvision import transforms

BATCH_SIZE = 8
MOMENTUM = 0.9
DIRECTORY_VARIABLE = "BASELINE_DIRECTORY"
JOB_FILE = "job.json"
METRICS_FILE = "metrics.jsonl"
LORA_FILE = "lora.pt"


def get_job_directory() -> Path:
    """Return the directory into which the launcher wrote the job and the clients' images."""
    return Path(os.environ[DIRECTORY_VARIABLE])


@cache
def load_job() -> dict[str, Any]:
    return json.loads((get_job_directory() / JOB_FILE).read_text())


def create_initial_model() -> Any:
    """Return the model with fl-crypt's initial weights, which the launcher saved."""
    return timm.create_model(load_job()["model"], pretrained=True)


def create_image_transform(pretrained_config: dict[str, Any]) -> transforms.Compose:
    size = pretrained_config["input_size"][1:]
    return transforms.Compose(
        [
            transforms.Resize(size, transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(pretrained_config["mean"], pretrained_config["std"]),
        ]
    )


def record_metrics(accuracy: float, loss: float) -> None:
    """Append a round's test metrics, timed by the monotonic clock that all processes share."""
    with (get_job_directory() / METRICS_FILE).open("a") as file:
        print(json.dumps([time.monotonic(), accuracy, loss]), file=file)
