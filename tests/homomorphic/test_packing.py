import numpy as np
from ckks_cases import ConvolutionShape, RandomConvolution, draw_convolution_shape
from hypothesis import example, given, settings

from fl_crypt.homomorphic.packing import IMAGINARY_UNIT, generate_diagonals


@settings(max_examples=12)
@given(draw_convolution_shape(max_channels=512))
@example(ConvolutionShape(400, 512, side_length=4, stride=1, kernel_size=3))
def test_generate_diagonals_matches_conv2d(shape):
    convolution = RandomConvolution(shape)
    slots = convolution.input_layout.pack(convolution.input.numpy())
    paired_slots = slots + IMAGINARY_UNIT * np.roll(slots, -64)

    diagonals = generate_diagonals(
        convolution.kernel.numpy(),
        shape.stride,
        convolution.input_layout,
        convolution.output_layout,
    )

    actual = sum(
        diagonal * np.roll(paired_slots, -(128 * plane_pairs + 8 * rows + columns))
        for (plane_pairs, rows, columns), diagonal in diagonals
    )
    expected = convolution.output_layout.pack(convolution.output.numpy())
    np.testing.assert_allclose(actual.real, expected, atol=1e-4)
