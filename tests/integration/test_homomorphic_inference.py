"""Homomorphic inference from training to a CSV file, with a keystore for each of three parties."""

import csv
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import TinyRunner, find_files_containing, wait_until
from PIL import Image

import fl_crypt
from fl_crypt.handover.predictions import OUT_OF_RANGE
from fl_crypt.homomorphic.ckks import CkksSecretKey, get_scheme
from fl_crypt.homomorphic.client import ClientKeys
from fl_crypt.homomorphic.export import export_student
from fl_crypt.homomorphic.file_formats import (
    EVALUATION_KEYS_KIND,
    MODEL_KIND,
    PREDICTIONS_KIND,
    QUERIES_KIND,
    SECRET_KEY_KIND,
)
from fl_crypt.keys.keystore import Keystore, find_recipient_keystore, read_public_key
from fl_crypt.keys.sealing import open_sealed_file, read_frames, write_frames
from fl_crypt.runs.loader import open_run
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError

RUN_OVERRIDES = [
    "client=blind",
    "client.student.widths=[4,8,8]",
    "client.student.rounds=3",
    "client.student.batch_size=16",
    "hooks.blind.examples=2",
    "federation.rounds=1",
    "data=folder",
    "data.source.size=48",
    "data.train_size=null",
    "data.test_size=null",
]
MIN_EVALUATION_KEY_BYTES = 4e7


def write_striped_images(root, count_per_class, seed):
    """Write noisy 40x56 images whose class is the direction of their stripes."""
    rng = np.random.default_rng(seed)
    paths = []
    for class_name, coordinates in zip(
        ("horizontal", "vertical"), np.indices((40, 56)), strict=True
    ):
        (root / class_name).mkdir(parents=True)
        for index in range(count_per_class):
            stripes = 128 + 60 * np.sin(coordinates / 2 + rng.uniform(0, 6))
            path = root / class_name / f"patient-Müller-{index}.png"
            Image.fromarray(rng.normal(stripes, 15).clip(0, 255).astype(np.uint8)).save(path)
            paths.append(path)
    return paths


def load_public_key(keystore):
    return read_public_key(fl_crypt.identity(keystore=keystore))


def read_sealed_frames(path, kind, keystore):
    with open_sealed_file(path, kind) as sealed_file:
        identity = find_recipient_keystore(sealed_file, keystore).existing_identity
        return list(read_frames(sealed_file, identity))


class Deployment:
    """An exported student, after one request from a client and the provider's reply."""

    def __init__(self, directory):
        write_striped_images(directory / "scans", count_per_class=30, seed=0)
        self.runner = TinyRunner(directory)
        self.results = self.runner.run(*RUN_OVERRIDES, f"data.path={directory / 'scans'}")
        self.run_directory = self.runner.last_directory

        self.client_keystore = directory / "client"
        self.provider_keystore = directory / "provider"
        self.provider_key = fl_crypt.identity(keystore=self.provider_keystore)
        self.export_directory = directory / "export"
        self.model_id = fl_crypt.export(
            self.run_directory,
            self.export_directory,
            to=self.provider_key,
            key_to=fl_crypt.identity(keystore=self.client_keystore),
            model="blind",
        )
        self.model_path = self.export_directory / "model.sealed"

        self.image_paths = write_striped_images(directory / "photos", count_per_class=2, seed=1)
        self.queries_path = self.encrypt(directory / "photos", self.export_directory / "queries")
        self.predictions_path = self.export_directory / "predictions"
        assert self.predict(self.queries_path, self.predictions_path) == []
        self.predictions = self.decrypt(self.predictions_path)

    def encrypt(self, images, output, **options):
        defaults = {
            "key": self.export_directory / "key.sealed",
            "to": self.provider_key,
            "keystore": self.client_keystore,
        }
        fl_crypt.encrypt(images, output, **(defaults | options))
        return output

    def predict(self, queries, output, **options):
        options.setdefault("keystore", self.provider_keystore)
        return fl_crypt.predict(self.model_path, queries, output, **options)

    def decrypt(self, predictions, output=None):
        return fl_crypt.decrypt(predictions, output, keystore=self.client_keystore)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    return Deployment(tmp_path_factory.mktemp("homomorphic"))


