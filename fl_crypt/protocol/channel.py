"""The named arrays and numbers that a strategy transmits, and their schema."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fl_crypt.protocol.arrays import view_as_numpy
from fl_crypt.protocol.messages import ProtocolError, Records, get_record
from fl_crypt.system.error_codes import ErrorCode

# The names of the groups of values in a message.
BROADCAST_RECORD = "sent"  # from the server, with the weights
UPDATE_RECORD = "contribution"  # from a client, after training
METRICS_RECORD = "score"  # from a client, after an evaluation

# NumPy arrays and Python numbers, by name.
Values = dict[str, Any]


@dataclass(frozen=True)
class Field:
    """The shape and dtype of one transmitted value. Without a shape, the value is a scalar.

    Under secure aggregation, a client's value may be at most `bound` times its image count, or with
    `per_image=False`, at most `bound` itself. By default, `bound` is 16 for float32, and 2^24 for
    float64.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float64"
    bound: float | None = None
    per_image: bool = True

    @classmethod
    def like(cls, array: np.ndarray) -> Self:
        """Return the field for arrays with the shape and dtype of `array`."""
        return cls(array.shape, array.dtype.name)


Fields = Mapping[str, Field]


@dataclass(frozen=True)
class Channel:
    """The schema of the values that a strategy transmits in a round, besides the global weights.

    `up` declares each client's model update, and `down` what the server sends with the weights.
    """

    up: Fields
    down: Fields = field(default_factory=dict)


def pack_values(name: str, values: Mapping[str, Any]) -> Records:
    """Serialise `values` as two records, for arrays and for scalars, whose names start with `name`.

    A value that is already a Flower `Array` is not copied.
    """
    arrays = ArrayRecord()
    scalars = ConfigRecord()
    for key, value in values.items():
        if isinstance(value, np.ndarray | np.generic):
            value = Array(np.asarray(value)) if value.ndim else value.item()
        if isinstance(value, Array):
            arrays[key] = value
        else:
            scalars[key] = value
    return {f"{name}/arrays": arrays, f"{name}/numbers": scalars}


def unpack_values(content: RecordDict, name: str) -> Values:
    """Return the values that `pack_values` serialised under `name`. The arrays are read-only."""
    arrays = get_record(content, f"{name}/arrays", ArrayRecord)
    scalars = get_record(content, f"{name}/numbers", ConfigRecord)
    return {**scalars, **{key: view_as_numpy(array) for key, array in arrays.items()}}


def validate_values(values: Values, fields: Fields) -> Values:
    """Check `values` against their schema, and return them unchanged.

    Args:
        values: Arrays and scalars, by name.
        fields: The expected names, shapes and dtypes. A scalar may have any numeric type.

    Raises:
        ProtocolError: If a name, shape or dtype differs, or a value is not finite.
    """
    validate_schema(values, fields)
    for name in fields:
        if not np.isfinite(values[name]).all():
            raise create_divergence_error(name)
    return values


def validate_schema(values: Values, fields: Fields) -> None:
    """Check the names, shapes and dtypes as `validate_values` does. A value may be a tensor."""
    if values.keys() != fields.keys():
        raise ProtocolError(f"expected the fields {sorted(fields)}, got {sorted(values)}")
    for name, expected in fields.items():
        value = values[name] if hasattr(values[name], "dtype") else np.asarray(values[name])
        shape = tuple(value.shape)
        dtype = str(value.dtype).removeprefix("torch.")
        is_scalar = shape == expected.shape == () and dtype.startswith(("int", "uint", "float"))
        if not is_scalar and (shape, dtype) != (expected.shape, str(np.dtype(expected.dtype))):
            raise ProtocolError(
                f"field {name!r} is {dtype} of shape {shape},"
                f" not {expected.dtype} of shape {expected.shape}"
            )


def create_divergence_error(name: str) -> ProtocolError:
    """Return the error for a field that is not finite."""
    return ProtocolError(f"field {name!r} contains NaN or infinity", code=ErrorCode.UPDATE_DIVERGED)
