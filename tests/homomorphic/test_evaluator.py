"""Encrypted layers and whole circuits, compared with torch."""

import numpy as np
import pytest
import torch
from ckks_cases import (
    ConvolutionShape,
    RandomConvolution,
    draw_convolution_shape,
    get_arithmetic,
    get_keys,
)
from hypothesis import example, given, settings

from fl_crypt.homomorphic.circuit import (
    MASK_AMPLITUDE,
    PackedConvolution,
    compile_circuit,
    get_logit_layout,
    pack_image,
    unpack_logits,
)
from fl_crypt.homomorphic.evaluator import CircuitEvaluator, EncodedConvolution, RotationCache
from fl_crypt.homomorphic.student import HomomorphicStudent


def create_random_student(widths, class_count):
    """Return a student whose BatchNorm statistics and parameters all differ from the defaults."""
    torch.manual_seed(class_count)
    student = HomomorphicStudent(widths, class_count)
    with torch.no_grad():
        for parameter in student.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for _ in range(30):
            student(torch.randn(8, 3, 32, 32))
    return student.eval().requires_grad_(False)


@settings(max_examples=10)
@given(draw_convolution_shape(max_channels=24))
@example(ConvolutionShape(5, 200, side_length=8, stride=2, kernel_size=3))
@example(ConvolutionShape(130, 300, side_length=1, stride=1, kernel_size=1))
def test_encoded_convolution_and_its_square_match_conv2d(shape):
    keys = get_keys(depth=2)
    arithmetic = get_arithmetic(depth=2)
    convolution = RandomConvolution(shape)
    bias = torch.linspace(-1, 1, shape.out_channels).view(-1, 1, 1)
    packed = PackedConvolution.from_kernel(
        convolution.kernel, bias, shape.stride, convolution.input_layout, convolution.output_layout
    )
    ciphertext = keys.encrypt(convolution.input_layout.pack(convolution.input.numpy()))
    rotations = RotationCache(arithmetic, ciphertext, level=0)

    output = EncodedConvolution(keys.scheme, packed, level=0).apply(arithmetic, rotations)
    squares = arithmetic.sum_squares([output, output])

    expected = convolution.output_layout.pack((convolution.output + bias).numpy())
    np.testing.assert_allclose(keys.decrypt(output), expected, atol=1e-3)
    np.testing.assert_allclose(keys.decrypt(squares), 2 * expected**2, atol=5e-3)


@pytest.mark.parametrize(
    ("widths", "class_count"),
    [
        ((1, 2, 3), 2),
        ((17, 5, 130), 140),
        pytest.param((33, 9, 6, 11), 10, marks=pytest.mark.slow),
        pytest.param((70, 3, 4, 5, 6), 3, marks=pytest.mark.slow),
    ],
)
def test_evaluate_query_returns_logits_and_masks_other_slots(widths, class_count):
    student = create_random_student(widths, class_count)
    image = torch.randn(3, 32, 32)
    keys = get_keys(depth=student.depth)
    evaluator = CircuitEvaluator(compile_circuit(student), keys.evaluation_keys)
    query = keys.secret_key.encrypt(pack_image(image))

    first_slots = keys.secret_key.decrypt(evaluator.evaluate_query(query))
    second_slots = keys.secret_key.decrypt(evaluator.evaluate_query(query))

    logits = unpack_logits(first_slots, class_count, student.logit_limit)
    np.testing.assert_allclose(logits, student(image[None])[0], atol=5e-3)
    is_unused = get_logit_layout(class_count).channel_indices.ravel() < 0
    assert np.abs(first_slots[is_unused]).max() < 1.01 * MASK_AMPLITUDE
    # Any part of the unused slots that depended on the image would be equal in both outputs.
    correlation = np.corrcoef(first_slots[is_unused], second_slots[is_unused])[0, 1]
    assert abs(correlation) < 0.06


def test_unpack_logits_detects_overflow():
    class_count = 3
    student = create_random_student((2, 2, 2), class_count)
    image_slots = pack_image(torch.randn(3, 32, 32))
    keys = get_keys(depth=student.depth)
    evaluator = CircuitEvaluator(compile_circuit(student), keys.evaluation_keys)

    def evaluate_scaled_image(gain):
        query = keys.secret_key.encrypt(gain * image_slots)
        return keys.secret_key.decrypt(evaluator.evaluate_query(query))

    normal_slots = evaluate_scaled_image(1)
    candidates = map(evaluate_scaled_image, (4, 6, 9, 14))
    large_slots = next(slots for slots in candidates if np.abs(slots).max() > 50)
    wrapped_slots = evaluate_scaled_image(1e4)

    assert unpack_logits(normal_slots, class_count, student.logit_limit) is not None
    assert unpack_logits(large_slots, class_count, logit_limit=np.inf) is not None
    assert unpack_logits(large_slots, class_count, student.logit_limit) is None
    assert unpack_logits(wrapped_slots, class_count, logit_limit=np.inf) is None
