"""`classify` against a plain timm loop, and `classify`, `evaluate` and `export` at two sizes.

python scripts/benchmarks/classify.py [--images 5000] [--size 64] [--repeats 3]

Every time is that of a whole process. The images are generated JPEG files of 200 to 500 pixels per
side. The model is a ViT-Tiny with random weights, which do not affect its speed.
"""

# This process must not import torch, because its children would inherit its peak memory.

import csv
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from harness import FL_CRYPT_COMMAND, ProcessMeasurement, create_parser, measure_process
from PIL import Image

CLASS_COUNT = 5
DISTINCT_IMAGE_COUNT = 500
LABEL_WIDTH = 44

# The loop of timm's documentation, in batches. It reads the same weights and writes the same table.
TIMM_PROGRAM = """
import csv, sys
from pathlib import Path
import timm, torch
from PIL import Image

model_directory, image_directory, output_path = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval().to(device)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
class_names = model.pretrained_cfg["label_names"]
paths = sorted(Path(image_directory).rglob("*.jpg"))
with open(output_path, "w", newline="") as file, torch.inference_mode():
    writer = csv.writer(file)
    writer.writerow(["image", "label", "probability", *class_names])
    for start in range(0, len(paths), 32):
        batch_paths = paths[start : start + 32]
        batch = torch.stack([transform(Image.open(path).convert("RGB")) for path in batch_paths])
        for path, row in zip(batch_paths, model(batch.to(device)).softmax(dim=1).tolist()):
            writer.writerow([path, class_names[row.index(max(row))], max(row), *row])
"""


def write_images(directory: Path, image_counts: set[int]) -> None:
    """Write a data set `images-N` for each N in `image_counts`. Its files are hard links."""
    generator = np.random.default_rng(0)
    source_paths = []
    for index in range(min(DISTINCT_IMAGE_COUNT, max(image_counts))):
        source_paths.append(directory / f"{index}.jpg")
        thumbnail = Image.fromarray(generator.integers(256, size=(40, 40, 3), dtype=np.uint8))
        width, height = generator.integers(200, 500, 2).tolist()
        thumbnail.resize((width, height)).save(source_paths[-1], quality=90)
    for image_count in image_counts:
        for index in range(image_count):
            path = directory / f"images-{image_count}/class{index % CLASS_COUNT}/{index:06}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(source_paths[index % len(source_paths)])


def train_model(directory: Path, image_size: int, embed_dim: int) -> Path:
    """Train for one step, and return the run directory."""
    run_directory = directory / f"run-{embed_dim}"
    overrides = [
        "data=folder",
        f"data.path={directory}/images-100",
        "data.train_size=8",
        "model.pretrained=false",
        f"model.image_size={image_size}",
        f"+model.options.embed_dim={embed_dim}",
        "federation.clients=1",
        "federation.rounds=1",
        "train.compile=false",
        "report=false",
        "encryption=none",
        f"output_dir={run_directory}",
        f"keystore={directory}/keys",
    ]
    measure_process([*FL_CRYPT_COMMAND, "run", *overrides])
    return run_directory


def read_probabilities(path: Path) -> np.ndarray:
    _, *rows = csv.reader(path.read_text().splitlines())
    return np.array([row[3:] for row in rows], dtype=float)


def print_median_cost(label: str, measurements: Sequence[ProcessMeasurement]) -> float:
    """Print a row of median wall time, CPU time and peak memory, and return the wall time."""
    seconds = median(measurement.seconds for measurement in measurements)
    cpu_seconds = median(measurement.cpu_seconds for measurement in measurements)
    peak_mb = 1e3 * median(measurement.peak_gb for measurement in measurements)
    row = f"{label:{LABEL_WIDTH}}{seconds:6.1f} s {cpu_seconds:6.1f} s {peak_mb:6.0f} MB"
    print(row, flush=True)
    return seconds


def compare_with_timm(
    directory: Path, run_directory: Path, image_count: int, repeat_count: int
) -> None:
    image_directory = directory / f"images-{image_count}"
    classify_command = [*FL_CRYPT_COMMAND, "classify", run_directory, image_directory, "-o"]
    model_directory = run_directory / "private/model"
    timm_command = [sys.executable, "-c", TIMM_PROGRAM, model_directory, image_directory]
    measurements = []
    timm_measurements = []
    for index in range(repeat_count):  # interleaved, so that both see the same machine load
        output_path = directory / f"classify-{image_count}-{index}.csv"
        timm_output_path = directory / f"timm-{image_count}-{index}.csv"
        measurements.append(measure_process([*classify_command, output_path]))
        timm_measurements.append(measure_process([*timm_command, timm_output_path]))

    timm_seconds = print_median_cost(f"timm loop, {image_count:,} images", timm_measurements)
    seconds = print_median_cost(f"classify, {image_count:,} images", measurements)
    errors = np.abs(read_probabilities(output_path) - read_probabilities(timm_output_path))
    print(f"  {timm_seconds / seconds:.2f}x as fast; probabilities within {errors.max():.0e}")


def compare_cli_with_python(label: str, command: str, inputs: list[Path], output: Path) -> None:
    flags = ["--plain"] if command == "export" else []
    cli_command = [*FL_CRYPT_COMMAND, command, *inputs, *flags, "-o", f"{output}-shell"]
    print_median_cost(f"{label}, shell", [measure_process(cli_command)])

    keywords = "plain=True" if command == "export" else ""
    program = f"import sys, fl_crypt; fl_crypt.{command}(*sys.argv[1:], {keywords})"
    python_command = [sys.executable, "-c", program, *inputs, f"{output}-python"]
    print_median_cost(f"{label}, Python", [measure_process(python_command)])


def compare_input_sizes(directory: Path, run_directory: Path, image_size: int) -> None:
    for command in ("classify", "evaluate"):
        for image_count in (100, 1000):
            inputs = [run_directory, directory / f"images-{image_count}"]
            output = directory / f"{command}-{image_count}"
            compare_cli_with_python(f"{command}, {image_count:,} images", command, inputs, output)
    for source in (run_directory, train_model(directory, image_size, embed_dim=624)):
        byte_count = (source / "private/model/model.safetensors").stat().st_size
        label = f"export --plain, {byte_count / 1e6:.0f} MB of weights"
        compare_cli_with_python(label, "export", [source], directory / f"export-{byte_count}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, default=5000, help="images in the large comparison")
    parser.add_argument("--size", type=int, default=64, help="the model's input size in pixels")
    parser.add_argument("--repeats", type=int, default=3, help="repeats of the 10-image comparison")
    parser.add_argument("--only-timm", action="store_true", help="run only the comparison")
    options = parser.parse_args()

    with TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["FL_CRYPT_CACHE"] = str(directory / "cache")
        write_images(directory, {10, 100, 1000, options.images})
        run_directory = train_model(directory, options.size, embed_dim=192)
        title = f"ViT-Tiny at {options.size} px"
        print(f"{title:{LABEL_WIDTH}}{'wall':>8}{'CPU':>9}{'peak':>10}")
        compare_with_timm(directory, run_directory, 10, options.repeats)
        compare_with_timm(directory, run_directory, options.images, 1)
        if not options.only_timm:
            compare_input_sizes(directory, run_directory, options.size)


if __name__ == "__main__":
    main()
