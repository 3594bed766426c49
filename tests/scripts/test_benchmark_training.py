import json
import re
import sys

import pytest
import timm
import torch
from helpers import REPOSITORY_ROOT, write_parquet

from fl_crypt.models.factory import save_model

pytestmark = pytest.mark.slow

SCRIPT_COMMAND = (sys.executable, REPOSITORY_ROOT / "scripts/benchmarks/training.py")


def parse_table(output):
    """Return the last three cells of each row, by its run and baseline."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()]
    return {tuple(row[:2]): row[2:] for row in rows if len(row) == 5 and row[0] != "run"}


def build_entry(*points, machine="first"):
    """Return a stored run. Each point is a round's elapsed seconds and accuracy."""
    return {
        "machine": machine,
        "job": {"model": "vit"},
        "settings": {"lr": 0.001},
        "seconds": points[-1][0],
        "rounds": [
            {"seconds": seconds, "accuracy": accuracy, "loss": 1} for seconds, accuracy in points
        ],
    }


def test_flower_baseline_matches_fl_crypt_losses(runner):
    """Each client has a single batch, so the order of its images has no effect."""
    write_parquet(runner.directory / "data", [0] * 14 + [1, 2], [0, 0, 0, 0, 1, 2])
    torch.manual_seed(0)
    model = timm.create_model(
        "vit_tiny_patch16_224", img_size=8, patch_size=4, depth=1, embed_dim=24, num_classes=2
    )
    save_model(model, "ab", runner.directory / "model")
    arguments = ["data", "output", "--only", "fp32", f"--model=local-dir:{runner.directory}/model"]
    arguments += ["--clients=2", "--train-size=15", "--test-size=6", "--rounds=2"]

    exit_code, output = runner.run_command(*arguments, command=SCRIPT_COMMAND)

    assert exit_code == 0, output
    entries = json.loads((runner.directory / "output/measurements.json").read_text())
    losses = [metrics["loss"] for metrics in entries["fp32/fl-crypt"]["rounds"]]
    flower_losses = [metrics["loss"] for metrics in entries["fp32/flower"]["rounds"]]
    assert losses == pytest.approx(flower_losses, abs=1e-5)
    assert losses[1] < losses[0] - 1e-3
    speed_up = entries["fp32/flower"]["seconds"] / entries["fp32/fl-crypt"]["seconds"]
    rows = parse_table(output)
    assert list(rows) == [("fp32/fl-crypt", "fp32/flower")]
    assert rows["fp32/fl-crypt", "fp32/flower"][-1] == f"{speed_up:.2f}x"


def test_table_compares_stored_measurements(runner):
    entries = {
        "fp32/fl-crypt": build_entry((10, 0.90)),
        "fp32/pfl": build_entry((20, 0.93)),
        "fp32/flower": build_entry((20, 0.92)),
        "bf16/fl-crypt": build_entry((1, 0.92), machine="second"),  # not comparable
        "cifar10/fl-crypt": build_entry((5, 0.79), (10, 0.80), (15, 0.9)),
        "cifar10/pfl": build_entry((40, 0.85), (80, 0.80)),
        "cifar10/flower": build_entry((50, 0.70), (100, 0.95)),
        "dirichlet/fl-crypt": build_entry((1, 0.5)),
        "dirichlet/pfl": build_entry((90, 0.4)),
        "dirichlet/flower": build_entry((80, 0.6)),
    }
    (runner.directory / "measurements.json").write_text(json.dumps(entries))

    exit_code, output = runner.run_command(".", ".", "--only", command=SCRIPT_COMMAND)

    assert exit_code == 0, output
    assert parse_table(output) == {
        ("fp32/fl-crypt", "fp32/pfl"): ["10.0 s, 90.0%", "20.0 s, 93.0%", "2.00x, less accurate"],
        ("fp32/fl-crypt", "fp32/flower"): ["10.0 s, 90.0%", "20.0 s, 92.0%", "2.00x"],
        ("cifar10/fl-crypt, to 80.0%", "cifar10/pfl, lr 0.001"): ["10.0 s", "40.0 s", "4.00x"],
        ("dirichlet/fl-crypt, to 60.0%", "dirichlet/flower, lr 0.001"): [
            "not reached, at best 50.0%",
            "80.0 s",
            "-",
        ],
    }
    assert (runner.directory / "accuracy.png").read_bytes().startswith(b"\x89PNG")
