"""Sealed exports with block-wise encryption: export, encrypt, predict, decrypt and rotate."""

import csv
import io
import itertools
import json
import shutil
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import timm
import torch
from helpers import (
    SEDA_OVERRIDES,
    TinyRunner,
    find_files_containing,
    list_secret_encodings,
    load_saved_model,
    open_client_model,
)
from PIL import Image

import fl_crypt
from fl_crypt.keys.keystore import Keystore
from fl_crypt.keys.sealing import SealedFile
from fl_crypt.runs.loader import open_run
from fl_crypt.system import files
from fl_crypt.system.errors import InputError


def write_random_images(directory, count=20, size=(8, 8)):
    """Write PNG files, and return their pixels as an NCHW batch in [0, 1]."""
    directory.mkdir(parents=True)
    images = np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index:04}.png")
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def assert_matches_logits(predictions, logits, class_names):
    probabilities, class_indices = logits.softmax(1).max(1)
    actual_labels = [prediction.label for prediction in predictions]
    actual_probabilities = [prediction.probability for prediction in predictions]
    assert actual_labels == [class_names[index] for index in class_indices]
    assert actual_probabilities == pytest.approx(probabilities.tolist(), abs=1e-5)


def get_key_ids(results):
    return [client["key_id"] for client in results["clients"]]


class ExportedFiles(NamedTuple):
    model: Path
    key: Path
    queries: Path


