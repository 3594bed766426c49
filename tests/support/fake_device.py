"""`fake_device.py cuda|mps` runs fl-crypt commands on a fake accelerator; `real` uses the GPU.

The device computes on the CPU, and raises where a real one would: on tensors from two devices, on
a CPU generator, on a conversion to numpy, and as MPS, on float64. It does not model bf16, real
kernels or memory. It needs its own process, since torch cannot unregister a backend.

Each input line is a command's arguments as JSON, and each output line is its result.
"""

import io
import json
import logging
import re
import sys
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

from fl_crypt.cli.main import main

EMULATES_CUDA = sys.argv[1] == "cuda"
USES_REAL_GPU = sys.argv[1] == "real"
CPU = torch.device("cpu")

# The operations without a tensor input. torch implements the other factories with these.
FACTORY_OPERATIONS = [
    "empty.memory_format",
    "empty_strided.default",
    "arange.default",
    "arange.start",
    "arange.start_step",
    "eye.default",
    "eye.m",
    "linspace.default",
    "randperm.default",
    "randperm.generator",
]
INDEXING_OPERATIONS = {"index", "index_put", "index_put_", "_index_put_impl_"}
ROUND_LOG_PATTERN = re.compile(r"\w+ round (\d+)/")

# The current command's totals: `operations`, `bytes` between host and device, and the part of those
# bytes that was copied for a checkpoint, `checkpoint_bytes`.
counts = Counter()


class FakeBackend:
    """The interface of a device module such as `torch.cuda`. It uses the CPU's random state."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])
    manual_seed = manual_seed_all = get_rng_state = set_rng_state = staticmethod(lambda *_: None)


if not USES_REAL_GPU:
    backend_registration._setup_privateuseone_for_python_backend("fakegpu", FakeBackend())
DEVICE = torch.device("cuda" if USES_REAL_GPU else "fakegpu:0")


class FakeDeviceTensor(torch.Tensor):
    """A tensor that reports the fake device, and stores its values in `cpu_tensor`."""

    __module__ = "torch"  # foolbox detects the framework by this
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64 and not EMULATES_CUDA:
            raise TypeError("MPS has no float64")
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=DEVICE, **layout
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def tolist(self):
        record_transfer(self.cpu_tensor.nbytes)
        return self.cpu_tensor.tolist()

    def __format__(self, spec):
        record_transfer(self.cpu_tensor.nbytes)
        return format(self.cpu_tensor, spec)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        validate_devices(operation, args, kwargs)
        result = run_on_cpu(operation, *args, **kwargs or {})
        record_transfer(count_transferred_bytes(operation, args, result))
        if operation is torch.ops.aten.copy_.default:
            return args[0]
        return return_and_correct_aliasing(operation, args, kwargs or {}, result)


def is_on_host(value):
    return torch.is_tensor(value) and not isinstance(value, FakeDeviceTensor)


def count_transferred_bytes(operation, args, result):
    """Return the bytes that a real device would copy from or to the host for an operation."""
    name = operation.overloadpacket.__name__
    if name == "_local_scalar_dense":
        return args[0].element_size()
    if name == "copy_":
        return sum(tensor.nbytes for tensor in filter(is_on_host, args))
    if name == "_to_copy":
        return result.nbytes if is_on_host(result) else 0
    if name in INDEXING_OPERATIONS:
        return sum(index.nbytes for index in filter(is_on_host, args[1]))
    return 0


def record_transfer(byte_count):
    if not byte_count:
        return
    counts["bytes"] += byte_count
    if any(frame.f_code.co_name == "save_checkpoint" for frame, _ in traceback.walk_stack(None)):
        counts["checkpoint_bytes"] += byte_count


def copy_from_host(source, target, non_blocking=False):
    record_transfer(source.nbytes)
    return target.cpu_tensor.copy_(source)


def validate_devices(operation, args, kwargs):
    """Raise if an operand is on the CPU, unless it is a scalar, an index or part of a copy."""
    name = operation.overloadpacket.__name__
    operands = (
        [args[0], *args[2:]] if name in INDEXING_OPERATIONS else pytree.tree_leaves((args, kwargs))
    )
    if name != "copy_" and any(tensor.ndim for tensor in filter(is_on_host, operands)):
        raise RuntimeError(f"{operation} got tensors on two devices")


def run_on_cpu(operation, *args, **kwargs):
    counts["operations"] += 1
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} got a generator of the CPU")
    target = kwargs.get("device") or DEVICE
    if "device" in kwargs:
        kwargs["device"] = CPU
    args, kwargs = pytree.tree_map_only(
        FakeDeviceTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs)
    )
    result = operation(*args, **kwargs)
    return result if target == CPU else pytree.tree_map_only(torch.Tensor, FakeDeviceTensor, result)


def register_kernels():
    library = torch.library.Library("aten", "IMPL")
    for name in FACTORY_OPERATIONS:
        packet, overload = name.split(".")
        operation = getattr(getattr(torch.ops.aten, packet), overload)
        library.impl(operation, partial(run_on_cpu, operation), "PrivateUse1")
    # `torch.tensor(values, device=...)` copies without dispatching to the subclass.
    library.impl("_copy_from", copy_from_host, "PrivateUse1")
    return library


def patch_device_selection():
    """Make `device=auto` select the fake device."""
    # Imported here, because the benchmark also uses this module with revisions that lack it.
    from fl_crypt.models import device

    select_device = device.select_device
    create_hardware = device._build_hardware

    def create_fake_hardware(*args, **kwargs):
        hardware = create_hardware(*args, **kwargs)
        if EMULATES_CUDA and hardware.device == DEVICE:  # CUDA keeps shards in device memory
            return replace(hardware, max_resident_bytes=1 << 30)
        return hardware

    device.select_device = lambda name: DEVICE if name == "auto" else select_device(name)
    device._build_hardware = create_fake_hardware


def count_gpu_allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0) if USES_REAL_GPU else 0


def get_counts():
    return {name: counts[name] for name in ("operations", "bytes", "checkpoint_bytes")}


def run_command(arguments):
    """Run one command, and return its exit code, its output and its `counts`.

    The result's `rounds` has the counts from the previous round's log line to each round's own, so
    they include its evaluation, and the first includes start-up. A real GPU counts no bytes.
    """
    sys.argv[1:] = arguments
    counts.clear()
    rounds = []

    def record_round(record):
        match = ROUND_LOG_PATTERN.match(record.getMessage())
        if match:
            increments = {
                name: total - sum(entry[name] for entry in rounds)
                for name, total in get_counts().items()
            }
            rounds.append({"round": int(match[1]), **increments})
        return True

    logger = logging.getLogger("fl_crypt")
    logger.addFilter(record_round)
    output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    initial_allocation_count = count_gpu_allocations()
    with redirect_stdout(output), redirect_stderr(output):
        try:
            main()
        except SystemExit as system_exit:
            exit_code = system_exit.code
        except Exception:
            exit_code = 1
            traceback.print_exc()
    logger.removeFilter(record_round)
    counts["operations"] += count_gpu_allocations() - initial_allocation_count
    text = output.buffer.getvalue().decode()
    return {"code": exit_code, "output": text, "rounds": rounds, **get_counts()}


if __name__ == "__main__":
    if not USES_REAL_GPU:
        library = register_kernels()  # the kernels stay registered while this object lives
        patch_device_selection()
        torch.autograd.set_multithreading_enabled(False)
    for line in sys.stdin:
        print(json.dumps(run_command(json.loads(line))), flush=True)
