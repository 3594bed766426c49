"""Unsealed exports, loaded as their users would, and a run as the initial model of another."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import (
    REPOSITORY_ROOT,
    SEDA_OVERRIDES,
    find_files_containing,
    load_saved_model,
    write_class_directories,
)

import fl_crypt
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.factory import create_model
from fl_crypt.runs.loader import open_run
from fl_crypt.system.errors import InputError

ROTATED_PHOTO = "test/dog/st101.jpg"  # its EXIF orientation is 90 degrees
HOMOMORPHIC_OVERRIDES = [
    "client=blind",
    "client.student.widths=[4,4,4]",
    "client.student.rounds=1",
    "client.student.min_steps=0",
]


def run_model_card_examples(export_directory, image_path, monkeypatch):
    """Execute the model card's code on an image, and return each example's probabilities."""
    monkeypatch.chdir(export_directory)
    shutil.copy(image_path, "image.jpg")
    model_card = (export_directory / "README.md").read_text()
    namespace = {}
    probabilities = []
    for code in re.findall(r"```python\n(.*?)```", model_card, re.DOTALL):
        exec(code, namespace)
        if "logits" in namespace:
            probabilities.append(torch.as_tensor(namespace["logits"])[0].softmax(0).tolist())
    return probabilities


def compute_onnx_logits(export_directory, images):
    session = onnxruntime.InferenceSession(export_directory / "model.onnx")
    (logits,) = session.run(None, {"images": images.numpy()})
    return logits


@pytest.fixture(scope="module")
def export_directory(photo_run, tmp_path_factory):
    """An export of the photo run, for both timm and ONNX Runtime."""
    directory = tmp_path_factory.mktemp("export")
    fl_crypt.export(photo_run, directory, plain=True, onnx=True)
    return directory


@pytest.mark.parametrize("batch_size", [1, 7])
def test_onnx_export_matches_timm_export(export_directory, batch_size):
    model = timm.create_model(f"local-dir:{export_directory}", pretrained=True).eval()
    images = torch.randn(batch_size, 3, 8, 8)

    actual = compute_onnx_logits(export_directory, images)

    np.testing.assert_allclose(actual, model(images).detach(), atol=1e-4)


def test_export_contains_no_local_path(export_directory, photo_directory):
    path_fragments = [bytes(REPOSITORY_ROOT), bytes(photo_directory.parent), b".py"]

    assert not find_files_containing(export_directory, path_fragments)


def test_model_card_warns_that_weights_are_unsealed(export_directory):
    assert "not sealed" in (export_directory / "README.md").read_text()


def test_model_card_examples_match_classify(
    export_directory, photo_run, photo_directory, tmp_path, monkeypatch, capsys
):
    (row,) = fl_crypt.classify(photo_run, photo_directory / ROTATED_PHOTO)
    directory = shutil.copytree(export_directory, tmp_path / "export")

    timm_probabilities, onnx_probabilities = run_model_card_examples(
        directory, row.image, monkeypatch
    )

    expected = pytest.approx(list(row.probabilities.values()), abs=1e-5)
    assert timm_probabilities == expected
    assert onnx_probabilities == expected
    assert capsys.readouterr().out.split() == [row.label] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "stages"),
    [(SEDA_OVERRIDES, ["ensemble", "student"]), (HOMOMORPHIC_OVERRIDES, ["blind"])],
    ids=["seda", "homomorphic"],
)
def test_later_stages_evaluate_and_export_to_onnx(
    train_run, photo_directory, monkeypatch, overrides, stages
):
    run_directory = train_run(photo_directory, *overrides)
    results = json.loads((run_directory / "results.json").read_text())

    for stage in stages:
        expected_accuracy = pytest.approx(results["models"][stage]["plain_accuracy"], abs=1e-12)
        for data in (None, photo_directory):
            evaluation = fl_crypt.evaluate(run_directory, data, model=stage)
            assert evaluation.metrics["accuracy"].value == expected_accuracy

        directory = run_directory.parent / stage
        with pytest.raises(InputError, match=r"timm has no architecture .* --onnx"):
            fl_crypt.export(run_directory, directory, plain=True, model=stage)
        fl_crypt.export(run_directory, directory, onnx=True, model=stage)

        with open_run(run_directory) as run:
            classifier = run.create_classifiers()[stage]
        images = classifier.preprocess(torch.rand(5, 3, 8, 8))
        expected_logits = classifier.network(images)
        np.testing.assert_allclose(
            compute_onnx_logits(directory, images), expected_logits, atol=1e-4
        )

        (row,) = fl_crypt.classify(run_directory, photo_directory / ROTATED_PHOTO, model=stage)
        (probabilities,) = run_model_card_examples(directory, row.image, monkeypatch)
        assert probabilities == pytest.approx(list(row.probabilities.values()), abs=1e-4)


def test_export_merges_adapters_of_format_1_run(format_1_runs, tmp_path):
    run_directory = format_1_runs / "lora"

    fl_crypt.export(run_directory, tmp_path / "private/model", plain=True)

    expected = load_saved_model(run_directory).state_dict()
    torch.testing.assert_close(load_saved_model(tmp_path).state_dict(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "--plain for timm"), ({"plain": True, "to": "key"}, "--to is for a sealed export")],
)
def test_export_needs_either_sealed_or_unsealed_format(photo_run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fl_crypt.export(photo_run, tmp_path, **options)


def test_export_rejects_non_empty_directory(photo_run):
    with pytest.raises(InputError, match="exists"):
        fl_crypt.export(photo_run, photo_run, plain=True)


def test_model_name_accepts_run_or_export(photo_run, tmp_path):
    fl_crypt.export(photo_run, tmp_path / "007 é", plain=True)
    expected_head = load_saved_model(photo_run).head.weight[[2, 1]]

    for model_name in (photo_run, f"local-dir:{photo_run}", tmp_path / "007 é"):
        model_config = compose_config([f"model.name={model_name}"]).model
        model = create_model(model_config, ["émeu", "dog"], load_weights=True)
        assert torch.equal(model.head.weight, expected_head)


def test_run_fine_tunes_earlier_run_on_new_classes(photo_run, train_run, tmp_path):
    data_directory = write_class_directories(tmp_path / "insects", {"ant": 20, "bee": 20})

    run_directory = train_run(
        data_directory, f"model.name={photo_run}", "model.pretrained=true", "train.mode=head"
    )

    model = load_saved_model(run_directory)
    assert model.pretrained_cfg["label_names"] == ["ant", "bee"]
    expected_blocks = load_saved_model(photo_run).blocks.state_dict()
    torch.testing.assert_close(model.blocks.state_dict(), expected_blocks)


def test_model_name_rejects_unusable_source(photo_run, train_run, tmp_path):
    data_directory = write_class_directories(tmp_path / "insects", {"ant": 20, "bee": 20})

    with pytest.raises(InputError, match="would discard"):
        compose_config([f"model.name={photo_run}", "model.pretrained=false"])
    with pytest.raises(InputError, match="holds no run and no timm model"):
        compose_config([f"model.name={data_directory}"])
    with pytest.raises(InputError, match="no such model, there is no such directory"):
        train_run(data_directory, "model.name=outputs/missing", "model.pretrained=true")
