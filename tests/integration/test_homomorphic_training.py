"""Training the homomorphic student, in combination with the other features of a run."""

import shutil

import pytest
import torch
from helpers import REPOSITORY_ROOT, write_parquet

import fl_crypt
from clients.blind import BlindClient
from fl_crypt.homomorphic import distillation
from fl_crypt.jobs.compose import compose_config
from fl_crypt.runs.loader import open_run
from fl_crypt.seda import data as seda_data
from fl_crypt.system.errors import InputError
from fl_crypt.training import loops
from fl_crypt.training.augmentation import shift_and_flip, should_mirror

HOMOMORPHIC_OVERRIDES = [
    "client=blind",
    "client.student.widths=[4,8,8]",
    "client.student.rounds=2",
    "client.student.batch_size=16",
    "client.student.min_steps=1",
    "~hooks.blind",
    "federation.rounds=1",
    "encryption=none",
]
SEDA_STUDENT_OVERRIDES = [
    "client=seda",
    "client.ensemble=null",
    "client.student.teacher=vit",
    "client.student.augment=true",
    "client.student.width=8",
    "~hooks.robustness",
    "federation.rounds=1",
    "encryption=none",
]


@pytest.fixture
def mirror_arguments(monkeypatch):
    """The values of `mirror` that the students pass to `shift_and_flip`."""
    arguments = set()

    def record_call(images, *, mirror=True):
        arguments.add(mirror)
        return images

    for module in (distillation, seda_data):
        monkeypatch.setattr(module, "shift_and_flip", record_call)
    return arguments


def test_resume_matches_uninterrupted_student_stage(runner, monkeypatch):
    expected = runner.run(*HOMOMORPHIC_OVERRIDES)
    original_train = BlindClient.train

    def interrupt_second_student_round(self, local_round):
        if (local_round.stage, local_round.number) == ("blind", 2):
            raise KeyboardInterrupt
        return original_train(self, local_round)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlindClient, "train", interrupt_second_student_round)
        runner.run(*HOMOMORPHIC_OVERRIDES)
    assert [entry["stage"] for entry in runner.read_results()["rounds"]] == ["vit", "blind"]

    actual = fl_crypt.resume(runner.last_directory)

    assert actual["model_sha256"] == expected["model_sha256"]


def test_student_learns_from_teacher_alone(runner):
    runner.run(
        *HOMOMORPHIC_OVERRIDES,
        "federation.rounds=8",
        "train.optimizer=adamw",
        "train.lr=3e-3",
        "client.student.teacher_weight=1",
        "client.student.min_steps=20",
        "client.student.augment=false",
    )

    with open_run(runner.last_directory) as run:
        probabilities = {
            stage: loops.predict_logits(classifier, run.data.train, run.hardware).softmax(1)
            for stage, classifier in run.create_classifiers().items()
        }
    teacher = probabilities["vit"]
    student_error = (probabilities["blind"] - teacher).abs().mean()
    constant_predictor_error = (teacher.mean(0) - teacher).abs().mean()
    assert student_error < 0.7 * constant_predictor_error


@pytest.mark.parametrize(
    "override", ["train.mode=lora", "train.mode=head", "strategy=fedadam", "strategy=scaffold"]
)
def test_student_loss_decreases_with_other_features(runner, override):
    results = runner.run(*HOMOMORPHIC_OVERRIDES, override, "client.student.min_steps=8")

    first_round, second_round = results["rounds"][1:]
    assert second_round["train_loss"] < first_round["train_loss"]


def test_secure_aggregation_matches_plaintext_aggregation(runner):
    def train_student(is_secure):
        results = runner.run(
            *HOMOMORPHIC_OVERRIDES,
            "federation.clients=3",
            f"federation.secure={is_secure}",
            "client.student.rounds=1",  # later rounds would amplify the quantisation error
            "client.student.teacher_weight=0",
        )
        assert results["faults"] == []
        with open_run(runner.last_directory) as run:
            return run.models["blind"].state_dict()

    expected = train_student(is_secure=False)
    actual = train_student(is_secure=True)

    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert expected["typical_logit"] > 0


@pytest.mark.parametrize("override", ["privacy=dp_sgd", "strategy=dp_fedavg", "strategy=fedper"])
def test_run_rejects_method_without_student_support(runner, override):
    with pytest.raises(InputError, match=r"stage|mode"):
        runner.run(*HOMOMORPHIC_OVERRIDES, override, "train.head_start=false")


def test_stored_student_keeps_mirroring(tmp_path, mirror_arguments):
    fixture_directory = REPOSITORY_ROOT / "tests/fixtures/format-2-methods"
    for name in ("blind", "keystore"):
        shutil.copytree(fixture_directory / name, tmp_path / name)
    overrides = ["client.student.rounds=3", f"keystore={tmp_path}/keystore", "runtime.workers=1"]

    fl_crypt.resume(tmp_path / "blind", overrides)

    assert mirror_arguments == {True}


def test_shift_and_flip_keeps_orientation_without_mirror():
    ramps = torch.arange(16.0).expand(64, 1, 16, 16)

    shifted = shift_and_flip(ramps, mirror=False)

    assert (shifted[..., 8] - shifted[..., 7] == 1).all()


@pytest.mark.parametrize(
    ("student_overrides", "dataset_name"),
    [
        pytest.param(HOMOMORPHIC_OVERRIDES, "digits", id="homomorphic-digits"),
        pytest.param(HOMOMORPHIC_OVERRIDES, "cifar10", id="homomorphic-cifar10"),
        pytest.param(SEDA_STUDENT_OVERRIDES, "digits", id="seda-digits"),
    ],
)
def test_student_mirrors_only_cifar_by_default(
    runner, mirror_arguments, student_overrides, dataset_name
):
    overrides = [*student_overrides, "client.student.rounds=1", "runtime.workers=1"]
    if dataset_name == "cifar10":
        write_parquet(runner.directory / "data", [0, 1] * 48, [0, 1] * 20)
        overrides += ["data=cifar10", f"data.path={runner.directory}/data"]

    runner.run(*overrides)

    assert mirror_arguments == {dataset_name == "cifar10"}


@pytest.mark.parametrize("experiment", ["blind_cifar10", "seda_robust_gpu"])
@pytest.mark.parametrize(("overrides", "expected"), [([], True), (["data=medmnist"], False)])
def test_experiment_mirrors_only_its_own_dataset(experiment, overrides, expected):
    config = compose_config([f"experiment={experiment}", *overrides])

    assert should_mirror(config.client["student"]["mirror"], config.data.name) == expected