@pytest.fixture(scope="module")
def single_query(deployment, tmp_path_factory):
    """A second request, with the last image and without the evaluation keys."""
    output = tmp_path_factory.mktemp("single query") / "queries"
    return deployment.encrypt(deployment.image_paths[-1], output)


@pytest.fixture(scope="module")
def encrypted_logits(deployment):
    """The first ciphertext of the provider's reply."""
    frames = read_sealed_frames(
        deployment.predictions_path, PREDICTIONS_KIND, deployment.client_keystore
    )
    return frames[1]


def test_run_trains_student_and_evaluates_it_under_encryption(deployment):
    last_round = deployment.results["rounds"][-1]
    sample = deployment.results["blind"]

    assert last_round["stage"] == "blind"
    assert last_round["accuracy"] > 0.9
    assert sample["examples"] == sample["same_answer"] == 2
    assert sample["encrypted_accuracy"] == sample["plain_accuracy"] == 1
    assert 0 < sample["max_logit_difference"] < 0.01


def test_decrypt_matches_plaintext_student(deployment):
    paths = deployment.image_paths
    images = [Image.open(path).resize((48, 48)).convert("RGB") for path in paths]
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    with open_run(deployment.run_directory) as run:
        expected_probabilities = run.create_classifiers()["blind"](pixels).softmax(1).amax(1)

    predictions = deployment.predictions
    assert [Path(prediction.image) for prediction in predictions] == paths
    assert [prediction.label for prediction in predictions] == [path.parent.name for path in paths]
    assert [prediction.probability for prediction in predictions] == pytest.approx(
        expected_probabilities.tolist(), abs=2e-3
    )


def test_provider_receives_no_name_and_no_secret_key(deployment, tmp_path):
    provider_files = {
        MODEL_KIND: deployment.model_path,
        QUERIES_KIND: deployment.queries_path,
        EVALUATION_KEYS_KIND: min(deployment.provider_keystore.glob("me/*.evaluation")),
    }
    for kind, path in provider_files.items():
        frames = read_sealed_frames(path, kind, deployment.provider_keystore)
        (tmp_path / kind).write_bytes(b"".join(frames))
    secret_path = deployment.client_keystore / f"me/{deployment.model_id}.secret"
    secret_key = read_sealed_frames(secret_path, SECRET_KEY_KIND, deployment.client_keystore)[1]
    private_values = [b"patient", b"photos", b"vertical", secret_key[1000:1032]]

    for directory in (
        tmp_path,
        deployment.export_directory,
        deployment.provider_keystore,
        deployment.runner.keystore,
    ):
        assert not find_files_containing(directory, private_values)
    assert not secret_path.stat().st_mode & 0o077


def test_provider_cannot_decrypt_predictions(deployment, encrypted_logits):
    with pytest.raises(InputError, match="is sealed to identity"):
        fl_crypt.decrypt(deployment.predictions_path, keystore=deployment.provider_keystore)

    # The provider does see the ciphertexts before it seals them.
    client_keys = ClientKeys(Keystore(deployment.client_keystore, "me"), deployment.model_id)
    client_slots = client_keys.secret_key.decrypt(encrypted_logits)
    wrong_key_slots = CkksSecretKey(get_scheme(4)).decrypt(encrypted_logits)
    assert np.abs(client_slots).max() < 12 < np.median(np.abs(wrong_key_slots))


def test_encrypt_omits_evaluation_keys_after_first_reply(deployment, single_query, tmp_path):
    assert deployment.queries_path.stat().st_size > MIN_EVALUATION_KEY_BYTES
    assert single_query.stat().st_size < 1e6

    deployment.predict(single_query, tmp_path / "predictions")

    (prediction,) = deployment.decrypt(tmp_path / "predictions")
    assert prediction.label == "vertical"


