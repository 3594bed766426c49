import numpy as np
import pytest
import torch
from high_bit_depth_datasets import write_16_bit_dataset
from image_files import load_full_dataset
from PIL import Image

from fl_crypt.models.preprocessing import InputSpec, Preprocessor
from fl_crypt.protocol.messages import get_task
from fl_crypt.system.errors import InputError


@pytest.mark.parametrize("size", [(56, 40), (7, 9), (20, 12)])
def test_preprocessor_matches_pillow_bicubic(size):
    pixels = torch.rand(1, 3, 20, 12)
    mean = [0.1, 0.2, 0.3]
    std = [0.5, 0.6, 0.7]

    actual = Preprocessor(size, mean, std)(pixels)[0]

    for channel in range(3):
        resized = Image.fromarray(pixels[0, channel].numpy()).resize(size[::-1], Image.BICUBIC)
        expected = (np.asarray(resized) - mean[channel]) / std[channel]
        np.testing.assert_allclose(actual[channel], expected, atol=1e-5)


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    return write_16_bit_dataset(tmp_path_factory.mktemp("scans"), [1000, 4095])


@pytest.fixture(scope="module")
def dataset(dataset_root):
    return load_full_dataset(dataset_root, "data.source.size=12")


@pytest.fixture
def task(dataset):
    return get_task(dataset).model_dump(mode="json")


def load_first_image(dataset_root, task, file_range=None):
    """Load the first training file through a serialised InputSpec, as HWC values in 0..255."""
    preprocessor = Preprocessor((12, 12), mean=[0] * 3, std=[1] * 3)
    serialized = InputSpec.from_description(preprocessor, (4, 4), {"task": task}).model_dump_json()
    input_spec = InputSpec.model_validate_json(serialized)
    batch = input_spec.load_batch([dataset_root / "train/normal/00.png"], file_range)
    return (batch[0] * 255).round().permute(1, 2, 0)


def test_input_spec_reproduces_training_pixels(dataset_root, dataset, task):
    np.testing.assert_array_equal(load_first_image(dataset_root, task), dataset.train.store[0])


def test_input_spec_without_pixel_range_requires_file_range(dataset_root, dataset, task):
    task["pixel_range"] = None

    with pytest.raises(InputError, match="trained without a scale"):
        load_first_image(dataset_root, task)
    pixels = load_first_image(dataset_root, task, file_range=(0, 4095))
    np.testing.assert_array_equal(pixels, dataset.train.store[0])


def test_input_spec_of_reader_version_1_defaults_to_16_bits(dataset_root, dataset, task):
    del task["pixel_range"]

    assert load_first_image(dataset_root, task).max() == round(1000 / 257)
    pixels = load_first_image(dataset_root, task, file_range=(0, 4095))
    np.testing.assert_array_equal(pixels, dataset.train.store[0])
