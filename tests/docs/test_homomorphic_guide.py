"""The commands in the guide to homomorphic inference, with a smaller run."""

import csv
import re
import shlex

import psutil
import pytest
from helpers import (
    REPOSITORY_ROOT,
    build_tiny_overrides,
    find_files_containing,
    write_class_directories,
)

RUN_OVERRIDES = build_tiny_overrides(
    "client.student.widths=[4,8,8]",
    "client.student.rounds=3",
    "client.student.batch_size=16",
    "hooks.blind.examples=1",
    "data.train_size=null",
    "data.test_size=null",
    "report=true",
)


@pytest.mark.slow
def test_guide_commands_classify_images_privately(runner):
    write_class_directories(runner.directory / "scans", {"normal": 20, "tuberculosis": 20})
    write_class_directories(runner.directory / "photos", {"normal": 2, "tuberculosis": 2})
    guide = (REPOSITORY_ROOT / "docs/guides/blind.md").read_text()

    outputs = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).splitlines():
        command_line, _, redirect_path = line.partition(" > ")
        _, command, *arguments = shlex.split(command_line, comments=True)
        if command == "run":
            arguments += RUN_OVERRIDES
        exit_code, output = runner.run_command(command, *arguments, OMP_NUM_THREADS="2")
        assert exit_code == 0, output
        outputs[command] = output
        if redirect_path:
            (runner.directory / redirect_path).write_text(output)

    process_count = min(2, psutil.cpu_count(logical=False))
    assert f"GB of memory; processes: {process_count}" in outputs["predict"]
    rows = list(csv.DictReader((runner.directory / "classes.csv").read_text().splitlines()))
    assert list(rows[0]) == ["image", "label", "probability"]
    assert [row["label"] for row in rows] == ["normal"] * 2 + ["tuberculosis"] * 2
    assert all(row["image"].startswith(f"photos/{row['label']}/") for row in rows)

    assert not find_files_containing(runner.directory / "provider-keys", [b"photos"])
    exit_code, output = runner.run_command(
        "decrypt", "answers.sealed", "--keystore", "provider-keys"
    )
    assert exit_code == 2
    assert "is sealed to identity" in output
