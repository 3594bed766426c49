"""Runs and sweeps stored by the releases of format 2, for each method and each kind of data."""

import copy
import json
import shutil
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch
from helpers import REPOSITORY_ROOT, load_saved_model, open_client_model

import fl_crypt
from fl_crypt.models.adapters import hash_frozen_weights
from fl_crypt.modes import build_models
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.runs.manifest import compute_results_checksum
from fl_crypt.runs.model_source import MODEL_WEIGHTS_FILE
from fl_crypt.system.errors import InputError

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
DETERMINISTIC_RUNS = ["secure", "scaffold", "table", "folder", "head-start"]
DP_RUNS = ["dp-sgd", "dp-sgd-folder"]


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored runs, their data and their keystore."""
    shutil.copytree(FIXTURES / "format-2-methods", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*/config.yaml"):
        path.write_text(path.read_text().replace("/tmp/example", str(tmp_path)))
    with edit_results(tmp_path / "head-start") as results:
        results["manifest"]["settings"]["model.name"] = f"local-dir:{tmp_path}/pretrained"
    return tmp_path


def load_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


@contextmanager
def edit_results(run_directory):
    """Yield the run's results, and store them again with a valid checksum."""
    results = load_results(run_directory)
    yield results
    results["manifest"]["sha256"] = compute_results_checksum(results)
    (run_directory / "results.json").write_text(json.dumps(results))


def adopt_local_frozen_weights(run_directory):
    """Make a run with a random, frozen backbone accept this processor's rounding of it.

    First check that the seed still gives the stored backbone, and that its hash is the stored one.
    """
    run = TrainedRun(RunDirectory(run_directory))
    local_vit = build_models(run.mode, run.config, run.task)["vit"]
    stored_vit = copy.deepcopy(local_vit)
    saved_tensors = safetensors.torch.load_file(run_directory / MODEL_WEIGHTS_FILE)
    for name, frozen_tensor in stored_vit.named_buffers():
        torch.testing.assert_close(frozen_tensor, saved_tensors[name], atol=1e-6, rtol=0)
        frozen_tensor.copy_(saved_tensors[name])
    with edit_results(run_directory) as results:
        assert hash_frozen_weights(stored_vit) == results["fixed_sha256"]
        results["fixed_sha256"] = hash_frozen_weights(local_vit)


def assert_client_model_opens(run_directory, keystore):
    actual, expected = open_client_model(run_directory, keystore, 1)
    torch.testing.assert_close({name: actual[name] for name in expected}, expected)


def assert_model_matches(run_directory, expected_path):
    expected = safetensors.torch.load_file(expected_path)
    actual = load_saved_model(run_directory).state_dict()
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def assert_exports_and_rotates(run_directory, keystore):
    recipient = fl_crypt.identity(keystore=keystore)
    old_key_id = load_results(run_directory)["clients"][1]["key_id"]
    export_directory = keystore.with_name("exports")
    assert (
        fl_crypt.export(run_directory, export_directory / "old", to=recipient, client=1)
        == old_key_id
    )

    new_key_id = fl_crypt.rotate(run_directory, 1)[1]

    assert new_key_id != old_key_id
    assert (
        fl_crypt.export(run_directory, export_directory / "new", to=recipient, client=1)
        == new_key_id
    )
    assert_client_model_opens(run_directory, keystore)


@pytest.mark.parametrize(
    "name", [*DETERMINISTIC_RUNS, *DP_RUNS, pytest.param("blind", marks=pytest.mark.slow)]
)
def test_stored_run_opens_and_resumes(stored, name):
    run_directory = stored / name
    if name in DP_RUNS:
        adopt_local_frozen_weights(run_directory)
    expected = load_results(run_directory)

    opened = fl_crypt.resume(run_directory)
    for field in ("rounds", "final", "clients", "models", "model_sha256"):
        assert opened[field] == expected[field]
    assert_client_model_opens(run_directory, stored / "keystore")

    budget_overrides = ["privacy.epsilon=4"] if name in DP_RUNS else []
    resumed = fl_crypt.resume(run_directory, ["federation.rounds=3", *budget_overrides])
    assert resumed["rounds"][:2] == expected["rounds"][:2]
    assert resumed["final"]["encrypted_accuracy"] == resumed["final"]["plain_accuracy"]
    if name in DP_RUNS:
        assert expected["privacy"]["epsilon"] < resumed["privacy"]["epsilon"] < 4
    else:
        assert_model_matches(run_directory, stored / f"{name}-after-round-3.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DETERMINISTIC_RUNS, *DP_RUNS, "blind"])
def test_stored_run_reports_exports_and_rotates(stored, name):
    assert "Encrypted accuracy" in fl_crypt.report(stored / name).read_text()
    assert_exports_and_rotates(stored / name, stored / "keystore")


def test_stored_epsilon_survives_lost_ledgers(stored):
    adopt_local_frozen_weights(stored / "dp-sgd")
    expected = load_results(stored / "dp-sgd")["privacy"]["epsilon"]
    for directory in (*stored.glob("keystore/client-*/runs"), stored / "dp-sgd/sealed"):
        shutil.rmtree(directory)

    with pytest.raises(InputError, match="lost its privacy ledger"):
        fl_crypt.resume(stored / "dp-sgd", ["federation.rounds=3", "privacy.epsilon=9"])
    assert fl_crypt.resume(stored / "dp-sgd")["privacy"]["epsilon"] >= expected


def test_sweep_of_first_release_reports_exports_rotates_and_resumes(tmp_path):
    """Its configs lack the settings that later releases added."""
    shutil.copytree(FIXTURES / "format-2", tmp_path, dirs_exist_ok=True)
    sweep = tmp_path / "sweep"
    keystore = tmp_path / "keystore"
    expected = load_results(sweep / "0")

    opened = fl_crypt.resume(sweep / "0", [f"keystore={keystore}"])
    for field in ("rounds", "final", "clients", "model_sha256"):
        assert opened[field] == expected[field]
    assert_client_model_opens(sweep / "0", keystore)
    assert fl_crypt.report(sweep).is_file()
    assert_exports_and_rotates(sweep / "0", keystore)

    fl_crypt.resume(sweep, ["federation.rounds=3", f"keystore={keystore}"])
    assert_model_matches(sweep / "0", tmp_path / "after-round-3.safetensors")


def test_interrupted_sweep_of_last_release_resumes_reports_exports_and_rotates(tmp_path):
    """Job 1 had not started, so its config comes from the stored plan."""
    shutil.copytree(FIXTURES / "format-2-sweep", tmp_path, dirs_exist_ok=True)
    sweep = tmp_path / "sweep"
    keystore = tmp_path / "keystore"
    expected_sha256 = load_results(sweep / "0")["model_sha256"]

    resumed = fl_crypt.resume(sweep, [f"keystore={keystore}"])

    assert [job["status"] for job in resumed["jobs"]] == ["finished", "finished"]
    assert len(resumed["summary"]) == 1  # the old job and the new one differ only in their seed
    assert load_results(sweep / "0")["model_sha256"] == expected_sha256
    assert_model_matches(sweep / "1", tmp_path / "job-1-after-round-2.safetensors")
    assert fl_crypt.report(sweep).is_file()
    assert_exports_and_rotates(sweep / "0", keystore)
