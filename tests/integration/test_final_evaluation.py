"""A run finishes only once every client has evaluated every stage's final model."""

import pytest
from helpers import SEDA_OVERRIDES
from tampering import drop_replies, run_with_tampering

import fl_crypt
from fl_crypt.protocol.messages import EvaluateRequest, QueryType, ShareRequest
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.errors import RunError

OVERRIDES = [
    "federation.clients=4",
    "federation.rounds=1",
    "data.train_size=32",
    "data.test_size=48",
]
SECURE = "federation.secure=true"
INCOMPLETE_MESSAGE = "final evaluation of {} lacks client 3; `fl-crypt resume` evaluates it again"


def is_evaluation(request):
    return EvaluateRequest.find_in(request.content) is not None


def is_final_evaluation(request):
    return is_evaluation(request) and EvaluateRequest.from_records(request.content).exact


def is_key_delivery(request):
    return request.metadata.message_type == QueryType.KEY_DELIVERY.message_type


def get_test_metrics(results):
    rows = [results["final"], *results["models"].values(), *results["clients"]]
    return (
        results["final_metrics"],
        results["confusion"],
        [(row["plain_accuracy"], row["encrypted_accuracy"]) for row in rows],
        [(entry["test_examples"], entry["loss"]) for entry in results["rounds"]],
    )


def get_key_ids(results):
    return [client["key_id"] for client in results["clients"]]


def store_partial_evaluation(output_directory):
    """Make a finished run's test metrics cover 36 images, as in a run that lacked a client."""
    run = StoredRun(RunDirectory(output_directory))
    run.results["confusion"]["vit"] = [[0, 0, 27], [1, 0, 9]]
    run.results["final_metrics"]["accuracy"] = 27 / 36
    run.results["rounds"][-1] |= {"accuracy": 27 / 36, "test_examples": 36}
    run.commit()


@pytest.mark.parametrize(
    "extra_overrides",
    [
        [],
        pytest.param([SECURE, "encryption=none"], marks=pytest.mark.slow),
        pytest.param(["federation.keep_best=loss", "federation.rounds=2"], marks=pytest.mark.slow),
        pytest.param(["strategy=fedper", "federation.rounds=2"], marks=pytest.mark.slow),
    ],
)
def test_resume_repeats_final_evaluation_that_lacked_client(runner, extra_overrides):
    overrides = [*OVERRIDES, *extra_overrides]
    expected = runner.run(*overrides)
    with pytest.raises(RunError, match=INCOMPLETE_MESSAGE.format("vit")):
        run_with_tampering(runner, *overrides, tamper=drop_replies({3}, is_final_evaluation))
    failed = runner.read_results()
    assert failed["status"] == "failed"
    assert failed["model_sha256"] == expected["model_sha256"]
    assert "final_metrics" not in failed
    assert not failed.get("confusion")

    actual = fl_crypt.resume(runner.last_directory)

    assert actual["status"] == "finished"
    assert get_test_metrics(actual) == get_test_metrics(expected)
    assert get_key_ids(actual) == get_key_ids(failed)


@pytest.mark.slow
def test_resume_repeats_final_evaluation_of_middle_stage(runner):
    def is_final_ensemble_evaluation(request):
        if not is_final_evaluation(request):
            return False
        return EvaluateRequest.from_records(request.content).stage == "ensemble"

    overrides = [*SEDA_OVERRIDES, *OVERRIDES]
    expected = runner.run(*overrides)
    tamper = drop_replies({3}, is_final_ensemble_evaluation)
    with pytest.raises(RunError, match=INCOMPLETE_MESSAGE.format("ensemble")):
        run_with_tampering(runner, *overrides, tamper=tamper)

    actual = fl_crypt.resume(runner.last_directory)

    assert get_test_metrics(actual) == get_test_metrics(expected)
    assert actual["robustness"] == expected["robustness"]


def test_pooled_encrypted_accuracy_is_withheld_while_client_lacks_key(runner):
    with pytest.raises(RunError, match="no key reached client 3"):
        run_with_tampering(runner, *OVERRIDES, tamper=drop_replies({3}, is_key_delivery))

    results = runner.read_results()
    for pooled in (results["final"], results["models"]["vit"]):
        assert pooled["plain_accuracy"] == pytest.approx(results["final_metrics"]["accuracy"])
        assert pooled["encrypted_accuracy"] is None


@pytest.mark.slow
def test_report_renders_run_whose_client_missed_every_evaluation(runner):
    overrides = [*OVERRIDES, SECURE, "federation.rounds=2", "report=true"]
    tamper = drop_replies({3}, lambda request: is_key_delivery(request) or is_evaluation(request))
    with pytest.raises(RunError, match="no key reached client 3"):
        run_with_tampering(runner, *overrides, tamper=tamper)

    assert set(runner.read_results()["final"].values()) == {None}
    assert "This run is not finished" in fl_crypt.report(runner.last_directory).read_text()


@pytest.mark.slow
def test_keep_best_rejects_validation_that_lacks_client(runner):
    overrides = [*OVERRIDES, "federation.keep_best=loss", "encryption=none"]
    with pytest.raises(RunError, match="validation of vit round 1 lacks client 3"):
        run_with_tampering(runner, *overrides, tamper=drop_replies({3}, is_evaluation))

    assert fl_crypt.resume(runner.last_directory)["rounds"][0]["test_examples"] == 48


@pytest.mark.slow
def test_resume_completes_stored_partial_evaluation(runner):
    expected = runner.run(*OVERRIDES)
    store_partial_evaluation(runner.last_directory)

    actual = fl_crypt.resume(runner.last_directory)

    assert get_test_metrics(actual) == get_test_metrics(expected)


@pytest.mark.slow
def test_resume_does_not_unmask_metrics_after_stored_partial_sum(runner):
    def fail_on_unmasking(client_id, request, reply):
        share_request = ShareRequest.find_in(request.content)
        assert not (share_request and share_request.unmask)
        return reply

    expected = runner.run(*OVERRIDES, SECURE, "encryption=none")
    store_partial_evaluation(runner.last_directory)

    actual = run_with_tampering(
        runner, resume_directory=runner.last_directory, tamper=fail_on_unmasking
    )

    assert actual["faults"] == []
    assert actual["confusion"] == {}
    assert actual["final"] == expected["final"]
    assert actual["final_metrics"]["accuracy"] == expected["final_metrics"]["accuracy"]
    assert actual["final_metrics"]["loss"] is None
    assert actual["rounds"][0]["test_examples"] == 48


@pytest.mark.slow
@pytest.mark.parametrize(("extra_overrides", "image_count"), [([], 48), (["encryption=none"], 36)])
def test_model_card_counts_evaluated_images(runner, extra_overrides, image_count):
    runner.run(*OVERRIDES, *extra_overrides)
    store_partial_evaluation(runner.last_directory)

    fl_crypt.export(runner.last_directory, runner.directory / "model", plain=True)

    model_card = (runner.directory / "model/README.md").read_text()
    assert f"Metrics on {image_count} test images" in model_card
    assert ("balanced accuracy" in model_card.lower()) == (image_count == 36)
