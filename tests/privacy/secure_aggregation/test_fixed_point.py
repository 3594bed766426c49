import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt.privacy.secure_aggregation.fixed_point import FixedPointEncoder
from fl_crypt.protocol.channel import Field
from fl_crypt.protocol.messages import QuantizationParams
from fl_crypt.system.errors import RunError

FIELDS = {"update": Field((50,), "float32"), "moments": Field((3,))}


@given(
    example_counts=st.lists(st.sampled_from([1, 7, 100_000]), min_size=3, max_size=40),
    sign=st.sampled_from([-1, 1]),
)
def test_encoder_neither_overflows_nor_clips_at_the_bounds(example_counts, sign):
    total_count = sum(example_counts)
    quantization = QuantizationParams(client_count=len(example_counts), example_count=total_count)
    encoder = FixedPointEncoder(FIELDS, quantization)
    total = encoder.create_zeros()

    for count in example_counts:
        values = {
            "update": np.full(50, sign * 16 * count, np.float32),
            "moments": np.full(3, sign * 2.0**24 * count),
        }
        for dtype, elements in encoder.encode(values, count).items():
            total[dtype] += elements
        with pytest.raises(RunError, match="field 'update' is too large"):
            encoder.encode(values | {"update": values["update"] * 1.001}, count)

    decoded = encoder.decode(total)
    np.testing.assert_allclose(decoded["update"] / total_count, sign * 16, atol=1e-5)
    np.testing.assert_allclose(decoded["moments"] / total_count, sign * 2.0**24, atol=1e-5)
