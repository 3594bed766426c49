"""The time to load a directory of images, and to match a label table to its files. Linux only.

python scripts/benchmarks/data_loading.py [--files 2000 20000] [--rows 100000]

The images are 512x512 PNG photographs, stored at 224x224. They are hard links to 200 distinct
files, so that both fl-crypt and the baseline read them from the page cache. The import of torch is
timed separately, because a run needs it in any case.
"""

import os
import resource
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from harness import create_parser, time_call
from PIL import Image

from fl_crypt.data import cache
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.readers.label_table import LabelTable
from fl_crypt.jobs.compose import compose_config
from fl_crypt.reporting.console import print_table
from fl_crypt.system import environment

DISTINCT_FILE_COUNT = 200
BASELINE_FILE_COUNT = 2000  # the baseline is timed on this many files, and extrapolated
LOADING_HEADERS = [
    "files",
    "decoding only, s",
    "first load, s",
    "cached load, s",
    "import of torch, s",
    "load / decoding",
    "load / decoding, CPU",
    "peak MB",
]


def write_images(root: Path, file_count: int) -> list[Path]:
    """Write three classes, with a tenth of the files in the test split."""
    import skimage.data

    photograph = skimage.data.astronaut()
    paths: list[Path] = []
    for index in range(file_count):
        path = root / ("train" if index % 10 else "test") / str(index % 3) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < DISTINCT_FILE_COUNT:
            Image.fromarray(np.roll(photograph, index, axis=0)).save(path, compress_level=3)
        else:
            path.hardlink_to(paths[index % DISTINCT_FILE_COUNT])
        paths.append(path)
    return paths


def decode_images(paths: list[Path]) -> None:
    """Decode `paths` on all cores. This baseline is a lower bound for any loader."""

    def decode_image(path: Path) -> None:
        with Image.open(path) as image:
            image.load()

    with ThreadPoolExecutor(environment.count_usable_cores()) as executor:
        list(executor.map(decode_image, paths))


def measure_loading(root: Path, file_count: int, baseline_paths: list[Path]) -> list[Any]:
    """Return a row under `LOADING_HEADERS`. For the peak memory, call it in a new process."""
    config = compose_config(["data=folder", f"data.path={root}", "data.source.size=224"])

    def load_dataset() -> None:
        Dataset.read(cache.decode_dataset(config.data))

    with environment.pause_gc():
        torch_import = time_call(lambda: import_module("torch"))
    decoding = time_call(lambda: decode_images(baseline_paths))
    first_load = time_call(load_dataset)
    cached_load = time_call(load_dataset)

    scale = file_count / len(baseline_paths)
    values = [
        scale * decoding.seconds,
        first_load.seconds,
        cached_load.seconds,
        torch_import.seconds,
        first_load.seconds / (scale * decoding.seconds),
        first_load.cpu_seconds / (scale * decoding.cpu_seconds),
    ]
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return [file_count, *(f"{value:.2f}" for value in values), f"{peak_mb:.0f}"]


def measure_matching(root: Path, row_count: int) -> list[list[Any]]:
    """Time listing the files, reading the table and matching the two, for two kinds of name."""
    relative_paths = [f"part{index % 100}/scan_{index:07}.png" for index in range(row_count)]
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()
    stems = [Path(relative_path).stem for relative_path in relative_paths]

    rows = []
    for kind, names in (("path", relative_paths), ("bare id", stems)):
        lines = [
            f"{name},class {index % 5},P{index // 4},{index % 90}"
            for index, name in enumerate(names)
        ]
        (root / "labels.csv").write_text("\n".join(["image,label,patient,age", *lines]))
        timing = time_call(lambda: LabelTable().build_index(root, root))
        rows.append([kind, row_count, f"{timing.seconds:.2f}", f"{timing.cpu_seconds:.2f}"])
    return rows


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[2000, 20000], help="image counts")
    parser.add_argument("--rows", type=int, default=100_000, help="rows of the label table")
    options = parser.parse_args()

    rows = []
    for file_count in options.files:
        with TemporaryDirectory() as directory:
            os.environ["FL_CRYPT_CACHE"] = f"{directory}/cache"
            root = Path(directory, "images")
            baseline_paths = write_images(root, file_count)[:BASELINE_FILE_COUNT]
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                future = executor.submit(measure_loading, root, file_count, baseline_paths)
                rows.append(future.result())
    print_table(LOADING_HEADERS, rows)

    with TemporaryDirectory() as directory:
        rows = measure_matching(Path(directory), options.rows)
    print_table(["named by", "rows", "matching, s", "CPU, s"], rows)


if __name__ == "__main__":
    main()