class Deployment:
    """A finished run, images of its client 0, and a provider with a separate keystore."""

    def __init__(self, directory, *overrides):
        runner = TinyRunner(directory)
        self.results = runner.run(*overrides)
        self.directory = directory
        self.run_directory = runner.last_directory
        self.client_keystore = runner.keystore
        self.provider_keystore = directory / "provider"
        self.provider_key = fl_crypt.identity(keystore=self.provider_keystore)
        self.image_directory = directory / "images"
        self.pixels = write_random_images(self.image_directory)

    def export_and_encrypt(self, name, images=None, **export_options):
        directory = self.directory / name
        self.export(directory, client=0, **export_options)
        exported = ExportedFiles(
            directory / "model.sealed", directory / "key.sealed", directory / "queries"
        )
        self.encrypt(images or self.image_directory, exported.queries, key=exported.key)
        return exported

    def export(self, output, **options):
        options.setdefault("to", self.provider_key)
        return fl_crypt.export(self.run_directory, output, **options)

    def encrypt(self, images, output, **options):
        options.setdefault("keystore", self.client_keystore)
        return fl_crypt.encrypt(images, output, to=self.provider_key, **options)

    def predict(self, model, queries):
        return fl_crypt.predict(model, queries, keystore=self.provider_keystore)

    def open_as_provider(self, path, kind):
        identity = Keystore(self.provider_keystore, "me").identity
        return SealedFile(path.read_bytes(), kind).open(identity)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Shared by the tests that do not change the run."""
    return Deployment(tmp_path_factory.mktemp("deployment"))


@pytest.fixture(scope="module")
def exported(deployment):
    return deployment.export_and_encrypt("export")


def test_commands_classify_with_checkpoint_across_three_keystores(deployment, runner):
    root = runner.directory

    def run_as(party, *arguments):
        (root / party).mkdir(exist_ok=True)
        exit_code, output = runner.run_command(*arguments, "--keystore", f"{party}/keys")
        assert exit_code == 0, output
        return output

    shutil.copytree(deployment.run_directory / "private/model", root / "owner/checkpoint")
    write_random_images(root / "client/images", size=(13, 11))
    client_key = run_as("client", "identity").strip()
    provider_key = run_as("provider", "identity").strip()
    (root / "client/provider.pub").write_text(f"\ufeff{provider_key}\r\n")  # as saved on Windows

    recipient_options = ["--to", provider_key, "--key-to", client_key]
    run_as("owner", "export", "owner/checkpoint", *recipient_options, "-o", "export")
    shutil.move(root / "export/key.sealed", root / "client")
    shutil.move(root / "export/model.sealed", root / "provider")
    shutil.rmtree(root / "owner")
    key_options = ["--key", "client/key.sealed", "--to", "client/provider.pub"]
    run_as("client", "encrypt", "client/images", *key_options, "-o", "provider/queries")
    provider_csv = run_as("provider", "predict", "provider/model.sealed", "provider/queries")
    (root / "client/classes.csv").write_text(provider_csv)
    client_csv = run_as("client", "decrypt", "client/classes.csv")

    assert ".png" not in provider_csv
    rows = list(csv.DictReader(io.StringIO(client_csv)))
    assert len(rows) == 20
    model = load_saved_model(deployment.run_directory)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = model(torch.stack([transform(Image.open(root / row["image"])) for row in rows]))
    probabilities, class_indices = logits.softmax(1).max(1)
    assert [row["label"] for row in rows] == [str(index) for index in class_indices.tolist()]
    assert [float(row["probability"]) for row in rows] == pytest.approx(
        probabilities.tolist(), abs=1e-5
    )


def test_export_supports_each_seda_model(tmp_path):
    deployment = Deployment(tmp_path, *SEDA_OVERRIDES, "~hooks.robustness")
    with open_run(deployment.run_directory) as run:
        expected_logits = {
            name: classifier(deployment.pixels)
            for name, classifier in run.create_classifiers().items()
        }
    shutil.rmtree(deployment.run_directory / "private")  # an export needs only the sealed files

    exports = {name: deployment.export_and_encrypt(name, model=name) for name in expected_logits}

    for name, exported in exports.items():
        predictions = deployment.predict(exported.model, exported.queries)
        assert_matches_logits(predictions, expected_logits[name], deployment.results["classes"])
    with pytest.raises(InputError, match="prepared for another model"):
        deployment.predict(exports["student"].model, exports["vit"].queries)


def test_sealed_files_contain_no_plaintext(deployment, exported):
    payloads = [
        deployment.open_as_provider(exported.model, "export"),
        deployment.open_as_provider(exported.queries, "queries"),
    ]
    fragments = [
        payload[start : start + 24]
        for payload in payloads
        for start in range(0, len(payload) - 24, 97)
    ]
    encrypted_state, _ = open_client_model(deployment.run_directory, deployment.client_keystore, 0)
    plaintext_state = load_saved_model(deployment.run_directory).state_dict()
    for tensor in (*encrypted_state.values(), *plaintext_state.values()):
        fragments.append(tensor.numpy().tobytes()[:24])
    secrets = list_secret_encodings(deployment.client_keystore)

    assert not find_files_containing(exported.model.parent, [*fragments, *secrets])
    assert not find_files_containing(deployment.run_directory / "sealed", fragments)


def test_sealed_files_open_only_for_their_recipient(deployment, exported, tmp_path):
    with pytest.raises(InputError, match="is sealed to identity"):
        fl_crypt.predict(exported.model, exported.queries, keystore=deployment.client_keystore)
    with pytest.raises(InputError, match="is sealed to identity"):
        deployment.encrypt(
            deployment.image_directory,
            tmp_path / "queries",
            key=exported.key,
            keystore=deployment.provider_keystore,
        )


def test_queries_contain_no_file_name(deployment, exported):
    payload = deployment.open_as_provider(exported.queries, "queries")

    assert b".png" not in payload
    assert str(deployment.directory).encode() not in payload


def test_decrypt_restores_file_names_in_any_order(deployment, exported):
    aliased = deployment.predict(exported.model, exported.queries)

    named = fl_crypt.decrypt(aliased[::-1], keystore=deployment.client_keystore)[::-1]

    expected_names = sorted(map(str, deployment.image_directory.iterdir()))
    assert [row.image for row in named] == expected_names
    assert [row.probability for row in named] == [row.probability for row in aliased]
    # A provider that is also the client has already restored the names.
    assert fl_crypt.decrypt(named, keystore=deployment.client_keystore) == named


def test_decrypt_rejects_wrong_keystore_and_wrong_file(deployment, exported):
    aliased = deployment.predict(exported.model, exported.queries)
    image_path = deployment.image_directory / "0000.png"

    with pytest.raises(InputError, match="has no file name"):
        fl_crypt.decrypt(aliased, keystore=deployment.provider_keystore)
    with pytest.raises(InputError, match="neither the sealed predictions nor the CSV"):
        fl_crypt.decrypt(image_path, keystore=deployment.client_keystore)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "takes a client"),
        ({"client": 7}, "client=7: the run has clients 0 to 1"),
        ({"client": 0, "model": "student"}, "no encrypted student; --model takes vit"),
        ({"client": 0, "model": "blind"}, "no homomorphic student"),
    ],
)
def test_export_rejects_invalid_options(deployment, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        deployment.export(tmp_path / "export", **options)
    assert not list(tmp_path.iterdir())


def test_export_rejects_mistyped_key_and_source(deployment, tmp_path):
    key = deployment.provider_key
    wrong_digit = "1" if key[9] == "0" else "0"

    with pytest.raises(InputError, match="whole public key"):
        deployment.export(tmp_path / "export", client=0, to=key[:9] + wrong_digit + key[10:])
    with pytest.raises(InputError, match="neither a directory nor the name of a timm model"):
        fl_crypt.export("outputs/typo", tmp_path / "export", to=key)
    assert not list(tmp_path.iterdir())


def test_export_and_encrypt_keep_existing_output(deployment, exported):
    contents = [path.read_bytes() for path in exported]

    with pytest.raises(InputError, match=r"model\.sealed exists"):
        deployment.export(exported.model.parent, client=1)
    with pytest.raises(InputError, match="queries exists"):
        deployment.encrypt(deployment.image_directory, exported.queries, key=exported.key)

    assert [path.read_bytes() for path in exported] == contents


def test_encrypt_rejects_invalid_input(deployment, exported, tmp_path):
    output = tmp_path / "queries"
    images = shutil.copytree(deployment.image_directory, tmp_path / "images")
    (images / "0019.png").write_bytes(b"\x89PNG truncated")

    with pytest.raises(InputError, match="no evaluation keys"):
        deployment.encrypt(images, output, key=exported.key, send_keys=True)
    with pytest.raises(InputError, match=r"cannot read .*0019\.png"):
        deployment.encrypt(images, output, key=exported.key)
    with pytest.raises(InputError, match="holds no images"):
        deployment.encrypt(deployment.client_keystore, output, key=exported.key)
    assert not output.exists()


def test_predict_rejects_swapped_files(deployment, exported):
    with pytest.raises(InputError, match="holds a sealed 'queries'"):
        deployment.predict(exported.queries, exported.model)


def test_encrypt_and_predict_stream_queries(tmp_path):
    deployment = Deployment(
        tmp_path, "model.image_size=64", "+model.options={depth:1,embed_dim:24}"
    )
    warm_up = deployment.export_and_encrypt("warm-up")
    deployment.predict(warm_up.model, warm_up.queries)
    write_random_images(tmp_path / "many", count=640)

    tracemalloc.start()
    try:
        exported = deployment.export_and_encrypt("export", images=tmp_path / "many")
        predictions = deployment.predict(exported.model, exported.queries)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert len(predictions) == 640
    assert peak_bytes < exported.queries.stat().st_size / 3


def test_rotate_replaces_key_of_one_client(tmp_path):
    deployment = Deployment(tmp_path, "encryption=permutation")
    run_directory = deployment.run_directory
    old_key_id, other_key_id = get_key_ids(deployment.results)
    old_export = deployment.export_and_encrypt("old")

    (new_key_id,) = fl_crypt.rotate(run_directory, 0).values()

    results = json.loads((run_directory / "results.json").read_text())
    assert new_key_id != old_key_id
    assert get_key_ids(results) == [new_key_id, other_key_id]

    new_export = deployment.export_and_encrypt("new")
    model = load_saved_model(run_directory)
    images = 2 * deployment.pixels - 1
    expected_logits = model(images)
    for exported in (new_export, old_export):  # an earlier export keeps working
        predictions = deployment.predict(exported.model, exported.queries)
        assert_matches_logits(predictions, expected_logits, results["classes"])
    with pytest.raises(InputError, match=f"under key '{old_key_id}'"):
        deployment.predict(new_export.model, old_export.queries)

    keystore = Keystore(deployment.client_keystore, "client-0")
    new_key = keystore.load_key(new_key_id)
    old_key_images = fl_crypt.encrypt_images(images, keystore.load_key(old_key_id), 4)
    old_key_logits = fl_crypt.encrypt_model(model, new_key)(old_key_images)
    assert new_key.kind == "permutation"
    assert (old_key_logits - expected_logits).abs().max() > 0.01


@pytest.mark.parametrize("completed_write_count", range(4))
def test_rotate_survives_interruption(deployment, tmp_path, monkeypatch, completed_write_count):
    run_directory = shutil.copytree(deployment.run_directory, tmp_path / "run")
    keystore = shutil.copytree(deployment.client_keystore, tmp_path / "keystore")
    write_counter = itertools.count()
    original_write_bytes = files.write_bytes

    def write_until_interrupted(*args, **kwargs):
        if next(write_counter) >= completed_write_count:
            raise KeyboardInterrupt
        original_write_bytes(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_bytes", write_until_interrupted)
        fl_crypt.rotate(run_directory, keystore=keystore)

    for client_id in (0, 1):
        actual, expected = open_client_model(run_directory, keystore, client_id)
        torch.testing.assert_close(actual, expected)
    new_key_ids = fl_crypt.rotate(run_directory, keystore=keystore)
    results = json.loads((run_directory / "results.json").read_text())
    assert get_key_ids(results) == list(new_key_ids.values())


def test_rotate_rejects_unknown_client_and_wrong_keystore(deployment):
    with pytest.raises(InputError, match="client=2: the run has"):
        fl_crypt.rotate(deployment.run_directory, 2)
    with pytest.raises(InputError, match="has no key"):
        fl_crypt.rotate(deployment.run_directory, keystore=deployment.provider_keystore)
