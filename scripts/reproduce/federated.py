"""Table 3 of the block-wise encryption paper: federated against centralised training.

python scripts/reproduce/federated.py OUTPUT [OVERRIDES] [--cifar10 DIRECTORY] [--jobs 2]

Without overrides, it uses the paper's settings. A run that is already in OUTPUT is resumed from its
checkpoint, with its original settings.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib

import fl_crypt
from fl_crypt.config.schema import config_to_dict
from fl_crypt.jobs.compose import compose_config
from fl_crypt.reporting.console import print_table
from fl_crypt.reporting.formatting import format_percent
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.results import Results

# The paper evaluates its "integrated model" on encrypted images, and its baseline on plaintext.
OVERRIDES_BY_KIND = {"federated": [], "centralised": ["federation.clients=1", "encryption=none"]}
PAPER_ACCURACIES = {"cifar10": (0.977, 0.978), "cifar100": (0.851, 0.851)}  # by kind
PAPER_EXAMPLE_COUNTS = {"train": 50_000, "test": 10_000}
RECIPE_KEYS = ("seed", "model", "partition", "federation", "train", "strategy", "client")
IGNORED_KEYS = {"threads", "compile", "cuda_graphs", "connect_timeout", "reply_timeout"}


def run_or_resume(run_directory: Path, overrides: list[str]) -> Results:
    if run_directory.exists():
        return fl_crypt.resume(run_directory)
    return fl_crypt.run([*overrides, f"output_dir='{run_directory}'"])


def list_changed_settings(actual: Any, expected: Any, key: str) -> Iterator[str]:
    """Yield an override for each value under `key` that differs between two nested configs."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        for name in sorted((actual.keys() | expected.keys()) - IGNORED_KEYS):
            yield from list_changed_settings(actual.get(name), expected.get(name), f"{key}.{name}")
    elif actual != expected:
        yield f"{key}={actual}"


def list_differences_from_paper(data_name: str, results: Results) -> Iterator[str]:
    config = config_to_dict(RunDirectory(results["output_dir"]).read().config)
    paper_config = config_to_dict(compose_config([f"experiment=paper_{data_name}"]))
    for key in RECIPE_KEYS:
        yield from list_changed_settings(config[key], paper_config[key], key)
    for split_name, expected_count in PAPER_EXAMPLE_COUNTS.items():
        example_count = sum(client[f"{split_name}_examples"] for client in results["clients"])
        if example_count != expected_count:
            yield f"{example_count} {split_name} images"


def train_all(options: argparse.Namespace) -> dict[tuple[str, str], Results]:
    """Return the results of each data set and kind of training."""
    tasks = {}
    for data_name in PAPER_ACCURACIES:
        overrides = [f"experiment=paper_{data_name}"]
        data_directory = getattr(options, data_name)
        if data_directory:
            overrides.append(f"data.path='{data_directory}'")
        for kind, kind_overrides in OVERRIDES_BY_KIND.items():
            tasks[data_name, kind] = joblib.delayed(run_or_resume)(
                options.output / f"{data_name}-{kind}",
                [*overrides, *options.overrides, *kind_overrides],
            )
    return dict(zip(tasks, joblib.Parallel(options.jobs)(tasks.values()), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the directory for the four runs")
    parser.add_argument("overrides", nargs="*", help="as for fl-crypt run")
    parser.add_argument("--jobs", type=int, default=1, help="parallel runs; they share the cores")
    for data_name in PAPER_ACCURACIES:
        parser.add_argument(f"--{data_name}", type=Path, metavar="DIRECTORY", help="a local copy")
    results = train_all(parser.parse_intermixed_args())

    rows = []
    for data_name, paper_accuracies in PAPER_ACCURACIES.items():
        accuracies = [
            results[data_name, "federated"]["final"]["encrypted_accuracy"],
            results[data_name, "centralised"]["final"]["plain_accuracy"],
            *paper_accuracies,
        ]
        rows.append([data_name, *map(format_percent, accuracies)])
    headers = ["data", "federated, encrypted", "centralised, plaintext"]
    print_table([*headers, *(f"paper: {kind}" for kind in OVERRIDES_BY_KIND)], rows)
    for data_name in PAPER_ACCURACIES:
        differences = list_differences_from_paper(data_name, results[data_name, "federated"])
        text = ", ".join(differences) or "nothing"
        print(f"{data_name} differs from experiment=paper_{data_name} in: {text}")


if __name__ == "__main__":
    main()
