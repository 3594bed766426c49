"""What `fl-crypt data`, `inspect_data` and `fl-crypt run` report about a dataset."""

import numpy as np
import pytest
from image_files import write_file, write_images
from PIL import Image

import fl_crypt
from fl_crypt.system.errors import InputError


def test_inspect_data_counts_match_run(runner):
    overrides = runner.build_overrides("partition=dirichlet", "federation.rounds=1")

    overview = fl_crypt.inspect_data(overrides)

    assert not runner.last_directory.exists()
    results = fl_crypt.run(overrides)
    assert overview.counts["train"] == [client["label_counts"] for client in results["clients"]]
    assert np.sum(overview.counts["test"]) == 40


def test_data_command_prints_tables_and_writes_contact_sheet(runner):
    root = runner.directory / "my scans, 2"
    for class_name, red_and_green in {"[red]é": (200, 0), "b": (0, 200)}.items():
        for index in range(10):
            pixels = np.full((9, 9, 3), (*red_and_green, index), np.uint8)
            write_file(root / class_name / f"{index}.png", pixels)
    write_file(root / "notes.pdf", "text")
    overrides = [
        "data=folder",
        f"data.path={root.name}",
        "model.image_size=16",
        "data.source.evaluate=val",
    ]

    exit_code, output = runner.run_command(
        "data", *overrides, "-o", "sheet.png", "federation.clients=2"
    )

    assert exit_code == 0, output
    assert "2 classes ([red]é, b); images: 16 train, 2 validation; stored at 16x16" in output
    assert ".pdf files, not read as images: 1" in output
    assert ["[red]é", "8", "1"] in [line.split() for line in output.splitlines()]
    sheet_path = runner.directory / "sheet.png"
    assert sheet_path.stat().st_mode & 0o077 == 0
    with Image.open(sheet_path) as sheet:
        assert sheet.getpixel((60, 90))[:2] == (200, 0)
        assert sheet.getpixel((60, 230))[:2] == (0, 200)


@pytest.mark.parametrize(
    ("output_name", "cause"),
    [
        ("scans/a/s000.png", "exists"),
        ("scans/new.png", "write it outside"),
        ("x.txt", "must end in"),
    ],
)
def test_inspect_data_rejects_invalid_output_path(tmp_path, output_name, cause):
    write_images(tmp_path / "scans", {"a": 1})
    overrides = ["data=folder", f"data.path={tmp_path / 'scans'}", "model.image_size=16"]

    with pytest.raises(InputError, match=cause):
        fl_crypt.inspect_data(overrides, output=tmp_path / output_name)


def test_run_command_suggests_data_path_when_download_fails(runner):
    overrides = runner.build_overrides("data=cifar10")

    exit_code, output = runner.run_command("run", *overrides, HF_HUB_OFFLINE="1")

    assert exit_code == 2
    assert "could not download uoft-cs/cifar10; set data.path" in output
