"""The description of the machine on which a benchmark runs."""

import torch

from fl_crypt.models.device import has_fast_bf16
from fl_crypt.system import environment


def has_cpu_bf16() -> bool:
    return has_fast_bf16(torch.device("cpu"))


def describe_machine() -> str:
    parts = [
        str(torch.cpu.get_capabilities().get("cpu_name")),
        f"cores={environment.count_usable_cores()}",
        "bf16" if has_cpu_bf16() else "no bf16",
    ]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    return ", ".join([*parts, f"torch {torch.__version__}"])
