"""Fixed-point encoding into the integers modulo 2**32 or 2**64, where masks cancel exactly."""

import math

import numpy as np

from fl_crypt.protocol.channel import Field, Fields, Values
from fl_crypt.protocol.messages import QuantizationParams
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import RunError

# One flat array per ring, keyed by its dtype: "uint32" for float32 fields, "uint64" for float64.
RingElements = dict[str, np.ndarray]

_RING_DTYPES = {"float32": "uint32", "float64": "uint64"}
_DEFAULT_BOUNDS = {"float32": 16.0, "float64": 2.0**24}
_CHUNK_SIZE = 1 << 16  # elements; keeps the temporaries in the CPU cache
_RELATIVE_TOLERANCE = 1e-5 / 16  # the largest error of a mean, as a fraction of the field's bound


class FixedPointEncoder:
    """Encodes the values of one secure aggregation. Each is bounded, so the sum cannot overflow.

    Args:
        fields: The schema of each client's values.
        quantization: The numbers of clients and examples in the sum, which determine the scale.

    Attributes:
        ring_fields: The schema of the encoded values.

    Raises:
        RunError: If a field is neither float32 nor float64.
    """

    def __init__(self, fields: Fields, quantization: QuantizationParams) -> None:
        self._fields = fields
        self._quantization = quantization
        self._slices: dict[str, slice] = {}
        ring_sizes = dict.fromkeys(_RING_DTYPES.values(), 0)
        for name, field in fields.items():
            if field.dtype not in _RING_DTYPES:
                raise RunError(
                    f"secure aggregation requires float32 or float64 fields, but field {name!r}"
                    f" is {field.dtype}"
                )
            ring_dtype = _RING_DTYPES[field.dtype]
            start = ring_sizes[ring_dtype]
            ring_sizes[ring_dtype] += math.prod(field.shape)
            self._slices[name] = slice(start, ring_sizes[ring_dtype])
        self.ring_fields = {dtype: Field((size,), dtype) for dtype, size in ring_sizes.items()}

    def create_zeros(self) -> RingElements:
        """Return the encoding of an empty sum."""
        return {dtype: np.zeros(field.shape, dtype) for dtype, field in self.ring_fields.items()}

    def encode(self, values: Values, example_count: int) -> RingElements:
        """Scale and round one client's values to ring elements.

        Args:
            values: The client's values, which match the encoder's fields.
            example_count: The client's number of examples. It multiplies the bound of each
                `per_image` field.

        Raises:
            RunError: If a value exceeds its bound. Values are never clipped.
        """
        elements = self.create_zeros()
        for name, field in self._fields.items():
            flat_values = np.asarray(values[name], field.dtype).reshape(-1)
            bound = _get_bound(field) * (example_count if field.per_image else 1)
            if flat_values.size and not -bound <= flat_values.min() <= flat_values.max() <= bound:
                raise RunError(
                    f"field {name!r} is too large for secure aggregation, whose bound is"
                    f" {bound:g}: training may have diverged",
                    code=ErrorCode.UPDATE_DIVERGED,
                )
            integers = self._get_signed_view(elements, name)
            scale = self._get_scale(field)
            # Truncation never increases a magnitude, so an exact bound (a clipping norm) holds.
            round_values = np.rint if field.per_image else np.trunc
            for start in range(0, flat_values.size, _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                integers[chunk] = round_values(flat_values[chunk] * scale)
        return elements

    def decode(self, elements: RingElements) -> Values:
        """Decode a sum of encoded values into float64 arrays, and floats for scalar fields."""
        values = {}
        for name, field in self._fields.items():
            integers = self._get_signed_view(elements, name)
            scale = self._get_scale(field)
            if field.shape:
                values[name] = (integers / scale).reshape(field.shape)
            else:
                values[name] = integers.item() / scale
        return values

    def is_precise(self, contributor_count: int, example_count: int) -> bool:
        """Return whether a mean over the remaining contributors is within the tolerance.

        Args:
            contributor_count: The number of clients whose values are in the sum.
            example_count: Their total number of examples.
        """
        # In integer steps: the worst case, or six standard deviations of uniform rounding errors.
        max_error = min(contributor_count / 2, 6 * math.sqrt(contributor_count / 12))
        return all(
            max_error / self._get_scale(field)
            <= _RELATIVE_TOLERANCE * _get_bound(field) * example_count
            for field in self._fields.values()
            if field.per_image
        )

    def _get_scale(self, field: Field) -> float:
        """Return the largest safe scale that is a power of two, so that scaling is exact."""
        quantization = self._quantization
        term_count = quantization.example_count if field.per_image else quantization.client_count
        max_sum = _get_bound(field) * term_count
        bit_count = 8 * np.dtype(field.dtype).itemsize
        max_integer = 2 ** (bit_count - 1) * (1 - 2**-16)  # with headroom for rounding errors
        return 2.0 ** math.floor(math.log2(max_integer / max_sum))

    def _get_signed_view(self, elements: RingElements, name: str) -> np.ndarray:
        ring_dtype = _RING_DTYPES[self._fields[name].dtype]
        return elements[ring_dtype][self._slices[name]].view(ring_dtype.removeprefix("u"))


def _get_bound(field: Field) -> float:
    return field.bound or _DEFAULT_BOUNDS[field.dtype]
