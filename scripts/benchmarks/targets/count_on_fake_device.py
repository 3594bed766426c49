"""Run an fl-crypt command on the fake CUDA device, and write its counts for each round as JSON.

python -m targets.count_on_fake_device cuda OUTPUT ARGUMENT...

PYTHONPATH must have tests/support, and the revision of fl-crypt to run.
"""

import json
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import fake_device
import torch


def patch_hardware_module() -> None:
    """Do what `fake_device.patch_device_selection` does, in revisions with `models.hardware`."""
    hardware: Any = import_module("fl_crypt.models.hardware")
    choose_device = hardware.choose_device
    set_up = hardware._set_up

    def set_up_fake_device(*args: Any, **kwargs: Any) -> Any:
        selected = set_up(*args, **kwargs)
        is_fake = selected.device == fake_device.DEVICE
        return replace(selected, resident_bytes=1 << 30) if is_fake else selected

    hardware.choose_device = lambda name: (
        fake_device.DEVICE if name == "auto" else choose_device(name)
    )
    hardware._set_up = set_up_fake_device


def main() -> None:
    _, _, output_path, *arguments = sys.argv
    _library = fake_device.register_kernels()  # the kernels stay registered while this lives
    try:
        fake_device.patch_device_selection()
    except ImportError:
        patch_hardware_module()
    torch.autograd.set_multithreading_enabled(False)
    result = fake_device.run_command(arguments)
    if result["code"]:
        sys.exit(result["output"])
    Path(output_path).write_text(json.dumps(result["rounds"]))


if __name__ == "__main__":
    main()
