"""Selecting the device, the precision and the kernels, and configuring the process for them."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial

import torch

from fl_crypt.config.schema import TrainConfig
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError, describe_error
from fl_crypt.system.logs import logger
from fl_crypt.system.process_state import is_process_claimed, register_cleanup

_DEVICE_NAME_BY_ALIAS = {"cuda": "cuda:0", "mps:0": "mps", "cpu:0": "cpu"}
_INFERENCE_BATCH_SIZE = 16
_MIN_ACCELERATOR_EVAL_BATCH_SIZE = 128
_MAX_CUDA_RESIDENT_BYTES = 1 << 30

# The parameter numbers of glibc's mallopt, and the values that are set.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 2**31 - 1
_MMAP_THRESHOLD_BYTES = 32 << 20


@dataclass(frozen=True)
class Hardware:
    """The device on which a process computes, and the settings selected for it.

    Attributes:
        device: The device of the models and batches.
        bf16: Whether `autocast` computes in bfloat16.
        thread_count: torch's number of intra-op threads.
        eval_batch_size: The batch size for evaluation. Training uses `train.batch_size`.
        compiled_batch_size: The one batch size that runs compiled, or None to compile nothing.
        onednn: Whether fp32 linear layers use oneDNN instead of MKL.
        max_resident_bytes: The size up to which a dataset's images are kept on the device.
    """

    device: torch.device
    bf16: bool
    thread_count: int
    eval_batch_size: int
    compiled_batch_size: int | None
    onednn: bool
    max_resident_bytes: int

    def __str__(self) -> str:
        precision = "bf16" if self.bf16 else "fp32"
        return f"{self.device.type}, {precision}, threads={self.thread_count}"

    def autocast(self) -> torch.autocast:
        """Return a context that computes at the selected precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    @contextmanager
    def use_full_precision(self) -> Iterator[None]:
        """Compute the block in IEEE fp32, without autocast and without cuDNN's default TF32."""
        backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
        previous_precisions = [backend.fp32_precision for backend in backends]
        for backend in backends:
            backend.fp32_precision = "ieee"
        try:
            with torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            for backend, precision in zip(backends, previous_precisions, strict=True):
                backend.fp32_precision = precision

    @contextmanager
    def use_seed(self, seed: int) -> Iterator[None]:
        """Seed torch's default CPU and device generators for the block, and then restore them."""
        accelerators = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(accelerators, device_type=self.device.type):
            torch.default_generator.manual_seed(seed)
            if accelerators:
                with _use_device(self.device):
                    torch.get_device_module(self.device).manual_seed(seed)
            yield


class RandomStream:
    """A reusable context in which torch's default generators continue one seeded sequence.

    Use it inside `Hardware.use_seed`, which restores the generators afterwards.
    """

    def __init__(self, hardware: Hardware, seed: int) -> None:
        self._accelerators = [] if hardware.device.type == "cpu" else [hardware.device]
        self._module = torch.get_device_module(hardware.device)
        with hardware.use_seed(seed):
            self._save_states()

    def __enter__(self) -> None:
        torch.set_rng_state(self._cpu_state)
        for device, state in zip(self._accelerators, self._device_states, strict=True):
            self._module.set_rng_state(state, device)

    def __exit__(self, *_: object) -> None:
        self._save_states()

    def _save_states(self) -> None:
        self._cpu_state = torch.get_rng_state()
        self._device_states = [self._module.get_rng_state(device) for device in self._accelerators]


def select_hardware(device_name: str, train: TrainConfig) -> Hardware:
    """Select the hardware for a run. This changes no process state; `configure_process` does.

    Args:
        device_name: As for `select_device`.
        train: Gives the precision, the thread count, the batch size and whether to compile.
    """
    return _build_hardware(
        device_name,
        precision=train.precision,
        thread_count=train.threads,
        batch_size=train.batch_size,
        is_compiled=train.compile is True,
    )


