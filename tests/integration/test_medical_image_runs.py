"""Runs on 16-bit and DICOM files."""

import logging
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from helpers import find_files_containing
from high_bit_depth_datasets import write_16_bit_dataset
from image_files import (
    CLASSES,
    build_dicom,
    create_pixels,
    encode_png,
    load_full_dataset,
    save_dicom,
    write_file,
)

import fl_crypt
from fl_crypt.system.errors import InputError

STRUCTURED_REPORT_PATH = Path(pydicom.__file__).parent / "data/test_files/test-SR.dcm"


def run_on_directory(runner, root):
    data_overrides = ["data=folder", f"data.path={root}"]
    sizes = ["data.train_size=null", "data.test_size=null"]
    return runner.run(*data_overrides, *sizes, "federation.rounds=1")


def test_encrypt_uses_pixel_range_and_reader_version_of_run(runner):
    root = write_16_bit_dataset(runner.directory / "scans", [1000, 4095] * 2)
    assert run_on_directory(runner, root)["pixel_range"] == [0, 4095]
    export_directory = runner.directory / "export"
    public_key = fl_crypt.identity(keystore=runner.keystore)
    fl_crypt.export(runner.last_directory, export_directory, to=public_key, client=0)

    def predict_probabilities(paths, queries_name, **options):
        queries = export_directory / queries_name
        key = export_directory / "key.sealed"
        fl_crypt.encrypt(
            paths, queries, key=key, to=public_key, keystore=runner.keystore, **options
        )
        model = export_directory / "model.sealed"
        predictions = fl_crypt.predict(model, queries, keystore=runner.keystore)
        return [prediction.probability for prediction in predictions]

    # Five encodings of the first training image.
    pixels = np.round(create_pixels(0, 1000) / 4095 * 255).astype(np.uint8)
    values_16_bit = pixels.astype(np.uint16) * 257
    path_8_bit = write_file(runner.directory / "8.png", pixels)
    path_12_bit = root / "train/normal/00.png"
    path_16_bit = write_file(runner.directory / "16.png", values_16_bit)
    dicom_path = save_dicom(runner.directory / "IM1", build_dicom(create_pixels(0, 1000)))
    sbit_path = runner.directory / "sbit.png"  # only reader version 3 applies its sBIT chunk
    sbit_path.write_bytes(encode_png(values_16_bit, 8))

    expected, *probabilities = predict_probabilities(
        [path_8_bit, path_12_bit, dicom_path, sbit_path], "default"
    )
    assert probabilities == pytest.approx([expected] * 3, abs=1e-6)

    with pytest.raises(InputError, match=r"16\.png .* would clip .* --pixel-range"):
        predict_probabilities([path_12_bit, path_16_bit], "explicit")
    probabilities = predict_probabilities(path_16_bit, "explicit", pixel_range=(0, 65535))
    assert probabilities == pytest.approx([expected], abs=1e-6)


def test_run_on_dicom_writes_no_patient_field(runner, caplog, capfd):
    root = runner.directory / "export"
    patient_name = "Zq^Secret"
    birth_date = "19010203"
    id_prefix = "MRN-" + "7" * 70  # too long, so that pydicom's validation would quote it
    with warnings.catch_warnings(action="ignore"):
        for index in range(40):
            scan = build_dicom(
                create_pixels(index),
                PatientID=f"{id_prefix}{index // 2}",
                PatientName=patient_name,
                PatientBirthDate=birth_date,
            )
            save_dicom(root / CLASSES[index // 20] / f"IM{index}", scan)
    (root / "report.dcm").write_bytes(STRUCTURED_REPORT_PATH.read_bytes())
    caplog.clear()

    with (
        caplog.at_level(logging.INFO),
        warnings.catch_warnings(record=True, action="always") as recorded_warnings,
    ):
        run_on_directory(runner, root)

    secrets = [patient_name, birth_date, id_prefix]
    warning_texts = [str(warning.message) for warning in recorded_warnings]
    output = f"{caplog.text}{capfd.readouterr()}{warning_texts}"
    assert not [secret for secret in secrets if secret in output]
    assert not find_files_containing(runner.last_directory, [text.encode() for text in secrets])
    assert "DICOM files without an image: 1" in load_full_dataset(root).notes
