"""The LDA head initialisation is round 0: committed, evaluated and counted on its own."""

import pytest
import timm
import torch
from helpers import load_saved_model, write_parquet
from random_backbones import HEAD_START_EMBED_DIM, build_head_start_overrides
from tampering import is_train_request, run_with_tampering

import fl_crypt
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.factory import save_model
from fl_crypt.protocol.messages import EvaluateRequest, TrainRequest
from fl_crypt.runs.results import compute_run_totals
from fl_crypt.system.errors import InputError

CLASS_COUNT = 10
NPY_HEADER_BYTES = 128
# Round 1 leaves the weights of round 0 unchanged.
NO_TRAINING_OVERRIDES = ["train.lr=1e-12", "federation.rounds=1"]


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    return [*build_head_start_overrides(tmp_path_factory.mktemp("checkpoint")), "encryption=none"]


def build_head_only_overrides(directory, model_name="vit_tiny_patch16_224"):
    """Save a backbone that separates the digits, and return overrides that only fit its head."""
    torch.manual_seed(0)
    model = timm.create_model(
        model_name, img_size=8, patch_size=4, depth=1, embed_dim=48, num_classes=3
    )
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.15)
    save_model(model, "abc", directory)
    return [
        *(f"model.name=local-dir:{directory}", "model.pretrained=true", "+model.options={}"),
        *("data.train_size=400", "data.test_size=200", *NO_TRAINING_OVERRIDES),
    ]


def interrupt_round_1(client_id, request, reply):
    if is_train_request(request) and TrainRequest.from_records(request.content).round_number == 1:
        raise KeyboardInterrupt
    return reply


