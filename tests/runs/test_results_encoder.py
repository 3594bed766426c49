import json
from collections import OrderedDict

import numpy as np
import pytest
from pydantic import ValidationError

from fl_crypt.runs import results_encoder
from fl_crypt.runs.manifest import Manifest, StageProgress, compute_results_checksum
from fl_crypt.runs.results import create_results, create_round_result
from fl_crypt.runs.results_encoder import ResultsEncoder


@pytest.fixture
def results():
    manifest = Manifest(stages={"vit": StageProgress(client_states={10: "a", 9: "b"})})
    return create_results() | {
        "rounds": [create_round_result("vit", number) for number in (1, 2, 3)],
        "manifest": manifest.model_dump(mode="json"),
    }


@pytest.fixture
def encoder(results):
    """An encoder whose cache has every round of `results`."""
    encoder = ResultsEncoder()
    encoder.encode(results)
    return encoder


@pytest.mark.parametrize(
    "edit",
    [
        lambda results: results["rounds"][0].update(seconds=0.0),  # equal to the cached 0
        lambda results: results["rounds"][0]["clients"].append(7),
        lambda results: results["rounds"][0].update(loss=np.float64(0.25)),
        lambda results: results["rounds"][1].update(extra={10: (1, 2), 9: "é\n"}),
        lambda results: results["rounds"][1].update(extra=OrderedDict(b=1, a=2)),
        lambda results: results["rounds"].reverse(),
        lambda results: results["rounds"].clear(),
        lambda results: results.update({7: {10: 1, 9: 2}}),
        lambda results: results.update(rounds=tuple(results["rounds"])),
    ],
)
def test_encode_stores_edit_with_valid_checksum(encoder, results, edit):
    edit(results)
    parsed_results = json.loads(encoder.encode(results))
    assert json.dumps(parsed_results) == json.dumps(results)
    assert parsed_results["manifest"]["sha256"] == compute_results_checksum(parsed_results)


@pytest.mark.parametrize(
    ("loss", "error_type", "message"),
    [
        ("high", ValidationError, r"rounds\.1\.loss"),
        (float("nan"), ValueError, "Out of range"),
        (np.float32(1), TypeError, "float32"),
    ],
)
def test_encode_rejects_invalid_edit_of_cached_entry(encoder, results, loss, error_type, message):
    results["rounds"][1]["loss"] = loss
    with pytest.raises(error_type, match=message):
        encoder.encode(results)


def test_encode_serializes_only_changed_entries(encoder, results, monkeypatch):
    encoded_numbers = []
    encode_entry = results_encoder._encode_entry

    def record_entry(entry, adapter):
        encoded_numbers.append(entry["round"])
        return encode_entry(entry, adapter)

    monkeypatch.setattr(results_encoder, "_encode_entry", record_entry)
    results["rounds"][1]["loss"] = 0.5
    results["rounds"].append(create_round_result("vit", 4))
    encoder.encode(results)
    assert encoded_numbers == [2, 4]
