import shutil

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, TinyRunner
from PIL import ExifTags, Image

import fl_crypt

CLASS_NAMES = ("=cat", "dog", "émeu")
RUN_OVERRIDES = ("data=folder", "data.train_size=null", "data.test_size=null", "encryption=none")
EXIF_ORIENTATIONS = (1, 6, 3, 8)


def write_photos(root, counts_by_directory, seed=0):
    """Write noisy JPEG files of many sizes and EXIF orientations.

    Each class is slightly brighter in one colour channel, so a tiny model makes some errors.
    """
    rng = np.random.default_rng(seed)
    for directory_name, count_per_class in counts_by_directory.items():
        for label, class_name in enumerate(CLASS_NAMES):
            directory = root / directory_name / class_name
            directory.mkdir(parents=True)
            channel_means = 120 + 12 * (np.arange(3) == label)
            for index in range(count_per_class):
                coarse_pixels = rng.normal(channel_means, 40, (4, 4, 3)).clip(0, 255)
                max_side = 500 if index == 0 else 90
                size = tuple(rng.integers(20, max_side, 2))
                image = Image.fromarray(coarse_pixels.astype(np.uint8)).resize(size)
                exif = Image.Exif()
                exif[ExifTags.Base.Orientation] = EXIF_ORIENTATIONS[index % 4]
                image.save(directory / f"{directory_name[-2:]}{label}{index:02}.jpg", exif=exif)
    return root


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), {"train": 20, "test": 15})


@pytest.fixture(scope="session")
def photo_run(tmp_path_factory, photo_directory):
    """The directory of a run on the photos, whose stored size differs from the model's input."""
    runner = TinyRunner(tmp_path_factory.mktemp("photo run"))
    runner.run(*RUN_OVERRIDES, f"data.path={photo_directory}", "data.source.size=12")
    return runner.last_directory


@pytest.fixture(scope="session")
def sites_directory(tmp_path_factory):
    counts = {"bonn/train": 6, "bonn/test": 8, "oslo/train": 6, "oslo/test": 8}
    return write_photos(tmp_path_factory.mktemp("sites"), counts, seed=1)


@pytest.fixture(scope="session")
def format_1_runs(tmp_path_factory):
    """A copy of the first release's runs, with their stored paths rewritten to the copy."""
    directory = tmp_path_factory.mktemp("format 1")
    fixture_directory = REPOSITORY_ROOT / "tests/fixtures/format-1-methods"
    shutil.copytree(fixture_directory, directory, dirs_exist_ok=True)
    for path in (*directory.glob("*/config.yaml"), *directory.glob("*/results.json")):
        path.write_text(path.read_text().replace("/example", str(directory)))
    return directory


@pytest.fixture
def train_run(runner):
    """Return a function that trains on class directories, and returns the run's directory."""

    def train(data_path, *overrides):
        all_overrides = runner.build_overrides(*RUN_OVERRIDES, f"data.path={data_path}", *overrides)
        if "partition=site" in overrides:
            all_overrides.remove("federation.clients=2")
        fl_crypt.run(all_overrides)
        return runner.last_directory

    return train
