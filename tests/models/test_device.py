"""Device selection on a machine with two GPUs, which are mocked in `torch.cuda`."""

from contextlib import contextmanager

import pytest
import torch

from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.device import _probe_device, select_device, select_hardware
from fl_crypt.system.errors import InputError


class FakeCuda:
    """Two GPUs. As in torch, seeding and the bf16 query apply to the current device."""

    PATCHED_NAMES = (
        "device_count",
        "device",
        "set_device",
        "is_bf16_supported",
        "manual_seed",
        "get_rng_state",
        "set_rng_state",
    )

    def __init__(self):
        self.current_index = 0
        self.broken_indices = set()
        self.bf16_indices = set()
        self.seeds = [100, 101]

    def device_count(self):
        return 2

    @contextmanager
    def device(self, device):
        previous_index = self.current_index
        self.current_index = device.index
        yield
        self.current_index = previous_index

    def set_device(self, device):
        self.current_index = device.index

    def is_bf16_supported(self, including_emulation):
        return self.current_index in self.bf16_indices

    def manual_seed(self, seed):
        self.seeds[self.current_index] = seed

    def get_rng_state(self, device):
        return self.seeds[device.index]

    def set_rng_state(self, seed, device):
        self.seeds[device.index] = seed

    def create_ones(self, size, device):
        if torch.device(device).index in self.broken_indices:
            raise RuntimeError("CUDA error: no kernel image is available")
        return torch.tensor([1.0])


@pytest.fixture
def cuda(monkeypatch):
    fake_cuda = FakeCuda()
    for name in FakeCuda.PATCHED_NAMES:
        monkeypatch.setattr(torch.cuda, name, getattr(fake_cuda, name))
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    monkeypatch.setattr(torch, "ones", fake_cuda.create_ones)
    _probe_device.cache_clear()
    yield fake_cuda
    _probe_device.cache_clear()


@pytest.mark.parametrize(
    ("broken_indices", "expected"), [(set(), "cuda:0"), ({0}, "cuda:1"), ({0, 1}, "cpu")]
)
def test_select_device_auto_returns_first_usable_device(cuda, caplog, broken_indices, expected):
    cuda.broken_indices = broken_indices

    assert select_device("auto") == torch.device(expected)
    assert caplog.text.count("no kernel image") == len(broken_indices)


def test_select_device_rejects_unusable_device(cuda):
    cuda.broken_indices = {1}
    with pytest.raises(InputError, match=r"cuda:1 cannot be used.*no kernel image"):
        select_device("cuda:1")


def test_select_device_lists_choices_for_missing_device(cuda):
    with pytest.raises(InputError, match=r"cuda:2 is not available.*auto, cuda:0, cuda:1, cpu"):
        select_device("cuda:2")


@pytest.mark.parametrize(("bf16_index", "expected"), [(0, False), (1, True)])
def test_select_hardware_queries_bf16_on_selected_device(cuda, bf16_index, expected):
    cuda.bf16_indices = {bf16_index}
    assert select_hardware("cuda:1", compose_config([]).train).bf16 == expected


def test_use_seed_seeds_and_restores_selected_device(cuda):
    hardware = select_hardware("cuda:1", compose_config([]).train)
    assert cuda.current_index == 0  # as in any new thread

    with hardware.use_seed(7):
        assert cuda.seeds == [100, 7]
    assert cuda.seeds == [100, 101]
