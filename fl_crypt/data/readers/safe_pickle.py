"""A restricted unpickler for CIFAR's batch files, which executes none of their code.

Every global that a pickle may reference resolves to a stub that only records its arguments. Even
NumPy's constructors are unreachable, because they can build object arrays from raw pointers.
"""

import pickle
import re
from typing import IO, Any

import numpy as np

from fl_crypt.system.errors import InputError


class _CallStub:
    """Records the arguments of a pickled call, and the state that is set on its result."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayStub(_CallStub):
    """Records the reconstruction of a NumPy array."""

    def build_array(self) -> np.ndarray:
        """Return the recorded array, or raise UnpicklingError unless its dtype is numeric."""
        if hasattr(self, "state"):
            _, shape, dtype_stub, is_fortran, data = self.state
        else:  # protocol 5
            data, dtype_stub, shape, order = self.arguments
            is_fortran = order == "F"
        type_code = dtype_stub.arguments[0]
        byte_order = dtype_stub.state[1]
        dtype = byte_order + type_code
        if not re.fullmatch(r"[<>|=][uif][1248]", dtype):
            raise pickle.UnpicklingError("it contains a non-numeric array")
        if isinstance(data, _CallStub):
            data = data.arguments[0]
        if isinstance(data, str):
            data = data.encode("latin1")
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


_STUBS: dict[tuple[str, str], type[_CallStub]] = {
    ("numpy.core.multiarray", "_reconstruct"): _ArrayStub,
    ("numpy.core.numeric", "_frombuffer"): _ArrayStub,
    ("numpy", "ndarray"): _CallStub,
    ("numpy", "dtype"): _CallStub,
    ("_codecs", "encode"): _CallStub,  # protocol 2 stores bytes as a call of this function
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stub = _STUBS.get((module.replace("._core", ".core"), name))
        if stub is None:
            raise pickle.UnpicklingError(f"it references the forbidden global {module}.{name}")
        # A new subclass each time, because a pickle can set attributes on a class.
        return type(name, (stub,), {})


def load_cifar_pickle(file: IO[bytes], name: object) -> dict[str, Any]:
    """Load a pickled dict of numeric arrays and built-in values. Bytes are decoded to strings.

    Args:
        file: The pickle.
        name: The file's name in error messages.

    Raises:
        InputError: The pickle is invalid, or references any other class or function.
    """
    try:
        values = _RestrictedUnpickler(file, encoding="latin1").load()  # written by Python 2
        return {_resolve_stubs(key): _resolve_stubs(value) for key, value in values.items()}
    except pickle.UnpicklingError as error:
        raise InputError(f"{name} is not a CIFAR batch: {error}; download it again") from None


def _resolve_stubs(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_resolve_stubs, value))
    if isinstance(value, _ArrayStub):
        return value.build_array()
    if isinstance(value, _CallStub):
        return value.arguments[0]
    return value.decode("latin1") if isinstance(value, bytes) else value
