"""`predict` on the first release's sealed files, and on corrupt or forged copies of them."""

import json
import shutil

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import fl_crypt
from fl_crypt.keys import sealed_model
from fl_crypt.keys.keystore import Keystore
from fl_crypt.keys.sealing import SealedFile, seal
from fl_crypt.system.errors import InputError

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/format-1"
KEYSTORE = FIXTURE_DIRECTORY / "keystore"
MODEL_PATH = FIXTURE_DIRECTORY / "export/model.sealed"
QUERIES_PATH = FIXTURE_DIRECTORY / "export/queries.sealed"


def assert_matches_stored_predictions(predictions):
    expected_rows = json.loads((FIXTURE_DIRECTORY / "export/predictions.json").read_text())
    for prediction, expected in zip(predictions, expected_rows, strict=True):
        assert prediction.image.endswith(expected["image"])
        assert prediction.label == expected["label"]
        assert prediction.probability == pytest.approx(expected["probability"], abs=1e-4)


def write_sealed_payload(path, payload, kind):
    """Seal `payload` to the fixture's provider, under the id of the fixture's key."""
    public_key = Keystore(KEYSTORE, "me").identity.public_key()
    key_id = SealedFile(MODEL_PATH.read_bytes(), "export").header.key_id
    path.write_bytes(seal(payload, public_key, kind, key_id))
    return path


def test_predict_reads_format_1_queries():
    """In format 1, the query file contains the file names."""
    predictions = fl_crypt.predict(MODEL_PATH, QUERIES_PATH, keystore=KEYSTORE)

    assert_matches_stored_predictions(predictions)


def test_predict_reads_new_queries_for_format_1_export(tmp_path):
    keystore = shutil.copytree(KEYSTORE, tmp_path / "keystore")
    images = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(image_directory / f"{index:04}.png")
    fl_crypt.encrypt(
        image_directory,
        tmp_path / "queries",
        key=FIXTURE_DIRECTORY / "export/key.sealed",
        to=fl_crypt.identity(keystore=keystore),
        keystore=keystore,
    )

    predictions = fl_crypt.predict(MODEL_PATH, tmp_path / "queries", keystore=keystore)

    assert_matches_stored_predictions(predictions)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    file_index=st.integers(0, 1),
    fraction=st.floats(0, 1, exclude_max=True),
    xor_mask=st.integers(0, 255),
)
def test_predict_rejects_corrupt_file(tmp_path, file_index, fraction, xor_mask):
    """One byte is changed, or with `xor_mask=0`, the file is truncated at that byte."""
    paths = [MODEL_PATH, QUERIES_PATH]
    content = bytearray(paths[file_index].read_bytes())
    offset = int(fraction**3 * len(content))  # biased towards the header
    content[offset] ^= xor_mask
    paths[file_index] = tmp_path / "corrupt"
    paths[file_index].write_bytes(content if xor_mask else content[:offset])

    with pytest.raises(InputError):
        fl_crypt.predict(*paths, keystore=KEYSTORE)


@pytest.mark.parametrize(
    ("forged_fields", "cause"),
    [
        ({"architecture": "hf-hub:someone/model"}, "is not a timm architecture"),
        ({"model_args": {"checkpoint_path": "weights.pkl"}}, "must not contain"),
        ({"model_args": {"depth": 3}}, "patch size"),
    ],
)
def test_predict_rejects_forged_model_description(tmp_path, forged_fields, cause):
    payload = SealedFile(MODEL_PATH.read_bytes(), "export").open(Keystore(KEYSTORE, "me").identity)
    tensors, description_json = sealed_model.deserialize_model(payload)
    description = json.loads(description_json)
    description["vit"] |= forged_fields
    forged_payload = sealed_model.serialize_model(tensors, json.dumps(description))
    model_path = write_sealed_payload(tmp_path / "model", forged_payload, "export")

    with pytest.raises(InputError, match=f"cannot be built: .*{cause}"):
        fl_crypt.predict(model_path, QUERIES_PATH, keystore=KEYSTORE)


@pytest.mark.parametrize(
    "payload", [b"\x80\x04pickle", b"\0" * 7 + b"\x02no", b"\0" * 7 + b"\x09short", b"\0" * 3]
)
def test_predict_rejects_malformed_query_payload(tmp_path, payload):
    queries_path = write_sealed_payload(tmp_path / "queries", payload, "queries")

    with pytest.raises(InputError):
        fl_crypt.predict(MODEL_PATH, queries_path, keystore=KEYSTORE)
