import torch
import torch.nn.functional as F

from fl_crypt.training.augmentation import shift_and_flip


def is_shifted_copy(outputs, images):
    """Return, for each output, whether it is a 16x16 crop of its image padded by 2 pixels."""
    crops = F.pad(images, [2] * 4, mode="reflect").unfold(2, 16, 1).unfold(3, 16, 1)
    return (crops == outputs[:, :, None, None]).all((1, 4, 5)).any((1, 2))


def test_shift_and_flip_shifts_all_images_and_flips_some():
    torch.manual_seed(0)
    images = torch.rand(16, 3, 16, 16)

    outputs = shift_and_flip(images)

    is_unflipped = is_shifted_copy(outputs, images)
    is_flipped = is_shifted_copy(outputs.flip(-1), images)
    assert (is_unflipped ^ is_flipped).all()
    assert 0 < is_flipped.sum() < 16


def test_shift_and_flip_transforms_all_views_of_an_image_alike():
    torch.manual_seed(0)
    images = torch.rand(16, 3, 16, 16)

    views = shift_and_flip(torch.stack([images, images + 1], dim=1))

    torch.testing.assert_close(views[:, 0] + 1, views[:, 1])
    torch.manual_seed(0)
    torch.testing.assert_close(views[:, 0], shift_and_flip(torch.rand(16, 3, 16, 16)))