def select_inference_hardware(device_name: str) -> Hardware:
    """Select the hardware for fp32 inference outside a run."""
    return _build_hardware(
        device_name,
        precision="fp32",
        thread_count=None,
        batch_size=_INFERENCE_BATCH_SIZE,
        is_compiled=False,
    )


def select_device(name: str) -> torch.device:
    """Return the device `name` or, for "auto", the first usable one of CUDA, MPS and the CPU.

    Raises:
        InputError: The machine has no such device, or torch cannot compute on it.
    """
    available_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.mps.device_count():
        available_names.append("mps")
    available_names.append("cpu")
    if name == "auto":
        usable_names = (candidate for candidate in available_names if not _probe_device(candidate))
        return torch.device(next(usable_names))

    canonical_name = _DEVICE_NAME_BY_ALIAS.get(name, name)
    if canonical_name not in available_names:
        raise InputError(
            f"device={name} is not available on this machine; choose from"
            f" auto, {', '.join(available_names)}"
        )
    failure = _probe_device(canonical_name)
    if failure:
        raise InputError(f"device={name} cannot be used; choose another ({failure})")
    return torch.device(canonical_name)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulation is many times slower than fp32."""
    if device.type == "cuda":
        with _use_device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    is_cpu_native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return device.type == "cpu" and bool(is_cpu_native)


def configure_process(hardware: Hardware) -> None:
    """Set torch's thread count and current CUDA device to those of `hardware`.

    An enclosing `restore_process_state` block reverts both. glibc's allocator settings cannot be
    read back, so they are changed only in a process that an entry point has claimed.
    """
    register_cleanup(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(hardware.thread_count)
    if hardware.device.type == "cuda":  # autocast queries the current device
        register_cleanup(partial(torch.cuda.set_device, torch.cuda.current_device()))
        torch.cuda.set_device(hardware.device)
    if is_process_claimed():
        _retain_freed_memory()


def trim_heap(allocation_bytes: int) -> None:
    """Call malloc_trim if `allocation_bytes` exceeds the mmap threshold.

    glibc serves such allocations with mmap, so they cannot reuse the heap that training freed.
    """
    if allocation_bytes <= _MMAP_THRESHOLD_BYTES:
        return
    glibc = _load_glibc()
    if glibc is not None:
        glibc.malloc_trim(0)


def _build_hardware(
    device_name: str,
    *,
    precision: str,
    thread_count: int | None,
    batch_size: int,
    is_compiled: bool,
) -> Hardware:
    device = select_device(device_name)
    is_cpu = device.type == "cpu"
    return Hardware(
        device=device,
        bf16=has_fast_bf16(device) if precision == "auto" else precision == "bf16",
        thread_count=thread_count or environment.count_usable_cores(),
        eval_batch_size=batch_size if is_cpu else max(batch_size, _MIN_ACCELERATOR_EVAL_BATCH_SIZE),
        compiled_batch_size=batch_size if is_compiled else None,
        onednn=is_cpu and _is_amd_with_avx512(),
        max_resident_bytes=_MAX_CUDA_RESIDENT_BYTES if device.type == "cuda" else 0,
    )


def _is_amd_with_avx512() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_f")) and "AMD" in capabilities.get("cpu_name", "")


@cache
def _probe_device(device_name: str) -> str | None:
    """Return why torch cannot compute on a device, or None if it can.

    torch counts a GPU even if the driver is too old for it, or the GPU too old for torch.
    """
    if device_name == "cpu":
        return None
    try:
        torch.ones(1, device=device_name).item()
    except (RuntimeError, AssertionError) as error:
        failure = describe_error(error)
        logger.warning("torch cannot compute on %s: %s", device_name, failure)
        return failure
    return None


def _use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` this thread's current CUDA device, the only one that torch seeds or queries."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _retain_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel, which causes page faults."""
    glibc = _load_glibc()
    if glibc is not None:
        glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        glibc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