@pytest.mark.parametrize("model_name", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_head_is_independent_of_partition_train_mode_and_protocol(runner, model_name):
    common = [*build_head_only_overrides(runner.directory / "base", model_name), "encryption=none"]
    assert runner.run(*common)["final"]["plain_accuracy"] > 0.5
    expected = load_saved_model(runner.last_directory).head.weight
    skewed = ["partition=dirichlet", "partition.alpha=0.1", "federation.clients=5"]

    for variant in (skewed, ["train.mode=head"], [*skewed, "federation.secure=true"]):
        runner.run(*common, *variant, "federation.fraction=0.6")

        actual = load_saved_model(runner.last_directory).head.weight
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_head_init_runs_only_if_enabled_for_new_head_on_pretrained_backbone(runner):
    def has_round_zero(*run_overrides):
        results = runner.run(*run_overrides, "encryption=none")
        is_logged = "Initialised the LDA head" in (runner.last_directory / "run.log").read_text()
        assert is_logged == ("head_start" in results)
        return is_logged

    common = build_head_only_overrides(runner.directory / "base")

    assert not has_round_zero(*common, "train.head_start=false")
    assert load_saved_model(runner.last_directory).head.weight.abs().max() < 1e-6
    assert has_round_zero(*common)
    assert not has_round_zero(
        *common, f"model.name=local-dir:{runner.last_directory}/private/model"
    )
    assert not has_round_zero()


def test_local_strategy_fits_each_head_to_own_images(runner):
    single_class = build_head_only_overrides(runner.directory / "base")
    single_class += ["partition=pathological", "partition.num_classes_per_partition=1"]
    single_class += ["strategy=local", "federation.clients=10"]

    results = runner.run(*single_class)

    shards = load_shards(compose_config(runner.build_overrides(*single_class)))
    assert all(len(set(shard.test.labels)) == 1 for shard in shards)
    assert [client["encrypted_accuracy"] for client in results["clients"]] == [1] * 10
    assert results["rounds"][0]["bytes_from_clients"] == 0


def test_round_zero_has_its_own_metrics_participants_and_bytes(runner, overrides):
    sampling = [*overrides, "federation.clients=4", "federation.fraction=0.5"]
    head_metrics = runner.run(*sampling, *NO_TRAINING_OVERRIDES)["final_metrics"]

    results = runner.run(*sampling)

    assert "vit round 0/2: accuracy" in (runner.last_directory / "run.log").read_text()
    round_0 = results["head_start"]
    assert (round_0["round"], round_0["clients"], round_0["train_loss"]) == (0, [0, 1, 2, 3], None)
    assert {name: round_0[name] for name in head_metrics} == pytest.approx(head_metrics, abs=1e-5)
    value_count = CLASS_COUNT + CLASS_COUNT * HEAD_START_EMBED_DIM + HEAD_START_EMBED_DIM**2
    header_bytes = 4 * 3 * NPY_HEADER_BYTES
    assert round_0["bytes_from_clients"] == pytest.approx(4 * 8 * value_count, abs=header_bytes)

    round_1, round_2 = results["rounds"]
    assert round_1["bytes_to_clients"] == round_2["bytes_to_clients"]
    assert round_1["bytes_from_clients"] == round_2["bytes_from_clients"]
    entries = [round_0, round_1, round_2]
    totals = compute_run_totals(results)
    assert totals["seconds"] == sum(entry["seconds"] for entry in entries)
    assert totals["bytes"] == sum(
        entry["bytes_to_clients"] + entry["bytes_from_clients"] for entry in entries
    )


@pytest.mark.parametrize("strategy_name", ["fedavg", pytest.param("local", marks=pytest.mark.slow)])
def test_resume_does_not_repeat_round_zero(runner, overrides, strategy_name):
    run_overrides = [*overrides, f"strategy={strategy_name}"]
    expected = runner.run(*run_overrides)
    with pytest.raises(KeyboardInterrupt):
        run_with_tampering(
            runner, *run_overrides, tamper=interrupt_round_1, piggyback_evaluation=True
        )
    requests = []

    def record_request(client_id, request, reply):
        if client_id == 0 and is_train_request(request):
            has_evaluation = EvaluateRequest.find_in(request.content) is not None
            requests.append(
                (TrainRequest.from_records(request.content).round_number, has_evaluation)
            )
        return reply

    actual = run_with_tampering(
        runner,
        resume_directory=runner.last_directory,
        tamper=record_request,
        piggyback_evaluation=True,
    )

    assert requests == [(1, True), (2, True)]
    assert actual["head_start"]["loss"] == expected["head_start"]["loss"]
    assert actual["final_metrics"] == expected["final_metrics"]
    assert actual["model_sha256"] == expected["model_sha256"]


def test_resume_after_round_zero_rejects_other_data(runner, overrides):
    labels = [0, 1, 2] * 8
    write_parquet(runner.directory / "data", labels, labels)
    write_parquet(runner.directory / "other", labels, labels, seed=1)
    data_overrides = ["data=cifar10", f"data.path={runner.directory / 'data'}"]
    data_overrides += ["data.train_size=24", "data.test_size=24"]
    with pytest.raises(KeyboardInterrupt):
        run_with_tampering(runner, *overrides, *data_overrides, tamper=interrupt_round_1)

    with pytest.raises(InputError, match="not the data that the run began with"):
        fl_crypt.resume(runner.last_directory, [f"data.path={runner.directory / 'other'}"])


@pytest.mark.slow
def test_keep_best_never_selects_untrained_personalized_models(runner, overrides):
    results = runner.run(*overrides, "strategy=local", "federation.keep_best=loss", "train.lr=0.5")

    assert results["head_start"]["loss"] < min(entry["loss"] for entry in results["rounds"])
    assert results["kept_round"] >= 1


def test_keep_best_selects_round_zero_if_training_is_worse(runner, overrides):
    common = [*overrides, "data.source.evaluate=both"]
    head_metrics = runner.run(*common, *NO_TRAINING_OVERRIDES)["final_metrics"]

    results = runner.run(*common, "federation.keep_best=loss", "train.lr=0.5")

    assert results["kept_round"] == 0
    assert results["head_start"]["split"] == "validation"
    assert results["final_metrics"] == pytest.approx(head_metrics, abs=1e-5)
