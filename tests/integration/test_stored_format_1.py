"""Runs and sweeps stored by the release of format 1."""

import json
import shutil

import pytest
import safetensors.torch
import timm
import torch
from helpers import REPOSITORY_ROOT, load_saved_model, open_client_model, snapshot_files

import fl_crypt
from fl_crypt.system.errors import InputError, RunError

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
RUN_NAMES = ["seda", "fedadam", "dp", "lora"]


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored runs and their keystore."""
    shutil.copytree(FIXTURES / "format-1-methods", tmp_path, dirs_exist_ok=True)
    for path in (*tmp_path.glob("*/config.yaml"), *tmp_path.glob("*/results.json")):
        path.write_text(path.read_text().replace("/example", str(tmp_path)))
    return tmp_path


def load_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def assert_same_results(actual, expected):
    for field in ("rounds", "final", "models", "faults", "model_sha256", "confusion"):
        assert actual[field] == expected[field]
    assert actual.get("robustness") == expected.get("robustness")
    assert actual.get("privacy", {}).get("epsilon") == expected.get("privacy", {}).get("epsilon")


def assert_model_matches(run_directory, expected_path):
    expected = safetensors.torch.load_file(expected_path)
    actual = load_saved_model(run_directory).state_dict()
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def snapshot_without_locks(directory):
    return {path: data for path, data in snapshot_files(directory).items() if path.name != "lock"}


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_run_reports_exports_rotates_and_resumes(stored, name):
    run_directory = stored / name
    keystore = stored / "keystore"
    expected = load_results(run_directory)
    recipient = fl_crypt.identity(keystore=keystore)

    sealed_files = snapshot_files(run_directory / "sealed")
    assert_same_results(fl_crypt.resume(run_directory), expected)
    assert "Encrypted accuracy" in fl_crypt.report(run_directory).read_text()
    exported_key_id = fl_crypt.export(run_directory, stored / "old", to=recipient, client=1)
    assert exported_key_id == expected["clients"][1]["key_id"]
    assert snapshot_files(run_directory / "sealed") == sealed_files

    (new_key_id,) = fl_crypt.rotate(run_directory, 1).values()
    assert fl_crypt.export(run_directory, stored / "new", to=recipient, client=1) == new_key_id
    assert_same_results(fl_crypt.resume(run_directory), expected)
    actual_tensors, expected_tensors = open_client_model(run_directory, keystore, 1)
    torch.testing.assert_close(
        {key: actual_tensors[key] for key in expected_tensors}, expected_tensors
    )

    resumed = fl_crypt.resume(run_directory, ["federation.rounds=3"])
    assert resumed["format"] == 2
    assert resumed["rounds"][:2] == expected["rounds"][:2]
    assert resumed["final"]["encrypted_accuracy"] == resumed["final"]["plain_accuracy"]
    if name in ("fedadam", "lora"):
        assert_model_matches(run_directory, stored / f"{name}-after-round-3.safetensors")


def test_stored_run_with_fewest_settings_resumes(runner):
    shutil.copytree(FIXTURES / "format-1", runner.directory, dirs_exist_ok=True)
    run_directory = runner.directory / "run"

    opened = fl_crypt.resume(run_directory, [f"keystore={runner.keystore}"])
    torch.testing.assert_close(*open_client_model(run_directory, runner.keystore, 0))
    resumed = fl_crypt.resume(run_directory, ["federation.rounds=2"])

    assert resumed["status"] == "finished"
    assert resumed["rounds"][0]["loss"] == pytest.approx(opened["rounds"][0]["loss"])


def test_stored_sweep_resumes_reports_and_exports(tmp_path):
    """This sweep has no encryption, so it has no keys to rotate."""
    sweep = shutil.copytree(FIXTURES / "format-1-sweep", tmp_path / "sweep")
    expected = load_results(sweep / "1")

    with pytest.raises(RunError, match="2 of 4 jobs failed: 2, 3"):  # their train.lr is invalid
        fl_crypt.resume(sweep, [f"keystore={tmp_path / 'keystore'}"])
    assert load_results(sweep / "1")["model_sha256"] == expected["model_sha256"]
    assert fl_crypt.report(sweep) == sweep / "report.html"

    fl_crypt.export(sweep / "1", tmp_path / "exported", plain=True)
    exported = timm.create_model(f"local-dir:{tmp_path / 'exported'}", pretrained=True)
    torch.testing.assert_close(exported.state_dict(), load_saved_model(sweep / "1").state_dict())


def test_stored_epsilon_names_its_adjacency_relation(stored):
    assert "replaced by zero" in fl_crypt.resume(stored / "dp")["privacy"]["neighbours"]

    privacy = fl_crypt.resume(stored / "dp", ["federation.rounds=3"])["privacy"]

    assert round(privacy["epsilon"], 1) == 21.4
    assert privacy["neighbours"] == "one client's data replaced"


@pytest.mark.parametrize("name", ["dp", "lora"])
@pytest.mark.parametrize(
    "relative_path",
    ["results.json", "private/checkpoint.safetensors", "private/model", "sealed/client-0.sealed"],
)
def test_rotate_rejects_file_of_another_run(stored, name, relative_path):
    source = stored / "seda" / relative_path
    if source.is_dir():
        shutil.copytree(source, stored / name / relative_path, dirs_exist_ok=True)
    else:
        shutil.copy(source, stored / name / relative_path)
    initial_files = snapshot_without_locks(stored)

    with pytest.raises(InputError, match="restore"):
        fl_crypt.rotate(stored / name)

    assert snapshot_without_locks(stored) == initial_files


def test_resume_detects_corrupt_checkpoint_by_model_hash(stored):
    path = stored / "dp/private/checkpoint.safetensors"
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)

    with pytest.raises(InputError, match="does not hold the run's final model"):
        fl_crypt.resume(stored / "dp", ["federation.rounds=3"])


def test_resume_recovers_missing_results_from_checkpoint(stored):
    expected = load_results(stored / "fedadam")
    (stored / "fedadam/results.json").unlink()

    assert fl_crypt.resume(stored / "fedadam")["model_sha256"] == expected["model_sha256"]


def test_resume_prefers_saved_image_size_to_config(stored):
    config_path = stored / "lora/config.yaml"
    config_path.write_text(config_path.read_text().replace("image_size: 8", "image_size: 16"))
    shutil.rmtree(stored / "lora/private/model")

    fl_crypt.resume(stored / "lora", ["federation.rounds=3"])

    assert_model_matches(stored / "lora", stored / "lora-after-round-3.safetensors")
