"""NumPy arrays in messages, with zero-copy reads."""

import io
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fl_crypt.protocol.messages import ProtocolError, Records, get_record

_NPY_HEADER_BYTES = 128


class Weights:
    """One stage's model as two flat, read-only arrays: `parameters` and `buffers`.

    Create one with `Weights(parameters, buffers)`. The parameters are float32, and the buffers are
    float64.
    """

    def __init__(self, parameters: np.ndarray | Array, buffers: np.ndarray | Array) -> None:
        self.arrays = {"parameters": _serialize(parameters), "buffers": _serialize(buffers)}
        self.parameters = view_as_numpy(self.arrays["parameters"])
        self.buffers = view_as_numpy(self.arrays["buffers"])

    def count_bytes(self) -> int:
        """Return the size of the two arrays in a message."""
        return count_serialized_bytes([self.parameters.nbytes, self.buffers.nbytes])

    def __reduce__(self) -> tuple[type, tuple[Array, Array]]:
        return Weights, (self.arrays["parameters"], self.arrays["buffers"])

    def to_records(self, stage: str) -> Records:
        """Return the record that transmits these weights as those of `stage`."""
        return {f"weights/{stage}": ArrayRecord(self.arrays)}

    @classmethod
    def find_in(cls, content: RecordDict, stage: str) -> Self | None:
        """Return the weights of `stage` in a message, or None if it has none."""
        arrays = get_record(content, f"weights/{stage}", ArrayRecord)
        return cls(arrays["parameters"], arrays["buffers"]) if arrays else None


def count_array_bytes(records: Mapping[str, object]) -> int:
    """Return the serialised size of all arrays in `records`, in bytes."""
    array_records = (record for record in records.values() if isinstance(record, ArrayRecord))
    return sum(len(array.data) for record in array_records for array in record.values())


def count_serialized_bytes(data_sizes: Iterable[int]) -> int:
    """Return what `count_array_bytes` would for arrays with `data_sizes` bytes of elements."""
    return sum(_NPY_HEADER_BYTES + size for size in data_sizes)


def view_as_numpy(array: Array) -> np.ndarray:
    """Return the equivalent of `array.numpy()`, but read-only and without a copy.

    Raises:
        ProtocolError: If `array.data` is not in the NPY format.
    """
    stream = io.BytesIO(array.data)
    try:
        np.lib.format.read_magic(stream)
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        values = np.frombuffer(array.data, dtype, offset=stream.tell())
        return values.reshape(shape, order="F" if is_fortran_order else "C")
    except ValueError as error:
        raise ProtocolError(f"an array is unreadable: {error}") from None


def wrap_bytes(data: bytes) -> Array:
    """Wrap `data` in an Array, which Flower sends in chunks and stores once for all recipients."""
    return Array("uint8", (len(data),), "bytes", data)


def _serialize(values: np.ndarray | Array) -> Array:
    return values if isinstance(values, Array) else Array(values)
