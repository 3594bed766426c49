"""Whole runs with `client=seda`, and the robustness evaluation of their models."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SEDA_OVERRIDES, TinyRunner
from PIL import Image
from tampering import run_with_tampering

import fl_crypt
from fl_crypt.data.shards import load_shards
from fl_crypt.runs.loader import open_run
from fl_crypt.system.errors import InputError
from fl_crypt.training import batching

NO_ROBUSTNESS_HOOK = "~hooks.robustness"
TWO_HEADS = ["client=seda", "client.ensemble.m=2"]
ROUND_KEYS = ["federation.rounds", "client.ensemble.rounds", "client.student.rounds"]


@pytest.fixture(scope="module")
def seda_run(tmp_path_factory):
    """A finished run with the majority vote, and the names of the records that its clients sent."""
    runner = TinyRunner(tmp_path_factory.mktemp("seda"))
    record_names = set()

    def record_reply(client_id, request, reply):
        record_names.update(reply.content)
        return reply

    run_with_tampering(
        runner, *SEDA_OVERRIDES, "client.ensemble.vote=majority", tamper=record_reply
    )
    return SimpleNamespace(
        directory=runner.last_directory, results=runner.read_results(), record_names=record_names
    )


@pytest.fixture
def run_directory(seda_run, tmp_path):
    """A copy of `seda_run` that a test may change."""
    return shutil.copytree(seda_run.directory, tmp_path / "copy")


def get_robustness_rows(results, model):
    return [row for row in results["robustness"] if row["model"] == model]


def assert_stages_are_trained_encrypted_and_attacked(results):
    stages = [entry["stage"] for entry in results["rounds"]]
    assert stages == ["vit", "vit", "ensemble", "ensemble", "student", "student"]
    for name, model in results["models"].items():
        assert model["encrypted"]
        assert model["encrypted_accuracy"] == model["plain_accuracy"]
        assert model["max_logit_difference"] < 1e-3
        attacks = {(row["attack"], row["threat"]) for row in get_robustness_rows(results, name)}
        assert attacks >= {("pgd", "transfer"), ("pgd", "white_box")}
    assert results["robustness_method"]["form"] == "short"
    assert {row["examples"] for row in results["robustness"]} == {8}


def test_encrypted_models_match_the_plaintext_ones_with_the_majority_vote(seda_run):
    assert_stages_are_trained_encrypted_and_attacked(seda_run.results)


@pytest.mark.parametrize("vote", ["average", "weighted", "random"])
def test_encrypted_models_match_the_plaintext_ones_with_other_votes(runner, vote):
    results = runner.run(
        *SEDA_OVERRIDES, f"client.ensemble.vote={vote}", "client.ensemble.subset=1"
    )
    assert_stages_are_trained_encrypted_and_attacked(results)


def test_clients_send_only_weights_and_counts(seda_run):
    assert seda_run.record_names == {
        "contribution/arrays",
        "contribution/numbers",
        "score/arrays",
        "score/numbers",
        "ClientInfo",
        "ClassificationCounts",
        "TrainReply",
        "KeyDeliveryReply",
        "AttackCounts",
    }


def test_heads_and_student_learn_the_digits(runner):
    models = runner.run(
        *TWO_HEADS,
        NO_ROBUSTNESS_HOOK,
        "data.train_size=null",
        "data.test_size=null",
        "train.epochs=4",
        "train.lr=0.01",
        "client.ensemble.rounds=2",
        "client.ensemble.epochs=4",
        "client.student.rounds=3",
        "client.student.epochs=4",
    )["models"]

    assert models["ensemble"]["plain_accuracy"] > max(0.7, models["vit"]["plain_accuracy"])
    assert models["student"]["plain_accuracy"] > 0.7


@pytest.mark.parametrize("round_key", ROUND_KEYS)
def test_resume_with_added_rounds_matches_an_uninterrupted_run(runner, round_key):
    expected = runner.run(*SEDA_OVERRIDES, NO_ROBUSTNESS_HOOK, f"{round_key}=3")
    runner.run(*SEDA_OVERRIDES, NO_ROBUSTNESS_HOOK)

    actual = fl_crypt.resume(runner.last_directory, [f"{round_key}=3"])

    assert actual["model_sha256"] == expected["model_sha256"]
    assert len(actual["rounds"]) == 7


def test_paper_student_is_reported_as_not_encrypted(runner):
    models = runner.run(
        *SEDA_OVERRIDES,
        NO_ROBUSTNESS_HOOK,
        "data.train_size=4",
        "data.test_size=2",
        "client.student.rounds=1",
        "client.student.architecture=paper",
    )["models"]

    assert [model["encrypted"] for model in models.values()] == [True, True, False]
    assert models["student"]["encrypted_accuracy"] is None


def test_seda_robust_distils_a_trained_vit_without_other_stages(runner, seda_run):
    results = runner.run(
        "client=seda_robust",
        NO_ROBUSTNESS_HOOK,
        f"model.name=local-dir:{seda_run.directory}/private/model",
        "model.pretrained=true",
        "client.fine_tune=false",
        "client.student.rounds=1",
        "client.student.augment=true",
    )

    assert [entry["stage"] for entry in results["rounds"]] == ["student"]
    assert results["models"]["student"]["max_logit_difference"] < 1e-3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["client.ensemble.m=3"], "2 blocks"),
        (["client.ensemble.vote=loudest"], "client.ensemble.vote='loudest'"),
        (["client.ensemble=null"], "needs client.ensemble"),
        (["client.ensemble.head=mlp", "model.image_size=1024"], r"\d+\.\d M parameters and need"),
    ],
)
def test_invalid_seda_config_is_rejected(runner, overrides, message):
    with pytest.raises(InputError, match=message):
        runner.run(*SEDA_OVERRIDES, *overrides)


@pytest.mark.parametrize("shard_sizes", [(9, 9), (9, 39), (19, 50)])
def test_weighted_vote_counts_each_validation_image_once(runner, shard_sizes):
    runner.run(
        *TWO_HEADS,
        NO_ROBUSTNESS_HOOK,
        "encryption=none",
        f"data.train_size={sum(shard_sizes)}",
        "partition._target_=flwr_datasets.partitioner.SizePartitioner",
        f"+partition.partition_sizes=[{shard_sizes[0]},{shard_sizes[1]}]",
        "train.epochs=8",
        "client.student=null",
        "client.ensemble.vote=weighted",
        # The heads do not change, so each client validates the final ones.
        "client.ensemble.rounds=1",
        "client.ensemble.lr=1e-12",
    )

    cpu = torch.device("cpu")
    with open_run(runner.last_directory) as run:
        classifier = run.create_classifiers()["ensemble"]
        correct_counts = torch.zeros(3)
        for shard in load_shards(run.config):
            split = shard.train
            for index in range(len(split) - len(split) // 10, len(split)):
                images = classifier.preprocess(batching.load_pixels(split, np.array([index]), cpu))
                predicted_labels = classifier.network.compute_member_logits(images)[:, 0].argmax(1)
                correct_counts += predicted_labels == split.labels[index]

        assert correct_counts.any() == (max(shard_sizes) >= 10)
        expected = correct_counts / (0.1 * sum(shard_sizes))
        torch.testing.assert_close(run.models["ensemble"].accuracy, expected)
        assert classifier(batching.load_pixels(split, slice(2), cpu)).isfinite().all()


def test_seda_paper_experiment_reads_class_directories(runner):
    data_path = runner.directory / "xray"
    for class_name, intensity in (("Normal", 9000), ("Tuberculosis", 50000)):
        class_directory = data_path / class_name
        class_directory.mkdir(parents=True)
        (class_directory / "._0.png").write_text("not an image")
        for index in range(20):
            image = Image.fromarray(np.full((9 + index, 12), intensity, dtype=np.uint16))
            image.save(class_directory / f"{index}.PNG")

    results = runner.run(
        "experiment=seda_paper",
        *(override for override in SEDA_OVERRIDES if override != "client=seda"),
        f"data.path={data_path}",
        "data.source.size=8",
        "data.train_size=null",
        "data.test_size=null",
        "client.student.architecture=patch",
    )

    assert results["classes"] == ["Normal", "Tuberculosis"]
    assert sum(client["train_examples"] for client in results["clients"]) == 32
    assert sum(client["test_examples"] for client in results["clients"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["simulation", "multiprocess"])
def test_seda_models_do_not_depend_on_the_runtime(runner, runtime):
    overrides = [*SEDA_OVERRIDES, *(f"{key}=1" for key in ROUND_KEYS)]
    expected = runner.run(*overrides)

    exit_code, output = runner.run_command(
        "run",
        *runner.build_overrides(*overrides, f"runtime={runtime}"),
        FL_CRYPT_CACHE=str(runner.directory / "cache"),
    )

    assert exit_code == 0, output
    actual = runner.read_results()
    assert actual["model_sha256"] == expected["model_sha256"]
    assert actual["robustness"] == expected["robustness"]


def test_robustness_command_stores_attacks_extraction_detector_and_cost(runner, run_directory):
    flags = "--examples 6 --pgd-steps 2 --apgd-steps 5 --square-queries 5 --extraction-queries 16"

    exit_code, output = runner.run_command(
        "robustness", run_directory, *flags.split(), "--epsilons", "8/255"
    )

    assert exit_code == 0, output
    results = runner.read_results(run_directory)
    assert results["robustness_method"]["epsilons"] == [8 / 255]
    for model in results["models"]:
        accuracies = {row["attack"]: row["accuracy"] for row in get_robustness_rows(results, model)}
        attacks = ("fgsm", "pgd", "apgd", "square")
        assert accuracies["worst"] == min(accuracies[attack] for attack in attacks)
    assert [row["model"] for row in results["extraction"]] == list(results["models"])

    detector = results["detector"]
    area = np.trapezoid([0, *detector["true_positive_rate"]], [0, *detector["false_positive_rate"]])
    assert detector["auc"] == pytest.approx(area)
    assert (detector["attack"], detector["epsilon"]) == ("pgd", 8 / 255)

    # Multiply-accumulates for 4 patches and a class token. The last block computes one token.
    stem = 4 * 48 * 24
    full_block = 5 * 12 * 24**2 + 2 * 25 * 24
    last_block = (5 * 3 + 9) * 24**2 + 2 * 5 * 24
    head = 24 * 10
    assert results["cost"][0]["flops"] == 2 * (stem + full_block + last_block + head)


def test_robustness_rejects_an_unknown_model(runner, seda_run, run_directory):
    with pytest.raises(InputError, match="models=pupil: the run has only vit"):
        fl_crypt.robustness(run_directory, models=["student", "pupil"])
    assert runner.read_results(run_directory) == seda_run.results


def test_robustness_of_one_model_keeps_the_rows_of_the_others(seda_run, run_directory):
    settings = {"examples": 6, "attacks": ["pgd"], "pgd_steps": 3, "extraction_queries": 8}

    fl_crypt.robustness(run_directory, models=["vit"], epsilons=[0.2], **settings)
    results = fl_crypt.robustness(run_directory, models=["student"], epsilons=[0.1], **settings)

    expected_rows = get_robustness_rows(seda_run.results, "ensemble")
    assert get_robustness_rows(results, "ensemble") == expected_rows
    evaluations = {
        (row["model"], row["form"], row["examples"], row["epsilon"])
        for row in results["robustness"]
    }
    assert evaluations > {("vit", "full", 6, 0.2), ("student", "full", 6, 0.1)}
    extractions = [(row["model"], row["epsilon"]) for row in results["extraction"]]
    assert extractions == [("vit", 0.2), ("student", 0.1)]
    assert fl_crypt.resume(run_directory)["robustness"] == results["robustness"]


def test_robustness_hook_attacks_only_the_models_without_rows(runner):
    def build_hook_override(name, example_count):
        target = "strategies.hooks.robustness.ShortRobustness"
        budget = f"{{examples:{example_count},attacks:[fgsm],epsilons:[0.03]}}"
        return f"+hooks.{name}={{_target_:{target},budget:{budget}}}"

    rows = runner.run(
        *SEDA_OVERRIDES,
        *(f"{key}=1" for key in ROUND_KEYS),
        "+hooks.robustness.budget.models=[ensemble]",
        build_hook_override("second", 4),
        build_hook_override("third", 2),
    )["robustness"]

    example_counts = {(row["model"], row["examples"]) for row in rows}
    assert example_counts == {("ensemble", 8), ("vit", 4), ("student", 4)}
