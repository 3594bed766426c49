"""The commands of the README and of each guide run as written, at a reduced size."""

import csv
import pickle
import re
import shutil
import sys

import datasets
import numpy as np
import pytest
from helpers import (
    CLI_PATH,
    REPOSITORY_ROOT,
    SUPPORT_DIRECTORY,
    build_tiny_overrides,
    write_class_directories,
    write_parquet,
)
from image_files import build_dicom, create_pixels, save_dicom, write_file
from PIL import Image

pytestmark = pytest.mark.slow

SMALL_COMMAND = f"{sys.executable} {SUPPORT_DIRECTORY / 'small_command.py'}"
CODE_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
CLASS_COUNTS = {"normal": 20, "tuberculosis": 20}


def run_guide(runner, page, replacements=(), prelude=()):
    """Run a page's code blocks in one shell script, and return its output.

    A block whose first line is `# PATH` is written to that file instead.

    Args:
        runner: Provides the working directory.
        page: The page's path in the repository.
        replacements: Pairs of a text that the page must contain, and its substitute.
        prelude: Shell commands to run first.
    """
    text = (REPOSITORY_ROOT / page).read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    commands = [f'fl-crypt() {{ {SMALL_COMMAND} "$@"; }}', *prelude]
    for language, block in CODE_BLOCK.findall(text):
        if language == "sh":
            commands.append(block)
        elif block.startswith("# "):
            path = runner.directory / block.splitlines()[0].removeprefix("# ")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
        elif language == "python":
            commands.append(f"python - <<'END'\n{block}END")
    write_parquet(runner.directory / "cifar", np.arange(60) % 3, np.arange(30) % 3)
    (runner.directory / "guide.sh").write_text("\n".join(commands))
    exit_code, _ = runner.run_command(
        "PATH=$BIN:$PATH bash -ex guide.sh > guide.log 2>&1",
        command=["bash", "-c"],
        BIN=str(CLI_PATH.parent),
        LOCAL_CIFAR=str(runner.directory / "cifar"),
        FLWR_HOME=str(runner.directory / "flwr"),
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    )
    output = (runner.directory / "guide.log").read_text()
    assert exit_code == 0, output
    return output


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def write_fake_checkout(directory):
    """Write the Makefile, and an up-to-date .venv whose commands use the current environment."""
    shutil.copy(REPOSITORY_ROOT / "Makefile", directory)
    for name in ("pyproject.toml", "constraints.txt"):
        (directory / name).touch()
    bin_directory = directory / ".venv/bin"
    bin_directory.mkdir(parents=True)
    test_file = REPOSITORY_ROOT / "tests/cipher/test_key.py"
    pytest_command = f"{sys.executable} -m pytest -p no:cacheprovider {test_file}"
    for name, command in (("fl-crypt", SMALL_COMMAND), ("pytest", pytest_command)):
        (bin_directory / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (bin_directory / name).chmod(0o700)
    (directory / ".venv/installed").touch()


def write_own_data_examples(root):
    """Write a small data set in each layout that docs/guides/own-data.md reads."""
    for name in ("scans", "hospitals/Bern", "hospitals/Oslo/train"):
        write_class_directories(root / name, CLASS_COUNTS)

    table_lines = ["image_id,diagnosis,severity,patient_id,hospital"]
    for index in range(80):
        label, severity = ("normal", "none") if index < 40 else ("tuberculosis", "mild")
        hospital = "Oslo" if index % 4 > 1 else "Bern"
        patient_id = index // 2
        pixels = create_pixels(index)
        table_lines.append(f"s{index:03},{label},{severity},P{patient_id},{hospital}")
        write_file(root / f"study/images/s{index:03}.png", pixels)
        write_file(root / f"download/{label}/images/{index}.png", pixels)
        write_file(root / f"download/{label}/masks/{index}.png", pixels // 128 * 255)
        dicom = build_dicom(create_pixels(index, 4095), PatientID=str(patient_id))
        save_dicom(root / f"export/{label}/IM{index:06}", dicom)
    write_file(root / "study/labels.csv", "\n".join(table_lines))

    images = np.stack([create_pixels(index) for index in range(40)])
    np.savez(root / "pneumoniamnist.npz", train_images=images, train_labels=np.arange(40) % 2)

    batch = {"data": np.zeros((2, 3072), np.uint8), "labels": [0, 1], "label_names": ["a", "b"]}
    batch_directory = root / "torchvision_root/cifar-10-batches-py"
    batch_directory.mkdir(parents=True)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"):
        (batch_directory / name).write_bytes(pickle.dumps(batch))


def test_readme_commands_run(runner):
    """`make` and pip run too, but against the environment that is already installed."""
    write_class_directories(runner.directory / "scans", CLASS_COUNTS)
    write_class_directories(runner.directory / "photos", {"new": 3})
    write_fake_checkout(runner.directory)
    text = (REPOSITORY_ROOT / "README.md").read_text().replace("clients=10", "clients=3")
    inline_commands = re.findall(r"`((?:pip install|fl-crypt run) .*?)`", text)
    offline_flags = "--dry-run --no-index --no-build-isolation"
    pip_function = f'pip() {{ (cd {REPOSITORY_ROOT} && python -m pip "$@" {offline_flags}); }}'
    python_overrides = build_tiny_overrides("output_dir=from-python")

    output = run_guide(
        runner,
        "README.md",
        replacements=[('["federation.rounds=2"]', repr(python_overrides))],
        prelude=[pip_function, *inline_commands],
    )

    assert re.search(r"Would install .*fl.crypt", output)
    assert "does not provide the extra" not in output
    assert re.search(r"\d+ passed", output)
    assert len(runner.read_results(runner.directory / "first")["rounds"]) == 5
    assert len(read_csv_rows(runner.directory / "classes.csv")) == 3
    python_results = runner.read_results(runner.directory / "from-python")
    assert float(output.splitlines()[-1]) == python_results["final"]["plain_accuracy"]


def test_tutorial_commands_print_documented_tables(runner):
    pixels = np.random.default_rng(0).integers(256, size=(1600, 8, 8, 3), dtype=np.uint8)
    columns = {"img": list(map(Image.fromarray, pixels)), "label": [0, 1, 2, 3] * 400}
    class_label = datasets.ClassLabel(names=["bird", "cat", "deer", "dog"])
    features = datasets.Features(img=datasets.Image(), label=class_label)
    local_repository = runner.directory / "hub"
    local_repository.mkdir()
    datasets.Dataset.from_dict(columns, features).to_parquet(local_repository / "test.parquet")
    page = "docs/guides/tutorial.md"

    output = run_guide(
        runner, page, [("uoft-cs/cifar10", str(local_repository)), ("seed=0,1,2", "seed=0,1")]
    )

    table_headers = re.findall(r"(.*)\n─", (REPOSITORY_ROOT / page).read_text())
    printed_lines = [line.split() for line in output.splitlines()]
    assert table_headers
    assert [header for header in table_headers if header.split() not in printed_lines] == []
    assert "SCAFFOLD" in (runner.directory / "study/report/table.tex").read_text()
    assert len(read_csv_rows(runner.directory / "classes.csv")) == 400


def test_own_data_guide_reads_every_layout(runner):
    write_own_data_examples(runner.directory)

    output = run_guide(runner, "docs/guides/own-data.md")

    for run_name in ("first", "second"):
        assert runner.read_results(runner.directory / run_name)["classes"] == list(CLASS_COUNTS)
    assert (runner.directory / "first/report/figures/confusion-vit.pdf").exists()
    assert (runner.directory / "sheet.png").exists()
    assert "high bit depth pixels scaled from 0..2000" in output


def test_sweeps_guide_finishes_every_job(runner):
    run_guide(runner, "docs/guides/sweeps.md")

    rows = read_csv_rows(runner.directory / "study/summary.csv")
    assert [row["finished"] for row in rows] == ["2"] * 6
    assert (runner.directory / "study/report/figures/final-vit.png").exists()


def test_seda_guide_attacks_student(runner):
    run_guide(runner, "docs/guides/seda.md")

    rows = runner.read_results(runner.directory / "robust")["robustness"]
    full_attacks = {(row["model"], row["threat"]) for row in rows if row["form"] == "full"}
    assert full_attacks == {("student", "white_box")}
    assert {row["model"] for row in rows if row["form"] == "short"} == {"vit"}


def test_extending_guide_runs_custom_classes(runner):
    run_guide(runner, "docs/guides/extending.md")

    pruned_results = runner.read_results(runner.directory / "pruned")
    assert len(pruned_results["rounds"]) == 4
    assert 0.05 < pruned_results["sparsity"] < 0.5
    sparse_results = runner.read_results(runner.directory / "sparse")
    assert len(sparse_results["rounds"]) == 4
    assert sparse_results["secure"] is True
    assert len(list(runner.directory.glob("sparse/private/clients/*/vit"))) == 4
