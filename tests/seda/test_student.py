import pytest
import torch

from fl_crypt import Key, encrypt_images
from fl_crypt.seda.student import PaperStudent, PatchStudent


def test_paper_student_has_the_trainable_parameter_count_of_the_paper():
    with torch.device("meta"):
        student = PaperStudent(class_count=2)

    count = sum(parameter.numel() for parameter in student.parameters() if parameter.requires_grad)
    assert count / 1e6 == pytest.approx(27.79, abs=0.005)


@pytest.mark.parametrize("image_size", [(8, 8), (32, 32), (50, 35)])
def test_encrypted_patch_student_matches_the_plaintext_one(image_size):
    student = PatchStudent(image_size, width=8, class_count=3).eval()
    key = Key.generate()
    images = torch.randn(2, 3, *student.input_size)
    expected = student(images)

    student.load_state_dict(student.keyed_tensors(key), strict=False)

    torch.testing.assert_close(student(encrypt_images(images, key, student.patch_size)), expected)
    assert (student(images) - expected).abs().max() > 1e-4
