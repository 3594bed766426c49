"""`fl_crypt.audit` on whole runs, and the archive of its results when a run is resumed."""

import numpy as np
import pytest
from helpers import SEDA_OVERRIDES, snapshot_files, write_class_directories, write_parquet
from PIL import Image
from synthetic_runs import read_csv_rows

import fl_crypt
from fl_crypt.data.dataset import Dataset
from fl_crypt.reporting.attack_tables import build_membership_table
from fl_crypt.runs.loader import open_run
from fl_crypt.system.errors import InputError

SMALL_AUDIT = {"examples": 4, "per_key": 1, "members": 8}
SMALL_ATTACK = {"attacks": ["fgsm"], "epsilons": [0.03], "extraction_queries": 0}
UNENCRYPTABLE_MODEL = ["model.name=beit_base_patch16_224", "encryption=none"]


def build_pretrained_overrides(run_directory):
    return [f"model.name=local-dir:{run_directory}/private/model", "model.pretrained=true"]


def test_audit_attacks_every_encryptable_model_under_both_key_kinds(runner):
    runner.run("data.train_size=null", "train.epochs=4", "train.lr=0.01")
    pretrained = build_pretrained_overrides(runner.last_directory)
    runner.run(*SEDA_OVERRIDES, "~hooks.robustness", *pretrained, "train.lr=0.001")
    initial_paths = set(snapshot_files(runner.directory))

    rows = fl_crypt.audit(runner.last_directory, per_key=4)

    results = runner.read_results()
    assert rows == results["audit"]
    assert [row["model"] for row in results["membership"]] == ["vit", "ensemble", "student"]
    common_attacks = ["wrong_keys", "ciphertext_only", "known_plaintext"]
    attacks_by_model = {"vit": [*common_attacks, "public_checkpoint"], "student": common_attacks}
    assert [(row["model"], row["kind"], row["attack"]) for row in rows] == [
        (model, kind, attack)
        for model, attacks in attacks_by_model.items()
        for kind in ("orthogonal", "permutation")
        for attack in attacks
    ]
    wrong_key_psnr = rows[0]["psnr"]
    for row in rows:
        if row["attack"] == "public_checkpoint":
            assert row["accuracy"] == pytest.approx(row["right_key_accuracy"], abs=0.05)
            assert row["psnr"] > wrong_key_psnr + 2
        if (row["model"], row["attack"]) == ("vit", "wrong_keys"):
            assert len(row["accuracies"]) == 100
            assert row["accuracy"] < 0.2 < row["right_key_accuracy"]

    added_paths = set(snapshot_files(runner.directory)) - initial_paths
    assert added_paths == {runner.last_directory / row["picture"] for row in rows}
    for path in added_paths:
        assert path.parent.parent.name == "private"
        assert Image.open(path).width > 500


def test_audit_rejects_a_deleted_public_checkpoint_before_writing(runner):
    runner.run("federation.rounds=1")
    public_directory = runner.last_directory
    runner.run(*build_pretrained_overrides(public_directory), "federation.rounds=1")
    (public_directory / "private/model/model.safetensors").unlink()
    expected = runner.read_results()

    with pytest.raises(InputError, match=r"model\.safetensors does not exist"):
        fl_crypt.audit(runner.last_directory)

    assert not (runner.last_directory / "private/audit").exists()
    assert runner.read_results() == expected


@pytest.mark.parametrize(("learning_rate", "memorises"), [(3e-3, True), (1e-9, False)])
def test_audit_detects_memorised_noise_in_an_unencryptable_model(runner, learning_rate, memorises):
    write_parquet(runner.directory / "noise", [0, 1, 2] * 32, [0, 1, 2] * 32)
    runner.run(
        "data=cifar10",
        f"data.path={runner.directory}/noise",
        "data.test_size=96",
        *UNENCRYPTABLE_MODEL,
        "train.optimizer=adamw",
        f"train.lr={learning_rate}",
        "train.epochs=12",
        "train.batch_size=16",
        "federation.rounds=1",
        "federation.fraction=0.5",  # the images of the unsampled client are not members
    )

    assert fl_crypt.audit(runner.last_directory) == []

    (row,) = runner.read_results()["membership"]
    assert 40 < row["members"] == row["non_members"] <= 48
    if memorises:
        assert row["auc_low"] > 0.6
    else:
        assert row["auc_low"] < 0.5 < row["auc_high"]
    _, (table_row,) = build_membership_table([row])
    assert table_row[3].startswith(f"{row['auc']:.3f} (")
    assert not (runner.last_directory / "private/audit").exists()


def test_audit_and_robustness_cluster_their_intervals_by_patient(runner):
    counts = {f"{label}/patient{label}{index}": 12 for label in "ab" for index in range(10)}
    data_path = write_class_directories(runner.directory / "images", counts)
    runner.run(
        "data=folder",
        f"data.path={data_path}",
        "data.train_size=null",
        "data.test_size=null",
        "data.source.drop_copies=false",
        *UNENCRYPTABLE_MODEL,
        "federation.rounds=1",
        "federation.clients=1",
    )

    fl_crypt.audit(runner.last_directory)
    results = fl_crypt.robustness(runner.last_directory, **SMALL_ATTACK)

    with open_run(runner.last_directory) as run:
        assert len(np.unique(run.data.test.groups)) == 2
        shard = run.shards[0]
        shard.write(runner.directory)
        assert Dataset.read(runner.directory).test.groups.tolist() == shard.test.groups.tolist()
    unbounded = next(row for row in results["robustness"] if row["attack"] == "unbounded")
    assert unbounded["examples"] == 24
    assert unbounded["interval"][1] - unbounded["interval"][0] > 0.6
    (membership,) = results["membership"]
    assert membership["members"] == 24
    assert membership["auc_high"] - membership["auc_low"] > 0.6  # 24 independent images give 0.4


def test_resume_archives_the_results_and_image_grids_of_the_replaced_model(runner):
    runner.run("federation.rounds=1", "encryption=none")
    run_directory = runner.last_directory
    fl_crypt.audit(run_directory, **SMALL_AUDIT)
    measured = fl_crypt.robustness(run_directory, examples=4, **SMALL_ATTACK)
    image_grids = snapshot_files(run_directory / "private/audit")

    resumed = fl_crypt.resume(run_directory, ["federation.rounds=3"])
    new_rows = fl_crypt.audit(run_directory, **SMALL_AUDIT)

    (entry,) = runner.read_results()["archived_results"]
    assert entry["rounds"] == {"vit": 1}
    assert entry["model_sha256"] == measured["model_sha256"]
    for key in ("audit", "membership", "robustness"):
        assert key not in resumed
        assert entry[key] == [row | {"round": 1} for row in measured[key]]
    assert {path: path.read_bytes() for path in image_grids} == image_grids
    assert {run_directory / row["picture"] for row in entry["audit"]} == set(image_grids)
    assert {run_directory / row["picture"] for row in new_rows}.isdisjoint(image_grids)

    assert "Accuracy under attack (vit round 1)" in fl_crypt.report(run_directory).read_text()
    assert not (run_directory / "report/robustness.csv").exists()
    archived_rows = read_csv_rows(run_directory / "report/archived_robustness.csv")
    assert [row["round"] for row in archived_rows] == ["1"] * len(entry["robustness"])