def test_encrypt_sends_evaluation_keys_on_request_and_to_new_provider(deployment, tmp_path):
    image_path = deployment.image_paths[-1]
    other_provider_key = fl_crypt.identity(keystore=tmp_path / "other")

    resent = deployment.encrypt(image_path, tmp_path / "resent", send_keys=True)
    for_other_provider = deployment.encrypt(image_path, tmp_path / "new", to=other_provider_key)

    assert resent.stat().st_size > MIN_EVALUATION_KEY_BYTES
    assert for_other_provider.stat().st_size > MIN_EVALUATION_KEY_BYTES


def test_predict_requests_missing_evaluation_keys(deployment, single_query, tmp_path):
    keystore = shutil.copytree(
        deployment.provider_keystore,
        tmp_path / "provider",
        ignore=shutil.ignore_patterns("*.evaluation"),
    )

    with pytest.raises(InputError, match="again with --send-keys"):
        deployment.predict(single_query, tmp_path / "predictions", keystore=keystore)


def test_decrypt_labels_out_of_range_image(deployment, tmp_path):
    images = np.zeros((2, 48, 48, 3), np.uint8)
    images[0, :, ::6] = 255
    image_paths = [tmp_path / "bars.png", tmp_path / "black.png"]
    for path, image in zip(image_paths, images, strict=True):
        Image.fromarray(image).save(path)
    model_path = tmp_path / "model"
    key_path = tmp_path / "key"
    with open_run(deployment.run_directory) as run:
        logits = run.create_classifiers()["blind"](torch.tensor(images).permute(0, 3, 1, 2) / 255)
        # This student is too small to overflow, so scale its head to put one image over the limit.
        max_logits = logits.abs().amax(1)
        student = run.models["blind"]
        for parameter in student.head.parameters():
            parameter *= student.logit_limit / max_logits.mean()
        provider_key = load_public_key(deployment.provider_keystore)
        client_key = load_public_key(deployment.client_keystore)
        export_student(run, model_path, key_path, provider_key, client_key)
    expected_labels = [run.task.classes[index] for index in logits.argmax(1)]
    expected_labels[max_logits.argmax()] = OUT_OF_RANGE

    queries = deployment.encrypt(image_paths, tmp_path / "queries", key=key_path)
    fl_crypt.predict(model_path, queries, tmp_path / "reply", keystore=deployment.provider_keystore)
    deployment.decrypt(tmp_path / "reply", tmp_path / "classes.csv")

    rows = list(csv.DictReader((tmp_path / "classes.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == expected_labels
    for row in rows:
        assert (row["probability"] == "") == (row["label"] == OUT_OF_RANGE)
    with pytest.raises(InputError, match="with the model's key"):  # the original model
        deployment.predict(queries, tmp_path / "rejected")


def test_predict_rejects_invalid_arguments(deployment, single_query, tmp_path):
    output = tmp_path / "output"
    truncated_query = tmp_path / "truncated"
    truncated_query.write_bytes(single_query.read_bytes()[:-1])

    with pytest.raises(InputError, match="is damaged"):
        deployment.predict(truncated_query, output)
    with pytest.raises(InputError, match="is sealed to identity"):
        deployment.predict(single_query, output, keystore=deployment.client_keystore)
    with pytest.raises(InputError, match="name their file"):
        deployment.predict(single_query, None)
    with pytest.raises(InputError, match=r"device=cuda .* runs on the CPU"):
        deployment.predict(single_query, output, device="cuda")
    with pytest.raises(InputError, match="predictions exists"):
        deployment.predict(single_query, deployment.predictions_path)
    assert list(tmp_path.iterdir()) == [truncated_query]


@pytest.mark.parametrize(
    ("build_frames", "message"),
    [
        (lambda record, query, logits: [], "is missing a frame"),
        (lambda record, query, logits: [record], "1 queries that it declares"),
        (lambda record, query, logits: [b'{"format": 2}'], "newer fl-crypt"),
        (lambda record, query, logits: [record, query[:-99]], "SEAL cannot read"),
        (lambda record, query, logits: [record, logits], "is not an image"),
        (
            lambda record, query, logits: [record.replace(b"false", b"true"), b"a", b"b", query],
            "do not match their fingerprint",
        ),
    ],
    ids=["empty", "no-query", "newer-format", "truncated-query", "logits-as-query", "wrong-keys"],
)
def test_predict_rejects_invalid_frames(
    deployment, single_query, encrypted_logits, tmp_path, build_frames, message
):
    """The file is sealed correctly, but its sender wrote other frames."""
    record, query = read_sealed_frames(single_query, QUERIES_KIND, deployment.provider_keystore)
    frames = build_frames(record, query, encrypted_logits)
    provider_key = load_public_key(deployment.provider_keystore)
    queries_path = tmp_path / "queries"
    write_frames(queries_path, frames, provider_key, QUERIES_KIND, deployment.model_id)

    with pytest.raises(InputError, match=message):
        deployment.predict(queries_path, tmp_path / "output")
    assert list(tmp_path.iterdir()) == [queries_path]


def test_predict_rejects_insufficient_memory(deployment, single_query, tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "get_available_memory", lambda: 10**8)

    with pytest.raises(InputError, match=r"needs 0\.\d GB of memory, and 0\.1 GB is available"):
        deployment.predict(single_query, tmp_path / "output")
    assert not list(tmp_path.iterdir())


def test_decrypt_rejects_truncated_file(deployment, tmp_path):
    (tmp_path / "truncated").write_bytes(deployment.predictions_path.read_bytes()[:-1])

    with pytest.raises(InputError, match="is damaged"):
        deployment.decrypt(tmp_path / "truncated")


def test_decrypt_rejects_missing_or_regenerated_secret_key(deployment, tmp_path):
    output = tmp_path / "output"
    keystore = shutil.copytree(
        deployment.client_keystore, tmp_path / "client", ignore=shutil.ignore_patterns("*.secret")
    )

    with pytest.raises(InputError, match="has no secret key"):
        fl_crypt.decrypt(deployment.predictions_path, output, keystore=keystore)
    deployment.encrypt(deployment.image_paths[0], tmp_path / "queries", keystore=keystore)
    with pytest.raises(InputError, match="another secret key"):
        fl_crypt.decrypt(deployment.predictions_path, output, keystore=keystore)
    assert not list(tmp_path.glob("*output*"))


@pytest.mark.slow
@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="needs two cores")
@pytest.mark.parametrize("killed_role", ["parent", "worker"])
def test_killed_predict_leaves_no_process_and_no_output(deployment, tmp_path, killed_role):
    queries = deployment.encrypt(deployment.image_paths * 10, tmp_path / "queries")
    output = tmp_path / "predictions"
    options = ["-o", output, "--keystore", deployment.provider_keystore]
    process = deployment.runner.start_command(
        "predict", deployment.model_path, queries, *options, OMP_NUM_THREADS="2"
    )
    parent = psutil.Process(process.pid)
    wait_until(lambda: len(parent.children()) == 2)

    killed_process = parent if killed_role == "parent" else parent.children()[0]
    killed_process.kill()

    stdout, _ = process.communicate(timeout=120)
    wait_until(lambda: not deployment.runner.list_processes())
    assert not output.exists()
    if killed_role == "worker":
        assert "error: a worker process was killed" in stdout


def test_encrypt_needs_pixel_range_for_ambiguous_bit_depth(deployment, tmp_path):
    image_path = tmp_path / "12.png"
    twelve_bit_pixels = np.asarray(Image.open(deployment.image_paths[0])) * (4095 / 255)
    Image.fromarray(twelve_bit_pixels.round().astype(np.uint16)).save(image_path)
    with pytest.raises(InputError, match=r"nearly black.*--pixel-range"):
        deployment.encrypt(image_path, tmp_path / "queries")

    deployment.encrypt(image_path, tmp_path / "queries", pixel_range=(0, 4095))
    deployment.predict(tmp_path / "queries", tmp_path / "predictions")

    (actual,) = deployment.decrypt(tmp_path / "predictions")
    assert actual.probability == pytest.approx(deployment.predictions[0].probability, abs=1e-3)
