"""A steady-state round's operations and transfers, counted on the tests' fake device."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from harness import REPOSITORY_ROOT, build_python_path, measure_process

from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.factory import create_model

_SEARCH_PATH = (REPOSITORY_ROOT / "scripts/benchmarks", REPOSITORY_ROOT / "tests/support")
_CLASS_COUNT = 10


class RoundCounts(NamedTuple):
    operation_count: int
    byte_count: int  # between host and device, except in `save_checkpoint`


def count_round(overrides: Sequence[str], source_directory: Path = REPOSITORY_ROOT) -> RoundCounts:
    """Run the code in `source_directory` on the fake device, and return a round's counts."""
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "counts.json")
        command = [sys.executable, "-m", "targets.count_on_fake_device", "cuda", output_path]
        measure_process(
            [*command, "run", *overrides, "output_dir=run", "keystore=keys"],
            directory=directory,
            variables={"PYTHONPATH": build_python_path(source_directory, *_SEARCH_PATH)},
        )
        return get_steady_counts(json.loads(output_path.read_text()))


def get_steady_counts(rounds: Sequence[Mapping[str, int]]) -> RoundCounts:
    """Return the highest counts of the rounds between the first and the last."""
    return RoundCounts(
        max(entry["operations"] for entry in rounds[1:-1]),
        max(entry["bytes"] - entry["checkpoint_bytes"] for entry in rounds[1:-1]),
    )


def count_model_bytes(overrides: Sequence[str]) -> int:
    model = create_model(compose_config(list(overrides)).model, _CLASS_COUNT, load_weights=False)
    return sum(parameter.nbytes for parameter in model.parameters())
