"""Time, memory and file sizes of homomorphic (CKKS) inference.

python scripts/benchmarks/homomorphic.py RUN IMAGES

Each command is timed as a whole process, including its imports and the encoding of the model.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from harness import FL_CRYPT_COMMAND, create_parser, measure_process, parse_directory

import fl_crypt
from fl_crypt.data.images.discovery import find_images
from fl_crypt.reporting.console import print_table

HEADERS = [
    "command and images",
    "seconds",
    "s per image",
    "CPU s per image",
    "largest process, GB",
    "all processes, sampled, GB",
]


def export_student(run_directory: Path, directory: Path) -> str:
    """Export the student for a new client and provider, and return the provider's identity."""
    client = fl_crypt.identity(keystore=directory / "client")
    provider = fl_crypt.identity(keystore=directory / "provider")
    options = ["--model=blind", "--to", provider, "--key-to", client, "-o", directory]
    # In a subprocess, because later children would inherit this process's peak memory.
    measure_process([*FL_CRYPT_COMMAND, "export", run_directory, *options])
    return provider


def measure_queries(
    name: str, image_paths: list[Path], provider: str, directory: Path
) -> list[list[str]]:
    """Encrypt, classify and decrypt `image_paths`, and return a table row for each command."""
    queries_path = directory / f"{name}.queries"
    answers_path = directory / f"{name}.answers"
    key_options = ["--key", directory / "key.sealed", "--to", provider]
    commands: list[tuple[str, str, list[object]]] = [
        ("client", "encrypt", [*image_paths, *key_options, "-o", queries_path]),
        ("provider", "predict", [directory / "model.sealed", queries_path, "-o", answers_path]),
        ("client", "decrypt", [answers_path]),
    ]
    image_count = len(image_paths)
    rows = []
    for party, command, arguments in commands:
        measurement = measure_process(
            [*FL_CRYPT_COMMAND, command, *arguments, "--keystore", directory / party],
            sample_pss=True,
        )
        values = [
            measurement.seconds,
            measurement.seconds / image_count,
            measurement.cpu_seconds / image_count,
            measurement.peak_gb,
            measurement.peak_pss_gb,
        ]
        rows.append([f"{command} {image_count}", *(f"{value:.2f}" for value in values)])
    return rows


def print_file_sizes(directory: Path) -> None:
    (evaluation_keys_path,) = (directory / "provider").glob("*/*.evaluation")
    paths = {
        "evaluation keys": evaluation_keys_path,
        "one query": directory / "single.queries",
        "one answer": directory / "single.answers",
        "model": directory / "model.sealed",
    }
    rows = [[name, f"{path.stat().st_size:,}"] for name, path in paths.items()]
    print_table(["file", "bytes"], rows)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", type=parse_directory, help="a run with client=blind")
    parser.add_argument("images", type=Path, help="a directory of at least --batch images")
    parser.add_argument("--batch", type=int, default=20, help="images in the first query file")
    options = parser.parse_args()

    image_paths = find_images(options.images)[: options.batch]
    with TemporaryDirectory() as name:
        directory = Path(name)
        provider = export_student(options.run, directory)
        rows = measure_queries("batch", image_paths, provider, directory)
        rows += measure_queries("single", image_paths[:1], provider, directory)
        print_table(HEADERS, rows)
        print_file_sizes(directory)


if __name__ == "__main__":
    main()
