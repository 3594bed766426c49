"""Client modes that raise, modify the data directory, block, or misuse the device."""

import errno
import os
from pathlib import Path

import torch
from helpers import wait_until
from PIL import Image

from clients.plain import PlainClient

PATIENT_FILE = "tumour/patient0421/DOE_JANE_1961-03-04.png"

EXCEPTIONS = {
    "value": ValueError(PATIENT_FILE),
    "exit": SystemExit(PATIENT_FILE),
    "memory": MemoryError(PATIENT_FILE),
    "cuda": torch.OutOfMemoryError(f"CUDA out of memory. {PATIENT_FILE}"),
    "disk": OSError(errno.ENOSPC, "No space left on device", PATIENT_FILE),
}

# Operations that succeed on the CPU and raise on an accelerator.
DEVICE_FAULTS = {
    "two_devices": lambda weight: weight + torch.ones(weight.shape),
    "generator": lambda weight: torch.rand(3, device=weight.device, generator=torch.Generator()),
    "numpy": lambda weight: weight.detach().numpy(),
    "float64": lambda weight: weight.double(),
}


def modify_data_files(directory):
    """Add, overwrite and delete images in each class directory."""
    for class_directory in Path(directory).iterdir():
        first_path, second_path, *_ = sorted(class_directory.rglob("*.png"))
        Image.new("RGB", (8, 8), (1, 2, 3)).save(first_path)
        second_path.unlink()
        for index in range(7):
            Image.new("RGB", (8, 8), (9, index, 200)).save(first_path.with_name(f"!{index}.png"))


class RaisingMode(PlainClient):
    """Client 0 raises `EXCEPTIONS[kind]`."""

    def __init__(self, config, kind: str = "value"):
        super().__init__(config)
        self.kind = kind

    def train(self, local_round):
        if local_round.client == 0:
            raise EXCEPTIONS[self.kind]
        return super().train(local_round)


class LeakingMode(RaisingMode):
    """Makes its process send the exception's text, to check that a test would detect that."""

    def train(self, local_round):
        from flwr.app import Error, Message

        import clients.app

        clients.app.create_error_reply = lambda request, code: Message(
            Error(int(code), PATIENT_FILE), reply_to=request
        )
        return super().train(local_round)


class DataChangingMode(PlainClient):
    """In round 1, client 0 changes the files at its `data.path`."""

    supports_pooling = True

    def __init__(self, config):
        super().__init__(config)
        self.directory = config.data.path

    def train(self, local_round):
        if (local_round.client, local_round.number) == (0, 1):
            modify_data_files(self.directory)
        return super().train(local_round)


class BlockingMode(PlainClient):
    """In round 1, each client writes `directory/N.pid` and waits for `directory/release`.

    In every round, it writes its number of training images to `directory/N.count`.
    """

    def __init__(self, config, directory: str):
        super().__init__(config)
        self.directory = Path(directory)

    def train(self, local_round):
        (self.directory / f"{local_round.client}.count").write_text(str(len(local_round.data)))
        if local_round.number == 1:
            (self.directory / f"{local_round.client}.pid").write_text(str(os.getpid()))
            wait_until((self.directory / "release").exists, timeout=600)
        return super().train(local_round)


class DeviceFaultMode(PlainClient):
    """Applies `DEVICE_FAULTS[fault]` to a parameter before training."""

    def __init__(self, config, fault: str):
        super().__init__(config)
        self.fault = DEVICE_FAULTS[fault]

    def train(self, local_round):
        self.fault(next(local_round.models.parameters()))
        return super().train(local_round)
